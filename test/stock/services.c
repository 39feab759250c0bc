/* The log, strings, and the listing of transports, on a host with loopback alone. */
#include "check.h"

#include <ucp/api/ucp.h>
#include <ucs/config/global_opts.h>
#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>
#include <ucs/sys/sock.h>
#include <ucs/sys/string.h>
#include <uct/api/uct.h>

#include <netinet/in.h>
#include <signal.h>
#include <unistd.h>

static char heard[4096];

static ucs_log_func_rc_t take(const char *file, unsigned line, const char *function,
                              ucs_log_level_t level, const ucs_log_component_config_t *component,
                              const char *format, va_list args)
{
    char *end = strchr(heard, '\0');

    vsnprintf(end + sprintf(end, "%s %s ", component->name, ucs_log_level_names[level]), 512,
              format, args);
    return UCS_LOG_FUNC_RC_STOP;
}

static ucs_log_func_rc_t pass_on(const char *file, unsigned line, const char *function,
                                 ucs_log_level_t level, const ucs_log_component_config_t *component,
                                 const char *format, va_list args)
{
    sprintf(heard, "%d, then ", va_arg(args, int));
    return UCS_LOG_FUNC_RC_CONTINUE;
}

static void handlers_take_the_log_newest_first(void)
{
    ucs_log_component_config_t component = {UCS_LOG_LEVEL_INFO, "APP"};
    unsigned before                      = ucs_log_num_handlers();
    ucp_config_t *config;

    ucs_log_push_handler(take);
    ucs_log_push_handler(pass_on);
    CHECK(ucs_log_num_handlers() == before + 2);
    ucs_log_component(UCS_LOG_LEVEL_INFO, &component, "value %d", 5);
    ucs_log_component(UCS_LOG_LEVEL_DEBUG, &component, "value %d", 6);
    CHECK_TEXT("5, then APP INFO value 5", heard);
    ucs_log_pop_handler();

    *heard = '\0';
    setenv("UCX_RNDV_THRESH", "much", 1);
    CHECK(ucp_config_read(NULL, NULL, &config) == UCS_ERR_INVALID_PARAM);
    unsetenv("UCX_RNDV_THRESH");
    CHECK(strncmp(heard, "UCX ERROR ", 10) == 0 && strstr(heard, "much") != NULL);
    ucs_log_pop_handler();
    CHECK(ucs_log_num_handlers() == before);
}

static void a_callers_line_goes_to_stdout(void)
{
    ucs_log_component_config_t component = {UCS_LOG_LEVEL_WARN, "APP"};
    FILE *file                           = tmpfile();
    int saved                            = dup(STDOUT_FILENO);
    char line[256]                       = "";

    dup2(fileno(file), STDOUT_FILENO);
    ucs_log_component(UCS_LOG_LEVEL_WARN, &component, "value %d", 5);
    fflush(stdout);
    dup2(saved, STDOUT_FILENO);
    rewind(file);
    CHECK(fgets(line, sizeof(line), file) && strstr(line, "APP  WARN  value 5\n"));
    fclose(file);
}

static void strings_fit_their_buffers(void)
{
    struct sockaddr_in address = {AF_INET, htons(80), {htonl(INADDR_LOOPBACK)}};
    const char *words[]        = {"one", "Two", NULL};
    char text[32];
    size_t size;

    CHECK(ucs_str_to_memunits("3k", &size) == UCS_OK && size == 3072);
    CHECK(ucs_str_to_memunits("inf", &size) == UCS_OK && size == UCS_MEMUNITS_INF);
    CHECK(ucs_str_to_memunits("auto", &size) == UCS_OK && size == UCS_MEMUNITS_AUTO);
    CHECK(ucs_str_to_memunits("k", &size) == UCS_ERR_INVALID_PARAM);
    CHECK_TEXT("5..2K", ucs_memunits_range_str(5, 2048, text, sizeof(text)));
    CHECK_TEXT("1M..inf", ucs_memunits_range_str(1 << 20, UCS_MEMUNITS_INF, text, sizeof(text)));
    CHECK_TEXT("5", ucs_memunits_range_str(5, 5, text, sizeof(text)));
    CHECK_TEXT("abc", ucs_strncpy_safe(text, "abcdef", 4));
    CHECK_TEXT("127.0.0.1:80", ucs_sockaddr_str((struct sockaddr *)&address, text, sizeof(text)));
    CHECK(ucs_string_find_in_list("two", words, 0) == 1 &&
          ucs_string_find_in_list("two", words, 1) < 0);
    CHECK_TEXT("serialized", ucs_thread_mode_names[UCS_THREAD_MODE_SERIALIZED]);
}

static void list_domain(uct_component_h component, const char *name, FILE *listing)
{
    uct_tl_resource_desc_t *resources;
    uct_md_config_t *config;
    unsigned count;
    uct_md_h md;

    CHECK(uct_md_config_read(component, NULL, NULL, &config) == UCS_OK);
    CHECK(uct_md_open(component, name, config, &md) == UCS_OK);
    uct_config_release(config);
    CHECK(uct_md_query_tl_resources(md, &resources, &count) == UCS_OK);
    uct_md_close(md);
    for (unsigned i = 0; i < count; i++) {
        fprintf(listing, "[%s " UCT_TL_RESOURCE_DESC_FMT " %d]", name,
                UCT_TL_RESOURCE_DESC_ARG(&resources[i]), resources[i].dev_type);
    }
    uct_release_tl_resource_list(resources);
}

static const char *list_resources(void)
{
    static char text[4096];
    FILE *listing = fmemopen(text, sizeof(text), "w");
    uct_component_h *components;
    unsigned count;

    CHECK(uct_query_components(&components, &count) == UCS_OK);
    for (unsigned i = 0; i < count; i++) {
        uct_component_attr_t attr = {UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT};

        CHECK(uct_component_query(components[i], &attr) == UCS_OK);
        attr.field_mask   = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
        attr.md_resources = calloc(attr.md_resource_count, sizeof(*attr.md_resources));
        CHECK(uct_component_query(components[i], &attr) == UCS_OK);
        for (unsigned j = 0; j < attr.md_resource_count; j++) {
            list_domain(components[i], attr.md_resources[j].md_name, listing);
        }
        free(attr.md_resources);
    }
    uct_release_component_list(components);
    fclose(listing);
    puts(text);
    return text;
}

static void transports_are_listed(void)
{
    const char *text = list_resources();

    CHECK(strstr(text, "[self self/memory 3]") && strstr(text, "[posix posix/memory 1]"));
    CHECK(strstr(text, "[tcp tcp/lo 0]") != NULL);
#ifdef OURS
    setenv("UCX_TLS", "tcp", 1);
    CHECK_TEXT("[tcp tcp/lo 0]", list_resources());
#endif
}

#ifdef OURS /* stock chooses its signals once, when it is loaded */
static void a_signal_is_given_back(void)
{
    struct sigaction action;

    CHECK(ucs_global_opts_set_value("NO_SUCH_THING", "1") == UCS_ERR_NO_ELEM);
    CHECK(ucs_global_opts_set_value("HANDLE_ERRORS", "bt") == UCS_OK);
    CHECK(sigaction(SIGILL, NULL, &action) == 0 && action.sa_handler != SIG_DFL);
    ucs_debug_disable_signals();
    CHECK(sigaction(SIGILL, NULL, &action) == 0 && action.sa_handler == SIG_DFL);
}
#endif

int main(void)
{
    handlers_take_the_log_newest_first();
    a_callers_line_goes_to_stdout();
    strings_fit_their_buffers();
    transports_are_listed();
#ifdef OURS
    a_signal_is_given_back();
#endif
    return 0;
}
