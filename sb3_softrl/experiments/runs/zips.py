"""Read from a zip that may be damaged, or may unpack to far more than it holds."""

import zipfile
from pathlib import Path

from sb3_softrl.experiments.errors import ExperimentError, blame
from sb3_softrl.storage.archive import DAMAGE

_MAX_BYTES = 2**27


def read_members(path: Path, complaint: str, *names: str) -> dict[str, bytes]:
    """
    Unpack those of ``names`` that are in the zip.

    :param complaint: Follows the path in an error, as in "is damaged".
    """
    limit = min(_MAX_BYTES, 2**22 + 20 * path.stat().st_size)
    contents = {}
    with path.open("rb") as file, blame(f"{path} {complaint}", *DAMAGE), zipfile.ZipFile(file) as archive:
        for name in set(names).intersection(archive.namelist()):
            member = archive.getinfo(name)
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # no other heeds a read's size
                raise ExperimentError(f"{name} is compressed in an unknown way")
            if member.file_size > limit:
                raise ExperimentError(f"{name} unpacks to more than {limit >> 20} MiB")
            with archive.open(member) as content:
                contents[name] = content.read(member.file_size + 1)
    return contents
