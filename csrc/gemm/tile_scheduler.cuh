// A dynamic tile scheduler for a persistent grid. One warp of each cluster claims work tiles and
// publishes them. All warps, that one too, read them from their block's queue:
//
//   barrier  waited on by   arrivals
//   full     the readers    the scheduler
//   empty    the scheduler  each thread that reads, in every block of the cluster
#pragma once

#include "gemm/work_tile.cuh"
#include "ptx/cluster.cuh"
#include "ptx/global.cuh"

struct WorkQueue {
  static constexpr int kLength = 4;
  WorkTile entries[kLength];
  Mbarrier full[kLength], empty[kLength];

  DEVICE void init(int readers) {
    if (threadIdx.x >= kLength) return;
    full[threadIdx.x].init(1);
    empty[threadIdx.x].init(readers);
  }
};

// A warp's walk through the block's work tiles.
template <class Gemm>
class WorkTileIterator {
 public:
  DEVICE WorkTileIterator(WorkQueue& queue) : queue_(queue) { fetch(); }

  DEVICE bool done() const { return work_.first_feature < 0; }
  DEVICE WorkTile current() const { return work_; }
  DEVICE u32 count() const { return count_; }

  DEVICE void advance() {
    if (done()) return;
    // An arrival in another block can overtake a load from this one's queue. By now that is used.
    if (Gemm::kCluster > 1) queue_.empty[count_ % WorkQueue::kLength].arrive_in_block(0);
    ++count_;
    fetch();
  }

 private:
  DEVICE void fetch() {
    const u32 at = count_ % WorkQueue::kLength, phase = count_ / WorkQueue::kLength % 2;
    Gemm::kCluster == 1 ? queue_.full[at].wait(phase) : queue_.full[at].wait_in_cluster(phase);
    const WorkTile entry = queue_.entries[at];
    if (Gemm::kCluster == 1) queue_.empty[at].arrive();
    work_ = {{{uniform(entry.tokens.bits.x), uniform(entry.tokens.bits.y)}},
             uniform(entry.first_feature),
             uniform(entry.late)};
  }

  WorkQueue& queue_;
  WorkTile work_;
  u32 count_ = 0;
};

// A block's first tile is fixed. It claims another only when it has nothing left to load, so blocks
// that are slow or start late take fewer. The pipeline's stages hide the wait. A cluster's first
// block schedules for all, each by one lane.
template <class Gemm, int kCluster = Gemm::kCluster>
class TileScheduler {
 public:
  DEVICE TileScheduler(const GemmParams& params, WorkQueue& queue)
      : params_(params), queue_(queue), token_tiles_(__ldcg(params.tile_count) / kCluster) {}

  DEVICE void publish_first() {
    if (blockIdx.x % kCluster == 0) publish(blockIdx.x / kCluster);
  }

  DEVICE void publish_next() {
    if (blockIdx.x % kCluster > 0) return;
    publish(clusters() + (total() > clusters() ? warp_fetch_increment(params_.tile_counter) : 0));
  }

 private:
  static DEVICE u32 clusters() { return gridDim.x / kCluster; }
  DEVICE u32 weight_tiles() const {
    return ceil_div(params_.end_column - params_.first_column, Gemm::kTileFeatures);
  }
  DEVICE u32 total() const { return token_tiles_ * weight_tiles(); }

  // Tiles are rasterised in bands. Within a band the token tile varies fastest, so that the blocks
  // running at one time share few tiles of either operand, and those stay in L2. A cluster's blocks
  // take neighbouring token tiles, which have the same expert.
  DEVICE WorkTile work_tile(u32 index) const {
    u32 tile = index / weight_tiles(), weight_tile = index % weight_tiles();
    if (params_.band > 1) {
      const u32 first = tile / params_.band * params_.band, within = index - first * weight_tiles();
      const u32 height = min(params_.band, token_tiles_ - first);
      tile = first + within % height, weight_tile = within / height;
    }
    return {{__ldcg(&params_.tiles[tile * kCluster + lane_index() % kCluster].bits)},
            int(params_.first_column + weight_tile * Gemm::kTileFeatures),
            index + 2 * clusters() >= total()};
  }

  DEVICE void publish(u32 index) {
    const WorkTile work = index < total() ? work_tile(index) : WorkTile{{}, -1};
    const u32 at = count_ % WorkQueue::kLength;
    queue_.empty[at].wait(count_ / WorkQueue::kLength % 2 ^ 1);
    ++count_;
    if (lane_index() >= kCluster) return;
    if constexpr (kCluster == 1) {
      queue_.entries[at] = work;
      queue_.full[at].arrive();
    } else {
      post_to_block(lane_index(), queue_.entries + at, __builtin_bit_cast(uint4, work),
                    queue_.full[at]);
    }
  }

  const GemmParams& params_;
  WorkQueue& queue_;
  u32 token_tiles_, count_ = 0;
};
