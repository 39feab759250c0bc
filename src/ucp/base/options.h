/* The protocol layer's options. */
#ifndef UCP_BASE_OPTIONS_H_
#define UCP_BASE_OPTIONS_H_

#include <ucs/settings/options.h>

BEGIN_C_DECLS

#define UCP_OPTIONS(X) \
    X(keyed_size, rndv_thresh, "RNDV_THRESH", "auto", \
      "Size from which a message waits at the sender until it is received (rendezvous). The keys " \
      "intra: and inter: set it for peers on this host and on others.") \
    X(size, rndv_blocking_thresh, "RNDV_SEND_NBR_THRESH", "256k", \
      "While UCX_RNDV_THRESH is auto, a blocking tagged send (ucp_tag_send_nbr, or the FAST_CMPL " \
      "flag) below this size does not wait for its receive.") \
    X(choice, rndv_scheme, "RNDV_SCHEME", \
      "auto get_zcopy put_zcopy am rkey_ptr get_ppln put_ppln", \
      "Who moves rendezvous data: the receiver (get), the sender (put) or messages (am). A " \
      "preference, never a reason to fail.") \
    X(size, zcopy_thresh, "ZCOPY_THRESH", "auto", \
      "Size from which a put or get uses RDMA or a cross-memory copy in place of messages.") \
    X(uint, max_rndv_rails, "MAX_RNDV_RAILS MAX_RNDV_LANES", "2", \
      "Most devices that share one large message, up to 4.") \
    X(uint, max_rma_rails, "MAX_RMA_RAILS MAX_RMA_LANES", "1", \
      "Most devices that share one large put or get, up to 2.") \
    X(size, max_unexpected, "MAX_UNEXPECTED", "auto", \
      "Bytes of unreceived tagged messages, and again of unread streams, that a worker stores " \
      "before senders must keep theirs. auto is a quarter of this process's share of " \
      "the host's memory.") \
    X(choice, atomic_mode, "ATOMIC_MODE", "guess cpu device", \
      "With device, 64-bit atomics run on an RC adapter and need no progress at the target; all " \
      "traffic then takes that one adapter, also inside a host. Set it alike on every rank. With " \
      "guess they do so only on an adapter that is atomic against the CPU, and nothing else " \
      "changes.") \
    X(time, gpu_cache_time, "CUDA_CACHE_TIME", "1s", \
      "How long an unused IPC mapping or GPUDirect registration is kept. Until it goes, it keeps " \
      "that memory on the GPU even if its owner has freed it.") \
    X(flag, failover, "LANEWAY_FAILOVER", "n", \
      "Give every endpoint the failover of UCP_ERR_HANDLING_MODE_FAILOVER: when a link is lost, " \
      "its traffic moves to another.") \
    X(string, proto_info, "PROTO_INFO", "auto", \
      "Print the protocol and transport of each size range, once per class of peer, and why " \
      "faster transports were passed over. Anything but n and auto turns it on.") \
    X(flag, report, "LANEWAY_REPORT", "n", \
      "At exit, print which library and transports served the process.") \
    X(flag, counters, "LANEWAY_COUNTERS", "n", \
      "When a worker is destroyed, print its message counts per transport and protocol.")

UCS_OPTIONS_DECLARE(ucp_core, UCP_OPTIONS);

/* The words of the choices above. */
enum {
    UCP_RNDV_SCHEME_AUTO,
    UCP_RNDV_SCHEME_GET_ZCOPY,
    UCP_RNDV_SCHEME_PUT_ZCOPY,
    UCP_RNDV_SCHEME_AM,
    UCP_RNDV_SCHEME_RKEY_PTR,
    UCP_RNDV_SCHEME_GET_PPLN,
    UCP_RNDV_SCHEME_PUT_PPLN
};

enum {
    UCP_ATOMIC_MODE_GUESS,
    UCP_ATOMIC_MODE_CPU,
    UCP_ATOMIC_MODE_DEVICE
};

END_C_DECLS

#endif
