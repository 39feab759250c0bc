#include "context.h"

#include <ucs/debug/log.h>

#include <stdio.h>

ucs_status_t ucp_context_require(const ucp_context_t *context, uint64_t features, const char *call)
{
    static const char *const names[] = {"TAG", "RMA", "AMO32", "AMO64", "WAKEUP", "STREAM", "AM"};

    if (context->features & features) {
        return UCS_OK;
    }
    ucs_error("%s needs UCP_FEATURE_%s: ask for it in ucp_init", call,
              names[__builtin_ctzll(features)]);
    return UCS_ERR_INVALID_PARAM;
}

void ucp_entity_name(char *name, const char *given, const void *entity)
{
    if (given != NULL) {
        snprintf(name, UCP_ENTITY_NAME_MAX, "%s", given);
    } else {
        snprintf(name, UCP_ENTITY_NAME_MAX, "%p", entity);
    }
}
