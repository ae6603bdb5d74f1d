// Brings rows of activations into the form that a GEMM reads. Sources and targets are policies.
#pragma once

#include "formats/layouts.cuh"
#include "formats/numbers.cuh"
#include "params.cuh"
#include "ptx/global.cuh"

// A warp converts one piece of a row at a time, with all of its loads in flight together: kChunks
// for each lane. A source's `load` gives the eight values from `column` on, or its `load_piece` the
// bits of all of a lane's, with zeros past the row's end.
struct RowSource {
  static constexpr int kChunks = 4;
};

// Converting is bound by its instructions, so the commonest source spends none on its padding.
template <class Type, int kLaneChunks = RowSource::kChunks, auto kLoadIf = load_cached_if>
struct From16Bit {
  using Number = Type;
  static constexpr int kChunks = kLaneChunks;

  static DEVICE void load_piece(const ConvertParams& params, int row, int first,
                                uint4 (&bits)[kChunks]) {
    const u8* source = params.source + row * params.source_stride + 2 * first;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      bits[i] = kLoadIf(first < params.columns - 256 * i, source + 512 * i);
    }
  }
};

template <int kGroupSize>
DEVICE u32 source_scale(const ConvertParams& params, int row, int column) {
  const int columns = params.columns / kGroupSize;
  const int tile_rows = params.swizzled_scales ? 128 : 0;
  const int width = tile_rows ? round_up(columns, 4) : columns;
  return params.source_scales[tiled_scale_index(params.first_row + row, column / kGroupSize, width,
                                                tile_rows)];
}

struct FromFp8 : RowSource {
  static DEVICE Chunk load(const ConvertParams& params, int row, int column) {
    const uint2 codes =
        *reinterpret_cast<const uint2*>(params.source + row * params.source_stride + column);
    return Chunk::unpack<E4m3>({codes.x, codes.x >> 16, codes.y, codes.y >> 16});
  }
};

struct FromMxfp8 : RowSource {
  static DEVICE Chunk load(const ConvertParams& params, int row, int column) {
    const Chunk values = FromFp8::load(params, row, column);
    return values.times(Ue8m0::to_float(source_scale<32>(params, row, column)));
  }
};

struct FromNvfp4 : RowSource {
  static DEVICE Chunk load(const ConvertParams& params, int row, int column) {
    const u32 codes =
        *reinterpret_cast<const u32*>(params.source + row * params.source_stride + column / 2);
    Chunk values;
#pragma unroll
    for (int i = 0; i < 8; ++i) values.values[i] = E2m1::to_float(codes >> 4 * i);
    return values.times(E4m3::unpack(source_scale<16>(params, row, column)).x);
  }
};

// Zeros past the row's end.
template <class Source>
DEVICE Chunk load_padded(const ConvertParams& params, int row, int column) {
  const Chunk values = Source::load(params, row, min(column, params.columns - 8));
  return column < params.columns ? values : Chunk{};
}

// Where a target's `convert` puts a row. The whole warp calls `store`.
struct OneRow {
  u8* start;

  DEVICE OneRow(const ConvertParams& params, int row)
      : start(params.target + row * params.target_stride) {}

  template <class Value>
  DEVICE void store(bool enabled, int byte, Value value) const {
    if (enabled) *reinterpret_cast<Value*>(start + byte) = value;
  }
};

template <class Source>
DEVICE int pieces_in(int columns) {
  return ceil_div(columns, 256 * Source::kChunks);
}

// How many warps may share a row.
template <class Source, class Target>
DEVICE int pieces_of_row(const ConvertParams& params) {
  return Target::kWholeRows ? 1 : pieces_in<Source>(params.columns);
}

// A lane's part of a piece, in registers.
template <class Source>
class Piece {
 public:
  DEVICE Piece(const ConvertParams& params, int row, int piece) : start_(piece * 256 * kChunks) {
    if constexpr (requires { Source::load_piece; }) {
      uint4 bits[kChunks];
      Source::load_piece(params, row, column(0), bits);
#pragma unroll
      for (int i = 0; i < kChunks; ++i)
        chunks_[i] = Chunk::unpack<typename Source::Number>(bits[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) chunks_[i] = load_padded<Source>(params, row, column(i));
    }
    __syncwarp();  // the target may be the source
  }

  template <class Visit>
  DEVICE void for_each(const ConvertParams& params, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      if (i == 0 || start_ + 256 * i < params.columns) visit(column(i), chunks_[i]);
    }
  }

 private:
  static constexpr int kChunks = Source::kChunks;

  DEVICE int column(int i) const { return start_ + 256 * i + lane_index() * 8; }

  int start_;
  Chunk chunks_[kChunks];
};

template <class Source, class Visit>
DEVICE void visit_piece(const ConvertParams& params, int row, int piece, Visit visit) {
  Piece<Source>(params, row, piece).for_each(params, visit);
}

struct ByPiece {
  static constexpr bool kWholeRows = false;
};

struct ToStaticFp8 : ByPiece {
  template <class Source>
  static DEVICE void convert(const ConvertParams& params, int row, int piece, auto rows) {
    const float scale = params.static_scale ? *params.static_scale : 1;
    visit_piece<Source>(params, row, piece, [&](int column, const Chunk& values) {
      rows.store(column < params.columns, column, values.over(scale).to_e4m3());
    });
  }
};

// The scale needs the whole row, so one warp does all of its pieces.
template <bool kInTableOrder>
struct ToScaledRow {
  static constexpr bool kWholeRows = true;

  template <class Source>
  static DEVICE void convert(const ConvertParams& params, int row, int, auto rows) {
    const int pieces = pieces_in<Source>(params.columns);
    float amax = 0;
    const auto measure = [&](int, const Chunk& values) { amax = fmaxf(amax, values.amax()); };
#pragma unroll 1
    for (int piece = 1; piece < pieces; ++piece) visit_piece<Source>(params, row, piece, measure);
    const Piece<Source> held(params, row, 0);  // read last, so that it is read only once
    held.for_each(params, measure);
    // Magnitudes are in the order of their bits.
    const float scale =
        E4m3::scale_for(__uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(amax))));
    if (lane_index() == 0) params.target_scales[row] = scale;
    // In table order a chunk's halves go apart, each next to that of the chunk 32 columns away.
    const bool odd = lane_index() & 4;
    const int own = 8 * lane_index(), shift = table_order(odd ? own - 28 : own) - own;
    const auto store = [&](int column, const Chunk& values) {
      if constexpr (kInTableOrder) {
        const uint2 bytes = values.over_fitted(scale).to_e4m3();
        const u32 other = __shfl_xor_sync(kAllLanes, odd ? bytes.x : bytes.y, 4);
        rows.store(column < round_up(params.columns, kTableColumns), column + shift,
                   odd ? uint2{other, bytes.y} : uint2{bytes.x, other});
      } else {
        rows.store(column < params.columns, column, values.over(scale).to_e4m3());
      }
    };
    held.for_each(params, store);
#pragma unroll 1
    for (int piece = 1; piece < pieces; ++piece) visit_piece<Source>(params, row, piece, store);
  }
};
using ToTokenFp8 = ToScaledRow<false>;
using ToTableFp8 = ToScaledRow<true>;  // padded with zeros to a multiple of kTableColumns

// The scales are [rows, columns / 128].
struct ToBlockFp8 : ByPiece {
  template <class Source>
  static DEVICE void convert(const ConvertParams& params, int row, int piece, auto rows) {
    float* scales = params.target_scales + i64{row} * ceil_div(params.columns, 128);
    visit_piece<Source>(params, row, piece, [&](int column, const Chunk& values) {
      const float scale = E4m3::scale_for(max_over_lanes<128 / 8>(values.amax()));
      if (column % 128 == 0 && column < params.columns) scales[column / 128] = scale;
      rows.store(column < params.columns, column, values.over_fitted(scale).to_e4m3());
    });
  }
};

// BF16 in `dequant_order`, padded with zeros to a multiple of kDequantColumns. A chunk's four pairs
// go to four chunks, so the lanes that share those trade pairs, and store whole sectors.
struct ToDequantOrder : ByPiece {
  template <class Source>
  static DEVICE void convert(const ConvertParams& params, int row, int piece, auto rows) {
    const int own = lane_index() / 2 % 4;
    visit_piece<Source>(params, row, piece, [&](int column, const Chunk& chunk) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = Bf16::pack(chunk.values[i], chunk.values[i + 4]);
      transpose_over_lanes<2>(pairs);
      rows.store(column < round_up(params.columns, kDequantColumns),
                 2 * dequant_order(column - 16 * own + own),
                 uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
    });
  }
};

// Rows of any format, which `columns` counts as if they had 16 bits each.
struct Unconverted : ByPiece {
  template <class Source>
  static DEVICE void convert(const ConvertParams& params, int row, int piece, auto rows) {
    const u8* source = params.source + row * params.source_stride;
    const int first = piece * 512 * Source::kChunks + 16 * lane_index(), bytes = 2 * params.columns;
    uint4 chunks[Source::kChunks];
#pragma unroll
    for (int i = 0; i < Source::kChunks; ++i) {
      chunks[i] = *reinterpret_cast<const uint4*>(source + min(first + 512 * i, bytes - 16));
    }
#pragma unroll
    for (int i = 0; i < Source::kChunks; ++i)
      rows.store(first + 512 * i < bytes, first + 512 * i, chunks[i]);
  }
};

// The blocks from `first_block` on have a warp for each piece, or for each row.
template <class Source, class Target>
DEVICE void convert_rows(const ConvertParams& params, int first_block) {
  const u32 pieces = pieces_of_row<Source, Target>(params);
  const u32 index = (blockIdx.x - first_block) * (blockDim.x / 32) + warp_index();
  if (index / pieces < params.rows)
    Target::template convert<Source>(params, index / pieces, index % pieces,
                                     OneRow(params, index / pieces));
}
