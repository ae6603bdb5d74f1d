// The first kernel of a layer. Its leading blocks choose experts, a warp for each token. Any others
// convert the tokens for the up GEMM, which saves that step a launch.
#include "ptx/launch.cuh"
#include "routing/choose.cuh"
#include "routing/convert.cuh"
#include "routing/sort.cuh"
// The generated Config names the policies above.
#include "config.cuh"

// A small batch is routed twice: by one block that then sorts it, and by one that works out the
// weights meanwhile. Others need the `sort` kernel.
extern "C" __global__ void __launch_bounds__(Config::kMaxThreads, 1)
    route(const __grid_constant__ RouteParams params) {
  __shared__ int counts[kMaxExperts], own_placements[1024];
  const SortParams& sort = params.sort;
  const int warp = warp_index(), warps = blockDim.x / 32, slots = params.choice.slots;
  for (int i = threadIdx.x; i < sort.local.count; i += blockDim.x) counts[i] = 0;
  __syncthreads();
  if (sort.sorts_in_route && blockIdx.x == 0 && warp < params.choice.tokens) {
    prefetch_choice(params.choice, warp);
  }
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int choosers = sort.blocks + sort.sorts_in_route;
  if (blockIdx.x >= choosers) {
    return convert_rows<Config::Source, Config::Target>(params.convert, choosers);
  }

  int* placements = sort.sorts_in_route ? own_placements : sort.placements;
  const bool weighs = !sort.sorts_in_route || blockIdx.x == 1;
  const bool places = sort.slot_weights && blockIdx.x < sort.blocks;
  const int first = sort.sorts_in_route ? 0 : blockIdx.x * sort.block_tokens;
  const int end = min(first + sort.block_tokens, params.choice.tokens);
  for (int token = first + warp + warps; token < end; token += warps) {
    prefetch_choice(params.choice, token);
  }
  for (int token = first + warp; token < end; token += warps) {
    const Choice choice = choose<Config::kExpertsPerLane>(params.choice, token, weighs);
    if (lane_index() >= slots) continue;
    const int slot = token * slots + lane_index();
    if (weighs) copy_for_caller(params.choice, slot, choice);
    if (weighs && sort.slot_weights) sort.slot_weights[slot] = choice.weight;
    if (!places) continue;
    const int expert = local_expert(sort.local, choice.id);
    sort.result_of_slot[slot] = expert == kEmptySlot ? kEmptySlot : sort.first_slot + slot;
    placements[slot] = place(counts, expert);
  }
  if (!places) return;
  __syncthreads();

  if (sort.sorts_in_route) {
    lay_out_experts(sort, counts, [&](int expert) { return ExpertRows{counts[expert]}; });
    return assign_rows(sort, params.choice.tokens, slots, counts, placements);
  }
  for (int expert = threadIdx.x; expert < sort.local.count; expert += blockDim.x) {
    sort.counts[blockIdx.x * sort.local.count + expert] = counts[expert];
  }
}
