// The CUDA driver, as far as Triton's launcher uses it. It refuses what the driver's documentation says it does.
#include "simulator.h"

uint64_t sim_launches;  // of Triton kernels; one that is recorded in a graph counts once
uint64_t sim_loaded_kernels;
CUresult (*sim_on_launch)(CUfunction function, const unsigned *grid, unsigned threads, CUstream stream, void **values);

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int *version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

// The driver and the runtime give their errors and attributes the same numbers.

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = cudaGetErrorString((cudaError_t)error);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice card) {
  return (CUresult)cudaDeviceGetAttribute(value, (enum cudaDeviceAttr)attribute, card);
}

CUresult cuDeviceGetCount(int *count) {
  *count = card_count();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *card, int index) {
  *card = index;
  return CUDA_SUCCESS;
}

// Contexts. Each card has one, whose handle is never null.

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice card) {
  *context = (CUcontext)(uintptr_t)(card + 1);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice card, unsigned *flags, int *is_active) {
  *flags = 0;
  *is_active = sim_contexts[card];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) { return cuDevicePrimaryCtxRetain(context, current_card); }

CUresult cuCtxGetDevice(CUdevice *card) { return cuDeviceGet(card, current_card); }

CUresult cuCtxSetCurrent(CUcontext context) { return CUDA_SUCCESS; }

CUresult cuCtxGetLimit(size_t *value, CUlimit limit) {
  *value = 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return CUDA_SUCCESS; }

// Kernels. A module holds one, and its handle tells the card that it was loaded on.

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  static uintptr_t modules;
  if (memcmp(image, "\177ELF", 4)) return CUDA_ERROR_INVALID_IMAGE;
  open_context();
  sim_loaded_kernels++;
  *module = (CUmodule)(__atomic_add_fetch(&modules, 1, __ATOMIC_RELAXED) * MOST_CARDS + current_card);
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  sim_loaded_kernels--;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? THREADS_PER_BLOCK : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) { return CUDA_SUCCESS; }

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **values, void **extra) {
  unsigned grid[] = {config->gridDimX, config->gridDimY, config->gridDimZ};
  if (sim_sticky_error) return sim_sticky_error;
  if ((uintptr_t)function % MOST_CARDS != (uintptr_t)current_card) return CUDA_ERROR_INVALID_HANDLE;
  if (grid[0] > INT32_MAX || grid[1] > 65535 || grid[2] > 65535) return CUDA_ERROR_INVALID_VALUE;
  if (config->blockDimX > THREADS_PER_BLOCK || config->sharedMemBytes > SHARED_BYTES_PER_BLOCK)
    return CUDA_ERROR_INVALID_VALUE;
  sim_launches++;
  return sim_on_launch(function, grid, config->blockDimX, config->hStream, values);
}

// A TMA descriptor is opaque, so ours holds what launches.py needs. Dimensions go from the innermost outwards.

enum { MOST_DIMENSIONS = 5, LONGEST_BOX_SIDE = 256, ALIGNMENT = 16 };

typedef struct {
  uint64_t address, rank, sizes[MOST_DIMENSIONS], strides[MOST_DIMENSIONS];  // in elements
} TensorMap;

static unsigned element_bytes(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8: return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16: return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT64:
    case CU_TENSOR_MAP_DATA_TYPE_INT64:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT64: return 8;
    default: return 4;
  }
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *encoded, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *stride_bytes, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (!rank || rank > MOST_DIMENSIONS || (uintptr_t)address % ALIGNMENT || (uintptr_t)encoded % 64)
    return CUDA_ERROR_INVALID_VALUE;
  unsigned row_bytes = box[0] * element_bytes(type);
  if (row_bytes % ALIGNMENT || (swizzle && row_bytes > 16u << swizzle)) return CUDA_ERROR_INVALID_VALUE;

  TensorMap map = {.address = (uintptr_t)address, .rank = rank, .strides = {1}};
  for (unsigned dim = 0; dim < rank; dim++) {
    if (!sizes[dim] || sizes[dim] > 1ull << 32 || !box[dim] || box[dim] > LONGEST_BOX_SIDE)
      return CUDA_ERROR_INVALID_VALUE;
    map.sizes[dim] = sizes[dim];
  }
  for (unsigned dim = 1; dim < rank; dim++) {
    if (stride_bytes[dim - 1] % ALIGNMENT || stride_bytes[dim - 1] >= 1ull << 40) return CUDA_ERROR_INVALID_VALUE;
    map.strides[dim] = stride_bytes[dim - 1] / element_bytes(type);
  }
  memset(encoded, 0, sizeof *encoded);
  memcpy(encoded, &map, sizeof map);
  return CUDA_SUCCESS;
}
