// Brings the row that the weights multiply to shared memory, rounded as for the grouped GEMM.
#pragma once

#include "gemv/traits.cuh"
#include "ptx/global.cuh"

// The up kernel's results. The down kernel may start before they are written, so until then they
// hold kUnwritten, which no conversion gives. Waiting on the data itself saves a trip to L2.
constexpr u16 kUnwritten = 0xffff;

template <class Number, class OneTry = From16Bit<Number, 2, load_relaxed_if>>
struct Intermediates : OneTry {
  static constexpr int kSleepNanoseconds = 100;

  static DEVICE void load_piece(const ConvertParams& params, int row, int first,
                                uint4 (&bits)[OneTry::kChunks]) {
    for (;; __nanosleep(kSleepNanoseconds)) {
      OneTry::load_piece(params, row, first, bits);
      u32 largest = 0;
#pragma unroll
      for (const uint4 own : bits) {
        largest = __vmaxu2(largest, __vmaxu2(__vmaxu2(own.x, own.y), __vmaxu2(own.z, own.w)));
      }
      if (!__any_sync(kAllLanes, u16(largest) == kUnwritten || largest >> 16 == kUnwritten)) break;
    }
  }
};

template <class Number>
struct To16Bit : ByPiece {
  template <class Source>
  static DEVICE void convert(const ConvertParams& params, int row, int piece, auto rows) {
    visit_piece<Source>(params, row, piece, [&](int column, const Chunk& values) {
      rows.store(column < params.columns, 2 * column, values.pack<Number>());
    });
  }
};

// BF16, with each value beside the one four further on, as the dequantiser pairs them. A step's
// chunks are interleaved, so that the four lanes of a quad read neighbouring ones.
template <class Format>
struct ToPairs : ByPiece {
  static constexpr int kLaneChunks = 16 / Format::kBits;

  template <class Source>
  static DEVICE void convert(const ConvertParams& params, int row, int piece, auto rows) {
    visit_piece<Source>(params, row, piece, [&](u32 column, Chunk chunk) {
      if constexpr (Format::kScalesSums) chunk = chunk.times(Format::kBoost);
      const float* values = chunk.values;
      const u32 index = column / 8, within = index % (4 * kLaneChunks);
      const u32 place = index - within + within % kLaneChunks * 4 + within / kLaneChunks;
      rows.store(column < params.columns, 16 * place,
                 uint4{Bf16::pack(values[0], values[4]), Bf16::pack(values[1], values[5]),
                       Bf16::pack(values[2], values[6]), Bf16::pack(values[3], values[7])});
    });
  }
};

// Some of a row's steps, which their scales follow.
template <class Gemv>
class StagedInput {
  using Source = typename Gemv::Source;
  using Target = typename Gemv::Target;

 public:
  DEVICE StagedInput(const GemvParams& params, u8* memory, int first_step, int end_step)
      : params_(params), memory_(memory), first_step_(first_step), steps_(end_step - first_step) {}

  // A last step may reach past the row's end, where a stray NaN would spoil the sums. A warp calls
  // it, and a barrier must follow.
  DEVICE void clear_last_step() const {
    uint4* last = reinterpret_cast<uint4*>(memory_ + (steps_ - 1) * Gemv::kStepInputBytes);
    if (lane_index() < Gemv::kStepInputBytes / 16) last[lane_index()] = {};
  }

  // By `warps` warps, and a barrier must follow. Only 16-bit rows can start at a later step.
  DEVICE void stage(int row, int warp, int warps) const {
    const int first = first_step_ * Gemv::kStepColumns;
    ConvertParams convert = params_.input;
    convert.source += row * convert.source_stride + 2 * first, convert.first_row += row;
    convert.columns = min(convert.columns - first, steps_ * Gemv::kStepColumns);
    convert.target = memory_, convert.target_scales = scales();
    for (int piece = warp; piece < pieces_of_row<Source, Target>(convert); piece += warps) {
      Target::template convert<Source>(convert, 0, piece, OneRow(convert, 0));
    }
  }

  // The same for the scales of a token that arrives in block FP8.
  DEVICE void stage_scales(int token) const {
    if (!Gemv::kPromoted || !params_.input_scales) return;
    const float* given = params_.input_scales + token * params_.input_scale_row_stride;
    for (int i = lane_index(); i < params_.weights.scale_columns; i += 32) {
      scales()[i] = __ldcg(given + i * params_.input_scale_block_stride);
    }
  }

  DEVICE const u8* values_of(int step) const {
    return memory_ + (step - first_step_) * Gemv::kStepInputBytes;
  }
  DEVICE float block_scale_of(int step) const { return scales()[u32(step - first_step_) / 2]; }
  DEVICE float row_scale() const { return Target::kWholeRows ? *scales() : 1; }

 private:
  DEVICE float* scales() const {
    return reinterpret_cast<float*>(memory_ + steps_ * Gemv::kStepInputBytes);
  }

  const GemvParams& params_;
  u8* memory_;
  int first_step_, steps_;
};
