/* Value types shared by the options and the public API. */

#ifndef UCS_CONFIG_TYPES_H
#define UCS_CONFIG_TYPES_H

#include <ucs/sys/compiler_def.h>

#include <sys/socket.h>

/* Each level includes the ones before it. */
typedef enum {
    UCS_LOG_LEVEL_FATAL,
    UCS_LOG_LEVEL_ERROR,
    UCS_LOG_LEVEL_WARN,
    UCS_LOG_LEVEL_DIAG,
    UCS_LOG_LEVEL_INFO,
    UCS_LOG_LEVEL_DEBUG,
    UCS_LOG_LEVEL_TRACE,
    UCS_LOG_LEVEL_TRACE_REQ,
    UCS_LOG_LEVEL_TRACE_DATA,
    UCS_LOG_LEVEL_TRACE_ASYNC,
    UCS_LOG_LEVEL_TRACE_FUNC,
    UCS_LOG_LEVEL_TRACE_POLL,
    UCS_LOG_LEVEL_LAST,
    UCS_LOG_LEVEL_PRINT /* not a setting: a message shown at every level */
} ucs_log_level_t;

typedef enum ucs_ternary_auto_value {
    UCS_NO   = 0,
    UCS_YES  = 1, /* fail if it cannot be had */
    UCS_TRY  = 2, /* go on without it if it cannot be had */
    UCS_AUTO = 3, /* the library decides */
    UCS_TERNARY_LAST
} ucs_ternary_auto_value_t;

typedef enum ucs_on_off_auto_value {
    UCS_CONFIG_OFF  = 0,
    UCS_CONFIG_ON   = 1,
    UCS_CONFIG_AUTO = 2,
    UCS_CONFIG_ON_OFF_LAST
} ucs_on_off_auto_value_t;

/* What ucp_config_print shows. */
typedef enum {
    UCS_CONFIG_PRINT_CONFIG          = UCS_BIT(0), /* NAME=value lines */
    UCS_CONFIG_PRINT_HEADER          = UCS_BIT(1), /* the title */
    UCS_CONFIG_PRINT_DOC             = UCS_BIT(2), /* each option's description */
    UCS_CONFIG_PRINT_HIDDEN          = UCS_BIT(3), /* options that are normally left out */
    UCS_CONFIG_PRINT_COMMENT_DEFAULT = UCS_BIT(4)  /* a '#' before unchanged values */
} ucs_config_print_flags_t;

/* A socket address that the caller owns. */
typedef struct ucs_sock_addr {
    const struct sockaddr *addr;
    socklen_t addrlen;
} ucs_sock_addr_t;

#endif
