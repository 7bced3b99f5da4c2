// Intel's matrix unit. A panel already has its layout. Its int8 sums are exact, and so are those of the vector unit,
// which keeps the products of few rows. Its bf16 sums round otherwise, so there it takes any number of rows.
#pragma once
#include "tile.h"

constexpr int MATRIX_ROWS = 32;

#ifdef HAS_AMX
#include <sys/syscall.h>
#include <unistd.h>

// Linux makes a process ask before it uses the unit's registers.
static bool has_matrix_unit() {
  static const bool granted = [] {
    unsigned a, b, c, d;
    constexpr int REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 24 & 3) == 3 &&
           syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
  }();
  return granted;
}

// Holds the unit, with eight registers of 16 rows of 16 words. torch sets it up otherwise for its own products.
struct MatrixUnit {
  const bool on;

  MatrixUnit(Kind kind, i64 rows, i64 words)
      : on((kind == BF16 || (kind == INT8 && rows > tile_rows(INT8))) && words % 16 == 0 && has_matrix_unit()) {
    static constexpr struct alignas(64) {
      uint8_t palette[16];
      uint16_t bytes[16];
      uint8_t rows[16];
    } shapes = {{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    if (on) asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  ~MatrixUnit() {
    if (on) asm volatile("tilerelease");
  }

#define LOAD(to, from, words) asm volatile("tileloadd (%0,%1,4), %%tmm" #to ::"r"(from), "r"((i64)(words)) : "memory")
#define STORE(from, to) asm volatile("tilestored %%tmm" #from ", (%0,%1,4)" ::"r"(to), "r"(tile.out_stride) : "memory")
#define ADD_BY(name, sums, rows, weights) asm volatile(name " %tmm" #weights ", %tmm" #rows ", %tmm" #sums)
#define ADD(...)                                              \
  if constexpr (KIND == INT8) ADD_BY("tdpbusd", __VA_ARGS__); \
  if constexpr (KIND == KEYS) ADD_BY("tdpbsud", __VA_ARGS__); \
  if constexpr (KIND == BF16) ADD_BY("tdpbf16ps", __VA_ARGS__)

  // For up to MATRIX_ROWS rows. It reads and writes whole sixteens of them.
  template <Kind KIND>
  static void multiply(const Tile& tile, i64 count) {
    const i64 stride = tile.row_stride, lines = round_up(ceil_div(tile.ahead_step, 2), 4);
    const Word* ahead = tile.ahead;
    for (int column = 0; column < PANEL; column += count > 16 ? 32 : PANEL) {
      asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
      for (i64 k = 0; k < tile.words; k += 16) {
        const Word *rows = tile.rows + k, *weights = tile.panel + k * PANEL + column;
        // Many rows fetch their share of the next panel. A few wait for memory, and fetch just ahead.
        const auto fetch = [&](int part) {
          if (count > 16) {
            for (i64 i = 0; i < lines / 4; i++, ahead += 16) __builtin_prefetch(ahead, 0, 2);
          } else if (ahead) {
            UNROLL for (int i = 0; i < 16; i++) __builtin_prefetch(weights + LOOK_AHEAD + (16 * part + i) * 16);
          }
        };
        LOAD(4, rows, stride);
        fetch(0);
        LOAD(6, weights, PANEL);
        ADD(0, 4, 6);
        fetch(1);
        LOAD(7, weights + 16, PANEL);
        ADD(1, 4, 7);
        fetch(2);
        if (count > 16) {
          LOAD(5, rows + 16 * stride, stride);
          ADD(2, 5, 6);
          fetch(3);
          ADD(3, 5, 7);
        } else {
          LOAD(5, weights + 32, PANEL);
          ADD(2, 4, 5);
          fetch(3);
          LOAD(6, weights + 48, PANEL);
          ADD(3, 4, 6);
        }
      }
      float *first = tile.out + column, *second = first + (count > 16 ? 16 * tile.out_stride : 32);
      STORE(0, first);
      STORE(1, first + 16);
      STORE(2, second);
      STORE(3, second + 16);
    }
    for (float* row = tile.out; KIND != BF16 && row < tile.out + count * tile.out_stride; row += tile.out_stride) {
      UNROLL for (int i = 0; i < PANEL; i += LANES) store(row + i, to_floats(read<Ints>(row + i)));
    }
  }

#undef LOAD
#undef STORE
#undef ADD
#undef ADD_BY
};
#else
constexpr bool has_matrix_unit() { return false; }

struct MatrixUnit {
  static constexpr bool on = false;
  MatrixUnit(Kind, i64, i64) {}
  template <Kind>
  static void multiply(const Tile&, i64) {}
};
#endif
