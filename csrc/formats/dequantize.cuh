// Dequantises weights to BF16 in registers, wherever their codes were loaded from.
#pragma once

#include "formats/numbers.cuh"

// A thread's share of 16 rows by 64 columns, as the A operands of four MMAs. It holds 16 columns
// of two rows, so each row has one scale. Register 2i + r of an operand belongs to row r.
struct Fragments {
  u32 operands[4][4];

  // These take one BF16 for each row.
  DEVICE void multiply(u32 by_row) { apply<Bf16::multiply>(by_row); }
  DEVICE void subtract(u32 by_row) { apply<Bf16::subtract>(by_row); }

 private:
  template <u32 (*kOperation)(u32, u32)>
  DEVICE void apply(u32 by_row) {
    u32 pairs[2];  // in this form ptxas folds the broadcast into the operations
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; mov.b32 %0, {a, a}; mov.b32 %1, {b, b}; }"
        : "=r"(pairs[0]), "=r"(pairs[1])
        : "r"(by_row));
#pragma unroll
    for (auto& operand : operands) {
#pragma unroll
      for (int i = 0; i < 4; ++i) operand[i] = kOperation(operand[i], pairs[i % 2]);
    }
  }
};

// Byte i of the result is the one of `low` and `high` that nibble i of `selector` names. If the
// nibble has its top bit set, it is eight copies of that byte's sign.
DEVICE u32 prmt(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// The bits of `set` where the mask has ones, and those of `clear` elsewhere.
template <u32 kMask>
DEVICE u32 select_bits(u32 set, u32 clear) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(set) : "r"(clear), "n"(kMask));
  return set;
}

// BF16 worth 2^-126 of the codes: sign on bit 15, the other three bits on 8..6. Both nibbles of a
// byte are spread at once, the low one four bits short of its place.
DEVICE u32 e2m1_pair(u32 codes, int i) {
  const u32 both =
      select_bits<0x88008800>(i < 2 ? codes << 8 : codes, i < 2 ? codes << 2 : codes >> 6);
  return (i % 2 ? both : both << 4) & 0x81c081c0;
}

// The last four bits of these count in ones. Nibbles i and i + 4 are XORed into them.
constexpr u32 kBf16Of128 = 0x43004300, kBf16Of136 = 0x43084308;
DEVICE u32 int4_pair(u32 codes, int i, u32 base) {
  u32 pair;  // (a & b) ^ c. Left to itself, the compiler spends an instruction on each constant.
  asm("lop3.b32 %0, %1, 0x000f000f, %2, 0x6a;" : "=r"(pair) : "r"(codes >> 4 * i), "r"(base));
  return pair;
}

// BF16 worth 2^-120 of two sign-extended E4M3 bytes: sign on bit 15, the rest on 10..4.
DEVICE u32 e4m3_pair(u32 halves) { return halves << 4 & 0x87f087f0; }

// Applies UE8M0 scales to fragments that are worth 2^-kDeficit of their codes.
template <int kDeficit>
DEVICE void scale_by_ue8m0(Fragments& fragments, u32 scales) {
  // One BF16 factor holds the deficit and a scale of up to 1, which is all that real weights need.
  constexpr u32 kOnes = 0x007f007f;
  fragments.multiply((__vminu2(scales, kOnes) + kDeficit * 0x00010001) * 0x80);
  if (__any_sync(kAllLanes, scales & ~kOnes)) fragments.multiply(__vmaxu2(scales, kOnes) * 0x80);
}

// 32 neighbouring codes of a row, for FP8 tables.
struct alignas(16) TableCodes {
  u32 words[4];
};

// 16 neighbouring codes of a row, in the checkpoints' order.
template <class Format>
struct alignas(2 * Format::kBits) PlainCodes {
  u32 runs[2][Format::kBits / 4];

  DEVICE u32 pair(int run, int i) const { return Format::pair(runs[run], i); }
};

// E2M1 codes in CUTLASS's order for sm_90. In a tile of 16 rows, the same 16 columns of rows r and
// r + 8 share four words, and their bits are spread so that one shift and mask gives a BF16.
struct HopperCodes {
  uint4 words;
  bool lower;  // row r + 8

  // Column 2w + i of either run is in half i of word w.
  DEVICE u32 pair(int run, int i) const {
    const u32 low = i / 2 ? words.y : words.x, high = i / 2 ? words.w : words.z;
    const u32 bits = __byte_perm(low, high, i % 2 ? 0x7632 : 0x5410);
    const u32 last = (bits << 1 & 0x80008000) | (bits >> 3 & 0x01800180) | (bits >> 7 & 0x00400040);
    return lower && run ? last : bits << (run ? 6 : lower ? 3 : 0) & 0x81c081c0;
  }
};

// What a thread's Fragments are made of: the codes and the `group_scale` of its two rows.
template <class Codes>
struct QuantizedFragments {
  Codes codes[2];
  u32 scales[2];
};

// The whole warp must call it. The tokens' columns have to be in `dequant_order`, and the
// accumulators be multiplied by Format::kCorrection.
template <class Format, class Codes>
DEVICE Fragments dequantize(const QuantizedFragments<Codes>& rows) {
  Fragments fragments;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      fragments.operands[i / 2][i % 2 * 2 + row] = rows.codes[row].pair(i / 4, i % 4);
    }
  }
  if constexpr (Format::kZeroPoints) {
    Format::center(fragments, __byte_perm(rows.scales[0], rows.scales[1], 0x7632));
  }
  Format::scale(fragments, __byte_perm(rows.scales[0], rows.scales[1], 0x5410));
  return fragments;
}
