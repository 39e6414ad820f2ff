/* Registers the process as a rank, and handles its start and end. tasks.py does most of the
 * work. */
#include "recorder.h"
#include "settings.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define TICK_US 20000
#define FOLLOW_TICKS 250 /* for the sentinel to start */
#define REPORT_TICKS 200 /* for a verdict on a rank that leaves early */
#define MOST_RESTARTS 3

bool shared_with_python;

static bool has_tried, has_started, has_left;
static pid_t registered_pid;
static int launch_rank, launch_size, local_size, startup_channel;

bool records_its_end(void) { return registered_pid == getpid() && !shared_with_python; }

static const char *folder_file(char path[static 4096], const char *name) {
    snprintf(path, 4096, "%s/%s", journal_folder, name);
    return path;
}

/* Runs a task of tasks.py. Returns its output for the caller to free, or NULL if it failed. */
char *run_task(const char *command, const char *argument, const char *other) {
    char pid[16], *output = NULL;
    int ends[2];
    pid_t child;
    size_t size = 0;
    posix_spawn_file_actions_t actions;
    if (pipe2(ends, O_CLOEXEC)) return NULL;
    snprintf(pid, sizeof pid, "%d", (int)getpid());
    const char *words[] = {TASKS_COMMAND, command, pid, argument, other, NULL};
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], 1);
    posix_spawn_file_actions_addopen(&actions, 0, "/dev/null", O_RDONLY, 0);
    int error = posix_spawn(&child, words[0], &actions, NULL, (char **)words, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    FILE *collected = error ? NULL : open_memstream(&output, &size);
    for (char part[512]; collected;) {
        ssize_t count = read(ends[0], part, sizeof part);
        if (count > 0) fwrite(part, 1, count, collected);
        else if (!count || errno != EINTR) break;
    }
    if (collected) fclose(collected);
    close(ends[0]);
    while (!error && waitpid(child, NULL, 0) < 0 && errno == EINTR) {}
    if (error)
        fprintf(stderr, "ddp: warning: a rank is not watched: %s did not start on its host (%s).\n",
                words[0], strerror(error));
    return output;
}

static bool map_journal(const char *folder) {
    char path[4096];
    struct stat status;
    snprintf(journal_folder, 2048, "%s", folder);
    int file = open(rank_file(path, "journal"), O_RDWR | O_CLOEXEC);
    void *memory = MAP_FAILED;
    if (file >= 0 && !fstat(file, &status))
        memory = mmap(NULL, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (file >= 0) close(file);
    if (memory != MAP_FAILED) journal = memory;
    return memory != MAP_FAILED;
}

static bool python_has_a_journal(void) {
    char name[32], *line = NULL;
    size_t size = 0;
    bool found = false;
    snprintf(name, sizeof name, "/%d.journal", (int)getpid());
    FILE *maps = fopen("/proc/self/maps", "re");
    while (maps && !found && getline(&line, &size, maps) > 0) found = strstr(line, name);
    if (maps) fclose(maps);
    free(line);
    return found;
}

static void stop_recording(void) { recording = false; }

/* Removes the rank's files, so that the monitor no longer sees it. */
static void withdraw(void) {
    char path[4096];
    unlink(rank_file(path, "identity"));
    unlink(rank_file(path, "journal"));
    recording = false, registered_pid = 0;
}

/* Starts a new monitor whenever the folder's lock is free, which means that the last has died. */
static void *keep_a_monitor(void *unused) {
    char path[4096];
    for (int restarts = 0; restarts < MOST_RESTARTS;) {
        sleep(1);
        if (!records_its_end() || has_left) break;
        int lock = open(folder_file(path, "monitor.lock"), O_RDWR | O_CLOEXEC);
        bool is_free = lock >= 0 && !flock(lock, LOCK_EX | LOCK_NB);
        if (lock >= 0) close(lock);
        if (is_free) free(run_task("monitor", journal_folder, NULL)), restarts++;
    }
    return NULL;
}

static void start_keeping_a_monitor(void) {
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all); /* signals are for the program's own threads */
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (!pthread_create(&thread, NULL, keep_a_monitor, NULL)) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Under Yama, a process can be traced only by its ancestors and by one process that it names. MPI
 * names one as it starts, and the last call wins, so ours must come first or it would undo
 * MPI's. */
static void let_the_sentinel_read_us(pid_t sentinel) {
    char reason[REASON_BYTES];
    int has_mpi_started = true;
    PMPI_Initialized(&has_mpi_started);
    /* A session starts MPI too, and PMPI_Initialized does not say so. */
    if (sentinel && !has_mpi_started && !find_blind_spot(reason))
        prctl(PR_SET_PTRACER, (unsigned long)sentinel, 0, 0, 0);
}

static void register_rank(void) {
    static char library[MPI_MAX_LIBRARY_VERSION_STRING + 8192];
    int length, sentinel;
    if (has_tried || python_has_a_journal()) return;
    has_tried = true;
    PMPI_Get_library_version(library, &length);
    char *output = run_task("register", library, NULL), *rest = output, *line = strsep(&rest, "\n");
    if (rest &&
        sscanf(line, "%d %d %d %d", &launch_rank, &launch_size, &local_size, &sentinel) == 4 &&
        map_journal(strsep(&rest, "\n"))) {
        while ((line = strsep(&rest, "=")) && rest) setenv(line, strsep(&rest, "\n"), true);
        registered_pid = getpid();
        startup_channel = open_channel("startup", 0);
        let_the_sentinel_read_us(sentinel);
        pthread_atfork(NULL, NULL, stop_recording);
        record_stop_signals();
        record_fatal_signals();
    }
    free(output);
}

/* Registers before MPI_Init, unless that call might bypass us: the rank would then look hung. */
void register_early(void) {
    char reason[REASON_BYTES];
    if (!find_blind_spot(reason)) register_rank();
}

/* MPI_Init waits for every rank, so one that has no journal by now is not watched. */
static void check_the_neighbours(void) {
    char path[4096];
    glob_t found;
    if (glob(folder_file(path, "*.identity"), GLOB_NOSORT, NULL, &found)) return;
    if (found.gl_pathc < (size_t)local_size) free(run_task("neighbours", journal_folder, NULL));
    globfree(&found);
}

/* Whether MPI's world is the one that the launcher's variables describe. */
static bool is_the_launched_job(void) {
    int rank, size;
    MPI_Comm parent;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    PMPI_Comm_size(MPI_COMM_WORLD, &size);
    PMPI_Comm_get_parent(&parent);
    if (launch_rank == 0 && size != launch_size)
        fprintf(stderr, "ddp: warning: the job is not watched: the launcher started %d ranks, but "
                "MPI's world has %d. Use the program's own mpirun, or give srun --mpi.\n",
                launch_size, size);
    return rank == launch_rank && size == launch_size && parent == MPI_COMM_NULL;
}

HANDLER(init) {
    char path[4096], started[4096];
    register_rank();
    if (!records_its_end() || has_started) return forward(call);
    struct entry entry = unmatched_entry("init", KIND_CHECKED);
    entry.channel = startup_channel, entry.seq = channel_at(startup_channel)->entered = 1;
    restore_fatal_signals();
    begin(&entry, call);
    int result = forward(call), level;
    record_fatal_signals();
    complete(startup_channel, 1);
    end();
    if (result != MPI_SUCCESS) return result;
    if (!is_the_launched_job()) return withdraw(), result;

    rename(rank_file(started, "started"), rank_file(path, "identity"));
    PMPI_Query_thread(&level);
    journal[ONE_THREAD] = level != MPI_THREAD_MULTIPLE;
    adopt_predefined();
    start_keeping_a_monitor();
    /* A monitor that came after a death could not tell it from the launcher's kills. */
    for (int tick = 0; tick < FOLLOW_TICKS; tick++)
        if (!access(rank_file(path, "followed"), F_OK) || usleep(TICK_US)) break;
    has_started = recording = true;
    admit_blind_spot();
    check_the_neighbours();
    return result;
}

/* Returns how many of this host's ranks have finished. With `adding`, counts this one first. */
static off_t count_finished(bool adding) {
    char path[4096];
    int file = open(folder_file(path, "finished"), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (file < 0) return local_size; /* the report is out, and the folder has gone */
    off_t count = adding && write(file, "", 1) == 1 ? lseek(file, 0, SEEK_CUR)
                                                   : lseek(file, 0, SEEK_END);
    close(file);
    return count;
}

/* Run by the host's last rank: looks for mismatches that MPI let pass, and fails the job on one. */
static void close_the_job(void) {
    fflush(NULL);
    char *output = run_task("close", journal_folder, NULL);
    if (output && !strcmp(output, "failed\n")) _exit(1);
    free(output);
}

/* Delays the exit, at which the launcher would kill the others before their waits are seen. */
static void wait_for_report(bool or_for_the_others) {
    fflush(NULL);
    for (int tick = 0; tick < REPORT_TICKS && !access(journal_folder, F_OK); tick++) {
        if (or_for_the_others && count_finished(false) >= local_size) break;
        usleep(TICK_US);
    }
}

HANDLER(finalize) {
    char path[4096];
    /* A finished rank's counts prove which calls it never made, but only if none bypassed us. */
    if (!has_blind_spot || !records_its_end()) journal[FINALISING] = true;
    if (!records_its_end()) return forward(call);
    has_left = true;
    /* A handler that jumped out of a fatal signal has left its record behind. */
    if (truncate(rank_file(path, "fatal_dump"), 0)) {}
    bool is_last = count_finished(true) == local_size;
    int result = forward(call);
    journal[FINALISING] = true;
    if (is_last) close_the_job();
    return result;
}

HANDLER(abort_job) {
    char text[64];
    snprintf(text, sizeof text, "it called MPI_Abort(%d)", ARGUMENT(int, code));
    record_failure("exception", "exception", text);
    wait_for_report(false);
    return forward(call);
}

/* The job may now wait for processes that we cannot see, so the hang timeout is turned off. */
HANDLER(connect_to_other_job) {
    free(run_task("never-end", journal_folder, NULL));
    return unmatched(call, function);
}

/* Records an exit without MPI_Finalize. One from inside MPI needs no note: its call is open. */
void at_exit(int status, bool inside_mpi) {
    char text[64];
    if (!records_its_end() || has_left || inside_mpi || was_told_to_stop(status)) return;
    has_left = true, status &= 0xFF;
    int finalized = false;
    PMPI_Finalized(&finalized); /* the call may have passed us by */
    snprintf(text, sizeof text, "code %d%s", status, has_started ? " and no MPI_Finalize" : "");
    if (!finalized) record_failure("noted", status ? "exit" : "unfinalised", text);
    journal[FINALISING] = true;
    bool is_last = count_finished(true) == local_size;
    if (!finalized) wait_for_report(local_size == launch_size);
    if (is_last && !access(journal_folder, F_OK)) close_the_job();
}

/* Called by Python's recorder, which then journals mpi4py's calls and the rank's end. Returns
 * whether this recorder writes to the same journal. */
EXPORTED bool ddp_share(const char *folder) {
    if (registered_pid && strcmp(folder, journal_folder)) return withdraw(), false;
    shared_with_python = true;
    if (registered_pid) return recording;
    if (has_tried || !map_journal(folder)) return false;
    pthread_atfork(NULL, NULL, stop_recording);
    adopt_predefined();
    recording = true;
    admit_blind_spot();
    return true;
}
