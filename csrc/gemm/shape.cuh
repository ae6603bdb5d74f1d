// The variant's tile, and everything that follows from it.
//
// Weights are the MMA's A operand, and tokens are its N. A warpgroup is four warps, which each take
// 16 rows of a box of 64. A team of warpgroups works on one tile. With two teams, one runs its
// epilogue while the other multiplies.
#pragma once

#include "formats/layouts.cuh"
#include "formats/weights.cuh"
#include "gemm/activations.cuh"
#include "gemm/outputs.cuh"
// The generated Config names the policies above.
#include "config.cuh"

using Format = Config::Format;
using Activation = Config::Activation;
using Output = Config::Output;
using ScaleLayout = Config::ScaleLayout;

constexpr bool kIsUp = Config::kIsUp;
constexpr bool kGated = Activation::kGated;
constexpr bool kDecoded = Format::kPath == Path::kDecoded;
constexpr bool kPromoted = Format::kPath == Path::kPromoted;
constexpr bool kBlockScaled = Format::kPath == Path::kBlockScaled;

constexpr int kTeams = Config::kTeams;
constexpr int kTeamWarpgroups = Config::kWarpgroups / kTeams;
constexpr int kConsumerWarps = 4 * Config::kWarpgroups;
constexpr int kThreads = 32 * kConsumerWarps + 128;
// Of the last warpgroup, these load weights, and the rest gather tokens and scales.
constexpr int kWeightThreads = Config::kUsesTma ? 32 : 64, kGatherThreads = 128 - kWeightThreads;
constexpr int kCluster = Config::kCluster;  // blocks that share a tile of weights

constexpr int kBoxes = Config::kBoxes;  // for each warpgroup
constexpr int kTileRows = 64 * kBoxes * kTeamWarpgroups;
constexpr int kTileFeatures = kGated ? kTileRows / 2 : kTileRows;
constexpr int kTileTokens = Config::kTokens;

// A step is 128 bytes of each token, or four MMAs. A stage of the pipeline holds kSteps of them.
constexpr int kStages = Config::kStages;
constexpr int kSteps = Config::kSteps;
constexpr int kStepWeightBytes = kDecoded ? kDecodeSpan * Format::kBits / 8 : 128;
constexpr int kStageWeightBytes = kSteps * kStepWeightBytes;  // of one row

// Narrow blocks' scales are copied in blocks of 128 rows if they are swizzled. Otherwise they are
// gathered in aligned words, of which a row that starts anywhere needs one more.
constexpr int kStepScales =
    8 * kStepWeightBytes / Format::kBits / Format::kScaleSpan;  // of one row
constexpr int kStageScaleBytes = kSteps * kStepScales * Format::kScaleBytes;
constexpr int kStageScaleWords = kStageScaleBytes / 4 + 1;
constexpr int kScaleBlocks = kGated ? 3 : ceil_div(kTileRows, 128);
constexpr int kScaleBlockBytes = 128 * kStageScaleBytes;
constexpr bool kCopiesScaleBlocks = (kDecoded || kBlockScaled) && ScaleLayout::kSwizzled;
constexpr bool kGathersScales = kPromoted || kBlockScaled || (kDecoded && !kCopiesScaleBlocks);
constexpr bool kGathersTokens = !Config::kUsesTma || (kIsUp && !Config::kPresorted);
constexpr bool kGathers = kGathersTokens || kGathersScales;
constexpr int kTokenThreads = kGathers ? kGatherThreads : 32;

static_assert(kDecoded ? kSteps % 2 == 0 : kSteps == 1);
static_assert(kTeams <= 2 && kTileRows <= 256 && kStageWeightBytes <= 128);
static_assert(kTileTokens % 8 == 0 && (!kBlockScaled || kCopiesScaleBlocks));

struct alignas(16) Work {
  TokenTile tokens;
  int first_feature;  // negative once the work has run out
  int late;           // one of the last, so the up GEMM hands it over at once
};

using Accumulators = float[kBoxes][kTileTokens / 2];

DEVICE int stage_count(const GemmParams& params) {
  const int stages = ceil_div(params.input_bytes, kSteps * 128);
  __builtin_assume(stages > 0);  // a path around a main loop would serialise its MMAs
  return stages;
}

// The row of the input that a tile's token comes from.
DEVICE u32 input_row(const GemmParams& params, const Work& work, int token) {
  const int row = work.tokens.row(token);
  return kIsUp && !kBlockScaled ? __ldcg(params.token_of_row + row) : row;
}

// A row of the tile, as a row of the stored weights. The two halves of a gated tile are interleaved
// in runs of eight rows, which puts a feature's gate and up in one thread's accumulators.
struct WeightRow {
  int place;  // the feature it gives, but for any shuffle
  int half;

  DEVICE WeightRow(const Work& work, u32 tile_row)
      : place(work.first_feature + (kGated ? tile_row / 16 * 8 + tile_row % 8 : tile_row)),
        half(kGated ? tile_row / 8 % 2 : 0) {}

  DEVICE bool exists(const GemmParams& params) const { return place < params.features; }

  DEVICE int stored(const GemmParams& params) const {
    if (!kGated) return place;
    return (place >> 3) * params.group_step + (place & 7) * params.row_step +
           half * params.half_step;
  }
};

// A consumer thread's place. It holds rows `tile_row(box, 0)` and `tile_row(box, 1)` of each box.
struct Consumer {
  int warp;

  DEVICE int warpgroup() const { return warp / 4; }
  DEVICE int team() const { return warpgroup() / kTeamWarpgroups; }
  DEVICE int first_box() const { return warpgroup() % kTeamWarpgroups * kBoxes; }
  DEVICE u32 tile_row(int box, int lower) const {
    return (first_box() + box) * 64 + warp % 4 * 16 + lower * 8 + lane_index() / 4;
  }
};
