/* The bytes of simulated memory, and the loops that move them.
 *
 * All of it lies in one mapping, the address space, which is never unmapped: a stale pointer reads junk, and never
 * crashes. A page stands for junk until it is first written, and only then takes up memory.
 */
#include "shim.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
  JUNK = 0xDB, /* far from zero as any type of number */
  PAGE = 4096,
  WORTH_RETURNING = 1 << 18, /* to the system; below this, overwriting is quicker */
  ALWAYS_GUARDED = 1 << 20,  /* a box this long is not searched for shared pages */
};

static word space, space_size;
static char *backed; /* for each page, 0 until it holds its own bytes, then one of these: */
enum { PRIVATE = 1, SHARED }; /* a page that the program reaches, or that a file backs, is shared and can fault */

/* Rows in layers, as Python's `Box` lays them out. */
struct box { word address, width, rows, pitch, layers, layer_pitch; };

static word least(word a, word b) { return a < b ? a : b; }
static int in_space(word address) { return address - space < space_size; }
static char *flag_of(word address) { return backed + (address - space) / PAGE; }
static word pages_of(word address, word size) { return flag_of(address + size - 1) - flag_of(address) + 1; }
static word rest_of_page(word address, word size) { return least(size, PAGE - address % PAGE); }
static word row_of(const struct box *box, word layer, word row) {
  return box->address + layer * box->layer_pitch + row * box->pitch;
}
static word last_of(const struct box *box) { return row_of(box, box->layers - 1, box->rows - 1) + box->width - 1; }

/* Returns the first address, or 0 if the system cannot map that much. */
EXPORT word cudaly_sim_map_address_space(word size) {
  word whole = size + size / PAGE;
  char *start = mmap(NULL, whole, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return 0;
  madvise(start, whole, MADV_DONTDUMP);
  madvise(start, whole, MADV_NOHUGEPAGE);
  space_size = size;
  backed = start + size;
  return space = (word)start;
}

static void back(word address, word size) {
  for (word page = address - address % PAGE; page < address + size; page += PAGE) {
    if (*flag_of(page)) continue;
    memset((void *)page, JUNK, PAGE);
    *flag_of(page) = PRIVATE;
  }
}

/* Readies a range for direct use by the CPU. Past its first `junk` bytes, whole new pages are left as zeros. */
EXPORT void cudaly_sim_expose(word address, word size, word junk) {
  back(address, least(size, junk));
  back(address + size - 1, 1);
  memset(flag_of(address), SHARED, pages_of(address, size));
}

/* Puts a file's pages in a range, and junk in their first `junk` bytes. With the file -1 the range is ordinary again. */
EXPORT int cudaly_sim_map_file(word address, word size, int file, word junk) {
  int kind = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
  if (mmap((void *)address, size, PROT_READ | PROT_WRITE, kind | MAP_FIXED, file, 0) == MAP_FAILED) return 0;
  madvise((void *)address, size, MADV_DONTDUMP);
  madvise((void *)address, size, MADV_NOHUGEPAGE);
  memset(flag_of(address), file < 0 ? 0 : SHARED, size / PAGE);
  memset((void *)address, JUNK, least(size, junk));
  return 1;
}

/* Zeroes a range, and returns its whole pages to the system. */
static void clear(word start, word end) {
  word page = (word)getpagesize(), first = least((start + page - 1) / page * page, end), last = end / page * page;
  if (last < first) last = first;
  memset((void *)start, 0, first - start);
  madvise((void *)first, last - first, MADV_DONTNEED);
  memset((void *)last, 0, end - last);
}

static void overwrite(word address, word size) {
  for (word part; size; address += part, size -= part) {
    part = rest_of_page(address, size);
    if (*flag_of(address)) memset((void *)address, JUNK, part);
  }
}

/* Turns a range of the address space into junk. */
EXPORT void cudaly_sim_fill_with_junk(word address, word size) {
  if (size < WORTH_RETURNING) {
    overwrite(address, size);
    return;
  }
  word end = address + size, first = (address + PAGE - 1) / PAGE * PAGE, last = end / PAGE * PAGE;
  overwrite(address, first - address);
  clear(first, last);
  clear((word)flag_of(first), (word)flag_of(last));
  overwrite(last, end - last);
}

/* `pattern` is four bytes that repeat. */
static void fill(const struct box *target, word pattern) {
  uint32_t chunk[PAGE / 4];
  for (word i = 0; i < least(target->width / 4 + 1, PAGE / 4); i++) chunk[i] = (uint32_t)pattern;
  for (word layer = 0; layer < target->layers; layer++) {
    for (word row = 0; row < target->rows; row++) {
      word address = row_of(target, layer, row);
      if (in_space(address)) back(address, target->width);
      for (word done = 0; done < target->width; done += PAGE)
        memcpy((void *)(address + done), chunk, least(target->width - done, PAGE));
    }
  }
}

static void copy_row(word target, word source, word size) {
  if (in_space(target)) back(target, size);
  if (!in_space(source)) {
    memmove((void *)target, (void *)source, size);
    return;
  }
  for (word part; size; target += part, source += part, size -= part) {
    part = rest_of_page(source, size);
    if (*flag_of(source)) memmove((void *)target, (void *)source, part);
    else memset((void *)target, JUNK, part);
  }
}

static void copy(const struct box *target, word source_box) {
  const struct box *source = (const struct box *)source_box;
  for (word layer = 0; layer < target->layers; layer++)
    for (word row = 0; row < target->rows; row++)
      copy_row(row_of(target, layer, row), row_of(source, layer, row), target->width);
}

static void touch_ends(const struct box *box, word write) {
  char *ends[] = {(char *)box->address, (char *)last_of(box)};
  for (int i = 0; i < 2; i++) {
    if (write) __atomic_fetch_add((volatile char *)ends[i], 0, __ATOMIC_SEQ_CST);
    else (void)*(volatile char *)ends[i];
  }
}

/* The program may unmap its own memory at any time, so faults are caught. Only one thread is ever in here. */
static sigjmp_buf escape;
static pthread_t guarded_thread;
static struct sigaction usual_segv, usual_bus;

static void on_fault(int number) {
  if (pthread_equal(pthread_self(), guarded_thread)) siglongjmp(escape, 1);
  sigaction(number, number == SIGSEGV ? &usual_segv : &usual_bus, NULL); /* another thread's: it faults again */
}

static int guarded(void (*work)(const struct box *, word), const struct box *box, word argument) {
  struct sigaction catcher = {.sa_handler = on_fault, .sa_flags = SA_NODEFER | SA_ONSTACK};
  volatile int finished = 0;
  guarded_thread = pthread_self();
  sigaction(SIGSEGV, &catcher, &usual_segv);
  sigaction(SIGBUS, &catcher, &usual_bus);
  if (!sigsetjmp(escape, 0)) {
    work(box, argument);
    finished = 1;
  }
  sigaction(SIGSEGV, &usual_segv, NULL);
  sigaction(SIGBUS, &usual_bus, NULL);
  return finished;
}

/* The guard takes four system calls, which is far longer than a small copy. */
static int needs_guard(const struct box *box) {
  word first = box->address, last = last_of(box);
  if (!in_space(first) || !in_space(last) || last - first >= ALWAYS_GUARDED) return 1;
  return memchr(flag_of(first), SHARED, pages_of(first, last - first + 1)) != NULL;
}

/* Each of these returns 0 if it met memory that it could not read or write. */
EXPORT int cudaly_sim_fill(const struct box *target, word pattern) {
  if (needs_guard(target)) return guarded(fill, target, pattern);
  fill(target, pattern);
  return 1;
}

EXPORT int cudaly_sim_copy(const struct box *target, const struct box *source) {
  if (needs_guard(target) || needs_guard(source)) return guarded(copy, target, (word)source);
  copy(target, (word)source);
  return 1;
}

EXPORT int cudaly_sim_probe(const struct box *box, word write) { return guarded(touch_ends, box, write); }
