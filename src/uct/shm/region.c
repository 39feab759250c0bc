#include "region.h"

#include <ucs/sys/lock.h>

#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#define UCT_SHM_KNOWN_REGIONS 512

typedef struct {
    uct_mem_t super;
    uint64_t seal; /* of a region, the domain's id ^ the key; of a loan, the lane's serial */
    uint64_t length;
    uint64_t access;
} uct_shm_region_t;

/* What was read is good until the owner's count of ended regions changes. */
struct uct_shm_known_region {
    uct_shm_region_t region;
    uint64_t regions_ended;
};

/* An inbox through which peers reach the domain's regions. A stopped writer must hold up no close,
 * so this may outlast its iface. */
typedef struct {
    ucs_list_t link;
    uct_shm_inbox_t *inbox;
    uct_shm_view_t *view;
} uct_shm_entrance_t;

static bool uct_shm_region_covers(const uct_shm_region_t *region, uint64_t seal, uint64_t address,
                                  size_t length, unsigned access)
{
    return region != NULL && region->seal == seal && (region->access & access) &&
           ucs_range_contains(region->super.address, region->length, address, length);
}

/* Memcheck does not see a peer write. What the kernel has copied onto itself it takes for defined,
 * and that needs no header of valgrind's. */
static void uct_shm_region_define(const uct_domain_t *domain, const uct_shm_region_t *region)
{
    struct iovec all = {(void *)region->super.address, region->length};

    if (((const uct_shm_domain_t *)domain)->is_memchecked && (region->access & UCT_ACCESS_WRITE)) {
        process_vm_readv(getpid(), &all, 1, &all, 1, 0);
    }
}

ucs_status_t uct_shm_mem_reg(uct_domain_t *domain, void *address, size_t length, unsigned access,
                             uct_mem_t **mem_p)
{
    uct_shm_region_t *region = malloc(sizeof(*region));
    uint64_t key             = (uintptr_t)region;

    if (region == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    *region = (uct_shm_region_t){{(uintptr_t)address, key}, domain->id ^ key, length, access};
    *mem_p  = &region->super;
    uct_shm_region_define(domain, region);
    return UCS_OK;
}

/* Whether a live process holds a gate of that region, or with key 0 of any. */
static bool uct_shm_gate_is_held(const uct_shm_inbox_t *inbox, uint64_t key)
{
    for (unsigned i = 0, end = uct_shm_inbox_claims_end(inbox); i < end; i++) {
        uint64_t held = __atomic_load_n(&inbox->gates[i], __ATOMIC_SEQ_CST);
        if (held != 0 && (key == 0 || key == held) &&
            uct_shm_segment_exists(inbox->kind,
                                   __atomic_load_n(&inbox->claims[i], __ATOMIC_RELAXED))) {
            return true;
        }
    }
    return key != 0 && __atomic_load_n(&inbox->own_gate, __ATOMIC_SEQ_CST) == key;
}

void uct_shm_mem_dereg(uct_domain_t *base, uct_mem_t *mem)
{
    uct_shm_domain_t *domain = (uct_shm_domain_t *)base;
    uint64_t key             = mem->key;
    bool must_wait           = domain->pid == getpid();

    explicit_bzero(mem, sizeof(uct_shm_region_t));
    for (unsigned spins = 0; must_wait; ucs_spin_wait(&spins)) {
        must_wait = false;
        pthread_mutex_lock(&domain->lock);
        domain->regions_ended += spins == 0;
        ucs_list_for_each(uct_shm_entrance_t, entrance, &domain->entrances, link) {
            /* Either a writer sees this and checks its key again, or we see its gate. */
            __atomic_store_n(&entrance->inbox->regions_ended, domain->regions_ended,
                             __ATOMIC_SEQ_CST);
            must_wait = must_wait || uct_shm_gate_is_held(entrance->inbox, key);
        }
        pthread_mutex_unlock(&domain->lock);
        if (spins > 1000) {
            usleep(1000); /* the writer is stopped */
        }
    }
    free(mem);
}

ucs_status_t uct_shm_regions_publish(uct_shm_iface_t *iface)
{
    uct_shm_domain_t *domain     = uct_shm_iface_domain(iface);
    uct_shm_entrance_t *entrance = malloc(sizeof(*entrance));

    if (entrance == NULL ||
        (entrance->inbox = uct_shm_view_open(&iface->address.inbox, iface->super.worker->id, 0,
                                             UCT_SHM_HEAD_SIZE, &entrance->view)) == NULL) {
        free(entrance);
        return UCS_ERR_NO_MEMORY;
    }
    pthread_mutex_lock(&domain->lock);
    iface->inbox->regions_ended = domain->regions_ended;
    ucs_list_add_tail(&domain->entrances, &entrance->link);
    pthread_mutex_unlock(&domain->lock);
    return UCS_OK;
}

void uct_shm_regions_withdraw(uct_shm_domain_t *domain, bool all)
{
    if (!all) {
        pthread_mutex_lock(&domain->lock);
    }
    ucs_list_for_each(uct_shm_entrance_t, entrance, &domain->entrances, link) {
        if (all || (__atomic_load_n(&entrance->inbox->closed, __ATOMIC_SEQ_CST) &&
                    !uct_shm_gate_is_held(entrance->inbox, 0))) {
            ucs_list_del(&entrance->link);
            uct_shm_view_close(&entrance->view);
            free(entrance);
        }
    }
    if (!all) {
        pthread_mutex_unlock(&domain->lock);
    }
}

/* Where two regions share a place in the table, they take a system call each in turn. The owner
 * reads its own records by the kernel too, since a key may point anywhere. */
bool uct_shm_region_allows(uct_shm_iface_t *iface, const uct_shm_inbox_t *owner, uct_mem_t start,
                           size_t length, unsigned access)
{
    uint64_t seal  = owner->domain_id ^ start.key;
    uint64_t ended = __atomic_load_n(&owner->regions_ended, __ATOMIC_SEQ_CST);

    if (iface->known_regions == NULL &&
        (iface->known_regions = calloc(UCT_SHM_KNOWN_REGIONS, sizeof(*iface->known_regions))) ==
            NULL) {
        return false;
    }
    struct uct_shm_known_region *known =
        &iface->known_regions[ucs_mix64(seal) % UCT_SHM_KNOWN_REGIONS];
    if (ucs_likely(known->regions_ended == ended) &&
        uct_shm_region_covers(&known->region, seal, start.address, length, access)) {
        return true;
    }
    struct iovec local  = {&known->region, sizeof(known->region)};
    struct iovec remote = {(void *)start.key, sizeof(known->region)};
    if (process_vm_readv((pid_t)owner->pid, &local, 1, &remote, 1, 0) != sizeof(known->region) ||
        known->region.seal != seal) {
        known->region.access = 0;
    }
    known->regions_ended = ended;
    return uct_shm_region_covers(&known->region, seal, start.address, length, access);
}

/* An id's upper half is odd. */
static uint64_t uct_shm_swap_halves(uint64_t word)
{
    return word << 32 | word >> 32;
}

ucs_status_t uct_shm_lend(uct_lane_t *base, void *address, size_t length, unsigned access,
                          uct_mem_t **mem_p)
{
    uct_shm_lane_t *lane   = (uct_shm_lane_t *)base;
    uct_shm_region_t *loan = malloc(sizeof(*loan));
    uint64_t id = loan == NULL ? 0 : ucs_idtable_insert(&uct_shm_lane_iface(lane)->loans, loan);

    if (id == 0) {
        free(loan);
        return UCS_ERR_NO_MEMORY;
    }
    *loan = (uct_shm_region_t){
        {(uintptr_t)address, uct_shm_swap_halves(id)}, lane->serial, length, access};
    *mem_p         = &loan->super;
    lane->has_lent = true;
    uct_shm_region_define(base->iface->domain, loan);
    return UCS_OK;
}

void uct_shm_take_back(uct_lane_t *base, uct_mem_t *mem)
{
    ucs_idtable_retire(&((uct_shm_iface_t *)base->iface)->loans, uct_shm_swap_halves(mem->key));
    free(mem);
}

bool uct_shm_loan_allows(uct_shm_lane_t *lane, uct_mem_t start, size_t length, unsigned access)
{
    return uct_shm_region_covers(
        ucs_idtable_find(&uct_shm_lane_iface(lane)->loans, uct_shm_swap_halves(start.key)),
        lane->serial, start.address, length, access);
}
