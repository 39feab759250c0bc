/* Memory that the CPU must not touch, and the table of operations behind each kind of it.
 *
 * Nothing is remembered about an address, since a free could falsify it: the driver is asked each
 * time. No driver is loaded or initialised here, and no context is made. */
#ifndef UCS_GPU_GPU_H_
#define UCS_GPU_GPU_H_

#include <ucs/memory/memory_type.h>
#include <ucs/sys/compiler.h>
#include <ucs/type/status.h>

BEGIN_C_DECLS

typedef struct ucs_gpu_kind ucs_gpu_kind_t;

typedef enum {
    UCS_GPU_SHARING_NONE,   /* managed and pool memory */
    UCS_GPU_SHARING_HANDLE, /* one allocation, which a handle names */
    UCS_GPU_SHARING_PIECES  /* mapped pieces, each of which a descriptor names */
} ucs_gpu_sharing_t;

/* What the driver says of an address. */
typedef struct {
    const ucs_gpu_kind_t *kind; /* NULL for host memory */
    void *context;              /* NULL if the memory belongs to none */
    uint64_t id;                /* of the allocation; never reused */
    uint64_t base;              /* of the allocation, or of the reservation that holds pieces */
    uint64_t size;
    int device;
    uint8_t type;    /* ucs_memory_type_t */
    uint8_t sharing; /* ucs_gpu_sharing_t */
} ucs_gpu_memory_t;

typedef struct {
    uint64_t base;
    uint64_t size;
    uint64_t id; /* changes if other memory is mapped here */
} ucs_gpu_piece_t;

/* Another process's pieces, side by side in a reservation of ours. */
typedef struct {
    uint64_t address; /* 0 until it is reserved */
    uint64_t size;
    const uint64_t *sizes;
    unsigned count;
    unsigned mapped;
} ucs_gpu_mosaic_t;

#define UCS_GPU_HANDLE_SIZE 64

/* Those from `stream_open` on are called between `enter` and `leave`. */
struct ucs_gpu_kind {
    const char *name;
    const char *library;
    const char *device_files; /* blank-separated; one exists on a host with the driver */
    uint64_t types;           /* a bit per ucs_memory_type_t */

    /* False if the library is no such driver. One that is too old detects, and has no context. */
    bool (*bind)(void *library);
    /* One query, on any thread, and before the driver is initialised. */
    bool (*detect)(const void *address, ucs_gpu_memory_t *memory);
    /* The id of pinned or device memory, or 0: tells whether a context has been reset. */
    uint64_t (*id_of)(const void *address);
    /* An existing context for a device, or with -1 the calling thread's; NULL if there is none. */
    void *(*context_of)(int device);
    /* Gives `leave` its argument. Calls in between disturb no graph capture. */
    ucs_status_t (*enter)(void *context, int *saved);
    void (*leave)(int saved);

    ucs_status_t (*stream_open)(void **stream);
    void (*stream_close)(void *stream);
    ucs_status_t (*event_open)(void **event);
    void (*event_close)(void *event);
    ucs_status_t (*pinned_alloc)(size_t size, void **address);
    void (*pinned_free)(void *address); /* may wait for the application's kernels, as may `free` */
    ucs_status_t (*alloc)(ucs_memory_type_t type, size_t size, void **address);
    void (*free)(void *address);

    /* The copies are ordered against earlier calls, and not among themselves. */
    ucs_status_t (*copy)(void *stream, void **targets, void **sources, size_t *sizes, size_t count);
    ucs_status_t (*record)(void *stream, void *event);
    ucs_status_t (*test)(void *event, bool waits); /* UCS_INPROGRESS until it is reached */
    ucs_status_t (*signal)(void *stream, int eventfd);

    bool (*piece_of)(uint64_t address, ucs_gpu_piece_t *piece);
    bool (*export_handle)(uint64_t base, void *handle);
    int (*export_piece)(uint64_t base); /* a descriptor, or -1 */
    int (*export_dmabuf)(int device, uint64_t base, uint64_t size);
    void (*see_dma_writes)(int device);

    /* Closing may wait for the application's kernels, so a failed import leaves it to the caller.
     */
    uint64_t (*import_handle)(const void *handle); /* 0 on failure */
    bool (*import_pieces)(ucs_gpu_mosaic_t *mosaic, const int *descriptors);
    void (*close_handle)(uint64_t address);
    void (*close_pieces)(const ucs_gpu_mosaic_t *mosaic);
};

extern const ucs_gpu_kind_t ucs_gpu_cuda;

/* While the word that this points at is NULL, the process holds no driver and so no device memory.
 * An old value stays readable, and errs only toward a look. */
typedef const void *const *ucs_gpu_watch_t;

extern const void *const ucs_gpu_never;  /* NULL */
extern const void *const ucs_gpu_always; /* not NULL */

/* Whether a look is needed. Another thread may be replacing the pointer. */
UCS_INLINE bool ucs_gpu_is_stirred(const ucs_gpu_watch_t *watch)
{
#if defined(__x86_64__) && defined(__GCC_ASM_FLAG_OUTPUTS__)
    bool is_stirred;

    /* Every fast path starts here with six arguments in registers, and r11 is the one left free. */
    __asm__ volatile("mov %1, %%r11; cmpq $0, (%%r11)"
                     : "=@ccne"(is_stirred)
                     : "m"(*watch)
                     : "r11");
    return is_stirred;
#else
    return *__atomic_load_n(watch, __ATOMIC_RELAXED) != NULL;
#endif
}

/* Looks for newly loaded drivers. */
ucs_gpu_watch_t ucs_gpu_watch(void);

/* A bit for each ucs_memory_type_t whose driver is installed, loaded or not. */
uint64_t ucs_gpu_types(void);

/* Whether this is device memory; if not, *memory is all zero. Asks the drivers that ucs_gpu_watch
 * has found. */
bool ucs_gpu_detect(const void *address, ucs_gpu_memory_t *memory);

/* The calling thread's context, as the owner of no memory. */
bool ucs_gpu_current(ucs_gpu_memory_t *memory);

/* Allocates in the calling thread's context. Logs a failure. */
ucs_status_t ucs_gpu_alloc(ucs_memory_type_t type, size_t size, void **address);
void ucs_gpu_free(void *address);

/* Kinds by their place in the table, for the wire. NULL unless that driver is loaded. */
const ucs_gpu_kind_t *ucs_gpu_kind(unsigned index);
unsigned ucs_gpu_kind_index(const ucs_gpu_kind_t *kind);

UCS_INLINE void *ucs_gpu_context(const ucs_gpu_memory_t *memory)
{
    return memory->context != NULL ? memory->context : memory->kind->context_of(memory->device);
}

UCS_INLINE bool ucs_gpu_enter(const ucs_gpu_memory_t *memory, int *saved)
{
    void *context = ucs_gpu_context(memory);

    return context != NULL && memory->kind->enter(context, saved) == UCS_OK;
}

END_C_DECLS

#endif
