// Follows `route`, block for block, when a batch is too large for one block. If the up GEMM wants
// its tokens presorted, this kernel converts them, and writes each to all of its rows.
#include "ptx/global.cuh"
#include "ptx/launch.cuh"
#include "routing/convert.cuh"
#include "routing/sort.cuh"
// The generated Config names the policies above.
#include "config.cuh"

// The rows of one token. Lane i has that of slot i.
struct SortedRows {
  const ConvertParams& params;
  int own_row;
  u32 filled;  // a bit for each slot

  template <class Value>
  DEVICE void store(bool enabled, int byte, Value value) const {
#pragma unroll 1
    for (u32 left = filled; left; left &= left - 1) {
      const int row = __shfl_sync(kAllLanes, own_row, __ffs(left) - 1);
      store_if(enabled, params.target + byte + row * params.target_stride, value);
    }
  }
};

template <class Source, class Target>
DEVICE void presort_tokens(const RouteParams& route, const int* rows) {
  const ConvertParams& params = route.convert;
  const int first = blockIdx.x * route.sort.block_tokens, slots = route.choice.slots;
  const int tokens = min(route.sort.block_tokens, route.choice.tokens - first);
  const int pieces = pieces_of_row<Source, Target>(params);
  for (int i = warp_index(); i < tokens * pieces; i += blockDim.x / 32) {
    const int token = i / pieces;
    const int own_row = lane_index() < slots ? rows[token * slots + lane_index()] : kEmptySlot;
    const u32 filled = __ballot_sync(kAllLanes, own_row != kEmptySlot);
    if (!filled) continue;
    Target::template convert<Source>(params, first + token, i % pieces,
                                     SortedRows{params, own_row, filled});
  }
}

constexpr int kThreads = 1024;

// A span's first block cuts the span's rows into tiles, and lists those of three units first, then
// those of two and of one. A thread takes one expert, and one slab.
DEVICE void lay_out_span(const SpanParams& spans, int first_row, int rows) {
  __shared__ Totals of_span;
  constexpr int kTileRows = 3 * kUnitRows;
  const int span = blockIdx.x / spans.blocks, own = threadIdx.x;
  const int whole = rows / kTileRows, last_units = ceil_div(rows % kTileRows, kUnitRows);
  const Totals counts{whole + (last_units == 3), last_units == 2, last_units == 1};
  const Totals ends = running_sum(counts);
  if (own == kThreads - 1) of_span = ends;
  __syncthreads();
  const auto [threes, twos, ones] = of_span;
  const auto [three_end, two_end, one_end] = ends;
  for (int done = 0, i = 0; done < rows; done += kTileRows, ++i) {
    const int size = min(rows - done, kTileRows);
    const int end = size > 2 * kUnitRows ? three_end - i
                    : size > kUnitRows   ? threes + two_end
                                         : threes + twos + one_end;
    spans.tiles[span * spans.tile_stride + end - 1] =
        TokenTile::of(own, first_row + done, size, size == rows);
  }
  if (own == 0) spans.tile_counts[span] = threes + twos + ones;
  if (own < spans.slabs) {
    spans.unfinished[(span * spans.slabs + own) * spans.counter_stride] = spans.storers;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    sort(const __grid_constant__ RouteParams params) {
  __shared__ int rows[kMaxExperts], earlier_rows[kMaxExperts], span_rows[kMaxExperts];
  const SortParams& sort = params.sort;
  const int experts = sort.local.count, shares = min(max(kThreads / experts, 1), sort.blocks);
  for (int i = threadIdx.x; i < experts; i += kThreads)
    rows[i] = earlier_rows[i] = span_rows[i] = 0;
  __syncthreads();
  let_next_kernel_start();
  wait_for_previous_kernel();

  // As many threads as fit share each expert's column of the counts.
  for (int i = threadIdx.x; i < shares * experts; i += kThreads) {
    const int expert = i % experts, share = i / experts;
    int all = 0, earlier = 0, in_span = 0;
#pragma unroll 8
    for (int block = share; block < sort.blocks; block += shares) {
      const int count = sort.counts[block * experts + expert];
      all += count;
      earlier += block < blockIdx.x ? count : 0;
      in_span += block - blockIdx.x < params.spans.blocks ? count : 0;
    }
    atomicAdd(rows + expert, all);
    atomicAdd(earlier_rows + expert, earlier);
    if (in_span) atomicAdd(span_rows + expert, in_span);
  }
  __syncthreads();

  int* placements = sort.placements + blockIdx.x * sort.block_tokens * params.choice.slots;
  lay_out_experts(sort, rows, [&](int e) { return ExpertRows{rows[e], earlier_rows[e]}; });
  assign_rows(sort, params.choice.tokens, params.choice.slots, rows, placements);
  if (params.spans.blocks && blockIdx.x % params.spans.blocks == 0) {
    const bool exists = threadIdx.x < experts;
    lay_out_span(params.spans, exists ? rows[threadIdx.x] : 0, exists ? span_rows[threadIdx.x] : 0);
  }
  if (!params.presorts) return;
  __syncthreads();
  presort_tokens<Config::Source, Config::Target>(params, placements);
}
