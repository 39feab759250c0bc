// What the library tells of itself: queries, chosen protocols, the worker's dump and counters.
#include "api_test.h"

#include <csignal>
#include <regex.h>
#include <unistd.h>

using namespace test;

static testing::AssertionResult has_line(const std::string &text, const char *pattern)
{
    regex_t regex;
    REQUIRE(regcomp(&regex, pattern, REG_EXTENDED | REG_NEWLINE | REG_NOSUB) == 0);
    bool is_found = regexec(&regex, text.c_str(), 0, nullptr, 0) == 0;
    regfree(&regex);
    return testing::AssertionResult(is_found) << pattern << " in:\n" << text;
}

static size_t count(const std::string &text, const char *part)
{
    size_t found = 0;
    for (size_t at = 0; (at = text.find(part, at)) != std::string::npos; at++) {
        found++;
    }
    return found;
}

class Info : public ApiTest
{
};

UCP_INSTANTIATE(Info, two_workers);

TEST_P(Info, QueriesGiveBackWhatWasAskedFor)
{
    unsigned version[3];
    ucp_get_version(&version[0], &version[1], &version[2]);
    EXPECT_EQ(122u, version[0] * 100 + version[1]);
    EXPECT_STREQ("1.22.0", ucp_get_version_string());
    ucp_lib_attr_t library = {UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL};
    ASSERT_OK(ucp_lib_query(&library));
    EXPECT_EQ(UCS_THREAD_MODE_MULTI, library.max_thread_level);

    options.context.field_mask |= UCP_PARAM_FIELD_NAME | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
    options.context.features          = ~uint64_t{0};
    options.context.name              = "a name that is longer than there is room for";
    options.context.mt_workers_shared = 1;
    options.thread_mode(UCS_THREAD_MODE_MULTI);
    options.worker.field_mask |= UCP_WORKER_PARAM_FIELD_NAME | UCP_WORKER_PARAM_FIELD_FLAGS;
    options.worker.name = "mine"; // the flags stay garbage, as Open MPI 5's are

    ucp_context_attr_t context = {UCP_ATTR_FIELD_NAME | UCP_ATTR_FIELD_THREAD_MODE |
                                  UCP_ATTR_FIELD_MEMORY_TYPES};
    ASSERT_OK(ucp_context_query(sender().context, &context));
    EXPECT_EQ(std::string(options.context.name, UCP_ENTITY_NAME_MAX - 1), context.name);
    EXPECT_EQ(UCS_THREAD_MODE_MULTI, context.thread_mode);
    EXPECT_EQ(UCS_BIT(UCS_MEMORY_TYPE_HOST), context.memory_types & UCS_BIT(UCS_MEMORY_TYPE_HOST));

    ucp_worker_attr_t worker = {UCP_WORKER_ATTR_FIELD_NAME | UCP_WORKER_ATTR_FIELD_THREAD_MODE};
    ASSERT_OK(ucp_worker_query(sender().worker, &worker));
    EXPECT_STREQ("mine", worker.name);
    EXPECT_EQ(UCS_THREAD_MODE_MULTI, worker.thread_mode);

    Bytes address          = receiver().address();
    ucp_ep_params_t params = address_params(address.data());
    params.field_mask |= UCP_EP_PARAM_FIELD_NAME | UCP_EP_PARAM_FIELD_USER_DATA;
    params.name            = "theirs";
    params.user_data       = this;
    Endpoint &named        = sender().create_endpoint(params, error_mode);
    ucp_ep_attr_t endpoint = {UCP_EP_ATTR_FIELD_NAME | UCP_EP_ATTR_FIELD_USER_DATA};
    ASSERT_OK(ucp_ep_query(named, &endpoint));
    EXPECT_STREQ("theirs", endpoint.name);
    EXPECT_EQ(this, endpoint.user_data);
    endpoint.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR;
    EXPECT_EQ(UCS_ERR_NOT_CONNECTED, ucp_ep_query(named, &endpoint));
    EXPECT_EQ(is_shared_memory(), contains(named.transports(), "/memory"));

    ucp_ep_evaluate_perf_attr_t times[2];
    for (size_t i = 0; i < 2; i++) {
        ucp_ep_evaluate_perf_param_t size = {UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, i * MiB};
        times[i]                          = {UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME};
        ASSERT_OK(ucp_ep_evaluate_perf(named, &size, &times[i]));
    }
    EXPECT_TRUE(0 < times[0].estimated_time && times[0].estimated_time < times[1].estimated_time);
}

TEST_P(Info, PrintsKeepTheShapesThatClientsParse)
{
    EXPECT_TRUE(
        has_line(printed_by([&](FILE *out) { ucp_context_print_info(sender().context, out); }),
                 "^#      resource 0  :  md 0  dev 0  flags -- self/memory$"));
    auto allocation = [&](const char *size) {
        return printed_by([&](FILE *out) { ucp_mem_print_info(size, sender().context, out); });
    };
    EXPECT_TRUE(contains(allocation("1M,host"), "allocated 1048576 bytes"));
    EXPECT_TRUE(contains(allocation("1M,cuda"), "cannot allocate"));
}

// The printed ranges are held against the counters of what was really used.
TEST_P(Info, ProtoInfoTellsOnceWhatEachSizeUses)
{
    options.set("PROTO_INFO", "y").set("RNDV_THRESH", "intra:5k,inter:9k");
    std::string text;
    {
        CapturedOutput output(1);
        transfer(ep(), receiver(), 5119);
        transfer(sender().connect(receiver().address()), receiver(), 5120);
        text = output.text();
    }
    EXPECT_TRUE(contains(worker_info(sender()), "eager 1, rendezvous 1"));
    std::string mine = printed_by([&](FILE *out) { ucp_ep_print_info(ep(), out); });
    for (const std::string &printed : {text, mine}) {
        EXPECT_TRUE(has_line(printed, "tag and am: +0\\.\\.5119: eager$"));
        EXPECT_TRUE(has_line(printed, "tag and am: +5120\\.\\.inf: rendezvous"));
        EXPECT_TRUE(contains(printed, "passed over: self/memory: it is another worker"));
    }
    EXPECT_EQ(2 * count(mine, "zero-copy read"), count(text, "zero-copy read"));
    EXPECT_EQ(2u, count(text, "transport: ")) << "one for each worker";
}

TEST_P(Info, TheDumpListsWhatAWorkerWaitsFor)
{
    Bytes data = pattern(MiB), dest(MiB);
    Op posted  = tag_recv(receiver(), {dest.data(), 77}, 0xabc, 0xfff);
    Op small   = tag_send_sync(ep(), {data.data(), 5}, 0x11);
    Op large   = tag_send(ep(), data, 0x22);
    await_message(receiver(), 0x22, false);
    std::string dump = worker_info(receiver()) + worker_info(sender());
    for (const char *line : {"posted receives: 1$", "tag 0xabc mask 0xfff, room for 77 bytes",
                             "unexpected messages: 2$", "tag 0x11, 5 bytes, eager",
                             "tag 0x22, 1048576 bytes, rendezvous", "waiting for a match, 5 bytes",
                             "RTS sent, 1048576 bytes"}) {
        EXPECT_TRUE(has_line(dump, line));
    }
    Ops many;
    for (int i = 0; i < 1000; i++) {
        many.push_back(tag_recv(receiver(), dest, 0x100 + i));
    }
    dump = worker_info(receiver());
    EXPECT_TRUE(has_line(dump, "posted receives: 1001$") && has_line(dump, "and more$"));
    EXPECT_LT(dump.size(), 4000u);
    receiver().destroy_worker();
    for (Op &op : many) {
        op.abandon();
    }
    posted.abandon();
}

TEST_P(Info, TheDebugSignalMakesEvenASleepingWorkerPrint)
{
    EXPECT_EQ(0, run_in_child([&] {
                  CapturedOutput output;
                  options.context.features |= UCP_FEATURE_WAKEUP;
                  Node node(options.set("DEBUG_SIGNO", "SIGUSR1"));
                  Op recv = tag_recv(node, {nullptr, 0}, 0x5157);
                  settle();
                  EXPECT_EQ("", output.text());
                  raise(SIGUSR1);
                  alarm(patience());
                  while (output.text().empty()) {
                      REQUIRE_OK(ucp_worker_wait(node.worker));
                      ucp_worker_progress(node.worker);
                  }
                  EXPECT_TRUE(contains(output.text(), "tag 0x5157"));
              }));
}

TEST_P(Info, CountersPrintAtTheEndOnRequest)
{
    CapturedOutput output;
    options.set("LANEWAY_COUNTERS", "y");
    Region region(receiver(), 8, Memory::heap);
    for (size_t size : {size_t{8}, size_t{8}, size_t{3000}, MiB}) {
        transfer(ep(), receiver(), size);
    }
    ASSERT_OK(ucp_atomic_add64(ep(), 1, region.address(), Key(ep(), region)));
    ASSERT_OK(flush(ep()).wait());
    EXPECT_EQ("", output.text());
    sender().destroy_worker();
    EXPECT_TRUE(
        contains(output.text(), "eager 3, rendezvous 1, one-sided by message 1, zero-copy 0"));
    region.unmap();
    receiver().destroy_worker();
}
