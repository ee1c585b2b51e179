"""Writes the table of all keys in docs/config.md, from the comments of conf/trainer_defaults.yaml."""

import re
from pathlib import Path

from trainer.config.reference import described_keys

ROOT = Path(__file__).resolve().parents[1]


def reference() -> str:
    """The page as it should be."""
    keys = described_keys(ROOT / "conf" / "trainer_defaults.yaml")
    rows = "".join(
        f"| `{key}` | `{default}` | {meaning.replace('*', chr(92) + '*')} |\n" for key, default, meaning in keys
    )
    page = (ROOT / "docs" / "config.md").read_text()
    return re.sub(
        r"(## All keys\n.*?\|---\|\n)(\|[^\n]*\n)*", lambda table: table[1] + rows, page, count=1, flags=re.DOTALL
    )


if __name__ == "__main__":
    (ROOT / "docs" / "config.md").write_text(reference())
