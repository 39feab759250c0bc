#include "buffer.h"

#include <algorithm>

namespace test
{

const char *name_of(Layout layout)
{
    static const char *const names[] = {"contig", "iov", "generic"};
    return names[static_cast<int>(layout)];
}

Buffer::Buffer(Layout layout, const Bytes &contents, size_t element_size)
    : layout(layout), element_size(element_size)
{
    REQUIRE(contents.size() % element_size == 0);
    if (layout == Layout::iov) {
        split(contents);
        datatype = ucp_dt_make_iov();
        return;
    }
    pieces.push_back(contents);
    if (layout == Layout::generic) {
        create_generic();
    } else {
        datatype = ucp_dt_make_contig(element_size);
    }
}

Buffer::~Buffer()
{
    EXPECT_EQ(starts, finishes);
    ucp_dt_destroy(datatype);
}

void Buffer::split(const Bytes &contents)
{
    Random random(contents.size());
    pieces.emplace_back();
    for (size_t done = 0; done < contents.size();) {
        size_t bound  = random.below(3) == 0 ? 4 : contents.size() / 3 + 2;
        size_t length = std::min(random.below(bound), contents.size() - done);
        pieces.emplace_back(&contents[done], &contents[done] + length);
        done += length;
    }
    pieces.emplace_back();
    for (Bytes &piece : pieces) {
        iov.push_back({piece.data(), piece.size()});
    }
}

void Buffer::create_generic()
{
    ucp_generic_dt_ops_t ops; // on the stack, as MPICH's is
    ops.start_pack = [](void *context, const void *buffer, size_t) {
        EXPECT_EQ(context, buffer);
        ++static_cast<Buffer *>(context)->starts;
        return context;
    };
    ops.start_unpack = [](void *context, void *buffer, size_t) {
        EXPECT_EQ(context, buffer);
        ++static_cast<Buffer *>(context)->starts;
        return context;
    };
    ops.packed_size = [](void *state) { return static_cast<Buffer *>(state)->pieces[0].size(); };
    ops.pack        = [](void *state, size_t offset, void *dest, size_t room) {
        auto *self         = static_cast<Buffer *>(state);
        const Bytes &bytes = self->pieces[0];
        if (offset > bytes.size() || offset % self->element_size != 0) {
            ADD_FAILURE() << "pack at offset " << offset;
            return size_t{0};
        }
        size_t length = std::min(room - room % self->element_size, bytes.size() - offset);
        std::copy_n(bytes.data() + offset, length, static_cast<uint8_t *>(dest));
        return length;
    };
    ops.unpack = [](void *state, size_t offset, const void *source, size_t length) {
        auto *self   = static_cast<Buffer *>(state);
        Bytes &bytes = self->pieces[0];
        if (offset + length > bytes.size() || offset % self->element_size != 0 ||
            length % self->element_size != 0) {
            ADD_FAILURE() << "unpack of " << length << " bytes at offset " << offset;
            return UCS_ERR_INVALID_PARAM;
        }
        std::copy_n(static_cast<const uint8_t *>(source), length, bytes.data() + offset);
        return self->unpack_status;
    };
    ops.finish = [](void *state) { ++static_cast<Buffer *>(state)->finishes; };
    REQUIRE_OK(ucp_dt_create_generic(&ops, this, &datatype));
}

Buffer::operator Span()
{
    if (layout == Layout::iov) {
        return {iov.data(), iov.size(), datatype};
    }
    // The generic type's "buffer" is this object, so a plain copy cannot pass for a pack.
    void *buffer = layout == Layout::generic ? static_cast<void *>(this) : pieces[0].data();
    return {buffer, pieces[0].size() / element_size, datatype};
}

Bytes Buffer::contents() const
{
    Bytes all;
    for (const Bytes &piece : pieces) {
        all.insert(all.end(), piece.begin(), piece.end());
    }
    return all;
}

std::vector<size_t> edge_sizes(size_t largest)
{
    std::vector<size_t> sizes = {0, 1, 3};
    for (size_t edge = 8; edge <= largest; edge *= 2) {
        if (edge > 64) {
            sizes.insert(sizes.end(), {edge - 40, edge - 16, edge - 8}); // less a header
        }
        sizes.insert(sizes.end(), {edge - 1, edge, edge + 1});
    }
    return sizes;
}

} // namespace test
