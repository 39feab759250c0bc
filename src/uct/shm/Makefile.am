## Included from the top Makefile.am, which explains the conventions.

libuct_la_SOURCES += \
    src/uct/shm/cell.c \
    src/uct/shm/cell.h \
    src/uct/shm/cma.c \
    src/uct/shm/cma.h \
    src/uct/shm/errand.c \
    src/uct/shm/errand.h \
    src/uct/shm/file.c \
    src/uct/shm/file.h \
    src/uct/shm/iface.h \
    src/uct/shm/inbox.c \
    src/uct/shm/inbox.h \
    src/uct/shm/lane.c \
    src/uct/shm/lane.h \
    src/uct/shm/progress.c \
    src/uct/shm/progress.h \
    src/uct/shm/region.c \
    src/uct/shm/region.h \
    src/uct/shm/ring.c \
    src/uct/shm/ring.h \
    src/uct/shm/segment.c \
    src/uct/shm/segment.h \
    src/uct/shm/shm.c \
    src/uct/shm/tracer.c \
    src/uct/shm/tracer.h \
    src/uct/shm/transfer.c \
    src/uct/shm/transfer.h \
    src/uct/shm/upkeep.c \
    src/uct/shm/wake.c \
    src/uct/shm/wake.h
