// What one build is specialised for. The MHC_ macros come from build.py; the sizes mirror definition.Rule.
#pragma once

#include "vectors.h"

constexpr int N = MHC_STREAMS, ROWS = MHC_ROWS;
constexpr bool MIXES = MHC_MIXES, SINGLE_PASS = MHC_SINGLE_PASS, RECTIFIES = MHC_RECTIFIES;
typedef MHC_STREAM_DTYPE Stream;
typedef MHC_BRANCH_DTYPE Branch;

constexpr int ENTRIES = MIXES ? N * N : 0, FIRST_PRE = N + ENTRIES;  // a write's gates are post, res, and perhaps pre
constexpr int GATES = FIRST_PRE + (SINGLE_PASS ? N : 0);
constexpr int STATISTICS = ROWS ? ROWS + 1 : N;

// Tokens that a thread takes through all stages together. A weight of many rows takes more to repay its fetch.
constexpr int TILE = ROWS > 100 ? 64 : 16;
static_assert(TILE % LANES == 0);
