// The controls of the software EFA device, where it is preloaded.
#ifndef TEST_IB_DEVICE_H
#define TEST_IB_DEVICE_H

#include <dlfcn.h>

namespace test
{

inline bool has_software_efa()
{
    return dlsym(RTLD_DEFAULT, "efa_sim_set") != nullptr;
}

inline long efa_count(const char *counter)
{
    return reinterpret_cast<long (*)(const char *)>(dlsym(RTLD_DEFAULT, "efa_sim_count"))(counter);
}

inline long efa_set(const char *setting, long value)
{
    return reinterpret_cast<long (*)(const char *, long)>(dlsym(RTLD_DEFAULT, "efa_sim_set"))(
        setting, value);
}

enum class Link {
    up,
    down,   // with the port's event, unless it is an EFA
    silent, // with no event
    fatal,  // the adapter dies
};

inline void set_link(int host, int device, Link state)
{
    reinterpret_cast<void (*)(int, int, int)>(dlsym(RTLD_DEFAULT, "efa_sim_link"))(
        host, device, static_cast<int>(state));
}

// Returns the number of unfinished work requests.
inline long efa_step()
{
    return reinterpret_cast<long (*)()>(dlsym(RTLD_DEFAULT, "efa_sim_step"))();
}

// Changes a setting for a scope.
class EfaSetting
{
public:
    EfaSetting(const char *name, long value) : name(name), before(efa_set(name, value))
    {
    }
    ~EfaSetting()
    {
        efa_set(name, before);
    }
    EfaSetting(const EfaSetting &)            = delete;
    EfaSetting &operator=(const EfaSetting &) = delete;

private:
    const char *name;
    long before;
};

constexpr long HOLD_SENDS       = 1;
constexpr long HOLD_READS       = 2;
constexpr long HOLD_WRITES      = 4;
constexpr long HOLD_COMPLETIONS = 8;

} // namespace test

#endif
