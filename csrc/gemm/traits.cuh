// A GEMM's configuration and all that follows from it. The templates of gemm/ take it as `Gemm`.
//
// Weights are the MMA's A operand, and tokens are its N. A box is the M of one warpgroup's MMA: 64
// rows, of which each warp takes 16. A step is 128 bytes of each token, or four MMAs. A stage of
// the pipeline holds one k-block, which is kSteps steps.
#pragma once

// The policies that a Config may name.
#include "activations/row_terms.cuh"
#include "formats/fp8_tables.cuh"
#include "gemm/outputs.cuh"

template <class Config>
struct GemmTraits : Config {
  using Format = typename Config::Format;
  using Config::kIsUp, Config::kUsesTma, Config::kWarpgroups, Config::kBoxes, Config::kSteps;

  static constexpr bool kGated = Config::Activation::kGated;
  static constexpr bool kDequantized = Format::kPath == Path::kDequantized;
  static constexpr bool kFp8Tables = Format::kPath == Path::kFp8Tables;
  static constexpr bool kDecoded = kDequantized || kFp8Tables;
  static constexpr bool kPromoted = Format::kPath == Path::kPromoted;
  static constexpr bool kBlockScaled = Format::kPath == Path::kBlockScaled;

  // A group of consumer warpgroups works on one tile. Two groups play ping-pong: one runs its
  // epilogue while the other multiplies.
  using Config::kConsumerGroups;
  static constexpr bool kPingPong = kConsumerGroups > 1;
  static constexpr int kTileWarpgroups = kWarpgroups / kConsumerGroups;
  static constexpr int kConsumerWarps = 4 * kWarpgroups, kThreads = 32 * kConsumerWarps + 128;

  static constexpr int kTileRows = Config::kTokensOnM ? 256 : 64 * kBoxes * kTileWarpgroups,
                       kTileTokens = Config::kTokens;
  static constexpr int kTileFeatures = kGated ? kTileRows / 2 : kTileRows;

  // Of one row of weights.
  static constexpr int kStepWeightBytes = Format::kStepColumns * Format::kBits / 8;
  static constexpr int kStageWeightBytes = kSteps * kStepWeightBytes;
  static constexpr int kStepGroups = 8 * kStepWeightBytes / Format::kBits / Format::kGroupSize;
  static constexpr int kStepScales = kStepGroups * (1 + Format::kZeroPoints);
  static constexpr int kStageScales = kSteps * kStepScales;
  static constexpr int kStageScaleBytes = kStageScales * Format::kScaleBytes;

  // Group scales are copied in blocks of 128 rows if they are swizzled. Otherwise they are gathered
  // in aligned words, of which a row that starts anywhere needs one more.
  static constexpr bool kCopiesScales =
      (kDecoded || kBlockScaled) && Config::ScaleLayout::kSwizzled;
  static constexpr bool kGathersScales = kDecoded && !kCopiesScales && Format::kScaleBytes > 0;
  static constexpr int kScaleBlocks = kGated ? 3 : ceil_div(kTileRows, 128);
  static constexpr int kScaleBlockBytes = 128 * kStageScaleBytes;
  static constexpr int kTokenScalesOffset = kScaleBlocks * kScaleBlockBytes;  // if block-scaled
  static constexpr int kStageScaleWords = kStageScaleBytes / 4 + 1;

  // In the batched form all that is read or written is marked evict-first. L2 lets such lines go
  // before any other, so beside ordinary ones they would be gone before their second use.
  using Config::kBatched;
  using Output = Conditional<kBatched && !kIsUp, Stream16Bit<typename Config::Output::Number>,
                             typename Config::Output>;

  // The last warpgroup is the producer. Its first threads load weights, and the rest gather.
  using Config::kGathersTokens;
  static constexpr bool kGathers = kGathersTokens || kPromoted || kBlockScaled || kGathersScales;
  static constexpr int kWeightThreads = kUsesTma ? 32 : 64, kGatherThreads = 128 - kWeightThreads;

  static_assert(kDequantized ? kSteps % 2 == 0 : kSteps == 1);
  static_assert(kConsumerGroups <= 2 && kTileRows <= 256 && kStageWeightBytes <= 128);
  static_assert(kTileTokens % 8 == 0 && (!kBlockScaled || kCopiesScales));
};
