"""A model's own processor: the tokens that stand for a picture, and the inputs of its tower."""

import copy
import inspect
import io
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image
from torch import Tensor
from transformers import PROCESSOR_MAPPING, AutoImageProcessor

from onepan.errors import UserError, first_line, require
from onepan.images.album import Album
from onepan.weights.loading import ships_with_tower
from onepan.weights.source import Source, processor_files, processor_place

MOST_SIZES = 2**12  # whose expansions are kept
PROBE_SIZE = 128  # the bound on the picture of the start-up check
TYPE_IDS = ("token_type_ids", "mm_token_type_ids")  # the names under which a model asks which tokens are a picture's
_WITHOUT_ARITHMETIC = {"do_rescale": False, "do_normalize": False, "resample": Image.Resampling.NEAREST}


class Expansion(NamedTuple):
    """What the processor puts in place of a template's placeholder."""

    text: str
    ids: np.ndarray
    tokens: int  # how many of the ids take the tower's features
    grid: Tensor | None  # the patches in time, height and width, for M-RoPE


def _load(source: Source) -> Any:
    """Load the processor without its parts for video and sound, which need further packages."""
    with source.loading("processor") as options:
        whole, (name, hub) = PROCESSOR_MAPPING[type(source.config)], processor_place(source)
        stored, _ = whole.get_processor_dict(name, **options | hub)
        given = {key: value for key, value in stored.items() if key in inspect.signature(whole).parameters}
        given |= dict.fromkeys(whole.get_attributes())
        given["image_processor"] = AutoImageProcessor.from_pretrained(name, **options | hub)
        given["tokenizer"] = copy.deepcopy(source.tokenizer)  # a processor adds tokens to its own
        return type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})(**given)


class Processor:
    """Prepares the album's pictures for one model. `max_size` bounds a picture's longer side, in pixels."""

    def __init__(self, source: Source, album: Album, max_size: int | None = None) -> None:
        require(ships_with_tower(source.config), f"{source.title} has no vision tower, and the data has pictures")
        self.source, self.album, self.max_size = source, album, max_size
        self._hf = _load(source)
        self.placeholder: str = self._hf.image_token  # which the chat template writes for a picture
        self.token: int = source.config.image_token_id
        self._options = self._bounded(max_size) if max_size else {}
        require(self._options or not max_size, f"`max_image_size`: {source.name} gives every picture the same size")
        self._expansions: dict[tuple[int, int], Expansion] = {}

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def _bounded(self, side: int) -> dict[str, Any]:
        """Return the option that bounds a picture's size, or none if the processor has no such option."""
        own = dict(getattr(self._hf.image_processor, "size", None) or {})
        most = side * side if "shortest_edge" in own and hasattr(self._hf.image_processor, "merge_size") else side
        return {"size": {name: min(value, most) for name, value in own.items()}} if "longest_edge" in own else {}

    def description(self) -> str:
        """Return all that an expansion depends on, beside the picture's size."""
        return f"{self._hf.to_json_string()} {self._options}"

    def files(self) -> dict[str, bytes]:
        """Return the processor's files for an export, with the bound that the model was trained under."""
        files = processor_files(self.source)
        for name in files if self._options else ():
            config = json.loads(files[name])
            if settings := (config if name == "preprocessor_config.json" else config.get("image_processor")):
                settings |= self._options | dict.fromkeys(settings.keys() & {"min_pixels", "max_pixels"})
                files[name] = json.dumps(config, indent=2).encode()
        return files

    def _run(self, images: Sequence[Image.Image], **options: Any) -> dict[str, Tensor]:
        texts, nested = [self.placeholder] * len(images), [[image] for image in images]
        options |= {"add_special_tokens": False, "padding": len(images) > 1, "return_tensors": "pt"}
        try:
            return dict(self._hf(text=texts, images=nested, **self._options, **options))
        except ValueError as error:  # such as for a picture that is 200 times as wide as high
            raise UserError(first_line(error)) from None

    def _remember(self, size: tuple[int, int], found: dict[str, Tensor]) -> None:
        """Keep the expansion of a picture that was processed alone, for all others of its size."""
        ids = found["input_ids"][0].numpy()
        is_known = self.token in ids and self.token < len(self.source.tokenizer)
        require(is_known, f"the tokenizer of {self.source.name} lacks its picture token, {self.token}")
        if len(self._expansions) == MOST_SIZES:
            self._expansions.clear()
        text = self._hf.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        self._expansions[size] = Expansion(text, ids, int((ids == self.token).sum()), found.get("image_grid_thw"))

    def _expansion_at(self, size: tuple[int, int]) -> Expansion:
        if size not in self._expansions:
            self._remember(size, self._run([Image.new("RGB", size)], **_WITHOUT_ARITHMETIC))
        return self._expansions[size]

    def expansion(self, picture: int) -> Expansion:
        return self._expansion_at(self.album.size(picture))

    def inputs(self, pictures: Sequence[int]) -> tuple[dict[str, Tensor], list[str]]:
        """Return the tower's inputs for these pictures, and those of TYPE_IDS that the model takes beside them."""
        found = self._run(images := [self.album.image(picture) for picture in pictures])
        if len(images) == 1 and images[0].size not in self._expansions:
            self._remember(images[0].size, found)
        pixels = {name: x for name, x in found.items() if name not in ("input_ids", "attention_mask", *TYPE_IDS)}
        return pixels, [name for name in TYPE_IDS if name in found]

    def for_same_tokens(self, source: Source) -> "Processor":
        """Make the processor of another model, such as a teacher, that reads the tokens which this one has made."""
        other = Processor(source, self.album, self.max_size)
        sizes = (40, 30), (2400, 1800)
        is_alike = all(other._expansion_at(size).text == self._expansion_at(size).text for size in sizes)
        advice = "use a model of the same family, and `max_image_size` if one was trained with it"
        require(is_alike, f"{source.title} makes other tokens of a picture than {self.source.name}; {advice}")
        return other

    @cached_property
    def probe(self) -> tuple["Processor", int]:
        """A processor with one small picture of noise, and that picture's id."""
        small, file = copy.copy(self), io.BytesIO()
        small.album, small._options, small._expansions = Album(), self._bounded(PROBE_SIZE), {}
        Image.fromarray(np.random.RandomState(0).randint(0, 256, (64, 96, 3), np.uint8)).save(file, "PNG")
        return small, small.album.add(file.getvalue())
