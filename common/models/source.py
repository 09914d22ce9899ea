"""The model that a flag names, and what a run needs to know that it is still the same one."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from common.fingerprint import Fingerprint, digest
from common.flags import RunFlags, SourceFlags
from common.models import kept_base
from common.stored_run import STATE, Record, record_in, record_of
from common.world import join
from onepan import parts
from onepan.errors import UserError, require
from onepan.weights import source as library
from onepan.weights import vocab
from onepan.weights.source import ADAPTER_CONFIG, weights_digest


def _settings_digest(config: dict[str, Any]) -> str:
    """Hash a config, without the entries that say where the file lies or what wrote it."""
    about_file = ("name_or_path", "_version", "_commit_hash")
    return digest({name: value for name, value in config.items() if not name.endswith(about_file)})


@dataclass
class Source(library.Source):
    """A hub name or a folder. Everything but the weights is cheap, and can be checked before they load."""

    flag: str = "--model"
    resumes: Record | None = None  # the record of the run being resumed, which names the model that it began with
    stands_for: str | None = None  # the --model that has changed, if this is that run's own copy of it
    is_a_backbone = False  # set by code that knows what a semi-autoregressive export holds

    @classmethod
    def of(cls, cfg: SourceFlags) -> "Source":
        """Return the source for --model, which on a resume is the one that the run began with. All ranks call this."""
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

    def pinned_commit(self, repository: str) -> str | None:
        """Return the commit of a hub model that the resumed run began with."""
        recorded = (self.resumes or {}).get("parts", {}).values()
        return next(filter(None, (parts.get(f"commit of {repository}") for parts in recorded)), None)

    @property
    def title(self) -> str:
        return f"{self.flag} {self.name}"

    def adapters_base(self) -> str:
        """Return the adapter's base: the copy that its run has kept, or else the named one, if it is unchanged."""
        name = str(kept_base.beside(self.folder) or super().adapters_base())
        if not Path(name).is_absolute():
            return name
        require(Path(name).is_dir(), f"{self.title} is an adapter for {name}, which is no longer there")
        if "parts" in (record := record_of(self.folder)):
            expected = record["parts"].get("model", {}).get("base model") or record["fingerprints"].get("model")
            is_same = expected in (None, weights_digest(name))
            require(is_same, f"{self.title} is an adapter for other weights than {name} has now")
        return name

    def vocabulary_fingerprint(self) -> str:
        """Hash the vocabulary. Two models whose ordinary ids mean the same get the same hash."""
        return vocab.fingerprint(self.tokenizer)

    def fingerprint(self) -> Fingerprint:
        """Hash the weights, and in the fingerprint's `parts` all else that makes this the same model."""
        with self.loading("config"):
            config, _ = PreTrainedConfig.get_config_dict(self.base, **self.hub)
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
        """Refuse an export that would load as a language model but give nonsense. A resumed run goes on as it began."""
        is_classifier = parts.is_classifier(self.config) or parts.base_key("score.weight") in self.adapter_keys()
        is_chunked = (self.folder / "seminat_config.json").exists() and not self.is_a_backbone
        if not self.resumes and self.seed is None:
            require(not (is_classifier and needs_head), f"{self.title} is a reward model, and not a language model")
            require(not is_chunked, f"{self.title} is a semi-autoregressive model, which only seminat_fsdp.py can run")

    @cached_property
    def was_bf16(self) -> bool:
        """Say whether the model is in bf16, or is a checkpoint of a run that was, or that began from such a model."""
        for state in (self.folder / STATE, Path(self.base, STATE)):
            with suppress(OSError, ValueError):
                if json.loads(state.read_bytes()).get("bf16"):
                    return True
        return library.is_stored_in_bf16(self)

    def fetch(self) -> None:
        """Download the weights, so that a node without a network can train."""
        join().on_main(lambda: library.fetch(self))

    def extra(self, name: str) -> dict[str, Tensor]:
        """Read the state dict of a recipe's own module from this export or checkpoint. It is empty if there is none."""
        return join().on_main(lambda: library.read_module(self, name))
