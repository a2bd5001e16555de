"""A rank that holds its GPU until a file appears, and says when it began and ended."""

import os
import sys
import time

os.write(1, f"began {time.monotonic()}\n".encode())
while not os.path.exists(sys.argv[1]):
    time.sleep(0.1)
os.write(1, f"ended {time.monotonic()}\n".encode())
