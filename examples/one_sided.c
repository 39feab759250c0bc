/* One process opens a region of memory. The other writes a text into it, then raises a flag. */
#include "common.h"

#include <stddef.h>
#include <string.h>

typedef struct {
    uint64_t flag;
    char text[32];
} window_t;

typedef struct {
    uint64_t address;
    char key[1024];
} invitation_t;

static void be_target(ucp_ep_h ep)
{
    /* Peers on this host reach memory that the library allocated with plain loads and stores. */
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .length = sizeof(window_t),
                                   .flags  = UCP_MEM_MAP_ALLOCATE};
    ucp_mem_attr_t region       = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_h memh;
    size_t key_size;
    void *key;

    CHECK(ucp_mem_map(context, &params, &memh));
    CHECK(ucp_mem_query(memh, &region));
    CHECK(ucp_memh_pack(memh, &(ucp_memh_pack_params_t){0}, &key, &key_size));
    invitation_t invitation = {.address = (uintptr_t)region.address};
    memcpy(invitation.key, key, key_size);
    ucp_memh_buffer_release(key, &(ucp_memh_buffer_release_params_t){0});
    CHECK(finish(ucp_tag_send_nbx(ep, &invitation, sizeof(invitation), 0, &defaults)));

    /* Over TCP, the target's progress is what serves the peer. */
    window_t *window = region.address;
    while (__atomic_load_n(&window->flag, __ATOMIC_ACQUIRE) == 0) {
        ucp_worker_progress(worker);
    }
    printf("the peer wrote \"%s\"\n", window->text);
    CHECK(finish(ucp_tag_recv_nbx(worker, NULL, 0, 0, 0, &defaults))); /* it has finished */
    CHECK(ucp_mem_unmap(context, memh));
}

static void be_origin(ucp_ep_h ep)
{
    const ucp_request_param_t word = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE,
                                      .datatype     = ucp_dt_make_contig(8)};
    const char text[]              = "hello";
    const uint64_t one             = 1;
    invitation_t invitation;
    ucp_rkey_h rkey;

    CHECK(finish(ucp_tag_recv_nbx(worker, &invitation, sizeof(invitation), 0, 0, &defaults)));
    CHECK(ucp_ep_rkey_unpack(ep, invitation.key, &rkey));
    CHECK(finish(ucp_put_nbx(ep, text, sizeof(text), invitation.address + offsetof(window_t, text),
                             rkey, &defaults)));
    CHECK(ucp_worker_fence(worker)); /* the text lands before the flag */
    CHECK(
        finish(ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &one, 1, invitation.address, rkey, &word)));
    CHECK(finish(ucp_ep_flush_nbx(ep, &defaults)));
    ucp_rkey_destroy(rkey);
    CHECK(finish(ucp_tag_send_nbx(ep, NULL, 0, 0, &defaults)));
}

int main(void)
{
    ucp_ep_h ep;

    if (start_pair(UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO64, &ep) == 0) {
        be_target(ep);
    } else {
        be_origin(ep);
    }
    return stop_pair(ep);
}
