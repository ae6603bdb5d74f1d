// Weight formats, as policies. A new format is a struct here, not a kernel.
#pragma once

#include "formats/dequantize.cuh"
#include "formats/layouts.cuh"
#include "params.cuh"

// How weights reach the tensor cores.
enum class Path {
  kDirect,       // as stored; any scale is applied in the epilogue
  kPromoted,     // as stored; each 128 of K is scaled and added to the accumulators
  kDequantized,  // converted to BF16 in registers
  kFp8Tables,    // converted to E4M3 in registers
  kBlockScaled,  // as stored, beside 4-bit tokens; the MMA applies the scales of both
};

struct NoTables {
  DEVICE void fill_tables() {}
};

template <Path kHow, int kWeightBits, class MmaOperand = Bf16>
struct WeightFormat {
  using Operand = MmaOperand;
  static constexpr Path kPath = kHow;
  static constexpr int kBits = kWeightBits;
  // What four MMAs take of a row.
  static constexpr int kStepColumns = kHow == Path::kDequantized ? kDequantColumns : 1024 / kBits;
  using Tables = NoTables;  // what the main loop needs in shared memory

  static constexpr bool kChannelScales = false;
  static constexpr float kCorrection = 1;  // what the epilogue still has to multiply by
  // Group scales: one scale of kScaleBytes for every kGroupSize weights of a row.
  static constexpr int kScaleBytes = 1, kGroupSize = 32;
  static constexpr bool kTileScales = false;  // FP32, of 128 x 128 weights; read in the main loop
  static constexpr bool kZeroPoints = false;  // each follows its scale, as one more column of them
  static constexpr bool kOwnGroups = false;   // a weight's groups may be larger than kGroupSize
  static constexpr bool kZeroCodeIsZero = true;
  // Its scales round nothing, so a GEMV may leave them to `scale_sums`, and spare the codes.
  static constexpr bool kScalesSums = false;
  // A quad's lanes share their groups. So lane i reads that of row i alone, and makes its table.
  static constexpr bool kQuadTables = false;

  // Given the column that a scale would have in groups of kGroupSize, the one that it has.
  static DEVICE u32 scale_column(const WeightParams&, u32 column) { return column; }
  // What is loaded for a group, and what `dequantize` wants of that.
  using GroupBits = u8;
  static DEVICE u32 group_scale(const WeightParams&, u32 bits) { return bits; }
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
  static constexpr int kGroupSize = 16;
};

// A dequantised format has two steps: `pair(codes, i)` gives the unscaled columns i and i + 4 of a
// run of eight, and `scale(fragments, scales)` applies two rows' scales, one in each half.
struct E2m1Weights : WeightFormat<Path::kDequantized, 4> {
  // Unscaled codes are worth 2^-126. The input and the sums each make up for half of that.
  static constexpr bool kScalesSums = true;
  static constexpr float kBoost = 0x1p63f;

  static DEVICE u32 pair(const u32* codes, int i) { return e2m1_pair(codes[0], i); }
};

struct Nvfp4Weights : E2m1Weights {
  static constexpr int kGroupSize = 16;
  // The largest scale, 448, stays finite times 2^119, which leaves 2^7 of the codes' 2^126.
  static constexpr float kCorrection = 0x1p7f;

  static DEVICE u32 group_scale(const WeightParams&, u32 byte) { return (signed char)byte; }
  static DEVICE void scale(Fragments& fragments, u32 scales) {
    const u32 exact = Bf16::multiply(e4m3_pair(scales), Bf16::power_of_two_pair(120));
    fragments.multiply(Bf16::multiply(exact, Bf16::power_of_two_pair(119)));
  }
  static DEVICE float scale_sums(const float (&sums)[2], u32 bytes) {
    const float2 scales = E4m3::unpack(bytes);
    return (sums[0] * scales.x + sums[1] * scales.y) * kBoost;
  }
};

struct Mxfp4Weights : E2m1Weights {
  static DEVICE void scale(Fragments& fragments, u32 scales) {
    scale_by_ue8m0<126>(fragments, scales);
  }
  static DEVICE float scale_sums(const float (&sums)[1], u32 byte) {
    return sums[0] * kBoost * Ue8m0::to_float(byte);
  }
};

struct Mxfp8Weights : WeightFormat<Path::kDequantized, 8> {
  static DEVICE u32 pair(const u32* codes, int i) {
    return e4m3_pair(prmt(codes[0], codes[1], 0xc480 + i * 0x1111));
  }
  static DEVICE void scale(Fragments& fragments, u32 scales) {
    scale_by_ue8m0<120>(fragments, scales);
  }
};

// W8A16. Any scale of a matrix or of a row is left to the epilogue.
struct Fp8TensorW8a16Weights : Mxfp8Weights {
  static constexpr int kScaleBytes = 0;
  static DEVICE void scale(Fragments& fragments, u32) {
    fragments.multiply(Bf16::power_of_two_pair(120));
  }
};
struct Fp8ChannelW8a16Weights : Fp8TensorW8a16Weights {
  static constexpr bool kChannelScales = true;
};
struct Fp8BlockW8a16Weights : Fp8TensorW8a16Weights {
  static constexpr bool kTileScales = true;
  static DEVICE void scale(Fragments& fragments, u32 scales) {
    Fp8TensorW8a16Weights::scale(fragments, scales);
    fragments.multiply(scales);
  }
};

struct Mxint4Weights : WeightFormat<Path::kDequantized, 4> {
  static constexpr int kScaleBytes = 2;
  using GroupBits = u16;

  // The XOR makes 136 + code of two's complement.
  static DEVICE u32 pair(const u32* codes, int i) {
    return Bf16::subtract(int4_pair(codes[0], i, kBf16Of136), kBf16Of136);
  }
  static DEVICE void scale(Fragments& fragments, u32 scales) { fragments.multiply(scales); }
};

// Unsigned codes, less a zero point or else 8. The scales' dtype is a run-time value, and so is the
// size of a group.
template <int kSmallestGroup, bool kHasZeroPoints>
struct Int4Weights : Mxint4Weights {
  static constexpr int kGroupSize = kSmallestGroup;
  static constexpr bool kZeroPoints = kHasZeroPoints, kOwnGroups = true, kZeroCodeIsZero = false;
  using GroupBits = Conditional<kZeroPoints, u32, u16>;

  static DEVICE u32 scale_column(const WeightParams& weights, u32 column) {
    return column * kGroupSize >> weights.log2_group_size & ~u32{kZeroPoints};
  }
  // As BF16, with any zero point in the high half.
  static DEVICE u32 group_scale(const WeightParams& weights, u32 bits) {
    const float2 values = Fp16::unpack(bits);
    return weights.fp16_scales ? Bf16::pack(values.x, kZeroPoints ? values.y : 0) : bits;
  }
  static DEVICE u32 pair(const u32* codes, int i) {
    const u32 offset = int4_pair(codes[0], i, kBf16Of128);
    return kZeroPoints ? offset : Bf16::subtract(offset, kBf16Of136);
  }
  // Takes 128 + z off 128 + code, which is exact. Folding it into the multiply would not be.
  static DEVICE void center(Fragments& fragments, u32 zero_points) {
    fragments.subtract(Bf16::subtract(zero_points, kBf16Of128 | Bf16::kSigns));
  }
};
