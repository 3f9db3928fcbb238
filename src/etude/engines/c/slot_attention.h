/* Attention for one new token in each slot of a cache, for models whose layers are not compiled. */
#pragma once
#include "vectors.h"

/* scores[t] = query · keys[t] for t < count. It writes up to LANES - 1 more. */
INLINE void dots(const float *query, const float *keys, float *scores, int64_t count, int64_t dim)
{
    for (int64_t t = 0; t < count; t += LANES) {
        vector sums[LANES] = {0};
        for (int64_t i = 0; i < dim; i += LANES)
#pragma GCC unroll 8
            for (int lane = 0; lane < LANES; lane++) {
                const float *key = keys + (t + lane < count ? t + lane : t) * dim;
                sums[lane] += *(const vector *)(query + i) * *(const vector *)(key + i);
            }
        vector low = fold(fold(sums[0], sums[1]), fold(sums[2], sums[3]));
        vector high = fold(fold(sums[4], sums[5]), fold(sums[6], sums[7]));
        *(vector *)(scores + t) = __builtin_shuffle(low, high, (integers){0, 1, 2, 3, 8, 9, 10, 11}) +
                                  __builtin_shuffle(low, high, (integers){4, 5, 6, 7, 12, 13, 14, 15});
    }
}

/* Turns scores into softmax weights that are not yet divided by their sum, and returns that sum. */
INLINE float soften(float *scores, int64_t count, float scale)
{
    for (int lane = 0; lane < LANES; lane++) scores[count + lane] = -INFINITY;
    vector tops = *(vector *)scores, sums = {0}, *end = (vector *)(scores + count);
    for (vector *v = (vector *)scores; v < end; v++) tops = pick(*v > tops, *v, tops);
    float top = tops[0];
    for (int lane = 1; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
    for (vector *v = (vector *)scores; v < end; v++) sums += *v = exponential((*v - top) * scale);
    return total_of(sums);
}

/* out[0 : width·LANES] += Σ_t weights[t] · values[t]. Narrow heads take several positions at a time. */
INLINE void mix(const float *weights, const float *values, float *out, int64_t count, int64_t dim, int width)
{
    vector sums[8] = {0};
    int64_t t = 0;
    for (; t + 8 / width <= count; t += 8 / width)
#pragma GCC unroll 8
        for (int c = 0; c < 8; c++) sums[c] += weights[t + c / width] * ((vector *)(values + (t + c / width) * dim))[c % width];
    for (; t < count; t++)
#pragma GCC unroll 8
        for (int c = 0; c < width; c++) sums[c] += weights[t] * ((vector *)(values + t * dim))[c];
#pragma GCC unroll 8
    for (int c = 0; c < 8; c++) ((vector *)out)[c % width] += sums[c];
}

static void mix_all(const float *weights, const float *values, float *out, int64_t count, int64_t dim)
{
    for (int64_t i = 0, width; i < dim; i += width * LANES) {
        width = dim - i >= 8 * LANES ? 8 : dim - i >= 2 * LANES ? 2 : 1;
        if (width == 8) mix(weights, values + i, out + i, count, dim, 8);
        else if (width == 2) mix(weights, values + i, out + i, count, dim, 2);
        else mix(weights, values + i, out + i, count, dim, 1);
    }
}

/* Attention for one new token a row. `query` and `out` are [rows, heads, sharers, dim], the cache is
 * [slots, heads, length, dim], and dim is a multiple of LANES. `scratch` has length + LANES floats a thread.
 *
 * A row reads its first shared[row] positions from slot twins[row], which has the same prompt, so that
 * a group fetches its prompt from memory once.
 */
void attend(const float *query, const float *keys, const float *values, float *out, float *scratch,
            const int64_t *positions, const int64_t *twins, const int64_t *shared,
            int64_t rows, int64_t heads, int64_t sharers, int64_t length, int64_t dim, int64_t window,
            float scale, int threads)
{
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t task = 0; task < heads * rows; task++) {
        int64_t head = task / rows, row = task % rows, end = positions[row] + 1;
        int64_t first = end > window ? end - window : 0;
        int64_t middle = shared[row] < first ? first : shared[row] < end ? shared[row] : end;
        int64_t theirs = ((twins[row] * heads + head) * length + first) * dim;
        int64_t own = ((row * heads + head) * length + middle) * dim;
        float *weights = scratch + omp_get_thread_num() * (length + LANES), *later = weights + middle - first;
        for (int64_t sharer = 0; sharer < sharers; sharer++) {
            int64_t at = ((row * heads + head) * sharers + sharer) * dim;
            dots(query + at, keys + theirs, weights, middle - first, dim);
            dots(query + at, keys + own, later, end - middle, dim);
            float total = soften(weights, end - first, scale);
            memset(out + at, 0, dim * sizeof(float));
            mix_all(weights, values + theirs, out + at, middle - first, dim);
            mix_all(later, values + own, out + at, end - middle, dim);
            for (int64_t i = 0; i < dim; i += LANES) *(vector *)(out + at + i) /= total;
        }
    }
}
