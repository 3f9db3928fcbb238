"""Shares out what the weights and the optimiser leave, between the sampler's cache and the update."""

from dataclasses import dataclass, field, replace

from etude.models.footprint import Footprint, Weights

GIB = 1 << 30
# An allocator cannot use every byte, and the figures for a token are estimates.
USABLE = 0.92
# On a CPU, larger ones are no faster.
CPU_CACHE_BYTES, CPU_UPDATE_BYTES = 2 * GIB, GIB
# What a compiled model keeps from sampling: activations and logits for the update, and finished rollouts' keys.
TAPE_BYTES, IDLE_CACHE_BYTES = 9 * GIB // 8, GIB // 4
# For a large compiled model, those limits give way to a small step of so many tokens, kept whole and run as one pass.
COMPILED_TOKENS = 1536
TAPE = "activations kept from sampling"
MAX_MICRO_BATCH = 16_384
# A GPU idles on a smaller micro-batch than this, so computing each block twice is then the better way.
EFFICIENT_MICRO_BATCH = 1024
# Logits take rows × vocabulary, however short the sequences are.
MAX_ROWS = 512
# The tokens in a page of the cache.
PAGE = 32
# By whether the device is a GPU, which needs large ones to keep busy: tokens in a pass over prompts, logits in a chunk.
PREFILL_TOKENS = {False: 1024, True: 16_384}
CHUNK_LOGITS = {False: 1 << 24, True: 1 << 27}
# A trained output layer keeps so many chunks of logits for the backward pass, and computes the rest again.
KEPT_CHUNKS = 4
# A CPU's heap that keeps freed memory has been seen to grow to three times what comes and goes.
HEAP_GROWTH = 4
# An allowance for a vLLM server's libraries and CUDA graphs, which count against its share.
SERVER_BYTES = GIB


@dataclass(frozen=True)
class Job:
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
    adam_bits: int = 32
    """For each moment of a linear layer's weight, or an adapter's."""
    pages_adam: bool = False
    """Whether the moments move to the host when the GPU runs short."""
    policies: int = 1
    shards: int = 1
    samples_here: bool = True
    server_share: float | None = None
    """The share of the device that a vLLM server of ours takes while it samples."""
    beside: dict[str, int] = field(default_factory=dict)
    """The bytes that others always hold, by part."""
    trains: bool = True
    cache_tokens: int | None = None
    micro_batch_tokens: int | None = None
    recomputes: bool | None = None
    """These three are the user's, or None to have them chosen."""

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.reply_tokens


@dataclass(frozen=True)
class Plan:
    """Bytes by part, for the longest prompt with every reply at its limit."""

    always: dict[str, int]
    sampling: dict[str, int]
    update: dict[str, int]
    capacity: int
    cache_tokens: int
    micro_batch_tokens: int
    recomputes: bool
    taped_tokens: int = 0
    taped_logits: int = 0
    """For how many tokens the sampler may keep activations, and logits."""

    @property
    def peak(self) -> int:
        return sum(self.always.values()) + max(sum(self.sampling.values()), sum(self.update.values()))

    @property
    def heap_limit(self) -> int:
        """What a process on a CPU may grow to, if it keeps freed memory."""
        steady = sum(self.always.values()) + self.update.get("gradients", 0) + self.update.get(TAPE, 0)
        return steady + HEAP_GROWTH * (self.peak - steady)

    @property
    def keeps_freed(self) -> bool:
        """Whether there is room for that, which is faster. It would undo what recomputing saves."""
        return not self.recomputes and self.heap_limit <= self.capacity

    @property
    def fits(self) -> bool:
        return self.peak <= self.capacity


def plan(job: Job) -> Plan:
    always, gradients = _for_weights(job)
    always |= job.beside
    left = USABLE * job.capacity - sum(always.values())
    passing = _sampling_passes(job)
    cache_tokens, cache = _for_cache(job, left - passing)
    held = cache * job.is_compiled  # The update reads a compiled model's cache. Any other is freed for it.

    room = left - gradients - held
    recomputes = job.recomputes
    if recomputes is None:
        wanted = max(job.length, min(_step_tokens(job), EFFICIENT_MICRO_BATCH * job.is_gpu))
        recomputes = sum(_for_tokens(job, wanted, False).values()) > room
    tokens = job.micro_batch_tokens or _largest_micro_batch(job, room, recomputes)
    update = {"gradients": gradients, "cache": held} | _for_tokens(job, max(tokens, job.length), recomputes)
    sampling = {"cache": cache, "activations": passing} if job.samples_here else {}
    if job.server_share is not None:
        sampling = {"vLLM": server_bytes(job)}
    planned = Plan(always, sampling, update if job.trains else {}, job.capacity, cache_tokens, tokens, recomputes)
    return _with_tape(job, planned) if job.is_compiled and job.reuses and job.trains and not recomputes else planned


def server_bytes(job: Job) -> int:
    """What a vLLM server of ours is given: its share, or more if the unquantised model and one sequence need it."""
    sequence = job.length * job.footprint.cached * job.itemsize + 4 * job.footprint.state
    least = (job.weights.total * job.itemsize + sequence + _sampling_passes(job)) / USABLE + SERVER_BYTES
    return int(max((job.server_share or 0) * job.capacity, least))


def _with_tape(job: Job, planned: Plan) -> Plan:
    """It takes up to half of what is left over, so it never decides whether a run fits."""
    record, logits, step = job.itemsize * job.footprint.recorded, 4 * job.footprint.vocabulary, _step_tokens(job)
    most = max(TAPE_BYTES, COMPILED_TOKENS * record)
    room = max(0, min(most, (USABLE * job.capacity - planned.peak) / 2)) / job.policies
    replies = job.problems * job.group * job.reply_tokens / step
    # A byte of a record spares several times as much work as a byte of logits, so those take only what is left.
    tokens = max(int(room / (record + replies * logits)), min(step, int(room / record)))
    outputs = int((room - tokens * record) / logits)
    kept = {TAPE: int(min(tokens, step) * record + min(outputs, replies * step) * logits) * job.policies}
    spared = min(max(planned.micro_batch_tokens, job.length), step) * min(1, tokens / step) * record
    update = planned.update | kept | {"activations": int(planned.update["activations"] - spared)}
    sampling = planned.sampling | kept
    return replace(planned, sampling=sampling, update=update, taped_tokens=tokens, taped_logits=outputs)


def could_fit(job: Job) -> bool:
    """False only if it would not even fit with the shortest sequences."""
    adam_bits = 0 if job.pages_adam and job.is_gpu else job.adam_bits
    return plan(replace(job, prompt_tokens=1, reply_tokens=1, adam_bits=adam_bits)).fits


def share_cache(tokens: int, footprint: Footprint, itemsize: int, rows: int) -> tuple[int, int, int]:
    """How the bytes of so many tokens are spent: on tokens, on running rows, and on snapshots of recurrent state."""
    if not footprint.state:
        return tokens, rows, 0
    state = -(-4 * footprint.state // (max(1, footprint.cached) * itemsize))
    rows, snapshots = (max(1, min(rows, tokens // parts // state)) for parts in (2, 4))
    return max(0, tokens - (rows + snapshots) * state), rows, snapshots


def _for_cache(job: Job, room: float) -> tuple[int, int]:
    """The tokens that each policy's cache may hold, and the most bytes that they all take."""
    shape, rollouts = job.footprint, min(job.problems * job.group, MAX_ROWS)
    token = max(1, shape.cached) * (4 if job.is_compiled else job.itemsize)  # The kernels attend in fp32.
    # A GPU's cache has all that the update leaves idle. The general path's is copied as it grows.
    allowed = (room / 2 if job.is_general else room) if job.is_gpu else min(room / 2, CPU_CACHE_BYTES * job.policies)
    tokens = job.cache_tokens or max(job.length, int(allowed / job.policies / token))
    keys, rows, snapshots = share_cache(tokens, shape, job.itemsize, MAX_ROWS)
    states = 4 * shape.state * (min(rows, rollouts) + min(snapshots, rollouts if job.turns > 1 else job.problems))
    pages = 0 if job.is_compiled or job.is_general else rollouts * PAGE
    held = max(job.length, min(keys, _step_tokens(job) + pages)) * token + states
    return tokens, held * job.policies * job.samples_here


def adam_bytes(job: Job) -> int:
    trained = job.weights.trained * job.policies * job.trains
    return 8 * trained - min(trained, job.weights.linear * job.policies) * (32 - job.adam_bits) // 4


def _for_weights(job: Job) -> tuple[dict[str, int], int]:
    """The parts that stay, and the gradients."""
    weights, size, is_half = job.weights, job.itemsize, job.itemsize < 4
    small = weights.linear if job.quantized_bytes else 0
    frozen = (weights.total - weights.trained - small) * size + small * (job.quantized_bytes or 0)
    trained = weights.trained * job.policies * job.trains
    if job.shards > 1:
        # Shards are fp32 masters. Sampling needs a whole copy beside them.
        held = frozen / job.shards + weights.total * size * job.samples_here
        masters, gradients, reference = 4 * trained, 4 * trained, 8 * trained
    else:
        held = frozen + max(trained, weights.trained) * size
        masters, reference = 4 * trained * is_half, size * trained
        gradients = (4 + size * is_half) * weights.trained
    adam = adam_bytes(job)
    shared = {"fp32 masters": masters, "Adam": adam, "KL reference": reference * job.has_reference}
    return {"weights": int(held)} | {name: size // job.shards for name, size in shared.items()}, gradients // job.shards


def _step_tokens(job: Job) -> int:
    return job.problems * (
        job.group * job.length if job.is_general else job.prompt_tokens + job.group * job.reply_tokens
    )


def _for_tokens(job: Job, tokens: int, recomputes: bool) -> dict[str, int]:
    """For a micro-batch of the update."""
    shape, tokens = job.footprint, min(tokens, _step_tokens(job))
    # Each reply gathers its prompt's keys and values, and without FlashAttention a GPU repeats them for every head.
    attended = tokens * job.problems * job.group * job.length / _step_tokens(job)
    repeats = shape.heads_per_key if job.is_gpu and not job.has_flash else 1
    saved = tokens * shape.saved + attended * shape.cached * repeats
    # The backward pass has a block's gradients in hand.
    values = (
        saved / shape.layers * 2 + tokens * shape.width * shape.layers if recomputes else saved * (1 + 1 / shape.layers)
    )
    if job.is_compiled and not recomputes:
        values = tokens * (shape.recorded * (1 + 3 / shape.layers) + shape.cached)
    replies = tokens * job.problems * job.group * job.reply_tokens / _step_tokens(job)
    if job.is_general:
        logits = shape.vocabulary * (2 * tokens * job.itemsize + 12 * replies)
    else:
        chunk = min(replies * shape.vocabulary, CHUNK_LOGITS[job.is_gpu])
        kept = KEPT_CHUNKS if job.weights.trained >= shape.vocabulary * shape.width else 1
        logits = 4 * (min(replies * shape.vocabulary, kept * chunk) + chunk)
    return {"activations": int(values * job.itemsize), "logits": int(logits)}


def _largest_micro_batch(job: Job, room: float, recomputes: bool) -> int:
    def fits(tokens: int) -> bool:
        parts = _for_tokens(replace(job, problems=MAX_MICRO_BATCH), tokens, recomputes)
        is_useful = (
            job.is_gpu
            or tokens <= (COMPILED_TOKENS if job.is_compiled else 512)
            or parts["activations"] + parts["logits"] * job.is_general <= CPU_UPDATE_BYTES
        )
        return is_useful and sum(_for_tokens(job, tokens, recomputes).values()) <= room

    return next((tokens for tokens in range(MAX_MICRO_BATCH, 64, -64) if fits(tokens)), 64)


def _sampling_passes(job: Job) -> int:
    """One block's values for the prompts, and the logits of every row with their softmax and its sums."""
    shape, rows = job.footprint, min(job.problems * job.group, MAX_ROWS)
    prompts = rows if job.is_general else job.problems
    tokens = max(job.prompt_tokens, min(prompts * job.prompt_tokens, PREFILL_TOKENS[job.is_gpu]))
    return tokens * shape.saved // shape.layers * job.itemsize + 16 * rows * shape.vocabulary
