// Answers one query: nvidia-smi --query-gpu=uuid,memory.used,utilization.gpu --format=csv,noheader,nounits
#include "simulator.h"

#include <stdio.h>

enum { CONTEXT_MIB = 500 };  // about what a real one takes; here it is only reported

int main(int count, char **arguments) {
  if (count != 3 || strcmp(arguments[1], "--query-gpu=uuid,memory.used,utilization.gpu")) {
    fputs("the simulated nvidia-smi does not know that query\n", stderr);
    return 2;
  }
  for (int card = 0; card < card_count(); card++) {
    unsigned long mib = (bytes_used_by_others(card) >> 20) + CONTEXT_MIB * is_used_by_others(card);
    printf("GPU-00000000-0000-0000-0000-%012x, %lu, 0\n", card, mib);
  }
  return 0;
}
