## Included from the top Makefile.am, which explains the conventions.

if HAVE_VERBS
libuct_la_SOURCES += \
    src/uct/ib/address.c \
    src/uct/ib/domain.c \
    src/uct/ib/domain.h \
    src/uct/ib/iface.c \
    src/uct/ib/iface.h \
    src/uct/ib/lane.c \
    src/uct/ib/memory.c \
    src/uct/ib/memory.h \
    src/uct/ib/port.c \
    src/uct/ib/port.h \
    src/uct/ib/receives.c \
    src/uct/ib/receives.h \
    src/uct/ib/send.c \
    src/uct/ib/settings.c \
    src/uct/ib/settings.h \
    src/uct/ib/verbs.c \
    src/uct/ib/verbs.h \
    src/uct/ib/dgram/control.c \
    src/uct/ib/dgram/dgram.h \
    src/uct/ib/dgram/domain.c \
    src/uct/ib/dgram/packets.h \
    src/uct/ib/dgram/rail.c \
    src/uct/ib/dgram/receive.c \
    src/uct/ib/dgram/srd.c \
    src/uct/ib/dgram/transmit.c \
    src/uct/ib/dgram/ud.c \
    src/uct/ib/dgram/worker.c \
    src/uct/ib/rc/connect.c \
    src/uct/ib/rc/device.c \
    src/uct/ib/rc/rc.c \
    src/uct/ib/rc/rc.h
endif
