// Intel's matrix unit, for int8 products of many rows. A panel already has its layout. Its sums are exact, so they are
// those of the vector unit, and results do not depend on which of the two made them.
#pragma once
#include "tile.h"

constexpr int MATRIX_ROWS = 32;

#ifdef HAS_AMX
#include <cpuid.h>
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

  MatrixUnit(i64 rows, i64 words) : on(rows > tile_rows(INT8) && words % 16 == 0 && has_matrix_unit()) {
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
#define STORE(from, to) asm volatile("tilestored %%tmm" #from ", (%0,%1,4)" ::"r"(to), "r"((i64)PANEL) : "memory")
#define ADD(sums, rows, weights) asm volatile("tdpbusd %tmm" #weights ", %tmm" #rows ", %tmm" #sums)

  // As multiply<INT8>, for up to MATRIX_ROWS rows and an `out_stride` of PANEL. It reads and writes whole 16s of rows.
  static void multiply(const Tile& tile, i64 count) {
    const i64 stride = tile.row_stride, lines = ceil_div(tile.ahead_step, 2);
    const Word* ahead = tile.ahead;
    for (int column = 0; column < PANEL; column += count > 16 ? 32 : PANEL) {
      asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
      for (i64 k = 0; k < tile.words; k += 16) {
        const Word *rows = tile.rows + k, *weights = tile.panel + k * PANEL + column;
        for (i64 i = count > 16 ? lines : 2 * lines; i > 0; i--, ahead += 16) __builtin_prefetch(ahead, 0, 2);
        LOAD(4, rows, stride);
        LOAD(6, weights, PANEL);
        ADD(0, 4, 6);
        LOAD(7, weights + 16, PANEL);
        ADD(1, 4, 7);
        if (count > 16) {
          LOAD(5, rows + 16 * stride, stride);
          ADD(2, 5, 6);
          ADD(3, 5, 7);
        } else {
          LOAD(5, weights + 32, PANEL);
          ADD(2, 4, 5);
          LOAD(6, weights + 48, PANEL);
          ADD(3, 4, 6);
        }
      }
      float *first = tile.out + column, *second = first + (count > 16 ? 16 * PANEL : 32);
      STORE(0, first);
      STORE(1, first + 16);
      STORE(2, second);
      STORE(3, second + 16);
    }
    for (i64 i = 0; i < count * PANEL; i += LANES) store(tile.out + i, to_floats(read<Ints>(tile.out + i)));
  }

#undef LOAD
#undef STORE
#undef ADD
};
#else
constexpr bool has_matrix_unit() { return false; }

struct MatrixUnit {
  static constexpr bool on = false;
  MatrixUnit(i64, i64) {}
  static void multiply(const Tile&, i64) {}
};
#endif
