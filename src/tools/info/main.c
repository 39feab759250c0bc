/* ucx_info's command line. */
#include "info.h"

#include <tools/common/json.h>
#include <tools/common/tool.h>

#include <stdlib.h>
#include <string.h>

enum {
    INFO_OPTION_CHECK = 256,
    INFO_OPTION_JSON,
    INFO_OPTION_WAITING
};

static const char info_usage[] =
    "Usage: ucx_info OPTION...\n\n"
    "  --check      try every transport between two processes, and look for faults;\n"
    "               the status is 0 if all is well, 1 after a warning, 2 after a failure\n"
    "  --waiting PID  that process's operations that have waited 10 s, and for whom\n"
    "  -v           version\n"
    "  -b           build configuration\n"
    "  -s           this host\n"
    "  -d           transports and devices\n"
    "    -t NAME    only this transport\n"
    "  -c           settings\n"
    "    -f         with their help\n"
    "    -a         also the parent names and synonyms\n"
    "    -C         with defaults commented out, as for a ucx.conf\n"
    "    -F TEXT    only names that contain TEXT\n"
    "  --json       all of the above as one JSON object\n\n"
    "  -p           a context\n"
    "  -w           a worker\n"
    "  -e           an endpoint: its transport and protocols\n"
    "  -m SIZE      an allocation\n"
    "    -u LETTERS features: a atomics, r put and get, t tags, s streams, m active messages,\n"
    "               w wake-up, e error handling, x exported handles (no effect)\n"
    "    -P PEER    self, intra (this host) or inter (over the network)\n"
    "    -D KIND    devices: all, self, shm or net\n"
    "    -n COUNT   endpoints expected\n"
    "    -N COUNT   processes on this host";

static void info_parse_features(info_command_t *command, const char *text)
{
    static const char letters[]      = "artsmwxe";
    static const uint64_t features[] = {UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64,
                                        UCP_FEATURE_RMA,
                                        UCP_FEATURE_TAG,
                                        UCP_FEATURE_STREAM,
                                        UCP_FEATURE_AM,
                                        UCP_FEATURE_WAKEUP,
                                        UCP_FEATURE_EXPORTED_MEMH,
                                        0};

    for (; *text != '\0'; text++) {
        const char *letter = strchr(letters, *text);
        if (letter == NULL) {
            tool_misuse("-u takes letters of '%s', not '%s': see -h", letters, text);
        }
        command->params.features |= features[letter - letters];
        command->handles_errors |= *text == 'e';
    }
}

static void info_parse_option(info_command_t *command, int option, const char *text)
{
    command->has[option] = true;
    switch (option) {
    case 't':
        command->transport = text;
        break;
    case 'F':
        command->filter = text;
        break;
    case 'm':
        command->memory = text;
        break;
    case 'u':
        info_parse_features(command, text);
        break;
    case 'P':
        command->peer = (info_peer_t)tool_choice("-P", text, "self intra inter");
        break;
    case 'D':
        command->device_kind = tool_choice("-D", text, INFO_DEVICE_KINDS);
        break;
    case 'n':
        command->params.estimated_num_eps = tool_number("-n", text, 1, UINT32_MAX);
        command->params.field_mask |= UCP_PARAM_FIELD_ESTIMATED_NUM_EPS;
        break;
    case 'N':
        command->params.estimated_num_ppn = tool_number("-N", text, 1, UINT32_MAX);
        command->params.field_mask |= UCP_PARAM_FIELD_ESTIMATED_NUM_PPN;
        break;
    case 'h':
        puts(info_usage);
        tool_flush();
        exit(0);
    default:
        if (strchr("yTMA6", option) != NULL) {
            tool_misuse("Laneway does not have stock UCX's option -%c: see -h", option);
        }
    }
}

static bool info_has_any(const info_command_t *command, const char *letters)
{
    return *letters != '\0' && (command->has[(int)*letters] || info_has_any(command, letters + 1));
}

int main(int argc, char **argv)
{
    static const struct option words[] = {{"check", no_argument, NULL, INFO_OPTION_CHECK},
                                          {"json", no_argument, NULL, INFO_OPTION_JSON},
                                          {"waiting", required_argument, NULL, INFO_OPTION_WAITING},
                                          {"version", no_argument, NULL, 'v'},
                                          {"help", no_argument, NULL, 'h'},
                                          {0}};
    static const struct {
        const char *letters;
        void (*print)(const info_command_t *command);
    } parts[]              = {{"v", info_print_version},  {"s", info_print_system},
                              {"b", info_print_build},    {"d", info_print_devices},
                              {"cfC", info_print_config}, {"pwem", info_print_objects}};
    info_command_t command = {.params.field_mask = UCP_PARAM_FIELD_FEATURES};
    bool checks            = false;
    int option;

    while ((option = tool_next_option(argc, argv, ":vbsdt:cfaCF:pwem:u:P:D:n:N:hyTMA:6", words)) !=
           -1) {
        if (option == INFO_OPTION_WAITING) {
            return info_print_waiting((unsigned)tool_number("--waiting", optarg, 1, INT32_MAX));
        }
        checks |= option == INFO_OPTION_CHECK;
        command.is_json |= option == INFO_OPTION_JSON;
        if (option < INFO_OPTION_CHECK) {
            info_parse_option(&command, option, optarg);
        }
    }
    if (optind < argc) {
        tool_misuse("'%s' is no option: see -h", argv[optind]);
    } else if (info_has_any(&command, "pwem") && command.params.features == 0) {
        tool_misuse("-p, -w, -e and -m need features, as in -u t: see -h");
    } else if (!checks && !info_has_any(&command, "vsbdcfCpwem")) {
        if (!command.is_json) {
            tool_misuse("say what to show\n%s", info_usage);
        }
        command.has['v'] = command.has['s'] = command.has['d'] = command.has['c'] = true;
    }
    if (command.is_json) {
        json_open(NULL, '{');
    }
    /* First, since its child processes must find the library untouched. */
    int status = checks ? info_check(&command) : 0;
    for (size_t i = 0; i < ucs_array_size(parts); i++) {
        if (info_has_any(&command, parts[i].letters)) {
            parts[i].print(&command);
        }
    }
    if (command.is_json) {
        json_close('}');
    }
    tool_flush();
    return status;
}
