/* What the preloaded library hands to the recorder. Nothing here depends on an MPI's types. */
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

/* MPI's parameters are integers and pointers, and each is passed in one word. */
typedef uintptr_t word;
_Static_assert(sizeof(word) == 8, "the recorder needs a 64-bit system");

#define MOST_ARGUMENTS 13
typedef int (*mpi_function)(word, word, word, word, word, word, word, word, word, word, word, word,
                            word);

/* A program or a library that calls MPI. */
struct caller {
    const char *path;
    uintptr_t bias; /* an address in memory, less the same address in the file */
    bool is_mpi4py;
    int site; /* its number in the journal, once it has one */
};

struct call {
    word arguments[MOST_ARGUMENTS];
    int function;
    bool inner; /* MPI made it, or code that MPI called back */
    mpi_function next;
    struct caller *caller;
    uintptr_t return_address;
};

/* A function ignores the words beyond its own parameters. */
static inline int forward(const struct call *call) {
    const word *a = call->arguments;
    return call->next(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11],
                      a[12]);
}

/* The recorder's entry points, which it exports as `ddp_recorder`. */
struct recorder {
    void (*enrol)(void);
    int (*record)(struct call *);
    void (*at_exit)(int status, bool inside_mpi);
};
