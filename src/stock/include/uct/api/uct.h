/* The part of UCX's UCT API that lists transports and devices. To move data, use UCP. */

#ifndef UCT_H_
#define UCT_H_

#include <ucs/memory/memory_type.h>
#include <ucs/type/status.h>
#include <ucs/type/thread_mode.h>
#include <uct/api/version.h>

UCS_API_BEGIN

#define UCT_COMPONENT_NAME_MAX 16
#define UCT_MD_NAME_MAX        16
#define UCT_TL_NAME_MAX        10
#define UCT_DEVICE_NAME_MAX    32

/* A component is a family of transports. Each of its memory domains has some resources. */
typedef struct uct_component *uct_component_h;
typedef struct uct_md *uct_md_h;
typedef struct uct_md_config uct_md_config_t;

typedef struct uct_md_resource_desc {
    char md_name[UCT_MD_NAME_MAX];
} uct_md_resource_desc_t;

enum uct_component_attr_field {
    UCT_COMPONENT_ATTR_FIELD_NAME              = UCS_BIT(0),
    UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT = UCS_BIT(1),
    UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES      = UCS_BIT(2),
    UCT_COMPONENT_ATTR_FIELD_FLAGS             = UCS_BIT(3)
};

/* No component has either. */
enum {
    UCT_COMPONENT_FLAG_CM       = UCS_BIT(0),
    UCT_COMPONENT_FLAG_RKEY_PTR = UCS_BIT(1)
};

typedef struct uct_component_attr {
    uint64_t field_mask;
    char name[UCT_COMPONENT_NAME_MAX];
    unsigned md_resource_count;
    uct_md_resource_desc_t *md_resources; /* the caller's array, of that many */
    uint64_t flags;
} uct_component_attr_t;

typedef enum {
    UCT_DEVICE_TYPE_NET,
    UCT_DEVICE_TYPE_SHM,
    UCT_DEVICE_TYPE_ACC,
    UCT_DEVICE_TYPE_SELF,
    UCT_DEVICE_TYPE_LAST
} uct_device_type_t;

/* A transport on a device, by the names that UCX_TLS and UCX_NET_DEVICES take. */
typedef struct uct_tl_resource_desc {
    char tl_name[UCT_TL_NAME_MAX];
    char dev_name[UCT_DEVICE_NAME_MAX];
    uct_device_type_t dev_type;
    ucs_sys_device_t sys_device;
} uct_tl_resource_desc_t;

#define UCT_TL_RESOURCE_DESC_FMT           "%s/%s"
#define UCT_TL_RESOURCE_DESC_ARG(resource) (resource)->tl_name, (resource)->dev_name

/* Lists what a UCP context would open under the settings in force. A component stays valid after
 * the list is released, and describes the latest list. */
ucs_status_t uct_query_components(uct_component_h **components_p, unsigned *num_components_p);
void uct_release_component_list(uct_component_h *components);
ucs_status_t uct_component_query(uct_component_h component, uct_component_attr_t *component_attr);

/* A domain has no options of its own: the result only serves to open one. */
ucs_status_t uct_md_config_read(uct_component_h component, const char *env_prefix,
                                const char *filename, uct_md_config_t **config_p);
void uct_config_release(void *config);

ucs_status_t uct_md_open(uct_component_h component, const char *md_name,
                         const uct_md_config_t *config, uct_md_h *md_p);
void uct_md_close(uct_md_h md);

ucs_status_t uct_md_query_tl_resources(uct_md_h md, uct_tl_resource_desc_t **resources_p,
                                       unsigned *num_resources_p);
void uct_release_tl_resource_list(uct_tl_resource_desc_t *resources);

UCS_API_END

#endif
