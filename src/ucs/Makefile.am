## Included from the top Makefile.am, which explains the conventions.

libucs_la_SOURCES += \
    src/ucs/datastruct/hash.c \
    src/ucs/datastruct/hash.h \
    src/ucs/datastruct/idtable.c \
    src/ucs/datastruct/idtable.h \
    src/ucs/datastruct/list.h \
    src/ucs/datastruct/mpool.c \
    src/ucs/datastruct/mpool.h \
    src/ucs/sys/compiler.h \
    src/ucs/sys/copy.h \
    src/ucs/sys/hashing.h \
    src/ucs/sys/landing.c \
    src/ucs/sys/landing.h \
    src/ucs/sys/lock.h \
    src/ucs/sys/memcheck.h \
    src/ucs/host/numa.c \
    src/ucs/host/random.c \
    src/ucs/host/random.h \
    src/ucs/host/sys.c \
    src/ucs/host/sys.h \
    src/ucs/time/clock.c \
    src/ucs/time/clock.h
