// Vectors as wide as this processor's, in the C that GCC and Clang share. `number` is the model's
// dtype: bf16 if BF16 is defined, else fp32. Sums are always fp32.

#include <stdint.h>
#include <string.h>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
#define LANES 16
#define EACH_LANE(f) \
    f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), \
        f(15)
#elif defined(__AVX__)
#define LANES 8
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define LANES 4
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif
#define LANE_NUMBERS EACH_LANE()

#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

// Inlined with constant sizes and unrolled, a small array of vectors lives in registers.
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

INLINE long round_up(long count, long step) { return (count + step - 1) / step * step; }

#ifdef BF16
typedef uint16_t number;
typedef halves numbers;

INLINE floats widen(numbers x) { return (floats)(__builtin_convertvector(x, words) << 16); }

INLINE numbers narrow(floats x) {  // To the nearest, ties to even. NaN stays NaN.
    words bits = (words)x, rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(rounded | (words)(x != x), numbers);
}
#else
typedef float number;
typedef floats numbers;

INLINE floats widen(numbers x) { return x; }
INLINE numbers narrow(floats x) { return x; }
#endif

// Products take their factors in words of 32 bits: one fp32 number, or two bf16 ones.
#define PER_WORD (4 / (long)sizeof(number))

#if defined(BF16) && defined(__AVX512BF16__)
#define MULTIPLIES_PAIRS 1
INLINE floats multiply_add(floats sum, words a, words b) {
    return (floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b);
}
#elif defined(BF16)
#define MULTIPLIES_PAIRS 0
INLINE floats multiply_add(floats sum, words a, words b) {
    sum += (floats)(a << 16) * (floats)(b << 16);
    return sum + (floats)(a & 0xFFFF0000) * (floats)(b & 0xFFFF0000);
}
#else
#define MULTIPLIES_PAIRS 0
INLINE floats multiply_add(floats sum, words a, words b) { return sum + (floats)a * (floats)b; }
#endif

// The same for words of two 16-bit integers, and such words from 2 * LANES bytes.
INLINE ints multiply_add_shorts(ints sum, words a, words b) {
#if defined(__AVX512VNNI__)
    return (ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif defined(__AVX512BW__)
    return sum + (ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__) && LANES == 8
    return sum + (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
    sum += ((ints)(a << 16) >> 16) * ((ints)(b << 16) >> 16);
    return sum + ((ints)a >> 16) * ((ints)b >> 16);
#endif
}

INLINE words widen_bytes(const char *from) {
    int8_t bytes __attribute__((vector_size(2 * LANES)));
    memcpy(&bytes, from, sizeof bytes);
#if defined(__AVX512BW__)
    return (words)_mm512_cvtepi8_epi16((__m256i)bytes);
#elif defined(__AVX2__) && LANES == 8
    return (words)_mm256_cvtepi8_epi16((__m128i)bytes);
#else
    typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
    return (words) __builtin_convertvector(bytes, shorts);
#endif
}

INLINE words pair(floats first, floats second) {
    if (PER_WORD == 1) return (words)first;
    return ((words)first + 0x8000) >> 16 | (((words)second + 0x8000) & 0xFFFF0000);
}

INLINE floats splat(float value) { return value - (floats){0}; }

INLINE floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }

#define LOG2_E 1.44269504f
#define ROUNDER 12582912.f  // So large that a sum's last bits are the other term, rounded.

// 2^x for x up to 0, as 2^n times a Taylor series. It stops at 2^-100, and NaN stays NaN.
INLINE floats fading(floats x) {
    static const float terms[] = {1,             6.93147181e-1, 2.40226507e-1, 5.55041087e-2,
                                  9.61812911e-3, 1.33335581e-3, 1.54035304e-4, 1.52527338e-5};
    const int degree = PER_WORD == 1 ? 7 : 4;
    x = choose(x < -100.f, splat(-100.f), x);
    floats rounded = x + (ROUNDER + 127);
    floats rest = x - (rounded - (ROUNDER + 127)), series = splat(terms[degree]);
    UNROLL for (int term = degree - 1; term >= 0; term--) series = series * rest + terms[term];
    return series * (floats)((words)rounded << 23);
}

INLINE floats sigmoid(floats x) {
    floats small = fading(-LOG2_E * larger(x, -x));
    return choose(x < 0, small, splat(1)) / (1 + small);
}

// These move `count` numbers, but at most LANES, so they serve for the end of a row too.
INLINE floats load(const number *from, long count) {
    numbers packed = {0};
    if (count >= LANES) memcpy(&packed, from, sizeof packed);
    else memcpy(&packed, from, count * sizeof *from);
    return widen(packed);
}

INLINE void store(number *to, floats values, long count) {
    numbers packed = narrow(values);
    if (count >= LANES) memcpy(to, &packed, sizeof packed);
    else memcpy(to, &packed, count * sizeof *to);
}

INLINE floats load_floats(const float *from, long count) {
    floats values = {0};
    if (count >= LANES) memcpy(&values, from, sizeof values);
    else memcpy(&values, from, count * sizeof *from);
    return values;
}

INLINE void store_floats(float *to, floats values, long count) {
    if (count >= LANES) memcpy(to, &values, sizeof values);
    else memcpy(to, &values, count * sizeof *to);
}

static void store_row(number *to, const float *from, long size) {
    for (long i = 0; i < size; i += LANES) store(to + i, load_floats(from + i, size - i), size - i);
}

// The even lanes of a and then of b, or the odd ones.
#define EVEN(lane) 2 * lane
#define ODD(lane) 2 * lane + 1
#ifdef __clang__
#define PICK(which, a, b) __builtin_shufflevector(a, b, EACH_LANE(which))
#else
#define PICK(which, a, b) __builtin_shuffle(a, b, (ints){EACH_LANE(which)})
#endif

// Lane n of the result is the total of vectors[n]. This uses the vectors up.
INLINE floats totals(floats vectors[LANES]) {
    UNROLL for (int left = LANES / 2; left; left /= 2)
        UNROLL for (int n = 0; n < LANES / 2; n++) {
            if (n >= left) continue;
            const floats a = vectors[2 * n], b = vectors[2 * n + 1];
            vectors[n] = PICK(EVEN, a, b) + PICK(ODD, a, b);
        }
    return vectors[0];
}

INLINE float total(floats x) {
    UNROLL for (int left = LANES / 2; left; left /= 2) x = PICK(EVEN, x, x) + PICK(ODD, x, x);
    return x[0];
}

INLINE float largest(floats x) {
    UNROLL for (int left = LANES / 2; left; left /= 2)
        x = larger(PICK(EVEN, x, x), PICK(ODD, x, x));
    return x[0];
}
