// Which instructions a kernel may use.
//
// A card can stand in for another, to test that one's kernels. ACTS_AS then names the other, and
// an instruction that either lacks gives way to its software twin.
#pragma once

#ifndef ACTS_AS
#define ACTS_AS __CUDA_ARCH__
#endif

// FP8 conversions came with Ada.
constexpr bool kHasAdaInstructions = __CUDA_ARCH__ >= 890 && ACTS_AS >= 890;
// Dependent launch, `stmatrix`, BF16 multiplies, and barriers that let a waiting warp sleep.
constexpr bool kHasHopperInstructions = __CUDA_ARCH__ >= 900 && ACTS_AS >= 900;
// Data-centre cards accept this MMA too, but only emulate it.
constexpr bool kHasFp8Mma = kHasAdaInstructions && (ACTS_AS == 890 || ACTS_AS / 100 == 12);
// The block-scaled MMA and the conversion to E2M1.
constexpr bool kHasFp4Instructions = __CUDA_ARCH__ / 100 == 12 && ACTS_AS / 100 == 12;
