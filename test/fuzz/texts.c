/* What users write: option values, ucx.conf, and the batch files of ucx_perftest. */
#include "fuzzer.h"

#include <tools/perftest/command.h>
#include <ucs/settings/settings.h>

#include <setjmp.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static jmp_buf refusal;
static bool is_parsing;

/* One option of each type, and each string that is parsed further. */
void fuzz_options(uint8_t choice, const uint8_t *data, size_t size)
{
    static const char *const names[] = {
        "TLS",          "NET_DEVICES",    "TCP_AF_PRIO", "RNDV_THRESH",    "RNDV_SCHEME",
        "ZCOPY_THRESH", "MAX_RNDV_RAILS", "TCP_NODELAY", "TCP_PORT_RANGE", "TCP_KEEPIDLE"};
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    char *value         = strndup((const char *)data, size);
    ucp_context_h context;
    ucp_config_t *config;

    REQUIRE(value != NULL && ucp_config_read(NULL, NULL, &config) == UCS_OK);
    if (ucp_config_modify(config, names[choice % ucs_array_size(names)], value) == UCS_OK &&
        ucp_init(&params, config, &context) == UCS_OK) {
        ucp_cleanup(context);
    }
    ucp_config_release(config);
    free(value);
}

static char *file_with(const uint8_t *data, size_t size)
{
    static char path[32];
    static int fd = -1;

    if (fd < 0) {
        fd = memfd_create("input", 0);
        snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    }
    REQUIRE(ftruncate(fd, 0) == 0 && pwrite(fd, data, size, 0) == (ssize_t)size);
    return path;
}

void fuzz_conf(uint8_t choice, const uint8_t *data, size_t size)
{
    ucs_config_t *plain    = ucs_config_create();
    ucs_config_t *prefixed = ucs_config_create();

    ucs_config_load_file(plain, prefixed, choice % 2 ? "APP" : NULL, file_with(data, size));
    ucs_config_destroy(plain);
    ucs_config_destroy(prefixed);
}

void __real__exit(int code) __attribute__((noreturn));

/* The tool ends on a bad line, which is the right answer and no finding. */
void __wrap__exit(int code)
{
    if (is_parsing) {
        longjmp(refusal, 1);
    }
    __real__exit(code);
}

void __lsan_disable(void);
void __lsan_enable(void);

void fuzz_batch(uint8_t choice, const uint8_t *data, size_t size)
{
    static perf_command_t command;
    char *arguments[] = {"ucx_perftest", "-l", "-b", file_with(data, size), NULL};

    optind = 0;
    __lsan_disable(); /* it frees nothing on its way out */
    is_parsing = true;
    if (setjmp(refusal) == 0) {
        perf_command_parse(&command, ucs_array_size(arguments) - 1, arguments);
    }
    is_parsing = false;
    __lsan_enable();
    free(command.jobs);
}
