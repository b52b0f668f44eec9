/* Makes torch's libraries let go of the GIL while they wait for a mutex.
 *
 * torch calls the driver while it holds a mutex, such as its allocator's, and the simulated driver needs the GIL.
 * Another thread may hold the GIL and wait for that mutex, as `memory_allocated()` does, and then neither goes on. A
 * real driver needs no GIL, so torch takes no care against this. Nothing short of a patch cures it: the calls made
 * under those mutexes reach most of the simulator, and the C library comes before any `pthread_mutex_lock` that is
 * loaded after the process has started. So the one entry in each library's import table is redirected.
 */
#include "../_native/shim.h"

#include <link.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

extern __attribute__((visibility("default"))) int PyGILState_Check(void); /* public, but not in the limited API */

/* It never waits for the GIL with the mutex held, since code that was not redirected may want that mutex too. */
static int lock_without_gil(pthread_mutex_t *mutex) {
  while (pthread_mutex_trylock(mutex)) {
    if (!Py_IsInitialized() || !PyGILState_Check()) return pthread_mutex_lock(mutex);
    int error;
    Py_BEGIN_ALLOW_THREADS
    error = pthread_mutex_lock(mutex) ?: pthread_mutex_unlock(mutex);
    Py_END_ALLOW_THREADS
    if (error) return error;
  }
  return 0;
}

static int redirect_in(const struct link_map *library, const word *tags, int table, int size) {
  int count = 0;
  for (const Elf64_Rela *entry = (void *)tags[table]; (word)entry < tags[table] + tags[size]; entry++) {
    const Elf64_Sym *symbol = (Elf64_Sym *)tags[DT_SYMTAB] + ELF64_R_SYM(entry->r_info);
    if (strcmp((char *)tags[DT_STRTAB] + symbol->st_name, "pthread_mutex_lock")) continue;
    word slot = library->l_addr + entry->r_offset, page = (word)getpagesize();
    if (mprotect((void *)(slot / page * page), page, PROT_READ | PROT_WRITE)) continue;
    *(void **)slot = lock_without_gil;
    count++;
  }
  return count;
}

/* Takes a handle from dlopen, and returns how many entries it changed. */
EXPORT int cudaly_runtime_redirect_mutexes(const struct link_map *library) {
  word tags[DT_NUM] = {0};
  for (const Elf64_Dyn *tag = library->l_ld; tag->d_tag; tag++)
    if (tag->d_tag < DT_NUM) tags[tag->d_tag] = tag->d_un.d_ptr;
  return redirect_in(library, tags, DT_JMPREL, DT_PLTRELSZ) + redirect_in(library, tags, DT_RELA, DT_RELASZ);
}
