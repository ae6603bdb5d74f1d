// The grouped GEMM on Hopper's wgmma and TMA: persistent blocks of some consumer warpgroups and one
// that loads.
#include "gemm/hopper/mainloops.cuh"
#include "gemm/hopper/weight_loader.cuh"
#include "gemm/token_loader.cuh"

// Wide tiles need more registers than an even split gives them.
constexpr bool kTradesRegisters = Config::kConsumerRegisters > 0;

extern "C" __global__ void __launch_bounds__(kThreads, Config::kResidentBlocks)
    gemm(const __grid_constant__ GemmParams params) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = warp_index();
  if (threadIdx.x == 32 * kConsumerWarps) params.weights.prefetch_map();
  if (!kGathersTokens && threadIdx.x == 32 * kConsumerWarps + 32) params.tokens.prefetch_map();
  shared.control.init();
  kCluster > 1 ? sync_cluster() : __syncthreads();
  if (kIsUp && warp == kConsumerWarps) prefetch_weights(params);

  // The down GEMM cannot start before the up GEMM has passed this wait. So it may read the routing
  // and load weights at once, and only its token loader has to wait.
  if (kIsUp) wait_for_previous_kernel();
  let_next_kernel_start();

  const Ring ring(shared.stages, shared.control);
  if (warp < kConsumerWarps) {
    if constexpr (kTradesRegisters) grow_registers<Config::kConsumerRegisters>();
    consume(params, ring, {warp}, shared.writer);
  } else {
    if constexpr (kTradesRegisters) shrink_registers<Config::kProducerRegisters>();
    if (warp > kConsumerWarps) {
      load_tokens(params, ring, threadIdx.x % 128 - kWeightThreads);
    } else {
      load_weights(params, ring);
    }
  }
  // No block may leave while another can still arrive on its barriers.
  if (kCluster > 1) sync_cluster();
}
