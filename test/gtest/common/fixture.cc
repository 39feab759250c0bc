#include "fixture.h"

#include <unistd.h>

namespace test
{

void PrintTo(const Variant &variant, std::ostream *stream)
{
    *stream << variant.tls;
}

std::vector<Variant> variants(Reach reach)
{
    std::vector<Variant> list;
    if (const char *tls = getenv("LANEWAY_TEST_TLS")) {
        if (reach != Reach::shared_memory) {
            list.push_back({"env", tls});
        }
        return list;
    }
    if (reach == Reach::any) {
        list.push_back({"self", "self"});
    }
    list.push_back({"shm", "sm,self"});
    list.push_back({"shm_no_cma", "mm,self"});
    if (reach != Reach::shared_memory) {
        list.push_back({"tcp", "tcp,self"});
    }
    return list;
}

std::string variant_name(const testing::TestParamInfo<Variant> &info)
{
    return info.param.name;
}

void UcpTest::SetUp()
{
    alarm(10 * patience()); // ends a hang inside the library, where no Deadline is checked
    options.set("TLS", GetParam().tls);
    if (GetParam().name == "tcp") {
        options.set("NET_DEVICES", "lo");
    }
}

// Endpoints stay open on purpose: destroying their worker has to cope.
void UcpTest::TearDown()
{
    sending_node.reset();
    receiving_node.reset();
    alarm(0);
}

bool UcpTest::is_self() const
{
    return GetParam().name == "self";
}

bool UcpTest::is_shared_memory() const
{
    return GetParam().name.rfind("shm", 0) == 0;
}

Node &UcpTest::sender()
{
    if (!sending_node) {
        sending_node = std::make_unique<Node>(options);
    }
    return *sending_node;
}

Node &UcpTest::receiver()
{
    if (is_self()) {
        return sender();
    }
    if (!receiving_node) {
        receiving_node = std::make_unique<Node>(options);
    }
    return *receiving_node;
}

Endpoint &UcpTest::ep()
{
    if (forward == nullptr) {
        forward = &sender().connect(receiver().address(), error_mode);
    }
    return *forward;
}

Endpoint &UcpTest::reverse_ep()
{
    if (is_self()) {
        return ep();
    }
    if (backward == nullptr) {
        backward = &receiver().connect(sender().address(), error_mode);
    }
    return *backward;
}

void UcpTest::transfer(ucp_ep_h from, const Node &to, size_t size)
{
    constexpr ucp_tag_t tag = 0x7e57;
    static std::atomic<uint64_t> seed{0};
    Bytes sent = pattern(size, ++seed);
    Bytes received(size);
    Op recv = tag_recv(to, received, tag);
    REQUIRE_OK(tag_send(from, sent, tag).wait());
    REQUIRE_OK(recv.wait());
    EXPECT_TRUE(same(sent, received));
}

} // namespace test
