"""A row's pictures: from its cells to places in its messages, and from there to tokens."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from common.flags import EngineFlags, SamplerFlags
from common.models.source import Source
from data_tools.chat.messages import Message
from data_tools.chat.shapes import Chat
from data_tools.rows import cells
from data_tools.rows.cells import PICTURE, PICTURE_COLUMNS, path_in, pictures_of
from data_tools.rows.row import Row, is_blank, key
from onepan.errors import UserError, require
from onepan.images.album import Album, File, content_of, decoded
from onepan.images.processor import Processor
from onepan.tree.example import FIRST_PICTURE

PLACE = "\ufdd2"  # of a picture in a message's content. No text has this character.


def file_of(cell: Any, row: Row) -> File:
    """Return a picture's content or its absolute path. `datasets` stores a picture as an object with either."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path") or cell.get("url")
    if isinstance(cell, bytes):
        return cell
    require(isinstance(cell, str), "it is neither a path nor a file's bytes")
    require(not re.match(r"data:|\w+://", cell), "onepan reads no URL; save it as a file, and give its path")
    return path_in(row, cell)


def converted(row: Row, convert: Callable[[bytes], Any] | None = None) -> dict[str, Any]:
    """Return the row's column of pictures, with each file's content converted: by default to an image, as in TRL."""
    images = [(convert or decoded)(content_of(file_of(cell, row))) for cell in pictures_of(row)]
    columns = {"images": images, "image": images[0]}
    return {name: columns[key(name)] for name in row.original if key(name) in columns}


def _of(messages: Sequence[Message]) -> list[int]:
    return [picture for message in messages for picture in message.get("images", ())]


class Pictures:
    """Reads pictures for one model. The run's first leaves its processor in `cfg`, for the models that load later."""

    def __init__(self, source: Source, cfg: Any, max_size: int | None) -> None:
        is_remote = isinstance(cfg, SamplerFlags) and cfg.sampler_url
        require(not is_remote, "--sampler-url takes no pictures; leave it out, and the ranks sample themselves")
        is_split = isinstance(cfg, EngineFlags) and cfg.context_parallel > 1
        require(not is_split, "--context-parallel takes no pictures")
        self.album = cfg.picture_processor.album if cfg.picture_processor else Album()
        self.processor = source.processor = Processor(source, self.album, max_size)
        cfg.picture_processor = cfg.picture_processor or self.processor

    def _checked(self, chat: Chat) -> Iterator[int]:
        """Yield the ids of the chat's pictures. Each is decoded now, so that a broken one ends no run midway."""
        for number, cell in enumerate(chat.pictures, 1):
            file = cell
            try:
                picture = self.album.add(file := file_of(cell, chat.row))
                self.processor.expansion(picture)
            except UserError as error:
                name = file[:200] if isinstance(file, str) else number
                raise chat.row.error(f"cannot read the picture {name}: {error}") from None
            yield picture

    @staticmethod
    def require_none(row: Row) -> None:
        """Refuse text that names no file. In data that has pictures, it is a missing one."""
        for name in PICTURE_COLUMNS:
            if not is_blank(cell := cells.decoded(row.peek(name))):
                raise row.error(f"cannot read the picture {cell!s:.200}: no such file")

    def attached(self, chat: Chat) -> Chat:
        """Give each picture to its message. Where the row marks no places, they all open the first user's message."""
        messages = [dict(message) for message in chat.messages]
        asked = [message for message in messages if message["role"] == "user"]
        places = sum(message["content"].count(PICTURE) for message in asked)
        if not asked:
            raise chat.row.error("has a picture, but no user's message for it; give a prompt and its answer")
        if places not in (0, len(chat.pictures)):
            raise chat.row.error(f"has {len(chat.pictures)} pictures, but its user's messages have places for {places}")
        if not places:
            asked[0]["content"] = PICTURE * len(chat.pictures) + asked[0]["content"]
        pictures = self._checked(chat)
        for message in asked:
            if count := message["content"].count(PICTURE):
                message["images"] = [next(pictures) for _ in range(count)]
                message["content"] = message["content"].replace(PLACE, "").replace(PICTURE, PLACE)
        return replace(chat, messages=messages)

    @staticmethod
    def parts(content: str) -> list[dict[str, str]]:
        """Split a message's content into the parts that a chat template takes."""
        pieces = filter(None, re.split(f"({PLACE})", content))
        return [{"type": "image"} if piece == PLACE else {"type": "text", "text": piece} for piece in pieces]

    def expanded(self, chat: Chat, messages: Sequence[Message], text: str) -> str:
        """Replace each placeholder in these messages' rendered text, as the processor would."""
        if not (pictures := _of(messages)):
            return text
        first, *later = text.split(self.processor.placeholder)
        if len(later) != len(pictures):
            raise chat.row.error(f"has {len(pictures)} pictures, but the chat template shows {len(later)}")
        return first + "".join(self.processor.expansion(one).text + after for one, after in zip(pictures, later))

    def marked(self, chat: Chat, ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """Give the picture tokens their pictures' ids. The ids may end before the chat does."""
        ids, pictures = np.array(ids, np.int64), _of(chat.messages)
        marks = np.repeat(pictures, [self.processor.expansion(picture).tokens for picture in pictures])
        at = np.flatnonzero(ids == self.processor.token)
        if len(at) > len(marks):
            raise chat.row.error("has the model's picture token in its text")
        ids[at] = marks[: len(at)]
        return ids

    def unmarked(self, ids: Sequence[int]) -> list[int]:
        return [self.processor.token if token >= FIRST_PICTURE else token for token in ids]

    def shown(self, ids: Sequence[int]) -> str:
        """Decode the ids, with a count in place of each run of picture tokens."""
        decode = self.processor.source.tokenizer.decode
        runs = [(is_picture, list(run)) for is_picture, run in groupby(ids, FIRST_PICTURE.__le__)]
        return "".join(f"({len(run)} picture tokens)" if is_picture else str(decode(run)) for is_picture, run in runs)
