// The first kernel of a layer. Its leading blocks choose experts, a warp for each token; any
// further ones convert the tokens for the up GEMM, which saves that step a launch.
#include "ptx/launch.cuh"
#include "routing/choose.cuh"
#include "routing/convert.cuh"
#include "routing/sort.cuh"
// The generated Config names the policies above.
#include "config.cuh"

// A small batch is sorted by the one block that routes it. Others need the `sort` kernel.
extern "C" __global__ void __launch_bounds__(Config::kMostThreads)
    route(const __grid_constant__ RouteParams params) {
  __shared__ int counts[kMostExperts], own_placements[1024];
  const SortParams& sort = params.sort;
  for (int i = threadIdx.x; i < kMostExperts; i += blockDim.x) counts[i] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (blockIdx.x >= sort.blocks) {
    return convert_rows<Config::Source, Config::Target>(params.convert, sort.blocks);
  }

  int* placements = sort.sorts_in_route ? own_placements : sort.placements;
  const int first = blockIdx.x * sort.block_tokens;
  const int end = min(first + sort.block_tokens, params.choice.tokens);
  for (int token = first + warp_index(); token < end; token += blockDim.x / 32) {
    const Choice choice = choose<Config::kExpertsPerLane>(params.choice, token);
    if (!sort.slot_weights || lane_index() >= params.choice.slots) continue;
    const int slot = token * params.choice.slots + lane_index();
    const int expert = local_expert(sort, choice.id);
    sort.slot_weights[slot] = choice.weight;
    sort.row_of_slot[slot] = expert == kEmptySlot ? kEmptySlot : sort.first_slot + slot;
    placements[slot] = place(counts, expert);
  }
  if (!sort.slot_weights) return;
  __syncthreads();

  if (sort.sorts_in_route) return assign_rows(params, counts[threadIdx.x], 0, placements, counts);
  for (int expert = threadIdx.x; expert < sort.local_experts; expert += blockDim.x) {
    sort.counts[blockIdx.x * sort.local_experts + expert] = counts[expert];
  }
}
