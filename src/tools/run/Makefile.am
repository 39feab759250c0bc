bin_PROGRAMS += laneway-run

laneway_run_SOURCES  = src/tools/run/run.c
laneway_run_CPPFLAGS = $(AM_CPPFLAGS) \
    -DLIBDIR_FROM_BINDIR="\"$$(realpath -ms --relative-to='$(bindir)' '$(libdir)')\""

dist_man_MANS        += src/tools/run/laneway-run.1
dist_completion_DATA += src/tools/run/completion/laneway-run
