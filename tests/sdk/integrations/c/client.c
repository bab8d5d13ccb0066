/* A user's program: `client ROUNDS` embeds the files input_ids and offsets, and writes the file vectors.
 *
 * In each round it opens the model, calls it from several threads and with null pointers, and closes it. After the
 * first round it must hold no more descriptors, threads, mapped kernels or heap than it did then.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ragtune_bundle.h"

#define CALLERS 4

static ragtune_bundle *bundle;
static ragtune_input inputs[2];
static ragtune_output first = {"sentence_embedding", NULL, 0};

static ragtune_input read_input(const char *name) {
    static int64_t room[2][4096];
    static int used;
    FILE *file = fopen(name, "rb");
    ragtune_input input = {name, room[used], fread(room[used], 1, sizeof *room, file)};
    used++;
    fclose(file);
    return input;
}

static void *call_again(void *unused) {
    ragtune_output output = {first.name, malloc(first.bytes), first.bytes};
    ragtune_bundle *bound;
    assert(!ragtune_bind(bundle, &inputs[1], 1, &bound, NULL));
    assert(!ragtune_call(bound, inputs, 1, &output, 1, NULL) && !memcmp(output.data, first.data, first.bytes));
    ragtune_close(bound);
    assert(!ragtune_call(bundle, inputs, 2, &output, 1, NULL) && !memcmp(output.data, first.data, first.bytes));
    free(output.data);
    return unused;
}

static void call_badly(void) {
    ragtune_error error;
    ragtune_bundle *other = bundle;
    ragtune_input unnamed = {NULL, NULL, 0}, twice[] = {inputs[1], inputs[1]};
    size_t bytes;
    assert(ragtune_open("absent", 0, &other, &error) == RAGTUNE_BAD_WEIGHTS && !other);
    assert(ragtune_open(NULL, -1, &other, &error) == RAGTUNE_BAD_ARGUMENT);
    assert(ragtune_open(NULL, 0, NULL, &error) == RAGTUNE_BAD_ARGUMENT);
    assert(ragtune_call(NULL, inputs, 2, &first, 1, &error) == RAGTUNE_BAD_ARGUMENT);
    assert(ragtune_call(bundle, NULL, 2, &first, 1, NULL) == RAGTUNE_BAD_ARGUMENT);
    assert(ragtune_call(bundle, inputs, 2, NULL, 1, &error) == RAGTUNE_BAD_ARGUMENT);
    assert(ragtune_call(bundle, &unnamed, 1, &first, 1, &error) == RAGTUNE_BAD_ARGUMENT);
    assert(ragtune_output_bytes(bundle, inputs, 2, NULL, &bytes, &error) == RAGTUNE_BAD_ARGUMENT);
    assert(ragtune_output_bytes(bundle, inputs, 2, first.name, NULL, &error) == RAGTUNE_BAD_ARGUMENT);
    assert(ragtune_bind(bundle, inputs, 2, NULL, &error) == RAGTUNE_BAD_ARGUMENT);
    assert(ragtune_bind(bundle, twice, 2, &other, &error) == RAGTUNE_BAD_ARGUMENT && !other);
    assert(!strcmp(error.message, "offsets is given twice"));
    assert(!ragtune_device_class(NULL) && !ragtune_threads(NULL));
    ragtune_close(NULL);
}

static void run_round(void) {
    pthread_t callers[CALLERS];
    assert(!ragtune_open(NULL, 2, &bundle, NULL));
    assert(!ragtune_output_bytes(bundle, inputs, 2, first.name, &first.bytes, NULL));
    first.data = realloc(first.data, first.bytes);
    assert(!ragtune_call(bundle, inputs, 2, &first, 1, NULL));
    for (int at = 0; at < CALLERS; at++) assert(!pthread_create(&callers[at], NULL, call_again, NULL));
    call_badly();
    for (int at = 0; at < CALLERS; at++) pthread_join(callers[at], NULL);
    ragtune_close(bundle);
}

static int entries(const char *path) {
    int count = 0;
    DIR *folder = opendir(path);
    for (struct dirent *entry; (entry = readdir(folder));) count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

static int mapped_kernels(void) {
    int count = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    for (char line[4096]; fgets(line, sizeof line, maps);) count += strstr(line, "memfd:ragtune") != NULL;
    fclose(maps);
    return count;
}

int main(int count, char **words) {
    assert(count == 2);
    inputs[0] = read_input("input_ids");
    inputs[1] = read_input("offsets");
    int descriptors = entries("/proc/self/fd");
    run_round();
    size_t heap = mallinfo2().uordblks;
    for (int round = 1; round < atoi(words[1]); round++) run_round();
    assert(entries("/proc/self/fd") == descriptors && !mapped_kernels());
    assert(mallinfo2().uordblks < heap + 100000); /* malloc keeps some freed blocks for itself */
    /* A thread is still listed for a moment after it is joined. */
    for (int waited = 0; entries("/proc/self/task") > 1; waited++) assert(waited < 5000 && !usleep(1000));

    FILE *file = fopen("vectors", "wb");
    assert(fwrite(first.data, 1, first.bytes, file) == first.bytes && !fclose(file));
    free(first.data);
    return 0;
}
