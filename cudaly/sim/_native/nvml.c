/* The symbols of libnvidia-ml.so.1, a library of its own. Each passes its name and arguments to `_api/nvml.py`, through
 * the bridge of the simulated libcuda.so.1. */
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

typedef uint64_t word;
enum { NVML_ROW = -1, NOT_SUPPORTED = 3, DRIVER_NOT_LOADED = 9 };

EXPORT int (*cudaly_sim_bridge)(int row, int per_thread, int count, const word *words);

static int ask(const char *name, word a, word b, word c) {
  return cudaly_sim_bridge ? cudaly_sim_bridge(NVML_ROW, 0, 4, (word[]){(word)name, a, b, c}) : DRIVER_NOT_LOADED;
}

#define TAKES_0(name, suffix) EXPORT int name##suffix(void) { return ask(#name, 0, 0, 0); }
#define TAKES_1(name, suffix) EXPORT int name##suffix(word a) { return ask(#name, a, 0, 0); }
#define TAKES_2(name, suffix) EXPORT int name##suffix(word a, word b) { return ask(#name, a, b, 0); }
#define TAKES_3(name, suffix) EXPORT int name##suffix(word a, word b, word c) { return ask(#name, a, b, c); }

TAKES_0(nvmlInit, )
TAKES_0(nvmlInit, _v2)
TAKES_1(nvmlInitWithFlags, )
TAKES_0(nvmlShutdown, )
TAKES_1(nvmlDeviceGetCount, _v2)
TAKES_2(nvmlDeviceGetHandleByIndex, _v2)
TAKES_2(nvmlDeviceGetHandleByUUID, )
TAKES_2(nvmlDeviceGetHandleByPciBusId, _v2)
TAKES_3(nvmlDeviceGetName, )
TAKES_3(nvmlDeviceGetUUID, )
TAKES_3(nvmlDeviceGetClockInfo, )
TAKES_3(nvmlDeviceGetComputeRunningProcesses, _v3)
TAKES_2(nvmlDeviceGetEnforcedPowerLimit, )
TAKES_2(nvmlDeviceGetFanSpeed, )
TAKES_2(nvmlDeviceGetPowerUsage, )
TAKES_3(nvmlDeviceGetTemperature, )
TAKES_2(nvmlDeviceGetUtilizationRates, )
TAKES_2(nvmlDeviceGetMemoryInfo, )

/* Its structure differs from that of the first version, which the third word tells Python. */
EXPORT int nvmlDeviceGetMemoryInfo_v2(word a, word b) { return ask("nvmlDeviceGetMemoryInfo", a, b, 1); }

/* torch looks these up when it runs out of memory. It then lists the processes, in the first version's structure. */
#define LACKS(name) EXPORT int name(void) { return NOT_SUPPORTED; }
LACKS(nvmlDeviceGetGpuFabricInfoV)
LACKS(nvmlDeviceGetNvLinkRemoteDeviceType)
LACKS(nvmlDeviceGetNvLinkRemotePciInfo_v2)
LACKS(nvmlSystemGetCudaDriverVersion_v2)

EXPORT int nvmlDeviceGetComputeRunningProcesses(word device, word count, word *process) {
  word newer[3] = {0};
  int status = ask("nvmlDeviceGetComputeRunningProcesses", device, count, (word)newer);
  if (newer[0] && process) process[0] = newer[0], process[1] = newer[1];
  return status;
}

EXPORT const char *nvmlErrorString(int status) { return status ? "Simulated NVML error" : "Success"; }
