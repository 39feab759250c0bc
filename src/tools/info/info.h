/* The parts of ucx_info's output. With `is_json`, each is a member of one object. */
#ifndef TOOLS_INFO_INFO_H_
#define TOOLS_INFO_INFO_H_

#include <ucp/api/ucp.h>
#include <uct/api/uct.h>

typedef enum {
    INFO_PEER_SELF,
    INFO_PEER_INTRA,
    INFO_PEER_INTER
} info_peer_t;

typedef struct {
    bool has[128]; /* by option letter */
    bool is_json;
    const char *transport; /* these three may be NULL */
    const char *filter;
    const char *memory;
    ucp_params_t params;
    bool handles_errors;
    unsigned device_kind; /* in INFO_DEVICE_KINDS */
    info_peer_t peer;
} info_command_t;

#define INFO_DEVICE_KINDS "all self shm net"

void info_print_version(const info_command_t *command);
void info_print_build(const info_command_t *command);
void info_print_system(const info_command_t *command);
void info_print_devices(const info_command_t *command);
void info_print_config(const info_command_t *command);

/* The context, worker, endpoint and memory, as far as they are asked for. */
void info_print_objects(const info_command_t *command);

/* Returns the exit status: 0 if all is well, 1 after a warning, 2 after a failure. */
int info_check(const info_command_t *command);

/* Opens what the settings select. Close the domains, then destroy the result. */
ucs_config_t *info_open_domains(uct_domain_list_t *domains);

/* Returns the exit status. */
int info_print_waiting(unsigned pid);

#endif
