// Streams in memory, and the loops over them that the forward and the backward share. All sums are float32.
#pragma once

#include "rule.h"
#include "runtime.h"

// Vectors in one step of a loop that holds a value for every stream in registers.
constexpr int STEP = 4 * N <= REGISTERS ? 2 : 1;

// Unrolls the outer of two loops over streams, where the code stays small.
#if MHC_STREAMS <= 4
#define UNROLL_STREAMS UNROLL
#else
#define UNROLL_STREAMS
#endif

// Input streams [tokens, N, width]. With a stream stride of 0 a token's N streams are one row.
struct Streams {
  const Stream* data;
  int64_t stream_stride, tokens, width;

  int64_t token_stride() const { return stream_stride ? N * width : width; }
  const Stream* token(int64_t t) const { return data + t * token_stride(); }
  int64_t bytes() const { return tokens * N * width * sizeof(Stream); }

  // Whether to write `output` past the caches: the streams are too large to stay there, and its rows are whole lines.
  template <class T>
  bool pass_caches_by(const T* output) const {
    return HAS_UNCACHED_STORES && bytes() >= 4 << 20 && width * sizeof(T) % LINE == 0 && (int64_t)output % LINE == 0;
  }

  // Parts to split the tokens into: no more than threads, and each worth waking a thread for.
  int parts(int64_t threads) const {
    constexpr int64_t LEAST_PRODUCTS = 1 << 18;
    return greater(1, lesser(lesser(threads, tokens / 4), tokens * N * width * greater(ROWS, 8) / LEAST_PRODUCTS));
  }
};

// A tile's streams in float32 scratch. Each stream is padded with zeros to whole vectors, and tokens lie
// an odd number of lines apart, so that a column of the tile spreads over the cache's sets.
struct Tile {
  float* data;
  int64_t stream_stride, token_stride;

  Tile() = default;
  Tile(Scratch& scratch, int64_t tokens, int64_t width, int64_t column_multiple = LANES) {
    constexpr int64_t FLOATS = LINE / sizeof(float);
    stream_stride = round_up(width, LANES);
    token_stride = (divide_up(round_up(N * stream_stride, column_multiple), FLOATS) | 1) * FLOATS;
    data = scratch.take<float>(tokens * token_stride);
  }
  float* token(int64_t t) const { return data + t * token_stride; }
};

// Sends a row of a tile to memory, past the caches, a vector at a time. The row is whole lines.
struct Outflow {
  Stream* to;
  const float* from;
  INLINE void step() {
    store_uncached(to, load(from));
    to += LANES, from += LANES;
  }
  void finish(int64_t values) {
    for (int64_t done = 0; done < values; done += LANES) step();
  }
};

// A write to all tokens. Without a blend, `factor` and `shift` are null.
struct Write {
  const Branch* branch;
  const float *gates, *factor;
  const Stream* shift;
};

// One or more writes to one token:
// X'ᵢ = factor·Σⱼ res[i, j]·Xⱼ + Σₖ shares[k, i]·shifts[k] + Σₖ posts[k, i]·branches[k].
struct Writes {
  const float *res, *posts;
  const Branch* const* branches;
  int64_t count;
  const float* shares = nullptr;
  const Stream* const* shifts = nullptr;
  int64_t blends = 0;
  float factor = 1;
};

// The weights of a single-pass read: those among the gates of its write, or without one the streams' mean.
INLINE void given_pre(float* pre, const float* gates, int64_t token) {
  for (int i = 0; i < N; i++) pre[i] = gates ? gates[token * GATES + FIRST_PRE + i] : 1.0f / N;
}

// A write to one token. Each stream's share of the shift is the sum of its row of res.
struct TokenWrite {
  const Branch* branch;
  const float* gates;
  const Stream* shift = nullptr;
  float factor = 1, shares[N];

  TokenWrite(const Write& all, int64_t token, int64_t width, int64_t column = 0)
      : branch(all.branch + token * width + column), gates(all.gates + token * GATES) {
    if (!all.shift) return;
    shift = all.shift + token * width + column;
    factor = *all.factor;
    for (int i = 0; i < N; i++) shares[i] = row_sum(i);
  }
  float row_sum(int i) const {
    float total = MIXES ? 0 : 1;
    for (int j = 0; MIXES && j < N; j++) total += gates[N + i * N + j];
    return total;
  }
  Writes writes() const { return {gates + N, gates, &branch, 1, shares, &shift, shift != nullptr, factor}; }
};

// The streams as a write takes them. A NaN stays one.
INLINE Vec rectified(Vec x) { return RECTIFIES ? where(x < 0.0f, Vec{}, x) : x; }

template <bool MATRIX, bool BLENDS, class T, class Sink>
INLINE void write_columns(const T* streams, int64_t stride, Writes writes, int64_t width, Sink sink) {
  along<STEP>(width, false, [&](int64_t column, auto step) INLINE_LAMBDA {
    constexpr int U = decltype(step)::VECTORS;
    Vec out[N][U] = {};
    auto add = [&](const auto* row, const float* factors, int factor_stride, bool is_stream = false) INLINE_LAMBDA {
      Vec in[U];
      UNROLL for (int u = 0; u < U; u++) in[u] = step.get(row + column + u * LANES);
      UNROLL for (int u = 0; u < U; u++) in[u] = is_stream ? rectified(in[u]) : in[u];
      UNROLL for (int i = 0; i < N; i++) {
        UNROLL for (int u = 0; u < U; u++) out[i][u] += factors[i * factor_stride] * in[u];
      }
    };
    if constexpr (MATRIX) {
      UNROLL_STREAMS for (int j = 0; j < N; j++) add(streams + j * stride, writes.res + j, N, true);
    } else {
      UNROLL for (int i = 0; i < N; i++) {
        UNROLL for (int u = 0; u < U; u++) out[i][u] = rectified(step.get(streams + i * stride + column + u * LANES));
      }
    }
    if constexpr (BLENDS) {
      // Adding zero leaves the compiler one way to fuse the products, so that a replay rounds as the forward did.
      UNROLL for (int i = 0; i < N; i++) {
        UNROLL for (int u = 0; u < U; u++) out[i][u] = Vec{} + writes.factor * out[i][u];
      }
      for (int64_t k = 0; k < writes.blends; k++) add(writes.shifts[k], writes.shares + k * N, 1);
    }
    for (int64_t k = 0; k < writes.count; k++) add(writes.branches[k], writes.posts + k * N, 1);
    UNROLL for (int i = 0; i < N; i++) {
      UNROLL for (int u = 0; u < U; u++) sink(i, column + u * LANES, step, out[i][u]);
    }
  });
}

// Hands each vector of X', not yet rounded to the streams' dtype, to sink(i, column, step, value). Without MATRIX,
// res is the identity. A column is read in full before it is handed on, so the sink may overwrite X.
template <bool MATRIX, class T, class Sink>
INLINE void write(const T* streams, int64_t stride, Writes writes, int64_t width, Sink sink) {
  // Two loops, so that a blend takes no registers from a write that has none.
  if (writes.blends) write_columns<MATRIX, true>(streams, stride, writes, width, sink);
  else write_columns<MATRIX, false>(streams, stride, writes, width, sink);
}

// sums[a·sums_stride + b] += Σ left[a]·right[b], lane by lane, over A and B rows of whole vectors.
// The vectors of a right row lie PACE vectors apart.
// Each of `beside`, a Trickle or an Outflow, takes a step at each vector.
template <int A, int B, int PACE = 1, class... Beside>
INLINE void add_dots(Vec* sums, int sums_stride, const float* left, int64_t left_stride, const float* right,
                     int64_t right_stride, int64_t width, Beside... beside) {
  Vec dots[A][B] = {};
  for (int64_t column = 0; column < width; column += LANES) {
    (beside.step(), ...);
    Vec in[B];
    UNROLL for (int b = 0; b < B; b++) in[b] = load(right + b * right_stride + column * PACE);
    UNROLL for (int a = 0; a < A; a++) {
      Vec x = load(left + a * left_stride + column);
      UNROLL for (int b = 0; b < B; b++) dots[a][b] += x * in[b];
    }
  }
  UNROLL for (int a = 0; a < A; a++) {
    UNROLL for (int b = 0; b < B; b++) sums[a * sums_stride + b] += dots[a][b];
  }
}

template <int SIZE>
struct Count {
  static constexpr int VALUE = SIZE;
};

// Calls body(first, Count<size>) for TOTAL items in groups of SIZE, then for the rest.
template <int TOTAL, int SIZE, class Body>
INLINE void in_groups(Body body) {
  for (int first = 0; first + SIZE <= TOTAL; first += SIZE) body(first, Count<SIZE>{});
  if constexpr (TOTAL % SIZE != 0) body(TOTAL - TOTAL % SIZE, Count<TOTAL % SIZE>{});
}
