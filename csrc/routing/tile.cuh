// What routing hands to the GEMMs.
//
// A slot is one of a token's choices: slot = token * slots_per_token + choice. The slots whose
// expert is local are sorted by expert; a slot's place in that order is its row.
#pragma once

#include "ptx/types.cuh"

constexpr int kUnitRows = 64;  // see summing/summing.cu

// A run of rows of one expert. It is kept in two words, so that one load fetches it.
struct TokenTile {
  uint2 bits;

  static DEVICE TokenTile of(u32 expert, u32 first_row, u32 rows, bool alone) {
    return {{first_row, expert << 16 | alone << 15 | rows}};
  }
  DEVICE int expert() const { return bits.y >> 16; }
  DEVICE int first_row() const { return bits.x; }
  DEVICE int rows() const { return bits.y & 0x7fff; }
  // No other cluster of blocks reads the expert's weights.
  DEVICE bool alone() const { return bits.y >> 15 & 1; }

  // The row of the tile's i-th token. Past its end, some row that exists.
  DEVICE int row(int i) const { return first_row() + (i < rows() ? i : 0); }
};
