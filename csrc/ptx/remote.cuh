// Messages to other GPUs, and to the other blocks of a cluster.
#pragma once

#include "ptx/barrier.cuh"

// Whoever acquires this value, on any GPU, sees all that this thread had seen or written.
DEVICE void store_release(u64* address, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

DEVICE u64 load_acquire(const u64* address) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

// Wall-clock time, which goes on while another process has the GPU.
DEVICE i64 nanoseconds() {
  i64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// The halves of `sync_cluster`, without its fence: they publish only initialised barriers.
DEVICE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Stores to `target` as the block of that rank has it, and counts 8 bytes on its `barrier`.
DEVICE void send_to_block(u32 rank, uint2* target, uint2 value, const MemoryBarrier& barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];"
      :
      : "r"(in_block(rank, shared_address(target))), "r"(value.x), "r"(value.y),
        "r"(in_block(rank, barrier.address()))
      : "memory");
}

// The same for 16 bytes, where the receiver has not announced them: it also arrives.
DEVICE void post_to_block(u32 rank, void* target, uint4 value, const MemoryBarrier& barrier) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%5], 16;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(in_block(rank, shared_address(target))),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(in_block(rank, barrier.address()))
      : "memory");
}

// A plain wait would acquire only this block's own stores.
DEVICE void receive_from_blocks(const MemoryBarrier& barrier, u32 parity = 0) {
  asm volatile(
      "{ .reg .pred done;"
      "retry: mbarrier.try_wait.parity.acquire.cluster.shared.b64 done, [%0], %1;"
      "@!done bra retry; }" ::"r"(barrier.address()),
      "r"(parity)
      : "memory");
}
