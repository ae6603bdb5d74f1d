// Brings a stage's block scales to shared memory, in the way that their layout allows.
#pragma once

#include "gemm/pipeline.cuh"

DEVICE const u8* expert_scales(const GemmParams& params, const Work& work) {
  return params.block_scales + work.tokens.expert() * params.block_scales_per_expert;
}

// The stored row whose scales a row of the tile takes. One past the end has zero weights, and
// borrows the scales of the first, since a stray scale could be infinite.
DEVICE u32 scale_row(const GemmParams& params, const Work& work, u32 tile_row) {
  const WeightRow row(work, tile_row);
  return (row.exists(params) ? row : WeightRow(work, 0)).stored(params);
}

// Swizzled scales: a stage's columns of 128 stored rows lie together, and are copied as one block.
// A tile's rows are in the blocks of its first row, of its second half's first row, and of its
// last.
class ScaleBlocks {
 public:
  DEVICE ScaleBlocks(const GemmParams& params, const Work& work)
      : scales_(expert_scales(params, work)),
        block_bytes_(128 * round_up(params.scale_columns, 4) * Format::kScaleBytes) {
    const int features = min(params.features - work.first_feature, kTileFeatures);
    const int tile_rows[] = {0, kGated ? 8 : features - 1, 2 * features - 1};
#pragma unroll
    for (int i = 0; i < kScaleBlocks; ++i) {
      blocks_[i] = u32(WeightRow(work, tile_rows[i]).stored(params)) / 128;
    }
  }

  // Calls `copy_block(destination, source, bytes)` for each, and returns the bytes of all.
  template <class Copy>
  DEVICE int copy(const Ring& ring, int stage, Copy copy_block) const {
    const int start = stage * kScaleBlockBytes, bytes = min(kScaleBlockBytes, block_bytes_ - start);
    int total = 0;
#pragma unroll
    for (int i = 0; i < kScaleBlocks; ++i) {
      if (i > 0 && blocks_[i] == blocks_[i - 1]) continue;
      copy_block(ring.scales() + i * kScaleBlockBytes,
                 scales_ + (blocks_[i] * block_bytes_ + start), bytes);
      total += bytes;
    }
    return total;
  }

  // Where in a stage a stored row's scales start.
  DEVICE u32 offset(u32 row) const {
    int block = 0;
#pragma unroll
    for (int i = 0; i < kScaleBlocks - 1; ++i) block += blocks_[i] < row / 128;
    return block * kScaleBlockBytes + swizzled_scale_row(row % 128, 0) * Format::kScaleBytes;
  }

 private:
  const u8* scales_;
  int block_bytes_;
  u32 blocks_[kScaleBlocks];
};

// Other layouts of a decoded format: threads gather the aligned words that cover each row's scales.
class ScaleWords {
 public:
  DEVICE ScaleWords(const GemmParams& params, const Work& work, u32 thread)
      : scales_(expert_scales(params, work)),
        row_bytes_(params.scale_columns * Format::kScaleBytes),
        thread_(thread) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      starts_[pass] = start(params, scale_row(params, work, thread + pass * kGatherThreads));
    }
  }

  // What lies past a row's end becomes zero.
  DEVICE void copy(const Ring& ring, int stage) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = thread_ + pass * kGatherThreads;
      if (row >= kTileRows) continue;
#pragma unroll
      for (int word = 0; word < kStageScaleWords; ++word) {
        const int byte = stage * kStageScaleBytes + 4 * word - starts_[pass] % 4;
        copy_part_of_word(ring.scales() + 4 * (row * kStageScaleWords + word),
                          scales_ + (starts_[pass] + ScaleLayout::column(byte)),
                          max(min(row_bytes_ - byte, 4), 0));
      }
    }
  }

  // Where in a stage the scales of a row of the tile start.
  static DEVICE u32 offset(const GemmParams& params, u32 tile_row, u32 row) {
    return 4 * kStageScaleWords * tile_row + start(params, row) % 4;
  }

 private:
  static constexpr int kPasses = ceil_div(kTileRows, kGatherThreads);

  static DEVICE u32 start(const GemmParams& params, u32 row) {
    return ScaleLayout::row(row, params.scale_columns) * Format::kScaleBytes;
  }

  const u8* scales_;
  int row_bytes_, thread_;
  u32 starts_[kPasses];
};

// Block FP8: threads gather a PromotionScales.
class PromotionGather {
 public:
  DEVICE PromotionGather(const GemmParams& params, const Work& work, u32 thread)
      : params_(params), thread_(thread) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      sources_[pass] = input_row(params, work, thread + pass * kGatherThreads);
    }
    const WeightRow row(work, thread / 2 * 64 * kBoxes + thread % 2 * 8);
    const int blocks = ceil_div(params.features, 128);
    const int block = row.half * blocks + min(row.place / 128, blocks - 1);
    weight_scales_ =
        reinterpret_cast<const float*>(expert_scales(params, work)) + block * params.scale_columns;
  }

  DEVICE void copy(const Ring& ring, int stage) const {
    const float* column = params_.input_scales + u64(stage) * params_.input_scale_block_stride;
    const u32 destination = ring.scales() + 4 * thread_;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      copy_word(destination + 4 * pass * kGatherThreads,
                column + u64{sources_[pass]} * params_.input_scale_row_stride,
                thread_ + pass * kGatherThreads < kTileTokens);
    }
    copy_word(destination + sizeof(PromotionScales::tokens), weight_scales_ + stage,
              thread_ < 2 * kTeamWarpgroups);
  }

 private:
  static constexpr int kPasses = ceil_div(kTileTokens, kGatherThreads);

  const GemmParams& params_;
  int thread_;
  u32 sources_[kPasses];
  const float* weight_scales_;
};

// Block-scaled tokens: threads gather the words of scales that follow each row's codes.
class TokenScaleGather {
 public:
  DEVICE TokenScaleGather(const GemmParams& params, const Work& work, u32 thread)
      : params_(params), tile_(work.tokens), thread_(thread) {}

  // What lies past a row's end becomes zero.
  DEVICE void copy(const Ring& ring, int stage) const {
    constexpr int kWords = larger(kStageScaleBytes / 4, 1);
    const int byte = stage * kStageScaleBytes + thread_ % kWords * 4;
    const int bytes = max(min(params_.scale_columns - byte, 4), 0);
    const u8* column = params_.input + params_.input_bytes + (bytes ? byte : 0);
    for (int word = thread_; word < kTileTokens * kWords; word += kGatherThreads) {
      copy_part_of_word(ring.scales() + kTokenScalesOffset + 4 * word,
                        column + u64(tile_.row(word / kWords)) * params_.input_stride, bytes);
    }
  }

 private:
  const GemmParams& params_;
  TokenTile tile_;
  int thread_;
};

struct NothingToGather {
  DEVICE NothingToGather(const GemmParams&, const Work&, u32) {}
  DEVICE void copy(const Ring&, int) const {}
};

using ScaleGather =
    Conditional<kPromoted, PromotionGather,
                Conditional<kBlockScaled, TokenScaleGather,
                            Conditional<kGathersScales, ScaleWords, NothingToGather>>>;
