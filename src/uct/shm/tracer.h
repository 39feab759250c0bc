/* Under Yama's ptrace_scope 1, a cross-memory copy needs the consent of the process that it reads.
 * That consent is also one to be traced, so it is given no wider and no longer than peers need. */
#ifndef UCT_SHM_TRACER_H_
#define UCT_SHM_TRACER_H_

#include <sys/types.h>

/* Between the first of these and the last, consent lasts. */
void uct_shm_tracer_hold(void);
void uct_shm_tracer_release(void);

/* Admits the descendants of the nearest ancestor that we share with the peer, which is a job's
 * launcher. If that is process 1, or `peer` is 0, it admits all of this user's processes. */
void uct_shm_tracer_admit(pid_t peer);

#endif
