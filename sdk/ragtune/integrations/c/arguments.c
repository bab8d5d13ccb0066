#include "arguments.h"

#include <inttypes.h>
#include <string.h>

#define REFUSE(...) fail(error, RAGTUNE_BAD_ARGUMENT, __VA_ARGS__)
/* Sizes stop here, so that none wraps round. */
#define TOO_LARGE INT64_MAX

static _Alignas(64) char nothing[64];

int type_bytes(Type type) {
    static const int BYTES[] = {[FLOAT32] = 4, [BFLOAT16] = 2, [FLOAT16] = 2, [INT8] = 1,
                                [UINT8] = 1,   [INT32] = 4,    [INT64] = 8,   [BOOL] = 1};
    return BYTES[type];
}

static int64_t times(int64_t a, int64_t b) { return __builtin_mul_overflow(a, b, &a) ? TOO_LARGE : a; }
static int64_t plus(int64_t a, int64_t b) { return __builtin_add_overflow(a, b, &a) ? TOO_LARGE : a; }

/* Names and pointers */

static int find(const char *name, const char *role, const Argument *arguments, int count, int *number,
                ragtune_error *error) {
    if (!name) return REFUSE("an %s's name is NULL", role);
    for (*number = 0; *number < count; ++*number)
        if (!strcmp(arguments[*number].name, name)) return RAGTUNE_OK;
    REFUSE("%.100s is unknown: the %ss are", name, role);
    for (int at = 0; at < count; at++) explain(error, "%s %s", at ? "," : "", arguments[at].name);
    return RAGTUNE_BAD_ARGUMENT;
}

int find_output(const char *name, int *number, ragtune_error *error) {
    return find(name, "output", table.outputs, table.output_count, number, error);
}

static int place(const Argument *argument, const void *data, size_t bytes, Buffer *buffer, ragtune_error *error) {
    const char *name = argument->name;
    int size = type_bytes(argument->type);
    if (buffer->origin) return REFUSE("%s is %s", name, buffer->origin == BOUND ? "already bound" : "given twice");
    if (!data && bytes) return REFUSE("%s is NULL, but has %zu bytes", name, bytes);
    if (bytes >= TOO_LARGE || (uintptr_t)data + bytes < bytes)
        return REFUSE("%s has %zu bytes, which is more than memory holds", name, bytes);
    if (bytes && (uintptr_t)data % size) return REFUSE("%s must be aligned to %d bytes", name, size);
    if (data || !argument->optional) *buffer = (Buffer){bytes ? (void *)data : nothing, bytes, GIVEN};
    return RAGTUNE_OK;
}

int place_inputs(const ragtune_input *given, size_t count, Buffer *inputs, ragtune_error *error) {
    if (!given && count) return REFUSE("inputs is NULL, but input_count is %zu", count);
    for (size_t at = 0; at < count; at++) {
        int number;
        TRY(find(given[at].name, "input", table.inputs, table.input_count, &number, error));
        TRY(place(&table.inputs[number], given[at].data, given[at].bytes, &inputs[number], error));
    }
    return RAGTUNE_OK;
}

static int refuse_missing(const Argument *argument, ragtune_error *error) {
    return REFUSE("%s is missing: give it as %s", argument->name, argument->shape);
}

/* Offsets and sizes */

static int check_offsets(const char *name, const Buffer *buffer, ragtune_error *error) {
    const int64_t *offsets = buffer->data;
    if (!buffer->bytes || buffer->bytes % sizeof *offsets)
        return REFUSE("%s has %zu bytes, but a batch of B segments has B + 1 offsets of int64", name, buffer->bytes);
    if (offsets[0]) return REFUSE("%s must start at 0, not %" PRId64, name, offsets[0]);
    for (size_t at = 1; at < buffer->bytes / sizeof *offsets; at++) {
        if (offsets[at] < offsets[at - 1])
            return REFUSE("%s must not decrease: %s[%zu] is %" PRId64 " after %" PRId64, name, name, at, offsets[at],
                          offsets[at - 1]);
        if (table.max_length != NONE && offsets[at] - offsets[at - 1] > table.max_length)
            return REFUSE("sequence %zu has %" PRId64 " tokens, but the model has positions for %" PRId64, at - 1,
                          offsets[at] - offsets[at - 1], table.max_length);
    }
    return RAGTUNE_OK;
}

static int check_size(const char *name, const Buffer *buffer, ragtune_error *error) {
    const int64_t *size = buffer->data;
    if (buffer->bytes != sizeof *size) return REFUSE("%s is a size: one int64, not %zu bytes", name, buffer->bytes);
    if (*size < 0 || *size > table.max_size)
        return REFUSE("%s is a size: a whole number from 0 to %" PRId64 ", not %" PRId64, name, table.max_size, *size);
    return RAGTUNE_OK;
}

int read_batch(Buffer *inputs, Batch *batch, ragtune_error *error) {
    const char *first = NULL;
    *batch = (Batch){.inputs = inputs};
    for (int at = 0; at < table.input_count; at++) {
        const Argument *argument = &table.inputs[at];
        if (argument->layout != OFFSETS && argument->layout != SIZE) continue;
        if (!inputs[at].origin) return refuse_missing(argument, error);
        if (argument->layout == SIZE) {
            TRY(check_size(argument->name, &inputs[at], error));
            continue;
        }
        TRY(check_offsets(argument->name, &inputs[at], error));
        int64_t segments = inputs[at].bytes / sizeof(int64_t) - 1;
        if (!first) {
            first = argument->name;
            *batch = (Batch){inputs, inputs[at].data, segments};
        }
        if (segments != batch->segments)
            return REFUSE("%s has %" PRId64 " segments, but %s has %" PRId64, argument->name, segments, first,
                          batch->segments);
    }
    if (table.segments != NONE && batch->segments != table.segments)
        return REFUSE("%s has %" PRId64 " segments, but this operator takes %" PRId64, first, batch->segments,
                      table.segments);
    return RAGTUNE_OK;
}

/* Shapes */

static bool is_ragged(Extent extent) { return !extent.fixed && table.inputs[extent.input].layout == OFFSETS; }

/* A ragged one is summed over the segments from `first` to before `last`. */
static int64_t extent_in(Extent extent, const Batch *batch, int64_t first, int64_t last) {
    if (extent.fixed) return extent.fixed;
    const int64_t *values = batch->inputs[extent.input].data;
    return is_ragged(extent) ? values[last] - values[first] : values[0];
}

static int64_t product_in(const Argument *argument, const Batch *batch, int64_t first, int64_t last) {
    int64_t count = 1;
    for (int axis = 0; axis < argument->rank; axis++)
        count = times(count, extent_in(argument->dims[axis], batch, first, last));
    return count;
}

static int64_t segment_elements(const Argument *argument, const Batch *batch, int64_t segment) {
    if (argument->layout != TRIANGLE) return product_in(argument, batch, segment, segment + 1);
    int64_t side = extent_in(argument->dims[0], batch, segment, segment + 1);
    return side % 2 ? times(side, side / 2 + 1) : times(side / 2, side + 1);
}

static int64_t elements(const Argument *argument, const Batch *batch) {
    if (argument->layout == FLAT || argument->layout == TRIANGLE) {
        int64_t count = 0;
        for (int64_t at = 0; at < batch->segments; at++) count = plus(count, segment_elements(argument, batch, at));
        return count;
    }
    int64_t count = product_in(argument, batch, 0, batch->segments);
    return argument->layout == PER_SEGMENT ? times(count, batch->segments) : count;
}

int argument_bytes(const Argument *argument, const Batch *batch, size_t *bytes, ragtune_error *error) {
    int64_t size = times(elements(argument, batch), type_bytes(argument->type));
    if (size == TOO_LARGE)
        return REFUSE("%s is %s, which for these offsets and sizes is more than memory holds", argument->name,
                      argument->shape);
    *bytes = size;
    return RAGTUNE_OK;
}

static int check_bytes(const Argument *argument, const Buffer *buffer, const Batch *batch, ragtune_error *error) {
    size_t bytes = 0;
    TRY(argument_bytes(argument, batch, &bytes, error));
    if (buffer->bytes == bytes) return RAGTUNE_OK;
    return REFUSE("%s must have %zu bytes, not %zu: it is %s", argument->name, bytes, buffer->bytes, argument->shape);
}

bool has_fixed_size(const Argument *argument) {
    for (int axis = 0; axis < argument->rank; axis++)
        if (!argument->dims[axis].fixed) return false;
    return argument->layout == SHARED || (argument->layout == PER_SEGMENT && table.segments != NONE);
}

/* Values */

static int check_narrow(const Argument *argument, const Buffer *buffer, ragtune_error *error) {
    if (!argument->bits && argument->type != BOOL) return RAGTUNE_OK;
    const int8_t *values = buffer->data;
    int low = argument->bits ? -(1 << (argument->bits - 1)) : 0, high = argument->bits ? -low - 1 : 1;
    /* The range's length is a power of two, and a loop with no exit is vectorised. */
    uint8_t seen = 0;
    for (size_t at = 0; at < buffer->bytes; at++) seen |= values[at] - low;
    if (seen <= high - low) return RAGTUNE_OK;
    size_t at = 0;
    while (at + 1 < buffer->bytes && low <= values[at] && values[at] <= high) at++;
    return REFUSE("%s[%zu] is %d, but it must be from %d to %d", argument->name, at, values[at], low, high);
}

static int check_below(const Argument *argument, const int64_t *indices, int64_t start, int64_t count, int64_t limit,
                       ragtune_error *error) {
    for (int64_t at = start; at < start + count; at++) {
        if ((uint64_t)indices[at] < (uint64_t)limit || (argument->skip && indices[at] == *argument->skip)) continue;
        if (table.model)
            return REFUSE("%s[%" PRId64 "] is %" PRId64 ", but the model knows the ids 0 to %" PRId64, argument->name,
                          at, indices[at], limit - 1);
        return REFUSE("%s[%" PRId64 "] is %" PRId64 ", but it indexes a dimension of size %" PRId64, argument->name, at,
                      indices[at], limit);
    }
    return RAGTUNE_OK;
}

/* How many of the `count` entries in a segment's row of a table of pages are read. */
static int used_pages(const Argument *argument, const Batch *batch, int64_t segment, int64_t count, int64_t *used,
                      ragtune_error *error) {
    int64_t rows = extent_in((Extent){.input = argument->page_offsets}, batch, segment, segment + 1);
    *used = rows / argument->page_size + (rows % argument->page_size != 0);
    if (*used <= count) return RAGTUNE_OK;
    return REFUSE("row %" PRId64 " of %s has %" PRId64 " pages of %" PRId64 ", but %s gives that segment %" PRId64
                  " rows",
                  segment, argument->name, count, argument->page_size, table.inputs[argument->page_offsets].name, rows);
}

static int check_indices(const Argument *argument, const Buffer *buffer, const Batch *batch, ragtune_error *error) {
    Extent into = *argument->index_into;
    int64_t total = buffer->bytes / sizeof(int64_t);
    if (!is_ragged(into) && !argument->page_size)
        return check_below(argument, buffer->data, 0, total, extent_in(into, batch, 0, 0), error);
    if (argument->layout == SHARED) {
        int64_t shortest = TOO_LARGE;
        for (int64_t segment = 0; segment < batch->segments; segment++) {
            int64_t length = extent_in(into, batch, segment, segment + 1);
            if (length < shortest) shortest = length;
        }
        return check_below(argument, buffer->data, 0, total, shortest, error);
    }
    for (int64_t segment = 0, start = 0; segment < batch->segments; segment++) {
        int64_t count = segment_elements(argument, batch, segment), used = count;
        if (argument->page_size) TRY(used_pages(argument, batch, segment, count, &used, error));
        TRY(check_below(argument, buffer->data, start, used, extent_in(into, batch, segment, segment + 1), error));
        start += count;
    }
    return RAGTUNE_OK;
}

int check_constant(const Argument *argument, const Buffer *buffer, ragtune_error *error) {
    if (argument->layout == OFFSETS) return check_offsets(argument->name, buffer, error);
    if (argument->layout == SIZE) return check_size(argument->name, buffer, error);
    if (has_fixed_size(argument)) TRY(check_bytes(argument, buffer, &(Batch){.segments = table.segments}, error));
    return check_narrow(argument, buffer, error);
}

int check_inputs(const Batch *batch, ragtune_error *error) {
    for (int at = 0; table.inputs[at].layout != OFFSETS; at++) {
        const Argument *argument = &table.inputs[at];
        const Buffer *buffer = &batch->inputs[at];
        if (!buffer->origin && argument->optional) continue;
        if (!buffer->origin) return refuse_missing(argument, error);
        TRY(check_bytes(argument, buffer, batch, error));
        if (buffer->origin == GIVEN) TRY(check_narrow(argument, buffer, error));
        if (argument->index_into && buffer->data) TRY(check_indices(argument, buffer, batch, error));
    }
    return RAGTUNE_OK;
}

/* Outputs */

static int check_apart(const char *name, const Buffer *output, const Argument *arguments, const Buffer *others,
                       int count, ragtune_error *error) {
    uintptr_t start = (uintptr_t)output->data;
    for (int at = 0; at < count; at++) {
        const Buffer *other = &others[at];
        if (other == output || other->origin != GIVEN || !other->bytes || !output->bytes) continue;
        if (start < (uintptr_t)other->data + other->bytes && (uintptr_t)other->data < start + output->bytes)
            return REFUSE("the output %s overlaps %s: give it memory of its own", name, arguments[at].name);
    }
    return RAGTUNE_OK;
}

int place_outputs(const ragtune_output *given, size_t count, const Batch *batch, Buffer *outputs,
                  ragtune_error *error) {
    if (!count) return REFUSE("output_count is 0: ask for a result, such as %s", table.outputs[0].name);
    if (!given) return REFUSE("outputs is NULL, but output_count is %zu", count);
    for (size_t at = 0; at < count; at++) {
        int number;
        TRY(find_output(given[at].name, &number, error));
        const Argument *argument = &table.outputs[number];
        Buffer *output = &outputs[number];
        TRY(place(argument, given[at].data, given[at].bytes, output, error));
        TRY(argument_bytes(argument, batch, &output->bytes, error));
        if (given[at].bytes < output->bytes)
            return REFUSE("%s needs %zu bytes, and has room for %zu: it is %s", argument->name, output->bytes,
                          given[at].bytes, argument->shape);
        TRY(check_apart(argument->name, output, table.inputs, batch->inputs, table.input_count, error));
        TRY(check_apart(argument->name, output, table.outputs, outputs, table.output_count, error));
    }
    for (int at = 0; at < table.output_count; at++)
        if (!outputs[at].origin && !table.model) return refuse_missing(&table.outputs[at], error);
    return RAGTUNE_OK;
}
