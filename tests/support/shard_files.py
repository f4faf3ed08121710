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
            assert zlib.crc32(value.view(torch.uint8).numpy()) == piece["crc32"]
            if piece["tensor"] not in tensors:
                tensors[piece["tensor"]] = value.new_full(manifest["tensors"][piece["tensor"]]["shape"], torch.nan)
            tensors[piece["tensor"]][tuple(box)] = value
    return tensors


def flip_byte(path, place, bits=1):
    content = bytearray(path.read_bytes())
    content[place] ^= bits
    path.write_bytes(content)
