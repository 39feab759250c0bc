/* An intrusive, circular, doubly linked list. The head is a link like the others. */
#ifndef UCS_DATASTRUCT_LIST_H_
#define UCS_DATASTRUCT_LIST_H_

#include <ucs/sys/compiler.h>

typedef struct ucs_list {
    struct ucs_list *next;
    struct ucs_list *prev;
} ucs_list_t;

UCS_INLINE void ucs_list_init(ucs_list_t *head)
{
    head->next = head;
    head->prev = head;
}

UCS_INLINE bool ucs_list_is_empty(const ucs_list_t *head)
{
    return head->next == head;
}

UCS_INLINE void ucs_list_add_tail(ucs_list_t *head, ucs_list_t *link)
{
    ucs_list_t *last = head->prev;

    link->next = head;
    link->prev = last;
    last->next = link;
    head->prev = link;
}

UCS_INLINE void ucs_list_add_head(ucs_list_t *head, ucs_list_t *link)
{
    ucs_list_add_tail(head->next, link);
}

UCS_INLINE void ucs_list_del(ucs_list_t *link)
{
    link->prev->next = link->next;
    link->next->prev = link->prev;
}

/* The list is not empty. */
UCS_INLINE void ucs_list_del_first(ucs_list_t *head)
{
    ucs_list_t *second = head->next->next;

    head->next   = second;
    second->prev = head;
}

/* Leaves the link an empty list, so that it may be tested and removed again. */
UCS_INLINE void ucs_list_del_init(ucs_list_t *link)
{
    ucs_list_del(link);
    ucs_list_init(link);
}

/* Moves every element of `from` to the end of `to`. */
UCS_INLINE void ucs_list_splice_tail(ucs_list_t *to, ucs_list_t *from)
{
    if (!ucs_list_is_empty(from)) {
        from->next->prev = to->prev;
        to->prev->next   = from->next;
        from->prev->next = to;
        to->prev         = from->prev;
        ucs_list_init(from);
    }
}

static inline size_t ucs_list_length(const ucs_list_t *head)
{
    size_t length = 0;

    for (const ucs_list_t *link = head->next; link != head; link = link->next) {
        length++;
    }
    return length;
}

#define ucs_list_first(head, type, member) ucs_container_of((head)->next, type, member)

/* Declares `item`. The body may remove that item, and no other. */
#define ucs_list_for_each(type, item, head, member) \
    for (type *item = ucs_list_first(head, type, member), *item##_next; \
         (char *)(item) + offsetof(type, member) != (const char *)(head) && \
         (item##_next = ucs_list_first(&(item)->member, type, member), true); \
         (item) = item##_next)

#endif
