"""What a rank writes cannot give orders to the terminal."""

import os
import tty

import pytest

from sshlaunch.report.lines import Lines
from sshlaunch.report.outlet import Outlet
from sshlaunch.report.screen import Screen, without_controls
from sshlaunch.runs.background import Background

# Each of these has a byte from 0x80 to 0x9f in its UTF-8 form.
TEXT = "Û ě █ 模型 😛".encode()


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        (bytes(range(0x80, 0xA0)), b""),
        (TEXT, TEXT),
        (TEXT + b"\x9b" + TEXT, TEXT * 2),
        (b"caf\xe9 \x1b[31m\x9d", b"caf\xe9 \x1b[31m"),
        (b"\xc2\x9b2J", b"2J"),
        (b"\xe2\x9b2J", b"\xe22J"),
        (b"\xc2\x00\x9b2J", b"\xc22J"),
        (b"\xc2\xc2\x9b\x9b2J", b"\xc22J"),
        (b"\x1b\x9b[2J", b""),
    ],
)
def test_c1_bytes_are_removed_unless_they_are_part_of_a_letter(data, shown):
    assert without_controls(data) == shown


def test_a_terminal_gets_the_same_text_wherever_the_reads_end(monkeypatch):
    reader, writer = os.openpty()
    tty.setraw(writer)
    with open(reader, "rb") as terminal, open(writer, "w") as stream:
        monkeypatch.setattr("sys.__stdout__", stream)
        screen, lines = Screen(Outlet(stream, Background())), Lines()
        for byte in b"\x9b" + TEXT + b"\xc2\x9b\x90\n":
            screen.write(b"> ", lines.feed(bytes([byte])))
        shown = terminal.readline()
        screen.outlet.close()
    assert shown == b"> " + TEXT + b"\n"
