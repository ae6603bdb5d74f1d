// The argument of the fused all-reduce. Python lays it out by reading these structs.
//
// A chunk is eight neighbouring values of a row, and one thread's work. A piece is 32 chunks, and
// one warp's. Tensors are [tokens, chunks] unless they say otherwise.
#pragma once

#include "ptx/types.cuh"

// A rank's term of the sum: base + factor * (the weighted sum of each token's slots).
struct ContributionParams {
  const void* base;           // null means zeros
  const void* rows;           // [row_count, chunks]
  const int* row_of_slot;     // null means the slot's index. Rows that do not exist are skipped.
  const u32* fp32_weights;    // by slot. Without these or the next, weights are ones.
  const u16* narrow_weights;  // in the activations' type
  u32 row_count, slots;
  u32 token_stride, slot_stride;  // from a token and one of its slots to the slot's index
  float factor;
};

struct ExchangeParams {
  u8* mailboxes[8];  // by rank
  int* absences;     // by rank, in host memory: an Absence for each that failed this one
  i64 inbox_bytes;
  i64 timeout;  // nanoseconds
  int rank, ranks;
  int two_shot, fp32_sum;
};

struct NormParams {
  const void* residual;  // null ends the work at the sum
  const void* gamma;     // [chunks]; null ends it at the residual
  void* sum_out;         // any output may be null
  void* residual_out;
  void* norm_out;
  float gamma_bias, epsilon, inverse_hidden;
};

enum class Quantizer : int { kStaticFp8 = 1, kTokenFp8, kGroupFp8, kMxfp8, kNvfp4 };

struct QuantizationParams {
  void* codes;  // null ends the work at the norm
  u8* scales;
  const float* scale_address;  // null means `scale`
  float scale;
  Quantizer quantizer;
  u32 block_chunks;  // under one scale
  int tile_rows;     // of MXFP8's and NVFP4's scales: 128 or 8, or 0 if they are row-major
};

struct AllReduceParams {
  u32 tokens, chunks;
  u32 split_bits;     // log2 of the blocks that share a token: a cluster, with no other token
  u32 block_pieces;   // of a token, for each of them
  int release_early;  // the next kernel may start before this one ends
  ContributionParams contribution;
  NormParams norm;
  QuantizationParams quantization;
  ExchangeParams exchange;
};
