# shellcheck shell=bash
# Jobs with failover, whose RDMA links are cut. jobs.sh comes first. LANEWAY_CUTS=100 is a long run.

cuts=${LANEWAY_CUTS:-2}

# through_cuts TLS DEVICES STARTED LAUNCHER PROGRAM: a lane must have moved, not merely waited
through_cuts() {
    local status rank="exec ${laneway_run:?} $5"
    if [[ -n ${VERBS_LAB-} ]]; then
        rank="UCX_NET_DEVICES=rxe\$OMPI_COMM_WORLD_RANK:1,lo UCX_RC_SETUP_DEVICE=lo $rank"
    fi
    EFA_SIM_DEVICES=$2 EFA_SIM_TIMEOUT_MS=1500 UCX_TLS=$1,self UCX_LANEWAY_FAILOVER=y \
        UCX_WARN_INVALID_CONFIG=n SHMEM_SYMMETRIC_HEAP_SIZE=32M \
        isolate -t $((100 + 10 * cuts)) "$LANEWAY_SOURCE/test/efa/cut-links" "$cuts" "$2" "$3" \
        "$4" --oversubscribe -n 2 sh -c "$rank" >job.log 2>&1
    status=$?
    grep -a 'UCX\|made' job.log | tail -n 20
    [[ $status -eq 0 ]] && expect 1 "made $cuts cuts" && expect 0 'UCX +(ERROR|FATAL)' &&
        grep -aq 'takes over' job.log
}

# hpcc_through_cuts TLS DEVICES
hpcc_through_cuts() {
    printf '%s\n' HPLinpack input HPL.out 8 1 512 1 64 0 1 1 2 16.0 \
        1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 1 8 '#' 0 256 0 64 >hpccinf.txt
    through_cuts "$1" "$2" hpccoutf.txt mpirun.openmpi hpcc && grep -qx Success=1 hpccoutf.txt &&
        ! grep -E 'Success=0|FAILED' hpccoutf.txt
}

compile_atomics() {
    OSHMEM_CC=gcc oshcc -o atomics "$LANEWAY_SOURCE/test/hosts/atomics.c"
}

# atomics_through_cuts TLS DEVICES
atomics_through_cuts() {
    through_cuts "$1" "$2" started oshrun ./atomics && grep -aq 'atomics ok' job.log
}
