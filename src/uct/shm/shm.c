/* The transport's domain and iface. */
#include "shm.h"

#include <ucs/debug/log.h>
#include <ucs/host/sys.h>
#include <ucs/sys/copy.h>
#include <ucs/sys/lock.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#define UCT_SHM_OPTIONS(X) \
    X(string, directory, "POSIX_DIR", "/dev/shm", \
      "For containers on one host that share only a directory, best a tmpfs: keep the posix " \
      "transport's memory in files there. With /dev/shm no file is made.") \
    X(flag, allow_ptrace, "LANEWAY_ALLOW_PTRACE", "y", \
      "Under Yama's ptrace_scope 1, let this user's other processes read this one, as " \
      "cross-memory copies need.")

UCS_OPTIONS_DECLARE(uct_shm, UCT_SHM_OPTIONS);
UCS_OPTIONS_DEFINE(uct_shm, UCT_SHM_OPTIONS);

_Static_assert(sizeof(uct_shm_name_t) == sizeof(uct_shared_key_t), "a key is a segment's name");

extern const uct_transport_t uct_shm_transport;

static ucs_status_t uct_shm_domain_open(uct_shm_kind_t kind, bool allows_cma, bool is_last,
                                        uct_domain_list_t *list)
{
    uct_shm_domain_t *domain = calloc(1, sizeof(*domain));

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
    pthread_mutex_init(&domain->ifaces_lock, NULL);
    ucs_list_init(&domain->ifaces);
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
    if (cma && options.allow_ptrace) {
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0); /* fails without Yama */
    }
    if (sysv) {
        status = uct_shm_domain_open(UCT_SHM_SYSV, cma, !posix, list);
    }
    if (!posix || status != UCS_OK) {
        return status;
    }
    bool is_named =
        strcmp(options.directory, "/dev/shm") != 0 && uct_shm_file_use_directory(options.directory);
    return uct_shm_domain_open(is_named ? UCT_SHM_FILE : UCT_SHM_MEMFD, cma, true, list);
}

static void uct_shm_domain_close(uct_domain_t *domain)
{
    free(domain);
}

/* Peers keep an inbox in being, so a second segment, which only we map, shows that we live. */
static void uct_shm_iface_create_sysv(uct_shm_iface_t *iface, uct_shm_name_t *life)
{
    iface->life = uct_shm_segment_create(UCT_SHM_SYSV, NULL, ucs_page_size(), life);
    if (iface->life != NULL) {
        madvise(iface->life, ucs_page_size(), MADV_DONTFORK);
        iface->mapping =
            uct_shm_inbox_create(UCT_SHM_SYSV, iface->super.worker->id, &iface->address.inbox);
    }
}

static ucs_status_t uct_shm_iface_create_inbox(uct_shm_iface_t *iface)
{
    const uct_shm_domain_t *domain = uct_shm_iface_domain(iface);
    const uct_worker_t *worker     = iface->super.worker;
    uct_shm_name_t life;

    if (domain->kind == UCT_SHM_SYSV) {
        uct_shm_iface_create_sysv(iface, &life);
    } else {
        iface->mapping = uct_shm_inbox_create(domain->kind, worker->id, &iface->address.inbox);
        life           = iface->address.inbox;
    }
    if (iface->mapping == NULL && domain->kind == UCT_SHM_FILE) {
        ucs_warn_once("UCX_POSIX_DIR is left unused, since no file can be made there: %s",
                      strerror(errno));
    } else if (iface->mapping == NULL && domain->is_last && !iface->is_standby) {
        ucs_warn_once("shared memory is left out, since %zu MiB of it cannot be mapped (%s): see "
                      "ulimit -n, ulimit -v and kernel.shmmni",
                      sizeof(uct_shm_inbox_t) / UCS_MIB, strerror(errno));
    }
    if (iface->mapping == NULL) {
        return UCS_ERR_NO_DEVICE;
    }
    uct_shm_inbox_t *inbox = iface->inbox = iface->mapping->inbox;
    ucs_numa_prefer(inbox, sizeof(*inbox), -1);
    inbox->worker_id     = worker->id;
    inbox->secret        = worker->secret;
    inbox->domain_id     = domain->super.id;
    inbox->id_address    = (uintptr_t)&worker->id;
    inbox->life          = life;
    inbox->pid           = (uint32_t)getpid();
    inbox->pid_namespace = domain->pid_namespace;
    inbox->allows_cma    = domain->allows_cma;
    uct_shm_regions_publish(iface);
    return UCS_OK;
}

static void uct_shm_iface_close(uct_iface_t *base)
{
    uct_shm_iface_t *iface = (uct_shm_iface_t *)base;

    ucs_list_for_each(uct_shm_lane_t, lane, &iface->lanes, link) {
        if (!lane->closing) {
            uct_shm_lane_close(&lane->super);
        }
        /* No time limit would be safe: a writer that is stopped may resume. */
        for (unsigned spins = 0; uct_shm_lane_is_in_use(lane); ucs_spin_wait(&spins)) {
            lane->peer_dead = !uct_shm_inbox_is_alive(lane->peer, ucs_time_now() - UCS_MSEC);
        }
        uct_shm_lane_free(lane);
    }
    if (iface->mapping != NULL) {
        uct_shm_regions_withdraw(iface);
        __atomic_store_n(&iface->inbox->closed, 1, __ATOMIC_SEQ_CST);
        uct_shm_segment_withdraw(&iface->address.inbox);
        uct_shm_inbox_detach(iface->mapping);
    }
    if (iface->life != NULL) {
        munmap(iface->life, ucs_page_size());
    }
    if (iface->wake_fd >= 0) {
        uct_worker_unwatch_fd(base->worker, iface->wake_fd);
        close(iface->wake_fd);
    }
    ucs_hash_cleanup(&iface->unjoined);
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
    ucs_list_init(&iface->warming);
    ucs_list_init(&iface->lanes);
    ucs_hash_init(&iface->unjoined);
    iface->wake_fd               = -1;
    iface->next_check            = worker->now + UCS_MSEC;
    iface->next_full_check       = worker->now + UCS_SEC;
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
    /* Where lines cross slowly, one copy by the kernel is no slower than two of ours as soon as a
     * message takes several records. Elsewhere, or if that copy starts slowly, it needs the help
     * of both cores. */
    bool gets_early              = ucs_copy_waits_for_lines() && !ucs_kernel_copy_starts_slowly();
    iface->super.rndv_threshold  = gets_early ? UCT_SHM_MIN_GET : UCT_SHM_MIN_JOB;
    iface->super.max_eager_limit = ucs_copy_waits_for_lines() ? 0 : UCT_SHM_LARGE_SIZE;
    iface->super.rma_threshold   = 16 * UCS_KIB;
    iface->super.latency         = 100e-9;
    iface->super.bandwidth       = 10e9;
    if (iface->is_standby) {
        uct_poller_schedule(&iface->super.poller, 0);
    } else {
        uct_poller_activate(&iface->super.poller);
    }
    *iface_p = &iface->super;
    return UCS_OK;
}

static bool uct_shm_domain_can_name(const uct_shm_domain_t *domain, const uct_shm_name_t *name)
{
    return name->name_space == (name->pid == 0 ? domain->ipc_namespace : domain->pid_namespace);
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
    } else if (uct_shm_name_kind(&address->inbox) != uct_shm_iface_domain(iface)->kind) {
        *why = "it has the other kind of shared memory";
    } else if (address->inbox.name_space != iface->address.inbox.name_space) {
        *why = elsewhere[uct_shm_name_kind(&address->inbox)];
    } else if ((address->sleeps || iface->address.sleeps) &&
               address->net_namespace != iface->address.net_namespace) {
        *why = "wake-ups cannot cross into its network namespace";
    } else {
        return 1;
    }
    return 0;
}

static void *uct_shm_mem_alloc(uct_domain_t *base, void *fixed, size_t length,
                               uct_shared_key_t *key)
{
    const uct_shm_domain_t *domain = (uct_shm_domain_t *)base;
    uct_shm_name_t name            = {0};
    void *memory                   = NULL;

    if (domain->kind == UCT_SHM_SYSV) {
        memory = uct_shm_segment_create(UCT_SHM_SYSV, fixed, length, &name);
    }
    if (memory == NULL) {
        memory = uct_shm_segment_create(UCT_SHM_MEMFD, fixed, length, &name);
    }
    memcpy(key, &name, sizeof(name));
    return memory;
}

static void *uct_shm_mem_attach(uct_domain_t *base, const uct_shared_key_t *key, size_t length)
{
    uct_shm_name_t name;

    memcpy(&name, key, sizeof(name));
    return uct_shm_domain_can_name((uct_shm_domain_t *)base, &name)
               ? uct_shm_segment_attach(&name, length)
               : NULL;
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
    .prefers_get  = uct_shm_prefers_get,
    .get          = uct_shm_get,
    .put          = uct_shm_put,
    .mem_reg      = uct_shm_mem_reg,
    .mem_dereg    = uct_shm_mem_dereg,
    .mem_alloc    = uct_shm_mem_alloc,
    .mem_attach   = uct_shm_mem_attach,
    .mem_withdraw = uct_shm_mem_withdraw,
};
