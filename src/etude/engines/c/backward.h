/* A layer's backward pass from its saved activations. compiled/training_pass.py does the products with weights.
 * Each function also writes out again the input that the weights' gradient needs.
 */
#pragma once
#include "forward.h"

static float *load_saved(const stored *from, float *to, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES) AT(to + i) = load(from + i);
    return to;
}

/* The MLP gate's backward pass. `activated` comes as the gradient of the gate's output, and leaves as that output. */
void gate_backward(const Layer *l, stored *const *saved, int64_t rows, stored *activated, stored *gate_up_grads, int threads)
{
    int64_t inner = l->down.inputs;
#pragma omp parallel num_threads(threads)
    EACH_ROW(rows) {
        const stored *gates = saved[row] + l->offsets.gate_up;
        for (int64_t i = 0; i < inner; i += LANES) {
            vector gate = load(gates + i), up = load(gates + inner + i), grad = load(activated + row * inner + i);
            vector sigmoid = gate_sigmoid(gate, l->is_gelu), gated = gate * sigmoid;
            vector slope = sigmoid + gated * (1 - sigmoid) * gate_slope(gate, l->is_gelu);
            store(gate_up_grads + 2 * row * inner + i, grad * up * slope);
            store(gate_up_grads + (2 * row + 1) * inner + i, grad * gated);
            store(activated + row * inner + i, gated * up);
        }
    }
}

/* Adds a norm's input gradient to `total`. `grad` comes as the output's, and leaves as this row's share of the weight's. */
static void normalise_backward(const float *x, const float *weight, float *grad, float *total, int64_t width, float epsilon)
{
    float factor = inverse_rms(x, width, epsilon);
    vector sums = {0};
    for (int64_t i = 0; i < width; i += LANES) sums += AT(grad + i) * AT(weight + i) * AT(x + i);
    float along = total_of(sums) * factor / width;
    for (int64_t i = 0; i < width; i += LANES) {
        vector unit = AT(x + i) * factor;
        AT(total + i) += (AT(grad + i) * AT(weight + i) - unit * along) * factor;
        AT(grad + i) *= unit;
    }
}

/* The backward pass of a norm whose input is saved at `offset`. `normed` gets the norm's output. */
void norm_backward(const Layer *l, stored *const *saved, int64_t rows, int64_t offset, const float *weight, float *grads,
                   float *totals, stored *normed, int threads)
{
    int64_t width = l->qkv.inputs;
#pragma omp parallel num_threads(threads)
    EACH_ROW(rows) {
        float x[width];
        load_saved(saved[row] + offset, x, width);
        normalise_backward(x, weight, grads + row * width, totals + row * width, width, l->epsilon);
        normalise(x, weight, x, width, l->epsilon);
        for (int64_t i = 0; i < width; i += LANES) store(normed + row * width + i, AT(x + i));
    }
}

/* `mixed` comes as the gradient of attention's output, and leaves as that output. The tree's nodes are its rows.
 * `queries` is scratch memory for two such tensors, and `kv` for 1 + `parts` sets of keys and values.
 * With norms of heads, `norm_grads` gets each row's share of their gradients, as [rows, heads + key_heads, dim].
 */
void attention_backward(const Layer *l, stored *const *saved, const Tree *tree, float *mixed, float *qkv_grads,
                        float *norm_grads, float *queries, float *kv, int64_t parts, float *scratch, int threads)
{
    Attention a = l->attention;
    int64_t rows = tree->rows, dim = a.dim, half = dim / 2, width = a.heads * dim, size = a.key_heads * rows * dim;
    float *query_grads = queries + rows * width, *kv_grads = kv + 2 * size;
    a.keys = kv, a.values = kv + size, a.capacity = rows;
#pragma omp parallel num_threads(threads)
    {
        float qkv[l->qkv.outputs];
        EACH_ROW(rows) place(l, &a, tree, row, load_saved(saved[row] + l->offsets.qkv, qkv, l->qkv.outputs), queries + row * width);
#pragma omp barrier
        attend_tree_backward(tree, &a, queries, mixed, query_grads, kv_grads, parts, scratch);
        EACH_ROW(rows) {
            const float *cosine = cosines_of(l, tree, row), *sine = cosine + dim;
            load_saved(saved[row] + l->offsets.mixed, mixed + row * width, width);
            for (int64_t head = 0; head < a.heads + 2 * a.key_heads; head++) {
                float *grad = qkv_grads + row * l->qkv.outputs + head * dim;
                if (head < a.heads) memcpy(grad, query_grads + row * width + head * dim, dim * sizeof(float));
                else for (int64_t i = 0; i < dim; i += LANES) {
                    vector sum = {0};
                    for (int64_t part = 0; part < parts; part++)
                        sum += AT(kv_grads + 2 * part * size + ((head - a.heads) * rows + row) * dim + i);
                    AT(grad + i) = sum;
                }
                if (head >= a.heads + a.key_heads) continue;
                for (int64_t i = 0; i < half; i += 4) {
                    quad first = *(quad *)(grad + i), second = *(quad *)(grad + half + i);
                    *(quad *)(grad + i) = first * *(quad *)(cosine + i) + second * *(quad *)(sine + i);
                    *(quad *)(grad + half + i) = second * *(quad *)(cosine + i) - first * *(quad *)(sine + i);
                }
                if (!l->query_norm) continue;
                float *share = memcpy(norm_grads + (row * (a.heads + a.key_heads) + head) * dim, grad, dim * sizeof(float));
                memset(grad, 0, dim * sizeof(float));
                load_saved(saved[row] + l->offsets.qkv + head * dim, qkv, dim);
                normalise_backward(qkv, head < a.heads ? l->query_norm : l->key_norm, share, grad, dim, l->epsilon);
            }
        }
    }
}
