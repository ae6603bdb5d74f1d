// Weight formats, as policies of the GEMMs. A new format is a decoder here, not a kernel.
#pragma once

#include "formats/numbers.cuh"

// How weights reach the tensor cores.
enum class Path {
  kDirect,       // as stored; any scale is applied in the epilogue
  kPromoted,     // as stored; each 128 of K is scaled and added to the FP32 sum
  kDecoded,      // decoded to BF16 in registers
  kBlockScaled,  // as stored, beside 4-bit tokens; the MMA applies the scales of both
};

template <Path kHow, int kWeightBits, class MmaOperand = Bf16>
struct WeightFormat {
  using Operand = MmaOperand;
  static constexpr Path kPath = kHow;
  static constexpr int kBits = kWeightBits;

  static constexpr bool kChannelScales = false;
  static constexpr float kCorrection = 1;  // what the epilogue still has to multiply by
  // Narrow blocks: one scale of kScaleBytes for every kScaleSpan weights of a row.
  static constexpr int kScaleBytes = 1, kScaleSpan = 32;
};

struct Bf16Weights : WeightFormat<Path::kDirect, 16> {};
struct Fp16Weights : WeightFormat<Path::kDirect, 16, Fp16> {};
struct Fp8TensorWeights : WeightFormat<Path::kDirect, 8, E4m3> {};
struct Fp8BlockWeights : WeightFormat<Path::kPromoted, 8, E4m3> {};
struct Fp8ChannelWeights : WeightFormat<Path::kDirect, 8, E4m3> {
  static constexpr bool kChannelScales = true;
};

struct Mxfp4W4a4Weights : WeightFormat<Path::kBlockScaled, 4, E2m1> {};
struct Nvfp4W4a4Weights : Mxfp4W4a4Weights {
  static constexpr int kScaleSpan = 16;
};

// A thread's share of 16 rows by 64 columns, as the A operands of four MMAs. It holds 16 columns
// of two rows, so each row has one scale. Register 2i + r of an operand belongs to row r.
//
// A decoder fills it in two steps: `pair(codes, i)` gives the unscaled columns i and i + 4 of a
// run of eight, and `scale(fragments, scales)` applies the two rows' scales, one in each half.
struct Fragments {
  u32 operands[4][4];

  DEVICE void multiply(u32 by_row) {
    u32 factors[2];  // in this form ptxas folds the broadcast into the multiplies
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; mov.b32 %0, {a, a}; mov.b32 %1, {b, b}; }"
        : "=r"(factors[0]), "=r"(factors[1])
        : "r"(by_row));
#pragma unroll
    for (auto& operand : operands) {
#pragma unroll
      for (int i = 0; i < 4; ++i) operand[i] = Bf16::multiply(operand[i], factors[i % 2]);
    }
  }
};

// BF16 worth 2^-126 of the codes: sign on bit 15, the other three bits on 8..6. The multiply lays
// each nibble down in both places at once.
DEVICE u32 e2m1_pair(u32 codes, int i) {
  codes >>= i / 2 * 8;
  return (i % 2 ? (codes & 0x00f000f0) * 0x104 : (codes & 0x000f000f) * 0x1040) & 0x81c081c0;
}

// BF16 worth 2^-120 of the E4M3 bytes in bits 7..0 and 23..16: sign on bit 15, the rest on 10..4.
DEVICE u32 e4m3_pair(u32 bytes) { return (bytes << 4 & 0x07f007f0) | (bytes << 8 & 0x80008000); }

// Applies UE8M0 scales to fragments that are worth 2^-kDeficit of their codes.
template <int kDeficit>
DEVICE void scale_by_ue8m0(Fragments& fragments, u32 scales) {
  // One BF16 factor holds the deficit and a scale of up to 1, which is all that real weights need.
  constexpr u32 kOnes = 0x007f007f;
  fragments.multiply((__vminu2(scales, kOnes) + kDeficit * 0x00010001) * 0x80);
  if (__any_sync(kAllLanes, scales & ~kOnes)) fragments.multiply(__vmaxu2(scales, kOnes) * 0x80);
}

struct Nvfp4Weights : WeightFormat<Path::kDecoded, 4> {
  static constexpr int kScaleSpan = 16;
  // The largest scale, 448, stays finite times 2^119, which leaves 2^7 of the codes' 2^126.
  static constexpr float kCorrection = 0x1p7f;

  static DEVICE u32 pair(const u32* codes, int i) { return e2m1_pair(codes[0], i); }
  static DEVICE void scale(Fragments& fragments, u32 scales) {
    const u32 exact = Bf16::multiply(e4m3_pair(scales), Bf16::power_of_two_pair(120));
    fragments.multiply(Bf16::multiply(exact, Bf16::power_of_two_pair(119)));
  }
};

struct Mxfp4Weights : WeightFormat<Path::kDecoded, 4> {
  static DEVICE u32 pair(const u32* codes, int i) { return e2m1_pair(codes[0], i); }
  static DEVICE void scale(Fragments& fragments, u32 scales) {
    scale_by_ue8m0<126>(fragments, scales);
  }
};

struct Mxfp8Weights : WeightFormat<Path::kDecoded, 8> {
  static DEVICE u32 pair(const u32* codes, int i) {
    return e4m3_pair(__byte_perm(codes[0], codes[1], 0x0400 + i * 0x0101));
  }
  static DEVICE void scale(Fragments& fragments, u32 scales) {
    scale_by_ue8m0<120>(fragments, scales);
  }
};

struct Mxint4Weights : WeightFormat<Path::kDecoded, 4> {
  static constexpr int kScaleBytes = 2;

  // 0x4308 is 136, whose last four bits count in ones. The XOR makes them code + 8.
  static DEVICE u32 pair(const u32* codes, int i) {
    return Bf16::subtract((codes[0] >> 4 * i & 0x000f000f) ^ 0x43084308, 0x43084308);
  }
  static DEVICE void scale(Fragments& fragments, u32 scales) { fragments.multiply(scales); }
};
