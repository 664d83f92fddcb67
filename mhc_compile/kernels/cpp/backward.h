// The fused backward of forward.h. X is rebuilt from `base` and the earlier writes, and X' from X.
//
//   d_preᵢ = d_u·X'ᵢ                  d_raw, d_mean_square = the coefficients' gradient, with Sinkhorn run again
//   d_weight = Σ over tokens of d_raw ⊗ vec(X')
//   Dᵢ = (d_raw·weight)ᵢ + X'ᵢ·2·d_mean_square / (N·C) + preᵢ·d_u + d_writtenᵢ
//   d_Xⱼ = Σᵢ resᵢⱼ·Dᵢ                d_y = Σᵢ postᵢ·Dᵢ      d_postᵢ = Dᵢ·y      d_resᵢⱼ = Dᵢ·Xⱼ
//
// In single-pass, pre and d_pre are among the write's gates and their gradient. With a blend, and sᵢ = Σⱼ resᵢⱼ:
//
//   d_factor = Σᵢⱼ resᵢⱼ·Dᵢ·Xⱼ        d_shift = Σᵢ sᵢ·Dᵢ
//   d_Xⱼ = factor·Σᵢ resᵢⱼ·Dᵢ         d_resᵢⱼ = factor·Dᵢ·Xⱼ + Dᵢ·shift
//
// Shapes are those of forward.h. A thread owns a run of tokens and takes TILE of them at a time through all
// stages, so with k writes (3N + k + 2)·C values a token cross the memory bus. Each thread sums a mixer gradient
// of its own, and these are added in a fixed order. Sums are float32.
#pragma once

#include "coefficients.h"
#include "norm.h"
#include "panels.h"
#include "streams.h"

// In the order that __init__.py packs them. `write_count` of `Write` follow it.
struct BackwardCall {
  GateCode code;
  Norm norm;
  Streams base;
  Mixer mixer;
  const float* statistics;
  const Stream* d_written;
  const void* d_read;
  const float* d_next_gates;
  Stream* d_streams;
  Branch* d_branch;
  float *d_gates, *d_factor;
  Stream* d_shift;
  float *d_weight, *d_bias, *d_scale, *d_affine[2];
  int64_t threads, write_count;

  const Write& saved(int64_t k) const { return ((const Write*)(this + 1))[k]; }
  bool needs_before() const { return MIXES || d_shift; }
};

typedef float Column __attribute__((vector_size(N <= 4 ? 16 : N <= 8 ? 32 : 64)));  // of a mixing matrix

class Backward {
 public:
  float* d_weight;  // in panels
  Vec* d_parameters;  // of the bias, then the scale, not yet summed over lanes
  float* d_affine;    // of a norm's gain, then its offset, each padded to whole vectors
  double d_factor = 0;

  Backward(const BackwardCall& call, Scratch& scratch)
      : call(call),
        width(call.base.width),
        before(scratch, call.needs_before() ? TILE : 0, width),
        after(scratch, TILE, width, PANEL) {
    d_weight = scratch.take<float>(panel_count(width) * PANEL_SIZE);
    d_parameters = scratch.take<Vec>(parameters);
    d_affine = scratch.take<float>(2 * norm_stride);
    norm_rows = scratch.take<float>(2 * norm_stride);
    d_reads = scratch.take<Stream>(TILE * norm_stride);
    d_own_parameters = scratch.take<Vec>(parameters);
    d_next_gates = scratch.take<Vec>(call.code.gates);
    gate_scratch = scratch.take<Vec>(greater(call.code.forward_scratch, call.code.backward_scratch));
    unused_gates = scratch.take<Vec>(call.code.gates);
    seeds = scratch.take<double>(ROWS ? 0 : N + call.code.gates);
    posts = scratch.take<float>(call.write_count * N);
    shares = scratch.take<float>(call.write_count * N);
    branches = scratch.take<const Branch*>(call.write_count);
    shifts = scratch.take<const Stream*>(call.write_count);
  }

  void run(Range tokens, const float* weight) {
    memset(d_parameters, 0, parameters * sizeof(Vec));
    memset(d_next_gates, 0, call.code.gates * sizeof(Vec));
    memset(d_affine, 0, 2 * norm_stride * sizeof(float));
    if (!ROWS) return run_without_rows(tokens);
    memset(d_weight, 0, panel_count(width) * PANEL_SIZE * sizeof(float));
    memset(after.data, 0, TILE * after.token_stride * sizeof(float));
    for (int64_t first = tokens.begin; first < tokens.end; first += TILE) {
      int count = lesser(TILE, tokens.end - first);
      for (int t = 0; call.norm.kind && t < count; t += LANES) find_pre(first + t, t, lesser(LANES, count - t));
      for (int t = 0; t < count; t++) start_token(first + t, t);
      for (int t = 0; t < count; t += LANES) coefficients_backward(first + t, t, lesser(LANES, count - t));
      project_backward(count, weight, inputs_after({first, first + count}, tokens.end));
      for (int t = 0; t < count; t++) finish_token(first + t, t);
    }
    finish_uncached_stores();
  }

 private:
  const BackwardCall& call;
  int64_t width, parameters = call.code.biases + call.code.scales;
  int64_t norm_stride = call.norm.kind ? round_up(width, LANES) : 0;
  Tile before, after;  // X, and X' until D replaces it
  float* norm_rows;
  Stream* d_reads;  // the tile's d_u, from behind a norm
  Vec *d_own_parameters, *d_next_gates, *unused_gates, *gate_scratch;
  double* seeds;  // without rows: d_pre, then the next gates' gradient, summed over tokens
  float *posts, *shares;
  const Branch** branches;
  const Stream** shifts;
  float pre[TILE][N], d_pre[TILE][N];
  float d_raw[TILE][greater(PANEL_ROWS, 1)] = {};  // in the free rows
  float d_norm[TILE] = {};             // the factor of X' in D

  // All tokens have the same coefficients, so their gradients are summed first.
  void run_without_rows(Range tokens) {
    int64_t gates = call.code.gates;
    memset(seeds, 0, (N + gates) * sizeof(double));
    for (int64_t token = tokens.begin; token < tokens.end; token++) {
      memcpy(pre[0], call.statistics + token * N, sizeof pre[0]);
      start_token(token, 0);
      finish_token(token, 0);
      for (int i = 0; i < N; i++) seeds[i] += d_pre[0][i];
      for (int k = 0; call.d_next_gates && k < gates; k++) seeds[N + k] += call.d_next_gates[token * gates + k];
    }
    finish_uncached_stores();
    Vec d_own_pre[N], own_pre[N];
    for (int i = 0; i < N; i++) d_own_pre[i] = splat(seeds[i]);
    for (int k = 0; k < gates; k++) d_next_gates[k] = splat(seeds[N + k]);
    pull_back(nullptr, d_own_pre, own_pre, nullptr, 1);
  }

  void pull_back(const Vec* statistics, const Vec* d_own_pre, Vec* own_pre, Vec* d_statistics, int count) {
    call.code.backward(statistics, statistics + ROWS, call.mixer.bias, call.mixer.scale, d_own_pre, d_next_gates,
                       own_pre, d_statistics, d_statistics + ROWS, d_own_parameters,
                       d_own_parameters + call.code.biases, gate_scratch);
    add_lanes(d_parameters, d_own_parameters, parameters, count);
  }

  // A norm needs the read, and so pre, before there is a gradient to pull back.
  NOINLINE void find_pre(int64_t token, int t, int count) {
    if constexpr (SINGLE_PASS) return copy_given_pre(token, t, count);
    Vec statistics[STATISTICS], own_pre[N];
    to_lanes(statistics, call.statistics + token * STATISTICS, STATISTICS, STATISTICS, count);
    call.code.forward(statistics, statistics + ROWS, call.mixer.bias, call.mixer.scale, own_pre, unused_gates,
                      gate_scratch);
    from_lanes(pre[t], own_pre, N, N, count);
  }

  void copy_given_pre(int64_t token, int t, int count) {
    const float* used = call.write_count ? call.saved(call.write_count - 1).gates : nullptr;
    for (int k = 0; k < count; k++) given_pre(pre[t + k], used, token + k);
  }

  const Stream* d_read_of(int64_t token, int t) const {
    return call.norm.kind ? d_reads + t * norm_stride : (const Stream*)call.d_read + token * width;
  }

  // Fills `before`, `after`, d_pre and, behind a norm, d_reads.
  NOINLINE void start_token(int64_t token, int t) {
    rebuild_token(token, t);
    if (!call.norm.kind) return;
    const float* streams = after.token(t);
    int64_t stride = after.stream_stride;
    Stream* d_read = d_reads + t * norm_stride;
    float reciprocal = call.norm.centre(norm_rows, streams, stride, pre[t], width);
    Vec dots[N] = {};
    auto take = [&](int64_t column, auto, Vec d) INLINE_LAMBDA {
      store(d_read + column, d);
      UNROLL for (int i = 0; i < N; i++) dots[i] += d * load(streams + i * stride + column);
    };
    call.norm.backward(call.mixer, call.d_read, token, norm_rows, reciprocal, width, norm_rows + stride, d_affine,
                       d_affine + stride, take);
    UNROLL for (int i = 0; i < N; i++) d_pre[t][i] = sum(dots[i]);
  }

  void finish_token(int64_t token, int t) {
    if (call.d_written && !call.d_shift) write_backward<true>(token, t);
    else write_backward<false>(token, t);
  }

  // What the stages that follow this tile's matrix products will read.
  Prefetcher inputs_after(Range tile, int64_t end) const {
    Range next = {tile.end, lesser(tile.end + TILE, end)};
    Prefetcher ahead;
    ahead.add(call.base.data, call.base.token_stride(), next);
    ahead.add((const char*)call.d_read, width * call.norm.itemsize(), next);
    ahead.add(call.statistics, STATISTICS, next);
    ahead.add(call.d_next_gates, call.code.gates, next);
    for (int64_t k = 0; k < call.write_count; k++) {
      ahead.add(call.saved(k).gates, GATES, next);
      ahead.add(call.saved(k).branch, width, next);
      ahead.add(call.saved(k).shift, width, next);
    }
    ahead.add(call.d_written, N * width, tile);
    return ahead;
  }

  // The first `count` writes to a token as one, by multiplying their matrices from the last to the first.
  Writes compose(int64_t token, int64_t count, float* res) {
    Column product[N] = {};  // by its columns
    float factor = 1;
    int64_t blends = 0;
    UNROLL for (int i = 0; i < N; i++) product[i][i] = 1;
    auto times = [&](const float* factors, int stride) INLINE_LAMBDA {
      Column total = {};
      UNROLL for (int j = 0; j < N; j++) total += product[j] * factors[j * stride];
      return total;
    };
    for (int64_t k = count - 1; k >= 0; k--) {
      const float* gates = call.saved(k).gates + token * GATES;
      branches[k] = call.saved(k).branch + token * width;
      Column post = factor * times(gates, 1), next[N], share = {};
      memcpy(posts + k * N, &post, N * sizeof(float));
      if constexpr (MIXES) {
        UNROLL_STREAMS for (int j = 0; j < N; j++) next[j] = times(gates + N + j, N);
        UNROLL for (int j = 0; j < N; j++) product[j] = next[j];
      }
      if (!call.saved(k).shift) continue;
      UNROLL for (int j = 0; j < N; j++) share += product[j];
      share *= factor;
      memcpy(shares + blends * N, &share, N * sizeof(float));
      shifts[blends++] = call.saved(k).shift + token * width;
      factor *= *call.saved(k).factor;
    }
    UNROLL_STREAMS for (int i = 0; i < N; i++) {
      UNROLL for (int j = 0; j < N; j++) res[i * N + j] = product[j][i];
    }
    return {res, posts, branches, count, shares, shifts, blends, factor};
  }

  TokenWrite single(int64_t token, int64_t k) const { return {call.saved(k), token, width}; }

  template <bool MATRIX, class T>
  NOINLINE void replay(float* out, const T* streams, int64_t stride, Writes writes) {
    int64_t out_stride = after.stream_stride;
    write<MATRIX>(streams, stride, writes, width, [&](int i, int64_t column, auto, Vec x) INLINE_LAMBDA {
      store(out + i * out_stride + column, rounded_again(x, Stream{}));
    });
  }

  // Fills `after` and, without a norm, d_pre.
  template <bool MATRIX, class T>
  NOINLINE void replay_last(int64_t token, int t, const T* streams, int64_t stride, Writes writes) {
    float* out = after.token(t);
    int64_t out_stride = after.stream_stride;
    if (call.norm.kind) return replay<MATRIX>(out, streams, stride, writes);
    const Stream* d_read = d_read_of(token, t);
    Vec dots[N] = {};
    write<MATRIX>(streams, stride, writes, width, [&](int i, int64_t column, auto step, Vec x) INLINE_LAMBDA {
      x = rounded_again(x, Stream{});
      store(out + i * out_stride + column, x);
      dots[i] += x * step.get(d_read + column);
      if (!ROWS) __builtin_prefetch(call.d_written + ((token + 1) * N + i) * width + column);  // no product hides it
    });
    UNROLL for (int i = 0; i < N; i++) d_pre[t][i] = sum(dots[i]);
  }

  // Float32 writes compose. 16-bit writes are replayed one by one, to round where the forward did.
  NOINLINE void rebuild_token(int64_t token, int t) {
    constexpr bool COMPOSES = sizeof(Stream) == sizeof(float);
    const Stream* base = call.base.token(token);
    int64_t base_stride = call.base.stream_stride, last = call.write_count - 1;
    float res[N * N], *streams = (call.needs_before() ? before : after).token(t);
    if (last < 0 || (COMPOSES && !call.needs_before()))
      return replay_last<false>(token, t, base, base_stride, compose(token, last + 1, res));
    if (last == 0) {
      replay<false>(streams, base, base_stride, {});
    } else if constexpr (COMPOSES) {
      replay<MIXES>(streams, base, base_stride, compose(token, last, res));
    } else {
      replay<MIXES>(streams, base, base_stride, single(token, 0).writes());
      for (int64_t k = 1; k < last; k++)
        replay<MIXES>(streams, streams, after.stream_stride, single(token, k).writes());
    }
    replay_last<MIXES>(token, t, streams, after.stream_stride, single(token, last).writes());
  }

  // Fills pre, d_raw and d_norm.
  NOINLINE void coefficients_backward(int64_t token, int t, int count) {
    Vec statistics[STATISTICS], d_statistics[STATISTICS], d_own_pre[N], own_pre[N];
    int64_t gates = call.code.gates;
    to_lanes(statistics, call.statistics + token * STATISTICS, STATISTICS, STATISTICS, count);
    if (!SINGLE_PASS) to_lanes(d_own_pre, d_pre[t], N, N, count);
    if (call.d_next_gates) to_lanes(d_next_gates, call.d_next_gates + token * gates, gates, gates, count);
    pull_back(statistics, d_own_pre, own_pre, d_statistics, count);
    if constexpr (SINGLE_PASS) copy_given_pre(token, t, count);
    else from_lanes(pre[t], own_pre, N, N, count);
    store(d_norm + t, d_statistics[ROWS] * (2.0f / (N * width)));
    for (int k = 0; k < FREE_ROWS; k++) d_statistics[k] = d_statistics[free_row(k)];
    from_lanes(d_raw[t], d_statistics, FREE_ROWS, PANEL_ROWS, LANES);
  }

  // Adds the tile to d_weight, and replaces X' by the first two terms of D.
  NOINLINE void project_backward(int count, const float* weight, Prefetcher ahead) {
    int64_t panels = panel_count(width), stride = after.token_stride;
    int rows = call.d_next_gates ? FREE_ROWS : call.code.pre_rows;
    ahead.spread_over(panels * (round_up(rows, BLOCK) + rows) * TILE / BLOCK + 1);
    for (int64_t panel = 0; panel < panels; panel++) {
      float* streams = after.data + panel * PANEL;
      for (int row = 0; row < rows; row += BLOCK) {
        Vec out[BLOCK][PANEL_VECTORS] = {}, *sums = (Vec*)(d_weight + panel * PANEL_SIZE + row * PANEL);
        add_products<1, PANEL_ROWS>(out, &d_raw[0][row], streams, stride, count, ahead.take(count));
        UNROLL for (int k = 0; k < BLOCK * PANEL_VECTORS; k++) sums[k] += out[k / PANEL_VECTORS][k % PANEL_VECTORS];
      }
      for (int t = 0; t < count; t += BLOCK) {
        Vec out[BLOCK][PANEL_VECTORS];
        float* block = streams + t * stride;
        UNROLL for (int a = 0; a < BLOCK; a++) {
          UNROLL for (int u = 0; u < PANEL_VECTORS; u++)
            out[a][u] = d_norm[t + a] * load(block + a * stride + u * LANES);
        }
        add_products<PANEL_ROWS, 1>(out, d_raw[t], weight + panel * PANEL_SIZE, PANEL, rows, ahead.take(rows));
        UNROLL for (int a = 0; a < BLOCK; a++) {
          UNROLL for (int u = 0; u < PANEL_VECTORS; u++) store(block + a * stride + u * LANES, out[a][u]);
        }
      }
    }
  }

  // Completes D and takes it back through the write. A lone read has none, so there D is the result.
  // USUAL, for a site that is continued and has no blend, takes those two tests out of the loop.
  template <bool USUAL>
  NOINLINE void write_backward(int64_t token, int t) {
    int64_t width = this->width, stride = after.stream_stride;
    float* d_after = after.token(t);
    const Stream* d_read = d_read_of(token, t);
    const Stream* d_written = call.d_written ? call.d_written + token * N * width : nullptr;
    Stream* d_streams = call.d_streams + token * N * width;
    const Stream* next = call.base.token(token + 1);
    bool uncached = call.base.pass_caches_by(call.d_streams);
    auto complete = [&](int i, int64_t column, auto step) INLINE_LAMBDA {
      if (!ROWS) __builtin_prefetch(next + i * call.base.stream_stride + column);
      Vec d = (ROWS ? load(d_after + i * stride + column) : Vec{}) + pre[t][i] * step.get(d_read + column);
      return USUAL || d_written ? d + step.get(d_written + i * width + column) : d;
    };
    if (!call.write_count) {
      for (int i = 0; i < N; i++)
        along<1>(width, uncached, [&](int64_t column, auto step) INLINE_LAMBDA {
          step.put(d_streams + i * width + column, complete(i, column, step));
        });
      return;
    }

    TokenWrite own = single(token, call.write_count - 1);
    const Branch* branch = own.branch;
    const float *gates = own.gates, *res = gates + N;
    float scaled[N * N];
    if (MIXES && own.shift) {
      for (int k = 0; k < ENTRIES; k++) scaled[k] = own.factor * res[k];
      res = scaled;
    }
    constexpr bool DOTS_FIT = MIXES && N * N + 3 * N <= REGISTERS;  // beside the rest of the loop
    bool keeps_d = (MIXES && !DOTS_FIT) || (!USUAL && own.shift);
    const float* streams = before.token(t);
    Branch* d_branch = call.d_branch + token * width;
    Vec d_gates[GATES] = {}, d_post[N] = {}, d_res[N][N] = {};
    uncached &= call.base.pass_caches_by(d_branch);
    along<DOTS_FIT ? 1 : STEP>(width, uncached, [&](int64_t column, auto step) INLINE_LAMBDA {
      constexpr int U = decltype(step)::VECTORS;
      Vec d[N][U];
      for (int64_t k = 0; !ROWS && k < call.write_count; k++)
        __builtin_prefetch(call.saved(k).branch + (token + 1) * width + column);
      UNROLL for (int i = 0; i < N; i++) {
        UNROLL for (int u = 0; u < U; u++) {
          d[i][u] = complete(i, column + u * LANES, step);
          d_post[i] += d[i][u] * step.get(branch + column + u * LANES);
          if (keeps_d) store(d_after + i * stride + column + u * LANES, d[i][u]);
          else if (!MIXES) step.put(d_streams + i * width + column + u * LANES, d[i][u]);
        }
      }
      if constexpr (DOTS_FIT)
        UNROLL for (int j = 0; j < N; j++) {
          Vec x = load(streams + j * stride + column);
          UNROLL for (int i = 0; i < N; i++) d_res[i][j] += d[i][0] * x;
        }
      auto put_sum = [&](auto* row, const float* factors, int factor_stride) INLINE_LAMBDA {
        Vec out[U] = {};
        UNROLL for (int i = 0; i < N; i++) {
          UNROLL for (int u = 0; u < U; u++) out[u] += factors[i * factor_stride] * d[i][u];
        }
        UNROLL for (int u = 0; u < U; u++) step.put(row + column + u * LANES, out[u]);
      };
      put_sum(d_branch, gates, 1);
      if constexpr (MIXES)
        UNROLL_STREAMS for (int j = 0; j < N; j++) put_sum(d_streams + j * width, res + j, N);
    });
    UNROLL for (int i = 0; i < N; i++) d_gates[i] = d_post[i];
    if constexpr (DOTS_FIT) {
      UNROLL for (int k = 0; k < ENTRIES; k++) d_gates[N + k] = d_res[k / N][k % N];
    } else if constexpr (MIXES) {
      in_groups<N, 4>([&](int i, auto rows) INLINE_LAMBDA {
        in_groups<N, REGISTERS / 8>([&](int j, auto columns) INLINE_LAMBDA {
          add_dots<decltype(rows)::VALUE, decltype(columns)::VALUE>(
              d_gates + N + i * N + j, N, d_after + i * stride, stride, before.token(t) + j * stride, stride, stride);
        });
      });
    }
    for (int k = 0; k < GATES; k++)
      call.d_gates[token * GATES + k] = k < FIRST_PRE ? sum(d_gates[k]) : d_pre[t][k - FIRST_PRE];
    if (own.shift) blend_backward(token, t, own, uncached);
  }

  // What a blend adds to `write_backward`, which has then left D in `after` and Dᵢ·Xⱼ in d_res.
  NOINLINE void blend_backward(int64_t token, int t, TokenWrite own, bool uncached) {
    int64_t width = this->width, stride = after.stream_stride;
    const float *d_after = after.token(t), *streams = before.token(t);
    Stream *d_shift = call.d_shift + token * width, *d_streams = call.d_streams + token * N * width;
    Vec dots[N] = {};  // of Dᵢ with the shift or, where there is no matrix, with Xᵢ
    along<1>(width, uncached && call.base.pass_caches_by(d_shift), [&](int64_t column, auto step) INLINE_LAMBDA {
      Vec total = {};
      UNROLL for (int i = 0; i < N; i++) {
        Vec d = load(d_after + i * stride + column);
        total += own.shares[i] * d;
        dots[i] += d * (MIXES ? step.get(own.shift + column) : load(streams + i * stride + column));
        if (!MIXES) step.put(d_streams + i * width + column, own.factor * d);
      }
      step.put(d_shift + column, total);
    });
    for (int i = 0; i < N; i++) {
      float dot = sum(dots[i]);
      if constexpr (MIXES) {
        float* d_res = call.d_gates + token * GATES + N + i * N;
        for (int j = 0; j < N; j++) {
          d_factor += own.gates[N + i * N + j] * d_res[j];
          d_res[j] = own.factor * d_res[j] + dot;
        }
      } else {
        d_factor += dot;
      }
    }
  }
};

inline bool backward(const BackwardCall& call) {
  int parts = call.base.parts(call.threads);
  int64_t width = call.base.width, panels = ROWS ? panel_count(width) : 0;
  Scratch scratch, shared;
  Backward* workers;
  float* weight = shared.allocate<float>(panels * PANEL_SIZE);
  if (!weight || !scratch.allocate(workers, parts, call)) return false;
  prefer_huge_pages(call.d_streams, call.base.bytes());
  prefer_huge_pages(call.d_branch, call.base.tokens * width * sizeof(Branch));
  prefer_huge_pages(call.d_shift, call.base.bytes() / N);

  in_parallel(parts, [&](int part) { pack_weight(weight, call.mixer.weight, share_of(panels, part, parts), width); });
  in_parallel(parts, [&](int part) { workers[part].run(share_of(call.base.tokens, part, parts), weight); });
  in_parallel(parts, [&](int part) {
    Range share = share_of(panels, part, parts);
    Vec* total = (Vec*)workers[0].d_weight;
    for (int k = 1; k < parts; k++)
      for (int64_t v = share.begin * PANEL_SIZE / LANES; v < share.end * PANEL_SIZE / LANES; v++)
        total[v] += ((const Vec*)workers[k].d_weight)[v];
    unpack_gradient(call.d_weight, workers[0].d_weight, share, width);
  });
  for (int k = 1; k < parts; k++) {
    add_lanes(workers[0].d_parameters, workers[k].d_parameters, call.code.biases + call.code.scales, LANES);
    workers[0].d_factor += workers[k].d_factor;
  }
  for (int k = 0; k < call.code.biases; k++) call.d_bias[k] = sum(workers[0].d_parameters[k]);
  for (int k = 0; k < call.code.scales; k++) call.d_scale[k] = sum(workers[0].d_parameters[call.code.biases + k]);
  for (int k = 0; k < 2 && call.d_affine[k]; k++)
    along<1>(width, false, [&](int64_t column, auto step) {
      Vec total = {};
      for (int part = 0; part < parts; part++) total += load(workers[part].d_affine + k * round_up(width, LANES) + column);
      step.put(call.d_affine[k] + column, total);
    });
  if (call.d_factor) *call.d_factor = workers[0].d_factor;
  return true;
}
