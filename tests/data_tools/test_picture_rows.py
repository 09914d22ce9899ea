"""Pictures in rows, as people store them."""

import io
import json
import shutil

import datasets
import numpy as np
import pytest
from PIL import Image

from data_tools import ChatData, ChatFlags, Encoder, PromptData, PromptFlags
from data_tools.rows.row import row_of
from helpers import pictures
from helpers.runs import jsonl
from onepan.errors import UserError
from onepan.images.album import decoded
from onepan.tree.example import FIRST_PICTURE

PART, ASKED = {"type": "image"}, {"type": "text", "text": "What?"}
PLAIN = {"image": "0.png", "prompt": "What?", "completion": "That."}


@pytest.fixture
def folder(tmp_path, album):
    return shutil.copytree(album.parent, tmp_path / "data")


@pytest.fixture
def load(seeing):
    def get(path, family="qwen3_5", **flags):
        cfg = ChatFlags(model=seeing(family), data=[str(path)], out="unused", **flags)
        encoder = Encoder.of(cfg)
        return ChatData(cfg, encoder), encoder

    return get


def ids_of(data):
    return [data[n].branches[0].ids.tolist() for n in range(len(data))]


def chat(*content):
    return [{"role": "user", "content": list(content)}, {"role": "assistant", "content": "That."}]


def saved_as(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_every_way_to_give_a_picture_gives_the_same_tokens(load, folder, tmp_path, monkeypatch):
    expected = ids_of(load(jsonl(folder / "plain.jsonl", [PLAIN]))[0])
    (folder / "sub").mkdir()
    shutil.copy(folder / "0.png", folder / "sub" / "no extension")
    spoken = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "That."}]
    rows = [
        {"images": ["0.png"], "messages": chat(PART, ASKED)},
        {"images": ["0.png"], "messages": chat(PART | {"index": 0, "text": None}, ASKED | {"index": None})},
        {"Image": str(folder / "0.png"), "messages": chat(ASKED), "image_url": "https://example.com/0.png"},
        {"image": "sub\\no extension", "images": None, "conversations": spoken},
        {"image": {"bytes": None, "path": "./0.png"}, "question": "What?", "answer": "That."},
    ]
    monkeypatch.chdir(tmp_path)
    assert ids_of(load(jsonl(folder / "ways.jsonl", rows).relative_to(tmp_path))[0]) == expected * len(rows)
    (folder / "table.csv").write_text('images,prompt,completion\n"[""0.png""]",What?,That.\n0.png,What?,That.\n')
    assert ids_of(load(folder / "table.csv")[0]) == expected * 2


@pytest.mark.parametrize("column", ["image", "images", "raw", "hub"])
def test_pictures_inside_parquet_and_on_the_hub(load, folder, column, tmp_path, monkeypatch):
    rows = [PLAIN, PLAIN | {"image": None}, PLAIN | {"image": "1.png"}]
    expected = ids_of(load(jsonl(folder / "plain.jsonl", rows))[0])
    contents = [row["image"] and (folder / row["image"]).read_bytes() for row in rows]
    stored = [content and {"bytes": content, "path": "gone.png"} for content in contents]
    table = datasets.Dataset.from_list([{"prompt": "What?", "completion": "That."}] * 3)
    if column == "images":
        table = table.add_column(column, [[one] if one else [] for one in stored])
        table = table.cast_column(column, datasets.List(datasets.Image()))
    else:
        table = table.add_column("image", contents if column == "raw" else stored)
        table = table if column == "raw" else table.cast_column("image", datasets.Image())
    (tmp_path / "set").mkdir()
    table.to_parquet(spec := tmp_path / "set" / "train.parquet")
    if column == "hub":  # `datasets` reads a folder as it reads a repository
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub")
        spec = f"hf:{spec.parent}"
    for _ in ("encoded", "from the cache"):
        data, encoder = load(spec)
        assert ids_of(data) == expected
        picture = max(expected[2])
        assert encoder.pictures().album.image(picture).tobytes() == pictures.noise(1).tobytes()


def test_openais_preference_rows_take_pictures(load, folder):
    data, encoder = load(jsonl(folder / "plain.jsonl", [PLAIN]))
    asked, answer = chat(PART, ASKED)
    row = {"image": "0.png", "input": {"messages": [asked]}, "preferred_output": [answer], "non_preferred_output": "No"}
    chosen, _ = encoder.sides(row := row_of(f"{folder / 'pairs.jsonl'}, line 1", row))
    assert ids_of([encoder.example(chosen)]) == ids_of(data) and not row.remarks()


def test_a_picture_is_found_past_the_first_batch_of_rows_and_in_a_later_source(seeing, folder):
    texts = [{"prompt": f"{n}?", "answer": "1"} for n in range(600)]
    data = [jsonl(folder / "a.jsonl", texts[:3]), jsonl(folder / "b.jsonl", [*texts[3:], PLAIN])]
    for _ in ("encoded", "from the cache"):
        cfg = PromptFlags(model=seeing("gemma3"), data=list(map(str, data)), out="unused", eval_rows=0)
        problems = PromptData(cfg, Encoder.of(cfg))
        assert problems.lengths.tolist() == [len(problem.ids) for problem in problems.train]
        assert cfg.picture_processor.album.image(int(problems.train[600].ids.max())).size == pictures.noise(0).size


def test_equal_words_with_other_pictures_are_other_prompts_to_hold_out(load, folder):
    for seed in range(40):
        pictures.noise(seed).save(folder / f"{seed}.png")
    rows = [PLAIN | {"image": f"{seed}.png", "completion": answer} for seed in range(40) for answer in "AB"]
    data, _ = load(jsonl(folder / "many.jsonl", rows))
    held = {int(example.branches[0].ids.max()) for example in data.held_out}
    assert len(held) == 2 and len(data) == 76 and held.isdisjoint(map(max, ids_of(data)))


def test_max_length_drops_whole_turns_and_never_half_a_picture(load, folder):
    path = jsonl(folder / "turns.jsonl", [{"images": ["0.png", "1.png"], "messages": chat(PART, ASKED) * 2}])
    (whole,) = ids_of(load(path, "gemma3")[0])
    counts = set()
    for length in range(len(whole) // 2 + 1, len(whole) + 1, 2):
        (ids,) = ids_of(load(path, "gemma3", max_length=length)[0])
        counts.add(sum(token >= FIRST_PICTURE for token in ids))
    assert counts - {18} == {9}
    with pytest.raises(UserError, match="1 dropped: longer than --max-length"):
        load(path, "gemma3", max_length=12)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (PLAIN | {"image": "gone.jpg"}, "cannot read the picture .*data/gone.jpg: no such file"),
        (PLAIN | {"image": "half.png"}, "cannot read the picture .*half.png: .*truncated"),
        (PLAIN | {"image": "rows.jsonl"}, "cannot read the picture .*rows.jsonl: it is in none of the formats JPEG"),
        (PLAIN | {"image": "huge.png"}, "cannot read the picture .*huge.png: .* exceeds limit"),
        (PLAIN | {"image": "thin.png"}, "cannot read the picture .*thin.png: .*aspect ratio"),
        (PLAIN | {"image": "https://example.com/a.png"}, "cannot read the picture https.*: onepan reads no URL"),
        (PLAIN | {"image": ["0.png", None]}, "cannot read the picture 2: it is neither a path nor a file's bytes"),
        ({"images": ["0.png"], "messages": chat(PART, PART, ASKED)}, "has 1 pictures, but .* places for 2"),
        ({"messages": chat(PART, ASKED)}, "has a part of type 'image'"),
        ({"image": "0.png", "messages": chat(PART | {"url": "1.png"}, ASKED)}, "has a part of type 'image'"),
        (
            PLAIN | {"completion": [{"role": "assistant", "content": [PART]}]},
            "has a picture in the assistant's message",
        ),
        ({"image": "0.png", "text": "A door."}, "has a picture, but no user's message"),
        ({"image": "0.png", "input_ids": [1, 2]}, "has a picture, but no user's message"),
        (PLAIN | {"images": ["1.png"]}, "has other pictures in `image` than in `images`"),
        (PLAIN | {"image": "gone.ppm"}, "cannot read the picture .*gone.ppm: no such file"),
        (PLAIN | {"image": "0001"}, "cannot read the picture 0001: no such file"),
        (PLAIN | {"image": "s3://bucket/key"}, "cannot read the picture s3.*: onepan reads no URL"),
        (PLAIN | {"image": "photos/0001", "prompt": "<image>What?"}, "cannot read the picture .*0001: no such file"),
        ({"image": "0001", "messages": chat(PART, ASKED)}, "cannot read the picture .*0001: no such file"),
        (PLAIN | {"audio": "a.wav"}, "has the column 'audio'"),
        ({"image_path": "0.png", "messages": chat(ASKED)}, "has the column 'image_path'"),
    ],
)
def test_a_bad_picture_is_named_by_file_and_line(load, folder, row, message, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10**5)
    Image.new("1", (400, 300)).save(folder / "huge.png")  # which Pillow would only warn of
    Image.new("1", (3000, 3)).save(folder / "thin.png")
    (folder / "half.png").write_bytes((folder / "1.png").read_bytes()[:100])
    with pytest.raises(UserError, match=f"bad.jsonl, line 2: {message}"):
        load(jsonl(folder / "bad.jsonl", [PLAIN, row]))


def test_a_picture_that_changes_shows_at_the_next_start_and_ends_a_run_under_way(load, folder):
    path = jsonl(folder / "plain.jsonl", [PLAIN])
    data, encoder = load(path)
    pictures.noise(2).save(folder / "0.png")
    with pytest.raises(UserError, match=r"0\.png.* has changed or gone since the run started"):
        encoder.pictures().album.image(max(ids_of(data)[0]))
    assert ids_of(load(path)[0]) == ids_of(load(jsonl(folder / "other.jsonl", [PLAIN | {"image": "2.png"}]))[0])
    (folder / "0.png").unlink()
    with pytest.raises(UserError, match=r"line 1: cannot read the picture .*0\.png: no such file"):
        load(path)


def test_the_cache_holds_no_pixels_of_a_picture_that_is_a_file(load, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("ONEPAN_CACHE", str(tmp_path / "cache"))
    Image.fromarray(np.random.RandomState(0).randint(0, 256, (300, 300, 3), np.uint8)).save(folder / "0.png")
    load(jsonl(folder / "plain.jsonl", [PLAIN]))
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*.arrow")) < 10_000


def test_a_column_that_names_a_container_is_no_picture(load, folder):
    data, encoder = load(jsonl(folder / "plain.jsonl", [PLAIN | {"image": "python:3.11"}]))
    assert encoder.source.processor is None and max(ids_of(data)[0]) < FIRST_PICTURE
    assert json.dumps(encoder.notes) == """{"with an unused column 'image'": 1}"""


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_a_rotated_photo_is_upright(kind, orientation, turns):
    upright, exif = np.asarray(pictures.noise(0, (96, 64))), Image.Exif()
    exif[0x0112] = orientation
    found = decoded(saved_as(Image.fromarray(np.rot90(upright, turns)), kind, exif=exif))
    assert np.abs(np.asarray(found, int) - upright).mean() < 8


def _palette():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 200, 0, 0])
    return image


@pytest.mark.parametrize(
    ("image", "kind", "options", "colour"),
    [
        (Image.new("L", (8, 8), 90), "JPEG", {}, (90, 90, 90)),
        (Image.new("I;16", (8, 8), 90 * 257), "PNG", {}, (90, 90, 90)),
        (Image.new("1", (8, 8), 1), "TIFF", {}, (255, 255, 255)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", {}, (255, 0, 0)),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("RGBA", (8, 8), (255, 0, 0, 128)), "PNG", {}, (255, 127, 127)),
        (Image.new("LA", (8, 8), (0, 0)), "PNG", {}, (255, 255, 255)),
        (_palette(), "GIF", {}, (200, 0, 0)),
        (_palette(), "PNG", {"transparency": 1}, (255, 255, 255)),
    ],
)
def test_every_mode_has_the_colour_that_a_viewer_shows(image, kind, options, colour):
    found = decoded(saved_as(image, kind, **options))
    assert found.mode == "RGB" and found.getpixel((4, 4)) == pytest.approx(colour, abs=2)
