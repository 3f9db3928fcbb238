/* Layers shaped as Llama's or Gemma's, on a tree of tokens. A token's result is the same to the bit in any batch. */
#pragma once
#include "product.h"
#include "tree_attention.h"

/* compiled.py mirrors these structures. Absent tensors are null. */
typedef struct {
    const stored *weight, *down, *up;
    const float *bias;
    int64_t outputs, inputs, rank;
} Projection;

/* Where in a token's record a layer keeps what its backward pass needs. */
typedef struct {
    int64_t input, qkv, mixed, middle, gate_up, attended, fed;
} Offsets;

typedef struct {
    Projection qkv, out, gate_up, down;
    const float *first_norm, *second_norm, *query_norm, *key_norm;
    const float *attended_norm, *fed_norm; /* Gemma's, on what attention and the MLP add. */
    Attention attention;
    Offsets kept;
    int64_t kind, is_gelu;
    float epsilon;
} Layer;

#define EACH_ROW(rows) _Pragma("omp for schedule(static) nowait") for (int64_t row = 0; row < (rows); row++)

INLINE float inverse_rms(const float *x, int64_t width, float epsilon) { return 1 / sqrtf(dot(x, x, width) / width + epsilon); }

static void normalise(const float *x, const float *weight, float *out, int64_t width, float epsilon)
{
    float factor = inverse_rms(x, width, epsilon);
    for (int64_t i = 0; i < width; i += LANES) AT(out + i) = AT(x + i) * factor * AT(weight + i);
}

/* Non-temporal stores, so that the weights stay in cache. A record is aligned as a vector of it is, or is null. */
static void keep(stored *record, int64_t offset, const float *values, int64_t count)
{
    for (int64_t i = 0; record && i < count; i += LANES)
#ifdef BF16
        _mm_stream_si128((__m128i *)(record + offset + i), (__m128i)rounded(AT(values + i)));
#else
        _mm256_stream_ps(record + offset + i, AT(values + i));
#endif
}

/* Both SiLU and the tanh form of GELU are x times the sigmoid of a polynomial. These are its value and its slope. */
#define GELU_LINEAR 1.5957691216f
#define GELU_CUBIC (0.044715f * GELU_LINEAR)
INLINE vector gate_sigmoid(vector x, int is_gelu)
{
    return 1 / (1 + exponential(is_gelu ? -x * (GELU_LINEAR + GELU_CUBIC * x * x) : -x));
}
INLINE vector gate_slope(vector x, int is_gelu) { return is_gelu ? GELU_LINEAR + 3 * GELU_CUBIC * x * x : (vector){0} + 1; }

INLINE const float *cosines_of(const Layer *l, const Tree *tree, int64_t node)
{
    return tree->angles + (tree->positions[node] * tree->kinds + l->kind) * 2 * l->attention.dim;
}

/* The team meets before and after. `low` holds the adapter's rank for each row. */
static void project(const Projection *p, const float *x, float *out, float *low, float *packed, int64_t rows,
                    int64_t *arrivals)
{
    meet(arrivals);
    pack(x, packed, rows, p->inputs);
    meet(arrivals);
    multiply(packed, p->weight, out, rows, p->outputs, p->inputs, 0);
    if (p->down) {
        multiply(packed, p->down, low, rows, p->rank, p->inputs, 0);
        meet(arrivals);
        pack(low, packed, rows, p->rank);
        meet(arrivals);
        multiply(packed, p->up, out, rows, p->outputs, p->rank, 1);
    }
    if (p->bias) {
        meet(arrivals);
        EACH_ROW(rows) for (int64_t i = 0; i < p->outputs; i += LANES) AT(out + row * p->outputs + i) += AT(p->bias + i);
    }
    meet(arrivals);
}

/* Adds a block's output to a token's hidden state, through a norm if there is one. */
static void add_block(float *hidden, float *output, const float *norm, stored *record, int64_t offset, const Layer *l)
{
    int64_t width = l->qkv.inputs;
    if (norm) keep(record, offset, output, width), normalise(output, norm, output, width, l->epsilon);
    for (int64_t i = 0; i < width; i += LANES) AT(hidden + i) += AT(output + i);
}

/* From a token's projection, its rotated queries, and its key and value in their places. */
static void place(const Layer *l, const Attention *a, const Tree *tree, int64_t node, const float *qkv, float *queries)
{
    int64_t dim = a->dim, half = dim / 2;
    const float *cosine = cosines_of(l, tree, node), *sine = cosine + dim;
    float normed[dim];
    for (int64_t head = 0; head < a->heads + a->key_heads; head++) {
        int64_t held = ((head - a->heads) * a->capacity + node) * dim;
        const float *from = qkv + head * dim;
        float *to = head < a->heads ? queries + head * dim : a->keys + held;
        if (head >= a->heads) memcpy(a->values + held, from + a->key_heads * dim, dim * sizeof(float));
        if (l->query_norm) normalise(from, head < a->heads ? l->query_norm : l->key_norm, normed, dim, l->epsilon), from = normed;
        for (int64_t i = 0; i < half; i += 4) {
            quad first = *(quad *)(from + i), second = *(quad *)(from + half + i);
            *(quad *)(to + i) = first * *(quad *)(cosine + i) - second * *(quad *)(sine + i);
            *(quad *)(to + half + i) = second * *(quad *)(cosine + i) + first * *(quad *)(sine + i);
        }
    }
}

/* Takes `hidden`, a row for each of the tree's tokens at work, through the layers.
 * `held` is the keys and values, as [depth, 2, key_heads, capacity, dim].
 * `a`, `b`, `low` and `packed` have room for the widest projection of every row.
 */
void forward(const Layer *layers, int64_t depth, const Tree *tree, float *held, int64_t capacity, float *hidden,
             stored *const *records, float *a, float *b, float *low, float *packed, float *scratch, int threads)
{
    int64_t rows = tree->rows, arrivals = 0;
#pragma omp parallel num_threads(threads)
    {
        for (const Layer *l = layers; l < layers + depth; l++) {
            int64_t width = l->qkv.inputs, mixed = l->out.inputs, inner = l->down.inputs;
            Attention own = l->attention;
            int64_t size = own.key_heads * capacity * own.dim;
            own.keys = held + 2 * (l - layers) * size, own.values = own.keys + size, own.capacity = capacity;
            EACH_ROW(rows) {
                keep(records[row], l->kept.input, hidden + row * width, width);
                normalise(hidden + row * width, l->first_norm, a + row * width, width, l->epsilon);
            }
            project(&l->qkv, a, b, low, packed, rows, &arrivals);
            EACH_ROW(rows) {
                keep(records[row], l->kept.qkv, b + row * l->qkv.outputs, l->qkv.outputs);
                place(l, &own, tree, tree->nodes[row], b + row * l->qkv.outputs, a + row * mixed);
            }
            meet(&arrivals);
            attend_tree(tree, &own, a, b, scratch);
            project(&l->out, b, a, low, packed, rows, &arrivals);
            EACH_ROW(rows) {
                add_block(hidden + row * width, a + row * width, l->attended_norm, records[row], l->kept.attended, l);
                keep(records[row], l->kept.mixed, b + row * mixed, mixed);
                keep(records[row], l->kept.middle, hidden + row * width, width);
                normalise(hidden + row * width, l->second_norm, a + row * width, width, l->epsilon);
            }
            project(&l->gate_up, a, b, low, packed, rows, &arrivals);
            EACH_ROW(rows) {
                const float *gates = b + 2 * row * inner;
                keep(records[row], l->kept.gate_up, gates, 2 * inner);
                for (int64_t i = 0; i < inner; i += LANES)
                    AT(a + row * inner + i) = AT(gates + i) * gate_sigmoid(AT(gates + i), l->is_gelu) * AT(gates + inner + i);
            }
            project(&l->down, a, b, low, packed, rows, &arrivals);
            EACH_ROW(rows) add_block(hidden + row * width, b + row * width, l->fed_norm, records[row], l->kept.fed, l);
        }
        __builtin_ia32_sfence();
    }
}
