/* The backward pass's large products, for processors on which BLAS leaves the widest registers unused. */
#pragma once
#include "vectors.h"

#define PANEL_ROWS 6
#define PANEL_VECTORS (WIDE == 16 ? 4 : 2)
#define PANEL (PANEL_VECTORS * WIDE)
#define DEPTH 256   /* A block of the right factor, DEPTH by COLUMNS, stays in the second-level cache. */
#define COLUMNS 576 /* A multiple of PANEL. */

/* left is [depth, PANEL_ROWS] and right [depth, PANEL]. Only `rows` by `columns` of their product is stored. */
INLINE void panel_product(const float *left, const float *right, float *out, int64_t stride, int64_t depth,
                          int64_t rows, int64_t columns, int adds)
{
    wide sums[PANEL_ROWS][PANEL_VECTORS];
    UNROLLED for (int r = 0; r < PANEL_ROWS; r++) UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
        sums[r][v] = (wide){0};
        __builtin_prefetch(out + r * stride + v * WIDE, 1);
    }
    for (int64_t i = 0; i < depth; i++, left += PANEL_ROWS, right += PANEL)
        UNROLLED for (int r = 0; r < PANEL_ROWS; r++)
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) sums[r][v] += left[r] * ((const wide *)right)[v];
    UNROLLED for (int r = 0; r < PANEL_ROWS; r++) UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
        float *to = out + r * stride + v * WIDE;
        wide sum = sums[r][v];
        if (r >= rows) continue;
        if ((v + 1) * WIDE <= columns) *(wide *)to = adds ? *(wide *)to + sum : sum;
        else for (int64_t c = 0; v * WIDE + c < columns; c++) to[c] = sum[c] + (adds ? to[c] : 0);
    }
}

/* out[m, n] = left[m, k] · right[k, n], or += if `adds`. left may have any strides. `blocks` holds two of right's blocks. */
void matmul(const float *left, const float *right, float *out, float *blocks, int64_t m, int64_t n, int64_t k,
            int64_t row_stride, int64_t column_stride, int adds, int threads)
{
    int64_t arrivals = 0;
#pragma omp parallel num_threads(threads)
    for (int64_t column = 0, turn = 0; column < n; column += COLUMNS)
        for (int64_t start = 0; start < k; start += DEPTH, turn++) {
            int64_t depth = LEAST(DEPTH, k - start), columns = LEAST(COLUMNS, n - column);
            /* The blocks alternate, so that a thread may fill one while others still read the last. */
            float *block = blocks + turn % 2 * DEPTH * COLUMNS, own[DEPTH * PANEL_ROWS];
#pragma omp for schedule(dynamic, 32) nowait
            for (int64_t i = 0; i < depth; i++)
                for (int64_t c = 0; c < columns; c += PANEL) {
                    float *to = block + c * depth + i * PANEL;
                    const float *from = right + (start + i) * n + column + c;
                    if (c + PANEL <= columns) memcpy(to, from, PANEL * sizeof(float));
                    else memcpy(memset(to, 0, PANEL * sizeof(float)), from, (columns - c) * sizeof(float));
                }
            barrier(&arrivals);
#pragma omp for schedule(guided, 2) nowait
            for (int64_t row = 0; row < m; row += PANEL_ROWS) {
                for (int64_t i = 0; i < depth; i++)
                    UNROLLED for (int r = 0; r < PANEL_ROWS; r++)
                        own[i * PANEL_ROWS + r] = left[LEAST(row + r, m - 1) * row_stride + (start + i) * column_stride];
                for (int64_t c = 0; c < columns; c += PANEL)
                    panel_product(own, block + c * depth, out + row * n + column + c, n, depth, m - row, columns - c,
                                  adds || start);
            }
        }
}
