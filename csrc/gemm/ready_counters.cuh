// Per-expert ready counters: the up GEMM signals the rows it has stored, and the down GEMM or
// `requantize` waits.
//
// Either the down GEMM waits for the whole up GEMM, or, given the counters, only for the expert at
// hand. Its blocks then fill the multiprocessors that the up GEMM's last tiles leave idle. They
// cannot starve it, since none starts before all of the up GEMM's blocks have.
#pragma once

#include "gemm/work_tile.cuh"
#include "ptx/global.cuh"
#include "ptx/launch.cuh"

// Without dependent launch, the up GEMM has always ended.
DEVICE bool has_ready_counters(const GemmParams& params) {
  return kHasHopperInstructions && params.ready_counters;
}

// A consumer warp of the up GEMM. A signal makes it wait for its stores, so it lets tiles pile up,
// one in each lane, until the next kernel is about to start.
template <class Gemm>
struct ReadySignaler {
  const GemmParams& params;
  int expert = -1;

  DEVICE void tile_stored(const WorkTile& work, u32 count) {
    if (lane_index() == count % 32) expert = work.tokens.expert();
    if (work.late || count % 32 >= 32 - Gemm::kConsumerGroups) signal();
  }

  DEVICE void signal() {
    __syncwarp();
    if (has_ready_counters(params) && expert >= 0)
      decrement_release(params.ready_counters + expert);
    expert = -1;
  }
};

// A producer warp of the down GEMM that reads rows.
template <class Gemm>
struct ReadyWaiter {
  const GemmParams& params;
  int first_ready = 0, end_of_ready = 0;

  DEVICE void begin() const {
    if (!has_ready_counters(params)) wait_for_previous_kernel();
  }

  // The lanes look at 32 experts at once, so that few tiles wait for a load.
  DEVICE void wait(int expert) {
    while (has_ready_counters(params) && (expert < first_ready || expert >= end_of_ready)) {
      const int own = min(expert + lane_index(), params.weights.experts - 1);
      const u32 unfinished = __ballot_sync(kAllLanes, load_acquire(params.ready_counters + own));
      first_ready = expert;
      end_of_ready = expert + __clz(__brev(unfinished));
      __syncwarp();
      if constexpr (Gemm::kUsesTma) fence_proxy_async_global();
    }
  }

  // Later kernels take the end of this one for the end of both.
  DEVICE void end() const {
    if (blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
  }
};
