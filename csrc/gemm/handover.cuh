// How the up GEMM hands its rows to the down GEMM.
//
// Either the down GEMM waits for the whole of it, or, given `unfinished`, only for the expert at
// hand. Its blocks then fill the multiprocessors that the up GEMM's last tiles leave idle. They
// cannot starve it, since none starts before all of the up GEMM's blocks have.
#pragma once

#include "gemm/shape.cuh"
#include "ptx/counter.cuh"
#include "ptx/launch.cuh"

// Without dependent launch, the up GEMM has always ended.
DEVICE bool goes_by_expert(const GemmParams& params) {
  return kHasHopperInstructions && params.unfinished;
}

// A warp of the up GEMM. Handing over makes it wait for its stores, so it lets tiles pile up, one
// in each lane, until the down GEMM is about to start.
class Giver {
 public:
  DEVICE Giver(const GemmParams& params) : params_(params) {}

  DEVICE void stored(const Work& work, u32 step) {
    if (lane_index() == step % 32) expert_ = work.tokens.expert();
    if (work.late || step % 32 >= 32 - kTeams) hand_over();
  }

  DEVICE void hand_over() {
    __syncwarp();
    if (goes_by_expert(params_) && expert_ >= 0) count_down(params_.unfinished + expert_);
    expert_ = -1;
  }

 private:
  const GemmParams& params_;
  int expert_ = -1;
};

// A warp of the down GEMM that reads rows.
class Receiver {
 public:
  DEVICE Receiver(const GemmParams& params) : params_(params) {
    if (!kIsUp && !goes_by_expert(params)) wait_for_previous_kernel();
  }

  // The lanes look at 32 experts at once, so that few tiles wait for a load.
  DEVICE void wait_for(int expert) {
    while (goes_by_expert(params_) && (expert < first_ready_ || expert >= end_of_ready_)) {
      const int own = min(expert + lane_index(), params_.experts - 1);
      const u32 unfinished = __ballot_sync(kAllLanes, read_count(params_.unfinished + own));
      first_ready_ = expert;
      end_of_ready_ = expert + __clz(__brev(unfinished));
      __syncwarp();
      if constexpr (Config::kUsesTma) fence_for_async_reads_of_global();
    }
  }

  // Later kernels take the end of this one for the end of both.
  DEVICE void finish() const {
    if (blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
  }

 private:
  const GemmParams& params_;
  int first_ready_ = 0, end_of_ready_ = 0;
};
