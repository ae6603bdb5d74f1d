// Deals the (token tile, weight tile) pairs out to a persistent grid.
#pragma once

#include "gemm/params.cuh"

struct Work {
  TokenTile tokens;
  int first_feature;
};

// Work goes band by band. Within a band the token tile varies fastest, so that the blocks running
// at one time share few tiles of either operand, and those stay in L2.
//
// A warp walks the schedule as a whole. Its lanes look up 32 steps at once, so that divisions and
// loads are seldom waited for.
// The kCluster blocks of a cluster take neighbouring token tiles, which have the same expert.
template <int kTileFeatures, int kCluster>
class Schedule {
 public:
  // A block's teams take its work in turns.
  DEVICE Schedule(const GemmParams& params, int team = 0, int teams = 1)
      : params_(params),
        first_((blockIdx.x + team * gridDim.x) / kCluster),
        stride_(teams * gridDim.x / kCluster) {
    look_ahead();
  }

  DEVICE bool done() const { return of_this_step(ahead_.first_feature) < 0; }

  DEVICE Work work() const {
    const uint2 tile = ahead_.tokens.bits;
    return {{{u32(of_this_step(tile.x)), u32(of_this_step(tile.y))}},
            of_this_step(ahead_.first_feature)};
  }

  DEVICE void advance() {
    if (++step_ % 32 == 0) look_ahead();
  }

 private:
  DEVICE int of_this_step(int value) const { return __shfl_sync(kAllLanes, value, step_); }

  DEVICE void look_ahead() {
    const u32 weight_tiles = ceil_div(params_.output_columns, kTileFeatures);
    const u32 index = first_ + (step_ + lane_index()) * stride_;
    const u32 band_size = params_.band * weight_tiles, within = index % band_size;
    const int first_tile = index / band_size * params_.band;
    const int height = min(params_.band, __ldcg(params_.tile_count) / kCluster - first_tile);
    ahead_.first_feature = -1;
    if (height <= 0 || within >= height * weight_tiles) return;
    const u32 tile = (first_tile + within % height) * kCluster + blockIdx.x % kCluster;
    ahead_.tokens.bits = __ldcg(&params_.tiles[tile].bits);
    ahead_.first_feature = within / height * kTileFeatures;
  }

  const GemmParams& params_;
  int first_, stride_;
  u32 step_ = 0;
  Work ahead_{};
};
