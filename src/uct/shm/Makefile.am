## Included from the top Makefile.am, which explains the conventions.

libuct_la_SOURCES += \
    src/uct/shm/backlog.c \
    src/uct/shm/block.c \
    src/uct/shm/cma.c \
    src/uct/shm/file.c \
    src/uct/shm/help.c \
    src/uct/shm/inbox.c \
    src/uct/shm/inbox.h \
    src/uct/shm/job.c \
    src/uct/shm/lane.c \
    src/uct/shm/offload.c \
    src/uct/shm/progress.c \
    src/uct/shm/recv.c \
    src/uct/shm/region.c \
    src/uct/shm/relay.c \
    src/uct/shm/ring.c \
    src/uct/shm/ring.h \
    src/uct/shm/segment.c \
    src/uct/shm/segment.h \
    src/uct/shm/send.c \
    src/uct/shm/shm.c \
    src/uct/shm/shm.h \
    src/uct/shm/shuttle.c \
    src/uct/shm/shuttle.h \
    src/uct/shm/timer.c \
    src/uct/shm/trial.c \
    src/uct/shm/wake.c
