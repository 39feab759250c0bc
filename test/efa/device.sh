# shellcheck shell=bash
# Puts a suite on the software EFA device, which reorders and refuses one packet in fifty.

# shellcheck source=test/clients/jobs.sh
. "$LANEWAY_SOURCE/test/clients/jobs.sh"
# shellcheck source=contrib/lib/gtest.sh
. "$LANEWAY_SOURCE/contrib/lib/gtest.sh"
# shellcheck source=test/efa/perftest.sh
. "$LANEWAY_SOURCE/test/efa/perftest.sh"

export EFA_SIM_LIBRARY=$LANEWAY_BUILD/.libs/libefa-sim.so EFA_SIM_RNR=2
if [[ ! -e $EFA_SIM_LIBRARY ]]; then
    skip efa "this build is without verbs"
    exit 0
fi

# Each job gets a fabric of its own.
isolate() {
    "$LANEWAY_SOURCE/contrib/efa-sim/run" "$LANEWAY_SOURCE/contrib/isolate" "$@"
}

# gtest_on_device NAME FILTER PROGRAM [VARIABLE=VALUE...]
gtest_on_device() {
    if [[ $1 =~ ${LANEWAY_ONLY-} ]]; then
        run_gtest "$1" "$2" env LANEWAY_TEST_TLS=srd "${@:4}" "$LANEWAY_BUILD/$3"
    fi
}

# srd_smoke RUNTIME PROFILE COUNTER: the device must show faults and COUNTER
srd_smoke() {
    local counter
    smoke "$1" 2 srd,self rma "EFA_SIM_PROFILE=$2" EFA_SIM_REPORT=1 MPIR_CVAR_NOLOCAL=1 \
        sh -c "LD_PRELOAD=\$LD_PRELOAD:$EFA_SIM_LIBRARY exec ./smoke-$1" || return
    for counter in "$3=[1-9][0-9]" "reordered=[1-9]" "rnr_errors=[1-9]"; do
        grep -q "^efa-sim:.* $counter" job.log || return
    done
}

# srd_remap RUNTIME [PRELOAD]: the device pins no pages, so the count of registrations tells. A rank
# makes 2 at the start and at least 6 for renewed buffers; without the cache it would make 38.
srd_remap() {
    compile "$1" remap &&
        smoke "$1" 2 srd,self ep EFA_SIM_REPORT=1 MPIR_CVAR_NOLOCAL=1 "${@:3}" \
            sh -c "LD_PRELOAD=\$LD_PRELOAD:$EFA_SIM_LIBRARY:${2-} exec ./remap-$1" &&
        grep -q '^efa-sim:.* read_bytes=[1-9][0-9]' job.log &&
        expect 2 '^efa-sim:.* registrations=([89]|[12][0-9]) '
}

# unit_tests PROFILE: the transport contract, the teardown table on one rail and two, and the API
unit_tests() {
    local -x EFA_SIM_PROFILE=$1
    local unfit='Huge.*'
    if [[ $1 == send-only ]]; then
        skip "ucp-$1/long sleeps" "without completion events, a sleep ends every millisecond"
        unfit+=':Wakeup.AnIdleWorkerStaysAsleep*:Wakeup.ASignalEnds*'
    fi
    gtest_on_device "contract-$1" '*Contract*' gtest_uct
    gtest_on_device "teardown-$1" '*Real*' gtest_sim
    gtest_on_device "teardown-two-rails-$1" '*Real*' gtest_sim EFA_SIM_DEVICES=2
    gtest_on_device "ucp-$1" "*/env-$unfit" gtest_ucp LANEWAY_TEST_TLS=srd,self \
        UCX_WARN_INVALID_CONFIG=n
}
