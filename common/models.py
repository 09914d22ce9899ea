"""Loading a model, its tokenizer and its LoRA adapter.

Only the first rank reads weights. The others build the same modules over memory that they never touch, and the
engine then sends them a layer at a time, so that sharded ranks never hold the whole model.
"""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.initialization import no_init_weights

from common import experts, probe
from common.flags import Flags
from common.forward import TreeLM
from common.messages import UserError, first_line, require, say
from common.world import World

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

transformers.logging.set_verbosity_error()  # what matters in its warnings is checked below
transformers.logging.disable_progress_bar()
logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)  # saving a model imports it


def compute_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return DTYPES[name]
    if device.type == "cpu":  # without bf16 instructions a CPU is some 50 times slower in bf16
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


@dataclass
class Source:
    """A model as the user named it. Everything but `weights` is cheap, and can be checked before they load."""

    name: str
    trust_remote_code: bool = False
    cache_dir: str | None = None
    flag: str = "--model"
    new_tokens: list[str] = field(default_factory=list)  # added to the tokenizer, and still without embeddings
    seed: int | None = None  # if set, the weights are drawn afresh instead of read

    @classmethod
    def of(cls, cfg: Flags) -> "Source":
        return cls(cfg.model, cfg.trust_remote_code, cfg.cache_dir)

    @contextmanager
    def _loading(self, what: str) -> Iterator[dict[str, Any]]:
        try:
            yield {"trust_remote_code": self.trust_remote_code, "cache_dir": self.cache_dir}
        except UserError:
            raise
        except Exception as error:  # the hub client, the config classes and the loaders share no base class
            if "trust_remote_code" in str(error):
                raise UserError(f"{self.flag} {self.name} brings its own code; add --trust-remote-code") from None
            where = "" if Path(self.name).is_dir() else "it is not a folder, and on the hub: "
            raise UserError(f"{self.flag} {self.name}: cannot load its {what}: {where}{first_line(error)}") from None

    @cached_property
    def is_adapter(self) -> bool:
        return (Path(self.name) / "adapter_config.json").is_file()

    @cached_property
    def base(self) -> str:
        """Where the full weights are. A folder is made absolute, because an adapter records it."""
        name = self.name
        if self.is_adapter:
            with self._loading("adapter_config.json"):
                name = json.loads((Path(name) / "adapter_config.json").read_bytes())["base_model_name_or_path"]
        return str(Path(name).resolve()) if Path(name).is_dir() else name

    @cached_property
    def config(self) -> Any:
        with self._loading(f"base model {self.base}" if self.is_adapter else "config") as options:
            return AutoConfig.from_pretrained(self.base, **options)

    @property
    def context(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def vocab_size(self) -> int:
        return int(self.config.get_text_config().vocab_size)

    @cached_property
    def tokenizer(self) -> Any:
        own = not self.is_adapter or (Path(self.name) / "tokenizer_config.json").is_file()
        with self._loading("tokenizer") as options:
            tokenizer = AutoTokenizer.from_pretrained(self.name if own else self.base, **options)
        # From a folder with no tokenizer files, transformers builds one that knows only its special tokens.
        require(len(tokenizer) > len(set(tokenizer.all_special_ids)) + 1, f"{self.flag} {self.name} has no tokenizer")
        return tokenizer

    def fingerprint(self) -> str:
        """A hub model's name, or a digest of samples from a folder's weights, which survives moving the folder."""
        if not Path(self.name).is_dir():
            return self.name
        digest = hashlib.sha256()
        for file in sorted(path for pattern in ("*.safetensors", "*.bin") for path in Path(self.name).glob(pattern)):
            size = file.stat().st_size
            with file.open("rb") as stream:
                for offset in range(0, size, max(2**16, size // 256)):
                    stream.seek(offset)
                    digest.update(stream.read(2**16))
        return digest.hexdigest()[:16]

    def _read(self, dtype: torch.dtype) -> Any:
        quantized = getattr(self.config, "quantization_config", None)
        require(not quantized, f"{self.flag} {self.name} is quantized; use the model in full or half precision")
        if self.seed is not None:
            torch.manual_seed(self.seed)
            return AutoModelForCausalLM.from_config(self.config, dtype=dtype, trust_remote_code=self.trust_remote_code)
        with self._loading("weights") as options:
            options["use_kernels"] = False  # or this rank alone would swap in code from the hub at every train()
            lm, report = AutoModelForCausalLM.from_pretrained(
                self.base, config=self.config, dtype=dtype, output_loading_info=True, **options
            )
        missing = sorted(report["missing_keys"])
        require(not missing, f"{self.flag} {self.name} lacks {len(missing)} weights, such as {missing[:2]}")
        return lm

    def weights(self, world: World, dtype: torch.dtype) -> Any:
        """The stock model without any adapter: real on the first rank, hollow on the others."""
        loaded = []

        def read() -> dict[str, tuple[torch.dtype, bool]]:
            lm = self._read(dtype)
            loaded.append(lm)
            return {name: (parameter.dtype, parameter.requires_grad) for name, parameter in lm.named_parameters()}

        kinds = world.on_main(read)
        if loaded:
            return loaded[0]
        with no_init_weights():
            lm = AutoModelForCausalLM.from_config(self.config, dtype=dtype, trust_remote_code=self.trust_remote_code)
        if len(list(lm.parameters())) > len(kinds):
            lm.tie_weights()
        for name, parameter in lm.named_parameters():
            parameter.data = torch.empty_like(parameter, dtype=kinds[name][0])
            parameter.requires_grad_(kinds[name][1])
        return lm

    def with_adapter(self, lm: Any, trainable: bool) -> Any:
        if not self.is_adapter:
            return lm
        from peft import PeftModel

        with self._loading("adapter"):
            lm = PeftModel.from_pretrained(lm, self.name, is_trainable=trainable, torch_device="cpu")
        lm.peft_config["default"].base_model_name_or_path = self.base
        return lm


def add_lora(lm: Any, cfg: Flags, task: str | None = "CAUSAL_LM") -> Any:
    from peft import LoraConfig, get_peft_model

    targets: Any = cfg.lora_targets or "all-linear"
    if not cfg.lora_targets and experts.top_k(lm.config.get_text_config()):  # peft has no dropout for fused experts
        linear = [name for name, module in lm.named_modules() if isinstance(module, nn.Linear)]
        targets = sorted({".".join(name.split(".")[-2:]) for name in linear if "attn" in name or "attention" in name})
    lora = LoraConfig(
        r=cfg.lora_r,
        lora_alpha=cfg.lora_alpha or 2 * cfg.lora_r,
        lora_dropout=cfg.lora_dropout,
        target_modules=targets,
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in lm.modules()),
        task_type=task,
    )
    torch.manual_seed(cfg.seed)
    try:
        return get_peft_model(lm, lora)
    except ValueError as error:
        raise UserError(f"--lora-targets: {first_line(error)}") from None


@torch.no_grad()
def add_rows(lm: Any, source: Source, world: World) -> None:
    """New tokens start at the mean of the others, which leaves the model's predictions nearly as they were."""
    new = source.tokenizer.convert_tokens_to_ids(source.new_tokens)
    lm.resize_token_embeddings(max(source.vocab_size, max(new) + 1), mean_resizing=False)
    for layer in (lm.get_input_embeddings(), lm.get_output_embeddings()) if world.is_main else ():
        layer.weight[new] = layer.weight[: min(new)].mean(0)


def without_dropout(model: nn.Module) -> None:
    """Unlike `eval()`, this leaves gradient checkpointing on."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and ("dropout" in name or "jitter" in name):
                setattr(module, name, 0.0)


def _checked(lm: Any, source: Source, world: World) -> TreeLM:
    model = TreeLM(lm)
    obstacle = world.on_main(lambda: probe.obstacle(model))
    if obstacle:
        say(f"{source.name} runs as stock padded rows, not as a prefix tree: {obstacle}")
    model.use_tree(obstacle is None)
    return model


def trainable(source: Source, cfg: Flags, world: World, dropout: bool = True) -> TreeLM:
    """The model to train, ready for an engine. What is trained is fp32; a frozen base has the compute dtype."""
    adapted = source.is_adapter or cfg.lora_r > 0
    require(
        not (adapted and source.new_tokens),
        f"LoRA cannot learn the template's new tokens {' '.join(source.new_tokens)}; use --chat-template plain",
    )
    lm = source.weights(world, compute_dtype(cfg.dtype, world.device) if adapted else torch.float32)
    if source.new_tokens:
        add_rows(lm, source, world)
    if cfg.gradient_checkpointing:
        require(lm.supports_gradient_checkpointing, f"{source.name} does not support --gradient-checkpointing")
        enable = getattr(lm, "activation_checkpointing_enable", None) or lm.gradient_checkpointing_enable
        enable()
    if source.is_adapter:
        lm = source.with_adapter(lm, trainable=True)
        say(f"continuing the adapter in {source.name}, with its own rank and targets")
    elif adapted:
        lm = add_lora(lm, cfg)
    if not dropout:
        without_dropout(lm)
    return _checked(lm, source, world)


def frozen(source: Source, world: World, dtype: str = "auto") -> TreeLM:
    """A model that is only read: a teacher, a reference, or one to sample from."""
    lm = source.with_adapter(source.weights(world, compute_dtype(dtype, world.device)), trainable=False)
    return _checked(lm.requires_grad_(False), source, world).eval()
