// The warps that load tokens, and any scales that have to be gathered.
#pragma once

#include "gemm/handover.cuh"
#include "gemm/scale_loaders.cuh"

// The up GEMM's tokens lie anywhere, and Hopper's TMA cannot gather. So eight threads copy each
// row. Running MMAs leave other warps few issue slots: every instruction here counts.
class TokenGather {
 public:
  DEVICE TokenGather(const GemmParams& params, const Work& work, u32 thread)
      : column_(params.input + thread % 8 * 16),
        stride_(params.input_stride),
        bytes_left_(params.input_bytes - thread % 8 * 16),
        rows_(work.tokens.rows()),
        in_last_pass_(thread / 8 + (kPasses - 1) * kPassRows < kTileTokens) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = thread / 8 + pass * kPassRows;
      sources_[pass] = input_row(params, work, token);
      if (pass < 2) destinations_[pass] = computed_once(swizzled<128>(token, thread % 8 * 16));
    }
  }

  // Bytes past a row's end become zeros. Rows past the tile's end may keep stale bytes, which spoil
  // only results that are never stored.
  DEVICE void load(const Ring& ring, int /*stage*/) {
    u32 starts[2] = {ring.tokens(0) + destinations_[0], ring.tokens(0) + destinations_[1]};
    pin(starts);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (kPasses > 4 && pass == (kPasses + 1) / 2 && pass * kPassRows >= rows_) break;
      const u8* source = column_ + u64{sources_[pass]} * stride_;
      // Two passes move on by a multiple of eight rows, after which the swizzle repeats.
      const u32 destination = starts[pass % 2] + pass / 2 * 2 * kPassRows * 128;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        copy_16_bytes(destination + step * kTileTokens * 128, source + step * 128,
                      pass < kPasses - 1 || in_last_pass_, bytes_left_ <= step * 128);
      }
    }
    column_ += kSteps * 128;
    bytes_left_ -= kSteps * 128;
  }

 private:
  static constexpr int kPassRows = kGatherThreads / 8, kPasses = ceil_div(kTileTokens, kPassRows);

  const u8* column_;
  u32 stride_;
  int bytes_left_, rows_;
  bool in_last_pass_;
  u32 sources_[kPasses], destinations_[2] = {};
};

// The down GEMM's tokens follow one another, as do presorted ones. So TMA can copy them, if the
// card has it.
class TokenBoxes {
 public:
  DEVICE TokenBoxes(const GemmParams& params, const Work& work, u32 /*thread*/)
      : map_(params.tokens), tile_(work.tokens), issues_(warp_index() == kConsumerWarps + 1) {}

  DEVICE void load(const Ring& ring, int stage) const {
    if (!issues_ || !elect_one_lane()) return;
    const int rows = round_up(tile_.rows(), kBoxRows);
    ring.full().arrive_expecting(rows * kSteps * 128);
#pragma unroll 1
    for (int row = 0; row < rows; row += kBoxRows) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        map_.load_box<1>(ring.tokens(step) + row * 128,
                         {(stage * kSteps + step) * 128, tile_.first_row() + row}, ring.full(),
                         cache_policy(false));
      }
    }
  }

 private:
  static constexpr int kBoxRows = Config::kTokenBoxRows;
  static_assert(kTileTokens % kBoxRows == 0);

  const TensorMap& map_;
  TokenTile tile_;
  bool issues_;
};

DEVICE void load_tokens(const GemmParams& params, Ring ring, u32 thread) {
  const int stages = stage_count(params);
  if (!kGathers && warp_index() > kConsumerWarps + 1) return;
  Schedule schedule(ring.queue());
  Receiver receiver(params);
  for (; !schedule.done(); schedule.advance()) {
    const Work work = schedule.work();
    if (!kIsUp) receiver.wait_for(work.tokens.expert());
    thread = computed_once(thread);  // or all that follows from it is hoisted, and spills
    Conditional<kGathersTokens, TokenGather, TokenBoxes> tokens(params, work, thread);
    const ScaleGather scales(params, work, thread);
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, ring.advance()) {
      ring.wait_until_empty();
      tokens.load(ring, stage);
      scales.copy(ring, stage);
      if (kGathers) ring.full().arrive_after_copies();
    }
  }
  wait_for_copies();
  if (!kIsUp) receiver.finish();
}
