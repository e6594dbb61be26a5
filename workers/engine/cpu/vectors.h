// Vectors as wide as this processor's, in the C that GCC and Clang share. `number` is the model's
// dtype: bf16 if BF16 is defined, else fp32. Sums are always fp32.

#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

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

#ifdef BF16
typedef uint16_t number;
typedef uint16_t numbers __attribute__((vector_size(2 * LANES)));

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
#include <immintrin.h>
INLINE floats multiply_add(floats sum, words a, words b) {
    return (floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b);
}
#elif defined(BF16)
INLINE floats multiply_add(floats sum, words a, words b) {
    sum += (floats)(a << 16) * (floats)(b << 16);
    return sum + (floats)(a & 0xFFFF0000) * (floats)(b & 0xFFFF0000);
}
#else
INLINE floats multiply_add(floats sum, words a, words b) { return sum + (floats)a * (floats)b; }
#endif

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

// 2^x for x up to 0, as 2^n times a Taylor series. It stops at 2^-100, and NaN stays NaN.
INLINE floats fading(floats x) {
    static const float terms[] = {1,             6.93147181e-1, 2.40226507e-1, 5.55041087e-2,
                                  9.61812911e-3, 1.33335581e-3, 1.54035304e-4, 1.52527338e-5};
    const int degree = PER_WORD == 1 ? 7 : 4;
    x = choose(x < -100.f, splat(-100.f), x);
    floats rounded = x + 12583039.f;  // So large that its last bits are n + 127.
    floats rest = x - (rounded - 12583039.f), series = splat(terms[degree]);
    UNROLL for (int term = degree - 1; term >= 0; term--) series = series * rest + terms[term];
    return series * (floats)((words)rounded << 23);
}

INLINE floats sigmoid(floats x) {
    floats small = fading(-LOG2_E * larger(x, -x));
    return choose(x < 0, small, splat(1)) / (1 + small);
}

// These two move `count` numbers, but at most LANES, so they serve for the end of a row too.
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

INLINE float total(floats values) {
    float sum = 0;
    UNROLL for (int lane = 0; lane < LANES; lane++) sum += values[lane];
    return sum;
}
