// The weight and its gradient as the backward's two matrix products hold them.
//
// A panel is [PANEL_ROWS, PANEL]: the free rows under a few columns of a Tile's token. Both products then walk
// memory in order, BLOCK rows or tokens at a time. Each slice of the width has panels of its own.
#pragma once

#include "free_rows.h"
#include "runtime.h"

constexpr int BLOCK = 4, PANEL_VECTORS = REGISTERS == 32 ? 4 : 3, PANEL = PANEL_VECTORS * LANES;
constexpr int PANEL_ROWS = round_up(FREE_ROWS, BLOCK), PANEL_SIZE = PANEL_ROWS * PANEL;

// The width, cut so that a tile's slice and its panels fit the second-level cache together. That takes a second sweep,
// which pays only for rows so wide that a whole tile strains the third.
struct Slices {
  static constexpr int64_t COLUMN_BYTES = 2 * N * (TILE + PANEL_ROWS) * sizeof(float);
  static constexpr int64_t WIDEST_WHOLE = 6000000 / COLUMN_BYTES, WIDEST = round_up(550000 / COLUMN_BYTES, 64);
  int64_t width, count, size, panels;  // the last two are those of a slice, but the last may be narrower

  explicit Slices(int64_t width) : width(width) {
    size = width <= greater(WIDEST_WHOLE, 64) || !ROWS ? width : round_up(divide_up(width, divide_up(width, WIDEST)), 64);
    count = divide_up(width, size);
    panels = ROWS ? divide_up(N * round_up(size, LANES), PANEL) : 0;
  }
  Range columns(int64_t slice) const { return Range{0, width}.part(slice * size, size); }
};

// Calls body(offset in the panels, offset in the weight, step) for each vector in the first row of these panels.
template <class Body>
INLINE void along_panels(Range panels, Slices slices, Body body) {
  int64_t stride = round_up(slices.size, LANES);
  for (int64_t panel = panels.begin; panel < panels.end; panel++) {
    Range columns = slices.columns(panel / slices.panels);
    int64_t first = panel % slices.panels * PANEL, stream = first / stride, column = first % stride;
    for (int64_t at = 0; at < PANEL; at += LANES) {
      int count = stream < N ? greater(0, lesser(LANES, columns.size() - column)) : 0;
      body(panel * PANEL_SIZE + at, count ? stream * slices.width + columns.begin + column : 0, Edge{count});
      if ((column += LANES) == stride) column = 0, stream++;
    }
  }
}

inline void pack_weight(float* packed, const float* weight, Range panels, Slices slices) {
  along_panels(panels, slices, [&](int64_t to, int64_t from, Edge step) {
    UNROLL for (int k = 0; k < FREE_ROWS; k++)
      store(packed + to + k * PANEL, free_weight(weight + from, N * slices.width, k, step));
  });
}

inline void unpack_gradient(float* d_weight, const float* packed, Range panels, Slices slices) {
  along_panels(panels, slices, [&](int64_t from, int64_t to, Edge step) {
    auto put_row = [&](int row, Vec value) { step.put(d_weight + row * N * slices.width + to, value); };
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
