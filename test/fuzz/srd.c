/* SRD's control packets, on the software EFA device. */
#include "fuzzer.h"

#include <ucp/base/worker.h>
#include <uct/ib/srd/srd.h>

void fuzz_srd(uint8_t choice, const uint8_t *data, size_t size)
{
    ucp_worker_h worker    = fuzz_create_worker("srd");
    uct_srd_iface_t *iface = (uct_srd_iface_t *)worker->ifaces[0];

    for (size_t length; size > 0; data += length, size -= length) {
        uct_srd_control_t control = {0};
        length                    = ucs_min(size, sizeof(control));
        memcpy(&control, data, length);
        if (choice % 4) {
            control.address.version = UCT_SRD_VERSION;
            control.your_secret     = worker->uct.secret;
        }
        worker->uct.in_progress = true;
        uct_srd_handle_control(iface, &control, length);
        worker->uct.in_progress = false;
        if (choice & 4) {
            fuzz_drain(worker);
        }
    }
    fuzz_drain(worker);
    ucp_worker_destroy(worker);
}
