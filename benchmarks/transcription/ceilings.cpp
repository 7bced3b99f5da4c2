// Prints this machine's limits on all threads: int8, bf16 and fp32 operations a second, then bytes read a second.
#include <cstdio>

#include "simd.h"

template <class Work>
static double best_rate(double amount, Work work) {
  double best = 0;
  for (int attempt = 0; attempt < 5; attempt++) {
    const double began = omp_get_wtime();
#pragma omp parallel
    work();
    best = std::max(best, amount * omp_get_max_threads() / (omp_get_wtime() - began));
  }
  return best;
}

// Twelve independent sums that never leave the registers.
template <class Sum, class Step>
static double products(int per_lane, Step step) {
  constexpr i64 ROUNDS = 5000000;
  return best_rate(2.0 * ROUNDS * 12 * LANES * per_lane, [&] {
    Sum sums[12] = {};
    Ints a = {}, b = {};
    for (i64 round = 0; round < ROUNDS; round++) {
      _Pragma("GCC unroll 12") for (int i = 0; i < 12; i++) {
        asm volatile("" : "+v"(a), "+v"(b));
        sums[i] = step(sums[i], a, b);
      }
    }
    _Pragma("GCC unroll 12") for (int i = 0; i < 12; i++) asm volatile("" ::"v"(sums[i]));
  });
}

int main(int, char** arguments) {
  printf("%g ", products<Ints>(4, [](Ints sum, Ints a, Ints b) { return dot_bytes(sum, a, b); }));
  printf("%g ", products<Floats>(2, [](Floats sum, Ints a, Ints b) { return dot_halves(sum, a, b); }));
  printf("%g ", products<Floats>(1, [](Floats sum, Ints a, Ints b) { return sum + (Floats)a * (Floats)b; }));
  // As many bytes as a decode step reads, so that the caches help as much as they can help the step.
  const i64 count = atoll(arguments[1]) / sizeof(Ints) / omp_get_max_threads();
  const std::vector<Ints> memory(count * omp_get_max_threads(), Ints{} + 1);
  printf("%g\n", best_rate(8.0 * count * sizeof(Ints), [&] {
           Ints seen = {};
           const Ints* ours = memory.data() + count * omp_get_thread_num();
           for (int pass = 0; pass < 8; pass++) {
             for (i64 i = 0; i < count; i++) seen ^= ours[i];
             asm volatile("" ::"v"(seen) : "memory");
           }
         }));
}
