"""The model that the vLLM tests expect on a server, and a server that replays what a real one has answered.

PYTHONPATH=tests python -m helpers.vllm FOLDER
"""

import sys

from helpers import tiny


def write_model(folder):
    """vLLM's kernels need wider heads than the other tiny models have."""
    return tiny.save(folder, sharp=1.0, hidden_size=128, num_attention_heads=2, num_key_value_heads=1)


if __name__ == "__main__":
    write_model(sys.argv[1])
