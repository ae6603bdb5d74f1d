// What the warps of the summing down GEMM hand each other in shared memory.
//
//   ring     filled by            emptied by
//   weights  the weight producer  both consumer warpgroups
//   units    the row producer     one warpgroup: the first takes the even ones
//   slabs    the consumers        the summers and the signaller
#pragma once

#include "gemm/hopper/row_factors.cuh"

constexpr int kSlabColumns = 128, kSlabBytes = 2 * kSlabColumns;
constexpr int kMostKBlocks = 2, kTokenBoxRows = 32;
constexpr int kConsumerWarps = 8, kSummerWarps = 8;

// All that the helpers of gemm/ ask about a tile of weights.
struct SlabGemm {
  using Format = Fp8BlockWeights;
  static constexpr bool kGated = false, kGateFirst = true;
  static constexpr int kCluster = 1, kSteps = 1, kStageWeightBytes = 128;
  static constexpr int kTileRows = kSlabColumns, kTileFeatures = kSlabColumns;
};

// Items are numbered from zero, and item n takes the place of item n - kStages.
template <int kStages>
class Ring {
 public:
  DEVICE void init(int producers, int consumers) {
    if (threadIdx.x < kStages)
      full_[threadIdx.x].init(producers), empty_[threadIdx.x].init(consumers);
  }
  DEVICE Mbarrier& acquire(u32 n) {
    empty_[n % kStages].wait(n / kStages % 2 ^ 1);
    return full_[n % kStages];
  }
  DEVICE void wait(u32 n) { full_[n % kStages].wait(n / kStages % 2); }
  DEVICE void release(u32 n) { empty_[n % kStages].arrive(); }

 private:
  Mbarrier full_[kStages], empty_[kStages];
};

struct SharedStorage {
  // An even number of units keeps each place with one warpgroup. The slabs are what L2 holds.
  static constexpr int kWeightStages = 3, kUnits = 6, kSlabsInFlight = 3;

  alignas(1024) u8 weight_codes[kWeightStages][kMostKBlocks][kSlabColumns * 128];
  alignas(1024) u8 unit_codes[kUnits][kMostKBlocks][kUnitRows * 128];
  alignas(16) u16 sums[kSummerWarps][2][kSlabColumns];
  float weight_scales[kWeightStages][kMostKBlocks];
  float unit_scales[kUnits][kMostKBlocks][kUnitRows];
  int unit_slots[kUnits][kUnitRows];
  Ring<kWeightStages> weights;
  Ring<kUnits> units;
  Ring<kSlabsInFlight> slabs;

  // Every lane of a producer copies scales, and one also starts TMA.
  DEVICE void init() {
    weights.init(32 + 1, 32 * kConsumerWarps);
    units.init(32 + 1, 128);
    slabs.init(32 * kConsumerWarps, 32 * (kSummerWarps + 1));
  }
};

// A block has the same tiles of rows in every slab. Lane i holds the i-th. They come largest first,
// so dealing them out back and forth evens the blocks' loads, however skewed the routing.
class OwnTiles {
 public:
  DEVICE OwnTiles(const SpanParams& spans) {
    const u32 turn = lane_index() % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const u32 index = lane_index() * gridDim.x + turn;
    const bool exists = index < __ldcg(spans.tile_counts + blockIdx.y);
    if (exists) own_ = {__ldcg(&spans.tiles[blockIdx.y * spans.tile_stride + index].bits)};
    count_ = __popc(__ballot_sync(kAllLanes, exists));
    units_ = __reduce_add_sync(kAllLanes, ceil_div(own_.rows(), kUnitRows));
  }

  DEVICE int count() const { return count_; }
  DEVICE TokenTile operator[](int i) const {
    return {{__shfl_sync(kAllLanes, own_.bits.x, i), __shfl_sync(kAllLanes, own_.bits.y, i)}};
  }
  // If they all fit, they are loaded once. Otherwise they pass through their ring for every slab.
  DEVICE bool stay() const { return units_ <= SharedStorage::kUnits; }
  DEVICE u32 first_unit(int slab) const { return stay() ? 0 : slab * units_; }

 private:
  TokenTile own_ = {};
  int count_, units_;
};

// A slab holds all slots' results, each in the order of a quad's accumulators: a lane's part of 32
// columns is one chunk of 16 bytes.
DEVICE u8* results_of(const SummingParams& params, int slab, u32 slot) {
  const u64 slots = u32(params.sum.tokens * params.sum.slots);
  return params.gemm.output + (slab * slots + slot) * kSlabBytes;
}

// The row of the weights that value i of such a chunk belongs to.
CONSTEXPR u32 row_in_slab(u32 chunk, u32 i) {
  return chunk / 4 * 32 + i / 2 * 8 + chunk % 4 * 2 + i % 2;
}
