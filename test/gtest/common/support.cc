#include "support.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <stdexcept>

void PrintTo(ucs_status_t status, std::ostream *stream)
{
    *stream << ucs_status_string(status);
}

namespace test
{

void require(ucs_status_t status, const char *what)
{
    if (status != UCS_OK) {
        throw std::runtime_error(std::string(what) + ": " + ucs_status_string(status));
    }
}

void require_true(bool condition, const char *what)
{
    if (!condition) {
        throw std::runtime_error(std::string("not true: ") + what);
    }
}

Random::Random(uint64_t seed) : state(seed)
{
}

// SplitMix64
uint64_t Random::next()
{
    state += 0x9e3779b97f4a7c15;
    uint64_t value = state;
    value          = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
    value          = (value ^ (value >> 27)) * 0x94d049bb133111eb;
    return value ^ (value >> 31);
}

size_t Random::below(size_t bound)
{
    return next() % bound;
}

void fill_pattern(void *buffer, size_t size, uint64_t seed)
{
    constexpr size_t period  = 65521;
    static const Bytes table = [] {
        Bytes bytes(period);
        Random random(0);
        for (uint8_t &byte : bytes) {
            byte = static_cast<uint8_t>(1 + random.below(255)); // never equal to fresh memory
        }
        return bytes;
    }();

    size_t start = Random(seed).below(period);
    for (size_t done = 0; done < size; start = 0) {
        size_t length = std::min(size - done, period - start);
        memcpy(static_cast<uint8_t *>(buffer) + done, &table[start], length);
        done += length;
    }
}

Bytes pattern(size_t size, uint64_t seed)
{
    Bytes bytes(size);
    fill_pattern(bytes.data(), size, seed);
    return bytes;
}

testing::AssertionResult same(const Bytes &expected, const void *actual)
{
    if (expected.empty() || memcmp(expected.data(), actual, expected.size()) == 0) {
        return testing::AssertionSuccess();
    }
    auto at = std::mismatch(expected.begin(), expected.end(), static_cast<const uint8_t *>(actual));
    return testing::AssertionFailure()
           << "byte " << (at.first - expected.begin()) << " of " << expected.size() << " is "
           << +*at.second << ", not " << +*at.first;
}

testing::AssertionResult same(const Bytes &expected, const Bytes &actual)
{
    if (expected.size() != actual.size()) {
        return testing::AssertionFailure() << actual.size() << " bytes, not " << expected.size();
    }
    return same(expected, actual.data());
}

uint64_t env_number(const char *name, uint64_t fallback)
{
    const char *text = getenv(name);
    return text != nullptr ? strtoull(text, nullptr, 0) : fallback;
}

double seconds_now()
{
    timespec now{};
    clock_gettime(CLOCK_MONOTONIC, &now);
    return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

unsigned patience()
{
    static const auto seconds = static_cast<unsigned>(env_number("LANEWAY_TEST_TIMEOUT", 60));
    return seconds;
}

Deadline::Deadline() : end(seconds_now() + patience())
{
}

void Deadline::check() const
{
    if (seconds_now() > end) {
        throw std::runtime_error("still waiting after " + std::to_string(patience()) +
                                 " s; on a slow machine raise LANEWAY_TEST_TIMEOUT");
    }
}

static void set_or_unset(const char *name, const char *value)
{
    if (value != nullptr) {
        setenv(name, value, 1);
    } else {
        unsetenv(name);
    }
}

ScopedEnv::ScopedEnv(const char *name, const char *value) : name(name)
{
    const char *old = getenv(name);
    was_set         = old != nullptr;
    old_value       = was_set ? old : "";
    set_or_unset(name, value);
}

ScopedEnv::~ScopedEnv()
{
    set_or_unset(name.c_str(), was_set ? old_value.c_str() : nullptr);
}

CapturedOutput::CapturedOutput(int fd)
    : fd(fd), saved_fd(fcntl(fd, F_DUPFD_CLOEXEC, 0)), file_fd(memfd_create("output", MFD_CLOEXEC))
{
    REQUIRE(saved_fd >= 0 && file_fd >= 0);
    fflush(nullptr);
    dup2(file_fd, fd);
}

CapturedOutput::~CapturedOutput()
{
    std::string captured = text();
    dup2(saved_fd, fd);
    close(saved_fd);
    close(file_fd);
    if (testing::Test::HasFailure()) {
        fputs(captured.c_str(), stderr);
    }
}

std::string CapturedOutput::text() const
{
    fflush(nullptr);
    std::string text;
    char chunk[4096];
    ssize_t length;
    while ((length = pread(file_fd, chunk, sizeof(chunk), static_cast<off_t>(text.size()))) > 0) {
        text.append(chunk, length);
    }
    return text;
}

size_t CapturedOutput::lines() const
{
    std::string all = text();
    return std::count(all.begin(), all.end(), '\n');
}

std::string printed_by(const std::function<void(FILE *)> &print)
{
    char *buffer = nullptr;
    size_t size  = 0;
    FILE *stream = open_memstream(&buffer, &size);
    REQUIRE(stream != nullptr);
    print(stream);
    fclose(stream);
    std::string text(buffer, size);
    free(buffer);
    return text;
}

testing::AssertionResult contains(const std::string &text, const std::string &part)
{
    if (text.find(part) == std::string::npos) {
        return testing::AssertionFailure() << "'" << part << "' is not in:\n" << text;
    }
    return testing::AssertionSuccess() << "'" << part << "' is in:\n" << text;
}

std::vector<std::string> list_directory(const std::string &path)
{
    std::vector<std::string> names;
    DIR *directory = opendir(path.c_str());
    if (directory == nullptr) {
        throw std::runtime_error("cannot list " + path);
    }
    while (const dirent *entry = readdir(directory)) {
        std::string name = entry->d_name;
        if (name != "." && name != "..") {
            names.push_back(name);
        }
    }
    closedir(directory);
    std::sort(names.begin(), names.end());
    return names;
}

size_t open_descriptors()
{
    return list_directory("/proc/self/fd").size() - 1; // one is the listing's own
}

bool cross_memory_works()
{
    char byte   = 0;
    iovec piece = {&byte, 1};

    return process_vm_readv(getpid(), &piece, 1, &piece, 1, 0) == 1;
}

size_t resident_bytes()
{
    char text[128] = {};
    int fd         = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    REQUIRE(fd >= 0 && read(fd, text, sizeof(text) - 1) > 0);
    close(fd);
    return strtoull(strchr(text, ' '), nullptr, 10) * sysconf(_SC_PAGESIZE);
}

} // namespace test
