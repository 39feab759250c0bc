/* The shared-memory transport: messages through the peer's inbox, bulk data by cross-memory copy.
 */
#ifndef UCT_SHM_IFACE_H_
#define UCT_SHM_IFACE_H_

#include "inbox.h"

#include <ucs/datastruct/idtable.h>
#include <ucs/datastruct/mpool.h>
#include <uct/api/uct.h>

#include <pthread.h>

#define UCT_SHM_MAX_HOT 32 /* rings that are polled directly */

typedef struct uct_shm_lane uct_shm_lane_t;

typedef struct {
    uct_domain_t super;
    uct_resource_t resources[2];
    uct_shm_kind_t kind; /* of its inboxes */
    bool is_last;        /* no other kind follows it */
    bool allows_cma;
    bool allows_ptrace;
    bool is_memchecked;
    pid_t pid; /* in a forked child, shared memory is still this process's */
    uint32_t ipc_namespace;
    uint32_t pid_namespace;
    pthread_mutex_t lock; /* over the next two */
    ucs_list_t entrances; /* see region.c */
    uint64_t regions_ended;
} uct_shm_domain_t;

typedef struct {
    uct_iface_t super;
    uct_shm_inbox_t *inbox;
    ucs_list_t waiting; /* lanes that need a look in every progress call */
    unsigned num_hot;
    uct_shm_lane_t *hot[UCT_SHM_MAX_HOT];

    uct_shm_view_t *view;
    uct_shm_address_t address;
    uct_shm_name_t life;
    void *life_page; /* which only this process maps; NULL for a memfd */
    /* The worker has the other kind too. This one serves peers in another IPC namespace, and is
     * polled by a timer until there is one. */
    bool is_standby;
    int wake_fd;
    uint64_t sleeps;
    uint64_t last_serial;
    ucs_time_t next_check;
    ucs_time_t next_sweep;
    ucs_list_t lanes;
    ucs_hash_t unjoined;
    uct_shm_lane_t **readers;          /* by slot */
    unsigned num_readers;              /* that many slots are unsealed */
    uint8_t bank_terms[UCT_SHM_BANKS]; /* sweeps until its memory goes back; 0 if it has none */
    unsigned num_kept;                 /* cells, by all lanes */
    unsigned misses;                   /* recalls of errands since the last one succeeded */
    unsigned rest;                     /* transfers to make alone before asking again */
    ucs_idtable_t loans;
    ucs_mpool_t transfers;
    struct uct_shm_known_region *known_regions;
} uct_shm_iface_t;

UCS_INLINE uct_shm_domain_t *uct_shm_iface_domain(const uct_shm_iface_t *iface)
{
    return (uct_shm_domain_t *)iface->super.domain;
}

#endif
