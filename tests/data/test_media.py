"""Rows with images, in every form that people keep them."""

import base64
import gc
import io
import json
import struct
import subprocess
import sys
import threading
import tracemalloc
import zlib
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import numpy as np
import PIL.Image
import pyarrow.parquet
import pytest
from PIL import ImageCms

from etude import EtudeError
from etude.algorithms.curricula.networks import Features, hashed_counts
from etude.config.data import Data
from etude.data import load_problems
from etude.data.demonstrations import assistant_turns
from etude.data.digests import digest
from etude.data.overlap import HeldOut
from etude.images import Image, ImageLoader, readable
from etude.images.decoding import MAX_PIXELS


def picture(seed, size=(6, 4)):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def saved(image, kind="png", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


ONE, TWO = picture(1), picture(2)
BASE64 = base64.b64encode(saved(ONE)).decode()
URL = f"data:image/png;base64,{BASE64}"
WHAT = {"type": "text", "text": "What?"}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def read(rows, **settings):
    return load_problems(rows, "train", Data(**settings))


def shown(problem):
    """The prompt, with 1 and 2 for the pictures that it shows."""
    text = problem.text
    for image in problem.images:
        [number] = [n for n, known in ((1, ONE), (2, TWO)) if known.tobytes() == image.open().tobytes()]
        text = text.replace(str(image), f"[{number}]")
    return text


def in_file(rows, name="data/rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


@pytest.fixture(autouse=True)
def files(scratch):
    Path("data/my pictures").mkdir(parents=True)
    for name, image in {"one.png": ONE, "my pictures/two.webp": TWO, "plain": ONE}.items():
        Path("data", name).write_bytes(saved(image, "webp" if "webp" in name else "png", lossless=True))


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"question": "What?", "image": "one.png"}, "[1]What?"),
        ({"question": "What?", "Image_Path": " my pictures\\two.webp"}, "[2]What?"),
        ({"question": "What?", "image": "data/one.png"}, "[1]What?"),
        ({"question": "What?", "image": "plain"}, "[1]What?"),
        ({"question": "What?", "file_name": "one.png"}, "[1]What?"),
        ({"question": "What?", "image": URL}, "[1]What?"),
        ({"question": "What?", "image": BASE64}, "[1]What?"),
        ({"question": "What?", "images": ["my pictures/two.webp", {"path": "one.png", "bytes": None}]}, "[2][1]What?"),
        ({"question": "<image> or <image>?", "images": [{"image": URL}, "my pictures/two.webp"]}, "[1] or [2]?"),
        ({"question": "Is <image 2> it?", "image_2": "my pictures/two.webp", "image_1": "one.png"}, "[1]Is [2] it?"),
        ({"prompt": user(WHAT, {"type": "image"}), "images": ["one.png"]}, "What?[1]"),
        ({"prompt": user({"type": "image"}, WHAT | {"text": "<image>?"}), "image": "one.png"}, "[1]<image>?"),
        ({"prompt": user({"type": "image", "image": "one.png"}, WHAT)}, "[1]What?"),
        ({"prompt": user({"type": "image_url", "image_url": {"url": URL}}, WHAT)}, "[1]What?"),
        ({"prompt": user({"type": "input_image", "image_url": URL}, WHAT | {"type": "input_text"})}, "[1]What?"),
        ({"conversations": [{"from": "human", "value": "<image>\nWhat?"}], "image": "one.png"}, "[1]\nWhat?"),
        ({"prompt": [{"role": "system", "content": "Look."}, *user(WHAT)], "image": "one.png"}, "Look.\n\n[1]What?"),
        ({"question": "What is <image> in SVG?", "image": None}, "What is <image> in SVG?"),
    ],
)
def test_each_layout_shows_its_images_in_their_places(row, text):
    [problem] = read(in_file([row]))
    assert shown(problem) == text


def test_a_table_may_list_paths_and_leave_cells_empty():
    Path("data/rows.csv").write_text("question,images\nA?,one.png\nB?,\nC?,\"['one.png', 'my pictures/two.webp']\"\n")
    assert list(map(shown, read("data/rows.csv"))) == ["[1]A?", "B?", "[1][2]C?"]


def test_a_row_needs_no_prompt_if_the_system_prompt_asks():
    assert shown(read(in_file([{"image": "one.png", "answer": "cat"}]), system="Name it.")[0]) == "[1]"


def test_every_way_of_saving_gives_the_same_problems():
    rows = [{"question": "A?", "image": ONE}, {"question": "B?", "image": None}, {"question": "C?", "image": TWO}]
    dataset = datasets.Dataset.from_list(rows)
    dataset.to_parquet("data/typed.parquet")
    dataset.save_to_disk("data/saved")
    pyarrow.parquet.write_table(dataset.data.table.replace_schema_metadata(None), "data/bare.parquet")
    paths = [row | {"image": name} for row, name in zip(rows, ["one.png", None, "my pictures/two.webp"], strict=True)]
    sources = [rows, dataset, dataset.to_iterable_dataset(), "data/typed.parquet", "data/bare.parquet", "data/saved"]
    loaded = [read(source) for source in (*sources, in_file(paths))]
    assert {tuple(map(shown, problems)) for problems in loaded} == {("[1]A?", "B?", "[2]C?")}
    assert len(set(map(digest, loaded))) == 1
    assert isinstance(dataset[0]["image"], PIL.Image.Image)  # The caller's data set still decodes.
    assert loaded[3][0].copy().row["image"].tobytes() == ONE.tobytes()


def test_a_conversations_images_stay_in_their_turns():
    turns = ["<image>What?", "A cat.", "And <image>?", "A dog."]
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
    [problem] = read([{"messages": messages, "images": [ONE, TWO]}])
    assert [shown(before) for before, _ in assistant_turns(problem, None)] == ["[1]What?", shown(problem)]
    assert shown(problem) == "[1]What?\n\nA cat.\n\nAnd [2]?"


def test_other_columns_are_shown_only_when_named():
    row = {"question": "What?", "image": ONE, "solution_image": TWO}
    with pytest.raises(
        EtudeError, match=r"row 1 has an image in 'solution_image'.*data.images=\[auto,solution_image\]"
    ):
        read([row])
    assert shown(read([row], ignore="solution_image")[0]) == "[1]What?"
    assert shown(read([row], images=["solution_image", "auto"])[0]) == "[2][1]What?"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "gone.png"}, "line 2: the image 'gone.png' is missing"),
        ({"image": "cut.jpg"}, "line 2: the image 'cut.jpg' is truncated"),
        ({"image": "cut.png"}, "line 2: the image 'cut.png' is truncated"),
        ({"image": "page.png"}, "line 2: the image 'page.png' is not an image in a known format"),
        ({"image": "my pictures"}, "line 2: the image 'my pictures' is missing"),
        ({"image": URL[:-9]}, "line 2: the image is (not valid base 64|truncated)"),
        ({"image": 7}, "line 2: the image must be a path"),
        ({"image": "http://127.0.0.1:1/a.png?key=s3cret"}, r"a.png is on another machine.*data.fetch_images=true"),
        ({"image": "one.png", "question": "<image><image>?"}, "line 2 has 1 image, but its prompt has places for 2"),
        ({"question": user({"type": "image"}, WHAT)}, "line 2 has an image's place in its messages, but no image"),
        ({"question": user({"type": "video", "video": "a.mp4"})}, "line 2: .* text and image parts"),
        ({"audio": "a.wav"}, "line 2 has a recording"),
    ],
)
def test_a_bad_image_names_its_row(row, message):
    Path("data/cut.jpg").write_bytes(saved(picture(0, (64, 64)), "jpeg")[:-900])
    Path("data/cut.png").write_bytes(saved(picture(0, (64, 64)))[:-900])
    Path("data/page.png").write_text("<html>Not found</html>")
    with pytest.raises(EtudeError, match=message):
        read(in_file([{"question": "A?", "image": "one.png"}, {"question": "B?"} | row]))


def test_a_cell_that_names_no_file_is_refused_though_it_comes_first():
    with pytest.raises(EtudeError, match="line 1: the image 'scan_0001' is missing"):
        read(in_file([{"question": "A?", "image": "scan_0001"}, {"question": "B?", "image": "one.png"}]))


def test_a_damaged_image_in_a_data_set_names_its_row():
    cells = [{"bytes": data, "path": None} for data in (saved(ONE), saved(picture(0, (64, 64)))[:-900])]
    dataset = datasets.Dataset.from_dict({"question": ["A?", "B?"], "image": cells}).cast_column(
        "image", datasets.Image()
    )
    dataset.to_parquet("rows.parquet")
    for source in (dataset, "rows.parquet"):
        with pytest.raises(EtudeError, match="row 2: the image is truncated"):
            read(source)


def test_a_file_that_changes_later_is_not_taken_for_the_old_one():
    Path("data/own.png").write_bytes(saved(picture(71)))
    [problem] = read(in_file([{"question": "A?", "image": "own.png"}]))
    Path("data/own.png").write_bytes(saved(picture(72)))
    with pytest.raises(EtudeError, match=r"line 1: the image 'own\.png' has changed"):
        problem.images[0].open()
    assert digest(read("data/rows.jsonl")) != digest([problem])


def test_a_url_is_fetched_only_when_asked_and_once():
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory="data")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        home = f"http://127.0.0.1:{server.server_port}"
        rows = [{"question": question, "image": f"{home}/one.png"} for question in "AB"]
        with pytest.raises(EtudeError, match="fetch_images"):
            read(rows)
        assert not asked
        assert list(map(shown, read(rows, fetch_images=True))) == ["[1]A", "[1]B"]
        assert asked == ["/one.png"]
        with pytest.raises(EtudeError, match=r"row 1: .*gone\.png cannot be fetched: the server answered 404"):
            read([{"question": "A", "image": f"{home}/gone.png"}], fetch_images=True)
        server.shutdown()


def seen(data):
    return np.asarray(ImageLoader().load(data, "here").open()).tolist()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_as_its_exif_says(orientation):
    (exif := PIL.Image.Exif())[0x0112], pixels = orientation, np.asarray(ONE)
    upright = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    upright = upright[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
    assert seen(saved(ONE, exif=exif)) == upright.tolist()
    assert seen(PIL.Image.open(io.BytesIO(saved(ONE, exif=exif)))) == upright.tolist()


def row_of(mode, *values):
    (image := PIL.Image.new(mode, (len(values), 1))).putdata(values)
    return image


def palette():
    (image := row_of("P", 0, 1)).putpalette([10, 20, 30, 200, 0, 0])
    return image


WHITE, BLACK = [255] * 3, [0] * 3


@pytest.mark.parametrize(
    ("data", "pixels"),
    [
        (saved(row_of("RGBA", (0, 0, 0, 0), (0, 0, 0, 255), (255, 0, 0, 128))), [WHITE, BLACK, [255, 127, 127]]),
        (saved(row_of("LA", (0, 0), (0, 255))), [WHITE, BLACK]),
        (saved(row_of("RGB", (1, 2, 3), (0, 0, 0)), transparency=(1, 2, 3)), [WHITE, BLACK]),
        (saved(palette()), [[10, 20, 30], [200, 0, 0]]),
        (saved(palette(), transparency=0), [WHITE, [200, 0, 0]]),
        (saved(palette(), "gif", transparency=1), [[10, 20, 30], WHITE]),
        (saved(row_of("1", 0, 1)), [BLACK, WHITE]),
        (saved(row_of("I;16", 0, 0x8000, 0xFFFF)), [BLACK, [128] * 3, WHITE]),
        (saved(row_of("I;16B", 0, 0x8000), "tiff"), [BLACK, [128] * 3]),
        (saved(row_of("F", 0.0, 0.5, 1.0), "tiff"), [BLACK, [128] * 3, WHITE]),
        (saved(row_of("CMYK", (255, 0, 0, 0)), "jpeg", quality=100), [[0, 255, 255]]),
        (saved(row_of("CMYK", (0, 0, 0, 255)), "tiff", icc_profile=b"damaged"), [BLACK]),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_each_kind_of_pixel_looks_as_in_a_viewer(data, pixels):
    assert seen(data) == [pixels]


def test_a_colour_profile_is_applied():
    """The profile is sRGB's with red and blue swapped, under another name."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    profile = profile.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    assert seen(saved(row_of("RGB", (255, 0, 0)), icc_profile=profile)) == [[[0, 0, 255]]]


@pytest.mark.parametrize("side", [int(MAX_PIXELS**0.5) + 1, 11_000, 60_000])
def test_too_many_pixels_are_refused_under_a_cap_on_memory(side):
    """The header alone claims them. The cap is on top of what the imports take, and is far below the pixels' size."""
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    data = saved(ONE)
    Path("huge.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    code = """
import psutil, resource
from etude.images import ImageLoader
cap = psutil.Process().memory_info().vms + (50 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
ImageLoader().load(open("huge.png", "rb").read(), "row 1")
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f"EtudeError: row 1: the image is over the limit of {MAX_PIXELS:,} pixels" in result.stderr


@pytest.mark.parametrize("name", ["rows.parquet", "rows.jsonl"])
def test_the_images_of_a_large_file_do_not_sit_in_memory(name):
    files = [saved(picture(seed, (100, 100)), "bmp") for seed in range(600)]
    if name.endswith("jsonl"):
        in_file([{"question": "?", "image": "data:;base64," + base64.b64encode(data).decode()} for data in files], name)
    else:
        pyarrow.parquet.write_table(pyarrow.table({"question": ["?"] * len(files), "image": files}), name)
    read([{"question": "?", "image": ONE}])
    arrow = pyarrow.total_allocated_bytes()
    tracemalloc.start()
    problems = read(name)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    size = sum(map(len, files))
    assert held + pyarrow.total_allocated_bytes() - arrow < size / 10
    assert peak < size / 2
    assert problems[321].images[0].open().tobytes() == picture(321, (100, 100)).tobytes()


def test_an_image_goes_with_the_last_problem_that_holds_it():
    [problem] = read([{"question": "?", "image": picture(99)}])
    found = problem.images[0].digest
    del problem
    gc.collect()
    assert Image.find(found) is None


@pytest.mark.parametrize("content", [lambda: ["image"], None])
def test_held_out_rows_are_found_by_their_pictures_and_not_their_paths(content):
    trained = read(in_file([{"question": "?", "image": name} for name in ("plain", "my pictures/two.webp")]))
    held_out = read([{"question": "?", "image": ONE}])
    assert HeldOut(held_out, content).separate(trained, "data.train").kept == [1]


def test_the_curators_features_tell_pictures_apart_and_see_what_they_share():
    red, other_red, blue = (PIL.Image.new("RGB", (8, 8), colour) for colour in ((255, 0, 0), (250, 0, 0), (0, 0, 255)))
    problems = read([{"question": "What?", "image": image} for image in (red, other_red, blue, red.copy())])
    assert len({readable(problem.text) for problem in problems}) == 1
    first, *others = Features(hashed_counts)([problem.text for problem in problems])
    near, far, same = ((first - features).norm() for features in others)
    assert same == 0 < near < far
