// A rank's term of the sum: its input as it is, or its experts' results, finalized.
#pragma once

#include "comm/values.cuh"

// Slots are summed in FP32 and in order. The whole warp must call it.
DEVICE Bits contribution(const ContributionParams& params, int chunks, const Place& place) {
  constexpr int kInFlight = 128 / sizeof(Bits);
  const Bits base = params.base ? load_chunk(params.base, place.index) : Bits{};
  if (params.slots == 0) return base;

  Chunk sum{};
#pragma unroll 1
  for (int first = 0; first < params.slots; first += kInFlight) {
    // Lane i looks up slot `first + i`.
    u32 own_row = ~0u, own_weight = 0;
    if (const int slot = first + lane_index() % kInFlight; slot < params.slots) {
      const int index = place.token * params.token_stride + slot * params.slot_stride;
      own_row = params.row_of_slot ? params.row_of_slot[index] : index;
      if (params.weights) own_weight = load_bits(params.weights, params.weight_dtype, index);
    }

    Bits loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const u32 row = __shfl_sync(kAllLanes, own_row, i);
      const i64 index = u64{row} * u32(chunks) + place.chunk;
      loaded[i] = row < params.row_count ? load_chunk(params.rows, index) : Bits{};
    }
    // A skipped slot's weight may be anything, even NaN.
    const float given = params.weights ? from_bits(own_weight, params.weight_dtype) : 1;
    const float weight = own_row < params.row_count ? given : 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      sum = sum + loaded[i].widen().times(__shfl_sync(kAllLanes, weight, i));
    }
  }
  return Bits::round(sum.times(params.factor) + base.widen());
}
