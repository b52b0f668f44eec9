/* Keeps Python's signal handlers out of the simulator.
 *
 * Python runs them between any two bytecodes of the main thread. One that raised there, as Ctrl-C does, would leave
 * the simulator's state half changed, and its exception could not pass through the C caller. So for the length of a
 * call each handler is replaced by one that only takes note. Masking would not do: another thread can take the
 * signal, and `_thread.interrupt_main` sends none.
 */
#include "shim.h"

#include <signal.h>

#ifndef FIRST_UNTESTED_PYTHON
#define FIRST_UNTESTED_PYTHON 0x03100000 /* 3.16: from there on, no private module is used */
#endif

enum { SIGNALS = 32, ATTEMPTS = 100 };

static PyObject *get_handler, *set_handler, *default_handler, *note_taker, *collect, *numbers[SIGNALS];
static PyObject *signal_module;
static PyCFunction get_directly; /* every driver call asks for every handler */
static struct {
  PyObject *handler;
  struct sigaction action; /* setting a handler in Python overwrites its flags, and any that native code chained */
  int arrived;
} deferred[SIGNALS];
static struct { PyObject *type, *value, *traceback; } kept;
static int collecting;

static PyObject *take_note(PyObject *self, PyObject *arguments) {
  int number;
  PyObject *frame;
  if (!PyArg_ParseTuple(arguments, "iO", &number, &frame)) return NULL;
  deferred[number % SIGNALS].arrived = 1;
  return Py_NewRef(Py_None);
}

EXPORT int cudaly_sim_is_interrupted(void) { return deferred[SIGINT].arrived; }

static PyObject *import(const char *module_name, const char *name) {
  PyObject *module = PyImport_ImportModule(module_name);
  PyObject *value = module ? PyObject_GetAttrString(module, name) : NULL;
  Py_XDECREF(module);
  return value;
}

int signals_prepare(void) {
  static PyMethodDef definition = {"take_note", take_note, METH_VARARGS, NULL};
  /* The wrappers in `signal` are Python code, which is slow and can itself be interrupted. */
  const char *module = Py_Version < FIRST_UNTESTED_PYTHON ? "_signal" : "signal";
  int ready = (get_handler = import(module, "getsignal")) && (set_handler = import(module, "signal")) &&
              (default_handler = import(module, "default_int_handler")) && (collect = import("gc", "collect")) &&
              (note_taker = PyCFunction_NewEx(&definition, NULL, NULL));
  if (ready && PyCFunction_Check(get_handler) && PyCFunction_GetFlags(get_handler) == METH_O) {
    get_directly = PyCFunction_GetFunction(get_handler);
    signal_module = PyCFunction_GetSelf(get_handler);
  }
  for (int number = 1; number < SIGNALS; number++) numbers[number] = PyLong_FromLong(number);
  return ready ? 0 : -1;
}

void signals_keep_exception(void) {
  if (kept.type) PyErr_Clear(); /* the program is about to be interrupted already */
  else PyErr_Fetch(&kept.type, &kept.value, &kept.traceback);
}

/* Returns the old handler. Python first runs the handlers of pending signals, and changes nothing if one raises. */
static PyObject *swap(int number, PyObject *handler) {
  for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
    PyObject *old = PyObject_CallFunctionObjArgs(set_handler, numbers[number], handler, NULL);
    if (old) return old;
    signals_keep_exception();
  }
  return NULL;
}

static PyObject *handler_of(int number) {
  PyObject *handler = get_directly ? get_directly(signal_module, numbers[number])
                                   : PyObject_CallFunctionObjArgs(get_handler, numbers[number], NULL);
  if (!handler) signals_keep_exception();
  return handler;
}

uint32_t signals_defer(void) {
  uint32_t set = 0;
  for (int number = 1; number < SIGNALS; number++) {
    PyObject *handler = handler_of(number);
    if (handler && handler != note_taker && PyCallable_Check(handler)) {
      sigaction(number, NULL, &deferred[number].action);
      if ((deferred[number].handler = swap(number, note_taker))) set |= 1u << number;
    }
    Py_XDECREF(handler);
  }
  return set;
}

void signals_resume(uint32_t set) {
  for (int number = 1; number < SIGNALS; number++) {
    PyObject *handler = deferred[number].handler;
    if (!(set >> number & 1) || !handler) continue;
    Py_XDECREF(swap(number, handler));
    sigaction(number, &deferred[number].action, NULL);
    deferred[number].handler = NULL;
    if (deferred[number].arrived) {
      deferred[number].arrived = 0;
      PyObject *frame = (PyObject *)PyEval_GetFrame();
      /* The handler of a pending signal may have set this one to SIG_IGN during the swap. */
      PyObject *result = PyCallable_Check(handler)
                             ? PyObject_CallFunctionObjArgs(handler, numbers[number], frame ? frame : Py_None, NULL)
                             : Py_NewRef(Py_None);
      if (!result) signals_keep_exception();
      Py_XDECREF(result);
    }
    Py_DECREF(handler);
  }
}

static int raise_kept(void *unused) {
  if (depth || collecting || !kept.type) return 0; /* the call in progress passes it on when it ends */
  PyErr_Restore(kept.type, kept.value, kept.traceback);
  kept.type = kept.value = kept.traceback = NULL;
  return -1;
}

void signals_pass_exception(void) {
  if (!kept.type || collecting) return;
  /* A collection that fell due during the call would come next, and a finalizer would swallow the exception. */
  if (PyGC_IsEnabled()) {
    collecting = 1;
    Py_XDECREF(PyObject_CallFunction(collect, "i", 0));
    PyErr_Clear();
    collecting = 0;
  }
  PyObject *handler = handler_of(SIGINT);
  if (kept.type == PyExc_KeyboardInterrupt && handler == default_handler) {
    /* Unlike a pending call, this also reaches compiled loops that check for signals. */
    Py_CLEAR(kept.type);
    Py_CLEAR(kept.value);
    Py_CLEAR(kept.traceback);
    PyErr_SetInterrupt();
  } else {
    Py_AddPendingCall(raise_kept, NULL);
  }
  Py_XDECREF(handler);
}
