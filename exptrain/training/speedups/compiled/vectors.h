// The widest vectors that the processor has.

#pragma once

// Six rows of `kMostVectors` sums, and their operands, fill the registers.
#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kMostVectors = 4;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32, kMostVectors = 2;
#else
constexpr int kVectorBytes = 16, kMostVectors = 2;
#endif
