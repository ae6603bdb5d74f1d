// A tile's sum over K by mma.sync, in one way for each Path. The accumulators lie as wgmma's do.
#pragma once

#include "gemm/consumer.cuh"
#include "gemm/fragments.cuh"
#include "gemm/mma/operands.cuh"
#include "ptx/fp4.cuh"

// ptxas loads as far ahead as it can see, and in a wide tile it would spill to do so. It moves no
// load across a `__syncwarp`.
constexpr bool kCrowded = kBoxes * kTileTokens > 64;

template <class Multiply>
DEVICE void for_each_stage(const TileContext& tile, Multiply multiply) {
  const int stages = stage_count(tile.params);
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage, tile.ring.advance()) {
    tile.ring.wait_until_full();
    multiply(stage);
    tile.ring.release(tile.ring.stage());
  }
}

// Adds the products of a stage's tokens kFirst to kEnd to `sums`, which start at token kFirst.
template <class Operand, int kEnd, int kFirst, class Sums>
DEVICE void multiply_stage(const TileContext& tile, Sums& sums) {
  // Operands that are widened first take too many registers for a barrier to be enough.
  constexpr bool kRolled = kCrowded && Format::kBits == 8 && !kHasFp8Mma;
  constexpr bool kHalfRolled = kCrowded && ACTS_AS == 800;  // on the A100, so do the others
#pragma unroll(kRolled ? 1 : kHalfRolled ? 2 : 4)
  for (int slice = 0; slice < 4; ++slice) {
    u32 a[kBoxes][4];
    WeightOperands(tile.consumer).load(tile.ring, slice, a);
    TokenOperands().each<kEnd, kFirst>(tile.ring, 0, slice, [&](int j, const u32* b) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        Mma<Operand>::multiply(&sums[box][4 * j - kFirst / 2], a[box], b);
      }
    });
    if (kCrowded && !kRolled && slice < 3) __syncwarp();
  }
}

template <class Format>
struct Mainloop<Path::kDirect, Format> {
  template <int N>
  static DEVICE void run(const TileContext& tile, float (&sums)[kBoxes][N / 2]) {
    using Operand = typename Format::Operand;
    for_each_stage(tile, [&](int) { multiply_stage<Operand, N, 0>(tile, sums); });
#pragma unroll
    for (int i = 0; i < kBoxes * N / 2; ++i)
      sums[i / (N / 2)][i % (N / 2)] *= Mma<Operand>::kCorrection;
  }
};

// A stage goes 32 tokens at a time, so that its partial sums take few registers.
template <class Format>
struct Mainloop<Path::kPromoted, Format> {
  template <int N>
  static DEVICE void run(const TileContext& tile, float (&sums)[kBoxes][N / 2]) {
    for_each_stage(tile, [&](int) { promote<N, 0>(tile, sums); });
  }

  template <int N, int kFirst>
  static DEVICE void promote(const TileContext& tile, float (&sums)[kBoxes][N / 2]) {
    constexpr int kTokens = smaller(N - kFirst, 32);
    float partial[kBoxes][kTokens / 2] = {};
    multiply_stage<E4m3, kFirst + kTokens, kFirst>(tile, partial);

    // A warpgroup's boxes lie in one block of weights, or in one for each half.
    const auto& scales = *reinterpret_cast<const PromotionScales*>(tile.ring.scale_bytes());
    const float2 halves = scales.weights[tile.consumer.warpgroup()];
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const float row = (kGated && i / 2 % 2 ? halves.y : halves.x) * Mma<E4m3>::kCorrection;
      const float factor = row * scales.tokens[kFirst + i / 4 * 8 + lane_index() % 4 * 2 + i % 2];
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) sums[box][kFirst / 2 + i] += partial[box][i] * factor;
    }
    if constexpr (kFirst + kTokens < N) promote<N, kFirst + kTokens>(tile, sums);
  }
};

template <class Format>
struct Mainloop<Path::kDecoded, Format> {
  template <int N>
  static DEVICE void run(const TileContext& tile, float (&sums)[kBoxes][N / 2]) {
    const FragmentReader<Format> reader(tile.params, tile.work, tile.consumer);
    const int all_steps = tile.params.input_bytes / 128;
    for_each_stage(tile, [&](int stage) {
      // The steps that a last stage lacks have no scales, so they must be skipped.
      const int steps = min(all_steps - stage * kSteps, kSteps);
      if (N <= 32 && steps == kSteps) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) multiply_step<N>(tile.ring, reader, step, sums);
      } else {
#pragma unroll 1
        for (int step = 0; step < steps; ++step) multiply_step<N>(tile.ring, reader, step, sums);
      }
    });
  }

  template <int N>
  static DEVICE void multiply_step(const Ring& ring, const FragmentReader<Format>& reader, int step,
                                   float (&sums)[kBoxes][N / 2]) {
    Fragments boxes[kBoxes];
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) boxes[box] = reader.decode(reader.read(ring, step, box));
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      TokenOperands().each<N>(ring, step, slice, [&](int j, const u32* b) {
#pragma unroll
        for (int box = 0; box < kBoxes; ++box) {
          Mma<Bf16>::multiply(&sums[box][4 * j], boxes[box].operands[slice], b);
        }
      });
      if (kCrowded && slice == 1) __syncwarp();
    }
  }
};

template <class Format>
struct Mainloop<Path::kBlockScaled, Format> {
  static constexpr int kSliceScales = 64 / Format::kScaleSpan;
  using ScaleWord = Conditional<kSliceScales == 4, u32, u16>;

  template <int N>
  static DEVICE void run(const TileContext& tile, float (&sums)[kBoxes][N / 2]) {
    const ScaleBlocks blocks(tile.params, tile.work);
    u32 row_offsets[kBoxes];
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const u32 tile_row = tile.consumer.tile_row(box, lane_index() % 2);
      row_offsets[box] = blocks.offset(scale_row(tile.params, tile.work, tile_row));
    }
    for_each_stage(tile, [&](int stage) {
#pragma unroll(kHasFp4Instructions ? 4 : 1)
      for (int slice = 0; slice < 4; ++slice)
        multiply_slice<N>(tile, stage, slice, row_offsets, sums);
    });
  }

  template <int N>
  static DEVICE void multiply_slice(const TileContext& tile, int stage, int slice,
                                    const u32 (&row_offsets)[kBoxes],
                                    float (&sums)[kBoxes][N / 2]) {
    const int column = slice * kSliceScales;
    const u8* scales = tile.ring.scale_bytes();
    // Past a row's end the codes are zero, but a stray scale could be NaN.
    const int existing = max(tile.params.scale_columns - stage * kStepScales - column, 0);
    const u32 mask = existing < 4 ? (1 << 8 * existing) - 1 : ~0u;
    u32 a[kBoxes][4], a_scales[kBoxes];
    WeightOperands(tile.consumer).load(tile.ring, slice, a);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      a_scales[box] = word_at(scales + row_offsets[box] + swizzled_scale_column(column)) & mask;
    }
    const u8* of_token = scales + kTokenScalesOffset + lane_index() / 4 * kStageScaleBytes + column;
    TokenOperands().each<N>(tile.ring, 0, slice, [&](int j, const u32* b) {
      const u32 b_scales = word_at(of_token + 8 * j * kStageScaleBytes);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        Fp4::multiply<Format::kScaleSpan>(&sums[box][4 * j], a[box], b, a_scales[box], b_scales);
      }
    });
  }

  static DEVICE u32 word_at(const u8* bytes) { return *reinterpret_cast<const ScaleWord*>(bytes); }
};
