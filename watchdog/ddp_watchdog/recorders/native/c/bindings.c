/* Finds the program's own call behind one that MPI's binding for Fortran or C++ has made.
 *
 * Unwinding costs several times what the rest of a record does. So each thread remembers where on
 * its stack the program's return address lay, and which addresses unwinding has found there.
 */
#include "recorder.h"

#include <unwind.h>

#define REMEMBERED 256

static __thread struct {
    struct { uint64_t route; const uintptr_t *place; } places[REMEMBERED];
    uint64_t confirmed[REMEMBERED];
} memory;

struct search {
    struct call *call;
    bool in_binding;
    const uintptr_t *place;
};

/* Hashes two words. The highest byte of the result chooses a row of `memory`. */
static uint64_t mix(uint64_t first, uint64_t second) {
    return (first * 0xC2B2AE3D27D4EB4Fu ^ second) * 0x9E3779B97F4A7C15u;
}

static bool move_to(struct call *call, uintptr_t address) {
    call->caller = call->caller_at(call->return_address = address);
    return !call->caller->is_binding;
}

static _Unwind_Reason_Code visit(struct _Unwind_Context *frame, void *given) {
    struct search *search = given;
    uintptr_t address = _Unwind_GetIP(frame);
    if (!search->in_binding) { /* the first frames are ours */
        search->in_binding = address == search->call->return_address;
        return _URC_NO_REASON;
    }
    if (!address) return _URC_END_OF_STACK;
    if (!move_to(search->call, address)) return _URC_NO_REASON;
    /* On x86 the return address lies here. Where it does not, every call has to unwind. */
    const uintptr_t *place = (const uintptr_t *)_Unwind_GetCFA(frame) - 1;
    if (*place == address) search->place = place;
    return _URC_END_OF_STACK;
}

/* Moves the call's site out to the program. If the stack cannot be read, it stays in the
 * binding. */
void pass_over_bindings(struct call *call) {
    /* A route is one function of the binding, called at one depth of the stack. */
    uint64_t route = mix((uintptr_t)call, call->return_address), found;
    if (memory.places[route >> 56].route == route) {
        uintptr_t address = *memory.places[route >> 56].place;
        found = mix(route, address);
        if (memory.confirmed[found >> 56] == found && move_to(call, address)) return;
    }
    struct search search = {call};
    _Unwind_Backtrace(visit, &search);
    if (!search.place) return;
    memory.places[route >> 56].route = route, memory.places[route >> 56].place = search.place;
    found = mix(route, call->return_address);
    memory.confirmed[found >> 56] = found;
}
