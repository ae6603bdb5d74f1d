// The warp that loads weights, by TMA. It needs nothing of the previous GEMM, so it runs ahead.
#pragma once

#include "gemm/hopper/scale_loaders.cuh"

// The blocks of a cluster each fetch a part of the tile's rows, for all of them.
constexpr int kPartRows = kTileRows / kCluster, kPartFeatures = kTileFeatures / kCluster;

// While memory is the limit, weights that no one else needs leave L2 first. Not so where a stage
// takes half of a cache line, and the next comes back for the rest.
constexpr bool kStreams = kTileTokens < 128 && kStageWeightBytes == 128;

// The map's dimensions are (byte, row, half, group of eight rows, expert and column block).
DEVICE void load_weights(const GemmParams& params, Ring ring) {
  const int stages = stage_count(params), part = blockIdx.x % kCluster;
  for (TileSchedule schedule(params); !schedule.done(); schedule.advance()) {
    const Work work = schedule.work();
    const ScaleBlocks scales(params, work);
    const u64 policy = cache_policy(kStreams && work.tokens.alone());
    const int feature = work.first_feature + part * kPartFeatures;
    const int first_block = work.tokens.expert() * params.column_blocks;
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, ring.advance()) {
      const int byte = stage * kStageWeightBytes, block = params.column_blocks > 1 ? byte / 128 : 0;
      const int at[] = {byte - block * 128, kGated ? 0 : feature, 0, kGated ? feature / 8 : 0,
                        first_block + block};
      ring.wait_until_empty();
      if (!elect_one_lane()) continue;
      params.weights.load_box<kCluster>(
          shared_address(ring.weights()) + part * kPartRows * kStageWeightBytes, at, ring.full(),
          policy);
      const int scale_bytes = kCopiesScaleBlocks ? scales.copy(ring, stage, policy) : 0;
      ring.full().arrive_expecting(kTileRows * kStageWeightBytes + scale_bytes);
    }
  }
}
