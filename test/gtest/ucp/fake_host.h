// What the library takes from its host, replaced when linking. It behaves as usual by default.
#ifndef TEST_UCP_FAKE_HOST_H
#define TEST_UCP_FAKE_HOST_H

#include <cstddef>
#include <cstdint>
#include <functional>

namespace test
{

struct FakeHost {
    // Counts allocations down, and fails the one that takes it to 0.
    unsigned allocations_to_failure = 0;
    // Each block from malloc or calloc gets pages of its own, for count_touched_pages.
    bool spreads_blocks = false;
    // The most that one call moves.
    size_t socket_bytes = SIZE_MAX;
    size_t copy_bytes   = SIZE_MAX;
    size_t cut_calls    = 0; // how many those two limits have shortened
};

extern FakeHost fake_host;

// How many pages of spread blocks the action reads or writes. The clock stands still meanwhile, so
// that no timer runs.
size_t count_touched_pages(const std::function<void()> &action);

} // namespace test

#endif
