import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sshlaunch.agent import wire

seeded = settings(derandomize=True, database=None, deadline=None)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
frames = st.tuples(st.fixed_dictionaries({"type": st.text(), "value": values}), st.binary(max_size=300))


@seeded
@given(st.lists(frames, max_size=6), st.integers(1, 200))
def test_frames_survive_any_split(sent, size):
    stream = b"".join(wire.encode(*frame) for frame in sent)
    decoder = wire.Decoder()
    got = [
        frame for start in range(0, len(stream), size) for frame in decoder.feed(stream[start : start + size])
    ]
    assert got == sent


@seeded
@given(st.binary(max_size=60), st.binary(max_size=20))
def test_any_header_is_a_message_or_a_wire_error(header, body):
    try:
        [(message, got)] = wire.Decoder().feed(struct.pack("!II", len(header), len(body)) + header + body)
    except wire.WireError as error:
        assert "expected a message" in str(error)
    else:
        assert isinstance(message["type"], str) and got == body


@seeded
@given(frames, st.data())
def test_a_truncated_frame_yields_nothing(frame, data):
    stream = wire.encode(*frame)
    assert wire.Decoder().feed(stream[: data.draw(st.integers(0, len(stream) - 1))]) == []


def test_text_in_place_of_a_frame_is_refused_before_it_is_buffered():
    with pytest.raises(wire.WireError, match="Welcome"):
        wire.Decoder().feed(b"Welcome to the cluster")


@pytest.mark.parametrize("header", [b"[]", b"{}", b'{"type": 1}', b"[" * 100_000, b"\xff"], ids=range(5))
def test_a_header_that_is_no_message_is_refused(header):
    with pytest.raises(wire.WireError):
        wire.Decoder().feed(struct.pack("!II", len(header), 0) + header)
