## Included from the top Makefile.am, which explains the conventions.

libucs_la_SOURCES += \
	src/ucs/config/global.c \
	src/ucs/config/global.h \
	src/ucs/config/lines.c \
	src/ucs/config/lines.h \
	src/ucs/config/options.c \
	src/ucs/config/options.h \
	src/ucs/config/settings.h \
	src/ucs/config/sources.c \
	src/ucs/config/stock_names.c \
	src/ucs/config/values.c \
	src/ucs/config/values.h
