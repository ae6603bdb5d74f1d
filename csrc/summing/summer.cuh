// A warp's sums: those of the same four tokens in every slab, two for each half of the warp. They
// are in FP32 and in slot order, as in finalize.cu.
#pragma once

#include "summing/rings.cuh"

template <class Number, int kShuffle>
class Summer {
 public:
  DEVICE Summer(const SummingParams& params, int warp, u16 (&buffer)[2][kSlabColumns])
      : params_(params), buffer_(buffer[half()]) {
    const FinalizeParams& sum = params.sum;
    const int span = params.spans.tokens, within = (warp * gridDim.x + blockIdx.x) * kTokens;
    first_ = blockIdx.y * span + within;
    tokens_ = min(min(span - within, sum.tokens - first_), kTokens);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int slot = (first_ + own_token(i)) * sum.slots + chunk();
      const bool exists =
          own_token(i) < tokens_ && chunk() < sum.slots && __ldcg(sum.result_of_slot + slot) >= 0;
      weights_[i] = !exists ? 0 : sum.slot_weights ? __ldcg(sum.slot_weights + slot) : 1;
      filled_[i] = __ballot_sync(kAllLanes, exists) >> 16 * half() & 0xffff;
    }
  }

  DEVICE bool has_tokens() const { return tokens_ > 0; }
  DEVICE int& slabs_summed() const { return params_.slabs_summed[first_]; }

  DEVICE void sum(int slab) const {
    const int slots = params_.sum.slots;
    const u8* results = results_of(params_, slab, first_ * slots);
    Chunk sums[2] = {};
#pragma unroll 1
    for (int first = 0; first < slots; first += kInFlight) {
      uint4 loaded[2][kInFlight];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const u8* own = results + ((own_token(i) * slots + first) * kSlabBytes + 16 * chunk());
#pragma unroll
        for (int n = 0; n < kInFlight; ++n) {
          const uint4* address = reinterpret_cast<const uint4*>(own + n * kSlabBytes);
          loaded[i][n] = filled_[i] >> first >> n & 1 ? __ldcs(address) : uint4{};
        }
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
#pragma unroll
        for (int n = 0; n < kInFlight; ++n) {
          const float weight = __shfl_sync(kAllLanes, weights_[i], first + n, 16);
          const Chunk values = Chunk::unpack<Number>(loaded[i][n]);
#pragma unroll
          for (int j = 0; j < 8; ++j) sums[i].values[j] += weight * values.values[j];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) store(slab, own_token(i), sums[i]);
    // No one reads these lines again, so L2 need not write them back.
#pragma unroll 1
    for (int byte = 128 * lane_index(); byte < tokens_ * slots * kSlabBytes; byte += 128 * 32) {
      discard_line(results + byte);
    }
  }

 private:
  static constexpr int kTokens = 4, kInFlight = 8;

  static DEVICE int half() { return lane_index() / 16; }
  static DEVICE int chunk() { return lane_index() % 16; }
  static DEVICE int own_token(int i) { return 2 * i + half(); }

  DEVICE void store(int slab, int token, const Chunk& sum) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      buffer_[unshuffled<kShuffle>(row_in_slab(chunk(), i))] = Number::pack(sum.values[i], 0);
    }
    __syncwarp();
    const uint4 in_order = reinterpret_cast<const uint4*>(buffer_)[chunk()];
    u8* out = params_.sum.out + (first_ + token) * params_.sum.out_stride + slab * kSlabBytes;
    if (token < tokens_) __stcs(reinterpret_cast<uint4*>(out) + chunk(), in_order);
    __syncwarp();
  }

  const SummingParams& params_;
  u16* buffer_;
  int first_, tokens_;
  float weights_[2];  // lane i of a half has those of slot i
  u32 filled_[2];     // a bit for each slot
};
