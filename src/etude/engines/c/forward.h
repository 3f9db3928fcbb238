/* Layers shaped as Llama's or Gemma's, on a tree of tokens. A token's result is the same to the bit in any batch. */
#pragma once
#include "product.h"
#include "tree_attention.h"

/* compiled/stack.py mirrors these structures. Absent tensors are null. */
typedef struct {
    const stored *weight, *down, *up;
    const float *bias;
    int64_t outputs, inputs, rank;
} Projection;

/* Where each input that a layer's backward pass needs lies among a token's saved activations. */
typedef struct {
    int64_t input, qkv, mixed, middle, gate_up, attended, fed;
} Offsets;

typedef struct {
    Projection qkv, out, gate_up, down;
    const float *first_norm, *second_norm, *query_norm, *key_norm;
    const float *attended_norm, *fed_norm; /* Gemma's norms on the outputs of attention and the MLP. */
    Attention attention;
    Offsets offsets;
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

/* Saves activations, unless `saved` is null, with aligned non-temporal stores, so that the weights stay in cache. */
static void save(stored *saved, int64_t offset, const float *values, int64_t count)
{
    for (int64_t i = 0; saved && i < count; i += LANES)
#ifdef BF16
        _mm_stream_si128((__m128i *)(saved + offset + i), (__m128i)rounded(AT(values + i)));
#else
        _mm256_stream_ps(saved + offset + i, AT(values + i));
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

/* out = a linear layer of x, with a barrier before and after. `low` has room for the adapter's rank in each row. */
static void project(const Projection *p, const float *x, float *out, float *low, float *packed, int64_t rows,
                    int64_t *arrivals)
{
    barrier(arrivals);
    pack(x, packed, rows, p->inputs);
    barrier(arrivals);
    multiply(packed, p->weight, out, rows, p->outputs, p->inputs, 0);
    if (p->down) {
        multiply(packed, p->down, low, rows, p->rank, p->inputs, 0);
        barrier(arrivals);
        pack(low, packed, rows, p->rank);
        barrier(arrivals);
        multiply(packed, p->up, out, rows, p->outputs, p->rank, 1);
    }
    if (p->bias) {
        barrier(arrivals);
        EACH_ROW(rows) for (int64_t i = 0; i < p->outputs; i += LANES) AT(out + row * p->outputs + i) += AT(p->bias + i);
    }
    barrier(arrivals);
}

/* Adds a block's output to a token's hidden state, through a norm if there is one. */
static void add_block(float *hidden, float *output, const float *norm, stored *saved, int64_t offset, const Layer *l)
{
    int64_t width = l->qkv.inputs;
    if (norm) save(saved, offset, output, width), normalise(output, norm, output, width, l->epsilon);
    for (int64_t i = 0; i < width; i += LANES) AT(hidden + i) += AT(output + i);
}

/* Norms and rotates a token's heads. Its queries go to `queries`, and its key and value into the KV cache. */
static void place(const Layer *l, const Attention *a, const Tree *tree, int64_t node, const float *qkv, float *queries)
{
    int64_t dim = a->dim, half = dim / 2;
    const float *cosine = cosines_of(l, tree, node), *sine = cosine + dim;
    float normed[dim];
    for (int64_t head = 0; head < a->heads + a->key_heads; head++) {
        int64_t kv = ((head - a->heads) * a->capacity + node) * dim;
        const float *from = qkv + head * dim;
        float *to = head < a->heads ? queries + head * dim : a->keys + kv;
        if (head >= a->heads) memcpy(a->values + kv, from + a->key_heads * dim, dim * sizeof(float));
        if (l->query_norm) normalise(from, head < a->heads ? l->query_norm : l->key_norm, normed, dim, l->epsilon), from = normed;
        for (int64_t i = 0; i < half; i += 4) {
            quad first = *(quad *)(from + i), second = *(quad *)(from + half + i);
            *(quad *)(to + i) = first * *(quad *)(cosine + i) - second * *(quad *)(sine + i);
            *(quad *)(to + half + i) = second * *(quad *)(cosine + i) + first * *(quad *)(sine + i);
        }
    }
}

/* Takes `hidden`, which has a row for each of the tree's `nodes`, through the layers.
 * `kv` is the KV cache, as [depth, 2, key_heads, capacity, dim]. `saved` has an address, or null, for each row.
 * `a`, `b`, `low` and `packed` have room for the widest projection of every row.
 */
void forward(const Layer *layers, int64_t depth, const Tree *tree, float *kv, int64_t capacity, float *hidden,
             stored *const *saved, float *a, float *b, float *low, float *packed, float *scratch, int threads)
{
    int64_t rows = tree->rows, arrivals = 0;
#pragma omp parallel num_threads(threads)
    {
        for (const Layer *l = layers; l < layers + depth; l++) {
            int64_t width = l->qkv.inputs, mixed = l->out.inputs, inner = l->down.inputs;
            Attention own = l->attention;
            int64_t size = own.key_heads * capacity * own.dim;
            own.keys = kv + 2 * (l - layers) * size, own.values = own.keys + size, own.capacity = capacity;
            EACH_ROW(rows) {
                save(saved[row], l->offsets.input, hidden + row * width, width);
                normalise(hidden + row * width, l->first_norm, a + row * width, width, l->epsilon);
            }
            project(&l->qkv, a, b, low, packed, rows, &arrivals);
            EACH_ROW(rows) {
                save(saved[row], l->offsets.qkv, b + row * l->qkv.outputs, l->qkv.outputs);
                place(l, &own, tree, tree->nodes[row], b + row * l->qkv.outputs, a + row * mixed);
            }
            barrier(&arrivals);
            attend_tree(tree, &own, a, b, scratch);
            project(&l->out, b, a, low, packed, rows, &arrivals);
            EACH_ROW(rows) {
                add_block(hidden + row * width, a + row * width, l->attended_norm, saved[row], l->offsets.attended, l);
                save(saved[row], l->offsets.mixed, b + row * mixed, mixed);
                save(saved[row], l->offsets.middle, hidden + row * width, width);
                normalise(hidden + row * width, l->second_norm, a + row * width, width, l->epsilon);
            }
            project(&l->gate_up, a, b, low, packed, rows, &arrivals);
            EACH_ROW(rows) {
                const float *gates = b + 2 * row * inner;
                save(saved[row], l->offsets.gate_up, gates, 2 * inner);
                for (int64_t i = 0; i < inner; i += LANES)
                    AT(a + row * inner + i) = AT(gates + i) * gate_sigmoid(AT(gates + i), l->is_gelu) * AT(gates + inner + i);
            }
            project(&l->down, a, b, low, packed, rows, &arrivals);
            EACH_ROW(rows) add_block(hidden + row * width, b + row * width, l->fed_norm, saved[row], l->offsets.fed, l);
        }
        __builtin_ia32_sfence();
    }
}
