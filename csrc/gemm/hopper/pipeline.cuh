// The ring of stages between the loaders and the consumers.
//
//   barrier   waited on by          arrivals
//   full      the consuming team    the weight loader (with TMA's bytes), every gather thread
//   empty     both loaders          one lane of each warp of the consuming team
//   turn      a team, before a tile the other team, once it has issued its last MMA
#pragma once

#include "gemm/hopper/shape.cuh"

template <Path kPath>
struct StageScales {};

template <>
struct StageScales<Path::kPromoted> {
  float tokens[kTileTokens];
  float2 weights[4];  // of the upper and lower rows of each box
};

template <>
struct StageScales<Path::kDecoded> {
  u8 weights[kTileRows][kStageScaleWords * 4];
};

struct Stages {
  alignas(1024) u8 weights[kStages][kTileRows * kStageWeightBytes];
  alignas(1024) u8 tokens[kStages][kSteps][kTileTokens * 128];
};

struct StageControl {
  MemoryBarrier full[kStages], empty[kStages];
  StageScales<Format::kPath> scales[kStages];

  DEVICE void init() {
    if (threadIdx.x >= kStages) return;
    full[threadIdx.x].init(1 + kGatherThreads);
    empty[threadIdx.x].init(4 * kTeamWarpgroups);
  }
};

// One thread's position in the ring.
class Ring {
 public:
  DEVICE Ring(Stages& stages, StageControl& control) : stages_(stages), control_(control) {}

  DEVICE int stage() const { return stage_; }
  DEVICE u8* weights() const { return stages_.weights[stage_]; }
  DEVICE u32 tokens(int step) const { return shared_address(stages_.tokens[stage_][step]); }
  DEVICE auto& scales() const { return control_.scales[stage_]; }
  DEVICE MemoryBarrier& full() const { return control_.full[stage_]; }

  // The inverted parity lets the first lap pass.
  DEVICE void wait_until_empty() const { control_.empty[stage_].wait(lap_ ^ 1); }
  DEVICE void wait_until_full() const { full().wait(lap_); }
  DEVICE void release(int stage) const {
    if (lane_index() == 0) control_.empty[stage].arrive();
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
