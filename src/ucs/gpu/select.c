#include "select.h"

#include "gpu.h"

#include <ucs/settings/settings.h>
#include <ucs/settings/values.h>

#include <string.h>

ucs_gpu_selection_t ucs_gpu_select(const ucs_config_t *config)
{
    const ucs_setting_t *setting = ucs_config_find(config, "TLS");
    const char *list             = setting != NULL ? setting->value : "all";
    bool denies_all              = list[strspn(list, " \t")] == '^';
    bool has_copy = true, allows_ipc = denies_all, denies_ipc = false;
    char item[UCS_MAX_NAME];

    while (ucs_list_next_item(&list, ',', item, sizeof(item))) {
        char *name               = item + strspn(item, "^\\ \t");
        name[strcspn(name, ":")] = '\0';
        bool is_ipc              = ucs_word_index("all cuda cuda_ipc", name) >= 0;
        if (denies_all || *item == '^') {
            denies_ipc |= is_ipc;
            has_copy &= ucs_word_index("cuda cuda_copy", name) < 0;
        } else {
            allows_ipc |= is_ipc;
        }
    }
    uint64_t types = has_copy ? ucs_gpu_types() : 0;
    return (ucs_gpu_selection_t){types, types != 0 && allows_ipc && !denies_ipc};
}
