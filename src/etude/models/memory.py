"""The memory plan. It shares out what the weights and the optimiser leave, between the KV cache and the update."""

from dataclasses import dataclass, field, replace

from etude.models.footprint import Footprint, Weights

GIB = 1 << 30
# An allocator cannot use every byte, and the figures for a token are estimates.
USABLE = 0.92
# On a CPU, a larger cache or micro-batch is no faster.
CPU_CACHE_BYTES, CPU_UPDATE_BYTES = 2 * GIB, GIB
# What a compiled model keeps from sampling: activations and logits for the update, and finished rollouts' keys.
SAVED_BYTES, IDLE_CACHE_BYTES = 9 * GIB // 8, GIB // 4
# For a large compiled model, those limits give way to a small step of this many tokens, saved whole and run in a pass.
COMPILED_TOKENS = 1536
SAVED = "activations kept from sampling"
MAX_MICRO_BATCH = 16_384
# A GPU idles on a smaller micro-batch than this, so computing each block twice is then the better way.
EFFICIENT_MICRO_BATCH = 1024
# The most rows in a decoding batch. Logits take rows × vocabulary, however short the sequences are.
MAX_ROWS = 512
# The tokens in a page of the cache.
PAGE = 32
# By whether the device is a GPU, which needs large ones to keep busy: tokens in a pass over prompts, logits in a chunk.
PREFILL_TOKENS = {False: 1024, True: 16_384}
CHUNK_LOGITS = {False: 1 << 24, True: 1 << 27}
# A trained output layer keeps this many chunks of logits for the backward pass, and computes the rest again.
KEPT_CHUNKS = 4
# A CPU's heap that keeps freed memory has been seen to grow to three times what comes and goes.
HEAP_GROWTH = 4
# An allowance for a vLLM server's libraries and CUDA graphs, which count against its share.
SERVER_BYTES = GIB


@dataclass(frozen=True)
class Workload:
    """All that decides a training process's memory."""

    weights: Weights
    footprint: Footprint
    capacity: int
    """The bytes that the process may use."""
    is_gpu: bool
    itemsize: int
    problems: int
    group: int
    prompt_tokens: int
    reply_tokens: int
    turns: int = 1
    """How many replies share `reply_tokens`."""
    is_general: bool = False
    """Whether the model takes the general path, which pads sequences and holds all their logits."""
    is_compiled: bool = False
    """Whether the CPU's kernels sample from the model on a tree, and make the update's passes."""
    reuses: bool = True
    """Whether a batch's one update follows its sampling, and so can reuse the sampler's activations."""
    has_flash: bool = False
    quantized_bytes: float | None = None
    has_reference: bool = False
    averages: bool = False
    """Whether an average of the trained weights may be kept. A GPU holds it only if it has room to spare."""
    adam_bits: int = 32
    """The bits in each of Adam's moments, for a linear layer's weight or an adapter's."""
    pages_adam: bool = False
    """Whether the moments move to the host when the GPU runs short."""
    policies: int = 1
    shards: int = 1
    samples_here: bool = True
    server_share: float | None = None
    """The share of the device that a vLLM server of ours takes while it samples."""
    beside: dict[str, int] = field(default_factory=dict)
    """The bytes that other models on the device always hold, by part."""
    image_cache: int = 0
    """The bytes that encoded images may come to. They are on the host."""
    tower_sampling: int = 0
    tower_update: int = 0
    """The bytes of the vision tower's activations for one image, while sampling and in the update."""
    trains: bool = True
    cache_tokens: int | None = None
    micro_batch_tokens: int | None = None
    recomputes: bool | None = None
    """`cache_tokens`, `micro_batch_tokens` and `recomputes` are the user's settings, or None to have them chosen."""

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.reply_tokens

    @property
    def rollouts(self) -> int:
        return self.problems * self.group

    @property
    def step_tokens(self) -> int:
        """The tokens in a step's batch. Only the general path repeats a prompt for each of its replies."""
        prompts = self.rollouts if self.is_general else self.problems
        return prompts * self.prompt_tokens + self.rollouts * self.reply_tokens


@dataclass(frozen=True)
class MemoryPlan:
    """The bytes of each part, for the longest prompt with every reply at its limit, and the sizes that were chosen."""

    always: dict[str, int]
    sampling: dict[str, int]
    update: dict[str, int]
    capacity: int
    cache_tokens: int
    micro_batch_tokens: int
    recomputes: bool
    taped_tokens: int = 0
    taped_logits: int = 0
    """How many tokens' activations, and logits, the sampler may save. `etude plan` returns these under these names."""

    @property
    def peak(self) -> int:
        return sum(self.always.values()) + max(sum(self.sampling.values()), sum(self.update.values()))

    @property
    def heap_limit(self) -> int:
        """What a process on a CPU may grow to, if it keeps freed memory."""
        steady = sum(self.always.values()) + self.update.get("gradients", 0) + self.update.get(SAVED, 0)
        return steady + HEAP_GROWTH * (self.peak - steady)

    @property
    def keeps_freed(self) -> bool:
        """Whether there is room to keep freed memory, which is faster. It would undo what recomputing saves."""
        return not self.recomputes and self.heap_limit <= self.capacity

    @property
    def fits(self) -> bool:
        return self.peak <= self.capacity


def plan(workload: Workload) -> MemoryPlan:
    always, gradients = _for_weights(workload)
    always |= workload.beside
    always |= {"encoded images": workload.image_cache} if workload.image_cache and not workload.is_gpu else {}
    left = USABLE * workload.capacity - sum(always.values())
    passing = _sampling_passes(workload)
    cache_tokens, cache = _for_cache(workload, left - passing)
    held = cache * workload.is_compiled  # The update reads a compiled model's cache. Any other is freed for it.

    room = left - gradients - held - workload.tower_update
    recomputes = workload.recomputes
    if recomputes is None:
        wanted = max(workload.length, min(workload.step_tokens, EFFICIENT_MICRO_BATCH * workload.is_gpu))
        recomputes = sum(_for_tokens(workload, wanted, False).values()) > room
    tokens = workload.micro_batch_tokens or _largest_micro_batch(workload, room, recomputes)
    update = {"gradients": gradients, "cache": held} | _for_tokens(workload, max(tokens, workload.length), recomputes)
    update |= {"vision tower": workload.tower_update} if workload.tower_update else {}
    sampling = {"cache": cache, "activations": passing} if workload.samples_here else {}
    if workload.server_share is not None:
        sampling = {"vLLM": server_bytes(workload)}
    update = update if workload.trains else {}
    planned = MemoryPlan(always, sampling, update, workload.capacity, cache_tokens, tokens, recomputes)
    saves = workload.is_compiled and workload.reuses and workload.trains and not recomputes
    return _with_saved_activations(workload, planned) if saves else planned


def server_bytes(workload: Workload) -> int:
    """The bytes for a vLLM server of ours: its share, or more if the unquantised model and one sequence need it."""
    sequence = workload.length * workload.footprint.cached * workload.itemsize + 4 * workload.footprint.state
    least = (workload.weights.total * workload.itemsize + sequence + _sampling_passes(workload)) / USABLE + SERVER_BYTES
    return int(max((workload.server_share or 0) * workload.capacity, least))


def _with_saved_activations(workload: Workload, planned: MemoryPlan) -> MemoryPlan:
    """The plan with saved activations. They take up to half of what is left, so never decide whether a run fits."""
    shape, step = workload.footprint, workload.step_tokens
    token, logits = workload.itemsize * shape.saved_compiled, 4 * shape.vocabulary  # The bytes for one token.
    most = max(SAVED_BYTES, COMPILED_TOKENS * token)
    room = max(0, min(most, (USABLE * workload.capacity - planned.peak) / 2)) / workload.policies
    replies = workload.rollouts * workload.reply_tokens / step
    # A byte of activations spares several times as much work as a byte of logits, so logits take only what is left.
    tokens = max(int(room / (token + replies * logits)), min(step, int(room / token)))
    outputs = int((room - tokens * token) / logits)
    kept = {SAVED: int(min(tokens, step) * token + min(outputs, replies * step) * logits) * workload.policies}
    spared = min(max(planned.micro_batch_tokens, workload.length), step) * min(1, tokens / step) * token
    update = planned.update | kept | {"activations": int(planned.update["activations"] - spared)}
    sampling = planned.sampling | kept
    return replace(planned, sampling=sampling, update=update, taped_tokens=tokens, taped_logits=outputs)


def could_fit(workload: Workload) -> bool:
    """Whether the workload would fit with the shortest sequences."""
    adam_bits = 0 if workload.pages_adam and workload.is_gpu else workload.adam_bits
    return plan(replace(workload, prompt_tokens=1, reply_tokens=1, adam_bits=adam_bits)).fits


def share_cache(tokens: int, footprint: Footprint, itemsize: int, rows: int) -> tuple[int, int, int]:
    """Split the bytes of this many tokens into cached tokens, running rows, and snapshots of recurrent state."""
    if not footprint.state:
        return tokens, rows, 0
    state = -(-4 * footprint.state // (max(1, footprint.cached) * itemsize))
    rows, snapshots = (max(1, min(rows, tokens // parts // state)) for parts in (2, 4))
    return max(0, tokens - (rows + snapshots) * state), rows, snapshots


def _for_cache(workload: Workload, room: float) -> tuple[int, int]:
    """The tokens that each policy's cache may hold, and the most bytes that they all take."""
    shape, rollouts = workload.footprint, min(workload.rollouts, MAX_ROWS)
    token = max(1, shape.cached) * (4 if workload.is_compiled else workload.itemsize)  # The kernels attend in fp32.
    # A GPU's cache has all that the update leaves idle. The general path's is copied as it grows.
    allowed = room if workload.is_gpu and not workload.is_general else room / 2
    allowed = allowed if workload.is_gpu else min(allowed, CPU_CACHE_BYTES * workload.policies)
    tokens = workload.cache_tokens or max(workload.length, int(allowed / workload.policies / token))
    keys, rows, snapshots = share_cache(tokens, shape, workload.itemsize, MAX_ROWS)
    resumed = rollouts if workload.turns > 1 else workload.problems
    states = 4 * shape.state * (min(rows, rollouts) + min(snapshots, resumed))
    pages = 0 if workload.is_compiled or workload.is_general else rollouts * PAGE
    held = max(workload.length, min(keys, workload.step_tokens + pages)) * token + states
    return tokens, held * workload.policies * workload.samples_here


def adam_bytes(workload: Workload) -> int:
    trained = workload.weights.trained * workload.policies * workload.trains
    return 8 * trained - min(trained, workload.weights.linear * workload.policies) * (32 - workload.adam_bits) // 4


def _for_weights(workload: Workload) -> tuple[dict[str, int], int]:
    """The bytes of the parts that are always held, and of the gradients."""
    weights, size, is_half = workload.weights, workload.itemsize, workload.itemsize < 4
    small = weights.linear if workload.quantized_bytes else 0
    frozen = (weights.total - weights.trained - small) * size + small * (workload.quantized_bytes or 0)
    trained = weights.trained * workload.policies * workload.trains
    if workload.shards > 1:
        # Shards are fp32 masters. Sampling needs a whole copy beside them.
        held = frozen / workload.shards + weights.total * size * workload.samples_here
        masters, gradients, reference = 4 * trained, 4 * trained, 8 * trained
    else:
        held = frozen + max(trained, weights.trained) * size
        masters, reference = 4 * trained * is_half, size * trained
        gradients = (4 + size * is_half) * weights.trained
    adam = adam_bytes(workload)
    shared = {"fp32 masters": masters, "Adam": adam, "KL reference": reference * workload.has_reference}
    shared |= {"average": 4 * trained} if workload.averages and not workload.is_gpu else {}
    shards = {name: size // workload.shards for name, size in shared.items()}
    return {"weights": int(held)} | shards, gradients // workload.shards


def _for_tokens(workload: Workload, tokens: int, recomputes: bool) -> dict[str, int]:
    """The bytes of a micro-batch's activations and logits in the update."""
    shape, tokens = workload.footprint, min(tokens, workload.step_tokens)
    # Each reply gathers its prompt's keys and values, and without FlashAttention a GPU repeats them for every head.
    attended = tokens * workload.rollouts * workload.length / workload.step_tokens
    repeats = shape.heads_per_key if workload.is_gpu and not workload.has_flash else 1
    saved = tokens * shape.saved + attended * shape.cached * repeats
    # The backward pass has a block's gradients in hand.
    values = (
        saved / shape.layers * 2 + tokens * shape.width * shape.layers if recomputes else saved * (1 + 1 / shape.layers)
    )
    if workload.is_compiled and not recomputes:
        values = tokens * (shape.saved_compiled * (1 + 3 / shape.layers) + shape.cached)
    replies = tokens * workload.rollouts * workload.reply_tokens / workload.step_tokens
    if workload.is_general:
        logits = shape.vocabulary * (2 * tokens * workload.itemsize + 12 * replies)
    else:
        chunk = min(replies * shape.vocabulary, CHUNK_LOGITS[workload.is_gpu])
        kept = KEPT_CHUNKS if workload.weights.trained >= shape.vocabulary * shape.width else 1
        logits = 4 * (min(replies * shape.vocabulary, kept * chunk) + chunk)
    return {"activations": int(values * workload.itemsize), "logits": int(logits)}


def _largest_micro_batch(workload: Workload, room: float, recomputes: bool) -> int:
    def fits(tokens: int) -> bool:
        parts = _for_tokens(replace(workload, problems=MAX_MICRO_BATCH), tokens, recomputes)
        is_useful = (
            workload.is_gpu
            or tokens <= (COMPILED_TOKENS if workload.is_compiled else 512)
            or parts["activations"] + parts["logits"] * workload.is_general <= CPU_UPDATE_BYTES
        )
        return is_useful and sum(_for_tokens(workload, tokens, recomputes).values()) <= room

    return next((tokens for tokens in range(MAX_MICRO_BATCH, 64, -64) if fits(tokens)), 64)


def _sampling_passes(workload: Workload) -> int:
    """The bytes of one block's activations for the prompts, and of every row's logits with their softmax and sums."""
    shape, rows = workload.footprint, min(workload.rollouts, MAX_ROWS)
    prompts = rows if workload.is_general else workload.problems
    tokens = max(workload.prompt_tokens, min(prompts * workload.prompt_tokens, PREFILL_TOKENS[workload.is_gpu]))
    block = max(tokens * shape.saved // shape.layers * workload.itemsize, workload.tower_sampling)
    return block + 16 * rows * shape.vocabulary
