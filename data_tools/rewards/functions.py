"""Reward functions, called as TRL calls them: built in, the user's own, or a model from recipes/reward_model.py."""

import json
import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase, TrainerState

from common import Engine, Example, Model, Source, join
from common.flags import EngineFlags, ModelFlags
from data_tools.chat.encoder import Encoder
from data_tools.chat.shapes import Chat
from data_tools.rewards import checking, user_code
from data_tools.rewards.episode import Episode, Turn
from data_tools.rewards.user_code import Caller, TimeIsUp, checked
from data_tools.sets.prompts import Problem, chat_of, columns_of
from onepan.errors import UserCodeError, require
from onepan.sampling.options import Sample

_FORMAT = re.compile(r"<think>(?:(?!</think>).)*</think>\s*<answer>(?:(?!</?answer>).)*</answer>", re.DOTALL)
BUILT_IN: dict[str, Callable[[str, Any], bool]] = {
    "math": checking.is_right,
    "exact": checking.is_exact,
    "format": lambda text, _: bool(_FORMAT.fullmatch(text.strip())),
}
NEED_ANSWERS = {"math", "exact"}
ENVIRONMENT = "environment"  # the name of what its get_reward() gives
SEARCH_SECONDS = 30  # for the sample on which a function fails
# The names of onepan's own metrics and columns. A function's name gives way to these.
_OUR_METRICS = re.compile(
    r"event|step|n|loss|lr|grad_norm|tokens(_per_sec)?|mfu|peak_memory_gib|(elapsed|sampling|reward|update)_sec|kl|entropy"
    r"|reward(/.*)?|avg@\d+|length|cut_off|(tied|clip|cut)_share|sampler_gap|staleness|balance_loss|expert_\w+"
    r"|turns|(tool|malformed|failed)_calls|grading_timeouts|too_long_to_score"
)
_OUR_COLUMNS = re.compile(
    r"step|prompt|completion|messages|row|answer|cut_off|version|reward(/.*)?|advantage|greedy|model|template|right|parsable"
)


class Classifier:
    """Scores conversations with a reward model's own tokenizer and template. Under fsdp and zero3 it is sharded."""

    def __init__(self, folder: str, cfg: Any) -> None:
        self._cfg, self.source = cfg, Source(folder, cfg.trust_remote_code, flag="--reward")
        head = self.source.extra("score")
        is_ours = head and head.keys() == {"weight"} and len(head["weight"]) == 1
        require(is_ours, f"--reward {folder} is no reward model: it lacks the head that reward_model.py trains")
        self._head = head["weight"][0].float()
        self._encoder = Encoder(self.source.tokenizer)
        self._encoder.source = self.source
        self._encoder.follow(cfg)
        self._encoder.max_image_size = None  # it sees a picture as it was trained to

    @cached_property
    def _engine(self) -> Engine:
        cfg = self._cfg
        if cfg.picture_processor:  # the first chats may have no picture
            self._encoder.pictures()
        model_flags = cfg if isinstance(cfg, ModelFlags) else ModelFlags(dtype=cfg.dtype)
        model = Model.frozen(self.source, model_flags, head=False)
        return Engine(model, cfg if isinstance(cfg, EngineFlags) else EngineFlags(dtype=cfg.dtype))

    def __call__(self, chats: Sequence[Chat]) -> list[float]:
        """Score the chats, with NaN for any beyond the model's context. Every rank passes all and gets all scores."""
        engine, mine = self._engine, dict[int, float]()
        encoded = dict(enumerate(map(self._encoder.whole, chats)))
        fitting = {n: ids for n, ids in encoded.items() if len(ids) <= (self.source.context or len(ids))}
        for batch in engine.evaluate([Example.of(ids, first_target=len(ids)) for ids in fitting.values()]):
            states = engine(batch, hidden=True).branch_ends
            with torch.no_grad():
                rewards = states.float() @ self._head.to(states.device)
            mine.update(zip(batch.indices, rewards.tolist()))
        scores = dict(zip(fitting, engine.world.in_order(mine)))
        return [scores.get(n, math.nan) for n in encoded]


class Scores(NamedTuple):
    total: np.ndarray  # [samples]; NaN where no function applies, or the sample could not be scored
    records: list[dict[str, Any]]  # for the samples file
    metrics: dict[str, float]  # means, for the log


@dataclass
class EpisodeScore:
    """One episode's scores, and what the reward functions logged about it."""

    parts: dict[str, float] = field(default_factory=dict)  # by spec
    columns: dict[str, Any] = field(default_factory=dict)  # from log_extra
    metrics: list[tuple[str, float]] = field(default_factory=list)  # from log_metric
    left_out: str = ""  # the metric that counts it, if it could not be scored


def _as_episode(problem: Problem, sample: Sample | Episode) -> Episode:
    if isinstance(sample, Episode):
        return sample
    return Episode(turns=[Turn(np.asarray(problem.ids).tolist(), sample)], finished=sample.finished)


class Rewards:
    """The weighted sum of the functions in `specs`. They get these `columns` of a row, and `steps` as max_steps."""

    def __init__(
        self,
        specs: Sequence[str],
        weights: Sequence[float],
        columns: Sequence[str],
        tokenizer: PreTrainedTokenizerBase,
        steps: int = 0,
        cfg: Any = None,
    ) -> None:
        self.tokenizer, self.steps, self._cfg = tokenizer, steps, cfg
        require(specs, "--reward names no function")
        require(len(weights) in (0, len(specs)), f"--reward-weights needs {len(specs)} numbers, one for each --reward")
        require(all(map(math.isfinite, weights)), "--reward-weights must be finite")
        self.specs, self.weights = list(specs), np.array(weights or [1.0] * len(specs))
        others = [spec for spec in specs if spec not in (*BUILT_IN, ENVIRONMENT)]
        self._models = {spec: Classifier(spec, cfg) for spec in others if cfg and Path(spec).is_dir()}
        expected = f"{', '.join(BUILT_IN)} or FILE.py:FUNCTION, or a reward model's folder"
        self.functions = {s: user_code.load(s, "--reward", expected) for s in others if s not in self._models}
        names = [Path(spec).resolve().name if spec in self._models else spec.rpartition(":")[2] for spec in specs]
        self.names = [f"{name}_{n}" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]
        self.columns = list(dict.fromkeys(columns))
        self._caller = Caller(cfg.reward_timeout, cfg.reward_retries) if cfg else Caller()
        self.seconds = 0.0  # spent on scoring so far

    @classmethod
    def of(cls, cfg: Any, toolbox: Any, columns: Sequence[str], steps: int = 0) -> Self:
        """Build the rewards from AgentFlags. An environment's get_reward() gets weight 1, unless --reward names it."""
        specs, weights = list(cfg.reward), list(cfg.reward_weights)
        require(len(weights) in (0, len(specs)), f"--reward-weights needs {len(specs)} numbers, one for each --reward")
        if ENVIRONMENT in specs:
            require(toolbox.gives_reward, "--reward environment needs a class with get_reward()")
        elif toolbox.gives_reward:
            specs.append(ENVIRONMENT)
            weights += [1.0] if weights else []
        return cls(specs, weights, columns, toolbox.encoder.tokenizer, steps, cfg)

    def fingerprint(self) -> str:
        """Identify the rewards for a resume. A function or environment counts by name only, so it can be fixed."""
        models = [model.source.fingerprint() for model in self._models.values()]
        environment = self._cfg and self._cfg.environment
        return " ".join([*self.names, *models, *([environment.rpartition(":")[2]] if environment else [])])

    @staticmethod
    def need_answers(specs: Sequence[str]) -> bool:
        return not NEED_ANSWERS.isdisjoint(specs)

    def _completion(self, problem: Problem, episode: Episode) -> Any:
        if episode.messages:
            return episode.messages
        text = episode.text(self.tokenizer)
        return text if isinstance(problem.prompt, str) else [{"role": "assistant", "content": text}]

    def _arguments(
        self, problems: Sequence[Problem], episodes: Sequence[Episode], scores: Sequence[EpisodeScore], step: int
    ) -> dict[str, Any]:
        """Build the keyword arguments that TRL gives a reward function."""

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for score, value in zip(scores, values):
                name = f"extra/{column}" if _OUR_COLUMNS.fullmatch(str(column)) else column
                score.columns[name] = value if isinstance(value, str | int | float | None) else str(value)

        def log_metric(name: str, value: float) -> None:
            is_ours = _OUR_METRICS.fullmatch(str(name)) or (name == "parse_rate" and "math" in self.specs)
            for score in scores:
                score.metrics.append((f"metric/{name}" if is_ours else str(name), float(value)))

        cells = columns_of(problems)
        given: dict[str, Any] = {n: [row.get(n) for row in cells] for n in self.columns if n != "prompt"}
        given["prompts"] = [episode.asked or problem.prompt for problem, episode in zip(problems, episodes)]
        given["completions"] = list(map(self._completion, problems, episodes))
        given["completion_ids"] = [episode.ids for episode in episodes]
        given["trainer_state"] = TrainerState(global_step=step, max_steps=self.steps)
        if episodes[0].environment is not None:
            given["environments"] = [episode.environment for episode in episodes]
        return given | {"log_extra": log_extra, "log_metric": log_metric}

    def _failure(
        self, spec: str, error: BaseException, problems: Sequence[Problem], episodes: Sequence[Episode], step: int
    ) -> UserCodeError:
        """Build the error for a failed function, with the first sample on which it fails in the same way alone."""
        if isinstance(error, TimeIsUp):
            return UserCodeError(f"the reward {spec} took longer than --reward-timeout, {self._caller.timeout:g} s")
        deadline = time.monotonic() + SEARCH_SECONDS
        for problem, episode in zip(problems, episodes):
            if time.monotonic() > deadline:
                break
            alone = self._arguments([problem], [episode], [EpisodeScore()], step)
            again = self._caller.once({spec: self.functions[spec]}, alone)[spec]
            if type(again) is type(error):
                shown = json.dumps({"prompt": alone["prompts"][0], "completion": alone["completions"][0]}, default=str)
                return user_code.raised(f"the reward {spec}", error, f"The sample, of {problem.where}: {shown}\n")
        return user_code.raised(f"the reward {spec}", error, "No sample was found that gives this error by itself.\n")

    def _score(self, problems: Sequence[Problem], episodes: Sequence[Episode], step: int) -> list[EpisodeScore]:
        scores = [EpisodeScore() for _ in episodes]
        for problem, episode, score in zip(problems, episodes, scores):
            text = episode.whole_text(self.tokenizer)
            for spec in BUILT_IN.keys() & self.specs:
                passed = checking.grade(BUILT_IN[spec], text, problem.answers if spec in NEED_ANSWERS else [""])
                score.parts[spec] = math.nan if passed is None else passed
                score.left_out += "grading_timeouts" * (passed is None)
            score.parts[ENVIRONMENT] = math.nan if episode.environment_reward is None else episode.environment_reward
            if "math" in self.specs:
                score.metrics.append(("parse_rate", score.parts["math"] == 1 or checking.is_parsable(text)))
        if episodes and self.functions:
            outcomes = self._caller.call(self.functions, self._arguments(problems, episodes, scores, step))
            for spec, outcome in outcomes.items():
                if isinstance(outcome, BaseException):
                    raise self._failure(spec, outcome, problems, episodes, step)
                for score, value in zip(scores, checked(spec, outcome, len(episodes))):
                    score.parts[spec] = value
        return scores

    def _conversation(self, problem: Problem, episode: Episode) -> Chat:
        chat = chat_of(problem, self._cfg.prompt_column, self._cfg.system_prompt)
        if episode.messages:
            return replace(chat, messages=[*episode.asked, *episode.messages])
        *asked, last = chat.messages
        if last["role"] == "assistant":  # a prefill, which the sample continues
            answer = last["content"] + episode.text(self.tokenizer)
            return replace(chat, messages=[*asked, {"role": "assistant", "content": answer}])
        return replace(
            chat, messages=[*asked, last, {"role": "assistant", "content": episode.whole_text(self.tokenizer)}]
        )

    def _score_on_ranks(self, problems: Sequence[Problem], episodes: Sequence[Episode], step: int) -> None:
        """Score the episodes across ranks. Each takes its share, or the episodes whose environments it holds."""
        world = join()
        mine = list(range(len(episodes))[world.share(len(episodes))])
        if episodes[0].rank is not None:
            mine = [n for n, episode in enumerate(episodes) if episode.rank == world.rank]
        score_mine = partial(self._score, [problems[n] for n in mine], [episodes[n] for n in mine], step)
        for share in world.each(lambda: dict(zip(mine, score_mine()))):
            for n, score in share.items():
                episodes[n].score = score
        for spec, model in self._models.items():
            for episode, value in zip(episodes, model(list(map(self._conversation, problems, episodes)))):
                episode.score.parts[spec] = value
                episode.score.left_out = "too_long_to_score" if math.isnan(value) else episode.score.left_out

    def _record(self, problem: Problem, episode: Episode) -> dict[str, Any]:
        record: dict[str, Any] = {"prompt": episode.asked or problem.prompt, "completion": episode.text(self.tokenizer)}
        record |= {"messages": episode.messages} if episode.messages else {}
        record |= {"row": problem.where, "answer": problem.answer}
        return record | {"cut_off": not episode.finished, "version": episode.version, **episode.score.columns}

    def __call__(self, problems: Sequence[Problem], samples: Sequence[Sample | Episode], step: int = 0) -> Scores:
        """Score each sample against the problem at its index; an Episode only once. Every rank passes and gets all."""
        started = time.monotonic()
        episodes = list(map(_as_episode, problems, samples))
        if new := [n for n, episode in enumerate(episodes) if episode.score is None]:
            self._score_on_ranks([problems[n] for n in new], [episodes[n] for n in new], step)
        self.seconds += time.monotonic() - started

        parts = np.array([[episode.score.parts[spec] for spec in self.specs] for episode in episodes], float)
        left_out = [episode.score.left_out for episode in episodes]
        applies = ~np.isnan(parts) & np.array([[not cause] for cause in left_out])
        total = np.where(applies.any(1), np.nansum(parts * self.weights, axis=1), np.nan)
        records = list(map(self._record, problems, episodes))
        for record, value, row in zip(records, total.tolist(), parts.tolist()):
            record |= {"reward": value, **{f"reward/{name}": part for name, part in zip(self.names, row)}}
        metrics = {"reward": float(np.nanmean(total)) if applies.any() else math.nan}
        for name, part in zip(self.names, parts.T):
            if not np.isnan(part).all():
                metrics[f"reward/{name}"] = float(np.nanmean(part))
        causes = ["grading_timeouts"] * ("math" in self.specs) + ["too_long_to_score"] * bool(self._models)
        metrics |= {cause: left_out.count(cause) for cause in causes}
        logged = defaultdict(list)
        for name, value in (metric for episode in episodes for metric in episode.score.metrics):
            logged[name].append(value)
        return Scores(total, records, metrics | {name: float(np.mean(values)) for name, values in logged.items()})
