/* What the workers of a context share: address handles, and the thread that stands in for them. */
#include "dgram.h"

#include <ucs/debug/log.h>
#include <ucs/host/sys.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define UCT_DGRAM_ABSENCE       (2 * UCS_MSEC) /* without progress, after which the thread steps in */
#define UCT_DGRAM_QUICK_LOOK    UCS_MSEC
#define UCT_DGRAM_SLOW_LOOK     (32 * UCS_MSEC)
#define UCT_DGRAM_FAREWELL_TIME UCS_SEC
#define UCT_DGRAM_BATCHES       64 /* in one look, so that a worker that returns does not wait long */

static pthread_mutex_t uct_dgram_domains_lock = PTHREAD_MUTEX_INITIALIZER;
static ucs_list_t uct_dgram_domains           = {&uct_dgram_domains, &uct_dgram_domains};

static bool uct_dgram_iface_has_posted_notes(const uct_dgram_iface_t *iface)
{
    for (unsigned i = 0; i < UCT_DGRAM_NOTES; i++) {
        if (iface->notes[i].queue_places > 0) {
            return true;
        }
    }
    return false;
}

/* One CLOSE for each lane, which also acknowledges its last messages. */
static void uct_dgram_iface_bid_farewell(uct_dgram_iface_t *iface)
{
    struct ibv_wc completions[UCT_IB_BATCH];
    ucs_time_t deadline = ucs_time_now() + UCT_DGRAM_FAREWELL_TIME;

    for (uint32_t i = 0; i <= iface->super.number_mask; i++) {
        uct_dgram_lane_t *lane = (uct_dgram_lane_t *)iface->super.by_number[i];
        if (lane != NULL && lane->state == UCT_DGRAM_JOINED) {
            uct_dgram_lane_fail(lane, UCT_DGRAM_CAUSE_PEER_CLOSED, 0);
            lane->state = UCT_DGRAM_CLOSED;
            uct_dgram_lane_say(lane, UCT_DGRAM_CLOSE);
        }
    }
    do {
        uct_dgram_handle(iface, completions,
                         ibv_poll_cq(iface->super.cq, UCT_IB_BATCH, completions), true);
    } while ((!ucs_list_is_empty(&iface->ready) || uct_dgram_iface_has_posted_notes(iface)) &&
             ucs_time_now() < deadline);
}

/* Nothing tells a UD peer of a process that exits with no clean-up, and it would wait long. */
__attribute__((destructor(UCT_EXIT_PRIORITY))) static void uct_dgram_close_at_exit(void)
{
    if (pthread_mutex_trylock(&uct_dgram_domains_lock) != 0) {
        return;
    }
    ucs_list_for_each(uct_dgram_domain_t, domain, &uct_dgram_domains, link) {
        if (uct_ib_port_is_inherited(domain->super.port)) {
            continue;
        }
        pthread_mutex_lock(&domain->lock);
        ucs_list_for_each(uct_dgram_iface_t, iface, &domain->ifaces, link) {
            if (iface->is_lossy && uct_dgram_try_lock(iface)) {
                uct_dgram_iface_bid_farewell(iface);
                uct_dgram_unlock(iface);
            }
        }
        pthread_mutex_unlock(&domain->lock);
    }
    pthread_mutex_unlock(&uct_dgram_domains_lock);
}

void uct_dgram_domain_init(uct_dgram_domain_t *domain)
{
    pthread_condattr_t attr;

    domain->address.version = UCT_DGRAM_VERSION;
    pthread_mutex_init(&domain->hosts_lock, NULL);
    ucs_hash_init(&domain->hosts);
    pthread_condattr_init(&attr);
    pthread_condattr_setclock(&attr, CLOCK_MONOTONIC);
    pthread_cond_init(&domain->stop, &attr);
    pthread_condattr_destroy(&attr);
    pthread_mutex_init(&domain->lock, NULL);
    ucs_list_init(&domain->ifaces);
    ucs_fork_lock(); /* or a child could find the list locked */
    pthread_mutex_lock(&uct_dgram_domains_lock);
    ucs_list_add_tail(&uct_dgram_domains, &domain->link);
    pthread_mutex_unlock(&uct_dgram_domains_lock);
    ucs_fork_unlock();
}

void uct_dgram_domain_close(uct_domain_t *base)
{
    uct_dgram_domain_t *domain = (uct_dgram_domain_t *)base;

    if (uct_ib_port_is_inherited(domain->super.port)) {
        return;
    }
    ucs_fork_lock();
    pthread_mutex_lock(&uct_dgram_domains_lock);
    ucs_list_del(&domain->link);
    pthread_mutex_unlock(&uct_dgram_domains_lock);
    ucs_fork_unlock();
    if (domain->is_running) {
        pthread_mutex_lock(&domain->lock);
        domain->is_stopping = true;
        pthread_cond_signal(&domain->stop);
        pthread_mutex_unlock(&domain->lock);
        pthread_join(domain->thread, NULL);
    }
    ucs_hash_cleanup(&domain->hosts);
    uct_ib_domain_close(base);
}

static uct_dgram_host_t *uct_dgram_host_find_or_add(uct_dgram_domain_t *domain,
                                                    const uct_ib_locator_t *port)
{
    uint64_t hash           = uct_ib_locator_hash(port);
    ucs_hash_node_t *oldest = ucs_hash_find(&domain->hosts, hash);

    for (ucs_hash_node_t *node = oldest; node != NULL; node = ucs_hash_next(oldest, node)) {
        uct_dgram_host_t *host = ucs_container_of(node, uct_dgram_host_t, node);
        if (host->port.lid == port->lid &&
            memcmp(host->port.gid, port->gid, sizeof(port->gid)) == 0) {
            return host;
        }
    }
    uct_dgram_host_t *host = calloc(1, sizeof(*host));
    if (host == NULL || (host->ah = uct_ib_port_create_ah(domain->super.port, port)) == NULL) {
        int error = errno;
        char peer[UCT_IB_PEER_TEXT];
        ucs_warn_once("%s cannot address %s: %s%s", domain->super.port->name,
                      uct_ib_locator_text(port, peer), strerror(error),
                      error == ENOMEM   ? "; the device may have no address handle left"
                      : error == EINVAL ? "; an EFA reaches only its own availability zone"
                                        : "");
        free(host);
        return NULL;
    }
    host->port = *port;
    ucs_hash_insert(&domain->hosts, &host->node, hash);
    return host;
}

uct_dgram_host_t *uct_dgram_host_get(uct_dgram_domain_t *domain, const uct_ib_locator_t *port)
{
    pthread_mutex_lock(&domain->hosts_lock);
    uct_dgram_host_t *host = uct_dgram_host_find_or_add(domain, port);
    if (host != NULL) {
        host->references++;
    }
    pthread_mutex_unlock(&domain->hosts_lock);
    return host;
}

void uct_dgram_host_put(uct_dgram_domain_t *domain, uct_dgram_host_t *host)
{
    pthread_mutex_lock(&domain->hosts_lock);
    if (--host->references == 0) {
        uct_verbs.destroy_ah(host->ah);
        ucs_hash_remove(&domain->hosts, &host->node);
        free(host);
    }
    pthread_mutex_unlock(&domain->hosts_lock);
}

/* Returns when to look again. */
static ucs_time_t uct_dgram_stand_in_serve(uct_dgram_iface_t *iface, ucs_time_t now,
                                           ucs_time_t pause)
{
    struct ibv_wc completions[UCT_IB_BATCH];
    unsigned batches = 0;

    if (__atomic_load_n(&iface->super.super.worker->now, __ATOMIC_RELAXED) + UCT_DGRAM_ABSENCE >
            now ||
        !uct_dgram_try_lock(iface)) {
        return pause;
    }
    for (int count; batches < UCT_DGRAM_BATCHES &&
                    (count = ibv_poll_cq(iface->super.cq, UCT_IB_BATCH, completions)) > 0;
         batches++) {
        uct_dgram_handle(iface, completions, count, true);
    }
    uct_dgram_run_timers(iface, now);
    pause = batches == UCT_DGRAM_BATCHES ? 0
            : batches > 0                ? ucs_min(pause, UCT_DGRAM_QUICK_LOOK)
                                         : ucs_min(pause, ucs_max(iface->timer_time, now) - now);
    uct_dgram_unlock(iface);
    return pause;
}

/* After traffic it slows down by degrees, since more is likely. */
static void *uct_dgram_stand_in_run(void *arg)
{
    uct_dgram_domain_t *domain = arg;
    ucs_time_t pause           = UCT_DGRAM_SLOW_LOOK;

    pthread_mutex_lock(&domain->lock);
    while (!domain->is_stopping) {
        ucs_time_t now = ucs_time_now();
        pause          = ucs_min(2 * pause, UCT_DGRAM_SLOW_LOOK);
        ucs_list_for_each(uct_dgram_iface_t, iface, &domain->ifaces, link) {
            pause = uct_dgram_stand_in_serve(iface, now, pause);
        }
        ucs_rcache_tidy(domain->super.port->rcache);
        pause                 = ucs_max(pause, 50 * UCS_USEC);
        ucs_time_t next       = ucs_time_now() + pause;
        struct timespec until = {(time_t)(next / UCS_SEC), (long)(next % UCS_SEC)};
        pthread_cond_timedwait(&domain->stop, &domain->lock, &until);
    }
    pthread_mutex_unlock(&domain->lock);
    return NULL;
}

void uct_dgram_stand_in_start(uct_dgram_iface_t *iface)
{
    uct_dgram_domain_t *domain = uct_dgram_iface_domain(iface);
    int error                  = 0;

    pthread_mutex_lock(&domain->lock);
    ucs_list_add_tail(&domain->ifaces, &iface->link);
    if (!domain->is_running) {
        error              = ucs_thread_start(&domain->thread, uct_dgram_stand_in_run, domain);
        domain->is_running = error == 0;
    }
    pthread_mutex_unlock(&domain->lock);
    if (error != 0) {
        ucs_warn_once("%s cannot start a thread (%s), so its peers get answers only from its "
                      "worker's progress: raise ulimit -u",
                      domain->super.port->name, strerror(error));
    }
}

void uct_dgram_stand_in_stop(uct_dgram_iface_t *iface)
{
    uct_dgram_domain_t *domain = uct_dgram_iface_domain(iface);

    pthread_mutex_lock(&domain->lock);
    ucs_list_del_init(&iface->link);
    pthread_mutex_unlock(&domain->lock);
}
