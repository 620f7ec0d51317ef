// muster_run as a built-in function of Python. ctypes could call it too, but cannot see read-only buffers or let
// Python's signal handlers end a wait, and takes longer over the arguments than a small collective takes in all.
//
// What is used of Python is declared here, not taken from Python.h: it is all in the stable ABI, so one library serves
// every interpreter, and building it needs none. The references are weak, so that other programs can load it too.

#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/types.h>

#include "muster.h"

typedef struct PyObject PyObject;
typedef struct PyThreadState PyThreadState;

typedef struct {
	void *buf;
	PyObject *obj;
	ssize_t len, itemsize;
	int readonly, ndim;
	char *format;
	ssize_t *shape, *strides, *suboffsets;
	void *internal;
} Py_buffer;

typedef struct {
	const char *name;
	PyObject *(*function)(PyObject *self, PyObject *const *args, ssize_t count);
	int flags;
	const char *doc;
} PyMethodDef;

enum { METH_FASTCALL = 0x80, PyBUF_SIMPLE = 0 };

#define PYTHON extern __attribute__((weak))
PYTHON int PyArg_ParseTuple(PyObject *, const char *, ...);
PYTHON void PyBuffer_Release(Py_buffer *);
PYTHON PyObject *PyCFunction_NewEx(PyMethodDef *, PyObject *, PyObject *);
PYTHON int PyErr_CheckSignals(void);
PYTHON PyObject *PyErr_Occurred(void);
PYTHON void PyErr_SetString(PyObject *, const char *);
PYTHON void PyEval_RestoreThread(PyThreadState *);
PYTHON PyThreadState *PyEval_SaveThread(void);
PYTHON double PyFloat_AsDouble(PyObject *);
PYTHON long long PyLong_AsLongLong(PyObject *);
PYTHON int PyObject_CheckBuffer(PyObject *);
PYTHON int PyObject_GetBuffer(PyObject *, Py_buffer *, int);
PYTHON PyObject *Py_BuildValue(const char *, ...);
PYTHON PyObject _Py_NoneStruct, *PyExc_OverflowError, *PyExc_TypeError;

typedef struct {
	muster_call call; // first, so that a pointer to it is one to the whole
	PyThreadState *thread;
} python_call;

static unsigned long main_thread;

// Only the main thread runs signal handlers. Any other must not take the lock here: while the interpreter shuts down,
// that would end the thread with Go's frames on its stack.
static int run_signal_handlers(muster_call *call) {
	if ((unsigned long)pthread_self() != main_thread) {
		return 0;
	}
	python_call *c = (python_call *)call;
	PyEval_RestoreThread(c->thread);
	int raised = PyErr_CheckSignals();
	c->thread = PyEval_SaveThread();
	return raised;
}

// locate takes a contiguous buffer, which view then holds, or a pair of address and size, or None.
static int locate(PyObject *object, muster_buffer *buffer, Py_buffer *view) {
	if (object == &_Py_NoneStruct) {
		return 1;
	}
	if (!PyObject_CheckBuffer(object)) {
		return PyArg_ParseTuple(object, "KL", &buffer->data, &buffer->size);
	}
	if (PyObject_GetBuffer(object, view, PyBUF_SIMPLE) != 0) {
		return 0;
	}
	*buffer = (muster_buffer){view->buf, view->len};
	return 1;
}

static int to_int64(PyObject *object, int64_t *value) {
	*value = PyLong_AsLongLong(object);
	return *value != -1 || !PyErr_Occurred();
}

static int to_int(PyObject *object, int *value) {
	int64_t wide;
	if (!to_int64(object, &wide)) {
		return 0;
	}
	if (wide < INT_MIN || wide > INT_MAX) {
		PyErr_SetString(PyExc_OverflowError, "a rank must fit in 32 bits");
		return 0;
	}
	*value = wide;
	return 1;
}

static int to_double(PyObject *object, double *value) {
	*value = PyFloat_AsDouble(object);
	return *value != -1 || !PyErr_Occurred();
}

enum { VERB, GROUP, TIMEOUT, ELEMENT, OP, PEER, TAG, DST, SRC, DST_COUNTS, SRC_COUNTS, REQUEST, ARGUMENTS };

// run takes the arguments above, and returns None or the error's JSON. Those after the tag may be left off.
static PyObject *run(PyObject *self, PyObject *const *args, ssize_t count) {
	enum { BUFFERS = REQUEST - DST };
	python_call c = {.call.interrupted = run_signal_handlers};
	muster_call *call = &c.call;
	muster_buffer *buffers[BUFFERS] = {&call->dst, &call->src, &call->dst_counts, &call->src_counts};
	PyObject *result = NULL;
	Py_buffer views[BUFFERS];

	if (count <= TAG || count > ARGUMENTS) {
		PyErr_SetString(PyExc_TypeError, "run takes 7 to 12 arguments");
		return NULL;
	}
	int ok = to_int(args[VERB], &call->verb) && to_int(args[GROUP], &call->group) &&
	         to_double(args[TIMEOUT], &call->timeout) && to_int(args[ELEMENT], &call->element) &&
	         to_int(args[OP], &call->op) && to_int(args[PEER], &call->peer) && to_int64(args[TAG], &call->tag) &&
	         (count <= REQUEST || to_int64(args[REQUEST], &call->request));
	int located = 0;
	for (; ok && located < BUFFERS && DST + located < count; located++) {
		views[located].obj = NULL;
		ok = locate(args[DST + located], buffers[located], &views[located]);
	}
	if (ok) {
		c.thread = PyEval_SaveThread();
		char *failure = muster_run(call);
		PyEval_RestoreThread(c.thread);
		result = PyErr_Occurred() ? NULL : Py_BuildValue("y", failure); // a signal handler's exception comes first
		free(failure);
	}
	while (located-- > 0) {
		if (views[located].obj) {
			PyBuffer_Release(&views[located]);
		}
	}
	return result;
}

// muster_python returns run. The caller holds the interpreter's lock, and names its main thread.
PyObject *muster_python(unsigned long thread) {
	static PyMethodDef definition = {"run", run, METH_FASTCALL, NULL};
	main_thread = thread;
	return PyCFunction_NewEx(&definition, NULL, NULL);
}
