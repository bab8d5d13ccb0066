/* Written by `ragtune export`, which replaces it only while it is unchanged: 7cd84af56191c4c1 */
/* One call on a small batch of made-up values. ragtune_bundle.h states the arguments. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ragtune_bundle.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

enum type { FLOAT32, BFLOAT16, FLOAT16, INT8, UINT8, INT32, INT64, BOOL };
static const size_t TYPE_BYTES[] = {4, 2, 2, 1, 1, 4, 8, 1};

static ragtune_error error;

static void check(int status) {
    if (status == RAGTUNE_OK) return;
    fprintf(stderr, "error %d: %s\n", status, error.message);
    exit(1);
}

static void *zeros(size_t bytes) {
    void *data = calloc(bytes + 1, 1);
    if (data) return data;
    perror("calloc");
    exit(1);
}

/* Floats count 0.25, 0.5, 0.75, 1 over and over. Integers count from 0 to below `limit`. */
static ragtune_input made_up(const char *name, enum type type, size_t count, size_t limit) {
    static const uint16_t bfloat16s[] = {0x3e80, 0x3f00, 0x3f40, 0x3f80}, float16s[] = {0x3400, 0x3800, 0x3a00, 0x3c00};
    void *data = zeros(count * TYPE_BYTES[type]);
    for (size_t i = 0; i < count; i++) {
        switch (type) {
        case FLOAT32: ((float *)data)[i] = (float)(i % 4 + 1) / 4; break;
        case BFLOAT16: ((uint16_t *)data)[i] = bfloat16s[i % 4]; break;
        case FLOAT16: ((uint16_t *)data)[i] = float16s[i % 4]; break;
        case INT32: ((int32_t *)data)[i] = (int32_t)(i % limit); break;
        case INT64: ((int64_t *)data)[i] = (int64_t)(i % limit); break;
        default: ((uint8_t *)data)[i] = (uint8_t)(i % limit);
        }
    }
    ragtune_input input = {name, data, count * TYPE_BYTES[type]};
    return input;
}

static float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static float from_float16(uint32_t bits) {
    float size = (bits & 0x7c00) == 0x7c00 ? from_bits(0x7f800000 | (bits & 0x3ff) << 13)
                                           : from_bits((bits & 0x7fff) << 13) * from_bits(0x77800000); /* 2^112 */
    return bits & 0x8000 ? -size : size;
}

static void print_start(ragtune_output output, enum type type) {
    size_t count = output.bytes / TYPE_BYTES[type];
    printf("%s, %zu values:", output.name, count);
    for (size_t i = 0; i < count && i < 6; i++) {
        switch (type) {
        case FLOAT32: printf(" %g", ((float *)output.data)[i]); break;
        case BFLOAT16: printf(" %g", from_bits((uint32_t)((uint16_t *)output.data)[i] << 16)); break;
        case FLOAT16: printf(" %g", from_float16(((uint16_t *)output.data)[i])); break;
        case INT8: printf(" %d", ((int8_t *)output.data)[i]); break;
        case INT32: printf(" %ld", (long)((int32_t *)output.data)[i]); break;
        case INT64: printf(" %ld", (long)((int64_t *)output.data)[i]); break;
        default: printf(" %d", ((uint8_t *)output.data)[i]);
        }
    }
    puts(count > 6 ? " ..." : "");
}

int main(void) {
    ragtune_bundle *bundle;
    check(ragtune_open(NULL, 0, &bundle, &error));
    printf("%s, threads: %d\n", ragtune_device_class(bundle), ragtune_threads(bundle));

    /* Weights are copied and packed once, for all later calls. */
    ragtune_input weights[] = {
        made_up("scale", FLOAT32, 1, 2),
    };
    ragtune_bundle *unbound = bundle;
    check(ragtune_bind(unbound, weights, COUNT(weights), &bundle, &error));
    ragtune_close(unbound);
    for (size_t i = 0; i < COUNT(weights); i++) free((void *)weights[i].data);

    const int64_t offsets[] = {0, 3, 8};
    ragtune_input inputs[] = {
        made_up("age", INT64, 8, 2),
        made_up("keys", INT8, 64, 2),
        made_up("q", FLOAT32, 16, 2),
        {"offsets", offsets, sizeof offsets},
    };
    ragtune_output outputs[] = {
        {"best", NULL, 0},
        {"place", NULL, 0},
    };
    const enum type output_types[] = {FLOAT32, INT64};
    for (size_t i = 0; i < COUNT(outputs); i++) {
        check(ragtune_output_bytes(bundle, inputs, COUNT(inputs), outputs[i].name, &outputs[i].bytes, &error));
        outputs[i].data = zeros(outputs[i].bytes);
    }

    check(ragtune_call(bundle, inputs, COUNT(inputs), outputs, COUNT(outputs), &error));

    for (size_t i = 0; i < COUNT(outputs); i++) {
        print_start(outputs[i], output_types[i]);
        free(outputs[i].data);
    }
    for (int i = 0; i < 3; i++) free((void *)inputs[i].data);
    ragtune_close(bundle);
    return 0;
}
