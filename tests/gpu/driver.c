// A stand-in for libcuda.so.1, whose functions are in emulation.py, and the checks of memory.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

void *(*find_function)(const char *name);

// NVIDIA's bindings get every other function of the driver through this one.
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    *function = find_function(name);
    if (status) *status = !*function;
    return 0;
}

// Memory that a kernel may use. For each 8 bytes, `writers` has 1 + the thread that wrote them.
typedef struct { uint64_t start, stop; uint32_t *writers; } Region;
static Region regions[64];
static int region_count;
static uint32_t thread;
static _Alignas(32) char elsewhere[32];  // a faulty access goes here
char fault[200];  // the first of a launch

void allow(uint64_t start, uint64_t size) {
    regions[region_count++] = (Region){start, start + size, calloc(size / 8 + 1, sizeof(uint32_t))};
}

static void *refused(const char *what, const char *instruction) {
    if (!*fault) snprintf(fault, sizeof fault, "thread %u, %s: %s", thread - 1, what, instruction);
    return elsewhere;
}

void *inside(uint64_t address, int size, void *start, uint64_t length, const char *instruction) {
    if (address % size) return refused("misaligned", instruction);
    if (address < (uint64_t)start || address + size > (uint64_t)start + length)
        return refused("out of bounds", instruction);
    return (void *)address;
}

// Threads never wait for each other, so none may touch what another has written.
void *in_global(uint64_t address, int size, int writes, const char *instruction) {
    for (Region *region = regions; region < regions + region_count; region++) {
        if (address < region->start || address >= region->stop) continue;
        uint32_t *writer = region->writers + (address - region->start) / 8;
        if (*writer && *writer != thread) return refused("a race", instruction);
        if (writes) *writer = thread;
        return inside(address, size, (void *)region->start, region->stop - region->start, instruction);
    }
    return refused("out of bounds", instruction);
}

// The last thread runs first, so that the kernel cannot rely on the natural order.
void launch(void (*kernel)(void **, uint32_t, uint32_t, uint32_t), void **parameters,
            uint32_t blocks, uint32_t threads) {
    *fault = 0;
    for (thread = blocks * threads; thread && !*fault; thread--)
        kernel(parameters, (thread - 1) / threads, threads, (thread - 1) % threads);
    while (region_count) free(regions[--region_count].writers);
}
