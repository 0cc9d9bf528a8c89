// Plain loops over short arrays, which compilers vectorise for NEON and SSE2.
#include "passes.h"

#include <algorithm>
#include <cstring>

namespace batchline {
namespace {

constexpr int64_t kChunk = 256;
constexpr int64_t kSide = 16;

void blend(Input in, Output out, int64_t bytes, const Weights& weights) {
  int64_t line = 0;
  for (const Weights::Run& run : weights.runs) {
    for (int64_t at = 0; at < bytes; at += kChunk) {
      const int64_t count = std::min(kChunk, bytes - at);
      int32_t sums[kChunk];
      std::fill_n(sums, count, 1 << (kWeightBits - 1));
      for (int64_t tap = 0; tap < run.count; ++tap) {
        const uint8_t* __restrict from = in[run.first + tap] + at;
        const int32_t weight = weights.values[run.offset + tap];
        for (int64_t i = 0; i < count; ++i) sums[i] += from[i] * weight;
      }
      uint8_t* __restrict to = out[line] + at;
      for (int64_t i = 0; i < count; ++i)
        to[i] = std::min(std::max(sums[i] >> kWeightBits, 0), 255);
    }
    ++line;
  }
}

// Interleaves a square's two halves. That rotates the 8 bits of each byte's position by one, so
// doing it four times swaps the row with the column.
inline void riffle(const uint8_t* __restrict from, uint8_t* __restrict to) {
  constexpr int64_t kHalf = kSide * kSide / 2;
  for (int64_t i = 0; i < kHalf; ++i) {
    to[2 * i] = from[i];
    to[2 * i + 1] = from[kHalf + i];
  }
}

void transpose_square(Input in, Output out) {
  uint8_t square[kSide * kSide], other[kSide * kSide];
  for (int64_t line = 0; line < kSide; ++line) std::memcpy(square + line * kSide, in[line], kSide);
  for (int twice = 0; twice < 2; ++twice) {
    riffle(square, other);
    riffle(other, square);
  }
  for (int64_t line = 0; line < kSide; ++line) std::memcpy(out[line], square + line * kSide, kSide);
}

void transpose(Input in, Output out, int64_t lines, int64_t bytes) {
  if (lines < kSide || bytes < kSide) {
    for (int64_t line = 0; line < lines; ++line)
      for (int64_t byte = 0; byte < bytes; ++byte) out[byte][line] = in[line][byte];
    return;
  }
  for (int64_t y = 0; y < lines; y += kSide) {
    for (int64_t x = 0; x < bytes; x += kSide) {
      const int64_t line = block_start(y, kSide, lines), byte = block_start(x, kSide, bytes);
      transpose_square(in.from(line, byte), out.from(byte, line));
    }
  }
}

}  // namespace

const Passes kPortablePasses{blend, transpose};

}  // namespace batchline
