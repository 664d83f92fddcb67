// The weight and its gradient as the backward's two matrix products hold them.
//
// A panel is [PANEL_ROWS, PANEL]: the free rows under a few columns of a Tile's token. Both products then walk
// memory in order, BLOCK rows or tokens at a time.
#pragma once

#include "free_rows.h"
#include "runtime.h"

constexpr int BLOCK = 4, PANEL_VECTORS = REGISTERS == 32 ? 4 : 3, PANEL = PANEL_VECTORS * LANES;
constexpr int PANEL_ROWS = round_up(FREE_ROWS, BLOCK), PANEL_SIZE = PANEL_ROWS * PANEL;

constexpr int64_t panel_count(int64_t width) { return divide_up(N * round_up(width, LANES), PANEL); }

// Calls body(offset in the panels, offset in the weight, step) for each vector in the first row of these panels.
template <class Body>
INLINE void along_panels(Range panels, int64_t width, Body body) {
  int64_t stride = round_up(width, LANES);
  for (int64_t flat = panels.begin * PANEL; flat < panels.end * PANEL; flat += LANES) {
    int64_t stream = flat / stride, column = flat % stride, packed = flat / PANEL * PANEL_SIZE + flat % PANEL;
    if (stream < N) body(packed, stream * width + column, Edge{(int)lesser(LANES, width - column)});
    else body(packed, 0, Edge{0});
  }
}

inline void pack_weight(float* packed, const float* weight, Range panels, int64_t width) {
  along_panels(panels, width, [&](int64_t to, int64_t from, Edge step) {
    UNROLL for (int k = 0; k < FREE_ROWS; k++)
      store(packed + to + k * PANEL, free_weight(weight + from, N * width, k, step));
  });
}

inline void unpack_gradient(float* d_weight, const float* packed, Range panels, int64_t width) {
  along_panels(panels, width, [&](int64_t from, int64_t to, Edge step) {
    auto put_row = [&](int row, Vec value) { step.put(d_weight + row * N * width + to, value); };
    for (int row = 0; row < PLAIN_ROWS; row++) put_row(row, load(packed + from + row * PANEL));
    for (int softmax = 0; softmax < SOFTMAXES; softmax++) {
      int first = PLAIN_ROWS + softmax * SOFTMAX_SIZE, last = first + SOFTMAX_SIZE - 1;
      Vec rest = {};
      for (int row = first; row < last; row++) {
        Vec gradient = load(packed + from + (row - softmax) * PANEL);
        put_row(row, gradient);
        rest -= gradient;
      }
      put_row(last, rest);
    }
  });
}

// out[a] += Σₖ factors[a·ACROSS + k·ALONG]·rows[k], for BLOCK outputs one panel wide.
template <int ACROSS, int ALONG>
INLINE void add_products(Vec (&out)[BLOCK][PANEL_VECTORS], const float* factors, const float* rows, int64_t stride,
                         int count, Trickle ahead) {
  for (int k = 0; k < count; k++) {
    ahead.step();
    Vec in[PANEL_VECTORS];
    UNROLL for (int u = 0; u < PANEL_VECTORS; u++) in[u] = load(rows + k * stride + u * LANES);
    UNROLL for (int a = 0; a < BLOCK; a++) {
      UNROLL for (int u = 0; u < PANEL_VECTORS; u++) out[a][u] += factors[a * ACROSS + k * ALONG] * in[u];
    }
  }
}
