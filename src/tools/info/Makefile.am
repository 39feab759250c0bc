## Included from the top Makefile.am, which explains the conventions.

bin_PROGRAMS += ucx_info
ucx_info_LDADD   = $(TOOL_LIBS)
ucx_info_SOURCES = \
    src/tools/info/check.c \
    src/tools/info/facts.c \
    src/tools/info/info.h \
    src/tools/info/main.c \
    src/tools/info/objects.c \
    src/tools/info/waiting.c

dist_man_MANS        += src/tools/info/ucx_info.1
dist_completion_DATA += src/tools/info/completion/ucx_info
