## Included from the top Makefile.am, which explains the conventions.

libucs_la_SOURCES += src/ucm/events.c
