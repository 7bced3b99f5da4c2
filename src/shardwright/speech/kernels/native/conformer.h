// What a conformer and a transducer have beside their products. reference.py says what each kernel computes.
#pragma once
#include "attention.h"

// A thread packs one head of one sequence, and attends to it while it is in the cache.
struct RelativeAttend {
  Kind kind;
  const float* qkv;
  const i64* bounds;
  i64 sequences, heads, width;
  Distances distances;
  float* out;

  template <class T>
  void run() const {
    static thread_local std::vector<Ints> packed;
    constexpr i64 ROWS = tile_rows(kind_of<T>);
    const i64 model = heads * width, parts = ceil_div(thread_count(), sequences * heads);
    for_tasks(sequences * heads * parts, [&](i64 task) {
      const i64 sequence = task / parts / heads, head = task / parts % heads;
      const i64 first = bounds[sequence], count = bounds[sequence + 1] - first;
      const HeadLayout<T> layout(count, width);
      if ((i64)packed.size() * LANES < layout.size) packed.resize(ceil_div(layout.size, LANES));
      const float* q = qkv + 3 * first * model;
      const PackHeads pack{kind, q + model, 3 * model, 1, count, heads, width, (Word*)packed.data(), 0};
      for (i64 panel = 0; panel < layout.padded / PANEL; panel++) pack.pack_panel<T>(0, panel, head);
      Attend attend{kind, q, 3 * model, 1, count, count, heads, width, pack.cache};
      attend.out = out + first * model;
      for (i64 i = task % parts * ROWS; i < count; i += parts * ROWS) {
        attend.tile<T>(0, head, i, std::min(ROWS, count - i), &distances);
      }
    });
  }

  void operator()() const { kind == FP32 ? run<float>() : run<Half>(); }
};

struct GatedConvolve {
  const float* x;  // [rows, values then gates]
  const i64* bounds;
  i64 sequences, channels;
  const float *filter, *bias;
  i64 taps;
  float* out;

  static constexpr i64 BLOCK = 128;  // The channels in one thread's task.

  void operator()() const {
    const i64 blocks = ceil_div(channels, BLOCK), reach = taps / 2;
    for_tasks(sequences * blocks, [&](i64 task) {
      const i64 first = bounds[task / blocks], count = bounds[task / blocks + 1] - first;
      const i64 start = task % blocks * BLOCK, left = channels - start;
      float *weights = scratch((count + 2 * reach + taps) * BLOCK), *gated = weights + taps * BLOCK;
      for (i64 k = 0; k < taps; k++) {
        const float* tap = filter + k * channels + start;
        for (i64 c = 0; c < BLOCK; c += LANES) store(weights + k * BLOCK + c, load(tap + c, left - c));
      }
      std::fill_n(gated, reach * BLOCK, 0.f), std::fill_n(gated + (reach + count) * BLOCK, reach * BLOCK, 0.f);
      for (i64 t = 0; t < count; t++) {
        const float* row = x + 2 * (first + t) * channels + start;
        for (i64 c = 0; c < BLOCK; c += LANES) {
          __builtin_prefetch(row + 8 * channels + c), __builtin_prefetch(row + 9 * channels + c);
          store(gated + (reach + t) * BLOCK + c, load(row + c, left - c) * sigmoid(load(row + channels + c, left - c)));
        }
      }
      for (i64 t = 0; t < count; t++) {
        for (i64 c = 0; c < BLOCK; c += 4 * LANES) {
          Floats sums[4];
          UNROLL for (int v = 0; v < 4; v++) sums[v] = load(bias + start + c + v * LANES, left - c - v * LANES);
          for (i64 k = 0; k < taps; k++) {
            UNROLL for (int v = 0; v < 4; v++) {
              sums[v] += load(weights + k * BLOCK + c + v * LANES) * load(gated + (t + k) * BLOCK + c + v * LANES);
            }
          }
          float* to = out + (first + t) * channels + start + c;
          UNROLL for (int v = 0; v < 4; v++) store(to + v * LANES, sums[v] * sigmoid(sums[v]), left - c - v * LANES);
        }
      }
    });
  }
};

// A filter is [3 frames, 3 bins, channels]. The opening layer's output is large, so only three of its frames exist.
struct Subsample {
  const float* x;  // [frames, bins, channels], or [frames, bins] with an opening layer.
  i64 frames, bins, channels;
  const float *opening, *opening_bias, *filter, *bias;
  float* out;

  // One frame of output from three of input, of which those beyond an end are null.
  template <bool OPENING>
  void convolve(const float* const (&rows)[3], i64 bins, float* to) const {
    for (i64 c = 0, left = channels; c < channels; c += LANES, left -= LANES) {
      Floats weights[9];
      UNROLL for (int k = 0; k < 9; k++) weights[k] = load((OPENING ? opening : filter) + k * channels + c, left);
      const Floats offset = load((OPENING ? opening_bias : bias) + c, left);
      for (i64 bin = 0; bin < bins; bin += 2) {
        Floats sum = offset;
        UNROLL for (int t = 0; t < 3; t++) UNROLL for (int f = 0; f < 3; f++) {
          const i64 at = bin + f - 1;
          if (!rows[t] || at < 0 || at >= bins) continue;
          sum += weights[3 * t + f] * (OPENING ? all(rows[t][at]) : load(rows[t] + at * channels + c, left));
        }
        store(to + bin / 2 * channels + c, OPENING ? larger(sum, Floats{}) : sum, left);
      }
    }
  }

  void run(i64 first, i64 end, i64 count) const {
    const i64 width = opening ? ceil_div(bins, 2) : bins;
    float* held = scratch(3 * width * channels);
    i64 holds[3] = {-1, -1, -1};
    const auto input = [&](i64 t, i64 size) { return t < 0 || t >= frames ? nullptr : x + t * size; };
    const auto frame = [&](i64 t) -> const float* {
      if (!opening) return input(t, bins * channels);
      if (t < 0 || t >= count) return nullptr;
      float* to = held + t % 3 * width * channels;
      if (std::exchange(holds[t % 3], t) != t) {
        convolve<true>({input(2 * t - 1, bins), input(2 * t, bins), input(2 * t + 1, bins)}, bins, to);
      }
      return to;
    };
    for (i64 t = 2 * first; t < 2 * end; t += 2) {
      convolve<false>({frame(t - 1), frame(t), frame(t + 1)}, width, out + t / 2 * ceil_div(width, 2) * channels);
    }
  }

  void operator()() const {
    const i64 count = opening ? ceil_div(frames, 2) : frames;
    for_shares(ceil_div(count, 2), [&](i64 first, i64 end) { run(first, end, count); });
  }
};

struct LstmCell {
  const float *gates, *cell;
  i64 rows, width, cell_stride;
  float* out;

  INLINE Floats hyperbolic_tangent(Floats x) { return 2 * sigmoid(2 * x) - 1; }

  void operator()() const {
    for_each(rows, [&](i64 row) {
      for (i64 c = 0, left = width; c < width; c += LANES, left -= LANES) {
        const auto gate = [&](int number) { return load(gates + (4 * row + number) * width + c, left); };
        const Floats kept = sigmoid(gate(1)) * load(cell + row * cell_stride + c, left);
        const Floats next = kept + sigmoid(gate(0)) * hyperbolic_tangent(gate(2));
        store(out + 2 * row * width + c, sigmoid(gate(3)) * hyperbolic_tangent(next), left);
        store(out + (2 * row + 1) * width + c, next, left);
      }
    });
  }
};
