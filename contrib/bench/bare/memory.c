/* Every buffer lies in memory that all ranks share, so a receiver makes one plain copy. No library
 * can do that with a program's private memory. Link with --wrap=aligned_alloc. */
#include "wire.h"

#include <stdatomic.h>
#include <sys/mman.h>

enum {
    NOTES     = 64,
    INLINE    = 40,
    PIECE     = 16 << 10,
    PIECES    = 32,
    LINE      = 64,
    ARENA_GIB = 4
};

typedef struct {
    _Alignas(LINE) atomic_ulong serial;
    size_t length;
    const char *data;
    char bytes[INLINE];
} note_t;

static struct {
    atomic_ulong used;
    struct {
        note_t notes[NOTES];
        _Alignas(2 * LINE) atomic_ulong taken;
    } channels[MAX_RANKS][MAX_RANKS]; /* from, to */
    _Alignas(4096) char pieces[MAX_RANKS][PIECES][PIECE];
    _Alignas(4096) char arena[];
} * shared;

static uint64_t posted[MAX_RANKS], expected[MAX_RANKS], known_taken[MAX_RANKS];

void wire_open(void)
{
    shared = mmap(NULL, (size_t)ARENA_GIB << 30, PROT_READ | PROT_WRITE,
                  MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(shared != MAP_FAILED);
}

void *__wrap_aligned_alloc(size_t alignment, size_t size)
{
    char *buffer = shared->arena + atomic_fetch_add(&shared->used, size);

    REQUIRE(buffer + size <= (char *)shared + ((size_t)ARENA_GIB << 30));
    return buffer;
}

static void idle(void)
{
    if (bare_ranks > 2) {
        sched_yield();
    }
}

static bool is_taken(int peer, uint64_t serial)
{
    if (known_taken[peer] < serial) {
        known_taken[peer] = atomic_load(&shared->channels[bare_rank][peer].taken);
    }
    return known_taken[peer] >= serial;
}

static void await_room(int peer)
{
    while (posted[peer] >= PIECES && !is_taken(peer, posted[peer] + 1 - PIECES)) {
        idle();
    }
}

static void post(int peer, const char *data, size_t length, size_t whole)
{
    note_t *note = &shared->channels[bare_rank][peer].notes[++posted[peer] % NOTES];

    note->length = whole;
    note->data   = data;
    if (whole <= INLINE) {
        memcpy(note->bytes, data, length);
    }
    atomic_store_explicit(&note->serial, posted[peer], memory_order_release);
}

static const note_t *arrived(int peer, uint64_t serial)
{
    note_t *note = &shared->channels[peer][bare_rank].notes[serial % NOTES];

    return atomic_load_explicit(&note->serial, memory_order_acquire) == serial ? note : NULL;
}

static size_t piece_length(const transfer_t *transfer, size_t offset)
{
    return transfer->length - offset < PIECE ? transfer->length - offset : PIECE;
}

static bool goes_in_pieces(const transfer_t *transfer)
{
    return transfer->is_blocking && transfer->length > INLINE;
}

static void land(const transfer_t *transfer, size_t offset, size_t length, uint64_t serial)
{
    const note_t *note = arrived(transfer->peer, serial);
    const char *from   = transfer->length <= INLINE ? note->bytes : note->data;

    if (transfer->has_gaps) {
        for (size_t i = 0; i < 2 * length; i += 2 * LINE) {
            memcpy(transfer->data + i, from + i, LINE);
        }
    } else if (transfer->other != NULL) {
        for (size_t i = 0; i < length / sizeof(uint64_t); i++) {
            uint64_t theirs = ((const uint64_t *)from)[i], ours = transfer->other[i];
            ((uint64_t *)transfer->data)[i] = theirs > ours ? theirs : ours;
        }
    } else {
        memcpy(transfer->data + offset, from, length);
    }
    atomic_store_explicit(&shared->channels[transfer->peer][bare_rank].taken, serial,
                          memory_order_release);
}

size_t wire_peek(int peer)
{
    while (arrived(peer, expected[peer] + 1) == NULL) {
        idle();
    }
    return arrived(peer, expected[peer] + 1)->length;
}

/* A blocking send that waited for its receiver would be slower than a second copy. */
static void move_in_pieces(const transfer_t *transfer)
{
    int peer = transfer->peer;

    for (size_t offset = 0; offset < transfer->length; offset += PIECE) {
        size_t length = piece_length(transfer, offset);
        if (transfer->is_send) {
            await_room(peer);
            post(peer,
                 memcpy(shared->pieces[bare_rank][posted[peer] % PIECES], transfer->data + offset,
                        length),
                 length, transfer->length);
        } else {
            wire_peek(peer);
            land(transfer, offset, length, ++expected[peer]);
        }
    }
}

/* Its serial is 0 once it is finished. */
void wire_start(transfer_t *transfer)
{
    if (goes_in_pieces(transfer)) {
        move_in_pieces(transfer);
    } else if (transfer->is_send) {
        await_room(transfer->peer);
        post(transfer->peer, transfer->data, transfer->length, transfer->length);
        transfer->serial = transfer->length <= INLINE ? 0 : posted[transfer->peer];
    } else {
        transfer->serial = ++expected[transfer->peer];
    }
}

static bool receive(const transfer_t *transfer)
{
    if (arrived(transfer->peer, transfer->serial) == NULL ||
        shared->channels[transfer->peer][bare_rank].taken != transfer->serial - 1) {
        return false;
    }
    land(transfer, 0, transfer->length, transfer->serial);
    return true;
}

/* Receives come first: looking for a send's end takes a line from the peer. */
void wire_finish(transfer_t *transfers, int count)
{
    for (int sends = 0; sends < 2; sends++) {
        for (bool waits = true; waits;) {
            waits = false;
            for (transfer_t *it = transfers; it < transfers + count; it++) {
                if (it->serial != 0 && it->is_send == sends) {
                    it->serial *= !(sends ? is_taken(it->peer, it->serial) : receive(it));
                    waits |= it->serial != 0;
                }
            }
            if (waits) {
                idle();
            }
        }
    }
}
