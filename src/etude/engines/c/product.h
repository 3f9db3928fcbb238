/* A product with a weight matrix that is fast for any number of rows. A row's result does not depend on the others.
 *
 * The weights are read where the model keeps them, a word of 32 bits at a time: one float, or two values in bf16.
 * The inputs are first packed so that each lane of a register holds another row's word.
 */
#pragma once
#include "vectors.h"

#define PER_WORD (4 / (int64_t)sizeof(stored))
#define WORDS(k) (((k) + 4 * PER_WORD - 1) / (4 * PER_WORD) * 4) /* The words in a packed row. */
#define TILE_WEIGHTS (WIDE == 16 ? 12 : 6) /* This many weights' sums fill the registers. */
#define TILE_VECTORS 2
#define TILE_ROWS (TILE_VECTORS * WIDE)
#define BLOCK_WORDS (80 * 1024) /* Rows that stay in the second-level cache while the weights go by. */

/* `sums` plus each lane's product with one word of weights. */
INLINE wide add_product(wide sums, words x, uint32_t word)
{
    words w = (words){0} + word;
#if !defined BF16
    return sums + (wide)x * (wide)w;
#elif defined __AVX512BF16__ && WIDE == 16
    return _mm512_dpbf16_ps(sums, (__m512bh)x, (__m512bh)w);
#else
    return sums + (wide)(x & 0xffff0000) * (wide)(w & 0xffff0000) + (wide)(x << 16) * (wide)(w << 16);
#endif
}

/* The first four words of `count` values, with zeros after their end. */
INLINE quad four_words(const float *from, int64_t count)
{
    union { stored_vector values; quad four; } result;
    vector values = {0};
    if (count >= LANES) values = AT(from);
    else for (int64_t i = 0; i < count; i++) values[i] = from[i];
    result.values = rounded(values);
    return result.four;
}

/* Packs x[rows, k] as [rows / WIDE, WORDS(k), WIDE], padded with zeros. */
static void pack(const float *x, float *packed, int64_t rows, int64_t k)
{
#pragma omp for schedule(static) nowait
    for (int64_t row = 0; row < (rows + WIDE - 1) / WIDE * WIDE; row += 4) {
        float *to = packed + row / WIDE * WIDE * WORDS(k) + row % WIDE;
        for (int64_t i = 0; i < k; i += 4 * PER_WORD, to += 4 * WIDE) {
            quad four[4];
            UNROLLED for (int r = 0; r < 4; r++) four[r] = four_words(x + (row + r) * k + i, row + r < rows ? k - i : 0);
            transpose(four);
            UNROLLED for (int word = 0; word < 4; word++) *(quad *)(to + word * WIDE) = four[word];
        }
    }
}

/* sums[weight][row] for `vectors` registers of packed rows. Each turn fetches `pace` more bytes from `ahead`. */
INLINE void tile(const float *x, const stored *w, int64_t stride, int64_t k, float sums[][TILE_ROWS], const char *ahead,
                 int64_t pace, const int vectors)
{
    wide own[TILE_WEIGHTS][TILE_VECTORS];
    UNROLLED for (int t = 0; t < TILE_WEIGHTS; t++) UNROLLED for (int v = 0; v < vectors; v++) own[t][v] = (wide){0};
    const stored *starts[TILE_WEIGHTS / 3], *end = w + k - k % PER_WORD;
    UNROLLED for (int s = 0; s < TILE_WEIGHTS / 3; s++) starts[s] = w + 3 * s * stride;
#define ADD_WORD(bytes)                                                                      \
    UNROLLED for (int t = 0; t < TILE_WEIGHTS; t++) {                                        \
        uint32_t word = 0;                                                                   \
        memcpy(&word, starts[t / 3] + t % 3 * stride, bytes);                                \
        UNROLLED for (int v = 0; v < vectors; v++)                                           \
            own[t][v] = add_product(own[t][v], *(const words *)(x + v * WIDE * WORDS(k)), word); \
    }
    for (; starts[0] < end; x += WIDE, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        ADD_WORD(4)
        UNROLLED for (int s = 0; s < TILE_WEIGHTS / 3; s++) {
            starts[s] += PER_WORD;
            __asm__("" : "+r"(starts[s])); /* Or gcc keeps an offset for each weight, and runs out of registers. */
        }
    }
    if (k % PER_WORD) ADD_WORD(2)
    UNROLLED for (int t = 0; t < TILE_WEIGHTS; t++)
        UNROLLED for (int v = 0; v < vectors; v++) *(wide *)(sums[t] + v * WIDE) = own[t][v];
}

/* out[row][weight] = sums[weight][row], or += if `adds`. */
INLINE void write_tile(float sums[][TILE_ROWS], float *out, int64_t n, int64_t rows, int64_t weights, int adds)
{
    int64_t t = 0;
    for (; t + 4 <= weights; t += 4)
        for (int64_t row = 0; row < rows; row += 4) {
            quad four[4];
            UNROLLED for (int i = 0; i < 4; i++) four[i] = *(quad *)(sums[t + i] + row);
            transpose(four);
            UNROLLED for (int r = 0; r < 4; r++) {
                quad *to = (quad *)(out + (row + r) * n + t);
                if (row + r < rows) *to = adds ? *to + four[r] : four[r];
            }
        }
    for (; t < weights; t++)
        for (int64_t row = 0; row < rows; row++) out[row * n + t] = sums[t][row] + (adds ? out[row * n + t] : 0);
}

/* out[rows, n] = x[rows, k] · w[n, k]ᵀ, or += if `adds`. Every thread of a team calls it, and waits for no other.
 *
 * With few rows, reading the weights takes as long as multiplying by them, and BLAS does one after the other.
 * This fetches the next tile of weights while it multiplies by the present one.
 */
static void multiply(const float *packed, const stored *w, float *out, int64_t rows, int64_t n, int64_t k, int adds)
{
    int64_t tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, most = BLOCK_WORDS / (WORDS(k) * TILE_ROWS);
    most = most * TILE_ROWS < 32 ? 32 / TILE_ROWS : most;
    int64_t blocks = (tiles + most - 1) / most;
    for (int64_t block = 0; block < blocks; block++) {
        int64_t first = tiles * block / blocks, count = tiles * (block + 1) / blocks - first;
        int64_t pace = (4 * TILE_WEIGHTS + count - 1) / count, share = sizeof(stored) * k * TILE_WEIGHTS / count;
#pragma omp for schedule(guided, 2) nowait
        for (int64_t start = 0; start < n; start += TILE_WEIGHTS) {
            const char *ahead = (const char *)(w + (start + TILE_WEIGHTS) * k);
            /* The last tile reaches back, so as to stay inside the matrix. A smaller matrix goes a row at a time. */
            int64_t weights = LEAST(TILE_WEIGHTS, n - start), is_small = n < TILE_WEIGHTS;
            int64_t back = is_small ? 0 : TILE_WEIGHTS - weights;
            for (int64_t t = first; t < first + count; t++, ahead += share)
                for (int64_t own = start; own < start + (is_small ? n : 1); own++) {
                    int64_t row = t * TILE_ROWS, height = LEAST(TILE_ROWS, rows - row);
                    float sums[TILE_WEIGHTS][TILE_ROWS] __attribute__((aligned(64)));
                    UNROLLED for (int vectors = 1; vectors <= TILE_VECTORS; vectors++)
                        if ((height + WIDE - 1) / WIDE == vectors)
                            tile(packed + row * WORDS(k), w + (own - back) * k, is_small ? 0 : k, k, sums, ahead, pace, vectors);
                    write_tile(sums + back, out + row * n + own, n, height, is_small ? 1 : weights, adds);
                }
        }
    }
}

void product(const float *x, const stored *w, float *out, float *packed, int64_t rows, int64_t n, int64_t k, int threads)
{
    int64_t arrivals = 0;
#pragma omp parallel num_threads(threads)
    {
        pack(x, packed, rows, k);
        barrier(&arrivals);
        multiply(packed, w, out, rows, n, k, 0);
    }
}
