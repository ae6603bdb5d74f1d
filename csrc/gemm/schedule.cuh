// Deals the (token tile, weight tile) pairs out to a persistent grid.
//
// One warp of each cluster claims work and looks it up. All warps, that one too, take it from
// their block's queue:
//
//   barrier  waited on by      arrivals
//   filled   all that read it  the dealer
//   taken    the dealer        each thread that reads, in every block of the cluster
#pragma once

#include "gemm/shape.cuh"
#include "ptx/counter.cuh"
#include "ptx/remote.cuh"

struct WorkQueue {
  static constexpr int kLength = 4;
  Work entries[kLength];
  MemoryBarrier filled[kLength], taken[kLength];

  DEVICE void init() {
    if (threadIdx.x >= kLength) return;
    filled[threadIdx.x].init(1);
    taken[threadIdx.x].init(kCluster * (32 * kConsumerWarps + kWeightThreads + kTokenThreads));
  }
};

// A warp's walk through the block's work.
class Schedule {
 public:
  DEVICE Schedule(WorkQueue& queue) : queue_(queue) { take(); }

  DEVICE bool done() const { return work_.first_feature < 0; }
  DEVICE Work work() const { return work_; }
  DEVICE u32 step() const { return step_; }

  DEVICE void advance() {
    if (done()) return;
    ++step_;
    take();
  }

 private:
  DEVICE void take() {
    const u32 place = step_ % WorkQueue::kLength, lap = step_ / WorkQueue::kLength % 2;
    kCluster == 1 ? queue_.filled[place].wait(lap) : receive_from_blocks(queue_.filled[place], lap);
    const Work entry = queue_.entries[place];
    kCluster == 1 ? queue_.taken[place].arrive() : queue_.taken[place].arrive_in_block(0);
    work_ = {{{uniform(entry.tokens.bits.x), uniform(entry.tokens.bits.y)}},
             uniform(entry.first_feature),
             uniform(entry.late)};
  }

  WorkQueue& queue_;
  u32 step_ = 0;
  Work work_;
};

// A block's first tile is fixed. It claims another only when it has nothing left to load, so blocks
// that are slow or start late take fewer. The ring's stages hide the wait. A cluster's first block
// deals for all, each by one lane.
class Dealer {
 public:
  DEVICE Dealer(const GemmParams& params, WorkQueue& queue)
      : params_(params), queue_(queue), token_tiles_(__ldcg(params.tile_count) / kCluster) {}

  DEVICE void deal_first() {
    if (blockIdx.x % kCluster == 0) deal(blockIdx.x / kCluster);
  }

  DEVICE void deal_next() {
    if (blockIdx.x % kCluster > 0) return;
    deal(clusters() + (total() > clusters() ? take_number(params_.claims) : 0));
  }

 private:
  static DEVICE u32 clusters() { return gridDim.x / kCluster; }
  DEVICE u32 weight_tiles() const {
    return ceil_div(params_.end_column - params_.first_column, kTileFeatures);
  }
  DEVICE u32 total() const { return token_tiles_ * weight_tiles(); }

  // Work goes band by band. Within a band the token tile varies fastest, so that the blocks running
  // at one time share few tiles of either operand, and those stay in L2. A cluster's blocks take
  // neighbouring token tiles, which have the same expert.
  DEVICE Work look_up(u32 index) const {
    u32 tile = index / weight_tiles(), weight_tile = index % weight_tiles();
    if (params_.band > 1) {
      const u32 first = tile / params_.band * params_.band, within = index - first * weight_tiles();
      const u32 height = min(params_.band, token_tiles_ - first);
      tile = first + within % height, weight_tile = within / height;
    }
    return {{__ldcg(&params_.tiles[tile * kCluster + lane_index() % kCluster].bits)},
            int(params_.first_column + weight_tile * kTileFeatures),
            index + 2 * clusters() >= total()};
  }

  DEVICE void deal(u32 index) {
    const Work work = index < total() ? look_up(index) : Work{{}, -1};
    const u32 place = dealt_ % WorkQueue::kLength;
    queue_.taken[place].wait(dealt_ / WorkQueue::kLength % 2 ^ 1);
    ++dealt_;
    if (lane_index() >= kCluster) return;
    if constexpr (kCluster == 1) {
      queue_.entries[place] = work;
      queue_.filled[place].arrive();
    } else {
      post_to_block(lane_index(), queue_.entries + place, __builtin_bit_cast(uint4, work),
                    queue_.filled[place]);
    }
  }

  const GemmParams& params_;
  WorkQueue& queue_;
  u32 token_tiles_, dealt_ = 0;
};
