/* Records how the rank ends, in the files that ddp_watchdog/journal/exit_record.py reads.
 *
 * A frame is the path of a program or library and an address in it. The report finds its name.
 */
#include "recorder.h"
#include "settings.h"

#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <link.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#define MOST_FRAMES 64
#define SIGNAL_STACK_BYTES (256 * 1024)

static struct sigaction previous[NSIG];
/* The handlers that replaced ours, and that we wrapped in turn. Each may call our first handler, so
 * that one must not call it back. */
static struct sigaction replacing[NSIG];
static bool replaced[NSIG];
static char program[4096];
static volatile sig_atomic_t told_to_stop;

/* Prints without allocating, unlike dprintf, since the heap may be what has failed. */
__attribute__((format(printf, 2, 3))) static void print(int file, const char *format, ...) {
    char text[4400];
    va_list values;
    va_start(values, format);
    int length = vsnprintf(text, sizeof text, format, values);
    va_end(values);
    if (length > 0 && length < (int)sizeof text && write(file, text, length)) {}
}

/* Returns the address at which a signal struck. Every other frame holds a return address. */
static void *interrupted_at(const ucontext_t *context) {
#if defined(__x86_64__)
    return context ? (void *)context->uc_mcontext.gregs[REG_RIP] : NULL;
#elif defined(__aarch64__)
    return context ? (void *)context->uc_mcontext.pc : NULL;
#else
    return NULL;
#endif
}

static void print_stack(int file, const ucontext_t *context, bool as_json) {
    void *addresses[MOST_FRAMES];
    int count = backtrace(addresses, MOST_FRAMES), first = 0, printed = 0;
    for (int i = 0; i < count; i++)
        if (addresses[i] == interrupted_at(context)) first = i;
    for (int i = first; i < count; i++) {
        char path[4096];
        char *address = (char *)addresses[i] - (addresses[i] != interrupted_at(context));
        Dl_info info;
        struct link_map *object;
        if (!dladdr1(address, &info, (void **)&object, RTLD_DL_LINKMAP)) continue;
        const char *name = *object->l_name ? object_path(path, object->l_name) : program;
        uintptr_t offset = (uintptr_t)address - object->l_addr;
        if (as_json)
            print(file, "%s{\"file\": \"%s\", \"line\": 0, \"function\": \"0x%lx\"}",
                  printed++ ? ", " : "", name, offset);
        else
            print(file, "  File \"%s\", line 0 in 0x%lx\n", name, offset);
    }
}

static void write_failure(const char *extension, const char *kind, const char *message,
                          const ucontext_t *context) {
    char path[4096], aside[4096];
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int file = open(rank_file(aside, "aside"), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (file < 0) return;
    print(file, "{\"kind\": \"%s\", \"message\": \"%s\", \"at\": %ld.%09ld, \"stack\": [", kind,
          message, (long)now.tv_sec, now.tv_nsec);
    print_stack(file, context, true);
    print(file, "]}\n");
    close(file);
    rename(aside, rank_file(path, extension));
}

void record_failure(const char *extension, const char *kind, const char *message) {
    write_failure(extension, kind, message, NULL);
}

/* Appends the stack to one of the rank's files, in the format of Python's faulthandler. */
static void dump(const char *extension, const char *heading, const ucontext_t *context) {
    char path[4096];
    int file = open(rank_file(path, extension), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (file < 0) return;
    print(file, "%s\nStack (most recent call first):\n", heading);
    print_stack(file, context, false);
    close(file);
}

/* Does what would have happened without our handler. */
static void chain(struct sigaction action, int number, siginfo_t *info, void *context) {
    if (action.sa_handler == SIG_DFL || action.sa_flags & SA_RESETHAND) signal(number, SIG_DFL);
    if (action.sa_handler == SIG_DFL) raise(number); /* it arrives when the handler returns */
    else if (action.sa_flags & SA_SIGINFO) action.sa_sigaction(number, info, context);
    else action.sa_handler(number);
}

static const char *fatal_name(int number) {
    switch (number) {
    case SIGSEGV: return "Segmentation fault";
    case SIGBUS: return "Bus error";
    case SIGFPE: return "Floating point exception";
    case SIGILL: return "Illegal instruction";
    case SIGABRT: return "Aborted";
    default: return NULL;
    }
}

static void record_and_chain(struct sigaction action, int number, siginfo_t *info, void *context) {
    char path[4096];
    struct sigaction before, now;
    int error = errno;
    sigaction(number, NULL, &before);
    if (records_its_end()) dump("fatal_dump", fatal_name(number), context);
    chain(action, number, info, context);
    /* Some runtimes use these signals in the course of their work, and carry on. */
    sigaction(number, NULL, &now);
    if (now.sa_handler == before.sa_handler && now.sa_handler != SIG_DFL && number != SIGABRT)
        if (records_its_end() && truncate(rank_file(path, "fatal_dump"), 0)) {}
    errno = error;
}

static void on_fatal_signal(int number, siginfo_t *info, void *context) {
    record_and_chain(previous[number], number, info, context);
}

static void on_replaced_signal(int number, siginfo_t *info, void *context) {
    record_and_chain(replacing[number], number, info, context);
}

static void on_stop_signal(int number, siginfo_t *info, void *context) {
    int error = errno;
    told_to_stop = true;
    if (records_its_end() && number == SIGTERM) dump("sigterm_dump", "Terminated", context);
    if (records_its_end() && number == SIGINT && previous[number].sa_handler == SIG_DFL)
        write_failure("exception", "interrupt", "SIGINT", context);
    chain(previous[number], number, info, context);
    errno = error;
}

/* Dumps the main thread's stack. The monitor asks for this where no unwinder can read it. */
static void on_dump_signal(int number, siginfo_t *info, void *context) {
    int error = errno;
    if (syscall(SYS_gettid) != getpid()) syscall(SYS_tgkill, getpid(), getpid(), number);
    else if (records_its_end()) dump("requested_dump", "Requested", context);
    errno = error;
}

static void handle(int number, void (*handler)(int, siginfo_t *, void *)) {
    struct sigaction before, action = {.sa_sigaction = handler};
    sigaction(number, NULL, &before);
    if (before.sa_sigaction == handler || before.sa_handler == SIG_IGN) return;
    bool restarts = before.sa_handler == SIG_DFL || before.sa_flags & SA_RESTART;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | (restarts ? SA_RESTART : 0);
    action.sa_mask = before.sa_mask;
    (handler == on_replaced_signal ? replacing : previous)[number] = before;
    sigaction(number, &action, NULL);
}

void record_stop_signals(void) {
    void *unused;
    backtrace(&unused, 1); /* its first call loads a library, which a handler must not do */
    object_path(program, "");
    handle(SIGTERM, on_stop_signal);
    handle(SIGINT, on_stop_signal);
    handle(DUMP_SIGNAL, on_dump_signal);
}

void record_fatal_signals(void) {
    stack_t stack; /* a handler for an overflow of the stack needs one of its own */
    if (!sigaltstack(NULL, &stack) && stack.ss_flags & SS_DISABLE) {
        stack = (stack_t){.ss_sp = malloc(SIGNAL_STACK_BYTES), .ss_size = SIGNAL_STACK_BYTES};
        if (stack.ss_sp) sigaltstack(&stack, NULL);
    }
    for (int number = 1; number < SIGRTMIN; number++) {
        struct sigaction now;
        if (!fatal_name(number) || sigaction(number, NULL, &now)) continue;
        if (!replaced[number]) handle(number, on_fatal_signal);
        /* gfortran's runtime installs a plain handler at start-up, which we wrap. A handler with
         * SA_SIGINFO may belong to a runtime that needs the signal, so it is left alone. */
        else if (!(now.sa_flags & SA_SIGINFO)) handle(number, on_replaced_signal);
    }
}

/* Removes our handlers before MPI_Init, which installs its own only where it finds none. */
void restore_fatal_signals(void) {
    struct sigaction now;
    for (int number = 1; number < SIGRTMIN; number++) {
        if (!fatal_name(number) || sigaction(number, NULL, &now)) continue;
        replaced[number] = now.sa_sigaction != on_fatal_signal;
        if (!replaced[number]) sigaction(number, &previous[number], NULL);
    }
}

/* Whether this exit answers SIGTERM or SIGINT. It may come from a handler that has replaced ours,
 * which shows in the blocked signals or in the status. */
bool was_told_to_stop(int status) {
    char path[4096];
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    bool told = told_to_stop || sigismember(&blocked, SIGTERM) != sigismember(&blocked, SIGINT);
    told |= status == 128 + SIGTERM || status == 128 + SIGINT;
    if (told && access(rank_file(path, "sigterm_dump"), F_OK)) dump("sigterm_dump", "Told", NULL);
    return told;
}
