/* A whole model, as ragtune/runtime/sequence.py loads and runs one. */
#pragma once

#include "arguments.h"
#include "libraries.h"

typedef struct {
    const LoadedKernel *kernels;
    Entry entry;
    Chunking chunking;
    Block *parameters; /* for each value, if a kernel reads it as it is */
    Block packed;
    int64_t *packed_at; /* for each call, the address of its packed weights, or 0 */
} LoadedModel;

/* `model` starts as zeros. After a failure, unload it too. */
int load_model(LoadedModel *model, const LoadedKernel *kernels, const char *weights, ragtune_error *error);
void unload_model(LoadedModel *model);

/* Only the kernels that the given outputs need are run. */
int run_model(const LoadedModel *model, const Batch *batch, const Buffer *outputs, int threads, Scratch *scratch,
              ragtune_error *error);
