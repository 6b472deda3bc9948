"""The examples in the README and the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page, language="python"):
    text = PAGES[page].read_text("utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def run(block, **names):
    """Gives the names that it leaves."""
    exec(block, names)
    return names
