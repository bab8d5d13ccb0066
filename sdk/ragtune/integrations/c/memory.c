#include "memory.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

#define HUGE_PAGE (2 << 20)

/* A large block asks for huge pages, without which a gather misses the TLB on most rows. */
int allocate(int64_t bytes, Block *block, ragtune_error *error) {
    *block = (Block){0};
    if (0 <= bytes && bytes < HUGE_PAGE) {
        block->data = aligned_alloc(CACHE_LINE, (bytes / CACHE_LINE + 1) * CACHE_LINE);
    } else if (0 <= bytes && bytes < INT64_MAX - HUGE_PAGE) {
        char *pages = mmap(NULL, bytes + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (pages != MAP_FAILED) {
            block->mapping = pages;
            block->data = pages + -(uintptr_t)pages % HUGE_PAGE;
            madvise(block->data, bytes - bytes % HUGE_PAGE, MADV_HUGEPAGE);
        }
    }
    if (!block->data)
        return fail(error, RAGTUNE_OUT_OF_MEMORY,
                    "this needs %" PRIu64 " bytes at once, which is more memory than there is", (uint64_t)bytes);
    block->bytes = bytes;
    return RAGTUNE_OK;
}

void release(Block *block) {
    if (block->mapping)
        munmap(block->mapping, block->bytes + HUGE_PAGE);
    else
        free(block->data);
    *block = (Block){0};
}

int out_of_memory(ragtune_error *error) { return fail(error, RAGTUNE_OUT_OF_MEMORY, "there is no memory left"); }

static void discard(Block *block) {
    if (block) release(block);
    free(block);
}

Block *take_block(Scratch *scratch) {
    for (int at = 0; at < IDLE_BLOCKS; at++) {
        Block *block = atomic_exchange(&scratch->idle[at], NULL);
        if (block) return block;
    }
    return calloc(1, sizeof(Block));
}

void return_block(Scratch *scratch, Block *block) {
    for (int at = 0; at < IDLE_BLOCKS; at++) {
        Block *empty = NULL;
        if (atomic_compare_exchange_strong(&scratch->idle[at], &empty, block)) return;
    }
    discard(block);
}

void release_scratch(Scratch *scratch) {
    for (int at = 0; at < IDLE_BLOCKS; at++) discard(scratch->idle[at]);
}
