// Follows `route`, block for block, when a batch is too large for one block. If the up GEMM wants
// its tokens presorted, this kernel converts them, and writes each to all of its rows.
#include "ptx/global.cuh"
#include "ptx/launch.cuh"
#include "routing/convert.cuh"
#include "routing/sort.cuh"
// The generated Config names the policies above.
#include "config.cuh"

// The rows of one of the block's tokens. Lane i has that of slot i.
class SortedRows {
 public:
  DEVICE SortedRows(const int* rows, int token, int slots, void* target, i64 stride)
      : target_(static_cast<u8*>(target)), stride_(stride) {
    own_ = lane_index() < slots ? rows[token * slots + lane_index()] : kEmptySlot;
    filled_ = __ballot_sync(kAllLanes, own_ != kEmptySlot);
  }

  DEVICE bool none() const { return !filled_; }

  template <class Value>
  DEVICE void store(bool enabled, i64 byte, Value value) const {
#pragma unroll 1
    for (u32 left = filled_; left; left &= left - 1) {
      const int row = __shfl_sync(kAllLanes, own_, __ffs(left) - 1);
      store_if(enabled, reinterpret_cast<Value*>(target_ + byte + row * stride_), value);
    }
  }

 private:
  u8* target_;
  i64 stride_;
  int own_;
  u32 filled_;  // a bit for each slot
};

// A warp takes one piece of a token at a time.
template <class Visit>
DEVICE void for_each_piece(const RouteParams& route, int pieces, Visit visit) {
  const int first = blockIdx.x * route.sort.block_tokens;
  const int tokens = min(route.sort.block_tokens, route.choice.tokens - first);
  for (int i = warp_index(); i < tokens * pieces; i += blockDim.x / 32) {
    visit(i / pieces, first + i / pieces, i % pieces);
  }
}

template <class Source, class Target>
DEVICE void presort_tokens(const RouteParams& route, const int* rows) {
  const ConvertParams& params = route.convert;
  for_each_piece(route, pieces_of_row<Source, Target>(params), [&](int own, int token, int piece) {
    const SortedRows sorted(rows, own, route.choice.slots, params.target, params.target_stride);
    if (!sorted.none()) Target::template convert<Source>(params, token, piece, sorted);
  });
}

// Gathering a scale for each token and k-block would cost the GEMM several percent.
DEVICE void presort_scales(const RouteParams& route, const int* rows) {
  const SortedScales& params = route.scales;
  for_each_piece(route, ceil_div(params.columns, 32), [&](int own, i64 token, int piece) {
    const SortedRows sorted(rows, own, route.choice.slots, params.target, sizeof(float));
    if (sorted.none()) return;
    const i64 column = min(32 * piece + lane_index(), params.columns - 1);
    const float scale = params.source[token * params.row_stride + column * params.block_stride];
    sorted.store(true, sizeof(float) * column * params.target_stride, scale);
  });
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
  __syncthreads();
  presort_scales(params, placements);
}
