// Programmatic dependent launch: a kernel may start while the one before it still runs.
//
// What the previous kernel wrote must be read after the wait, unless a counter hands it over. Never
// read it through `__restrict__` or `__ldg`: the compiler moves such loads above the wait.
#pragma once

#include "ptx/types.cuh"

// Returns once the previous kernel has ended and its writes are visible.
DEVICE void wait_for_previous_kernel() {
  if constexpr (kHasHopperInstructions) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Lets the next kernel start early. It publishes nothing.
DEVICE void let_next_kernel_start() {
  if constexpr (kHasHopperInstructions) {
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  }
}
