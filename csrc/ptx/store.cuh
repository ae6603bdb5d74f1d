// Stores to global memory under a predicate, where the compiler would branch, and discards.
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

DEVICE void store_if(bool enabled, float* address, float value) {
  asm volatile(
      "{ .reg .pred enabled; setp.ne.b32 enabled, %0, 0;"
      "@enabled st.global.f32 [%1], %2; }" ::"r"(int(enabled)),
      "l"(address), "f"(value));
}

// Lets L2 forget 128 aligned bytes. They are undefined until they are written again.
DEVICE void discard_line(const void* address) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(address) : "memory");
}
