"""The manual's page on graphs prints what it shows."""

import re
import runpy
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs/graphs-in-python.md"


def test_its_programs_print_what_is_shown(capsys, tmp_path):
    blocks = re.findall(r"```(python|text)\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    script = tmp_path / "page.py"
    script.write_text("\n".join(text for kind, text in blocks if kind == "python"), encoding="utf-8")
    runpy.run_path(script)
    assert capsys.readouterr().out == "".join(text for kind, text in blocks if kind == "text") != ""
