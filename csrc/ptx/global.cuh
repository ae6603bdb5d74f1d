// Global memory: predicated accesses, where the compiler would branch or wait, and ordered ones.
#pragma once

#include "ptx/types.cuh"

// Zeros unless `enabled`.
#define DEFINE_LOAD_IF(name, opcode)                                 \
  DEVICE uint4 name(bool enabled, const void* address) {             \
    uint4 words{};                                                   \
    asm volatile(                                                    \
        "{ .reg .pred enabled; setp.ne.b32 enabled, %4, 0;"          \
        "@enabled " opcode ".v4.b32 {%0, %1, %2, %3}, [%5]; }"       \
        : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w) \
        : "r"(int(enabled)), "l"(address)                            \
        : "memory");                                                 \
    return words;                                                    \
  }
DEFINE_LOAD_IF(load_if, "ld.global.cg")  // past the L1 cache
DEFINE_LOAD_IF(load_cached_if, "ld.global")
DEFINE_LOAD_IF(load_relaxed_if, "ld.relaxed.gpu.global")
#undef DEFINE_LOAD_IF

#define DEFINE_STORE_IF(name, opcode)                                               \
  DEVICE void name(bool enabled, void* address, uint4 words) {                      \
    asm volatile(                                                                   \
        "{ .reg .pred enabled; setp.ne.b32 enabled, %0, 0;"                         \
        "@enabled " opcode ".v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(int(enabled)), \
        "l"(address), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w));      \
  }
DEFINE_STORE_IF(store_if, "st.global")
DEFINE_STORE_IF(store_streaming_if, "st.global.cs")
#undef DEFINE_STORE_IF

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

DEVICE void store_if(bool enabled, u16* address, u16 value) {
  asm volatile(
      "{ .reg .pred enabled; setp.ne.b32 enabled, %0, 0;"
      "@enabled st.global.u16 [%1], %2; }" ::"r"(int(enabled)),
      "l"(address), "h"(value));
}

// These two leave `target` as it is unless `enabled`. The first is for data that is read once.
DEVICE void load_streaming_if(bool enabled, const void* address, uint4& target) {
  asm volatile(
      "{ .reg .pred enabled; setp.ne.b32 enabled, %4, 0;"
      "@enabled ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%5]; }"
      : "+r"(target.x), "+r"(target.y), "+r"(target.z), "+r"(target.w)
      : "r"(int(enabled)), "l"(address));
}

template <int kBytes>
DEVICE void load_bits_if(bool enabled, const void* address, u32& target) {
  asm volatile(
      "{ .reg .pred enabled; setp.ne.b32 enabled, %1, 0; @enabled ld.global.u%3 %0, [%2]; }"
      : "+r"(target)
      : "r"(int(enabled)), "l"(address), "n"(8 * kBytes));
}

// It may race with `load_relaxed_if`.
DEVICE void store_relaxed(u16* address, u16 value) {
  asm volatile("st.relaxed.gpu.global.u16 [%0], %1;" ::"l"(address), "h"(value) : "memory");
}

// Orders this thread's accesses, and those that it has seen, for the whole GPU.
DEVICE void fence_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// L2 is coherent, so this is harmless even before the data is written.
DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Lets L2 forget 128 aligned bytes. They are undefined until they are written again.
DEVICE void discard_line(const void* address) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(address) : "memory");
}

// Whoever reads the new count also sees what was written before it.
DEVICE void decrement_release(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], -1;" ::"l"(counter) : "memory");
}

// Counts up once for the whole warp, and returns the count before. After a branch on the lane,
// ptxas would no longer keep the caller's values in uniform registers.
DEVICE u32 warp_fetch_increment(int* counter) {
  u32 count = 0;
  asm volatile(
      "{ .reg .pred first; setp.eq.u32 first, %2, 0;"
      "@first atom.relaxed.gpu.global.inc.u32 %0, [%1], 0xffffffff; }"
      : "+r"(count)
      : "l"(counter), "r"(lane_index()));
  return uniform(count);
}

DEVICE int load_acquire(const int* counter) {
  int count;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// Whoever acquires this value, on any GPU, sees all that this thread had seen or written.
DEVICE void store_release_sys(u64* address, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

DEVICE u64 load_acquire_sys(const u64* address) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

// Wall-clock time, which goes on while another process has the GPU.
DEVICE i64 nanoseconds() {
  i64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
