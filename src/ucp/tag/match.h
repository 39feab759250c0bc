/* Tag matching. Posted receives are hashed per mask, and so are unexpected messages once a search
 * of them has been long. A match therefore costs the same with wildcards and with deep queues.
 * Most messages come in the order of their receives, so a receive is hashed only once a message has
 * passed it by. */
#ifndef UCP_TAG_MATCH_H_
#define UCP_TAG_MATCH_H_

#include <ucp/conn/conn.h>

#define UCP_TAG_TABLES  8 /* receives with further masks share a list */
#define UCP_TAG_INDEXES 4

typedef struct {
    ucp_tag_t mask;
    ucs_hash_t hash;
} ucp_tag_table_t;

typedef struct {
    ucs_list_t recent;    /* receives that are newer than all in the tables, oldest first */
    unsigned busy_tables; /* a bit for each that has receives, then one for `overflow` */
    unsigned num_indexes;
    uint64_t sequence;
    ucs_list_t unexpected; /* oldest first */
    ucp_tag_table_t tables[UCP_TAG_TABLES];
    ucs_list_t overflow;
    size_t unexpected_bytes;
    bool is_throttling;
    ucp_tag_table_t indexes[UCP_TAG_INDEXES];
    ucs_mpool_t entries; /* of the indexes */
} ucp_tag_match_t;

/* It lies right behind the worker, where no load is needed to find it. */
UCS_INLINE ucp_tag_match_t *ucp_worker_tags(const ucp_worker_t *worker)
{
    return (ucp_tag_match_t *)(worker + 1);
}

void ucp_tag_match_init(ucp_worker_t *worker);
void ucp_tag_match_trim(ucp_worker_t *worker);
void ucp_tag_match_cleanup(ucp_worker_t *worker);

/* The oldest receive that matches, or NULL. */
ucp_request_t *ucp_tag_take_posted(ucp_tag_match_t *tags, ucp_tag_t tag);

void ucp_tag_unpost(ucp_tag_match_t *tags, ucp_request_t *request);
void ucp_tag_visit_posted(const ucp_tag_match_t *tags, void (*visit)(ucs_hash_node_t *, void *),
                          void *arg);

UCS_INLINE bool ucp_tag_none_posted(const ucp_tag_match_t *tags)
{
    return tags->busy_tables == 0 && ucs_list_is_empty(&tags->recent);
}

/* Whether unexpected messages are just a list, with no index to keep and no sender to release. */
UCS_INLINE bool ucp_tag_unexpected_are_plain(const ucp_tag_match_t *tags)
{
    return tags->num_indexes == 0 && !tags->is_throttling;
}

/* The oldest of all, if it matches. */
UCS_INLINE ucp_desc_t *ucp_tag_match_oldest(const ucp_tag_match_t *tags, ucp_tag_t tag,
                                            ucp_tag_t mask)
{
    ucp_desc_t *desc = ucs_list_first(&tags->unexpected, ucp_desc_t, link);

    return !ucs_list_is_empty(&tags->unexpected) && ((desc->tag ^ tag) & mask) == 0 ? desc : NULL;
}

/* Asks the sender to hold its messages back if there are too many. */
void ucp_tag_add_unexpected(ucp_conn_t *conn, ucp_desc_t *desc);

/* The oldest match, or NULL. */
ucp_desc_t *ucp_tag_find_unexpected(ucp_tag_match_t *tags, ucp_tag_t tag, ucp_tag_t mask);

/* Moves it to the worker's held descriptors. */
void ucp_tag_take_unexpected(ucp_worker_h worker, ucp_desc_t *desc);

#endif
