// The way to the generated gate code, which is a library of its own. In its arrays each vector lane is a token.
#pragma once

#include "rule.h"

struct Mixer {
  const float *weight, *bias, *scale;
  const float *gain, *offset;  // of the read's norm, which may lack them
};

// As library.py packs it. The functions' arguments are those of generate.py.
struct GateCode {
  void (*forward)(const Vec* raw, const Vec* mean_square, const float* bias, const float* scale, Vec* pre, Vec* gates,
                  Vec* scratch);
  void (*backward)(const Vec* raw, const Vec* mean_square, const float* bias, const float* scale, const Vec* d_pre,
                   const Vec* d_gates, Vec* pre, Vec* d_raw, Vec* d_mean_square, Vec* d_bias, Vec* d_scale,
                   Vec* scratch);
  int64_t gates, biases, scales, forward_scratch, backward_scratch;
  int64_t pre_rows;  // the free rows that pre depends on
};

// Between tokens' rows [count, stride] and lanes. Lanes without a token repeat the first, and so stay finite.
static NOINLINE void to_lanes(Vec* lanes, const float* rows, int size, int stride, int count) {
  for (int token = 0; token < LANES; token++)
    for (int k = 0; k < size; k++) ((float*)lanes)[k * LANES + token] = rows[(token < count ? token : 0) * stride + k];
}

static NOINLINE void from_lanes(float* rows, const Vec* lanes, int size, int stride, int count) {
  for (int token = 0; token < count; token++)
    for (int k = 0; k < size; k++) rows[token * stride + k] = ((const float*)lanes)[k * LANES + token];
}

// Adds the first `count` lanes.
inline void add_lanes(Vec* totals, const Vec* lanes, int size, int count) {
  Vec lane;
  for (int token = 0; token < LANES; token++) lane[token] = token;
  for (int k = 0; k < size; k++) totals[k] += where(lane < float(count), lanes[k], Vec{});
}
