/* The way from C into the simulator's Python code.
 *
 * That code runs exclusively: one thread at a time, with no signal handler and no garbage collection, so no finalizer
 * calls the driver in the middle of another call. Each call is thus atomic, and the Python side needs no care of its
 * own. It never blocks there either: a call that must wait returns a function, which runs outside.
 */
#include "shim.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

enum { NOT_INITIALIZED = 3, DEINITIALIZED = 4, NOT_READY = 600, UNKNOWN = 999 };
enum { NAP_NANOSECONDS = 50000000 };

static PyObject *_Atomic dispatch;
static PyObject *new_caller, *note_fork;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned long main_thread;
static int collector_paused, just_forked;
__thread int depth;

/* Python's record of an OS thread. `threading.local` would forget a thread of a C library between two calls. */
struct caller { PyObject *object; struct caller *next; };
static pthread_key_t caller_key;
static struct caller *_Atomic departed; /* an ending thread cannot take the GIL, so a later call frees its record */

static void depart(void *record) {
  struct caller *caller = record;
  caller->next = departed;
  while (!atomic_compare_exchange_weak(&departed, &caller->next, caller)) {}
}

static PyObject *this_caller(void) {
  for (struct caller *next, *gone = departed ? atomic_exchange(&departed, NULL) : NULL; gone; gone = next) {
    next = gone->next;
    Py_DECREF(gone->object);
    free(gone);
  }
  struct caller *caller = pthread_getspecific(caller_key);
  if (caller) return caller->object;
  if (!(caller = malloc(sizeof *caller))) return PyErr_NoMemory();
  if (!(caller->object = PyObject_CallNoArgs(new_caller))) {
    free(caller);
    return NULL;
  }
  pthread_setspecific(caller_key, caller);
  return caller->object;
}

/* The fork may have left behind a thread that was inside the simulator. */
static void reset_in_child(void) {
  lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  main_thread = (unsigned long)pthread_self();
  just_forked = 1;
}

static int on_main_thread(void) { return (unsigned long)pthread_self() == main_thread; }

static void resume_collector(void) {
  if (collector_paused) PyGC_Enable();
  collector_paused = 0;
}

/* Calls function(caller, first, second), where the first NULL ends the arguments. */
static PyObject *call(PyObject *function, PyObject *first, PyObject *second) {
  PyObject *caller = this_caller();
  return caller ? PyObject_CallFunctionObjArgs(function, caller, first, second, NULL) : NULL;
}

/* The holder may be running an endless kernel, which ends only if the main thread takes note of Ctrl-C. */
static void take_lock(void) {
  for (int busy = pthread_mutex_trylock(&lock); busy;) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += NAP_NANOSECONDS;
    until.tv_sec += until.tv_nsec / 1000000000;
    until.tv_nsec %= 1000000000;
    Py_BEGIN_ALLOW_THREADS
    busy = pthread_mutex_timedlock(&lock, &until);
    Py_END_ALLOW_THREADS
    if (busy && on_main_thread() && PyErr_CheckSignals()) signals_keep_exception();
  }
}

static PyObject *call_exclusively(PyObject *function, PyObject *first, PyObject *second) {
  /* Only a debugger or a profiler can enter twice. At exit no other thread runs, and one may have died locked. */
  if (depth || !Py_IsInitialized()) return call(function, first, second);

  int forked = just_forked;
  if (forked) {
    just_forked = 0;
    resume_collector();
    if (on_main_thread()) signals_resume(UINT32_MAX);
  }
  uint32_t signals = on_main_thread() ? signals_defer() : 0;
  take_lock();
  depth++;
  collector_paused = PyGC_Disable();

  if (forked) Py_XDECREF(PyObject_CallNoArgs(note_fork));
  PyObject *result = PyErr_Occurred() ? NULL : call(function, first, second);

  resume_collector();
  depth--;
  pthread_mutex_unlock(&lock);
  if (on_main_thread()) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    signals_resume(signals);
    signals_pass_exception();
    PyErr_Restore(type, value, traceback);
  }
  return result;
}

static PyObject *to_tuple(int count, const word *words) {
  PyObject *tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; i++) {
    PyObject *item = PyLong_FromUnsignedLongLong(words[i]);
    if (!item || PyTuple_SetItem(tuple, i, item)) Py_CLEAR(tuple);
  }
  return tuple;
}

static int answer_with_gil(int row, int per_thread, int count, const word *words) {
  PyObject *arguments = to_tuple(count, words);
  PyObject *slot = arguments ? PyLong_FromLong(2 * row + per_thread) : NULL;
  PyObject *result = slot ? call_exclusively(dispatch, slot, arguments) : NULL;
  Py_XDECREF(slot);
  Py_XDECREF(arguments);

  if (result && !PyLong_Check(result)) {
    PyObject *wait = result;
    result = PyObject_CallNoArgs(wait);
    Py_DECREF(wait);
    if (!result && on_main_thread()) { /* a signal handler ended the wait before the work */
      signals_keep_exception();
      signals_pass_exception();
      return NOT_READY;
    }
  }
  if (!result) { /* a fault in the simulator itself */
    PyErr_WriteUnraisable(dispatch);
    return UNKNOWN;
  }
  int status = (int)PyLong_AsLong(result);
  Py_DECREF(result);
  return status;
}

/* For torch's runtime: those that could have changed the current context. */
static __thread word calls_of_this_thread;
EXPORT word cudaly_sim_calls_of_this_thread(void) { return calls_of_this_thread; }
EXPORT int cudaly_sim_has_runtime;

int answer(int row, int per_thread, int count, const word *words) {
  calls_of_this_thread += !is_context_query(row);
  if (!dispatch) return NOT_INITIALIZED;
  /* As torch frees its last tensors it asks which contexts there are, and aborts if that fails. */
  if (!Py_IsInitialized()) return cudaly_sim_has_runtime && is_context_query(row) ? 0 : DEINITIALIZED;
  PyGILState_STATE gil = PyGILState_Ensure();
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback); /* a destructor may call while an exception is on its way up */
  int status = answer_with_gil(row, per_thread, count, words);
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(gil);
  return status;
}

EXPORT void *const cudaly_sim_answer = answer; /* for the libraries that stand in for NVML and the runtime */
#ifdef Py_GIL_DISABLED
EXPORT const int cudaly_sim_free_threaded = 1;
#endif

EXPORT PyObject *cudaly_sim_exclusively(PyObject *function) { return call_exclusively(function, NULL, NULL); }

EXPORT PyObject *cudaly_sim_attach(PyObject *dispatcher, PyObject *factory, PyObject *forked, unsigned long main) {
  if (signals_prepare()) return NULL;
  if (pthread_key_create(&caller_key, depart) || pthread_atfork(NULL, NULL, reset_in_child)) return PyErr_NoMemory();
  main_thread = main;
  new_caller = Py_NewRef(factory);
  note_fork = Py_NewRef(forked);
  dispatch = Py_NewRef(dispatcher);
  return Py_NewRef(Py_None);
}
