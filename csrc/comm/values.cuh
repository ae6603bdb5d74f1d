// Chunks as they lie in memory, in the activations' type, and where a thread's chunk belongs.
#pragma once

#include "comm/params.cuh"

struct Fp32;
// The generated Config names the number type.
#include "config.cuh"

template <class Number>
struct Stored {
  uint4 words[1];

  static DEVICE Stored round(const Chunk& chunk) { return {chunk.pack<Number>()}; }
  DEVICE Chunk widen() const { return Chunk::unpack<Number>(words[0]); }
};

template <>
struct Stored<Fp32> {
  float4 words[2];

  static DEVICE Stored round(const Chunk& chunk) {
    const float* v = chunk.values;
    return {{{v[0], v[1], v[2], v[3]}, {v[4], v[5], v[6], v[7]}}};
  }
  DEVICE Chunk widen() const {
    const float4 a = words[0], b = words[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
};

using Bits = Stored<Config::Number>;

// Past the L1 cache: nothing is read twice, and another GPU may have written it.
DEVICE Bits load_chunk(const void* tensor, i64 index) {
  Bits bits;
#pragma unroll
  for (int i = 0; i < sizeof(Bits) / 16; ++i) {
    bits.words[i] = __ldcg(static_cast<const Bits*>(tensor)[index].words + i);
  }
  return bits;
}

DEVICE void store_chunk(void* tensor, i64 index, const Bits& bits) {
  static_cast<Bits*>(tensor)[index] = bits;
}

DEVICE Chunk operator+(Chunk sum, const Chunk& term) {
#pragma unroll
  for (int i = 0; i < 8; ++i) sum.values[i] += term.values[i];
  return sum;
}

// A thread's chunk. Lanes past the end of the row read its last chunk too, and write nothing.
struct Place {
  int token, chunk;
  i64 index;  // in a [tokens, chunks] tensor
  bool real;
};

// What one block works on: the same pieces of every so many tokens.
class Share {
 public:
  DEVICE explicit Share(const AllReduceParams& params)
      : params_(params),
        first_token_(blockIdx.x / params.split),
        first_piece_(blockIdx.x % params.split * params.block_pieces) {}

  DEVICE int first_chunk() const { return first_piece_ * 32; }

  template <class Work>
  DEVICE void for_each_token(Work work) const {
    const u32 step = params_.split > 1 ? params_.tokens : gridDim.x;
#pragma unroll 1
    for (u32 token = first_token_; token < params_.tokens; token += step) work(token);
  }

  // Whole warps do the work.
  template <class Work>
  DEVICE void for_each_chunk(int token, Work work) const {
    const int chunks = params_.chunks;
    const int end = min(first_piece_ + params_.block_pieces, ceil_div(chunks, 32));
#pragma unroll 1
    for (int piece = first_piece_ + warp_index(); piece < end; piece += blockDim.x / 32) {
      const int wanted = piece * 32 + lane_index(), chunk = min(wanted, chunks - 1);
      work(Place{token, chunk, i64{token} * chunks + chunk, wanted < chunks});
    }
  }

 private:
  const AllReduceParams& params_;
  const int first_token_, first_piece_;
};
