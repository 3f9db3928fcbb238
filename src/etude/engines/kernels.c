/* The two costly parts of a decoding step on a CPU, in fp32. kernels.py compiles and calls them. */
#include <math.h>
#include <omp.h>
#include <stdint.h>

#define TILE 6   /* weight rows at a time: 6 × 2 accumulators fit 16 vector registers */
#define LANES 8
#define PANEL (2 * LANES)
#define INLINE static inline __attribute__((always_inline))

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef float half __attribute__((vector_size(2 * LANES)));

INLINE void multiply(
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

/* out[rows, n] = x[rows, k] · w[n, k]ᵀ, for n >= TILE. `panels` has k floats a row, for PANEL more rows than x.
 *
 * With few rows, reading the weights takes as long as multiplying by them, and BLAS does one after the other.
 * This fetches the next tile of weights while it multiplies by the present one.
 */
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

/* out[0 : count·LANES] = Σ_t weights[t] · values[t], where the first `shared` values are in `theirs`. */
INLINE void mix(const float *weights, const float *theirs, const float *own, float *out,
                int64_t first, int64_t shared, int64_t end, int64_t dim, int count)
{
    vector sums[8] = {0};
    for (int64_t t = first; t < end; t++) {
        const vector *value = (const vector *)((t < shared ? theirs : own) + t * dim);
#pragma GCC unroll 8
        for (int c = 0; c < count; c++) sums[c] += weights[t] * value[c];
    }
#pragma GCC unroll 8
    for (int c = 0; c < count; c++) ((vector *)out)[c] = sums[c];
}

/* Attention for one new token a row. `query` and `out` are [rows, heads, sharers, dim], the cache is
 * [slots, heads, length, dim], and dim is a multiple of LANES. `scratch` has `length` floats a thread.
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
        int64_t own = (row * heads + head) * length * dim, theirs = (twins[row] * heads + head) * length * dim;
        float *weights = scratch + omp_get_thread_num() * length;
        for (int64_t sharer = 0; sharer < sharers; sharer++) {
            int64_t at = ((row * heads + head) * sharers + sharer) * dim;
            float top = -INFINITY, total = 0;
            for (int64_t t = first; t < end; t++) {
                const float *key = keys + (t < shared[row] ? theirs : own) + t * dim;
                vector sum = {0};
                for (int64_t i = 0; i < dim; i += LANES) sum += *(const vector *)(query + at + i) * *(const vector *)(key + i);
                half folded = (half){sum[0], sum[1], sum[2], sum[3]} + (half){sum[4], sum[5], sum[6], sum[7]};
                weights[t] = scale * ((folded[0] + folded[2]) + (folded[1] + folded[3]));
                top = weights[t] > top ? weights[t] : top;
            }
            for (int64_t t = first; t < end; t++) total += weights[t] = expf(weights[t] - top);
            for (int64_t i = 0, count; i < dim; i += count * LANES) {
                const float *a = values + theirs + i, *b = values + own + i;
                count = dim - i >= 8 * LANES ? 8 : dim - i >= 2 * LANES ? 2 : 1;
                if (count == 8) mix(weights, a, b, out + at + i, first, shared[row], end, dim, 8);
                else if (count == 2) mix(weights, a, b, out + at + i, first, shared[row], end, dim, 2);
                else mix(weights, a, b, out + at + i, first, shared[row], end, dim, 1);
            }
            for (int64_t i = 0; i < dim; i++) out[at + i] /= total;
        }
    }
}
