#include "match.h"

#define UCP_TAG_LONG_SEARCH 16

/* A descriptor has one in every index, chained from the last index to the first. */
typedef struct ucp_tag_entry {
    ucs_hash_node_t node;
    ucp_desc_t *desc;
    struct ucp_tag_entry *next;
} ucp_tag_entry_t;

void ucp_tag_match_init(ucp_worker_t *worker)
{
    ucp_tag_match_t *tags = ucp_worker_tags(worker);

    for (unsigned i = 0; i < UCP_TAG_TABLES; i++) {
        ucs_hash_init(&tags->tables[i].hash);
    }
    for (unsigned i = 0; i < UCP_TAG_INDEXES; i++) {
        ucs_hash_init(&tags->indexes[i].hash);
    }
    ucs_mpool_init(&tags->entries, sizeof(ucp_tag_entry_t));
    ucs_list_init(&tags->recent);
    ucs_list_init(&tags->overflow);
    ucs_list_init(&tags->unexpected);
}

void ucp_tag_match_trim(ucp_worker_t *worker)
{
    ucp_tag_match_t *tags = ucp_worker_tags(worker);

    ucs_mpool_trim(&tags->entries);
    for (unsigned i = 0; i < UCP_TAG_TABLES; i++) {
        ucs_hash_trim(&tags->tables[i].hash);
    }
    for (unsigned i = 0; i < UCP_TAG_INDEXES; i++) {
        ucs_hash_trim(&tags->indexes[i].hash);
    }
}

static void ucp_tag_free_entry(ucs_hash_node_t *node, void *pool)
{
    ucp_tag_entry_t *entry = ucs_container_of(node, ucp_tag_entry_t, node);

    entry->desc->entries = NULL;
    ucs_mpool_put(pool, entry);
}

static void ucp_tag_drop_indexes(ucp_tag_match_t *tags)
{
    while (tags->num_indexes > 0) {
        ucs_hash_drain(&tags->indexes[--tags->num_indexes].hash, ucp_tag_free_entry,
                       &tags->entries);
    }
}

static void ucp_tag_abandon_posted(ucs_hash_node_t *node, void *arg)
{
    ucp_data_finish(&ucs_container_of(node, ucp_request_t, node)->data, UCS_ERR_CANCELED);
}

void ucp_tag_match_cleanup(ucp_worker_t *worker)
{
    ucp_tag_match_t *tags        = ucp_worker_tags(worker);
    const uint8_t being_received = UCP_DESC_PARTIAL | UCP_DESC_CONSUMED;

    ucp_tag_drop_indexes(tags);
    ucs_mpool_cleanup(&tags->entries);
    ucp_desc_put_all(worker, &tags->unexpected);
    ucs_list_for_each(ucp_desc_t, desc, &worker->held_descs, link) {
        if ((desc->flags & being_received) == being_received) {
            ucp_data_finish(&desc->request->data, UCS_ERR_CANCELED);
        }
    }
    ucp_tag_visit_posted(tags, ucp_tag_abandon_posted, NULL);
    for (unsigned i = 0; i < UCP_TAG_TABLES; i++) {
        ucs_hash_cleanup(&tags->tables[i].hash);
    }
    for (unsigned i = 0; i < UCP_TAG_INDEXES; i++) {
        ucs_hash_cleanup(&tags->indexes[i].hash);
    }
}

static void ucp_tag_hash_posted(ucp_tag_match_t *tags, ucp_request_t *request)
{
    ucp_tag_t tag  = request->info.sender_tag;
    unsigned queue = 0;

    while (queue < UCP_TAG_TABLES && tags->tables[queue].mask != request->tag_mask) {
        queue++;
    }
    /* An idle table goes to whichever mask is in use now. */
    if (queue == UCP_TAG_TABLES || !(tags->busy_tables & UCS_BIT(queue))) {
        queue = (unsigned)ucs_min((unsigned)__builtin_ctz(~tags->busy_tables), UCP_TAG_TABLES);
    }
    request->queue    = (uint8_t)queue;
    request->sequence = tags->sequence++;
    tags->busy_tables |= UCS_BIT(queue);
    if (queue == UCP_TAG_TABLES) {
        request->node.key = tag & request->tag_mask;
        ucs_list_add_tail(&tags->overflow, &request->link);
    } else {
        tags->tables[queue].mask = request->tag_mask;
        ucs_hash_insert(&tags->tables[queue].hash, &request->node, tag & request->tag_mask);
    }
}

void ucp_tag_unpost(ucp_tag_match_t *tags, ucp_request_t *request)
{
    bool is_empty;

    if (request->queue == UCP_QUEUE_RECENT) {
        ucs_list_del(&request->link);
        return;
    }
    if (request->queue == UCP_TAG_TABLES) {
        ucs_list_del(&request->link);
        is_empty = ucs_list_is_empty(&tags->overflow);
    } else {
        ucs_hash_remove(&tags->tables[request->queue].hash, &request->node);
        is_empty = tags->tables[request->queue].hash.num_keys == 0;
    }
    tags->busy_tables &= ~((unsigned)is_empty << request->queue);
}

static ucp_request_t *ucp_tag_take_hashed(ucp_tag_match_t *tags, ucp_tag_t tag)
{
    ucp_request_t *oldest = NULL;

    for (unsigned busy = tags->busy_tables & (UCS_BIT(UCP_TAG_TABLES) - 1); busy != 0;
         busy &= busy - 1) {
        const ucp_tag_table_t *table = &tags->tables[__builtin_ctz(busy)];
        ucs_hash_node_t *node        = ucs_hash_find(&table->hash, tag & table->mask);
        if (node != NULL &&
            (oldest == NULL ||
             ucs_container_of(node, ucp_request_t, node)->sequence < oldest->sequence)) {
            oldest = ucs_container_of(node, ucp_request_t, node);
        }
    }
    ucs_list_for_each(ucp_request_t, request, &tags->overflow, link) {
        if (oldest != NULL && oldest->sequence < request->sequence) {
            break;
        }
        if ((tag & request->tag_mask) == request->node.key) {
            oldest = request;
            break;
        }
    }
    if (oldest != NULL) {
        ucp_tag_unpost(tags, oldest);
    }
    return oldest;
}

ucp_request_t *ucp_tag_take_posted(ucp_tag_match_t *tags, ucp_tag_t tag)
{
    ucp_request_t *request = tags->busy_tables == 0 ? NULL : ucp_tag_take_hashed(tags, tag);

    while (request == NULL && !ucs_list_is_empty(&tags->recent)) {
        ucp_request_t *oldest = ucs_list_first(&tags->recent, ucp_request_t, link);
        ucs_list_del(&oldest->link);
        if (((oldest->info.sender_tag ^ tag) & oldest->tag_mask) == 0) {
            return oldest;
        }
        ucp_tag_hash_posted(tags, oldest);
    }
    return request;
}

void ucp_tag_visit_posted(const ucp_tag_match_t *tags, void (*visit)(ucs_hash_node_t *, void *),
                          void *arg)
{
    for (unsigned i = 0; i < UCP_TAG_TABLES; i++) {
        ucs_hash_visit(&tags->tables[i].hash, visit, arg);
    }
    ucs_list_for_each(ucp_request_t, request, &tags->overflow, link) {
        visit(&request->node, arg);
    }
    ucs_list_for_each(ucp_request_t, request, &tags->recent, link) {
        visit(&request->node, arg);
    }
}

/* Without memory, every index goes: they only save time. */
static bool ucp_tag_index_desc(ucp_tag_match_t *tags, ucp_tag_table_t *index, ucp_desc_t *desc)
{
    ucp_tag_entry_t *entry = ucs_mpool_get(&tags->entries);

    if (entry == NULL) {
        ucp_tag_drop_indexes(tags);
        return false;
    }
    entry->desc   = desc;
    entry->next   = desc->entries;
    desc->entries = entry;
    ucs_hash_insert(&index->hash, &entry->node, desc->tag & index->mask);
    return true;
}

static size_t ucp_tag_desc_cost(const ucp_desc_t *desc)
{
    return sizeof(*desc) + (desc->flags & UCP_DESC_RNDV ? sizeof(ucp_wire_offer_t) : desc->length);
}

void ucp_tag_add_unexpected(ucp_conn_t *conn, ucp_desc_t *desc)
{
    ucp_tag_match_t *tags = ucp_worker_tags(conn->worker);

    ucs_list_add_tail(&tags->unexpected, &desc->link);
    for (unsigned i = 0; i < tags->num_indexes; i++) {
        ucp_tag_index_desc(tags, &tags->indexes[i], desc);
    }
    tags->unexpected_bytes += ucp_tag_desc_cost(desc);
    if (ucs_unlikely(!ucp_desc_limit_allows(conn->worker, tags->unexpected_bytes))) {
        tags->is_throttling = true;
        ucp_conn_notify(conn, UCP_NOTICE_THROTTLE, 0);
    }
}

static void ucp_tag_build_index(ucp_tag_match_t *tags, ucp_tag_t mask)
{
    if (tags->num_indexes == UCP_TAG_INDEXES) {
        return;
    }
    ucp_tag_table_t *index = &tags->indexes[tags->num_indexes++];
    index->mask            = mask;
    ucs_list_for_each(ucp_desc_t, desc, &tags->unexpected, link) {
        if (!ucp_tag_index_desc(tags, index, desc)) {
            return;
        }
    }
}

ucp_desc_t *ucp_tag_find_unexpected(ucp_tag_match_t *tags, ucp_tag_t tag, ucp_tag_t mask)
{
    ucp_desc_t *found = NULL;
    size_t steps      = 0;

    for (unsigned i = 0; i < tags->num_indexes; i++) {
        if (tags->indexes[i].mask == mask) {
            ucs_hash_node_t *node = ucs_hash_find(&tags->indexes[i].hash, tag & mask);
            return node == NULL ? NULL : ucs_container_of(node, ucp_tag_entry_t, node)->desc;
        }
    }
    ucs_list_for_each(ucp_desc_t, desc, &tags->unexpected, link) {
        if (((desc->tag ^ tag) & mask) == 0) {
            found = desc;
            break;
        }
        steps++;
    }
    if (steps > UCP_TAG_LONG_SEARCH) {
        ucp_tag_build_index(tags, mask);
    }
    return found;
}

static void ucp_tag_end_throttling(ucp_conn_t *conn)
{
    ucp_conn_notify(conn, 0, UCP_NOTICE_THROTTLE);
}

void ucp_tag_take_unexpected(ucp_worker_t *worker, ucp_desc_t *desc)
{
    ucp_tag_match_t *tags = ucp_worker_tags(worker);

    for (unsigned i = tags->num_indexes; i-- > 0;) {
        ucp_tag_entry_t *entry = desc->entries;
        desc->entries          = entry->next;
        ucs_hash_remove(&tags->indexes[i].hash, &entry->node);
        ucs_mpool_put(&tags->entries, entry);
    }
    ucp_desc_hold(worker, desc);
    if (ucs_list_is_empty(&tags->unexpected)) {
        tags->num_indexes = 0;
    }
    tags->unexpected_bytes -= ucp_tag_desc_cost(desc);
    if (ucs_unlikely(tags->is_throttling) &&
        tags->unexpected_bytes <= worker->unexpected_limit / 2) {
        tags->is_throttling = false;
        ucp_worker_visit_conns(worker, ucp_tag_end_throttling);
    }
}
