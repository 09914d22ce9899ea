"""The flags for tools, environments and rewards."""

from dataclasses import dataclass

from common.flags import Bounded, flag


@dataclass(kw_only=True)
class AgentFlags(Bounded):
    """Rewards, tools and environments."""

    reward: list[str] = flag([], may_change=True)  # a resume compares the names, so a function may be fixed
    """math, exact, format, FILE.py:FUNCTION with TRL's signature, or a reward model's folder; several are summed."""
    reward_weights: list[float] = flag([])
    """A weight for each --reward; 1 each by default."""
    reward_timeout: float = flag(0.0, at_least=0, may_change=True)
    """Seconds that one call of a reward function may take (0: any)."""
    reward_retries: int = flag(2, at_least=0, may_change=True)
    """Call a reward function again, up to this many times, if it raises or runs out of time."""
    tools: list[str] = flag([], may_change=True)  # a resume compares the prompts, which have their schemas
    """calculator, or FILE.py:FUNCTION with type hints and a Google docstring, as TRL takes them."""
    environment: str | None = flag(None, may_change=True)
    """guess, or FILE.py:CLASS as TRL's environment_factory: an object for each episode, whose methods are tools."""
    max_turns: int = flag(10, at_least=1)
    """The model's turns in an episode. --max-new-tokens limits what it writes in all of them together."""
    tool_timeout: float = flag(60.0, above=0, may_change=True)
    """Seconds after which the model is told that a tool has not answered."""
    max_result_length: int = flag(8000, at_least=1)
    """Characters of a tool's result that the model sees."""
