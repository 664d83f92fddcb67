// The functions that generated gate code calls. Each vector lane is a token.
#pragma once

#include "lanes.h"

#define FLAG(mask) where(mask, splat(1), Vec{})
#define EACH_LANE(call) ({ Vec result; for (int lane = 0; lane < LANES; lane++) result[lane] = call; result; })

INLINE Vec maximum(Vec a, Vec b) { return where((a > b) | (a != a), a, b); }

// e^x = 2^k · e^r with |r| ≤ ln(2)/2, by Taylor's series. Zero below -80, which keeps subnormals out.
static NOINLINE Vec exponential(Vec x) {
  constexpr float SHIFT = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  Vec clamped = where(x > 88.0f, splat(88), where(x < -80.0f, splat(-80), x));
  Vec shifted = clamped * 1.44269504f + SHIFT, k = shifted - SHIFT;
  Vec r = clamped - k * 0x1.62e4p-1f - k * 0x1.7f7d1cp-20f, series = splat(1);
  UNROLL for (int term = 7; term > 0; term--) series = 1.0f + series * (r * (1.0f / term));
  return where(x < -80.0f, Vec{}, series * (Vec)(((Bits)shifted + 127) << 23));
}

// x = 2^k · m with m near 1, and ln(m) = 2·atanh((m - 1) / (m + 1)) by its series.
static NOINLINE Vec logarithm(Vec x) {
  typedef int32_t Whole __attribute__((vector_size(4 * LANES)));
  Vec normal = where(x < 0x1p-126f, x * 0x1p24f, x);
  Whole k = ((Whole)normal - 0x3f3504f3) >> 23;
  Vec m = (Vec)((Bits)normal - ((Bits)k << 23)), s = (m - 1.0f) / (m + 1.0f), series = {};
  UNROLL for (int term = 9; term > 0; term -= 2) series = 2.0f / term + series * (s * s);
  Vec found = (__builtin_convertvector(k, Vec) - 24.0f * FLAG(x < 0x1p-126f)) * 0.693147181f + s * series;
  Vec at_edges = where(x == 0.0f, splat(-__builtin_inff()), where(x > 0.0f, x, splat(__builtin_nanf(""))));
  return where((x > 0.0f) & (x < __builtin_inff()), found, at_edges);
}

static NOINLINE Vec sigmoid(Vec x) { return where(x < -80.0f, Vec{}, 1.0f / (1.0f + exponential(-x))); }

static NOINLINE Vec hyperbolic_tangent(Vec x) {
  Vec square = x * x;  // near zero the closed form cancels, so the series takes over
  Vec series = x * (1.0f + square * (-1.0f / 3 + square * (2.0f / 15 - square * (17.0f / 315))));
  return where(square < 0.03f, series, 2.0f * sigmoid(x + x) - 1.0f);
}

static NOINLINE Vec square_root(Vec x) { return EACH_LANE(__builtin_sqrtf(x[lane])); }
static NOINLINE Vec power(Vec x, Vec y) { return EACH_LANE(__builtin_powf(x[lane], y[lane])); }
static NOINLINE Vec by_library(float (*function)(float), Vec x) { return EACH_LANE(function(x[lane])); }

extern "C" float sinf(float), cosf(float), erff(float), expm1f(float), log1pf(float);
