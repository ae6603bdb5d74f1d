// Brings a k-block's scales to shared memory, in the way that their layout allows.
#pragma once

#include "gemm/pipeline.cuh"

DEVICE const u8* expert_scales(const GemmParams& params, const WorkTile& work) {
  return params.weights.scales + work.tokens.expert() * params.weights.scales_per_expert;
}

// The stored row whose scales a row of the tile takes. One past the end has zero weights, and
// borrows the scales of the first, since a stray scale could be infinite.
template <class Gemm>
DEVICE u32 scale_row(const GemmParams& params, const WorkTile& work, u32 tile_row) {
  const WeightRow<Gemm> row(work, tile_row);
  return (row.exists(params) ? row : WeightRow<Gemm>(work, 0)).stored(params);
}

// A stage holds scales from a multiple of four columns on, which several k-blocks may share.
template <class Gemm>
DEVICE int first_scale_column(const WeightParams& weights, int k_block) {
  return Gemm::Format::scale_column(weights, k_block * Gemm::kStageScales) & ~3;
}

// Swizzled scales: those of a k-block of 128 stored rows lie together, and are copied as one block.
// A tile needs the blocks of its first row, of its second half's first row, and of its last.
template <class Gemm>
class ScaleBlocks {
 public:
  DEVICE ScaleBlocks(const GemmParams& params, const WorkTile& work)
      : weights_(params.weights),
        scales_(expert_scales(params, work)),
        block_bytes_(128 * round_up(params.weights.scale_columns, 4) * Gemm::Format::kScaleBytes) {
    const int features = min(params.weights.features - work.first_feature, Gemm::kTileFeatures);
    const int tile_rows[] = {0, Gemm::kGated ? 8 : features - 1, 2 * features - 1};
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      blocks_[i] = u32(WeightRow<Gemm>(work, tile_rows[i]).stored(params)) / 128;
    }
  }

  // Calls `copy(destination, source, bytes)` for each, and returns the bytes of all.
  template <class Copy>
  DEVICE int load(const Pipeline<Gemm>& pipeline, int k_block, Copy copy) const {
    constexpr int kColumnBytes = 128 * Gemm::Format::kScaleBytes;
    const int columns = max(int(Gemm::Format::scale_column(weights_, Gemm::kStageScales)), 4);
    const int start = first_scale_column<Gemm>(weights_, k_block) * kColumnBytes;
    const int bytes = min(columns * kColumnBytes, block_bytes_ - start);
    int total = 0;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      if (i > 0 && blocks_[i] == blocks_[i - 1]) continue;
      copy(pipeline.scales() + i * kBytes, scales_ + (blocks_[i] * block_bytes_ + start), bytes);
      total += bytes;
    }
    return total;
  }

  // Where in a stage a stored row's scales start.
  DEVICE u32 offset(u32 row) const {
    int block = 0;
#pragma unroll
    for (int i = 0; i < kBlocks - 1; ++i) block += blocks_[i] < row / 128;
    return block * kBytes + swizzled_scale_row(row % 128, 0) * Gemm::Format::kScaleBytes;
  }

 private:
  static constexpr int kBlocks = Gemm::kScaleBlocks, kBytes = Gemm::kScaleBlockBytes;

  const WeightParams& weights_;
  const u8* scales_;
  int block_bytes_;
  u32 blocks_[kBlocks];
};

// Group scales in other layouts: threads gather the aligned words that cover each row's.
template <class Gemm>
class ScaleWords {
 public:
  DEVICE ScaleWords(const GemmParams& params, const WorkTile& work, u32 thread)
      : weights_(params.weights),
        scales_(expert_scales(params, work)),
        row_bytes_(params.weights.scale_columns * Gemm::Format::kScaleBytes),
        thread_(thread) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      starts_[pass] = start(params, scale_row<Gemm>(params, work, thread + pass * kThreads));
    }
  }

  // What lies past a row's end becomes zero.
  DEVICE void load(const Pipeline<Gemm>& pipeline, int k_block) const {
    const int first = first_scale_column<Gemm>(weights_, k_block) * Gemm::Format::kScaleBytes;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = thread_ + pass * kThreads;
      if (row >= Gemm::kTileRows) continue;
#pragma unroll
      for (int word = 0; word < Gemm::kStageScaleWords; ++word) {
        const int byte = first + 4 * word - starts_[pass] % 4;
        cp_async_4_zfill(pipeline.scales() + 4 * (row * Gemm::kStageScaleWords + word),
                         scales_ + (starts_[pass] + Gemm::ScaleLayout::column(byte)),
                         max(min(row_bytes_ - byte, 4), 0));
      }
    }
  }

  // Where in a stage the scales of a row of the tile start.
  static DEVICE u32 offset(const GemmParams& params, u32 tile_row, u32 row) {
    return 4 * Gemm::kStageScaleWords * tile_row + start(params, row) % 4;
  }

 private:
  static constexpr int kThreads = Gemm::kGatherThreads,
                       kPasses = ceil_div(Gemm::kTileRows, kThreads);

  static DEVICE u32 start(const GemmParams& params, u32 row) {
    return Gemm::ScaleLayout::row(row, params.weights.scale_columns) * Gemm::Format::kScaleBytes;
  }

  const WeightParams& weights_;
  const u8* scales_;
  int row_bytes_, thread_;
  u32 starts_[kPasses];
};

// Block FP8: threads gather a BlockScales.
template <class Gemm>
class PromotionGather {
 public:
  DEVICE PromotionGather(const GemmParams& params, const WorkTile& work, u32 thread)
      : params_(params), thread_(thread), token_scales_(params.input_scales) {
    if (Gemm::kIsUp) token_scales_ += work.tokens.expert() * params.input_scale_expert_offset;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      sources_[pass] = input_row<Gemm>(params, work, thread + pass * Gemm::kGatherThreads);
    }
    const WeightRow<Gemm> row(work, thread / 2 * 64 * Gemm::kBoxes + thread % 2 * 8);
    weight_scales_ =
        reinterpret_cast<const float*>(expert_scales(params, work)) + row.first_tile_scale(params);
  }

  DEVICE void load(const Pipeline<Gemm>& pipeline, int k_block) const {
    const float* column = token_scales_ + u64(k_block) * params_.input_scale_block_stride;
    const u32 destination = pipeline.scales() + 4 * thread_;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      cp_async_4(destination + 4 * pass * Gemm::kGatherThreads,
                 column + u64{sources_[pass]} * params_.input_scale_row_stride,
                 thread_ + pass * Gemm::kGatherThreads < Gemm::kTileTokens);
    }
    cp_async_4(destination + sizeof(BlockScales<Gemm>::tokens), weight_scales_ + k_block,
               thread_ < 2 * Gemm::kTileWarpgroups);
  }

 private:
  static constexpr int kPasses = ceil_div(Gemm::kTileTokens, Gemm::kGatherThreads);

  const GemmParams& params_;
  int thread_;
  u32 sources_[kPasses];
  const float *token_scales_, *weight_scales_;
};

// Block-scaled tokens: threads gather the words of scales that follow each row's codes.
template <class Gemm>
struct TokenScaleGather {
  const GemmParams& params;
  const WorkTile& work;
  u32 thread;

  // What lies past a row's end becomes zero.
  DEVICE void load(const Pipeline<Gemm>& pipeline, int k_block) const {
    constexpr int kWords = Gemm::kStageScaleBytes / 4;
    const int byte = k_block * Gemm::kStageScaleBytes + int(thread) % kWords * 4;
    const int bytes = max(min(params.weights.scale_columns - byte, 4), 0);
    const u8* column = params.input + params.input_bytes + (bytes ? byte : 0);
    for (int word = thread; word < Gemm::kTileTokens * kWords; word += Gemm::kGatherThreads) {
      cp_async_4_zfill(pipeline.scales() + Gemm::kTokenScalesOffset + 4 * word,
                       column + u64(work.tokens.row(word / kWords)) * params.input_stride, bytes);
    }
  }
};

struct NothingToGather {
  DEVICE NothingToGather(const GemmParams&, const WorkTile&, u32) {}
  DEVICE void load(const auto& /*pipeline*/, int) const {}
};

template <class Gemm>
using ScaleGather =
    Conditional<Gemm::kPromoted, PromotionGather<Gemm>,
                Conditional<Gemm::kBlockScaled, TokenScaleGather<Gemm>,
                            Conditional<Gemm::kGathersScales, ScaleWords<Gemm>, NothingToGather>>>;
