/* A SIMULATED libnvidia-ml: just enough of NVML for the real pynvml to load and query.
 *
 * Each call reads the file that $RESURGE_SIMULATED_GPUS names. It has a line for each GPU, of
 * readings such as temperature=60. A query for an absent reading is not supported. error=N fails
 * every query with that code, and NAME_error=N only that for one reading. hung=1 never answers, and
 * missing=1 hides the GPU. start_ms=N delays its handle, as without persistence mode. old_driver=1
 * has only the fabric query of R535. init_error=N, on the first GPU, fails nvmlInit.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { DRIVER_NOT_LOADED = 9, FUNCTION_NOT_FOUND = 13, UNSIGNED_LONG_LONG = 3, LINE = 2048 };

typedef uintptr_t Handle; /* the GPU's index plus one */
typedef unsigned long long Number;

/* Returns how many GPUs it has passed, or -1 without a driver. */
static int find_line(Handle handle, char *line) {
    const char *path = getenv("RESURGE_SIMULATED_GPUS");
    FILE *file = path ? fopen(path, "r") : NULL;
    int count = 0;
    if (!file) return -1;
    line[0] = ' ';
    while ((!handle || count < (int)handle) && fgets(line + 1, LINE - 1, file))
        count += !strstr(line, " missing=1");
    fclose(file);
    return count;
}

static int has_word(const char *line, const char *name, Number *value) {
    char start[64];
    const char *found = strstr(line, (snprintf(start, sizeof start, " %s=", name), start));
    *value = found ? strtoull(found + strlen(start), NULL, 0) : 0;
    return found != NULL;
}

static int get(Handle handle, const char *name, Number *value) {
    char line[LINE], own_error[48];
    if (!handle || find_line(handle, line) != (int)handle) return INVALID_ARGUMENT;
    while (has_word(line, "hung", value) && *value) pause();
    if (has_word(line, "error", value) && *value) return *value;
    snprintf(own_error, sizeof own_error, "%s_error", name);
    if (has_word(line, own_error, value) && *value) return *value;
    return has_word(line, name, value) ? SUCCESS : NOT_SUPPORTED;
}

static int get_unsigned(Handle handle, const char *name, unsigned *answer) {
    Number value = 0;
    int error = get(handle, name, &value);
    *answer = value;
    return error;
}

#define QUERY(function, name) \
    int nvmlDeviceGet##function(Handle handle, unsigned *answer) { return get_unsigned(handle, name, answer); }

QUERY(MinorNumber, "minor")
QUERY(MaxMigDeviceCount, "mig_instances")
QUERY(PersistenceMode, "persistence")
QUERY(PowerUsage, "milliwatts")
QUERY(EnforcedPowerLimit, "milliwatts_allowed")
QUERY(PerformanceState, "performance_state")
QUERY(CurrPcieLinkWidth, "lanes")
QUERY(MaxPcieLinkWidth, "most_lanes")
QUERY(CurrPcieLinkGeneration, "generation")

int nvmlDeviceGetCount_v2(unsigned *count) {
    char line[LINE];
    int found = find_line(0, line);
    *count = found;
    return found < 0 ? DRIVER_NOT_LOADED : SUCCESS;
}

int nvmlInitWithFlags(unsigned flags) {
    char line[LINE];
    Number error;
    if (find_line(1, line) == 1 && has_word(line, "init_error", &error)) return error;
    return nvmlDeviceGetCount_v2(&flags);
}

static int get_text(Handle handle, const char *name, const char *format, char *text, unsigned size) {
    unsigned number;
    int error = get_unsigned(handle, name, &number);
    snprintf(text, size, format, number);
    return error;
}

int nvmlSystemGetDriverVersion(char *text, unsigned size) { return get_text(1, "driver", "%u.65.06", text, size); }

int nvmlDeviceGetName(Handle handle, char *text, unsigned size) {
    return get_text(handle, "model", "Simulated H%u", text, size);
}

int nvmlDeviceGetVbiosVersion(Handle handle, char *text, unsigned size) {
    return get_text(handle, "vbios", "96.00.%02u.00.01", text, size);
}

int nvmlShutdown(void) { return SUCCESS; }

const char *nvmlErrorString(int error) { return "simulated error"; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *handle) {
    unsigned milliseconds;
    if (!get_unsigned(*handle = index + 1, "start_ms", &milliseconds)) usleep(1000 * milliseconds);
    return get_unsigned(*handle, "bus", &index);
}

typedef struct { char legacy_id[16]; unsigned domain, bus, device, ids[2]; char id[32]; } Pci;

int nvmlDeviceGetPciInfo_v3(Handle handle, Pci *pci) { return get_unsigned(handle, "bus", &pci->bus); }

int nvmlDeviceGetMigMode(Handle handle, unsigned *current, unsigned *pending) {
    int error = get_unsigned(handle, "mig_instances", current);
    *pending = *current = *current > 0;
    return error;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Handle handle, unsigned index, Handle *instance) {
    unsigned count;
    *instance = handle;
    return get_unsigned(handle, "mig_instances", &count) ?: index < count ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetTemperature(Handle handle, int sensor, unsigned *degrees) {
    return get_unsigned(handle, "temperature", degrees);
}

int nvmlDeviceGetCurrentClocksEventReasons(Handle handle, Number *reasons) {
    return get(handle, "clock_events", reasons);
}

int nvmlDeviceGetRemappedRows(Handle handle, unsigned *corrected, unsigned *uncorrected,
                              unsigned *pending, unsigned *failed) {
    return get_unsigned(handle, "remap_pending", pending) ?: get_unsigned(handle, "remap_failed", failed);
}

typedef struct { unsigned version; Number counts[11]; unsigned exceeded; } Sram;

int nvmlDeviceGetSramEccErrorStatus(Handle handle, Sram *sram) {
    return get_unsigned(handle, "sram_exceeded", &sram->exceeded);
}

int nvmlDeviceGetNvLinkState(Handle handle, unsigned link, unsigned *is_up) {
    int error = get_unsigned(handle, "links_up", is_up);
    *is_up = link < *is_up;
    return error;
}

typedef struct { char cluster[16]; unsigned status, clique; unsigned char state; } Fabric;
typedef struct { unsigned version; Fabric fabric; } VersionedFabric;

int nvmlDeviceGetGpuFabricInfo(Handle handle, Fabric *fabric) {
    unsigned state;
    int error = get_unsigned(handle, "fabric_state", &state);
    fabric->state = state;
    return error;
}

int nvmlDeviceGetGpuFabricInfoV(Handle handle, VersionedFabric *versioned) {
    unsigned is_old;
    if (!get_unsigned(handle, "old_driver", &is_old) && is_old) return FUNCTION_NOT_FOUND;
    return nvmlDeviceGetGpuFabricInfo(handle, &versioned->fabric);
}

typedef struct { unsigned version; Number total, reserved, free, used; } Memory;

int nvmlDeviceGetMemoryInfo_v2(Handle handle, Memory *memory) {
    int error = get(handle, "used_mib", &memory->used);
    memory->used <<= 20;
    return error;
}

/* The process is listed while it exists. With stuck=1 it is listed for ever. */
int nvmlDeviceGetComputeRunningProcesses_v3(Handle handle, unsigned *count, unsigned *processes) {
    unsigned pid, is_stuck;
    char path[32];
    int error = get_unsigned(handle, "process", &pid);
    get_unsigned(handle, "stuck", &is_stuck);
    snprintf(path, sizeof path, "/proc/%u", pid);
    *count = !error && pid && (is_stuck || !access(path, F_OK));
    if (*count && !processes) return INSUFFICIENT_SIZE;
    if (*count) processes[0] = pid;
    return error;
}

typedef struct { unsigned id, scope; long long time, latency; unsigned type, error; Number value; } Field;

int nvmlDeviceGetFieldValues(Handle handle, int count, Field *fields) {
    static const char *names[256] = {
        [3] = "corrected", [4] = "uncorrectable", [29] = "retired_pages", [31] = "retirement_pending",
        [91] = "links", [94] = "pcie_replays", [162] = "link_recoveries", [163] = "link_crc_errors",
        [170] = "c2c_links", [230] = "recovery_action",
    };
    for (Field *field = fields; field < fields + count; field++) {
        const char *name = field->id < 256 && names[field->id] ? names[field->id] : "none";
        field->type = UNSIGNED_LONG_LONG;
        field->error = get(handle, name, &field->value);
    }
    return SUCCESS;
}
