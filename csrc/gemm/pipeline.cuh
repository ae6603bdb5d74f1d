// The pipeline of shared-memory stages between the producers and the consumers.
//
//   barrier  waited on by        arrivals
//   full     the consumer group  each thread that starts TMA copies, and each that copies itself
//   empty    the producers       each thread of the consumer group, in all the cluster's blocks
//   ordered  a ping-pong group   the other group, once it has issued its tile's last MMA
#pragma once

#include "gemm/tile_scheduler.cuh"

// Block FP8's scales of one k-block.
template <class Gemm>
struct BlockScales {
  float tokens[Gemm::kTileTokens];
  float2 weights[4];  // of the upper and lower rows of each warpgroup
};

// One thread's state in the pipeline.
template <class Gemm, int kStages = Gemm::kStages>
class Pipeline {
  static constexpr int kScaleBytes =
      Gemm::kPromoted        ? sizeof(BlockScales<Gemm>)
      : Gemm::kBlockScaled   ? Gemm::kTokenScalesOffset + Gemm::kTileTokens * Gemm::kStageScaleBytes
      : Gemm::kCopiesScales  ? Gemm::kScaleBlocks * Gemm::kScaleBlockBytes
      : Gemm::kGathersScales ? Gemm::kTileRows * Gemm::kStageScaleWords * 4
                             : 16;

 public:
  struct Operands {
    alignas(1024) u8 weights[kStages][Gemm::kTileRows * Gemm::kStageWeightBytes];
    alignas(1024) u8 tokens[kStages][Gemm::kSteps][Gemm::kTileTokens * 128];
  };

  struct Control : Gemm::Format::Tables {
    WorkQueue queue;
    Mbarrier full[kStages], empty[kStages];
    alignas(16) u8 scales[kStages][kScaleBytes];

    DEVICE void init() {
      // Unless it gathers, the token producer is one warp.
      constexpr int kGathering = Gemm::kGathers ? Gemm::kGatherThreads : 0;
      constexpr int kProducers = Gemm::kWeightThreads + larger(kGathering, 32);
      constexpr int kForWeights = Gemm::kUsesTma ? 1 : Gemm::kWeightThreads;
      queue.init(Gemm::kCluster * (32 * Gemm::kConsumerWarps + kProducers));
      this->fill_tables();
      if (threadIdx.x >= kStages) return;
      full[threadIdx.x].init(kForWeights + !Gemm::kGathersTokens + kGathering);
      empty[threadIdx.x].init(128 * Gemm::kTileWarpgroups * Gemm::kCluster);
    }
  };

  DEVICE Pipeline(Operands& operands, Control& control) : operands_(operands), control_(control) {}

  DEVICE WorkQueue& queue() const { return control_.queue; }
  DEVICE const typename Gemm::Format::Tables& tables() const { return control_; }
  DEVICE int stage() const { return stage_; }
  DEVICE u8* weights() const { return operands_.weights[stage_]; }
  DEVICE u32 tokens(int step) const { return shared_address(operands_.tokens[stage_][step]); }
  DEVICE u32 first_tokens() const { return shared_address(operands_.tokens); }
  DEVICE const u8* scale_bytes() const { return control_.scales[stage_]; }
  DEVICE const BlockScales<Gemm>& block_scales() const {
    return *reinterpret_cast<const BlockScales<Gemm>*>(scale_bytes());
  }
  DEVICE u32 scales() const { return shared_address(scale_bytes()); }
  DEVICE Mbarrier& full() const { return control_.full[stage_]; }

  // The inverted phase lets a stage's first use pass.
  DEVICE void producer_acquire() const { control_.empty[stage_].wait(phase_ ^ 1); }
  // cp.async arrives only once its bytes are in shared memory, so wgmma needs no proxy fence.
  // CUTLASS's cp.async main loops have none either.
  DEVICE void consumer_wait() const { full().wait(phase_); }
  // One arrival for each warp would be no faster, and racecheck could not follow it.
  DEVICE void consumer_release(int stage) const {
    if constexpr (Gemm::kCluster == 1) {
      control_.empty[stage].arrive();
    } else {
#pragma unroll
      for (int rank = 0; rank < Gemm::kCluster; ++rank) control_.empty[stage].arrive_in_block(rank);
    }
  }

  DEVICE void advance() {
    if (++stage_ == kStages) stage_ = 0, phase_ ^= 1;
  }
  DEVICE void advance(u32 stages) {
    phase_ ^= (stage_ + stages) / kStages % 2;
    stage_ = (stage_ + stages) % kStages;
  }

 private:
  Operands& operands_;
  Control& control_;
  u32 stage_ = 0, phase_ = 0;
};

// The first of the named barriers for each use.
constexpr int kOrderedBarriers = 1, kStoreBarriers = 3;

// In ping-pong, orders the two groups' main loops. It also keeps a group from waiting on a stage
// more than a phase ahead, where the parity would mislead it.
template <class Gemm>
struct OrderedBarrier {
  using Barrier = NamedBarrier<32 * Gemm::kConsumerWarps>;
  int group;

  DEVICE void wait() const {
    if (Gemm::kPingPong) Barrier{kOrderedBarriers + group}.sync();
  }
  DEVICE void arrive() const {
    if (Gemm::kPingPong) Barrier{kOrderedBarriers + 1 - group}.arrive();
  }
};
