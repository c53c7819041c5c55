"""The manual's page on graphs prints what it shows."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs/graphs-in-python.md"


def test_its_programs_print_what_is_shown(capsys):
    blocks = re.findall(r"```(python|text)\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    exec("\n".join(text for kind, text in blocks if kind == "python"), {})
    assert capsys.readouterr().out == "".join(text for kind, text in blocks if kind == "text") != ""
