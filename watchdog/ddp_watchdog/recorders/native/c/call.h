/* What the preloaded library hands to the recorder. Nothing here depends on an MPI's types. */
#pragma once
#define _GNU_SOURCE
#include <link.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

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
    uintptr_t bias; /* an address in memory minus the same address in the file */
    bool is_mpi4py;
    bool is_binding; /* it is part of MPI, and makes calls for another language */
    bool is_tool;    /* it is a profiler, with functions of MPI's names */
    int site; /* its number in the journal, once it has one */
};

struct call {
    word arguments[MOST_ARGUMENTS];
    int function;
    bool by_profiling_name;
    bool inner; /* MPI made it, or code that MPI called back */
    mpi_function next;
    struct caller *caller;
    uintptr_t return_address;
    int64_t python_caller; /* for a call of mpi4py's, the CALLER word of the thread's log */
    struct caller *(*caller_at)(uintptr_t address);
};

/* Whether the file is one of MPI's libraries, which all MPIs name alike. */
static inline bool is_named_as_mpi(const char *path) {
    return !strncmp(basename(path), "libmpi", strlen("libmpi"));
}

/* Open MPI loads its parts as libraries of their own. */
static inline bool is_plug_in_of_mpi(const char *path) {
    return !strncmp(basename(path), "mca_", strlen("mca_")) || strstr(path, "/libmca_");
}

/* The names that a loaded object imports and exports. A zero byte follows each. */
struct names { const char *text; size_t size; };

static inline struct names names_of(const ElfW(Dyn) *entry, uintptr_t bias) {
    uintptr_t start = 0, size = 0;
    for (; entry && entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag == DT_STRTAB) start = entry->d_un.d_ptr;
        if (entry->d_tag == DT_STRSZ) size = entry->d_un.d_val;
    }
    if (start < bias) start += bias; /* not every loader relocates it */
    return (struct names){(const char *)start, size};
}

/* Also matches the end of a longer name, since the linker stores such a pair only once. */
static inline bool has_name(struct names names, const char *name) {
    return memmem(names.text, names.size, name, strlen(name) + 1);
}

/* Makes the real call. It passes every word, since a function ignores any beyond its parameters. */
static inline int forward(const struct call *call) {
    const word *a = call->arguments;
    return call->next(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11],
                      a[12]);
}

/* The recorder's entry points, which it exports as `ddp_recorder`. */
struct recorder {
    void (*register_early)(void);
    int (*record)(struct call *);
    void (*at_exit)(int status, bool inside_mpi);
};
