#include "wake.h"

#include <ucs/host/sys.h>
#include <ucs/net/socket.h>
#include <ucs/sys/lock.h>

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/un.h>
#include <unistd.h>

static socklen_t uct_shm_wake_address(const uct_shm_iface_t *iface, uint64_t worker_id,
                                      struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length =
        snprintf(address->sun_path + 1, sizeof(address->sun_path) - 1, "laneway-%s-%016" PRIx64,
                 iface->super.domain->resources->transport, worker_id);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
}

static ucs_status_t uct_shm_wake_open(uct_shm_iface_t *iface)
{
    if (iface->wake_fd < 0 && (iface->wake_fd = ucs_socket_open(AF_UNIX, SOCK_DGRAM)) < 0) {
        return ucs_errno_status("creating a wake-up socket");
    }
    return UCS_OK;
}

ucs_status_t uct_shm_wake_listen(uct_shm_iface_t *iface)
{
    struct sockaddr_un address;
    socklen_t length    = uct_shm_wake_address(iface, iface->super.worker->id, &address);
    ucs_status_t status = uct_shm_wake_open(iface);

    if (status != UCS_OK) {
        return status;
    }
    if (bind(iface->wake_fd, (struct sockaddr *)&address, length) != 0) {
        return ucs_errno_status("naming a wake-up socket");
    }
    return uct_worker_watch_fd(iface->super.worker, iface->wake_fd);
}

void uct_shm_wake_expect(uct_shm_iface_t *iface)
{
    while (recv(iface->wake_fd, NULL, 0, 0) == 0) {
    }
    __atomic_store_n(&iface->inbox->sleeping, ++iface->sleeps, __ATOMIC_RELEASE);
    ucs_full_fence();
}

/* Unread datagrams count against the sender's socket, so a second try takes a fresh one. */
static bool uct_shm_wake_send(uct_shm_iface_t *iface, uint64_t worker_id)
{
    struct sockaddr_un address;
    socklen_t length = uct_shm_wake_address(iface, worker_id, &address);

    if (uct_shm_wake_open(iface) != UCS_OK) {
        return false;
    }
    if (sendto(iface->wake_fd, NULL, 0, MSG_NOSIGNAL, (void *)&address, length) == 0 ||
        errno != EAGAIN) {
        return true;
    }
    int fd = ucs_socket_open(AF_UNIX, SOCK_DGRAM);
    if (fd >= 0) {
        sendto(fd, NULL, 0, MSG_NOSIGNAL, (void *)&address, length);
        ucs_socket_close(fd);
    }
    return fd >= 0;
}

void uct_shm_wake_peer(uct_shm_lane_t *lane)
{
    if (!lane->address.sleeps || lane->peer == NULL) {
        return;
    }
    /* With the fence in uct_shm_wake_expect: we see the sleep, or the sleeper sees what we wrote.
     */
    ucs_full_fence();
    uint64_t sleep = __atomic_load_n(&lane->peer->sleeping, __ATOMIC_ACQUIRE);
    /* Only afterwards are others spared the trouble, since we may be stopped or killed first. */
    if (sleep != 0 && uct_shm_wake_send(uct_shm_lane_iface(lane), lane->super.key.worker_id)) {
        __atomic_compare_exchange_n(&lane->peer->sleeping, &sleep, 0, false, __ATOMIC_RELEASE,
                                    __ATOMIC_RELAXED);
    }
}
