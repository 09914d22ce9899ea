"""The memory that one rank needs, from a model's shapes alone. benchmarks/memory.md explains each term."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from onepan import parts
from onepan.model import head
from onepan.parts import attention_sizes, quantizable, text_blocks

GPUS_PER_NODE = 8
AMPLE_CACHE = 16  # GiB that count for a cache without a limit, which makes do with what is free


class TowerSizes(NamedTuple):
    """Counts of a vision tower's activations, for one token that a picture has in the language model."""

    in_layer: float
    between_layers: float
    layers: int
    is_trained: bool
    kept_bytes: int  # of a frozen tower's features

    @staticmethod
    def of(lm: PreTrainedModel, processor: Any) -> "TowerSizes":
        from onepan.images.tower import KEPT_BYTES

        config, (small, picture) = lm.config.vision_config, processor.probe
        values = small.inputs([picture])[0]["pixel_values"].numel()
        patches = values / (3 * config.patch_size**2 * getattr(config, "temporal_patch_size", 1))
        per_token = patches / small.expansion(picture).tokens
        tower = [lm.get_submodule(name) for name in parts.image_towers(lm)]
        return TowerSizes(
            in_layer=per_token * (8 * config.hidden_size + 2 * config.intermediate_size),
            between_layers=per_token * config.hidden_size,
            layers=sum(len(parts.blocks(module)) for module in tower),
            is_trained=any(map(parts.is_trained, tower)),
            kept_bytes=KEPT_BYTES,
        )


class Sizes(NamedTuple):
    """Counts of weights, and widths."""

    trained: int
    frozen: int
    gathered: int  # the embeddings, the head and the largest layer
    largest: int  # the size of the largest tensor
    trained_head: int
    layers: int
    width: int
    queries: int
    keys: int
    mlp: int  # the MLP width that one token goes through
    vocabulary: int
    quantized: int = 0  # how many of the frozen weights are in NF4
    tower: TowerSizes | None = None  # if the data has pictures

    def frozen_bytes(self, b: int) -> float:
        return b * (self.frozen - self.quantized) + self.quantized / parts.NF4_BLOCK * parts.NF4_BLOCK_BYTES

    @staticmethod
    def of(lm: PreTrainedModel, is_quantized: bool = False, processor: Any = None) -> "Sizes":
        config, output = lm.config.get_text_config(), lm.get_output_embeddings().weight
        total = sum(p.numel() for p in lm.parameters())
        trained = sum(p.numel() for p in lm.parameters() if p.requires_grad)
        layers = [sum(p.numel() for p in block.parameters()) for block in text_blocks(lm)]
        heads, key_heads, head_width = max(attention_sizes(config))
        first = config.per_layer_config[0] if config.is_heterogeneous else config
        mlp = getattr(first, "intermediate_size", None) or 4 * config.hidden_size
        if top_k := parts.top_k(config):
            mlp = top_k * (getattr(config, "moe_intermediate_size", None) or mlp)
        return Sizes(
            trained=trained,
            frozen=total - trained,
            gathered=total - sum(layers) + max(layers),
            largest=max(p.numel() for p in lm.parameters()),
            trained_head=output.numel() * output.requires_grad,
            layers=len(layers),
            width=config.hidden_size,
            queries=heads * head_width,
            keys=key_heads * head_width,
            mlp=max(mlp) if isinstance(mlp, list) else mlp,
            vocabulary=len(output),
            quantized=is_quantized * sum(layer.weight.numel() for layer in quantizable(lm).values()),
            tower=processor and TowerSizes.of(lm, processor),
        )


class Setup(NamedTuple):
    """The settings that matter, and what follows from the data."""

    engine: str
    gpus: int
    b: int  # bytes of a number in the compute dtype
    micro_tokens: int
    gradient_checkpointing: bool = False
    longest: int = 0  # tokens in the longest example, which is never split
    offload: bool = False
    offload_params: bool = False
    shard_within_node: bool = False
    context_parallel: int = 1
    samples: int = 0  # how many all ranks together draw for an update
    sample_batch: int = 128
    sample_sharded: bool = False
    cache_gib: float | None = None
    sample_length: int = 0  # with its prompt
    chunk: int = head.GPU_CHUNK

    @property
    def shards(self) -> int:
        """The number of shards that the weights are split into."""
        if self.engine not in ("fsdp", "zero3"):
            return 1
        return min(self.gpus, GPUS_PER_NODE) if self.shard_within_node else self.gpus


def _trained(model: Sizes, setup: Setup) -> float:
    """Count the bytes of the trained weights, their gradients and AdamW's state."""
    p, b, n = model.trained, setup.b, setup.gpus
    buckets = 4 * min(2e8, 4 * model.largest)
    on_gpu = not (setup.offload or setup.offload_params)
    match setup.engine:
        case "ddp":
            return (18 if b == 2 else 16) * p
        case "fsdp":
            return on_gpu * (18 if b == 2 else 16) * p / setup.shards + 4 * model.gathered * p / (p + model.frozen)
        case "zero1":
            return 2 * b * p + on_gpu * 16 * p / n + buckets
        case "zero2":
            return b * p + on_gpu * 20 * p / n + buckets * (2 if on_gpu and n > 1 else 1)  # one fills while one is sent
    return (b * (not setup.offload_params) + on_gpu * 24) * p / n + buckets


def _read_only(model: Sizes, size: float, setup: Setup, engine: str) -> float:
    """Count the bytes for frozen weights of this `size`, with the copies that a sharding engine gathers."""
    is_offloaded = setup.offload_params or (setup.offload and setup.engine == "fsdp")
    gathered = {"fsdp": 2, "zero3": 1}.get(engine, 0) * model.gathered
    return size / setup.shards * (not is_offloaded) + setup.b * gathered


def _activations(model: Sizes, setup: Setup) -> float:
    per_layer = setup.b * (4 * model.width + 3 * model.queries + 2 * model.keys + 4 * model.mlp)
    per_token = model.layers * per_layer
    if setup.gradient_checkpointing:
        per_token = model.layers * setup.b * model.width + 2 * per_layer
    return max(setup.micro_tokens, setup.longest / setup.context_parallel) * per_token


def _pictures(tower: TowerSizes, setup: Setup) -> float:
    """Count the tower's bytes, as if all tokens of a micro-batch were pictures', and the longest row were one."""
    per_token = tower.layers * (tower.between_layers if setup.gradient_checkpointing else tower.in_layer)
    kept = setup.b * max(setup.micro_tokens, setup.longest) * per_token if tower.is_trained else tower.kept_bytes
    return setup.b * setup.longest * tower.in_layer + kept


def head_bytes(model: Sizes, setup: Setup) -> float:
    """Count the bytes of a chunk's logits in all their forms, the head's fp32 gradient, and the product added to it."""
    logits = max(setup.micro_tokens, setup.longest) * model.vocabulary
    chunk = min(logits, max(setup.chunk, head.MIN_ROWS * model.vocabulary))
    waiting = min(logits - chunk, head.KEPT_CHUNKS * chunk)
    return 10 * chunk + setup.b * waiting + (6 if setup.b == 2 else 4) * model.trained_head


def _all_bytes(model: Sizes, setup: Setup) -> float:
    return setup.b * model.trained + model.frozen_bytes(setup.b)


def _sampling(model: Sizes, setup: Setup) -> dict[str, float]:
    rows = min(setup.sample_batch, -(-setup.samples // setup.gpus))
    row = setup.sample_length * 2 * setup.b * model.layers * model.keys  # at most
    is_copied = rows and setup.engine in ("fsdp", "zero3") and not setup.sample_sharded
    return {
        "the sampler's copy": is_copied * _all_bytes(model, setup),
        "its cache": min(rows * row, max(row, (setup.cache_gib or AMPLE_CACHE) * 2**30)) + rows * 16 * model.vocabulary,
    }


def need(model: Sizes, setup: Setup, others: Sequence[Sizes] = ()) -> dict[str, float]:
    """Estimate the peak bytes, by what they hold. `others` are models that are only read, such as a teacher."""
    own = _trained(model, setup) + _read_only(model, model.frozen_bytes(setup.b), setup, setup.engine)
    engine = "fsdp" if setup.engine == "zero3" else setup.engine
    held = {
        "weights and optimizer": own,
        "other models": sum(_read_only(other, _all_bytes(other, setup), setup, engine) for other in others),
    }
    training = {"activations": _activations(model, setup), "the head": head_bytes(model, setup)}
    if model.tower:
        training["pictures"] = _pictures(model.tower, setup)
    busiest = max(training, _sampling(model, setup), key=lambda terms: sum(terms.values()))  # they take turns
    return {name: size for name, size in (held | busiest).items() if size}
