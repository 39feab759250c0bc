/* Options, each declared once:
 *
 *   #define UCT_TCP_OPTIONS(X) \
 *       X(size, sndbuf, "TCP_SNDBUF", "auto", "Kernel send buffer of each socket.") \
 *       X(uint, sl, "RC_VERBS_SL RC_SL IB_SL", "auto", "A name, then its parents.") \
 *       X(choice, mode, "RNDV_SCHEME", "auto get_zcopy am", "The first word is the default.")
 *
 *   UCS_OPTIONS_DECLARE(uct_tcp, UCT_TCP_OPTIONS);  yields uct_tcp_config_t and uct_tcp_options
 *   UCS_OPTIONS_DEFINE(uct_tcp, UCT_TCP_OPTIONS);   in one source file */
#ifndef UCS_SETTINGS_OPTIONS_H_
#define UCS_SETTINGS_OPTIONS_H_

#include <ucs/config/types.h>
#include <ucs/time/clock.h>
#include <ucs/type/status.h>

BEGIN_C_DECLS

/* "auto" and "inf" in uint, size and time options. */
#define UCS_OPTION_AUTO (UINT64_MAX - 1)
#define UCS_OPTION_INF  UINT64_MAX

typedef bool ucs_option_flag_t;
typedef ucs_ternary_auto_value_t ucs_option_ternary_t;
typedef uint64_t ucs_option_uint_t;
typedef uint64_t ucs_option_size_t;
typedef ucs_time_t ucs_option_time_t;
typedef unsigned ucs_option_choice_t;    /* the index of the word */
typedef const char *ucs_option_string_t; /* lives as long as the ucs_config_t */
typedef const char *ucs_option_list_t; /* a string with some of its default's items, in any order */

typedef struct {
    uint64_t intra; /* the peer is on this host */
    uint64_t inter;
} ucs_option_keyed_size_t;

typedef struct {
    unsigned first;
    unsigned last;
} ucs_option_range_t;

typedef enum {
    UCS_OPTION_TYPE_flag,
    UCS_OPTION_TYPE_ternary,
    UCS_OPTION_TYPE_uint,
    UCS_OPTION_TYPE_size,
    UCS_OPTION_TYPE_time,
    UCS_OPTION_TYPE_choice,
    UCS_OPTION_TYPE_string,
    UCS_OPTION_TYPE_list,
    UCS_OPTION_TYPE_keyed_size,
    UCS_OPTION_TYPE_range
} ucs_option_type_t;

/* A table ends with a null `names`. */
typedef struct {
    ucs_option_type_t type;
    size_t offset;
    const char *names;
    const char *preset;
    const char *help;
} ucs_option_t;

/* The settings in force: files, the environment and later changes. */
typedef struct ucs_config ucs_config_t;

/* Fills the structure that `options` describes. Logs a bad value with its name and syntax. */
ucs_status_t ucs_config_fill(const ucs_config_t *config, const ucs_option_t *options, void *values);

/* Such as "ucx.conf:3: ", to start a message about a setting; empty unless it came from a file. */
const char *ucs_config_origin(const ucs_config_t *config, const char *names);

/* No settings: every option has its default. NULL if memory is short. */
ucs_config_t *ucs_config_create(void);
void ucs_config_destroy(ucs_config_t *config);

/* NULL if memory is short. */
ucs_config_t *ucs_config_copy(const ucs_config_t *config);

/* Overrides what was set before. `name` comes without "UCX_"; neither text is checked. */
ucs_status_t ucs_config_set(ucs_config_t *config, const char *name, const char *value);

#define UCS_OPTION_FIELD(type, field, names, preset, help) ucs_option_##type##_t field;
#define UCS_OPTION_ENTRY(type, field, names, preset, help) \
    {UCS_OPTION_TYPE_##type, offsetof(ucs_options_owner_t, field), names, preset, help},

#define UCS_OPTIONS_DECLARE(prefix, list) \
    typedef struct { \
        list(UCS_OPTION_FIELD) \
    } prefix##_config_t; \
    extern const ucs_option_t prefix##_options[]

#define UCS_OPTIONS_DEFINE(prefix, list) \
    typedef prefix##_config_t ucs_options_owner_t; \
    const ucs_option_t prefix##_options[] = {list(UCS_OPTION_ENTRY){0}}

END_C_DECLS

#endif
