/* Repeats a planned allreduce. In Python, finding its plan and its caller's lines would take longer
 * than a small allreduce does. See `repeater` in shared_exchange.py.
 *
 * A function here that cannot go on returns NULL, and may leave a Python error. A KeyError means
 * that the call or its caller is new, so that Python must make the call.
 */
#include "loops.h"
#include "python_api.h"

struct plan;
bool ddp_allreduce(const struct plan *plan, char *data, int64_t lines);

/* As in core/header_exchange.py. */
enum { NOT_BEGUN, BEGUN, DONE };
/* The items of the tuple that `repeater` gives us. */
enum { PLANS, JOURNAL, TIMELINE, KNOWN_FUNCTIONS, TENSOR, STRIDED, PY_NONE, PY_FALSE, PY_TRUE };
#define GIVEN(item) PyTuple_GetItem(given, item)

/* A Python string, which is made at its first use. */
#define NAME(word) ({ static PyObject *name; name ?: (name = PyUnicode_InternFromString(#word)); })
#define GET(object, word) PyObject_GetAttr(object, NAME(word))
#define CALL(object, word) PyObject_VectorcallMethod(NAME(word), &(object), 1, NULL)

/* Compares a new reference, and releases it. */
static bool is(PyObject *found, PyObject *wanted) {
    Py_DecRef(found);
    return found == wanted;
}

/* Whether the tensor's memory holds just its values, where C can read them. */
static bool is_plain(PyObject *given, PyObject *tensor) {
    return is(PyObject_Type(tensor), GIVEN(TENSOR)) && is(GET(tensor, is_cpu), GIVEN(PY_TRUE)) &&
           is(GET(tensor, layout), GIVEN(STRIDED)) &&
           is(CALL(tensor, is_contiguous), GIVEN(PY_TRUE)) &&
           is(CALL(tensor, is_neg), GIVEN(PY_FALSE));
}

/* Its key is the one that `_plan_for` in allreduce.py makes. */
static PyObject *plan_for(PyObject *given, PyObject *tensor, PyObject *op, PyObject *label) {
    OWNED dtype = is_plain(given, tensor) ? GET(tensor, dtype) : NULL;
    OWNED count = dtype ? CALL(tensor, numel) : NULL;
    OWNED key = count ? PyTuple_Pack(4, op, label, dtype, count) : NULL;
    return key ? PyObject_GetItem(GIVEN(PLANS), key) : NULL;
}

/* It may not while a trace is taken, on another thread than the plan's, or in a forked child. */
static bool may_run(PyObject *given, PyObject *plan) {
    OWNED local = GET(GIVEN(JOURNAL), local);
    OWNED thread_log = local ? GET(local, thread_log) : NULL;
    return thread_log && is(GET(plan, thread_log), thread_log) &&
           is(GET(GIVEN(TIMELINE), spans), GIVEN(PY_NONE));
}

enum { UNKNOWN_LINE = -1, NOT_THE_USERS = -2 };

/* Returns the line that `users_lines` in ddp_watchdog/model/frames.py has noted for the frame. */
static long noted_line(PyObject *given, PyObject *frame) {
    OWNED code = PyFrame_GetCode(frame);
    OWNED id = PyLong_FromLong((long)code);
    OWNED function = id ? PyObject_GetItem(GIVEN(KNOWN_FUNCTIONS), id) : NULL;
    if (!function) return UNKNOWN_LINE;
    PyObject *lines = PyTuple_GetItem(function, 1);
    if (lines == GIVEN(PY_NONE)) return NOT_THE_USERS;
    OWNED instruction = GET(frame, f_lasti);
    OWNED code_and_line = instruction ? PyObject_GetItem(lines, instruction) : NULL;
    return code_and_line ? PyLong_AsLong(PyTuple_GetItem(code_and_line, 1)) : UNKNOWN_LINE;
}

/* Returns what `line_numbers(users_lines())` would give the Python function that has called us. */
static PyObject *users_line_numbers(PyObject *given) {
    long inner = 0, outer = 0;
    OWNED frame = PyFrame_GetBack(PyEval_GetFrame());
    for (int found = 0; frame && found < 2;) {
        long line = noted_line(given, frame);
        if (line == UNKNOWN_LINE) return NULL;
        if (line != NOT_THE_USERS) {
            if (!found++) inner = line;
            outer = line;
        }
        OWNED visited = frame;
        frame = PyFrame_GetBack(visited);
    }
    return PyLong_FromLong(inner << 24 | outer);
}

static PyObject *repeat(PyObject *given, PyObject *const *arguments, ssize_t count) {
    PyObject *tensor = arguments[0], *op = arguments[1], *label = arguments[2];
    PyObject *lines = arguments[3];
    OWNED plan = plan_for(given, tensor, op, label);
    OWNED address = plan && may_run(given, plan) ? CALL(tensor, data_ptr) : NULL;
    OWNED found_lines = NULL;
    if (address && lines == GIVEN(PY_NONE)) lines = found_lines = users_line_numbers(given);
    if (!address || !lines) {
        if (PyErr_ExceptionMatches(PyExc_KeyError)) PyErr_Clear();
        return PyErr_Occurred() ? NULL : PyLong_FromLong(NOT_BEGUN);
    }
    PyObject *plan_and_arguments[] = {plan, address, lines};
    OWNED done = PyObject_VectorcallMethod(NAME(run), plan_and_arguments, 3, NULL);
    return done ? PyLong_FromLong(done == GIVEN(PY_TRUE) ? DONE : BEGUN) : NULL;
}

/* Calls `ddp_allreduce` in a fraction of the time that ctypes would take. */
static PyObject *run(PyObject *plan_address, PyObject *const *arguments, ssize_t count) {
    const struct plan *plan = (const struct plan *)PyLong_AsLong(plan_address);
    char *data = (char *)PyLong_AsLong(arguments[0]);
    int64_t lines = PyLong_AsLong(arguments[1]);
    void *state = PyEval_SaveThread();
    bool done = ddp_allreduce(plan, data, lines);
    PyEval_RestoreThread(state);
    return PyBool_FromLong(done);
}

/* Each of these makes a Python function, which gets the given object as its first argument. */
EXPORTED PyObject *ddp_repeater(PyObject *given) {
    static PyMethodDef definition = {"repeat", repeat, METH_FASTCALL, NULL};
    return PyCFunction_NewEx(&definition, given, NULL);
}

EXPORTED PyObject *ddp_runner(PyObject *plan_address) {
    static PyMethodDef definition = {"run", run, METH_FASTCALL, NULL};
    return PyCFunction_NewEx(&definition, plan_address, NULL);
}
