// From a tile's sums to its results: scales, bias and activation.
#pragma once

#include "gemm/writer.cuh"

// Constructed before the main loop, which then hides the latency of its loads.
class Epilogue {
 public:
  DEVICE Epilogue(const GemmParams& params, const Work& work, Consumer consumer)
      : params_(params), writer_(params, work, consumer) {
    const int expert = work.tokens.expert();
    const PerExpert& scalar = params.scalars[min(lane_index(), kScalars - 1)];
    scalar_ = scalar.values ? scalar.values[expert * scalar.stride] : scalar.fallback;
#pragma unroll
    for (int i = 0; i < 2 * kBoxes; ++i) {
      const WeightRow row(work, consumer.tile_row(i / 2, i % 2));
      const int index = expert * params.weight_rows + row.stored(params);
      const bool exists = row.exists(params);
      bias_bits_[i] = params.bias && exists ? load_bits(params.bias, params.bias_dtype, index) : 0;
      if (Format::kChannelScales) {
        channel_scales_[i] =
            exists ? reinterpret_cast<const float*>(params.block_scales)[index] : 0;
      }
    }
  }

  DEVICE void finish(Accumulators& sums, WriterMemory& memory) {
    writer_.begin(memory);
    if (has_token_factors(params_)) scale_tokens(sums, writer_.token_factors(memory));
    if (kDecoded || Format::kChannelScales || has_row_terms()) scale_rows_and_add_bias(sums);
    activate_and_write<Activation>(sums, memory);
  }

 private:
  static constexpr int kGate = Config::kGateFirst ? 0 : 2, kUp = 2 - kGate;  // accumulator offsets

  // Lane i holds scalar i, so that they all take one register.
  DEVICE float scalar(Scalar which) const { return __shfl_sync(kAllLanes, scalar_, which); }

  DEVICE bool has_row_terms() const {
    return params_.bias || params_.scalars[kGateScale].values ||
           params_.scalars[kInputScale].values;
  }

  DEVICE float unit_of(RawUnits what, Scalar scale) const {
    const float value = scalar(scale);
    return params_.raw_units & what ? value : 1;
  }

  static DEVICE void scale_tokens(Accumulators& sums, const float* factors) {
#pragma unroll
    for (int j = 0; j < kTileTokens / 8; ++j) {
      const float2 pair = reinterpret_cast<const float2*>(factors)[4 * j + lane_index() % 4];
#pragma unroll
      for (int i = 0; i < 4 * kBoxes; ++i) sums[i / 4][4 * j + i % 4] *= i % 2 ? pair.y : pair.x;
    }
  }

  DEVICE void scale_rows_and_add_bias(Accumulators& sums) const {
    const float common = Format::kCorrection * scalar(kInputScale);
#pragma unroll
    for (int i = 0; i < 2 * kBoxes; ++i) {
      const int box = i / 2, first = i % 2 * 2;
      const Scalar global = first == kGate ? kGateScale : kUpScale;
      const float scale =
          common * scalar(global) * (Format::kChannelScales ? channel_scales_[i] : 1);
      const float bias = from_bits(bias_bits_[i], params_.bias_dtype) * unit_of(kRawBias, global);
#pragma unroll
      for (int j = 0; j < kTileTokens / 8; ++j) {
        float* pair = &sums[box][4 * j + first];
        pair[0] = pair[0] * scale + bias;
        pair[1] = pair[1] * scale + bias;
      }
    }
  }

  template <class Function>
  static DEVICE void clamp(Accumulators& sums, float limit) {
#pragma unroll
    for (auto& box : sums) {
#pragma unroll
      for (int i = 0; i < kTileTokens / 2; ++i) {
        const bool is_up = i % 4 / 2 * 2 == kUp;
        if (is_up || Function::kCapsGate) box[i] = at_most(box[i], limit);
        if (is_up) box[i] = at_least(box[i], -limit);
      }
    }
  }

  template <class Function>
  DEVICE void activate_and_write(Accumulators& sums, WriterMemory& memory) {
    const ActivationParams shape{scalar(kAlpha), scalar(kBeta) * unit_of(kRawBeta, kUpScale),
                                 scalar(kLimit) * unit_of(kRawLimit, kUpScale)};
    const float factor =
        kIsUp ? __fdividef(scalar(kMultiplier), scalar(kDivisor) * scalar(kOutputScale)) : 1;
    if constexpr (Function::kGated) {
      if (shape.limit < infinity()) clamp<Function>(sums, shape.limit);
    }
    writer_.write(memory, [&](int run, int j, int i) {
      if constexpr (Function::kGated) {
        const float* four = &sums[run][4 * j];
        return Function::apply(four[kGate + i], four[kUp + i], shape) * factor;
      } else {
        return Function::apply(sums[run / 2][4 * j + run % 2 * 2 + i], shape) * factor;
      }
    });
  }

  const GemmParams& params_;
  Writer writer_;
  float scalar_;
  u32 bias_bits_[2 * kBoxes];
  float channel_scales_[2 * kBoxes];
};
