// The producer warps that load tokens, and any scales that have to be gathered.
#pragma once

#include "gemm/ready_counters.cuh"
#include "gemm/scale_loaders.cuh"

// The up GEMM's tokens lie anywhere, and Hopper's TMA cannot gather. So eight threads copy each
// row. Running MMAs leave other warps few issue slots: every instruction here counts.
template <class Gemm>
class TokenGather {
 public:
  DEVICE TokenGather(const GemmParams& params, const WorkTile& work, u32 thread)
      : column_(params.input + thread % 8 * 16),
        stride_(params.input_stride),
        bytes_left_(params.input_bytes - thread % 8 * 16),
        rows_(work.tokens.rows()),
        in_last_pass_(thread / 8 + (kPasses - 1) * kPassRows < Gemm::kTileTokens) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = thread / 8 + pass * kPassRows;
      sources_[pass] = input_row<Gemm>(params, work, token);
      if (pass < 2) destinations_[pass] = computed_once(swizzled<128>(token, thread % 8 * 16));
    }
  }

  // Bytes past a row's end become zeros. Rows past the tile's end may keep stale bytes, which spoil
  // only results that are never stored.
  DEVICE void load(const Pipeline<Gemm>& pipeline, int /*k_block*/) {
    u32 starts[2] = {pipeline.tokens(0) + destinations_[0], pipeline.tokens(0) + destinations_[1]};
    pin(starts);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (kPasses > 4 && pass == (kPasses + 1) / 2 && pass * kPassRows >= rows_) break;
      const u8* source = column_ + u64{sources_[pass]} * stride_;
      // Two passes move on by a multiple of eight rows, after which the swizzle repeats.
      const u32 destination = starts[pass % 2] + pass / 2 * 2 * kPassRows * 128;
#pragma unroll
      for (int step = 0; step < Gemm::kSteps; ++step) {
        cp_async_16(destination + step * Gemm::kTileTokens * 128, source + step * 128,
                    pass < kPasses - 1 || in_last_pass_, bytes_left_ <= step * 128);
      }
    }
    column_ += Gemm::kSteps * 128;
    bytes_left_ -= Gemm::kSteps * 128;
  }

 private:
  static constexpr int kPassRows = Gemm::kGatherThreads / 8;
  static constexpr int kPasses = ceil_div(Gemm::kTileTokens, kPassRows);

  const u8* column_;
  u32 stride_;
  int bytes_left_, rows_;
  bool in_last_pass_;
  u32 sources_[kPasses], destinations_[2] = {};
};

// The down GEMM's tokens follow one another, as do presorted ones and those of a batch. So TMA can
// copy them, if the card has it.
template <class Gemm>
class TokenTma {
 public:
  DEVICE TokenTma(const GemmParams& params, const WorkTile& work, u32 /*thread*/)
      : map_(params.token_map),
        first_row_(Gemm::kBatched ? input_row<Gemm>(params, work, 0) : work.tokens.first_row()),
        rows_(round_up(work.tokens.rows(), Gemm::kTokenBoxRows)),
        issues_(warp_index() == Gemm::kConsumerWarps + 1) {}

  DEVICE void load(const Pipeline<Gemm>& pipeline, int k_block) const {
    static_assert(Gemm::kTileTokens % Gemm::kTokenBoxRows == 0);
    if (!issues_ || !elect_one_sync()) return;
    pipeline.full().arrive_expect_tx(rows_ * Gemm::kSteps * 128);
#pragma unroll 1
    for (int row = 0; row < rows_; row += Gemm::kTokenBoxRows) {
#pragma unroll
      for (int step = 0; step < Gemm::kSteps; ++step) {
        map_.load_box<1>(pipeline.tokens(step) + row * 128,
                         {(k_block * Gemm::kSteps + step) * 128, first_row_ + row}, pipeline.full(),
                         cache_policy(Gemm::kBatched));
      }
    }
  }

 private:
  const TensorMap& map_;
  int first_row_, rows_;
  bool issues_;
};

template <class Gemm>
DEVICE void produce_tokens(const GemmParams& params, Pipeline<Gemm> pipeline, u32 thread) {
  using Tokens = Conditional<Gemm::kGathersTokens, TokenGather<Gemm>, TokenTma<Gemm>>;
  const int k_blocks = num_k_blocks<Gemm>(params);
  if (!Gemm::kGathers && warp_index() > Gemm::kConsumerWarps + 1) return;
  WorkTileIterator<Gemm> tiles(pipeline.queue());
  ReadyWaiter<Gemm> ready{params};
  if (!Gemm::kIsUp) ready.begin();
  for (; !tiles.done(); tiles.advance()) {
    const WorkTile work = tiles.current();
    if (!Gemm::kIsUp) ready.wait(work.tokens.expert());
    thread = computed_once(thread);  // or all that follows from it is hoisted, and spills
    Tokens tokens(params, work, thread);
    const ScaleGather<Gemm> scales{params, work, thread};
#pragma unroll 1
    for (int k_block = 0; k_block < k_blocks; ++k_block, pipeline.advance()) {
      pipeline.producer_acquire();
      tokens.load(pipeline, k_block);
      scales.load(pipeline, k_block);
      if (Gemm::kGathers) pipeline.full().arrive_after_cp_async();
    }
  }
  cp_async_wait_all();
  if (!Gemm::kIsUp) ready.end();
}
