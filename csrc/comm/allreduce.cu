// Finalize, all-reduce, residual, RMSNorm and quantisation. Which of them run is a run-time choice.
//
// A thread reads an element of an input before it writes that element of any output, so outputs
// may lie on inputs of their shape.
#include "comm/contribution.cuh"
#include "comm/exchange.cuh"
#include "comm/quantizers.cuh"
#include "ptx/launch.cuh"

// The steps after the sum, which `sum_at` gives for each Place of the token.
template <class Sum>
DEVICE void finish_token(const AllReduceParams& params, const Share& share, RowNorm& norm,
                         u32 token, const Sum& sum_at) {
  const NormParams& io = params.norm;
  share.for_each_chunk(token, [&](const Place& place) {
    // Asked for first, so that they arrive while the sum is formed.
    const Bits residual = load_chunk(io.residual, place.index);
    const Bits gamma = io.gamma ? static_cast<const Bits*>(io.gamma)[place.chunk] : Bits{};
    const Bits sum = sum_at(place);
    const Bits added = Bits::round(sum.widen() + residual.widen());
    if (io.gamma) norm.keep(place, added.widen(), gamma.widen());
    if (place.real && io.sum_out) store_chunk(io.sum_out, place.index, sum);
    if (place.real && io.residual_out) store_chunk(io.residual_out, place.index, added);
  });
  if (!io.gamma) return;

  norm.reduce();
  if (io.norm_out) {
    share.for_each_chunk(token, [&](const Place& place) {
      if (place.real) store_chunk(io.norm_out, place.index, norm.normalized(place));
    });
  }
  if (params.quantization.codes) {
    const float* address = params.quantization.scale_address;
    const float given_scale = address ? *address : params.quantization.scale;
    share.for_each_chunk(token, [&](const Place& place) {
      if (place.real) quantize(params, norm, place, given_scale);
    });
  }
}

extern "C" __global__ void __launch_bounds__(Config::kMostThreads, 1)
    allreduce(const __grid_constant__ AllReduceParams params) {
  const Share share(params);
  wait_for_previous_kernel();
  if constexpr (Config::kHasPeers) {
    Exchange exchange(params);
    RowNorm norm(params, share);
    exchange.run(share, [&](u32 token) { return Contribution(params, token); });
    // Any sooner, and the next kernel could take the room of blocks that a peer waits for.
    if (params.release_early) let_next_kernel_start();
    share.for_each_token([&](u32 token) {
      finish_token(params, share, norm, token, exchange);
      __syncthreads();  // before the next token overwrites this one in shared memory
    });
  } else {
    if (params.release_early) let_next_kernel_start();
    const Contribution term(params, share.first_token());  // first, since it starts loads
    RowNorm norm(params, share);
    finish_token(params, share, norm, share.first_token(), term);
  }
}
