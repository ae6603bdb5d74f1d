// The argument of the fused all-reduce. Python lays it out by reading these structs.
//
// A chunk is eight neighbouring values of a row, and one thread's work. A piece is 32 chunks, and
// one warp's. Tensors are [tokens, chunks] unless they say otherwise.
#pragma once

#include "formats/dtype.cuh"

// A rank's term of the sum: base + factor * (the weighted sum of each token's slots).
struct ContributionParams {
  const void* base;        // null means zeros
  const void* rows;        // [row_count, chunks]
  const int* row_of_slot;  // null means the slot's index. Rows that do not exist are skipped.
  const void* weights;     // by slot; null means ones
  Dtype weight_dtype;
  u32 row_count;
  int slots;
  int token_stride, slot_stride;  // from a token and one of its slots to the slot's index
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

enum class Quantizer : int { kNone, kStaticFp8, kTokenFp8, kGroupFp8, kMxfp8, kNvfp4 };

struct QuantizationParams {
  void* codes;
  u8* scales;
  const float* scale_address;  // null means `scale`
  float scale;
  Quantizer quantizer;
  int block_chunks;  // under one scale
  int tile_rows;     // of MXFP8's and NVFP4's scales: 128 or 8, or 0 if they are row-major
};

struct AllReduceParams {
  int tokens, chunks;
  int split;          // blocks that share a token. They are a cluster, and have no other token.
  int block_pieces;   // of a token, for each of them
  int release_early;  // the next kernel may start before this one ends
  ContributionParams contribution;
  NormParams norm;
  QuantizationParams quantization;
  ExchangeParams exchange;
};
