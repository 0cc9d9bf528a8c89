#include "passes.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))
#define AVX2_INLINE __attribute__((target("avx2"), always_inline)) inline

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

AVX2_INLINE __m256i load(const uint8_t* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}

// Eight weighted sums, as their high and low parts.
struct Sums {
  __m256i high, low;

  AVX2_INLINE void add(__m256i words, __m256i high_weights, __m256i low_weights) {
    high = _mm256_add_epi32(high, _mm256_madd_epi16(words, high_weights));
    low = _mm256_add_epi32(low, _mm256_madd_epi16(words, low_weights));
  }

  AVX2_INLINE __m256i total() const {
    return _mm256_srai_epi32(_mm256_add_epi32(_mm256_slli_epi32(high, kLowBits), low), kWeightBits);
  }
};

// One output line. `Pairs` is half of `taps`, rounded up, or 0 if it is not known when compiling.
template <int64_t Pairs>
AVX2_INLINE void blend_line(Input in, int64_t taps, const WeightPair* __restrict weights,
                            uint8_t* __restrict to, int64_t bytes) {
  const int64_t pairs = Pairs ? Pairs : (taps + 1) / 2;
  const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << (kWeightBits - 1));
  const uint8_t* last = in[taps - 1];  // if it has no partner, it is its own, with a weight of 0
  for (int64_t x = 0; x < bytes; x += kBytes) {
    const int64_t at = block_start(x, kBytes, bytes);
    Sums a{zero, half}, b = a, c = a, d = a;
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const __m256i first = load(in[2 * pair] + at);
      const __m256i second = load((pair + 1 < pairs ? in[2 * pair + 1] : last) + at);
      const __m256i high = _mm256_set1_epi32(weights[pair].high);
      const __m256i low = _mm256_set1_epi32(weights[pair].low);
      const __m256i front = _mm256_unpacklo_epi8(first, second);
      a.add(_mm256_unpacklo_epi8(front, zero), high, low);
      b.add(_mm256_unpackhi_epi8(front, zero), high, low);
      const __m256i back = _mm256_unpackhi_epi8(first, second);
      c.add(_mm256_unpacklo_epi8(back, zero), high, low);
      d.add(_mm256_unpackhi_epi8(back, zero), high, low);
    }
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + at),
                        _mm256_packus_epi16(_mm256_packs_epi32(a.total(), b.total()),
                                            _mm256_packs_epi32(c.total(), d.total())));
  }
}

AVX2 void blend(Input in, Output out, int64_t bytes, const Weights& weights) {
  if (bytes < kBytes) return kPortablePasses.blend(in, out, bytes, weights);
  const std::vector<WeightPair> pairs = paired(weights.values);
  int64_t line = 0;
  for (const Weights::Run run : weights.runs) {
    const Input from = in.from(run.first);
    const WeightPair* pair = pairs.data() + run.offset / 2;
    uint8_t* to = out[line++];
    if (run.count <= 2) blend_line<1>(from, run.count, pair, to, bytes);
    else if (run.count <= 4) blend_line<2>(from, run.count, pair, to, bytes);
    else if (run.count <= 6) blend_line<3>(from, run.count, pair, to, bytes);
    else blend_line<0>(from, run.count, pair, to, bytes);
  }
}

// As in the portable transposition, with two squares side by side.
AVX2_INLINE void riffle(const __m256i* from, __m256i* to) {
  for (int64_t i = 0; i < kLines / 2; ++i) {
    to[2 * i] = _mm256_unpacklo_epi8(from[i], from[i + kLines / 2]);
    to[2 * i + 1] = _mm256_unpackhi_epi8(from[i], from[i + kLines / 2]);
  }
}

AVX2_INLINE void transpose_block(Input in, Output out) {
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
