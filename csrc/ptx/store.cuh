// Stores to global memory under a predicate, where the compiler would branch.
#pragma once

#include "ptx/types.cuh"

DEVICE void store_if(bool enabled, void* address, uint4 words) {
  asm volatile(
      "{ .reg .pred enabled; setp.ne.b32 enabled, %0, 0;"
      "@enabled st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(int(enabled)),
      "l"(address), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w));
}

DEVICE void store_if(bool enabled, void* address, uint2 words) {
  asm volatile(
      "{ .reg .pred enabled; setp.ne.b32 enabled, %0, 0;"
      "@enabled st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(int(enabled)),
      "l"(address), "r"(words.x), "r"(words.y));
}
