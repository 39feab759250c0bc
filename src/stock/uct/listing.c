/* Components, memory domains and resources, as copies of what libucp would open. No device stays
 * open. Callers keep components after releasing their list, so those last as long as the process.
 */
#include <stock/core/services.h>
#include <stock/include/uct/api/uct.h>

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define STOCK_MAX_COMPONENTS 16

typedef struct {
    uct_component_h component;
    uct_md_resource_desc_t md;
    uct_tl_resource_desc_t resource;
} stock_row_t;

typedef struct {
    stock_row_t *rows;
    size_t count;
} stock_listing_t;

struct uct_component {
    char name[UCT_COMPONENT_NAME_MAX];
};

struct uct_md {
    unsigned count;
    uct_tl_resource_desc_t resources[];
};

struct uct_md_config {
    char unused;
};

static pthread_mutex_t stock_lock = PTHREAD_MUTEX_INITIALIZER;
static struct uct_component stock_components[STOCK_MAX_COMPONENTS];
static stock_listing_t stock_latest;

static void stock_copy_name(char *dest, size_t size, const char *name, size_t length)
{
    *(char *)mempcpy(dest, name, strnlen(name, ucs_min(length, size - 1))) = '\0';
}

static uct_component_h stock_component(const char *name)
{
    for (uct_component_h next = stock_components; next < stock_components + STOCK_MAX_COMPONENTS;
         next++) {
        if (*next->name == '\0') {
            stock_copy_name(next->name, sizeof(next->name), name, SIZE_MAX);
        }
        if (strncmp(next->name, name, sizeof(next->name) - 1) == 0) {
            return next;
        }
    }
    return NULL;
}

static uct_device_type_t stock_device_type(const stock_resource_t *resource)
{
    return resource->is_network                  ? UCT_DEVICE_TYPE_NET
           : strcmp(resource->name, "self") == 0 ? UCT_DEVICE_TYPE_SELF
           : strstr(resource->name, "cuda")      ? UCT_DEVICE_TYPE_ACC
                                                 : UCT_DEVICE_TYPE_SHM;
}

/* As in UCX, an RDMA adapter's domain has the adapter's name, and any other its transport's. */
static ucs_status_t stock_add_row(const stock_resource_t *resource, void *arg)
{
    stock_listing_t *listing = arg;
    stock_row_t *rows        = realloc(listing->rows, (listing->count + 1) * sizeof(*rows));

    if (rows == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    listing->rows    = rows;
    stock_row_t *row = &rows[listing->count++];
    bool is_adapter  = resource->is_network && strcmp(resource->name, "tcp") != 0;
    const char *md   = is_adapter ? resource->device : resource->name;

    *row = (stock_row_t){.component = stock_component(resource->component),
                         .resource  = {.dev_type   = stock_device_type(resource),
                                       .sys_device = UCS_SYS_DEVICE_ID_UNKNOWN}};
    stock_copy_name(row->md.md_name, UCT_MD_NAME_MAX, md, strcspn(md, ":"));
    stock_copy_name(row->resource.tl_name, UCT_TL_NAME_MAX, resource->name, SIZE_MAX);
    stock_copy_name(row->resource.dev_name, UCT_DEVICE_NAME_MAX, resource->device, SIZE_MAX);
    return row->component != NULL ? UCS_OK : UCS_ERR_EXCEEDS_LIMIT;
}

static bool stock_row_is_in(const stock_row_t *row, uct_component_h component, const char *md_name)
{
    return row->component == component && strcmp(row->md.md_name, md_name) == 0;
}

/* Returns how many memory domains the component has, and names them in `mds` unless it is NULL. */
static unsigned stock_list_mds(uct_component_h component, uct_md_resource_desc_t *mds)
{
    const stock_row_t *rows = stock_latest.rows;
    unsigned count          = 0;

    for (size_t i = 0; i < stock_latest.count; i++) {
        size_t first = 0;

        while (first < i && !stock_row_is_in(&rows[first], component, rows[i].md.md_name)) {
            first++;
        }
        if (first == i && rows[i].component == component) {
            if (mds != NULL) {
                mds[count] = rows[i].md;
            }
            count++;
        }
    }
    return count;
}

ucs_status_t uct_query_components(uct_component_h **components_p, unsigned *num_components_p)
{
    uct_component_h *components = calloc(STOCK_MAX_COMPONENTS, sizeof(uct_component_h));
    stock_listing_t listing     = {NULL, 0};
    unsigned count              = 0;

    if (components == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    pthread_mutex_lock(&stock_lock);
    ucs_status_t status = ucp_laneway_services.visit_resources(stock_add_row, &listing);
    if (status == UCS_OK) {
        free(stock_latest.rows);
        stock_latest = listing;
        for (size_t i = 0; i < STOCK_MAX_COMPONENTS; i++) {
            if (stock_list_mds(&stock_components[i], NULL) > 0) {
                components[count++] = &stock_components[i];
            }
        }
    }
    pthread_mutex_unlock(&stock_lock);
    if (status != UCS_OK) {
        free(listing.rows);
        free(components);
        return status;
    }
    *components_p     = components;
    *num_components_p = count;
    return UCS_OK;
}

void uct_release_component_list(uct_component_h *components)
{
    free(components);
}

ucs_status_t uct_component_query(uct_component_h component, uct_component_attr_t *attr)
{
    bool wants_mds = attr->field_mask & UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;

    pthread_mutex_lock(&stock_lock);
    unsigned count = stock_list_mds(component, wants_mds ? attr->md_resources : NULL);
    pthread_mutex_unlock(&stock_lock);

    if (attr->field_mask & UCT_COMPONENT_ATTR_FIELD_NAME) {
        memcpy(attr->name, component->name, sizeof(attr->name));
    }
    if (attr->field_mask & UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT) {
        attr->md_resource_count = count;
    }
    if (attr->field_mask & UCT_COMPONENT_ATTR_FIELD_FLAGS) {
        attr->flags = 0;
    }
    return UCS_OK;
}

ucs_status_t uct_md_config_read(uct_component_h component, const char *env_prefix,
                                const char *filename, uct_md_config_t **config_p)
{
    *config_p = calloc(1, sizeof(uct_md_config_t));
    return *config_p != NULL ? UCS_OK : UCS_ERR_NO_MEMORY;
}

void uct_config_release(void *config)
{
    free(config);
}

ucs_status_t uct_md_open(uct_component_h component, const char *md_name,
                         const uct_md_config_t *config, uct_md_h *md_p)
{
    pthread_mutex_lock(&stock_lock);
    uct_md_h md = calloc(1, sizeof(*md) + stock_latest.count * sizeof(*md->resources));
    for (size_t i = 0; md != NULL && i < stock_latest.count; i++) {
        if (stock_row_is_in(&stock_latest.rows[i], component, md_name)) {
            md->resources[md->count++] = stock_latest.rows[i].resource;
        }
    }
    pthread_mutex_unlock(&stock_lock);

    if (md == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    if (md->count == 0) {
        free(md);
        return UCS_ERR_NO_DEVICE;
    }
    *md_p = md;
    return UCS_OK;
}

void uct_md_close(uct_md_h md)
{
    free(md);
}

ucs_status_t uct_md_query_tl_resources(uct_md_h md, uct_tl_resource_desc_t **resources_p,
                                       unsigned *num_resources_p)
{
    size_t size                  = md->count * sizeof(*md->resources);
    uct_tl_resource_desc_t *copy = malloc(size);

    if (copy == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    *resources_p     = memcpy(copy, md->resources, size);
    *num_resources_p = md->count;
    return UCS_OK;
}

void uct_release_tl_resource_list(uct_tl_resource_desc_t *resources)
{
    free(resources);
}
