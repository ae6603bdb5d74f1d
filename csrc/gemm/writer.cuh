// Takes a tile's results to global memory. The accumulators hold a few tokens of each feature, and
// memory wants whole runs of one token's features, so they are transposed in shared memory.
#pragma once

#include "gemm/pipeline.cuh"

// A decoding down GEMM wants its input in decode order.
constexpr bool kWritesDecodeOrder = kIsUp && kDecoded;
constexpr bool kStoresMatrices =
    kHasHopperInstructions && !kWritesDecodeOrder && Config::kShuffle == 0;

// A crew is the fewest warpgroups that hold all the features which have to be stored together.
constexpr int kWarpgroupFeatures = kTileFeatures / kTeamWarpgroups;
constexpr int kCrewFeatures =
    larger(kWarpgroupFeatures, kWritesDecodeOrder ? kDecodeSpan : Output::kSpan);
constexpr int kCrewWarpgroups = kCrewFeatures / kWarpgroupFeatures;
constexpr int kCrewThreads = 128 * kCrewWarpgroups;
constexpr int kCrews = Config::kWarpgroups / kCrewWarpgroups;
static_assert(kCrewFeatures <= kTileFeatures);

// In one round each thread carries two chunks of 16 bytes. Rounds alternate between two buffers.
constexpr int kRoundTokens = 2048 / kWarpgroupFeatures;
constexpr int kRounds = ceil_div(kTileTokens, kRoundTokens);

struct WriterMemory {
  alignas(16) u8 buffers[kCrews][smaller(kRounds, 2)][kRoundTokens * kCrewFeatures * 2];
  alignas(8) float factors[kCrews][kTileTokens];
  int slots[kCrews][kIsUp ? 4 : kRounds * kRoundTokens];  // only the down GEMM has any
};

DEVICE bool has_token_factors(const GemmParams& params) {
  return (kIsUp || Format::kBits == 8) && (params.row_scales || params.slot_scales);
}

class Writer {
 public:
  DEVICE Writer(const GemmParams& params, const Work& work, Consumer consumer)
      : params_(params), work_(work), consumer_(consumer) {
#pragma unroll
    for (int pass = 0; pass < kTokenPasses && !kIsUp; ++pass)
      slots_[pass] = slot_of(own_token(pass));
  }

  DEVICE void begin(WriterMemory& memory) const {
    sync();  // the whole crew is done with the previous tile
#pragma unroll
    for (int pass = 0; pass < kTokenPasses && !kIsUp; ++pass) {
      if (own_token(pass) < kTileTokens) memory.slots[crew()][own_token(pass)] = slots_[pass];
    }
  }

  // What each of the tile's tokens is multiplied by.
  DEVICE const float* token_factors(WriterMemory& memory) const {
    float* factors = memory.factors[crew()];
#pragma unroll
    for (int pass = 0; pass < kTokenPasses; ++pass) {
      const int token = own_token(pass);
      float factor = 1;
      if (params_.row_scales)
        factor = __ldcg(params_.row_scales + input_row(params_, work_, token));
      if (params_.slot_scales) factor *= __ldcg(params_.slot_scales + slot_of(token));
      if (token < kTileTokens) factors[token] = factor;
    }
    sync();
    return factors;
  }

  // `value(run, j, i)` is this thread's result for token 8j + 2 * (lane % 4) + i, in one of its
  // runs of eight features.
  template <class Value>
  DEVICE void write(WriterMemory& memory, Value value) const {
    stage_round(memory, 0, value);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      sync();
      const Carried carried = fetch(memory, round);
      // Staging the next round fills the wait for shared memory.
      const bool more = round + 1 < kRounds && (round + 1) * kRoundTokens < work_.tokens.rows();
      if (more) stage_round(memory, round + 1, value);
      store(carried, round);
      if (!more) break;
    }
  }

 private:
  static constexpr int kRuns = kGated ? kBoxes : 2 * kBoxes;
  static constexpr int kRowBytes = 2 * kCrewFeatures, kRowChunks = kRowBytes / 16;
  static constexpr int kTokenPasses = ceil_div(kTileTokens, kCrewThreads);

  // Unless its barrier's number is a constant, a block reserves all 16, and SM12x has only 24 for
  // two. Elsewhere the constant only tempts ptxas to hoist addresses, and spill.
  static constexpr bool kSavesBarriers =
      !Config::kUsesTma && Config::kResidentBlocks > 1 && kCrews == 1;

  DEVICE int crew() const { return kSavesBarriers ? 0 : consumer_.warpgroup() / kCrewWarpgroups; }
  DEVICE u32 thread() const { return threadIdx.x % kCrewThreads; }
  DEVICE int own_token(int pass) const { return pass * kCrewThreads + thread(); }
  DEVICE void sync() const {
    NamedBarrier<kCrewThreads>{Turn::kFirstBarrier + Turn::kBarriers + crew()}.sync();
  }

  DEVICE int slot_of(int token) const {
    return __ldcg(params_.slot_of_row + work_.tokens.row(token));
  }

  // Where a run starts among the crew's features.
  DEVICE u32 run_start(u32 run) const {
    const u32 warp = thread() / 32 % 4, warpgroup = thread() / 128;
    return warpgroup * kWarpgroupFeatures +
           (kGated ? run * 32 + warp * 8 : run / 2 * 64 + warp * 16 + run % 2 * 8);
  }

  template <class Value>
  DEVICE void stage_round(WriterMemory& memory, int round, Value value) const {
    const int first_token = round * kRoundTokens;
#pragma unroll
    for (int token = 0; token < smaller(kRoundTokens, kTileTokens - first_token); token += 8) {
      const int j = (first_token + token) / 8;
      u32 pairs[kRuns];
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        pairs[run] = Output::Number::pack(value(run, j, 0), value(run, j, 1));
      }
      stage(memory.buffers[crew()][round % 2] + token * kRowBytes, pairs);
    }
  }

  // Puts eight tokens of each run into eight rows of the buffer.
  DEVICE void stage(u8* rows, const u32 (&pairs)[kRuns]) const {
    const u32 lane = lane_index();
    if constexpr (kStoresMatrices) {
      const u32 offset = swizzled<kRowBytes>(lane % 8, 2 * run_start(lane / 8 % kRuns));
      store_matrices_transposed(shared_address(rows) + offset, pairs);
    } else {
      scatter(rows, pairs);
    }
  }

  DEVICE void scatter(u8* rows, const u32 (&pairs)[kRuns]) const {
    const u32 lane = lane_index();
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const u32 feature = unshuffled<Config::kShuffle>(run_start(run) + lane / 4);
      const u32 column = kWritesDecodeOrder ? decode_order(feature) : feature;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        u8* place = rows + swizzled<kRowBytes>(lane % 4 * 2 + i, 2 * column);
        *reinterpret_cast<u16*>(place) = pairs[run] >> 16 * i;
      }
    }
  }

  // A thread carries the same chunk of two tokens, half a round apart.
  struct Carried {
    uint4 chunks[2];
    u32 rows[2];
  };
  static CONSTEXPR bool carries(int round, int half) {
    return round * kRoundTokens + half * kRoundTokens / 2 < kTileTokens;
  }
  DEVICE int carried_row(int half) const { return half * kRoundTokens / 2 + thread() / kRowChunks; }

  DEVICE Carried fetch(const WriterMemory& memory, int round) const {
    Carried carried;
#pragma unroll
    for (int half = 0; half < 2 && carries(round, half); ++half) {
      const int token = round * kRoundTokens + carried_row(half);
      const u32 offset = swizzled<kRowBytes>(carried_row(half), thread() % kRowChunks * 16);
      carried.chunks[half] =
          *reinterpret_cast<const uint4*>(memory.buffers[crew()][round % 2] + offset);
      carried.rows[half] = kIsUp ? work_.tokens.first_row() + token : memory.slots[crew()][token];
    }
    return carried;
  }

  DEVICE void store(const Carried& carried, int round) const {
    const int place = consumer_.warpgroup() % kTeamWarpgroups / kCrewWarpgroups;
    const int column = work_.first_feature + place * kCrewFeatures + thread() % kRowChunks * 8;
    const int tokens = column < params_.end_column ? work_.tokens.rows() : 0;
#pragma unroll
    for (int half = 0; half < 2 && carries(round, half); ++half) {
      Output::store(params_, carried.chunks[half], carried.rows[half], column,
                    round * kRoundTokens < tokens - carried_row(half));
    }
  }

  const GemmParams& params_;
  const Work& work_;
  Consumer consumer_;
  int slots_[kTokenPasses];
};
