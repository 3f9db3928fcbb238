/* out[rows, n] = x[rows, k] · w[n, k]ᵀ in fp32, for the few rows of a decoding step.
 *
 * There, reading the weights takes as long as multiplying by them, and BLAS does one after the other.
 * This fetches the next tile of weights while it multiplies by the present one.
 */
#include <stdint.h>

#define TILE 6   /* weight rows at a time: 6 × 2 accumulators fit 16 vector registers */
#define LANES 8
#define PANEL (2 * LANES)

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));

static inline __attribute__((always_inline)) void multiply(
    const float *w, const float *panel, float *out, int64_t rows, int64_t n, int64_t k, int halves, int fetches)
{
    vector sums[TILE][2] = {0};
    for (int64_t i = 0; i < k; i++) {
        if (fetches) __builtin_prefetch(w + TILE * (k + i), 0, 2);
        const vector *x = (const vector *)(panel + i * PANEL);
#pragma GCC unroll 6
        for (int t = 0; t < TILE; t++) {
            sums[t][0] += w[t * k + i] * x[0];
            if (halves == 2) sums[t][1] += w[t * k + i] * x[1];
        }
    }
    float result[TILE][PANEL];
#pragma GCC unroll 6
    for (int t = 0; t < TILE; t++) {
        *(vector *)result[t] = sums[t][0];
        *(vector *)(result[t] + LANES) = sums[t][1];
    }
    for (int64_t row = 0; row < rows && row < PANEL; row++)
        for (int t = 0; t < TILE; t++) out[row * n + t] = result[t][row];
}

/* Needs n >= TILE, and `panels` with room for k floats a row, rows rounded up to a multiple of PANEL. */
void few_rows(const float *x, const float *w, float *out, float *panels, int64_t rows, int64_t n, int64_t k, int threads)
{
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static)
        for (int64_t i = 0; i < k; i++)
            for (int64_t first = 0; first < rows; first += PANEL)
                for (int64_t row = 0; row < PANEL; row++)
                    panels[first * k + i * PANEL + row] = first + row < rows ? x[(first + row) * k + i] : 0;

#pragma omp for schedule(guided, 8)
        for (int64_t tile = 0; tile < n / TILE; tile++) {
            /* Whoever has the last tile also covers what is left over, with one that overlaps it. */
            int tiles = tile == n / TILE - 1 && n % TILE ? 2 : 1;
            for (int64_t start = tile * TILE; tiles--; start = n - TILE)
                for (int64_t first = 0; first < rows; first += PANEL) {
                    const float *weights = w + start * k, *panel = panels + first * k;
                    float *target = out + first * n + start;
                    if (rows - first <= LANES) multiply(weights, panel, target, rows - first, n, k, 1, 1);
                    else if (first == 0) multiply(weights, panel, target, rows, n, k, 2, 1);
                    else multiply(weights, panel, target, rows - first, n, k, 2, 0);
                }
        }
    }
}
