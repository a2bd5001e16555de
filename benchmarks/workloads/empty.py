"""The least that proves a rank ran."""

import os

rank = os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
os.write(1, f"ran rank={rank} host={os.uname().nodename}\n".encode())
