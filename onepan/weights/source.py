"""A model as the user named it: its config, its tokenizer and its weights."""

import copy
import hashlib
import json
import logging
import os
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
from huggingface_hub.utils import enable_progress_bars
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

from common.fingerprint import Fingerprint, digest
from common.flags import RunFlags, SourceFlags
from common.models import kept_base
from common.stored_run import CONFIG, STATE, Record, read, record_in
from common.world import World, join
from onepan import parts
from onepan.errors import UserError, first_line, require
from onepan.weights import adapter_files, lazy, tensor_files, vocab

ADAPTER_CONFIG, ADAPTER_WEIGHTS = adapter_files.CONFIG, adapter_files.WEIGHTS
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
EXTRAS = "extras"  # the folder for a recipe's own tensors


@cache
def quieten_libraries() -> None:
    """The first rank still shows transformers' warnings, and the bars of downloads."""
    transformers.logging.disable_progress_bar()
    logging.getLogger("transformers.modeling_utils").addFilter(lambda record: "LOAD REPORT" not in record.getMessage())
    if os.environ.get("RANK", "0") != "0":
        transformers.logging.set_verbosity_error()
    elif not os.environ.get("HF_HUB_DISABLE_PROGRESS_BARS"):
        enable_progress_bars()
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # PEFT imports it
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)  # a save imports it


def weights_digest(name: str) -> str:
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


def _download_weights(name: str, options: dict[str, Any]) -> None:
    """One format of them, without the copies that many repositories hold in others and in subfolders."""
    small = ["*.json", "*.py"]
    for weights in ("model*.safetensors", "pytorch_model*.bin"):
        folder = snapshot_download(name, allow_patterns=[*small, weights], ignore_patterns="*/*", **options)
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
    resumes: Record | None = None  # the stored run that it is for, which knows the model that it began with
    stands_for: str | None = None  # the --model that has changed, if this is that run's own copy of it
    is_a_backbone = False  # set by code that knows what a semi-autoregressive export holds
    _quantization = None

    @classmethod
    def of(cls, cfg: SourceFlags) -> "Source":
        """--model. For a resume, it is the one that the run began with. All ranks call this."""
        source = cls(cfg.model, cfg.trust_remote_code, cfg.cache_dir)
        if not isinstance(cfg, RunFlags) or cfg.overwrite:
            return source
        out = Path(cfg.out)

        def kept() -> Path | None:
            base = kept_base.beside(out)
            is_its_copy = base and kept_base.stands_for(base) == cfg.model
            return base if is_its_copy and weights_digest(cfg.model) != weights_digest(str(base)) else None

        source.resumes, base = join().on_main(lambda: (record_in(out), kept()))
        if source.resumes and {"model", "teacher"}.intersection(cfg.allow_change):
            source.resumes["parts"] = {}
        elif source.resumes and base:
            source.name, source.stands_for = str(base), cfg.model
        return source

    def _pinned(self, repository: str) -> str | None:
        """The commit of a hub model that the resumed run began with."""
        recorded = (self.resumes or {}).get("parts", {}).values()
        return next(filter(None, (parts.get(f"commit of {repository}") for parts in recorded)), None)

    @cached_property
    def commit(self) -> str | None:
        """That of the base, if it is on the hub. All its files are then taken from this one."""
        if Path(self.base).is_dir():
            return None
        stated = self._pinned(self.base) or self.adapter_config.get("revision")
        config = self._file(self.base, "config.json", stated, needed=False)
        return Path(config).parent.name if config else stated

    @property
    def _hub(self) -> dict[str, Any]:
        return {"cache_dir": self.cache_dir, "revision": self.commit}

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
        with self.loading("config"):
            hub: dict[str, Any] = {"cache_dir": self.cache_dir, "revision": self._pinned(self.name)}
            is_adapter = find_adapter_config_file(self.name, **hub)
            if not is_adapter or self._file(self.name, "config.json", hub["revision"], needed=False):
                return Path(self.name)
            wanted = ["*.json", "*.jinja", "*.txt", "*.model", ADAPTER_WEIGHTS, adapter_files.OLD_WEIGHTS]
            return Path(snapshot_download(self.name, allow_patterns=wanted, ignore_patterns="*/*", **hub))

    def _file(self, repository: str, name: str, revision: str | None, needed: bool = True) -> str:
        options = {"cache_dir": self.cache_dir, "revision": revision, "_raise_exceptions_for_missing_entries": needed}
        return cached_file(repository, name, **options)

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
            name = self._adapters_base()
        return str(Path(name).resolve()) if Path(name).is_dir() else name

    def _adapters_base(self) -> str:
        """The copy that its run has kept, or else the one that it names, if that still has the same weights."""
        with self.loading(ADAPTER_CONFIG):
            name = str(kept_base.beside(self.folder) or self.adapter_config["base_model_name_or_path"])
        if not Path(name).is_absolute():
            return name
        require(Path(name).is_dir(), f"{self.flag} {self.name} is an adapter for {name}, which is no longer there")
        run = self.folder.resolve().parent if (self.folder / STATE).is_file() else self.folder
        if (run / CONFIG).is_file() and "parts" in (record := read(run / CONFIG)):
            expected = record["parts"].get("model", {}).get("base model") or record["fingerprints"].get("model")
            is_same = expected in (None, weights_digest(name))
            require(is_same, f"{self.flag} {self.name} is an adapter for other weights than {name} has now")
        return name

    @cached_property
    def config(self) -> PreTrainedConfig:
        """Of the model as it will be loaded, which is never quantized as its files may be."""
        with self.loading(f"base model {self.base}" if self.is_adapter else "config") as options:
            config = AutoConfig.from_pretrained(self.base, **options | self._hub)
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
        with self.loading("generation config"):
            if self.is_adapter and (self.folder / "generation_config.json").is_file():  # with its stop tokens
                return GenerationConfig.from_pretrained(self.folder)
            if self.seed is None:
                with suppress(OSError):  # many models have none
                    return GenerationConfig.from_pretrained(self.base, **self._hub)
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
        has_own = self.is_adapter and (self.folder / "tokenizer_config.json").is_file()
        with self.loading("tokenizer") as options:
            name, options = (str(self.folder), options) if has_own else (self.base, options | self._hub)
            tokenizer = AutoTokenizer.from_pretrained(name, **options)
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
        with self.loading("config"):
            config, _ = PreTrainedConfig.get_config_dict(self.base, **self._hub)
        parts = {"config.json": _settings_digest(config)}
        if self.commit:
            parts[f"commit of {self.base}"] = self.commit
        if self.folder != Path(self.name):  # an adapter on the hub
            parts[f"commit of {self.name}"] = self.folder.name
        if self.is_adapter:
            parts["base model"] = weights_digest(self.base)
            parts[ADAPTER_CONFIG] = _settings_digest(self.adapter_config)
        with suppress(UserError):  # a recipe may have no use for this model's tokenizer
            tokenizer = self.tokenizer
            sample = tokenizer.encode(" It's Ünder 1234\n\n  ﬁve")  # which shows how it normalises and splits
            parts["tokenizer"] = digest([tokenizer.get_vocab(), tokenizer.bos_token, tokenizer.eos_token, sample])
            parts["chat template"] = digest(tokenizer.chat_template)
        fingerprint = Fingerprint(weights_digest(str(self.folder)), parts)
        if self.stands_for and self.folder.name == kept_base.FOLDER:
            fingerprint.note = f"{self.stands_for} has changed, and only {self.name} is still the adapter's base"
        return fingerprint

    def require_language_model(self, needs_head: bool = True) -> None:
        """Refuse an export that would load as one, and give nonsense. A stored run goes on as it began."""
        named = f"{self.flag} {self.name}"
        is_classifier = parts.is_classifier(self.config) or parts.base_key("score.weight") in self.adapter_keys()
        is_chunked = (self.folder / "seminat_config.json").exists() and not self.is_a_backbone
        if not self.resumes and self.seed is None:
            require(not (is_classifier and needs_head), f"{named} is a reward model, and not a language model")
            require(not is_chunked, f"{named} is a semi-autoregressive model, which only seminat_fsdp.py can run")

    def add_rows_for(self, token_id: int) -> None:
        """If this id is in use and has no row in the embeddings, all of the tokenizer's that have none get one."""
        if token_id >= self.vocab_size:
            lacking = [token for token, n in self.tokenizer.get_vocab().items() if n >= self.vocab_size]
            self.new_tokens = sorted({*self.new_tokens, *lacking})

    def fetch(self) -> None:
        """Download what `weights` will read, so that a node without a network can train."""

        def download() -> None:
            with self.loading("weights"):
                _download_weights(self.base, self._hub)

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
            paths = [self._file(self.base, name, self.commit, needed=False) for name in PROCESSOR_FILES]
            return {Path(path).name: Path(path).read_bytes() for path in paths if path}

    def _build(self) -> PreTrainedModel:
        config = copy.deepcopy(self.config)  # a model changes its config, and this source may make another
        own_code = getattr(config, "auto_map", {}).get(AutoModelForCausalLM.__name__)
        if own_code and self.trust_remote_code:  # from_config would not look for it in our cache
            kind = get_class_from_dynamic_module(own_code, self.base, **self._hub)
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
            if single := self._file(self.base, WEIGHTS, self.commit, needed=False):
                return [Path(single)]
            index = self._file(self.base, INDEX, self.commit, needed=False)
            names = set(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else ()
            return [Path(self._file(self.base, name, self.commit)) for name in sorted(names)]

    @cached_property
    def was_bf16(self) -> bool:
        """Whether the model is in bf16, or is a checkpoint of a run that was, or that began from such a model."""
        for state in (self.folder / STATE, Path(self.base, STATE)):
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
                self.base,
                config=copy.deepcopy(self.config),
                dtype=torch.float32,
                output_loading_info=True,
                **options | self._hub,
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
        lm.peft_config["default"].base_model_name_or_path, lm.peft_config["default"].revision = self.base, self.commit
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
                values = [tensor_files.read(path, key, lazy.ALL).view(held[key].shape) for key in keys]
            if keys:
                return {key.removeprefix(prefix): value for key, value in zip(keys, values)}
        if self.weight_files() or not parts.is_classifier(self.config):
            return {}
        with self.loading(name) as options:  # from files in another format
            classifier = AutoModelForSequenceClassification.from_pretrained(self.base, **options | self._hub)
            return classifier.get_submodule(name).state_dict()
