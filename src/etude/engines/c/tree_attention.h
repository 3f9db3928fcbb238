/* Attention over a tree of tokens, and its gradient. A token attends to itself and its ancestors.
 *
 * A block is WIDE queries of one key head, one in each lane, so that a key that they share is read once. A key that a
 * lane may not see adds exactly zero to its sums, and so a token's result does not depend on the others in its block.
 */
#pragma once
#include "lone_attention.h"

#define KEYS 8        /* The keys that are scored together. */
#define SPARE (FETCH_AHEAD + LANES)
#ifndef LONE_COST
/* A query alone spends as long on a key as this many lanes of a block do. */
#define LONE_COST (sharers > 1 ? 3 : 4)
#endif
#define CACHED_KEYS 64 /* This many values stay in the first-level cache while each of their columns is summed. */

typedef struct {
    const int32_t *parents, *positions; /* By node. */
    const int32_t *nodes;               /* The tokens to run. */
    int64_t rows;
    const float *angles; /* [positions, kinds of layer, cosines and sines, dim] */
    int64_t kinds;
    int64_t span; /* The most keys that a block can see, and SPARE more. */
} Tree;

typedef struct {
    float *keys, *values; /* [key_heads, capacity, dim] */
    int64_t capacity, heads, key_heads, dim, window;
    float scale;
} Attention;

/* A thread's scratch memory, with the keys of the block that it last worked on. */
typedef struct {
    int32_t *nodes, *masks;
    wide *weights, *slopes, *across, *sums;
    int64_t index, count, lanes, places[WIDE];
    int64_t pairs;                   /* The number of pairs of a lane and a key that it sees. */
    int64_t split_index, seen[WIDE]; /* The block whose keys are listed by lane, and each list's length. */
} Block;

/* This thread's part of `scratch`, which compiled/stack.py sizes to match. */
static Block open_block(float *scratch, int64_t span, int64_t dim)
{
    wide *start = (wide *)scratch + omp_get_thread_num() * (3 * span + 2 * dim), *lists = start + 2 * (span + dim);
    return (Block){(int32_t *)lists, (int32_t *)lists + span, start, start + span, start + 2 * span, lists - dim,
                   .index = -1, .split_index = -1};
}

INLINE int64_t count_blocks(const Tree *tree, const Attention *a)
{
    return (tree->rows * (a->heads / a->key_heads) + WIDE - 1) / WIDE;
}

/* Lists the keys that any lane sees, from the last position to the first, each with a mask of those lanes. */
static void list_keys(Block *b, int64_t index, const Tree *tree, const Attention *a)
{
    if (b->index == index) return;
    int64_t sharers = a->heads / a->key_heads, walkers = 0, count = 0;
    int32_t at[WIDE], masks[WIDE], depths[WIDE], own[WIDE], deepest = 0, shallowest = INT32_MAX;
    b->index = index, b->pairs = 0;
    b->lanes = LEAST(WIDE, tree->rows * sharers - index * WIDE);
    for (int lane = 0; lane < b->lanes; lane++) {
        int64_t row = (index * WIDE + lane) / sharers, sharer = (index * WIDE + lane) % sharers;
        b->places[lane] = (row * a->heads + sharer) * a->dim;
        own[lane] = tree->positions[tree->nodes[row]];
        if (!lane || !sharer) at[walkers] = tree->nodes[row], depths[walkers] = own[lane], masks[walkers++] = 0;
        masks[walkers - 1] |= 1 << lane;
        b->pairs += LEAST(own[lane] + 1, a->window);
        deepest = own[lane] > deepest ? own[lane] : deepest;
        shallowest = LEAST(shallowest, own[lane]);
    }
    int32_t in_window = -1;
    for (int32_t depth = deepest; depth >= 0 && shallowest - depth < a->window; depth--) {
        if (deepest - depth >= a->window)
            for (int lane = 0; lane < b->lanes; lane++)
                if (own[lane] - depth >= a->window) in_window &= ~(1 << lane);
        for (int one = 0; one < walkers; one++) {
            if (depths[one] != depth) continue;
            for (int other = walkers - 1; other > one; other--)
                if (at[other] == at[one]) { /* Two walks up the tree have met, and go on as one. */
                    masks[one] |= masks[other];
                    walkers--;
                    at[other] = at[walkers], masks[other] = masks[walkers], depths[other] = depths[walkers];
                }
            if (masks[one] & in_window) b->nodes[count] = at[one], b->masks[count++] = masks[one] & in_window;
            at[one] = tree->parents[at[one]];
            depths[one]--;
        }
    }
    b->count = count;
    for (int key = 0; key < KEYS; key++) b->nodes[count + key] = b->nodes[0];
}

/* out[key] = that key's row of `table` times each lane's row of `rows`. It fetches the same rows of `next`. */
static void score(const Block *b, const float *rows, const float *table, const float *next, wide *out, int64_t dim)
{
    for (int lane = 0; lane < WIDE; lane += 4)
        for (int64_t i = 0; i < dim; i += 4) {
            quad four[4];
            UNROLLED for (int r = 0; r < 4; r++) four[r] = lane + r < b->lanes ? *(quad *)(rows + b->places[lane + r] + i) : (quad){0};
            transpose(four);
            UNROLLED for (int c = 0; c < 4; c++) *(quad *)((float *)(b->across + i + c) + lane) = four[c];
        }
    const wide *across = b->across;
    for (int64_t first = 0; first < b->count; first += KEYS) {
        const float *keys[KEYS];
        wide sums[KEYS];
        UNROLLED for (int key = 0; key < KEYS; key++) {
            keys[key] = table + b->nodes[first + key] * dim;
            sums[key] = (wide){0};
        }
        /* A reply's tokens lie far apart, where the processor would not look for them by itself. */
        for (int64_t key = first; key < first + KEYS && next && keys[0] - keys[KEYS - 1] >= KEYS * dim; key++)
            for (int64_t i = 0; i < dim; i += 16) {
                __builtin_prefetch(table + b->nodes[LEAST(key + 2 * KEYS, b->count)] * dim + i, 0, 2);
                __builtin_prefetch(next + b->nodes[key] * dim + i, 0, 2);
            }
        for (int64_t i = 0; i < dim; i++) UNROLLED for (int key = 0; key < KEYS; key++) sums[key] += keys[key][i] * across[i];
        UNROLLED for (int key = 0; key < KEYS; key++) out[first + key] = sums[key];
    }
}

/* Turns the scores in `weights` into each lane's softmax over the keys that it sees. */
static void softmax_lanes(const Block *b, float scale)
{
    const wide zero = {0};
    wide top = zero - INFINITY, total = zero, *scores = b->weights;
    words bits;
    UNROLLED for (int lane = 0; lane < WIDE; lane++) bits[lane] = 1 << lane;
    for (int64_t key = 0; key < b->count; key++) {
        wide seen = pick(((uint32_t)b->masks[key] & bits) != 0, scores[key], zero - INFINITY);
        top = pick(seen > top, seen, top);
    }
    for (int64_t key = 0; key < b->count; key++) {
        wide weight = exponential((scores[key] - top) * scale);
        total += scores[key] = pick(((uint32_t)b->masks[key] & bits) != 0, weight, zero);
    }
    wide share = pick(total == 0, zero, 1 / total);
    for (int64_t key = 0; key < b->count; key++) scores[key] *= share;
}

/* Each lane's row of `out` = Σ weights[key] × that key's row of `table`. */
static void blend(const Block *b, const wide *weights, const float *table, float *out, int64_t dim)
{
    memset(b->sums, 0, dim * sizeof(wide));
    for (int64_t first = 0; first < b->count; first += CACHED_KEYS)
        for (int64_t i = 0, end = LEAST(first + CACHED_KEYS, b->count); i < dim; i += LANES) {
            wide sums[LANES];
            UNROLLED for (int c = 0; c < LANES; c++) sums[c] = b->sums[i + c];
            for (int64_t key = first; key < end; key++) {
                const float *row = table + b->nodes[key] * dim + i;
                UNROLLED for (int c = 0; c < LANES; c++) sums[c] += row[c] * weights[key];
            }
            UNROLLED for (int c = 0; c < LANES; c++) b->sums[i + c] = sums[c];
        }
    for (int lane = 0; lane < b->lanes; lane += 4)
        for (int64_t i = 0; i < dim; i += 4) {
            quad four[4];
            UNROLLED for (int c = 0; c < 4; c++) four[c] = *(quad *)((float *)(b->sums + i + c) + lane);
            transpose(four);
            UNROLLED for (int r = 0; r < 4; r++) if (lane + r < b->lanes) *(quad *)(out + b->places[lane + r] + i) = four[r];
        }
}

INLINE void spread_columns(const Block *b, const wide *weights, const float *rows, float *table, int64_t dim, int64_t first,
                           const int lanes)
{
    wide own[WIDE];
    UNROLLED for (int lane = 0; lane < WIDE; lane++) own[lane] = lane < b->lanes ? load_lanes(rows + b->places[lane], lanes) : (wide){0};
    const int32_t *nodes = b->nodes;
    for (int64_t key = first, end = LEAST(first + CACHED_KEYS, b->count); key < end; key++) {
        float *to = table + nodes[key] * dim;
        wide sums[2] = {load_lanes(to, lanes), {0}};
        UNROLLED for (int lane = 0; lane < WIDE; lane++) sums[lane % 2] += ((const float *)(weights + key))[lane] * own[lane];
        store_lanes(to, sums[0] + sums[1], lanes);
    }
}

/* Each key's row of `table` += Σ weights[key][lane] × that lane's row of `rows`. */
static void spread(const Block *b, const wide *weights, const float *rows, float *table, int64_t dim)
{
    for (int64_t first = 0; first < b->count; first += CACHED_KEYS) {
        int64_t i = 0;
        for (; i + WIDE <= dim; i += WIDE) spread_columns(b, weights, rows + i, table + i, dim, first, WIDE);
        if (i < dim) spread_columns(b, weights, rows + i, table + i, dim, first, LANES);
    }
}

/* Gives each lane a list of its own keys, `span` apart. They take the place of `slopes`, which only gradients need. */
static const int32_t *split_keys(Block *b, int64_t span)
{
    int32_t *lists = (int32_t *)b->slopes;
    if (b->split_index == b->index) return lists;
    b->split_index = b->index;
    memset(b->seen, 0, sizeof b->seen);
    for (int64_t key = 0; key < b->count; key++)
        for (int32_t mask = b->masks[key]; mask; mask &= mask - 1) {
            int lane = __builtin_ctz(mask);
            lists[lane * span + b->seen[lane]++] = b->nodes[key];
        }
    for (int lane = 0; lane < b->lanes; lane++)
        for (int key = 0; key < SPARE; key++) lists[lane * span + b->seen[lane] + key] = lists[lane * span];
    return lists;
}

/* Attention's forward pass. `queries` and `out` are [rows, heads, dim]. Every thread of a team calls it, and none waits. */
static void attend_tree(const Tree *tree, const Attention *a, const float *queries, float *out, float *scratch)
{
    Block b = open_block(scratch, tree->span, a->dim);
    int64_t sharers = a->heads / a->key_heads;
    int64_t tasks = count_blocks(tree, a) * a->key_heads, chunk = tasks < 8 * omp_get_num_threads() * a->key_heads ? 1 : a->key_heads;
#pragma omp for schedule(dynamic, chunk) nowait
    for (int64_t task = 0; task < tasks; task++) {
        int64_t head = task % a->key_heads, own = head * sharers * a->dim, kv = head * a->capacity * a->dim;
        list_keys(&b, task / a->key_heads, tree, a);
        if (b.pairs * LONE_COST <= b.count * WIDE) {
            const int32_t *lists = split_keys(&b, tree->span);
            for (int64_t lane = 0, taken; lane < b.lanes; lane += taken) {
                taken = LEAST(LEAST(QUERIES, b.lanes - lane), sharers - (b.index * WIDE + lane) % sharers);
                UNROLLED for (int known = 1; known <= QUERIES; known++)
                    if (taken == known)
                        attend_alone(queries + own + b.places[lane], a->keys + kv, a->values + kv,
                                     lists + lane * tree->span, b.seen[lane], (float *)b.weights, tree->span,
                                     out + own + b.places[lane], a->dim, a->scale, known);
            }
            continue;
        }
        score(&b, queries + own, a->keys + kv, a->values + kv, b.weights, a->dim);
        softmax_lanes(&b, a->scale);
        blend(&b, b.weights, a->values + kv, out + own, a->dim);
    }
}

/* The gradients of the queries, and of the keys and values as [parts, 2, key_heads, capacity, dim], yet to be summed.
 * Every thread of a team calls it.
 * The work is cut into `parts` whatever the number of threads, so that the sums always round alike.
 */
static void attend_tree_backward(const Tree *tree, const Attention *a, const float *queries, const float *out_grads,
                                 float *query_grads, float *kv_grads, int64_t parts, float *scratch)
{
    Block b = open_block(scratch, tree->span, a->dim);
    int64_t blocks = count_blocks(tree, a), size = a->capacity * a->dim;
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < parts * a->key_heads; task++) {
        int64_t head = task % a->key_heads, part = task / a->key_heads, own = head * (a->heads / a->key_heads) * a->dim;
        const float *keys = a->keys + head * size, *values = a->values + head * size;
        float *key_grads = kv_grads + (2 * part * a->key_heads + head) * size, *value_grads = key_grads + a->key_heads * size;
        memset(key_grads, 0, size * sizeof(float));
        memset(value_grads, 0, size * sizeof(float));
        for (int64_t index = part; index < blocks; index += parts) {
            list_keys(&b, index, tree, a);
            score(&b, queries + own, keys, 0, b.weights, a->dim);
            softmax_lanes(&b, a->scale);
            score(&b, out_grads + own, values, 0, b.slopes, a->dim);
            wide mean = {0};
            for (int64_t key = 0; key < b.count; key++) mean += b.weights[key] * b.slopes[key];
            for (int64_t key = 0; key < b.count; key++) b.slopes[key] = b.weights[key] * (b.slopes[key] - mean) * a->scale;
            blend(&b, b.slopes, keys, query_grads + own, a->dim);
            spread(&b, b.slopes, queries + own, key_grads, a->dim);
            spread(&b, b.weights, out_grads + own, value_grads, a->dim);
        }
    }
}
