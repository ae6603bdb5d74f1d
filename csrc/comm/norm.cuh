// RMSNorm in two passes, between which a block's part of the row waits in shared memory.
#pragma once

#include "comm/values.cuh"
#include "ptx/remote.cuh"

// The passes need one reduction only: rounding is monotonic, so the largest normalised value comes
// from the largest of those that are kept. Pieces are summed in one order whichever blocks have
// them, so a token's result does not depend on the batch.
class RowNorm {
 public:
  // The whole cluster must construct it.
  DEVICE RowNorm(const AllReduceParams& params, const Share& share)
      : params_(params), share_(share) {
    if (!in_cluster() || !params.norm.gamma) return;
    if (threadIdx.x == 0) {
      arrivals().init(1);
      arrivals().arrive_expecting(share.row_pieces() * sizeof(uint2));
    }
    arrive_in_cluster();
  }

  // The first pass. The whole warp must call it.
  DEVICE void keep(const Place& place, const Chunk& values, const Chunk& gamma) {
    Kept kept;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      squares += values.values[i] * values.values[i];
      kept.values[i] = values.values[i] * (params_.norm.gamma_bias + gamma.values[i]);
    }
    u32 peak = kept.amax_bits();
    if (place.real) {
      row()[place.chunk - share_.first_chunk()] = kept;
      peaks()[place.chunk - share_.first_chunk()] = peak;
    }
    squares = sum_over_lanes(place.real ? squares : 0);
    peak = __reduce_max_sync(kAllLanes, place.real ? peak : 0);
    publish(place.chunk / 32, {__float_as_uint(squares), peak});
  }

  // Between the passes. The whole block must call it.
  DEVICE void reduce() {
    if (in_cluster()) await_cluster();  // a warp without a piece has arrived too
    __syncthreads();
    if (in_cluster()) receive_from_blocks(arrivals());
    float squares = 0;
    u32 peak = 0;
#pragma unroll 1
    for (u32 piece = lane_index(); piece < share_.row_pieces(); piece += 32) {
      squares += __uint_as_float(summaries()[piece].x);
      peak = max(peak, summaries()[piece].y);
    }
    row_peak_ = __reduce_max_sync(kAllLanes, peak);
    factor_ =
        __frsqrt_rn(sum_over_lanes(squares) * params_.norm.inverse_hidden + params_.norm.epsilon);
  }

  DEVICE Bits normalized(const Place& place) const {
    const Kept kept = row()[place.chunk - share_.first_chunk()];
    return Bits::round(kept.times(factor_));
  }

  // The largest normalised magnitude of the row, and of the aligned run of chunks around `place`.
  DEVICE float row_amax() const { return normalized_peak(row_peak_); }
  DEVICE float block_amax(const Place& place, u32 chunks) const {
    const u32* run = peaks() + (place.chunk / chunks * chunks - share_.first_chunk());
    u32 peak = 0;
    for (int i = 0; i < chunks; ++i) peak = max(peak, run[i]);
    return normalized_peak(peak);
  }

 private:
  struct alignas(16) Kept : Chunk {};
  static_assert(sizeof(Kept) + sizeof(u32) == Config::kSharedBytesPerChunk);

  static DEVICE Kept* row() {
    extern __shared__ Kept dynamic_shared[];
    return dynamic_shared;
  }
  DEVICE u32* peaks() const { return reinterpret_cast<u32*>(row() + params_.block_pieces * 32); }

  // Each piece's sum of squares and peak, for the whole row.
  static DEVICE uint2* summaries() {
    __shared__ uint2 summaries[Config::kMostPieces];
    return summaries;
  }
  static DEVICE MemoryBarrier& arrivals() {
    __shared__ MemoryBarrier barrier;
    return barrier;
  }

  DEVICE bool in_cluster() const { return kHasHopperInstructions && share_.blocks() > 1; }

  // Put off until the other blocks have to be ready, so that their start hides behind the loads.
  DEVICE void await_cluster() {
    if (!cluster_started_) wait_for_cluster();
    cluster_started_ = true;
  }

  DEVICE void publish(u32 piece, uint2 summary) {
    if (!in_cluster()) {
      if (lane_index() == 0) summaries()[piece] = summary;
      return;
    }
    await_cluster();
    if (lane_index() < share_.blocks()) {
      send_to_block(lane_index(), summaries() + piece, summary, arrivals());
    }
  }

  DEVICE float normalized_peak(u32 peak) const {
    return Bits::round({{__uint_as_float(peak) * factor_}}).widen().values[0];
  }

  const AllReduceParams& params_;
  const Share& share_;
  float factor_;
  u32 row_peak_;
  bool cluster_started_ = false;
};
