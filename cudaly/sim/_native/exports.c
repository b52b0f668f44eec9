/* The symbols of libcuda.so.1. Each passes its arguments to Python as 64-bit words. */
#include "shim.h"

#define PARAMETERS_0 void
#define PARAMETERS_1 word a
#define PARAMETERS_2 PARAMETERS_1, word b
#define PARAMETERS_3 PARAMETERS_2, word c
#define PARAMETERS_4 PARAMETERS_3, word d
#define PARAMETERS_5 PARAMETERS_4, word e
#define PARAMETERS_6 PARAMETERS_5, word f
#define PARAMETERS_7 PARAMETERS_6, word g
#define PARAMETERS_8 PARAMETERS_7, word h
#define PARAMETERS_9 PARAMETERS_8, word i
#define PARAMETERS_10 PARAMETERS_9, word j
#define PARAMETERS_11 PARAMETERS_10, word k
#define PARAMETERS_12 PARAMETERS_11, word l
#define WORDS_0 0
#define WORDS_1 a
#define WORDS_2 WORDS_1, b
#define WORDS_3 WORDS_2, c
#define WORDS_4 WORDS_3, d
#define WORDS_5 WORDS_4, e
#define WORDS_6 WORDS_5, f
#define WORDS_7 WORDS_6, g
#define WORDS_8 WORDS_7, h
#define WORDS_9 WORDS_8, i
#define WORDS_10 WORDS_9, j
#define WORDS_11 WORDS_10, k
#define WORDS_12 WORDS_11, l

/* An IPC handle is passed by value, which each architecture does in its own way. Python gets its address. */
struct ipc_handle { char bytes[64]; };
#define PARAMETERS_IPC word a, struct ipc_handle handle
#define WORDS_IPC a, (word)&handle
enum { IPC = 2 };

#define STREAM_ENTRY(name, suffix, version, words, twin) ENTRY(name, suffix, version, words)
#define ENTRY(name, suffix, version, words) ROW_##name##suffix,
enum {
#include "entry_points.h"
  ROWS
};
#undef ENTRY
#undef STREAM_ENTRY

int is_context_query(int row) { return row == ROW_cuCtxGetCurrent || row == ROW_cuDevicePrimaryCtxGetState; }

#define DEFINE(symbol, row, per_thread, words) \
  EXPORT int symbol(PARAMETERS_##words) { return answer(row, per_thread, words, (word[]){WORDS_##words}); }
#define ENTRY(name, suffix, version, words) DEFINE(name##suffix, ROW_##name##suffix, 0, words)
#define STREAM_ENTRY(name, suffix, version, words, twin) \
  ENTRY(name, suffix, version, words) DEFINE(name##suffix##twin, ROW_##name##suffix, 1, words)
#include "entry_points.h"
#undef ENTRY
#undef STREAM_ENTRY

/* The table as Python reads it. */
#define ENTRY(name, suffix, version, words) STREAM_ENTRY(name, suffix, version, words, )
#define STREAM_ENTRY(name, suffix, version, words, twin) \
  {#name, #name #suffix, version, words, name##suffix, name##suffix##twin},
EXPORT const struct {
  const char *name, *symbol;
  int version, words;
  void *address, *per_thread_address;
} cudaly_sim_rows[] = {
#include "entry_points.h"
};
EXPORT const int cudaly_sim_row_count = ROWS;

/* Spare functions, numbered in octal. cuGetProcAddress hands one out for each name that the table lacks, so that a
 * call of it can be counted under that name. */
#define TIMES_8(m, n) m(n##0) m(n##1) m(n##2) m(n##3) m(n##4) m(n##5) m(n##6) m(n##7)
#define TIMES_64(m, n) \
  TIMES_8(m, n##0) TIMES_8(m, n##1) TIMES_8(m, n##2) TIMES_8(m, n##3) \
  TIMES_8(m, n##4) TIMES_8(m, n##5) TIMES_8(m, n##6) TIMES_8(m, n##7)
#define TIMES_512(m, n) \
  TIMES_64(m, n##0) TIMES_64(m, n##1) TIMES_64(m, n##2) TIMES_64(m, n##3) \
  TIMES_64(m, n##4) TIMES_64(m, n##5) TIMES_64(m, n##6) TIMES_64(m, n##7)
#define EACH_SPARE(m) TIMES_512(m, 00) TIMES_512(m, 01)
#define DEFINE_SPARE(n) static int spare_##n(void) { return answer(ROWS + n, 0, 0, NULL); }
#define LIST_SPARE(n) spare_##n,
EACH_SPARE(DEFINE_SPARE)
EXPORT void *const cudaly_sim_spares[] = {EACH_SPARE(LIST_SPARE)};
EXPORT const int cudaly_sim_spare_count = sizeof cudaly_sim_spares / sizeof *cudaly_sim_spares;
