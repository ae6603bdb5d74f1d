// A counting sort of the slots by expert, which needs no zeroed memory.
//
// Each block counts its own tokens' slots, and numbers them within each expert. Given all blocks'
// counts, it then knows their rows. The order within an expert varies between runs; no result does,
// since a row's maths does not depend on its place.
#pragma once

#include "routing/local_experts.cuh"
#include "routing/tile.cuh"

constexpr int kMaxExperts = 2048;
constexpr int kMaxGemmLaunches = 32;

// A placement is a slot's expert and its number among the block's slots of that expert.
DEVICE int place(int* counts, int expert) {
  return expert == kEmptySlot ? kEmptySlot : atomicAdd(counts + expert, 1) * kMaxExperts + expert;
}

struct Totals {
  int rows, up_tiles, down_tiles;

  DEVICE Totals operator+(Totals other) const {
    return {rows + other.rows, up_tiles + other.up_tiles, down_tiles + other.down_tiles};
  }
  template <class Function>
  DEVICE Totals each(Function function) const {
    return {function(rows), function(up_tiles), function(down_tiles)};
  }
};

// The sum over this thread and all before it in the block.
DEVICE Totals running_sum(Totals sum) {
  __shared__ Totals of_warp[32];
  const int lane = lane_index(), warp = threadIdx.x / 32;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const Totals earlier = sum.each([=](int n) { return __shfl_up_sync(kAllLanes, n, distance); });
    if (lane >= distance) sum = sum + earlier;
  }
  if (lane == 31) of_warp[warp] = sum;
  __syncthreads();
  const Totals earlier = lane < warp ? of_warp[lane] : Totals{};
  return sum + earlier.each([](int n) { return __reduce_add_sync(kAllLanes, n); });
}

DEVICE int tile_count(const Tiling& tiling, int rows) {
  if (rows <= tiling.tokens) return rows ? tiling.cluster : 0;  // spares few tokens two divisions
  return round_up(ceil_div(rows, tiling.tokens), tiling.cluster);
}

// The tiles are as equal as the step allows. One that only fills a cluster may be empty.
DEVICE void write_tiles(const Tiling& tiling, int end, int count, int expert, int first_row,
                        int rows) {
  for (int left = count, done = 0; left > 0; --left) {
    const int rest = rows - done;
    const int size = left == 1 ? rest : min(round_up(ceil_div(rest, left), tiling.step), rest);
    tiling.tiles[end - left] =
        TokenTile::of(expert, first_row + (size ? done : 0), size, count == tiling.cluster);
    done += size;
  }
}

struct ExpertRows {
  int count, offset;
};

// Given `rows_of(expert)`, the first block writes all that the GEMMs need. `starts`, in shared
// memory, gets each expert's first row plus its offset. A thread takes one expert in each round.
template <class RowsOf>
DEVICE void lay_out_experts(const SortParams& params, int* starts, RowsOf rows_of) {
  __shared__ Totals end_of_round;
  const int experts = params.local.count;
  Totals earlier_rounds{};
  for (int first = 0;; first += blockDim.x) {
    const int expert = first + threadIdx.x;
    const auto [rows, offset] = expert < experts ? rows_of(expert) : ExpertRows{};
    const Totals own{rows, tile_count(params.up, rows), tile_count(params.down, rows)};
    const Totals end = earlier_rounds + running_sum(own);
    const int first_row = end.rows - rows;
    if (expert < experts) starts[expert] = first_row + offset;
    if (threadIdx.x == blockDim.x - 1) end_of_round = end;
    __syncthreads();

    if (blockIdx.x == 0) {
      write_tiles(params.up, end.up_tiles, own.up_tiles, expert, first_row, rows);
      write_tiles(params.down, end.down_tiles, own.down_tiles, expert, first_row, rows);
      if (expert < experts) params.ready_counters[expert] = own.up_tiles * params.tile_signals;
      if (expert < kMaxGemmLaunches) params.tile_counters[expert] = 0;
      if (expert == experts - 1) {
        params.totals[0] = end.up_tiles;
        params.totals[1] = end.down_tiles;
      }
    }
    if (first + blockDim.x >= experts) return;
    earlier_rounds = end_of_round;
  }
}

// This block's `placements` become its slots' rows. `starts` has its first row of each expert.
DEVICE void assign_rows(const SortParams& params, int tokens, int slots, const int* starts,
                        int* placements) {
  const int first_token = blockIdx.x * params.block_tokens;
  const int block_slots = min(params.block_tokens, tokens - first_token) * slots;
  for (int i = threadIdx.x; i < block_slots; i += blockDim.x) {
    const int placement = placements[i], slot = first_token * slots + i;
    if (placement == kEmptySlot) continue;
    const int row = starts[placement % kMaxExperts] + placement / kMaxExperts;
    placements[i] = row;
    params.slot_of_row[row] = slot;
    params.token_of_row[row] = slot / slots;
    if (params.results_by_row) params.result_of_slot[slot] = row;
  }
}
