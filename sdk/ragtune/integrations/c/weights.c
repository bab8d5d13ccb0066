#include "weights.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "arguments.h"

#define REFUSE(...) fail(error, RAGTUNE_BAD_WEIGHTS, __VA_ARGS__)
/* A long path must leave room for the cause. */
#define PATH "%.300s"
#define PIECE (1 << 18)

static int read_at(int file, int64_t start, char *data, int64_t bytes, ragtune_error *error) {
    for (int64_t done = 0; done < bytes;) {
        ssize_t count = pread(file, data + done, bytes - done, start + done);
        if (count < 0 && errno != EINTR) return fail_with_errno(error, RAGTUNE_BAD_WEIGHTS, "cannot read the weights");
        if (!count) return REFUSE("the weights were cut off while they were read");
        if (count > 0) done += count;
    }
    return RAGTUNE_OK;
}

/* zlib's CRC-32, which the C library lacks. steps[n][byte] is what a byte adds when n more follow it. */
typedef uint32_t CrcSteps[8][256];

static void make_crc_steps(CrcSteps steps) {
    for (int byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int later = 0; later < 8; later++) {
            for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
            steps[later][byte] = crc;
        }
    }
}

static uint32_t add_to_crc(CrcSteps steps, uint32_t crc, const char *data, int64_t bytes) {
    int64_t at = 0;
    for (uint64_t word; at + 8 <= bytes; at += 8) {
        memcpy(&word, data + at, 8);
        word ^= crc;
        crc = 0;
#pragma GCC unroll 8
        for (int byte = 0; byte < 8; byte++) crc ^= steps[7 - byte][word >> 8 * byte & 0xff];
    }
    for (; at < bytes; at++) crc = crc >> 8 ^ steps[0][(crc ^ data[at]) & 0xff];
    return crc;
}

static int check_file(int file, const char *path, char *piece, ragtune_error *error) {
    const WeightsFile *expected = &table.model->weights;
    struct stat status;
    if (fstat(file, &status) || !S_ISREG(status.st_mode)) return REFUSE(PATH " is not a file", path);
    int64_t size = status.st_size, header = strlen(expected->header), title = strcspn(expected->header, "\n");
    if (size < header) header = size;
    TRY(read_at(file, 0, piece, header, error));
    if (memcmp(piece, expected->header, header < title ? header : title))
        return REFUSE(PATH " is not a weights file that `ragtune export` wrote", path);
    if (memcmp(piece, expected->header, header))
        return REFUSE(PATH " holds another model's weights: use those that were exported with this library", path);
    if (size != expected->bytes)
        return REFUSE(PATH " is %s: it has %" PRId64 " bytes, not %" PRId64, path,
                      size < expected->bytes ? "cut off" : "damaged", size, expected->bytes);
    CrcSteps steps;
    make_crc_steps(steps);
    uint32_t crc = ~0u;
    for (int64_t start = 0; start < size; start += PIECE) {
        int64_t bytes = size - start < PIECE ? size - start : PIECE;
        TRY(read_at(file, start, piece, bytes, error));
        crc = add_to_crc(steps, crc, piece, bytes);
    }
    return ~crc == expected->crc ? RAGTUNE_OK : REFUSE(PATH " is damaged: it does not match its checksum", path);
}

/* Taken as the library loads, since its name may be relative to a working folder that changes later. */
static char own_folder[PATH_MAX];

__attribute__((constructor)) static void find_own_folder(void) {
    Dl_info library;
    if (!dladdr(&table, &library) || !library.dli_fname) return;
    const char *name = library.dli_fname, *last = strrchr(name, '/');
    if (*name != '/' && getcwd(own_folder, sizeof own_folder - 1)) strcat(own_folder, "/");
    size_t used = strlen(own_folder);
    snprintf(own_folder + used, sizeof own_folder - used, "%.*s", last ? (int)(last + 1 - name) : 0, name);
}

int open_weights(const char *path, int *file, ragtune_error *error) {
    char beside[sizeof own_folder + sizeof "weights"];
    sprintf(beside, "%sweights", own_folder);
    if (!path) path = beside;
    *file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* A pipe would wait for a writer. */
    if (*file < 0) return fail_with_errno(error, RAGTUNE_BAD_WEIGHTS, "cannot open the weights " PATH, path);
    Block piece;
    int status = allocate(PIECE, &piece, error);
    if (!status) status = check_file(*file, path, piece.data, error);
    release(&piece);
    if (status) close(*file);
    return status;
}

static float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static float from_float16(uint32_t bits) {
    uint32_t exponent = bits >> 10 & 31, fraction = bits & 1023, wide = exponent == 31 ? 255 : exponent + 127 - 15;
    float size = exponent ? from_bits(wide << 23 | fraction << 13) : fraction * 0x1p-24f;
    return bits >> 15 ? -size : size;
}

/* In place, so from the end. */
static void widen(char *data, int64_t count, Type stored) {
    for (int64_t at = count - 1; at >= 0; at--) {
        uint16_t half = 0;
        if (stored != INT8) memcpy(&half, data + sizeof half * at, sizeof half);
        float value = stored == INT8 ? (int8_t)data[at] : stored == FLOAT16 ? from_float16(half)
                                                                            : from_bits((uint32_t)half << 16);
        memcpy(data + sizeof value * at, &value, sizeof value);
    }
}

int read_parameter(int file, int value, Block *block, ragtune_error *error) {
    const Parameter *parameter = table.model->values[value].parameter;
    TRY(allocate(parameter->count * type_bytes(parameter->type), block, error));
    TRY(read_at(file, parameter->start, block->data, parameter->count * type_bytes(parameter->stored), error));
    if (parameter->stored != parameter->type) widen(block->data, parameter->count, parameter->stored);
    if (parameter->scales == NONE) return RAGTUNE_OK;

    Block scales;
    int status = read_parameter(file, parameter->scales, &scales, error);
    int64_t rows = table.model->values[parameter->scales].parameter->count, columns = parameter->count / rows;
    float *values = (float *)block->data;
    for (int64_t row = 0; row < rows && !status; row++)
        for (int64_t column = 0; column < columns; column++) *values++ *= ((float *)scales.data)[row];
    release(&scales);
    return status;
}
