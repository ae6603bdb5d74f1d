// Clusters: blocks that run side by side and can reach each other's shared memory.
#pragma once

#include "ptx/types.cuh"

// Where the block of that rank has what this block has at `address`.
DEVICE u32 in_block(u32 rank, u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Every thread of the cluster must call it.
DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}
