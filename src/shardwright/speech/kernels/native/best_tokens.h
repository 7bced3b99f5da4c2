// A step's suppression, timestamp rules, softmax and top-k in two passes over the logits, where torch takes twenty.
// whisper/decoding/filters.py is its reference, and says what each rule is for.
#pragma once
#include "simd.h"

struct BestTokens {
  const float* logits;  // [slots, width, size]
  i64 slots, width, size, slot_stride, row_stride;
  const float* suppressed;  // [slots, phases, padded]
  i64 phases, padded;
  const i64 *phase, *earliest, *min_end;
  const bool* timed;
  i64 first, after, end, reopened;  // The timestamps' ids, the end token's, and the phase in which it may be banned.
  i64 count;
  float* logprobs;  // [slots, width, count]
  i64* tokens;
  float* ending;  // If given, it takes the end token's log-probability, and that token is not among the best.

  static constexpr i64 BLOCK = 128;

  INLINE float highest(const float* from, const float* to) {
    Floats highs = all(-INFINITY);
    for (; from + LANES <= to; from += LANES) highs = larger(highs, load(from));
    float high = max_of(highs);
    for (; from < to; from++) high = std::max(high, *from);
    return high;
  }

  INLINE float mass(const float* from, const float* to, float high) {
    Floats total = {};
    for (; from + LANES <= to; from += LANES) total += two_to<float>((load(from) - high) * LOG2_E);
    float sum = sum_of(total);
    for (; from < to; from++) sum += std::exp(*from - high);
    return sum;
  }

  void choose(i64 slot, i64 row) const {
    const float* from = logits + slot * slot_stride + row % width * row_stride;
    const float* bans = suppressed + (slot * phases + phase[row]) * padded;
    float *scores = scratch(padded + padded / BLOCK), *highs = scores + padded, *stop = scores + size;
    float *times = scores + first, *added = scores + after;
    for (i64 i = 0; i < padded; i += LANES) store(scores + i, load(from + i, size - i) + load(bans + i));
    std::fill(times, scores + std::clamp(earliest[row], first, after), -INFINITY);
    if (phase[row] == reopened && earliest[row] <= min_end[slot]) scores[end] = -INFINITY;

    const float word = std::max(highest(scores, times), highest(added, stop));
    const float high = std::max(word, highest(times, added));
    float total = mass(times, added, high);
    if (timed[slot] && high + std::log(total) > word) {
      std::fill(scores, times, -INFINITY), std::fill(added, stop, -INFINITY);
    } else {
      for (float* at = scores; at < times; at += 16 * BLOCK) total += mass(at, std::min(at + 16 * BLOCK, times), high);
      total += mass(added, stop, high);
    }
    const float log_total = std::log(total);
    if (ending) ending[row] = std::exchange(scores[end], -INFINITY) - high - log_total;

    for (i64 i = 0; i < padded; i += BLOCK) highs[i / BLOCK] = highest(scores + i, scores + i + BLOCK);
    for (i64 i = row * count; i < (row + 1) * count; i++) {
      float* best_block = std::max_element(highs, highs + padded / BLOCK);
      float *block = scores + (best_block - highs) * BLOCK, *best = std::max_element(block, block + BLOCK);
      tokens[i] = best - scores;
      logprobs[i] = std::exchange(*best, -INFINITY) - high - log_total;
      *best_block = highest(block, block + BLOCK);
    }
  }

  void operator()() const {
    for_each(slots * width, [&](i64 row) { choose(row / width, row); });
  }
};
