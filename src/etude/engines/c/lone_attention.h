/* Attention for one query at a time, for queries that share few keys, as in decoding long replies.
 *
 * It adds the same terms in the same order as tree_attention.h does, and so gives the same bits.
 */
#pragma once
#include "vectors.h"

#define FETCH_AHEAD 16 /* Keys. A list of them has this many and LANES more spare entries at its end. */

/* The four floats at `low`, and then the four at `high`. */
INLINE vector halves(const float *low, const float *high)
{
    return __builtin_ia32_vinsertf128_ps256(__builtin_ia32_ps256_ps(*(quad *)low), *(quad *)high, 1);
}

/* The query's product with each of LANES keys. Their columns are transposed four at a time, to put a key in each lane. */
INLINE vector score_keys(const float *query, const float *table, const int32_t *nodes, int64_t dim)
{
    const integers low = {0, 8, 1, 9, 4, 12, 5, 13}, left = {0, 1, 8, 9, 4, 5, 12, 13};
    vector sums = {0};
    for (int64_t i = 0; i < dim; i += 4) {
        vector rows[4];
        UNROLLED for (int key = 0; key < 4; key++) rows[key] = halves(table + nodes[key] * dim + i, table + nodes[key + 4] * dim + i);
        UNROLLED for (int c = 0; c < 4; c++) {
            vector first = __builtin_shuffle(rows[0], rows[1], low + c / 2 * 2);
            vector second = __builtin_shuffle(rows[2], rows[3], low + c / 2 * 2);
            sums += __builtin_shuffle(first, second, left + c % 2 * 2) * query[i + c];
        }
    }
    return sums;
}

/* `width` vectors of the output: Σ weights[key] × that key's row of `table`. */
INLINE void blend_columns(const float *weights, const float *table, const int32_t *nodes, int64_t count, float *out,
                          int64_t dim, int width)
{
    vector sums[4] = {0};
    for (int64_t key = 0; key < count; key++)
        UNROLLED for (int c = 0; c < width; c++) sums[c] += AT(table + nodes[key] * dim + c * LANES) * weights[key];
    UNROLLED for (int c = 0; c < width; c++) AT(out + c * LANES) = sums[c];
}

/* `nodes` lists the query's `count` keys, and `weights` is scratch memory for LANES more than that. */
static void attend_alone(const float *query, const float *keys, const float *values, const int32_t *nodes, int64_t count,
                         float *weights, float *out, int64_t dim, float scale)
{
    vector tops = (vector){0} - INFINITY;
    for (int64_t first = 0; first < count; first += LANES) {
        for (int64_t key = first; key < first + LANES; key++)
            for (int64_t i = 0; i < dim; i += 16) {
                __builtin_prefetch(keys + nodes[key + FETCH_AHEAD] * dim + i);
                __builtin_prefetch(values + nodes[key] * dim + i, 0, 2);
            }
        vector scores = AT(weights + first) = score_keys(query, keys, nodes + first, dim);
        tops = pick(scores > tops, scores, tops);
    }
    float top = -INFINITY, total = 0;
    for (int lane = 0; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
    for (int64_t key = 0; key < count; key += LANES) AT(weights + key) = exponential((AT(weights + key) - top) * scale);
    for (int64_t key = 0; key < count; key++) total += weights[key];
    for (int64_t key = 0; key < count; key += LANES) AT(weights + key) *= 1 / total;
    int64_t i = 0;
    for (; i + 4 * LANES <= dim; i += 4 * LANES) blend_columns(weights, values + i, nodes, count, out + i, dim, 4);
    for (; i + 2 * LANES <= dim; i += 2 * LANES) blend_columns(weights, values + i, nodes, count, out + i, dim, 2);
    if (i < dim) blend_columns(weights, values + i, nodes, count, out + i, dim, 1);
}
