// Finds the unit of each matrix's FP8 tables from its largest scale: a block for each expert's w13,
// and one for its w2. It runs beside the routing, in every call, so weights may change in place.
#include "config.cuh"
#include "formats/numbers.cuh"
#include "params.cuh"
#include "ptx/global.cuh"
#include "ptx/launch.cuh"

// As FP32's biased exponent. Magnitudes are in the order of their bits.
DEVICE int largest_exponent(const ScaleRange& range, int expert) {
  const uint4* chunks = reinterpret_cast<const uint4*>(range.scales) + i64{expert} * range.chunks;
  constexpr bool kBytes = Config::kScaleBytes == 1;
  const u32 mask = kBytes ? 0xff00ff00 : range.zero_points ? 0x7fff : 0x7fff7fff;
  u32 pair = 0;
#pragma unroll 1
  for (int first = threadIdx.x; first < range.chunks; first += Config::kInFlight * blockDim.x) {
    uint4 loaded[Config::kInFlight];
#pragma unroll
    for (int i = 0; i < Config::kInFlight; ++i) {
      const int own = first + i * blockDim.x;
      loaded[i] = load_if(own < range.chunks, chunks + own);
    }
#pragma unroll
    for (const uint4 chunk : loaded) {
      const u32 words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
      for (const u32 word : words) {
        pair = __vmaxu2(pair, word & mask);
        if (kBytes) pair = __vmaxu2(pair, word << 8 & mask);
      }
    }
  }
  const u32 bits = max(pair & 0xffff, pair >> 16);
  if (kBytes) return bits >> 8;
  return __float_as_uint(range.fp16_scales ? Fp16::unpack(bits).x : Bf16::unpack(bits).x) >> 23;
}

extern "C" __global__ void __launch_bounds__(1024, 1)
    units(const __grid_constant__ TableUnitsParams params) {
  __shared__ int by_warp[32];
  let_next_kernel_start();
  // Routing let this start after its own wait, so all that came before the layer has ended.
  const ScaleRange& range = params.matrices[blockIdx.x / params.experts];
  const int own = largest_exponent(range, blockIdx.x % params.experts);
  const int warp = warp_index(), of_warp = __reduce_max_sync(kAllLanes, own);
  if (lane_index() == 0) by_warp[warp] = of_warp;
  __syncthreads();
  if (warp > 0) return;
  const int of_lane = lane_index() < blockDim.x / 32 ? by_warp[lane_index()] : 0;
  const int exponent = __reduce_max_sync(kAllLanes, of_lane) - Config::kLog2Units;
  if (lane_index() == 0) params.units[blockIdx.x] = __int_as_float(max(exponent, 1) << 23);
  // The up GEMM waits for this kernel alone.
  if (blockIdx.x == 0) wait_for_previous_kernel();
}
