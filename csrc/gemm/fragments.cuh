// Reads a thread's codes and scales from a stage, and decodes them to an MMA's operands.
#pragma once

#include "gemm/scale_loaders.cuh"

// Codes in the checkpoints' order. A thread's 16 columns of a row lie together.
template <class Format>
class PlainCodes {
 public:
  struct alignas(2 * Format::kBits) Row {
    u32 runs[2][Format::kBits / 4];
  };

  DEVICE PlainCodes(u32 tile_row)
      : offset_(
            computed_once(swizzled<kStageWeightBytes>(tile_row, lane_index() % 4 * sizeof(Row)))) {}

  // The swizzle repeats every eight rows.
  DEVICE Row read(const u8* box, int step, int lower) const {
    const u32 offset = (offset_ ^ step * kStepWeightBytes) + lower * 8 * kStageWeightBytes;
    return *reinterpret_cast<const Row*>(box + offset);
  }

  DEVICE u32 pair(const Row& row, int /*lower*/, int run, int i) const {
    return Format::pair(row.runs[run], i);
  }

 private:
  u32 offset_;
};

// E2M1 codes in CUTLASS's order for sm_90. In a tile of 16 rows, the same 16 columns of rows r and
// r + 8 share four words, and their bits are spread so that one shift and mask gives a BF16.
template <class Format>
class HopperCodes {
 public:
  struct alignas(16) Row {
    u32 words[4];
  };

  // A gated tile's runs of eight rows alternate between the halves, which doubles their distance.
  DEVICE HopperCodes(u32 tile_row) : in_lower_eight_(tile_row / 16 % 2) {
    constexpr u32 kEightRows = kGated ? 16 : 8;
    const u32 quad_lane = lane_index() % 4;
    const u32 row = (tile_row & ~kEightRows) + quad_lane % 2 * kEightRows;
    offset_ = swizzled<kStageWeightBytes>(row, quad_lane / 2 * 16);
  }

  DEVICE Row read(const u8* box, int step, int lower) const {
    const u32 half = kGated ? lower * 8 * kStageWeightBytes : 0;
    return *reinterpret_cast<const Row*>(box + (offset_ ^ step * kStepWeightBytes) + half);
  }

  // Column 2w + i of either run is in half i of word w.
  DEVICE u32 pair(const Row& row, int lower, int run, int i) const {
    const u32 bits = __byte_perm(row.words[i / 2], row.words[i / 2 + 2], i % 2 ? 0x7632 : 0x5410);
    const u32 last = (bits << 1 & 0x80008000) | (bits >> 3 & 0x01800180) | (bits >> 7 & 0x00400040);
    const bool is_lower = kGated ? in_lower_eight_ : lower;
    return is_lower && run ? last : bits << (run ? 6 : is_lower ? 3 : 0) & 0x81c081c0;
  }

 private:
  u32 offset_;
  bool in_lower_eight_;
};

template <class Format>
class FragmentReader {
  using Codes = Conditional<Config::kHopperCodes, HopperCodes<Format>, PlainCodes<Format>>;

 public:
  // A step of a box, for the thread's two rows.
  struct Stored {
    typename Codes::Row rows[2];
    u32 scales[2];
  };

  DEVICE FragmentReader(const GemmParams& params, const Work& work, Consumer consumer)
      : codes_(consumer.tile_row(0, 0)) {
    const ScaleBlocks blocks(params, work);
    const u32 own_scale = lane_index() % 4 * 16 / Format::kScaleSpan * Format::kScaleBytes;
#pragma unroll
    for (int i = 0; i < 2 * kBoxes; ++i) {
      const u32 tile_row = consumer.tile_row(i / 2, i % 2), row = scale_row(params, work, tile_row);
      const u32 start =
          kCopiesScaleBlocks ? blocks.offset(row) : ScaleWords::offset(params, tile_row, row);
      scales_[i] = computed_once(start + own_scale);
    }
  }

  DEVICE Stored read(const Ring& ring, int step, int box) const {
    const u32 column = step * kStepScales;
    const u8* scales =
        ring.scale_bytes() +
        (kCopiesScaleBlocks ? swizzled_scale_column(column) : column) * Format::kScaleBytes;
    Stored stored;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      stored.rows[lower] = codes_.read(ring.weights() + 64 * box * kStageWeightBytes, step, lower);
      const u8* scale = scales + scales_[2 * box + lower];
      stored.scales[lower] =
          Format::kScaleBytes == 1 ? *scale : *reinterpret_cast<const u16*>(scale);
    }
    return stored;
  }

  DEVICE Fragments decode(const Stored& stored) const {
    Fragments fragments;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        fragments.operands[i / 2][i % 2 * 2 + lower] =
            codes_.pair(stored.rows[lower], lower, i / 4, i % 4);
      }
    }
    Format::scale(fragments, stored.scales[0] | stored.scales[1] << 16);
    return fragments;
  }

 private:
  Codes codes_;
  u32 scales_[2 * kBoxes];
};
