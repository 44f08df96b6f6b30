"""The files that hold a model's external data. A model may name files in its own folder, and no others."""

import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from cudaep.errors import ModelError
from cudaep.graph.files import File
from cudaep.graph.formats import refuse_lfs_pointer


class DataFiles:
    """Opens each file once. `folders` overrides `folder` for single tensors, by name and location."""

    def __init__(self, folder: str | None, folders: Mapping[tuple[str, str], str]) -> None:
        self.opened: dict[tuple[str, str], File] = {}
        self._folder = folder
        self._folders = folders

    def open(self, tensor: str, location: str) -> File:
        folder = self._folders.get((tensor, location), self._folder)
        if folder is None:
            raise ModelError(
                f"its data is in the external file {location!r}, and a model given in memory has no folder. "
                "Pass the model's path, or data_folder."
            )
        if (folder, location) not in self.opened:
            file = self.opened[folder, location] = File(_checked_path(folder, location))
            refuse_lfs_pointer(file, file.size, file.path)
        return self.opened[folder, location]

    def close(self) -> None:
        for file in self.opened.values():
            file.close()


def _checked_path(folder: str, location: str) -> str:
    relative = PurePosixPath(location)
    if not location or "\0" in location or relative.is_absolute() or ".." in relative.parts:
        raise ModelError(
            f"its external data location {location!r} is not accepted: it must be a path inside the model's "
            "folder, relative and without '..'. Save the model again with its data beside it."
        )
    path = os.path.join(folder, location)
    real = Path(os.path.realpath(path))
    if not any(real.is_relative_to(root) for root in _roots(Path(os.path.realpath(folder)))):
        raise ModelError(
            f"{path} is a link to {real}, outside the model's folder. Copy or hard-link the file into the folder."
        )
    return path


def _roots(folder: Path) -> list[Path]:
    """The folder, and, if it is in a Hugging Face snapshot, the blob stores of its repository and its cache."""
    snapshots = [parent for parent in folder.parents if parent.name == "snapshots"]
    return [folder, *(owner / "blobs" for found in snapshots for owner in found.parents[:2])]
