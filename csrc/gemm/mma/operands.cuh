// Reads a warp's MMA operands from a stage. A slice is the 32 bytes of K that one MMA takes.
#pragma once

#include "gemm/pipeline.cuh"

// The warp's 16 rows of each box, as they are stored.
class WeightOperands {
 public:
  DEVICE explicit WeightOperands(Consumer consumer)
      : offset_(
            swizzled<128>(consumer.first_box() * 64 + consumer.warp % 4 * 16 + lane_index() % 16,
                          lane_index() / 16 * 16)) {}

  DEVICE void load(const Ring& ring, int slice, u32 (&operands)[kBoxes][4]) const {
    const u32 address = shared_address(ring.weights()) + (offset_ ^ 32 * slice);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box)
      load_matrices<4>(address + box * 64 * 128, operands[box]);
  }

 private:
  u32 offset_;
};

class TokenOperands {
 public:
  DEVICE TokenOperands()
      : offset_(
            swizzled<128>(lane_index() / 16 * 8 + lane_index() % 8, lane_index() / 8 % 2 * 16)) {}

  // Calls `use(j, operand)` for tokens 8j to 8j + 7, from kFirst up to kEnd.
  template <int kEnd, int kFirst = 0, class Use>
  DEVICE void each(const Ring& ring, int step, int slice, Use use) const {
    const u32 address = ring.tokens(step) + (offset_ ^ 32 * slice) + kFirst * 128;
    constexpr int kGroups = kEnd - kFirst >= 16 ? 2 : 1;
    u32 operands[2 * kGroups];
    load_matrices<2 * kGroups>(address, operands);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) use(kFirst / 8 + group, operands + 2 * group);
    if (kFirst == 64 && kEnd > 96) __syncwarp();  // or ptxas would load them all at once, and spill
    if constexpr (kFirst + 16 < kEnd) each<kEnd, kFirst + 16>(ring, step, slice, use);
  }

 private:
  u32 offset_;
};
