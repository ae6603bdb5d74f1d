// The grouped GEMM for Hopper: persistent blocks of one producer warpgroup and some consumers.
//
// The up GEMM gathers tokens, applies the activation and writes rows sorted by expert. The down
// GEMM reads those rows and writes each to its slot.
#include "gemm/hopper/epilogue.cuh"
#include "gemm/hopper/mainloops.cuh"
#include "gemm/hopper/token_loader.cuh"
#include "gemm/hopper/weight_loader.cuh"

struct Shared {
  Stages stages;
  WriterMemory writer;
  StageControl control;
};
static_assert(sizeof(Shared) <= Config::kSharedBytes);

// Wide tiles need more registers than an even split gives them.
constexpr bool kTradesRegisters = Config::kConsumerRegisters > 0;

DEVICE void consume(const GemmParams& params, Ring ring, Consumer consumer, WriterMemory& memory) {
  const Turn turn{consumer.team()};
  if (turn.team == 1) {
    turn.pass();
    ring.skip(stage_count(params));
  }
  TileSchedule schedule(params, turn.team, kTeams);
  for (; !schedule.done(); schedule.advance()) {
    const Work work = schedule.work();
    Epilogue epilogue(params, work, consumer);
    Accumulators sums;
    turn.wait();
    multiply({params, work, consumer, ring}, sums);
    epilogue.finish(sums, memory);
    if (kTeams > 1) ring.skip(stage_count(params));
  }
}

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
      load_tokens(params, ring, threadIdx.x % 128 - 32);
    } else {
      load_weights(params, ring);
    }
  }
  // No block may leave while another can still arrive on its barriers.
  if (kCluster > 1) sync_cluster();
}
