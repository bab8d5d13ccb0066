/* All that differs from one bundle to the next. tables.py writes the one `table` that a library has. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define NONE (-1)

typedef enum { FLOAT32, BFLOAT16, FLOAT16, INT8, UINT8, INT32, INT64, BOOL } Type;

/* A signature's layouts. A row of offsets and a size are inputs too. */
typedef enum { PACKED, FLAT, TRIANGLE, PER_SEGMENT, SHARED, OFFSETS, SIZE } Layout;

/* If `fixed` is 0, the offsets or the size with the number `input` give it. */
typedef struct {
    int64_t fixed;
    int input;
} Extent;

typedef struct {
    const char *name, *shape; /* the type and shape in words, for messages */
    Type type;
    Layout layout;
    int rank;
    const Extent *dims;
    bool optional;
    int bits;                 /* if an int8 must fit in fewer */
    const Extent *index_into; /* if it holds indices */
    const int64_t *skip;      /* if one more index is allowed */
    int64_t page_size;        /* if it is a table of pages, of which `page_offsets` says how many are used */
    int page_offsets;
} Argument;

typedef struct {
    int64_t chunk_tokens;
    bool threads_take_chunks;
} Chunking;

typedef struct {
    const char *start, *end; /* the bytes of a shared library */
    const char *device_class, *cpu_name;
    const char *const *flags;   /* ends with NULL */
    int own_rank, foreign_rank; /* on the CPU of that name, and on another. The least is picked */
    int threads;
    uint64_t packs, reads;    /* a bit for each of the kernel's inputs */
    const Chunking *chunking; /* if one was tuned for its device class */
} Library;

typedef struct {
    int library_count;
    const Library *libraries;
    int frame_slots;
} Kernel;

/* Where a parameter is in the weights file. */
typedef struct {
    int64_t start, count;
    Type stored, type;
    int scales; /* the value with a scale for each row, or NONE */
} Parameter;

typedef struct {
    int64_t token_bytes, segment_bytes;
    int slot; /* its buffer if a kernel computes it, or NONE */
    const Parameter *parameter;
} Value;

/* Each token's place in its sequence, from `start`. Unless `ids` is NONE, a `pad_id` there gets that, uncounted. */
typedef struct {
    int value, ids;
    int64_t start, pad_id;
} Positions;

typedef struct {
    int kernel, output, input_count;
    const int *inputs;
    bool by_sequence;
} KernelCall;

typedef struct {
    const char *header; /* what the file starts with: a line that says what it is, and one that says whose */
    int64_t bytes;
    uint32_t crc;
} WeightsFile;

typedef struct {
    int value_count, call_count, positions_count, buffer_count;
    const Value *values;
    const KernelCall *calls;
    const Positions *positions;
    const int *input_values, *output_values;
    Chunking chunking;
    WeightsFile weights;
} Model;

typedef struct {
    const char *mark; /* by which a later export knows this library for an earlier one's */
    int input_count, output_count, kernel_count;
    const Argument *inputs, *outputs; /* The inputs are the arrays, then the offsets, then the sizes. */
    const Kernel *kernels;
    int64_t segments, max_length; /* or NONE */
    int64_t max_size;
    int threads, max_threads; /* The first is 0 unless the export set it. */
    const Model *model;       /* NULL for an operator */
} Table;

extern const Table table;
