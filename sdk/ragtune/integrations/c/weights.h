/* Reading a model's parameters. The file is not mapped, since one that is cut off later would then be a crash. */
#pragma once

#include "memory.h"
#include "table.h"

/* Check that it is this model's, and whole. `path` is NULL for the one beside this library. Close `*file` after. */
int open_weights(const char *path, int *file, ragtune_error *error);

/* Widened, as kernels take it. After a failure, release the block too. */
int read_parameter(int file, int value, Block *block, ragtune_error *error);
