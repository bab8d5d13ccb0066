/* caller LIBRARY THREADS SEGMENTS OUTPUT INPUT...: run a kernel on files. The output file already has its size. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int count, char **words) {
    int64_t (*run)(int64_t *) = dlsym(dlopen(words[1], RTLD_NOW), "ragtune_run");
    int64_t frame[64] = {atoi(words[2]), atoi(words[3])};
    for (int n = 4; n < count; n++) {
        int file = open(words[n], O_RDWR);
        frame[n + 1] = (int64_t)mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    }
    frame[3] = run(frame);
    frame[2] = (int64_t)malloc(frame[3]);
    return run(frame) != 0;
}
