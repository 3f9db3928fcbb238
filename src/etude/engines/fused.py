"""The forward pass of models shaped as Llama or Gemma 3, in as few operations as eager torch allows."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.activations import ACT2FN

from etude.engines.kernels import matmul, project
from etude.models.attention import Layout, hidden_states, offset_rms_norm, rms_norm
from etude.models.compatibility import disagree, probe_tokens
from etude.models.customisation import has_custom_code
from etude.models.image_inputs import ImageInputs
from etude.models.image_text import attends_within_images, decoder_of
from etude.models.packing import Packing
from etude.models.rotary import Rotary

GEMMA = "gemma3_text"
FAMILIES = {"llama", "mistral", "qwen2", "qwen3", GEMMA}


def _share_storage(weights: list[nn.Parameter]) -> Tensor:
    """Join weights end to end and leave each a view of the result, which training then keeps current."""
    first, size = weights[0].data, sum(weight.numel() for weight in weights)
    starts = [0, *accumulate(weight.numel() * first.element_size() for weight in weights)]
    if first.untyped_storage().nbytes() == starts[-1] and all(
        weight.is_contiguous() and weight.data_ptr() == first.untyped_storage().data_ptr() + start
        for weight, start in zip(weights, starts, strict=False)
    ):
        # They are joined already, as for another adapter on the same base.
        return first.as_strided((size,), (1,)).view(-1, *first.shape[1:])
    joined = torch.cat([weight.data for weight in weights])
    for weight, part in zip(weights, joined.split([len(weight) for weight in weights]), strict=True):
        weight.data = part
    return joined


def _adapter(module: Any) -> tuple[Tensor, Tensor] | None:
    """A module's LoRA factors, with the scale folded in."""
    if not hasattr(module, "lora_A"):
        return None
    name = module.active_adapters[0]
    return module.lora_A[name].weight, module.lora_B[name].weight * module.scaling[name]


def _is_plain(module: Any) -> bool:
    if not hasattr(module, "lora_A"):
        return type(module) is nn.Linear
    from peft.tuners.lora import Linear as LoraLinear

    names = module.active_adapters
    return (
        type(module) is LoraLinear
        and type(module.base_layer) is nn.Linear
        and len(names) == 1
        and names[0] in module.lora_B
        and module.lora_B[names[0]].bias is None
        and not (module.lora_variant or module.merged)
    )


class Projection:
    """Linear layers that read the same input, as one product.

    Adapters stay apart from the weights: merged in bf16, a small change would be rounded away.
    """

    def __init__(self, *modules: Any) -> None:
        self._modules = modules
        self.weight = _share_storage([module.weight for module in modules])
        self.bias = None if modules[0].bias is None else _share_storage([module.bias for module in modules])
        self.factors: tuple[Tensor, Tensor] | None = None
        self.sync()

    def rejoin(self) -> None:
        """Copy back any weight that has been given other memory, and make it a view of the joined weights again."""
        for kind, joined in (("weight", self.weight), ("bias", self.bias)):
            parts = [] if joined is None else joined.split([len(module.weight) for module in self._modules])
            for module, part in zip(self._modules, parts, strict=False):
                if (own := getattr(module, kind)).data_ptr() != part.data_ptr():
                    own.data = part.copy_(own)

    def _joined_factors(self) -> tuple[Tensor, Tensor] | None:
        adapters = [_adapter(module) for module in self._modules]
        if not any(adapters):
            return None
        pairs = [
            adapter or (self.weight[:0], module.weight[:, :0])
            for adapter, module in zip(adapters, self._modules, strict=True)
        ]
        return torch.cat([pair[0] for pair in pairs]), torch.block_diag(*(pair[1] for pair in pairs))

    def sync(self) -> None:
        if joined := self._joined_factors():
            down, up = joined
            # In place after the first time, because CUDA graphs hold the addresses.
            self.factors = (self.factors[0].copy_(down), self.factors[1].copy_(up)) if self.factors else joined

    def __call__(self, inputs: Tensor) -> Tensor:
        output = project(inputs, self.weight, self.bias)
        if self.factors:
            output.addmm_(linear(inputs, self.factors[0]), self.factors[1].T)
        return output

    def parameters(self) -> list[Tensor | None]:
        """The weights, the biases and the two joined factors, as autograd knows them."""
        own = [getattr(module, kind) for kind in ("weight", "bias") for module in self._modules]
        return [*own, *(self._joined_factors() or (None, None))]

    def input_gradient(self, output_grads: Tensor) -> Tensor:
        grads = matmul(output_grads, self.weight)
        return grads.addmm_(output_grads @ self.factors[1], self.factors[0]) if self.factors else grads

    def gradients(self, inputs: Tensor, output_grads: Tensor) -> list[Tensor | None]:
        """The gradient of each of `parameters`. It is None where all the weights, or all the biases, are frozen."""
        sizes, frozen = [len(module.weight) for module in self._modules], [None] * len(self._modules)

        def learns(kind: str) -> bool:
            return any(getattr(getattr(module, kind), "requires_grad", False) for module in self._modules)

        weights = matmul(output_grads.T, inputs).split(sizes) if learns("weight") else frozen
        biases = output_grads.sum(0).split(sizes) if learns("bias") else frozen
        if not self.factors:
            return [*weights, *biases, None, None]
        down, up = self.factors
        return [*weights, *biases, (output_grads @ up).T @ inputs, output_grads.T @ linear(inputs, down)]


def _linears(layer: Any) -> list[tuple[Any, ...]]:
    attention, mlp = layer.self_attn, layer.mlp
    return [
        (attention.q_proj, attention.k_proj, attention.v_proj),
        (attention.o_proj,),
        (mlp.gate_proj, mlp.up_proj),
        (mlp.down_proj,),
    ]


class FusedStack:
    """A model's decoder layers, with the query, key and value projections joined, and the gate and up projections."""

    def __init__(self, model: Any) -> None:
        self.base = decoder_of(model)
        self.config = model.config.get_text_config()
        self.layers = [(layer, [Projection(*same) for same in _linears(layer)]) for layer in self.base.layers]
        self.is_gemma = self.config.model_type == GEMMA
        """Gemma's norms scale by one plus their weight, and it also has them on what each block adds."""
        self.kinds: list[str | None] = sorted(set(self.config.layer_types)) if self.is_gemma else [None]
        """The kinds of layer that have rotary angles of their own."""

    def norms(self, layer: Any) -> list[Any]:
        """A layer's norms, or None: before attention and the MLP, of query and key heads, and after the two blocks."""
        of_heads = [getattr(layer.self_attn, name, None) for name in ("q_norm", "k_norm")]
        if not self.is_gemma:
            return [layer.input_layernorm, layer.post_attention_layernorm, *of_heads, None, None]
        after = layer.post_attention_layernorm, layer.post_feedforward_layernorm
        return [layer.input_layernorm, layer.pre_feedforward_layernorm, *of_heads, *after]

    def epsilon(self, norm: Any) -> float:
        return float(norm.eps if self.is_gemma else norm.variance_epsilon)

    def scale(self, norm: Any) -> Tensor:
        """What a norm multiplies by, in fp32."""
        weight: Tensor = norm.weight.float()
        return weight + 1 if self.is_gemma else weight

    def normalise(self, norm: Any, states: Tensor) -> Tensor:
        """Apply a norm, or nothing for None. The result has the norm's type, whatever the states' is."""
        if norm is None:
            return states
        if states.dtype == norm.weight.dtype:
            return offset_rms_norm(norm, states) if self.is_gemma else rms_norm(norm, states)
        normed = nn.functional.rms_norm(states.float(), states.shape[-1:], self.scale(norm), self.epsilon(norm))
        return normed.to(norm.weight.dtype)

    def kind(self, attention: Any) -> int:
        return self.kinds.index(attention.layer_type if self.is_gemma else None)

    def angles(self, like: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The cosines and sines for each kind of layer, as [1, positions, dim]."""
        return [self.base.rotary_emb(like, positions[None], *[kind] * self.is_gemma) for kind in self.kinds]

    def window(self, attention: Any) -> int | None:
        model_window = self.config.sliding_window if self.config.model_type == "mistral" else None
        return getattr(attention, "sliding_window", model_window)

    def sync(self) -> None:
        for _, projections in self.layers:
            for projection in projections:
                projection.rejoin()
                projection.sync()

    def embed(self, tokens: Tensor, images: ImageInputs | None) -> Tensor:
        embeddings: Tensor = self.base.embed_tokens(tokens)
        return images.embedded(embeddings) if images else embeddings

    def __call__(self, layout: Layout, use_triton: bool = False) -> Tensor:
        heads, key_heads = self.config.num_attention_heads, self.config.num_key_value_heads
        hidden = self.embed(layout.tokens, layout.images)
        half = self.base.layers[0].self_attn.head_dim // 2
        angles = [
            (cos[0, :, None], torch.cat([-sin[0, :, None, :half], sin[0, :, None, half:]], -1))
            for cos, sin in self.angles(hidden, layout.positions)
        ]
        for index, (layer, (qkv, out, gate_up, down)) in enumerate(self.layers):
            attention = layer.self_attn
            first, second, of_query, of_key, attended, fed = self.norms(layer)
            states = qkv(self.normalise(first, hidden)).contiguous().view(len(hidden), -1, 2 * half)
            rotated = self._rotate(states[:, :-key_heads], *angles[self.kind(attention)], of_query, of_key, use_triton)
            query, key, value = rotated[:, :heads], rotated[:, heads:], states[:, -key_heads:]
            mixed = layout.attend(index, query, key, value, attention.scaling, self.window(attention))
            hidden += self.normalise(attended, out(mixed.flatten(1)))
            gated = self._gate(gate_up(self.normalise(second, hidden)), layer.mlp.act_fn, use_triton)
            hidden += self.normalise(fed, down(gated))
        return self.normalise(self.base.norm, hidden)

    def _rotate(self, states: Tensor, cos: Tensor, sin: Tensor, of_query: Any, of_key: Any, use_triton: bool) -> Tensor:
        """The query and key heads after their norms, if they have any, and the rotary embedding."""
        heads = self.config.num_attention_heads
        if use_triton:
            from etude.engines.triton_kernels import rotate

            scales, epsilon = ((of_query.weight, of_key.weight), self.epsilon(of_key)) if of_key else (None, 0.0)
            return rotate(states, cos, sin, heads, scales, epsilon, float(self.is_gemma))
        if of_query is not None:
            query, key = states[:, :heads], states[:, heads:]
            states = torch.cat([self.normalise(of_query, query), self.normalise(of_key, key)], 1)
        return torch.addcmul(states * cos, states.roll(states.shape[-1] // 2, -1), sin)

    def _gate(self, gate_up: Tensor, activation: Callable[[Tensor], Tensor], use_triton: bool) -> Tensor:
        if use_triton:
            from etude.engines.triton_kernels import gate

            return gate(gate_up, self.is_gemma)
        gates, ups = gate_up.chunk(2, -1)
        return activation(gates).mul_(ups)


def _is_named(module: nn.Module, kind: str, base: nn.Module) -> bool:
    """Whether the module is of the family's own class, such as LlamaMLP beside LlamaModel."""
    return type(module).__name__ == type(base).__name__.removesuffix("Model").removesuffix("Text") + kind


def _is_stock(layer: Any, base: Any) -> bool:
    """Whether no module of the layer has been replaced by one of another kind or size."""
    kinds = {"self_attn": "Attention", "mlp": "MLP"}
    if not _is_named(layer, "DecoderLayer", base):
        return False
    if not all(_is_named(part, kinds.get(name, "RMSNorm"), base) for name, part in layer.named_children()):
        return False
    return (
        all(_is_named(part, "RMSNorm", base) for name, part in layer.self_attn.named_children() if "norm" in name)
        and type(layer.mlp.act_fn) is type(ACT2FN["gelu_pytorch_tanh" if base.config.model_type == GEMMA else "silu"])
        and all(_is_plain(module) for same in _linears(layer) for module in same)
        and all(len({module.bias is None for module in same}) == 1 for same in _linears(layer))
        and layer.mlp.up_proj.out_features == base.config.intermediate_size
    )


def may_fuse(model: Any) -> bool:
    """Whether the model has a fused form, as far as can be told without its weights."""
    config, base = model.config.get_text_config(), decoder_of(model)
    return (
        config.model_type in FAMILIES
        and not attends_within_images(model.config)  # The CPU's kernels attend only to a token's ancestors.
        and not getattr(config, "attn_logit_softcapping", None)
        # A CUDA graph cannot read the longest position, and the kernels have one table of angles.
        and not Rotary(model).depends_on_length
        and not has_custom_code(model.modules())
        and all(_is_stock(layer, base) for layer in base.layers)
        and _is_named(base.norm, "RMSNorm", base)
        and not any(hasattr(module, "modules_to_save") for module in base.modules())
    )


@torch.no_grad()
def fuse(model: Any) -> FusedStack | None:
    """The model's fused form, if it has one."""
    if not may_fuse(model):
        return None
    stack = FusedStack(model)
    packing = Packing([probe_tokens(model, 8)], model.device)
    return None if disagree(stack(packing), hidden_states(model, packing), model.dtype) else stack
