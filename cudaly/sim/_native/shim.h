/* What the shim's files share. The library's name carries no Python version, so it keeps to the stable ABI. That does
 * not cover free-threaded builds, for which it is marked instead. */
#include <pyconfig.h>
#ifndef Py_GIL_DISABLED
#define Py_LIMITED_API 0x030B0000
#endif
#include <Python.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#pragma GCC visibility push(hidden)

typedef uint64_t word;

/* bridge.c: has Python answer a driver call, from any thread, with or without the GIL. */
int answer(int row, int per_thread, int count, const word *words);

/* exports.c */
int is_context_query(int row);

/* signals.c: for the main thread only, with the GIL held. */
int signals_prepare(void);
uint32_t signals_defer(void);        /* returns the set to pass to signals_resume */
void signals_resume(uint32_t set);   /* runs the handlers of what arrived meanwhile */
void signals_keep_exception(void);   /* takes the raised exception, to pass it on later */
void signals_pass_exception(void);   /* has it raised when the user's program next runs */

extern __thread int depth; /* how many times this thread has entered the simulator */

#pragma GCC visibility pop
