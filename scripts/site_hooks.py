"""MkDocs' hooks. The pages link to the changelog and the examples as plain files, so the site gets a page of each."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
LANGUAGES = {".py": "python", ".yaml": "yaml"}


def on_files(files: Files, config: Any) -> Files:
    changelog = (ROOT / "CHANGELOG.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "changelog.md", content=changelog))
    for folder in sorted(filter(Path.is_dir, (ROOT / "examples").iterdir())):
        files.append(File.generated(config, f"source/{folder.name}.md", content=listing(folder)))
    return files


def listing(folder: Path) -> str:
    sources = [*sorted(folder.glob("*.py")), *sorted(folder.glob("conf/**/*.yaml"))]
    blocks = (
        f"## {path.relative_to(folder)}\n\n```{LANGUAGES[path.suffix]}\n{path.read_text()}```\n" for path in sources
    )
    return "\n".join([f"# examples/{folder.name}\n", *blocks])


def on_page_markdown(markdown: str, **_: Any) -> str:
    markdown = markdown.replace("](../CHANGELOG.md)", "](changelog.md)")
    return re.sub(r"\]\(\.\./examples/(\w+)[^)]*\)", r"](source/\1.md)", markdown)
