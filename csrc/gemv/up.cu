// The first of a few tokens' two kernels: routing, and the up projection as GEMVs. Of each token's
// blocks, the first publishes its slots, the next take any shared expert, and the rest take a few
// tiles of one slot each. Those route the token themselves, as far as their own slot:
//
//   warps      first                  then
//   the first  chooses the expert     all load weights and multiply, each its part of a tile
//   the rest   stage the token
#include "gemv/dot.cuh"
#include "routing/choose.cuh"
#include "routing/local_experts.cuh"
// The generated Config names the policies above.
#include "config.cuh"

// The down kernel starts only once every block has let it, and so finds the slots.
DEVICE void publish_slots(const FewTokensParams& params, int token) {
  wait_for_previous_kernel();
  const Choice choice = choose<Config::kExpertsPerLane>(params.choice, token, true);
  if (lane_index() < params.choice.slots) {
    const int slot = token * params.choice.slots + lane_index();
    const int expert = local_expert(params.local, choice.id);
    params.slots[slot] = {expert, choice.weight};
    copy_for_caller(params.choice, slot, choice);
    if (params.row_of_slot) {
      params.row_of_slot[slot] = expert == kEmptySlot ? kEmptySlot : params.first_slot + slot;
    }
  }
  fence_gpu();
  __syncwarp();
  let_next_kernel_start();
}

// `route()` gives the first warp the expert, and what its input is multiplied by.
template <class Gemv, class Route>
DEVICE void project(const FewTokensParams& params, const GemvParams& own, int block, int token,
                    int row, bool waits, Route route) {
  extern __shared__ __align__(16) u8 staged[];
  __shared__ float2 partial_sums[Config::kMaxWarps][8];
  __shared__ Slot chosen;
  const int warp = warp_index(), warps = blockDim.x / 32, lane = lane_index();
  const int parts = own.parts, tiles = warps / parts, features = own.weights.features;
  const int part = warp % parts;
  const StagedInput<Gemv> input(own, staged, 0, ceil_div(own.weights.row_bytes, kStepBytes));
  Dot<Gemv> dot(own, block * tiles + warp / parts, part);
  u16* results = own.output + row * features;
  if (warp == 0) input.clear_last_step();
  __syncthreads();
  if (waits) wait_for_previous_kernel();

  if (warp == 0) {
    const Slot slot = route();
    if (lane == 0) chosen = slot;
  } else {
    const int feature = block * tiles * Gemv::kTileFeatures + threadIdx.x - 32;
    // Only from Hopper on can the down kernel start before this one has ended.
    const bool marks = kHasHopperInstructions && threadIdx.x - 32 < tiles * Gemv::kTileFeatures;
    if (marks && feature < features) results[feature] = kUnwritten;
    input.stage(token, warps - 1 - warp, warps - 1);
    if (warp == 1) input.stage_scales(token);
    if (marks) fence_gpu();
  }
  __syncthreads();
  const Slot slot = chosen;
  if (slot.expert == kEmptySlot) return;

  // The down kernel should ask for its first weights as this one asks for its last.
  const auto lead = [&](int steps_left) {
    if (steps_left <= params.lead_steps) let_next_kernel_start();
  };
  lead(own.part_steps);
  dot.start_loading(slot.expert);
  const float factor = slot.weight * (own.row_scales ? __ldcg(own.row_scales + token) : 1);
  float2 sums = dot.multiply(input, factor, lead);
  if (lane % 4 == 0) partial_sums[warp][lane / 4] = sums;
  __syncthreads();
  if (part > 0) return;
#pragma unroll 4
  for (int i = 1; i < parts; ++i) {
    const float2 other = partial_sums[warp + i][lane / 4];
    sums.x += other.x, sums.y += other.y;
  }

  using Activation = typename Gemv::Activation;
  const ActivationParams shape = dot.terms().activation(own.epilogue);
  const float output_factor = dot.terms().output_factor();
  const auto store = [&](int lower, float value) {
    if (lane % 4 > 0 || dot.feature(lower) >= features) return;
    store_relaxed(results + dot.feature(lower), Gemv::Number::pack(value * output_factor, 0));
  };
  if constexpr (Gemv::kGated) {
    clamp_gated<Activation>(sums.x, sums.y, shape.limit);
    store(0, Activation::apply(sums.x, sums.y, shape));
  } else {
    store(0, Activation::apply(sums.x, shape)), store(1, Activation::apply(sums.y, shape));
  }
}

extern "C" __global__ void __maxnreg__(Config::kRegisters)
    up(const __grid_constant__ FewTokensParams params) {
  const int token = blockIdx.y;
  if (blockIdx.x == 0) {
    if (threadIdx.x < 32) publish_slots(params, token);
    return;
  }
  if constexpr (kExists<Config::Shared>) {
    // It needs no routing, so it runs beside the router's kernel.
    if (blockIdx.x <= params.shared.blocks) {
      return project<Config::Shared>(params, params.shared, blockIdx.x - 1, token, token, false,
                                     [] { return Slot{0, 1}; });
    }
  }
  const u32 index = blockIdx.x - 1 - params.shared.blocks, slot = index / params.routed.blocks;
  if (threadIdx.x < 32) prefetch_choice(params.choice, token);
  const auto route = [&] {
    const Choice choice =
        choose<Config::kExpertsPerLane>(params.choice, token, params.scales_on_input, slot + 1);
    const float weight = params.scales_on_input ? __shfl_sync(kAllLanes, choice.weight, slot) : 1;
    return Slot{local_expert(params.local, __shfl_sync(kAllLanes, choice.id, slot)), weight};
  };
  project<Config::Routed>(params, params.routed, index % params.routed.blocks, token,
                          token * params.choice.slots + slot, true, route);
}
