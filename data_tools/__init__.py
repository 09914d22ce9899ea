"""Text in, tokens out: commands that prepare a recipe's input or read its output, and the readers that recipes use.

docs/api.md explains each name.
"""

from typing import TYPE_CHECKING

from onepan.lazy_imports import public_names

if TYPE_CHECKING:
    from data_tools.agent.agent import Agent as Agent
    from data_tools.agent.flags import AgentFlags as AgentFlags
    from data_tools.agent.toolbox import Toolbox as Toolbox
    from data_tools.chat.encoder import Encoder as Encoder
    from data_tools.chat.flags import ChatFlags as ChatFlags
    from data_tools.chat.flags import PromptFlags as PromptFlags
    from data_tools.chat.flags import TemplateFlags as TemplateFlags
    from data_tools.puzzles.puzzle_files import Puzzle as Puzzle
    from data_tools.puzzles.puzzle_files import PuzzleData as PuzzleData
    from data_tools.rewards.functions import Rewards as Rewards
    from data_tools.rows.row import Row as Row
    from data_tools.sets.examples import ChatData as ChatData
    from data_tools.sets.packed import PackedData as PackedData
    from data_tools.sets.problems import PromptData as PromptData
else:  # a type checker would accept any name from a __getattr__
    __all__, __getattr__ = public_names(__file__)
