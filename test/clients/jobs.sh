# shellcheck shell=bash
# Runs packaged MPI and SHMEM programs on our library, and makes every rank prove that it did.
#
# A runtime is one of: openmpi, openshmem, mpich (Debian's), or conda-openmpi, conda-openshmem,
# conda-mpich. TLS is a value for UCX_TLS.

# shellcheck source=contrib/lib/suite.sh
. "$LANEWAY_SOURCE/contrib/lib/suite.sh"

clients=$LANEWAY_SOURCE/test/clients
library=$(realpath "$LANEWAY_PREFIX/lib")/libucp.so.0
laneway_run=$LANEWAY_PREFIX/bin/laneway-run
witness=$PWD/witness.so
job_seconds=60
before_launcher=() # a command that the launcher runs under

gcc -O2 -D_GNU_SOURCE -shared -fPIC -o "$witness" "$clients/ucp_witness.c" || exit

# compile RUNTIME [NAME]: builds that runtime's smoke program, or another, as ./NAME-RUNTIME
compile() {
    local name=${2:-smoke} family=mpi compiler
    case $1 in
    openmpi | mpich) compiler=("mpicc.$1") ;;
    openshmem) compiler=(oshcc) ;;
    conda-openmpi) compiler=("$LANEWAY_CONDA_OPENMPI/bin/mpicc") ;;
    conda-openshmem) compiler=("$LANEWAY_CONDA_OPENMPI/bin/oshcc") ;;
    conda-mpich) compiler=("$LANEWAY_CONDA_MPICH/bin/mpicc" "-Wl,-rpath,$LANEWAY_CONDA_MPICH/lib") ;;
    esac
    if [[ $1 == *shmem ]]; then
        family=shmem
    fi
    OMPI_CC=gcc OSHMEM_CC=gcc MPICH_CC=gcc "${compiler[@]}" -o "$name-$1" "$clients/${family}_$name.c"
}

# launch RUNTIME RANKS COMMAND...: output goes to job.log as well
launch() {
    local runtime=$1 ranks=$2 launcher
    shift 2
    case $runtime in
    openmpi) launcher=(mpirun.openmpi --oversubscribe) ;;
    openshmem) launcher=(oshrun --oversubscribe) ;;
    mpich) launcher=(mpiexec.mpich) ;;
    conda-openmpi) launcher=("$LANEWAY_CONDA_OPENMPI/bin/mpirun" --oversubscribe) ;;
    conda-openshmem) launcher=("$LANEWAY_CONDA_OPENMPI/bin/oshrun" --oversubscribe) ;;
    conda-mpich) launcher=("$LANEWAY_CONDA_MPICH/bin/mpiexec") ;;
    esac
    isolate -t "$job_seconds" "${before_launcher[@]}" "${launcher[@]}" -n "$ranks" "$@" 2>&1 | tee job.log
    return "${PIPESTATUS[0]}"
}

# expect COUNT PATTERN: job.log has exactly COUNT matches of the extended regular expression
expect() {
    local found
    found=$(grep -aEo -- "$2" job.log | wc -l)
    if [[ $found -ne $1 ]]; then
        echo "expected $1 of '$2', found $found"
        return 1
    fi
}

# witnessed PROCESSES "COUNTER...": each used our library for calls of each kind, with no complaint
witnessed() {
    local counter
    expect "$1" "witness lib=$library " && expect 0 'UCX +(WARN|ERROR|FATAL)' || return
    for counter in $2; do
        expect "$1" "witness lib=.* $counter=[1-9]" || return
    done
}

# job RUNTIME RANKS TLS "COUNTER..." [VARIABLE=VALUE...] PROGRAM...
job() {
    local runtime=$1 ranks=$2 settings=("UCX_TLS=$3" "LD_PRELOAD=$witness") counters=$4
    shift 4
    if [[ $ranks -gt $(nproc) ]]; then
        settings+=(WITNESS_YIELD=y OMPI_MCA_mpi_yield_when_idle=0)
    fi
    # Otherwise MPICH keeps traffic within a host away from UCX.
    if [[ $runtime == *mpich && $* != *MPIR_CVAR_NUM_CLIQUES=* ]]; then
        settings+=(MPIR_CVAR_NOLOCAL=1)
    fi
    while [[ $1 == *=* ]]; do
        settings+=("$1")
        shift
    done
    launch "$runtime" "$ranks" env "${settings[@]}" "$laneway_run" "$@" &&
        witnessed "$ranks" "$counters"
}

# smoke RUNTIME RANKS TLS "COUNTER..." [VARIABLE=VALUE...] PROGRAM...
smoke() {
    job "$@" && expect 1 '_smoke ok'
}

# ringtest RUNTIME RANKS TLS PYTHON
ringtest() {
    job "$1" "$2" "$3" tag "$4" -m mpi4py.bench ringtest -n 1024 -l 100 &&
        expect 1 "time for 100 loops = .*\($2 processes, 1024 bytes\)"
}

# on_each_path FUNCTION: calls FUNCTION LABEL RANKS TLS for both transports and both job sizes
on_each_path() {
    local ranks tls
    for tls in sm tcp; do
        for ranks in 2 4; do
            "$1" "$tls/$ranks" "$ranks" "$tls,self"
        done
    done
}
