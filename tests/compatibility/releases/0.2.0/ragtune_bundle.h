/* Written by `ragtune export`, which replaces it only while it is unchanged: 61e84b9765674898 */
/* The interface of libragtune_bundle.so.
 *
 * It holds the operator expression, for Linux on x86_64: amd-epyc-f25-m1-avx2, generic-sse2. Threads by default: as
 * many as it was tuned for, or as the process has CPUs if those are fewer.
 *
 * B is the number of segments.
 *
 * Inputs:
 *     "age"      int64[offsets[B]]
 *     "keys"     int8[offsets[B], 8]
 *     "q"        float32[B, 8]
 *     "scale"    one float32; a weight, best given to ragtune_bind
 *     "offsets"  int64[B + 1]
 *
 * Outputs, all needed:
 *     "best"   float32[B, 2]
 *     "place"  int64[B, 2]
 *
 * Arguments go by name, in any order. An array is dense, in row-major order, and aligned to the size of its type.
 * A bool is one byte, 0 or 1. A bfloat16 or a float16 is its 16 bits. A row of offsets has one more entry than there
 * are segments: it starts at 0, never decreases, and segment b is rows offsets[b] to offsets[b + 1] - 1.
 *
 * Any number of threads may use one handle at once, until it is closed. No function prints, or ends the program.
 */
#ifndef RAGTUNE_BUNDLE_H
#define RAGTUNE_BUNDLE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* What the functions return. */
enum {
    RAGTUNE_OK = 0,
    RAGTUNE_BAD_ARGUMENT = 1,    /* no output has been written to */
    RAGTUNE_BAD_WEIGHTS = 2,     /* the file is missing, cut off, damaged or another model's */
    RAGTUNE_UNSUPPORTED_CPU = 3, /* it lacks instructions that the kernels use */
    RAGTUNE_OUT_OF_MEMORY = 4,
    RAGTUNE_SYSTEM_ERROR = 5 /* the system would not load the kernels */
};

/* A function that fails writes the cause here, ending with a 0 byte. Its `error` may be NULL. */
typedef struct ragtune_error {
    char message[512];
} ragtune_error;

/* `bytes` must be exactly the size of the argument's shape. `data` may be NULL if that is 0. */
typedef struct ragtune_input {
    const char *name;
    const void *data;
    size_t bytes;
} ragtune_input;

/* `bytes` is the room at `data`, which may be more than the result takes. It must overlap no other argument. */
typedef struct ragtune_output {
    const char *name;
    void *data;
    size_t bytes;
} ragtune_output;

typedef struct ragtune_bundle ragtune_bundle;

/* Load the kernels that suit this CPU, and set *bundle to a handle, or on failure to NULL.
 *
 * `weights` is the path of a model's weights, or NULL for the file "weights" beside this library. It is not read
 * again afterwards. An operator has no such file, and takes NULL.
 * `threads` is how many threads work on a call, or 0 for the default above.
 */
int ragtune_open(const char *weights, int threads, ragtune_bundle **bundle, ragtune_error *error);

/* Set *bound to another handle that has these inputs already, or on failure to NULL. They are copied, and an
 * operator's weights are packed, once. The two handles share their threads, and may be closed in any order.
 */
int ragtune_bind(ragtune_bundle *bundle, const ragtune_input *inputs, size_t input_count, ragtune_bundle **bound,
                 ragtune_error *error);

/* Set *bytes to the size of the result called `output`. Of the inputs, only the offsets and sizes are needed. */
int ragtune_output_bytes(ragtune_bundle *bundle, const ragtune_input *inputs, size_t input_count, const char *output,
                         size_t *bytes, ragtune_error *error);

/* Check the arguments, and compute the outputs. The inputs must not change meanwhile. */
int ragtune_call(ragtune_bundle *bundle, const ragtune_input *inputs, size_t input_count,
                 const ragtune_output *outputs, size_t output_count, ragtune_error *error);

/* The device class whose kernels were chosen, or NULL if `bundle` is no handle. One that starts with "generic" is the
 * slower baseline. The text lasts for as long as this library is loaded.
 */
const char *ragtune_device_class(const ragtune_bundle *bundle);

/* How many threads work on a call, or 0 if `bundle` is no handle. */
int ragtune_threads(const ragtune_bundle *bundle);

/* Free the handle, and with the last one that shares them, end its threads. NULL is allowed. */
void ragtune_close(ragtune_bundle *bundle);

#ifdef __cplusplus
}
#endif

#endif
