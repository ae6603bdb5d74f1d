// A warp's part of one tile's sum over K. Weights go from memory straight to registers: the lanes
// of a quad take 16 bytes each of an upper and a lower row, and the input is read in that order.
#pragma once

#include "formats/layouts.cuh"
#include "gemv/inputs.cuh"
#include "ptx/launch.cuh"
#include "ptx/mma.cuh"

template <class Gemv>
class Dot {
  using Format = typename Gemv::Format;
  using Multiplier = Mma<typename Format::Operand>;

 public:
  // Does all that needs no routing, and so can come before it.
  DEVICE Dot(const GemvParams& params, int tile, int part)
      : params_(params),
        first_feature_(tile * Gemv::kTileFeatures),
        first_step_(part * params.part_steps) {
    const WeightParams& weights = params.weights;
    const int quad_lane = lane_index() % 4;
    end_step_ = min(first_step_ + params.part_steps, ceil_div(weights.row_bytes, kStepBytes));
    end_of_loads_ = min(end_step_, (weights.row_bytes - 16 * quad_lane + kStepBytes - 1) >> 6);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const u32 row = stored_row(lower);
      const int first_byte = Gemv::kBlocked ? 0 : first_step_ * kStepBytes;
      codes_[lower] = weights.data + row * weights.row_stride + (first_byte + 16 * quad_lane);
      if constexpr (Gemv::kDequantized) {
        scales_[lower] =
            weights.scales + (swizzled_scale_row(row, weights.scale_columns) * Format::kScaleBytes +
                              (kScaleStride ? scale_offset(first_step_) : 0));
      } else if constexpr (Gemv::kPromoted) {
        const u32 block =
            half(lower) * ceil_div(weights.features, 128) + u32(own_feature(lower)) / 128;
        scales_[lower] = weights.scales + 4 * block * weights.scale_columns;
      }
    }
  }

  DEVICE int first_step() const { return first_step_; }
  DEVICE int end_step() const { return end_step_; }
  DEVICE int feature(int lower) const {
    return first_feature_ + lane_index() / 4 + (Gemv::kGated ? 0 : 8 * lower);
  }

  DEVICE void start_loading(u32 expert) {
    const u32 matrix = Gemv::kBlocked ? expert * params_.weights.column_blocks : expert;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      codes_[lower] += matrix * params_.weights.matrix_stride;
      scales_[lower] += expert * params_.weights.scales_per_expert;
    }
#pragma unroll
    for (int i = 0; i < Gemv::kDepth; ++i) {
      load(i, first_step_ + i);
      __syncwarp();  // or ptxas puts these loads last, and out of order
    }
    terms_.load(params_.epilogue, params_.weights, expert,
                [&](int lower) { return stored_row(lower); });
  }

  // The first lane of each quad gets its two rows' sums, times `factor` and their own scales. The
  // first part's include the bias. `before(steps_left)` is called now and then.
  template <class Before>
  DEVICE float2 multiply(const StagedInput<Gemv>& input, float factor, Before before) {
    float accum[4] = {};
#pragma unroll 1
    for (int step = first_step_; step < end_step_; step += Gemv::kDepth) {
      before(end_step_ - step);
      for (const u8*& codes : codes_) codes += Gemv::kBlocked ? 0 : Gemv::kDepth * kStepBytes;
      for (const u8*& scales : scales_) scales += Gemv::kDepth * kScaleStride;
#pragma unroll
      for (int i = 0; i < Gemv::kDepth; ++i) {
        if (i > 0 && step + i >= end_step_) break;
        multiply_step(ring_[i], input, step + i, accum);
        if (!Gemv::kShort) load(i, step + i + Gemv::kDepth);
      }
      if (Gemv::kShort) break;
    }
    const auto result = [&](int lower) {
      constexpr float kCorrection =
          Format::kScalesSums ? 1 : Format::kCorrection * Multiplier::kCorrection;
      const float sum = sum_over_lanes<Format::kScalesSums ? 4 : 1>(accum[2 * lower]);
      const float2 line = terms_.line(params_.epilogue, lower, lower == 0, kCorrection);
      return sum * (factor * input.row_scale()) * line.x + (first_step_ ? 0 : line.y);
    };
    return {result(0), result(1)};
  }

  DEVICE const RowTerms<Format, 2>& terms() const { return terms_; }

 private:
  static constexpr int kLaneColumns = Gemv::kStepColumns / 4;
  static constexpr int kLaneGroups = larger(kLaneColumns / Format::kGroupSize, 1);

  // From step to step, where that is a whole number of the swizzle's tiles. Otherwise zero.
  static constexpr int kStepGroups = Gemv::kStepColumns / Format::kGroupSize;
  static constexpr int kScaleStride =
      Gemv::kDequantized && !Format::kOwnGroups ? kStepGroups / 4 * 512 * Format::kScaleBytes : 0;

  struct Step {
    uint4 codes[2];
    u32 scales[2];
  };

  // A row past the end repeats the last, and gives a result that is never stored.
  DEVICE int own_feature(int lower) const {
    return min(feature(lower), params_.weights.features - 1);
  }
  DEVICE int half(int lower) const { return Gemv::kGated ? lower ^ params_.up_first : 0; }
  DEVICE int stored_row(int lower) const {
    const int own = own_feature(lower),
              place = Gemv::kShuffled ? shuffled(own, params_.shuffle_bits) : own;
    return Gemv::kGated ? gated_row(params_.weights, place, half(lower)) : place;
  }

  DEVICE u32 scale_offset(u32 step) const {
    const u32 group = (4 * step + lane_index() % 4) * kLaneColumns / Format::kGroupSize;
    const u32 column = Format::scale_column(params_.weights, group * (1 + Format::kZeroPoints));
    return swizzled_scale_column(column) * Format::kScaleBytes;
  }

  // Past a row's end a lane keeps what it had, and meets zeros in the input.
  DEVICE void load(int i, u32 step) {
    const WeightParams& weights = params_.weights;
    const bool exists = int(step) < end_of_loads_;
    const u32 offset = Gemv::kBlocked
                           ? step / 2 * u32(weights.matrix_stride) + step % 2 * kStepBytes
                           : i * kStepBytes;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      load_streaming_if(exists, codes_[lower] + offset, ring_[i].codes[lower]);
      if constexpr (Gemv::kDequantized) {
        constexpr int kBytes = kLaneGroups * sizeof(typename Format::GroupBits);
        load_bits_if<kBytes>(
            exists, scales_[lower] + (kScaleStride ? i * kScaleStride : scale_offset(step)),
            ring_[i].scales[lower]);
      } else if constexpr (Gemv::kPromoted) {
        load_bits_if<4>(exists, scales_[lower] + step / 2 * 4, ring_[i].scales[lower]);
      }
    }
  }

  DEVICE void multiply_step(const Step& weights, const StagedInput<Gemv>& input, int step,
                            float (&accum)[4]) {
    const uint4* chunks = reinterpret_cast<const uint4*>(input.values_of(step)) + lane_index() % 4;
    if constexpr (Format::kScalesSums) {
      multiply_by_lane(weights, chunks, accum);
    } else if constexpr (Gemv::kDequantized) {
      using Codes = PlainCodes<Format>;
      struct Runs {
        Codes of[kLaneColumns / 16];
      };
#pragma unroll
      for (int run = 0; run < kLaneColumns / 16; ++run) {
        QuantizedFragments<Codes> rows;
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) {
          const u32 bits = weights.scales[lower];
          rows.codes[lower] = __builtin_bit_cast(Runs, weights.codes[lower]).of[run];
          rows.scales[lower] =
              Format::group_scale(params_.weights, kLaneGroups > 1 ? bits >> 8 * run & 0xff : bits);
        }
        const Fragments a = dequantize<Format>(rows);
        multiply_chunk(a.operands[0], a.operands[1], chunks[8 * run], accum);
        multiply_chunk(a.operands[2], a.operands[3], chunks[8 * run + 4], accum);
      }
    } else {
      const auto [upper, lower] = weights.codes;
      float partial[4] = {};
      multiply_chunk({upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w},
                     *chunks, Gemv::kPromoted ? partial : accum);
#pragma unroll
      for (int i = 0; i < 2 && Gemv::kPromoted; ++i) {
        accum[2 * i] +=
            partial[2 * i] * (__uint_as_float(weights.scales[i]) * input.block_scale_of(step));
      }
    }
  }

  // One token leaves columns of B to spare. So each lane of a quad gets two for its own codes, with
  // zeros for the others', and receives sums that have one scale each.
  DEVICE void multiply_by_lane(const Step& weights, const uint4* chunks, float (&accum)[4]) {
    const bool supplies = lane_index() / 8 == lane_index() % 4;
    float partial[kLaneGroups][4] = {};
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const auto pair = [&](int lower, int i) {
        return Format::pair(&weights.codes[lower].x + word, i);
      };
      if (supplies) input_or_zeros_ = chunks[4 * word];
      multiply_chunk({pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)},
                     {pair(0, 2), pair(1, 2), pair(0, 3), pair(1, 3)}, input_or_zeros_,
                     partial[word * kLaneGroups / 4]);
    }
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      float sums[kLaneGroups];
#pragma unroll
      for (int group = 0; group < kLaneGroups; ++group) sums[group] = partial[group][2 * lower];
      accum[2 * lower] += Format::scale_sums(sums, weights.scales[lower]);
    }
  }

  static DEVICE void multiply_chunk(const u32 (&first)[4], const u32 (&second)[4], uint4 input,
                                    float* accum) {
    const u32 b[] = {input.x, input.y, input.z, input.w};
    Multiplier::multiply(accum, first, b);
    Multiplier::multiply(accum, second, b + 2);
  }

  const GemvParams& params_;
  int first_feature_, first_step_, end_step_, end_of_loads_;
  const u8 *codes_[2], *scales_[2] = {};
  Step ring_[Gemv::kDepth] = {};
  uint4 input_or_zeros_ = {};
  RowTerms<Format, 2> terms_;
};
