/* The poller's operations. */
#ifndef UCT_SHM_PROGRESS_H_
#define UCT_SHM_PROGRESS_H_

#include "lane.h"

#define UCT_SHM_ALWAYS_HOT  2 /* this many idle rings cost too little to be worth a bell */
#define UCT_SHM_COOL_PERIOD UCS_MSEC

unsigned uct_shm_progress(uct_poller_t *poller);
unsigned uct_shm_answer_bells(uct_shm_iface_t *iface);
void uct_shm_lane_set_heat(uct_shm_lane_t *lane, uct_shm_heat_t heat);

/* upkeep.c */
unsigned uct_shm_tick(uct_poller_t *poller, ucs_time_t now);
ucs_status_t uct_shm_arm(uct_poller_t *poller, ucs_time_t *deadline);

#endif
