// A tile's sum over K, in one way for each Path. N is the tile's tokens, rounded up.
#pragma once

#include "gemm/hopper/loaders.cuh"
#include "ptx/wgmma.cuh"

// Descriptors count in 16 bytes.
constexpr int kNextMma = 32 / 16, kNextBox = 64 * 128 / 16;

struct TileContext {
  const GemmParams& params;
  const Work& work;
  Consumer consumer;
  Ring& ring;

  DEVICE u64 weights() const {
    return matrix_descriptor(shared_address(ring.weights())) + consumer.first_box() * kNextBox;
  }
  DEVICE u64 tokens(int step = 0) const { return matrix_descriptor(ring.tokens(step)); }
  DEVICE void pass_turn() const { Turn{consumer.team()}.pass(); }
};

template <Path kPath, class Format>
struct Mainloop;

// One stage's MMAs stay in flight while the next stage's are issued.
template <class Format>
struct Mainloop<Path::kDirect, Format> {
  template <int N>
  static DEVICE void run(const TileContext& tile, float (&sums)[kBoxes][N / 2]) {
    Ring& ring = tile.ring;
    const int stages = stage_count(tile.params);
    int previous = 0;
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, ring.advance()) {
      ring.wait_until_full();
      const u64 weights = tile.weights(), tokens = tile.tokens();
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < 4; ++k) {
#pragma unroll
        for (int box = 0; box < kBoxes; ++box) {
          wgmma<N>(sums[box], weights + box * kNextBox + k * kNextMma, tokens + k * kNextMma, true);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (stage > 0) ring.release(previous);
      previous = ring.stage();
    }
    tile.pass_turn();
    wgmma_wait<0>();
    ring.release(previous);
  }
};

// While one warpgroup scales a box's partial sums, the other has the tensor cores.
template <class Format>
struct Mainloop<Path::kPromoted, Format> {
  template <int N>
  static DEVICE void run(const TileContext& tile, float (&sums)[kBoxes][N / 2]) {
    Ring& ring = tile.ring;
    const int stages = stage_count(tile.params);
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, ring.advance()) {
      ring.wait_until_full();
      const u64 weights = tile.weights(), tokens = tile.tokens();
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        float partial[N / 2];
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          wgmma<N>(partial, weights + box * kNextBox + k * kNextMma, tokens + k * kNextMma, k > 0);
        }
        wgmma_commit();
        wgmma_wait<0>();
        pin(partial);
        promote<N>(ring.scales(), tile.consumer.first_box() + box, partial, sums[box]);
      }
      __syncwarp();  // every lane has read the scales
      ring.release(ring.stage());
    }
    tile.pass_turn();
  }

  template <int N, class Scales>
  static DEVICE void promote(const Scales& scales, int box, const float* partial, float* sums) {
    const float2 rows = scales.weights[box];
    const float upper = rows.x, lower = kGated ? rows.y : rows.x;
    const float2* columns = reinterpret_cast<const float2*>(scales.tokens) + lane_index() % 4;
#pragma unroll
    for (int j = 0; j < N / 8; ++j) {
      const float2 column = columns[4 * j];
      sums[4 * j] += partial[4 * j] * (upper * column.x);
      sums[4 * j + 1] += partial[4 * j + 1] * (upper * column.y);
      sums[4 * j + 2] += partial[4 * j + 2] * (lower * column.x);
      sums[4 * j + 3] += partial[4 * j + 3] * (lower * column.y);
    }
  }
};

// Reads a thread's codes and scales from a stage, and decodes them.
template <class Format>
class FragmentReader {
 public:
  DEVICE FragmentReader(const TileContext& tile) {
    const u32 row = tile.consumer.tile_row(0, 0), quad_lane = lane_index() % 4;
    codes_ = computed_once(swizzled<kStageWeightBytes>(row, quad_lane * sizeof(Codes)));
    scales_ = computed_once(row * kRowScaleBytes +
                            quad_lane * 16 / Format::kScaleSpan * Format::kScaleBytes);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      // The boxes are a multiple of four rows apart, so their scales share a place in a word.
      const int stored = WeightRow(tile.work, row + 8 * lower).stored(tile.params);
      phases_[lower] = Config::kSwizzledScales ? 0 : scale_row_offset(tile.params, stored);
    }
  }

  template <class Ring>
  DEVICE Fragments read(const Ring& ring, int stage, int step, int box) const {
    Fragments fragments;
    u32 scales[2];
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int rows_on = 64 * box + 8 * lower;  // the swizzle repeats every eight rows
      const Codes codes = *reinterpret_cast<const Codes*>(
          ring.weights() + (codes_ ^ step * kStepWeightBytes) + rows_on * kStageWeightBytes);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        fragments.operands[i / 2][i % 2 * 2 + lower] = Format::pair(codes.runs[i / 4], i % 4);
      }
      const u32 phase = (phases_[lower] + stage * kStageScaleBytes) % 4;
      const u8* scale = ring.scales().weights[rows_on] + step * kStepScaleBytes + (scales_ + phase);
      scales[lower] = Format::kScaleBytes == 1 ? *scale : *reinterpret_cast<const u16*>(scale);
    }
    Format::scale(fragments, scales[0] | scales[1] << 16);
    return fragments;
  }

 private:
  static constexpr int kRowScaleBytes = 4 * kStageScaleWords;
  struct alignas(2 * Format::kBits) Codes {
    u32 runs[2][Format::kBits / 4];
  };

  u32 codes_, scales_, phases_[2];
};

// One step of one box is decoded while the previous one multiplies, if registers allow; otherwise
// while another warpgroup does. No MMA stays in flight across stages: ptxas would then reserve its
// operands throughout the kernel, once for each width.
template <class Format>
struct Mainloop<Path::kDecoded, Format> {
  static constexpr int kInFlight = kBoxes * kTileTokens <= 288 ? 1 : 0;

  template <int N>
  static DEVICE void run(const TileContext& tile, float (&sums)[kBoxes][N / 2]) {
    Ring& ring = tile.ring;
    const int stages = stage_count(tile.params);
    const FragmentReader<Format> reader(tile);
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, ring.advance()) {
      ring.wait_until_full();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
#pragma unroll
        for (int box = 0; box < kBoxes; ++box) {
          Fragments fragments = reader.read(ring, stage, step, box);
          pin(fragments.operands);
          wgmma_fence();
#pragma unroll
          for (int k = 0; k < 4; ++k) {
            wgmma<N>(sums[box], fragments.operands[k], tile.tokens(step) + k * kNextMma, true);
          }
          wgmma_commit();
          wgmma_wait<kInFlight>();
        }
      }
      wgmma_wait<0>();
      ring.release(ring.stage());
    }
    tile.pass_turn();
  }
};

// Runs the narrowest MMA that covers the tile's tokens.
template <int N = kTileTokens>
DEVICE void multiply(const TileContext& tile, Accumulators& sums) {
  constexpr int kNarrower = N - Config::kTokenStep;
  if constexpr (kNarrower >= Config::kFewestTokens) {
    if (tile.work.tokens.rows() <= kNarrower) return multiply<kNarrower>(tile, sums);
  }
  // Each width has its own accumulators: if they shared them, ptxas would serialise the MMAs.
  float own[kBoxes][N / 2] = {};
  pin(own);
  Mainloop<Format::kPath, Format>::template run<N>(tile, own);
  pin(own);
#pragma unroll
  for (int box = 0; box < kBoxes; ++box) {
#pragma unroll
    for (int i = 0; i < kTileTokens / 2; ++i) sums[box][i] = i < N / 2 ? own[box][i] : 0;
  }
}
