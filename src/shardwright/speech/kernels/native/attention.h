// Attention. T is the type of the cached keys and values: float or Half.
#pragma once
#include "byte_attention.h"

template <class T>
constexpr Kind kind_of = sizeof(T) == 4 ? FP32 : sizeof(T) == 2 ? BF16 : INT8;

// One head's keys and values as panels: the keys' outputs are positions, and the values' are the head's channels.
template <class T>
struct HeadLayout {
  static constexpr i64 PER_WORD = 4 / sizeof(T);
  i64 padded, key_words, value_words, value_panels, values_at, size;

  HeadLayout(i64 positions, i64 width)
      : padded(round_up(positions, PANEL)),
        key_words(ceil_div(width, PER_WORD)),
        value_words(ceil_div(positions, PER_WORD)),
        value_panels(ceil_div(width, PANEL)),
        values_at(padded * key_words),
        size(values_at + value_panels * value_words * PANEL) {}
};

// Turns `count` scores, in powers of two, into weights that are not yet normalised. Returns their sum.
template <class T>
INLINE float exponentiate(float* scores, i64 count, T* weights) {
  const i64 padded = round_up(count, PANEL);
  std::fill(scores + count, scores + padded, -INFINITY);
  Floats highs[2] = {all(-INFINITY), all(-INFINITY)}, totals[2] = {};
  for (i64 i = 0; i < padded; i += 2 * LANES) {
    UNROLL for (int v = 0; v < 2; v++) highs[v] = larger(highs[v], load(scores + i + v * LANES));
  }
  const float high = max_of(larger(highs[0], highs[1]));
  for (i64 i = 0; i < padded; i += 2 * LANES) {
    UNROLL for (int v = 0; v < 2; v++) {
      const Floats weight = two_to<T>(load(scores + i + v * LANES) - high);
      totals[v] += weight;
      store(weights + i + v * LANES, weight);
    }
  }
  return sum_of(totals[0] + totals[1]);
}

struct PackHeads {
  Kind kind;
  const float* kv;  // [windows, positions, keys then values], with rows `stride` apart.
  i64 stride, windows, positions, heads, width;
  Word* cache;
  i64 head_stride;

  template <class T>
  void pack_panel(i64 window, i64 panel, i64 head) const {
    const HeadLayout<T> layout(positions, width);
    const i64 key_stride = round_up(width, 2 * LANES) / layout.PER_WORD;
    Word* block = (Word*)scratch(PANEL * key_stride);
    const i64 first = panel * PANEL, count = std::min<i64>(PANEL, positions - first);
    const float *keys = kv + (window * positions + first) * stride + head * width, *values = keys + heads * width;
    Word* to = cache + (window * heads + head) * head_stride;
    for (i64 p = 0; p < PANEL; p++) {
      for (i64 c = 0; c < width; c += LANES) {
        store((T*)(block + p * key_stride) + c, load(keys + p * stride + c, p < count ? width - c : 0));
      }
    }
    for (i64 k = 0; k < layout.key_words; k++) {
      for (i64 p = 0; p < PANEL; p++) to[first * layout.key_words + k * PANEL + p] = block[p * key_stride + k];
    }
    for (i64 p = 0; p < count; p += layout.PER_WORD) {
      for (i64 c = 0; c < layout.value_panels * PANEL; c += LANES) {
        const float* from = values + p * stride + c;
        Bits word = (Bits)load(from, width - c);
        if constexpr (sizeof(T) == 2) {
          const Floats next = load(from + stride, p + 1 < count ? width - c : 0);
          word = rounded_bits((Floats)word) >> 16 | rounded_bits(next);
        }
        const i64 row = c / PANEL * layout.value_words + (first + p) / layout.PER_WORD;
        write(to + layout.values_at + row * PANEL + c % PANEL, word);
      }
    }
  }

  template <class T>
  void run() const {
    const i64 panels = ceil_div(positions, PANEL);
    const i64 count = windows * panels * heads;
    for_each(count, [&](i64 i) { pack_panel<T>(i / heads / panels, i / heads % panels, i % heads); });
  }

  void run_bytes() const {
    const ByteHead layout(positions, width);
    for_tasks(2 * windows * heads, [&](i64 task) {
      const float* keys = kv + task / 2 / heads * positions * stride + task / 2 % heads * width;
      Word* to = cache + task / 2 * head_stride;
      task % 2 ? layout.pack_values(keys + heads * width, stride, to) : layout.pack_keys(keys, stride, to);
    });
  }

  void operator()() const { kind == FP32 ? run<float>() : kind == BF16 ? run<Half>() : run_bytes(); }
};

// For each head, `span` keys as panels and their biases: one for each distance from a query, starting at -span / 2.
struct Distances {
  const Word* panels;
  const float* bias;
  i64 span;
};

// Attention to packed heads. Scores exist only for the few queries of one tile.
struct Attend {
  Kind kind;
  const float* q;  // [windows, queries, heads * width], with rows `stride` apart.
  i64 stride, windows, queries, positions, heads, width;
  const Word* cache;
  i64 head_stride;
  const bool* active;
  const i64* lengths;  // Each window's own number of positions, if they differ.
  const float* bias;   // What is added to each position's scores, if anything.
  i64 bias_stride;
  float* out;

  i64 length(i64 window) const { return lengths ? lengths[window] : positions; }

  static constexpr i64 BLOCK = 192;  // The queries in one thread's task.

  template <class T>
  void tile(i64 window, i64 head, i64 first, i64 count, const Distances* distances = nullptr) const {
    constexpr Kind KIND = kind_of<T>;
    constexpr i64 ROWS = tile_rows(KIND);
    const i64 positions = length(window);
    const HeadLayout<T> layout(positions, width);
    const Word* keys = cache + (window * heads + head) * head_stride;
    const i64 span = round_up(layout.padded, 32) + 16, q_span = round_up(width, 16);
    float* scores = scratch(ROWS * (span + q_span + PANEL + (distances ? span + 2 * PANEL : 0)));
    float *scaled = scores + ROWS * span, *mixed = scaled + ROWS * q_span, totals[ROWS];
    const float scale = LOG2_E / std::sqrt((float)width);

    for (i64 r = 0; r < count; r++) {
      const float* row = q + (window * queries + first + r) * stride + head * width;
      for (i64 c = 0; c < width; c += LANES) store((T*)(scaled + r * q_span) + c, load(row + c, width - c) * scale);
    }
    for (i64 p = 0; p < layout.padded; p += PANEL) {
      multiply<KIND>({(Word*)scaled, q_span, keys + p * layout.key_words, layout.key_words, scores + p, span}, count);
    }
    if (distances) {  // Each row's distances start one earlier than those of the row before it.
      const i64 start = head * distances->span + distances->span / 2 - first, wide = span + 2 * PANEL;
      const i64 origin = (start - count + 1) / PANEL * PANEL;
      float* products = mixed + ROWS * PANEL;
      for (i64 p = origin; p < start + positions; p += PANEL) {
        const Word* panel = distances->panels + p * layout.key_words;
        multiply<KIND>({(Word*)scaled, q_span, panel, layout.key_words, products + p - origin, wide}, count);
      }
      for (i64 r = 0; r < count; r++) {
        const float *own = products + r * wide + start - r - origin, *offsets = distances->bias + start - r;
        for (i64 p = 0; p < positions; p += LANES) {
          const Floats added = load(own + p) + load(offsets + p, positions - p) * scale;
          store(scores + r * span + p, load(scores + r * span + p) + added);
        }
      }
    }
    for (i64 p = 0; bias && p < positions; p += LANES) {
      const Floats added = load(bias + window * bias_stride + p, positions - p) * LOG2_E;
      for (i64 r = 0; r < count; r++) store(scores + r * span + p, load(scores + r * span + p) + added);
    }
    for (i64 r = 0; r < count; r++) totals[r] = exponentiate(scores + r * span, positions, (T*)(scores + r * span));
    for (i64 panel = 0; panel < layout.value_panels; panel++) {
      const Word* values = keys + layout.values_at + panel * layout.value_words * PANEL;
      multiply<KIND>({(Word*)scores, span, values, layout.value_words, mixed, PANEL}, count);
      for (i64 r = 0; r < count; r++) {
        float* row = out + ((window * queries + first + r) * heads + head) * width + panel * PANEL;
        const float inverse = 1 / totals[r];
        for (i64 c = 0; c < PANEL; c += LANES) {
          store(row + c, load(mixed + r * PANEL + c) * inverse, width - panel * PANEL - c);
        }
      }
    }
  }

  template <i64 ROWS>
  void byte_tiles(i64 window, i64 head, i64 first, i64 end) const {
    const ByteHead layout(length(window), width);
    for (i64 row = window * queries + first; first < end; first += ROWS, row += ROWS) {
      layout.attend<ROWS>(cache + (window * heads + head) * head_stride, q + row * stride + head * width, stride,
                          std::min(ROWS, end - first), bias ? bias + window * bias_stride : nullptr,
                          out + (row * heads + head) * width, heads * width);
    }
  }

  template <class T>
  void run() const {
    constexpr i64 ROWS = tile_rows(kind_of<T>);
    const i64 blocks = ceil_div(queries, BLOCK);
    for_tasks(windows * heads * blocks, [&](i64 task) {
      const i64 window = task / blocks / heads, head = task / blocks % heads;
      const i64 first = task % blocks * BLOCK, end = std::min(first + BLOCK, queries);
      if (!active || active[window]) {
        if constexpr (sizeof(T) == 1) {
          const MatrixUnit unit(INT8, end - first, ceil_div(width, 4));
          unit.on ? byte_tiles<16>(window, head, first, end) : byte_tiles<ROWS>(window, head, first, end);
        } else {
          for (i64 i = first; i < end; i += ROWS) tile<T>(window, head, i, std::min(ROWS, end - i));
        }
      } else {
        for (i64 i = first; i < end; i++) std::fill_n(out + ((window * queries + i) * heads + head) * width, width, 0);
      }
    });
  }

  void operator()() const { kind == FP32 ? run<float>() : kind == BF16 ? run<Half>() : run<uint8_t>(); }
};

// The decoder's causal attention. It reads only the filled slots, each from the row that `origins` names.
struct SelfAttend {
  Kind kind;
  const float* qkv;
  i64 rows, count, heads, width, slots;
  void* cache;
  i64 row_stride;
  const i64 *starts, *origins;
  float* out;

  i64 slot_of(i64 token) const { return std::min(starts[token / count] + token % count, slots - 1); }

  // A head's width is WIDTH, if that is not 0. Knowing it keeps the query in registers.
  template <class T, int WIDTH>
  void keep(i64 head, i64 token) const {
    const i64 width = WIDTH ? WIDTH : this->width;
    const i64 model = heads * width, values_at = heads * slots * width;
    const float* key = qkv + (3 * token + 1) * model + head * width;
    T* to = (T*)cache + token / count * row_stride + (head * slots + slot_of(token)) * width;
    for (i64 c = 0; c < width; c += LANES) {
      store(to + c, load(key + c, width - c), width - c);
      store(to + values_at + c, load(key + model + c, width - c), width - c);
    }
  }

  template <class T, int WIDTH>
  void attend(i64 head, i64 token) const {
    const i64 width = WIDTH ? WIDTH : this->width;
    const i64 model = heads * width, values_at = heads * slots * width;
    float* __restrict scores = scratch(round_up(slots, PANEL));
    const float scale = LOG2_E / std::sqrt((float)width);
    const i64 row = token / count, seen = slot_of(token) + 1;
    const float* query = qkv + 3 * token * model + head * width;
    const T* keys = (const T*)cache + head * slots * width;
    const i64* owners = origins ? origins + row * slots : nullptr;
    const auto key = [=, stride = row_stride](i64 slot) {
      return keys + (owners ? owners[slot] : row) * stride + slot * width;
    };
    const bool cold = count == 1;  // A step finds no key in the processor's caches.
    for (i64 slot = 0; slot < seen; slot++) {
      const T *from = key(slot), *later = key(std::min(slot + 16, seen - 1));
      for (i64 c = 0; cold && c < width; c += 64 / sizeof(T)) {
        __builtin_prefetch(later + c), __builtin_prefetch(from + values_at + c, 0, 2);
      }
      Floats sum = {};
      UNROLL for (i64 c = 0; c < width; c += LANES) sum += load(query + c, width - c) * load(from + c, width - c);
      scores[slot] = sum_of(sum) * scale;
    }
    const float inverse = 1 / exponentiate(scores, seen, scores);
    for (i64 c = 0; c < width; c += 4 * LANES) {
      Floats sums[4] = {};
      for (i64 slot = 0; slot < seen; slot++) {
        const T* from = key(slot) + values_at + c;
        UNROLL for (int v = 0; v < 4; v++) sums[v] += scores[slot] * load(from + v * LANES, width - c - v * LANES);
      }
      float* to = out + token * model + head * width + c;
      UNROLL for (int v = 0; v < 4; v++) store(to + v * LANES, sums[v] * inverse, width - c - v * LANES);
    }
  }

  template <class T, int WIDTH>
  void run() const {
    const i64 tokens = rows * count;
    for_each(heads * tokens, [&](i64 i) { keep<T, WIDTH>(i / tokens, i % tokens); });
    for_each(heads * tokens, [&](i64 i) { attend<T, WIDTH>(i / tokens, i % tokens); });
  }

  void operator()() const {
    if (width == 64) return kind == FP32 ? run<float, 64>() : run<Half, 64>();
    kind == FP32 ? run<float, 0>() : run<Half, 0>();
  }
};
