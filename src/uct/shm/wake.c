/* Waking a sleeping peer: an empty datagram to an abstract socket, which leaves no file. */
#include "shm.h"

#include <ucs/host/sys.h>
#include <ucs/net/socket.h>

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

void uct_shm_wake_clear(uct_shm_iface_t *iface)
{
    while (recv(iface->wake_fd, NULL, 0, 0) == 0) {
    }
}

void uct_shm_wake_peer(uct_shm_lane_t *lane)
{
    uct_shm_iface_t *iface = uct_shm_lane_iface(lane);
    struct sockaddr_un address;

    /* Both sides exchange `sleeping`: either we see it set, or the sleeper sees what we wrote. */
    if (!lane->peer_sleeps || lane->peer == NULL ||
        !__atomic_exchange_n(&lane->peer->inbox->sleeping, 0, __ATOMIC_SEQ_CST)) {
        return;
    }
    socklen_t length = uct_shm_wake_address(iface, lane->super.key.worker_id, &address);
    for (int attempt = 0; attempt < 2; attempt++) {
        /* Unread datagrams count against the sender's socket, so the retry takes a fresh one. */
        int fd    = attempt == 0 && uct_shm_wake_open(iface) == UCS_OK
                        ? iface->wake_fd
                        : ucs_socket_open(AF_UNIX, SOCK_DGRAM);
        bool full = sendto(fd, NULL, 0, MSG_NOSIGNAL, (struct sockaddr *)&address, length) < 0 &&
                    errno == EAGAIN;
        if (fd >= 0 && fd != iface->wake_fd) {
            close(fd);
        }
        if (!full) {
            return;
        }
    }
}
