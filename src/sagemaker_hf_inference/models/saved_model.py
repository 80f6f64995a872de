"""TensorFlow Serving's layout: a numbered folder for each version of a SavedModel."""

from pathlib import Path


def newest(folder: Path) -> Path | None:
    """The folder of the highest version, else `folder` if it is a SavedModel itself, else None."""
    found = [graph.parent for pattern in ("*", "saved_model/*") for graph in folder.glob(f"{pattern}/saved_model.pb")]
    versions = [place for place in found if place.name.isdecimal()]
    alone = folder if (folder / "saved_model.pb").exists() else None
    return max(versions, key=lambda place: int(place.name), default=alone)
