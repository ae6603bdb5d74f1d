// The warp that loads weights, by TMA. It needs nothing of the previous GEMM, so it runs ahead.
#pragma once

#include "gemm/hopper/scale_loaders.cuh"

// The blocks of a cluster each fetch a part of the tile's rows, for all of them.
constexpr int kPartRows = kTileRows / kCluster, kPartFeatures = kTileFeatures / kCluster;

// The map's dimensions are (byte, row, half, group of eight rows, expert and column block).
struct WeightBox {
  int at[5];

  DEVICE WeightBox(const GemmParams& params, int expert, int feature, int stage) {
    const int byte = stage * kStageWeightBytes, block = params.column_blocks > 1 ? byte / 128 : 0;
    at[0] = byte - block * 128;
    at[1] = kGated ? 0 : feature;
    at[2] = 0;
    at[3] = kGated ? feature >> 3 : 0;
    at[4] = expert * params.column_blocks + block;
  }
};

// Memory would idle while tokens are routed. With enough of them nearly every expert is chosen, so
// this guesses the block's first work, and brings its first stages into L2.
DEVICE void prefetch_weights(const GemmParams& params) {
  const int parts = ceil_div(params.features, kPartFeatures), stages = stage_count(params);
  if (!elect_one_lane()) return;
  for (int i = 0; i < params.prefetch_stages; ++i) {
    const int part = blockIdx.x + i / stages * gridDim.x, expert = part / parts;
    if (expert >= params.experts) return;
    params.weights.prefetch_box(
        WeightBox(params, expert, part % parts * kPartFeatures, i % stages).at);
  }
}

DEVICE void load_weights(const GemmParams& params, Ring ring) {
  const u64 policy = cache_policy(params.weights_read_once);
  const int stages = stage_count(params), part = blockIdx.x % kCluster;
  for (TileSchedule schedule(params); !schedule.done(); schedule.advance()) {
    const Work work = schedule.work();
    const ScaleBlocks scales(params, work);
    const int feature = work.first_feature + part * kPartFeatures;
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, ring.advance()) {
      ring.wait_until_empty();
      if (!elect_one_lane()) continue;
      params.weights.load_box<kCluster>(
          shared_address(ring.weights()) + part * kPartRows * kStageWeightBytes,
          WeightBox(params, work.tokens.expert(), feature, stage).at, ring.full(), policy);
      const int scale_bytes = kCopiesScaleBlocks ? scales.copy(ring, stage, policy) : 0;
      ring.full().arrive_expecting(kTileRows * kStageWeightBytes + scale_bytes);
    }
  }
}
