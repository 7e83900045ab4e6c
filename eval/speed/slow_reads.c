/* A library for LD_PRELOAD that makes each read of a file under SLOW_FOLDER wait for
 * SLOW_MICROSECONDS, as a network file system would. The program under test is unchanged. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static const char *folder;
static int microseconds;
static long *count; /* It lies in shared memory, so that forked workers add to it. */

__attribute__((constructor)) static void start(void) {
    count = mmap(NULL, sizeof *count, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    microseconds = atoi(getenv("SLOW_MICROSECONDS"));
    folder = getenv("SLOW_FOLDER");
}

long delayed_reads(void) { return *count; }

static void delay(int descriptor) {
    char link[32], path[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (folder && readlink(link, path, sizeof path - 1) > 0 &&
        strncmp(path, folder, strlen(folder)) == 0) {
        __atomic_add_fetch(count, 1, __ATOMIC_RELAXED);
        usleep(microseconds);
    }
}

#define DELAYED(name, parameters, arguments)       \
    ssize_t name parameters {                      \
        static ssize_t(*real) parameters;          \
        if (!real) real = dlsym(RTLD_NEXT, #name); \
        delay(descriptor);                         \
        return real arguments;                     \
    }

DELAYED(read, (int descriptor, void *to, size_t size), (descriptor, to, size))
DELAYED(pread, (int descriptor, void *to, size_t size, off_t at), (descriptor, to, size, at))
DELAYED(pread64, (int descriptor, void *to, size_t size, off64_t at), (descriptor, to, size, at))
