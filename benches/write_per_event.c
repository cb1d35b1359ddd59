/* The baseline recorder: one ready-made line and one `write` for each event, with no stack. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

static int (*real_alloc)(unsigned long long *, size_t);
static int (*real_free)(unsigned long long);
static int file;

__attribute__((constructor)) static void start(void) {
    real_alloc = dlsym(RTLD_NEXT, "cuMemAlloc_v2");
    real_free = dlsym(RTLD_NEXT, "cuMemFree_v2");
    file = open("events.jsonl", O_WRONLY | O_CREAT | O_TRUNC | O_APPEND, 0600);
}

static int record(int status) {
    static const char line[] = "{\"ev\":\"alloc\",\"address\":1099511627776,\"bytes\":4096}\n";
    if (write(file, line, sizeof line - 1) < 0) abort();
    return status;
}

int cuMemAlloc_v2(unsigned long long *address, size_t bytes) {
    return record(real_alloc(address, bytes));
}

int cuMemFree_v2(unsigned long long address) { return record(real_free(address)); }
