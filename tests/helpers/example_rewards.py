"""Reward functions as they are written for TRL."""

import asyncio
import math


def varied(completion_ids, **kwargs):
    return [ids[0] % 3 for ids in completion_ids]


def low_ids(completion_ids, **kwargs):
    return [sum(n < 100 for n in ids) / len(ids) for ids in completion_ids]


def constant(completions, **kwargs):
    return [0.7] * len(completions)


def by_prompt(prompts, completion_ids, **kwargs):
    """Ties every group but those of the first two prompts."""
    return [ids[0] % 3 if prompt[4] in "01" else 0.7 for prompt, ids in zip(prompts, completion_ids)]


async def everything(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, Level, **kwargs):
    await asyncio.sleep(0)
    for prompt, completion in zip(prompts, completions):
        assert isinstance(completion, str) if isinstance(prompt, str) else completion[0]["role"] == "assistant"
    log_metric("seen_step", trainer_state.global_step)
    log_extra("level", Level)
    return [None if level == "skip" else float(ids[0]) for level, ids in zip(Level, completion_ids)]


def raises(prompts, **kwargs):
    return [1 / (prompt != "Say 3:") for prompt in prompts]


def nan(completions, **kwargs):
    return [math.nan] * len(completions)


def short(completions, **kwargs):
    return [1.0]


def never(completions, **kwargs):
    return [None] * len(completions)


def not_at_step_1(completion_ids, trainer_state, **kwargs):
    return never(completion_ids) if trainer_state.global_step == 1 else varied(completion_ids)
