"""Playing episodes: the model writes, its calls are run, it sees the results, and so on until it answers."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from common.run.run import Run
from common.sampling.sampler import Sampler
from common.world import join
from data_tools.agent.calls import Reply, with_calls
from data_tools.agent.toolbox import Session, Toolbox, error_result
from data_tools.chat.encoder import Encoder
from data_tools.chat.messages import Message
from data_tools.chat.shapes import Chat
from data_tools.rewards.episode import Episode, Turn
from data_tools.rewards.functions import Rewards
from data_tools.sets.held_out import HeldOut
from data_tools.sets.prompts import Problem, chat_of, columns_of
from onepan.errors import UserCodeError, UserError
from onepan.sampling.options import Job, Request

Key = tuple[int, ...]  # an episode's randomness follows from this alone
Tasks = Sequence[tuple[Problem, Key]]


class Agent:
    """Plays episodes with a sampler. Pass the `toolbox` that was made before the problems' prompts were read."""

    def __init__(self, cfg: Any, encoder: Encoder, sampler: Any = None, toolbox: Toolbox | None = None) -> None:
        self.cfg, self.encoder = cfg, encoder
        self.sampler: Sampler = sampler
        self.toolbox = toolbox or Toolbox(cfg, encoder)
        self.gives_reward = self.toolbox.gives_reward
        self.has_tools = self.toolbox.has_tools
        self._ahead: dict[tuple[Any, ...], Callable[[], list[Episode]]] = {}  # by their keys
        if self.toolbox.schemas:
            self._error_role = self._role_after_text()

    def _role_after_text(self) -> str:
        """Choose the role that reports a malformed call. Some templates show a tool message only after a valid call."""
        roles = ("user", "assistant", "tool")
        messages: list[Message] = [{"role": role, "content": f"onepan {role}"} for role in roles]
        with suppress(UserError):
            if "onepan tool" in self.encoder.renderer.prompt(Chat(messages, self.toolbox.schemas), messages):
                return "tool"
        return "user"

    def _answer_calls(self, reply: Reply, episode: Episode, session: Session) -> Job[None]:
        """Add the turn, and the results of its calls, to the episode's messages."""
        message = with_calls(reply.message, reply.calls, first=episode.calls)
        episode.messages.append(message)
        episode.calls += len(reply.calls)
        if reply.problem:
            episode.calls += 1
            episode.malformed_calls += 1
            episode.messages.append({"role": self._error_role, "content": error_result(reply.problem)})
        for (name, arguments), call in zip(reply.calls, message.get("tool_calls", ())):
            result = yield from session.call(name, arguments)
            episode.messages.append({"role": "tool", "name": name, "tool_call_id": call["id"], "content": result})

    def _converse(self, chat: Chat, prompt: list[int], key: Key, episode: Episode, session: Session) -> Job[None]:
        tokens_left = self.sampler.options.max_new_tokens
        for turn in range(self.cfg.max_turns):
            sample = yield Request(prompt, (*key, turn) if turn else key, tokens_left)
            episode.turns.append(Turn(prompt, sample))
            tokens_left -= len(sample.ids)
            reply = Reply({"role": "assistant", "content": sample.text(self.encoder.tokenizer)}, [])
            if self.toolbox.parser:
                reply = self.toolbox.parser.read(prompt, sample)
            yield from self._answer_calls(reply, episode, session)
            episode.has_answer = not (reply.calls or reply.problem)
            episode.finished = episode.has_answer and sample.finished
            if episode.has_answer or not tokens_left:
                return
            try:
                so_far = replace(chat, messages=chat.messages + episode.messages)
                prompt = self.encoder.next_prompt(so_far, prompt + sample.ids)
            except UserError:  # the template refuses what the model wrote, as Llama's does with two calls in a turn
                episode.malformed_calls += 1
                return
            if self._fills_context(prompt):
                return

    def _fills_context(self, prompt: list[int]) -> bool:
        return len(prompt) >= (self.sampler.context or np.inf)

    def _fitting(self, prompt: list[int], problem: Problem) -> list[int]:
        """Check that the prompt fits: an environment may lengthen it, and a server may have a shorter context."""
        if self._fills_context(prompt):
            raise UserCodeError(f"{problem.where}: the prompt fills the sampler's context of {self.sampler.context:,}")
        return prompt

    def _play(self, problem: Problem, key: Key, episode: Episode) -> Job[Episode]:
        prompt = np.asarray(problem.ids).tolist()
        if not self.has_tools:
            sample = yield Request(self._fitting(prompt, problem), key)
            episode.turns, episode.finished = [Turn(prompt, sample)], sample.finished
            return episode
        chat = chat_of(problem, self.cfg.prompt_column, self.cfg.system_prompt)
        if chat.messages[-1]["role"] == "assistant":
            raise chat.row.error("ends with the start of an answer, which does not go with tools")
        with closing(Session(self.toolbox, episode, problem.where)) as session:
            if self.toolbox.environment:
                episode.rank = join().rank
                (columns,) = columns_of([problem])
                chat.messages[-1]["content"] += yield from session.reset(columns | {"prompt": problem.prompt})
                prompt = self.encoder.prompt(chat)
            episode.asked = chat.messages
            yield from self._converse(chat, self._fitting(prompt, problem), key, episode, session)
            if self.gives_reward:
                episode.environment_reward = yield from session.reward()
        return episode

    def _start(self, tasks: Tasks, greedy: bool = False) -> Callable[[], list[Episode]]:
        own = [Episode(self.sampler.version) for _ in tasks]
        wait = self.sampler.start([self._play(*task, episode) for task, episode in zip(tasks, own)], greedy)
        # What comes back from the ranks is a copy, without its environment.
        return lambda: [mine if mine.turns else copy for mine, copy in zip(own, wait())]

    def play(self, tasks: Tasks, then: Sequence[Tasks] = (), greedy: bool = False) -> list[Episode]:
        """Play an episode for each (problem, key). Every rank passes all the tasks, and gets all the episodes.

        `then` holds the tasks of later calls. A server starts on them early, with the weights as they are now.
        """
        wait = self._ahead.pop(tuple(key for _, key in tasks), None) or self._start(tasks, greedy)
        episodes = wait()
        for later in then:
            if (keys := tuple(key for _, key in later)) not in self._ahead:
                self._ahead[keys] = self._start(later)
        return episodes

    def metrics(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Return the sampling and tool-use metrics, averaged over the episodes."""
        counts = {}
        if self.has_tools:
            counts["turns"] = [len(episode.turns) for episode in episodes]
            counts["tool_calls"] = [episode.calls for episode in episodes]
            counts["malformed_calls"] = [episode.malformed_calls for episode in episodes]
            counts["failed_calls"] = [episode.failed_calls for episode in episodes]
        if self.cfg.sampler_url:
            counts["staleness"] = [self.sampler.version - episode.version for episode in episodes]
        return self.sampler.metrics(episodes) | {name: float(np.mean(values)) for name, values in counts.items()}

    def evaluate(self, held_out: HeldOut[Problem], rewards: Rewards, run: Run, k: int = 0) -> dict[str, float]:
        """Return the metrics of one greedy episode per problem, and as avg@k the mean reward of `k` sampled ones."""
        if not held_out:
            return {}
        problems = list(held_out)
        episodes = self.play([(problem, (self.cfg.seed, 0, n)) for n, problem in enumerate(problems)], greedy=True)
        if k:
            episodes += self.play([(p, (self.cfg.seed, 0, n, j)) for j in range(k) for n, p in enumerate(problems)])

        def metrics_of(numbers: Sequence[int]) -> dict[str, float]:
            some, greedy = [problems[n] for n in numbers], [episodes[n] for n in numbers]
            found = rewards(some, greedy, run.step).metrics
            found = {"loss": -found["reward"], **found, **self.metrics(greedy)}
            found.pop("staleness", None)
            if sampled := [episodes[j * len(problems) + n] for j in range(1, k + 1) for n in numbers]:
                found[f"avg@{k}"] = rewards(some * k, sampled, run.step).metrics["reward"]
            return found

        # An episode is scored once, in its source's call, so what a reward logs there is about that source.
        found = HeldOut(range(len(problems)), held_out.sources).by_source(metrics_of)
        records = rewards(problems * (k + 1), episodes).records
        run.log_samples([record | {"greedy": n < len(problems)} for n, record in enumerate(records)], held_out=True)
        return found
