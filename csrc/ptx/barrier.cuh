// Barriers among some of a block's threads.
#pragma once

#include "ptx/shared.cuh"

// One of the block's 16 hardware barriers. `__syncthreads` owns number 0.
template <int kThreads>
struct NamedBarrier {
  int id;

  DEVICE void sync() const { asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory"); }
  DEVICE void arrive() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
  }
};

// A barrier in shared memory. A phase ends when all arrivals and all expected bytes are in.
class Mbarrier {
 public:
  DEVICE u32 address() const { return shared_address(&state_); }

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
    // TMA and the cluster's other blocks must see it too.
    if constexpr (kHasHopperInstructions) {
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // It orders nothing for that block, so the loads that it stands for must have returned.
  DEVICE void arrive_in_block(u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(rank, address()))
                 : "memory");
  }

  DEVICE void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Arrives once all of this thread's earlier asynchronous copies have landed.
  DEVICE void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // The phase cannot end before those copies have landed. This is no arrival.
  DEVICE void wait_for_cp_async_too() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Returns once the phase of this parity has ended.
  DEVICE void wait(u32 parity) {
    if constexpr (kHasHopperInstructions) {
      asm volatile(
          "{ .reg .pred done;"
          "retry: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
          "@!done bra retry; }" ::"r"(address()),
          "r"(parity)
          : "memory");
    } else {
      while (!has_ended(parity)) __nanosleep(20);  // spinning would take the others' issue slots
    }
  }

  // The same, but it also acquires the stores of the cluster's other blocks.
  DEVICE void wait_in_cluster(u32 parity) {
    asm volatile(
        "{ .reg .pred done;"
        "retry: mbarrier.try_wait.parity.acquire.cluster.shared.b64 done, [%0], %1;"
        "@!done bra retry; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

 private:
  DEVICE bool has_ended(u32 parity) const {
    u32 done;
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared.b64 done, [%1], %2;"
        "selp.u32 %0, 1, 0, done; }"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done;
  }

  u64 state_;
};
