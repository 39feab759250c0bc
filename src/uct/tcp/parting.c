/* Sends that were called done, after their worker is destroyed.
 *
 * A closed socket is reset by the peer's next byte, and given up if the peer computes for long, and
 * either discards what it still holds. So it stays open until the peer's kernel has all of that.
 * While the process has another worker, which may be the very one that the peer waits for, nobody
 * waits: that worker's checks serve the parted hub. The last worker's end waits for them all, and
 * so does the process's exit. A parting lane reads and discards, so two of them never block each
 * other.
 */
#include "tcp.h"

#include <ucs/net/fork.h>

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>

#define UCT_TCP_PARTING_READS 16
#define UCT_TCP_PARTING_NAP   (20 * UCS_MSEC) /* no event tells of an acknowledgment */

static pthread_mutex_t uct_tcp_parted_lock = PTHREAD_MUTEX_INITIALIZER;
static ucs_list_t uct_tcp_parted           = {&uct_tcp_parted, &uct_tcp_parted};
static unsigned uct_tcp_num_parted;
static unsigned uct_tcp_num_live_hubs;

static void uct_tcp_parted_disown(void)
{
    pthread_mutex_init(&uct_tcp_parted_lock, NULL);
    ucs_list_init(&uct_tcp_parted);
    uct_tcp_num_parted = uct_tcp_num_live_hubs = 0;
}

static void uct_tcp_parted_watch_forks(void)
{
    pthread_atfork(NULL, NULL, uct_tcp_parted_disown);
}

void uct_tcp_parting_note_hub(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, uct_tcp_parted_watch_forks);
    __atomic_add_fetch(&uct_tcp_num_live_hubs, 1, __ATOMIC_SEQ_CST);
}

void uct_tcp_parting_read(uct_tcp_lane_t *lane)
{
    ssize_t count = 1;

    for (unsigned i = 0; i < UCT_TCP_PARTING_READS && count > 0 && lane->out != NULL; i++) {
        count = recv(lane->out->fd, lane->hub->rx_buffer, UCT_TCP_RX_BUFFER, MSG_TRUNC);
    }
    if (count == 0 || (count < 0 && !ucs_socket_would_block())) {
        uct_tcp_lane_on_error(lane, count == 0 ? ECONNRESET : errno);
    }
    uct_tcp_lane_wait(lane);
}

void uct_tcp_parting_progress(uct_tcp_lane_t *lane)
{
    uct_tcp_tx_progress(lane);
    if (lane->failure != UCS_OK || uct_tcp_is_delivered(lane, lane->tx.done)) {
        uct_tcp_lane_free(lane);
    } else if (!lane->tx.is_shut && lane->is_heard && lane->tx.kept == NULL) {
        /* The peer learns of our end behind our last byte, and answers at once with its own. */
        lane->tx.is_shut = shutdown(lane->out->fd, SHUT_WR) == 0;
        lane->tx.written += lane->tx.is_shut;
    }
}

static void uct_tcp_lane_part(uct_tcp_lane_t *lane)
{
    if (lane->failure != UCS_OK || lane->tx.done == 0 ||
        lane->hub->generation != ucs_fork_generation()) {
        uct_tcp_lane_free(lane);
        return;
    }
    lane->is_parting    = true;
    lane->tx.is_refused = false;
    lane->flush.comp    = NULL;
    ucs_list_del_init(&lane->flush.link);
    uct_tcp_tx_drop_backlog(lane); /* its buffers may be gone */
    uct_tcp_lane_join(lane);
    if (lane->accepted != lane->out) {
        uct_tcp_socket_close(lane->accepted);
        lane->accepted = NULL;
    }
    if (lane->hub->hot == lane) {
        lane->hub->hot = NULL;
    }
    uct_tcp_lane_update_events(lane);
    uct_tcp_lane_wait(lane);
    uct_tcp_parting_progress(lane);
}

/* Under the lock. */
static void uct_tcp_parted_serve(void)
{
    ucs_list_for_each(uct_tcp_hub_t, hub, &uct_tcp_parted, parted_link) {
        ucs_list_for_each(uct_tcp_lane_t, lane, &hub->lanes, link) {
            uct_tcp_lane_wait(lane);
        }
        hub->poller.ops.tick(&hub->poller, ucs_time_now());
        if (ucs_list_is_empty(&hub->lanes)) {
            ucs_list_del(&hub->parted_link);
            __atomic_sub_fetch(&uct_tcp_num_parted, 1, __ATOMIC_RELAXED);
            uct_tcp_hub_free(hub);
        }
    }
}

bool uct_tcp_parted_progress(void)
{
    if (__atomic_load_n(&uct_tcp_num_parted, __ATOMIC_RELAXED) == 0) {
        return false;
    }
    if (pthread_mutex_trylock(&uct_tcp_parted_lock) == 0) {
        uct_tcp_parted_serve();
        pthread_mutex_unlock(&uct_tcp_parted_lock);
    }
    return true;
}

/* Under the lock. Ends early if another thread makes a worker, which takes the duty over. */
static void uct_tcp_parted_await(bool is_exit)
{
    for (ucs_time_t nap = 20 * UCS_USEC;; nap = ucs_min(nap + nap / 2, UCT_TCP_PARTING_NAP)) {
        uct_tcp_parted_serve();
        if (ucs_list_is_empty(&uct_tcp_parted) ||
            (!is_exit && __atomic_load_n(&uct_tcp_num_live_hubs, __ATOMIC_SEQ_CST) > 0)) {
            return;
        }
        struct pollfd request = {
            ucs_list_first(&uct_tcp_parted, uct_tcp_hub_t, parted_link)->epoll_fd, POLLIN, 0};
        ppoll(&request, 1, &(struct timespec){0, (long)nap}, NULL);
    }
}

/* Workers that were never destroyed will read no more, and their peers must not wait for them. */
__attribute__((destructor(UCT_EXIT_PRIORITY))) static void uct_tcp_parted_at_exit(void)
{
    if (__atomic_load_n(&uct_tcp_num_parted, __ATOMIC_RELAXED) == 0 ||
        pthread_mutex_trylock(&uct_tcp_parted_lock) != 0) {
        return;
    }
    ucs_fork_lock();
    ucs_list_for_each(uct_tcp_hub_t, hub, &uct_tcp_parted, parted_link) {
        ucs_list_for_each(uct_tcp_lane_t, lane, &hub->lanes, link) {
            ucs_fork_forget(lane->dialed != NULL ? lane->dialed->fd : -1);
            ucs_fork_forget(lane->accepted != NULL ? lane->accepted->fd : -1);
        }
    }
    ucs_fork_shut_down_withheld();
    ucs_fork_unlock();
    uct_tcp_parted_await(true);
    pthread_mutex_unlock(&uct_tcp_parted_lock);
}

/* Moves the hub to a worker of its own. False if it has no lanes, or no memory for them. */
static bool uct_tcp_hub_outlive_worker(uct_tcp_hub_t *hub)
{
    uint64_t id = hub->poller.worker->id;

    if (!ucs_list_is_empty(&hub->lanes)) {
        hub->afterlife = malloc(sizeof(*hub->afterlife));
    }
    if (hub->afterlife == NULL) {
        ucs_list_for_each(uct_tcp_lane_t, lane, &hub->lanes, link) {
            uct_tcp_lane_free(lane);
        }
    }
    uct_tcp_hub_detach(hub);
    if (hub->afterlife != NULL) {
        uct_worker_init(hub->afterlife, NULL, false);
        hub->afterlife->id = id;
        uct_tcp_hub_attach(hub, hub->afterlife);
    }
    return hub->afterlife != NULL;
}

void uct_tcp_iface_part(uct_tcp_iface_t *iface)
{
    uct_tcp_hub_t *hub = iface->hub;
    bool is_copy       = hub->generation != ucs_fork_generation();

    ucs_list_for_each(uct_tcp_lane_t, lane, &hub->lanes, link) {
        if (lane->super.iface == &iface->super) {
            uct_tcp_lane_part(lane);
        }
    }
    if (--hub->num_open_ifaces > 0) {
        return;
    }
    if (!uct_tcp_hub_outlive_worker(hub)) {
        uct_tcp_hub_free(hub);
        hub = NULL;
    }
    if (is_copy) {
        return;
    }
    pthread_mutex_lock(&uct_tcp_parted_lock);
    if (hub != NULL) {
        ucs_list_add_tail(&uct_tcp_parted, &hub->parted_link);
        __atomic_add_fetch(&uct_tcp_num_parted, 1, __ATOMIC_RELAXED);
    }
    __atomic_sub_fetch(&uct_tcp_num_live_hubs, 1, __ATOMIC_SEQ_CST);
    uct_tcp_parted_await(false);
    pthread_mutex_unlock(&uct_tcp_parted_lock);
}
