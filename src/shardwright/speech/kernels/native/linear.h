// Kernels on weights: the linear layer with its norm, activation and residual; LayerNorm; and the embedding.
#pragma once
#include "amx.h"
#include "tile.h"

struct Matrix {
  Kind kind;
  const Word* panels;
  i64 panel_words, outputs, inputs, group_size;
  i64 terms;  // For int8, 2 follows each row of activations with its rounding error, for 16 bits in all.
  i64 rotated;  // The weights were rotated, so each row of activations must be.
  const float *scale, *sums, *bias;  // Padded to whole panels. `sums` is each output's sum of unscaled weights.
};

static void normalize(const float* x, i64 count, const float* gain, const float* bias, float* out) {
  Floats total = {}, squares = {};
  for (i64 i = 0; i < count; i += LANES) total += load(x + i, count - i);
  const float mean = sum_of(total) / count;
  i64 whole = 0;
  for (; whole + LANES <= count; whole += LANES) squares += (load(x + whole) - mean) * (load(x + whole) - mean);
  float variance = sum_of(squares);
  for (; whole < count; whole++) variance += (x[whole] - mean) * (x[whole] - mean);
  const float scale = 1.f / std::sqrt(variance / count + 1e-5f);
  for (i64 i = 0, left = count; i < count; i += LANES, left -= LANES) {
    store(out + i, (load(x + i, left) - mean) * scale * load(gain + i, left) + load(bias + i, left), left);
  }
}

// In each run of 256 values, a Hadamard transform of every 16 that lie 16 apart. It spreads a lone large value, which
// would else set the grid for all the small ones. panels.py does the same to the weights.
static void rotate(const float* x, i64 count, float* out) {
  for (i64 run = 0; run < count; run += 256) {
    for (i64 at = run; at < run + 16; at += LANES) {
      Floats v[16];
      _Pragma("GCC unroll 16") for (int i = 0; i < 16; i++) v[i] = load(x + at + 16 * i);
      UNROLL for (int level = 0; level < 4; level++) UNROLL for (int pair = 0; pair < 8; pair++) {
        const int low = (pair >> level << (level + 1)) + (pair & ((1 << level) - 1)), high = low + (1 << level);
        const Floats sum = v[low] + v[high];
        v[high] = v[low] - v[high], v[low] = sum;
      }
      _Pragma("GCC unroll 16") for (int i = 0; i < 16; i++) store(out + at + 16 * i, v[i]);
    }
  }
}

// A second term has FINE steps in one step of the first, and is zero at MIDDLE.
constexpr int MIDDLE = PAIRS_SATURATE ? 64 : 128;
constexpr float FINE = 2 * MIDDLE - 2;

struct Range {
  float step, base;  // A quantised activation q stands for base + step * q.
};

// The step and the zero point that fit a row into bytes. Zero lies on the grid: most of a GELU's output is next to it,
// and a shared rounding error would add up.
template <bool BOUND_PAIRS>
INLINE std::pair<float, float> grid(const float* x, i64 count) {
  Floats lows = {}, highs = {}, pair_lows = {}, pair_highs = {};
  for (i64 i = 0; i < count; i += LANES) {
    const Floats values = load(x + i, count - i), pairs = pair_sums(values);
    lows = smaller(lows, values), highs = larger(highs, values);
    if (BOUND_PAIRS) pair_lows = smaller(pair_lows, pairs), pair_highs = larger(pair_highs, pairs);
  }
  const float below = max_of(-lows), above = max_of(highs);
  float step = std::max((above + below) / 254, 1e-30f);
  if constexpr (BOUND_PAIRS) {
    // A lone large value costs half as much at the top of the grid, so the grid may run downwards. Rounding adds at
    // most 3 to a pair's sum.
    const float upwards = max_of(pair_highs) + 2 * below, downwards = max_of(-pair_lows) + 2 * above;
    step = std::max(step, std::min(upwards, downwards) / 255);
    if (downwards < upwards) return {-step, std::ceil(above * (1 / step))};
  }
  return {step, std::ceil(below * (1 / step))};
}

// Write one row of activations as the words that a tile of KIND reads, in whole vectors. `errors` gets a second term.
template <Kind KIND>
static Range encode(const float* x, i64 count, Word* out, Word* errors) {
  if constexpr (KIND == FP32 || KIND == BF16) {
    auto* values = (std::conditional_t<KIND == FP32, float, Half>*)out;
    for (i64 i = 0; i < count; i += LANES) store(values + i, load(x + i, count - i));
    return {};
  } else {
    const auto [step, zero] = grid<PAIRS_SATURATE && KIND == INT8>(x, count);
    const float inverse = 1 / step;
    uint8_t* bytes = (uint8_t*)out;
    for (i64 i = 0; i < count; i += LANES) {
      Floats level = smaller(larger(load(x + i, count - i) * inverse + zero, Floats{}), all(255.f));
      const Ints whole = nearest(level);
      write(bytes + i, to_bytes(whole));
      if (errors) write((uint8_t*)errors + i, to_bytes(nearest((level - to_floats(whole)) * FINE) + MIDDLE));
    }
    if constexpr (KIND == INT4) {  // Even inputs meet a word's low nibbles, and odd ones its high nibbles.
      for (i64 i = 0; i < count; i += 16) evens_first(bytes + i);
    }
    return {step, (-zero - (errors ? MIDDLE / FINE : 0)) * step};
  }
}

constexpr i64 row_words(Kind kind, i64 inputs) {
  return kind == FP32 ? inputs : kind == BF16 ? (inputs + 1) / 2 : (inputs + 3) / 4;
}

struct Linear {
  Matrix matrix;
  const float* x;
  i64 rows, x_stride;
  const float *gain, *norm_bias;
  enum : i64 { NONE, GELU, SILU, RELU } activation;
  const float* add;
  float* out;

  static constexpr i64 BLOCK = 96;  // Rows that are encoded together, and share each pass over the weights.

  template <Kind KIND, int TERMS>
  void block(i64 first_row, i64 count, i64 first_panel, i64 end_panel) const {
    const Matrix m = matrix;
    const i64 words = row_words(KIND, m.inputs), stride = round_up(words, 32) + 16;  // Odd in cache lines.
    float* normed = scratch(round_up(m.inputs, 16) + round_up(TERMS * count, 16) * stride);
    Word* encoded = (Word*)normed + round_up(m.inputs, 16);
    Range ranges[BLOCK];
    for (i64 i = 0; i < LOOK_AHEAD; i += 16) __builtin_prefetch(m.panels + first_panel * m.panel_words + i);
    for (i64 r = 0; r < count; r++) {
      const float* row = x + (first_row + r) * x_stride;
      if (gain) normalize(std::exchange(row, normed), m.inputs, gain, norm_bias, normed);
      if (m.rotated) rotate(std::exchange(row, normed), m.inputs, normed);
      Word* to = encoded + r * TERMS * stride;
      ranges[r] = encode<KIND>(row, m.inputs, to, TERMS == 2 ? to + stride : nullptr);
    }
    const MatrixUnit unit(KIND, count * TERMS, words);
    const i64 ROWS = (unit.on ? MATRIX_ROWS : tile_rows(KIND)) / TERMS;
    const i64 share = ceil_div(PANEL, ceil_div(count, ROWS));  // Each tile fetches its share of the next panel.
    alignas(64) float sums[MATRIX_ROWS * PANEL];
    for (i64 panel = first_panel; panel < end_panel; panel++) {
      for (const float* vector : {m.scale, m.sums, m.bias}) {
        for (i64 i = 0; vector && i < PANEL; i += 16) __builtin_prefetch(vector + panel * PANEL + i);
      }
      for (i64 top = 0; top < count; top += ROWS) {
        const i64 height = std::min(ROWS, count - top), at = (first_row + top) * m.outputs;
        const Word* weights = m.panels + panel * m.panel_words;
        Tile tile{encoded + top * TERMS * stride, stride, weights, words, sums, PANEL, m.group_size / 4};
        tile.ahead = weights + m.panel_words + top / ROWS * share * words, tile.ahead_step = share;
        for (i64 r = 0; r < height; r++) {
          for (i64 i = at + r * m.outputs + panel * PANEL, end = i + PANEL; i < end; i += 16) {
            __builtin_prefetch(out + i, 0, 2);
            if (add) __builtin_prefetch(add + i, 0, 2);
          }
        }
        unit.on ? MatrixUnit::multiply<KIND>(tile, height * TERMS) : multiply<KIND>(tile, height * TERMS);
        for (i64 r = 0; r < height; r++) {
          UNROLL for (int v = 0; v < VECTORS; v++) {
            const i64 column = panel * PANEL + v * LANES, left = m.outputs - column, to = at + r * m.outputs + column;
            Floats y = load(sums + r * TERMS * PANEL + v * LANES);
            if constexpr (TERMS == 2) y += load(sums + (2 * r + 1) * PANEL + v * LANES) * (1 / FINE);
            if constexpr (KIND >= INT8) y = y * ranges[top + r].step + load(m.sums + column) * ranges[top + r].base;
            if constexpr (KIND == INT8) y *= load(m.scale + column);
            if (m.bias) y += load(m.bias + column);
            if (activation == GELU) y = gelu(y);
            if (activation == SILU) y *= sigmoid(y);
            if (activation == RELU) y = larger(y, Floats{});
            if (add) y += load(add + to, left);
            store(out + to, y, left);
          }
        }
      }
    }
  }

  template <Kind KIND, int TERMS = 1>
  void run() const {
    const i64 threads = thread_count(), panels = ceil_div(matrix.outputs, PANEL);
    if (rows >= std::min<i64>(48 * threads, 512)) {  // Bound by arithmetic: threads take rows.
      const i64 blocks = round_up(ceil_div(rows, BLOCK), threads);
      const i64 unit = (KIND == INT8 || KIND == BF16) && has_matrix_unit() ? 16 : tile_rows(KIND);
      const i64 height = round_up(ceil_div(rows, blocks), unit / TERMS);
      for_tasks(ceil_div(rows, height), [&](i64 i) {
        block<KIND, TERMS>(i * height, std::min(height, rows - i * height), 0, panels);
      });
    } else {  // Bound by memory: threads take weights.
      for_shares(panels, [&](i64 first, i64 end) {
        for (i64 row = 0; row < rows; row += BLOCK) block<KIND, TERMS>(row, std::min(BLOCK, rows - row), first, end);
      });
    }
  }

  void operator()() const {
    switch (matrix.kind) {
      case FP32: return run<FP32>();
      case BF16: return run<BF16>();
      case INT8: return matrix.terms == 2 ? run<INT8, 2>() : run<INT8>();
      default: return run<INT4>();
    }
  }
};

// Fills a quantised matrix's `sums`, as its product with a row of ones.
struct SumWeights {
  Matrix matrix;

  void operator()() const {
    const i64 words = row_words(matrix.kind, matrix.inputs);
    Word* ones = (Word*)scratch(words);  // The caller's, which all threads read.
    memset(ones, 1, 4 * words);
    for_each(ceil_div(matrix.outputs, PANEL), [&](i64 panel) {
      float* sums = const_cast<float*>(matrix.sums) + panel * PANEL;
      const Tile tile{ones, 0, matrix.panels + panel * matrix.panel_words, words, sums, 0, matrix.group_size / 4};
      matrix.kind == INT8 ? multiply<INT8>(tile, 1) : multiply<INT4>(tile, 1);
    });
  }
};

struct Norm {
  const float* x;
  i64 rows, width;
  const float *gain, *bias;
  float* out;

  void operator()() const {
    for_each(rows, [&](i64 row) { normalize(x + row * width, width, gain, bias, out + row * width); });
  }
};

struct Embed {
  Matrix table;
  const i64 *tokens, *starts;
  i64 rows, count;
  const float* positions;
  i64 slots;
  float* out;

  float value(i64 token, i64 k) const {
    const Word* panel = table.panels + token / PANEL * table.panel_words;
    const i64 lane = token % PANEL;
    if (table.kind == FP32) return read<float>(panel + k * PANEL + lane);
    if (table.kind == BF16) {
      const uint32_t bits = (uint32_t)panel[k / 2 * PANEL + lane] >> k % 2 * 16 << 16;
      return read<float>(&bits);
    }
    if (table.kind == INT8) return (int8_t)(panel[k / 4 * PANEL + lane] >> k % 4 * 8) * table.scale[token];
    const Word* group = panel + k / table.group_size * (GROUP_HEADER + table.group_size / 8 * PANEL);
    const int nibble = group[GROUP_HEADER + k % table.group_size / 8 * PANEL + lane] >> k % 8 * 4 & 15;
    return (nibble - ((const uint8_t*)(group + PANEL))[lane]) * read<float>(group + lane);
  }

  void operator()() const {
    for_each(rows * count, [&](i64 i) {
      // A step cannot report a bad token without a wait, but it must not read outside the table.
      const i64 token = std::clamp<i64>(tokens[i], 0, table.outputs - 1);
      const float* position = positions + std::min(starts[i / count] + i % count, slots - 1) * table.inputs;
      for (i64 k = 0; k < table.inputs; k++) out[i * table.inputs + k] = value(token, k) + position[k];
    });
  }
};
