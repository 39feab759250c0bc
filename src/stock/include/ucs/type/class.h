/* The run-time half of UCX's classes. The macros that define a class are not offered. */

#ifndef UCS_OBJECT_H_
#define UCS_OBJECT_H_

#include <ucs/type/status.h>

UCS_API_BEGIN

typedef struct ucs_class {
    const char *name;
    size_t size;
    struct ucs_class *superclass;
    ucs_status_t (*init)(void *self, ...);
    void (*cleanup)(void *self);
} ucs_class_t;

/* The root of every chain of superclasses. */
extern ucs_class_t void_class;

void *ucs_class_malloc(ucs_class_t *type);
void ucs_class_free(void *object);

/* Runs the destructors, the most derived first, of the `limit` classes nearest the root and
 * including it: those whose constructors had finished. -1 runs all. */
void ucs_class_call_cleanup_chain(ucs_class_t *type, void *object, int limit);

/* Logs an error if a constructor's status and its object disagree. */
void ucs_class_check_new_func_result(ucs_status_t status, void *object);

UCS_API_END

#endif
