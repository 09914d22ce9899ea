"""The flags of the commands that only sample. Importing them loads no torch."""

from dataclasses import dataclass
from typing import Literal

from common.flags import SamplerFlags, flag
from data_tools.chat.flags import TemplateFlags


@dataclass(kw_only=True)
class SamplingFlags(SamplerFlags, TemplateFlags):
    """Generating."""

    max_new_tokens: int = flag(512, at_least=1)
    """The most tokens in an answer."""
    temperature: float = flag(0.0, at_least=0)
    """The sampling temperature; 0 is greedy."""
    top_k: int = flag(0, at_least=0)
    """Draw from this many of the likeliest tokens (0: all)."""
    top_p: float = flag(1.0, above=0, at_most=1)
    """Draw from the likeliest tokens that together have this probability."""
    repetition_penalty: float = flag(1.0, above=0)
    """Above 1, tokens that have occurred become less likely."""
    sample_sharded: bool = False
    """Under torchrun, spread the weights over the ranks: slower, for a model too large for one device."""
    seed: int = flag(0, at_least=0)
    """Seeds the samples."""
    prompt_column: str | None = None
    """The column with the prompt, if its name is not a usual one."""
    system_prompt: str | None = None
    """The system message for prompts that have none."""
    limit: int = flag(0, at_least=0)
    """Read only this many prompts (0: all)."""
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Precision of the arithmetic; auto is fp32 on CPU and bf16 on GPU."""
    quantize: Literal["nf4"] | None = None
    """Hold the linear layers in 4 bits. Needs bitsandbytes."""
    trust_remote_code: bool = False
    """Let the repository run its own Python code."""

    def shards_weights(self) -> bool:
        return self.sample_sharded

    def memory_advice(self) -> list[str]:
        return [*super().memory_advice(), "spread the model over several GPUs with torchrun and --sample-sharded"]
