"""The client of vLLM: requests to one server, and jobs on several, with retries. It runs on one event loop."""

import asyncio
import itertools
import json
import os
import re
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import aiohttp
import numpy as np

from onepan.errors import ExternalFailure, UserError, first_line, log, require
from onepan.sampling.options import EndedByString, Job, Options, Request, Sample

OURS = "onepan-"  # begins the name of all weights that a server has got from us
_SWITCHES = {
    "/weight_info": "VLLM_SERVER_DEV_MODE=1",
    "/v1/load_lora_adapter": "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora",
}

T = TypeVar("T")

PAUSE = 1.0  # seconds between two tries on one server


class Unavailable(Exception):
    """The request may succeed later, or on another server."""


class Weights(NamedTuple):
    name: str
    path: str


@dataclass
class Wanted:
    """The weights that every server should have. Without `full`, a server keeps those that it was started with."""

    full: Weights | None = None
    adapters: Sequence[Weights] = ()


def body_of(request: Request, options: Options, limit: int) -> dict[str, Any]:
    """Build a request's JSON with every setting, or the server would take some from the model's generation config."""
    return {
        "prompt": request.prompt,
        "seed": int(np.random.SeedSequence(list(request.key)).generate_state(1)[0]),
        "max_tokens": limit,
        "temperature": options.temperature,
        "top_k": options.top_k,
        "top_p": options.top_p,
        "min_p": 0.0,
        "repetition_penalty": options.repetition_penalty,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "logit_bias": {str(token): -100 for token in options.suppress},
        "ignore_eos": True,
        "stop_token_ids": list(options.stop),
        "stop": list(options.stop_strings),
        "skip_special_tokens": False,
        "logprobs": 0,
        "return_token_ids": True,
    }


def sample_of(answer: dict[str, Any], options: Options) -> Sample:
    """Convert a server's answer. It lacks the entropy, of which minus the log-probability is an unbiased estimate."""
    (choice,) = answer["choices"]
    ids, logp = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    entropy = -sum(logp) if options.with_entropy else 0.0
    if ids[-1] not in options.stop and isinstance(choice["stop_reason"], str):
        return EndedByString(ids, logp, True, entropy)
    return Sample(ids, logp, ids[-1] in options.stop, entropy)


def shape_of(modules: str) -> dict[str, int]:
    """Parse the model's sizes from a server's printed modules, under the names that a config uses."""
    shape = {}
    if embedding := re.search(r"embedding_dim=(\d+), org_vocab_size=(\d+)", modules):
        shape = {"hidden_size": int(embedding[1]), "vocab_size": int(embedding[2])}
    layers = re.findall(r"\([\d, -]+\): (?:(\d+) x )?\w+DecoderLayer", modules)
    if layers and "PPMissingLayer" not in modules:  # that would be one stage of a pipeline
        shape["num_hidden_layers"] = sum(int(count or 1) for count in layers)
    return shape


class Server:
    """One vLLM server. Weights are sent when a request needs them, so a server that has restarted gets them again."""

    def __init__(self, url: str, session: aiohttp.ClientSession, patience: float, most: int) -> None:
        self.url, self.patience = url.rstrip("/").removesuffix("/v1"), patience
        self._session = session
        self._slots = asyncio.Semaphore(most)
        self._updating = asyncio.Lock()
        self._answered = 0.0  # the time of its last answer
        self._down_since: float | None = None
        self.model: dict[str, Any] = {}  # its entry in /v1/models
        self.dtype = ""  # of its weights, such as torch.bfloat16
        self._is_known = False  # whether `_full` and `_adapters` are up to date
        self._full = ""  # the name of its weights
        self._adapters: set[str] = set()
        self._restarts = 0

    @property
    def is_dead(self) -> bool:
        return self._down_since is not None and time.monotonic() - self._down_since >= self.patience

    async def _call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Send a request and return its JSON. It may queue for any time, as long as the server answers others."""

        async def call() -> tuple[int, str]:
            async with self._session.request("GET" if body is None else "POST", self.url + path, json=body) as response:
                return response.status, await response.text()

        sent, task = time.monotonic(), asyncio.ensure_future(call())
        try:
            while not task.done():
                left = max(sent, self._answered) + self.patience - time.monotonic()
                if left <= 0:
                    raise TimeoutError(f"no answer in {self.patience:g} s")
                await asyncio.wait([task], timeout=left)
            status, text = task.result()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(first_line(error)) from None
        finally:
            task.cancel()
        self._check(path, status, text)
        self._answered = time.monotonic()
        return json.loads(text) if text.startswith("{") else {}

    def _check(self, path: str, status: int, text: str) -> None:
        problem = f"{path} gave {status}: {' '.join(text.split())[:300]}"
        has_lost_adapter = status == 404 and path in ("/v1/completions", "/v1/unload_lora_adapter")
        has_crashed = status == 500 and ("EngineDead" in text or path == "/v1/completions")
        if status in (408, 429, 502, 503, 504) or has_lost_adapter or has_crashed:
            raise Unavailable(problem)
        if status == 404 and '"Not Found"' in text and path in _SWITCHES:
            raise UserError(f"`sampler_url` {self.url}: start the server with {_SWITCHES[path]}")
        if status >= 400:
            advice = ". Set VLLM_API_KEY to the server's key" if status == 401 else ""
            raise ExternalFailure(f"`sampler_url` {self.url}: {problem}{advice}")

    def failed(self, error: Unavailable) -> None:
        """Record that the server is unavailable, and say so unless that was already known."""
        if self._down_since is None:
            log.warning(f"waiting for {self.url}: {error}")
        self._is_known, self._down_since = False, self._down_since or time.monotonic()

    async def _look(self) -> None:
        models = (await self._call("/v1/models")).get("data")
        require(models and "max_model_len" in models[0], f"`sampler_url` {self.url} is not a vLLM server")
        self.model, self._adapters = models[0], {one["id"] for one in models[1:] if one["id"].startswith(OURS)}
        full = (await self._call("/weight_info"))["weight_version"]
        self._restarts += self._full.startswith(OURS) and full != self._full
        await self._call("/resume", {})  # a kill may have left it paused
        self._full, self._is_known = full, True

    async def connect(self) -> dict[str, int]:
        """Clear what an earlier program left on the server, and return the sizes of its model."""
        await self._look()
        await self._unload_all_but(())
        await self._call("/reset_prefix_cache?reset_running_requests=true", {})
        self.dtype = (await self._call("/server_info?config_format=json"))["vllm_config"]["model_config"]["dtype"]
        modules = await self._call("/collective_rpc", {"method": "get_model_inspection"})
        self._full = f"{OURS}earlier" if self._full.startswith(OURS) else self._full
        self._down_since = None
        return shape_of(modules["results"][0])

    @property
    def has_own_weights(self) -> bool:
        return not self._full.startswith(OURS)

    async def _unload_all_but(self, needed: Collection[str]) -> None:
        for name in sorted(self._adapters.difference(needed)):
            await self._call("/v1/unload_lora_adapter", {"lora_name": name})
            self._adapters.remove(name)

    async def _reload(self, full: Weights) -> None:
        """Load new full weights and clear the KV cache. Samples under way pause, and continue with the new weights."""
        await self._call("/pause?mode=keep&clear_cache=true", {})
        await self._call("/update_weight_version", {"new_version": f"{OURS}loading"})
        await self._call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": full.path}})
        await self._call("/reset_prefix_cache?reset_running_requests=true", {})
        await self._call("/update_weight_version", {"new_version": full.name})
        await self._call("/resume", {})
        self._full, self._is_known = full.name, not self._adapters

    async def _update(self, wanted: Wanted, adapter: Weights | None) -> None:
        async with self._updating:
            if not self._is_known:
                await self._look()
            if wanted.full and wanted.full.name != self._full:
                await self._reload(wanted.full)
            if adapter and adapter.name not in self._adapters:
                await self._unload_all_but([one.name for one in wanted.adapters])
                await self._call("/v1/load_lora_adapter", {"lora_name": adapter.name, "lora_path": adapter.path})
                self._adapters.add(adapter.name)

    async def complete(self, body: dict[str, Any], wanted: Wanted, adapter: Weights | None) -> dict[str, Any]:
        async with self._slots:
            await self._update(wanted, adapter)
            restarts, model = self._restarts, adapter.name if adapter else self.model["id"]
            answer = await self._call("/v1/completions", body | {"model": model})
            if wanted.full:  # a server that has restarted unnoticed would answer with its first weights
                name = (await self._call("/weight_info"))["weight_version"]
                if not name.startswith(OURS) or restarts != self._restarts:
                    raise Unavailable("it has restarted")
        if (reason := answer["choices"][0]["finish_reason"]) not in ("stop", "length"):
            raise Unavailable(f"it has ended a sample with {reason!r}")
        self._down_since = None
        return dict(answer)


async def retried(work: Callable[[Server], Awaitable[T]], servers: Sequence[Server], first: int = 0) -> T:
    """Try `work` on each server in turn, until it succeeds or all of them are dead."""
    for attempt in itertools.count(1):
        server = servers[(first + attempt - 1) % len(servers)]
        try:
            return await work(server)
        except Unavailable as error:
            server.failed(error)
            if all(one.is_dead for one in servers):
                waited = f"has been unavailable for `sampler_timeout`, {server.patience:g} s"
                raise ExternalFailure(f"`sampler_url` {server.url} {waited}: {error}") from None
        if attempt % len(servers) == 0:
            await asyncio.sleep(PAUSE)
    raise AssertionError


class Servers:
    def __init__(self, urls: Sequence[str], timeout: float, most_requests: int, context: int | None) -> None:
        self.urls, self._timeout, self._most_requests = urls, timeout, most_requests
        self.wanted = Wanted()
        self.context = context or 2**30  # the model's, or less if a server has less
        self.all: list[Server] = []
        self._tasks: set[asyncio.Task] = set()

    async def connect(self) -> list[dict[str, int]]:
        """Wait for each server, and return the sizes of their models."""
        key = os.environ.get("VLLM_API_KEY")
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # vLLM closes an idle connection after 5 s
        )
        self.all = [Server(url, self._session, self._timeout, self._most_requests) for url in self.urls]
        shapes = [await retried(Server.connect, [server]) for server in self.all]
        self.context = min(self.context, *(server.model["max_model_len"] for server in self.all))
        return shapes

    async def sample(self, server: Server, request: Request, options: Options, adapter: Weights | None) -> Sample:
        body = body_of(request, options, options.limit(request, self.context))
        return sample_of(await server.complete(body, self.wanted, adapter), options)

    async def _finish(self, job: Job[T], options: Options, adapter: Weights | None, first: int) -> T:
        answer: object = None
        while True:
            try:
                asked = job.send(answer)
            except StopIteration as end:
                return end.value
            if isinstance(asked, Request):
                sample = partial(self.sample, request=asked, options=options, adapter=adapter)
                answer = await retried(sample, self.all, first)
            else:
                await asyncio.gather(asyncio.wrap_future(asked), return_exceptions=True)
                answer = asked

    async def work(self, jobs: Sequence[Job[T]], options: Options, adapter: Weights | None) -> list[T]:
        """Run the jobs on the servers. Adjacent jobs go to one server, whose prefix cache then has their prompt."""
        firsts = [n * len(self.all) // len(jobs) for n in range(len(jobs))]
        tasks = [asyncio.create_task(self._finish(job, options, adapter, first)) for job, first in zip(jobs, firsts)]
        self._tasks.update(tasks)
        try:
            return await asyncio.gather(*tasks)
        finally:
            self._tasks.difference_update(tasks)
            for task in tasks:
                task.cancel()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._session.close()
