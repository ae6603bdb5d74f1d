// Sums each token's slots, in FP32 and in slot order, so that results repeat bit for bit. A warp
// takes 32 chunks of one token, or of as many as are likely to have kInFlight results together.
#include "formats/numbers.cuh"
#include "params.cuh"
#include "ptx/global.cuh"
#include "ptx/launch.cuh"
// The generated Config names the number type.
#include "config.cuh"

constexpr int kInFlight = 8, kFewTokens = 64;

// Lane i holds the i-th term of the warp's sums. Under expert parallelism most slots are empty, so
// they are left out. A token without any keeps one, which gives zeros.
struct Terms {
  int own_row = -1, count;
  float own_weight = 1;
  u32 ends;  // a bit for each term that is the last of its token

  DEVICE Terms(const FinalizeParams& params, int token) {
    const int lane = lane_index(), slot = token * params.slots + lane;
    const bool exists = lane < min(params.warp_tokens, params.tokens - token) * params.slots;
    if (exists) own_row = __ldcg(params.result_of_slot + slot);
    if (exists && params.slot_weights) own_weight = __ldcg(params.slot_weights + slot);

    const u32 of_token = __match_any_sync(kAllLanes, lane / params.slots);
    const u32 filled = __ballot_sync(kAllLanes, own_row >= 0) & of_token;
    const bool is_end = exists && (filled ? filled : of_token) >> lane == 1;
    const u32 kept = __ballot_sync(kAllLanes, own_row >= 0 || is_end);
    const int source = __fns(kept, 0, lane + 1);
    count = __popc(kept);
    ends = __ballot_sync(kAllLanes, __shfl_sync(kAllLanes, is_end, source) && lane < count);
    own_row = __shfl_sync(kAllLanes, own_row, source);
    own_weight = __shfl_sync(kAllLanes, own_weight, source);
    if (lane >= count || own_row < 0) own_row = -1, own_weight = 0;
  }

  DEVICE i64 row(int i) const { return __shfl_sync(kAllLanes, own_row, i); }
  DEVICE float weight(int i) const { return __shfl_sync(kAllLanes, own_weight, i); }
};

// The sums of a lane's chunk. Unless it is `active`, it touches no memory.
DEVICE void sum_terms(const FinalizeParams& params, const Terms& terms, int chunk, u8* out,
                      bool active) {
  Chunk sum{};
  for (int first = 0; first < terms.count; first += kInFlight) {
    uint4 loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const i64 row = terms.row(first + i);
      loaded[i] =
          active && row >= 0 ? __ldcs(params.rows + row * params.row_chunks + chunk) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = terms.weight(first + i);
      const Chunk values = Chunk::unpack<Config::Number>(loaded[i]);
#pragma unroll
      for (int n = 0; n < 8; ++n) sum.values[n] += weight * values.values[n];
      if (!(terms.ends >> first >> i & 1)) continue;
      store_if(active, out, sum.pack<Config::Number>());
      sum = {}, out += params.out_stride;
    }
    // No one reads these lines again, so L2 need not write them back. Eight lanes share each.
    static_assert(kInFlight == 8);
    pin(sum.values);
    __syncwarp();
    const i64 row = terms.row(first + lane_index() % kInFlight);
    if (active && row >= 0 && params.row_chunks % 8 == 0) {
      discard_line(params.rows + row * params.row_chunks + chunk / 8 * 8);
    }
  }
}

// Unless told that few blocks will do, ptxas saves registers by keeping only two loads in flight.
extern "C" __global__ void __launch_bounds__(128, 8)
    finalize(const __grid_constant__ FinalizeParams params) {
  let_next_kernel_start();
  const u32 warp = blockIdx.x * 4 + warp_index(), token_warps = ceil_div(params.chunks, 32);
  const int token = warp / token_warps * params.warp_tokens;
  const int chunk = warp % token_warps * 32 + lane_index();
  const Terms terms(params, token);  // routing ended before the GEMMs let this kernel start
  u8* out = params.out + token * params.out_stride + 16 * chunk;

  // The warps of a small batch have time for a dry run, which brings the code into their caches.
#pragma unroll 1
  for (int dry_runs = kHasHopperInstructions && params.tokens <= kFewTokens; dry_runs >= 0;
       --dry_runs) {
    if (!dry_runs) wait_for_previous_kernel();
    sum_terms(params, terms, chunk, out, !dry_runs && chunk < params.chunks);
  }
}
