/* Runs the kernels of a whole model in one call. Every library has this, and the runtime uses the first one's.
 *
 * Sequences are independent, so the batch goes through the whole model a few of them at a time. What passes between
 * kernels then stays in cache, and its memory does not grow with the batch.
 * Threads take a chunk each if that keeps them all busy. If not, they share each kernel.
 * The structures are filled in by ragtune/runtime/sequence.py.
 */
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#include "pool.h"

#define MOST_ARGUMENTS 17
/* With fewer tokens a thread mostly waits for weights, and sharing a kernel divides those too. */
#define FEWEST_OWN_TOKENS 64
/* Of the busiest thread's tokens to the mean. Sharing kernels wastes about as much. */
#define MOST_IMBALANCE 1.1

/* Where a tensor is. A buffer has no address of its own: it is given room in scratch for each chunk. */
typedef struct {
    int64_t address, token_bytes, segment_bytes;
} Place;

typedef struct {
    int64_t (*run)(const int64_t *frame);
    int64_t packed, count, places[MOST_ARGUMENTS];
} Step;

typedef struct {
    int64_t threads, segments, scratch, scratch_bytes, chunk_tokens, buffers, step_count;
    const int64_t *offsets;
    const Step *steps;
    const Place *places; /* the buffers come first */
    _Atomic int64_t *nanoseconds; /* for each step, if not null */
    int64_t own_tokens;           /* of a chunk that one thread takes, or 0 if none may */
    const int64_t *by_sequence;   /* for each step: its kernel takes a chunk's sequences as one segment's tokens */
} Call;

/* One way to take the batch through: by `takers` at once, each with `threads` threads and `bytes` of scratch. */
typedef struct {
    const Call *call;
    int64_t takers, threads, chunk_tokens, bytes;
    _Atomic int64_t next; /* the first segment that nobody has taken */
} Pass;

static int64_t aligned(int64_t bytes) { return (bytes + 63) & -64; }

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

/* The tokens that are left are cut evenly, so that the last chunk is not a small one and all takers end together. */
static int64_t chunk_end(const Pass *pass, int64_t first) {
    const Call *call = pass->call;
    int64_t total = call->offsets[call->segments], start = call->offsets[first], last = first + 1;
    int64_t round = pass->chunk_tokens * pass->takers, chunks = (total + round - 1) / round * pass->takers;
    if (chunks < 2) return call->segments;
    int64_t size = (total + chunks - 1) / chunks, goal = ((start + size / 2) / size + 1) * size;
    if (goal >= total) return call->segments;
    while (last < call->segments && call->offsets[last] + call->offsets[last + 1] <= 2 * goal) last++;
    return last;
}

/* Whether takers that each go on to the next free chunk would end together. */
static int is_even(const Pass *pass) {
    const Call *call = pass->call;
    int64_t loads[MAX_THREADS] = {0}, total = call->offsets[call->segments], most = 0;
    if (total < FEWEST_OWN_TOKENS * pass->takers) return 0;
    for (int64_t first = 0, last; first < call->segments; first = last) {
        int64_t idlest = 0;
        for (int64_t taker = 1; taker < pass->takers; taker++) idlest = loads[taker] < loads[idlest] ? taker : idlest;
        loads[idlest] += call->offsets[last = chunk_end(pass, first)] - call->offsets[first];
        if (loads[idlest] > most) most = loads[idlest];
    }
    return most * pass->takers <= MOST_IMBALANCE * total;
}

/* Returns the scratch that the chunk needs. A kernel that is given none only says how much it wants. */
static int64_t run_chunk(const Pass *pass, int taker, int64_t first, int64_t last, int dry) {
    const Call *call = pass->call;
    int64_t segments = last - first, start = call->offsets[first], tokens = call->offsets[last] - start;
    int64_t base = aligned(call->scratch + taker * pass->bytes), *offsets = (int64_t *)base, buffers[call->buffers + 1];
    int64_t used = aligned((segments + 1) * sizeof *offsets), most = 0;
    if (pass->bytes < used + 64) return used + 64;
    for (int64_t segment = 0; segment <= segments; segment++) offsets[segment] = call->offsets[first + segment] - start;
    for (int64_t buffer = 0; buffer < call->buffers; buffer++) {
        buffers[buffer] = base + used;
        used += aligned(tokens * call->places[buffer].token_bytes + segments * call->places[buffer].segment_bytes);
    }
    for (int64_t number = 0; number < call->step_count; number++) {
        const Step *step = &call->steps[number];
        int64_t room = dry ? 0 : pass->bytes - used - 64;
        int64_t frame[6 + MOST_ARGUMENTS] = {pass->threads, segments, base + used, room, step->packed};
        for (int64_t at = 0; at < step->count; at++) {
            const Place *place = &call->places[step->places[at]];
            frame[5 + at] = step->places[at] < call->buffers
                                ? buffers[step->places[at]]
                                : place->address + start * place->token_bytes + first * place->segment_bytes;
        }
        int by_sequence = call->by_sequence && call->by_sequence[number];
        int64_t one_segment[2] = {0, segments};
        frame[1] = by_sequence ? 1 : segments;
        frame[5 + step->count] = by_sequence ? (int64_t)one_segment : base;
        int timed = call->nanoseconds && !dry;
        int64_t before = timed ? now() : 0, wanted = step->run(frame);
        if (timed) call->nanoseconds[number] += (now() - before) / pass->takers;
        if (wanted > most) most = wanted;
    }
    return used + most + 64;
}

static void take_chunks(void *context, int taker) {
    Pass *pass = context;
    for (int64_t first; (first = pass->next) < pass->call->segments;) {
        int64_t last = chunk_end(pass, first);
        if (atomic_compare_exchange_strong(&pass->next, &first, last)) run_chunk(pass, taker, first, last, 0);
    }
}

/* Returns 0, or more scratch bytes than it was given, having done nothing. */
int64_t ragtune_chunks(const Call *call) {
    Pass own = {call, call->threads < MAX_THREADS ? call->threads : MAX_THREADS, 1, call->own_tokens, 0, 0};
    Pass shared = {call, 1, call->threads, call->chunk_tokens, 0, 0};
    Pass *pass = own.takers > 1 && own.chunk_tokens && is_even(&own) ? &own : &shared;
    int64_t needed = 0;
    pass->bytes = call->scratch_bytes / pass->takers;
    for (int64_t first = 0, last; first < call->segments; first = last) {
        int64_t wanted = run_chunk(pass, 0, first, last = chunk_end(pass, first), 1);
        if (wanted > needed) needed = wanted;
    }
    if (needed > pass->bytes) return needed * pass->takers;
    pool_run(take_chunks, pass, pass->takers);
    return 0;
}

/* For the runtime of release 0.1.0, whose Call ends before `own_tokens`. */
int64_t ragtune_sequence(const Call *shorter) {
    Call call = {0};
    memcpy(&call, shorter, offsetof(Call, own_tokens));
    return ragtune_chunks(&call);
}
