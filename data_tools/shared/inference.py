"""A loaded model, for the commands that only sample."""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from common import Engine, Model, Sampler, Source, join
from common.console import progress, say
from common.flags import EngineFlags, ModelFlags
from data_tools.agent.agent import Agent
from data_tools.agent.flags import AgentFlags
from data_tools.agent.toolbox import Toolbox
from data_tools.chat.encoder import Encoder
from data_tools.rewards import checking
from data_tools.rewards.episode import Episode
from data_tools.rewards.functions import Rewards
from data_tools.sets import prompts
from data_tools.sets.prompts import Problem
from data_tools.shared.flags import SamplingFlags
from onepan import files
from onepan.errors import require
from onepan.sampling.options import Sample
from onepan.sampling.scheduler import jobs_of


def saved_beside(out: Path, picture: bytes) -> str:
    """Save a picture's file, and return its path from `out`."""
    name = f"{out.stem}-{hashlib.sha256(picture).hexdigest()[:16]}.picture"
    files.write_bytes(out.with_name(name), picture)
    return name


class Responder:
    """A model or an adapter that a tool puts prompts to. Its weights load when it first samples."""

    def __init__(self, name: str, cfg: SamplingFlags) -> None:
        self.cfg, self.world = cfg, join()
        self.source = Source(name, cfg.trust_remote_code)
        self.tokenizer = self.source.tokenizer
        self.encoder = Encoder(self.tokenizer, self.source.context)
        self.encoder.source = self.source
        self.encoder.follow(cfg)
        self.toolbox = Toolbox(cfg if isinstance(cfg, AgentFlags) else AgentFlags(), self.encoder)
        self.has_tools = self.toolbox.has_tools
        self.has_rewards = bool(self.toolbox.cfg.reward or self.toolbox.gives_reward)

    @cached_property
    def sampler(self) -> Sampler:
        cfg, source = self.cfg, self.source
        source.stop_ids = self.encoder.stop_ids(source.generation_config)
        return Sampler(
            source if cfg.sampler_url else self._engine(),
            cfg,
            max_new_tokens=cfg.max_new_tokens,
            temperature=cfg.temperature,
            top_k=cfg.top_k,
            top_p=cfg.top_p,
            repetition_penalty=cfg.repetition_penalty,
        )

    def _engine(self) -> Engine:
        cfg = self.cfg
        model = Model.frozen(self.source, ModelFlags(dtype=cfg.dtype, quantize=cfg.quantize))
        return Engine(model, EngineFlags(engine="fsdp" if cfg.sample_sharded else "ddp", dtype=cfg.dtype))

    def close(self) -> None:
        """Release any servers for the next model."""
        if self.sampler.remote:
            self.sampler.remote.close()

    def rewards(self, problems: Sequence[Problem]) -> Rewards | None:
        """Build the rewards of --reward and of the environment, or return None if there are none."""
        if not self.has_rewards:
            return None
        return Rewards.of(self.cfg, self.toolbox, [name for problem in problems for name in problem.columns])

    def read(self, specs: Sequence[str], template: bool = True) -> list[Problem]:
        cfg = self.cfg
        return prompts.read(specs, self.encoder, None, cfg.prompt_column, cfg.system_prompt, cfg.limit, template)

    def fitting(self, problems: Sequence[Problem]) -> list[Problem]:
        """Keep the problems whose prompts leave room for an answer."""
        found = [problem for problem in problems if len(problem.ids) < (self.sampler.context or math.inf)]
        require(found, f"every prompt fills the context of {self.source.name}")
        if len(found) < len(problems):
            say(f"{len(problems) - len(found):,} prompts fill the context of {self.source.name}, and are not asked")
        return found

    def sample(self, ids: Sequence[Any], key: int = 0, max_new_tokens: int | None = None) -> list[Sample]:
        """Draw one sample of each prompt, with the same randomness as the first episode of `play`."""
        keys = [(self.cfg.seed, key, n, 0) for n in range(len(ids))]
        return self.sampler.start(jobs_of(ids, keys, max_new_tokens))()

    def play(self, problems: Sequence[Problem], count: int = 1, key: int = 0, first: int = 0) -> list[Episode]:
        """Play `count` episodes of the first problem, then of the second, and so on. `first` is the first's number."""
        tasks = [(one, (self.cfg.seed, key, n, k)) for n, one in enumerate(problems, first) for k in range(count)]
        return Agent(self.cfg, self.encoder, self.sampler, self.toolbox).play(tasks)

    def _graded(self, problem: Problem, episode: Episode, check: Callable[[str, str], bool]) -> dict[str, Any]:
        record = {"prompt": problem.prompt, "completion": episode.text(self.tokenizer), "answer": problem.answer}
        record |= {"messages": episode.messages} if self.has_tools else {}
        text = episode.whole_text(self.tokenizer)
        right = checking.grade(check, text, problem.answers)
        parsable = right or checking.is_parsable(text)
        return record | {"right": right, "parsable": parsable, "cut_off": not episode.finished}

    def graded(self, problems: Sequence[Problem], k: int, check: Callable[[str, str], bool]) -> list[dict[str, Any]]:
        """Draw and grade `k` samples of each problem, and return a record for each."""
        rewards = self.rewards(problems)
        records: list[dict[str, Any]] = []
        stride = max(1, 4 * self.cfg.sample_batch // k) * self.world.size  # so that rows are waiting when one ends
        with progress(total=len(problems), unit=" prompts", delay=1, leave=False) as bar:
            for start in range(0, len(problems), stride):
                some = problems[start : start + stride]
                asked, episodes = [problem for problem in some for _ in range(k)], self.play(some, k, first=start)
                mine = range(len(asked))[self.world.share(len(asked))]
                found = self.world.in_order({n: self._graded(asked[n], episodes[n], check) for n in mine})
                if rewards:
                    found = [record | scored for record, scored in zip(found, rewards(asked, episodes).records)]
                records += found
                bar.update(len(some))
        return records
