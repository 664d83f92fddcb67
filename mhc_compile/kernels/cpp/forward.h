// The fused forward: a write, if there is a branch, then the next read.
//
//   X'ᵢ = Σⱼ resᵢⱼ·Xⱼ + postᵢ·y        raw = weight·vec(X')
//   pre, gates = coefficients(raw, mean(X'²))        u = Σᵢ preᵢ·X'ᵢ
//
// A single-pass read takes its pre from the gates of the write instead. A norm follows norm.h.
// With RECTIFIES, max(Xⱼ, 0) stands in for Xⱼ.
// With a blend, factor·Xⱼ + shift stands in for Xⱼ, which moves C more values a token.
// Shapes: X and X' [T, N, C]; y, shift and u [T, C]; gates [T, GATES]; weight [ROWS, N·C];
// statistics [T, ROWS + 1]. Without rows, all tokens have the same coefficients, and the statistics are pre.
// A thread owns a run of tokens and takes TILE of them at a time through all stages, so each value of X, y, X'
// and u crosses the memory bus once: (2N + 2)·C a token. Sums are float32, and X' is rounded before it is read.
#pragma once

#include "coefficients.h"
#include "free_rows.h"
#include "norm.h"
#include "streams.h"

// In the order that __init__.py packs them.
struct ForwardCall {
  GateCode code;
  Norm norm;
  Streams streams;
  Write own;
  Mixer mixer;
  Stream* written;
  void* read;
  float *next_gates, *statistics;
  int64_t threads;
};

class Forward {
 public:
  Forward(const ForwardCall& call, Scratch& scratch)
      : call(call), width(call.streams.width), tile(scratch, lesser(TILE, call.streams.tokens), width) {
    projection = scratch.take<Vec>(TILE * FREE_ROWS);
    packed = scratch.take<float>(keeps_packed ? FREE_ROWS * N * tile.stream_stride : GROUP * CHUNK);
    row = scratch.take<float>(tile.stream_stride);
    gates = scratch.take<Vec>(call.code.gates);
    gate_scratch = scratch.take<Vec>(call.code.forward_scratch);
  }

  void run(Range tokens) {
    deferred = call.written && call.streams.pass_caches_by(call.written);
    if (!ROWS) return run_without_rows(tokens);
    for (int64_t first = tokens.begin; first < tokens.end; first += TILE) {
      int count = lesser(TILE, tokens.end - first);
      Range next = {first + count, lesser(first + count + TILE, tokens.end)};
      Prefetcher ahead;
      ahead.add(call.own.gates, GATES, next);
      ahead.add(call.streams.data, call.streams.token_stride(), next);
      ahead.add(call.own.branch, width, next);
      ahead.add(call.own.shift, width, next);

      for (int t = 0; t < count; t++) write_token(first + t, t);
      if (call.streams.tokens == 1) project_alone();
      else project(first, count, first == tokens.begin, ahead);
      for (int t = 0; t < count; t += LANES) find_coefficients(first + t, t, lesser(LANES, count - t));
      for (int t = 0; t < count; t++) read_token(first + t, t);
    }
    finish_uncached_stores();
  }

 private:
  static constexpr int TOKENS = 4, LONE_GROUP = 8, CHUNK = 512;
  static constexpr int GROUPS = greater(divide_up(FREE_ROWS, REGISTERS == 32 ? 6 : 3), 1);
  static constexpr int GROUP = greater(divide_up(FREE_ROWS, GROUPS), 1);

  const ForwardCall& call;
  int64_t width;
  Tile tile;
  Vec* projection;  // [TILE, FREE_ROWS], not yet summed over lanes
  float* packed;    // the weight in the order of its use, from the thread's first tile on
  float* row;       // one token's read, for its norm
  bool keeps_packed = call.streams.tokens > TILE;  // a lone tile needs only the part in use
  bool deferred = false;  // X' leaves for memory during the projection, whose arithmetic hides that
  float mean_square[TILE], pre[TILE][N];
  Vec *gates, *gate_scratch;

  void run_without_rows(Range tokens) {
    Vec own_pre[N];
    call.code.forward(nullptr, nullptr, call.mixer.bias, call.mixer.scale, own_pre, gates, gate_scratch);
    from_lanes(pre[0], own_pre, N, N, 1);
    for (int64_t token = tokens.begin; token < tokens.end; token++) {
      write_token(token, 0);
      for (int i = 0; deferred && i < N; i++)
        Outflow{call.written + (token * N + i) * width, tile.token(0) + i * tile.stream_stride}.finish(width);
      read_token(token, 0);
      from_lanes(call.next_gates + token * call.code.gates, gates, call.code.gates, 0, 1);
      memcpy(call.statistics + token * N, pre[0], sizeof pre[0]);
    }
    finish_uncached_stores();
  }

  NOINLINE void write_token(int64_t token, int t) {
    const Streams& streams = call.streams;
    float* kept = tile.token(t);
    int64_t kept_stride = tile.stream_stride, width = this->width;
    Vec squares[N] = {};
    auto keep = [&](int i, int64_t column, auto, Vec x) INLINE_LAMBDA {
      x = rounded(x, Stream{});
      store(kept + i * kept_stride + column, x);
      if (ROWS) squares[i] += x * x;
    };
    if (call.own.branch) {
      TokenWrite own(call.own, token, width);
      Stream* written = call.written + token * N * width;
      auto put = [&](int i, int64_t column, auto step, Vec x) INLINE_LAMBDA {
        keep(i, column, step, x);
        step.put(written + i * width + column, x);
      };
      if (deferred) write<MIXES>(streams.token(token), streams.stream_stride, own.writes(), width, keep);
      else write<MIXES>(streams.token(token), streams.stream_stride, own.writes(), width, put);
    } else {
      write<false>(streams.token(token), streams.stream_stride, {}, width, keep);
    }
    UNROLL for (int i = 1; i < N; i++) squares[0] += squares[i];
    mean_square[t] = sum(squares[0]) / (N * width);
  }

  // The free rows from `row` on, under these columns of the weight, a vector of each in turn.
  template <int COUNT>
  NOINLINE void pack(float* out, int row, const float* weight, int64_t columns) {
    along<1>(columns, false, [&](int64_t column, auto step) INLINE_LAMBDA {
      UNROLL for (int k = 0; k < COUNT; k++)
        store(out + column * COUNT + k * LANES, free_weight(weight + column, N * width, row + k, step));
    });
  }

  // The same sums as `project` makes, for a call whose one token would not repay the packing.
  NOINLINE void project_alone() {
    memset(projection, 0, FREE_ROWS * sizeof(Vec));
    for (int i = 0; i < N; i++)
      for (int64_t start = 0; start < width; start += CHUNK) {
        const float* kept = tile.token(0) + i * tile.stream_stride + start;
        const float* weight = call.mixer.weight + i * width + start;
        in_groups<FREE_ROWS, LONE_GROUP>([&](int row, auto rows) INLINE_LAMBDA {
          constexpr int COUNT = decltype(rows)::VALUE;
          Vec dots[COUNT] = {};
          along<1>(lesser(CHUNK, width - start), false, [&](int64_t column, auto step) INLINE_LAMBDA {
            UNROLL for (int k = 0; k < COUNT; k++)
              dots[k] += load(kept + column) * free_weight(weight + column, N * width, row + k, step);
          });
          UNROLL for (int k = 0; k < COUNT; k++) projection[row + k] += dots[k];
        });
      }
  }

  // A chunk of a few rows stays in the first-level cache while the tile's tokens pass by it.
  NOINLINE void project(int64_t first, int count, bool packs, Prefetcher& ahead) {
    int grouped = count - count % TOKENS;
    float* weight = packed;
    memset(projection, 0, count * FREE_ROWS * sizeof(Vec));
    ahead.spread_over(N * divide_up(width, LANES) * (TILE / TOKENS) * GROUPS);
    for (int i = 0; i < N; i++)
      for (int64_t column = 0; column < width; column += CHUNK) {
        int64_t chunk = lesser(CHUNK, width - column), padded = round_up(chunk, LANES);
        auto kept = [&](int t) { return tile.token(t) + i * tile.stream_stride + column; };
        auto outflow = [&](int t) { return Outflow{call.written + ((first + t) * N + i) * width + column, kept(t)}; };
        in_groups<FREE_ROWS, GROUP>([&](int row, auto rows) INLINE_LAMBDA {
          constexpr int COUNT = decltype(rows)::VALUE;
          auto add = [&](int t, auto tokens, auto... beside) INLINE_LAMBDA {
            add_dots<decltype(tokens)::VALUE, COUNT, COUNT>(projection + t * FREE_ROWS + row, FREE_ROWS, kept(t),
                                                            tile.token_stride, weight, LANES, padded, beside...);
          };
          if (packs) pack<COUNT>(weight, row, call.mixer.weight + i * width + column, chunk);
          for (int t = 0, turn = row / GROUP; t < grouped; t += TOKENS) {
            Trickle trickle = ahead.take(padded / LANES);
            if (HAS_UNCACHED_STORES && deferred && turn < TOKENS) add(t, Count<TOKENS>{}, trickle, outflow(t + turn));
            else add(t, Count<TOKENS>{}, trickle);
          }
          for (int t = grouped; t < count; t++) add(t, Count<1>{});
          if (keeps_packed) weight += COUNT * padded;
        });
        for (int t = 0; deferred && t < count; t++)
          if (t >= grouped || t % TOKENS >= GROUPS) outflow(t).finish(chunk);
      }
  }

  NOINLINE void find_coefficients(int64_t token, int t, int count) {
    float* statistics = call.statistics + token * STATISTICS;
    for (int k = 0; k < count; k++) {
      memset(statistics + k * STATISTICS, 0, ROWS * sizeof(float));
      UNROLL for (int row = 0; row < FREE_ROWS; row++)
        statistics[k * STATISTICS + free_row(row)] = sum(projection[(t + k) * FREE_ROWS + row]);
      statistics[k * STATISTICS + ROWS] = mean_square[t + k];
    }
    Vec lanes[STATISTICS], own_pre[N];
    to_lanes(lanes, statistics, STATISTICS, STATISTICS, count);
    call.code.forward(lanes, lanes + ROWS, call.mixer.bias, call.mixer.scale, own_pre, gates, gate_scratch);
    from_lanes(call.next_gates + token * call.code.gates, gates, call.code.gates, call.code.gates, count);
    from_lanes(pre[t], own_pre, N, N, count);
  }

  NOINLINE void read_token(int64_t token, int t) {
    const float* streams = tile.token(t);
    int64_t stride = tile.stream_stride;
    if constexpr (SINGLE_PASS) given_pre(pre[t], call.own.gates, token);
    if (const Norm& norm = call.norm; norm.kind)
      return norm.forward(call.mixer, call.read, token, row, norm.centre(row, streams, stride, pre[t], width), width);
    Stream* read = (Stream*)call.read + token * width;
    bool uncached = call.streams.pass_caches_by((Stream*)call.read);
    Vec factors[N];
    UNROLL for (int i = 0; i < N; i++) factors[i] = splat(pre[t][i]);
    along<1>(width, uncached, [&](int64_t column, auto step) INLINE_LAMBDA {
      Vec u = {};
      UNROLL for (int i = 0; i < N; i++) u += factors[i] * load(streams + i * stride + column);
      step.put(read + column, u);
    });
  }
};

inline bool forward(const ForwardCall& call) {
  int parts = call.streams.parts(call.threads);
  Scratch scratch;
  Forward* workers;
  if (!scratch.allocate(workers, parts, call)) return false;
  prefer_huge_pages(call.written, call.streams.bytes());
  prefer_huge_pages(call.read, call.streams.tokens * call.streams.width * call.norm.itemsize());
  in_parallel(parts, [&](int part) { workers[part].run(share_of(call.streams.tokens, part, parts)); });
  return true;
}
