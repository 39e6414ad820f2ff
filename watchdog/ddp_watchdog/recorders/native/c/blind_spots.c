/* Looks for a blind spot: a sign that some of the rank's calls bypass the recorder. The journal
 * then proves nothing, so the job gets warnings and is never ended. */
#include "recorder.h"
#include "settings.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

bool has_blind_spot;

static const char *const missing_functions[] = {MISSING_FUNCTIONS, NULL};
static char noted_reason[REASON_BYTES];

/* What the names of the loaded objects show. */
struct survey {
    char *reason;
    struct names mpi; /* the symbols of MPI's own library */
    bool uses_fortran;
    const char *bypassing_binding;
};

/* Whether the symbol names that function, in C or in Fortran. Both come without "MPI_". */
static bool is_function(const char *symbol, const char *function) {
    size_t length = strlen(function);
    if (strncasecmp(symbol, function, length)) return false;
    symbol += length;
    return !*symbol || !strcmp(symbol, "_") || !strncmp(symbol, "_f08", strlen("_f08"));
}

/* Checks one symbol of the program, or of a library other than MPI's, for a blind spot. */
static void check_symbol(struct survey *survey, const char *file, const char *symbol) {
    const char *name = symbol + (*symbol == 'P' || *symbol == 'p');
    if (strncasecmp(name, "mpi_", strlen("mpi_"))) return;
    survey->uses_fortran |= *name == 'm' && name[strlen(name) - 1] == '_';
    name += strlen("mpi_");
    if (is_function(name, "Session_init"))
        snprintf(survey->reason, REASON_BYTES, "%s uses MPI sessions", file);
    for (const char *const *missing = missing_functions; *missing; missing++)
        if (is_function(name, *missing + strlen("MPI_")) && has_name(survey->mpi, *missing))
            snprintf(survey->reason, REASON_BYTES, "%s uses %s, which the MPI of %s lacks. Set "
                     "MPICC to the mpicc of the program's MPI", file, *missing, COMPILER);
}

static int survey_object(struct dl_phdr_info *info, size_t size, void *given) {
    struct survey *survey = given;
    const char *path = info->dlpi_name;
    struct names names = {"", 0};
    for (int i = 0; i < info->dlpi_phnum; i++)
        if (info->dlpi_phdr[i].p_type == PT_DYNAMIC)
            names = names_of((void *)(info->dlpi_addr + info->dlpi_phdr[i].p_vaddr),
                             info->dlpi_addr);
    if (is_named_as_mpi(path)) {
        /* A binding passes through us only if it asks the loader for the functions in C. */
        bool asks = names.text != survey->mpi.text && has_name(names, "MPI_Barrier");
        if (!asks && has_name(names, "pmpi_barrier_")) survey->bypassing_binding = basename(path);
    } else if (!is_plug_in_of_mpi(path) && !strstr(path, "/mpi4py/")) {
        for (const char *at = names.text; at < names.text + names.size; at += strlen(at) + 1)
            check_symbol(survey, *path ? basename(path) : "the program", at);
    }
    return *survey->reason;
}

static struct names names_of_mpi(void) {
    Dl_info unused;
    struct link_map *mpi = NULL;
    dladdr1((void *)PMPI_Get_library_version, &unused, (void **)&mpi, RTLD_DL_LINKMAP);
    return mpi ? names_of(mpi->l_ld, mpi->l_addr) : (struct names){"", 0};
}

/* mpi4py may call any function of its MPI, which may be newer than the one we were built for. */
EXPORTED bool ddp_can_record_mpi4py(void) {
    struct names mpi = names_of_mpi();
    for (const char *const *missing = missing_functions; *missing; missing++)
        if (has_name(mpi, *missing)) return false;
    return has_seen_mpi4py && mpi.size;
}

bool find_blind_spot(char reason[static REASON_BYTES]) {
    struct survey survey = {reason, names_of_mpi()};
    *reason = '\0';
    if (!dl_iterate_phdr(survey_object, &survey) && survey.uses_fortran && survey.bypassing_binding)
        snprintf(reason, REASON_BYTES, "%s hands Fortran's calls straight to MPI",
                 survey.bypassing_binding);
    return *reason;
}

/* Called when recording begins. Acts on a blind spot that was noted earlier, or looks for one. */
void admit_blind_spot(void) {
    if (!has_blind_spot) return look_for_blind_spot();
    for (int index = 0; index < journal[CHANNELS_USED]; index++)
        channel_at(index)->trusted_until = 0;
    free(run_task("never-end", journal_folder, noted_reason));
}

void note_blind_spot(const char *reason) {
    if (__atomic_exchange_n(&has_blind_spot, true, __ATOMIC_RELAXED)) return;
    snprintf(noted_reason, sizeof noted_reason, "%s", reason);
    if (recording) admit_blind_spot();
}

EXPORTED void ddp_note_blind_spot(const char *reason) { note_blind_spot(reason); }

void look_for_blind_spot(void) {
    char reason[REASON_BYTES];
    if (!has_blind_spot && find_blind_spot(reason)) note_blind_spot(reason);
}
