/* Waking a sleeping peer: an empty datagram to an abstract socket, which leaves no file. */
#ifndef UCT_SHM_WAKE_H_
#define UCT_SHM_WAKE_H_

#include "lane.h"

ucs_status_t uct_shm_wake_listen(uct_shm_iface_t *iface);

/* Whatever the caller does not find after this makes the iface's descriptor readable. */
void uct_shm_wake_expect(uct_shm_iface_t *iface);

void uct_shm_wake_peer(uct_shm_lane_t *lane);

#endif
