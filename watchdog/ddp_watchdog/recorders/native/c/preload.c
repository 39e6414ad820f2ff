/* The library that every process of a watched command loads.
 *
 * It links to no MPI, and passes each call on unchanged. Only in a process that starts the MPI
 * for which the recorder was built does it load the recorder, which then makes the calls.
 *
 * It has each function under its profiling name too, which is the one that most Fortran bindings
 * call. A call that passes by under both names is recorded once, since the second is an inner one.
 */
#include "call.h"
#include "settings.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define STARTING_FUNCTIONS 2

/* Libraries that Python has loaded do not see each other, so each may have its own MPI. */
struct object {
    struct caller caller;
    uintptr_t start, end;
    bool is_mpi;
    mpi_function next[2][FUNCTIONS]; /* by the plain name, and by the profiling name */
    struct object *older;
};

extern const char *const profiling_names[];
static const char *const rank_variables[] = {RANK_VARIABLES, NULL};
static const char *const recorders_libraries[] = {RECORDERS_LIBRARIES, NULL};

static struct object *objects;
static const struct recorder *recorder;
static __thread __attribute__((tls_model("initial-exec"))) bool inside_mpi;

static bool holds(const struct object *object, uintptr_t address) {
    return object->start <= address && address < object->end;
}

static int find_extent(struct dl_phdr_info *info, size_t size, void *wanted) {
    struct object *object = wanted;
    uintptr_t start = UINTPTR_MAX, end = 0;
    for (int i = 0; i < info->dlpi_phnum; i++) {
        if (info->dlpi_phdr[i].p_type != PT_LOAD) continue;
        uintptr_t low = info->dlpi_addr + info->dlpi_phdr[i].p_vaddr;
        if (low < start) start = low;
        end = low + info->dlpi_phdr[i].p_memsz;
    }
    if (object->start < start || object->start >= end) return 0;
    object->start = start, object->end = end;
    object->caller.path = info->dlpi_name, object->caller.bias = info->dlpi_addr;
    return 1;
}

struct nth { int skip; const char *path; };

static int find_nth(struct dl_phdr_info *info, size_t size, void *wanted) {
    struct nth *nth = wanted;
    nth->path = info->dlpi_name;
    return nth->skip-- == 0;
}

/* Looks a symbol up in a loaded library and its dependencies. If it is found, the library is kept
 * loaded, so that the address stays valid. */
static void *symbol_of(const char *path, const char *name) {
    if (!*path || !strcmp(path, PRELOAD_PATH)) return NULL;
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    void *symbol = library ? dlsym(library, name) : NULL;
    if (library && !symbol) dlclose(library);
    return symbol;
}

/* Returns the function that the library at that path would have called without us. */
static void *resolve(const char *path, const char *name) {
    void *symbol = dlsym(RTLD_NEXT, name);
    if (!symbol) symbol = symbol_of(path, name);
    /* After a tail call, the return address is in some other library. */
    for (int i = 0; !symbol; i++) {
        struct nth nth = {i, NULL};
        if (!dl_iterate_phdr(find_nth, &nth)) break;
        symbol = symbol_of(nth.path, name);
    }
    dlerror(); /* clear our error, or the program would find it */
    return symbol;
}

static bool defines(const struct object *object, const char *name) {
    void *library = *object->caller.path ? dlopen(object->caller.path, RTLD_LAZY | RTLD_NOLOAD) : 0;
    bool found = library && holds(object, (uintptr_t)dlsym(library, name));
    if (library) dlclose(library);
    dlerror();
    return found;
}

static struct object *object_at(uintptr_t address) {
    static struct object unknown = {.caller.path = ""};
    struct object *object = __atomic_load_n(&objects, __ATOMIC_ACQUIRE);
    for (; object; object = object->older)
        if (holds(object, address)) return object;
    if (!(object = calloc(1, sizeof *object))) return &unknown;
    object->start = address, object->end = address + 1, object->caller.path = "";
    dl_iterate_phdr(find_extent, object);
    const char *path = strdup(object->caller.path);
    object->caller.path = path = path ? path : "";
    object->caller.is_mpi4py = strstr(path, "/mpi4py/");
    object->is_mpi = holds(object, (uintptr_t)resolve(path, "PMPI_Init"));
    object->is_mpi |= is_plug_in_of_mpi(path);
    object->caller.is_binding = is_named_as_mpi(path);
    object->caller.is_tool = defines(object, "MPI_Finalize");
    object->older = __atomic_load_n(&objects, __ATOMIC_ACQUIRE);
    while (!__atomic_compare_exchange_n(&objects, &object->older, object, false, __ATOMIC_RELEASE,
                                        __ATOMIC_ACQUIRE)) {}
    return object;
}

static struct caller *caller_at(uintptr_t address) { return &object_at(address)->caller; }

/* The launcher's variable that gives this process its rank. */
static const char *rank_variable(void) {
    for (const char *const *name = rank_variables; *name; name++)
        if (getenv(*name)) return *name;
    return NULL;
}

/* Libraries with the same soname have the same ABI, even if their versions differ. */
static bool load_recorder(void *pmpi_init) {
    for (const char *const *name = recorders_libraries; *name && !recorder; name++) {
        if (symbol_of(*name, "PMPI_Init") != pmpi_init) continue;
        void *library = dlopen(RECORDER_PATH, RTLD_NOW | RTLD_LOCAL);
        recorder = library ? dlsym(library, "ddp_recorder") : NULL;
    }
    dlerror();
    return recorder;
}

/* Loads the recorder, or warns that it does not fit. Returns false if there is no real MPI. */
static bool prepare(const struct object *object) {
    /* A stand-in for MPI, as serial builds of some solvers have, lacks the profiling names. */
    void *pmpi_init = resolve(object->caller.path, "PMPI_Init");
    const char *variable = rank_variable();
    Dl_info found;
    if (!pmpi_init || !variable || load_recorder(pmpi_init)) return pmpi_init;
    if (!strcmp(getenv(variable), "0") && dladdr(pmpi_init, &found))
        fprintf(stderr,
                "ddp: warning: MPI calls from compiled code are not watched: the program uses %s, "
                "and the recorder that %s built does not fit it. Set MPICC to the mpicc of the "
                "program's MPI.\n", found.dli_fname, COMPILER);
    return true;
}

static int pass_on(struct call *call) {
    struct object *object = object_at(call->return_address);
    const char *name = profiling_names[call->function] + !call->by_profiling_name;
    mpi_function *next = &object->next[call->by_profiling_name][call->function];
    if (!(call->next = *next)) call->next = *next = resolve(object->caller.path, name);
    if (!call->next) {
        fprintf(stderr, "ddp: the program called %s, which its MPI library lacks.\n", name);
        return 1;
    }
    static bool has_prepared; /* a profiler passes the same call on under its other name */
    if (call->function < STARTING_FUNCTIONS && !recorder && !has_prepared)
        has_prepared = prepare(object);
    if (!recorder) return forward(call);
    bool was_inside = inside_mpi;
    call->caller = &object->caller, call->inner = was_inside || object->is_mpi;
    inside_mpi = true;
    int result = recorder->record(call);
    inside_mpi = was_inside;
    return result;
}

#define PASS_ON(index, by_profiling_name, ...)                                                     \
    struct call call = {{__VA_ARGS__}, index, by_profiling_name, .caller_at = caller_at,           \
                        .return_address = (uintptr_t)__builtin_return_address(0)};                 \
    return pass_on(&call)

#include "entry_points.h"

/* For the Python recorder, which shares its journal with this one. */
EXPORTED const char *ddp_loaded_recorder(void) { return recorder ? RECORDER_PATH : NULL; }

static bool program_imports_mpi_init(void) {
    struct link_map *program = NULL;
    void *handle = dlopen(NULL, RTLD_LAZY);
    if (!handle || dlinfo(handle, RTLD_DI_LINKMAP, &program)) return false;
    struct names names = names_of(program->l_ld, program->l_addr);
    static const char *const starting[] = {"MPI_Init", "MPI_Init_thread", "mpi_init_",
        "mpi_init_thread_", "mpi_init_f08_", "mpi_init_thread_f08_", NULL};
    for (const char *const *name = starting; *name; name++)
        if (has_name(names, *name)) return true;
    return false;
}

static bool parent_has(const char *variable) {
    char path[64], *entry = NULL;
    size_t size = 0, length = strlen(variable);
    bool found = false;
    snprintf(path, sizeof path, "/proc/%d/environ", (int)getppid());
    FILE *file = fopen(path, "re");
    while (file && !found && getdelim(&entry, &size, '\0', file) > 0)
        found = !strncmp(entry, variable, length) && entry[length] == '=';
    if (file) fclose(file);
    free(entry);
    return found;
}

static void at_exit(int status, void *unused) {
    if (recorder) recorder->at_exit(status, inside_mpi);
}

__attribute__((constructor)) static void at_load(void) {
    const char *variable = rank_variable();
    if (!variable) return;
    /* Registered this early, the handler runs after every destructor that may call MPI_Finalize. */
    on_exit(at_exit, NULL);
    /* A rank can hang before MPI_Init. But only the launcher's own child is sure to be a rank:
     * any other may be a tool that a rank or a wrapper script runs. */
    if (!program_imports_mpi_init() || parent_has(variable)) return;
    void *pmpi_init = dlsym(RTLD_NEXT, "PMPI_Init");
    if (pmpi_init && load_recorder(pmpi_init)) recorder->register_early();
    dlerror();
}
