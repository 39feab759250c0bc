/* SRD's control packets, on the software EFA device. */
#include "fuzzer.h"

#include <ucp/base/worker.h>
#include <uct/ib/dgram/dgram.h>

void fuzz_srd(uint8_t choice, const uint8_t *data, size_t size)
{
    ucp_worker_h worker      = fuzz_create_worker("srd");
    uct_dgram_iface_t *iface = (uct_dgram_iface_t *)worker->ifaces[0];

    for (size_t length; size > 0; data += length, size -= length) {
        uct_dgram_control_t control = {0};
        length                      = ucs_min(size, sizeof(control));
        memcpy(&control, data, length);
        control.address.port = iface->super.locator; /* a silent host would take seconds */
        if (choice % 4) {
            control.address.version = UCT_DGRAM_VERSION;
            control.your_secret     = worker->uct.secret;
        }
        uct_dgram_lock(iface);
        uct_dgram_handle_control(iface, &control, length);
        uct_dgram_leave(iface);
        if (choice & 4) {
            fuzz_drain(worker);
        }
    }
    fuzz_drain(worker);
    ucp_worker_destroy(worker);
}
