/* A SIMULATED libnvidia-ml: just enough of NVML for the real pynvml to load and query.
 *
 * Each call reads the file that $RESURGE_SIMULATED_GPUS names. It has a line for each GPU:
 *     <PCI bus, in hex> <state> <uncorrectable ECC errors, or -1 if they are not counted>
 * where the state is ok, lost, hung or missing.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, DRIVER_NOT_LOADED = 9, GPU_IS_LOST = 15 };
enum { UNCORRECTED = 1, MAX_GPUS = 64 };

typedef struct { unsigned bus; char state[16]; long long errors; } Gpu;
typedef struct {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
} PciInfo;

/* Returns how many GPUs the driver sees, or -1 without a driver. */
static int read_gpus(Gpu *gpus) {
    const char *path = getenv("RESURGE_SIMULATED_GPUS");
    FILE *file = path ? fopen(path, "r") : NULL;
    int count = 0;
    if (!file) return -1;
    while (count < MAX_GPUS &&
           fscanf(file, "%x %15s %lld", &gpus[count].bus, gpus[count].state, &gpus[count].errors) == 3)
        count += strcmp(gpus[count].state, "missing") != 0;
    fclose(file);
    return count;
}

/* A handle is the GPU's index plus one. */
static int find_gpu(uintptr_t handle, Gpu *gpu) {
    Gpu gpus[MAX_GPUS];
    if (handle < 1 || (int)handle > read_gpus(gpus)) return INVALID_ARGUMENT;
    *gpu = gpus[handle - 1];
    while (!strcmp(gpu->state, "hung")) pause();
    return strcmp(gpu->state, "lost") ? SUCCESS : GPU_IS_LOST;
}

int nvmlInitWithFlags(unsigned flags) {
    Gpu gpus[MAX_GPUS];
    return read_gpus(gpus) < 0 ? DRIVER_NOT_LOADED : SUCCESS;
}

int nvmlShutdown(void) { return SUCCESS; }

const char *nvmlErrorString(int error) { return "simulated error"; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    Gpu gpus[MAX_GPUS];
    int found = read_gpus(gpus);
    *count = found;
    return found < 0 ? DRIVER_NOT_LOADED : SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *handle) {
    Gpu gpu;
    *handle = index + 1;
    return find_gpu(*handle, &gpu);
}

int nvmlDeviceGetPciInfo_v3(uintptr_t handle, PciInfo *pci) {
    Gpu gpu;
    int error = find_gpu(handle, &gpu);
    if (error) return error;
    *pci = (PciInfo){.bus = gpu.bus};
    snprintf(pci->bus_id, sizeof pci->bus_id, "00000000:%02X:00.0", gpu.bus);
    return SUCCESS;
}

int nvmlDeviceGetTotalEccErrors(uintptr_t handle, int type, int counter, unsigned long long *count) {
    Gpu gpu;
    int error = find_gpu(handle, &gpu);
    if (error) return error;
    *count = type == UNCORRECTED ? gpu.errors : 0;
    return gpu.errors < 0 ? NOT_SUPPORTED : SUCCESS;
}
