"""Reads shards as docs/checkpoint-format.md describes them, without Shardline."""

import json
import zlib

import torch
from safetensors.torch import load_file

KINDS = ("weights", "adam-mean", "adam-mean-square")


def assemble(*folders, kind="weights"):
    manifest = json.loads((folders[0] / "manifest.json").read_text())
    tensors = {}
    for name, file in manifest["files"].items():
        if file["kind"] != kind:
            continue
        stored = load_file(next(folder / name for folder in folders if (folder / name).exists()))
        for piece in file["pieces"]:
            box = [slice(start, start + size) for start, size in zip(piece["start"], piece["shape"], strict=True)]
            value = stored[f"{piece['tensor']}[{','.join(f'{axis.start}:{axis.stop}' for axis in box)}]"]
            assert zlib.crc32(value.reshape(-1).view(torch.uint8).numpy()) == piece["crc32"]
            if piece["tensor"] not in tensors:
                shape = manifest["tensors"][piece["tensor"]]["shape"]
                tensors[piece["tensor"]] = value.new_full(shape, torch.nan if value.is_floating_point() else 0)
            tensors[piece["tensor"]][tuple(box)] = value
    return tensors


def assert_same_bits(ours, theirs):
    def as_bytes(tensors):
        return {
            name: (x.dtype, x.shape, x.reshape(-1).view(torch.uint8).numpy().tobytes()) for name, x in tensors.items()
        }

    assert ours.keys() == theirs.keys()
    assert [name for name, value in as_bytes(ours).items() if value != as_bytes({name: theirs[name]})[name]] == []


def flip_byte(path, place, bits=1):
    content = bytearray(path.read_bytes())
    content[place] ^= bits
    path.write_bytes(content)
