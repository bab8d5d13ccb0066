/* Runs the kernels of a whole model in one call. Every library has this, and the runtime uses the first one's.
 *
 * Sequences are independent, so the batch goes through the whole model a few of them at a time. What passes between
 * kernels then stays in cache, and its memory does not grow with the batch.
 * The structures are filled in by ragtune/runtime/sequence.py.
 */
#include <stdint.h>
#include <time.h>

#define MOST_ARGUMENTS 17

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
    int64_t *nanoseconds; /* for each step, if not null */
} Call;

static int64_t aligned(int64_t bytes) { return (bytes + 63) & -64; }

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

/* The tokens that are left are cut evenly, so that the last chunk is not a small one. */
static int64_t chunk_end(const Call *call, int64_t first) {
    int64_t left = call->offsets[call->segments] - call->offsets[first], last = first + 1;
    int64_t chunks = (left + call->chunk_tokens - 1) / call->chunk_tokens;
    if (chunks < 2) return call->segments;
    int64_t goal = call->offsets[first] + left / chunks;
    while (last < call->segments && call->offsets[last] + call->offsets[last + 1] <= 2 * goal) last++;
    return last;
}

/* Returns the scratch that the chunk needs. A kernel that is given none only says how much it wants. */
static int64_t run_chunk(const Call *call, int64_t first, int64_t last, int dry) {
    int64_t segments = last - first, start = call->offsets[first], tokens = call->offsets[last] - start;
    int64_t base = aligned(call->scratch), *offsets = (int64_t *)base, buffers[call->buffers + 1];
    int64_t used = aligned((segments + 1) * sizeof *offsets), most = 0;
    if (call->scratch_bytes < used + 64) return used + 64;
    for (int64_t segment = 0; segment <= segments; segment++) offsets[segment] = call->offsets[first + segment] - start;
    for (int64_t buffer = 0; buffer < call->buffers; buffer++) {
        buffers[buffer] = base + used;
        used += aligned(tokens * call->places[buffer].token_bytes + segments * call->places[buffer].segment_bytes);
    }
    for (int64_t number = 0; number < call->step_count; number++) {
        const Step *step = &call->steps[number];
        int64_t room = dry ? 0 : call->scratch_bytes - used - 64;
        int64_t frame[6 + MOST_ARGUMENTS] = {call->threads, segments, base + used, room, step->packed};
        for (int64_t at = 0; at < step->count; at++) {
            const Place *place = &call->places[step->places[at]];
            frame[5 + at] = step->places[at] < call->buffers
                                ? buffers[step->places[at]]
                                : place->address + start * place->token_bytes + first * place->segment_bytes;
        }
        frame[5 + step->count] = base;
        int timed = call->nanoseconds && !dry;
        int64_t before = timed ? now() : 0, wanted = step->run(frame);
        if (timed) call->nanoseconds[number] += now() - before;
        if (wanted > most) most = wanted;
    }
    return used + most + 64;
}

/* Returns 0, or more scratch bytes than it was given, having done nothing. */
int64_t ragtune_sequence(const Call *call) {
    for (int dry = 1; dry >= 0; dry--) {
        int64_t needed = 0;
        for (int64_t first = 0, last; first < call->segments; first = last) {
            int64_t wanted = run_chunk(call, first, last = chunk_end(call, first), dry);
            if (wanted > needed) needed = wanted;
        }
        if (needed > call->scratch_bytes) return needed;
    }
    return 0;
}
