// A try statement around a whole Python function. C calls Python through ctypes and through PyTorch's shim,
// and both swallow exceptions. A try inside the function comes too late for Ctrl-C, which Python raises as the
// function starts. These names are in Python's stable ABI, and the interpreter exports them.

#include <stddef.h>

typedef struct PyObject PyObject;
typedef struct {
    const char *name;
    PyObject *(*function)(PyObject *self, PyObject *arguments);
    int flags;
    const char *doc;
} PyMethodDef;
enum { METH_VARARGS = 1 };

PyObject *PyCFunction_NewEx(PyMethodDef *method, PyObject *self, PyObject *module);
PyObject *PyTuple_GetItem(PyObject *tuple, ptrdiff_t index);
PyObject *PyObject_CallObject(PyObject *function, PyObject *arguments);
PyObject *PyObject_CallFunctionObjArgs(PyObject *function, ...);
int PyException_SetTraceback(PyObject *error, PyObject *traceback);
void PyErr_Fetch(PyObject **type, PyObject **error, PyObject **traceback);
void PyErr_NormalizeException(PyObject **type, PyObject **error, PyObject **traceback);
void Py_DecRef(PyObject *object);

static PyObject *call(PyObject *pair, PyObject *arguments) {
    PyObject *result = PyObject_CallObject(PyTuple_GetItem(pair, 0), arguments), *type, *error, *traceback;
    if (result) return result;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    result = PyObject_CallFunctionObjArgs(PyTuple_GetItem(pair, 1), error, NULL);
    Py_DecRef(type), Py_DecRef(error), Py_DecRef(traceback);
    return result;
}

// For (function, handler), a callable that gives function(*arguments), or handler(error) if that raises.
PyObject *convtune_catching(PyObject *pair) {
    static PyMethodDef method = {"catching", call, METH_VARARGS, NULL};
    return PyCFunction_NewEx(&method, pair, NULL);
}
