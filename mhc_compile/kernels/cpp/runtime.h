// What the kernels need from the machine: threads, scratch memory, huge pages and prefetching.
#pragma once

#include <stdlib.h>

#include <new>
#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "vectors.h"

constexpr int64_t LINE = 64;

// Entry points of the OpenMP runtime that torch loaded, so that no second pool competes with torch's.
struct Pool {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  int (*thread_index)();
  int (*team_size)();
};
static Pool pool;

// Runs body(part) for each part. Work belongs to parts, so a smaller team than asked for gives the same bits.
template <class Body>
void in_parallel(int parts, Body body) {
  if (parts == 1 || !pool.parallel) {
    for (int part = 0; part < parts; part++) body(part);
    return;
  }
  auto share = [&] {
    for (int part = pool.thread_index(); part < parts; part += pool.team_size()) body(part);
  };
  pool.parallel([](void* data) { (*(decltype(share)*)data)(); }, &share, parts, 0);
}

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
  Range times(int64_t factor) const { return {begin * factor, end * factor}; }
  // Its part from `first` on, of at most `most`.
  Range part(int64_t first, int64_t most) const { return {first, lesser(first + most, end)}; }
};

inline Range share_of(int64_t total, int part, int parts) { return {total * part / parts, total * (part + 1) / parts}; }

// Asks for huge pages under a fresh buffer: faulting it in 4 KiB at a time costs more than the kernel's own work.
inline void prefer_huge_pages(void* data, int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr int64_t HUGE_PAGE = 2 << 20;
  int64_t begin = round_up((int64_t)data, HUGE_PAGE), end = ((int64_t)data + bytes) / HUGE_PAGE * HUGE_PAGE;
  if (data && begin < end) madvise((void*)begin, end - begin, MADV_HUGEPAGE);
#endif
}

// One call's working memory, cut into line-aligned arrays. `allocate` is called once, and fails softly.
class Scratch {
 public:
  template <class T>
  T* allocate(int64_t count) {
    return reserve(count * sizeof(T)) ? take<T>(count) : nullptr;
  }
  // One worker for each part. A worker's constructor only takes arrays, so a dry run measures them.
  template <class Worker, class Call>
  bool allocate(Worker*& workers, int parts, const Call& call) {
    take<Worker>(1);
    Worker dry_run(call, *this);
    if (!reserve(parts * cursor)) return false;
    workers = take<Worker>(parts);
    for (int part = 0; part < parts; part++) new (workers + part) Worker(call, *this);
    return true;
  }
  template <class T>
  T* take(int64_t count) {
    T* array = (T*)cursor;
    cursor += round_up(count * sizeof(T), LINE);
    return array;
  }
  ~Scratch() { free(memory); }

 private:
  void* memory = nullptr;
  int64_t cursor = 0;

  bool reserve(int64_t bytes) {
    memory = malloc(bytes + LINE);
    prefer_huge_pages(memory, bytes);
    cursor = round_up((int64_t)memory, LINE);
    return memory;
  }
};

// A prefetch or two for each turn of an inner loop. Fetching in bursts instead stalls the loop behind them.
struct Trickle {
  static constexpr int LINES = LANES == 16 ? 2 : 1;  // wider vectors make fewer turns
  const char* next;
  int64_t pace;
  INLINE void step() {
    constexpr int SECOND_LEVEL = 2;
    __builtin_prefetch(next, 0, SECOND_LEVEL);
    if constexpr (LINES == 2) __builtin_prefetch(next + pace / 2, 0, SECOND_LEVEL);
    next += pace;
  }
};

// Fetches the inputs that come next while a matrix product keeps the arithmetic units busy.
class Prefetcher {
 public:
  // These rows and columns of a tensor [rows, width], which may be absent.
  template <class T>
  void add(const T* data, int64_t width, Range rows, Range columns) {
    if (!data || !rows.size() || size == CAPACITY) return;
    bool is_whole = columns.size() == width;
    int64_t pieces = is_whole ? 1 : rows.size(), length = rows.size() * columns.size() * sizeof(T) / pieces;
    const T* first = data + rows.begin * width + columns.begin;
    spans[size++] = {(const char*)first, length, width * (int64_t)sizeof(T), pieces};
    bytes += pieces * (length + (is_whole ? 0 : length / 4));  // a piece's last turn may overshoot
  }
  template <class T>
  void add(const T* data, int64_t width, Range rows) {
    add(data, width, rows, {0, width});
  }
  void spread_over(int64_t steps) { pace = lesser(Trickle::LINES * LINE, bytes / steps + 1); }
  INLINE Trickle take(int64_t steps) {
    if (current == size) return {(const char*)this, 0};
    Span& span = spans[current];
    Trickle trickle = {span.begin + done, pace};
    if ((done += steps * pace) >= span.length) {
      trickle.pace -= (done - span.length) / steps;
      done = 0, span.begin += span.stride;
      current += !--span.pieces;
    }
    return trickle;
  }

 private:
  static constexpr int CAPACITY = 64;
  struct Span {
    const char* begin;
    int64_t length, stride, pieces;
  } spans[CAPACITY];
  int size = 0, current = 0;
  int64_t bytes = 0, pace = 0, done = 0;
};
