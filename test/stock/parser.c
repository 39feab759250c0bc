/* The option parser, with tables shaped like UCC's. */
#include "check.h"

#include <ucs/config/parser.h>
#include <ucs/debug/log_def.h>
#include <ucs/sys/string.h>

#define TYPE(read, write, clone, release, help, arg) \
    { \
        ucs_config_sscanf_##read, ucs_config_sprintf_##write, ucs_config_clone_##clone, \
            ucs_config_release_##release, ucs_config_help_##help, ucs_config_doc_nop, arg \
    }
#define PLAIN(name, clone) TYPE(name, name, clone, nop, generic, #name)
#define LIST(name)         TYPE(name, name, name, name, name, &ucs_config_array_string)
#define STRING             TYPE(string, string, string, string, generic, "string")
#define TABLE(fields) \
    { \
        ucs_config_sscanf_table, NULL, ucs_config_clone_table, ucs_config_release_table, \
            ucs_config_help_table, ucs_config_doc_nop, fields \
    }

static const char *colours[] = {"red", "green", "blue", NULL};

typedef struct {
    ucs_log_component_config_t log;
    char *tune;
    unsigned radix;
} base_t;

typedef struct {
    base_t base;
    size_t limit;
    ucs_config_allow_list_t devices;
} options_t;

static ucs_config_field_t base_fields[] = {
    {"LEVEL", "warn", "Level.", offsetof(base_t, log),
     TYPE(enum, enum, log_comp, nop, enum, ucs_log_level_names)},
    {"TUNE", "", "Tuning.", offsetof(base_t, tune), STRING},
    {"RADIX", "2", "Radix.", offsetof(base_t, radix), PLAIN(uint, uint)},
    {NULL}};

static ucs_config_field_t fields[] = {
    {"BASE_", "RADIX=4;TUNE=x", NULL, offsetof(options_t, base), TABLE(base_fields)},
    {"LIMIT", "8k", "Limit.", offsetof(options_t, limit), PLAIN(memunits, ulong)},
    {"OLD_LIMIT", NULL, NULL, offsetof(options_t, limit), PLAIN(memunits, ulong)},
    {"DEVICES", "all", "Devices.", offsetof(options_t, devices), LIST(allow_list)},
    {NULL}};

static ucs_config_global_list_entry_t entry = {"test", "TL_", fields, sizeof(options_t)};

/* Each text reads, clones and prints as the next; NULL there means that it is refused. */
static void check_type(ucs_config_parser_t type, const char *const *texts, size_t count)
{
    for (size_t i = 0; i < count; i += 2) {
        uint64_t value[4] = {0};
        uint64_t copy[4]  = {0};
        char printed[64]  = "";

        printf("reading '%s'\n", texts[i]);
        CHECK((type.read(texts[i], value, type.arg) == 1) == (texts[i + 1] != NULL));
        if (texts[i + 1] != NULL) {
            CHECK(type.clone(value, copy, type.arg) == UCS_OK);
            type.release(value, type.arg);
            type.write(printed, sizeof(printed), copy, type.arg);
            CHECK_TEXT(texts[i + 1], printed);
#ifdef OURS
            for (size_t size = 1; size <= strlen(printed); size++) {
                char *tight = malloc(size);
                CHECK(!type.write(tight, size, copy, type.arg) && strlen(tight) < size);
                free(tight);
            }
#endif
            type.release(copy, type.arg);
        }
    }
}

#define CHECK_TYPE(type, ...) \
    check_type((ucs_config_parser_t)type, (const char *[]){__VA_ARGS__}, \
               sizeof((const char *[]){__VA_ARGS__}) / sizeof(char *))

static void types_read_and_print(void)
{
    CHECK_TYPE(STRING, "", "", "a b,c", "a b,c");
    CHECK_TYPE(PLAIN(int, int), "-3", "-3", "0x10", "16", "x", NULL);
    CHECK_TYPE(PLAIN(uint, uint), "010", "10", "inf", "inf", "-1", "inf", "auto", NULL, "", NULL);
    CHECK_TYPE(PLAIN(ulong, ulong), "5000000000", "5000000000", "inf", NULL);
    CHECK_TYPE(PLAIN(ulunits, ulong), "12", "12", "AUTO", "auto", "inf", "inf");
    CHECK_TYPE(PLAIN(bool, int), "yes", "y", "off", "n", "1", "y", "try", NULL);
    CHECK_TYPE(PLAIN(ternary_auto, int), "maybe", "try", "auto", "auto", "0", "n", "2", NULL);
    CHECK_TYPE(TYPE(ternary, ternary_auto, int, nop, generic, ""), "try", "try", "auto", NULL);
    CHECK_TYPE(PLAIN(on_off_auto, int), "y", "on", "0", "off", "try", "auto", "x", NULL);
    CHECK_TYPE(PLAIN(memunits, ulong), "1Mb", "1M", "1025", "1025", "1536k", "1536K", "1024g", "1T",
               "0", "0", "auto", "auto", "inf", "inf", "1.5k", NULL);
    CHECK_TYPE(TYPE(enum, enum, uint, nop, enum, colours), "GREEN", "green", "1", NULL);
    CHECK_TYPE(TYPE(bitmap, bitmap, uint, nop, bitmap, colours), "BLUE,red", "red,blue", "", "",
               "red,x", NULL);
    CHECK_TYPE(LIST(array), "a,b", "a,b", "", "", "a,,b", "a,,b");
    CHECK_TYPE(LIST(allow_list), "all", "all", "^a,b", "^a,b", "a,all", "a,all", "^", "^");
#ifdef OURS /* stock takes the digits that it can */
    CHECK_TYPE(PLAIN(uint, uint), "5x", NULL, "4294967296", NULL, "-2", NULL, "0x10", "16");
    CHECK_TYPE(PLAIN(int, int), "2147483648", NULL, "7 ", "7");
#endif
}

static options_t fill(const char *prefix)
{
    options_t options = {.base.log.name = "mine"};

    CHECK(ucs_config_parser_fill_opts(&options, &entry, prefix, 0) == UCS_OK);
    return options;
}

static unsigned radix_with(const char *name, const char *value)
{
    setenv(name, value, 1);
    options_t options = fill("JOB_APP_");
    ucs_config_parser_release_opts(&options, fields);
    return options.base.radix;
}

static void nearer_names_win(void)
{
    CHECK(radix_with("OTHER_RADIX", "9") == 4);
    CHECK(radix_with("APP_BASE_RADIX", "5") == 5);
    CHECK(radix_with("APP_TL_RADIX", "6") == 6);
    CHECK(radix_with("JOB_APP_BASE_RADIX", "7") == 7);
    CHECK(radix_with("JOB_APP_TL_RADIX", "8") == 8);
}

static void bad_values_are_refused_or_ignored(void)
{
    options_t options;

    setenv("BAD_TL_LIMIT", "much", 1);
    CHECK(ucs_config_parser_fill_opts(&options, &entry, "BAD_", 0) == UCS_ERR_INVALID_PARAM);
    CHECK(ucs_config_parser_fill_opts(&options, &entry, "BAD_", 1) == UCS_OK);
    CHECK(options.limit == 8192);
    ucs_config_parser_release_opts(&options, fields);
}

static void values_change_and_clone(void)
{
    options_t options = fill("NEW_");
    options_t copy;

    CHECK(options.base.log.log_level == UCS_LOG_LEVEL_WARN);
    CHECK(ucs_config_parser_set_value(&options, fields, NULL, "BASE_TUNE", "fast") == UCS_OK);
    CHECK(ucs_config_parser_set_value(&options, fields, NULL, "BASE_LEVEL", "debug") == UCS_OK);
    CHECK(ucs_config_parser_set_value(&options, fields, NULL, "OLD_LIMIT", "1m") == UCS_OK);
    CHECK(ucs_config_parser_set_value(&options, fields, "TL_", "TL_DEVICES", "^a,b") == UCS_OK);
    CHECK(ucs_config_parser_set_value(&options, fields, NULL, "LIMIT", "x") ==
          UCS_ERR_INVALID_PARAM);
    CHECK(ucs_config_parser_set_value(&options, fields, NULL, "NONE", "1") == UCS_ERR_NO_ELEM);
    CHECK(ucs_config_clone_table(&options, &copy, fields) == UCS_OK);
    ucs_config_parser_release_opts(&options, fields);

    CHECK(copy.limit == 1 << 20 && copy.base.log.log_level == UCS_LOG_LEVEL_DEBUG);
    CHECK(copy.devices.mode == UCS_CONFIG_ALLOW_LIST_NEGATE && copy.devices.array.count == 2);
    CHECK_TEXT("b", copy.devices.array.names[1]);
    CHECK_TEXT("fast", copy.base.tune);
    CHECK_TEXT("mine", copy.base.log.name);
    ucs_config_release_table(&copy, fields);
}

static void values_print(void)
{
    options_t options = fill("NEW_");
    char text[2048]   = "";
    FILE *stream      = fmemopen(text, sizeof(text), "w");

    ucs_config_parser_print_opts(stream, "title", &options, fields, "TL_", "NEW_",
                                 UCS_CONFIG_PRINT_CONFIG, NULL);
    fflush(stream);
    CHECK_TEXT("NEW_TL_LEVEL=WARN\nNEW_TL_TUNE=x\nNEW_TL_RADIX=4\nNEW_TL_LIMIT=8K\n"
               "NEW_TL_DEVICES=all\n",
               text);
    rewind(stream);
    ucs_config_parser_print_opts(stream, "title", &options, fields, "TL_", "NEW_",
                                 UCS_CONFIG_PRINT_CONFIG | UCS_CONFIG_PRINT_DOC, "RADIX");
    fclose(stream);
    CHECK(strstr(text, "# Radix.\n") && strstr(text, "# inherits:  NEW_BASE_RADIX\n"));
    CHECK(strstr(text, "LIMIT") == NULL);
    ucs_config_parser_release_opts(&options, fields);
}

int main(void)
{
    types_read_and_print();
    nearer_names_win();
    bad_values_are_refused_or_ignored();
    values_change_and_clone();
    values_print();
    return 0;
}
