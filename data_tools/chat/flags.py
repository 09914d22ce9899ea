"""The flags of recipes that read chats, and of those that read prompts."""

from dataclasses import dataclass

from common.flags import Bounded, Flags, flag


@dataclass(kw_only=True)
class TemplateFlags(Bounded):
    chat_template_kwargs: str | None = None
    """A JSON object for the chat template, such as '{"enable_thinking": false}'. A row's own column overrides it."""
    special_tokens: bool = False
    """Read markers such as <|im_end|> in a message as those tokens, not as ordinary characters."""
    max_image_size: int | None = flag(None, at_least=32)
    """Scale a picture to at most this many pixels a side, or for Qwen to that area. By default the processor's own."""


@dataclass(kw_only=True)
class ChatFlags(TemplateFlags, Flags):
    weights: list[float] = flag([])
    """Each --data source's share of the examples. By default, in proportion to size."""
    eval_rows: int = flag(200, at_least=0)
    """Evaluate on a sample of this many rows of each source (0: hold nothing out, and use all of --eval-data)."""
    max_length: int | None = flag(None, at_least=2)
    """Tokens in a conversation; the model's context by default. An answer that does not fit whole is dropped."""
    chat_template: str | None = None
    """chatml, plain, none, a Jinja file, or a model to borrow the template from."""
    last_turn_only: bool = False
    """Train only the last answer of a chat."""
    prompt_column: str | None = None
    """One column, or several with commas between, which are joined."""
    completion_column: str | None = None
    cache_examples: bool = flag(False, may_change=True)
    """Cache what the recipe's own function makes of a row. It must depend only on the row, the code and the flags."""

    def source_weights(self) -> list[float]:
        return self.weights


@dataclass(kw_only=True)
class PromptFlags(TemplateFlags, Flags):
    eval_rows: int = flag(100, at_least=0)
    """Evaluate on a sample of this many prompts of each source (0: hold nothing out, and use all of --eval-data)."""
    prompt_column: str | None = None
    """By default messages, problem, prompt, question or instruction."""
    system_prompt: str | None = None
    """For rows that have none."""
    chat_template: str | None = None
    """chatml, plain, none, a Jinja file, or a model to borrow the template from."""
    max_prompt_length: int | None = flag(None, at_least=1)
    """Longer prompts are dropped. By default, those that fill the context."""
    max_new_tokens: int = flag(256, at_least=1)

    def longest_sample(self) -> int:
        return self.max_new_tokens
