"""A model as the user named it: where it lies, its config, its tokenizer and its files."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.utils import find_adapter_config_file

from onepan import internals, parts
from onepan.errors import UserError, first_line, require
from onepan.weights import lazy, tensor_files

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS, _ADAPTER_BIN = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
EXTRAS = "extras"  # the folder for a recipe's own tensors
_BY_TOKEN = re.compile(r"\.(embed_tokens|embed_in|embed_out|word_embeddings|wte|lm_head)(\.base_layer)?\.weight$")


@dataclass(frozen=True)
class Lora:
    """The settings of a new adapter."""

    r: int
    alpha: float | None = None  # twice the rank by default
    dropout: float = 0.0
    targets: Sequence[str] = ()  # by default every projection; in a mixture of experts, those of attention
    modules_to_save: Sequence[str] = ()  # trained whole
    tokens: Sequence[str] = ()  # tokens whose rows of the embeddings and the head are trained too
    dora: bool = False
    rslora: bool = False
    seed: int = 0
    strict: bool = True  # without it, targets that are no module are left to PEFT, and no end token is added


def _with_link(line: str, message: str) -> str:
    """Append the page for requesting access to a gated model, which comes later in the hub's message."""
    link = re.search(r"access to it at (\S+?)\.?(\s|$)", message)
    return f"{line} Ask for access at {link[1]}, and log in with `hf auth login`." if link else line


@dataclass
class Source:
    """A hub name or a folder, with a model or an adapter. No weight is read until it is loaded."""

    name: str
    trust_remote_code: bool = False
    cache_dir: str | None = None
    new_tokens: list[str] = field(default_factory=list)  # added to the tokenizer, and still without embeddings
    seed: int | None = None  # if set, the weights are drawn afresh instead of read
    stop_ids: list[int] = field(default_factory=list)  # the ids that end an answer, if a chat template sets them
    on_base: str | None = None  # for an adapter, the model to put it on in place of the one that it names
    processor = cast(Any, None)  # that of images/processor.py, if the data has pictures
    _quantization = None

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Let copies of a model share it, since its tokenizer is slow to copy."""
        return self

    @property
    def title(self) -> str:
        """The name that messages use for the model."""
        return self.name

    def pinned_commit(self, repository: str) -> str | None:
        """Return the commit at which to read a hub repository, or None for its newest."""
        return None

    def adapters_base(self) -> str:
        with self.loading(ADAPTER_CONFIG):
            return str(self.adapter_config["base_model_name_or_path"])

    @cached_property
    def commit(self) -> str | None:
        """The base model's commit, if it is on the hub. All its files are then taken from this commit."""
        if Path(self.base).is_dir():
            return None
        stated = self.pinned_commit(self.base) or self.adapter_config.get("revision")
        config = internals.hub_file(self.base, "config.json", False, cache_dir=self.cache_dir, revision=stated)
        return Path(config).parent.name if config else stated

    @property
    def hub(self) -> dict[str, Any]:
        return {"cache_dir": self.cache_dir, "revision": self.commit}

    @contextmanager
    def loading(self, what: str) -> Iterator[dict[str, Any]]:
        """Yield the options for `from_pretrained`, and turn any error inside into a one-line error about this model."""
        try:
            yield {"trust_remote_code": self.trust_remote_code, "cache_dir": self.cache_dir}
        except UserError:
            raise
        except Exception as error:  # the hub client, the config classes and the loaders share no base class
            if "trust_remote_code" in str(error):
                raise UserError(f"{self.title} brings its own code; add `trust_remote_code`") from None
            where = "" if Path(self.name).is_dir() else "it is not a folder, and on the hub: "
            cause = _with_link(first_line(error), str(error))
            raise UserError(f"{self.title}: cannot load its {what}: {where}{cause}") from None

    @cached_property
    def folder(self) -> Path:
        """The name as a path; or, for an adapter on the hub, the folder that it was downloaded to."""
        if Path(self.name).is_dir():
            return Path(self.name)
        with self.loading("config"):
            hub: dict[str, Any] = {"cache_dir": self.cache_dir, "revision": self.pinned_commit(self.name)}
            is_adapter = find_adapter_config_file(self.name, **hub)
            if not is_adapter or internals.hub_file(self.name, "config.json", False, **hub):
                return Path(self.name)
            wanted = ["*.json", "*.jinja", "*.txt", "*.model", ADAPTER_WEIGHTS, _ADAPTER_BIN]
            return Path(snapshot_download(self.name, allow_patterns=wanted, ignore_patterns="*/*", **hub))

    @cached_property
    def is_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).is_file()

    @cached_property
    def adapter_config(self) -> dict[str, Any]:
        with self.loading(ADAPTER_CONFIG):
            return dict(json.loads((self.folder / ADAPTER_CONFIG).read_bytes())) if self.is_adapter else {}

    @cached_property
    def base(self) -> str:
        """Where the full weights are. A folder is made absolute, because an adapter records it."""
        name = self.on_base or self.name
        if self.is_adapter and not self.on_base:
            name = self.adapters_base()
        return str(Path(name).resolve()) if Path(name).is_dir() else name

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The config of the model as it will be loaded: never quantized, even if its files are."""
        with self.loading(f"base model {self.base}" if self.is_adapter else "config") as options:
            config = AutoConfig.from_pretrained(self.base, **options | self.hub)
        for part in (config.get_text_config(), config):
            self._quantization = vars(part).pop("quantization_config", None) or self._quantization
        return config

    @property
    def quantization(self) -> dict[str, Any] | None:
        """The files' quantization settings. Only FP8 and MXFP4 are accepted."""
        settings = self.config and self._quantization
        if settings:
            kind = settings.get("format") or settings.get("quant_algo") or settings.get("quant_method")
            is_known = kind in ("fp8", "FP8", "fbgemm_fp8", "float-quantized", "mxfp4")
            advice = "use the model in half precision, FP8 or MXFP4, and `quantize` nf4 to make it small"
            require(is_known, f"{self.title} is quantized with {settings.get('quant_method')}; {advice}")
        return settings

    @cached_property
    def generation_config(self) -> GenerationConfig:
        """The generation config that the model will have once it is loaded."""
        with self.loading("generation config"):
            if self.is_adapter and (self.folder / "generation_config.json").is_file():  # with its stop tokens
                return GenerationConfig.from_pretrained(self.folder)
            if self.seed is None:
                with suppress(OSError):  # many models have none
                    return GenerationConfig.from_pretrained(self.base, **self.hub)
            return GenerationConfig.from_model_config(self.config)

    @property
    def context(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def vocab_size(self) -> int:
        """The number of embedding rows, with any that an adapter needs for single rows or a whole matrix of its own."""
        tokens = self.adapter_config.get("trainable_token_indices") or []
        if isinstance(tokens, dict):
            tokens = [token for ids in tokens.values() for token in ids]
        whole = [len(tensor) for key, tensor in self.adapter_tensors.items() if _BY_TOKEN.search(key)]
        return max(self.config.get_text_config().vocab_size, max(tokens, default=-1) + 1, *whole)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        has_own = self.is_adapter and (self.folder / "tokenizer_config.json").is_file()
        with self.loading("tokenizer") as options:
            name, options = (str(self.folder), options) if has_own else (self.base, options | self.hub)
            tokenizer = AutoTokenizer.from_pretrained(name, **options)
        # From a folder with no tokenizer files, transformers builds one that knows only its special tokens.
        require(len(tokenizer) > len(set(tokenizer.all_special_ids)) + 1, f"{self.title} has no tokenizer")
        return tokenizer

    def stretch_context(self, factor: float) -> None:
        """Extend the context by this factor with YaRN (arXiv 2309.00071). Call this before the weights load."""
        config = self.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        require(
            rope.get("rope_type") in ("default", "yarn"), f"`yarn_factor` needs plain RoPE or YaRN, unlike {self.name}"
        )
        original = rope.get("original_max_position_embeddings", config.max_position_embeddings)
        config.max_position_embeddings = round(config.max_position_embeddings * factor)
        stretched = {"factor": config.max_position_embeddings / original, "original_max_position_embeddings": original}
        config.rope_parameters = {**rope, "rope_type": "yarn", **stretched}

    def add_rows_for(self, token_id: int) -> None:
        """Add every token without an embedding row to `new_tokens`, if this id is one of them."""
        if token_id >= self.vocab_size:
            lacking = [token for token, n in self.tokenizer.get_vocab().items() if n >= self.vocab_size]
            self.new_tokens = sorted({*self.new_tokens, *lacking})

    @cached_property
    def adapter_tensors(self) -> dict[str, Tensor]:
        """The adapter's tensors on the meta device, without their values."""
        if not self.is_adapter:
            return {}
        with self.loading("adapter"):
            if (self.folder / _ADAPTER_BIN).is_file() and not (self.folder / ADAPTER_WEIGHTS).is_file():
                return torch.load(self.folder / _ADAPTER_BIN, map_location="meta", weights_only=True)
            return tensor_files.contents(self.folder / ADAPTER_WEIGHTS)

    def adapter_keys(self) -> set[str]:
        """Return the keys in the adapter's file, which may include some of the base model's weights."""
        return set(self.adapter_tensors)


def weights_digest(name: str) -> str:
    """Return a hub model's name, or a digest of samples from a folder's weights, which survives moving the folder."""
    if not Path(name).is_dir():
        return name
    samples = hashlib.sha256()
    for file in sorted(path for pattern in ("*.safetensors", "*.bin") for path in Path(name).glob(pattern)):
        size = file.stat().st_size
        with file.open("rb") as stream:
            for offset in range(0, size, max(2**16, size // 256)):
                stream.seek(offset)
                samples.update(stream.read(2**16))
    return samples.hexdigest()[:16]


def fetch(source: Source) -> None:
    """Download one format of the weights, without the copies that many repositories hold in others."""
    if Path(source.base).is_dir():
        return
    with source.loading("weights"):
        for weights in ("model*.safetensors", "pytorch_model*.bin"):
            wanted = ["*.json", "*.py", weights]
            folder = snapshot_download(source.base, allow_patterns=wanted, ignore_patterns="*/*", **source.hub)
            if any(Path(folder).glob(weights)):
                return
        raise OSError("its repository has none")


def weight_files(source: Source) -> list[Path]:
    """List the safetensors files of the full weights, downloaded if need be. Another format has none."""

    def find(name: str, needed: bool) -> str:
        return internals.hub_file(source.base, name, needed, **source.hub)

    with source.loading("weights"):
        if single := find(WEIGHTS, needed=False):
            return [Path(single)]
        index = find(INDEX, needed=False)
        names = set(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else ()
        return [Path(find(name, needed=True)) for name in sorted(names)]


def processor_place(source: Source) -> tuple[str, dict[str, Any]]:
    """Return the name and the hub's options under which the processor is found. An adapter may have its own."""
    has_own = source.is_adapter and any((source.folder / name).is_file() for name in PROCESSOR_FILES)
    return (str(source.folder), {}) if has_own else (source.base, source.hub)


def processor_files(source: Source) -> dict[str, bytes]:
    """Read the settings that prepare a tower's inputs."""
    with source.loading("processor"):
        place, hub = processor_place(source)
        paths = [internals.hub_file(place, name, needed=False, **hub) for name in PROCESSOR_FILES]
        return {Path(path).name: Path(path).read_bytes() for path in paths if path}


def is_stored_in_bf16(source: Source) -> bool:
    first = weight_files(source)[:1] if source.seed is None else []
    tensors = [*source.adapter_tensors.values(), *(x for file in first for x in tensor_files.contents(file).values())]
    return torch.bfloat16 in {source.config.dtype, *(tensor.dtype for tensor in tensors)}


def read_module(source: Source, name: str) -> dict[str, Tensor]:
    """Read the state dict of a module that is stored beside the language model. It is empty if there is none."""
    places = [(Path(source.name, EXTRAS, f"{name}.safetensors"), "")]
    places += [(source.folder / ADAPTER_WEIGHTS, parts.base_key(f"{name}."))]
    places += [(path, f"{name}.") for path in weight_files(source)]
    for path, prefix in places:
        with source.loading(name):
            held = tensor_files.contents(path) if path.is_file() else {}
            keys = [key for key in held if key.startswith(prefix)]
            values = [tensor_files.read(path, key, lazy.ALL).view(held[key].shape) for key in keys]
        if keys:
            return {key.removeprefix(prefix): value for key, value in zip(keys, values)}
    if weight_files(source) or not parts.is_classifier(source.config):
        return {}
    with source.loading(name) as options:  # from files in another format
        classifier = AutoModelForSequenceClassification.from_pretrained(source.base, **options | source.hub)
        return classifier.get_submodule(name).state_dict()
