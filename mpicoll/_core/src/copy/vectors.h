// The vector operations of the instruction set being compiled for. Only kernels.cpp includes this.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "copy/kernels.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace mpicoll::copy {
namespace {

#if defined(__AVX512VBMI__)
constexpr int kVector = 64, kShuffle = 64;
#elif defined(__AVX2__)
constexpr int kVector = 32, kShuffle = 16;
#elif defined(__SSSE3__) || defined(__aarch64__)
constexpr int kVector = 16, kShuffle = 16;
#else
constexpr int kVector = 16, kShuffle = 0;
#endif

// The unsigned integer that an item is made of.
template <int Item>
struct Word {
    using type = std::uint64_t;
};
template <>
struct Word<1> {
    using type = std::uint8_t;
};
template <>
struct Word<2> {
    using type = std::uint16_t;
};
template <>
struct Word<4> {
    using type = std::uint32_t;
};

template <int Item, int Bytes>
struct VectorOf {
    typedef typename Word<Item>::type type __attribute__((vector_size(Bytes)));
};
template <int Item, int Bytes>
using Vector = typename VectorOf<Item, Bytes>::type;

template <typename Value>
MPICOLL_INLINE Value load(const void* from) {
    Value value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <typename Value>
MPICOLL_INLINE void store(void* to, Value value) {
    std::memcpy(to, &value, sizeof value);
}

template <int Bytes>
MPICOLL_INLINE void move(char* dst, const char* src) {
    if constexpr (Bytes < 16) {
        store(dst, load<typename Word<Bytes>::type>(src));
    } else if constexpr (Bytes <= kVector) {
        store(dst, load<Vector<8, Bytes>>(src));
    } else {
        move<Bytes / 2>(dst, src);
        move<Bytes / 2>(dst + Bytes / 2, src + Bytes / 2);
    }
}

// Writes an aligned line past the cache. Arm cores do so unasked once they see whole lines.
MPICOLL_INLINE void stream_line(char* dst, const char* src) {
#pragma GCC unroll 4
    for (int at = 0; at < kLine; at += kVector) {
#if defined(__AVX512VBMI__)
        _mm512_stream_si512(reinterpret_cast<__m512i*>(dst + at), load<__m512i>(src + at));
#elif defined(__AVX2__)
        _mm256_stream_si256(reinterpret_cast<__m256i*>(dst + at), load<__m256i>(src + at));
#elif defined(__SSE2__)
        _mm_stream_si128(reinterpret_cast<__m128i*>(dst + at), load<__m128i>(src + at));
#else
        move<kVector>(dst + at, src + at);
#endif
    }
}

// Which word of a:b is word `at` of their zip. Sizes are in words.
constexpr int zip_source(int at, int item, int lane, int vector, bool high) {
    const int slot = at % lane / item;
    return slot % 2 * vector + at / lane * lane + high * lane / 2 + slot / 2 * item + at % item;
}

// Within each lane, alternates the items from the low or high halves of a and b.
template <int Item, int Lane, bool High, typename V, int... At>
MPICOLL_INLINE V zip(V a, V b, std::integer_sequence<int, At...>) {
    constexpr int words = sizeof...(At), word = sizeof(V) / words;
#if defined(__clang__)
    return __builtin_shufflevector(a, b, zip_source(At, Item / word, Lane / word, words, High)...);
#else
    return __builtin_shuffle(a, b, V{zip_source(At, Item / word, Lane / word, words, High)...});
#endif
}

// Transposes the square of items that the vectors hold in each of their lanes.
template <int Item, int Lane, typename V, int Count>
MPICOLL_INLINE void transpose_lanes(V (&vectors)[Count]) {
    constexpr std::make_integer_sequence<int, sizeof(V) / sizeof(vectors[0][0])> words;
    if constexpr (Count > 1) {
#pragma GCC unroll 4
        for (int round = 0; round < __builtin_ctz(Count); ++round) {
            V zipped[Count];
#pragma GCC unroll 8
            for (int i = 0; i < Count / 2; ++i) {
                zipped[2 * i] = zip<Item, Lane, false>(vectors[i], vectors[i + Count / 2], words);
                zipped[2 * i + 1] =
                    zip<Item, Lane, true>(vectors[i], vectors[i + Count / 2], words);
            }
#pragma GCC unroll 16
            for (int i = 0; i < Count; ++i) vectors[i] = zipped[i];
        }
    }
}

// Stores lane i of the vector at dst + offsets[i * stride].
template <int Lane, typename V>
MPICOLL_INLINE void scatter_lanes(char* dst, const Index* offsets, int stride, V vector) {
    if constexpr (sizeof(V) == Lane) {
        store(dst + offsets[0], vector);
#if defined(__AVX2__)
    } else if constexpr (sizeof(V) == 32) {
        store(dst + offsets[0], _mm256_castsi256_si128(__m256i(vector)));
        store(dst + offsets[stride], _mm256_extracti128_si256(__m256i(vector), 1));
#endif
#if defined(__AVX512VBMI__)
    } else {
        // The unmasked forms make GCC 12 warn about its own headers.
        store(dst + offsets[0], _mm512_maskz_extracti32x4_epi32(0xFF, __m512i(vector), 0));
        store(dst + offsets[stride], _mm512_maskz_extracti32x4_epi32(0xFF, __m512i(vector), 1));
        store(dst + offsets[2 * stride], _mm512_maskz_extracti32x4_epi32(0xFF, __m512i(vector), 2));
        store(dst + offsets[3 * stride], _mm512_maskz_extracti32x4_epi32(0xFF, __m512i(vector), 3));
#endif
    }
    static_cast<void>(stride);
}

using Shuffled = Vector<1, kShuffle ? kShuffle : 16>;

#if defined(__AVX512VBMI__)

MPICOLL_INLINE __mmask64 first_bytes(Index count) { return ~__mmask64{0} >> (64 - count); }

// Adds a window's bytes to each result. The window moves by `stride` from one to the next.
template <int Count>
MPICOLL_INLINE void take(Shuffled (&results)[Count], const Window& window, const char* from,
                         Index stride) {
    const auto control = load<__m512i>(window.control);
    const __mmask64 taken = ~_mm512_movepi8_mask(control), used = first_bytes(window.bytes);
#pragma GCC unroll 4
    for (int i = 0; i < Count; ++i) {
        const __m512i bytes = _mm512_maskz_loadu_epi8(used, from + i * stride);
        results[i] =
            Shuffled(_mm512_mask_permutexvar_epi8(__m512i(results[i]), taken, control, bytes));
    }
}

MPICOLL_INLINE void store_shuffled(char* dst, Shuffled result, Index bytes) {
    _mm512_mask_storeu_epi8(dst, first_bytes(bytes), __m512i(result));
}

#else

MPICOLL_INLINE Shuffled look_up(Shuffled bytes, Shuffled control) {
#if defined(__SSSE3__)
    return Shuffled(_mm_shuffle_epi8(__m128i(bytes), __m128i(control)));
#elif defined(__aarch64__)
    return vqtbl1q_u8(bytes, control);
#else
    static_cast<void>(bytes), static_cast<void>(control);
    __builtin_trap();  // kShuffle is 0, so no shuffle is ever planned.
#endif
}

[[gnu::noinline, gnu::cold]] Shuffled load_only(const char* from, Index bytes) {
    Shuffled loaded{};
    std::memcpy(&loaded, from, bytes);
    return loaded;
}

template <int Count>
MPICOLL_INLINE void take(Shuffled (&results)[Count], const Window& window, const char* from,
                         Index stride) {
    const auto control = load<Shuffled>(window.control);
    const char* highest = stride > 0 ? from + (Count - 1) * stride : from;
    const bool safe = window.limit - highest >= Index{sizeof(Shuffled)};
#pragma GCC unroll 4
    for (int i = 0; i < Count; ++i) {
        const char* at = from + i * stride;
        results[i] |= look_up(safe ? load<Shuffled>(at) : load_only(at, window.bytes), control);
    }
}

// Without masked stores, the halves of a result are its first 8 bytes and its last 8.
MPICOLL_INLINE void store_shuffled(char* dst, Shuffled result, Index bytes) {
    const auto halves = Vector<8, 16>(result);
    store<std::uint64_t>(dst, halves[0]);
    store<std::uint64_t>(dst + bytes - 8, halves[1]);
}

#endif

}  // namespace
}  // namespace mpicoll::copy
