// A libcuda with two pretend GPUs. It prints what it is asked to do, as JSON, so that the loader
// and the launcher can be tested through the real cuda-bindings on a machine without a GPU.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
  kSuccess = 0,
  kInvalidValue = 1,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kNotFound = 500
};
enum { kDevices = 2, kFirstContext = 100, kComputeCapabilityMajor = 75 };

typedef struct {
  int id, padding, value[16];
} Attribute;

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  long stream;
  Attribute* attributes;
  unsigned attribute_count;
} Config;

// Each thread's stack of contexts. A module or function is the context that loaded it.
static __thread long contexts[8];
static __thread int depth;

int cuInit(unsigned flags) { return kSuccess; }

int cuDriverGetVersion(int* version) {
  const char* chosen = getenv("FAKE_DRIVER_VERSION");
  *version = chosen ? atoi(chosen) : 13000;
  return kSuccess;
}

int cuGetErrorString(int error, const char** text) { return *text = "refused", kSuccess; }
int cuDeviceGetCount(int* count) { return *count = kDevices, kSuccess; }

int cuDeviceGet(int* device, int index) {
  *device = index;
  return index < kDevices ? kSuccess : kInvalidDevice;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == kComputeCapabilityMajor ? 9 - device : 0;
  return kSuccess;
}

int cuDevicePrimaryCtxRetain(long* context, int device) {
  return *context = kFirstContext + device, kSuccess;
}

int cuCtxGetCurrent(long* context) { return *context = contexts[depth], kSuccess; }
int cuCtxPushCurrent(long context) { return contexts[++depth] = context, kSuccess; }
int cuCtxPopCurrent(long* context) { return *context = contexts[depth--], kSuccess; }

int cuModuleLoadData(long* module, const char* image) {
  printf("{\"load\": %ld}\n", contexts[depth] - kFirstContext);
  *module = contexts[depth];
  return memcmp(image, "\177ELF", 4) ? kInvalidImage : kSuccess;
}

int cuModuleGetFunction(long* function, long module, const char* name) {
  *function = module;
  return strcmp(name, "fill") ? kNotFound : kSuccess;
}

int cuFuncSetAttribute(long function, int attribute, int value) {
  printf("{\"attribute\": %d, \"value\": %d}\n", attribute, value);
  return kSuccess;
}

int cuLaunchKernelEx(const Config* config, long function, int** arguments, void** extra) {
  if (function != contexts[depth] || config->block[0] > 1024 || extra) return kInvalidValue;
  flockfile(stdout);
  printf("{\"device\": %ld, \"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], ",
         function - kFirstContext, config->grid[0], config->grid[1], config->grid[2],
         config->block[0], config->block[1], config->block[2]);
  printf("\"shared\": %u, \"stream\": %ld, \"params\": [%d, %d], \"attributes\": [",
         config->shared_bytes, config->stream, arguments[0][0], arguments[0][1]);
  for (unsigned i = 0; i < config->attribute_count; ++i) {
    const Attribute* a = &config->attributes[i];
    printf("%s[%d, %d, %d, %d]", i ? ", " : "", a->id, a->value[0], a->value[1], a->value[2]);
  }
  puts("]}");
  funlockfile(stdout);
  return kSuccess;
}

int cuGetProcAddress_v2(const char* name, void** function, int version, long flags, int* status) {
  if (!strcmp(name, "cuGetProcAddress")) name = __func__;
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  return kSuccess;
}
