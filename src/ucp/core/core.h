/* What the files that put a worker together share. */
#ifndef UCP_CORE_CORE_H_
#define UCP_CORE_CORE_H_

#include <ucp/conn/conn.h>

/* wakeup.c */
ucs_status_t ucp_worker_wakeup_init(ucp_worker_t *worker, const ucp_worker_params_t *params);
void ucp_worker_wakeup_cleanup(ucp_worker_t *worker);

/* chores.c */
void ucp_chores_start(ucp_worker_t *worker);

/* info.c: tells of each new path. */
extern const ucp_feature_t ucp_info_feature;

/* parting.c, for a worker that is ending. `has_company`: the process has others. */
void ucp_worker_outlast_links(ucp_worker_t *worker, bool has_company);
void ucp_worker_close_ifaces(ucp_worker_t *worker);

/* waits.c */
void ucp_waits_watch(ucp_worker_t *worker, ucs_time_t now);
void ucp_waits_withdraw(ucp_worker_t *worker);

/* dump.c */
void ucp_dump_last_words(ucp_worker_t *worker);

#endif
