/* A product with a weight matrix that is fast for any number of rows. A row's result does not depend on the others. */
#pragma once
#include "vectors.h"

#define TILE_WEIGHTS 4
#define TILE_ROWS (WIDE == 16 ? 6 : 3) /* With their sums, they fill the registers. */
#define BLOCK_FLOATS (80 * 1024)       /* Rows that stay in the second-level cache while the weights go by. */
#if WIDE == 8 || defined __AVX512F__
#define IN_REGISTER(value) __asm__("" : "+v"(value)) /* Or gcc loads it again for each use. */
#else
#define IN_REGISTER(value)
#endif

INLINE vector narrowed(wide sums)
{
    union { wide whole; vector halves[WIDE / LANES]; } parts = {sums};
    return WIDE == LANES ? parts.halves[0] : parts.halves[0] + parts.halves[WIDE / LANES - 1];
}

/* The first `count` floats, and zeros after them. */
static __attribute__((noinline)) void load_part(wide *to, const float *from, int64_t count)
{
    *to = (wide){0};
    memcpy(to, from, count * sizeof(float));
}

/* `rows` rows of x by up to TILE_WEIGHTS of w. Each turn fetches `pace` more bytes from `ahead`. */
INLINE void tile(const float *x, const float *w, float *out, int64_t n, int64_t k, int64_t weights, int adds,
                 const char *ahead, int64_t pace, const int rows)
{
    const float *ws[TILE_WEIGHTS];
    wide sums[TILE_ROWS][TILE_WEIGHTS], xs[TILE_ROWS];
    UNROLLED for (int t = 0; t < TILE_WEIGHTS; t++) {
        ws[t] = w + LEAST(t, weights - 1) * k;
        UNROLLED for (int r = 0; r < rows; r++) sums[r][t] = (wide){0};
    }
    int64_t i = k % WIDE;
    if (__builtin_expect(i, 0)) {
        wide parts[TILE_WEIGHTS + TILE_ROWS];
        for (int t = 0; t < TILE_WEIGHTS + rows; t++)
            load_part(parts + t, t < TILE_WEIGHTS ? w + LEAST(t, weights - 1) * k : x + (t - TILE_WEIGHTS) * k, i);
        UNROLLED for (int t = 0; t < TILE_WEIGHTS; t++)
            UNROLLED for (int r = 0; r < rows; r++) sums[r][t] = parts[t] * parts[TILE_WEIGHTS + r];
    }
    for (; i < k; i += WIDE, ahead += pace) {
        UNROLLED for (int line = 0; line < WIDE / 4; line++) __builtin_prefetch(ahead + 64 * line, 0, 2);
        UNROLLED for (int r = 0; r < rows; r++) {
            xs[r] = *(const wide *)(x + r * k + i);
            IN_REGISTER(xs[r]);
        }
        UNROLLED for (int t = 0; t < TILE_WEIGHTS; t++) {
            wide weight = *(const wide *)(ws[t] + i);
            IN_REGISTER(weight);
            UNROLLED for (int r = 0; r < rows; r++) sums[r][t] += weight * xs[r];
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        union { vector whole; quad halves[2]; } parts = {
            fold(fold(narrowed(sums[r][0]), narrowed(sums[r][1])), fold(narrowed(sums[r][2]), narrowed(sums[r][3])))};
        quad result = parts.halves[0] + parts.halves[1];
        float *to = out + r * n;
        if (weights >= TILE_WEIGHTS) *(quad *)to = adds ? *(quad *)to + result : result;
        else UNROLLED for (int t = 0; t < TILE_WEIGHTS - 1; t++) if (t < weights) to[t] = result[t] + (adds ? to[t] : 0);
    }
}

/* out[rows, n] = x[rows, k] · w[n, k]ᵀ, or += if `adds`. Every thread of a team calls it, and waits for no other.
 *
 * With few rows, reading the weights takes as long as multiplying by them, and BLAS does one after the other.
 * This fetches the next tile of weights while it multiplies by the present one.
 */
static void multiply(const float *x, const float *w, float *out, int64_t rows, int64_t n, int64_t k, int adds)
{
    int64_t tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, most = BLOCK_FLOATS / (k * TILE_ROWS);
    most = most < 8 ? 8 : most;
    int64_t blocks = (tiles + most - 1) / most;
    for (int64_t block = 0; block < blocks; block++) {
        int64_t first = tiles * block / blocks, count = tiles * (block + 1) / blocks - first;
        int64_t pace = (4 * WIDE * TILE_WEIGHTS + count - 1) / count, share = 4 * k * TILE_WEIGHTS / count;
#pragma omp for schedule(guided, 4) nowait
        for (int64_t start = 0; start < n; start += TILE_WEIGHTS) {
            const char *ahead = (const char *)(w + (start + TILE_WEIGHTS) * k);
            for (int64_t t = first; t < first + count; t++, ahead += share) {
                int64_t row = t * TILE_ROWS, height = LEAST(TILE_ROWS, rows - row);
                UNROLLED for (int known = TILE_ROWS; known > 0; known--)
                    if (height == known)
                        tile(x + row * k, w + start * k, out + row * n + start, n, k, n - start, adds, ahead, pace, known);
            }
        }
    }
}

void product(const float *x, const float *w, float *out, int64_t rows, int64_t n, int64_t k, int threads)
{
#pragma omp parallel num_threads(threads)
    multiply(x, w, out, rows, n, k, 0);
}
