## GPU drivers, which are found at run time.

libucs_la_SOURCES += \
    src/ucs/gpu/cache.c \
    src/ucs/gpu/cache.h \
    src/ucs/gpu/cuda.c \
    src/ucs/gpu/detect.c \
    src/ucs/gpu/gpu.h \
    src/ucs/gpu/pieces.c \
    src/ucs/gpu/pieces.h \
    src/ucs/gpu/queue.c \
    src/ucs/gpu/queue.h \
    src/ucs/gpu/select.c \
    src/ucs/gpu/select.h \
    src/ucs/gpu/share.c \
    src/ucs/gpu/share.h
