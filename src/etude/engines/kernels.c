/* A decoding step on a CPU, in fp32. kernels.py compiles and calls it. */
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#define TILE 6   /* weight rows at a time: 6 × 2 accumulators fit 16 vector registers */
#define LANES 8
#ifdef __AVX512F__
#define WIDE 16  /* a product's lanes. They hold different rows, so the result does not depend on their number */
#else
#define WIDE 8
#endif
#define PANEL (2 * WIDE)
#define MAX_ROWS 128
#define INLINE static inline __attribute__((always_inline))

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef float wide __attribute__((vector_size(4 * WIDE), aligned(4)));
typedef int32_t integers __attribute__((vector_size(4 * LANES), aligned(4)));

INLINE void multiply(
    const float *w, const float *panel, float *out, int64_t rows, int64_t n, int64_t k, int halves, int fetches)
{
    wide sums[TILE][2] = {0};
    for (int64_t i = 0; i < k; i++) {
        if (fetches) __builtin_prefetch(w + TILE * (k + i), 0, 2);
        const wide *x = (const wide *)(panel + i * PANEL);
#pragma GCC unroll 6
        for (int t = 0; t < TILE; t++) {
            sums[t][0] += w[t * k + i] * x[0];
            if (halves == 2) sums[t][1] += w[t * k + i] * x[1];
        }
    }
    float result[TILE][PANEL];
#pragma GCC unroll 6
    for (int t = 0; t < TILE; t++) {
        *(wide *)result[t] = sums[t][0];
        *(wide *)(result[t] + WIDE) = sums[t][1];
    }
    for (int64_t row = 0; row < rows && row < PANEL; row++)
#pragma GCC unroll 6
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
        for (int64_t row = 0; row < (rows + WIDE - 1) / WIDE * WIDE; row++) {
            float *column = panels + (row - row % PANEL) * k + row % PANEL;
            for (int64_t i = 0; i < k; i++) column[i * PANEL] = row < rows ? x[row * k + i] : 0;
        }

#pragma omp for schedule(guided, 8)
        for (int64_t tile = 0; tile < n / TILE; tile++) {
            /* Whoever has the last tile also covers what is left over, with one that overlaps it. */
            int tiles = tile == n / TILE - 1 && n % TILE ? 2 : 1;
            for (int64_t start = tile * TILE; tiles--; start = n - TILE)
                for (int64_t first = 0; first < rows; first += PANEL) {
                    const float *weights = w + start * k, *panel = panels + first * k;
                    float *target = out + first * n + start;
                    if (rows - first <= WIDE) multiply(weights, panel, target, rows - first, n, k, 1, 1);
                    else if (first == 0) multiply(weights, panel, target, rows, n, k, 2, 1);
                    else multiply(weights, panel, target, rows - first, n, k, 2, 0);
                }
        }
    }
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
#pragma GCC unroll 7
    for (int i = 0; i < 7; i++) series = series * r + terms[i];
    return series * (vector)(((integers)shifted + 127) << 23);
}

/* The sums of neighbouring lanes. Within each half, a's come before b's. */
INLINE vector fold(vector a, vector b)
{
    return __builtin_shuffle(a, b, (integers){0, 2, 8, 10, 4, 6, 12, 14}) +
           __builtin_shuffle(a, b, (integers){1, 3, 9, 11, 5, 7, 13, 15});
}

INLINE float total_of(vector v) { return ((v[0] + v[4]) + (v[1] + v[5])) + ((v[2] + v[6]) + (v[3] + v[7])); }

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

/* compiled.py mirrors these two. Absent tensors are null. Every width is a multiple of LANES. */
typedef struct {
    const float *weight, *bias, *down, *up;
    int64_t outputs, inputs, rank;
} Projection;

typedef struct {
    Projection qkv, out, gate_up, down;
    const float *first_norm, *second_norm, *query_norm, *key_norm;
    float *keys, *values;
    int64_t heads, key_heads, dim, length, window;
    float scale, epsilon;
} Layer;

static void normalise(const float *x, const float *weight, float *out, int64_t rows, int64_t width, float epsilon)
{
    for (; rows--; x += width, out += width) {
        vector squares = {0};
        for (int64_t i = 0; i < width; i += LANES) squares += *(vector *)(x + i) * *(vector *)(x + i);
        float factor = 1 / sqrtf(total_of(squares) / width + epsilon);
        for (int64_t i = 0; i < width; i += LANES) *(vector *)(out + i) = *(vector *)(x + i) * factor * *(vector *)(weight + i);
    }
}

static void add(float *to, const float *from, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES) *(vector *)(to + i) += *(vector *)(from + i);
}

/* `spare` is three buffers of `stride` floats. */
static void project(const Projection *p, const float *x, float *out, float *spare, int64_t stride, int64_t rows, int threads)
{
    for (; rows > 0; rows -= MAX_ROWS, x += MAX_ROWS * p->inputs, out += MAX_ROWS * p->outputs) {
        int64_t count = rows < MAX_ROWS ? rows : MAX_ROWS;
        few_rows(x, p->weight, out, spare, count, p->outputs, p->inputs, threads);
        if (p->bias)
            for (int64_t row = 0; row < count; row++) add(out + row * p->outputs, p->bias, p->outputs);
        if (p->down) {
            few_rows(x, p->down, spare + stride, spare, count, p->rank, p->inputs, threads);
            few_rows(spare + stride, p->up, spare + 2 * stride, spare, count, p->outputs, p->rank, threads);
            add(out, spare + 2 * stride, count * p->outputs);
        }
    }
}

/* Takes `hidden` through Llama-shaped layers, and writes each row's new keys and values to its slot.
 *
 * `cosines` and `sines` are [length, dim]. `scratch` is five buffers of `stride` floats, each enough for attention's
 * scratch and for rows + PANEL rows of the widest projection.
 */
void decode(const Layer *layers, int64_t depth, float *hidden, const float *cosines, const float *sines,
            const int64_t *positions, const int64_t *twins, const int64_t *shared, int64_t rows,
            float *scratch, int64_t stride, int threads)
{
    float *a = scratch, *b = a + stride, *spare = b + stride;
    for (const Layer *l = layers; l < layers + depth; l++) {
        int64_t width = l->qkv.inputs, dim = l->dim, half = dim / 2, inner = l->down.inputs;
        normalise(hidden, l->first_norm, a, rows, width, l->epsilon);
        project(&l->qkv, a, b, spare, stride, rows, threads);
        for (int64_t row = 0; row < rows; row++) {
            float *query = b + row * l->qkv.outputs, *value = query + (l->heads + l->key_heads) * dim;
            const float *cosine = cosines + positions[row] * dim, *sine = sines + positions[row] * dim;
            for (int64_t head = 0; head < l->heads + l->key_heads; head++) {
                int64_t key_head = head - l->heads;
                int64_t slot = ((row * l->key_heads + key_head) * l->length + positions[row]) * dim;
                float *restrict from = query + head * dim;
                float *restrict to = key_head < 0 ? a + (row * l->heads + head) * dim : l->keys + slot;
                if (l->query_norm) normalise(from, key_head < 0 ? l->query_norm : l->key_norm, from, 1, dim, l->epsilon);
#pragma omp simd
                for (int64_t i = 0; i < half; i++) {
                    to[i] = from[i] * cosine[i] - from[half + i] * sine[i];
                    to[half + i] = from[half + i] * cosine[i] + from[i] * sine[i];
                }
                if (key_head >= 0) memcpy(l->values + slot, value + key_head * dim, dim * sizeof(float));
            }
        }
        attend(a, l->keys, l->values, b, spare, positions, twins, shared, rows, l->key_heads,
               l->heads / l->key_heads, l->length, dim, l->window, l->scale, threads);
        project(&l->out, b, a, spare, stride, rows, threads);
        add(hidden, a, rows * width);

        normalise(hidden, l->second_norm, a, rows, width, l->epsilon);
        project(&l->gate_up, a, b, spare, stride, rows, threads);
        for (int64_t row = 0; row < rows; row++)
            for (int64_t i = 0; i < inner; i += LANES) {
                vector gate = *(vector *)(b + 2 * row * inner + i), up = *(vector *)(b + (2 * row + 1) * inner + i);
                *(vector *)(a + row * inner + i) = gate / (1 + exponential(-gate)) * up;
            }
        project(&l->down, a, b, spare, stride, rows, threads);
        add(hidden, b, rows * width);
    }
}
