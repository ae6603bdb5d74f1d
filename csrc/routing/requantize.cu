// Quantises the up GEMM's result where a scale spans more features than one of its tiles holds.
#include "ptx/launch.cuh"
#include "routing/convert.cuh"
// The generated Config names the policies above.
#include "config.cuh"

extern "C" __global__ void __launch_bounds__(256)
    requantize(const __grid_constant__ ConvertParams params) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  convert_rows<From16Bit<Bf16>, Config::Target>(params, 0);
}
