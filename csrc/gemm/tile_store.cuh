// Takes a tile's results to global memory. The accumulators hold a few tokens of each feature, and
// memory wants whole runs of one token's features, so they are transposed in shared memory.
#pragma once

#include "gemm/pipeline.cuh"

template <class Gemm>
class TileStore {
  using Output = typename Gemm::Output;
  static constexpr int kTokens = Gemm::kTileTokens;
  // A dequantising down GEMM wants its input in the dequantiser's order.
  static constexpr bool kReorders = Gemm::kIsUp && Gemm::kDequantized;

  // A thread group is the fewest warpgroups that hold all the features which have to be stored
  // together. Each has its own buffers and named barrier.
  static constexpr int kWarpgroupFeatures = Gemm::kTileFeatures / Gemm::kTileWarpgroups;
  static constexpr int kGroupFeatures =
      larger(kWarpgroupFeatures, kReorders ? kDequantColumns : Output::kColumns);
  static constexpr int kGroupWarpgroups = kGroupFeatures / kWarpgroupFeatures;
  static constexpr int kGroupThreads = 128 * kGroupWarpgroups;
  static constexpr int kGroups = Gemm::kWarpgroups / kGroupWarpgroups;
  static_assert(kGroupFeatures <= Gemm::kTileFeatures);

  // In one round each thread carries two chunks of 16 bytes. Rounds alternate between two buffers.
  static constexpr int kRoundTokens = 2048 / kWarpgroupFeatures;
  static constexpr int kRounds = ceil_div(kTokens, kRoundTokens);
  static constexpr int kRuns = Gemm::kGated ? Gemm::kBoxes : 2 * Gemm::kBoxes;
  static constexpr int kRowBytes = 2 * kGroupFeatures, kRowChunks = kRowBytes / 16;
  static constexpr int kBufferBytes = kRoundTokens * kRowBytes;
  // In half a round, a warp carries kWarpTokens. Its lanes hold the rows of all that it carries.
  static constexpr int kWarpTokens = 32 / kRowChunks,
                       kHeldRows = ceil_div(2 * kRounds * kWarpTokens, 32);

 public:
  struct Storage {
    alignas(16) u8 buffers[kGroups][kBufferBytes + (kRounds > 1 ? kBufferBytes : 4 * kTokens)];
  };

  DEVICE TileStore(const GemmParams& params, const WorkTile& work, Consumer<Gemm> consumer)
      : params_(params), work_(work), consumer_(consumer) {
#pragma unroll
    for (int i = 0; i < kHeldRows && !Gemm::kIsUp; ++i) {
      const u32 half_round = (32 * i + lane_index()) / kWarpTokens;
      result_rows_[i] = result_row(
          params, work,
          half_round * kRoundTokens / 2 + thread() / 32 * kWarpTokens + thread() % kWarpTokens);
    }
  }

  // Returns once the whole group is done with the previous tile.
  DEVICE void begin() const { sync(); }

  DEVICE void prefetch_token_factors() {
#pragma unroll
    for (int i = 0; i < ceil_div(kTokens, kGroupThreads); ++i) {
      factors_[i] = token_factor<Gemm>(params_, work_, i * kGroupThreads + thread());
    }
  }

  // What each of the tile's tokens is multiplied by. The second round overwrites it.
  DEVICE const float* token_factors(Storage& storage) const {
    float* factors = reinterpret_cast<float*>(buffer(storage, 1));
#pragma unroll
    for (int first = 0; first < kTokens; first += kGroupThreads) {
      const int token = first + thread();
      const float factor = Gemm::kFp8Tables ? factors_[first / kGroupThreads]
                                            : token_factor<Gemm>(params_, work_, token);
      if (token < kTokens) factors[token] = factor;
    }
    sync();
    return factors;
  }

  // `value(run, j, i)` is this thread's result for token 8j + 2 * (lane % 4) + i, in one of its
  // runs of eight features.
  template <class Value>
  DEVICE void run(Storage& storage, Value value) const {
    write_round(storage, 0, value);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      sync();
      const Carried carried = read_shared(storage, round);
      // Writing the next round fills the wait for shared memory.
      const bool more = round + 1 < kRounds && (round + 1) * kRoundTokens < work_.tokens.rows();
      if (more) write_round(storage, round + 1, value);
      write_global(carried, round);
      if (!more) break;
    }
  }

 private:
  // Unless its barrier's number is a constant, a block reserves all 16, and SM12x has only 24 for
  // two. Elsewhere the constant only tempts ptxas to hoist addresses, and spill.
  static constexpr bool kOneBarrier = !Gemm::kUsesTma && Gemm::kResidentBlocks > 1 && kGroups == 1;

  DEVICE int group() const { return kOneBarrier ? 0 : consumer_.warpgroup() / kGroupWarpgroups; }
  DEVICE u32 thread() const { return threadIdx.x % kGroupThreads; }
  DEVICE void sync() const { NamedBarrier<kGroupThreads>{kStoreBarriers + group()}.sync(); }

  DEVICE u8* buffer(Storage& storage, int round) const {
    return storage.buffers[group()] + round % 2 * kBufferBytes;
  }

  // Where a run starts among the group's features.
  DEVICE u32 run_start(u32 run) const {
    const u32 warp = thread() / 32 % 4, warpgroup = thread() / 128;
    return warpgroup * kWarpgroupFeatures +
           (Gemm::kGated ? run * 32 + warp * 8 : run / 2 * 64 + warp * 16 + run % 2 * 8);
  }

  template <class Value>
  DEVICE void write_round(Storage& storage, int round, Value value) const {
    const int first_token = round * kRoundTokens;
#pragma unroll
    for (int token = 0; token < smaller(kRoundTokens, kTokens - first_token); token += 8) {
      const int j = (first_token + token) / 8;
      u32 pairs[kRuns];
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        pairs[run] = Output::Number::pack(value(run, j, 0), value(run, j, 1));
      }
      write_shared(buffer(storage, round) + token * kRowBytes, pairs);
    }
  }

  // Puts eight tokens of each run into eight rows of the buffer.
  DEVICE void write_shared(u8* rows, const u32 (&pairs)[kRuns]) const {
    const u32 lane = lane_index();
    if constexpr (kHasHopperInstructions && !kReorders && Gemm::kShuffle == 0) {
      const u32 offset = swizzled<kRowBytes>(lane % 8, 2 * run_start(lane / 8 % kRuns));
      stmatrix_trans(shared_address(rows) + offset, pairs);
    } else {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const u32 feature = unshuffled<Gemm::kShuffle>(run_start(run) + lane / 4);
        const u32 column = kReorders ? dequant_order(feature) : feature;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          u8* address = rows + swizzled<kRowBytes>(lane % 4 * 2 + i, 2 * column);
          *reinterpret_cast<u16*>(address) = pairs[run] >> 16 * i;
        }
      }
    }
  }

  // A thread carries the same chunk of two tokens, half a round apart.
  struct Carried {
    uint4 chunks[2];
    u32 rows[2];
  };
  static CONSTEXPR bool carries(int round, int half) {
    return round * kRoundTokens + half * kRoundTokens / 2 < kTokens;
  }
  DEVICE int carried_row(int half) const { return half * kRoundTokens / 2 + thread() / kRowChunks; }

  DEVICE Carried read_shared(Storage& storage, int round) const {
    Carried carried;
#pragma unroll
    for (int half = 0; half < 2 && carries(round, half); ++half) {
      const int token = round * kRoundTokens + carried_row(half);
      const u32 offset = swizzled<kRowBytes>(carried_row(half), thread() % kRowChunks * 16);
      carried.chunks[half] = *reinterpret_cast<const uint4*>(buffer(storage, round) + offset);
      const int held = (2 * round + half) * kWarpTokens;
      carried.rows[half] = Gemm::kIsUp ? work_.tokens.first_row() + token
                                       : __shfl_sync(kAllLanes, result_rows_[held / 32],
                                                     held % 32 + lane_index() / kRowChunks);
    }
    return carried;
  }

  DEVICE void write_global(const Carried& carried, int round) const {
    const int part = consumer_.tile_warpgroup() / kGroupWarpgroups;
    const int column = work_.first_feature + part * kGroupFeatures + thread() % kRowChunks * 8;
    const int tokens = column < params_.end_column ? work_.tokens.rows() : 0;
#pragma unroll
    for (int half = 0; half < 2 && carries(round, half); ++half) {
      Output::store(params_, carried.chunks[half], carried.rows[half], column,
                    round * kRoundTokens < tokens - carried_row(half));
    }
  }

  const GemmParams& params_;
  const WorkTile& work_;
  Consumer<Gemm> consumer_;
  int result_rows_[kHeldRows];
  float factors_[ceil_div(kTokens, kGroupThreads)];
};
