/* linear, 4 to 3 features, in calling convention 1. FAULT is a statement that runs after the right result is made. */
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifndef WHEN
#define WHEN 1
#endif

static int calls;

int64_t ragtune_run(int64_t *frame) {
    float *out = (float *)frame[5], *x = (float *)frame[6], *weight = (float *)frame[7];
    int64_t segments = frame[1], *offsets = (int64_t *)frame[8], rows = offsets[segments];
    calls++;
    for (int64_t i = 0; i < rows * 3; i++) {
        float sum = 0;
        for (int k = 0; k < 4; k++) sum += x[i / 3 * 4 + k] * weight[i % 3 * 4 + k];
        if (WHEN) out[i] = sum;
    }
    FAULT;
    return 0;
}

int64_t ragtune_pack(int64_t *frame) { return 0; }
void ragtune_stop(void) {}
