// What one build is specialised for. The MHC_ macros come from build.py; the sizes mirror definition.Rule.
#pragma once

#include "vectors.h"

enum class Mixing { sinkhorn, exponential, identity, permutations, unconstrained };

constexpr int N = MHC_STREAMS;
constexpr Mixing MIXING = Mixing::MHC_MIXING;
constexpr bool SINGLE_PASS = MHC_SINGLE_PASS;
typedef MHC_STREAM_DTYPE Stream;
typedef MHC_BRANCH_DTYPE Branch;

constexpr int factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

constexpr bool MIXES = MIXING != Mixing::identity;
constexpr int LOGITS = !MIXES ? 0 : MIXING == Mixing::permutations ? factorial(N) : N * N;
constexpr int ROWS = 2 * N + LOGITS;
constexpr bool HAS_ROUNDS = MIXING == Mixing::sinkhorn || MIXING == Mixing::exponential;
constexpr int ENTRIES = MIXES ? N * N : 0, FIRST_PRE = N + ENTRIES;  // the gates are post, res, and perhaps pre
constexpr int GATES = FIRST_PRE + (SINGLE_PASS ? N : 0);
constexpr int STATISTICS = ROWS + 1;

// The rest of the rule, which needs no build of its own.
struct Constants {
  int32_t iterations, transposed;
  float norm_eps, pre_eps, post_gain, post_eps, start_eps, sum_eps;
};

// Tokens that a thread takes through all stages together.
constexpr int TILE = 16;
static_assert(TILE % LANES == 0);
