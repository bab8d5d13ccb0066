/* The entry points of a CPU library: lay out scratch, cut each launch into tasks, and run them.
 *
 * The frame is described in runtime/executors/cpu/convention.py. slots.py mirrors the slots of `state` and `task`.
 */
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

#include "pool.h"

enum { THREADS, SEGMENTS, SCRATCH, SCRATCH_BYTES, PACKED };
enum { PACKED_BYTES, SHARED_BYTES, THREAD_BYTES, PACKED_AT, SHARED_AT, BALANCE, TASKS_PER_THREAD };
/* ACTIVE has a bit for each variant that may have a segment. LINEAR_OFFSETS is null unless work goes by their rows. */
enum { ACTIVE = TASKS_PER_THREAD + 1, LINEAR_OFFSETS, LONGEST, MOST_SEGMENTS, LAUNCHES, GROUPS };
enum { IN_ORDER, LONGEST_FIRST, EQUAL_COST };
#define STATE_SLOTS 8192
#define STAGING_BYTES 4096 /* as in memory.py */

/* Less work than this, in multiply-adds, is done sooner than another thread can be told of it. */
#define SMALLEST_TASK 200000.0
/* Of very many segments, only this many are weighed. */
#define SAMPLE 64

/* Pieces first_piece..last_piece, as far as each has them, of segments first..last, for one group of stages. */
typedef struct {
    int64_t group, first, last, first_piece, last_piece, scratch;
    double work;
} Task;

typedef struct {
    int64_t pieces;
    float work, tapers; /* if not 0, its first pieces cost most */
} Weight;

/* Generated. State slot GROUPS + n holds the first group of launch n. Launch 0 packs the constants. */
int ragtune_layout(const int64_t *frame, int64_t *state);
int ragtune_prelude(const int64_t *frame, const int64_t *state);
int ragtune_weigh(const int64_t *frame, const int64_t *state, Task *lowers_last_to_the_count, Weight *weights);
int ragtune_task(const int64_t *frame, const int64_t *state, const Task *task);

typedef struct {
    _Alignas(64) atomic_long next;
    long end;
} Share;

typedef struct {
    const int64_t *frame, *state;
    Task *tasks;
    Weight *weights;
    int64_t thread_scratch;
    int share_count, one_queue;
    Share *shares;
} Launch;

/* Subnormal numbers cost some CPUs a hundred cycles each, and a softmax makes many. They count as zero here. */
#if defined(__x86_64__)
#define FLUSH_TO_ZERO 0x8040
static uint64_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
#else
#define FLUSH_TO_ZERO (1 << 24)
static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#endif

static int64_t aligned(int64_t bytes) { return (bytes + 63) & -64; }

/* A thread empties its own share of the tasks, then helps with the others'. */
static void work_through(void *context, int thread) {
    Launch *launch = context;
    uint64_t mode = float_mode();
    set_float_mode(mode | FLUSH_TO_ZERO);
    for (int step = 0; step < launch->share_count; step++) {
        Share *share = &launch->shares[(thread + step) % launch->share_count];
        for (long next; (next = share->next++) < share->end;) {
            Task task = launch->tasks[next];
            task.scratch = launch->thread_scratch + thread * launch->state[THREAD_BYTES];
            ragtune_task(launch->frame, launch->state, &task);
        }
    }
    set_float_mode(mode);
}

/* Many short segments are cut by their rows, since weighing each could take as long as computing it. */
static Task *cut_by_rows(Launch *launch, int64_t group, int64_t wanted, Task *task) {
    const int64_t *offsets = (const int64_t *)launch->state[LINEAR_OFFSETS], segments = launch->frame[SEGMENTS];
    if (!offsets || segments < 4 * SAMPLE || launch->state[LONGEST] > offsets[segments] / wanted) return 0;
    Task sample = {.group = group, .last = SAMPLE};
    ragtune_weigh(launch->frame, launch->state, &sample, launch->weights);
    if (sample.last < SAMPLE) return 0; /* It does not loop over the segments. */
    int64_t units = offsets[segments] + segments;
    double total = 0;
    for (int segment = 0; segment < SAMPLE; segment++) total += launch->weights[segment].work;
    total *= (double)units / (offsets[SAMPLE] + SAMPLE);
    int64_t count = total < wanted * SMALLEST_TASK ? (int64_t)(total / SMALLEST_TASK) + 1 : wanted;
    for (int64_t number = 1, first = 0; number <= count; number++) {
        int64_t last = first, high = segments, goal = number < count ? units / count * number : units;
        while (last < high) {
            int64_t middle = (last + high) / 2;
            offsets[middle] + middle < goal ? (last = middle + 1) : (high = middle);
        }
        *task++ = (Task){group, first, last, 0, INT64_MAX, 0, total / count};
        first = last;
    }
    return task;
}

/* Join short segments and cut long ones, into at most 3 * wanted + 2 tasks of like cost. */
static Task *cut(Launch *launch, int64_t group, int64_t wanted, Task *task) {
    Task *end = cut_by_rows(launch, group, wanted, task);
    if (end) return end;
    Task open = {.group = group, .last = INT64_MAX, .last_piece = INT64_MAX};
    ragtune_weigh(launch->frame, launch->state, &open, launch->weights);
    int64_t segments = open.last;
    double total = 0;
    for (int64_t segment = 0; segment < segments; segment++) total += launch->weights[segment].work;
    double grain = total / wanted > SMALLEST_TASK ? total / wanted : SMALLEST_TASK;
    for (int64_t segment = 0; segment < segments; segment++) {
        /* No other thread works yet, so the many short segments of a graph are joined in a loop of their own. */
        double joined = open.work;
        while (segment + 1 < segments && joined + launch->weights[segment].work < grain)
            joined += launch->weights[segment++].work;
        open.work = joined;
        Weight weight = launch->weights[segment];
        int large = weight.work >= grain && weight.pieces > 1;
        open.last = segment + !large;
        open.work += large ? 0 : weight.work;
        if (!large && open.work < grain && open.last < segments) continue;
        if (open.last > open.first) *task++ = open;
        open.first = segment + 1;
        open.work = 0;
        if (!large) continue;
        /* Shares of such a segment would not be equal. Taken in order, its cheapest pieces even out the end. */
        launch->one_queue |= weight.tapers && (double)weight.work * launch->frame[THREADS] > total;
        double each = (double)weight.work / weight.pieces;
        for (int64_t piece = 0, step = (int64_t)(grain / each) + 1; piece < weight.pieces; piece += step) {
            int64_t count = piece + step < weight.pieces ? step : weight.pieces - piece;
            *task++ = (Task){group, segment, segment + 1, piece, piece + count, 0, each * count};
        }
    }
    return task;
}

static int heavier_first(const void *left, const void *right) {
    const Task *a = left, *b = right;
    return (a->work < b->work) - (a->work > b->work);
}

static void run_launch(Launch *launch, int64_t number) {
    const int64_t *state = launch->state;
    int64_t threads = launch->frame[THREADS];
    Task *end = launch->tasks;
    launch->one_queue = 0;
    for (int64_t group = state[GROUPS + number]; group < state[GROUPS + number + 1]; group++) {
        if (threads > 1)
            end = cut(launch, group, threads * state[TASKS_PER_THREAD], end);
        else
            *end++ = (Task){.group = group, .last = INT64_MAX, .last_piece = INT64_MAX};
    }
    long count = end - launch->tasks, next = 0;
    if (!count) return;
    if (threads > count) threads = count;
    if (state[BALANCE] == LONGEST_FIRST) qsort(launch->tasks, count, sizeof(Task), heavier_first);

    Share shares[launch->share_count = state[BALANCE] == EQUAL_COST && !launch->one_queue ? threads : 1];
    double total = 0, given = 0;
    for (Task *task = launch->tasks; task < end; task++) total += task->work;
    for (int share = 0; share < launch->share_count; share++) {
        atomic_init(&shares[share].next, next);
        while (next < count && given < total * (share + 1) / launch->share_count) given += launch->tasks[next++].work;
        shares[share].end = share + 1 < launch->share_count ? next : count;
    }
    launch->shares = shares;
    pool_run(work_through, launch, threads);
}

/* Scratch holds: packed constants (unless given), tables and intermediates, tasks, weights, a block a thread. */
static int64_t enter(const int64_t *frame, int pack_only) {
    int64_t state[STATE_SLOTS], threads = frame[THREADS];
    ragtune_layout(frame, state);
    if (pack_only) state[THREAD_BYTES] = STAGING_BYTES; /* The caller keeps this scratch for as long as the weights. */
    int64_t groups = state[GROUPS + state[LAUNCHES]];
    int64_t shared = frame[PACKED] ? 0 : state[PACKED_BYTES];
    int64_t tasks = shared + state[SHARED_BYTES];
    int64_t weights = tasks + aligned(groups * (3 * threads * state[TASKS_PER_THREAD] + 4) * sizeof(Task));
    int64_t blocks = weights + aligned((threads > 1 ? state[MOST_SEGMENTS] + 1 : 0) * sizeof(Weight));
    int64_t needed = blocks + threads * state[THREAD_BYTES] + 64;
    if (frame[SCRATCH_BYTES] < needed) return needed;

    int64_t base = aligned(frame[SCRATCH]);
    state[PACKED_AT] = frame[PACKED] ? aligned(frame[PACKED]) : base;
    state[SHARED_AT] = base + shared;
    Launch launch = {frame, state, (Task *)(base + tasks), (Weight *)(base + weights), base + blocks, 0, 0, 0};
    if (!frame[PACKED]) run_launch(&launch, 0);
    if (pack_only) return 0;
    ragtune_prelude(frame, state);
    for (int64_t number = 1; number < state[LAUNCHES]; number++) run_launch(&launch, number);
    return 0;
}

int64_t ragtune_run(const int64_t *frame) { return enter(frame, 0); }
int64_t ragtune_pack(const int64_t *frame) { return enter(frame, 1); }
