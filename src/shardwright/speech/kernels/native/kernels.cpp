// The library's entry points. It depends on no part of torch, so a build outlives torch's releases.
//
// A kernel is a struct of 64-bit arguments. It shares its loops among the threads. A tape is a list of
// kernels, each an operation number and its struct in RECORD words; backend.py writes them.
#include "attention.h"
#include "best_tokens.h"
#include "conformer.h"
#include "linear.h"

constexpr i64 RECORD = 24;

template <class Kernel>
static void call(const i64* arguments) {
  static_assert(sizeof(Kernel) < RECORD * sizeof(i64));
  Kernel kernel;
  memcpy(&kernel, arguments, sizeof kernel);
  kernel();
}

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

EXPORT void run_tape(const i64* tape, i64 count, i64 threads, Lender lender) {
  static constexpr void (*operations[])(const i64*) = {
      call<Linear>,         call<SumWeights>,    call<Norm>,       call<Embed>,
      call<PackHeads>,      call<Attend>,        call<SelfAttend>, call<BestTokens>,
      call<RelativeAttend>, call<GatedConvolve>, call<Subsample>,  call<LstmCell>};
  const auto play = [&] {
    for (const i64* record = tape; record < tape + count * RECORD; record += RECORD) operations[record[0]](record + 1);
  };
  lender && threads > 1 ? Team::with_lent(lender, threads, play) : Team::with_own(threads, play);
}

EXPORT i64 panel_width() { return PANEL; }

EXPORT i64 head_words(i64 kind, i64 positions, i64 width) {
  if (kind == INT8) return ByteHead(positions, width).size;
  return kind == FP32 ? HeadLayout<float>(positions, width).size : HeadLayout<Half>(positions, width).size;
}
