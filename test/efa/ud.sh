# shellcheck shell=bash
# MPI and SHMEM jobs on UD, on an adapter whose name is in `adapter`. jobs.sh comes first.

compile_queue_witness() {
    gcc -O2 -D_GNU_SOURCE -shared -fPIC -o queue-witness.so "$LANEWAY_SOURCE/test/efa/queue_witness.c" \
        -Wl,--no-as-needed -libverbs -ldl
}

# watched_smoke RUNTIME RANKS TLS [VARIABLE=VALUE...]
watched_smoke() {
    smoke "$1" "$2" "$3" rma MPIR_CVAR_NOLOCAL=1 SHMEM_SYMMETRIC_HEAP_SIZE=32M \
        "UCX_NET_DEVICES=${adapter:?}" "${@:4}" \
        sh -c "LD_PRELOAD=\$LD_PRELOAD:$PWD/queue-witness.so:${EFA_SIM_LIBRARY-} exec ./smoke-$1"
}

# ud_smoke RUNTIME: UD carries everything
ud_smoke() {
    watched_smoke "$1" 2 ud,self && expect 2 'queues rc_made=0 rc_most=0 rc_bytes=0 ud_bytes=[1-9][0-9]{3}'
}

# one_rail_smoke RUNTIME: four ranks are too many for the cap, so UD is the main lane
one_rail_smoke() {
    watched_smoke "$1" 4 rc,ud,self UCX_RC_MAX_PEERS=1 &&
        expect 4 'queues rc_made=[0-9]+ rc_most=[01] rc_bytes=[0-9]+ ud_bytes=[1-9][0-9]{3}' &&
        grep -qE 'queues .* rc_bytes=[1-9][0-9]{4}' job.log
}
