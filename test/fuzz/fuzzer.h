/* One target for each parser. FUZZ_TARGET names the one that a run of the fuzzer feeds. */
#ifndef TEST_FUZZ_FUZZER_H
#define TEST_FUZZ_FUZZER_H

#include <ucp/api/ucp.h>
#include <ucs/sys/compiler.h>

#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(condition) \
    ((condition) ? (void)0 \
                 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), abort()))

/* The first byte of an input chooses among a target's variants; `data` is the rest. */
typedef void fuzz_target_t(uint8_t choice, const uint8_t *data, size_t size);

/* peers.c. A target asks for one `tls` only. */
ucp_worker_h fuzz_create_worker(const char *tls);
void fuzz_drain(ucp_worker_h worker);
fuzz_target_t fuzz_address, fuzz_key, fuzz_protocol, fuzz_tcp, fuzz_listener, fuzz_client;

/* srd.c */
fuzz_target_t fuzz_srd;

/* texts.c */
fuzz_target_t fuzz_options, fuzz_conf, fuzz_batch;

#endif
