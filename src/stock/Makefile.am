## libucs, libuct and libucm: stock UCX's other three libraries, for outside callers alone. Nothing
## that we run on is here, and they reach it only through core/services.h.

libucp_la_SOURCES += src/stock/core/services.c src/stock/core/services.h

public_headers += \
    src/stock/include/ucs/config/global_opts.h \
    src/stock/include/ucs/config/parser.h \
    src/stock/include/ucs/datastruct/mpool.h \
    src/stock/include/ucs/datastruct/pgtable.h \
    src/stock/include/ucs/debug/debug.h \
    src/stock/include/ucs/debug/log_def.h \
    src/stock/include/ucs/debug/memtrack.h \
    src/stock/include/ucs/memory/memtype_cache.h \
    src/stock/include/ucs/sys/sock.h \
    src/stock/include/ucs/sys/string.h \
    src/stock/include/ucs/sys/uid.h \
    src/stock/include/ucs/type/class.h \
    src/stock/include/ucs/type/spinlock.h \
    src/stock/include/uct/api/uct.h

lib_LTLIBRARIES += src/stock/libucs.la src/stock/libuct.la src/stock/libucm.la

src_stock_libucs_la_SOURCES = \
    src/stock/ucs/class.c \
    src/stock/ucs/lists.c \
    src/stock/ucs/log.c \
    src/stock/ucs/mpool.c \
    src/stock/ucs/names.c \
    src/stock/ucs/pgtable.c \
    src/stock/ucs/process.c \
    src/stock/ucs/report.h \
    src/stock/ucs/scalars.c \
    src/stock/ucs/status.c \
    src/stock/ucs/string.c \
    src/stock/ucs/switched_off.c \
    src/stock/ucs/tables.c

src_stock_libuct_la_SOURCES = src/stock/uct/listing.c src/stock/uct/refusals.c
src_stock_libucm_la_SOURCES = src/stock/ucm/events.c

## libucp is named behind libtool's back, which would link again on installing and fix the path.
## It is found beside these libraries, wherever they are moved.
STOCK_LIBRARY_FLAGS = $(LIBRARY_FLAGS) -Wl,.libs/libucp.so -Wl,-rpath,'$$ORIGIN'

src_stock_libucs_la_LDFLAGS      = $(STOCK_LIBRARY_FLAGS)
src_stock_libuct_la_LDFLAGS      = $(STOCK_LIBRARY_FLAGS)
src_stock_libucm_la_LDFLAGS      = $(STOCK_LIBRARY_FLAGS)
src_stock_libucs_la_DEPENDENCIES = libucp.la
src_stock_libuct_la_DEPENDENCIES = libucp.la
src_stock_libucm_la_DEPENDENCIES = libucp.la
