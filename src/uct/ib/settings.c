#include "settings.h"

#include <ucs/debug/log.h>
#include <ucs/settings/settings.h>
#include <ucs/settings/values.h>

#include <stdlib.h>
#include <string.h>

#define UCT_IB_MAX_NAME 64

UCS_OPTIONS_DEFINE(uct_ib, UCT_IB_OPTIONS);

/* Of the names that are set to other than `usual`, the first transport's, or else the IB_ one. A
 * saved configuration sets them all. */
static const ucs_setting_t *uct_ib_setting_find(const ucs_config_t *config, const char *names,
                                                const char *usual)
{
    const ucs_setting_t *chosen = NULL;
    size_t length               = strcspn(usual, " ");
    char name[UCT_IB_MAX_NAME];

    while (ucs_list_next_item(&names, ' ', name, sizeof(name))) {
        const ucs_setting_t *setting = ucs_config_find(config, name);
        if (setting == NULL ||
            (strlen(setting->value) == length && strncasecmp(setting->value, usual, length) == 0)) {
            continue;
        }
        if (chosen == NULL || strncmp(chosen->name, "IB_", 3) == 0) {
            chosen = setting;
        } else if (strcasecmp(chosen->value, setting->value) != 0) {
            ucs_warn_distinct("%sUCX_%s=%s is not followed: RC and UD share UCX_%s=%s",
                              setting->origin, setting->name, setting->value, chosen->name,
                              chosen->value);
        }
    }
    return chosen;
}

ucs_status_t uct_ib_config_read(const ucs_config_t *config, uct_ib_config_t *settings)
{
    static const char *const unfollowed[][2] = {{UCT_IB_ROUTING("LID_PATH_BITS"), "0"},
                                                {UCT_IB_ROUTING("ADDR_TYPE"), "auto"},
                                                {UCT_IB_ROUTING("REVERSE_SL"), "auto"},
                                                {UCT_IB_ROUTING("ROCE_PATH_FACTOR"), "1"}};
    ucs_status_t status                      = ucs_config_fill(config, uct_ib_options, settings);
    const ucs_setting_t *setting;

    for (const ucs_option_t *option = uct_ib_options; option->names != NULL && status == UCS_OK;
         option++) {
        if (strstr(option->names, " DC_") != NULL &&
            (setting = uct_ib_setting_find(config, option->names, option->preset)) != NULL) {
            ucs_option_t alone[2] = {*option};
            alone[0].names        = setting->name;
            status                = ucs_config_fill(config, alone, settings);
        }
    }
    if (status == UCS_OK && settings->ud_timeout == UCS_OPTION_AUTO) {
        settings->ud_timeout = 30 * UCS_SEC;
    }
    for (size_t i = 0; i < ucs_array_size(unfollowed); i++) {
        if ((setting = uct_ib_setting_find(config, unfollowed[i][0], unfollowed[i][1])) != NULL) {
            ucs_warn_distinct("%sUCX_%s=%s is not followed, so packets may take other routes than "
                              "under stock UCX",
                              setting->origin, setting->name, setting->value);
        }
    }
    return status;
}

static unsigned uct_ib_launcher_number(const char *names)
{
    for (char name[UCT_IB_MAX_NAME]; ucs_list_next_item(&names, ' ', name, sizeof(name));) {
        const char *text = getenv(name);
        if (text != NULL) {
            return (unsigned)ucs_min(strtoul(text, NULL, 10), UINT16_MAX);
        }
    }
    return 0;
}

unsigned uct_ib_local_ranks(void)
{
    return (unsigned)ucs_max(uct_ib_launcher_number("OMPI_COMM_WORLD_LOCAL_SIZE MPI_LOCALNRANKS "
                                                    "LOCAL_WORLD_SIZE SLURM_STEP_TASKS_PER_NODE"),
                             1);
}

unsigned uct_ib_local_rank(void)
{
    return uct_ib_launcher_number(
        "OMPI_COMM_WORLD_LOCAL_RANK MPI_LOCALRANKID LOCAL_RANK SLURM_LOCALID");
}
