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

#define SIM_ALL_CAPS     (SIM_CAPS_READ | SIM_CAPS_RNR | SIM_CAPS_SGID | SIM_CAPS_WRITE)
#define SIM_MAX_WRITABLE (1ULL << 32) /* bytes in an EFA's region */

static const sim_profile_t sim_profiles[] = {
    {"read-write", 0xefa1, SIM_ALL_CAPS, 32, true, false, false},
    {"read-only", 0xefa1, SIM_ALL_CAPS & ~SIM_CAPS_WRITE, 32, true, false, false},
    {"send-only", 0xefa0, 0, 32, false, false, false},
    {"third", 0xefa2, SIM_ALL_CAPS, 32, true, false, false},
    {"wide", 0xefa3, SIM_ALL_CAPS, SIM_WIDE_INLINE, true, false, false},
    {"connectx", 4129, SIM_ALL_CAPS, SIM_MAX_INLINE, true, false, true},
    {"connectx-roce", 4125, SIM_ALL_CAPS, SIM_MAX_INLINE, true, true, true},
    {"e810", 0x1592, SIM_ALL_CAPS, 101, true, true, false},
};

/* What libefa has added to its attributes since our oldest header. */
#define SIM_INLINE_SIZE_EX_OFFSET (offsetof(struct efadv_device_attr, inline_buf_size) + 2)

static struct ibv_device sim_devices[SIM_MAX_DEVICES];

/* EFA_SIM_PROFILE is a list, which processes take in turn. */
static sim_profile_t sim_choose_profile(void)
{
    const char *name = getenv("EFA_SIM_PROFILE");
    const char *list = name = name != NULL ? name : sim_profiles[0].name;

    for (unsigned turns = sim_process_number(); turns > 0; turns--) {
        name = strchr(name, ',') != NULL ? strchr(name, ',') + 1 : list;
    }
    for (size_t i = 0; i < sizeof(sim_profiles) / sizeof(*sim_profiles); i++) {
        if (strcspn(name, ",") == strlen(sim_profiles[i].name) &&
            strncmp(name, sim_profiles[i].name, strlen(sim_profiles[i].name)) == 0) {
            return sim_profiles[i];
        }
    }
    sim_abort("EFA_SIM_PROFILE takes read-write, read-only, send-only, third, wide, connectx, "
              "connectx-roce and e810");
}

bool sim_lock_bytes(long bytes)
{
    bool fits = bytes <= 0 || sim_settings.memlock < 0 ||
                sim_counters.locked_bytes + bytes <= sim_settings.memlock;

    sim_counters.locked_bytes += fits ? bytes : 0;
    return fits;
}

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
    bool is_efa = sim_choose_profile().part >> 4 == 0xefa;
    for (; list != NULL && i < SIM_MAX_DEVICES && i < sim_settings.devices; i++) {
        struct ibv_device *device = list[i] = &sim_devices[i];
        device->node_type                   = is_efa ? IBV_NODE_UNSPECIFIED : IBV_NODE_CA;
        device->transport_type              = is_efa ? IBV_TRANSPORT_UNSPECIFIED : IBV_TRANSPORT_IB;
        snprintf(device->name, sizeof(device->name), "%s_%d", is_efa ? "efa" : "hca", i);
        snprintf(device->dev_name, sizeof(device->dev_name), "uverbs%d", i);
        snprintf(device->ibdev_path, sizeof(device->ibdev_path), "%s/class/infiniband/%s_%d",
                 ibv_get_sysfs_path(), is_efa ? "efa" : "hca", i);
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
    return (uint32_t)(sim_settings.host * SIM_MAX_DEVICES + (device - sim_devices)) % SIM_MAX_NODES;
}

__be64 ibv_get_device_guid(struct ibv_device *device)
{
    return sim_gid(sim_node(device)).global.interface_id;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    *attr = (struct ibv_device_attr){
        .node_guid = ibv_get_device_guid(context->device),
        .max_mr_size =
            sim_settings.pages < 0 ? SIM_MAX_REGION : (uint64_t)sim_settings.pages * 4096,
        .page_size_cap  = ~0xfffULL,
        .vendor_id      = 0x1d0f,
        .vendor_part_id = sim_context(context)->profile.part,
        .max_qp         = SIM_EFA_QUEUES,
        .max_qp_wr =
            sim_context(context)->profile.inline_size > 32 ? SIM_MAX_SENDS / 2 : SIM_MAX_SENDS,
        .max_sge       = 2,
        .max_sge_rd    = 1,
        .max_cq        = SIM_EFA_QUEUES,
        .max_cqe       = SIM_MAX_DEPTH,
        .max_mr        = SIM_MAX_KEYS,
        .max_pd        = SIM_EFA_QUEUES,
        .max_ah        = SIM_EFA_AHS,
        .max_pkeys     = 1,
        .phys_port_cnt = 1};
    if (!sim_is_efa(context)) {
        sim_adapter_describe(context, attr);
    }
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

    if (!sim_is_efa(context)) {
        sim_adapter_describe_port(context, &all);
    }
    if (sim_settings.slow >> sim_context(context)->node % SIM_MAX_DEVICES & 1) {
        all.active_width = 1; /* one lane of 25 Gb/s */
        all.active_speed = 32;
    }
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
    struct ibv_gid_entry entry = {.gid = sim_gid(sim_context(context)->node)};
    int error = sim_is_efa(context) ? index != 0 : sim_adapter_gid(context, index, &entry);

    *gid = entry.gid;
    return port == 1 && error == 0 ? 0 : -1;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
    *pkey = htobe16(sim_is_efa(context) ? 0xffff : sim_adapter_pkey(index));
    return port == 1 && index >= 0 && index <= !sim_is_efa(context) ? 0 : -1;
}

int efadv_query_device(struct ibv_context *context, struct efadv_device_attr *attr, uint32_t size)
{
    const sim_profile_t *own     = &sim_context(context)->profile;
    struct efadv_device_attr all = {
        .max_sq_wr       = sim_settings.queue > 0 ? (uint32_t)sim_settings.queue : SIM_MAX_SENDS,
        .max_rq_wr       = sim_settings.queue > 0 ? (uint32_t)sim_settings.queue : SIM_MAX_DEPTH,
        .max_sq_sge      = 2,
        .max_rq_sge      = 3,
        .inline_buf_size = 32,
        .device_caps     = own->caps,
        .max_rdma_size   = own->caps & SIM_CAPS_READ ? SIM_MAX_RDMA : 0};

    if (!sim_is_efa(context)) {
        return EOPNOTSUPP;
    }
    if (size < offsetof(struct efadv_device_attr, device_caps) - 2) {
        return EINVAL;
    }
    memcpy((char *)&all + SIM_INLINE_SIZE_EX_OFFSET, &own->inline_size, sizeof(own->inline_size));
    memset(attr, 0, size);
    memcpy(attr, &all, size < sizeof(all) ? size : sizeof(all));
    return 0;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    SIM_LOCK(NULL);
    sim_context_t *own = sim_is_due(&sim_settings.fail_create) ? NULL : calloc(1, sizeof(*own));

    if (own == NULL) {
        return sim_refuse(ENOMEM);
    }
    own->pid                          = sim_pid;
    own->node                         = sim_node(device);
    own->profile                      = sim_choose_profile();
    own->link                         = sim_links[own->node];
    own->lid                          = sim_settings.lid;
    sim_fabric->is_present[own->node] = true;
    own->verbs                        = (struct verbs_context){.query_port      = sim_query_port,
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

/* An EFA raises none. An adapter's do not make the descriptor readable. */
int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    eventfd_t value;

    if (!sim_is_efa(context) && sim_adapter_event(context, event) == 0) {
        return 0;
    }
    eventfd_read(context->async_fd, &value);
    return -1;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    SIM_LOCK(context);
    sim_pd_t *pd =
        sim_context(context)->pds == SIM_EFA_QUEUES || sim_is_due(&sim_settings.fail_create)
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
    uint32_t home = sim_context(pd->context)->node;
    uint32_t node = (uint32_t)be64toh(attr->grh.dgid.global.interface_id);
    int number    = (int)sim_fabric->routes_used - 1;
    bool is_efa   = sim_is_efa(pd->context);
    int error     = !is_efa ? sim_adapter_route(pd->context, attr, &node)
                    : !attr->is_global || attr->port_num != 1 ||
                        memcmp(sim_gid(node).raw, attr->grh.dgid.raw, sizeof(union ibv_gid)) != 0
                        ? EINVAL /* as for another availability zone's */
                        : 0;

    if (error != 0) {
        return sim_refuse(error);
    }
    if (home / SIM_MAX_DEVICES == sim_settings.full_host) {
        return sim_refuse(ENOMEM);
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
        ((is_efa && sim_census(sim_fabric->routes, sizeof(sim_route_t),
                               (int)sim_fabric->routes_used, home, SIM_EFA_AHS) >= SIM_EFA_AHS) ||
         (number = sim_claim(sim_fabric->routes, sizeof(sim_route_t), 0, SIM_MAX_AHS)) < 0)) {
        free(ah);
        return sim_refuse(ENOMEM);
    }
    sim_fabric->routes_used += (uint32_t)number == sim_fabric->routes_used;
    sim_route_t *route = &sim_fabric->routes[number];
    *route             = (sim_route_t){sim_pid, home, pd->handle, node, route->handles + 1};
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
            if (request->route == ah->handle && !request->is_executed &&
                (sim_is_efa(ah->context) || sim_fabric->routes[ah->handle].handles == 1)) {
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

/* An EFA has one budget of pages for all its processes. */
static bool sim_has_pages(uint32_t node, size_t length)
{
    uint64_t bytes = length;

    for (uint32_t i = 0; sim_settings.pages >= 0 && i < sim_fabric->keys_used; i++) {
        bytes += sim_fabric->keys[i].home == node ? sim_fabric->keys[i].length : 0;
    }
    return sim_settings.pages < 0 || bytes <= (uint64_t)sim_settings.pages * 4096;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
                                unsigned access)
{
    uint32_t caps    = sim_context(pd->context)->profile.caps;
    uint32_t node    = sim_context(pd->context)->node;
    bool is_efa      = sim_is_efa(pd->context);
    unsigned allowed = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_OPTIONAL_RANGE |
                       (caps & SIM_CAPS_READ ? IBV_ACCESS_REMOTE_READ : 0) |
                       (caps & SIM_CAPS_WRITE ? IBV_ACCESS_REMOTE_WRITE : 0) |
                       (is_efa ? 0 : IBV_ACCESS_REMOTE_ATOMIC);

    if (access & ~allowed) {
        return sim_refuse(EOPNOTSUPP);
    }
    if (length == 0 || length > SIM_MAX_REGION ||
        (iova - (uintptr_t)address) % (size_t)getpagesize() != 0 ||
        (sim_settings.fixed_iova == 1 && iova >> 48 != 0) ||
        ((access & IBV_ACCESS_REMOTE_WRITE) &&
         (!(access & IBV_ACCESS_LOCAL_WRITE) || (is_efa && length > SIM_MAX_WRITABLE)))) {
        return sim_refuse(EINVAL);
    }
    if (!sim_settings.lazy_pins && !sim_can_pin(address, length, access & IBV_ACCESS_LOCAL_WRITE)) {
        return sim_refuse(EFAULT);
    }
    SIM_LOCK(pd->context);
    if (sim_is_due(&sim_settings.fail_reg) || !sim_has_pages(node, length) ||
        !sim_lock_bytes((long)length)) {
        return sim_refuse(ENOMEM);
    }
    struct ibv_mr *mr = malloc(sizeof(*mr));
    int key = mr == NULL ? -1 : sim_claim(sim_fabric->keys, sizeof(sim_key_t), 1, SIM_MAX_KEYS);
    if (key < 0) {
        free(mr);
        sim_lock_bytes(-(long)length);
        return sim_refuse(ENOMEM);
    }
    if (sim_settings.fixed_iova == 2) {
        iova &= (1ULL << 48) - 1; /* the driver takes it, and the firmware does not */
    }
    sim_fabric->keys[key] = (sim_key_t){
        sim_pid, node, pd->handle, access, false, false, (uintptr_t)address, iova, length};
    sim_counters.relaxed_regions += (access & IBV_ACCESS_RELAXED_ORDERING) != 0;
    *mr = (struct ibv_mr){pd->context, pd, address, length, 0, (uint32_t)key, (uint32_t)key};
    if (mr->lkey >= sim_fabric->keys_used) {
        sim_fabric->keys_used = mr->lkey + 1;
    }
    sim_counters.registrations++;
    ((sim_pd_t *)pd)->users++;
    return mr;
}

/* The dmabuf is any file that can be mapped, such as a memfd, from the descriptor's position on. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                                 int fd, int access)
{
    size_t lead = offset % (size_t)getpagesize();
    char *pages = mmap(NULL, lead + length, PROT_READ | PROT_WRITE, MAP_SHARED, fd,
                       lseek(fd, 0, SEEK_CUR) + (off_t)(offset - lead));

    if (pages == MAP_FAILED) {
        return NULL;
    }
    struct ibv_mr *mr = ibv_reg_mr_iova2(pd, pages + lead, length, iova, (unsigned)access);
    if (mr == NULL) {
        int error = errno;
        munmap(pages, lead + length);
        return sim_refuse(error);
    }
    SIM_LOCK(pd->context);
    sim_fabric->keys[mr->lkey].is_dmabuf = true;
    mr->addr                             = (void *)offset;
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
    sim_key_t key = sim_fabric->keys[mr->lkey];

    for (const sim_qp_t *qp = sim_qps; qp != NULL; qp = qp->next) {
        const sim_shared_qp_t *shared = &sim_fabric->qps[qp->ex.qp_base.qp_num];
        for (uint64_t i = shared->head; i < shared->tail; i++) {
            const sim_receive_t *receive = sim_receive_at(qp->ex.qp_base.qp_num, i);
            for (int piece = 0; piece < receive->num_sge; piece++) {
                if (receive->sge[piece].lkey == mr->lkey) {
                    sim_abort("memory is deregistered under a posted receive");
                }
            }
        }
    }
    sim_fabric->keys[mr->lkey] = (sim_key_t){0};
    sim_lock_bytes(-(long)mr->length);
    if (key.is_dmabuf) {
        size_t lead = key.address % (size_t)getpagesize();
        munmap((void *)(key.address - lead), lead + key.length);
    }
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
