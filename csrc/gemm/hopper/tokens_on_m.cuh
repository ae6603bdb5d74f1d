// Block FP8 with the operands the other way round: a warpgroup's 64 tokens are the MMA's M, and the
// tile's 256 rows of weights are its N. A thread then holds two tokens, and needs few scales.
//
// The accumulators are kept in units of the current k-block's scales, and rescaled in place for
// the next. The warpgroups take turns, so that one multiplies while the others rescale.
//
//   barrier  waited on by  arrivals
//   turn     a warpgroup   the one before it, once that has issued a k-block's MMAs
#pragma once

#include "gemm/hopper/row_factors.cuh"

// A consumer thread's work on one tile.
template <class Gemm>
class TokensOnM {
  using Activation = typename Gemm::Activation;
  using Output = typename Gemm::Output;
  static constexpr int kRows = Gemm::kTileRows;
  // A warp transposes eight tokens by kRoundFeatures at a time.
  static constexpr int kRoundFeatures = 128, kRowBytes = 2 * kRoundFeatures;
  static constexpr int kShuffleRuns = larger(Gemm::kShuffle / 8, 1);  // of eight rows

 public:
  struct Storage {
    alignas(16) u8 buffers[Gemm::kConsumerWarps][8 * kRowBytes];
  };

  // The main loop hides the latency of these loads.
  DEVICE TokensOnM(const GemmParams& params, const WorkTile& work, Consumer<Gemm> consumer)
      : params_(params), work_(work), consumer_(consumer) {
    terms_.load(params.epilogue, params.weights, work.tokens.expert(), [](int) { return -1; });
    if (!Gemm::kIsUp) result_row_ = result_row(params, work, first_token() + lane_index() % 16);
  }

  DEVICE void run(Pipeline<Gemm>& pipeline, Storage& storage) {
    if (64 * consumer_.warpgroup() >= work_.tokens.rows()) return skip(pipeline);
    float accum[kRows / 2] = {};
    pin(accum);
    multiply(pipeline, accum);
    if (first_token() >= work_.tokens.rows()) return;
    if (params_.row_scales || params_.slot_scales) scale_tokens(accum);
    if (has_row_terms(params_.epilogue)) scale_rows_and_bias<Gemm>(params_, work_, accum);
    activate_and_store(accum, storage.buffers[consumer_.warp]);
  }

 private:
  static constexpr int kGate = Gemm::kGateFirst ? 0 : 4, kUp = 4 - kGate;  // accumulator offsets

  DEVICE int first_token() const { return 16 * consumer_.warp; }
  DEVICE int own_token(int h) const { return first_token() + 8 * h + lane_index() / 4; }

  DEVICE void skip(Pipeline<Gemm>& pipeline) const {
#pragma unroll 1
    for (int left = num_k_blocks<Gemm>(params_); left > 0; --left, pipeline.advance()) {
      pipeline.consumer_wait();
      pipeline.consumer_release(pipeline.stage());
    }
  }

  DEVICE void multiply(Pipeline<Gemm>& pipeline, float (&accum)[kRows / 2]) const {
    const int own = consumer_.warpgroup(), last = (work_.tokens.rows() - 1) / 64;
    const NamedBarrier<256> turn{kOrderedBarriers + own};
    const NamedBarrier<256> next_turn{kOrderedBarriers + (own == last ? 0 : own + 1)};
    const bool takes_turns = last > 0;
    RowFactors<2> factors;
    const auto read_scales = [&] {
      pipeline.consumer_wait();
      const BlockScales<Gemm>& scales = pipeline.block_scales();
      factors.advance(
          [&](int h) { return scales.tokens[own_token(h)]; },
          [&](int i) { return Gemm::kGated && i ? scales.weights[0].y : scales.weights[i].x; });
    };

    read_scales();
    if (takes_turns && own == last) next_turn.arrive();
#pragma unroll 1
    for (int left = num_k_blocks<Gemm>(params_) - 1; left >= 0; --left) {
      const u64 a = matrix_descriptor(pipeline.tokens(0)) + own * kNextBox;
      const u64 b = matrix_descriptor(shared_address(pipeline.weights()));
      if (takes_turns) turn.sync();
      issue_k_block(accum, a, b);
      if (takes_turns && (own < last || left > 0)) next_turn.arrive();

      const int stage = pipeline.stage();
      pipeline.advance();
      left > 0 ? read_scales() : factors.finish();
      wgmma_wait<0>();
      pin(accum);
      pipeline.consumer_release(stage);
      factors.apply<Gemm::kGated ? 4 : 64>(accum);
    }
  }

  DEVICE void scale_tokens(float (&accum)[kRows / 2]) const {
    const float factors[] = {token_factor<Gemm>(params_, work_, own_token(0)),
                             token_factor<Gemm>(params_, work_, own_token(1))};
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) accum[i] *= factors[i / 2 % 2];
  }

  DEVICE void activate_and_store(float (&accum)[kRows / 2], u8* buffer) const {
    const ActivationParams shape = terms_.activation(params_.epilogue);
    const float factor = Gemm::kIsUp ? terms_.output_factor() : 1;
    if (Gemm::kGated && shape.limit < infinity()) {
#pragma unroll
      for (int i = 0; i < kRows / 4; ++i) {
        float* pair = accum + i / 4 * 8 + i % 4;
        clamp_gated<Activation>(pair[kGate], pair[kUp], shape.limit);
      }
    }
    // Of accumulator i in a run of eight features.
    const auto value = [&](int run, int i) {
      if constexpr (Gemm::kGated) {
        return Activation::apply(accum[8 * run + kGate + i], accum[8 * run + kUp + i], shape) *
               factor;
      } else {
        return Activation::apply(accum[4 * run + i], shape) * factor;
      }
    };
#pragma unroll
    for (int round = 0; round < 2 * Gemm::kTileFeatures / kRoundFeatures; ++round) {
      const int h = round % 2, first_feature = round / 2 * kRoundFeatures;
#pragma unroll
      for (int first = 0; first < kRoundFeatures / 8; first += 4) {
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int run = first_feature / 8 + first;
          if constexpr (Gemm::kShuffle == 0) {
            pairs[i] = Output::Number::pack(value(run + i, 2 * h), value(run + i, 2 * h + 1));
          } else {  // a shuffle has put neighbours in the same place of neighbouring runs
            const int two = run + (kShuffleRuns == 2 ? i / 2 : i % 2) * 2;
            const int place = 2 * h + (kShuffleRuns == 2 ? i % 2 : i / 2);
            pairs[i] = Output::Number::pack(value(two, place), value(two + 1, place));
          }
        }
        write_shared(buffer, 8 * first, pairs);
      }
      __syncwarp();
      write_global(buffer, 8 * h, work_.first_feature + first_feature);
      __syncwarp();
    }
  }

  // The rows that are stored together lie in different banks.
  static DEVICE u32 buffer_offset(u32 row, u32 byte) {
    return row * kRowBytes + (byte ^ row * kShuffleRuns % 8 * 16);
  }

  // Puts four runs into the buffer's eight rows. Of each shuffled block, a thread has a quarter.
  static DEVICE void write_shared(u8* buffer, u32 first_feature, const u32 (&pairs)[4]) {
    const u32 lane = lane_index();
    const auto quarter = [&](u32 block) {
      return buffer + buffer_offset(lane / 4, 2 * block + lane % 4 * Gemm::kShuffle / 2);
    };
    if constexpr (Gemm::kShuffle == 0) {
      const u32 offset = buffer_offset(lane % 8, 2 * (first_feature + lane / 8 * 8));
      stmatrix(shared_address(buffer) + offset, pairs);
    } else if constexpr (Gemm::kShuffle == 16) {
      *reinterpret_cast<uint2*>(quarter(first_feature)) = {pairs[0], pairs[1]};
      *reinterpret_cast<uint2*>(quarter(first_feature + 16)) = {pairs[2], pairs[3]};
    } else {
      *reinterpret_cast<uint4*>(quarter(first_feature)) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }

  // `first` counts among the warp's tokens.
  DEVICE void write_global(const u8* buffer, int first, int first_column) const {
    const int column = first_column + lane_index() % 16 * 8;
    uint4 chunks[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 offset = buffer_offset(2 * i + lane_index() / 16, lane_index() % 16 * 16);
      chunks[i] = *reinterpret_cast<const uint4*>(buffer + offset);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int own = first + 2 * i + lane_index() / 16, token = first_token() + own;
      const u32 row =
          Gemm::kIsUp ? work_.tokens.first_row() + token : __shfl_sync(kAllLanes, result_row_, own);
      Output::store(params_, chunks[i], row, column,
                    token < work_.tokens.rows() && column < params_.end_column);
    }
  }

  const GemmParams& params_;
  const WorkTile& work_;
  Consumer<Gemm> consumer_;
  RowTerms<typename Gemm::Format, 1> terms_;  // for the expert's scalars
  int result_row_;                            // of the warp's token `lane % 16`
};
