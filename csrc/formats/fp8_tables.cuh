// W4A8: 4-bit codes become E4M3 in registers, through a table of what each is worth under its
// group's scale. So the main loop scales nothing. Tables count in a *unit*, a power of two for each
// matrix, which brings them into E4M3's range and which the epilogue multiplies by.
//
// A format's `Decoder` turns a thread's 32 neighbouring codes of a row into its part of four MMAs'
// operands. The tokens' columns have to be in `table_order`.
#pragma once

#include "formats/weights.cuh"

// For each of eight codes, the byte of `table` that its low three bits name.
DEVICE uint2 look_up(uint2 table, u32 codes) {
  codes &= 0x77777777;
  return {prmt(table.x, table.y, codes), prmt(table.x, table.y, codes >> 16)};
}

// For each of eight codes, a byte of its top bit. The shift makes signs of the even codes'.
DEVICE uint2 top_bits(u32 codes) {
  return {prmt(codes << 4, codes, 0xd9c8), prmt(codes << 4, codes, 0xfbea)};
}

// The operands of MMA `k` that eight codes of a row give. A thread has two rows in each box.
DEVICE void place(Fragments& fragments, int row, int k, uint2 bytes) {
  fragments.operands[k][row % 2] = bytes.x, fragments.operands[k][2 + row % 2] = bytes.y;
}

template <class Stored>
struct W4a8 : Stored {
  using Operand = E4m3;
  static constexpr Path kPath = Path::kFp8Tables;
  static constexpr int kStepColumns = kTableColumns;
  static constexpr float kCorrection = 1;
  static constexpr bool kZeroCodeIsZero = true;  // or as good as: no padding is stored
};

// E2M1's eight magnitudes under each scale byte, in shared memory.
template <class Format>
struct E2m1Tables {
  uint2 by_scale[256];

  DEVICE void fill_tables() {
    if (threadIdx.x >= 256) return;
    const float s = Format::table_scale(threadIdx.x);
    by_scale[threadIdx.x] = Chunk{{0, s / 2, s, 1.5f * s, 2 * s, 3 * s, 4 * s, 6 * s}}.to_e4m3();
  }

  static DEVICE uint2 decode(uint2 table, u32 codes) {
    const uint2 sizes = look_up(table, codes), signs = top_bits(codes);
    return {sizes.x ^ (signs.x & 0x80808080), sizes.y ^ (signs.y & 0x80808080)};
  }
};

struct Nvfp4W4a8Weights : W4a8<Nvfp4Weights> {
  using Tables = E2m1Tables<Nvfp4W4a8Weights>;
  static constexpr float kCorrection = 8;  // the unit of every matrix: 6 * 448 / 8 fits
  static DEVICE float table_scale(u32 byte) { return E4m3::unpack(byte).x / kCorrection; }

  struct GroupBits {
    u8 first, second;  // a row of linear scales may start at any byte
  };
  static DEVICE u32 group_scale(const WeightParams&, GroupBits bits) {
    return bits.first | bits.second << 16;
  }

  struct Decoder {
    const uint2* by_scale;

    DEVICE Decoder(const Tables& tables, const float* /*unit*/) : by_scale(tables.by_scale) {}
    DEVICE void decode(const u32 (&codes)[4], u32 scales, int row, Fragments& fragments) const {
      const uint2 tables[] = {by_scale[scales & 0xffff], by_scale[scales >> 16]};
#pragma unroll
      for (int k = 0; k < 4; ++k) place(fragments, row, k, Tables::decode(tables[k / 2], codes[k]));
    }
  };
};

// The last table is that of the matrix's largest scale, which is 64 units: 6 * 64 fits.
struct Mxfp4W4a8Weights : W4a8<Mxfp4Weights> {
  using Tables = E2m1Tables<Mxfp4W4a8Weights>;
  static constexpr int kLog2Units = 6;
  static DEVICE float table_scale(int index) {
    return Ue8m0::to_float(max(index - 128 + kLog2Units, 0));
  }

  struct Decoder {
    const uint2* by_scale;

    DEVICE Decoder(const Tables& tables, const float* unit)
        : by_scale(tables.by_scale + (255 - kLog2Units - (__float_as_uint(*unit) >> 23))) {}
    DEVICE void decode(const u32 (&codes)[4], u32 scale, int row, Fragments& fragments) const {
      const uint2 table = by_scale[scale];
#pragma unroll
      for (int k = 0; k < 4; ++k) place(fragments, row, k, Tables::decode(table, codes[k]));
    }
  };
};

// INT4 has too many scales and zero points to list, so each group's 16 entries are worked out, in
// FP16. The matrix's largest scale is 8 to 16 units: 15 * 16 fits.
template <class Stored, bool kTwosComplement, bool kGroupsSpanSteps>
struct Int4W4a8 : W4a8<Stored> {
  static constexpr bool kQuadTables = kGroupsSpanSteps;

  class Decoder {
   public:
    DEVICE Decoder(const NoTables&, const float* unit)
        : per_unit_(__uint_as_float(0x7f000000 - __float_as_uint(*unit))) {}

    // A step's rows must come in order.
    DEVICE void decode(const u32 (&codes)[4], u32 group, int row, Fragments& fragments) {
      if (row == 0 || !kQuadTables) own_ = table_of(group);
      const auto of_row = [&](u32 own) {
        return kQuadTables ? __shfl_sync(kAllLanes, own, row, 4) : own;
      };
      const uint2 negative = {of_row(own_.x), of_row(own_.y)};
      const uint2 positive = {of_row(own_.z), of_row(own_.w)};
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const uint2 low = look_up(kTwosComplement ? positive : negative, codes[k]);
        const uint2 high = look_up(kTwosComplement ? negative : positive, codes[k]);
        const uint2 top = top_bits(codes[k]);
        place(fragments, row, k,
              {(high.x & top.x) | (low.x & ~top.x), (high.y & top.y) | (low.y & ~top.y)});
      }
    }

   private:
    DEVICE uint4 table_of(u32 group) const {
      const float2 stored = Bf16::unpack(group);
      const float step = stored.x * per_unit_;
      // Counted from code 8, the offset has at most 11 bits. So only the entries are rounded.
      const float middle = Stored::kZeroPoints ? fmaf(-stored.y, step, 8 * step) : 0;
      u32 steps, middles;  // in this form ptxas folds the broadcast into the operations
      asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; mov.b32 %0, {a, a}; mov.b32 %1, {b, b}; }"
          : "=r"(steps), "=r"(middles)
          : "r"(Fp16::pack(step, middle)));
      const auto four_from = [&](u32 first, u32 second) {
        return E4m3::from_halves(Fp16::multiply_add(first, steps, middles),
                                 Fp16::multiply_add(second, steps, middles));
      };
      // The constants are -8 to 7, in pairs.
      return {four_from(0xc700c800, 0xc500c600), four_from(0xc200c400, 0xbc00c000),
              four_from(0x3c000000, 0x42004000), four_from(0x45004400, 0x47004600)};
    }

    float per_unit_;
    uint4 own_;
  };
};

using Mxint4W4a8Weights = Int4W4a8<Mxint4Weights, true, false>;
template <int kSmallestGroup, bool kHasZeroPoints, bool kGroupsSpanSteps = false>
using Int4W4a8Weights =
    Int4W4a8<Int4Weights<kSmallestGroup, kHasZeroPoints>, false, kGroupsSpanSteps>;
