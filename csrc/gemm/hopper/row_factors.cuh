// Block FP8's MMAs and scales, with the tokens as M. Accumulator 4j + 2h + i of a thread belongs to
// its token h, and to row 8j + 2 * (lane % 4) + i of the weights' tile.
#pragma once

#include "gemm/hopper/mainloops.cuh"

// A token's or a weight block's scale along K.
class RunningScale {
 public:
  DEVICE float current() const { return current_; }

  // Returns the previous scale over this one. A scale of zero, or one far below an earlier one,
  // would make the accumulators overflow. What its block adds is lost in their rounding anyway.
  DEVICE float advance(float scale) {
    floor_ = fmaxf(floor_, fabsf(scale) * 0x1p-40f);
    const float previous = current_;
    current_ = fabsf(scale) < floor_ ? floor_ : scale;
    return previous * approximate_reciprocal(current_);
  }

 private:
  float current_ = 0, floor_ = 0x1p-126f;
};

// What rescales a thread's accumulators between k-blocks. Its tile has kBlocks blocks of weights.
template <int kBlocks>
class RowFactors {
 public:
  // The factors lead to the units of the next k-block, whose scales these give.
  DEVICE void advance(auto token_scale, auto block_scale) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      by_token_[i] = tokens_[i].advance(token_scale(i));
      if (i < kBlocks) by_block_[i] = blocks_[i].advance(block_scale(i));
    }
  }

  // After the last k-block, they lead to the results.
  DEVICE void finish() {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      by_token_[i] = tokens_[i].current();
      if (i < kBlocks) by_block_[i] = blocks_[i].current();
    }
  }

  // The blocks take turns in runs of kRun accumulators.
  template <int kRun, int kCount>
  DEVICE void apply(float (&accum)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      accum[i] *= by_token_[i / 2 % 2] * by_block_[i / kRun % kBlocks];
    pin(accum);
  }

 private:
  RunningScale tokens_[2], blocks_[kBlocks];
  float by_token_[2], by_block_[kBlocks];
};

// Starts one k-block's MMAs, on the operands that these descriptors point at.
template <int kCount>
DEVICE void issue_k_block(float (&accum)[kCount], u64 tokens, u64 weights) {
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    wgmma<2 * kCount>(accum, tokens + k * kNextMma, weights + k * kNextMma, true);
  }
  wgmma_commit();
}

// Lane l works out the terms of every 32nd row from l on.
template <class Gemm>
DEVICE void scale_rows_and_bias(const GemmParams& params, const WorkTile& work,
                                float (&accum)[Gemm::kTileRows / 2]) {
  RowTerms<typename Gemm::Format, Gemm::kTileRows / 32> terms;
  terms.load(params.epilogue, params.weights, work.tokens.expert(), [&](int i) {
    const WeightRow<Gemm> row(work, 32 * i + lane_index());
    return row.exists(params) ? row.stored(params) : -1;
  });
#pragma unroll
  for (int n = 0; n < Gemm::kTileRows / 32; ++n) {
    const float2 line = terms.line(params.epilogue, n, lane_index() / 8 % 2 != Gemm::kGateFirst, 1);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int owner = i / 2 * 8 + lane_index() % 4 * 2 + i % 2, at = 16 * n + i / 2 * 4 + i % 2;
      const float scale = __shfl_sync(kAllLanes, line.x, owner);
      const float bias = __shfl_sync(kAllLanes, line.y, owner);
      accum[at] = accum[at] * scale + bias, accum[at + 2] = accum[at + 2] * scale + bias;
    }
  }
}
