"""The flags of recipes that read chats, and of those that read prompts."""

from dataclasses import dataclass

from common.flags import Bounded, Flags, flag


@dataclass(kw_only=True)
class TemplateFlags(Bounded):
    """The chat template and images."""

    chat_template_kwargs: str | None = None
    """A JSON object for the chat template, such as '{"enable_thinking": false}'. A row's own column overrides it."""
    special_tokens: bool = False
    """Read markers such as <|im_end|> in a message as those tokens, not as ordinary characters."""
    max_image_size: int | None = flag(None, at_least=32)
    """Scale an image to at most this many pixels a side, or for Qwen to that area. By default the processor's own."""


@dataclass(kw_only=True)
class ChatFlags(TemplateFlags, Flags):
    """Reading chats."""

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
    """The column with the prompt, or several with commas between, which are joined."""
    completion_column: str | None = None
    """The column with the answer, if its name is not a usual one."""
    cache_examples: bool = flag(False, may_change=True)
    """Cache what the recipe's own function makes of a row. It must depend only on the row, the code and the flags."""

    def source_weights(self) -> list[float]:
        return self.weights


@dataclass(kw_only=True)
class PromptFlags(TemplateFlags, Flags):
    """Reading prompts."""

    eval_rows: int = flag(100, at_least=0)
    """Evaluate on a sample of this many prompts of each source (0: hold nothing out, and use all of --eval-data)."""
    prompt_column: str | None = None
    """The column with the prompt; by default messages, problem, prompt, question or instruction."""
    system_prompt: str | None = None
    """The system message for rows that have none."""
    chat_template: str | None = None
    """chatml, plain, none, a Jinja file, or a model to borrow the template from."""
    max_prompt_length: int | None = flag(None, at_least=1)
    """Longer prompts are dropped. By default, those that fill the context."""
    max_new_tokens: int = flag(256, at_least=1)
    """The most tokens in a sample."""

    def longest_sample(self) -> int:
        return self.max_new_tokens
