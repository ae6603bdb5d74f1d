// The producer warpgroup: one warp loads weights by TMA; three warps gather tokens and scales,
// which Hopper's TMA cannot do.
#pragma once

#include "gemm/hopper/pipeline.cuh"
#include "ptx/launch.cuh"

// The map's dimensions are (byte, row, half, group of eight rows, expert and column block).
DEVICE void load_weights(const GemmParams& params, Ring ring) {
  const u64 policy = cache_policy(params.weights_read_once);
  const int stages = stage_count(params);
  const bool blocked = params.column_blocks > 1;
  for (TileSchedule schedule(params, blockIdx.x, gridDim.x); !schedule.done(); schedule.advance()) {
    const Work work = schedule.work();
    const int row = kGated ? 0 : work.first_feature, group = kGated ? work.first_feature / 8 : 0;
    const int first_block = work.tokens.expert() * params.column_blocks;
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, ring.advance()) {
      const int byte = stage * kStageWeightBytes, block = blocked ? byte / 128 : 0;
      ring.wait_until_empty();
      if (!elect_one_lane()) continue;
      ring.full().arrive_expecting(kTileRows * kStageWeightBytes);
      params.weights.load_box(shared_address(ring.weights()),
                              {byte - block * 128, row, 0, group, first_block + block}, ring.full(),
                              policy);
    }
  }
}

// The row of the input that a tile's token comes from. Past the tile's end, its last row.
DEVICE u32 input_row(const GemmParams& params, const Work& work, int token) {
  const int row = work.tokens.first_row() + min(token, work.tokens.rows() - 1);
  return kIsUp ? __ldcg(params.token_of_row + row) : row;
}

// Eight threads copy a row. Rows past the tile's end keep stale bytes, which spoil only results
// that are never stored; bytes past the row's end become zeros.
class TokenGather {
 public:
  DEVICE TokenGather(const GemmParams& params, const Work& work, u32 thread)
      : column_(params.input + thread % 8 * 16),
        stride_(params.input_stride),
        bytes_left_(params.input_bytes - thread % 8 * 16),
        rows_left_(computed_once(work.tokens.rows() - thread / 8)) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = thread / 8 + pass * kRowsPerPass;
      sources_[pass] = input_row(params, work, token);
      if (pass < 2) destinations_[pass] = computed_once(swizzled<128>(token, thread % 8 * 16));
    }
  }

  DEVICE void copy_next(const Ring& ring) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step, column_ += 128, bytes_left_ -= 128) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        // Two passes move on by a multiple of eight rows, after which the swizzle repeats.
        const u32 offset = destinations_[pass % 2] + pass / 2 * 2 * kRowsPerPass * 128;
        copy_16_bytes(ring.tokens(step) + offset, column_ + u64{sources_[pass]} * stride_,
                      pass * kRowsPerPass < rows_left_, bytes_left_ <= 0);
      }
    }
  }

 private:
  static constexpr int kRowsPerPass = kGatherThreads / 8;
  static constexpr int kPasses = ceil_div(kTileTokens, kRowsPerPass);

  const u8* column_;
  u32 stride_;
  int bytes_left_, rows_left_;
  u32 sources_[kPasses], destinations_[2];
};

template <Path kPath>
struct ScaleGather {
  DEVICE ScaleGather(const GemmParams&, const Work&, u32) {}
  DEVICE void copy(StageScales<kPath>&, int) const {}
};

// Block FP8: a scale for each token, and for the upper and the lower rows of each box.
template <>
class ScaleGather<Path::kPromoted> {
 public:
  DEVICE ScaleGather(const GemmParams& params, const Work& work, u32 thread)
      : params_(params), thread_(thread) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      sources_[pass] = input_row(params, work, thread + pass * kGatherThreads);
    }
    const WeightRow row(work, thread / 2 * 64 + thread % 2 * 8);
    const int blocks = ceil_div(params.features, 128);
    const int block = row.half * blocks + min(row.place / 128, blocks - 1);
    const u8* scales = params.block_scales + work.tokens.expert() * params.block_scales_per_expert;
    weight_scales_ = reinterpret_cast<const float*>(scales) + block * params.scale_columns;
  }

  DEVICE void copy(StageScales<Path::kPromoted>& scales, int stage) const {
    const float* column = params_.input_scales + u64(stage) * params_.input_scale_block_stride;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = thread_ + pass * kGatherThreads;
      copy_word(shared_address(scales.tokens) + 4 * token,
                column + u64{sources_[pass]} * params_.input_scale_row_stride, token < kTileTokens);
    }
    copy_word(shared_address(scales.weights) + 4 * thread_, weight_scales_ + stage,
              thread_ < kTileRows / 32);
  }

 private:
  static constexpr int kPasses = ceil_div(kTileTokens, kGatherThreads);

  const GemmParams& params_;
  int thread_;
  u32 sources_[kPasses];
  const float* weight_scales_;
};

// Where a stored row's scales start, in bytes from its expert's.
DEVICE u32 scale_row_offset(const GemmParams& params, int row) {
  return Format::kScaleBytes * (Config::kSwizzledScales
                                    ? swizzled_scale_row(row, params.scale_columns)
                                    : row * params.scale_columns);
}

// Decoded formats: the aligned words that cover each row's scales. What lies past the row's end
// becomes zero, since a stray scale could be infinite.
template <>
class ScaleGather<Path::kDecoded> {
 public:
  DEVICE ScaleGather(const GemmParams& params, const Work& work, u32 thread)
      : scales_(params.block_scales + work.tokens.expert() * params.block_scales_per_expert),
        row_bytes_(params.scale_columns * Format::kScaleBytes),
        thread_(thread) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      // A missing row's weights are zero. It borrows the scales of a real one.
      const WeightRow row(work, thread + pass * kGatherThreads);
      offsets_[pass] = scale_row_offset(params, row.exists(params) ? row.stored(params) : 0);
    }
  }

  DEVICE void copy(StageScales<Path::kDecoded>& scales, int stage) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = thread_ + pass * kGatherThreads;
      const int phase = Config::kSwizzledScales ? 0 : offsets_[pass] % 4;
      const int first_byte = ((phase + stage * kStageScaleBytes) & ~3) - phase;
#pragma unroll
      for (int word = 0; word < kStageScaleWords; ++word) {
        const u32 destination =
            shared_address(scales.weights) + 4 * (row * kStageScaleWords + word);
        const int byte = first_byte + 4 * word, left = row_bytes_ - byte;
        if (Config::kSwizzledScales) {  // their padding is zero already
          const u32 column =
              swizzled_scale_column(byte / Format::kScaleBytes) * Format::kScaleBytes;
          copy_word(destination, scales_ + column + offsets_[pass], row < kTileRows, left <= 0);
        } else if (row < kTileRows) {
          copy_part_of_word(destination, scales_ + (offsets_[pass] + byte), max(min(left, 4), 0));
        }
      }
    }
  }

 private:
  static constexpr int kPasses = ceil_div(kTileRows, kGatherThreads);

  const u8* scales_;
  int row_bytes_, thread_;
  u32 offsets_[kPasses];
};

DEVICE void gather(const GemmParams& params, Ring ring, u32 thread) {
  const int stages = stage_count(params);
  TileSchedule schedule(params, blockIdx.x, gridDim.x);
  if (!kIsUp) wait_for_previous_kernel();
  for (; !schedule.done(); schedule.advance()) {
    const Work work = schedule.work();
    TokenGather tokens(params, work, thread);
    const ScaleGather<Format::kPath> scales(params, work, thread);
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, ring.advance()) {
      ring.wait_until_empty();
      tokens.copy_next(ring);
      scales.copy(ring.scales(), stage);
      ring.full().arrive_after_copies();
    }
  }
  wait_for_copies();
}
