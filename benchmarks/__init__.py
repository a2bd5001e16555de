"""sshlaunch against its peers, on real OpenSSH hosts in network namespaces. See `python -m benchmarks -h`."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# The hosts are the test suite's, whose helpers import each other as `support`.
sys.path.append(str(ROOT / "tests"))
