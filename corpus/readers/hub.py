"""Datasets of the Hugging Face hub, as local Arrow files."""

from pathlib import Path

from filelock import FileLock

from ...errors import UserError


def hub_files(name: str, subset: str | None, split: str, folder: str | None, cache_dir: str | None) -> tuple[Path, ...]:
    """Files in the cache of `datasets` that hold just the rows of `split`, in order."""
    import datasets

    try:
        rows = datasets.load_dataset(name, subset, folder, split=split, cache_dir=cache_dir, keep_in_memory=False)
        if "[" in split and rows.cache_files:
            # A slice is only a view of its split's files. This writes its rows once, to a file beside them.
            with FileLock(Path(rows.cache_files[0]["filename"]).with_name("slices.lock")):
                rows = rows.flatten_indices()
    except Exception as error:  # the network, the hub and each file format have their own kinds
        cause = " ".join(f"{error} {error.__cause__ or ''}".split())
        raise UserError(
            f"Cannot load split `{split}` of the hub dataset `{name}` ({cause}). Check `hf_hub_url`, `subset`, `split` "
            "and `folder`. A private or gated dataset needs HF_TOKEN, and a mirror HF_ENDPOINT. "
            "Or download its files and give their `file_name`."
        ) from None
    return tuple(Path(file["filename"]) for file in rows.cache_files) if len(rows) else ()
