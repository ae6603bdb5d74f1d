// Asynchronous copies from global to shared memory.
#pragma once

#include "ptx/barrier.cuh"

// Does nothing unless `enabled`, and writes zeros without reading if `blank`. As predicates, those
// choices cost no branch.
DEVICE void cp_async_16(u32 destination, const void* source, bool enabled, bool blank) {
  asm volatile(
      "{ .reg .pred enabled, blank; setp.ne.b32 enabled, %2, 0; setp.ne.b32 blank, %3, 0;"
      "@enabled cp.async.cg.shared.global [%0], [%1], 16, blank; }" ::"r"(destination),
      "l"(source), "r"(int(enabled)), "r"(int(blank))
      : "memory");
}

// For a long row that later copies go on with: L2 fetches two lines at a time. There is no eviction
// policy, since ptxas 13.0 makes an illegal instruction of it.
DEVICE void cp_async_16_streaming(u32 destination, const void* source, bool blank) {
  asm volatile(
      "{ .reg .pred blank; setp.ne.b32 blank, %2, 0;"
      "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, blank; }" ::"r"(destination),
      "l"(source), "r"(int(blank))
      : "memory");
}

DEVICE void cp_async_8(u32 destination, const void* source, bool blank) {
  asm volatile(
      "{ .reg .pred blank; setp.ne.b32 blank, %2, 0;"
      "cp.async.ca.shared.global [%0], [%1], 8, blank; }" ::"r"(destination),
      "l"(source), "r"(int(blank))
      : "memory");
}

DEVICE void cp_async_4(u32 destination, const void* source, bool enabled) {
  asm volatile(
      "{ .reg .pred enabled; setp.ne.b32 enabled, %2, 0;"
      "@enabled cp.async.ca.shared.global [%0], [%1], 4; }" ::"r"(destination),
      "l"(source), "r"(int(enabled))
      : "memory");
}

// Copies the first 0 to 4 bytes of a word, and fills the rest with zeros.
DEVICE void cp_async_4_zfill(u32 destination, const void* source, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(destination), "l"(source),
               "r"(bytes)
               : "memory");
}

DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// TMA reaches memory by a path of its own. This orders ordinary writes before its reads.
DEVICE void fence_proxy_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// An L2 policy. Data that is read once should not push out what will be read again.
DEVICE u64 cache_policy(bool read_once) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return read_once ? first : normal;
}

// TMA's plain copy. Both addresses and the size are multiples of 16.
DEVICE void cp_async_bulk(u32 destination, const void* source, int bytes, const Mbarrier& landed,
                          u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(landed.address()), "l"(policy)
      : "memory");
}

// The driver's description of a five-dimensional tensor and of the box that TMA copies from it.
struct alignas(64) TensorMap {
  u8 opaque[128];

  DEVICE void prefetch_map() const {
    asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory");
  }

  DEVICE void prefetch_box(const int (&at)[5]) const {
    asm volatile(
        "cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(this),
        "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
        : "memory");
  }

  // Delivers the box to each of a cluster's kBlocks, and its bytes to each one's barrier. What lies
  // outside the tensor arrives as zeros, and counts too.
  template <int kBlocks>
  DEVICE void load_box(u32 destination, const int (&at)[5], const Mbarrier& landed,
                       u64 policy) const {
#define LOAD_BOX(multicast, mask)                                                               \
  asm volatile(                                                                                 \
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes" multicast   \
      ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %6}], [%7], " mask "%9;" ::"r"(destination), \
      "l"(this), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),                    \
      "r"(landed.address()), "h"(u16((1 << kBlocks) - 1)), "l"(policy)                          \
      : "memory")
    if constexpr (kBlocks == 1) {
      LOAD_BOX("", "");
    } else {
      LOAD_BOX(".multicast::cluster", "%8, ");
    }
#undef LOAD_BOX
  }
};
