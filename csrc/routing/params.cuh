// The argument of the routing kernels, in parts: choose, sort, convert, presort.
#pragma once

#include "formats/dtype.cuh"
#include "routing/tile.cuh"

enum class Scoring : int { kSoftmax, kSigmoid, kIdentity, kSqrtSoftplus };
enum class Normalization : int { kNone, kAddToSum, kFloorSum };

// Either `logits` and a rule, or `ids` and `weights` that are already chosen.
struct ChoiceParams {
  const void* logits;
  const void* bias;
  const void* ids;
  const void* weights;  // optional
  void* ids_out;        // optional copies for the caller
  void* weights_out;
  i64 logits_stride;
  int tokens, slots;  // slots of one token
  int experts, top_k, groups, top_groups;
  int select_on_score, packed;
  float scale;
  Scoring scoring;
  Normalization normalization;
  Dtype logits_dtype, bias_dtype, ids_dtype, weights_dtype;
};

// How a GEMM wants an expert's rows cut: in multiples of `step` up to `tokens`, and into a
// multiple of `cluster` tiles.
struct Tiling {
  TokenTile* tiles;
  int tokens, step, cluster;
};

struct SortParams {
  const int* expert_map;  // optional: global id -> local expert
  int* counts;            // [blocks, local_experts]: how many slots each block gave each expert
  int* placements;        // by slot
  float* slot_weights;    // null if there is only the choice to make
  int* result_of_slot;    // the slot's own number, or -1 where it is empty
  int* token_of_row;
  int* slot_of_row;
  Tiling up, down;
  int* totals;         // up tiles, down tiles, rows
  int* claims;         // kMostGemmLaunches counters to clear
  int* unfinished;     // by expert: how often the up GEMM's warps have yet to hand a tile over
  int tile_handovers;  // how often they do for one tile of tokens
  int first_slot;      // of this chunk of the batch
  int first_expert, local_experts, expert_map_size;
  int blocks, block_tokens, sorts_in_route;
};

struct ConvertParams {
  const u8* source;
  const u8* source_scales;  // of MXFP8 and NVFP4 sources
  const float* static_scale;
  const int* row_count;  // requantize: in place of `rows`
  u8* target;
  float* target_scales;
  i64 source_stride, target_stride;  // bytes
  int rows, columns;
  int first_row, swizzled_scales;  // of `source_scales`, which is not cut into chunks
};

struct PresortParams {
  const u8* source;
  u8* target;  // null unless the up GEMM wants its input by row
  i64 source_stride;
  int bytes;  // of one row
};

struct RouteParams {
  ChoiceParams choice;
  SortParams sort;
  ConvertParams convert;
  PresortParams presort;
};
