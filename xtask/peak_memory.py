"""Measures the memory that a command takes."""

import subprocess
import sys


def peak_memory(command: list[str]) -> tuple[str, int]:
    """The output and peak resident bytes of a command.

    A child's peak includes its parent's size when it forked, so a small interpreter stands between the two.
    """
    probe = "import resource as r,subprocess as s,sys;s.run(sys.argv[1:],check=True);print(r.getrusage(-1).ru_maxrss)"
    lines = subprocess.run([sys.executable, "-c", probe, *command], check=True, stdout=subprocess.PIPE, text=True)
    output, _, peak = lines.stdout.strip().rpartition("\n")
    return output, int(peak) * (1 if sys.platform == "darwin" else 1024)
