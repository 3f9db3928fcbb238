/* Vector types, and the arithmetic that the kernels share. */
#pragma once
#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#define LANES 8 /* Every width of a model is a multiple of this. */
#ifndef WIDE    /* The floats in a register. */
#ifdef __AVX512F__
#define WIDE 16
#else
#define WIDE 8
#endif
#endif
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define LEAST(a, b) ((a) < (b) ? (a) : (b))

typedef float quad __attribute__((vector_size(16), aligned(4)));
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef float wide __attribute__((vector_size(4 * WIDE), aligned(4)));
typedef int32_t integers __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t words __attribute__((vector_size(4 * WIDE), aligned(4)));

#define AT(pointer) (*(vector *)(pointer))

/* Weights, what multiplies them, and saved activations are `stored`. All sums are in fp32. */
#ifdef BF16
typedef uint16_t stored;
typedef stored stored_vector __attribute__((vector_size(2 * LANES), aligned(2)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));

INLINE vector load(const stored *from) { return (vector)(__builtin_convertvector(*(stored_vector *)from, bits) << 16); }

/* Rounds to the nearest bf16, with ties to even. */
INLINE stored_vector rounded(vector v)
{
#ifdef __AVX512BF16__
    return (stored_vector)_mm256_cvtneps_pbh(v);
#else
    return __builtin_convertvector(((bits)v + 0x7fff + ((bits)v >> 16 & 1)) >> 16, stored_vector);
#endif
}
#else
typedef float stored;
typedef vector stored_vector;

INLINE vector load(const stored *from) { return AT(from); }
INLINE stored_vector rounded(vector v) { return v; }
#endif

INLINE void store(stored *to, vector v) { *(stored_vector *)to = rounded(v); }

#define SPINS 2000

/* A barrier. On a busy machine OpenMP's own is made to sleep almost at once (see cores.py), so this first waits for
 * as long as a running thread may lag. `arrivals` is shared by the team, and starts at zero.
 */
static void barrier(int64_t *arrivals)
{
    int64_t team = omp_get_num_threads(), all = (__atomic_fetch_add(arrivals, 1, __ATOMIC_RELAXED) / team + 1) * team;
    for (int spin = 0; spin < SPINS && __atomic_load_n(arrivals, __ATOMIC_RELAXED) < all; spin++) __builtin_ia32_pause();
#pragma omp barrier
}

/* These two are macros so that they take a `vector` or a `wide`, and give each lane the same bits in either. */
#define pick(mask, yes, no) ({ __auto_type is = (mask); (typeof(yes))((is & (typeof(is))(yes)) | (~is & (typeof(is))(no))); })

/* e^x to within rounding, as 2^n times a Taylor series on |x - n ln 2| <= ln 2 / 2. NaN stays NaN.
 * Below -60 its products would be subnormal, which Intel's processors are very slow at.
 */
#define exponential(power) ({                                                                          \
    __auto_type x_ = (power);                                                                          \
    const typeof(x_) zero_ = {0};                                                                      \
    x_ = pick(x_ > 87, zero_ + 87, x_);                                                                \
    x_ = pick(x_ < -60, zero_ - 60, x_);                                                               \
    typeof(x_) shifted = x_ * (float)M_LOG2E + 0x1.8p23f, n = shifted - 0x1.8p23f; /* n is in the low bits */ \
    typeof(x_) r = x_ - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f, series = zero_ + 1.0f / 5040;          \
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};                   \
    UNROLLED for (int term = 0; term < 7; term++) series = series * r + terms[term];                   \
    series * (typeof(x_))(((typeof(x_ < 0))shifted + 127) << 23);                                      \
})

/* Swaps the rows and columns of a square. */
INLINE void transpose(quad four[4])
{
    __m128 a = four[0], b = four[1], c = four[2], d = four[3];
    _MM_TRANSPOSE4_PS(a, b, c, d);
    four[0] = a, four[1] = b, four[2] = c, four[3] = d;
}

/* The first `count` lanes of a register, which is all of them or LANES. */
INLINE wide load_lanes(const float *from, const int count)
{
    wide part = {0};
    if (count == WIDE) return *(const wide *)from;
    memcpy(&part, from, count * sizeof(float));
    return part;
}

INLINE void store_lanes(float *to, wide part, const int count)
{
    if (count == WIDE) *(wide *)to = part;
    else memcpy(to, &part, count * sizeof(float));
}

INLINE float total_of(vector v) { return ((v[0] + v[4]) + (v[1] + v[5])) + ((v[2] + v[6]) + (v[3] + v[7])); }

INLINE float dot(const float *a, const float *b, int64_t count)
{
    vector sums = {0};
    for (int64_t i = 0; i < count; i += LANES) sums += AT(a + i) * AT(b + i);
    return total_of(sums);
}
