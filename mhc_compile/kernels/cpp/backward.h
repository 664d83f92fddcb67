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
//
// A tile of a wide model fits no cache. There a first sweep takes GROUP tokens one by one, as far as d_raw. A second
// rebuilds them again, in one slice of the width after another.
#pragma once

#include <initializer_list>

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
  int64_t copies, threads, write_count;  // with copies, d_streams holds only the mean over j of d_Xⱼ

  const Write& saved(int64_t k) const { return ((const Write*)(this + 1))[k]; }
  bool needs_before() const { return MIXES || RECTIFIES || d_shift; }
};

typedef float Column __attribute__((vector_size(N <= 4 ? 16 : N <= 8 ? 32 : 64)));  // of a mixing matrix

// Where a token's streams are rebuilt, in some columns.
struct Place {
  float *before, *after;  // X, and X' until D replaces it
  int64_t stride;
  Range columns;
};

class Backward {
 public:
  float* d_weight;    // in panels
  Vec* d_parameters;  // of the bias, then the scale, not yet summed over lanes
  float* d_affine;    // of a norm's gain, then its offset, each padded to whole vectors
  double d_factor = 0;

  Backward(const BackwardCall& call, Scratch& scratch)
      : call(call),
        width(call.base.width),
        slices(width),
        before(scratch, !call.needs_before() ? 0 : ROWS ? TILE : 1, slices.size),
        after(scratch, ROWS ? TILE : 1, slices.size, PANEL),
        whole(scratch, is_sliced, width) {
    d_weight = scratch.take<float>(slices.count * slices.panels * PANEL_SIZE);
    d_parameters = scratch.take<Vec>(parameters);
    d_affine = scratch.take<float>(2 * norm_stride);
    norm_rows = scratch.take<float>(2 * norm_stride);
    d_reads = scratch.take<Stream>(group * norm_stride);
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
    memset(d_weight, 0, slices.count * slices.panels * PANEL_SIZE * sizeof(float));
    memset(after.data, 0, TILE * after.token_stride * sizeof(float));
    for (int64_t first = tokens.begin; first < tokens.end; first += group) {
      int count = lesser(group, tokens.end - first);
      for (int t = 0; call.norm.kind && t < count; t += LANES) find_pre(first + t, t, lesser(LANES, count - t));
      Place alone = {nullptr, whole.data, whole.stream_stride, {0, width}};
      for (int t = 0; t < count; t++) start_token(first + t, t, is_sliced ? alone : in_tile(t, 0));
      for (int t = 0; t < count; t += LANES) coefficients_backward(first + t, t, lesser(LANES, count - t));
      for (int64_t slice = 0; slice < slices.count; slice++)
        for (int t = 0; t < count; t += TILE) run_tile({first, first + count}, t, slice, weight, tokens);
    }
    finish_uncached_stores();
  }

 private:
  static constexpr int GROUP = 128;

  const BackwardCall& call;
  int64_t width, parameters = call.code.biases + call.code.scales;
  int64_t norm_stride = call.norm.kind ? round_up(width, LANES) : 0;
  Slices slices;
  bool is_sliced = slices.count > 1;
  int group = is_sliced ? GROUP : TILE;
  Tile before, after, whole;  // the last is for the first sweep, if there are two
  float* norm_rows;
  Stream* d_reads;  // the group's d_u, from behind a norm
  Vec *d_own_parameters, *d_next_gates, *unused_gates, *gate_scratch;
  double* seeds;  // without rows: d_pre, then the next gates' gradient, summed over tokens
  float *posts, *shares;
  const Branch** branches;
  const Stream** shifts;
  float pre[GROUP][N], d_pre[GROUP][N];
  float d_raw[GROUP][greater(PANEL_ROWS, 1)];  // in the free rows
  float d_norm[GROUP];                         // the factor of X' in D

  Place in_tile(int t, int64_t slice) const {
    float* kept = call.needs_before() ? before.token(t % TILE) : nullptr;
    return {kept, after.token(t % TILE), after.stream_stride, slices.columns(slice)};
  }

  // One slice of the tile that starts at a group's token `start`.
  void run_tile(Range own, int start, int64_t slice, const float* weight, Range tokens) {
    Range tile = own.part(own.begin + start, TILE);
    int end = start + tile.size();
    for (int t = start; is_sliced && t < end; t++) rebuild_token<false>(own.begin + t, t, in_tile(t, slice));
    Prefetcher ahead;  // for the stages that follow this tile's products
    if (tile.end < own.end) fetch_inputs(ahead, own.part(tile.end, TILE), slices.columns(slice));
    else if (slice + 1 < slices.count) fetch_inputs(ahead, own.part(own.begin, TILE), slices.columns(slice + 1));
    else if (!is_sliced) fetch_inputs(ahead, tokens.part(tile.end, TILE), {0, width});
    ahead.add(call.d_written, width, tile.times(N), slices.columns(slice));
    int64_t size = slices.panels * PANEL_SIZE;
    if (tile.end == own.end && slice + 1 < slices.count)
      for (const float* panels : {weight, (const float*)d_weight}) ahead.add(panels, size, {slice + 1, slice + 2});
    project_backward(start, tile.size(), weight + slice * size, d_weight + slice * size, ahead);
    for (int t = start; t < end; t++) finish_token(own.begin + t, t, in_tile(t, slice));
  }

  // All tokens have the same coefficients, so their gradients are summed first.
  void run_without_rows(Range tokens) {
    int64_t gates = call.code.gates;
    memset(seeds, 0, (N + gates) * sizeof(double));
    for (int64_t token = tokens.begin; token < tokens.end; token++) {
      memcpy(pre[0], call.statistics + token * N, sizeof pre[0]);
      start_token(token, 0, in_tile(0, 0));
      finish_token(token, 0, in_tile(0, 0));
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

  // Fills a place of the whole width, d_pre and, behind a norm, d_reads.
  NOINLINE void start_token(int64_t token, int t, Place place) {
    if (!call.norm.kind) return rebuild_token<true>(token, t, place);
    rebuild_token<false>(token, t, place);
    const float* streams = place.after;
    int64_t stride = place.stride;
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

  void finish_token(int64_t token, int t, Place place) {
    if (call.copies) write_backward<false, true>(token, t, place);
    else if (call.d_written && !call.d_shift) write_backward<true>(token, t, place);
    else write_backward<false>(token, t, place);
  }

  void fetch_inputs(Prefetcher& ahead, Range tokens, Range columns) const {
    ahead.add(call.base.data, width, tokens.times(call.base.stream_stride ? N : 1), columns);
    if (!is_sliced || !call.norm.kind) {
      int64_t itemsize = call.norm.itemsize();
      ahead.add((const char*)call.d_read, width * itemsize, tokens, columns.times(itemsize));
    }
    if (!is_sliced) {
      ahead.add(call.statistics, STATISTICS, tokens);
      ahead.add(call.d_next_gates, call.code.gates, tokens);
    }
    for (int64_t k = 0; k < call.write_count; k++) {
      if (!is_sliced) ahead.add(call.saved(k).gates, GATES, tokens);
      ahead.add(call.saved(k).branch, width, tokens, columns);
      ahead.add(call.saved(k).shift, width, tokens, columns);
    }
  }

  // The first `count` writes to a token as one, by multiplying their matrices from the last to the first.
  Writes compose(int64_t token, int64_t column, int64_t count, float* res) {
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
      branches[k] = call.saved(k).branch + token * width + column;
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
      shifts[blends++] = call.saved(k).shift + token * width + column;
      factor *= *call.saved(k).factor;
    }
    UNROLL_STREAMS for (int i = 0; i < N; i++) {
      UNROLL for (int j = 0; j < N; j++) res[i * N + j] = product[j][i];
    }
    return {res, posts, branches, count, shares, shifts, blends, factor};
  }

  TokenWrite single(int64_t token, int64_t column, int64_t k) const { return {call.saved(k), token, width, column}; }

  template <bool MATRIX, class T>
  NOINLINE void replay(float* out, Place place, const T* streams, int64_t stride, Writes writes) {
    int64_t out_stride = place.stride;
    bool is_input = out == place.before;
    write<MATRIX>(streams, stride, writes, place.columns.size(), [&](int i, int64_t column, auto, Vec x) INLINE_LAMBDA {
      x = rounded_again(x, Stream{});
      store(out + i * out_stride + column, is_input ? rectified(x) : x);
    });
  }

  template <bool MATRIX, bool DOTS, class T>
  NOINLINE void replay_last(int64_t token, int t, Place place, const T* streams, int64_t stride, Writes writes) {
    if constexpr (!DOTS) return replay<MATRIX>(place.after, place, streams, stride, writes);
    float* out = place.after;
    int64_t out_stride = place.stride;
    const Stream* d_read = d_read_of(token, t);
    Vec dots[N] = {};
    bool stores = !is_sliced;
    write<MATRIX>(streams, stride, writes, width, [&](int i, int64_t column, auto step, Vec x) INLINE_LAMBDA {
      x = rounded_again(x, Stream{});
      if (stores) store(out + i * out_stride + column, x);
      dots[i] += x * step.get(d_read + column);
      if (!ROWS) __builtin_prefetch(call.d_written + ((token + 1) * N + i) * width + column);  // no product hides it
    });
    UNROLL for (int i = 0; i < N; i++) d_pre[t][i] = sum(dots[i]);
  }

  // Fills a place and, with DOTS, d_pre.
  // Float32 writes compose, unless a ReLU lies between them.
  // 16-bit writes are replayed one by one, to round where the forward did.
  template <bool DOTS>
  NOINLINE void rebuild_token(int64_t token, int t, Place place) {
    constexpr bool COMPOSES = sizeof(Stream) == sizeof(float) && !RECTIFIES;
    int64_t column = place.columns.begin, base_stride = call.base.stream_stride, last = call.write_count - 1;
    const Stream* base = call.base.token(token) + column;
    float res[N * N], *streams = place.before ? place.before : place.after;
    if (last < 0) return replay_last<false, DOTS>(token, t, place, base, base_stride, {});
    if (COMPOSES && !place.before)
      return replay_last<MIXES, DOTS>(token, t, place, base, base_stride, compose(token, column, last + 1, res));
    if (last == 0) {
      replay<false>(streams, place, base, base_stride, {});
    } else if constexpr (COMPOSES) {
      replay<MIXES>(streams, place, base, base_stride, compose(token, column, last, res));
    } else {
      replay<MIXES>(streams, place, base, base_stride, single(token, column, 0).writes());
      for (int64_t k = 1; k < last; k++)
        replay<MIXES>(streams, place, streams, place.stride, single(token, column, k).writes());
    }
    replay_last<MIXES, DOTS>(token, t, place, streams, place.stride, single(token, column, last).writes());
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
    memset(d_raw[t], 0, LANES * sizeof d_raw[t]);
    from_lanes(d_raw[t], d_statistics, FREE_ROWS, PANEL_ROWS, LANES);
  }

  // Adds the tile to d_weight, and replaces X' by the first two terms of D.
  NOINLINE void project_backward(int start, int count, const float* weight, float* d_weight, Prefetcher& ahead) {
    int64_t panels = slices.panels, stride = after.token_stride;
    int rows = call.d_next_gates ? FREE_ROWS : call.code.pre_rows;
    ahead.spread_over(panels * (round_up(rows, BLOCK) + rows) * TILE / BLOCK + 1);
    for (int64_t panel = 0; panel < panels; panel++) {
      float* streams = after.data + panel * PANEL;
      for (int row = 0; row < rows; row += BLOCK) {
        Vec out[BLOCK][PANEL_VECTORS] = {}, *sums = (Vec*)(d_weight + panel * PANEL_SIZE + row * PANEL);
        add_products<1, PANEL_ROWS>(out, &d_raw[start][row], streams, stride, count, ahead.take(count));
        UNROLL for (int k = 0; k < BLOCK * PANEL_VECTORS; k++) sums[k] += out[k / PANEL_VECTORS][k % PANEL_VECTORS];
      }
      for (int t = 0; t < count; t += BLOCK) {
        Vec out[BLOCK][PANEL_VECTORS];
        float* block = streams + t * stride;
        UNROLL for (int a = 0; a < BLOCK; a++) {
          UNROLL for (int u = 0; u < PANEL_VECTORS; u++)
            out[a][u] = d_norm[start + t + a] * load(block + a * stride + u * LANES);
        }
        add_products<PANEL_ROWS, 1>(out, d_raw[start + t], weight + panel * PANEL_SIZE, PANEL, rows, ahead.take(rows));
        UNROLL for (int a = 0; a < BLOCK; a++) {
          UNROLL for (int u = 0; u < PANEL_VECTORS; u++) store(block + a * stride + u * LANES, out[a][u]);
        }
      }
    }
  }

  // Completes D and takes it back through the write. A lone read has none, so there D is the result.
  // USUAL, for a site that is continued and has no blend, takes those two tests out of the loop.
  template <bool USUAL, bool COPIES = false>
  NOINLINE void write_backward(int64_t token, int t, Place place) {
    int64_t width = this->width, stride = place.stride, first = place.columns.begin, size = place.columns.size();
    float* d_after = place.after;
    const Stream* d_read = d_read_of(token, t) + first;
    const Stream* d_written = call.d_written ? call.d_written + token * N * width + first : nullptr;
    Stream* d_streams = call.d_streams + token * (COPIES ? 1 : N) * width + first;
    const Stream* next = call.base.token(token + 1);
    bool uncached = call.base.pass_caches_by(call.d_streams);
    auto complete = [&](int i, int64_t column, auto step) INLINE_LAMBDA {
      if (!ROWS) __builtin_prefetch(next + i * call.base.stream_stride + column);
      Vec d = (ROWS ? load(d_after + i * stride + column) : Vec{}) + pre[t][i] * step.get(d_read + column);
      return USUAL || d_written ? d + step.get(d_written + i * width + column) : d;
    };
    if (!call.write_count) {
      for (int i = 0; i < N; i++)
        along<1>(size, uncached, [&](int64_t column, auto step) INLINE_LAMBDA {
          step.put(d_streams + i * width + column, complete(i, column, step));
        });
      return;
    }

    TokenWrite own = single(token, first, call.write_count - 1);
    const Branch* branch = own.branch;
    const float *gates = own.gates, *res = gates + N;
    float scaled[N * N];
    if (MIXES && own.shift) {
      for (int k = 0; k < ENTRIES; k++) scaled[k] = own.factor * res[k];
      res = scaled;
    }
    float means[N];
    for (int i = 0; COPIES && i < N; i++) means[i] = own.row_sum(i) / N;
    constexpr bool DOTS_FIT = MIXES && N * N + 3 * N <= REGISTERS;  // beside the rest of the loop
    bool keeps_d = (MIXES && !DOTS_FIT) || (!USUAL && own.shift);
    const float* streams = place.before;
    Branch* d_branch = call.d_branch + token * width + first;
    Vec d_gates[GATES] = {}, d_post[N] = {}, d_res[N][N] = {};
    uncached &= call.base.pass_caches_by(d_branch);
    along<DOTS_FIT ? 1 : STEP>(size, uncached, [&](int64_t column, auto step) INLINE_LAMBDA {
      constexpr int U = decltype(step)::VECTORS;
      Vec d[N][U];
      auto passed = [&](int j, int u, Vec gradient) INLINE_LAMBDA {
        return RECTIFIES ? where(load(streams + j * stride + column + u * LANES) <= 0.0f, Vec{}, gradient) : gradient;
      };
      for (int64_t k = 0; !ROWS && k < call.write_count; k++)
        __builtin_prefetch(call.saved(k).branch + (token + 1) * width + column);
      UNROLL for (int i = 0; i < N; i++) {
        UNROLL for (int u = 0; u < U; u++) {
          d[i][u] = complete(i, column + u * LANES, step);
          d_post[i] += d[i][u] * step.get(branch + column + u * LANES);
          if (keeps_d) store(d_after + i * stride + column + u * LANES, d[i][u]);
          else if (!MIXES && !COPIES) step.put(d_streams + i * width + column + u * LANES, passed(i, u, d[i][u]));
        }
      }
      if constexpr (DOTS_FIT)
        UNROLL for (int j = 0; j < N; j++) {
          Vec x = load(streams + j * stride + column);
          UNROLL for (int i = 0; i < N; i++) d_res[i][j] += d[i][0] * x;
        }
      auto put_sum = [&](auto* row, const float* factors, int factor_stride, int j = -1) INLINE_LAMBDA {
        Vec out[U] = {};
        UNROLL for (int i = 0; i < N; i++) {
          UNROLL for (int u = 0; u < U; u++) out[u] += factors[i * factor_stride] * d[i][u];
        }
        UNROLL for (int u = 0; u < U; u++) step.put(row + column + u * LANES, j < 0 ? out[u] : passed(j, u, out[u]));
      };
      put_sum(d_branch, gates, 1);
      if constexpr (COPIES) put_sum(d_streams, means, 1);
      else if constexpr (MIXES)
        UNROLL_STREAMS for (int j = 0; j < N; j++) put_sum(d_streams + j * width, res + j, N, j);
    });
    UNROLL for (int i = 0; i < N; i++) d_gates[i] = d_post[i];
    if constexpr (DOTS_FIT) {
      UNROLL for (int k = 0; k < ENTRIES; k++) d_gates[N + k] = d_res[k / N][k % N];
    } else if constexpr (MIXES) {
      in_groups<N, 4>([&](int i, auto rows) INLINE_LAMBDA {
        in_groups<N, REGISTERS / 8>([&](int j, auto columns) INLINE_LAMBDA {
          add_dots<decltype(rows)::VALUE, decltype(columns)::VALUE>(
              d_gates + N + i * N + j, N, d_after + i * stride, stride, streams + j * stride, stride, size);
        });
      });
    }
    float part[FIRST_PRE], *total = call.d_gates + token * GATES;
    for (int k = 0; k < FIRST_PRE; k++) part[k] = sum(d_gates[k]);
    if (own.shift) blend_backward(token, place, own, part, uncached);
    for (int k = 0; k < FIRST_PRE; k++) total[k] = first ? total[k] + part[k] : part[k];
    for (int k = FIRST_PRE; k < GATES; k++) total[k] = d_pre[t][k - FIRST_PRE];
  }

  // What a blend adds to `write_backward`, which has then left D in `after` and Dᵢ·Xⱼ in d_res.
  NOINLINE void blend_backward(int64_t token, Place place, TokenWrite own, float* d_gates, bool uncached) {
    int64_t width = this->width, stride = place.stride, first = place.columns.begin;
    const float *d_after = place.after, *streams = place.before;
    Stream *d_shift = call.d_shift + token * width + first, *d_streams = call.d_streams + token * N * width + first;
    Vec dots[N] = {};  // of Dᵢ with the shift or, where there is no matrix, with Xᵢ
    uncached &= call.base.pass_caches_by(d_shift);
    along<1>(place.columns.size(), uncached, [&](int64_t column, auto step) INLINE_LAMBDA {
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
        float* d_res = d_gates + N + i * N;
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
  Slices slices(call.base.width);
  int64_t width = slices.width, panels = slices.count * slices.panels;
  Scratch scratch, shared;
  Backward* workers;
  float* weight = shared.allocate<float>(panels * PANEL_SIZE);
  if (!weight || !scratch.allocate(workers, parts, call)) return false;
  prefer_huge_pages(call.d_streams, call.base.bytes() / (call.copies ? N : 1));
  prefer_huge_pages(call.d_branch, call.base.tokens * width * sizeof(Branch));
  prefer_huge_pages(call.d_shift, call.base.bytes() / N);

  in_parallel(parts, [&](int part) { pack_weight(weight, call.mixer.weight, share_of(panels, part, parts), slices); });
  in_parallel(parts, [&](int part) { workers[part].run(share_of(call.base.tokens, part, parts), weight); });
  in_parallel(parts, [&](int part) {
    Range share = share_of(panels, part, parts);
    Vec* total = (Vec*)workers[0].d_weight;
    for (int k = 1; k < parts; k++)
      for (int64_t v = share.begin * PANEL_SIZE / LANES; v < share.end * PANEL_SIZE / LANES; v++)
        total[v] += ((const Vec*)workers[k].d_weight)[v];
    unpack_gradient(call.d_weight, workers[0].d_weight, share, slices);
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
      int64_t at = k * round_up(width, LANES) + column;
      for (int part = 0; part < parts; part++) total += load(workers[part].d_affine + at);
      step.put(call.d_affine[k] + column, total);
    });
  if (call.d_factor) *call.d_factor = workers[0].d_factor;
  return true;
}
