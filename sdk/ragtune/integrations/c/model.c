#include "model.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "weights.h"

/* These are the structures of ragtune_chunks, in a bundle's libraries: see tuner/backends/cpu/sequence.c. */
#define MOST_ARGUMENTS 17

typedef struct {
    char *address;
    int64_t token_bytes, segment_bytes;
} Place;

typedef struct {
    Entry run;
    int64_t packed, count, places[MOST_ARGUMENTS];
} Step;

/* A `Call` starts as a kernel's frame does. */
enum {
    CHUNK_TOKENS = SCRATCH_BYTES + 1,
    BUFFERS, STEP_COUNT, BATCH_OFFSETS, STEPS, PLACES, NANOSECONDS, OWN_TOKENS, BY_SEQUENCE
};

/* Loading */

/* Threads spin for a moment after a job, so a pool for each library would have them fight over the cores. */
static int connect_kernels(LoadedModel *model, ragtune_error *error) {
    if (!table.kernel_count) return RAGTUNE_OK;
    const LoadedKernel *first = model->kernels;
    bool by_sequence = false;
    for (int at = 0; at < table.model->call_count; at++) by_sequence |= table.model->calls[at].by_sequence;
    model->entry = find_symbol(first, "ragtune_chunks");
    /* A library of release 0.1.0 has only the older one, which reads no more of a `Call` than it knows. */
    if (!model->entry && !by_sequence) model->entry = find_symbol(first, "ragtune_sequence");
    void *pool = find_symbol(first, "ragtune_pool");
    bool complete = model->entry && pool;
    for (int at = 1; at < table.kernel_count && complete; at++) {
        void (*use_pool)(void *) = find_symbol(&model->kernels[at], "ragtune_use_pool");
        complete = use_pool;
        if (use_pool) use_pool(pool);
    }
    return complete ? RAGTUNE_OK : fail(error, RAGTUNE_SYSTEM_ERROR, "a library cannot run a model: tune it again");
}

/* A kernel asks for that much more scratch when it has to pack its weights itself. */
static int64_t packed_bytes(const LoadedModel *model, const KernelCall *call) {
    const LoadedKernel *kernel = &model->kernels[call->kernel];
    if (!kernel->library->packs) return 0;
    int64_t frame[table.kernels[call->kernel].frame_slots];
    memset(frame, 0, sizeof frame);
    frame[THREADS] = 1;
    int64_t unpacked = kernel->pack(frame);
    frame[PACKED_WEIGHTS] = 1;
    return unpacked - kernel->pack(frame);
}

static int pack(const LoadedModel *model, const KernelCall *call, int file, char *destination, ragtune_error *error) {
    const LoadedKernel *kernel = &model->kernels[call->kernel];
    int64_t frame[table.kernels[call->kernel].frame_slots];
    memset(frame, 0, sizeof frame);
    frame[THREADS] = 1;
    Block weights[MOST_ARGUMENTS] = {0}, scratch = {0};
    int status = RAGTUNE_OK;
    for (int at = 0; at < call->input_count && !status; at++) {
        if (kernel->library->packs >> at & 1) status = read_parameter(file, call->inputs[at], &weights[at], error);
        frame[ARGUMENTS + 1 + at] = (intptr_t)weights[at].data;
    }
    if (!status) status = enter_with(&scratch, kernel->pack, frame, error);
    if (!status) memcpy(destination, scratch.data, packed_bytes(model, call));
    for (int at = 0; at < call->input_count; at++) release(&weights[at]);
    release(&scratch);
    return status;
}

/* The packed weights share one block, which can be backed with huge pages. */
static int load_parameters(LoadedModel *model, int file, ragtune_error *error) {
    int64_t total = 0;
    for (int number = 0; number < table.model->call_count; number++)
        total += packed_bytes(model, &table.model->calls[number]);
    TRY(allocate(total, &model->packed, error));
    char *next = model->packed.data;
    for (int number = 0; number < table.model->call_count; number++) {
        const KernelCall *call = &table.model->calls[number];
        const Library *library = model->kernels[call->kernel].library;
        for (int at = 0; at < call->input_count; at++) {
            int value = call->inputs[at];
            if (library->reads >> at & 1 && table.model->values[value].parameter && !model->parameters[value].data)
                TRY(read_parameter(file, value, &model->parameters[value], error));
        }
        if (!library->packs) continue;
        TRY(pack(model, call, file, next, error));
        model->packed_at[number] = (intptr_t)next;
        next += packed_bytes(model, call);
    }
    return RAGTUNE_OK;
}

int load_model(LoadedModel *model, const LoadedKernel *kernels, const char *weights, ragtune_error *error) {
    model->kernels = kernels;
    model->chunking = table.model->chunking;
    for (int at = 0; at < table.kernel_count; at++) {
        if (!kernels[at].library->chunking) continue;
        model->chunking = *kernels[at].library->chunking;
        break;
    }
    TRY(connect_kernels(model, error));
    model->parameters = calloc(table.model->value_count, sizeof *model->parameters);
    model->packed_at = calloc(table.model->call_count + 1, sizeof *model->packed_at);
    if (!model->parameters || !model->packed_at) return out_of_memory(error);
    int file;
    TRY(open_weights(weights, &file, error));
    int status = load_parameters(model, file, error);
    close(file);
    return status;
}

void unload_model(LoadedModel *model) {
    for (int value = 0; model->parameters && value < table.model->value_count; value++)
        release(&model->parameters[value]);
    release(&model->packed);
    free(model->parameters);
    free(model->packed_at);
}

/* Running */

/* The tables of one call. */
typedef struct {
    Place *places; /* the buffers, then one for each value */
    Place *values; /* the second part of those */
    Step *steps;
    int64_t *by_sequence, step_count;
    bool *needed;
    Block *made; /* for each value: zeros for an input that was left out, or positions */
} Route;

static void fill_positions(const Positions *rule, const Batch *batch, const int64_t *ids, int64_t *positions) {
    for (int64_t segment = 0; segment < batch->segments; segment++) {
        int64_t next = rule->start;
        for (int64_t token = batch->offsets[segment]; token < batch->offsets[segment + 1]; token++)
            positions[token] = ids && ids[token] == rule->pad_id ? rule->pad_id : next++;
    }
}

static int make_zeros(Route *route, int value, const Batch *batch, ragtune_error *error) {
    const Value *kind = &table.model->values[value];
    int64_t rows = kind->token_bytes ? batch->offsets[batch->segments] : batch->segments, bytes;
    if (__builtin_mul_overflow(rows, kind->token_bytes + kind->segment_bytes, &bytes)) return out_of_memory(error);
    TRY(allocate(bytes, &route->made[value], error));
    route->values[value].address = memset(route->made[value].data, 0, bytes);
    return RAGTUNE_OK;
}

/* Every tensor that has an address of its own gets it. */
static int place_values(const LoadedModel *model, const Batch *batch, const Buffer *outputs, Route *route,
                        ragtune_error *error) {
    const Model *graph = table.model;
    for (int value = 0; value < graph->value_count; value++) {
        const Value *kind = &graph->values[value];
        route->values[value] = (Place){model->parameters[value].data, kind->token_bytes, kind->segment_bytes};
    }
    for (int at = 0; table.inputs[at].layout != OFFSETS; at++) {
        route->values[graph->input_values[at]].address = batch->inputs[at].data;
        if (!batch->inputs[at].origin) TRY(make_zeros(route, graph->input_values[at], batch, error));
    }
    for (int at = 0; at < graph->positions_count; at++) {
        const Positions *rule = &graph->positions[at];
        TRY(make_zeros(route, rule->value, batch, error));
        const int64_t *ids = rule->ids == NONE ? NULL : (const int64_t *)route->values[rule->ids].address;
        fill_positions(rule, batch, ids, (int64_t *)route->values[rule->value].address);
    }
    for (int at = 0; at < table.output_count; at++) {
        int value = graph->output_values[at];
        if (!outputs[at].origin || route->values[value].address) continue;
        route->values[value].address = outputs[at].data;
        route->needed[value] = true;
    }
    return RAGTUNE_OK;
}

/* What is computed, and is not a result, lives in a buffer, which grows to hold it. */
static int64_t place_of(Route *route, int value) {
    const Value *kind = &table.model->values[value];
    if (kind->slot == NONE || route->values[value].address) return table.model->buffer_count + value;
    Place *buffer = &route->places[kind->slot];
    if (buffer->token_bytes < kind->token_bytes) buffer->token_bytes = kind->token_bytes;
    if (buffer->segment_bytes < kind->segment_bytes) buffer->segment_bytes = kind->segment_bytes;
    return kind->slot;
}

static void list_steps(const LoadedModel *model, Route *route) {
    const Model *graph = table.model;
    for (int number = graph->call_count - 1; number >= 0; number--) {
        const KernelCall *call = &graph->calls[number];
        if (!route->needed[call->output]) continue;
        for (int at = 0; at < call->input_count; at++) route->needed[call->inputs[at]] = true;
    }
    for (int number = 0; number < graph->call_count; number++) {
        const KernelCall *call = &graph->calls[number];
        if (!route->needed[call->output]) continue;
        route->by_sequence[route->step_count] = call->by_sequence;
        Step *step = &route->steps[route->step_count++];
        *step = (Step){model->kernels[call->kernel].run, model->packed_at[number], 1 + call->input_count, {0}};
        step->places[0] = place_of(route, call->output);
        for (int at = 0; at < call->input_count; at++) step->places[1 + at] = place_of(route, call->inputs[at]);
    }
}

static int run_route(const LoadedModel *model, const Batch *batch, const Buffer *outputs, int threads, Scratch *scratch,
                     Route *route, ragtune_error *error) {
    route->values = route->places + table.model->buffer_count;
    TRY(place_values(model, batch, outputs, route, error));
    list_steps(model, route);
    int64_t call[] = {
        [THREADS] = threads,
        [SEGMENTS] = batch->segments,
        [CHUNK_TOKENS] = model->chunking.chunk_tokens * threads,
        [BUFFERS] = table.model->buffer_count,
        [STEP_COUNT] = route->step_count,
        [BATCH_OFFSETS] = (intptr_t)batch->offsets,
        [STEPS] = (intptr_t)route->steps,
        [PLACES] = (intptr_t)route->places,
        [OWN_TOKENS] = model->chunking.threads_take_chunks ? model->chunking.chunk_tokens : 0,
        [BY_SEQUENCE] = (intptr_t)route->by_sequence,
    };
    if (route->step_count) TRY(enter(scratch, model->entry, call, error));
    /* An output may be an input, or another output under a second name. */
    for (int at = 0; at < table.output_count; at++) {
        const char *result = route->values[table.model->output_values[at]].address;
        if (outputs[at].origin && outputs[at].data != result) memcpy(outputs[at].data, result, outputs[at].bytes);
    }
    return RAGTUNE_OK;
}

int run_model(const LoadedModel *model, const Batch *batch, const Buffer *outputs, int threads, Scratch *scratch,
              ragtune_error *error) {
    const Model *graph = table.model;
    Route route = {
        .places = calloc(graph->buffer_count + graph->value_count, sizeof *route.places),
        .steps = calloc(graph->call_count + 1, sizeof *route.steps),
        .by_sequence = calloc(graph->call_count + 1, sizeof *route.by_sequence),
        .needed = calloc(graph->value_count, sizeof *route.needed),
        .made = calloc(graph->value_count, sizeof *route.made),
    };
    bool has_memory = route.places && route.steps && route.by_sequence && route.needed && route.made;
    int status = has_memory ? run_route(model, batch, outputs, threads, scratch, &route, error) : out_of_memory(error);
    for (int value = 0; route.made && value < graph->value_count; value++) release(&route.made[value]);
    free(route.places);
    free(route.steps);
    free(route.by_sequence);
    free(route.needed);
    free(route.made);
    return status;
}
