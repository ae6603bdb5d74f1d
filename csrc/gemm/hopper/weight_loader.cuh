// The warp that loads weights, by TMA. It needs nothing of the previous GEMM, so it runs ahead.
#pragma once

#include "gemm/scale_loaders.cuh"

// The blocks of a cluster each fetch a part of the tile's rows, for all of them.
constexpr int kPartRows = kTileRows / kCluster, kPartFeatures = kTileFeatures / kCluster;

// While memory is the limit, weights that no one else needs leave L2 first. Not so where a stage
// takes half of a cache line, and the next comes back for the rest.
constexpr bool kStreams = kTileTokens < 128 && kStageWeightBytes == 128;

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

// Memory would idle while tokens are routed. If most experts will be chosen, the block can guess
// its first work, and bring the first stages of that into L2.
DEVICE void prefetch_weights(const GemmParams& params) {
  constexpr int kStageBytes = Config::kResidentBlocks * kPartRows * kStageWeightBytes;
  const int parts = ceil_div(params.features, kPartFeatures), expert = blockIdx.x / parts;
  const int stages = min(stage_count(params), params.prefetch_bytes / kStageBytes);
  if (expert >= params.experts || !elect_one_lane()) return;
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    params.weights.prefetch_box(
        WeightBox(params, expert, blockIdx.x % parts * kPartFeatures, stage).at);
  }
}

DEVICE void load_weights(const GemmParams& params, Ring ring) {
  const int stages = stage_count(params), part = blockIdx.x % kCluster;
  Dealer dealer(params, ring.queue());
  dealer.deal_first();
  for (Schedule schedule(ring.queue()); !schedule.done(); schedule.advance()) {
    const Work work = schedule.work();
    const ScaleBlocks scales(params, work);
    const u64 policy = cache_policy(kStreams && work.tokens.alone());
    const int feature = work.first_feature + part * kPartFeatures;
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, ring.advance()) {
      const WeightBox box(params, work.tokens.expert(), feature, stage);
      ring.wait_until_empty();
      if (!elect_one_lane()) continue;
      params.weights.load_box<kCluster>(
          shared_address(ring.weights()) + part * kPartRows * kStageWeightBytes, box.at,
          ring.full(), policy);
      const auto copy_block = [&](u32 destination, const u8* source, int bytes) {
        copy_bulk(destination, source, bytes, ring.full(), policy);
      };
      const int scale_bytes = kCopiesScaleBlocks ? scales.copy(ring, stage, copy_block) : 0;
      ring.full().arrive_expecting(kTileRows * kStageWeightBytes + scale_bytes);
    }
    dealer.deal_next();
  }
}
