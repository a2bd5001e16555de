"""Usage: flood.py LINES. Writes that many lines of 100 bytes, so cheaply that only their delivery counts."""

import os
import sys

BLOCK = 1000

block = (os.uname().nodename.ljust(99, ".") + "\n").encode() * BLOCK
for _ in range(int(sys.argv[1]) // BLOCK):
    sys.stdout.buffer.write(block)
