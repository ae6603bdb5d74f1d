// What a consumer does with each tile, whichever MMA it has.
//
// The up GEMM gathers tokens, applies the activation and writes rows sorted by expert. The down
// GEMM reads those rows and writes each to its slot.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/handover.cuh"

struct Shared {
  Stages stages;
  WriterMemory writer;
  StageControl control;
};
static_assert(sizeof(Shared) <= Config::kSharedBytes);

struct TileContext {
  const GemmParams& params;
  const Work& work;
  Consumer consumer;
  Ring& ring;

  DEVICE void pass_turn() const { Turn{consumer.team()}.pass(); }
};

// `run<N>(tile, sums)` sums a tile of up to N tokens over K. Each family has one for each Path.
template <Path kPath, class Format>
struct Mainloop;

// Bit i of kWidths says that there is an MMA of 8i tokens. Zero means that none is narrower.
CONSTEXPR int narrower_width(int width) {
  do width -= 8;
  while (width > 0 && !(Config::kWidths >> width / 8 & 1));
  return width;
}

// Runs the narrowest MMA that covers the tile's tokens.
template <int N>
DEVICE void multiply(const TileContext& tile, Accumulators& sums) {
  constexpr int kNarrower = narrower_width(N);
  if constexpr (kNarrower > 0) {
    if (tile.work.tokens.rows() <= kNarrower) return multiply<kNarrower>(tile, sums);
  }
  // Each width has its own accumulators: if they shared them, ptxas would serialise the MMAs.
  float own[kBoxes][N / 2] = {};
  pin(own);
  Mainloop<Format::kPath, Format>::template run<N>(tile, own);
  pin(own);
#pragma unroll
  for (int box = 0; box < kBoxes; ++box) {
#pragma unroll
    for (int i = 0; i < kTileTokens / 2; ++i) sums[box][i] = i < N / 2 ? own[box][i] : 0;
  }
}

// A template, so that CUDA 12.6 and older wait for the family's main loops too.
template <int N = kTileTokens>
DEVICE void consume(const GemmParams& params, Ring ring, Consumer consumer, WriterMemory& memory) {
  const Turn turn{consumer.team()};
  Schedule schedule(ring.queue());
  Giver giver(params);
  if (kTeams > 1 && turn.team == 1) {
    turn.pass();
    ring.skip(stage_count(params));
    schedule.advance();
  }
  for (; !schedule.done(); schedule.advance()) {
    const Work work = schedule.work();
    Epilogue epilogue(params, work, consumer);
    Accumulators sums;
    turn.wait();
    multiply<N>({params, work, consumer, ring}, sums);
    epilogue.finish(sums, memory);
    if (kIsUp) giver.stored(work, schedule.step());
    if (kTeams > 1) {
      ring.skip(stage_count(params));
      schedule.advance();
    }
  }
  if (kIsUp) giver.hand_over();
}
