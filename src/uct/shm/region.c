/* Regions that peers reach by cross-memory copy. The kernel would copy to any address, so the
 * copier checks a key first: it is the address of a record that the owner wipes when the region
 * ends. The copier keeps what it has read until the owner's count of ended regions changes. */
#include "shm.h"

#include <ucs/sys/hashing.h>

#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>

typedef struct {
    uct_mem_t super;
    uct_shm_region_t region;
} uct_shm_mem_t;

ucs_status_t uct_shm_mem_reg(uct_domain_t *domain, void *address, size_t length, unsigned access,
                             uct_mem_t **mem_p)
{
    uct_shm_mem_t *mem = malloc(sizeof(*mem));

    if (mem == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    mem->super = (uct_mem_t){(uintptr_t)address, (uintptr_t)&mem->region};
    mem->region =
        (uct_shm_region_t){domain->id ^ mem->super.key, (uintptr_t)address, length, access};
    *mem_p = &mem->super;
    return UCS_OK;
}

void uct_shm_mem_dereg(uct_domain_t *base, uct_mem_t *mem)
{
    uct_shm_domain_t *domain = (uct_shm_domain_t *)base;

    explicit_bzero(&((uct_shm_mem_t *)mem)->region, sizeof(uct_shm_region_t));
    free(mem);
    pthread_mutex_lock(&domain->ifaces_lock);
    domain->regions_ended++;
    ucs_list_for_each(uct_shm_iface_t, iface, &domain->ifaces, domain_link) {
        __atomic_store_n(&iface->inbox->regions_ended, domain->regions_ended, __ATOMIC_SEQ_CST);
    }
    pthread_mutex_unlock(&domain->ifaces_lock);
}

void uct_shm_regions_publish(uct_shm_iface_t *iface)
{
    uct_shm_domain_t *domain = uct_shm_iface_domain(iface);

    pthread_mutex_lock(&domain->ifaces_lock);
    iface->inbox->regions_ended = domain->regions_ended;
    ucs_list_add_tail(&domain->ifaces, &iface->domain_link);
    pthread_mutex_unlock(&domain->ifaces_lock);
}

void uct_shm_regions_withdraw(uct_shm_iface_t *iface)
{
    uct_shm_domain_t *domain = uct_shm_iface_domain(iface);

    pthread_mutex_lock(&domain->ifaces_lock);
    ucs_list_del(&iface->domain_link);
    pthread_mutex_unlock(&domain->ifaces_lock);
}

/* Each slot holds one region; where two share it, they take a system call each in turn. */
static uct_shm_known_region_t *uct_shm_region_slot(uct_shm_iface_t *iface, uint64_t seal)
{
    if (iface->known_regions == NULL) {
        iface->known_regions = calloc(UCT_SHM_KNOWN_REGIONS, sizeof(uct_shm_known_region_t));
    }
    return iface->known_regions == NULL
               ? NULL
               : &iface->known_regions[ucs_mix64(seal) % UCT_SHM_KNOWN_REGIONS];
}

static bool uct_shm_region_covers(const uct_shm_region_t *region, uint64_t seal, bool is_put,
                                  const uct_rma_t *rma)
{
    return region->seal == seal &&
           (region->access & (is_put ? UCT_ACCESS_WRITE : UCT_ACCESS_READ)) &&
           ucs_range_contains(region->address, region->length, rma->remote.address, rma->length);
}

bool uct_shm_region_allows(uct_shm_lane_t *lane, bool is_put, const uct_rma_t *rma)
{
    const uct_shm_inbox_t *inbox  = lane->peer->inbox;
    uint64_t seal                 = lane->super.peer_domain_id ^ rma->remote.key;
    uct_shm_known_region_t *known = uct_shm_region_slot(uct_shm_lane_iface(lane), seal);
    /* Pairs with the store in uct_shm_mem_dereg, which follows the wiping. */
    uint64_t ended = __atomic_load_n(&inbox->regions_ended, __ATOMIC_ACQUIRE);

    if (known == NULL) {
        return false;
    }
    if (known->regions_ended == ended && uct_shm_region_covers(&known->region, seal, is_put, rma)) {
        return true;
    }
    struct iovec local  = {&known->region, sizeof(known->region)};
    struct iovec remote = {(void *)rma->remote.key, sizeof(known->region)};
    if (process_vm_readv((pid_t)inbox->pid, &local, 1, &remote, 1, 0) != sizeof(known->region) ||
        known->region.seal != seal) {
        known->region.access = 0;
    }
    known->regions_ended = ended;
    return uct_shm_region_covers(&known->region, seal, is_put, rma);
}
