"""From rows that name images and videos to tokens and pixels, and what is said of those that cannot be used."""

import contextlib
import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import av
import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from shardline.corpus.batches.cache import cached_tokens
from shardline.corpus.media import decoder_process
from shardline.corpus.media.decoders import Decoders
from shardline.corpus.rows.example import Example
from shardline.errors import UserError
from shardline.models.media import Clip, MediaSource, Medium
from shardline.models.vision.tower import as_patches
from shardline.parallel.timeline import Activity, Span
from shardline.training.engine import pixel_feed
from shardline.training.engine.pixel_feed import PixelFeed
from shardline.training.reporting.guards import SlowDecoding

from support.corpus import QWEN, messages, texts_of
from support.jobs import command, write_rows
from support.vision import (
    END,
    IMAGE,
    PROCESSOR,
    ROWS,
    START,
    Qwen2VLImageProcessorPil,
    contents,
    inputs_of,
    opened,
    patches_of,
    picture,
    sampled,
    with_torchvision,
    write_dataset,
    write_video,
)


@pytest.fixture
def model(vision_model):
    return vision_model("qwen2_5_vl")


@pytest.fixture
def folder(tmp_path, vision_data):
    return shutil.copytree(vision_data.parent, tmp_path / "data")


def asking(text="<image>", answer="Yes.", **columns):
    return {"messages": messages(text, answer), **columns}


def prepared(model, folder, rows, **keys):
    return opened(model, dataset=write_rows(folder / "own.jsonl", rows), **keys)[1]


@pytest.mark.parametrize(
    ("generation", "template"),
    [("qwen2_5_vl", "qwen2_vl"), ("qwen2_5_vl", None), ("qwen3_vl", "qwen3_vl_nothink"), ("qwen3_vl", None)],
)
def test_tokens_and_labels(vision_model, data_for, generation, template):
    model, vision_data = vision_model(generation), data_for(generation)
    corpus = opened(model, dataset=vision_data, template=template)[1]
    for row, (example,) in zip(ROWS, corpus.train, strict=True):
        ids, labels, _ = inputs_of(row, vision_data.parent, model)
        end = len(ids) - (template is None)  # the model's own template ends an example at its stop token
        assert example.ids.tolist() == ids[:end].tolist()
        assert template is None or example.labels.tolist() == labels.tolist()
    assert "  Images: 4. Videos: 4." in corpus.notices


# A picture's size and mode, and the sizes that LLaMA-Factory takes it through with `image_max_pixels: 20000`.
PICTURES = [
    ((333, 250), "RGB", [(163, 122)]),
    ((333, 250), "P", [(163, 122)]),
    ((100, 70), "RGBA", []),
    ((90, 140), "L", []),
    ((10, 20), "RGB", [(22, 45), (28, 45)]),
    ((9000, 1), "RGB", [(9000, 28), (5040, 28)]),
]


def pictures_in(folder):
    images = []
    for number, (size, mode, sizes) in enumerate(PICTURES):
        picture(*size, number).convert(mode).save(folder / f"picture{number}.png")
        image = Image.open(folder / f"picture{number}.png")
        for each in sizes:
            image = image.resize(each)
        images.append(image.convert("RGB"))
    return images, asking("<image>" * len(images), images=[f"picture{number}.png" for number in range(len(images))])


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"video_preprocessor_config.json": {"size": {"shortest_edge": 30000, "longest_edge": 90000}}},
        {
            "processor_config.json": {
                "video_processor": {"max_pixels": 5000, "min_pixels": 784, "image_mean": [0.5] * 3}
            }
        },
    ],
    ids=lambda files: "".join(files),
)
def test_pixels_are_those_of_transformers_processor(model, tmp_path, files):
    model = shutil.copytree(model, tmp_path / "model")
    for name, values in files.items():
        values.get("video_processor", values)["video_processor_type"] = "Qwen2VLVideoProcessor"
        (model / name).write_text(json.dumps(values))
    write_video(tmp_path / "large.mp4", 320, 240, 38, codec="libx264")
    write_video(tmp_path / "small.avi", 100, 62, 90)
    images, row = pictures_in(tmp_path)
    rows = write_rows(tmp_path / "rows.jsonl", [row, asking("<video><video>", videos=["large.mp4", "small.avi"])])
    keys = {"image_max_pixels": 20000, "video_max_pixels": 10000, "video_fps": 1.5, "video_maxlen": 8}
    found, corpus = opened(model, dataset=rows, **keys)
    large, small = (sampled(tmp_path / name, 1.5, 8)[0] for name in ("large.mp4", "small.avi"))
    assert (len(large), len(small)) == (5, 8)
    expected = with_torchvision(
        tmp_path, "patches_of", model, images, [[each.resize((115, 86)) for each in large], small]
    )
    media = [medium for (example,) in corpus.train for medium in example.media]
    for medium, ours, (theirs, grid) in zip(media, patches_of(found, media), expected, strict=True):
        assert [medium.steps, 2 * medium.rows, 2 * medium.columns] == grid[0].tolist()
        torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "libx264"), ("a.webm", "libvpx-vp9"), ("a.ts", "mpeg2video")])
def test_a_video_whose_header_counts_no_frames_is_sampled_to_its_end(model, tmp_path, name, codec):
    write_video(tmp_path / name, 56, 56, 100, rate=25, codec=codec)
    found, corpus = opened(model, dataset=write_rows(tmp_path / "rows.jsonl", [asking("<video>", videos=name)]))
    (medium,) = corpus.train[0][0].media
    assert (medium.steps, medium.step_seconds) == (4, pytest.approx(1))
    with av.open(str(tmp_path / name)) as container:
        assert not container.streams.video[0].frames
        last = [frame.to_image() for frame in container.decode(video=0)][-1]
    expected = Qwen2VLImageProcessorPil(**PROCESSOR)([last], return_tensors="pt").pixel_values.view(16, 3, 2, -1)
    torch.testing.assert_close(patches_of(found, [medium])[0][-16:].view(16, 3, 2, -1)[:, :, 1], expected[:, :, 1])


@pytest.mark.parametrize(
    ("name", "codec", "encoding", "seeks"),
    [
        ("closed.mp4", "libx264", {"x264-params": "keyint=12:scenecut=0:bframes=3:b-adapt=0"}, True),
        ("open.mkv", "libx264", {"x264-params": "keyint=12:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}, True),
        ("refresh.mp4", "libx264", {"x264-params": "keyint=12:scenecut=0:intra-refresh=1"}, False),
        ("a.webm", "libvpx-vp9", {"g": "12"}, True),
        ("a.ts", "mpeg2video", {"g": "12", "bf": "2"}, False),
        ("a.avi", "libx264", {"x264-params": "keyint=12:scenecut=0:bframes=3:b-adapt=0"}, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_seeking_finds_the_frames_that_counting_does(tmp_path, monkeypatch, name, codec, encoding, seeks):
    path, chance = write_video(tmp_path / name, 96, 64, 70, 25, codec, encoding), random.Random(0)
    with av.open(str(path)) as container:
        frames = [frame.to_image().tobytes() for frame in container.decode(video=0)]
    if seeks:
        monkeypatch.delattr(decoder_process, "_frames_by_counting")
    for _ in range(25):
        wanted = sorted(chance.choices(range(70), k=chance.randint(1, 6)))
        assert decoder_process.decode([str(path)], wanted, [(96, 64)])[0] == b"".join(frames[index] for index in wanted)


@pytest.mark.parametrize("name", ["cut.ts", "cut.mkv", "cut.mp4"])
def test_a_video_that_starts_long_before_a_key_frame(model, tmp_path, name):
    write_video(tmp_path / "whole.ts", 56, 56, 100, 25, "libx264", {"x264-params": "keyint=50:scenecut=0"})
    with av.open(str(tmp_path / "whole.ts")) as whole, av.open(str(tmp_path / name), "w") as cut:
        stream = cut.add_stream_from_template(whole.streams.video[0])
        for packet in [packet for packet in whole.demux() if packet.size][10:]:
            packet.stream = stream
            cut.mux(packet)
    found, corpus = opened(model, dataset=write_rows(tmp_path / "rows.jsonl", [asking("<video>", videos=name)]))
    (medium,) = corpus.train[0][0].media
    assert medium.source.stored_frames == 50
    assert len(patches_of(found, [medium])[0]) == 4 * medium.tokens


def cut_off(path, share=0.6):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])


def test_each_bad_row_is_reported_with_its_reason(model, folder):
    picture(300, 300, 0).save(folder / "cut.jpg")
    Image.new("I;16", (56, 56), 40000).save(folder / "deep.png")
    write_video(folder / "early.mp4", 56, 56, 60, movflags="faststart")
    for name in ("late.mp4", "cut.mkv"):
        write_video(folder / name, 56, 56, 60)
    for name in ("cut.jpg", "early.mp4", "late.mp4", "cut.mkv"):
        cut_off(folder / name)
    content = write_video(folder / "titled.avi", 56, 56, 5).read_bytes()
    (folder / "titled.avi").write_bytes(content.replace(b"Lavf", b"\xb2\xe2\xca\xd4"))  # its metadata is in GBK
    bad = {
        "there is no file 'gone.png' in .*set `media_dir`": asking(images=["gone.png"]),
        "there is no file 'https://example.invalid/a.mp4'": asking("<video>", videos=["https://example.invalid/a.mp4"]),
        r"cut.jpg cannot be read as an image \(.*truncated": asking(images=["cut.jpg"]),
        "long.mp4 cannot be read as an image": asking(images=["long.mp4"]),
        r"early.mp4 cannot be read as a video \(it is cut off": asking("<video>", videos=["early.mp4"]),
        "late.mp4 cannot be read as a video": asking("<video>", videos=["late.mp4"]),
        r"cut.mkv cannot be read as a video \(it is cut off": asking("<video>", videos=["cut.mkv"]),
        "deep.png cannot be read as an image .*more than 8 bits": asking(images=["deep.png"]),
        "there is no file '9.png'": asking("<video>", videos=[["0.png", "9.png"]]),
        "its text has 2 <image>, but it has 1 in `images`": asking("<image><image>", images=["wide.png"]),
        "its text has 0 <video>, but it has 1 in `videos`": asking("Look.", videos=["long.mp4"]),
        "its text has 1 <image>, but it has 0": asking(IMAGE),
        "an answer has <image>": asking("Draw.", "<image>", images=["wide.png"]),
        "`images` holds 3, not a path": asking(images=[3]),
    }
    good = asking("<image><video>", images="wide.png", videos=[{"path": "titled.avi", "bytes": None}])
    corpus = prepared(model, folder, [good, *bad.values()], max_dropped_ratio=1)
    assert len(corpus.train) == 1
    assert f"{1 + len(bad)} rows, 1 kept, {len(bad)} dropped" in corpus.notices[0]
    (listed,) = re.findall(r"are listed in (\S+)", "\n".join(corpus.notices))
    for number, (line, reason) in enumerate(zip(Path(listed).read_text().splitlines(), bad, strict=True), 2):
        assert re.search(f"own.jsonl, line {number}: .*{reason}", line), line


def test_a_dataset_that_loses_all_its_media_is_refused(model, tmp_path, folder):
    rows = shutil.copy(folder / "rows.jsonl", tmp_path)
    with pytest.raises(UserError, match=r"(?s)None of the images.*line 1.*no file 'long.mp4'.*media_dir"):
        opened(model, dataset=rows)
    assert len(opened(model, dataset=rows, media_dir=folder)[1].train) == len(ROWS)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"template": "qwen"}, "`images`, which need .*`template: qwen2_vl`"),
        ({"model_name_or_path": QWEN}, "`images`, which need a Qwen2-VL"),
        ({"image_max_pixels": 512}, "`image_max_pixels` is 512, below"),
    ],
)
def test_a_job_that_cannot_see_them_is_refused(model, vision_data, keys, message):
    with pytest.raises(UserError, match=message):
        opened(model, dataset=vision_data, **keys)


def test_without_pyav_only_videos_are_refused(model, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert len(prepared(model, folder, [ROWS[2], ROWS[-1]]).train) == 2
    with pytest.raises(UserError, match="pip install av"):
        opened(model, dataset=folder / "rows.jsonl")


def test_a_fault_of_the_host_is_not_remembered_as_the_files(model, folder, tmp_path, monkeypatch):
    (tmp_path / "av.py").write_text("raise ImportError('libavcodec is missing')")
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path))
        with pytest.raises(UserError, match=r"This host cannot read .*libavcodec is missing"):
            opened(model, dataset=folder / "rows.jsonl")
    assert len(opened(model, dataset=folder / "rows.jsonl")[1].train) == len(ROWS)


def test_a_decoder_outlives_a_signal_to_the_whole_job_from_its_first_moment(vision_data, monkeypatch):
    def signalled(*arguments, start=subprocess.Popen, **options):
        (process := start(*arguments, **options)).terminate()
        return process

    monkeypatch.setattr(subprocess, "Popen", signalled)
    with contextlib.closing(Decoders(1)) as decoders:
        assert (
            decoders.threads.submit(decoders.probe, str(vision_data.with_name("long.mp4")), True).result().frames == 47
        )


def test_the_file_beside_a_dataset_wins_over_one_in_the_working_directory(model, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(56, 56, 0).save("wide.png")
    (folder / "rows.csv").write_text("""question,answer,images\n<image>,Wide.,"['wide.png']"\n""")
    assert opened(model, dataset=folder / "rows.csv")[1].train[0][0].media[0].tokens == 15


def test_media_that_cannot_reach_the_model_are_never_passed_over(model, folder):
    late = {"messages": messages("Hi.", "word " * 60, "<image>", "Yes."), "images": ["wide.png"]}
    with pytest.raises(UserError, match="turns that `cutoff_len` cuts off"):
        prepared(model, folder, [late], cutoff_len=100)
    notices = prepared(model, folder, [{"input_ids": [1, 2], "images": ["wide.png"]}], template="qwen").notices
    assert any("it leaves out `images`" in line for line in notices)


def test_an_entry_that_does_not_map_its_media_says_so(model, folder):
    write_rows(folder / "own.jsonl", [asking("Hello."), asking(images=["wide.png"])])
    entry = {"file_name": "own.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}}
    (folder / "dataset_info.json").write_text(json.dumps({"own": entry}))
    notices = "\n".join(opened(model, dataset="own", dataset_dir=folder)[1].notices)
    assert "`columns` does not map `images`" in notices
    assert "its rows have `images`, which is not read" in notices


def test_a_changed_or_restored_file_never_meets_a_stale_cache(model, folder):
    def seen():
        train = opened(model, dataset=folder / "rows.jsonl")[1].train
        return len(train), train.tokens, train.digest

    whole = seen()
    (folder / "small.png").rename(folder / "aside.png")
    assert seen()[0] == whole[0] - 1
    picture(40, 40, 99).save(folder / "small.png")
    assert (seen()[:2], seen()[2] == whole[2]) == (whole[:2], False)
    picture(400, 40, 99).save(folder / "small.png")
    assert seen()[1] > whole[1]
    (folder / "aside.png").replace(folder / "small.png")
    assert seen() == whole


def test_the_digest_is_the_one_that_older_checkpoints_hold():
    source = MediaSource("row 1", ("a.mp4",), 7, 40, 4, ((84, 28),), frame_rate=10.0)
    example = Example(*[np.arange(9, dtype=np.int32)] * 2, (Medium(True, 2, 1, 3, 0.5, 1, source),))
    digest = cached_tokens([], "one video", lambda *_: [[example]]).digest
    assert digest == "cf24d5b262a88f996e1ffcd09774d20d7c9dba64ba6186ea34eaed5704e2a15f"


def test_nodes_agree_wherever_their_files_lie(model, vision_data, folder):
    assert len({opened(model, dataset=rows)[1].train.digest for rows in (vision_data, folder / "rows.jsonl")}) == 1


@pytest.mark.parametrize(
    ("generation", "keys"),
    [
        *(("qwen2_5_vl", keys) for keys in [{}, {"mask_history": True}, {"train_on_prompt": True}, {"packing": True}]),
        ("qwen3_vl", {"train_on_prompt": True}),
    ],
    ids=str,
)
def test_no_cutoff_len_cuts_through_a_medium_or_loses_one_unsaid(vision_model, data_for, generation, keys):
    model, vision_data = vision_model(generation), data_for(generation)
    found, _ = opened(model, dataset=vision_data)
    vision, outcomes = found.vision_processor.vision, set()
    for limit in range(70, 230, 9) if generation == "qwen2_5_vl" else range(110, 340, 19):
        corpus = opened(model, dataset=vision_data, cutoff_len=limit, default_system="", **keys)[1]
        examples = [example for item in corpus.train for example in item]
        for ids, _, media in examples:
            assert len(ids) <= limit
            assert np.isin(ids, found.vision_processor.pad_ids).sum() == sum(medium.tokens for medium in media)
            for medium, run in ((each, run) for each in media for run in each.runs):
                pads = [found.vision_processor.pad_ids[medium.is_video]] * len(run)
                whole = [vision.vision_start_token_id, *pads, vision.vision_end_token_id]
                assert ids[run.start - 1 : run.stop + 1].tolist() == whole
        notices = "\n".join(corpus.notices)
        dropped = [ROWS[int(number) - 1] for number in re.findall(r"line (\d+): its prompt has .* are media", notices)]
        cut = sum(map(int, re.findall(r"(\d+) more lay in turns", notices)))
        lost = sum(len(row.get(column, [])) for row in dropped for column in ("images", "videos"))
        assert sum(len(example.media) for example in examples) + cut + lost == 8
        outcomes |= {"cut"} if cut else {"whole"}
    assert outcomes == ({"whole"} if "mask_history" in keys else {"cut", "whole"})


def test_a_prompt_with_media_stays_whole_and_its_answer_gives_way(model, folder):
    rows = [asking("Look at this picture now: <image>", "word " * 80, images=["wide.png"]), asking("Hi")]
    rows.append(asking("Look at this picture now: <image><image>", images=["wide.png"] * 2))
    uncut = prepared(model, folder, rows, default_system="").train
    whole, prompt = texts_of(uncut, model)[0], int((uncut[0][0].labels == -100).sum())
    corpus = prepared(model, folder, rows, default_system="", cutoff_len=prompt + 2)
    cut, _ = texts_of(corpus.train, model)
    assert f"{START}{IMAGE * 15}{END}<|im_end|>\n<|im_start|>assistant\n«" in cut
    assert whole.startswith(cut.removesuffix("»"))
    assert re.search("line 3: its prompt has .* of which 30 are media.*raise `cutoff_len`", "\n".join(corpus.notices))


def embedded_rows(folder, path):
    """As the hub's datasets have them."""
    rows = [asking(images=[str(folder / name)]) for name in ("wide.png", "tall.jpg")]
    table = datasets.Dataset.from_list(
        [row | {"images": [{"bytes": (folder / row["images"][0]).read_bytes(), "path": "x"}]} for row in rows]
    )
    table.cast_column("images", datasets.List(datasets.Image())).to_parquet(path)
    return rows


def test_images_inside_a_table(model, folder, tmp_path):
    rows = embedded_rows(folder, tmp_path / "rows.parquet")
    assert contents(opened(model, dataset=tmp_path / "rows.parquet")[1].train) == contents(
        prepared(model, folder, rows).train
    )


PAIRS = [{"prompt": "<image>Which?", "chosen": "This.", "rejected": "No.", "images": ["wide.png"]}]
PAIRS += [{"prompt": "<video>Which?", "chosen": "This.", "rejected": "No.", "videos": ["long.mp4"]}]


@pytest.mark.parametrize(
    ("rows", "keys"),
    [(ROWS, {}), (ROWS[:-1], {"packing": True}), (ROWS[-2:], {}), (PAIRS, {"stage": "dpo"}), (None, {})],
    ids=["mixed", "packed", "frames", "pairs", "embedded"],
)
@pytest.mark.parametrize("generation", ["qwen2_5_vl", "qwen3_vl"])
def test_tokenized_path_keeps_media(vision_model, folder, tmp_path, generation, rows, keys):
    model = vision_model(generation)
    if rows:
        write_rows(data := folder / "own.jsonl", rows)
    else:
        embedded_rows(folder, data := tmp_path / "rows.parquet")
    expected = contents(opened(model, dataset=data, **keys)[1].train)
    opened(model, dataset=data, tokenized_path=tmp_path / "saved", **keys)
    shutil.rmtree(os.environ["SHARDLINE_CACHE"])
    assert contents(opened(model, tokenized_path=tmp_path / "saved", **keys)[1].train) == expected
    assert {"images", "videos"} < set(datasets.load_from_disk(tmp_path / "saved")["train"].column_names)


def test_a_tokenized_path_of_llama_factory(model, folder, tmp_path):
    def save(name, change=lambda row: row):
        rows = []
        for row in ROWS[:-1]:
            ids, labels, _ = inputs_of(row, folder, model)
            paths = {key: [str(folder / each) for each in row.get(key, [])] or None for key in ("images", "videos")}
            tokens = {"input_ids": ids.tolist(), "attention_mask": [1] * len(ids), "labels": labels.tolist()}
            rows.append(change(tokens | paths | {"audios": None}))
        datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk(tmp_path / name)
        return tmp_path / name

    expected = contents(prepared(model, folder, ROWS[:-1]).train)
    assert contents(opened(model, tokenized_path=save("whole"))[1].train) == expected
    for path, keys, message in [
        (
            tmp_path / "whole",
            {"video_fps": 1},
            "row 1: its ids have 30 tokens for .*long.mp4, which gives 12.*video_fps",
        ),
        (tmp_path / "whole", {"template": "qwen"}, "row 1 has `videos`, which need"),
        (
            save("bare", lambda row: row | {"images": None}),
            {},
            "row 3: its ids have 2 runs of image tokens, but it has 0",
        ),
        (save("gone", lambda row: row | {"videos": ["gone.mp4"]}), {}, "row 1: there is no file 'gone.mp4'"),
    ]:
        with pytest.raises(UserError, match=message):
            opened(model, tokenized_path=path, **keys)


def test_a_file_that_breaks_after_preparation_is_reported_with_its_row(model, folder):
    found, corpus = opened(model, dataset=folder / "rows.jsonl")
    write_video(folder / "long.mp4", 84, 56, 9)
    with pytest.raises(UserError, match=r"rows.jsonl, line 1: .*long.mp4 cannot be decoded \(only 9 of its frames"):
        patches_of(found, corpus.train[0][0].media)


def test_a_few_damaged_frames_get_a_warning_with_their_row(model, folder, capsys):
    path = write_video(
        folder / "long.mp4", 56, 56, 50, 10, "libx264", {"x264-params": "keyint=10:scenecut=0:bframes=0"}
    )
    found, corpus = opened(model, dataset=folder / "rows.jsonl")
    (whole,) = patches_of(found, corpus.train[0][0].media)
    with av.open(str(path)) as container:
        place = list(container.demux())[27].pos
    with path.open("r+b") as file:
        file.seek(place)
        file.write(b"\xff" * 8)
    (ours,) = patches_of(found, corpus.train[0][0].media)
    assert re.search(
        r"Warning: .*line 1: .*long.mp4 is damaged from frame 27", " ".join(capsys.readouterr().out.split())
    )
    assert [one.equal(other) for one, other in zip(ours.chunk(5), whole.chunk(5), strict=True)].count(False) == 1


def test_clips_are_decoded_before_they_are_asked_for_and_only_so_many(model, folder, monkeypatch):
    found, corpus = opened(model, dataset=folder / "rows.jsonl")
    (medium,) = corpus.train[0][0].media
    clips = [Clip(medium, range(step, step + 1)) for step in range(medium.steps)]
    whole = patches_of(found, [medium])[0]
    monkeypatch.setattr(pixel_feed, "BYTES_AHEAD", 3 * 2 * 84 * 56 * 3)
    feed = PixelFeed(found.vision_processor.vision, torch.device("cpu"), found.vision_processor)
    feed.foresee(clips[1:])
    feed.expect(clips[:1])
    feed._decoders.threads.submit(int).result()  # its one thread takes them in turn
    (folder / "long.mp4").unlink()
    frames = [feed(clips[0])]
    feed.expect(clips[1:])
    frames += [feed(clips[1]), feed(clips[2])]
    assert as_patches(found.vision_processor.vision, torch.stack(frames)).equal(whole[: 3 * 24])
    with pytest.raises(UserError, match="No such file"):
        feed(clips[3])
    feed.close()


def test_waiting_for_decoders_gets_one_warning():
    guard = SlowDecoding()
    waits = [0.9, 0.9, 0, 0.5, 0.5, 0.5, 0.5, 0, 1, 1, 1]
    said = [guard.check([Span(Activity.DATA, None, 0, wait), Span(Activity.FORWARD, 0, wait, 1)]) for wait in waits]
    assert [bool(lines) for lines in said] == [step == 5 for step in range(11)]
    assert "50% of this step" in said[5][0]


def test_preview_shows_each_medium_as_a_count(model, tmp_path, capsys):
    command("preview", f"model_name_or_path={model}", f"dataset={write_dataset(tmp_path)}", "template=qwen2_vl")
    assert "<|vision_start|><|video_pad|> x 30 <|vision_end|>What happens?" in capsys.readouterr().out
