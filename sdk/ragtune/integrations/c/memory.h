/* Memory for weights and scratch. */
#pragma once

#include <stdatomic.h>

#include "errors.h"

#define CACHE_LINE 64
#define IDLE_BLOCKS 64

/* `data` starts on a cache line. A block of zeros holds nothing, and may be released. */
typedef struct {
    char *data;
    int64_t bytes;
    void *mapping;
} Block;

/* A call takes a block, so that calls can overlap. There is no lock, which a fork could leave held. */
typedef struct {
    Block *_Atomic idle[IDLE_BLOCKS];
} Scratch;

int allocate(int64_t bytes, Block *block, ragtune_error *error);
void release(Block *block);
int out_of_memory(ragtune_error *error);

/* NULL if there is no memory. */
Block *take_block(Scratch *scratch);
void return_block(Scratch *scratch, Block *block);
void release_scratch(Scratch *scratch);
