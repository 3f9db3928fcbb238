/* A layer's backward pass from its tokens' records, but for the products with weights, which backward.py does.
 * Each function also writes out again the input that the weights' gradient needs.
 */
#pragma once
#include "forward.h"

/* From the gradient of the activation, which it overwrites with the activation itself. */
void gate_backward(const Layer *l, float *const *records, int64_t rows, float *activated, float *gate_up_grads, int threads)
{
    int64_t inner = l->down.inputs;
#pragma omp parallel num_threads(threads)
    EACH_ROW(rows) {
        const float *gates = records[row] + l->kept.gate_up;
        for (int64_t i = 0; i < inner; i += LANES) {
            vector gate = AT(gates + i), up = AT(gates + inner + i), grad = AT(activated + row * inner + i);
            vector sigmoid = 1 / (1 + exponential(-gate)), silu = gate * sigmoid;
            AT(gate_up_grads + 2 * row * inner + i) = grad * up * (sigmoid + silu * (1 - sigmoid));
            AT(gate_up_grads + (2 * row + 1) * inner + i) = grad * silu;
            AT(activated + row * inner + i) = silu * up;
        }
    }
}

/* Adds the input's gradient to `total`. `grad`, the output's, becomes this row's share of the weight's. */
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

/* For the layer's first or second norm. */
void norm_backward(const Layer *l, float *const *records, int64_t rows, int64_t is_second, float *grads, float *totals,
                   float *normed, int threads)
{
    int64_t width = l->qkv.inputs;
    const float *weight = is_second ? l->second_norm : l->first_norm;
#pragma omp parallel num_threads(threads)
    EACH_ROW(rows) {
        const float *x = records[row] + (is_second ? l->kept.middle : l->kept.input);
        normalise(x, weight, normed + row * width, width, l->epsilon);
        normalise_backward(x, weight, grads + row * width, totals + row * width, width, l->epsilon);
    }
}

/* `mixed` comes as the gradient of attention's output, and leaves as that output. The tree's nodes are its rows.
 * `queries` is scratch memory for two such tensors, and `held` for 1 + `parts` sets of keys and values.
 * With norms of heads, `norm_grads` gets each row's share of their gradients, as [rows, heads + key_heads, dim].
 */
void attention_backward(const Layer *l, float *const *records, const Tree *tree, float *mixed, float *qkv_grads,
                        float *norm_grads, float *queries, float *held, int64_t parts, float *scratch, int threads)
{
    Attention a = l->attention;
    int64_t rows = tree->rows, dim = a.dim, half = dim / 2, width = a.heads * dim, size = a.key_heads * rows * dim;
    float *query_grads = queries + rows * width, *held_grads = held + 2 * size;
    a.keys = held, a.values = held + size, a.capacity = rows;
#pragma omp parallel num_threads(threads)
    {
        EACH_ROW(rows) place(l, &a, tree, row, records[row] + l->kept.qkv, queries + row * width);
#pragma omp barrier
        attend_tree_backward(tree, &a, queries, mixed, query_grads, held_grads, parts, scratch);
        EACH_ROW(rows) {
            const float *cosine = tree->cosines + tree->positions[row] * dim, *sine = tree->sines + tree->positions[row] * dim;
            memcpy(mixed + row * width, records[row] + l->kept.mixed, width * sizeof(float));
            for (int64_t head = 0; head < a.heads + 2 * a.key_heads; head++) {
                float *grad = qkv_grads + row * l->qkv.outputs + head * dim;
                if (head < a.heads) memcpy(grad, query_grads + row * width + head * dim, dim * sizeof(float));
                else for (int64_t i = 0; i < dim; i += LANES) {
                    vector sum = {0};
                    for (int64_t part = 0; part < parts; part++)
                        sum += AT(held_grads + 2 * part * size + ((head - a.heads) * rows + row) * dim + i);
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
                normalise_backward(records[row] + l->kept.qkv + head * dim, head < a.heads ? l->query_norm : l->key_norm,
                                   share, grad, dim, l->epsilon);
            }
        }
    }
}
