"""Text in, tokens out: commands that prepare a recipe's input or read its output, and the readers that recipes use.

docs/api.md explains each name. They load when they are first used, so that the plain commands start quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from data_tools.agent.agent import Agent as Agent
    from data_tools.agent.flags import AgentFlags as AgentFlags
    from data_tools.reading.chat import Encoder as Encoder
    from data_tools.reading.chunks import Chunker as Chunker
    from data_tools.reading.chunks import Shape as Shape
    from data_tools.reading.corpus import PackedData as PackedData
    from data_tools.reading.examples import ChatData as ChatData
    from data_tools.reading.flags import ChatFlags as ChatFlags
    from data_tools.reading.flags import PromptFlags as PromptFlags
    from data_tools.reading.problems import PromptData as PromptData
    from data_tools.reading.puzzles import PuzzleData as PuzzleData
    from data_tools.reading.row import Row as Row
    from data_tools.rewards.functions import Rewards as Rewards
    from data_tools.rewards.sudoku import score_cell as score_cell
    from data_tools.shared.candidates import Candidates as Candidates
    from data_tools.shared.chunk_writer import ChunkWriter as ChunkWriter
    from data_tools.shared.chunk_writer import ChunkWriterFlags as ChunkWriterFlags

_HOMES = {
    "ChatFlags": "reading.flags",
    "PromptFlags": "reading.flags",
    "AgentFlags": "agent.flags",
    "Row": "reading.row",
    "Encoder": "reading.chat",
    "ChatData": "reading.examples",
    "PromptData": "reading.problems",
    "PackedData": "reading.corpus",
    "PuzzleData": "reading.puzzles",
    "Agent": "agent.agent",
    "Rewards": "rewards.functions",
    "Candidates": "shared.candidates",
    "Shape": "reading.chunks",
    "Chunker": "reading.chunks",
    "ChunkWriter": "shared.chunk_writer",
    "ChunkWriterFlags": "shared.chunk_writer",
    "score_cell": "rewards.sudoku",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'data_tools' has no attribute {name!r}")
        return getattr(import_module(f"data_tools.{_HOMES[name]}"), name)
