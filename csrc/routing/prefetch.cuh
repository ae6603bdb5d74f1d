// Memory would idle while tokens are routed and sorted. The first token's experts are certain to
// be needed, so spare blocks choose those for themselves, and bring the start of each of their rows
// of up weights into L2.
#pragma once

#include "routing/sort.cuh"

DEVICE void prefetch_to_l2(const void* start, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes) : "memory");
#endif
}

constexpr int kPrefetchWarps = 4;  // of each block

// A warp's share, given the experts in its lanes.
DEVICE void prefetch_weights(const PrefetchParams& params, int own_expert, int slots, int warp) {
  for (int slot = 0; slot < slots; ++slot) {
    const int expert = __shfl_sync(kAllLanes, own_expert, slot);
    if (expert == kEmptySlot) continue;
    const u8* weights = params.weights + expert * params.expert_stride;
    for (int row = warp; row < params.rows; row += params.blocks * kPrefetchWarps) {
      if (lane_index() == 0) prefetch_to_l2(weights + row * params.row_stride, params.bytes);
    }
  }
}
