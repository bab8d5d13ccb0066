/* The functions of ragtune_bundle.h. A handle never changes once it is made, so threads share it without a lock. */
#pragma GCC visibility push(default)
#include "ragtune_bundle.h"
#pragma GCC visibility pop

#include <stdlib.h>
#include <string.h>

#include "arguments.h"
#include "cpu.h"
#include "libraries.h"
#include "model.h"

#define REFUSE(...) fail(error, RAGTUNE_BAD_ARGUMENT, __VA_ARGS__)

/* What an opened handle shares with those that are bound from it. */
typedef struct {
    int threads;
    Scratch scratch;
    LoadedModel model;
    LoadedKernel kernels[];
} Loaded;

struct ragtune_bundle {
    const Table *table;     /* tells it from a handle of another exported library */
    ragtune_bundle *parent; /* owns what was bound before, and at the top, what is loaded */
    atomic_int references;
    Loaded *loaded;
    Buffer *bound; /* for each input */
    Block *copies; /* for each input that this handle bound itself */
    Block packed;
    const char *packed_at; /* its own packed weights or a parent's, if there are any */
};

static bool is_handle(const ragtune_bundle *bundle) { return bundle && bundle->table == &table; }

static int check_handle(const ragtune_bundle *bundle, ragtune_error *error) {
    if (is_handle(bundle)) return RAGTUNE_OK;
    return REFUSE(bundle ? "bundle is not a handle that this library opened" : "bundle is NULL");
}

static void unload(Loaded *loaded) {
    unload_kernels(loaded->kernels);
    unload_model(&loaded->model);
    release_scratch(&loaded->scratch);
    free(loaded);
}

void ragtune_close(ragtune_bundle *bundle) {
    while (is_handle(bundle) && atomic_fetch_sub(&bundle->references, 1) == 1) {
        ragtune_bundle *parent = bundle->parent;
        if (!parent && bundle->loaded) unload(bundle->loaded);
        for (int at = 0; bundle->copies && at < table.input_count; at++) release(&bundle->copies[at]);
        release(&bundle->packed);
        free(bundle->copies);
        free(bundle->bound);
        free(bundle);
        bundle = parent;
    }
}

/* With nothing loaded or bound. NULL if there is no memory. */
static ragtune_bundle *new_handle(void) {
    ragtune_bundle *bundle = calloc(1, sizeof *bundle);
    if (!bundle) return NULL;
    bundle->table = &table;
    bundle->references = 1;
    bundle->bound = calloc(table.input_count, sizeof *bundle->bound);
    bundle->copies = calloc(table.input_count, sizeof *bundle->copies);
    if (bundle->bound && bundle->copies) return bundle;
    ragtune_close(bundle);
    return NULL;
}

/* Give the caller a handle that is complete, and close one that is not. */
static int hand_over(int status, ragtune_bundle *made, ragtune_bundle **result) {
    if (status) ragtune_close(made);
    *result = status ? NULL : made;
    return status;
}

static int thread_count(const LoadedKernel *kernels, int asked) {
    int threads = asked;
    if (!asked) {
        int tuned = 1, usable = usable_cpus();
        for (int at = 0; at < table.kernel_count; at++)
            if (kernels[at].library->threads > tuned) tuned = kernels[at].library->threads;
        threads = tuned < usable ? tuned : usable;
    }
    return threads < table.max_threads ? threads : table.max_threads;
}

static int load(ragtune_bundle *bundle, const char *weights, int threads, ragtune_error *error) {
    Loaded *loaded = bundle->loaded = calloc(1, sizeof *loaded + table.kernel_count * sizeof *loaded->kernels);
    if (!loaded) return out_of_memory(error);
    TRY(load_kernels(loaded->kernels, threads, error));
    loaded->threads = thread_count(loaded->kernels, threads);
    return table.model ? load_model(&loaded->model, loaded->kernels, weights, error) : RAGTUNE_OK;
}

int ragtune_open(const char *weights, int threads, ragtune_bundle **bundle, ragtune_error *error) {
    if (!bundle) return REFUSE("bundle is NULL: it is where the handle goes");
    *bundle = NULL;
    if (threads < 0) return REFUSE("threads must be a whole number from 1, or 0 for the default, not %d", threads);
    if (weights && !table.model) return REFUSE("an operator has no weights file: give NULL, and see ragtune_bind");
    ragtune_bundle *made = new_handle();
    if (!made) return out_of_memory(error);
    return hand_over(load(made, weights, threads ? threads : table.threads, error), made, bundle);
}

/* An operator's frame, but for the batch and the outputs. */
static void fill_frame(const ragtune_bundle *bundle, const Buffer *inputs, int64_t *frame) {
    memset(frame, 0, table.kernels[0].frame_slots * sizeof *frame);
    frame[THREADS] = bundle->loaded->threads;
    frame[PACKED_WEIGHTS] = (intptr_t)bundle->packed_at;
    for (int at = 0; at < table.input_count; at++) {
        const int64_t *data = inputs[at].data;
        frame[ARGUMENTS + table.output_count + at] = data && table.inputs[at].layout == SIZE ? *data : (intptr_t)data;
    }
}

static bool is_in(uint64_t inputs, int number) { return number < 64 && inputs >> number & 1; }

/* An operator's weights are packed once they are all there. */
static bool can_pack(const ragtune_bundle *bundle) {
    if (table.model || bundle->packed_at) return false;
    uint64_t packs = bundle->loaded->kernels[0].library->packs;
    for (int at = 0; at < table.input_count; at++) {
        bool is_checked = bundle->bound[at].origin && has_fixed_size(&table.inputs[at]) && !table.inputs[at].index_into;
        if (is_in(packs, at) && !is_checked) return false;
    }
    return packs;
}

/* Nothing is kept of a weight that is then read only in its packed form. */
static int pack(ragtune_bundle *bundle, ragtune_error *error) {
    const LoadedKernel *kernel = bundle->loaded->kernels;
    Buffer weights[table.input_count];
    for (int at = 0; at < table.input_count; at++)
        weights[at] = is_in(kernel->library->packs, at) ? bundle->bound[at] : (Buffer){0};
    int64_t frame[table.kernels[0].frame_slots];
    fill_frame(bundle, weights, frame);
    TRY(enter_with(&bundle->packed, kernel->pack, frame, error));
    bundle->packed_at = bundle->packed.data;
    for (int at = 0; at < table.input_count; at++)
        if (is_in(kernel->library->packs & ~kernel->library->reads, at)) bundle->bound[at].data = NULL;
    return RAGTUNE_OK;
}

static int bind_inputs(ragtune_bundle *bundle, const ragtune_input *given, size_t count, ragtune_error *error) {
    Buffer *inputs = bundle->bound;
    TRY(place_inputs(given, count, inputs, error));
    for (int at = 0; at < table.input_count; at++)
        if (inputs[at].origin == GIVEN) TRY(check_constant(&table.inputs[at], &inputs[at], error));
    if (can_pack(bundle)) TRY(pack(bundle, error));
    for (int at = 0; at < table.input_count; at++) {
        if (inputs[at].origin != GIVEN) continue;
        inputs[at].origin = BOUND;
        if (!inputs[at].data) continue;
        TRY(allocate(inputs[at].bytes, &bundle->copies[at], error));
        inputs[at].data = memcpy(bundle->copies[at].data, inputs[at].data, inputs[at].bytes);
    }
    return RAGTUNE_OK;
}

int ragtune_bind(ragtune_bundle *bundle, const ragtune_input *inputs, size_t input_count, ragtune_bundle **bound,
                 ragtune_error *error) {
    if (!bound) return REFUSE("bound is NULL: it is where the new handle goes");
    *bound = NULL;
    TRY(check_handle(bundle, error));
    ragtune_bundle *made = new_handle();
    if (!made) return out_of_memory(error);
    bundle->references++;
    made->parent = bundle;
    made->loaded = bundle->loaded;
    made->packed_at = bundle->packed_at;
    memcpy(made->bound, bundle->bound, table.input_count * sizeof *made->bound);
    return hand_over(bind_inputs(made, inputs, input_count, error), made, bound);
}

static int gather(const ragtune_bundle *bundle, const ragtune_input *given, size_t count, Buffer *inputs, Batch *batch,
                  ragtune_error *error) {
    TRY(check_handle(bundle, error));
    memcpy(inputs, bundle->bound, table.input_count * sizeof *inputs);
    TRY(place_inputs(given, count, inputs, error));
    return read_batch(inputs, batch, error);
}

int ragtune_output_bytes(ragtune_bundle *bundle, const ragtune_input *inputs, size_t input_count, const char *output,
                         size_t *bytes, ragtune_error *error) {
    if (!bytes) return REFUSE("bytes is NULL: it is where the size goes");
    *bytes = 0;
    Buffer buffers[table.input_count];
    Batch batch;
    int number;
    TRY(gather(bundle, inputs, input_count, buffers, &batch, error));
    TRY(find_output(output, &number, error));
    return argument_bytes(&table.outputs[number], &batch, bytes, error);
}

static int run_operator(ragtune_bundle *bundle, const Batch *batch, const Buffer *outputs, ragtune_error *error) {
    int64_t frame[table.kernels[0].frame_slots];
    fill_frame(bundle, batch->inputs, frame);
    frame[SEGMENTS] = batch->segments;
    bool has_work = false;
    for (int at = 0; at < table.output_count; at++) {
        frame[ARGUMENTS + at] = (intptr_t)outputs[at].data;
        has_work |= outputs[at].bytes > 0;
    }
    return has_work ? enter(&bundle->loaded->scratch, bundle->loaded->kernels[0].run, frame, error) : RAGTUNE_OK;
}

int ragtune_call(ragtune_bundle *bundle, const ragtune_input *inputs, size_t input_count,
                 const ragtune_output *outputs, size_t output_count, ragtune_error *error) {
    Buffer buffers[table.input_count], results[table.output_count];
    memset(results, 0, sizeof results);
    Batch batch;
    TRY(gather(bundle, inputs, input_count, buffers, &batch, error));
    TRY(check_inputs(&batch, error));
    TRY(place_outputs(outputs, output_count, &batch, results, error));
    if (!table.model) return run_operator(bundle, &batch, results, error);
    Loaded *loaded = bundle->loaded;
    return run_model(&loaded->model, &batch, results, loaded->threads, &loaded->scratch, error);
}

const char *ragtune_device_class(const ragtune_bundle *bundle) {
    if (!is_handle(bundle)) return NULL;
    return table.kernel_count ? bundle->loaded->kernels[0].library->device_class : "";
}

int ragtune_threads(const ragtune_bundle *bundle) { return is_handle(bundle) ? bundle->loaded->threads : 0; }
