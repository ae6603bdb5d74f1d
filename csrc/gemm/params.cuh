// The argument of both GEMMs. A row of weights gives one feature of the result; in a gated up GEMM
// a gate row and an up row give one together.
#pragma once

#include "formats/dtype.cuh"
#include "ptx/copy.cuh"
#include "routing/tile.cuh"

// One float for each expert: values[expert * stride], or `fallback` where there is no tensor.
struct PerExpert {
  const float* values;
  int stride;
  float fallback;
};

enum Scalar {
  kGateScale,  // global weight scales; equal unless the GEMM is gated
  kUpScale,
  kInputScale,  // the static scale of FP8 or NVFP4 tokens
  kMultiplier,  // the activation is multiplied by this, and divided by the next two
  kDivisor,
  kOutputScale,
  kAlpha,
  kBeta,
  kLimit,
  kScalars
};

// Which values are in the accumulator's units, and so still need the weight scale.
enum RawUnits { kRawBias = 1, kRawBeta = 2, kRawLimit = 4 };

struct GemmParams {
  TensorMap weights;
  TensorMap tokens;  // in place of `input`, unless tokens are gathered
  PerExpert scalars[9];
  const u8* block_scales;
  i64 block_scales_per_expert;  // bytes
  const void* bias;             // optional, [experts, weight_rows]

  const TokenTile* tiles;
  const int* tile_count;
  const int* token_of_row;
  const int* slot_of_row;
  int* unfinished;  // optional, by expert: see handover.cuh
  int* claims;      // how many tiles the blocks have claimed, beyond their first

  const u8* input;            // by token or by row
  const float* input_scales;  // block FP8: one for each 128 columns
  const float* row_scales;    // optional: one for each row of `input`
  const float* slot_scales;   // optional: routing weights that apply to the input
  u8* output;                 // up: by row; down: by slot
  float* output_scales;       // block FP8: [features / 128, output_scale_stride]

  u32 input_stride, output_stride;  // bytes
  u32 input_scale_row_stride, input_scale_block_stride, output_scale_stride;
  int input_bytes;   // of one row
  int first_column;  // of the slab that this launch computes
  int end_column;    // the slab's end: at most `features`, plus padding that has to be zero
  int features, weight_rows;
  int scale_columns;  // block scales in one row of weights
  // Gated: feature 8a + b of half h is stored in row a * group_step + b * row_step + h * half_step.
  int group_step, row_step, half_step;
  int column_blocks;  // 128-byte blocks that the weights' columns are stored in; 1 if unblocked
  int band;           // token tiles that go through the weights together
  int experts;
  int prefetch_bytes;  // of weights, by each multiprocessor
  int raw_units;
  Dtype bias_dtype;

  // In place of `weights`, without TMA. Each block of columns counts as a matrix.
  const u8* weight_data;
  i64 weight_matrix_stride, weight_row_stride;  // bytes
  int weight_bytes;                             // of one row, over all its blocks
};
static_assert(sizeof(GemmParams::scalars) == kScalars * sizeof(PerExpert));
