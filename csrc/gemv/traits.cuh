// A GEMV's configuration. The templates of gemv/ take it as `Gemv`.
//
// A tile is 16 rows of one expert's weights, which are the MMA's A operand. Every column of B is
// the one token. A few warps each take a part of a tile's K. A step is 64 bytes of each row.
#pragma once

// The policies that a Config may name.
#include "activations/row_terms.cuh"
#include "formats/weights.cuh"
#include "routing/convert.cuh"

constexpr int kTileRows = 16, kStepBytes = 64;

template <class WeightFormat, class InputSource, class InputTarget, class Function, class Result,
          bool kRowsShuffled, bool kColumnsBlocked, int kStepsInFlight, bool kPartsShort>
struct GemvTraits {
  using Format = WeightFormat;
  using Source = InputSource;  // these two bring the input to shared memory
  using Target = InputTarget;
  using Activation = Function;
  using Number = Result;

  static constexpr bool kShuffled = kRowsShuffled;
  static constexpr bool kBlocked = kColumnsBlocked;  // each 128 bytes of all rows are one matrix
  static constexpr int kDepth = kStepsInFlight;
  static constexpr bool kShort = kPartsShort;  // a part has at most kDepth steps
  static constexpr bool kGated = Activation::kGated;
  static constexpr bool kDequantized = Format::kPath == Path::kDequantized;
  static constexpr bool kPromoted = Format::kPath == Path::kPromoted;

  // A gated tile has the gate rows of eight features, and then their up rows.
  static constexpr int kTileFeatures = kGated ? kTileRows / 2 : kTileRows;
  static constexpr int kStepColumns = 8 * kStepBytes / Format::kBits;
  static constexpr int kStepInputBytes = kDequantized ? 2 * kStepColumns : kStepBytes;
};

// In place of the traits of a shared expert.
struct NoExpert {};

template <class Gemv>
constexpr bool kExists = sizeof(typename Gemv::Format) > 0;
template <>
constexpr bool kExists<NoExpert> = false;

// What the up kernel leaves for the down kernel, of each of a token's slots.
struct alignas(8) Slot {
  int expert;  // or kEmptySlot
  float weight;
};
