/* Picking, loading and calling a bundle's own libraries. ragtune/runtime/executors/cpu/convention.py has the frame. */
#pragma once

#include "memory.h"
#include "table.h"

enum { THREADS, SEGMENTS, SCRATCH, SCRATCH_BYTES, PACKED_WEIGHTS, ARGUMENTS };

typedef int64_t (*Entry)(const int64_t *frame);

typedef struct {
    const Library *library;
    void *handle;
    Entry run, pack;
    void (*stop)(void);
} LoadedKernel;

/* One for each of the table's kernels. `threads` is 0 if none were asked for. After a failure, unload them too. */
int load_kernels(LoadedKernel *kernels, int threads, ragtune_error *error);
void unload_kernels(LoadedKernel *kernels);

/* NULL if the library lacks it. */
void *find_symbol(const LoadedKernel *kernel, const char *name);

/* Call the function until `block` is as large as it asks for. */
int enter_with(Block *block, Entry function, int64_t *frame, ragtune_error *error);

/* The same, with a block that is kept for later calls. */
int enter(Scratch *scratch, Entry function, int64_t *frame, ragtune_error *error);
