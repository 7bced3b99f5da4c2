// What all x86-64 processors share.
#pragma once
#include <cpuid.h>
#include <immintrin.h>

static const bool IS_AMD = [] {
  unsigned highest, vendor, unused;
  return __get_cpuid(0, &highest, &vendor, &unused, &unused) && vendor == signature_AMD_ebx;
}();

static inline bool streams_past_caches() { return IS_AMD; }
