// Attention in int8, for a model that is int8 throughout: half the cache of bf16, and twice the rate of products.
//
// Keys and values have a scale and an offset for each channel. A key's scale moves to the query, and its offset drops
// out of the softmax. The softmax's weights have a scale for each span of positions, so that one strong peak does not
// round all the weak positions to zero.
#pragma once
#include "amx.h"
#include "tile.h"

struct ByteHead {
  static constexpr i64 SPAN = 128;
  i64 positions, width, padded, channels, key_words, keys_at, values_at, size;

  // In words: `channels` key scales, value scales and value offsets; the keys' panels; the values' panels.
  ByteHead(i64 positions, i64 width)
      : positions(positions),
        width(width),
        padded(round_up(positions, SPAN)),
        channels(round_up(width, PANEL)),
        key_words(ceil_div(width, 4)),
        keys_at(3 * channels),
        values_at(keys_at + padded * key_words),
        size(values_at + channels * padded / 4) {}

  // A word of weights or values holds four positions that lie LANES apart, so four vectors join with no shuffle.
  INLINE Ints join(const Ints (&parts)[4]) { return parts[0] | parts[1] << 8 | parts[2] << 16 | parts[3] << 24; }

  // Copy `from` to `levels [padded, channels]`, moved and scaled to fill -127 to 127.
  void to_levels(const float* from, i64 stride, float* levels, float* scales, float* offsets) const {
    float *lows = scales, *highs = offsets;
    std::fill_n(lows, channels, INFINITY), std::fill_n(highs, channels, -INFINITY);
    for (i64 p = 0; p < positions; p++) {
      for (i64 c = 0; c < channels; c += LANES) {
        __builtin_prefetch(from + (p + 12) * stride + c);
        const Floats x = load(from + p * stride + c, width - c);
        store(levels + p * channels + c, x);
        store(lows + c, smaller(load(lows + c), x)), store(highs + c, larger(load(highs + c), x));
      }
    }
    for (i64 c = 0; c < channels; c += LANES) {
      const Floats low = load(lows + c), high = load(highs + c), offset = (low + high) / 2;
      const Floats scale = larger(all(1e-20f), (high - low) / 254), inverse = 1 / scale;
      store(scales + c, scale), store(offsets + c, offset);
      for (float* x = levels + c; x < levels + positions * channels; x += channels) {
        store(x, smaller(larger((load(x) - offset) * inverse, all(-127.f)), all(127.f)));
      }
    }
    std::fill(levels + positions * channels, levels + padded * channels, 0.f);
  }

  void pack_keys(const float* from, i64 stride, Word* head) const {
    float *levels = scratch((padded + 1 + PANEL) * channels), *offsets = levels + padded * channels;
    Word* block = (Word*)(offsets + channels);
    to_levels(from, stride, levels, (float*)head, offsets);
    for (i64 first = 0; first < padded; first += PANEL) {
      for (i64 i = 0; i < PANEL * channels; i += LANES) {
        write((uint8_t*)block + i, to_bytes(nearest(load(levels + first * channels + i)) + 128));
      }
      Word* to = head + keys_at + first * key_words;
      for (i64 k = 0; k < key_words; k++) {
        for (i64 p = 0; p < PANEL; p++) to[k * PANEL + p] = block[p * channels / 4 + k];
      }
    }
  }

  void pack_values(const float* from, i64 stride, Word* head) const {
    float* levels = scratch(padded * channels);
    to_levels(from, stride, levels, (float*)head + channels, (float*)head + 2 * channels);
    for (i64 word = 0; word < padded / 4; word++) {
      const float* first = levels + (word / LANES * 4 * LANES + word % LANES) * channels;
      for (i64 c = 0; c < channels; c += LANES) {
        Ints parts[4];
        UNROLL for (int i = 0; i < 4; i++) parts[i] = nearest(load(first + i * LANES * channels + c)) & 255;
        write(head + values_at + (c / PANEL * padded / 4 + word) * PANEL + c % PANEL, join(parts));
      }
    }
  }

  template <Kind KIND, i64 ROWS>
  INLINE void product(const Tile& tile, i64 count) {
    ROWS > tile_rows(KIND) ? MatrixUnit::multiply<KIND>(tile, count) : multiply<KIND>(tile, count);
  }

  // The score in a span that gets the weight 255. A weight doubles for each `octave` of score.
  INLINE float peak_of(const float* scores, float octave) {
    Floats highs = all(-INFINITY), blends = highs;
    UNROLL for (i64 i = 0; i < SPAN; i += 2 * LANES) {
      const Floats a = load(scores + i), b = load(scores + i + LANES), high = larger(a, b);
      highs = larger(highs, high), blends = larger(blends, 3 * high + smaller(a, b));
    }
    // Where a pair's two weights must share the 255: log2(1 + 2^d) <= max(1 / 8, 1 + d / 4) for d <= 0.
    return max_of(PAIRS_SATURATE ? larger(highs + octave / 8, blends / 4 + octave) : highs);
  }

  // At most ROWS queries: tile_rows(INT8), or 16 while the matrix unit is held. `bias`, if there is one, is added to
  // each position's scores.
  template <i64 ROWS>
  void attend(const Word* head, const float* q, i64 stride, i64 count, const float* bias, float* out,
              i64 out_stride) const {
    const float scale = LOG2_E / std::sqrt((float)width);  // From products with the keys to powers of two.
    const i64 spans = padded / SPAN, span_stride = round_up(spans, LANES), weight_stride = padded / 4 + 16;
    float* scores = scratch(ROWS * (SPAN + PANEL + channels + weight_stride + span_stride + spans * LANES));
    float *mixed = scores + ROWS * SPAN, *peaks = mixed + ROWS * PANEL, *totals = peaks + ROWS * span_stride;
    Word *queries = (Word*)(totals + ROWS * spans * LANES), *weights = queries + ROWS * channels;
    const float *key_scales = (const float*)head, *value_scales = key_scales + channels;
    float steps[ROWS];

    for (i64 r = 0; r < count; r++) {
      const auto scaled = [&](i64 c) { return load(q + r * stride + c, width - c) * load(key_scales + c); };
      for (i64 c = 0; c < width; c += 16) __builtin_prefetch(q + (r + ROWS) * stride + c);  // The next tile's.
      for (i64 c = 0; c < width; c += 16) __builtin_prefetch(out + r * out_stride + c, 1);
      Floats most = all(1e-30f);
      for (i64 c = 0; c < width; c += LANES) {
        most = larger(most, absolute(scaled(c)));
        if (PAIRS_SATURATE) most = larger(most, absolute(pair_sums(scaled(c))));
      }
      const float step = max_of(most) / 127;
      for (i64 c = 0; c < width; c += LANES) {
        write((uint8_t*)(queries + r * channels) + c, to_bytes(nearest(scaled(c) * (1 / step))));
      }
      steps[r] = step * scale;
      std::fill_n(peaks + r * span_stride, span_stride, -INFINITY);
    }
    for (i64 span = 0, first = 0; span < spans; span++, first += SPAN) {
      for (i64 p = 0; p < SPAN && first + p < positions; p += PANEL) {
        const Word* keys = head + keys_at + (first + p) * key_words;
        product<KEYS, ROWS>({queries, channels, keys, key_words, scores + p, SPAN}, count);
      }
      for (i64 r = 0; r < count; r++) {
        float* row = scores + r * SPAN;
        for (i64 p = 0; bias && p < SPAN; p += LANES) {
          store(row + p, load(row + p) + load(bias + first + p, positions - first - p) * (LOG2_E / steps[r]));
        }
        if (first + SPAN > positions) std::fill(row + positions - first, row + SPAN, -INFINITY);
        peaks[r * span_stride + span] = peak_of(row, 1 / steps[r]);
      }
      for (i64 r = 0; r < count; r++) {
        const float step = steps[r], top = peaks[r * span_stride + span] * step;
        Ints total = {};
        UNROLL for (i64 i = 0; i < SPAN; i += 4 * LANES) {
          Ints parts[4];
          UNROLL for (int j = 0; j < 4; j++) {
            parts[j] = nearest(two_to<uint8_t>(load(scores + r * SPAN + i + j * LANES) * step - top, 255));
            total += parts[j];
          }
          write(weights + r * weight_stride + (first + i) / 4, join(parts));
        }
        store(totals + (r * spans + span) * LANES, to_floats(total));
      }
    }
    for (i64 r = 0; r < count; r++) {  // Each span's peak becomes the share of one step of its weights.
      float* shares = peaks + r * span_stride;
      const float peak = *std::max_element(shares, shares + spans);
      Floats total = {};
      for (i64 i = 0; i < spans; i += LANES) store(shares + i, two_to<float>((load(shares + i) - peak) * steps[r]));
      for (i64 span = 0; span < spans; span++) total += load(totals + (r * spans + span) * LANES) * shares[span];
      steps[r] = 1 / sum_of(total);
    }
    for (i64 first = 0; first < width; first += PANEL) {
      Floats sums[ROWS][VECTORS] = {};
      for (i64 span = 0; span < spans; span++) {
        const Word* values = head + values_at + first * padded / 4 + span * SPAN / 4 * PANEL;
        const i64 words = std::min(SPAN, round_up(positions - span * SPAN, 4 * LANES)) / 4;
        product<INT8, ROWS>({weights + span * SPAN / 4, weight_stride, values, words, mixed, PANEL}, count);
        for (i64 r = 0; r < count; r++) {
          const float share = peaks[r * span_stride + span];
          UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] += load(mixed + r * PANEL + v * LANES) * share;
        }
      }
      for (i64 r = 0; r < count; r++) {
        for (i64 v = 0, c = first; v < VECTORS; v++, c += LANES) {
          const Floats y = sums[r][v] * steps[r] * load(value_scales + c) + load(value_scales + channels + c);
          store(out + r * out_stride + c, y, width - c);
        }
      }
    }
  }
};
