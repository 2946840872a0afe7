// What the library's files share. Python reads and sets the variables that start with sim_ (see card.py).
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <driver_types.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_CARDS = 16, MOST_ALLOCATIONS = 1 << 16 };

// An H100 SXM's limits.
enum { SHARED_BYTES_PER_BLOCK = 232448, SHARED_BYTES_PER_MULTIPROCESSOR = 233472, THREADS_PER_BLOCK = 1024 };

typedef struct {
  uint64_t start, bytes, card;
} Allocation;

extern __thread int current_card;
extern uint64_t sim_contexts[MOST_CARDS];  // 1 for each card that this process has used
extern int sim_sticky_error;               // once a kernel has faulted, every later call fails
extern Allocation sim_allocations[MOST_ALLOCATIONS];
extern int sim_allocation_count;

int card_count(void);
uint64_t card_capacity(void);
uint64_t bytes_used_by_others(int card);
int is_used_by_others(int card);
void open_context(void);

// Notes the error for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error);
const char *cudaGetErrorString(cudaError_t error);
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int card);
