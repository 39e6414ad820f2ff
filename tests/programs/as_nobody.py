"""Runs a command as an ordinary user. Start it as root, in a mount namespace of its own.

Python or the checkout may lie in a private home. In the namespace, such a folder is covered by
an empty one that holds just those two.
"""

import os
import subprocess
import sys
from pathlib import Path

NOBODY = 65534
needed = {Path(sys.base_prefix), Path(sys.prefix), Path(__file__).parents[2]}
handles = {path: os.open(path, os.O_PATH) for path in sorted(map(Path.resolve, needed))}
for path, handle in handles.items():
    for parent in reversed(path.parents):
        if parent.exists() and not parent.stat().st_mode & 0o001:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "none", parent], check=True)
    path.mkdir(parents=True, exist_ok=True)
    source = f"/proc/{os.getpid()}/fd/{handle}"
    subprocess.run(["mount", "--no-canonicalize", "--bind", source, path], check=True)
os.setgroups([])
os.setgid(NOBODY)
os.setuid(NOBODY)
os.execvp(sys.argv[1], sys.argv[1:])
