// The grouped GEMM on Hopper's wgmma and TMA: persistent and warp-specialised. The up GEMM gathers
// tokens and writes activated rows, sorted by expert. The down GEMM writes each row's result.
//
//   warps            role
//   kConsumerWarps   consumers: main loop and epilogue, in one group or as a ping-pong of two
//   the next         weight producer, by TMA, and tile scheduler
//   the last three   token producer, by cp.async or TMA; it also gathers scales
//
// pipeline.cuh and tile_scheduler.cuh have the tables of their barriers.
#include "gemm/epilogue.cuh"
#include "gemm/hopper/tokens_on_m.cuh"
#include "gemm/hopper/weight_loader.cuh"
#include "gemm/token_producer.cuh"
#include "gemm/unaligned_rows.cuh"
// The generated Config names the policies above.
#include "config.cuh"

using Gemm = GemmTraits<Config>;

// A consumer thread's work on one tile, with the weights as the MMA's M.
template <class Gemm>
class WeightsOnM {
 public:
  using Storage = typename Epilogue<Gemm>::Storage;

  DEVICE WeightsOnM(const GemmParams& params, const WorkTile& work, Consumer<Gemm> consumer)
      : params_(params), work_(work), consumer_(consumer), epilogue_(params, work, consumer) {}

  DEVICE void run(Pipeline<Gemm>& pipeline, Storage& storage) {
    Accumulators<Gemm> accum;
    OrderedBarrier<Gemm>{consumer_.group()}.wait();  // the main loop arrives
    if constexpr (Gemm::kFp8Tables) {
      if (!Gemm::kIsUp) pipeline.consumer_wait();
      epilogue_.prefetch_token_factors();
    }
    run_mainloop<Gemm>({params_, work_, consumer_, pipeline}, accum);
    epilogue_.run(accum, storage);
  }

 private:
  const GemmParams& params_;
  const WorkTile& work_;
  Consumer<Gemm> consumer_;
  Epilogue<Gemm> epilogue_;
};

using TileConsumer = Conditional<Gemm::kTokensOnM, TokensOnM<Gemm>, WeightsOnM<Gemm>>;

struct SharedStorage {
  Pipeline<Gemm>::Operands operands;
  TileConsumer::Storage epilogue;
  Pipeline<Gemm>::Control control;
};
static_assert(sizeof(SharedStorage) <= Gemm::kSharedBytes);

// The weight producer needs nothing of the previous GEMM, so it runs ahead.
DEVICE void produce_weights(const GemmParams& params, Pipeline<Gemm> pipeline) {
  using Box = WeightBox<Gemm>;
  // Weights that no one else needs leave L2 first. Not so where a stage takes half of a cache line,
  // and the next comes back for the rest.
  constexpr bool kStreams = Gemm::kStageWeightBytes == 128;
  const int k_blocks = num_k_blocks<Gemm>(params), part = blockIdx.x % Gemm::kCluster;
  const bool by_tma = !has_unaligned_rows<Gemm>(params);
  TileScheduler<Gemm> scheduler(params, pipeline.queue());
  scheduler.publish_first();
  for (WorkTileIterator<Gemm> tiles(pipeline.queue()); !tiles.done(); tiles.advance()) {
    const WorkTile work = tiles.current();
    const ScaleBlocks<Gemm> scales(params, work);
    const u64 policy = cache_policy(Gemm::kBatched || (kStreams && work.tokens.alone()));
    const int feature = work.first_feature + part * Box::kFeatures;
#pragma unroll 1
    for (int k_block = 0; k_block < k_blocks; ++k_block, pipeline.advance()) {
      const Box box(params, work.tokens.expert(), feature, k_block);
      pipeline.producer_acquire();
      if (!by_tma) {
        load_unaligned_rows(params.weights, work, pipeline, k_block, lane_index());
        pipeline.full().wait_for_cp_async_too();
        __syncwarp();
      }
      if (!elect_one_sync()) continue;
      if (by_tma) {
        const bool at_edge = kStreams && (k_block < params.edge_blocks[0] ||
                                          k_block >= k_blocks - params.edge_blocks[1]);
        const TensorMap& map = at_edge ? params.edge_map : params.weight_map;
        map.load_box<Gemm::kCluster>(
            shared_address(pipeline.weights()) + part * Box::kRows * Gemm::kStageWeightBytes,
            box.at, pipeline.full(), policy);
      }
      const auto copy = [&](u32 destination, const u8* source, int bytes) {
        cp_async_bulk(destination, source, bytes, pipeline.full(), policy);
      };
      const int scale_bytes = Gemm::kCopiesScales ? scales.load(pipeline, k_block, copy) : 0;
      pipeline.full().arrive_expect_tx(by_tma * Gemm::kTileRows * Gemm::kStageWeightBytes +
                                       scale_bytes);
    }
    scheduler.publish_next();
  }
  if (!by_tma) cp_async_wait_all();
}

DEVICE void consume(const GemmParams& params, Pipeline<Gemm> pipeline, Consumer<Gemm> consumer,
                    TileConsumer::Storage& storage) {
  const OrderedBarrier<Gemm> order{consumer.group()};
  WorkTileIterator<Gemm> tiles(pipeline.queue());
  ReadySignaler<Gemm> ready{params};
  // In ping-pong, each group skips the other's tiles and their stages.
  if (Gemm::kPingPong && order.group == 1) {
    order.arrive();
    pipeline.advance(num_k_blocks<Gemm>(params)), tiles.advance();
  }
  for (; !tiles.done(); tiles.advance()) {
    const WorkTile work = tiles.current();
    TileConsumer(params, work, consumer).run(pipeline, storage);
    if (Gemm::kIsUp) ready.tile_stored(work, tiles.count());
    if (Gemm::kPingPong) pipeline.advance(num_k_blocks<Gemm>(params)), tiles.advance();
  }
  if (Gemm::kIsUp) ready.signal();
}

extern "C" __global__ void __launch_bounds__(Gemm::kThreads, Gemm::kResidentBlocks)
    gemm(const __grid_constant__ GemmParams params) {
  constexpr int kWeightWarp = Gemm::kConsumerWarps, kTokenWarp = kWeightWarp + 1;
  extern __shared__ __align__(1024) u8 shared_bytes[];
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(shared_bytes);
  const int warp = warp_index();
  if (threadIdx.x == 32 * kWeightWarp && !has_unaligned_rows<Gemm>(params)) {
    params.weight_map.prefetch_map();
    if (params.edge_blocks[0]) params.edge_map.prefetch_map();
  }
  if (!Gemm::kGathersTokens && threadIdx.x == 32 * kTokenWarp) params.token_map.prefetch_map();
  shared.control.init();
  Gemm::kCluster > 1 ? cluster_sync() : __syncthreads();
  if (Gemm::kIsUp && warp == kWeightWarp) prefetch_weights<Gemm>(params);

  // The down GEMM cannot start before the up GEMM has passed this wait. So it may read the routing
  // and load weights at once, and only its token producer has to wait.
  if (Gemm::kIsUp) wait_for_previous_kernel();
  let_next_kernel_start();

  // Wide tiles need more registers than an even split gives them.
  constexpr bool kReallocates = Gemm::kConsumerRegisters > 0;
  const Pipeline<Gemm> pipeline(shared.operands, shared.control);
  if (warp < Gemm::kConsumerWarps) {
    if constexpr (kReallocates) warpgroup_reg_alloc<Gemm::kConsumerRegisters>();
    consume(params, pipeline, {warp}, shared.epilogue);
  } else {
    if constexpr (kReallocates) warpgroup_reg_dealloc<Gemm::kProducerRegisters>();
    if (warp > kWeightWarp) {
      produce_tokens(params, pipeline, threadIdx.x % 128 - Gemm::kWeightThreads);
    } else {
      produce_weights(params, pipeline);
    }
  }
  // No block may leave while another can still arrive on its barriers.
  if (Gemm::kCluster > 1) cluster_sync();
}
