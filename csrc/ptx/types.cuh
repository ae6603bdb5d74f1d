// Basic types and arithmetic. No source includes a toolkit header, so NVRTC alone can build them.
#pragma once

#include "ptx/features.cuh"

#define DEVICE __device__ __forceinline__
#define CONSTEXPR __host__ __device__ constexpr

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

template <bool kCondition, class IfTrue, class IfFalse>
struct Choose {
  using Type = IfTrue;
};
template <class IfTrue, class IfFalse>
struct Choose<false, IfTrue, IfFalse> {
  using Type = IfFalse;
};
template <bool kCondition, class IfTrue, class IfFalse>
using Conditional = typename Choose<kCondition, IfTrue, IfFalse>::Type;

constexpr u32 kAllLanes = ~0u;

CONSTEXPR int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
CONSTEXPR int round_up(int value, int multiple) { return ceil_div(value, multiple) * multiple; }
CONSTEXPR int smaller(int a, int b) { return a < b ? a : b; }
CONSTEXPR int larger(int a, int b) { return a > b ? a : b; }

DEVICE float infinity() { return __int_as_float(0x7f800000); }

DEVICE int lane_index() { return threadIdx.x % 32; }

// Lane 0's value, which the compiler then knows to be the same in all lanes.
template <class T>
DEVICE T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

DEVICE int warp_index() { return uniform(threadIdx.x / 32); }

// True in one lane of a warp that calls it as a whole.
DEVICE bool elect_one_sync() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Keeps the compiler from moving the uses of a value across this point, or rearranging its maths.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class T, int kCount>
DEVICE void pin(T (&values)[kCount]) {
#pragma unroll
  for (T& value : values) pin(value);
}

// Hides how a value came about. Otherwise ptxas saves its register by working it out again in
// every pass of a loop. The whole warp must call it.
DEVICE u32 computed_once(u32 value) { return __shfl_sync(kAllLanes, value, lane_index()); }

// Over each aligned run of kLanes lanes. The whole warp must call these.
template <int kLanes = 32>
DEVICE float max_over_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <int kLanes = 32>
DEVICE float sum_over_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// Among four lanes that are kStride apart, word i of the j-th becomes word j of the i-th.
template <int kStride>
DEVICE void transpose_over_lanes(u32 (&words)[4]) {
  const auto trade = [](u32& first, u32& second, int distance) {
    const bool is_second = lane_index() & distance;
    const u32 other = __shfl_xor_sync(kAllLanes, is_second ? first : second, distance);
    first = is_second ? other : first, second = is_second ? second : other;
  };
  trade(words[0], words[1], kStride), trade(words[2], words[3], kStride);
  trade(words[0], words[2], 2 * kStride), trade(words[1], words[3], 2 * kStride);
}
