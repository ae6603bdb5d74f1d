// The second of a few tokens' two kernels: the down projection as GEMVs, and the sum. A block has
// one tile of one token's result. A warp takes one part of one slot at a time, or of the shared
// expert, and stages its own input. So the only barrier is that before the sum.
#include "gemv/dot.cuh"
#include "routing/local_experts.cuh"
// The generated Config names the policies above.
#include "config.cuh"

using Number = Config::Routed::Number;
using PartialSums = float[kTileRows];
constexpr int kSlotsAtOnce = 8;  // nothing else can hide the latency of the final sum's reads

template <class Gemv>
DEVICE void project(const FewTokensParams& params, const GemvParams& own, int expert, int row,
                    int part, PartialSums& result) {
  extern __shared__ __align__(16) u8 staged[];
  float2 sums = {};
  if (expert != kEmptySlot) {
    Dot<Gemv> dot(own, blockIdx.x, part);
    dot.start_loading(expert);
    const StagedInput<Gemv> input(own, staged + warp_index() * params.staged_bytes,
                                  dot.first_step(), dot.end_step());
    __syncwarp();
    input.clear_last_step();
    __syncwarp();
    input.stage(row, 0, 1);
    __syncwarp();
    if (own.part_steps <= params.lead_steps) let_next_kernel_start();
    sums = dot.multiply(input, 1, [](int) {});
  }
  if (lane_index() % 4 == 0)
    result[lane_index() / 4] = sums.x, result[8 + lane_index() / 4] = sums.y;
}

// A slot's result is rounded before it is weighed, as it is by the grouped GEMM.
DEVICE float rounded_sum(const PartialSums* parts, int count) {
  float sum = parts[0][threadIdx.x];
#pragma unroll
  for (int part = 1; part < Config::kMaxParts; ++part)
    sum += part < count ? parts[part][threadIdx.x] : 0;
  return Number::unpack(Number::pack(sum, 0)).x;
}

extern "C" __global__ void __maxnreg__(Config::kRegisters)
    down(const __grid_constant__ FewTokensParams params) {
  __shared__ PartialSums routed_sums[32 + Config::kMaxParts], shared_sums[Config::kMaxParts];
  __shared__ float weights[32];
  const int token = blockIdx.y, slots = params.choice.slots, warp = warp_index();
  const int parts = params.routed.parts;

  if (warp < params.routed_warps) {
#pragma unroll 1
    for (u32 task = warp; task < slots * parts; task += params.routed_warps) {
      const int index = task / parts, row = token * slots + index;
      const Slot slot =
          __builtin_bit_cast(Slot, __ldcg(reinterpret_cast<const uint2*>(params.slots + row)));
      if (task % parts + lane_index() == 0)
        weights[index] = slot.expert == kEmptySlot ? 0 : params.scales_on_input ? 1 : slot.weight;
      project<Config::Routed>(params, params.routed, slot.expert, row, task % parts,
                              routed_sums[task]);
      if (Config::kOneRound) break;  // the loop would cost registers
    }
  } else if constexpr (kExists<Config::Shared>) {
    const int part = warp - params.routed_warps;
    project<Config::Shared>(params, params.shared, 0, token, part, shared_sums[part]);
  }
  const bool is_gated = kExists<Config::Shared> && params.shared_gates;
  const float gate = is_gated ? sigmoid(__ldcg(params.shared_gates + token)) : 1;
  __syncthreads();
  // Unless little was left to do, the next kernel's blocks would have piled up unevenly.
  let_next_kernel_start();

  const int feature = blockIdx.x * kTileRows + threadIdx.x;
  const auto store = [&](int row, float value) {
    reinterpret_cast<u16*>(params.out + row * params.out_stride)[feature] = Number::pack(value, 0);
  };
  if (threadIdx.x < kTileRows && feature < params.routed.weights.features) {
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < slots; first += kSlotsAtOnce) {
      float values[kSlotsAtOnce], factors[kSlotsAtOnce];
#pragma unroll
      for (int i = 0; i < kSlotsAtOnce; ++i) {
        const int slot = min(first + i, slots - 1);
        values[i] = rounded_sum(routed_sums + slot * parts, parts), factors[i] = weights[slot];
      }
#pragma unroll
      for (int i = 0; i < kSlotsAtOnce; ++i) {
        if (first + i < slots) sum += factors[i] * values[i];
      }
    }
#pragma unroll 1
    for (int slot = 0; slot < slots && params.row_of_slot; ++slot) {
      store(token * slots + slot, rounded_sum(routed_sums + slot * parts, parts));
    }
    if constexpr (kExists<Config::Shared>) {
      const float2 both =
          Number::unpack(Number::pack(sum, gate * rounded_sum(shared_sums, params.shared.parts)));
      sum = both.x + both.y;
    }
    if (!params.row_of_slot) store(token, sum);
  }
  // Later kernels take the end of this one for the end of both.
  if (blockIdx.x == 0) wait_for_previous_kernel();
}
