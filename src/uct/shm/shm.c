/* The transport's domain and iface. */
#include "file.h"
#include "progress.h"
#include "region.h"
#include "ring.h"
#include "tracer.h"
#include "transfer.h"
#include "wake.h"

#include <ucs/debug/log.h>
#include <ucs/host/sys.h>
#include <ucs/net/socket.h>
#include <ucs/sys/lock.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define UCT_SHM_OPTIONS(X) \
    X(string, directory, "POSIX_DIR", "/dev/shm", \
      "For containers on one host that share only a directory, best a tmpfs: keep the posix " \
      "transport's memory in files there. With /dev/shm no file is made.") \
    X(flag, allow_ptrace, "LANEWAY_ALLOW_PTRACE", "y", \
      "Under Yama's ptrace_scope 1, let this process's peers read it, as cross-memory " \
      "copies need: those of its job, or all of this user's once it has packed a key or met " \
      "an unrelated peer.")

/* Below this, a round trip and a system call cost more than a second copy. */
#define UCT_SHM_RNDV_THRESHOLD (32 * UCS_KIB)

UCS_OPTIONS_DECLARE(uct_shm, UCT_SHM_OPTIONS);
UCS_OPTIONS_DEFINE(uct_shm, UCT_SHM_OPTIONS);

_Static_assert(sizeof(uct_shm_name_t) == sizeof(uct_shared_key_t), "a key is a segment's name");

extern const uct_transport_t uct_shm_transport;

static ucs_status_t uct_shm_domain_open(uct_shm_kind_t kind, bool allows_cma, bool allows_ptrace,
                                        bool is_last, uct_domain_list_t *list)
{
    uct_shm_domain_t *domain = calloc(1, sizeof(*domain));
    const char *preloaded    = getenv("LD_PRELOAD");

    if (domain == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    uct_domain_init(&domain->super, &uct_shm_transport);
    domain->resources[0]    = (uct_resource_t){kind == UCT_SHM_SYSV ? "sysv" : "posix", "memory"};
    domain->resources[1]    = (uct_resource_t){"cma", "memory"};
    domain->super.resources = domain->resources;
    domain->super.num_resources = allows_cma && is_last ? 2 : 1;
    domain->kind                = kind;
    domain->is_last             = is_last;
    domain->allows_cma          = allows_cma;
    domain->ipc_namespace       = ucs_namespace_id(UCS_NAMESPACE_IPC);
    domain->pid_namespace       = ucs_namespace_id(UCS_NAMESPACE_PID);
    domain->allows_ptrace       = allows_cma && allows_ptrace;
    domain->pid                 = getpid();
    domain->is_memchecked = preloaded != NULL && strstr(preloaded, "vgpreload_memcheck") != NULL;
    pthread_mutex_init(&domain->lock, NULL);
    ucs_list_init(&domain->entrances);
    uct_shm_tracer_hold();
    return uct_domain_append(list, &domain->super);
}

/* System V comes first: it needs neither a descriptor nor the right to look into /proc. */
static ucs_status_t uct_shm_domains_open(uct_selection_t *selection, const ucs_config_t *config,
                                         uct_domain_list_t *list)
{
    bool sysv  = uct_selection_has_transport(selection, "sysv");
    bool posix = uct_selection_has_transport(selection, "posix");
    bool cma   = uct_selection_has_transport(selection, "cma");
    uct_shm_config_t options;
    ucs_status_t status = ucs_config_fill(config, uct_shm_options, &options);

    if (status != UCS_OK || !(sysv || posix) ||
        !uct_selection_has_device(selection, UCT_DEVICE_SHM, "memory")) {
        return status;
    }
    if (sysv) {
        status = uct_shm_domain_open(UCT_SHM_SYSV, cma, options.allow_ptrace, !posix, list);
    }
    if (!posix || status != UCS_OK) {
        return status;
    }
    bool is_named =
        strcmp(options.directory, "/dev/shm") != 0 && uct_shm_file_use_directory(options.directory);
    return uct_shm_domain_open(is_named ? UCT_SHM_FILE : UCT_SHM_MEMFD, cma, options.allow_ptrace,
                               true, list);
}

static void uct_shm_domain_close(uct_domain_t *domain)
{
    uct_shm_regions_withdraw((uct_shm_domain_t *)domain, true);
    if (((uct_shm_domain_t *)domain)->pid == getpid()) {
        uct_shm_tracer_release();
    }
    free(domain);
}

/* Peers and forked children keep an inbox in being, so a second segment, which only this process
 * maps, shows that it lives. A memfd is known by its descriptor, which does the same. */
static bool uct_shm_iface_create_segments(uct_shm_iface_t *iface, uct_shm_kind_t kind)
{
    if (kind != UCT_SHM_MEMFD) {
        iface->life_page = uct_shm_segment_create(kind, ucs_page_size(), &iface->life);
        if (iface->life_page == NULL) {
            return false;
        }
        madvise(iface->life_page, ucs_page_size(), MADV_DONTFORK);
    }
    iface->view = uct_shm_inbox_create(kind, iface->super.worker->id, &iface->address.inbox);
    if (kind == UCT_SHM_MEMFD) {
        iface->life = iface->address.inbox;
    }
    return iface->view != NULL;
}

static ucs_status_t uct_shm_iface_create_inbox(uct_shm_iface_t *iface)
{
    const uct_shm_domain_t *domain = uct_shm_iface_domain(iface);
    const uct_worker_t *worker     = iface->super.worker;

    if (!uct_shm_iface_create_segments(iface, domain->kind)) {
        if (domain->kind == UCT_SHM_FILE) {
            ucs_warn_once("UCX_POSIX_DIR is left unused, since no file can be made there: %s",
                          strerror(errno));
        } else if (domain->is_last && !iface->is_standby) {
            ucs_warn_once("shared memory is left out, since %zu MiB of it cannot be mapped (%s): "
                          "see ulimit -n, -v, -f and -l, and kernel.shmmni",
                          UCT_SHM_INBOX_SIZE / UCS_MIB, strerror(errno));
        }
        return UCS_ERR_NO_DEVICE;
    }
    uct_shm_inbox_t *inbox = iface->inbox = iface->view->base;
    inbox->worker_id                      = worker->id;
    inbox->secret                         = worker->secret;
    inbox->domain_id                      = domain->super.id;
    inbox->id_address                     = (uintptr_t)&worker->id;
    inbox->life                           = iface->life.id;
    inbox->kind                           = domain->kind;
    inbox->pid                            = (uint32_t)getpid();
    inbox->pid_namespace                  = domain->pid_namespace;
    inbox->allows_cma                     = domain->allows_cma;
    return uct_shm_regions_publish(iface);
}

static void uct_shm_iface_close_lanes(uct_shm_iface_t *iface, bool is_ours)
{
    ucs_list_for_each(uct_shm_lane_t, lane, &iface->lanes, link) {
        if (is_ours && !lane->closing) {
            uct_shm_lane_close(&lane->super);
        }
        /* No time limit would be safe: a writer that is stopped may resume. */
        for (unsigned spins = 0; is_ours && uct_shm_lane_is_in_use(lane); ucs_spin_wait(&spins)) {
            lane->peer_dead = !uct_shm_inbox_is_alive(lane->head_view, ucs_time_now() - UCS_MSEC);
        }
        uct_shm_lane_free(lane, false);
    }
}

/* A forked child only unmaps and closes its copies. */
static void uct_shm_iface_close(uct_iface_t *base)
{
    uct_shm_iface_t *iface = (uct_shm_iface_t *)base;
    bool is_ours           = iface->inbox == NULL || iface->inbox->pid == (uint32_t)getpid();

    uct_shm_iface_close_lanes(iface, is_ours);
    if (iface->view != NULL && is_ours) {
        __atomic_store_n(&iface->inbox->closed, 1, __ATOMIC_SEQ_CST);
        uct_shm_regions_withdraw(uct_shm_iface_domain(iface), false);
    }
    if (iface->view != NULL && (is_ours || iface->address.inbox.kind == UCT_SHM_MEMFD)) {
        uct_shm_segment_withdraw(&iface->address.inbox);
    }
    uct_shm_view_close(&iface->view);
    if (iface->life_page != NULL && is_ours) {
        uct_shm_segment_withdraw(&iface->life);
        munmap(iface->life_page, ucs_page_size());
    }
    if (iface->wake_fd >= 0) {
        if (is_ours) {
            uct_worker_unwatch_fd(base->worker, iface->wake_fd);
        }
        ucs_socket_close(iface->wake_fd);
    }
    ucs_hash_cleanup(&iface->unjoined);
    ucs_idtable_cleanup(&iface->loans);
    ucs_mpool_cleanup(&iface->transfers);
    free(iface->known_regions);
    free(iface->readers);
    free(iface);
}

static bool uct_shm_worker_has_iface(const uct_worker_t *worker)
{
    for (unsigned i = 0; i < UCT_MAX_POLLERS; i++) {
        if (worker->pollers[i] != NULL && worker->pollers[i]->ops.progress == uct_shm_progress) {
            return true;
        }
    }
    return false;
}

static ucs_status_t uct_shm_iface_open(uct_domain_t *domain, uct_worker_t *worker, uint8_t index,
                                       uct_iface_t **iface_p)
{
    uct_shm_iface_t *iface = calloc(1, sizeof(*iface));

    if (iface == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    iface->is_standby = uct_shm_worker_has_iface(worker);
    uct_iface_init(&iface->super, domain, worker, index);
    ucs_list_init(&iface->waiting);
    ucs_list_init(&iface->lanes);
    ucs_hash_init(&iface->unjoined);
    uct_shm_transfers_init(iface);
    iface->wake_fd               = -1;
    iface->next_check            = worker->now + UCS_MSEC;
    iface->next_sweep            = worker->now + UCS_SEC;
    iface->address.version       = UCT_SHM_VERSION;
    iface->address.sleeps        = worker->wakeup;
    iface->address.user          = geteuid();
    iface->address.net_namespace = ucs_namespace_id(UCS_NAMESPACE_NET);

    ucs_status_t status = uct_shm_iface_create_inbox(iface);
    if (status == UCS_OK && worker->wakeup) {
        status = uct_shm_wake_listen(iface);
    }
    if (status != UCS_OK) {
        uct_shm_iface_close(&iface->super);
        return status;
    }
    memcpy(iface->super.address, &iface->address, sizeof(iface->address));
    iface->super.address_length = sizeof(iface->address);
    iface->super.rndv_threshold = UCT_SHM_RNDV_THRESHOLD;
    iface->super.visits         = &iface->inbox->claims_end;
    iface->super.latency        = 100e-9;
    iface->super.bandwidth      = 10e9;
    uct_poller_schedule(&iface->super.poller, iface->is_standby ? 0 : iface->next_sweep);
    if (!iface->is_standby) {
        uct_poller_activate(&iface->super.poller);
    }
    *iface_p = &iface->super;
    return UCS_OK;
}

static unsigned uct_shm_reachable(const uct_iface_t *base, const uct_peer_t *peer, const char **why)
{
    const uct_shm_iface_t *iface         = (const uct_shm_iface_t *)base;
    const uct_shm_address_t *address     = peer->address;
    static const char *const elsewhere[] = {[UCT_SHM_SYSV]  = "it is in another IPC namespace",
                                            [UCT_SHM_MEMFD] = "it is in another PID namespace",
                                            [UCT_SHM_FILE]  = "it has another UCX_POSIX_DIR"};

    if (peer->host_id != ucs_host_id()) {
        *why = "it is on another host";
    } else if (peer->address_length != sizeof(*address) || address->version != UCT_SHM_VERSION) {
        *why = "its shared memory has another layout version";
    } else if (address->user != iface->address.user) {
        *why = "it belongs to another user";
    } else if (address->inbox.kind != uct_shm_iface_domain(iface)->kind) {
        *why = "it has the other kind of shared memory";
    } else if (address->inbox.name_space != iface->address.inbox.name_space) {
        *why = elsewhere[address->inbox.kind];
    } else if ((address->sleeps || iface->address.sleeps) &&
               address->net_namespace != iface->address.net_namespace) {
        *why = "wake-ups cannot cross into its network namespace";
    } else {
        return 1;
    }
    return 0;
}

/* Past its share of segments and descriptors, the caller makes do with private memory. */
static void *uct_shm_mem_alloc(uct_domain_t *base, size_t length, uct_shared_key_t *key)
{
    const uct_shm_domain_t *domain = (uct_shm_domain_t *)base;
    uct_shm_name_t name            = {0};
    void *memory                   = NULL;

    if (domain->kind == UCT_SHM_SYSV && uct_shm_segment_is_affordable(UCT_SHM_SYSV)) {
        memory = uct_shm_segment_create(UCT_SHM_SYSV, length, &name);
    }
    if (memory == NULL && uct_shm_segment_is_affordable(UCT_SHM_MEMFD)) {
        memory = uct_shm_segment_create(UCT_SHM_MEMFD, length, &name);
    }
    memcpy(key, &name, sizeof(name));
    return memory;
}

static void *uct_shm_mem_attach(uct_domain_t *base, const uct_shared_key_t *key, size_t length)
{
    const uct_shm_domain_t *domain = (uct_shm_domain_t *)base;
    uct_shm_name_t name;

    memcpy(&name, key, sizeof(name));
    return (name.kind == UCT_SHM_SYSV && name.name_space == domain->ipc_namespace) ||
                   (name.kind == UCT_SHM_MEMFD && name.name_space == domain->pid_namespace)
               ? uct_shm_segment_attach(&name, length, 0, length)
               : NULL;
}

/* Whoever is given the key may come while this process computes. */
static void uct_shm_mem_publish(uct_domain_t *base)
{
    if (((uct_shm_domain_t *)base)->allows_ptrace) {
        uct_shm_tracer_admit(0);
    }
}

static void uct_shm_mem_withdraw(uct_domain_t *base, const uct_shared_key_t *key)
{
    uct_shm_name_t name;

    memcpy(&name, key, sizeof(name));
    uct_shm_segment_withdraw(&name);
}

const uct_transport_t uct_shm_transport = {
    .name         = "shm",
    .wire_id      = UCT_WIRE_ID_SHM,
    .options      = uct_shm_options,
    .domains_open = uct_shm_domains_open,
    .domain_close = uct_shm_domain_close,
    .iface_open   = uct_shm_iface_open,
    .iface_close  = uct_shm_iface_close,
    .reachable    = uct_shm_reachable,
    .poller       = {.progress = uct_shm_progress, .tick = uct_shm_tick, .arm = uct_shm_arm},
    .lane_open    = uct_shm_lane_open,
    .lane_close   = uct_shm_lane_close,
    .send         = uct_shm_send,
    .inject       = uct_shm_inject,
    .get          = uct_shm_get,
    .put          = uct_shm_put,
    .lend         = uct_shm_lend,
    .take_back    = uct_shm_take_back,
    .mem_publish  = uct_shm_mem_publish,
    .mem_reg      = uct_shm_mem_reg,
    .mem_dereg    = uct_shm_mem_dereg,
    .mem_alloc    = uct_shm_mem_alloc,
    .mem_attach   = uct_shm_mem_attach,
    .mem_withdraw = uct_shm_mem_withdraw,
};
