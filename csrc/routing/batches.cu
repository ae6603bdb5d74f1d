// Takes the place of route and sort when each expert's tokens come in a batch of their own. Every
// block sums the counts. Its warps then take their share of the rows that exist, and of no others.
#include "ptx/launch.cuh"
#include "routing/convert.cuh"
#include "routing/sort.cuh"
// The generated Config names the policies above.
#include "config.cuh"

// The first expert whose rows end after `row`.
DEVICE int expert_of(const int* ends, int experts, int row) {
  int expert = 0;
  for (int step = 1 << 31 - __clz(experts); step > 0; step /= 2) {
    if (expert + step < experts && ends[expert + step - 1] <= row) expert += step;
  }
  return expert;
}

extern "C" __global__ void __launch_bounds__(256)
    batches(const __grid_constant__ BatchesParams params) {
  __shared__ int end_rows[kMaxExperts], end_tokens[kMaxExperts];
  const SortParams& sort = params.sort;
  const int experts = sort.local.count;
  wait_for_previous_kernel();
  let_next_kernel_start();

  lay_out_experts(sort, end_rows, [&](int expert) {
    // A chunk may hold any part of a batch.
    const auto in_chunk = [&](int place) {
      const i64 token = i64{expert} * params.capacity + place - params.first_token;
      return int(min(max(token, i64{0}), i64{params.convert.rows}));
    };
    end_tokens[expert] = in_chunk(min(max(__ldcg(params.counts + expert), 0), params.capacity));
    const int rows = end_tokens[expert] - in_chunk(0);
    return ExpertRows{rows, rows};
  });

  // Tokens that stay as they are need only their numbers, and a thread each.
  constexpr int kLanes = Config::kConverts ? 32 : 1;
  const int pieces =
      Config::kConverts ? pieces_of_row<Config::Source, Config::Target>(params.convert) : 1;
  const int takers = blockDim.x / kLanes, all = end_rows[experts - 1] * pieces;
  const int own = Config::kConverts ? warp_index() : threadIdx.x;
  for (int i = blockIdx.x * takers + own; i < all; i += gridDim.x * takers) {
    const int row = i / pieces, piece = i % pieces, expert = expert_of(end_rows, experts, row);
    const int token = end_tokens[expert] - (end_rows[expert] - row);
    if (piece + threadIdx.x % kLanes == 0) sort.token_of_row[row] = sort.slot_of_row[row] = token;
    if constexpr (Config::kConverts) {
      ConvertParams convert = params.convert;
      convert.first_row += expert * params.scale_padding;
      Config::Target::convert<Config::Source>(convert, token, piece, OneRow(convert, token));
    }
  }
}
