/* Memory that peers may reach: regions, which are open to all of them, and loans to one lane.
 *
 * The kernel would copy to any address, so the copier checks a region's key first: it is the
 * address of a record that the owner wipes when the region ends. Whoever writes a region holds a
 * gate in the owner's inbox, from before that check until its copy is over, and the end of the
 * region waits for the gate. */
#ifndef UCT_SHM_REGION_H_
#define UCT_SHM_REGION_H_

#include "lane.h"

/* The key, if it is a region's, or else 0. A loan's is odd, and a plain address has none. */
UCS_INLINE uint64_t uct_shm_region_of(uct_mem_t place)
{
    return place.key % 2 == 0 ? place.key : 0;
}

/* The store is ordered before the check that follows it. */
UCS_INLINE void uct_shm_gate_enter(uint64_t *gate, uint64_t key)
{
    __atomic_store_n(gate, key, __ATOMIC_SEQ_CST);
}

UCS_INLINE void uct_shm_gate_leave(uint64_t *gate)
{
    __atomic_store_n(gate, 0, __ATOMIC_RELEASE);
}

ucs_status_t uct_shm_mem_reg(uct_domain_t *domain, void *address, size_t length, unsigned access,
                             uct_mem_t **mem_p);
void uct_shm_mem_dereg(uct_domain_t *base, uct_mem_t *mem);
ucs_status_t uct_shm_lend(uct_lane_t *base, void *address, size_t length, unsigned access,
                          uct_mem_t **mem_p);
void uct_shm_take_back(uct_lane_t *base, uct_mem_t *mem);

/* From now on the iface's inbox shows when a region ends, and its gates count. */
ucs_status_t uct_shm_regions_publish(uct_shm_iface_t *iface);

/* Lets go of the closed inboxes whose gates are free; or of `all`, for the domain's last user. */
void uct_shm_regions_withdraw(uct_shm_domain_t *domain, bool all);

/* Whether the owner of that inbox, which may be ours, has a region that allows this. */
bool uct_shm_region_allows(uct_shm_iface_t *iface, const uct_shm_inbox_t *owner, uct_mem_t start,
                           size_t length, unsigned access);

/* Whether we have lent that to the lane's peer. */
bool uct_shm_loan_allows(uct_shm_lane_t *lane, uct_mem_t start, size_t length, unsigned access);

#endif
