import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sshlaunch.errors import InputError
from sshlaunch.inputs.jsonc import Number, dumps, read_object
from sshlaunch.textfile import TextFile

seeded = settings(derandomize=True, database=None, deadline=None)


def read(text):
    return {member.key: member.value for member in read_object(TextFile("base.json", text))}


def test_comments_and_trailing_commas_are_read():
    text = """// it's "quoted
    { # hash
      "url": "http://a/*b*/#c,]", /* one,
      two } */ "list":\u00a0[true, null, /* last */ ],
    } // end"""
    assert read(text) == {"url": "http://a/*b*/#c,]", "list": [True, None]}


@pytest.mark.parametrize("text", ["1e-5", "1.0", "1E+3", "-0", "0.10", "1" * 40, "NaN", "-Infinity"])
def test_numbers_stay_as_typed(text):
    assert read(f'{{"k": {text}}}') == {"k": Number(text)}


def test_a_key_may_recur_in_different_objects():
    assert read('{"a": {"a": true}, "b": [{"a": null}, {"a": null}]}')["a"] == {"a": True}


def test_members_know_their_lines():
    members = read_object(TextFile("base.json", '{"a": {\n"b": 1},\n/*\n*/ "b"\n: 2}'))
    assert [member.where for member in members] == ["base.json, line 1", "base.json, line 4"]


@pytest.mark.parametrize(
    ("text", "line", "problem"),
    [
        ('{\n"lr": 1,\n"lr": 2}', 3, "the key 'lr' is given twice, on line 2 and line 3"),
        ('{"a": {"b": 1,\n"\\u0062": 2}}', 2, "the key 'b' is given twice"),
        ("// list\n[1, 2]", 2, "not a JSON object"),
        ('"text"', 1, "not a JSON object"),
        ("# config\nlr: 0.1\n", 2, "must end in .yaml or .toml"),
        ("[train]\nlr = 0.1\n", 1, "must end in .yaml or .toml"),
        ("// nothing\n", 1, "the file is empty"),
        ('{/*\n*/"a": 1\n"b": 2}', 3, "expecting ',' delimiter"),
        ("{\n'a': 1}", 2, "double quotes"),
        ('{\n"a": True}', 2, "expecting value"),
        ('{\n"a": 1\n\n', 2, "expecting ',' delimiter"),
        ('{\n"a": "b\n"}', 2, "not closed on its line"),
        ('{\n"a": "b\tc"}', 2, "control character"),
        ('{\n"C:\\data": 1}', 2, "escape"),
        ('{"a": 1}\n{"a": 2}', 2, "extra data"),
        ("{,}", 1, "expecting"),
        ('{"a": [,]}', 1, "expecting"),
        ('{"a": [1,,]}', 1, "expecting"),
        ('{"a": 1/**/2}', 1, "expecting"),
        ('{"a": 1}\n/* b', 2, "comment is never closed"),
        pytest.param('{"a":\n' + "[" * 100_000, 2, "limit of 100 levels", id="deep"),
        pytest.param('{"a": ' + "9" * 5000 + "}", 1, "400 digits", id="digits"),
        ('{"a": [-1e999999999]}', 1, "exponent of 999"),
    ],
)
def test_a_fault_is_reported_with_file_line_and_form(text, line, problem):
    with pytest.raises(InputError, match=rf"^base\.json, line {line}\b") as caught:
        read(text)
    assert problem in str(caught.value)
    assert "Expected one JSON object" in str(caught.value)


def test_a_fault_in_a_long_line_is_shown():
    with pytest.raises(InputError, match=r"column 5016: .*\n.*oops"):
        read('{"a": "' + "x" * 5000 + '", "b": oops}')


def test_values_nest_as_deep_as_the_limit():
    text = '{"a": ' + "[" * 99 + "]" * 99 + "}"
    assert dumps(read(text), strict=True) == text


TEXT = st.text(st.sampled_from('"\\/*#,:]}\n') | st.characters(codec="utf-8"), max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@seeded
@given(st.dictionaries(TEXT, VALUES, max_size=4), st.sampled_from(["", ' // "a": [', "/* ,} */", " # '"]))
def test_comments_and_trailing_commas_never_change_a_value(values, comment):
    lines = json.dumps(values, indent=1, ensure_ascii=False).split("\n")
    lines[:-1] = [line if line.endswith(tuple(",[{")) else line + "," for line in lines[:-1]]
    assert dumps(read(f"{comment}\n".join(lines)), strict=True) == json.dumps(values)


PIECES = [*'{}[]:"\\1-e. x\n\x1b', '"a":', ',"b"', ",1", "null"]


@settings(seeded, max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join))
def test_text_without_comments_or_trailing_commas_is_judged_as_the_standard_decoder_does(middle):
    text = '{"k":' + middle + "}"
    try:
        expected = json.loads(text)
    except ValueError:
        with pytest.raises(InputError) as caught:
            read(text)
        assert str(caught.value).replace("\n", "").isprintable()
    else:
        assert json.loads(dumps(read(text), strict=False)) == expected
