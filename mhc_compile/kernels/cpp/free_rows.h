// The rows of a mixer's weight that the matrix products need.
//
// A softmax ignores a shift of its logits, so the last row of each is left out. The others, its *free* rows, hold
// their weight less that row's. Its own projection is then zero, and its gradient minus the sum of theirs.
#pragma once

#include "rule.h"

constexpr int SOFTMAX_SIZE = MHC_SOFTMAX_SIZE, SOFTMAXES = SOFTMAX_SIZE ? (ROWS - 2 * N) / greater(SOFTMAX_SIZE, 1) : 0;
constexpr int PLAIN_ROWS = ROWS - SOFTMAXES * SOFTMAX_SIZE, FREE_ROWS = ROWS - SOFTMAXES;

// The weight's row that is the k-th free one.
constexpr int free_row(int k) { return k < PLAIN_ROWS ? k : k + (k - PLAIN_ROWS) / greater(SOFTMAX_SIZE - 1, 1); }

// A vector of the k-th free row, given where it would be in the weight's first row.
template <class Step>
INLINE Vec free_weight(const float* weight, int64_t stride, int k, Step step) {
  Vec own = step.get(weight + free_row(k) * stride);
  if (k < PLAIN_ROWS) return own;
  int softmax = (k - PLAIN_ROWS) / greater(SOFTMAX_SIZE - 1, 1);
  return own - step.get(weight + (PLAIN_ROWS + (softmax + 1) * SOFTMAX_SIZE - 1) * stride);
}
