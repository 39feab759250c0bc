/* The public ucp_config_t, as the rest of the layer sees it. */
#ifndef UCP_CORE_CONFIG_H_
#define UCP_CORE_CONFIG_H_

#include <ucp/api/ucp.h>
#include <ucs/settings/options.h>

BEGIN_C_DECLS

/* A context's own copy of the settings; a null `config` stands for the files and the environment.
 * Free it with ucs_config_destroy. */
ucs_status_t ucp_config_snapshot(const ucp_config_t *config, ucs_config_t **copy_p);

END_C_DECLS

#endif
