bin_PROGRAMS += laneway-run

laneway_run_SOURCES = \
    src/tools/run/check.c \
    src/tools/run/elf_file.c \
    src/tools/run/elf_file.h \
    src/tools/run/run.c \
    src/tools/run/run.h \
    src/tools/run/settings.c
laneway_run_CPPFLAGS = $(AM_CPPFLAGS) \
    -DLIBDIR_FROM_BINDIR="\"$$(realpath -ms --relative-to='$(bindir)' '$(libdir)')\""

lib_LTLIBRARIES             += liblaneway-spawn.la
liblaneway_spawn_la_SOURCES = \
    src/tools/run/interpose.c \
    src/tools/run/interpose.h \
    src/tools/run/polls.c \
    src/tools/run/spawn.c
liblaneway_spawn_la_LDFLAGS = -module -shared -avoid-version -Wl,--as-needed

dist_man_MANS        += src/tools/run/laneway-run.1
dist_completion_DATA += src/tools/run/completion/laneway-run
