"""What is asked of a sampler, and what it answers."""

from collections.abc import Generator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from transformers import PreTrainedTokenizerBase

T = TypeVar("T")


class Request(NamedTuple):
    prompt: list[int]
    key: Sequence[int]  # the sample's randomness follows from this alone
    max_new_tokens: int | None = None  # fewer than the sampler's own limit


class Sample(NamedTuple):
    ids: list[int]  # with the stop token, if one came
    logp: list[float]  # of each id, under the policy
    finished: bool  # False: cut off at the limit
    entropy: float = 0.0  # of the policy, summed over the ids; only `with_entropy`

    def text(self, tokenizer: PreTrainedTokenizerBase) -> str:
        """What the model wrote, special tokens included, but for the stop token, BOS, EOS and padding."""
        written = self.ids[:-1] if self.finished else self.ids
        silent = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
        return str(tokenizer.decode([token for token in written if token not in silent]))


class EndedByString(Sample):
    """Its last token completes a stop string, and so belongs to the text."""

    def text(self, tokenizer: PreTrainedTokenizerBase) -> str:
        return Sample(self.ids, self.logp, finished=False).text(tokenizer)


# Work of several turns. It yields a Request and gets its Sample, or yields a Future and gets that back once it is done.
# Other jobs go on meanwhile.
Job = Generator[Request | Future[Any], Any, T]


def ask_once(request: Request) -> Job[Sample]:
    return (yield request)
