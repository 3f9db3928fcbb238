"""A GPU's kernels for decoding: attention over the paged cache, and the elementwise work between the products.

A decoding step is short enough that launching a kernel costs as much as running it, so each of these stands for several
of torch's. The sizes of blocks and programs were tuned on an H100.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Rows are split until there are about PROGRAMS programs, which is several for each multiprocessor of a large GPU.
PROGRAMS, MAX_SPLITS = 512, 32
# The bytes of shared memory that a block of keys takes.
BLOCK_BYTES = 16_384
NO_WINDOW = 1 << 30
GATE_BLOCK = 1024


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    directory: Tensor,
    layer: int,
    page: int,
    scale: float,
    window: int | None,
) -> Tensor:
    """Write each row's key and value into the cache, and attend to them and the row's earlier ones.

    `directory` holds the number of rows in use, the address and width of their page tables, and then the addresses
    of each layer's keys and values. As in Flash-Decoding (Dao et al. 2023), a row's keys are cut into splits, so that
    a few long rows still fill the GPU.
    """
    (rows, heads, key_dim), (_, key_heads, value_dim) = query.shape, value.shape
    splits = min(MAX_SPLITS, triton.next_power_of_2(triton.cdiv(PROGRAMS, rows * key_heads)))
    means = query.new_empty(rows, heads, splits, value_dim, dtype=torch.float32)
    log_sums, output = means.new_empty(rows, heads, splits), query.new_empty(rows, heads, value_dim)
    # tl.dot takes sizes that are powers of two, and at least 16.
    group, keys, values = (max(16, triton.next_power_of_2(size)) for size in (heads // key_heads, key_dim, value_dim))
    _attend_to_split[rows, key_heads, splits](
        *(query, key, value, query.stride(), key.stride(), value.stride()),
        *(positions, directory, means, log_sums, layer, scale, window or NO_WINDOW),
        SIZES=(heads // key_heads, key_dim, value_dim),
        PADDED=(group, keys, values),
        PAGE=page,
        BLOCK=min(64, max(16, BLOCK_BYTES // (keys * query.itemsize))),
        num_warps=2,
        num_stages=2,
    )
    _merge_splits[rows * heads,](means, log_sums, output, splits, value_dim, values, num_warps=1 + splits // MAX_SPLITS)
    return output


@triton.jit
def _load_heads(
    states: tl.tensor, strides: tl.tuple, row: tl.tensor, heads: tl.tensor, dims: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return tl.load(states + row * strides[0] + heads * strides[1] + dims * strides[2], mask, other=0.0)


@triton.jit
def _pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(dtype)), 16)


@triton.jit(do_not_specialize=["layer", "window"])
def _attend_to_split(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    positions: tl.tensor,
    directory: tl.tensor,
    means: tl.tensor,
    log_sums: tl.tensor,
    layer: tl.int32,
    scale: tl.float32,
    window: tl.int32,
    SIZES: tl.constexpr,
    PADDED: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The softmax-weighted mean of one split's values, and the log of its weights' sum, for one key head's queries."""
    row, key_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    key_heads, splits = tl.num_programs(1), tl.num_programs(2)
    group, key_dims, value_dims = tl.arange(0, PADDED[0]), tl.arange(0, PADDED[1]), tl.arange(0, PADDED[2])
    in_group, in_key, in_value = group < SIZES[0], key_dims < SIZES[1], value_dims < SIZES[2]
    heads = key_head * SIZES[0] + group
    queries = _load_heads(query, query_strides, row, heads[:, None], key_dims, in_group[:, None] & in_key)
    new_key = _load_heads(key, key_strides, row, key_head, key_dims, in_key)
    new_value = _load_heads(value, value_strides, row, key_head, value_dims, in_value)

    is_used = row < tl.load(directory)
    position = tl.where(is_used, tl.load(positions + row), 0).to(tl.int32)
    table = _pointer(directory + 1, tl.int64) + row * tl.load(directory + 2)
    keys = _pointer(directory + 3 + 2 * layer, key.dtype.element_ty)
    values = _pointer(directory + 4 + 2 * layer, value.dtype.element_ty)
    if is_used and split == 0:
        place = (tl.load(table + position // PAGE) * PAGE + position % PAGE) * key_heads + key_head
        tl.store(keys + place * SIZES[1] + key_dims, new_key, in_key)
        tl.store(values + place * SIZES[2] + value_dims, new_value, in_value)

    # The running softmax starts from the new token, so that no program reads what another writes.
    # Every split takes an equal share of its weight.
    highest = tl.sum(queries.to(tl.float32) * new_key.to(tl.float32), 1) * scale
    total = tl.full(highest.shape, 1.0, tl.float32) / splits
    weighted = total[:, None] * new_value.to(tl.float32)
    first = tl.maximum(0, position + 1 - window)
    span = tl.cdiv(position - first, splits * BLOCK) * BLOCK
    end = tl.minimum(position, first + (split + 1) * span)
    for start in range(first + split * span, end, BLOCK):
        earlier = start + tl.arange(0, BLOCK)
        seen = earlier < end
        places = (tl.load(table + earlier // PAGE, seen, other=0) * PAGE + earlier % PAGE) * key_heads + key_head
        held_keys = tl.load(keys + places[:, None] * SIZES[1] + key_dims, seen[:, None] & in_key, other=0.0)
        held_values = tl.load(values + places[:, None] * SIZES[2] + value_dims, seen[:, None] & in_value, other=0.0)
        scores = tl.where(seen, tl.dot(queries, held_keys.T, input_precision="ieee") * scale, -float("inf"))
        raised = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - raised[:, None]), tl.exp(highest - raised)
        weighted = tl.dot(weights.to(held_values.dtype), held_values, weighted * decay[:, None], input_precision="ieee")
        total, highest = total * decay + tl.sum(weights, 1), raised

    results = (row * key_heads * SIZES[0] + heads) * splits + split
    tl.store(means + results[:, None] * SIZES[2] + value_dims, weighted / total[:, None], in_group[:, None] & in_value)
    tl.store(log_sums + results, highest + tl.log(total), in_group)


@triton.jit
def _merge_splits(
    means: tl.tensor,
    log_sums: tl.tensor,
    output: tl.tensor,
    SPLITS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    head, dims = tl.program_id(0), tl.arange(0, PADDED)
    results = head * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_sums + results)
    weights = tl.exp(logs - tl.max(logs, 0))
    parts = tl.load(means + results[:, None] * DIM + dims, dims[None] < DIM)
    tl.store(output + head * DIM + dims, tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0), dims < DIM)


def rotate(
    states: Tensor,
    cos: Tensor,
    sin: Tensor,
    query_heads: int,
    scales: tuple[Tensor, Tensor] | None,
    epsilon: float,
    offset: float,
) -> Tensor:
    """The rotary embedding of query and key heads, as [tokens, heads, dim]. The first half of `sin` is negated.

    With `scales`, each head first has an RMS norm, which multiplies by `offset` plus the queries' or the keys' scale.
    """
    output, (tokens, heads, dim) = states.new_empty(states.shape), states.shape
    _rotate[tokens, heads](
        *(states, states.stride(), cos.contiguous(), sin.contiguous(), output, *(scales or (None, None))),
        *(epsilon, offset, query_heads, dim, triton.next_power_of_2(dim)),
        num_warps=1,
    )
    return output


@triton.jit
def _rotate(
    states: tl.tensor,
    strides: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    output: tl.tensor,
    query_scale: tl.tensor,
    key_scale: tl.tensor,
    epsilon: tl.float32,
    offset: tl.float32,
    QUERY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    token, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED)
    partners, inside = (dims + DIM // 2) % DIM, dims < DIM
    own = _load_heads(states, strides, token, head, dims, inside).to(tl.float32)
    partner = _load_heads(states, strides, token, head, partners, inside).to(tl.float32)
    if query_scale is not None:
        scale = query_scale if head < QUERY_HEADS else key_scale
        shrink = tl.rsqrt(tl.sum(own * own, 0) / DIM + epsilon)
        own *= shrink * (offset + tl.load(scale + dims, inside).to(tl.float32))
        partner *= shrink * (offset + tl.load(scale + partners, inside).to(tl.float32))
    turned = own * tl.load(cos + token * DIM + dims, inside) + partner * tl.load(sin + token * DIM + dims, inside)
    tl.store(output + (token * tl.num_programs(1) + head) * DIM + dims, turned, inside)


def gate(gate_up: Tensor, is_gelu: bool) -> Tensor:
    """SiLU, or GELU in its tanh form, of each row's first half, times its second half."""
    output = gate_up.new_empty(len(gate_up), inner := gate_up.shape[1] // 2)
    _gate[len(output), triton.cdiv(inner, GATE_BLOCK)](gate_up.contiguous(), output, inner, is_gelu, GATE_BLOCK)
    return output


@triton.jit
def _gate(
    gate_up: tl.tensor, output: tl.tensor, INNER: tl.constexpr, IS_GELU: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < INNER
    gates = tl.load(gate_up + 2 * row * INNER + columns, inside).to(tl.float32)
    ups = tl.load(gate_up + (2 * row + 1) * INNER + columns, inside)
    # GELU's (1 + tanh(z)) / 2 is sigmoid(2z), and the constant is 2 * sqrt(2 / pi).
    logits = 1.5957691216057308 * gates * (1 + 0.044715 * gates * gates) if IS_GELU else gates
    tl.store(output + row * INNER + columns, gates * tl.sigmoid(logits) * ups, inside)
