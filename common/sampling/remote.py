"""Sampling on vLLM. All ranks write the weights to a folder that the servers can read, and the first one asks them."""

import atexit
import shutil
import tempfile
import uuid
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from common.checkpoint.export import export_weights, file_keys
from common.console import say
from common.engine.engine import Engine
from common.flags import RunFlags, SamplerFlags
from common.models.kept_base import is_from_a_run
from common.models.source import Source
from common.world import join
from onepan import parts
from onepan.errors import ExternalFailure, UserError, require
from onepan.model.head import log_prob
from onepan.sampling import background
from onepan.sampling.options import Job, Options, Request
from onepan.sampling.served_files import for_served_class, is_base, is_stored_in_fp32, write_rounded_base
from onepan.sampling.servers import OURS, Servers, Weights, retried
from onepan.tree.example import Example
from onepan.weights.rounding import LOST_BITS

T = TypeVar("T")

OWNER = "onepan/servers"  # in the job's store: the Remote whose weights the servers have
PROBE = "The quick brown fox"
PROBE_TEMPERATURE = 0.7  # not 1, so that log-probabilities from before the temperature are noticed
# Nats a token, between a server's log-probabilities and ours. Half precision gives about 0.03, and NF4 far more.
MOST_GAP, MOST_GAP_QUANTIZED = 0.15, 0.6
LEAST_GAP = 1e-3  # that rounding in fp32 does not explain


def _submit(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return background.submit(coroutine, loop="servers")


def _is_plain_lora(keys: Sequence[str]) -> bool:
    """Say whether vLLM can load this adapter unmerged. It has no place for DoRA, trained rows or whole modules."""
    return bool(keys) and all(key.endswith((".lora_A.weight", ".lora_B.weight")) for key in keys)


class Remote:
    """A client of vLLM servers. They get an `engine`'s weights as they change, or else the files of `source`."""

    @classmethod
    def of(cls, source: Source, cfg: SamplerFlags, engine: Engine | None = None) -> "Remote":
        """Return the engine's Remote, which all its samplers share, since a server holds one model at a time."""
        if engine is None:
            return cls(source, cfg, None)
        if engine.remote and not engine.remote.has_servers():
            engine.remote.close()
            engine.remote = None
        engine.remote = engine.remote or cls(source, cfg, engine)
        return engine.remote

    def __init__(self, source: Source, cfg: SamplerFlags, engine: Engine | None) -> None:
        self.source, self.engine, self.world = source, engine, join()
        self._servers = Servers(cfg.sampler_url, cfg.sampler_timeout, cfg.sample_batch, source.context)
        self._folder = self.world.on_main(lambda: self._make_folder(cfg))
        self._state: tuple[int, int] | None = None  # of the engine, when its weights were last written
        self._written: list[Weights] = []  # those that are still needed, the newest last
        self._count = 0
        self._running: dict[Future[Any], Weights | None] = {}
        self._adapter: Weights | None = None
        self._is_open, self._name = True, uuid.uuid4().hex
        self.world.on_main(lambda: self.world.store.set(OWNER, self._name))
        atexit.register(self.close)
        source.require_language_model()
        self.context, half = self.world.on_main(self._connect)
        self._dtype = half or (engine.dtype if engine else torch.float32)  # in which weights are sent
        is_adapted = bool(engine and engine.inner and parts.is_adapted(engine.inner.lm))
        self._sends_adapter = bool(engine and is_adapted and _is_plain_lora(list(file_keys(engine).values())))
        if self._sends_adapter or not engine:
            self._serve_base(half)
        if source.is_adapter and not engine:
            is_plain = _is_plain_lora(list(source.adapter_keys()))
            require(is_plain, f"vLLM takes only plain LoRA; merge {source.name} with data_tools/export.py first")
            path = self.world.on_main(lambda: for_served_class(source.folder, source, self._folder / "adapter"))
            self._adapter = Weights(f"{OURS}adapter", str(path.resolve()))

    def _serve_base(self, half: torch.dtype | None) -> None:
        """Send the base to servers that may lack it. A similar model, as from before SFT, would pass `_compare`."""
        source, servers = self.source, self._servers
        others = self.world.on_main(
            lambda: [(one.url, one.model["root"]) for one in servers.all if not is_base(one.model["root"], source)]
        )
        if self.engine and others:
            url, root = others[0]
            raise UserError(f"--sampler-url {url} serves {root}, but the adapter is for {source.base}; serve that")
        is_changed = not all(server.has_own_weights for server in servers.all)
        if half and self.world.on_main(lambda: is_from_a_run(Path(source.base)) and is_stored_in_fp32(source)):
            write_rounded_base(source, half, self._folder / "base", self.world)
            servers.wanted.full = Weights(f"{OURS}base", str(self._folder / "base"))
        elif is_changed or others:
            servers.wanted.full = Weights(f"{OURS}base", source.base)

    def _connect(self) -> tuple[int, torch.dtype | None]:
        """Connect to the servers, and return their context length, and their dtype if any has half precision."""
        source, servers, config = self.source, self._servers, self.source.config.get_text_config()
        for server, shape in zip(servers.urls, _submit(servers.connect()).result()):
            ours = {name: getattr(config, name, size) for name, size in shape.items()}
            require(
                shape == ours, f"--sampler-url {server} serves another model than {source.name}: {shape}, not {ours}"
            )
        if servers.context < (source.context or 0):
            say(f"note: the server's --max-model-len ends a prompt and its sample at {servers.context:,} tokens")
        halves = [dtype for dtype in LOST_BITS if any(server.dtype == str(dtype) for server in servers.all)]
        return servers.context, halves[0] if halves else None

    def _make_folder(self, cfg: SamplerFlags) -> Path:
        """Choose the folder in which the servers find weights. Without an engine, the folder is seldom needed."""
        if isinstance(cfg, RunFlags) and not cfg.sampler_folder:
            shutil.rmtree(Path(cfg.out, "sampler"), ignore_errors=True)  # what a killed run has left
            return Path(cfg.out, "sampler").resolve()
        require(cfg.sampler_folder or not self.engine, "--sampler-url needs --sampler-folder")
        return Path(cfg.sampler_folder or tempfile.gettempdir()).resolve() / f"{OURS}{uuid.uuid4().hex}"

    def _write(self, engine: Engine) -> None:
        """Write the engine's weights for the servers, unless they are unchanged."""
        if self._state == (engine.updates, engine.writes):
            return
        self._state, self._count = (engine.updates, engine.writes), self._count + 1
        weights = Weights(f"{OURS}{self._count}", str(self._folder / f"version-{self._count}"))
        export_weights(engine, Path(weights.path), self._dtype, merge=not self._sends_adapter)
        if self._sends_adapter:
            self.world.on_main(lambda: for_served_class(Path(weights.path), self.source, Path(weights.path)))
        self._running = {future: used for future, used in self._running.items() if not future.done()}
        # While samples are under way, a server may still be loading the version before.
        needed = {*self._running.values()} if self._sends_adapter else {*self._written[-1:]} if self._running else set()
        for old in set(self._written) - needed if self.world.is_main else ():
            shutil.rmtree(old.path, ignore_errors=True)
        self._written = [*(old for old in self._written if old in needed), weights]
        if self._sends_adapter:
            self._servers.wanted.adapters, self._adapter = self._written, weights
        else:
            self._servers.wanted.full = weights
        if self._count.bit_count() == 1:  # a new adapter is zero, and ignoring it shows only once it has grown
            self._compare(engine)

    def _compare(self, engine: Engine) -> None:
        """Check that each server gives a few sampled tokens the probabilities that the engine does."""
        assert engine.inner
        servers, request = self._servers, Request(self.source.tokenizer.encode(PROBE), (0,))
        options = Options(stop=(), max_new_tokens=32, temperature=PROBE_TEMPERATURE)
        ask = partial(servers.sample, request=request, options=options, adapter=self._adapter)
        samples = self.world.on_main(lambda: [_submit(retried(ask, [server])).result() for server in servers.all])
        examples = [Example.of(request.prompt + one.ids, first_target=len(request.prompt)) for one in samples]

        def gaps() -> list[float]:
            found = []
            for batch in engine.evaluate(examples):
                out = engine(batch, lambda logits, at, ids=batch.targets: log_prob(options.shaped(logits), ids[at]))  # type: ignore[misc]
                found.append((batch, out.logp))
            return [np.abs(np.subtract(one.logp, logp)).mean() for one, logp in zip(samples, engine.collect(found))]

        to_ours = gaps()
        with engine.inner.adapter_off():
            to_base = gaps() if self._sends_adapter else to_ours
        error = UserError if self._count == 1 else ExternalFailure  # an ExternalFailure lets the run save
        for url, gap, gap_to_base in zip(servers.urls, to_ours, to_base):
            if gap > 3 * gap_to_base + LEAST_GAP:
                raise error(f"--sampler-url {url} ignores the adapter: its samples are those of {self.source.base}")
            if not gap <= (MOST_GAP_QUANTIZED if engine.inner.is_quantized else MOST_GAP):
                raise error(
                    f"--sampler-url {url} is {gap:.2f} nats a token away from {self.source.name}. It must serve "
                    f"{self.source.base}, with --logprobs-mode processed_logprobs"
                )

    def has_servers(self) -> bool:
        """Say whether this is open, and no later one has taken the servers."""
        return self._is_open and self.world.on_main(lambda: self.world.store.get(OWNER).decode() == self._name)

    def start(self, jobs: Sequence[Job[T]], options: Options) -> Callable[[], list[T]]:
        """Begin the jobs with the weights as they are now. All ranks call this, and then the function that waits."""
        require(self.has_servers(), "--sampler-url can serve one model at a time, and another has taken the server")
        if self.engine:
            self._write(self.engine)
        future: Future[list[T]] = Future()
        if self.world.is_main:
            future = _submit(self._servers.work(jobs, options, self._adapter))
            self._running[future] = self._adapter
        return partial(self.world.on_main, future.result)

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._is_open and self.world.is_main:
            _submit(self._servers.close()).result()
            shutil.rmtree(self._folder, ignore_errors=True)
        self._is_open = False
