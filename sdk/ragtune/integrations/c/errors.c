#include "errors.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void write_from(ragtune_error *error, size_t start, const char *format, va_list values) {
    if (error) vsnprintf(error->message + start, sizeof error->message - start, format, values);
}

int fail(ragtune_error *error, int status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    write_from(error, 0, format, values);
    va_end(values);
    return status;
}

void explain(ragtune_error *error, const char *format, ...) {
    va_list values;
    va_start(values, format);
    write_from(error, error ? strlen(error->message) : 0, format, values);
    va_end(values);
}

int fail_with_errno(ragtune_error *error, int status, const char *format, ...) {
    int cause = errno;
    va_list values;
    va_start(values, format);
    write_from(error, 0, format, values);
    va_end(values);
    errno = cause;
    explain(error, ": %m");
    return status;
}
