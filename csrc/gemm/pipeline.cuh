// The ring of stages between the loaders and the consumers.
//
//   barrier  waited on by           arrivals
//   full     the consuming team     each thread that starts TMA copies, and each that copies itself
//   empty    the loaders            each thread of the consuming team, in all the cluster's blocks
//   turn     a team, before a tile  the other team, once it has issued its last MMA
#pragma once

#include "gemm/schedule.cuh"

struct PromotionScales {
  float tokens[kTileTokens];
  float2 weights[4];  // of the upper and lower rows of each warpgroup
};

// Block-scaled tokens' scales follow the weights'.
constexpr int kTokenScalesOffset = kScaleBlocks * kScaleBlockBytes;

constexpr int kScaleBytesPerStage = kPromoted ? sizeof(PromotionScales)
                                    : kBlockScaled
                                        ? kTokenScalesOffset + kTileTokens * kStageScaleBytes
                                    : kCopiesScaleBlocks ? kScaleBlocks * kScaleBlockBytes
                                    : kDecoded           ? kTileRows * kStageScaleWords * 4
                                                         : 16;

struct Stages {
  alignas(1024) u8 weights[kStages][kTileRows * kStageWeightBytes];
  alignas(1024) u8 tokens[kStages][kSteps][kTileTokens * 128];
};

struct StageControl {
  WorkQueue queue;
  MemoryBarrier full[kStages], empty[kStages];
  alignas(16) u8 scales[kStages][kScaleBytesPerStage];

  DEVICE void init() {
    queue.init();
    if (threadIdx.x >= kStages) return;
    const int for_weights = Config::kUsesTma ? 1 : kWeightThreads;
    full[threadIdx.x].init(for_weights + !kGathersTokens + (kGathers ? kGatherThreads : 0));
    empty[threadIdx.x].init(128 * kTeamWarpgroups * kCluster);
  }
};

// One thread's position in the ring.
class Ring {
 public:
  DEVICE Ring(Stages& stages, StageControl& control) : stages_(stages), control_(control) {}

  DEVICE WorkQueue& queue() const { return control_.queue; }
  DEVICE int stage() const { return stage_; }
  DEVICE u8* weights() const { return stages_.weights[stage_]; }
  DEVICE u32 tokens(int step) const { return shared_address(stages_.tokens[stage_][step]); }
  DEVICE u32 first_tokens() const { return shared_address(stages_.tokens); }
  DEVICE const u8* scale_bytes() const { return control_.scales[stage_]; }
  DEVICE u32 scales() const { return shared_address(scale_bytes()); }
  DEVICE MemoryBarrier& full() const { return control_.full[stage_]; }

  // The inverted parity lets the first lap pass.
  DEVICE void wait_until_empty() const { control_.empty[stage_].wait(lap_ ^ 1); }
  DEVICE void wait_until_full() const {
    full().wait(lap_);
    if constexpr (Config::kUsesTma && kGathersTokens) fence_for_async_reads_of_shared();
  }
  // One arrival for each warp would be no faster, and racecheck could not follow it.
  DEVICE void release(int stage) const {
    if constexpr (kCluster == 1) return control_.empty[stage].arrive();
#pragma unroll
    for (int rank = 0; rank < kCluster; ++rank) control_.empty[stage].arrive_in_block(rank);
  }

  DEVICE void advance() {
    if (++stage_ == kStages) stage_ = 0, lap_ ^= 1;
  }
  DEVICE void skip(u32 stages) {
    lap_ ^= (stage_ + stages) / kStages % 2;
    stage_ = (stage_ + stages) % kStages;
  }

 private:
  Stages& stages_;
  StageControl& control_;
  u32 stage_ = 0, lap_ = 0;
};

// Two teams take turns at the tensor cores. It also keeps a team from waiting on a stage more than
// a lap ahead, where the parity would mislead it.
struct Turn {
  static constexpr int kFirstBarrier = 1, kBarriers = 2;
  using Barrier = NamedBarrier<32 * kConsumerWarps>;
  int team;

  DEVICE void wait() const {
    if (kTeams > 1) Barrier{kFirstBarrier + team}.sync();
  }
  DEVICE void pass() const {
    if (kTeams > 1) Barrier{kFirstBarrier + 1 - team}.arrive();
  }
};
