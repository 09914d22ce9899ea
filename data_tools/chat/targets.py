"""Which tokens of a chat are trained.

A turn is trained after exactly the ids that the model gets at inference. Its targets are what the template adds for
it, up to the end-of-turn token. No mask comes from comparing ids or searching for the answer.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from data_tools.chat.messages import Message, own_text
from data_tools.chat.reasoning import THINK
from data_tools.chat.shapes import Chat
from data_tools.chat.templates import Renderer, ahead_of
from data_tools.chat.tokenizing import Tokens
from onepan.tree.example import Branch, branch

_MANY_TURNS = 4  # from here on it pays to find out whether the template leaves earlier turns as they were
MOST_TOKENS = 2**22  # in all the branches of one chat
_WORDS = 200  # from each end of a piece


class Dropped(Exception):
    """A chat cannot be trained on. The message gives the reason."""


def _is_trained(message: Message) -> bool:
    says_something = own_text(message).strip() or "tool_calls" in message or "reasoning_content" in message
    return message["role"] == "assistant" and message.get("loss", True) and bool(says_something)


def answers_of(chat: Chat) -> list[int]:
    """Return the positions of the messages that are targets."""
    first = max(chat.first_trained, 0 if chat.text else 1)
    answers = [index for index in range(first, len(chat.messages)) if _is_trained(chat.messages[index])]
    if not answers:
        raise Dropped("no answer")
    if not chat.text and not any(message["content"].strip() for message in chat.messages[: answers[-1]]):
        raise Dropped("empty prompt")
    if any(message["content"].strip() for message in chat.messages[answers[-1] + 1 :]):
        chat.row.note("with messages after the last trained answer, which are left out")
    return answers


@dataclass
class Targets:
    renderer: Renderer
    tokens: Tokens
    end_of_turn: str
    max_length: int

    def branches(self, chat: Chat, answers: list[int]) -> list[Branch]:
        """Encode the chat as one branch, and start a new one wherever the template rewrites history."""
        if len(answers) >= _MANY_TURNS and (whole := self.in_one_pass(chat, answers)):
            return [whole]
        return self.turn_by_turn(chat, answers)

    def _turn(self, chat: Chat, messages: list[Message]) -> tuple[str, str]:
        """Render the prompt for the last of these messages, and its answer up to the end-of-turn token."""
        prompt, answer = self.renderer.turn(chat, messages)
        if self.end_of_turn in answer:
            return prompt, answer[: answer.rindex(self.end_of_turn)] + self.end_of_turn
        if "tool_calls" in messages[-1] and answer.endswith(self.tokens.special):  # a call may end in its own way
            return prompt, answer
        return prompt, answer + self.end_of_turn

    def _check(self, chat: Chat, message: Message, answer: str) -> None:
        if "tool_calls" in message and not shows_calls(message, answer):
            raise chat.row.error("has tool calls, which this chat template leaves out; try --chat-template chatml")
        reasoning, content = self.renderer.split_reasoning(message | {"content": own_text(message)})
        if not shows(content.lstrip().removeprefix(THINK.opener), answer):  # the prompt may have the opener
            if "tool_calls" not in message:
                raise Dropped("the chat template leaves out the answer")
            note_lost(chat, "the text beside a tool call")
        check_reasoning(chat, reasoning, ahead_of(content, answer))
        check_name(chat, message, answer)

    def turn_by_turn(self, chat: Chat, answers: list[int]) -> list[Branch]:
        branches: list[Branch] = []
        for index in answers:
            prompt, answer = self._turn(chat, chat.messages[: index + 1])
            self._check(chat, chat.messages[index], answer)
            prompt_ids = self.tokens.after("", prompt, self.max_length)
            new = branch(prompt_ids + self.tokens.after(prompt, answer, self.max_length), len(prompt_ids))
            n_before = len(branches[-1].ids) if branches else 0
            if 0 < n_before <= len(prompt_ids) and np.array_equal(branches[-1].ids, new.ids[:n_before]):
                new.is_target[:n_before] = branches.pop().is_target
            branches.append(new)
            if sum(len(one.ids) for one in branches) > MOST_TOKENS:
                problem = f"comes to over {MOST_TOKENS:,} tokens, since its template rewrites the history at each turn"
                raise chat.row.error(f"{problem}; split the chat, or lower --max-length")
            if len(prompt_ids) >= self.max_length:
                break
        check_prompt(chat, chat.messages[:index], prompt, self.renderer)
        return branches

    def in_one_pass(self, chat: Chat, answers: list[int]) -> Branch | None:
        """Do what `turn_by_turn` does in linear time, or return None if the template rewrites history.

        Each turn is rendered after only the chat's opening and the answer before it. The pieces must then add up to
        the last turn's real prompt, as text and as ids.
        """
        opening = chat.messages[: answers[0]]
        texts = list(self._turn(chat, chat.messages[: answers[0] + 1]))  # prompts and answers in turn
        for previous, index in itertools.pairwise(answers):
            prompt, answer = self._turn(chat, opening + chat.messages[previous : index + 1])
            known = texts[0] + texts[-1]
            if not prompt.startswith(known):
                return None
            texts += [prompt[len(known) :], answer]
        prompt, answer = self._turn(chat, chat.messages[: answers[-1] + 1])
        if "".join(texts[:-1]) != prompt or texts[-1] != answer:
            return None
        ids: list[int] = []
        is_target: list[bool] = []
        for number, (before, text) in enumerate(itertools.pairwise(["", *texts])):
            ids += self.tokens.after(before, text, self.max_length)
            is_target += [number % 2 == 1] * (len(ids) - len(is_target))
            if len(ids) > self.max_length:
                break
        prompt_ids = self.tokens.after("", prompt, self.max_length)[: self.max_length]
        if ids[: len(prompt_ids)] != prompt_ids:
            return None
        for index, answer in zip(answers, texts[1::2]):
            self._check(chat, chat.messages[index], answer)
        check_prompt(chat, chat.messages[: answers[-1]], prompt, self.renderer)
        return Branch(np.array(ids, np.int64), np.array(is_target))


def shows(piece: str, text: str) -> bool:
    """Return whether the text has the piece's words. That is enough, since a template may trim it or quote it."""
    if piece.strip() in text:
        return True
    words = re.findall(r"\w+", piece)
    return all(word in text for word in {*words[:_WORDS], *words[-_WORDS:]})


def _leaves(value: Any) -> Iterator[str]:
    """Yield a JSON value's keys and scalars, except true, false and null, which templates spell differently."""
    if isinstance(value, dict):
        yield from _leaves([*value, *value.values()])
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(inner)
    elif not isinstance(value, bool | None):
        yield str(value)


def shows_calls(message: Message, text: str) -> bool:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    names = Counter(function["name"] for function in functions)
    has_names = all(text.count(name) >= count for name, count in names.items())
    return has_names and all(shows(leaf, text) for leaf in _leaves([function["arguments"] for function in functions]))


def note_lost(chat: Chat, piece: str) -> None:
    chat.row.note(f"in which the chat template leaves out {piece}")


def check_reasoning(chat: Chat, reasoning: str, text: str) -> None:
    if not shows(reasoning, text):
        note_lost(chat, "the reasoning, which is lost")


def check_name(chat: Chat, message: Message, text: str) -> None:
    if "name" in message and message["role"] != "tool" and not shows(str(message["name"]), text):
        note_lost(chat, "a speaker's name")


def check_prompt(chat: Chat, messages: list[Message], prompt: str, renderer: Renderer) -> None:
    """Note what the template leaves out of the prompt, except earlier reasoning, which it drops at inference too."""
    texts = [renderer.split_reasoning(m)[1] if m["role"] == "assistant" else m["content"] for m in messages]
    said = "\n".join(texts)
    for message, text in zip(messages, texts):
        # A short result or instruction may well be quoted in another turn, so each place must show.
        is_missed = message["role"] in ("system", "tool") and 0 < prompt.count(text.strip()) < said.count(text.strip())
        if text.strip() and (is_missed or not shows(text, prompt)):
            speaker = "an earlier answer" if message["role"] == "assistant" else f"a {message['role']} message"
            note_lost(chat, f"the text of {speaker}")
        if "tool_calls" in message and not shows_calls(message, prompt):
            note_lost(chat, "an earlier tool call")
        check_name(chat, message, prompt)
    functions = [tool.get("function", tool) for tool in chat.tools or () if isinstance(tool, dict)]
    if not all(shows(str(function.get(key, "")), prompt) for function in functions for key in ("name", "description")):
        note_lost(chat, "the list of tools")
    for name in renderer.options | chat.options:
        if name not in renderer.template:
            note_lost(chat, f"the option {name[:40]!r}")
