/* The few functions of CPython that we call. Each has had this form since 3.9, and none needs an
 * object's layout. So one library serves every version, and builds without Python's headers. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

typedef struct PyObject PyObject;

typedef struct {
    const char *name;
    PyObject *(*function)(PyObject *self, PyObject *const *arguments, ssize_t count);
    int flags;
    const char *doc;
} PyMethodDef;
#define METH_FASTCALL 0x80

extern PyObject *PyExc_KeyError;
PyObject *PyErr_Occurred(void);
int PyErr_ExceptionMatches(PyObject *kind);
void PyErr_Clear(void);
void Py_DecRef(PyObject *object_or_null);
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *state);
long PyLong_AsLong(PyObject *number);

/* These lend their result. */
PyObject *PyTuple_GetItem(PyObject *tuple, ssize_t index);
PyObject *PyEval_GetFrame(void);

/* These give the caller a reference, which it must release. */
PyObject *PyBool_FromLong(long value);
PyObject *PyLong_FromLong(long value);
PyObject *PyUnicode_InternFromString(const char *text);
PyObject *PyTuple_Pack(ssize_t count, ...);
PyObject *PyObject_Type(PyObject *object);
PyObject *PyObject_GetAttr(PyObject *object, PyObject *name);
PyObject *PyObject_GetItem(PyObject *object, PyObject *key);
PyObject *PyObject_VectorcallMethod(PyObject *name, PyObject *const *self_and_arguments,
                                    size_t count, PyObject *keywords);
PyObject *PyFrame_GetBack(PyObject *frame);
PyObject *PyFrame_GetCode(PyObject *frame);
PyObject *PyCFunction_NewEx(PyMethodDef *definition, PyObject *self, PyObject *module);

/* Declares a variable whose reference is released when it goes out of scope. */
#define OWNED __attribute__((cleanup(release))) PyObject *
static inline void release(PyObject **variable) { Py_DecRef(*variable); }
