// How a GEMM writes its result, as policies. Each takes a chunk of eight 16-bit values; a warp
// holds neighbouring chunks, at least kColumns columns of each row, and calls `store` as a whole.
#pragma once

#include "params.cuh"
#include "ptx/global.cuh"
#include "quantize/fp4_rows.cuh"
#include "routing/tile.cuh"

DEVICE u8* output_at(const GemmParams& params, u32 row, u32 byte) {
  return params.output + byte + u64{row} * params.output_stride;
}

template <class Type>
struct Store16Bit {
  using Number = Type;
  static constexpr int kColumns = 8;

  static DEVICE void store(const GemmParams& params, uint4 chunk, u32 row, u32 column, bool valid) {
    store_if(valid, output_at(params, row, 2 * column), chunk);
  }
};

// The same, for results that L2 should be the first to let go.
template <class Type>
struct Stream16Bit : Store16Bit<Type> {
  static DEVICE void store(const GemmParams& params, uint4 chunk, u32 row, u32 column, bool valid) {
    store_streaming_if(valid, output_at(params, row, 2 * column), chunk);
  }
};

// The values are already divided by the static scale.
struct StoreStaticFp8 {
  using Number = Bf16;
  static constexpr int kColumns = 8;

  static DEVICE void store(const GemmParams& params, uint4 chunk, u32 row, u32 column, bool valid) {
    store_if(valid, output_at(params, row, column), Chunk::unpack<Bf16>(chunk).to_e4m3());
  }
};

struct StoreBlockFp8 {
  using Number = Bf16;
  static constexpr int kColumns = 128;

  static DEVICE void store(const GemmParams& params, uint4 chunk, u32 row, u32 column, bool valid) {
    const Chunk values = Chunk::unpack<Bf16>(chunk);
    const float scale = E4m3::scale_for(max_over_lanes<kColumns / 8>(values.amax()));
    store_if(valid, output_at(params, row, column), values.over_fitted(scale).to_e4m3());
    float* scales = params.output_scales + u64{column / kColumns} * params.output_scale_stride;
    store_if(valid && column % kColumns == 0, scales + row, scale);
  }
};

// The values are already divided by any global scale.
template <class Recipe>
struct StoreFp4 {
  using Number = Bf16;
  static constexpr int kColumns = Recipe::kGroupSize;

  static DEVICE void store(const GemmParams& params, uint4 chunk, u32 row, u32 column, bool valid) {
    store_fp4<Recipe>(output_at(params, row, 0), params.weights.features, column,
                      Chunk::unpack<Bf16>(chunk), 1, valid);
  }
};
