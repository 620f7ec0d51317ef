// muster_run as a built-in function of Python. ctypes could call it too, but cannot see read-only buffers or let
// Python's signal handlers end a wait, and takes longer over the arguments than a small collective takes in all.
//
// What is used of Python is declared here, not taken from Python.h: it is all in the stable ABI, so one library serves
// every interpreter, and building it needs none. The references are weak, so that other programs can load it too.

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
	PyObject *(*function)(PyObject *self, PyObject *args);
	int flags;
	const char *doc;
} PyMethodDef;

enum { METH_VARARGS = 1, PyBUF_SIMPLE = 0 };

#define PYTHON extern __attribute__((weak))
PYTHON int PyArg_ParseTuple(PyObject *, const char *, ...);
PYTHON void PyBuffer_Release(Py_buffer *);
PYTHON PyObject *PyCFunction_NewEx(PyMethodDef *, PyObject *, PyObject *);
PYTHON int PyErr_CheckSignals(void);
PYTHON PyObject *PyErr_Occurred(void);
PYTHON void PyEval_RestoreThread(PyThreadState *);
PYTHON PyThreadState *PyEval_SaveThread(void);
PYTHON int PyObject_CheckBuffer(PyObject *);
PYTHON int PyObject_GetBuffer(PyObject *, Py_buffer *, int);
PYTHON PyObject *Py_BuildValue(const char *, ...);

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

// locate takes a contiguous buffer, which view then holds, or a pair of address and size.
static int locate(PyObject *object, muster_buffer *buffer, Py_buffer *view) {
	if (!PyObject_CheckBuffer(object)) {
		return PyArg_ParseTuple(object, "KL", &buffer->data, &buffer->size);
	}
	if (PyObject_GetBuffer(object, view, PyBUF_SIMPLE) != 0) {
		return 0;
	}
	*buffer = (muster_buffer){view->buf, view->len};
	return 1;
}

// run(verb, group, timeout, element, op, peer, tag, dst, src, dst_counts, src_counts, request) returns None or the
// error's JSON. The arguments after timeout may be left off.
static PyObject *run(PyObject *self, PyObject *args) {
	enum { BUFFERS = 4 };
	python_call c = {.call.interrupted = run_signal_handlers};
	muster_call *call = &c.call;
	muster_buffer *buffers[BUFFERS] = {&call->dst, &call->src, &call->dst_counts, &call->src_counts};
	PyObject *objects[BUFFERS] = {0}, *result = NULL;
	Py_buffer views[BUFFERS];

	int ok = PyArg_ParseTuple(args, "iid|iiiLOOOOL", &call->verb, &call->group, &call->timeout, &call->element, &call->op,
	                          &call->peer, &call->tag, &objects[0], &objects[1], &objects[2], &objects[3],
	                          &call->request);
	int located = 0;
	for (; ok && located < BUFFERS && objects[located]; located++) {
		views[located].obj = NULL;
		ok = locate(objects[located], buffers[located], &views[located]);
	}
	if (ok) {
		c.thread = PyEval_SaveThread();
		char *failure = muster_run(call);
		PyEval_RestoreThread(c.thread);
		result = PyErr_Occurred() ? NULL : Py_BuildValue("y", failure); // a signal handler's exception comes first
		free(failure);
	}
	while (located-- > 0) {
		PyBuffer_Release(&views[located]);
	}
	return result;
}

// muster_python returns run. The caller holds the interpreter's lock, and names its main thread.
PyObject *muster_python(unsigned long thread) {
	static PyMethodDef definition = {"run", run, METH_VARARGS, NULL};
	main_thread = thread;
	return PyCFunction_NewEx(&definition, NULL, NULL);
}
