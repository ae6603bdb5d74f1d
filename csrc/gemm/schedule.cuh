// Deals the (token tile, weight tile) pairs out to a persistent grid.
//
// One warp of each block claims work and looks it up. All warps, that one too, take it from a
// queue:
//
//   barrier  waited on by      arrivals
//   filled   all that read it  the dealer's first lane
//   taken    the dealer        each thread that reads
#pragma once

#include "gemm/shape.cuh"
#include "ptx/counter.cuh"

struct WorkQueue {
  static constexpr int kLength = 4;
  Work entries[kLength];
  MemoryBarrier filled[kLength], taken[kLength];

  DEVICE void init() {
    if (threadIdx.x >= kLength) return;
    filled[threadIdx.x].init(1);
    taken[threadIdx.x].init(32 * kConsumerWarps + kWeightThreads + kTokenThreads);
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
    const u32 place = step_ % WorkQueue::kLength;
    queue_.filled[place].wait(step_ / WorkQueue::kLength % 2);
    const Work entry = queue_.entries[place];
    queue_.taken[place].arrive();
    work_ = {{{uniform(entry.tokens.bits.x), uniform(entry.tokens.bits.y)}},
             uniform(entry.first_feature),
             uniform(entry.late)};
  }

  WorkQueue& queue_;
  u32 step_ = 0;
  Work work_;
};

// A block's first tile is fixed. It claims another only when it has nothing left to load, so blocks
// that are slow or start late take fewer. The ring's stages hide the wait. A cluster's blocks have
// to agree, so all their tiles are fixed.
class Dealer {
 public:
  DEVICE Dealer(const GemmParams& params, WorkQueue& queue)
      : params_(params), queue_(queue), token_tiles_(__ldcg(params.tile_count) / kCluster) {}

  DEVICE void claim() {
    if (kCluster > 1 || total() <= clusters()) {
      index_ += clusters();
    } else {
      index_ = clusters() + take_number(params_.claims);
    }
  }

  DEVICE void deal() {
    const Work work = index_ < total() ? look_up() : Work{{}, -1};
    const u32 place = dealt_ % WorkQueue::kLength;
    queue_.taken[place].wait(dealt_ / WorkQueue::kLength % 2 ^ 1);
    if (lane_index() == 0) {
      queue_.entries[place] = work;
      queue_.filled[place].arrive();
    }
    ++dealt_;
  }

 private:
  static DEVICE u32 clusters() { return gridDim.x / kCluster; }
  DEVICE u32 weight_tiles() const {
    return ceil_div(params_.output_columns - params_.first_column, kTileFeatures);
  }
  DEVICE u32 total() const { return token_tiles_ * weight_tiles(); }

  // Work goes band by band. Within a band the token tile varies fastest, so that the blocks running
  // at one time share few tiles of either operand, and those stay in L2. A cluster's blocks take
  // neighbouring token tiles, which have the same expert.
  DEVICE Work look_up() const {
    u32 tile = index_ / weight_tiles(), weight_tile = index_ % weight_tiles();
    if (params_.band > 1) {
      const u32 first = tile / params_.band * params_.band,
                within = index_ - first * weight_tiles();
      const u32 height = min(params_.band, token_tiles_ - first);
      tile = first + within % height, weight_tile = within / height;
    }
    return {{__ldcg(&params_.tiles[tile * kCluster + blockIdx.x % kCluster].bits)},
            int(params_.first_column + weight_tile * kTileFeatures),
            index_ + 2 * clusters() >= total()};
  }

  const GemmParams& params_;
  WorkQueue& queue_;
  u32 token_tiles_, index_ = blockIdx.x / kCluster, dealt_ = 0;
};
