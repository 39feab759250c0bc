// Test helpers that know nothing of workers: data patterns, time limits, environment, logs.
#ifndef TEST_COMMON_SUPPORT_H
#define TEST_COMMON_SUPPORT_H

#include <ucs/type/status.h>

#include <gtest/gtest.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <functional>
#include <string>
#include <vector>

// Makes gtest print a status by name.
void PrintTo(ucs_status_t status, std::ostream *stream);

#define ASSERT_OK(status) ASSERT_EQ(UCS_OK, (status))
#define EXPECT_OK(status) EXPECT_EQ(UCS_OK, (status))

// Ends the test from any depth, by an exception. For set-up steps inside helpers.
#define REQUIRE_OK(status) ::test::require((status), #status)
#define REQUIRE(condition) ::test::require_true((condition), #condition)

namespace test
{

constexpr size_t KiB = 1024;
constexpr size_t MiB = 1024 * KiB;
constexpr size_t GiB = 1024 * MiB;

using Bytes = std::vector<uint8_t>;

void require(ucs_status_t status, const char *what);
void require_true(bool condition, const char *what);

// Pseudo-random bytes whose period is a prime, so a misplaced fragment shows.
void fill_pattern(void *buffer, size_t size, uint64_t seed);
Bytes pattern(size_t size, uint64_t seed = 1);

// On a mismatch, names the first differing offset instead of printing megabytes.
testing::AssertionResult same(const Bytes &expected, const void *actual);
testing::AssertionResult same(const Bytes &expected, const Bytes &actual);

// Clients do not zero parameter structs, so neither do the tests.
template <typename T> T garbage()
{
    T value;
    memset(&value, 0xa5, sizeof(value));
    return value;
}

class Random
{
public:
    explicit Random(uint64_t seed);
    uint64_t next();
    size_t below(size_t bound);

private:
    uint64_t state;
};

// The value of a numeric environment variable, or the fallback.
uint64_t env_number(const char *name, uint64_t fallback);

double seconds_now();

// How long one wait may take before it counts as a hang: LANEWAY_TEST_TIMEOUT, or 60 seconds.
unsigned patience();

class Deadline
{
public:
    Deadline();
    void check() const; // throws once patience() has run out

private:
    double end;
};

class ScopedEnv
{
public:
    ScopedEnv(const char *name, const char *value); // a null value unsets
    ~ScopedEnv();
    ScopedEnv(const ScopedEnv &)            = delete;
    ScopedEnv &operator=(const ScopedEnv &) = delete;

private:
    std::string name;
    std::string old_value;
    bool was_set;
};

// Collects what this process, and children forked meanwhile, write to a descriptor.
class CapturedOutput
{
public:
    explicit CapturedOutput(int fd = 2);
    ~CapturedOutput();
    CapturedOutput(const CapturedOutput &)            = delete;
    CapturedOutput &operator=(const CapturedOutput &) = delete;

    std::string text() const;
    size_t lines() const;

private:
    int fd;
    int saved_fd;
    int file_fd;
};

std::string printed_by(const std::function<void(FILE *)> &print);
testing::AssertionResult contains(const std::string &text, const std::string &part);

// Names in a directory, without "." and "..", sorted.
std::vector<std::string> list_directory(const std::string &path);
size_t open_descriptors();
size_t resident_bytes();
// Whether this process may copy from itself with process_vm_readv.
bool cross_memory_works();

} // namespace test

#endif
