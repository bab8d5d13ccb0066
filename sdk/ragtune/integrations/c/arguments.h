/* Checks of a call's arguments against the table, as ragtune/runtime/arguments.py makes them. Kernels trust these. */
#pragma once

#include "errors.h"
#include "table.h"

typedef enum { ABSENT, GIVEN, BOUND } Origin;

/* An empty one has an address too. A bound weight that is read only in its packed form has none. */
typedef struct {
    void *data;
    size_t bytes;
    Origin origin;
} Buffer;

typedef struct {
    Buffer *inputs;         /* one for each of the table's */
    const int64_t *offsets; /* the first row of them */
    int64_t segments;
} Batch;

int type_bytes(Type type);

/* Put the caller's inputs in their places, beside those that are bound. */
int place_inputs(const ragtune_input *given, size_t count, Buffer *inputs, ragtune_error *error);

/* Check the offsets and sizes, from which every shape follows. */
int read_batch(Buffer *inputs, Batch *batch, ragtune_error *error);

int argument_bytes(const Argument *argument, const Batch *batch, size_t *bytes, ragtune_error *error);
int find_output(const char *name, int *number, ragtune_error *error);
int check_inputs(const Batch *batch, ragtune_error *error);

/* Whether no batch bears on its size. */
bool has_fixed_size(const Argument *argument);

/* As much as is known before there is a batch. */
int check_constant(const Argument *argument, const Buffer *buffer, ragtune_error *error);

/* Check the caller's outputs and put them in their places, each with the bytes that its result takes. */
int place_outputs(const ragtune_output *given, size_t count, const Batch *batch, Buffer *outputs, ragtune_error *error);
