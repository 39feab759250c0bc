#include "report.h"

#include <stock/include/ucs/type/class.h>

#include <stdlib.h>

static ucs_status_t stock_void_init(void *self, ...)
{
    return UCS_OK;
}

static void stock_void_cleanup(void *self)
{
}

ucs_class_t void_class = {.name = "void", .init = stock_void_init, .cleanup = stock_void_cleanup};

void *ucs_class_malloc(ucs_class_t *type)
{
    return malloc(type->size);
}

void ucs_class_free(void *object)
{
    free(object);
}

void ucs_class_call_cleanup_chain(ucs_class_t *type, void *object, int limit)
{
    int depth = 0;

    for (const ucs_class_t *next = type; next != NULL; next = next->superclass) {
        depth++;
    }
    for (; type != NULL; type = type->superclass, depth--) {
        if (limit < 0 || depth <= limit) {
            type->cleanup(object);
        }
    }
}

void ucs_class_check_new_func_result(ucs_status_t status, void *object)
{
    if ((status == UCS_OK) != (object != NULL)) {
        stock_error("a constructor gave object %p with status '%s'", object,
                    ucs_status_string(status));
    }
}
