// The warps that load weights, by cp.async. They need nothing of the previous GEMM, so they run
// ahead. A stage ends up as TMA would leave it.
#pragma once

#include "gemm/scale_loaders.cuh"

// A thread copies the same 16 bytes of each row that it takes. In every layout, rows that are 16
// apart in the tile are a fixed distance apart in memory.
class WeightRows {
 public:
  DEVICE WeightRows(const GemmParams& params, const Work& work, u32 thread)
      : params_(params),
        byte_(thread % kRowThreads * 16),
        rows_left_((params.features - work.first_feature) * (kGated ? 2 : 1) -
                   thread / kRowThreads),
        destination_(swizzled<kStageWeightBytes>(thread / kRowThreads, byte_)),
        next_16_rows_((kGated ? params.group_step : 16) * params.weight_row_stride) {
    const u8* matrix = params.weight_data +
                       work.tokens.expert() * params.column_blocks * params.weight_matrix_stride;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const WeightRow row(work, thread / kRowThreads + pass * kPassRows);
      sources_[pass] = matrix + row.stored(params) * params.weight_row_stride;
    }
  }

  // What lies outside the matrix becomes zeros.
  DEVICE void load(const Ring& ring, int stage) const {
    const int byte = stage * kStageWeightBytes + byte_;
    const int rows = byte < params_.weight_bytes ? rows_left_ : 0;
    const i64 offset =
        params_.column_blocks > 1 ? byte / 128 * params_.weight_matrix_stride + byte % 128 : byte;
    const u32 destination = shared_address(ring.weights()) + destination_;
    const u8* sources[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) sources[pass] = sources_[pass] + offset;
#pragma unroll
    for (int row = 0; row < kTileRows; row += kPassRows) {
      const u8*& source = sources[row / kPassRows % kPasses];
      stream_16_bytes(destination + row * kStageWeightBytes, source, row >= rows);
      source += next_16_rows_;
    }
  }

 private:
  static constexpr int kRowThreads = kStageWeightBytes / 16;
  static constexpr int kPassRows = kWeightThreads / kRowThreads, kPasses = 16 / kPassRows;
  static_assert(kPassRows == 8 || kPassRows == 16);

  const GemmParams& params_;
  int byte_, rows_left_;
  u32 destination_;
  i64 next_16_rows_;
  const u8* sources_[kPasses];
};

DEVICE void load_weights(const GemmParams& params, Ring ring, u32 thread) {
  const int stages = stage_count(params);
  const bool deals = warp_index() == kConsumerWarps;
  Dealer dealer(params, ring.queue());
  if (deals) dealer.deal_first();
  for (Schedule schedule(ring.queue()); !schedule.done(); schedule.advance()) {
    const Work work = schedule.work();
    const WeightRows rows(params, work, thread);
    const ScaleBlocks scales(params, work);
    const auto copy_block = [&](u32 destination, const u8* source, int bytes) {
#pragma unroll
      for (int first = 0; first < kScaleBlockBytes; first += 16 * kWeightThreads) {
        const int byte = first + 16 * thread;
        copy_16_bytes(destination + byte, source + byte, byte < bytes, false);
      }
    };
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, ring.advance()) {
      ring.wait_until_empty();
      rows.load(ring, stage);
      if (kCopiesScaleBlocks) scales.copy(ring, stage, copy_block);
      ring.full().arrive_after_copies();
    }
    if (deals) dealer.deal_next();
  }
  wait_for_copies();
}
