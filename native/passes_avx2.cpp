#include "passes.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))

namespace batchline {
namespace {

constexpr int64_t kBytes = 32;
constexpr int64_t kLines = 16;

// The quick multiplication takes 16-bit numbers, two lines at a time. So a weight is cut into a
// high and a low part, whose sums are put together at the end.
constexpr int kLowBits = 11;

struct WeightPair {
  uint32_t high, low;
};

std::vector<WeightPair> paired(const std::vector<int32_t>& values) {
  constexpr int32_t kLow = (1 << kLowBits) - 1;
  const auto both = [](uint32_t first, uint32_t second) { return (first & 0xFFFF) | second << 16; };
  std::vector<WeightPair> pairs(values.size() / 2);
  for (size_t i = 0; i < pairs.size(); ++i) {
    const int32_t first = values[2 * i], second = values[2 * i + 1];
    pairs[i] = {both(first >> kLowBits, second >> kLowBits), both(first & kLow, second & kLow)};
  }
  return pairs;
}

AVX2 inline __m256i load(const uint8_t* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}

AVX2 inline __m256i blend_block(Input in, int64_t taps, const WeightPair* pair) {
  const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << (kWeightBits - 1));
  __m256i highs[4] = {zero, zero, zero, zero}, lows[4] = {half, half, half, half};
  for (int64_t tap = 0; tap < taps; tap += 2, ++pair) {
    const __m256i first = load(in[tap]), second = load(in[tap + (tap + 1 < taps)]);
    const __m256i front = _mm256_unpacklo_epi8(first, second);
    const __m256i back = _mm256_unpackhi_epi8(first, second);
    const __m256i words[4] = {_mm256_unpacklo_epi8(front, zero), _mm256_unpackhi_epi8(front, zero),
                              _mm256_unpacklo_epi8(back, zero), _mm256_unpackhi_epi8(back, zero)};
    const __m256i high = _mm256_set1_epi32(pair->high), low = _mm256_set1_epi32(pair->low);
    for (int i = 0; i < 4; ++i) {
      highs[i] = _mm256_add_epi32(highs[i], _mm256_madd_epi16(words[i], high));
      lows[i] = _mm256_add_epi32(lows[i], _mm256_madd_epi16(words[i], low));
    }
  }
  __m256i sums[4];
  for (int i = 0; i < 4; ++i) {
    const __m256i sum = _mm256_add_epi32(_mm256_slli_epi32(highs[i], kLowBits), lows[i]);
    sums[i] = _mm256_srai_epi32(sum, kWeightBits);
  }
  return _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]),
                             _mm256_packs_epi32(sums[2], sums[3]));
}

AVX2 void blend(Input in, Output out, int64_t bytes, const Weights& weights) {
  if (bytes < kBytes) return kPortablePasses.blend(in, out, bytes, weights);
  const std::vector<WeightPair> pairs = paired(weights.values);
  int64_t line = 0;
  for (const Weights::Run run : weights.runs) {
    const WeightPair* pair = pairs.data() + run.offset / 2;
    uint8_t* to = out[line++];
    for (int64_t x = 0; x < bytes; x += kBytes) {
      const int64_t at = block_start(x, kBytes, bytes);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + at),
                          blend_block(in.from(run.first, at), run.count, pair));
    }
  }
}

// As in the portable transposition, with two squares side by side.
AVX2 inline void riffle(const __m256i* from, __m256i* to) {
  for (int64_t i = 0; i < kLines / 2; ++i) {
    to[2 * i] = _mm256_unpacklo_epi8(from[i], from[i + kLines / 2]);
    to[2 * i + 1] = _mm256_unpackhi_epi8(from[i], from[i + kLines / 2]);
  }
}

AVX2 inline void transpose_block(Input in, Output out) {
  __m256i block[kLines], other[kLines];
  for (int64_t line = 0; line < kLines; ++line) block[line] = load(in[line]);
  riffle(block, other);
  riffle(other, block);
  riffle(block, other);
  riffle(other, block);
  for (int64_t line = 0; line < kLines; ++line) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out[line]), _mm256_castsi256_si128(block[line]));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out[line + kLines]),
                     _mm256_extracti128_si256(block[line], 1));
  }
}

AVX2 void transpose(Input in, Output out, int64_t lines, int64_t bytes) {
  if (lines < kLines || bytes < kBytes) return kPortablePasses.transpose(in, out, lines, bytes);
  for (int64_t y = 0; y < lines; y += kLines) {
    for (int64_t x = 0; x < bytes; x += kBytes) {
      const int64_t line = block_start(y, kLines, lines), byte = block_start(x, kBytes, bytes);
      transpose_block(in.from(line, byte), out.from(byte, line));
    }
  }
}

constexpr Passes kPasses{blend, transpose};

}  // namespace

const Passes* avx2_passes() { return __builtin_cpu_supports("avx2") ? &kPasses : nullptr; }

}  // namespace batchline

#else

const batchline::Passes* batchline::avx2_passes() { return nullptr; }

#endif
