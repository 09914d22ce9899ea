"""All that happened after one prompt. Without tools, that is a single turn."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from data_tools.chat import reasoning
from data_tools.chat.messages import Message
from onepan.sampling.options import Sample


class Turn(NamedTuple):
    prompt: list[int]  # all that the model saw
    sample: Sample


@dataclass(eq=False)
class Episode:
    """One rollout. It can replace a Sample: `ids`, `logp` and `entropy` cover what the model wrote in all turns."""

    version: int = 0  # the updates that the weights had had when it began
    turns: list[Turn] = field(default_factory=list)
    finished: bool = False  # False: it reached a limit on tokens or turns
    asked: list[Message] = field(default_factory=list)  # with tools: the prompt, with the environment's text
    messages: list[Message] = field(default_factory=list)  # with tools: the model's turns, and the results
    has_answer: bool = True  # False: its last turn calls a tool
    calls: int = 0
    malformed_calls: int = 0  # that could not be read, or name no tool
    failed_calls: int = 0  # whose tool raised or ran out of time
    environment: Any = None  # only on the rank that made it
    rank: int | None = None  # that one
    environment_reward: float | None = None
    score: Any = None  # from Rewards, which scores an episode once

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"environment": None}

    @property
    def ids(self) -> list[int]:
        return [token for turn in self.turns for token in turn.sample.ids]

    @property
    def logp(self) -> list[float]:
        return [logp for turn in self.turns for logp in turn.sample.logp]

    @property
    def entropy(self) -> float:
        return sum(turn.sample.entropy for turn in self.turns)

    @property
    def pairs(self) -> list[tuple[list[int], list[int]]]:
        """Each turn's prompt and sampled ids, for `Example.of_turns`."""
        return [(turn.prompt, turn.sample.ids) for turn in self.turns]

    def text(self, tokenizer: PreTrainedTokenizerBase) -> str:
        """Return the answer: the last turn's text, or "" if that turn calls a tool."""
        return self.turns[-1].sample.text(tokenizer) if self.has_answer else ""

    def whole_text(self, tokenizer: PreTrainedTokenizerBase) -> str:
        """Return the answer, after any reasoning marker that its prompt has opened."""
        return reasoning.opening(tokenizer, self.turns[-1].prompt) + self.text(tokenizer)
