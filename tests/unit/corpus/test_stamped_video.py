"""The media of Qwen3-VL and Qwen3.5: sides of 32, limits on a whole video, and a time as text before each step."""

import json
import re
import shutil

import datasets
import pytest
import torch

from shardline.errors import UserError

from support.corpus import messages, texts_of
from support.jobs import write_rows
from support.vision import (
    END,
    NEWER_PROCESSOR,
    ROWS,
    START,
    VIDEO,
    contents,
    inputs_of,
    opened,
    patches_of,
    picture,
    sampled,
    with_torchvision,
    write_video,
)


@pytest.fixture
def model(vision_model):
    return vision_model("qwen3_vl")


@pytest.fixture
def data(data_for):
    return data_for("qwen3_vl")


def about(folder, text, **columns):
    return write_rows(folder / "own.jsonl", [{"messages": messages(text, "Yes."), **columns}])


def test_a_stamp_is_the_middle_of_two_frames(model, tmp_path):
    """Frames 0, 15, 30, 45 and 60 at 30 a second. A half goes to the even digit, and the odd frame stands alone."""
    write_video(tmp_path / "a.mp4", 64, 64, 61, rate=30)
    corpus = opened(model, dataset=about(tmp_path, "See <video>.", videos="a.mp4"), video_fps=2.5)[1]
    steps = "".join(f"<{time} seconds>{START}{VIDEO * 4}{END}" for time in ("0.2", "1.2", "2.0"))
    assert f"user\nSee {steps}.<|im_end|>" in texts_of(corpus.train, model)[0]


@pytest.mark.parametrize("marker", [START + VIDEO + END, VIDEO])
def test_the_models_own_tokens_mark_a_video_too(model, data, tmp_path, marker):
    keys = {"media_dir": data.parent}
    usual, own = (
        contents(opened(model, dataset=about(tmp_path, text, videos="long.mp4"), **keys)[1].train)
        for text in ("<video>", marker)
    )
    assert own == usual


def test_a_row_is_told_its_markers_and_not_its_steps(model, data, tmp_path):
    cases = [(1, 2), (3, 2), (0, 1), (2, 2)]
    rows = [{"messages": messages("A" + "<video>" * count, "B"), "videos": ["long.mp4"] * has} for count, has in cases]
    keys = {"media_dir": data.parent, "max_dropped_ratio": 1}
    notices = "\n".join(opened(model, dataset=write_rows(tmp_path / "rows.jsonl", rows), **keys)[1].notices)
    assert re.findall(r"text has (\d+) <video>, but it has (\d+)", notices) == [("1", "2"), ("3", "2"), ("0", "1")]


def test_a_tokenized_path_of_llama_factory(model, data, tmp_path):
    def save(name, rows):
        datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk(tmp_path / name)
        return tmp_path / name

    rows = []
    for row in ROWS[:-1]:
        ids, labels, _ = inputs_of(row, data.parent, model)
        paths = {key: [str(data.parent / each) for each in row.get(key, [])] or None for key in ("images", "videos")}
        rows.append({"input_ids": ids.tolist(), "attention_mask": [1] * len(ids), "labels": labels.tolist(), **paths})
    whole, length = save("whole", rows), len(rows[0]["input_ids"])
    assert contents(opened(model, tokenized_path=whole)[1].train) == contents(opened(model, dataset=data)[1].train)[:-1]
    parted = save("parted", [rows[0] | {"attention_mask": [1] * (length // 2) + [2] * (length - length // 2)}])
    for path, keys, message in [
        (whole, {"video_fps": 1}, "row 1: its ids have 5 runs of video tokens, .* 1 in `videos`, which give 2.*_fps"),
        (whole, {"video_max_pixels": 2000}, "row 1: its ids have 30 tokens for .*long.mp4, which gives 10"),
        (parted, {}, "row 1: its ids have .*the row was cut there"),
    ]:
        with pytest.raises(UserError, match=message):
            opened(model, tokenized_path=path, **keys)


def processor_files(**video):
    """As transformers 5 saves them."""
    image = NEWER_PROCESSOR | {"size": {"shortest_edge": 65536, "longest_edge": 16777216}}
    image["image_processor_type"], video["video_processor_type"] = "Qwen2VLImageProcessor", "Qwen3VLVideoProcessor"
    return {"processor_config.json": {"image_processor": image, "video_processor": video}}


LIMITS = {"shortest_edge": 30000, "longest_edge": 150000}
FILES = {  # None takes a file away
    "published": {},
    "no-file-for-video": {"video_preprocessor_config.json": None},
    "defaults": processor_files(max_pixels=5000),
    "limits": processor_files(size=LIMITS, image_std=[0.2, 0.3, 0.4]),
    "cap": processor_files(size=LIMITS | {"shortest_edge": 1024}, cap_pixels_per_frame=True, max_video_tokens=6),
}
VIDEOS = {"large.mp4": (288, 200, 38, 10), "small.avi": (100, 62, 90, 30), "thin.mp4": (28, 210, 7, 12)}


@pytest.mark.slow
def test_tokens_and_pixels_are_those_of_transformers_processor(model, tmp_path):
    images = [picture(*size, seed) for seed, size in enumerate([(333, 250), (28, 45), (1500, 30)])]
    for number, image in enumerate(images):
        image.save(tmp_path / f"{number}.png")
    clips = [sampled(write_video(tmp_path / name, *sizes), 1.5, 5) for name, sizes in VIDEOS.items()]
    frames, times = [each + each[-1:] * (len(each) % 2) for each, _, _ in clips], [times for *_, times in clips]
    text, names = "Compare <image><image><image> with: <video><video> and\n<video>", ["0.png", "1.png", "2.png"]
    rows, folders = about(tmp_path, text, images=names, videos=list(VIDEOS)), []
    for case, files in FILES.items():
        folders.append(folder := shutil.copytree(model, tmp_path / case))
        for name, values in files.items():
            (folder / name).write_text(json.dumps(values)) if values else (folder / name).unlink()
    expected = with_torchvision(tmp_path, "prompts_of", folders, text, images, frames, times, 1.5)
    for folder, (ids, pixels) in zip(folders, expected, strict=True):
        found, corpus = opened(folder, dataset=rows, video_fps=1.5, video_maxlen=5)
        (example,) = corpus.train[0]
        assert example.ids[example.labels == -100].tolist() == ids, folder.name
        torch.testing.assert_close(torch.cat(patches_of(found, example.media)), pixels, atol=1e-6, rtol=0)
    assert len({len(ids) for ids, _ in expected}) >= 4, "the limits must bite"
