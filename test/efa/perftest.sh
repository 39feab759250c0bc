# shellcheck shell=bash
# every_ucp_test TRANSPORT ITERATIONS: each UCP test of ucx_perftest, small and large, data checked
every_ucp_test() {
    local test tests=(ucp_{add,fadd,swap,cswap}" -s 8")
    for test in tag{,_sync}_{lat,bw} {stream,ucp_am,ucp_put}_{lat,bw} ucp_get; do
        tests+=("$test -s "{8,100000})
    done
    printf 'line -t %s\n' "${tests[@]}" >tests
    UCX_TLS=$1,self isolate -t 300 "$LANEWAY_SOURCE/test/clients/client-server" wait 13337 \
        "$LANEWAY_PREFIX/bin/ucx_perftest" -- 127.0.0.1 -b tests -n "$2" -w 1 --verify --json |
        tee results
    [[ ${PIPESTATUS[0]} -eq 0 && $(grep -c "\"transport\": *\"${1/dc/ud}" results) -eq ${#tests[@]} ]]
}
