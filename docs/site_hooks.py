"""What mkdocs.yml cannot say: pages from outside docs/, and where a pass is described."""

from __future__ import annotations

import os
import re
import textwrap
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).resolve().parents[1]
_LINK = re.compile(r"\]\(([^)#:\s]+)[)#]")


class Listing(File):
    """A file that is not Markdown, shown as a page of highlighted text."""

    def is_documentation_page(self) -> bool:
        return True

    @property
    def content_string(self) -> str:
        language = Path(self.src_uri).suffix[1:]
        text = super().content_string
        return f"---\nsearch:\n  exclude: true\n---\n# {self.src_uri}\n\n`````{language}\n{text}\n`````\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Names each file by its path in the repository, and adds those outside docs/ that a page links to.

    MkDocs then resolves a link as a reader of the repository does, so one check covers both.
    """

    def add(path: str, address: str, kind: type[File] = File) -> File:
        inclusion = InclusionLevel.INCLUDED if path.startswith("docs/") else InclusionLevel.NOT_IN_NAV
        files.append(file := kind(path, str(ROOT), config.site_dir, False, dest_uri=address, inclusion=inclusion))
        return file

    for file in [one for one in files if one.src_dir == config.docs_dir]:
        files.remove(file)
        if file.inclusion.is_included():
            add(f"docs/{file.src_uri}", file.dest_uri)
    for path in ROOT.glob("*.md"):
        add(path.name, f"{path.stem.lower()}.html")
    for page in files.documentation_pages():
        for link in _LINK.findall(page.content_string):
            target = Path(os.path.normpath(ROOT / page.src_uri / ".." / link))
            if target.is_file() and target.is_relative_to(ROOT):
                path = target.relative_to(ROOT).as_posix()
                if files.get_file_from_path(path) is None:
                    add(path, f"source/{path}.html", Listing)
    return files


class DescribePasses(griffe.Extension):
    """A pass with a file of its own is described by that file's docstring, to which the function's only adds."""

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        if not func.path.startswith("yafsdp_compile.passes."):
            return
        owners = (func.parent, func) if func.name == func.parent.name else (func,)
        if parts := [part for one in owners if one.docstring for part in one.docstring.value.split("\n\n")]:
            # After an empty first line, the summary sets the margin, so a graph keeps its indentation.
            func.docstring = griffe.Docstring("\n" + "\n\n".join(map(_graph_as_code, parts)), parent=func)


def _graph_as_code(paragraph: str) -> str:
    """A graph is set in columns. The formatter takes away its indentation if no sentence follows it."""
    return textwrap.indent(paragraph, "    ") if re.match(r"\S.*\S {3,}\S", paragraph.splitlines()[-1]) else paragraph
