#include "libraries.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cpu.h"

static int flags_lacking(const Library *library) {
    int count = 0;
    for (const char *const *flag = library->flags; *flag; flag++) count += !cpu_has(*flag);
    return count;
}

static int refuse_cpu(const Kernel *kernel, ragtune_error *error) {
    const Library *nearest = kernel->libraries;
    for (int at = 1; at < kernel->library_count; at++)
        if (flags_lacking(&kernel->libraries[at]) < flags_lacking(nearest)) nearest = &kernel->libraries[at];
    fail(error, RAGTUNE_UNSUPPORTED_CPU, "the kernels are for %s, and this CPU lacks", nearest->device_class);
    for (const char *const *flag = nearest->flags; *flag; flag++)
        if (!cpu_has(*flag)) explain(error, " %s", *flag);
    return RAGTUNE_UNSUPPORTED_CPU;
}

/* The best rank; then the nearest thread count; then the first. NULL if none runs here. */
static const Library *pick(const Kernel *kernel, const char *cpu, int threads) {
    const Library *best = NULL;
    int best_rank = 0, best_distance = 0;
    for (int at = 0; at < kernel->library_count; at++) {
        const Library *library = &kernel->libraries[at];
        int rank = strcmp(library->cpu_name, cpu) ? library->foreign_rank : library->own_rank;
        int distance = threads ? abs(library->threads - threads) : 0;
        bool is_better = !best || rank < best_rank || (rank == best_rank && distance < best_distance);
        if (is_better && !flags_lacking(library)) {
            best = library;
            best_rank = rank;
            best_distance = distance;
        }
    }
    return best;
}

static int open_through(int file, LoadedKernel *kernel, ragtune_error *error) {
    for (const char *next = kernel->library->start; next < kernel->library->end;) {
        ssize_t written = write(file, next, kernel->library->end - next);
        if (written < 0 && errno != EINTR) return fail_with_errno(error, RAGTUNE_SYSTEM_ERROR, "cannot copy a kernel");
        if (written > 0) next += written;
    }
    struct stat status;
    if (fstat(file, &status)) return fail_with_errno(error, RAGTUNE_SYSTEM_ERROR, "cannot copy a kernel");
    /* The loader takes two libraries with one path for the same, and descriptors' numbers are used again. So the path
     * spells the file's inode, in steps that lead nowhere, just as those of Python's runtime in this process do. */
    char path[192] = "/proc/self/fd/";
    for (int bit = 63 - __builtin_clzll(status.st_ino | 1); bit >= 0; bit--)
        strcat(path, status.st_ino >> bit & 1 ? "./" : "/");
    sprintf(path + strlen(path), "%d", file);
    kernel->handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!kernel->handle) return fail(error, RAGTUNE_SYSTEM_ERROR, "a kernel does not load here: %s", dlerror());
    return RAGTUNE_OK;
}

/* From memory, which works where no folder is both writable and executable. No descriptor stays open. */
static int load(LoadedKernel *kernel, ragtune_error *error) {
    int file = memfd_create("ragtune", MFD_CLOEXEC);
    if (file < 0) return fail_with_errno(error, RAGTUNE_SYSTEM_ERROR, "cannot make a file in memory for a kernel");
    int status = open_through(file, kernel, error);
    close(file);
    if (status) return status;
    kernel->run = find_symbol(kernel, "ragtune_run");
    kernel->pack = find_symbol(kernel, "ragtune_pack");
    kernel->stop = find_symbol(kernel, "ragtune_stop");
    if (!kernel->run || !kernel->pack || !kernel->stop)
        return fail(error, RAGTUNE_SYSTEM_ERROR, "a library is not a ragtune kernel: it lacks the entry points");
    return RAGTUNE_OK;
}

int load_kernels(LoadedKernel *kernels, int threads, ragtune_error *error) {
    char cpu[CPU_NAME_BYTES];
    cpu_name(cpu);
    for (int at = 0; at < table.kernel_count; at++) {
        kernels[at].library = pick(&table.kernels[at], cpu, threads);
        if (!kernels[at].library) return refuse_cpu(&table.kernels[at], error);
        TRY(load(&kernels[at], error));
    }
    return RAGTUNE_OK;
}

void unload_kernels(LoadedKernel *kernels) {
    /* The first one's threads may have worked for the others, so they end before any library goes. */
    for (int at = 0; at < table.kernel_count; at++) {
        if (kernels[at].stop) kernels[at].stop();
        if (kernels[at].handle) dlclose(kernels[at].handle);
    }
}

void *find_symbol(const LoadedKernel *kernel, const char *name) {
    void *symbol = dlsym(kernel->handle, name);
    if (!symbol) dlerror(); /* The program must not take this for an error of its own. */
    return symbol;
}

int enter_with(Block *block, Entry function, int64_t *frame, ragtune_error *error) {
    for (;;) {
        frame[SCRATCH] = (intptr_t)block->data;
        frame[SCRATCH_BYTES] = block->bytes;
        uint64_t needed = function(frame);
        if (!needed) return RAGTUNE_OK;
        if (block->data) needed += needed / 8; /* A batch was longer than any before, and the next may be too. */
        release(block);
        TRY(allocate(needed, block, error));
    }
}

int enter(Scratch *scratch, Entry function, int64_t *frame, ragtune_error *error) {
    Block *block = take_block(scratch);
    if (!block) return out_of_memory(error);
    int status = enter_with(block, function, frame, error);
    return_block(scratch, block);
    return status;
}
