## Included from the top Makefile.am, which explains the conventions.

libucs_la_SOURCES += \
	src/ucs/settings/global.c \
	src/ucs/settings/global.h \
	src/ucs/settings/lines.c \
	src/ucs/settings/lines.h \
	src/ucs/settings/options.c \
	src/ucs/settings/options.h \
	src/ucs/settings/settings.h \
	src/ucs/settings/sources.c \
	src/ucs/settings/stock_names.c \
	src/ucs/settings/values.c \
	src/ucs/settings/values.h
