// The same bytes presented to the library as a contiguous, iov or generic datatype.
#ifndef TEST_COMMON_BUFFER_H
#define TEST_COMMON_BUFFER_H

#include "op.h"

namespace test
{

enum class Layout {
    contig,
    iov,
    generic
};

constexpr Layout LAYOUTS[] = {Layout::contig, Layout::iov, Layout::generic};

const char *name_of(Layout layout);

// Each iov entry is an allocation of its own, some of them empty, so ASan sees any overrun.
// The generic type is as strict as MPICH's: it packs whole elements only, and fails to unpack a
// fragment that splits one. On destruction every start must have had its finish.
class Buffer
{
public:
    Buffer(Layout layout, const Bytes &contents, size_t element_size = 1);
    ~Buffer();
    Buffer(const Buffer &)            = delete;
    Buffer &operator=(const Buffer &) = delete;

    operator Span(); // NOLINT(google-explicit-constructor)
    Bytes contents() const;

    int starts                 = 0;
    int finishes               = 0;
    ucs_status_t unpack_status = UCS_OK; // what the generic unpack reports

private:
    void split(const Bytes &contents);
    void create_generic();

    Layout layout;
    size_t element_size;
    std::vector<Bytes> pieces;
    std::vector<ucp_dt_iov_t> iov;
    ucp_datatype_t datatype = 0;
};

// Sizes on both sides of the powers of two at which protocols and fragments change.
std::vector<size_t> edge_sizes(size_t largest);

} // namespace test

#endif
