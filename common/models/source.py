"""A model as the user named it: its config, its tokenizer and its weights."""

import copy
import hashlib
import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING as CAUSAL_MODELS
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING as IMAGE_TEXT_MODELS
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.initialization import no_init_weights
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model
from transformers.utils import cached_file, find_adapter_config_file

from common import tensor_files
from common.errors import UserError, first_line, require
from common.fingerprint import Fingerprint, digest
from common.flags import SourceFlags
from common.models import adapter_files, parts, unread, vocab
from common.world import World, join

ADAPTER_CONFIG, ADAPTER_WEIGHTS = adapter_files.CONFIG, adapter_files.WEIGHTS
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
CHECKPOINT_STATE = "state.json"
EXTRAS = "extras"  # the folder for a recipe's own tensors


@cache
def quieten_libraries() -> None:
    transformers.logging.set_verbosity_error()  # what matters in its warnings is checked below
    transformers.logging.disable_progress_bar()
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # PEFT imports it
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)  # a save imports it


def _weights_digest(name: str) -> str:
    """A hub model's name, or a digest of samples from a folder's weights, which survives moving the folder."""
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


def _settings_digest(config: dict[str, Any]) -> str:
    """Without the entries that say where the file lies, or what wrote it."""
    about_file = ("name_or_path", "_version", "_commit_hash")
    return digest({name: value for name, value in config.items() if not name.endswith(about_file)})


def _download_weights(name: str, cache_dir: str | None) -> None:
    """One format of them, without the copies that many repositories hold in others and in subfolders."""
    small = ["*.json", "*.py"]
    for weights in ("model*.safetensors", "pytorch_model*.bin"):
        folder = snapshot_download(name, cache_dir=cache_dir, allow_patterns=[*small, weights], ignore_patterns="*/*")
        if any(Path(folder).glob(weights)):
            return
    raise OSError("its repository has none")


def _with_link(line: str, message: str) -> str:
    """The page on which to ask for access to a gated model comes later in the hub's message."""
    link = re.search(r"access to it at (\S+?)\.?(\s|$)", message)
    return f"{line} Ask for access at {link[1]}, and log in with `hf auth login`." if link else line


def ships_with_tower(config: PreTrainedConfig) -> bool:
    return "vision_config" in config.sub_configs and type(config) in IMAGE_TEXT_MODELS


def auto_class_of(config: PreTrainedConfig) -> Any:
    """A model with a vision tower keeps its own class, where AutoModelForCausalLM would give its text part."""
    return AutoModelForImageTextToText if ships_with_tower(config) else AutoModelForCausalLM


def _text_class_of(config: PreTrainedConfig) -> Any:
    return AutoModelForCausalLM if type(config) in CAUSAL_MODELS else auto_class_of(config)


@dataclass
class Source:
    """Everything but the weights is cheap, and can be checked before they load."""

    name: str
    trust_remote_code: bool = False
    cache_dir: str | None = None
    flag: str = "--model"
    new_tokens: list[str] = field(default_factory=list)  # added to the tokenizer, and still without embeddings
    seed: int | None = None  # if set, the weights are drawn afresh instead of read
    stop_ids: list[int] = field(default_factory=list)  # that end an answer, if a chat template has settled them
    on_base: str | None = None  # for an adapter, the model to put it on in place of the one that it names
    _quantization = None

    @classmethod
    def of(cls, cfg: SourceFlags) -> "Source":
        return cls(cfg.model, cfg.trust_remote_code, cfg.cache_dir)

    @contextmanager
    def loading(self, what: str) -> Iterator[dict[str, Any]]:
        """Gives the options for `from_pretrained`, and tells any error inside as one line about this model."""
        quieten_libraries()
        try:
            yield {"trust_remote_code": self.trust_remote_code, "cache_dir": self.cache_dir}
        except UserError:
            raise
        except Exception as error:  # the hub client, the config classes and the loaders share no base class
            if "trust_remote_code" in str(error):
                raise UserError(f"{self.flag} {self.name} brings its own code; add --trust-remote-code") from None
            where = "" if Path(self.name).is_dir() else "it is not a folder, and on the hub: "
            cause = _with_link(first_line(error), str(error))
            raise UserError(f"{self.flag} {self.name}: cannot load its {what}: {where}{cause}") from None

    @cached_property
    def folder(self) -> Path:
        """Its name as a path; or, for an adapter on the hub, where that has been downloaded."""
        if Path(self.name).is_dir():
            return Path(self.name)
        with self.loading("config") as options:
            is_adapter = find_adapter_config_file(self.name, cache_dir=options["cache_dir"])
            if not is_adapter or self._file(self.name, "config.json", needed=False):
                return Path(self.name)
            wanted = ["*.json", "*.jinja", "*.txt", "*.model", ADAPTER_WEIGHTS, adapter_files.OLD_WEIGHTS]
            return Path(
                snapshot_download(self.name, cache_dir=self.cache_dir, allow_patterns=wanted, ignore_patterns="*/*")
            )

    def _file(self, repository: str, name: str, needed: bool = True) -> str:
        return cached_file(repository, name, cache_dir=self.cache_dir, _raise_exceptions_for_missing_entries=needed)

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
            with self.loading(ADAPTER_CONFIG):
                name = self.adapter_config["base_model_name_or_path"]
            is_gone = Path(name).is_absolute() and not Path(name).is_dir()
            require(not is_gone, f"{self.flag} {self.name} is an adapter for {name}, which is no longer there")
        return str(Path(name).resolve()) if Path(name).is_dir() else name

    @cached_property
    def config(self) -> PreTrainedConfig:
        """Of the model as it will be loaded, which is never quantized as its files may be."""
        with self.loading(f"base model {self.base}" if self.is_adapter else "config") as options:
            config = AutoConfig.from_pretrained(self.base, **options)
        for part in (config.get_text_config(), config):
            self._quantization = vars(part).pop("quantization_config", None) or self._quantization
        return config

    @property
    def quantization(self) -> dict[str, Any] | None:
        """How the files are quantized. Only FP8 and MXFP4 are taken."""
        settings = self.config and self._quantization
        if settings:
            kind = settings.get("format") or settings.get("quant_algo") or settings.get("quant_method")
            is_known = kind in ("fp8", "FP8", "fbgemm_fp8", "float-quantized", "mxfp4")
            advice = "use the model in half precision, FP8 or MXFP4, and --quantize nf4 to make it small"
            require(is_known, f"{self.flag} {self.name} is quantized with {settings.get('quant_method')}; {advice}")
        return settings

    @cached_property
    def generation_config(self) -> GenerationConfig:
        """The one that the model will have once it is loaded."""
        with self.loading("generation config") as options:
            if self.seed is None:
                with suppress(OSError):  # many models have none
                    return GenerationConfig.from_pretrained(self.base, cache_dir=options["cache_dir"])
            return GenerationConfig.from_model_config(self.config)

    @property
    def context(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def vocab_size(self) -> int:
        """With any rows that the adapter has added."""
        own = int(self.config.get_text_config().vocab_size)
        return max(own, adapter_files.rows_needed(self.adapter_config, self._adapter_tensors))

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        own = not self.is_adapter or (self.folder / "tokenizer_config.json").is_file()
        with self.loading("tokenizer") as options:
            tokenizer = AutoTokenizer.from_pretrained(str(self.folder) if own else self.base, **options)
        # From a folder with no tokenizer files, transformers builds one that knows only its special tokens.
        require(len(tokenizer) > len(set(tokenizer.all_special_ids)) + 1, f"{self.flag} {self.name} has no tokenizer")
        return tokenizer

    def stretch_context(self, factor: float) -> None:
        """With YaRN (arXiv 2309.00071), before the weights load."""
        config = self.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        require(
            rope.get("rope_type") in ("default", "yarn"), f"--yarn-factor needs plain RoPE or YaRN, unlike {self.name}"
        )
        original = rope.get("original_max_position_embeddings", config.max_position_embeddings)
        config.max_position_embeddings = round(config.max_position_embeddings * factor)
        stretched = {"factor": config.max_position_embeddings / original, "original_max_position_embeddings": original}
        config.rope_parameters = {**rope, "rope_type": "yarn", **stretched}

    def vocabulary_fingerprint(self) -> str:
        """Equal for two models whose ordinary ids mean the same."""
        return vocab.fingerprint(self.tokenizer)

    def fingerprint(self) -> Fingerprint:
        """Of the weights, with parts for all else that makes this the same model."""
        with self.loading("config") as options:
            config, _ = PreTrainedConfig.get_config_dict(self.base, cache_dir=options["cache_dir"])
        parts = {"config.json": _settings_digest(config)}
        if self.is_adapter:
            parts["base model"] = _weights_digest(self.base)
            parts[ADAPTER_CONFIG] = _settings_digest(self.adapter_config)
        with suppress(UserError):  # a recipe may have no use for this model's tokenizer
            tokenizer = self.tokenizer
            sample = tokenizer.encode(" It's Ünder 1234\n\n  ﬁve")  # which shows how it normalises and splits
            parts["tokenizer"] = digest([tokenizer.get_vocab(), tokenizer.bos_token, tokenizer.eos_token, sample])
            parts["chat template"] = digest(tokenizer.chat_template)
        return Fingerprint(_weights_digest(str(self.folder)), parts)

    def fetch(self) -> None:
        """Download what `weights` will read, so that a node without a network can train."""

        def download() -> None:
            with self.loading("weights") as options:
                _download_weights(self.base, options["cache_dir"])

        if not Path(self.base).is_dir():
            join().on_main(download)

    @cached_property
    def _auto_class(self) -> Any:
        """An adapter goes on the class that it was made for."""
        is_for_text_part = self.is_adapter and not any(".language_model." in key for key in self.adapter_keys())
        return _text_class_of(self.config) if is_for_text_part else auto_class_of(self.config)

    def as_class(self, with_towers: bool) -> "Source":
        """The same files, to be loaded in the class that they ship in, or in that of AutoModelForCausalLM."""
        other = copy.copy(self)
        other._auto_class = auto_class_of(self.config) if with_towers else _text_class_of(self.config)
        return other

    def processor_files(self) -> dict[str, bytes]:
        """What prepares a tower's inputs."""
        with self.loading("processor"):
            paths = [self._file(self.base, name, needed=False) for name in PROCESSOR_FILES]
            return {Path(path).name: Path(path).read_bytes() for path in paths if path}

    def _build(self) -> PreTrainedModel:
        config = copy.deepcopy(self.config)  # a model changes its config, and this source may make another
        own_code = getattr(config, "auto_map", {}).get(AutoModelForCausalLM.__name__)
        if own_code and self.trust_remote_code:  # from_config would not look for it in our cache
            kind = get_class_from_dynamic_module(own_code, self.base, cache_dir=self.cache_dir)
            kind.register_for_auto_class(AutoModelForCausalLM)
            lm = add_generation_mixin_to_remote_model(kind)._from_config(config, dtype=torch.float32)
        else:
            lm = self._auto_class.from_config(config, dtype=torch.float32, trust_remote_code=self.trust_remote_code)
        lm.name_or_path = lm.config.name_or_path = self.base  # which the text part of a larger config lacks
        return lm

    def on_meta(self) -> PreTrainedModel:
        """The stock model from its config alone: weights on the meta device, and real buffers."""
        with self.loading("model"), no_init_weights(), init_empty_weights(include_buffers=False):
            lm = self._build()
        lm.tie_weights()
        return lm

    def weight_files(self) -> list[Path]:
        """The safetensors files of the full weights, downloaded if need be. Empty for another format."""
        with self.loading("weights"):
            if single := self._file(self.base, WEIGHTS, needed=False):
                return [Path(single)]
            index = self._file(self.base, INDEX, needed=False)
            names = set(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else ()
            return [Path(self._file(self.base, name)) for name in sorted(names)]

    @cached_property
    def was_bf16(self) -> bool:
        """Whether the model is in bf16, or is a checkpoint of a run that was, or that began from such a model."""
        for state in (self.folder / CHECKPOINT_STATE, Path(self.base, CHECKPOINT_STATE)):
            with suppress(OSError, ValueError):
                if json.loads(state.read_bytes()).get("bf16"):
                    return True
        files = self.weight_files()[:1] if self.seed is None else []
        tensors = [*self._adapter_tensors.values(), *(x for f in files for x in tensor_files.contents(f).values())]
        return torch.bfloat16 in {self.config.dtype, *(tensor.dtype for tensor in tensors)}

    def _read(self, needs_head: bool) -> PreTrainedModel:
        if self.seed is not None:
            torch.manual_seed(self.seed)
            return self._build()
        require(not self.quantization, f"{self.flag} {self.name} is quantized, and not all its weights could be read")
        with self.loading("weights") as options:
            options["use_kernels"] = False  # or this rank alone would swap in code from the hub at every train()
            lm, report = self._auto_class.from_pretrained(
                self.base, config=copy.deepcopy(self.config), dtype=torch.float32, output_loading_info=True, **options
            )
        missing = sorted(report["missing_keys"])
        if not needs_head:
            missing = [name for name in missing if not name.startswith(f"{parts.head_name(lm)}.")]
        require(not missing, f"{self.flag} {self.name} lacks {len(missing)} weights, such as {missing[:2]}")
        return lm

    def weights(self, world: World, needs_head: bool = True) -> PreTrainedModel:
        """The stock model without any adapter: whole on the first rank, and uninitialised on the others."""
        loaded = []

        def read() -> dict[str, tuple[torch.dtype, bool]]:
            lm = self._read(needs_head)
            loaded.append(lm)
            return {name: (parameter.dtype, parameter.requires_grad) for name, parameter in lm.named_parameters()}

        kinds = world.on_main(read)
        if loaded:
            return loaded[0]
        with no_init_weights():
            lm = self._build()
        if len(list(lm.parameters())) > len(kinds):
            lm.tie_weights()
        for name, parameter in lm.named_parameters():
            parameter.data = torch.empty_like(parameter, dtype=kinds[name][0])
            parameter.requires_grad_(kinds[name][1])
        return lm

    def with_adapter(self, lm: PreTrainedModel, trainable: bool) -> PreTrainedModel:
        if not self.is_adapter:
            return lm
        with self.loading("adapter"):
            lm = adapter_files.put_on(lm, self.folder, self.adapter_keys(), trainable)
        lm.peft_config["default"].base_model_name_or_path = self.base
        return lm

    @cached_property
    def _adapter_tensors(self) -> dict[str, Tensor]:
        with self.loading("adapter"):
            return adapter_files.tensors(self.folder) if self.is_adapter else {}

    def adapter_keys(self) -> set[str]:
        """What the adapter's file holds, which may include some of the base model's weights."""
        return set(self._adapter_tensors)

    def extra(self, name: str) -> dict[str, Tensor]:
        """The state dict of a recipe's own module, from the export or checkpoint that this is. Empty if it has none."""
        return join().on_main(lambda: self._extra(name))

    def _extra(self, name: str) -> dict[str, Tensor]:
        places = [(Path(self.name, EXTRAS, f"{name}.safetensors"), "")]
        places += [(self.folder / ADAPTER_WEIGHTS, parts.base_key(f"{name}."))]
        places += [(path, f"{name}.") for path in self.weight_files()]
        for path, prefix in places:
            with self.loading(name):
                held = tensor_files.contents(path) if path.is_file() else {}
                keys = [key for key in held if key.startswith(prefix)]
                values = [tensor_files.read(path, key, unread.ALL).view(held[key].shape) for key in keys]
            if keys:
                return {key.removeprefix(prefix): value for key, value in zip(keys, values)}
        if self.weight_files() or not parts.is_classifier(self.config):
            return {}
        with self.loading(name) as options:  # from files in another format
            classifier = AutoModelForSequenceClassification.from_pretrained(self.base, **options)
            return classifier.get_submodule(name).state_dict()
