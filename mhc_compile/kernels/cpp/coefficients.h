// From a mixer's projection z to pre and the gates, and back: definition.coefficients and its gradient.
//
// Each vector lane is a token, so every array here is indexed by row or gate alone. All in float32.
#pragma once

#include "rule.h"

struct Mixer {
  const float *weight, *bias, *scale;
};

// Which of the three scales a row takes.
constexpr int group_of(int row) { return row < N ? 0 : row < 2 * N ? 1 : 2; }

// Between tokens' rows [count, stride] and lanes. Lanes without a token are zero.
static NOINLINE void to_lanes(Vec* lanes, const float* rows, int size, int stride, int count) {
  memset(lanes, 0, size * sizeof(Vec));
  for (int token = 0; token < count; token++)
    for (int k = 0; k < size; k++) ((float*)lanes)[k * LANES + token] = rows[token * stride + k];
}

static NOINLINE void from_lanes(float* rows, const Vec* lanes, int size, int stride, int count) {
  for (int token = 0; token < count; token++)
    for (int k = 0; k < size; k++) rows[token * stride + k] = ((const float*)lanes)[k * LANES + token];
}

static NOINLINE void softmax(Vec* x, int size) {
  Vec largest = x[0], total = {};
  for (int k = 1; k < size; k++) largest = where(x[k] > largest, x[k], largest);
  for (int k = 0; k < size; k++) total += x[k] = exponential(x[k] - largest);
  Vec inverse = 1.0f / total;
  for (int k = 0; k < size; k++) x[k] *= inverse;
}

inline void softmax_backward(Vec* d, const Vec* probabilities, int size) {
  Vec mean = {};
  for (int k = 0; k < size; k++) mean += d[k] * probabilities[k];
  for (int k = 0; k < size; k++) d[k] = (d[k] - mean) * probabilities[k];
}

// Half a Sinkhorn round: divides each line of the matrix by its sum. Line a's entry b is at a·ACROSS + b·ALONG.
template <int ACROSS, int ALONG>
INLINE void normalise(Vec* __restrict matrix, Vec* __restrict sums, float eps) {
  for (int a = 0; a < N; a++) {
    Vec total = splat(eps), *line = matrix + a * ACROSS;
    UNROLL for (int b = 0; b < N; b++) total += line[b * ALONG];
    Vec inverse = 1.0f / total;
    UNROLL for (int b = 0; b < N; b++) line[b * ALONG] *= inverse;
    if (sums) sums[a] = total;
  }
}

// Takes the gradient back through `normalise`, and the matrix too, so that only the sums need keeping.
template <int ACROSS, int ALONG>
INLINE void normalise_backward(Vec* __restrict d_matrix, Vec* __restrict matrix, const Vec* __restrict sums) {
  for (int a = 0; a < N; a++) {
    Vec mean = {}, inverse = 1.0f / sums[a], *line = matrix + a * ACROSS, *d_line = d_matrix + a * ACROSS;
    UNROLL for (int b = 0; b < N; b++) mean += d_line[b * ALONG] * line[b * ALONG];
    UNROLL for (int b = 0; b < N; b++) {
      d_line[b * ALONG] = (d_line[b * ALONG] - mean) * inverse;
      line[b * ALONG] *= sums[a];
    }
  }
}

// Vectors of sums that a Sinkhorn backward keeps.
constexpr int64_t history_size(int64_t iterations) {
  return HAS_ROUNDS ? 2 * N * iterations : 0;
}

// The permutations of 0..N-1 in lexicographic order, decoded from the factorial digits of their rank.
struct Permutations {
  static constexpr int COUNT = MIXING == Mixing::permutations ? LOGITS : 1;
  uint8_t column[COUNT][N] = {};
  constexpr Permutations() {
    for (int rank = 0; rank < COUNT; rank++)
      for (int i = N - 1, rest = rank; i >= 0; rest /= N - i, i--) {
        column[rank][i] = rest % (N - i);
        for (int later = i + 1; later < N; later++) column[rank][later] += column[rank][later] >= column[rank][i];
      }
  }
};
constexpr Permutations PERMUTATIONS;

struct Coefficients {
  const Constants& rule;
  const Mixer& mixer;
  Vec features[ROWS];   // z, or tanh(z) if unconstrained
  Vec activated[ROWS];  // scale·features + bias, after its sigmoid, softmax or exponential
  Vec matrix[N * N];

  Coefficients(const Constants& rule, const Mixer& mixer) : rule(rule), mixer(mixer) {}

  Vec pre(int i) const { return MIXING == Mixing::unconstrained ? activated[i] : activated[i] + rule.pre_eps; }
  Vec post(int i) const {
    return MIXING == Mixing::unconstrained ? activated[N + i] : rule.post_gain * activated[N + i] + rule.post_eps;
  }
  int entry_of_res(int k) const { return rule.transposed ? k % N * N + k / N : k; }

  void gates(Vec* out) const {
    for (int i = 0; i < N; i++) out[i] = post(i);
    for (int k = 0; k < ENTRIES; k++) out[N + k] = matrix[entry_of_res(k)];
    for (int k = FIRST_PRE; k < GATES; k++) out[k] = pre(k - FIRST_PRE);
  }

  // A softmax is the first round's step over the rows.
  static bool divides_rows(int64_t round) { return round || MIXING == Mixing::exponential; }

  // `history` is null unless `backward` follows.
  NOINLINE void forward(const Vec* z, Vec* history) {
    for (int row = 0; row < ROWS; row++) {
      features[row] = MIXING == Mixing::unconstrained ? hyperbolic_tangent(z[row]) : z[row];
      activated[row] = features[row] * mixer.scale[group_of(row)] + mixer.bias[row];
      if (MIXING != Mixing::unconstrained && row < 2 * N) activated[row] = sigmoid(activated[row]);
    }
    Vec* logits = activated + 2 * N;
    if constexpr (MIXING == Mixing::unconstrained) {
      memcpy(matrix, logits, sizeof matrix);
    } else if constexpr (MIXING == Mixing::permutations) {
      softmax(logits, LOGITS);
      memset(matrix, 0, sizeof matrix);
      for (int rank = 0; rank < LOGITS; rank++)
        for (int i = 0; i < N; i++) matrix[i * N + PERMUTATIONS.column[rank][i]] += logits[rank];
    } else if constexpr (HAS_ROUNDS) {
      if constexpr (MIXING == Mixing::exponential)
        for (int k = 0; k < N * N; k++) logits[k] = exponential(logits[k]);
      else
        for (int i = 0; i < N; i++) softmax(logits + i * N, N);
      for (int k = 0; k < N * N; k++) matrix[k] = logits[k] + rule.start_eps;
      for (int64_t round = 0; round < rule.iterations; round++) {
        if (divides_rows(round)) normalise<N, 1>(matrix, history ? history + 2 * round * N : nullptr, rule.sum_eps);
        normalise<1, N>(matrix, history ? history + (2 * round + 1) * N : nullptr, rule.sum_eps);
      }
    }
  }

  // Gives d_z and adds to d_bias [ROWS] and d_scale [3]. It uses up `matrix`.
  NOINLINE void backward(const Vec* d_pre, const Vec* d_gates, const Vec* history, Vec* d_z, Vec* d_bias,
                         Vec* d_scale) {
    for (int row = 0; row < 2 * N; row++) {
      d_z[row] = row < N ? d_pre[row] : d_gates[row - N];
      if (MIXING != Mixing::unconstrained)
        d_z[row] *= activated[row] * (1.0f - activated[row]) * (row < N ? 1.0f : rule.post_gain);
    }
    Vec d_matrix[N * N], *d_logits = d_z + 2 * N;
    for (int k = 0; k < ENTRIES; k++) d_matrix[entry_of_res(k)] = d_gates[N + k];
    if constexpr (MIXING == Mixing::unconstrained) {
      memcpy(d_logits, d_matrix, sizeof d_matrix);
    } else if constexpr (MIXING == Mixing::permutations) {
      for (int rank = 0; rank < LOGITS; rank++) {
        d_logits[rank] = Vec{};
        for (int i = 0; i < N; i++) d_logits[rank] += d_matrix[i * N + PERMUTATIONS.column[rank][i]];
      }
      softmax_backward(d_logits, activated + 2 * N, LOGITS);
    } else if constexpr (HAS_ROUNDS) {
      for (int64_t round = rule.iterations - 1; round >= 0; round--) {
        normalise_backward<1, N>(d_matrix, matrix, history + (2 * round + 1) * N);
        if (divides_rows(round)) normalise_backward<N, 1>(d_matrix, matrix, history + 2 * round * N);
      }
      memcpy(d_logits, d_matrix, sizeof d_matrix);
      if constexpr (MIXING == Mixing::exponential)
        for (int k = 0; k < N * N; k++) d_logits[k] *= activated[2 * N + k];
      else
        for (int i = 0; i < N; i++) softmax_backward(d_logits + i * N, activated + (2 + i) * N, N);
    }
    for (int row = 0; row < ROWS; row++) {
      d_bias[row] += d_z[row];
      d_scale[group_of(row)] += d_z[row] * features[row];
      d_z[row] *= mixer.scale[group_of(row)];
      if (MIXING == Mixing::unconstrained) d_z[row] *= 1.0f - features[row] * features[row];
    }
  }
};
