## Included from the top Makefile.am, which explains the conventions.

## What runs a test; ucx_info --check uses it too.
noinst_LTLIBRARIES += libtools.la
libtools_la_SOURCES = \
    src/tools/common/json.c \
    src/tools/common/json.h \
    src/tools/common/tool.c \
    src/tools/common/tool.h \
    src/tools/perftest/buffer.c \
    src/tools/perftest/buffer.h \
    src/tools/perftest/control.c \
    src/tools/perftest/control.h \
    src/tools/perftest/meter.c \
    src/tools/perftest/meter.h \
    src/tools/perftest/params.c \
    src/tools/perftest/params.h \
    src/tools/perftest/run.c \
    src/tools/perftest/run.h \
    src/tools/perftest/ucp_link.c \
    src/tools/perftest/uct_link.c

## UCP comes from the shared library, as it does for any program. That exports no transport call.
TOOL_LIBS = libtools.la libucp.la libuct.la libucs.la

bin_PROGRAMS += ucx_perftest
ucx_perftest_LDADD   = $(TOOL_LIBS)
ucx_perftest_SOURCES = \
    src/tools/perftest/command.c \
    src/tools/perftest/command.h \
    src/tools/perftest/main.c \
    src/tools/perftest/report.c \
    src/tools/perftest/report.h \
    src/tools/perftest/usage.c

dist_man_MANS        += src/tools/perftest/ucx_perftest.1
dist_completion_DATA += src/tools/perftest/completion/ucx_perftest
