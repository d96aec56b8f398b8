"""Freeze the Python in the manual as it stands at a release: python -m tests.manual.record"""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
RECORD = Path(__file__).with_name("released.txt")
HEADING = "=== "


def blocks(page):
    text = (ROOT / page).read_text("utf-8") if (ROOT / page).exists() else ""
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def released():
    """The recorded blocks of each page."""
    pages = {}
    for page, block in re.findall(rf"^{HEADING}(\S+)\n(.*?)(?=^{HEADING}|\Z)", RECORD.read_text("utf-8"), re.S | re.M):
        pages.setdefault(page, []).append(block)
    return pages


if __name__ == "__main__":
    pages = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))]
    RECORD.write_text("".join(f"{HEADING}{page}\n{block}" for page in pages for block in blocks(page)), "utf-8")
