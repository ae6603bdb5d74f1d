// Finalize, all-reduce, residual, RMSNorm and quantisation. Which of them run is a run-time choice.
//
// A thread reads an element of an input before it writes that element of any output, so outputs
// may lie on inputs of their shape.
#include "comm/contribution.cuh"
#include "comm/exchange.cuh"
#include "comm/quantizers.cuh"
#include "ptx/launch.cuh"

extern "C" __global__ void __launch_bounds__(Config::kMostThreads, 1)
    allreduce(const __grid_constant__ AllReduceParams params) {
  const NormParams& io = params.norm;
  const Share share(params);
  RowNorm norm(params, share);
  Exchange exchange(params);
  const bool alone = params.exchange.ranks == 1;
  const auto term = [&](const Place& place) {
    return contribution(params.contribution, params.chunks, place);
  };

  wait_for_previous_kernel();
  if (!alone) exchange.run(share, term);
  // Any sooner, and the next kernel could take the room of blocks that a peer waits for.
  if (params.release_early) let_next_kernel_start();

  const float* scale_address = params.quantization.scale_address;
  const float given_scale = scale_address ? *scale_address : params.quantization.scale;

  share.for_each_token([&](int token) {
    share.for_each_chunk(token, [&](const Place& place) {
      // Asked for first, so that they arrive while the sum is formed.
      const Bits residual = io.residual ? load_chunk(io.residual, place.index) : Bits{};
      const Bits gamma = io.gamma ? static_cast<const Bits*>(io.gamma)[place.chunk] : Bits{};
      const Bits sum = alone ? term(place) : exchange.result(place);
      const Bits added = Bits::round(sum.widen() + residual.widen());
      if (place.real && io.sum_out) store_chunk(io.sum_out, place.index, sum);
      if (place.real && io.residual_out) store_chunk(io.residual_out, place.index, added);
      if (io.gamma) norm.keep(place, added.widen(), gamma.widen());
    });
    if (!io.gamma) return;

    norm.reduce();
    share.for_each_chunk(token, [&](const Place& place) {
      if (!place.real) return;
      const Bits normalized = norm.normalized(place);
      if (io.norm_out) store_chunk(io.norm_out, place.index, normalized);
      quantize(params, norm, place, normalized.widen(), given_scale);
    });
    __syncthreads();  // before the next token overwrites this one
  });
}
