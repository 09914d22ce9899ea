"""The control's reward: the right rewards, given to the wrong samples. Their mean is still the accuracy."""

import random
from typing import Any

from data_tools.rewards.checking import is_exact


def shuffled(completions: list[list[dict[str, Any]]], answer: list[str], trainer_state: Any) -> list[bool]:
    endings = [messages[-1] for messages in completions]
    rewards = [last["role"] == "assistant" and is_exact(last["content"], right) for last, right in zip(endings, answer)]
    random.Random(trainer_state.global_step).shuffle(rewards)
    return rewards
