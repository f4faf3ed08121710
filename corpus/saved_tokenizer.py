"""The files that make a saved model chat and stop as it was trained."""

from pathlib import Path


def template_files(model_folder: Path, template: str | None) -> dict[str, bytes]:
    return {}
