// The grouped GEMM on mma.sync and cp.async, for every card but Hopper: persistent blocks of some
// consumer warpgroups and one that loads.
#include "gemm/mma/mainloops.cuh"
#include "gemm/mma/weight_loader.cuh"
#include "gemm/token_loader.cuh"

static_assert(kTeams == 1 && kCluster == 1);

extern "C" __global__ void __launch_bounds__(kThreads, Config::kResidentBlocks)
    gemm(const __grid_constant__ GemmParams params) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  shared.control.init();
  __syncthreads();

  // As on Hopper, only the token loader of the down GEMM has to wait for the up GEMM.
  if (kIsUp) wait_for_previous_kernel();
  let_next_kernel_start();

  const Ring ring(shared.stages, shared.control);
  const int warp = warp_index(), loader = threadIdx.x % 128;
  if (warp < kConsumerWarps) {
    consume(params, ring, {warp}, shared.writer);
  } else if (warp < kConsumerWarps + kWeightThreads / 32) {
    load_weights(params, ring, loader);
  } else {
    load_tokens(params, ring, loader - kWeightThreads);
  }
}
