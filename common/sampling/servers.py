"""Jobs on one or several servers, with retries. All of this runs on one event loop of the first rank."""

import asyncio
import itertools
import os
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

import aiohttp

from common.console import say
from common.errors import Outage
from common.flags import SamplerFlags
from common.sampling.options import Job, Options, Request, Sample
from common.sampling.server import Server, Unavailable, Wanted, Weights, body_of, sample_of

T = TypeVar("T")

PAUSE = 1.0  # seconds between two tries on one server


async def retried(work: Callable[[Server], Awaitable[T]], servers: Sequence[Server], first: int = 0) -> T:
    """On each of the servers in turn, until it succeeds or all of them are dead."""
    for attempt in itertools.count(1):
        server = servers[(first + attempt - 1) % len(servers)]
        try:
            return await work(server)
        except Unavailable as error:
            if server.failed():
                say(f"waiting for {server.url}: {error}")
            if all(one.is_dead for one in servers):
                waited = f"--sampler-timeout, {server.patience:g} s"
                raise Outage(f"--sampler-url {server.url} has been unavailable for {waited}: {error}") from None
        if attempt % len(servers) == 0:
            await asyncio.sleep(PAUSE)
    raise AssertionError


class Servers:
    def __init__(self, cfg: SamplerFlags, context: int | None) -> None:
        self.cfg, self.wanted = cfg, Wanted()
        self.context = context or 2**30  # the model's, or less if a server has less
        self.all: list[Server] = []
        self._tasks: set[asyncio.Task] = set()

    async def connect(self) -> list[dict[str, int]]:
        """Wait for each server, and give the shapes of their models."""
        key = os.environ.get("VLLM_API_KEY")
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # vLLM closes an idle connection after 5 s
        )
        cfg = self.cfg
        self.all = [Server(url, self._session, cfg.sampler_timeout, cfg.sample_batch) for url in cfg.sampler_url]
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
        """Neighbours go to one server, whose prefix cache then has their prompt."""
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
