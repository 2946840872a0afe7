// The CUDA runtime, as far as torch uses it: devices, errors, streams, events and graphs.
// Work is done as soon as it is launched, so waiting only reports errors.
#include "simulator.h"

#include <dlfcn.h>

#define DOES_NOTHING(name) \
  cudaError_t name() { return cudaSuccess; }

__thread int current_card;
int sim_sticky_error;
uint64_t sim_waits[MOST_CARDS];  // calls of cudaDeviceSynchronize
uint64_t sim_replays;
double sim_clock;                // in seconds; each piece of work adds an invented time
uint64_t sim_capturing_graph;    // or 0
cudaStream_t sim_capturing_stream;
cudaError_t (*sim_on_replay)(uint64_t graph);
void (*sim_on_destroy)(uint64_t graph);

// Errors

static __thread cudaError_t last_error;

cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaError_t cudaPeekAtLastError(void) { return sim_sticky_error ? sim_sticky_error : last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

const char *cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorInvalidKernelImage: return "device kernel image is invalid";
    case cudaErrorInvalidResourceHandle: return "invalid resource handle";
    case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
    case cudaErrorAssert: return "device-side assert triggered";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorNotSupported: return "the simulated GPU cannot run a native CUDA kernel";
    default: return "the simulated GPU failed; its traceback is above";
  }
}

// Devices

cudaError_t cudaGetDeviceCount(int *count) {
  *count = card_count();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int *card) {
  *card = current_card;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int card) {
  if (card < 0 || card >= card_count()) return fail(cudaErrorInvalidDevice);
  current_card = card;
  open_context();
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
  *version = CUDA_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }

static const struct cudaDeviceProp H100 = {
    .name = "Simulated H100",  // the product knows invented times by the first word
    .major = 9,
    .multiProcessorCount = 132,
    .warpSize = 32,
    .maxThreadsPerBlock = THREADS_PER_BLOCK,
    .maxThreadsPerMultiProcessor = 2048,
    .regsPerBlock = 65536,
    .regsPerMultiprocessor = 65536,
    .sharedMemPerBlock = 48 << 10,
    .sharedMemPerBlockOptin = SHARED_BYTES_PER_BLOCK,
    .sharedMemPerMultiprocessor = SHARED_BYTES_PER_MULTIPROCESSOR,
    .l2CacheSize = 50 << 20,
    .memoryBusWidth = 5120,
    .maxGridSize = {INT32_MAX, 65535, 65535},
};

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int card) {
  *properties = H100;
  properties->totalGlobalMem = card_capacity();
  properties->uuid.bytes[15] = card;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int card) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = H100.major; break;
    case cudaDevAttrMultiProcessorCount: *value = H100.multiProcessorCount; break;
    case cudaDevAttrWarpSize: *value = H100.warpSize; break;
    case cudaDevAttrMaxRegistersPerBlock: *value = H100.regsPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = H100.sharedMemPerBlockOptin; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = H100.sharedMemPerMultiprocessor; break;
    case cudaDevAttrGlobalMemoryBusWidth: *value = H100.memoryBusWidth; break;
    case cudaDevAttrClockRate: *value = 1980000; break;  // kHz
    case cudaDevAttrMemoryClockRate: *value = 2619000; break;
    default: *value = 0;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int card, int peer) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (status) *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// Streams and events

static cudaError_t wait_for_work(void) {
  open_context();
  if (sim_sticky_error) return fail(sim_sticky_error);
  return sim_capturing_graph ? fail(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
  sim_waits[current_card]++;
  return wait_for_work();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for_work(); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for_work(); }

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  *stream = aligned_alloc(64, 64);  // torch keeps a stream's kind in the low bits of its address
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  return cudaStreamCreateWithFlags(stream, flags);
}

struct CUevent_st {
  double recorded_at;
};

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  *event = calloc(1, sizeof **event);
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  free(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->recorded_at = sim_clock;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = (end->recorded_at - start->recorded_at) * 1e3;
  return cudaSuccess;
}

DOES_NOTHING(cudaEventQuery)
DOES_NOTHING(cudaStreamQuery)
DOES_NOTHING(cudaStreamWaitEvent)
DOES_NOTHING(cudaStreamDestroy)

// Graphs. Here one is only a number; timeline.py keeps its work.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  static uint64_t graphs;
  if (!stream || sim_capturing_graph) return fail(cudaErrorStreamCaptureUnsupported);
  sim_capturing_graph = ++graphs;
  sim_capturing_stream = stream;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, uint64_t *graph) {
  *graph = sim_capturing_graph;
  sim_capturing_graph = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  int is_capturing = sim_capturing_graph && stream == sim_capturing_stream;
  *status = is_capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, uint64_t *id,
                                     uint64_t *graph, void *dependencies, void *edges, size_t *dependency_count) {
  if (id) *id = sim_capturing_graph;
  if (graph) *graph = sim_capturing_graph;
  if (dependency_count) *dependency_count = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(uint64_t graph, void *nodes, size_t *count) {
  *count = 1;  // or torch warns that the graph is empty
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(uint64_t *executable, uint64_t graph, unsigned long long flags) {
  *executable = graph;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(uint64_t executable, cudaStream_t stream) {
  sim_replays++;
  return sim_sticky_error ? fail(sim_sticky_error) : sim_on_replay(executable);
}

cudaError_t cudaGraphExecDestroy(uint64_t executable) {
  if (sim_on_destroy) sim_on_destroy(executable);
  return cudaSuccess;
}

DOES_NOTHING(cudaGraphDestroy)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)

// ATen's own CUDA kernels are replaced in aten.py. One that is reached all the same must not pass in silence.

cudaError_t cudaLaunchKernel() { return fail(cudaErrorNotSupported); }
cudaError_t cudaLaunchKernelExC() { return fail(cudaErrorNotSupported); }
cudaError_t __cudaLaunchKernel() { return fail(cudaErrorNotSupported); }
DOES_NOTHING(__cudaPushCallConfiguration)
DOES_NOTHING(__cudaPopCallConfiguration)
DOES_NOTHING(__cudaGetKernel)
DOES_NOTHING(cudaFuncSetAttribute)
