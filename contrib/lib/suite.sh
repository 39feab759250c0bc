# shellcheck shell=bash
# Result lines for the programs in test/suites; test/README.md has the protocol.

# check NAME COMMAND...: passes if COMMAND does. Its output is shown only on failure.
check() {
    local name=$1 log started=$SECONDS
    shift
    if [[ -n ${LANEWAY_ONLY-} && ! $name =~ $LANEWAY_ONLY ]]; then
        return 0
    fi
    log=$(mktemp)
    if ("$@") >"$log" 2>&1 </dev/null; then
        echo "PASS $name ($((SECONDS - started)) s)"
    else
        echo "FAIL $name: status $?"
        tail -n 60 "$log" | sed 's/^/    /'
    fi
    rm -f "$log"
}

# skip NAME REASON
skip() {
    echo "SKIP $1: $2"
}

# totals FILE: counts its result lines, and succeeds if some passed and none failed
totals() {
    awk '{ count[$1]++ }
         END {
             printf "%d passed, %d failed, %d skipped\n", count["PASS"], count["FAIL"], count["SKIP"]
             exit count["FAIL"] || !count["PASS"]
         }' "$1"
}

# isolate [-t SECONDS] COMMAND...
isolate() {
    "$LANEWAY_SOURCE/contrib/isolate" "$@"
}
