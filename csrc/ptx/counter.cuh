// Counters in global memory, by which blocks share out work and say that it is done.
#pragma once

#include "ptx/types.cuh"

// Whoever reads the new count also sees what was written before it.
DEVICE void count_down(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], -1;" ::"l"(counter) : "memory");
}

// Counts up once for the whole warp, and returns the count before. After a branch on the lane,
// ptxas would no longer keep the caller's values in uniform registers.
DEVICE u32 take_number(int* counter) {
  u32 count = 0;
  asm volatile(
      "{ .reg .pred first; setp.eq.u32 first, %2, 0;"
      "@first atom.relaxed.gpu.global.inc.u32 %0, [%1], 0xffffffff; }"
      : "+r"(count)
      : "l"(counter), "r"(lane_index()));
  return uniform(count);
}

DEVICE int read_count(const int* counter) {
  int count;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}
