#include "fuzzer.h"

#include <string.h>

static const struct {
    const char *name;
    fuzz_target_t *run;
} targets[] = {
    {"address", fuzz_address}, {"key", fuzz_key},           {"protocol", fuzz_protocol},
    {"tcp", fuzz_tcp},         {"listener", fuzz_listener}, {"client", fuzz_client},
    {"options", fuzz_options}, {"conf", fuzz_conf},         {"batch", fuzz_batch},
#ifdef HAVE_VERBS
    {"srd", fuzz_srd},
#endif
};

static fuzz_target_t *target;

/* With no known target, this lists them. */
int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    const char *name = getenv("FUZZ_TARGET");

    for (size_t i = 0; i < ucs_array_size(targets); i++) {
        if (name != NULL && strcmp(name, targets[i].name) == 0) {
            target = targets[i].run;
            return setenv("UCX_LOG_FILE", "/dev/null", 1);
        }
    }
    for (size_t i = 0; i < ucs_array_size(targets); i++) {
        puts(targets[i].name);
    }
    exit(name != NULL);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size > 0) {
        target(data[0], data + 1, size - 1);
    }
    return 0;
}
