"""What the tools that only sample have in common: their flags, and a loaded model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from common import Engine, Model, Source
from common.console import progress
from common.flags import EngineFlags, ModelFlags, flag
from common.sampling.local import Sample
from common.sampling.options import Options
from common.sampling.sampler import sample_on_ranks
from common.world import join
from data_tools.reading import chat, prompts, thoughts
from data_tools.reading.flags import TemplateFlags
from data_tools.rewards import checking
from data_tools.rewards.functions import passes


@dataclass(kw_only=True)
class SamplingFlags(TemplateFlags):
    max_new_tokens: int = 512
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    sample_batch: int = 128
    """Samples decoded together on a rank."""
    sample_sharded: bool = False
    """Under torchrun, spread the weights over the ranks: slower, for a model too large for one device."""
    seed: int = flag(0, at_least=0)
    prompt_column: str | None = None
    system_prompt: str | None = None
    """For prompts that have none."""
    limit: int = flag(0, at_least=0)
    """Read only this many prompts (0: all)."""
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    quantize: Literal["nf4"] | None = None
    """Hold the linear layers in 4 bits. Needs bitsandbytes."""
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.options(())

    def options(self, stop: Sequence[int]) -> Options:
        names = ("max_new_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "sample_batch")
        return Options(stop=stop, **{name: getattr(self, name) for name in names})


class Sampler:
    """A model or an adapter. Its weights load when it first samples."""

    def __init__(self, name: str, cfg: SamplingFlags) -> None:
        self.cfg, self.world = cfg, join()
        self.source = Source(name, cfg.trust_remote_code)
        self.tokenizer = self.source.tokenizer
        self.encoder = chat.Encoder(self.tokenizer, self.source.context)
        self.encoder.follow(cfg)
        self._engine: Engine | None = None

    def read(self, specs: Sequence[str], template: bool = True) -> list[prompts.Problem]:
        cfg, longest = self.cfg, self.source.context and self.source.context - 1
        return prompts.read(specs, self.encoder, longest, cfg.prompt_column, cfg.system_prompt, cfg.limit, template)

    def sample(self, ids: Sequence[Any], count: int = 1, key: int = 0, first: int = 0, **changes: Any) -> list[Sample]:
        """`count` samples of the first prompt, then of the second, and so on."""
        if self._engine is None:
            model = Model.frozen(self.source, ModelFlags(dtype=self.cfg.dtype, quantize=self.cfg.quantize))
            self._engine = Engine(
                model, EngineFlags(engine="fsdp" if self.cfg.sample_sharded else "ddp", dtype=self.cfg.dtype)
            )
        options = replace(self.cfg.options(self.encoder.stop_ids(self.source.generation_config)), **changes)
        keys = [(self.cfg.seed, key, first + n, k) for n in range(len(ids)) for k in range(count)]
        repeated = [prompt for prompt in ids for _ in range(count)]
        return sample_on_ranks(self._engine, repeated, options, keys, self.cfg.sample_sharded)

    def graded(
        self, problems: Sequence[prompts.Problem], k: int, check: Callable[[str, str], bool]
    ) -> list[dict[str, Any]]:
        """A record for each of the k samples of each problem."""

        def grade(problem: prompts.Problem, sample: Sample) -> dict[str, Any]:
            text = sample.text(self.tokenizer)
            whole = thoughts.opening(self.tokenizer, problem.ids) + text
            marks = {"right": passes(check, whole, problem), "parsable": checking.is_parsable(whole)}
            return {
                "prompt": problem.prompt,
                "completion": text,
                "answer": problem.answer,
                **marks,
                "cut_off": not sample.finished,
            }

        records: list[dict[str, Any]] = []
        stride = max(1, self.cfg.sample_batch // k) * self.world.size
        with progress(total=len(problems), unit=" prompts", delay=1, leave=False) as bar:
            for start in range(0, len(problems), stride):
                some = problems[start : start + stride]
                samples = self.sample([problem.ids for problem in some], k, first=start)
                mine = [grade(some[n // k], samples[n]) for n in range(len(samples))[self.world.share(len(samples))]]
                records += [record for part in self.world.gather(mine) for record in part]
                bar.update(len(some))
        return records
