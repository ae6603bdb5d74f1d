// A work tile, and where its rows, its tokens and a consumer's accumulators lie.
#pragma once

#include "gemm/traits.cuh"

struct alignas(16) WorkTile {
  TokenTile tokens;
  int first_feature;  // negative once the work has run out
  int late;           // one of the last, so the up GEMM signals it at once
};

template <class Gemm>
DEVICE int num_k_blocks(const GemmParams& params) {
  const int k_blocks = ceil_div(params.input_bytes, Gemm::kSteps * 128);
  __builtin_assume(k_blocks > 0);  // a path around a main loop would serialise its MMAs
  return k_blocks;
}

// The row of the input that a tile's token comes from.
template <class Gemm>
DEVICE u32 input_row(const GemmParams& params, const WorkTile& work, int token) {
  const int row = work.tokens.row(token);
  return Gemm::kIsUp && !Gemm::kBlockScaled ? __ldcg(params.token_of_row + row) : row;
}

// The row of the down GEMM's output that a tile's token goes to.
DEVICE int result_row(const GemmParams& params, const WorkTile& work, int token) {
  const int row = work.tokens.row(token);
  return params.slot_of_row ? __ldcg(params.slot_of_row + row) : row;
}

// What the epilogue multiplies a tile's token by.
template <class Gemm>
DEVICE float token_factor(const GemmParams& params, const WorkTile& work, int token) {
  float factor = 1;
  if (params.row_scales) factor = __ldcg(params.row_scales + input_row<Gemm>(params, work, token));
  if (!params.slot_scales) return factor;
  return factor * __ldcg(params.slot_scales + __ldcg(params.slot_of_row + work.tokens.row(token)));
}

// A row of the tile, as a row of the stored weights. The two halves of a gated tile are interleaved
// in runs of eight rows, which puts a feature's gate and up in one thread's accumulators.
template <class Gemm>
struct WeightRow {
  int feature, half;  // but for any shuffle

  DEVICE WeightRow(const WorkTile& work, u32 row)
      : feature(work.first_feature + (Gemm::kGated ? row / 16 * 8 + row % 8 : row)),
        half(Gemm::kGated ? row / 8 % 2 : 0) {}

  DEVICE bool exists(const GemmParams& params) const { return feature < params.weights.features; }

  DEVICE int stored(const GemmParams& params) const {
    return Gemm::kGated ? gated_row(params.weights, feature, half) : feature;
  }

  // Among an expert's scales of 128 x 128 weights. Gate and up are tiled separately.
  DEVICE int first_tile_scale(const GemmParams& params) const {
    const int blocks = ceil_div(params.weights.features, 128);
    return (half * blocks + min(feature / 128, blocks - 1)) * params.weights.scale_columns;
  }
};

// A consumer thread. It holds rows `tile_row(box, 0)` and `tile_row(box, 1)` of each box.
template <class Gemm>
struct Consumer {
  int warp;

  DEVICE int warpgroup() const { return warp / 4; }
  DEVICE int group() const { return warpgroup() / Gemm::kTileWarpgroups; }
  DEVICE int tile_warpgroup() const { return warpgroup() % Gemm::kTileWarpgroups; }
  DEVICE int first_box() const { return tile_warpgroup() * Gemm::kBoxes; }
  DEVICE u32 tile_row(int box, int lower) const {
    return (first_box() + box) * 64 + warp % 4 * 16 + lower * 8 + lane_index() / 4;
  }
};

// A thread's, for N tokens, in the order of ptx/wgmma.cuh.
template <class Gemm, int N = Gemm::kTileTokens>
using Accumulators = float[Gemm::kBoxes][N / 2];
