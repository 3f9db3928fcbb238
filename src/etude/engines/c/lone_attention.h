/* Attention for one token's queries at a time, for tokens that share few keys, as in decoding long replies.
 *
 * It adds the same terms in the same order as tree_attention.h does, and so gives the same bits.
 */
#pragma once
#include "vectors.h"

#define FETCH_AHEAD 16 /* The keys to prefetch. A list of keys has this many and LANES more spare entries at its end. */
#define QUERIES 4      /* The queries of one key head that are computed together. */
#define COLUMN_VECTORS (WIDE / 4)
#define EACH_QUERY UNROLLED for (int q = 0; q < queries; q++)

/* The four floats at `low`, and then the four at `high`. */
INLINE vector halves(const float *low, const float *high) { return _mm256_loadu2_m128(high, low); }

/* Each query's product with each of LANES keys. Their columns are transposed four at a time, to put a key in each lane. */
INLINE void score_keys(const float *query, const float *table, const float *values, const int32_t *nodes, int64_t dim,
                       vector *sums, const int queries)
{
    const integers low = {0, 8, 1, 9, 4, 12, 5, 13}, left = {0, 1, 8, 9, 4, 5, 12, 13};
    EACH_QUERY sums[q] = (vector){0};
    for (int64_t i = 0; i < dim; i += 4) {
        /* Later keys and these values are fetched a few lines a turn. All at once, they would stall the arithmetic. */
        UNROLLED for (int64_t turn = 0, key = i % 16 / 2, line = i / 16 * 16; turn < 2; turn++, key++) {
            __builtin_prefetch(table + nodes[key + FETCH_AHEAD] * dim + line, 0, 2);
            __builtin_prefetch(values + nodes[key] * dim + line, 0, 2);
        }
        vector rows[4];
        UNROLLED for (int key = 0; key < 4; key++) rows[key] = halves(table + nodes[key] * dim + i, table + nodes[key + 4] * dim + i);
        UNROLLED for (int c = 0; c < 4; c++) {
            vector first = __builtin_shuffle(rows[0], rows[1], low + c / 2 * 2);
            vector second = __builtin_shuffle(rows[2], rows[3], low + c / 2 * 2);
            EACH_QUERY sums[q] += __builtin_shuffle(first, second, left + c % 2 * 2) * query[q * dim + i + c];
        }
    }
}

/* `width` registers of each query's output: Σ weights[key] × that key's row of `table`. */
INLINE void blend_columns(const float *weights, int64_t span, const float *table, const int32_t *nodes, int64_t count,
                          float *out, int64_t dim, const int width, const int lanes, const int queries)
{
    wide sums[QUERIES][COLUMN_VECTORS] = {0};
    for (int64_t key = 0; key < count; key++)
        UNROLLED for (int c = 0; c < width; c++) {
            wide value = load_lanes(table + nodes[key] * dim + c * WIDE, lanes);
            EACH_QUERY sums[q][c] += value * weights[q * span + key];
        }
    EACH_QUERY UNROLLED for (int c = 0; c < width; c++) store_lanes(out + q * dim + c * WIDE, sums[q][c], lanes);
}

/* `nodes` lists the token's `count` keys. `weights` is scratch memory: for each query `span`, which is LANES more. */
INLINE void attend_alone(const float *query, const float *keys, const float *values, const int32_t *nodes, int64_t count,
                         float *weights, int64_t span, float *out, int64_t dim, float scale, const int queries)
{
    vector tops[QUERIES], scores[QUERIES];
    float totals[QUERIES] = {0};
    EACH_QUERY tops[q] = (vector){0} - INFINITY;
    for (int64_t first = 0; first < count; first += LANES) {
        score_keys(query, keys, values, nodes + first, dim, scores, queries);
        EACH_QUERY AT(weights + q * span + first) = scores[q], tops[q] = pick(scores[q] > tops[q], scores[q], tops[q]);
    }
    EACH_QUERY {
        float top = -INFINITY, *own = weights + q * span;
        for (int lane = 0; lane < LANES; lane++) top = tops[q][lane] > top ? tops[q][lane] : top;
        for (int64_t key = 0; key < count; key += LANES) AT(own + key) = exponential((AT(own + key) - top) * scale);
    }
    for (int64_t key = 0; key < count; key++) EACH_QUERY totals[q] += weights[q * span + key];
    for (int64_t key = 0; key < count; key += LANES) EACH_QUERY AT(weights + q * span + key) *= 1 / totals[q];
    int64_t i = 0;
    for (; i + COLUMN_VECTORS * WIDE <= dim; i += COLUMN_VECTORS * WIDE)
        blend_columns(weights, span, values + i, nodes, count, out + i, dim, COLUMN_VECTORS, WIDE, queries);
    for (; i + WIDE <= dim; i += WIDE) blend_columns(weights, span, values + i, nodes, count, out + i, dim, 1, WIDE, queries);
    if (i < dim) blend_columns(weights, span, values + i, nodes, count, out + i, dim, 1, LANES, queries);
}
