#pragma once

#include "ragtune_bundle.h"

/* Return the status of a step that fails. */
#define TRY(step)                    \
    do {                             \
        int status_ = (step);        \
        if (status_) return status_; \
    } while (0)

/* Write the message, and return `status`. */
__attribute__((format(printf, 3, 4))) int fail(ragtune_error *error, int status, const char *format, ...);

/* Add to the message, as far as there is room. */
__attribute__((format(printf, 2, 3))) void explain(ragtune_error *error, const char *format, ...);

/* As `fail`, with the system's words for `errno` after a colon. */
__attribute__((format(printf, 3, 4))) int fail_with_errno(ragtune_error *error, int status, const char *format, ...);
