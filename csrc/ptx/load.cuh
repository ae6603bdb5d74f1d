// Loads under a predicate. Given a conditional, the compiler may wait for one to start the next.
#pragma once

#include "ptx/types.cuh"

// Zeros unless `enabled`. It goes past the L1 cache.
DEVICE uint4 load_if(bool enabled, const void* address) {
  uint4 words{};
  asm volatile(
      "{ .reg .pred enabled; setp.ne.b32 enabled, %4, 0;"
      "@enabled ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%5]; }"
      : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
      : "r"(int(enabled)), "l"(address)
      : "memory");
  return words;
}
