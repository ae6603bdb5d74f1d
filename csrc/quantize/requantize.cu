// Quantises the up GEMM's result in place, where a scale spans more features than one of its tiles
// holds. Given ready counters, it fills the multiprocessors that the last tiles leave idle.
#include "ptx/global.cuh"
#include "ptx/launch.cuh"
#include "routing/convert.cuh"
#include "routing/tile.cuh"
// The generated Config names the policies above.
#include "config.cuh"

constexpr int kWarps = 8;
constexpr int kLeastBlocks = __CUDA_ARCH__ >= 1000 ? 4 : 0;  // for Blackwell, ptxas would spill

extern "C" __global__ void __launch_bounds__(32 * kWarps, kLeastBlocks)
    requantize(const __grid_constant__ RequantizeParams params) {
  let_next_kernel_start();
  // Routing ended before the up GEMM let this start.
  const int tiles = __ldcg(params.tile_count), all = tiles * params.tile_blocks;
  const int early = max(tiles - params.late_tiles, 0) * params.tile_blocks;
  const ConvertParams& convert = params.convert;
  const int pieces = pieces_of_row<From16Bit<Bf16>, Config::Target>(convert);
  for (int i = blockIdx.x; i < all; i += gridDim.x) {
    // Backwards: L2 still has the last rows, and the down GEMM will want the first.
    const u32 part = i < early ? early - 1 - i : i;
    const TokenTile tile{__ldcg(&params.tiles[part / params.tile_blocks].bits)};
    const int place = (part % params.tile_blocks * kWarps + warp_index()) * params.warp_rows;
    if (place >= tile.rows()) continue;
    if (!params.ready_counters) wait_for_previous_kernel();
    while (params.ready_counters && load_acquire(params.ready_counters + tile.expert())) {
      __nanosleep(200);
    }
    const int first = tile.first_row() + place, rows = min(tile.rows() - place, params.warp_rows);
    const int stride = convert.source_stride;
    for (int byte = stride + 128 * lane_index(); byte < rows * stride; byte += 128 * 32) {
      prefetch_to_l2(convert.source + first * convert.source_stride + byte);
    }
    // A warp takes a row's pieces in order, so it overwrites only what it has read.
#pragma unroll 1
    for (int row = first; row < first + rows; ++row) {
      for (int piece = 0; piece < pieces; ++piece) {
        Config::Target::convert<From16Bit<Bf16>>(convert, row, piece, OneRow(convert, row));
      }
    }
  }
  // The down GEMM takes the end of this kernel for the end of both.
  if (blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
}
