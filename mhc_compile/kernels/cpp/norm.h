// The LayerNorm or RMSNorm of a read, on one token's row in float32 scratch, which is padded with zeros.
//
//   û = (u - mean(u)) / deviation      normed = gain·û + offset
//   g = gain·d_normed                  d_u = (g - mean(g) - û·mean(g·û)) / deviation
//
// RMSNorm has neither mean(u) nor mean(g).
#pragma once

#include <math.h>

#include "coefficients.h"

// As library.py packs it.
struct Norm {
  enum : int64_t { NONE, RMS, LAYER } kind;
  enum : int64_t { FLOAT32, BFLOAT16, FLOAT16 } dtype;  // of its result
  double eps;

  int64_t itemsize() const { return !kind ? sizeof(Stream) : dtype == FLOAT32 ? 4 : 2; }

  // Calls body(typed pointer) for a row of the result or its gradient.
  template <class Body>
  INLINE void with_row(const void* data, int64_t start, Body body) const {
    if (dtype == FLOAT32) body((float32*)data + start);
    else if (dtype == BFLOAT16) body((bfloat16*)data + start);
    else body((float16*)data + start);
  }

  // Stores Σᵢ preᵢ·Xᵢ in `row`, less its mean for a LayerNorm. Returns 1 / deviation.
  NOINLINE float centre(float* row, const float* streams, int64_t stride, const float* pre, int64_t width) const {
    Vec factors[N], total = {}, squares = {};
    UNROLL for (int i = 0; i < N; i++) factors[i] = splat(pre[i]);
    for (int64_t column = 0; column < width; column += LANES) {
      Vec u = {};
      UNROLL for (int i = 0; i < N; i++) u += factors[i] * load(streams + i * stride + column);
      u = rounded(u, Stream{});
      store(row + column, u);
      total += u, squares += u * u;
    }
    if (kind == LAYER) {
      float mean = sum(total) / width;
      squares = Vec{};
      along<1>(width, false, [&](int64_t column, auto step) INLINE_LAMBDA {
        step.put(row + column, load(row + column) - mean);
        Vec centred = load(row + column);
        squares += centred * centred;
      });
    }
    return 1 / sqrtf(sum(squares) / width + (float)eps);
  }

  NOINLINE void forward(const Mixer& mixer, void* result, int64_t token, const float* row, float reciprocal,
                        int64_t width) const {
    with_row(result, token * width, [&, gain = mixer.gain, offset = mixer.offset](auto* out) INLINE_LAMBDA {
      along<1>(width, false, [&](int64_t column, auto step) INLINE_LAMBDA {
        Vec value = load(row + column) * reciprocal;
        if (gain) value *= step.get(gain + column);
        step.put(out + column, offset ? value + step.get(offset + column) : value);
      });
    });
  }

  // Adds the token to d_gain and d_offset, and calls sink(column, step, d_u) along the row. `g` is scratch.
  template <class Sink>
  INLINE void backward(const Mixer& mixer, const void* d_result, int64_t token, const float* row, float reciprocal,
                       int64_t width, float* g, float* d_gain, float* d_offset, Sink sink) const {
    Vec total = {}, dot = {};
    with_row(d_result, token * width, [&, gain = mixer.gain, offset = mixer.offset](const auto* in) INLINE_LAMBDA {
      along<1>(width, false, [&](int64_t column, auto step) INLINE_LAMBDA {
        Vec d = step.get(in + column), standard = load(row + column) * reciprocal;
        if (offset) store(d_offset + column, load(d_offset + column) + d);
        if (gain) {
          store(d_gain + column, load(d_gain + column) + d * standard);
          d *= step.get(gain + column);
        }
        store(g + column, d);
        total += d, dot += d * standard;
      });
    });
    float mean = kind == LAYER ? sum(total) / width : 0, slope = sum(dot) / width * reciprocal;
    along<1>(width, false, [&](int64_t column, auto step) INLINE_LAMBDA {
      sink(column, step, (load(g + column) - mean - slope * load(row + column)) * reciprocal);
    });
  }
};
