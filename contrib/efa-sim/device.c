/* Devices, protection domains, address handles and memory regions. */
#include "sim.h"

#include <dlfcn.h>
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

#define SIM_NODE_PREFIX "/dev/infiniband/uverbs"

static const struct {
    const char *name;
    uint32_t caps;
    uint16_t inline_size;
    bool has_events;
} sim_profiles[] = {
    {"read-write", SIM_CAPS_READ | SIM_CAPS_RNR | SIM_CAPS_SGID | SIM_CAPS_WRITE, 32, true},
    {"read-only", SIM_CAPS_READ | SIM_CAPS_RNR | SIM_CAPS_SGID, 32, true},
    {"send-only", 0, 32, false},
    {"wide", SIM_CAPS_READ | SIM_CAPS_RNR | SIM_CAPS_SGID | SIM_CAPS_WRITE, SIM_MAX_INLINE, true},
};

static struct ibv_device sim_devices[SIM_MAX_DEVICES];
static long sim_locked_bytes;

union ibv_gid sim_gid(uint32_t node)
{
    return (union ibv_gid){.global = {htobe64(0xfe80ULL << 48), htobe64(0xefaULL << 32 | node)}};
}

struct ibv_device **ibv_get_device_list(int *count)
{
    struct ibv_device **list = calloc(SIM_MAX_DEVICES + 1, sizeof(struct ibv_device *));
    int i                    = 0;

    sim_attach();
    SIM_LOCK(NULL);
    for (; list != NULL && i < SIM_MAX_DEVICES && i < sim_settings.devices; i++) {
        struct ibv_device *device = list[i] = &sim_devices[i];
        device->node_type                   = IBV_NODE_UNSPECIFIED;
        device->transport_type              = IBV_TRANSPORT_UNSPECIFIED;
        snprintf(device->name, sizeof(device->name), "efa_%d", i);
        snprintf(device->dev_name, sizeof(device->dev_name), "uverbs%d", i);
        snprintf(device->ibdev_path, sizeof(device->ibdev_path), "%s/class/infiniband/efa_%d",
                 ibv_get_sysfs_path(), i);
    }
    if (count != NULL) {
        *count = i;
    }
    return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
    free((void *)list);
}

const char *ibv_get_device_name(struct ibv_device *device)
{
    return device->name;
}

int ibv_get_device_index(struct ibv_device *device)
{
    return (int)(device - sim_devices);
}

static uint32_t sim_node(struct ibv_device *device)
{
    return (uint32_t)(sim_settings.host * SIM_MAX_DEVICES + (device - sim_devices));
}

__be64 ibv_get_device_guid(struct ibv_device *device)
{
    return sim_gid(sim_node(device)).global.interface_id;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    *attr = (struct ibv_device_attr){
        .node_guid      = ibv_get_device_guid(context->device),
        .max_mr_size    = SIM_MAX_REGION,
        .page_size_cap  = ~0xfffULL,
        .vendor_id      = 0x1d0f,
        .vendor_part_id = sim_context(context)->caps & SIM_CAPS_READ ? 0xefa1 : 0xefa0,
        .max_qp         = SIM_MAX_QUEUES,
        .max_qp_wr      = SIM_MAX_SENDS,
        .max_sge        = 2,
        .max_sge_rd     = 1,
        .max_cq         = SIM_MAX_QUEUES,
        .max_cqe        = SIM_MAX_DEPTH,
        .max_mr         = SIM_MAX_KEYS,
        .max_pd         = SIM_MAX_QUEUES,
        .max_ah         = SIM_MAX_AHS,
        .max_pkeys      = 1,
        .phys_port_cnt  = 1};
    return 0;
}

static int sim_query_device_ex(struct ibv_context *context,
                               const struct ibv_query_device_ex_input *input,
                               struct ibv_device_attr_ex *attr, size_t size)
{
    memset(attr, 0, size);
    return ibv_query_device(context, &attr->orig_attr);
}

static int sim_query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr,
                          size_t size)
{
    struct ibv_port_attr all = {.state        = IBV_PORT_ACTIVE,
                                .max_mtu      = IBV_MTU_4096,
                                .active_mtu   = IBV_MTU_4096,
                                .gid_tbl_len  = 1,
                                .max_msg_sz   = SIM_MAX_PACKET,
                                .pkey_tbl_len = 1,
                                .max_vl_num   = 1,
                                .active_width = 2,
                                .active_speed = 32,
                                .phys_state   = 5};

    memset(attr, 0, size);
    memcpy(attr, &all, size < sizeof(all) ? size : sizeof(all));
    return port == 1 ? 0 : EINVAL;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr)
{
    return sim_query_port(context, port, (struct ibv_port_attr *)attr,
                          offsetof(struct ibv_port_attr, port_cap_flags2));
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
    *gid = sim_gid(sim_context(context)->node);
    return port == 1 && index == 0 ? 0 : -1;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
    *pkey = 0xffff;
    return port == 1 && index == 0 ? 0 : -1;
}

int efadv_query_device(struct ibv_context *context, struct efadv_device_attr *attr, uint32_t size)
{
    const sim_context_t *own     = sim_context(context);
    struct efadv_device_attr all = {
        .max_sq_wr       = sim_settings.queue > 0 ? (uint32_t)sim_settings.queue : SIM_MAX_SENDS,
        .max_rq_wr       = sim_settings.queue > 0 ? (uint32_t)sim_settings.queue : SIM_MAX_DEPTH,
        .max_sq_sge      = 2,
        .max_rq_sge      = 3,
        .inline_buf_size = own->inline_size,
        .device_caps     = own->caps,
        .max_rdma_size   = own->caps & SIM_CAPS_READ ? SIM_MAX_RDMA : 0};

    if (size < offsetof(struct efadv_device_attr, device_caps) - 2) {
        return EINVAL;
    }
    memset(attr, 0, size);
    memcpy(attr, &all, size < sizeof(all) ? size : sizeof(all));
    return 0;
}

/* EFA_SIM_PROFILE is a list, which processes take in turn. */
static void sim_choose_profile(sim_context_t *context)
{
    const char *name = getenv("EFA_SIM_PROFILE");
    const char *list = name = name != NULL ? name : sim_profiles[0].name;

    for (unsigned turns = sim_process_number(); turns > 0; turns--) {
        name = strchr(name, ',') != NULL ? strchr(name, ',') + 1 : list;
    }
    for (size_t i = 0; i < sizeof(sim_profiles) / sizeof(*sim_profiles); i++) {
        if (strcspn(name, ",") == strlen(sim_profiles[i].name) &&
            strncmp(name, sim_profiles[i].name, strlen(sim_profiles[i].name)) == 0) {
            context->caps        = sim_profiles[i].caps;
            context->inline_size = sim_profiles[i].inline_size;
            context->has_events  = sim_profiles[i].has_events;
            return;
        }
    }
    sim_abort("EFA_SIM_PROFILE takes read-write, read-only, send-only and wide");
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    SIM_LOCK(NULL);
    sim_context_t *own = sim_is_due(&sim_settings.fail_create) ? NULL : calloc(1, sizeof(*own));

    if (own == NULL) {
        return sim_refuse(ENOMEM);
    }
    own->pid  = sim_pid;
    own->node = sim_node(device);
    sim_choose_profile(own);
    own->verbs = (struct verbs_context){.query_port      = sim_query_port,
                                        .query_device_ex = sim_query_device_ex,
                                        .sz              = sizeof(own->verbs),
                                        .context         = {.device           = device,
                                                            .cmd_fd           = -1,
                                                            .async_fd         = eventfd(0, EFD_CLOEXEC),
                                                            .num_comp_vectors = 1,
                                                            .abi_compat       = __VERBS_ABI_IS_EXTENDED}};
    sim_queues_install(&own->verbs);
    sim_counters.objects++;
    return &own->verbs.context;
}

int ibv_close_device(struct ibv_context *context)
{
    SIM_LOCK(context);
    close(context->async_fd);
    free(sim_context(context));
    sim_counters.objects--;
    return 0;
}

/* The device raises none. */
int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    eventfd_t value;

    eventfd_read(context->async_fd, &value);
    return -1;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    SIM_LOCK(context);
    sim_pd_t *pd =
        sim_context(context)->pds == SIM_MAX_QUEUES || sim_is_due(&sim_settings.fail_create)
            ? NULL
            : calloc(1, sizeof(*pd));

    if (pd == NULL) {
        return sim_refuse(ENOMEM);
    }
    sim_context(context)->pds++;
    pd->pd = (struct ibv_pd){context, ++sim_fabric->serial};
    sim_counters.objects++;
    return &pd->pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    SIM_LOCK(pd->context);
    if (((sim_pd_t *)pd)->users > 0) {
        return EBUSY;
    }
    sim_context(pd->context)->pds--;
    free(pd);
    sim_counters.objects--;
    return 0;
}

/* Handles of one protection domain and GID are one object, with one number. */
struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    SIM_LOCK(pd->context);
    uint32_t node = (uint32_t)be64toh(attr->grh.dgid.global.interface_id);
    int number    = SIM_MAX_AHS - 1;

    if (!attr->is_global || attr->port_num != 1) {
        return sim_refuse(EINVAL);
    }
    struct ibv_ah *ah = sim_is_due(&sim_settings.fail_create) ? NULL : malloc(sizeof(*ah));
    if (ah == NULL) {
        return sim_refuse(ENOMEM);
    }
    while (number >= 0 && (sim_fabric->routes[number].pd != pd->handle ||
                           sim_fabric->routes[number].node != node)) {
        number--;
    }
    if (number < 0 &&
        (number = sim_claim(sim_fabric->routes, sizeof(sim_route_t), 0, SIM_MAX_AHS)) < 0) {
        free(ah);
        return sim_refuse(ENOMEM);
    }
    sim_route_t *route = &sim_fabric->routes[number];
    *route             = (sim_route_t){sim_pid, pd->handle, node, route->handles + 1};
    *ah                = (struct ibv_ah){pd->context, pd, (uint32_t)number};
    ((sim_pd_t *)pd)->users++;
    return ah;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
    SIM_LOCK(ah->context);
    for (sim_qp_t *qp = sim_qps; qp != NULL; qp = qp->next) {
        for (sim_request_t *request = qp->pending; request < qp->pending + qp->num_pending;
             request++) {
            if (request->route == ah->handle && !request->is_executed) {
                request->is_executed = true;
                request->error       = SIM_FLUSHED;
            }
        }
    }
    if (--sim_fabric->routes[ah->handle].handles == 0) {
        sim_fabric->routes[ah->handle] = (sim_route_t){0};
        sim_counters.objects--;
    }
    ((sim_pd_t *)ah->pd)->users--;
    free(ah);
    return 0;
}

int efadv_query_ah(struct ibv_ah *ah, struct efadv_ah_attr *attr, uint32_t size)
{
    memset(attr, 0, size);
    attr->ahn = (uint16_t)ah->handle;
    return 0;
}

/* As pinning does, this makes every page present, and fails on those that cannot be. */
static bool sim_can_pin(void *address, size_t length, bool is_writable)
{
    size_t offset = (uintptr_t)address % (size_t)getpagesize();

    return madvise((char *)address - offset, length + offset,
                   is_writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ) == 0 ||
           (errno == EINVAL && madvise(NULL, 0, MADV_POPULATE_READ) != 0);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
                                unsigned access)
{
    uint32_t caps    = sim_context(pd->context)->caps;
    unsigned allowed = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_OPTIONAL_RANGE |
                       (caps & SIM_CAPS_READ ? IBV_ACCESS_REMOTE_READ : 0) |
                       (caps & SIM_CAPS_WRITE ? IBV_ACCESS_REMOTE_WRITE : 0);

    if (access & ~allowed) {
        return sim_refuse(EOPNOTSUPP);
    }
    if (length == 0 || length > SIM_MAX_REGION ||
        (iova - (uintptr_t)address) % (size_t)getpagesize() != 0 ||
        ((access & IBV_ACCESS_REMOTE_WRITE) && !(access & IBV_ACCESS_LOCAL_WRITE))) {
        return sim_refuse(EINVAL);
    }
    if (!sim_can_pin(address, length, access & IBV_ACCESS_LOCAL_WRITE)) {
        return sim_refuse(EFAULT);
    }
    SIM_LOCK(pd->context);
    if (sim_is_due(&sim_settings.fail_reg) ||
        (sim_settings.memlock >= 0 && sim_locked_bytes + (long)length > sim_settings.memlock)) {
        return sim_refuse(ENOMEM);
    }
    struct ibv_mr *mr = malloc(sizeof(*mr));
    int key = mr == NULL ? -1 : sim_claim(sim_fabric->keys, sizeof(sim_key_t), 1, SIM_MAX_KEYS);
    if (key < 0) {
        free(mr);
        return sim_refuse(ENOMEM);
    }
    sim_fabric->keys[key] =
        (sim_key_t){sim_pid, pd->handle, access, false, (uintptr_t)address, iova, length};
    *mr = (struct ibv_mr){pd->context, pd, address, length, 0, (uint32_t)key, (uint32_t)key};
    if (mr->lkey >= sim_fabric->keys_used) {
        sim_fabric->keys_used = mr->lkey + 1;
    }
    sim_locked_bytes += (long)length;
    sim_counters.registrations++;
    ((sim_pd_t *)pd)->users++;
    return mr;
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
                               int access)
{
    return ibv_reg_mr_iova2(pd, address, length, iova, (unsigned)access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, address, length, (uintptr_t)address, (unsigned)access);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    SIM_LOCK(mr->context);
    for (const sim_qp_t *qp = sim_qps; qp != NULL; qp = qp->next) {
        const sim_shared_qp_t *shared = &sim_fabric->qps[qp->ex.qp_base.qp_num];
        for (uint64_t i = shared->head; i < shared->tail; i++) {
            const sim_receive_t *receive =
                &sim_fabric->receives[qp->ex.qp_base.qp_num][i % shared->depth];
            for (int piece = 0; piece < receive->num_sge; piece++) {
                if (receive->sge[piece].lkey == mr->lkey) {
                    sim_abort("memory is deregistered under a posted receive");
                }
            }
        }
    }
    sim_fabric->keys[mr->lkey] = (sim_key_t){0};
    sim_locked_bytes -= (long)mr->length;
    sim_counters.objects--;
    ((sim_pd_t *)mr->pd)->users--;
    free(mr);
    return 0;
}

/* Hardware would keep the old pages. The C library's own unmaps do not come through here. */
SIM_EXPORT int munmap(void *address, size_t length)
{
    static int (*next)(void *, size_t);

    if (next == NULL) {
        next = (int (*)(void *, size_t))dlsym(RTLD_NEXT, "munmap");
    }
    if (sim_fabric != NULL) {
        SIM_LOCK(NULL);
        for (sim_key_t *key = sim_fabric->keys; key < sim_fabric->keys + sim_fabric->keys_used;
             key++) {
            key->is_unmapped |= key->pid == sim_pid && key->address < (uintptr_t)address + length &&
                                (uintptr_t)address < key->address + key->length;
        }
    }
    return next(address, length);
}

/* UCX looks for the device's node before it opens the device. */
static const char *sim_path(const char *path)
{
    return strncmp(path, SIM_NODE_PREFIX, strlen(SIM_NODE_PREFIX)) == 0 ? "/dev/null" : path;
}

SIM_EXPORT int stat(const char *path, struct stat *status)
{
    return fstatat(AT_FDCWD, sim_path(path), status, 0);
}

SIM_EXPORT int __xstat(int version, const char *path, struct stat *status); /* NOLINT */
int __xstat(int version, const char *path, struct stat *status)             /* NOLINT */
{
    return stat(path, status);
}

SIM_EXPORT int access(const char *path, int mode)
{
    return faccessat(AT_FDCWD, sim_path(path), mode, 0);
}

const char *ibv_get_sysfs_path(void)
{
    return getenv("SYSFS_PATH");
}

/* The length of the file's line, or -1. */
SIM_EXPORT int ibv_read_sysfs_file(const char *folder, const char *name, char *text, size_t size);
int ibv_read_sysfs_file(const char *folder, const char *name, char *text, size_t size)
{
    char path[2 * IBV_SYSFS_PATH_MAX];
    int length = -1;

    snprintf(path, sizeof(path), "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (file != NULL) {
        if (fgets(text, (int)size, file) != NULL) {
            length       = (int)strcspn(text, "\n");
            text[length] = '\0';
        }
        fclose(file);
    }
    return length;
}
