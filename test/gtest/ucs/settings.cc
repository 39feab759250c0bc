// UCX_* variables and ucx.conf, as job scripts and people write them. Settings change the whole
// process, so each trial has a process of its own.
#include <common/child.h>
#include <common/node.h>

#include <ucs/debug/log.h>
#include <ucs/settings/values.h>

#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

using namespace test;
using std::string;
using Strings = std::vector<string>;

namespace
{

struct Outcome {
    ucs_status_t status;
    string log;
    string settings;  // what ucp_config_print gives
    string resources; // the transports, such as "self tcp "

    string operator[](const string &name) const
    {
        size_t start = settings.find("\nUCX_" + name + "=");
        REQUIRE(start != string::npos);
        start += name.size() + 6;
        return settings.substr(start, settings.find('\n', start) - start);
    }
};

class Settings : public testing::Test
{
protected:
    Settings()
    {
        REQUIRE(mkdtemp(folder.data()) != nullptr);
    }

    ~Settings() override
    {
        for (auto path = made.rbegin(); path != made.rend(); ++path) {
            remove(path->c_str());
        }
        EXPECT_EQ(0, rmdir(folder.c_str()));
    }

    void save(const string &text, const string &subfolder = ".")
    {
        made.push_back(folder + "/" + subfolder);
        mkdir(made.back().c_str(), 0700);
        made.push_back(made.back() + "/ucx.conf");
        std::ofstream(made.back(), std::ios::binary) << text;
    }

    int in_clean_process(const Strings &environment, const std::function<void()> &body) const
    {
        return run_in_child([&] { enter(environment), body(); });
    }

    // Starts the library twice, as Open MPI does.
    Outcome start(const Strings &environment, const char *prefix = nullptr) const
    {
        CapturedOutput log;
        Child child([&](const Channel &parent) {
            enter(environment);
            start_once(prefix);
            Outcome outcome = start_once(prefix);
            parent.send_number(outcome.status);
            parent.send({outcome.settings.begin(), outcome.settings.end()});
            parent.send({outcome.resources.begin(), outcome.resources.end()});
        });
        auto status    = static_cast<ucs_status_t>(child.receive_number());
        Bytes settings = child.receive(), resources = child.receive();
        EXPECT_EQ(0, child.wait());
        return {status, log.text(), string(settings.begin(), settings.end()),
                string(resources.begin(), resources.end())};
    }

    Outcome quiet_start(const Strings &environment, const char *prefix = nullptr) const
    {
        Outcome outcome = start(environment, prefix);
        EXPECT_OK(outcome.status);
        EXPECT_EQ("", outcome.log) << testing::PrintToString(environment);
        return outcome;
    }

    static testing::AssertionResult warns_once(const Outcome &outcome, const string &part)
    {
        if (outcome.status != UCS_OK || outcome.log.find('\n') + 1 != outcome.log.size()) {
            return testing::AssertionFailure() << "not a start with one line:\n" << outcome.log;
        }
        return contains(outcome.log, part);
    }

    string folder = testing::TempDir() + "settings-XXXXXX";
    Strings made;

private:
    void enter(const Strings &environment) const
    {
        REQUIRE(clearenv() == 0 && chdir(folder.c_str()) == 0);
        for (const string &entry : environment) {
            putenv(const_cast<char *>(entry.c_str()));
        }
    }

    static Outcome start_once(const char *prefix)
    {
        ucp_config_t *config;
        ucp_context_h context;
        Outcome outcome = {ucp_config_read(prefix, nullptr, &config)};
        if (outcome.status != UCS_OK) {
            return outcome;
        }
        outcome.settings = "\n" + printed_by([&](FILE *out) {
                               ucp_config_print(config, out, nullptr, UCS_CONFIG_PRINT_CONFIG);
                           });
        NodeOptions options;
        outcome.status = ucp_init(&options.context, config, &context);
        ucp_config_release(config);
        if (outcome.status == UCS_OK) {
            string info = printed_by([&](FILE *out) { ucp_context_print_info(context, out); });
            for (string name : {"self", "posix", "sysv", "cma", "tcp"}) {
                outcome.resources +=
                    contains(info, name + (name == "tcp" ? "/lo" : "/")) ? name + " " : "";
            }
            ucp_cleanup(context);
        }
        return outcome;
    }
};

template <typename T>
testing::AssertionResult reads(ucs_option_type_t type, const char *text, T expected)
{
    ucs_option_t option = {type, 0, "NAME", "auto first second"};
    T value             = {};
    return testing::AssertionResult(ucs_parse_option(&option, text, &value) &&
                                    memcmp(&value, &expected, sizeof(value)) == 0)
           << text;
}

} // namespace

TEST(Values, TakeAllOfStockSyntax)
{
    using Case = std::pair<const char *, uint64_t>;
    for (const char *yes : {"y", "YES", "on", "ON", "1", "true"}) {
        EXPECT_TRUE(reads(UCS_OPTION_TYPE_flag, yes, true));
        EXPECT_TRUE(reads(UCS_OPTION_TYPE_ternary, yes, UCS_YES));
    }
    for (const char *no : {"N", "no", "off", "0", "False"}) {
        EXPECT_TRUE(reads(UCS_OPTION_TYPE_flag, no, false));
    }
    EXPECT_TRUE(reads(UCS_OPTION_TYPE_ternary, "maybe", UCS_TRY));
    EXPECT_TRUE(reads(UCS_OPTION_TYPE_ternary, "auto", UCS_AUTO));
    for (auto [text, value] : {Case{"0", 0},
                               {"12b", 12},
                               {"8k", 8192},
                               {"8KB", 8192},
                               {"8KiB", 8192},
                               {"2M", 2 * MiB},
                               {"3gb", 3 * GiB},
                               {"1t", 1024 * GiB},
                               {"inf", UCS_OPTION_INF},
                               {"-1", UCS_OPTION_INF},
                               {"AUTO", UCS_OPTION_AUTO}}) {
        EXPECT_TRUE(reads(UCS_OPTION_TYPE_size, text, value));
    }
    for (auto [text, value] : {Case{"2", 2000000000},
                               {"1.5s", 1500000000},
                               {".5ms", 500000},
                               {"20000000.00us", 20000000000},
                               {"7ns", 7},
                               {"2m", 120000000000}}) {
        EXPECT_TRUE(reads(UCS_OPTION_TYPE_time, text, value));
    }
    EXPECT_TRUE(reads(UCS_OPTION_TYPE_uint, "0x7fff", uint64_t{32767}));
    EXPECT_TRUE(reads(UCS_OPTION_TYPE_choice, "SECOND", 2u));
    EXPECT_TRUE(reads(UCS_OPTION_TYPE_range, "5000-5010", ucs_option_range_t{5000, 5010}));
    using Keyed = ucs_option_keyed_size_t;
    EXPECT_TRUE(reads(UCS_OPTION_TYPE_keyed_size, "intra:1k,inter:2k", Keyed{1024, 2048}));
    EXPECT_TRUE(reads(UCS_OPTION_TYPE_keyed_size, "intra:1k, 4k", Keyed{1024, 4096}));
    EXPECT_TRUE(reads(UCS_OPTION_TYPE_keyed_size, "inter:2k", Keyed{UCS_OPTION_AUTO, 2048}));
}

TEST(Values, RefuseWhatCouldBeMisread)
{
    const std::pair<ucs_option_type_t, Strings> cases[] = {
        {UCS_OPTION_TYPE_flag, {"", "2", "ye", "y n"}},
        {UCS_OPTION_TYPE_size,
         {"", "k", "1.5k", "0x100", "8 k", "-2", "8kk", "8,192", "16777216t",
          "99999999999999999999"}},
        {UCS_OPTION_TYPE_time, {"", ".", "1h", "1,5s", "1.2.3", "-2s", "1e3", "99999999999999m"}},
        {UCS_OPTION_TYPE_uint, {"", "0x", "1k", "4294967296", "-3"}},
        {UCS_OPTION_TYPE_choice, {"", "1", "fir", "auto first"}},
        {UCS_OPTION_TYPE_range, {"", "5-", "9-3", "70000", "1-2-3"}},
        {UCS_OPTION_TYPE_keyed_size, {"", "1k,2k", "intra:", "host:1k", "8,192"}}};
    for (const auto &[type, texts] : cases) {
        for (const string &text : texts) {
            ucs_option_t option = {type, 0, "NAME", "auto first second"};
            ucs_option_keyed_size_t room;
            EXPECT_FALSE(ucs_parse_option(&option, text.c_str(), &room)) << type << " " << text;
        }
    }
}

TEST(Values, AListTakesSomeOfItsDefaultsItems)
{
    ucs_option_t option = {UCS_OPTION_TYPE_list, 0, "NAME", "inet,inet6"};
    const char *value;
    for (const char *good : {"inet6", "INET6, inet"}) {
        EXPECT_TRUE(ucs_parse_option(&option, good, &value) && value == good);
    }
    for (const char *bad : {"", "ipv4", "inet,inet7", "inet7,inet"}) {
        EXPECT_FALSE(ucs_parse_option(&option, bad, &value)) << bad;
    }
}

TEST_F(Settings, TransportNamesAndAliasesSelect)
{
    const std::pair<string, const char *> cases[] = {
        {"all", "self posix sysv cma tcp "},
        {"sm,self", "self posix sysv cma "},
        {"SHM, Self,", "self posix sysv cma "},
        {"mm", "posix sysv "},
        {"xpmem,knem", "posix sysv cma "},
        {"\\tcp:aux,cuda_copy,rocm,sockcm", "tcp "},
        {"^sm", "self tcp "},
        {"^posix,tcp", "self sysv cma "},
        {"^posix,^sysv,^cma", "self tcp "},
        {"^cuda_ipc,ud,dc,xpmem,knem,ib", "self posix sysv cma tcp "},
        {"tcp,^sm", "tcp "},
        {"all,^sm", "self tcp "}};
    for (const auto &[list, resources] : cases) {
        EXPECT_EQ(resources, quiet_start({"UCX_TLS=" + list}).resources) << list;
    }
    EXPECT_TRUE(warns_once(start({"UCX_TLS=tpc,self"}),
                           "'tpc' in UCX_TLS is no transport, did you mean tcp"));
    quiet_start({"UCX_TLS=tpc,self", "UCX_WARN_INVALID_CONFIG=n"});
    for (string list : {"", "cuda", "^all"}) {
        Outcome outcome = start({"UCX_TLS=" + list});
        EXPECT_EQ(UCS_ERR_NO_DEVICE, outcome.status);
        EXPECT_TRUE(contains(outcome.log, "leave no transport"));
    }
}

TEST_F(Settings, DeviceListsLeaveSharedMemoryAlone)
{
    for (string list : {"lo", "LO", "l*", "^docker0,mlx5_[0-3]:1", "all,^eth0"}) {
        EXPECT_EQ("sysv tcp ",
                  quiet_start({"UCX_TLS=^self,posix,cma", "UCX_NET_DEVICES=" + list}).resources)
            << list;
    }
    for (string list : {"", "^lo", "^docker0,^lo", "all,^lo"}) {
        EXPECT_EQ("sysv ",
                  quiet_start({"UCX_TLS=^self,posix,cma", "UCX_NET_DEVICES=" + list}).resources)
            << list;
    }
    EXPECT_TRUE(warns_once(start({"UCX_NET_DEVICES=lo,absent0"}),
                           "'absent0' of UCX_NET_DEVICES is not available"));
    EXPECT_EQ("tcp ", quiet_start({"UCX_SHM_DEVICES=", "UCX_SELF_DEVICES=^memory"}).resources);
}

TEST_F(Settings, ABadValueIsNamedWithItsSyntax)
{
    for (string entry : {"UCX_RNDV_THRESH=1.5k", "UCX_RNDV_SCHEME=fast", "UCX_MAX_RNDV_LANES=two",
                         "UCX_TCP_NODELAY=", "UCX_TCP_PORT_RANGE=9-3", "UCX_KEEPALIVE_INTERVAL=1h",
                         "UCX_CM_REUSEADDR=2", "UCX_TCP_AF_PRIO=ipv4", "UCX_DEBUG_SIGNO=SIGFOO",
                         "UCX_DEBUG_SIGNO=9", "UCX_ERROR_SIGNALS=ILL,x"}) {
        Outcome outcome = start({entry});
        size_t equals   = entry.find('=');
        EXPECT_EQ(UCS_ERR_INVALID_PARAM, outcome.status);
        EXPECT_TRUE(contains(outcome.log, "'" + entry.substr(equals + 1) + "' for " +
                                              entry.substr(0, equals) + ": it takes"));
    }
    EXPECT_TRUE(warns_once(start({"UCX_LOG_LEVEL=loud"}), "'loud' for UCX_LOG_LEVEL"));
}

TEST_F(Settings, StockNamesAreSilentAndTyposAreNot)
{
    const Strings harmless = {"UCX_MEMTYPE_CACHE=n",
                              "UCX_PROTO_ENABLE=y",
                              "UCX_TCP_TX_SEG_SIZE=?",
                              "UCX_CUDA_IPC_CACHE=y",
                              "UCX_RC_MLX5_TM_ENABLE=y",
                              "UCX_IB_RCACHE_X=1",
                              "UCX_MM_ERROR_HANDLING=y",
                              "UCX_POSIX_USE_PROC_LINK=n",
                              "UCX_HOME=/",
                              "UCX_DIR=/",
                              "UCX_UNIFIED_MODE=y",
                              "UCX_IB_SL=3",
                              "UCX_IB_GID_INDEX=3",
                              "UCX_ERROR_SIGNALS=",
                              "UCX_MEM_EVENTS=n",
                              "UCX_NOTHING_LIKE_IT=1",
                              "UCX_MAX_EAGER_RAILS=2",
                              "OMPI_UCX_TLS=nonsense"};
    quiet_start(harmless);
    EXPECT_TRUE(contains(start({"UCX_LOG_LEVEL=info", "UCX_UNIFIED_MODE=y"}).log,
                         "UCX_UNIFIED_MODE has no effect"));
    for (string typo : {"UCX_TSL", "UCX_tls", "UCX_TL"}) {
        Outcome outcome = start({typo + "=self"});
        EXPECT_TRUE(
            warns_once(outcome, typo + " is no setting, and is ignored: did you mean UCX_TLS?"));
        EXPECT_EQ("all", outcome["TLS"]);
    }
    EXPECT_TRUE(
        warns_once(start({"MPI_UCX_NET_DEVICE=lo"}, "MPI"), "did you mean UCX_NET_DEVICES?"));
    quiet_start({"UCX_TSL=self", "UCX_WARN_UNUSED_ENV_VARS=n"});
}

TEST_F(Settings, LaterSourcesAndLongerNamesWin)
{
    save("UCX_RNDV_THRESH=1\nUCX_ZCOPY_THRESH=1\nUCX_TCP_SNDBUF=1\nUCX_TCP_RCVBUF=1\n"
         "MPI_UCX_MAX_UNEXPECTED=1\n",
         "home");
    save("UCX_ZCOPY_THRESH=2\nUCX_TCP_SNDBUF=2\nUCX_TCP_RCVBUF=2\n", "site");
    save("UCX_TCP_SNDBUF=0\nUCX_TCP_SNDBUF=3\nUCX_TCP_RCVBUF=3\n");
    const Strings environment = {"HOME=home",
                                 "UCX_CONFIG_DIR=site",
                                 "UCX_TCP_RCVBUF=4",
                                 "UCX_MAX_UNEXPECTED=4",
                                 "MPI_UCX_TCP_NODELAY=n",
                                 "UCX_TCP_NODELAY=y",
                                 "UCX_CM_REUSEADDR=n",
                                 "UCX_MAX_RNDV_RAILS=3",
                                 "UCX_MAX_RNDV_LANES=1"};
    Outcome mpi               = quiet_start(environment, "MPI");
    EXPECT_EQ("1234",
              mpi["RNDV_THRESH"] + mpi["ZCOPY_THRESH"] + mpi["TCP_SNDBUF"] + mpi["TCP_RCVBUF"]);
    EXPECT_EQ("1n", mpi["MAX_UNEXPECTED"] + mpi["TCP_NODELAY"]);
    EXPECT_EQ("n3", mpi["TCP_CM_REUSEADDR"] + mpi["MAX_RNDV_RAILS"]);
    Outcome plain = quiet_start(environment);
    EXPECT_EQ("4y", plain["MAX_UNEXPECTED"] + plain["TCP_NODELAY"]);
}

TEST_F(Settings, AFileReadsTheSameHoweverItWasSaved)
{
    const string clean = "UCX_TLS=tcp,self\nUCX_RNDV_THRESH=8k\n";
    string utf16[2]    = {"\xff\xfe", "\xfe\xff"};
    for (char letter : clean) {
        utf16[0] += {letter, '\0'};
        utf16[1] += {'\0', letter};
    }
    for (const string &text : Strings{
             clean, utf16[0], utf16[1], utf16[0].substr(2), "\xef\xbb\xbf" + clean + "\x1a",
             "UCX_TLS=tcp,self\r\nUCX_RNDV_THRESH=8k\r\n", "UCX_TLS=tcp,self\rUCX_RNDV_THRESH=8k",
             "#!/bin/sh\nexport UCX_TLS=\"tcp,self\";\nEXPORT\tUCX_RNDV_THRESH='8k' # why\n",
             "; a\n\n  ucx_tls = tcp,self ; b\n\tUcx_Rndv_Thresh: 8k\t# c\n",
             "UCX_TLS\u00a0=\u00a0\u201ctcp,self\u201d\nUCX_RNDV_THRESH=8k;\n",
             "UCX_TLS=tcp,\\\nself\nUCX_RNDV_THRESH=8k\n",
             "[Another]\nCPU vendor=No such*\nUCX_ZCOPY_THRESH=bad\nUCX_TLS=cuda\n[All]\ncpu "
             "model=*\n" +
                 clean + "[Other]\nProduct name=No such*\nUCX_RNDV_THRESH=1\n"}) {
        save(text);
        Outcome outcome = quiet_start({});
        EXPECT_EQ("tcp,self 8k", outcome["TLS"] + " " + outcome["RNDV_THRESH"]) << text;
    }
}

TEST_F(Settings, AFilesFaultsAreReportedOnceWithTheirLine)
{
    const std::pair<string, const char *> warnings[] = {
        {"setenv UCX_TLS tcp", "write UCX_NAME=value"},
        {"TLS=tcp", "a setting's name is UCX_"},
        {"UCX_TSL=tcp", "did you mean UCX_TLS"},
        {"UCX_NOTHING_LIKE_IT=1", "is no setting"},
        {"UCX_TLS=self,tcp#sm", "is no transport"},
        {"UCX_NET_DEVICES=lo;eth0", "is not available"},
        {"UCX_LOG_LEVEL=loud", "invalid value"},
        {"UCX_LOG_FILE_FILTER=$HOME/log", "no shell script"}};
    for (const auto &[line, cause] : warnings) {
        save("# a comment\r\n" + line + "\r\nUCX_RNDV_THRESH=8k\r\n");
        Outcome outcome = start({});
        EXPECT_TRUE(warns_once(outcome, "./ucx.conf:2: ") && contains(outcome.log, cause))
            << outcome.log;
        EXPECT_EQ("8k", outcome["RNDV_THRESH"]);
    }
    for (string line : {"UCX_TLS=\"tcp", "UCX_TLS='tcp',self", "UCX_RNDV_THRESH=8 k",
                        "UCX_DEBUG_SIGNO=x", "export UCX_TLS=tcp UCX_NET_DEVICES=lo"}) {
        save("\n\n" + line);
        Outcome outcome = start({});
        EXPECT_EQ(UCS_ERR_INVALID_PARAM, outcome.status) << line;
        EXPECT_TRUE(contains(outcome.log, "./ucx.conf:3: "));
    }
    save(string("PK\3\4\0\0\1", 7));
    EXPECT_TRUE(warns_once(start({}), "./ucx.conf is skipped: it is not text"));
}

TEST_F(Settings, ModifyTakesKnownNamesAndPrintGivesThemBack)
{
    CapturedOutput log;
    EXPECT_EQ(
        0, in_clean_process({"UCX_TLS=tcp"}, [] {
            ucp_config_t *config;
            REQUIRE_OK(ucp_config_read(nullptr, nullptr, &config));
            const std::pair<string, string> good[] = {
                {"TLS", "self"},       {"SEG_SIZE", "2M"},        {"CM_REUSEADDR", "n"},
                {"IB_SL", "1"},        {"HANDLE_ERRORS", "none"}, {"ERROR_SIGNALS", ""},
                {"LOG_LEVEL", "error"}};
            for (const auto &[name, value] : good) {
                EXPECT_OK(ucp_config_modify(config, name.c_str(), value.c_str()));
            }
            EXPECT_EQ(UCS_LOG_LEVEL_ERROR, ucs_log_level);
            for (const char *name : {"TSL", "tls", "UCX_TLS", "", "RNDV_THRESH", "TCP_NODELAY"}) {
                EXPECT_EQ(UCS_ERR_INVALID_PARAM, ucp_config_modify(config, name, "nonsense"))
                    << name;
            }
            auto print = [&](int flags) {
                return printed_by([&](FILE *out) {
                    ucp_config_print(config, out, "title",
                                     static_cast<ucs_config_print_flags_t>(flags));
                });
            };
            for (const auto &[name, value] : good) {
                EXPECT_TRUE(
                    contains(print(UCS_CONFIG_PRINT_CONFIG), "UCX_" + name + "=" + value + "\n"));
            }
            EXPECT_FALSE(contains(print(UCS_CONFIG_PRINT_CONFIG), "#"));
            std::ofstream("ucx.conf")
                << print(UCS_CONFIG_PRINT_CONFIG | UCS_CONFIG_PRINT_HEADER | UCS_CONFIG_PRINT_DOC);
            ucp_config_release(config);
        }));
    made.push_back(folder + "/ucx.conf");
    EXPECT_EQ("self ", quiet_start({"UCX_LOG_LEVEL=warn"}).resources)
        << "what is printed is a valid file";
}

TEST_F(Settings, TheLogGoesWhereItIsSent)
{
    quiet_start({"UCX_LOG_FILE=quiet.log"});
    EXPECT_EQ(Strings{}, list_directory(folder));
    quiet_start({"UCX_LOG_FILE=job-%p-%h.log", "UCX_TSL=x"});
    Strings files = list_directory(folder);
    ASSERT_EQ(1u, files.size());
    made.push_back(folder + "/" + files[0]);
    string line;
    std::getline(std::ifstream(made.back()), line);
    EXPECT_TRUE(contains(line, ":" + std::to_string(std::stoi(files[0].substr(4))) + "]"));
    EXPECT_TRUE(contains(start({"UCX_LOG_FILE=no/such/folder", "UCX_TSL=x"}).log, "did you mean"));
}

TEST_F(Settings, SignalsAreCaughtOnlyOnRequest)
{
    auto handlers = [] {
        std::vector<sighandler_t> all;
        for (int signo = 1; signo < SIGRTMIN; signo++) {
            struct sigaction action = {};
            sigaction(signo, nullptr, &action);
            all.push_back(action.sa_handler);
        }
        return all;
    };
    EXPECT_EQ(0, in_clean_process({"UCX_ERROR_SIGNALS=SEGV,BUS", "UCX_NET_DEVICES=lo"}, [&] {
                  auto before = handlers();
                  Node node((NodeOptions()));
                  EXPECT_TRUE(before == handlers());
              }));
    CapturedOutput log;
    EXPECT_EQ(128 + SIGUSR2,
              in_clean_process(
                  {"UCX_HANDLE_ERRORS=bt,freeze", "UCX_ERROR_SIGNALS=SIGUSR2", "UCX_TLS=self"}, [] {
                      Node first((NodeOptions())), second((NodeOptions()));
                      raise(SIGUSR2);
                  }));
    EXPECT_TRUE(contains(log.text(), "caught a fatal signal"));
}
