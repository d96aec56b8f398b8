"""Draws the formulas and copies in the examples, so that reading the site needs neither a network nor JavaScript."""

import html
import re
from pathlib import Path
from typing import Any

import ziamath
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
_SIZE = 20  # the units of a picture in one em
ziamath.config.svg2 = False  # No glyph is shared by its id, so the pictures of a page cannot clash.
ziamath.config.precision = 2


def _drawn(match: re.Match[str]) -> str:
    tag, source = match[1], html.unescape(match[2]).strip()
    svg = ziamath.Latex(source, size=_SIZE, inline=tag == "span", color="currentColor").svg()
    _, top, width, height = map(float, re.findall(r'viewBox="(.*?)"', svg)[0].split())
    style = f"width:{1.1 * width / _SIZE:.2f}em;height:{1.1 * height / _SIZE:.2f}em;max-width:100%"
    style += f";vertical-align:{-1.1 * (top + height) / _SIZE:.2f}em"
    svg = svg.replace("<svg ", f'<svg role="img" aria-label="{html.escape(source)}" style="{style}" ', 1)
    return svg if tag == "span" else f'<p style="text-align:center">{svg}</p>'


def on_files(files: Files, config: MkDocsConfig) -> None:
    for script in (Path(config.docs_dir).parent / "examples").glob("*.py"):
        files.append(File.generated(config, f"examples/{script.name}", abs_src_path=str(script)))


def on_page_markdown(markdown: str, **_: Any) -> str:
    """In the repository the examples stand beside the pages' folder, and on the site inside it."""
    return re.sub(r"\]\(\.\./((\.\./)*examples/)", r"](\1", markdown)


def on_page_content(content: str, **_: Any) -> str:
    return _FORMULA.sub(_drawn, content)
