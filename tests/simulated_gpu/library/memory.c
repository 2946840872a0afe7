// A card's memory is host memory that is only backed once it is touched, so a dry run can "fill" 80 GiB.
//
// Processes share a card's capacity. Each holds a lock on as many bytes of the card's file as it has allocated, and
// one more for its context. Linux drops the lock when the process ends, just as the driver frees its memory.
#include "simulator.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

Allocation sim_allocations[MOST_ALLOCATIONS];
int sim_allocation_count;
uint64_t sim_contexts[MOST_CARDS];

static uint64_t own_bytes[MOST_CARDS];
static pthread_mutex_t allocating = PTHREAD_MUTEX_INITIALIZER;
static const off_t ROOM_FOR_EACH_PROCESS = (off_t)1 << 40, END_OF_FILE = INT64_MAX;

static long setting(const char *name, long usual) {
  const char *text = getenv(name);
  return text && *text ? atol(text) : usual;
}

int card_count(void) {
  long count = setting("SIM_GPUS", 1);
  return count < MOST_CARDS ? count : MOST_CARDS;
}

uint64_t card_capacity(void) { return (uint64_t)setting("SIM_MIB", 81559) << 20; }

static int card_file(int card) {
  static int files[MOST_CARDS];
  if (!files[card]) {
    char path[4096];
    snprintf(path, sizeof path, "%s/card-%d", getenv("SIM_CARDS"), card);
    files[card] = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  }
  return files[card];
}

static void publish_use(int card) {
  off_t start = getpid() * ROOM_FOR_EACH_PROCESS, length = own_bytes[card] + 1;
  struct flock used = {.l_type = F_WRLCK, .l_start = start, .l_len = length};
  struct flock rest = {.l_type = F_UNLCK, .l_start = start + length, .l_len = ROOM_FOR_EACH_PROCESS - length};
  fcntl(card_file(card), F_SETLK, &used);
  fcntl(card_file(card), F_SETLK, &rest);
}

// Linux names any one of the other processes' locks in a range, so the search goes on at both sides of it.
static uint64_t locked_by_others(int card, off_t start, off_t end, int count_contexts) {
  struct flock lock = {.l_type = F_WRLCK, .l_start = start, .l_len = end - start};
  if (start >= end || fcntl(card_file(card), F_GETLK, &lock) || lock.l_type == F_UNLCK) return 0;
  return (count_contexts ? 1 : lock.l_len - 1) + locked_by_others(card, start, lock.l_start, count_contexts) +
         locked_by_others(card, lock.l_start + lock.l_len, end, count_contexts);
}

uint64_t bytes_used_by_others(int card) { return locked_by_others(card, 0, END_OF_FILE, 0); }

int is_used_by_others(int card) { return locked_by_others(card, 0, END_OF_FILE, 1) > 0; }

void open_context(void) {
  if (sim_contexts[current_card]) return;
  sim_contexts[current_card] = 1;
  publish_use(current_card);
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total) {
  open_context();
  uint64_t used = own_bytes[current_card] + bytes_used_by_others(current_card);
  *total = card_capacity();
  *free_bytes = used < *total ? *total - used : 0;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **address, size_t bytes) {
  size_t free_bytes, total;
  pthread_mutex_lock(&allocating);
  cudaMemGetInfo(&free_bytes, &total);
  void *start = MAP_FAILED;
  if (bytes <= free_bytes && sim_allocation_count < MOST_ALLOCATIONS)
    start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start != MAP_FAILED) {
    *address = start;
    sim_allocations[sim_allocation_count++] = (Allocation){(uint64_t)start, bytes, current_card};
    own_bytes[current_card] += bytes;
    publish_use(current_card);
  }
  pthread_mutex_unlock(&allocating);
  return start == MAP_FAILED ? fail(cudaErrorMemoryAllocation) : cudaSuccess;
}

static Allocation *allocation_at(uint64_t address) {
  for (Allocation *found = sim_allocations; found < sim_allocations + sim_allocation_count; found++)
    if (found->start <= address && address < found->start + found->bytes) return found;
  return NULL;
}

cudaError_t cudaFree(void *address) {
  pthread_mutex_lock(&allocating);
  Allocation *found = allocation_at((uint64_t)address);
  if (found) {
    munmap(address, found->bytes);
    own_bytes[found->card] -= found->bytes;
    publish_use(found->card);
    *found = sim_allocations[--sim_allocation_count];
  }
  pthread_mutex_unlock(&allocating);
  return cudaSuccess;
}

// Triton's launcher asks this to refuse a CPU tensor.
CUresult cuPointerGetAttribute(void *answer, CUpointer_attribute attribute, CUdeviceptr address) {
  if (!allocation_at(address)) return CUDA_ERROR_INVALID_VALUE;
  *(CUdeviceptr *)answer = address;
  return CUDA_SUCCESS;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
  Allocation *found = allocation_at((uint64_t)address);
  *attributes = (struct cudaPointerAttributes){
      .type = found ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered, .device = found ? found->card : 0};
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **address, size_t bytes, unsigned flags) {
  return posix_memalign(address, 4096, bytes) ? fail(cudaErrorMemoryAllocation) : cudaSuccess;
}

cudaError_t cudaFreeHost(void *address) {
  free(address);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
  memmove(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
  return cudaMemcpy(to, from, bytes, kind);
}

cudaError_t cudaMemsetAsync(void *to, int byte, size_t bytes, cudaStream_t stream) {
  memset(to, byte, bytes);
  return cudaSuccess;
}
