// A CUDA driver that executes no kernel. It enforces launch limits, and logs launches and waits.
// Device memory is host memory. `__init__.py` defines the upper-case properties of the GPU, and
// lists the entry points that only return success.
#include <cuda.h>
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define SET(output, value) (*(output) = (value), CUDA_SUCCESS)

enum { DEFAULT_SHARED_BYTES = 48 << 10, RESERVED_SHARED_BYTES = 1024, MAX_THREAD_COUNT = 1024 };
static const size_t MEMORY_BYTES = (size_t)16 << 30;

struct CUctx_st { CUdevice device; };
struct CUfunc_st { char *name; int static_bytes, max_dynamic_bytes; };
static struct CUctx_st contexts[DEVICE_COUNT];
static _Thread_local CUcontext current_context;
int log_descriptor = -1;

CUresult return_success(void) { return CUDA_SUCCESS; }

// Properties

CUresult cuDriverGetVersion(int *version) { return SET(version, CUDA_VERSION); }
int cudaRuntimeGetVersion(int *version) { return SET(version, CUDA_VERSION); }
int cudnnGetProperty(int property, int *value) { return SET(value, property == 0 ? 9 : 20); }
CUresult cuDeviceGetCount(int *count) { return SET(count, DEVICE_COUNT); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return SET(device, ordinal); }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) { return SET(bytes, MEMORY_BYTES); }
CUresult cuMemGetInfo(size_t *available, size_t *total) { return SET(available, *total = MEMORY_BYTES); }

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
  snprintf(name, size, "%s", NAME);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int size, CUdevice device) {
  snprintf(id, size, "0000:00:%02x.0", device);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
  return SET(name, error == CUDA_ERROR_INVALID_VALUE ? "CUDA_ERROR_INVALID_VALUE" : "other error");
}
CUresult cuGetErrorString(CUresult error, const char **text) { return SET(text, "mock driver"); }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
#define AT(name) [CU_DEVICE_ATTRIBUTE_##name]
  static const int attributes[1024] = {
      AT(COMPUTE_CAPABILITY_MAJOR) = MAJOR,
      AT(COMPUTE_CAPABILITY_MINOR) = MINOR,
      AT(MULTIPROCESSOR_COUNT) = SM_COUNT,
      AT(MAX_THREADS_PER_MULTIPROCESSOR) = THREADS_PER_SM,
      AT(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR) = SHARED_MEMORY_KIB_PER_SM << 10,
      AT(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) = SHARED_MEMORY_KIB_PER_BLOCK << 10,
      AT(MAX_SHARED_MEMORY_PER_BLOCK) = DEFAULT_SHARED_BYTES,
      AT(RESERVED_SHARED_MEMORY_PER_BLOCK) = RESERVED_SHARED_BYTES,
      AT(MAX_THREADS_PER_BLOCK) = MAX_THREAD_COUNT,
      AT(MAX_BLOCKS_PER_MULTIPROCESSOR) = 16,
      AT(MAX_GRID_DIM_X) = INT32_MAX,
      AT(MAX_GRID_DIM_Y) = UINT16_MAX,
      AT(MAX_GRID_DIM_Z) = UINT16_MAX,
      AT(MAX_REGISTERS_PER_BLOCK) = 1 << 16,
      AT(MAX_REGISTERS_PER_MULTIPROCESSOR) = 1 << 16,
      AT(WARP_SIZE) = 32,
      AT(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) = 1,
      // For XLA's cost model. The clocks are in kHz.
      AT(CLOCK_RATE) = 1700000,
      AT(MEMORY_CLOCK_RATE) = 2400000,
      AT(GLOBAL_MEMORY_BUS_WIDTH) = 5120,
      AT(L2_CACHE_SIZE) = 40 << 20,
  };
  return SET(value, attributes[attribute]);
}

// Contexts and streams. All work is synchronous.

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  contexts[device].device = device;
  return SET(context, &contexts[device]);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
  return SET(flags, *is_active = 0);
}

CUresult cuCtxSetCurrent(CUcontext context) { return SET(&current_context, context); }
CUresult cuCtxGetCurrent(CUcontext *context) { return SET(context, current_context); }
CUresult cuCtxGetDevice(CUdevice *device) { return SET(device, current_context->device); }
CUresult cuCtxGetStreamPriorityRange(int *low, int *high) { return SET(low, *high = 0); }
CUresult create_handle(void **handle) { return SET(handle, malloc(1)); }

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  return SET(status, CU_STREAM_CAPTURE_STATUS_NONE);
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
  function(argument);
  return CUDA_SUCCESS;
}

// Memory. Pages that nothing writes cost nothing, so no allocation is freed.

CUresult allocate_memory(void **address, size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *address = mmap(NULL, size + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
  return *address == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags flags) {
  return SET(size, 2 << 20);
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT) return cuCtxGetCurrent(value);
  if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) return cuCtxGetDevice(value);
  return SET((int *)value, CU_MEMORYTYPE_DEVICE);
}

CUresult copy_memory(void *destination, const void *source, size_t size) {
  memmove(destination, source, size);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void *destination, CUdeviceptr source, size_t size, CUstream stream) {
  dprintf(log_descriptor, "wait\n");  // XLA reads a predicate or an offset in this way
  return copy_memory(destination, (void *)source, size);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr destination, CUdeviceptr source, size_t size, CUstream stream) {
  dprintf(log_descriptor, "launch copy\n");
  return copy_memory((void *)destination, (void *)source, size);
}

CUresult log_memset(void) {
  dprintf(log_descriptor, "launch memset\n");
  return CUDA_SUCCESS;
}

// Kernels. A module is a copy of its cubin.

static Elf64_Shdr *get_sections(const void *image) {
  return (Elf64_Shdr *)((char *)image + ((Elf64_Ehdr *)image)->e_shoff);
}

static Elf64_Shdr *find_section(const void *image, const char *prefix, const char *suffix) {
  const Elf64_Ehdr *header = image;
  Elf64_Shdr *sections = get_sections(image);
  for (int i = 0; i < header->e_shnum; i++) {
    const char *name = (char *)image + sections[header->e_shstrndx].sh_offset + sections[i].sh_name;
    if (!strncmp(name, prefix, strlen(prefix)) && !strcmp(name + strlen(prefix), suffix)) {
      return &sections[i];
    }
  }
  return NULL;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  if (memcmp(image, ELFMAG, SELFMAG)) return CUDA_ERROR_INVALID_IMAGE;
  size_t size = (char *)(get_sections(image) + ((Elf64_Ehdr *)image)->e_shnum) - (char *)image;
  return SET(module, memcpy(malloc(size), image, size));
}

CUresult cuModuleGetGlobal(CUdeviceptr *address, size_t *size, CUmodule module, const char *name) {
  Elf64_Shdr *table = find_section(module, ".symtab", "");
  Elf64_Sym *symbols = (Elf64_Sym *)((char *)module + table->sh_offset);
  const char *names = (char *)module + get_sections(module)[table->sh_link].sh_offset;
  for (size_t i = 0; i < table->sh_size / sizeof *symbols; i++) {
    if (strcmp(names + symbols[i].st_name, name)) continue;
    if (size) *size = symbols[i].st_size;
    return allocate_memory((void **)address, symbols[i].st_size);
  }
  return CUDA_ERROR_NOT_FOUND;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  Elf64_Shdr *shared = find_section(module, ".nv.shared.", name);
  int static_bytes = shared ? shared->sh_size : 0;
  // From compute capability 9.0, the section also holds the driver's reservation.
  if (MAJOR >= 9 && static_bytes >= RESERVED_SHARED_BYTES) static_bytes -= RESERVED_SHARED_BYTES;
  *function = malloc(sizeof **function);
  **function = (struct CUfunc_st){strdup(name), static_bytes, DEFAULT_SHARED_BYTES - static_bytes};
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  return SET(value, attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES ? function->static_bytes : 0);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  if (function->static_bytes + value > SHARED_MEMORY_KIB_PER_BLOCK << 10) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return SET(&function->max_dynamic_bytes, value);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned dynamic_bytes,
                        CUstream stream, void **parameters, void **extra) {
  // Each size is at least 1, since 0 wraps.
  if (grid_x - 1 >= INT32_MAX || grid_y - 1 >= UINT16_MAX || grid_z - 1 >= UINT16_MAX ||
      block_x * block_y * block_z - 1 >= MAX_THREAD_COUNT ||
      dynamic_bytes > (unsigned)function->max_dynamic_bytes) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  dprintf(log_descriptor, "launch %s\n", function->name);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters,
                          void **extra) {
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ,
                        config->blockDimX, config->blockDimY, config->blockDimZ,
                        config->sharedMemBytes, config->hStream, parameters, extra);
}
