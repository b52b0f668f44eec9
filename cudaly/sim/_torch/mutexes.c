/* Makes torch's libraries let go of the GIL while they wait for a mutex, or for a static variable's first value.
 *
 * torch calls the driver while it holds a mutex, such as its allocator's, and the simulated driver needs the GIL.
 * Another thread may hold the GIL and wait for that mutex, as `memory_allocated()` does, and then neither goes on. A
 * real driver needs no GIL, so torch takes no care against this. Nothing short of a patch cures it: the calls made
 * under those mutexes reach most of the simulator, and the C library comes before any `pthread_mutex_lock` that is
 * loaded after the process has started. So those two entries in the libraries' import tables are redirected.
 */
#include "../_native/shim.h"

#include <link.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

extern __attribute__((visibility("default"))) int PyGILState_Check(void); /* public, but not in the limited API */

static int has_gil(void) { return Py_IsInitialized() && PyGILState_Check(); }

/* It never waits for the GIL with the mutex held, since code that was not redirected may want that mutex too. */
EXPORT int cudaly_runtime_lock(pthread_mutex_t *mutex) {
  while (pthread_mutex_trylock(mutex)) {
    if (!has_gil()) return pthread_mutex_lock(mutex);
    int error;
    Py_BEGIN_ALLOW_THREADS
    error = pthread_mutex_lock(mutex) ?: pthread_mutex_unlock(mutex);
    Py_END_ALLOW_THREADS
    if (error) return error;
  }
  return 0;
}

EXPORT int (*cudaly_runtime_usual_guard)(void *guard); /* __cxa_guard_acquire */

EXPORT int cudaly_runtime_guard(void *guard) {
  PyThreadState *thread = has_gil() ? PyEval_SaveThread() : NULL;
  int is_first = cudaly_runtime_usual_guard(guard);
  if (thread) PyEval_RestoreThread(thread);
  return is_first;
}

/* Takes a handle from dlopen, and returns how many entries it changed. */
EXPORT int cudaly_runtime_redirect(const struct link_map *library, const char *name, void *replacement) {
  word tags[DT_NUM] = {0}, page = (word)getpagesize();
  for (const Elf64_Dyn *tag = library->l_ld; tag->d_tag; tag++)
    if (tag->d_tag < DT_NUM) tags[tag->d_tag] = tag->d_un.d_ptr;
  const Elf64_Sym *symbols = (void *)tags[DT_SYMTAB];
  int count = 0;
  for (const Elf64_Rela *entry = (void *)tags[DT_JMPREL]; (word)entry < tags[DT_JMPREL] + tags[DT_PLTRELSZ]; entry++) {
    if (strcmp((char *)tags[DT_STRTAB] + symbols[ELF64_R_SYM(entry->r_info)].st_name, name)) continue;
    word slot = library->l_addr + entry->r_offset;
    if (mprotect((void *)(slot / page * page), page, PROT_READ | PROT_WRITE)) continue;
    *(void **)slot = replacement;
    count++;
  }
  return count;
}
