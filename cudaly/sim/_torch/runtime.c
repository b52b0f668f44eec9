/* The public calls of the CUDA runtime that PyTorch makes, over the simulated driver.
 *
 * NVIDIA's runtime needs the driver's private tables, so it cannot run there. This library is loaded globally before
 * torch, whose calls then bind to it. The runtime and the driver number their errors and flags alike, and pass every
 * argument here in a register of its own, so most calls are only renamed.
 */
#include "../_native/shim.h"

#include <stdatomic.h>
#include <string.h>

enum { DEINITIALIZED = 4, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, NOT_READY = 600, NOT_SUPPORTED = 801 };
enum { MAX_DEVICES = 16, RUNTIME_ROW = -2 };

#define SEVEN_WORDS word a, word b, word c, word d, word e, word f, word g
#define DRIVER(name, ...) ({ extern int name(); start(), name(__VA_ARGS__); })

extern int (*const cudaly_sim_answer)(int row, int per_thread, int count, const word *words);
extern word cudaly_sim_calls_of_this_thread(void);
extern int cuInit(word flags);

/* What torch has made and not destroyed. It pools all three for the life of the process. */
EXPORT struct { atomic_long streams, events, pinned; } cudaly_runtime_live;

static __thread int last_error;
static __thread const char *refusal; /* why NOT_SUPPORTED was last returned */
static __thread int launch_unchecked;

static void start(void) {
  static atomic_int started;
  if (!started) started = !cuInit(0);
}

/* Tensors are freed after Python has begun to finalize, when the driver is gone. torch aborts if that fails. */
static int noted(int status) {
  if (status == DEINITIALIZED) return 0;
  if (status && status != NOT_READY) last_error = status;
  return status;
}

/* Errors */

EXPORT int cudaPeekAtLastError(void) { return last_error; }

EXPORT int cudaGetLastError(void) {
  int status = last_error;
  last_error = launch_unchecked = 0;
  return status;
}

EXPORT const char *cudaGetErrorName(int status) {
  const char *name = "unrecognized error code";
  DRIVER(cuGetErrorName, status, &name);
  return name ?: "unrecognized error code";
}

EXPORT const char *cudaGetErrorString(int status) {
  const char *text = status == NOT_SUPPORTED ? refusal : NULL;
  if (!text) DRIVER(cuGetErrorString, status, &text);
  return text ?: "unrecognized error code";
}

#define REFUSE(name) \
  EXPORT int name(void) { return refusal = "cudaly's simulator does not have " #name, noted(NOT_SUPPORTED); }

REFUSE(cudaGraphAddNode)
REFUSE(cudaGraphConditionalHandleCreate)
REFUSE(cudaGraphDebugDotPrint)
REFUSE(cudaGraphNodeGetDependencies)
REFUSE(cudaIpcGetMemHandle)
REFUSE(cudaIpcOpenEventHandle)
REFUSE(cudaIpcOpenMemHandle)
REFUSE(cudaStreamBeginCaptureToGraph)

/* NVIDIA's runtime would keep the error to itself, and the kernel's outputs would silently be junk. */
static int refuse_kernel(void) {
  refusal = "cudaly's simulator cannot run a kernel that was compiled into a library, and has no substitute for this one";
  launch_unchecked = 1;
  return noted(NOT_SUPPORTED);
}

#define REFUSE_KERNEL(name) EXPORT int name(void) { return refuse_kernel(); }

REFUSE_KERNEL(__cudaPushCallConfiguration)
REFUSE_KERNEL(__cudaLaunchKernel)
REFUSE_KERNEL(cudaLaunchKernel)
REFUSE_KERNEL(cudaLaunchKernelExC)
REFUSE_KERNEL(cudaLaunchCooperativeKernel)
REFUSE_KERNEL(cudaFuncGetAttributes)
REFUSE_KERNEL(cudaFuncSetAttribute)
REFUSE_KERNEL(cudaGetSymbolAddress)
REFUSE_KERNEL(cudaMemcpyToSymbol)
REFUSE_KERNEL(cudaOccupancyMaxActiveBlocksPerMultiprocessor)
REFUSE_KERNEL(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)

/* Devices */

static int primary_context(int device, word *context) {
  static _Atomic word retained[MAX_DEVICES];
  if (device < 0 || device >= MAX_DEVICES) return INVALID_DEVICE;
  if ((*context = retained[device])) return 0;
  int status = DRIVER(cuDevicePrimaryCtxRetain, context, device);
  if (!status) retained[device] = *context;
  return status;
}

/* torch asks several times for each operator. Only a driver call of the same thread can change the answer. */
static __thread struct { word after_calls; int device; } current = {.after_calls = -1};

EXPORT int cudaGetDevice(int *device) {
  if (current.after_calls != cudaly_sim_calls_of_this_thread()) {
    current.device = 0;
    DRIVER(cuCtxGetDevice, &current.device);
    current.after_calls = cudaly_sim_calls_of_this_thread();
  }
  *device = current.device;
  return 0;
}

EXPORT int cudaSetDevice(int device) {
  word context;
  return noted(primary_context(device, &context) ?: DRIVER(cuCtxSetCurrent, context));
}

/* A thread that has chosen no device gets the first. */
#define IN_CONTEXT(...) \
  ({ int status = DRIVER(__VA_ARGS__); status == INVALID_CONTEXT ? cudaSetDevice(0) ?: DRIVER(__VA_ARGS__) : status; })

EXPORT int cudaDeviceEnablePeerAccess(int peer, word flags) {
  word context;
  return noted(primary_context(peer, &context) ?: IN_CONTEXT(cuCtxEnablePeerAccess, context, flags));
}

/* The fields of cudaDeviceProp that torch reads: the attribute of each, and its offset in CUDA 12 and in CUDA 13. */
static const struct { short attribute, offset[2]; } PROPERTIES[] = {
    {8, {296, 296}},   /* sharedMemPerBlock */
    {12, {304, 304}},  /* regsPerBlock */
    {10, {308, 308}},  /* warpSize */
    {1, {320, 320}},   /* maxThreadsPerBlock */
    {2, {324, 324}},   {3, {328, 328}}, {4, {332, 332}}, /* maxThreadsDim */
    {5, {336, 336}},   {6, {340, 340}}, {7, {344, 344}}, /* maxGridSize */
    {75, {360, 360}},  /* major */
    {76, {364, 364}},  /* minor */
    {16, {388, 384}},  /* multiProcessorCount */
    {33, {584, 568}},  /* pciBusID */
    {37, {612, 592}},  /* memoryBusWidth */
    {38, {616, 596}},  /* l2CacheSize */
    {39, {624, 604}},  /* maxThreadsPerMultiProcessor */
    {81, {640, 624}},  /* sharedMemPerMultiprocessor */
    {82, {648, 632}},  /* regsPerMultiprocessor */
    {97, {696, 672}},  /* sharedMemPerBlockOptin */
    {106, {712, 688}}, /* maxBlocksPerMultiProcessor */
};
enum { NAME_SIZE = 256, UUID = 256, TOTAL_MEMORY = 288 };

static int get_properties(char *fields, int device, int is_13) {
  memset(fields, 0, is_13 ? 1008 : 1032);
  int status = DRIVER(cuDeviceGetName, fields, NAME_SIZE, device)
                   ?: DRIVER(cuDeviceGetUuid_v2, fields + UUID, device)
                   ?: DRIVER(cuDeviceTotalMem_v2, fields + TOTAL_MEMORY, device);
  for (size_t i = 0; !status && i < sizeof PROPERTIES / sizeof *PROPERTIES; i++)
    status = DRIVER(cuDeviceGetAttribute, fields + PROPERTIES[i].offset[is_13], PROPERTIES[i].attribute, device);
  return noted(status);
}

EXPORT int cudaGetDeviceProperties_v2(char *fields, int device) { return get_properties(fields, device, 0); }
EXPORT int cudaGetDeviceProperties(char *fields, int device) { return get_properties(fields, device, 1); }

/* Calls that are only renamed */

#define FORWARD(name, driver) \
  EXPORT int name(SEVEN_WORDS) { return noted(IN_CONTEXT(driver, a, b, c, d, e, f, g)); }

FORWARD(cudaDriverGetVersion, cuDriverGetVersion)
FORWARD(cudaGetDriverEntryPointByVersion, cuGetProcAddress_v2)
FORWARD(cudaGetDeviceCount, cuDeviceGetCount)
FORWARD(cudaDeviceCanAccessPeer, cuDeviceCanAccessPeer)
FORWARD(cudaDeviceGetAttribute, cuDeviceGetAttribute)
FORWARD(cudaDeviceGetPCIBusId, cuDeviceGetPCIBusId)
FORWARD(cudaDeviceGetStreamPriorityRange, cuCtxGetStreamPriorityRange)
FORWARD(cudaProfilerStart, cuProfilerStart)
FORWARD(cudaProfilerStop, cuProfilerStop)

FORWARD(cudaStreamAddCallback, cuStreamAddCallback)
FORWARD(cudaStreamGetPriority, cuStreamGetPriority)
FORWARD(cudaStreamWaitEvent, cuStreamWaitEvent)
FORWARD(cudaLaunchHostFunc, cuLaunchHostFunc)
FORWARD(cudaEventElapsedTime, cuEventElapsedTime)
FORWARD(cudaEventRecord, cuEventRecord)
FORWARD(cudaEventRecordWithFlags, cuEventRecordWithFlags)
FORWARD(cudaIpcGetEventHandle, cuIpcGetEventHandle)

FORWARD(cudaMemGetInfo, cuMemGetInfo_v2)
FORWARD(cudaMallocAsync, cuMemAllocAsync)
FORWARD(cudaFreeAsync, cuMemFreeAsync)
FORWARD(cudaHostRegister, cuMemHostRegister_v2)
FORWARD(cudaHostUnregister, cuMemHostUnregister)
FORWARD(cudaDeviceGetDefaultMemPool, cuDeviceGetDefaultMemPool)
FORWARD(cudaMemPoolGetAttribute, cuMemPoolGetAttribute)
FORWARD(cudaMemPoolSetAccess, cuMemPoolSetAccess)
FORWARD(cudaMemPoolSetAttribute, cuMemPoolSetAttribute)
FORWARD(cudaMemPoolTrimTo, cuMemPoolTrimTo)
FORWARD(cudaMemset, cuMemsetD8_v2)
FORWARD(cudaMemsetAsync, cuMemsetD8Async)

FORWARD(cudaThreadExchangeStreamCaptureMode, cuThreadExchangeStreamCaptureMode)
FORWARD(cudaStreamBeginCapture, cuStreamBeginCapture_v2)
FORWARD(cudaStreamEndCapture, cuStreamEndCapture)
FORWARD(cudaStreamGetCaptureInfo, cuStreamGetCaptureInfo_v3)
FORWARD(cudaStreamGetCaptureInfo_v2, cuStreamGetCaptureInfo_v2)
FORWARD(cudaStreamIsCapturing, cuStreamIsCapturing)
FORWARD(cudaGraphDestroy, cuGraphDestroy)
FORWARD(cudaGraphExecDestroy, cuGraphExecDestroy)
FORWARD(cudaGraphGetNodes, cuGraphGetNodes)
FORWARD(cudaGraphInstantiateWithFlags, cuGraphInstantiateWithFlags)
FORWARD(cudaGraphLaunch, cuGraphLaunch)

/* Making and destroying */

#define COUNTED(name, kind, change, ...) \
  EXPORT int name(SEVEN_WORDS) { \
    int outcome = IN_CONTEXT(__VA_ARGS__); \
    if (!outcome) cudaly_runtime_live.kind += change; \
    return noted(outcome); \
  }

COUNTED(cudaStreamCreate, streams, 1, cuStreamCreate, a, 0L)
COUNTED(cudaStreamCreateWithFlags, streams, 1, cuStreamCreate, a, b)
COUNTED(cudaStreamCreateWithPriority, streams, 1, cuStreamCreateWithPriority, a, b, c)
COUNTED(cudaStreamDestroy, streams, -1, cuStreamDestroy_v2, a)
COUNTED(cudaEventCreate, events, 1, cuEventCreate, a, 0L)
COUNTED(cudaEventCreateWithFlags, events, 1, cuEventCreate, a, b)
COUNTED(cudaEventDestroy, events, -1, cuEventDestroy_v2, a)
COUNTED(cudaHostAlloc, pinned, 1, cuMemHostAlloc, a, b, c)
COUNTED(cudaFreeHost, pinned, -1, cuMemFreeHost, a)

EXPORT int cudaMalloc(word *pointer, word size) {
  *pointer = 0;
  return size ? noted(IN_CONTEXT(cuMemAlloc_v2, pointer, size)) : 0;
}

EXPORT int cudaFree(word pointer) { return pointer ? noted(IN_CONTEXT(cuMemFree_v2, pointer)) : 0; }

EXPORT int cudaPointerGetAttributes(void *answer, word pointer) {
  struct { int type, device; word device_pointer, host_pointer; } *fields = memset(answer, 0, sizeof *fields);
  int attributes[] = {2, 9, 3, 4}; /* MEMORY_TYPE, DEVICE_ORDINAL, DEVICE_POINTER, HOST_POINTER */
  void *values[] = {&fields->type, &fields->device, &fields->device_pointer, &fields->host_pointer};
  return noted(DRIVER(cuPointerGetAttributes, 4L, attributes, values, pointer));
}

/* Copies and waits. These show results, so they fail if a launch was refused unnoticed, or if the driver is gone. */

static int shown(int status) {
  if (launch_unchecked) return last_error = NOT_SUPPORTED;
  return status == DEINITIALIZED ? status : noted(status);
}

EXPORT int cudaMemcpy(word target, word source, word size) { return shown(IN_CONTEXT(cuMemcpy, target, source, size)); }

EXPORT int cudaMemcpyAsync(word target, word source, word size, int kind, word stream) {
  return shown(IN_CONTEXT(cuMemcpyAsync, target, source, size, stream));
}

EXPORT int cudaMemcpyPeerAsync(word target, int target_device, word source, int source_device, word size, word stream) {
  word to, from;
  return shown(primary_context(target_device, &to) ?: primary_context(source_device, &from)
               ?: IN_CONTEXT(cuMemcpyPeerAsync, target, to, source, from, size, stream));
}

EXPORT int cudaMemcpy2DAsync(word target, word target_pitch, word source, word source_pitch, word width, word rows,
                             int kind, word stream) {
  enum { UNIFIED = 4 };
  word copy[] = {0, 0, UNIFIED, 0, source, 0, source_pitch, 0, 0, UNIFIED, 0, target, 0, target_pitch, width, rows};
  return shown(IN_CONTEXT(cuMemcpy2DAsync_v2, copy, stream));
}

#define WAIT(name, driver) \
  EXPORT int name(word handle) { return shown(noted(IN_CONTEXT(driver, handle))); }

WAIT(cudaDeviceSynchronize, cuCtxSynchronize)
WAIT(cudaStreamSynchronize, cuStreamSynchronize)
WAIT(cudaStreamQuery, cuStreamQuery)
WAIT(cudaEventSynchronize, cuEventSynchronize)

/* polls.py decides whether the driver is asked at all. */
EXPORT int cudaEventQuery(word event) {
  return noted(cudaly_sim_answer(RUNTIME_ROW, 0, 1, &event) ?: DRIVER(cuEventQuery, event));
}
