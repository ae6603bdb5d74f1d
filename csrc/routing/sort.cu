// Follows `route`, block for block, when a batch is too large for one block.
#include "ptx/launch.cuh"
#include "routing/sort.cuh"

extern "C" __global__ void __launch_bounds__(kMostExperts)
    sort(const __grid_constant__ RouteParams params) {
  __shared__ int rows[kMostExperts], earlier_rows[kMostExperts];
  const SortParams& sort = params.sort;
  rows[threadIdx.x] = earlier_rows[threadIdx.x] = 0;
  __syncthreads();
  let_next_kernel_start();
  wait_for_previous_kernel();

  // As many threads as fit share each expert's column of the counts.
  const int expert = threadIdx.x % sort.local_experts, share = threadIdx.x / sort.local_experts;
  const int shares = kMostExperts / sort.local_experts;
  if (share < min(shares, sort.blocks)) {
    int all = 0, earlier = 0;
#pragma unroll 8
    for (int block = share; block < sort.blocks; block += shares) {
      const int count = sort.counts[block * sort.local_experts + expert];
      all += count;
      earlier += block < blockIdx.x ? count : 0;
    }
    atomicAdd(rows + expert, all);
    atomicAdd(earlier_rows + expert, earlier);
  }
  __syncthreads();

  const int* placements = sort.placements + blockIdx.x * sort.block_tokens * params.choice.slots;
  assign_rows(params, rows[threadIdx.x], earlier_rows[threadIdx.x], placements, rows);
}
