# shellcheck shell=bash
# Runs GoogleTest binaries as a suite: one result line for each test.

# shellcheck source=contrib/lib/suite.sh
. "$LANEWAY_SOURCE/contrib/lib/suite.sh"
# shellcheck source=contrib/lib/setup.sh
. "$LANEWAY_SOURCE/contrib/lib/setup.sh"

# gtest_programs BUILD: the names of the binaries
gtest_programs() {
    make -s -C "$1" list-gtest-programs | grep '^gtest_'
}

# run_gtest NAME FILTER COMMAND...
#
# A sanitizer or valgrind gives its verdict on leaks in the exit status, after the last test.
run_gtest() {
    local name=$1 filter=$2
    shift 2
    isolate -t 600 "$@" --gtest_filter="$filter" --gtest_color=no >"$name.log" 2>&1
    awk -v name="$name" -v status=$? '
        function result(verdict, cause) {
            print verdict " " name "/" test cause
            if (verdict == "FAIL") {
                failed++
                for (i = lines > 80 ? lines - 80 : 0; i < lines; i++) print "    " output[i]
            }
            test = ""; lines = 0; results++
        }
        /\[ RUN      \] /               { test = $NF; lines = 0; next }
        test != "" && /\[       OK \] / { result("PASS"); next }
        test != "" && /\[  FAILED  \] / { result("FAIL"); next }
        test != "" && /\[  SKIPPED \] / { result("SKIP", ": " output[lines - 1]); next }
        /./                             { output[lines++] = $0 }
        END {
            if (test != "") {
                result("FAIL", ": ended with status " status)
            } else if (!results || (status != 0 && !failed)) {
                test = "(exit)"
                result("FAIL", ": status " status " after " results + 0 " tests")
            }
        }' "$name.log"
}
