// The one matrix product under every kernel: a few rows of activations by one panel of weights.
//
// A panel holds PANEL outputs as [words][PANEL], so a tile reads it in one straight run. An int4 panel is a run of
// groups, each PANEL fp32 scales, PANEL zero points of a byte, then the group's words.
//
// A row's sums are made in the same order however many rows share its tile, so results never depend on the batch.
#pragma once
#include "simd.h"

// KEYS is INT8 with the roles swapped: the panel is coded as activations are, and the rows are -127 to 127.
enum Kind : i64 { FP32, BF16, INT8, INT4, KEYS };

constexpr int GROUP_HEADER = PANEL + PANEL / 4;  // In words.
constexpr int LOOK_AHEAD = 1024;

// The most rows whose sums fit in registers.
constexpr int tile_rows(Kind kind) {
  if (kind == INT4) return LANES == 16 ? 3 : 2;
  return LANES == 16 || kind == FP32 ? 6 : 4;
}

struct Tile {
  const Word* rows;
  i64 row_stride;
  const Word* panel;
  i64 words;  // Of one row of activations.
  float* out;
  i64 out_stride;
  i64 group_words = 0;  // For int4: the words of activations that meet one group.
  // What to fetch into the cache meanwhile: `ahead_step` words for each word of a row.
  const Word* ahead = nullptr;
  i64 ahead_step = 0;
};

// Where dot_bytes has a BYTE_BIAS, `biases` gathers what it makes of activations that are all zero. Taking that from
// the sums leaves the exact products, for one more product that a whole row or column of the tile shares.
template <Kind KIND, int ROWS>
__attribute__((noinline)) static void multiply_rows(const Tile& tile) {
  using Sum = std::conditional_t<KIND == INT8 || KIND == KEYS, Ints, Floats>;
  const Word *rows = tile.rows, *panel = tile.panel, *ahead = tile.ahead;
  const i64 stride = tile.row_stride, words = tile.words, ahead_step = tile.ahead_step;
  Sum sums[ROWS][VECTORS];
  UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = Sum{};

  if constexpr (KIND == INT4) {
    for (i64 k = 0; k < words;) {
      const Word* header = panel;
      panel += GROUP_HEADER;
      Ints group[ROWS][VECTORS], zeros[VECTORS];
      [[maybe_unused]] Ints biases[VECTORS] = {};
      UNROLL for (int v = 0; v < VECTORS; v++) {
        zeros[v] = widen_bytes((const uint8_t*)(header + PANEL) + v * LANES) * 0x01010101;
        UNROLL for (int r = 0; r < ROWS; r++) group[r][v] = Ints{};
      }
      for (i64 end = k + tile.group_words; k < end; k += 2, panel += PANEL) {
        UNROLL for (int v = 0; v < VECTORS; v++) {
          Ints packed = read<Ints>(panel + v * LANES);
          Ints even = (Ints)((Bytes)(packed & 0x0f0f0f0f) - (Bytes)zeros[v]);
          Ints odd = (Ints)((Bytes)(packed >> 4 & 0x0f0f0f0f) - (Bytes)zeros[v]);
          if constexpr (BYTE_BIAS != 0) biases[v] = dot_bytes(biases[v], Ints{}, (Ints)((Bytes)even + (Bytes)odd));
          UNROLL for (int r = 0; r < ROWS; r++) {
            group[r][v] = dot_bytes(group[r][v], rows[r * stride + k] + Ints{}, even);
            group[r][v] = dot_bytes(group[r][v], rows[r * stride + k + 1] + Ints{}, odd);
          }
        }
      }
      UNROLL for (int v = 0; v < VECTORS; v++) UNROLL for (int r = 0; r < ROWS; r++) {
        if constexpr (BYTE_BIAS != 0) group[r][v] -= biases[v];
        sums[r][v] += to_floats(group[r][v]) * read<Floats>(header + v * LANES);
      }
    }
  } else {
    [[maybe_unused]] const bool streaming = streams_past_caches();
    constexpr bool BIASED = BYTE_BIAS != 0 && (KIND == INT8 || KIND == KEYS);
    [[maybe_unused]] Ints biases[KIND == KEYS ? ROWS : VECTORS] = {};
    for (i64 k = 0; k < words; k++, panel += PANEL) {
      if (ROWS > 2 && ahead) {
        UNROLL for (int line = 0; line < PANEL / 16; line++) {
          if (16 * line < ahead_step) __builtin_prefetch(ahead + k * ahead_step + 16 * line, 0, 2);
        }
      }
      if constexpr (ROWS <= 2) {  // These wait for memory, and the processor's own look-ahead is too short.
        const Word* later = panel + LOOK_AHEAD;
        UNROLL for (int line = 0; line < PANEL; line += 16) {
          streaming ? __builtin_prefetch(later + line, 0, 0) : __builtin_prefetch(later + line);
        }
      }
      Ints weights[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++) weights[v] = read<Ints>(panel + v * LANES);
      if constexpr (BIASED && KIND == INT8) {
        UNROLL for (int v = 0; v < VECTORS; v++) biases[v] = dot_bytes(biases[v], Ints{}, weights[v]);
      }
      UNROLL for (int r = 0; r < ROWS; r++) {
        Ints a = rows[r * stride + k] + Ints{};
        if constexpr (BIASED && KIND == KEYS) biases[r] = dot_bytes(biases[r], Ints{}, a);
        UNROLL for (int v = 0; v < VECTORS; v++) {
          if constexpr (KIND == FP32) sums[r][v] += (Floats)a * (Floats)weights[v];
          if constexpr (KIND == BF16) sums[r][v] = dot_halves(sums[r][v], a, weights[v]);
          if constexpr (KIND == INT8) sums[r][v] = dot_bytes(sums[r][v], a, weights[v]);
          if constexpr (KIND == KEYS) sums[r][v] = dot_bytes(sums[r][v], weights[v], a);
        }
      }
    }
    if constexpr (BIASED) {
      UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++) {
        sums[r][v] -= biases[KIND == KEYS ? r : v];
      }
    }
  }
  float* out = tile.out;
  const i64 out_stride = tile.out_stride;
  UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++) {
    store(out + r * out_stride + v * LANES, __builtin_convertvector(sums[r][v], Floats));
  }
}

// `count` rows, at most tile_rows(KIND).
template <Kind KIND, int ROWS = tile_rows(KIND)>
INLINE void multiply(const Tile& tile, i64 count) {
  if (count == ROWS) return multiply_rows<KIND, ROWS>(tile);
  if constexpr (ROWS > 1) multiply<KIND, ROWS - 1>(tile, count);
}
