## Included from the top Makefile.am, which explains the conventions.

if HAVE_VERBS
libuct_la_SOURCES += \
    src/uct/ib/domain.c \
    src/uct/ib/domain.h \
    src/uct/ib/iface.c \
    src/uct/ib/iface.h \
    src/uct/ib/lane.c \
    src/uct/ib/memory.c \
    src/uct/ib/memory.h \
    src/uct/ib/send.c \
    src/uct/ib/verbs.c \
    src/uct/ib/verbs.h \
    src/uct/ib/rc/connect.c \
    src/uct/ib/rc/device.c \
    src/uct/ib/rc/rc.c \
    src/uct/ib/rc/rc.h \
    src/uct/ib/srd/connect.c \
    src/uct/ib/srd/device.c \
    src/uct/ib/srd/resend.c \
    src/uct/ib/srd/srd.c \
    src/uct/ib/srd/srd.h
endif
