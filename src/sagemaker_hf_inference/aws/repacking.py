"""Pack a model again, to change its script."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models import archive
from sagemaker_hf_inference.models.contents import ARCHIVE_NOTE
from sagemaker_hf_inference.models.source import LocalModel, download_from_s3, unwrap


@dataclass(frozen=True)
class Repacked:
    """A model that is yet to be packed again. Until then nothing is downloaded, so a dry run is quick."""

    source: str  # a folder, an archive or an s3:// URI
    old_script: Collection[str] = ()  # the files that go, and with them all of code/
    new_script: LocalModel | None = None  # a folder with only code/

    def write(self, scratch: Path) -> Path:
        """Write the archive in `scratch`, and give its path."""
        output, path = scratch / "repacked.tar.gz", Path(self.source).expanduser()
        if self.source.startswith("s3://"):
            files = _as_stored(download_from_s3(self.source, scratch / "download"), scratch)
        elif path.is_file():
            files = _as_stored(path, scratch)
        else:
            files = archive.files_to_pack(unwrap(path, Settings()), output, None)
        if self.old_script:
            files = {name: file for name, file in files.items() if not self._is_of_the_old_script(name)}
        if self.new_script:
            code = archive.files_to_pack(Path(self.new_script.folder), output, self.new_script.script)
            # The model may lie in the script's folder, and goes in once.
            files |= {name: file for name, file in code.items() if file.resolve() != path.resolve()}
        archive.write(files, output, self.source)
        return output

    def _is_of_the_old_script(self, name: str) -> bool:
        return name in self.old_script or name.startswith("code/")


def _as_stored(path: Path, scratch: Path) -> dict[str, Path]:
    """Every file of an archive or a download. Its owner chose them, so none is left out as it would be of a folder."""
    folder = unwrap(archive.unpack(path, scratch / "model") if path.is_file() else path, Settings())
    archive.require_known_format(folder)
    files = (Path(place, name) for place, _, names in os.walk(folder, followlinks=True) for name in names)
    return {str(file.relative_to(folder)): file for file in files if file.is_file() and file != folder / ARCHIVE_NOTE}
