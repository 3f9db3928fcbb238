/* Vector types, and the arithmetic that the kernels share. */
#pragma once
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

#define AT(pointer) (*(vector *)(pointer))

#define SPINS 2000

/* A barrier. On a busy machine OpenMP's own is made to sleep almost at once (see cores.py), so this first waits for
 * as long as a running thread may lag. `arrivals` is shared by the team, and starts at zero.
 */
static void meet(int64_t *arrivals)
{
    int64_t team = omp_get_num_threads(), all = (__atomic_fetch_add(arrivals, 1, __ATOMIC_RELAXED) / team + 1) * team;
    for (int spin = 0; spin < SPINS && __atomic_load_n(arrivals, __ATOMIC_RELAXED) < all; spin++) __builtin_ia32_pause();
#pragma omp barrier
}

INLINE vector pick(integers mask, vector yes, vector no)
{
    return (vector)((mask & (integers)yes) | (~mask & (integers)no));
}

/* e^x to within rounding, as 2^n times a Taylor series on |x - n ln 2| <= ln 2 / 2. NaN stays NaN. */
INLINE vector exponential(vector x)
{
    const vector zero = {0};
    /* Any lower, and its products would be subnormal, which Intel's processors are very slow at. */
    x = pick(x < -60, zero - 60, pick(x > 87, zero + 87, x));
    vector shifted = x * (float)M_LOG2E + 0x1.8p23f; /* n is now in the low bits */
    vector n = shifted - 0x1.8p23f, r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f, series = zero + 1.0f / 5040;
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED for (int i = 0; i < 7; i++) series = series * r + terms[i];
    return series * (vector)(((integers)shifted + 127) << 23);
}

/* The sums of neighbouring lanes. Within each half, a's come before b's. */
INLINE vector fold(vector a, vector b)
{
    return __builtin_shuffle(a, b, (integers){0, 2, 8, 10, 4, 6, 12, 14}) +
           __builtin_shuffle(a, b, (integers){1, 3, 9, 11, 5, 7, 13, 15});
}

INLINE float total_of(vector v) { return ((v[0] + v[4]) + (v[1] + v[5])) + ((v[2] + v[6]) + (v[3] + v[7])); }

INLINE float dot(const float *a, const float *b, int64_t count)
{
    vector sums = {0};
    for (int64_t i = 0; i < count; i += LANES) sums += AT(a + i) * AT(b + i);
    return total_of(sums);
}
