## Included from the top Makefile.am, which explains the conventions.

libucs_la_SOURCES += \
    src/ucs/config/lines.c \
    src/ucs/config/lines.h \
    src/ucs/config/options.c \
    src/ucs/config/options.h \
    src/ucs/config/settings.h

## What the layers above add to the settings.
libuct_la_SOURCES      += src/uct/base/select.c
libucp_core_la_SOURCES += src/ucp/core/config.c src/ucp/core/config.h
