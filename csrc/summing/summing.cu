// The down GEMM of narrow block-FP8 experts, with the sum. Their results outweigh their weights, so
// those stay in L2: all blocks go through the columns together, a slab of 128 at a time, and sum
// each slab soon after it is stored. A block keeps its rows in shared memory, in units of one MMA's
// 64 tokens. Each row of the grid has a span of the batch's tokens.
//
//   warps          role
//   0 to 7         consumers: multiply, and store each slot's result
//   8 to 15        summers: sum a slab once every block has stored it
//   16, 17 and 18  weight producer, row producer, and signaller of stored slabs
//
// Beside other work, some blocks may find no room until others end. So a summer waits only so long,
// and leaves the rest to `finish`.
#include "gemm/hopper/weight_loader.cuh"
#include "ptx/launch.cuh"
#include "summing/summer.cuh"
// The generated Config names the number type.
#include "config.cuh"

using Number = Config::Number;
using OwnSummer = Summer<Number, Config::kShuffle>;
static_assert(sizeof(SharedStorage) <= Config::kSharedBytes);

DEVICE int* unfinished(const SpanParams& spans, int slab) {
  return spans.unfinished + (blockIdx.y * spans.slabs + slab) * spans.counter_stride;
}

DEVICE void produce_weights(const SummingParams& params, SharedStorage& shared) {
  const GemmParams& gemm = params.gemm;
  const OwnTiles tiles(params.spans);
  const int k_blocks = num_k_blocks<SlabGemm>(gemm);
  for (u32 slab = 0, n = 0; slab < params.spans.slabs; ++slab) {
    for (int i = 0; i < tiles.count(); ++i, ++n) {
      const TokenTile tile = tiles[i];
      const u32 stage = n % SharedStorage::kWeightStages;
      Mbarrier& full = shared.weights.acquire(n);
      const u8* scales = gemm.weights.scales + tile.expert() * gemm.weights.scales_per_expert;
      cp_async_4(shared_address(shared.weight_scales[stage] + lane_index()),
                 scales + 4 * (slab * k_blocks + lane_index()), lane_index() < k_blocks);
      full.arrive_after_cp_async();
      if (!elect_one_sync()) continue;
      full.arrive_expect_tx(k_blocks * kSlabColumns * 128);
#pragma unroll 1
      for (int k = 0; k < k_blocks; ++k) {
        const WeightBox<SlabGemm> box(gemm, tile.expert(), slab * kSlabColumns, k);
        gemm.weight_map.load_box<1>(shared_address(shared.weight_codes[stage][k]), box.at, full,
                                    cache_policy(tile.alone()));
      }
    }
  }
  cp_async_wait_all();
}

// The unit starts at the tile's row `first`.
DEVICE void load_unit(const GemmParams& gemm, SharedStorage& shared, u32 n, TokenTile tile,
                      int first) {
  const u32 place = n % SharedStorage::kUnits, k_blocks = num_k_blocks<SlabGemm>(gemm);
  Mbarrier& full = shared.units.acquire(n);
#pragma unroll
  for (int pass = 0; pass < kUnitRows / 32; ++pass) {
    const u32 own = 32 * pass + lane_index(), row = tile.row(first + own);
    cp_async_4(shared_address(shared.unit_slots[place] + own), gemm.slot_of_row + row, true);
    const float* scales = gemm.input_scales + u64{row} * gemm.input_scale_row_stride;
#pragma unroll
    for (int k = 0; k < kMostKBlocks; ++k) {
      cp_async_4(shared_address(shared.unit_scales[place][k] + own),
                 scales + u64(k) * gemm.input_scale_block_stride, k < k_blocks);
    }
  }
  full.arrive_after_cp_async();
  if (!elect_one_sync()) return;
  const int rows = min(round_up(tile.rows() - first, kTokenBoxRows), kUnitRows);
  full.arrive_expect_tx(k_blocks * rows * 128);
#pragma unroll 1
  for (int i = 0; i < k_blocks * rows / kTokenBoxRows; ++i) {
    const int k = i % k_blocks, row = i / k_blocks * kTokenBoxRows;
    gemm.token_map.load_box<1>(shared_address(shared.unit_codes[place][k]) + row * 128,
                               {k * 128, tile.first_row() + first + row}, full,
                               cache_policy(false));
  }
}

DEVICE void produce_rows(const SummingParams& params, SharedStorage& shared) {
  const OwnTiles tiles(params.spans);
  wait_for_previous_kernel();
  for (u32 slab = 0, n = 0; slab < (tiles.stay() ? 1 : params.spans.slabs); ++slab) {
    for (int i = 0; i < tiles.count(); ++i) {
      const TokenTile tile = tiles[i];
      for (int first = 0; first < tile.rows(); first += kUnitRows) {
        load_unit(params.gemm, shared, n++, tile, first);
      }
    }
  }
  cp_async_wait_all();
}

// As in gemm/hopper/tokens_on_m.cuh, the accumulators are rescaled in place between k-blocks.
DEVICE void multiply(const GemmParams& gemm, const SharedStorage& shared, u32 stage, u32 place,
                     int token, float (&accum)[kSlabColumns / 2]) {
  RowFactors<1> factors;
  const auto read_scales = [&](int k) {
    factors.advance([&](int h) { return shared.unit_scales[place][k][token + 8 * h]; },
                    [&](int) { return shared.weight_scales[stage][k]; });
  };
  read_scales(0);
#pragma unroll 1
  for (int k = 0; k < num_k_blocks<SlabGemm>(gemm); ++k) {
    issue_k_block(accum, matrix_descriptor(shared_address(shared.unit_codes[place][k])),
                  matrix_descriptor(shared_address(shared.weight_codes[stage][k])));
    k + 1 < num_k_blocks<SlabGemm>(gemm) ? read_scales(k + 1) : factors.finish();
    wgmma_wait<0>();
    pin(accum);
    factors.apply<kSlabColumns / 2>(accum);
  }
}

DEVICE void store(u8* result, bool exists, const float* accum) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto pair = [&](int j) {
      return Number::pack(accum[16 * i + 4 * j], accum[16 * i + 4 * j + 1]);
    };
    store_if(exists, result + 64 * i + lane_index() % 4 * 16,
             uint4{pair(0), pair(1), pair(2), pair(3)});
  }
}

DEVICE void consume(const SummingParams& params, SharedStorage& shared, int warp) {
  const OwnTiles tiles(params.spans);
  const int token = warp % 4 * 16 + lane_index() / 4;  // and the one eight further on
  for (u32 slab = 0, n = 0; slab < params.spans.slabs; ++slab) {
    Mbarrier& stored = shared.slabs.acquire(slab);
    u32 first_unit = tiles.first_unit(slab);
    for (int i = 0; i < tiles.count(); ++i, ++n) {
      const WorkTile work{tiles[i], int(slab * kSlabColumns)};
      const u32 end_unit = first_unit + ceil_div(work.tokens.rows(), kUnitRows);
      u32 unit = first_unit + (first_unit + warp / 4) % 2;
      shared.weights.wait(n);
      if (unit >= end_unit) shared.weights.release(n);
      for (; unit < end_unit; unit += 2) {
        const u32 place = unit % SharedStorage::kUnits;
        float accum[kSlabColumns / 2] = {};
        pin(accum);
        shared.units.wait(unit);
        multiply(params.gemm, shared, n % SharedStorage::kWeightStages, place, token, accum);
        const int slots[] = {shared.unit_slots[place][token], shared.unit_slots[place][token + 8]};
        if (!tiles.stay()) shared.units.release(unit);
        if (unit + 2 >= end_unit) shared.weights.release(n);
        if (has_row_terms(params.gemm.epilogue))
          scale_rows_and_bias<SlabGemm>(params.gemm, work, accum);
        const int rows = work.tokens.rows() - (unit - first_unit) * kUnitRows;
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          store(results_of(params, slab, slots[h]), token + 8 * h < rows, accum + 2 * h);
        }
      }
      first_unit = end_unit;
    }
    stored.arrive();
  }
}

// A release has to wait for the consumers' stores, which they should not.
DEVICE void signal_slabs(const SummingParams& params, SharedStorage& shared) {
  for (int slab = 0; slab < params.spans.slabs; ++slab) {
    shared.slabs.wait(slab);
    if (lane_index() == 0) decrement_release(unfinished(params.spans, slab));
    __syncwarp();
    shared.slabs.release(slab);
  }
}

DEVICE bool is_stored_in_time(const SummingParams& params, int slab) {
#pragma unroll 1
  for (int poll = 0; poll < params.most_polls; ++poll, __nanosleep(100)) {
    if (__all_sync(kAllLanes, load_acquire(unfinished(params.spans, slab)) == 0)) return true;
  }
  return false;
}

DEVICE void sum_slabs(const SummingParams& params, SharedStorage& shared, int warp) {
  const OwnSummer summer(params, warp, shared.sums[warp]);
  wait_for_previous_kernel();
  int summed = 0;
  for (int slab = 0; slab < params.spans.slabs; ++slab) {
    shared.slabs.wait(slab);
    if (summer.has_tokens() && summed == slab && is_stored_in_time(params, slab))
      summer.sum(summed++);
    shared.slabs.release(slab);
  }
  if (summer.has_tokens() && lane_index() == 0) summer.slabs_summed() = summed;
}

extern "C" __global__ void __launch_bounds__(32 * (kConsumerWarps + kSummerWarps + 4), 1)
    summing(const __grid_constant__ SummingParams params) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(shared_bytes);
  const int warp = warp_index(), helper = warp - kConsumerWarps - kSummerWarps;
  shared.init();
  __syncthreads();
  // Routing ended before the up GEMM let this start.
  let_next_kernel_start();
  if (warp < kConsumerWarps) {
    warpgroup_reg_alloc<112>();
    consume(params, shared, warp);
  } else if (helper < 0) {
    warpgroup_reg_alloc<104>();
    sum_slabs(params, shared, warp - kConsumerWarps);
  } else {
    warpgroup_reg_dealloc<48>();
    if (helper == 0) produce_weights(params, shared);
    if (helper == 1) produce_rows(params, shared);
    if (helper == 2) signal_slabs(params, shared);
  }
}

// It has the same grid, and only the summers.
extern "C" __global__ void __launch_bounds__(32 * kSummerWarps, 2)
    finish(const __grid_constant__ SummingParams params) {
  __shared__ __align__(16) u16 sums[kSummerWarps][2][kSlabColumns];
  let_next_kernel_start();
  const int warp = warp_index();
  const OwnSummer summer(params, warp, sums[warp]);
  wait_for_previous_kernel();
  if (!summer.has_tokens()) return;
  for (int slab = __ldcg(&summer.slabs_summed()); slab < params.spans.slabs; ++slab)
    summer.sum(slab);
}
