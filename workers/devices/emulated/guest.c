/* Runs under qemu, and does what guest.py asks. A request is three numbers on descriptor 0: a verb and two operands.
 * Each is answered with one number on descriptor 1. A failure is explained on descriptor 2, and ends the program. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { ALLOCATE, FREE, WRITE, READ, LOAD, CALL };

static int64_t need(void *result, const char *otherwise) {
    if (result) return (int64_t)result;
    fprintf(stderr, "%s\n", otherwise ? otherwise : dlerror());
    exit(1);
}

int main(void) {
    for (int64_t request[3]; fread(request, sizeof request, 1, stdin) == 1; fflush(stdout)) {
        void *address = (void *)request[1];
        int64_t number = request[2], answer = 0;
        switch (request[0]) {
        case ALLOCATE: answer = need(aligned_alloc(64, (number + 64) & -64), "the guest is out of memory"); break;
        case FREE: free(address); break;
        case WRITE: answer = fread(address, 1, number, stdin); break;
        case READ: answer = fwrite(address, 1, number, stdout); break;
        case LOAD: /* a library's path, and a function's name */
            answer = need(dlsym((void *)need(dlopen(address, RTLD_NOW), 0), (char *)number), 0);
            break;
        case CALL: answer = ((int64_t(*)(int64_t))address)(number); break;
        }
        fwrite(&answer, sizeof answer, 1, stdout);
    }
    return 0;
}
