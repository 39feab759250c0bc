// One test body, every transport. LANEWAY_TEST_TLS replaces the list by that one UCX_TLS value.
#ifndef TEST_COMMON_FIXTURE_H
#define TEST_COMMON_FIXTURE_H

#include "op.h"

namespace test
{

struct Variant {
    std::string name; // self, shm, shm_no_cma, tcp, or env
    std::string tls;
};

void PrintTo(const Variant &variant, std::ostream *stream);

enum class Reach {
    any,           // a worker that talks to itself is one of the variants
    two_workers,   // sender and receiver are distinct
    shared_memory, // none under LANEWAY_TEST_TLS
};

std::vector<Variant> variants(Reach reach);
std::string variant_name(const testing::TestParamInfo<Variant> &info);

// A sender, a receiver and the endpoints between them, each made on first use: change the
// options, and fork children, before that.
class UcpTest : public testing::TestWithParam<Variant>
{
public:
    Node &sender();
    Node &receiver();
    Endpoint &ep();
    Endpoint &reverse_ep();
    bool is_self() const;
    bool is_shared_memory() const;

    // Sends one checked tagged message.
    static void transfer(ucp_ep_h from, const Node &to, size_t size = 8);

    NodeOptions options;
    ucp_err_handling_mode_t error_mode = UCP_ERR_HANDLING_MODE_NONE;

protected:
    void SetUp() override;
    void TearDown() override;

private:
    std::unique_ptr<Node> sending_node;
    std::unique_ptr<Node> receiving_node;
    Endpoint *forward  = nullptr;
    Endpoint *backward = nullptr;
};

} // namespace test

#define UCP_INSTANTIATE(suite, reach) \
    GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(suite); \
    INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(::test::variants(::test::Reach::reach)), \
                             ::test::variant_name)

#endif
