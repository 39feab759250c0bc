#include "pieces.h"

#include <ucs/debug/log.h>
#include <ucs/host/random.h>
#include <ucs/host/sys.h>

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define UCS_GPU_PATIENCE 2 /* seconds, for the other end of the socket */

static struct {
    pthread_once_t once;
    pthread_mutex_t lock;
    uint64_t process;
    uint64_t secret;
    int listener;
} ucs_gpu_server = {PTHREAD_ONCE_INIT, PTHREAD_MUTEX_INITIALIZER, 0, 0, -1};

/* One piece: its size, and its descriptor beside it. */
typedef struct {
    struct msghdr header;
    struct iovec body;
    char control[CMSG_SPACE(sizeof(int))] UCS_ALIGNED(8);
} ucs_gpu_parcel_t;

static void ucs_gpu_server_reset(void)
{
    if (ucs_gpu_server.listener >= 0) {
        close(ucs_gpu_server.listener);
    }
    pthread_mutex_init(&ucs_gpu_server.lock, NULL);
    ucs_gpu_server.listener = -1;
    ucs_gpu_server.process  = ucs_random();
    ucs_gpu_server.secret   = ucs_random();
}

static void ucs_gpu_server_init(void)
{
    ucs_gpu_server_reset();
    pthread_atfork(NULL, NULL, ucs_gpu_server_reset);
}

uint64_t ucs_gpu_process_id(void)
{
    pthread_once(&ucs_gpu_server.once, ucs_gpu_server_init);
    return ucs_gpu_server.process;
}

unsigned ucs_gpu_pieces_list(const ucs_gpu_kind_t *kind, uint64_t address, uint64_t length,
                             ucs_gpu_piece_t *extent, uint64_t *sizes)
{
    ucs_gpu_piece_t piece;
    unsigned count = 0;

    for (uint64_t next = address; next - address < length; next = piece.base + piece.size) {
        if (count == UCS_GPU_MAX_PIECES || !kind->piece_of(next, &piece)) {
            return 0;
        }
        *extent = count == 0 ? (ucs_gpu_piece_t){piece.base, 0, 0} : *extent;
        extent->size += piece.size;
        extent->id = (extent->id ^ extent->id >> 29 ^ piece.id) * UCS_HASH_MULTIPLIER;
        if (sizes != NULL) {
            sizes[count] = piece.size;
        }
        count++;
    }
    return count;
}

/* Keeps a stray or stale request out. Another user's is kept out by its credentials. */
static uint64_t ucs_gpu_proof(uint64_t base, uint64_t size)
{
    return ((ucs_gpu_server.secret ^ base) * UCS_HASH_MULTIPLIER ^ size) * UCS_HASH_MULTIPLIER;
}

static socklen_t ucs_gpu_socket_name(uint64_t process, struct sockaddr_un *name)
{
    *name = (struct sockaddr_un){AF_UNIX};
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 +
                       (size_t)sprintf(name->sun_path + 1, "laneway-gpu-%016" PRIx64, process));
}

static bool ucs_gpu_socket_is_ours(int fd)
{
    struct ucred peer;
    socklen_t size = sizeof(peer);

    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

static void ucs_gpu_socket_limit_waits(int fd)
{
    struct timeval patience = {UCS_GPU_PATIENCE, 0};

    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
}

static struct cmsghdr *ucs_gpu_parcel_init(ucs_gpu_parcel_t *parcel, void *size)
{
    *parcel = (ucs_gpu_parcel_t){{.msg_iov        = &parcel->body,
                                  .msg_iovlen     = 1,
                                  .msg_control    = parcel->control,
                                  .msg_controllen = sizeof(parcel->control)},
                                 {size, sizeof(uint64_t)}};
    return (struct cmsghdr *)parcel->control;
}

static bool ucs_gpu_send_piece(int socket, int fd, uint64_t size)
{
    ucs_gpu_parcel_t parcel;
    struct cmsghdr *rights = ucs_gpu_parcel_init(&parcel, &size);

    if (fd < 0) {
        return false;
    }
    rights->cmsg_len   = CMSG_LEN(sizeof(int));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type  = SCM_RIGHTS;
    memcpy(CMSG_DATA(rights), &fd, sizeof(fd));
    bool is_sent = sendmsg(socket, &parcel.header, MSG_NOSIGNAL) == sizeof(size);
    close(fd);
    return is_sent;
}

static void ucs_gpu_serve(int socket, uint64_t *sizes)
{
    ucs_gpu_export_t asked;
    ucs_gpu_memory_t memory;
    ucs_gpu_piece_t extent;
    uint64_t proof;
    int saved;

    ucs_gpu_socket_limit_waits(socket);
    if (!ucs_gpu_socket_is_ours(socket) ||
        recv(socket, &asked, sizeof(asked), 0) != sizeof(asked)) {
        return;
    }
    memcpy(&proof, asked.handle, sizeof(proof));
    if (proof != ucs_gpu_proof(asked.base, asked.size) ||
        !ucs_gpu_detect((void *)asked.base, &memory) || !ucs_gpu_enter(&memory, &saved)) {
        return;
    }
    unsigned count = ucs_gpu_pieces_list(memory.kind, asked.base, asked.size, &extent, sizes);
    for (unsigned i = 0;
         i < count && extent.id == asked.id &&
         ucs_gpu_send_piece(socket, memory.kind->export_piece(extent.base), sizes[i]);
         i++) {
        extent.base += sizes[i];
    }
    memory.kind->leave(saved);
}

static void *ucs_gpu_server_run(void *listener)
{
    static uint64_t sizes[UCS_GPU_MAX_PIECES];

    for (;;) {
        int socket = accept4((int)(intptr_t)listener, NULL, NULL, SOCK_CLOEXEC);
        if (socket >= 0) {
            ucs_gpu_serve(socket, sizes);
            close(socket);
        } else if (errno == EBADF || errno == ENOTSOCK || errno == EINVAL) {
            return NULL;
        } else if (!ucs_fd_limit_raise()) {
            usleep(10000);
        }
    }
}

static int ucs_gpu_server_start(uint64_t process)
{
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    struct sockaddr_un name;
    socklen_t length = ucs_gpu_socket_name(process, &name);
    pthread_t thread;

    if (fd >= 0 && bind(fd, (struct sockaddr *)&name, length) == 0 && listen(fd, SOMAXCONN) == 0 &&
        ucs_thread_start(&thread, ucs_gpu_server_run, (void *)(intptr_t)fd) == 0) {
        pthread_detach(thread);
        return fd;
    }
    if (fd >= 0) {
        close(fd);
    }
    return -1;
}

bool ucs_gpu_pieces_offer(const ucs_gpu_piece_t *extent, void *proof)
{
    uint64_t process = ucs_gpu_process_id();
    uint64_t word    = ucs_gpu_proof(extent->base, extent->size);

    memcpy(proof, &word, sizeof(word));
    pthread_mutex_lock(&ucs_gpu_server.lock);
    if (ucs_gpu_server.listener < 0) {
        ucs_gpu_server.listener = ucs_gpu_server_start(process);
    }
    bool is_listening = ucs_gpu_server.listener >= 0;
    pthread_mutex_unlock(&ucs_gpu_server.lock);
    return is_listening;
}

/* The kernel drops a descriptor for which there is no room, so room is made first. */
static int ucs_gpu_receive_piece(int socket, uint64_t *size)
{
    ucs_gpu_parcel_t parcel;
    struct cmsghdr *rights = ucs_gpu_parcel_init(&parcel, size);
    int fd                 = dup(socket);
    ssize_t length;

    if (fd >= 0) {
        close(fd);
    } else {
        ucs_fd_limit_raise();
    }
    while ((length = recvmsg(socket, &parcel.header, MSG_CMSG_CLOEXEC)) < 0 && errno == EINTR) {
    }
    if (length <= 0 || parcel.header.msg_controllen < CMSG_LEN(sizeof(int))) {
        return -1;
    }
    memcpy(&fd, CMSG_DATA(rights), sizeof(fd));
    return fd;
}

ucs_gpu_pieces_t *ucs_gpu_pieces_fetch(const ucs_gpu_export_t *exported)
{
    ucs_gpu_pieces_t *pieces = calloc(1, sizeof(*pieces));
    int fd                   = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    struct sockaddr_un name;
    socklen_t length = ucs_gpu_socket_name(exported->process, &name);
    uint64_t total   = 0;

    ucs_gpu_socket_limit_waits(fd);
    if (pieces != NULL && connect(fd, (struct sockaddr *)&name, length) == 0 &&
        ucs_gpu_socket_is_ours(fd) && send(fd, exported, sizeof(*exported), MSG_NOSIGNAL) > 0) {
        while (total < exported->size && pieces->count < UCS_GPU_MAX_PIECES &&
               (pieces->fds[pieces->count] =
                    ucs_gpu_receive_piece(fd, &pieces->sizes[pieces->count])) >= 0) {
            total += pieces->sizes[pieces->count++];
        }
    }
    if (fd >= 0) {
        close(fd);
    }
    if (total == exported->size && total > 0) {
        return pieces;
    }
    ucs_log_distinct(UCS_LOG_LEVEL_DIAG, "a peer's GPU descriptors did not come: it is another "
                                         "user's, in another network namespace, or gone");
    ucs_gpu_pieces_free(pieces);
    return NULL;
}

void ucs_gpu_pieces_free(ucs_gpu_pieces_t *pieces)
{
    for (unsigned i = 0; pieces != NULL && i < pieces->count; i++) {
        close(pieces->fds[i]);
    }
    free(pieces);
}
