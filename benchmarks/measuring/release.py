"""The latest release's source, to measure today's against."""

import shutil
import subprocess
from pathlib import Path

from measuring.results import ROOT

RELEASE = "9dd025b"


def released_source(folder: Path) -> Path:
    if not (folder / "src").exists():
        archive = folder.with_suffix(".tar")
        subprocess.run(["git", "archive", "-o", archive, RELEASE, "src"], cwd=ROOT, check=True)
        shutil.unpack_archive(archive, folder)
    return folder / "src"
