// A tile's sum over K by wgmma, in one way for each Path.
#pragma once

#include "gemm/consumer.cuh"
#include "gemm/fragments.cuh"
#include "ptx/wgmma.cuh"

// Descriptors count in 16 bytes.
constexpr int kNextMma = 32 / 16, kNextBox = 64 * 128 / 16, kNextStep = kTileTokens * 128 / 16;

DEVICE u64 weight_descriptor(const TileContext& tile) {
  return matrix_descriptor(shared_address(tile.ring.weights())) +
         tile.consumer.first_box() * kNextBox;
}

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
      const u64 weights = weight_descriptor(tile), tokens = matrix_descriptor(ring.tokens(0));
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
      const u64 weights = weight_descriptor(tile), tokens = matrix_descriptor(ring.tokens(0));
      Scales<N> scales;
      scales.read(ring, tile.consumer);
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
        if (box == kBoxes - 1) ring.release(ring.stage());
        scales.promote(partial, sums[box]);
      }
    }
    tile.pass_turn();
  }

  // Token scale times weight scale, worked out while the other warpgroup multiplies: a sum then
  // costs one instruction. A warpgroup's boxes lie in one block of weights, or in one for each
  // half.
  template <int N>
  struct Scales {
    static constexpr int kHalves = kGated ? 2 : 1;
    float factors[kHalves][N / 4];

    DEVICE void read(const Ring& ring, Consumer consumer) {
      const auto& stage = *reinterpret_cast<const PromotionScales*>(ring.scale_bytes());
      const float2 rows = stage.weights[consumer.warpgroup() % kTeamWarpgroups];
#pragma unroll
      for (int j = 0; j < N / 8; ++j) {
        const float2 pair = reinterpret_cast<const float2*>(stage.tokens)[4 * j + lane_index() % 4];
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          factors[half][2 * j] = pair.x * (half ? rows.y : rows.x);
          factors[half][2 * j + 1] = pair.y * (half ? rows.y : rows.x);
        }
      }
      pin(factors);
    }

    DEVICE void promote(const float* partial, float* sums) const {
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        sums[i] += partial[i] * factors[i / 2 % kHalves][i / 4 * 2 + i % 2];
      }
    }
  };
};

// One step of one box is decoded while the previous one multiplies. No MMA stays in flight across
// stages: ptxas would then reserve its operands throughout the kernel, once for each width.
template <class Format>
struct Mainloop<Path::kDecoded, Format> {
  template <int N>
  static DEVICE void run(const TileContext& tile, float (&sums)[kBoxes][N / 2]) {
    Ring& ring = tile.ring;
    const FragmentReader<Format> reader(tile.params, tile.work, tile.consumer);
    // Hidden from the compiler, which would otherwise spend three instructions on each use.
    const u64 first_tokens = __shfl_sync(kAllLanes, matrix_descriptor(ring.first_tokens()), 0);
    int steps = tile.params.input_bytes / 128;
#pragma unroll 1
    for (; steps >= kSteps; steps -= kSteps, ring.advance()) {
      ring.wait_until_full();
      multiply_steps<N, kSteps>(ring, reader, first_tokens, 0, sums);
      ring.release(ring.stage());
    }
    // A partial last stage. Its missing steps have no scales, so they must be skipped.
    if (steps > 0) {
      ring.wait_until_full();
#pragma unroll 1
      for (int step = 0; step < steps; ++step)
        multiply_steps<N, 1>(ring, reader, first_tokens, step, sums);
      ring.release(ring.stage());
      ring.advance();
    }
    tile.pass_turn();
  }

  template <int N, int kCount>
  static DEVICE void multiply_steps(const Ring& ring, const FragmentReader<Format>& reader,
                                    u64 first_tokens, int first, float (&sums)[kBoxes][N / 2]) {
    const u64 tokens = first_tokens + (ring.stage() * kSteps + first) * kNextStep;
    auto next = reader.read(ring, first, 0);
#pragma unroll
    for (int batch = 0; batch < kCount * kBoxes; ++batch) {
      const auto stored = next;
      if (batch + 1 < kCount * kBoxes) {
        next = reader.read(ring, first + (batch + 1) / kBoxes, (batch + 1) % kBoxes);
      }
      Fragments fragments = reader.decode(stored);
      pin(fragments.operands);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        wgmma<N>(sums[batch % kBoxes], fragments.operands[k],
                 tokens + batch / kBoxes * kNextStep + k * kNextMma, true);
      }
      wgmma_commit();
      wgmma_wait<1>();
    }
    wgmma_wait<0>();
  }
};
