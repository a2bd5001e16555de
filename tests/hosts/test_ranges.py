import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sshlaunch.errors import InputError
from sshlaunch.hosts import expand, fold, fold_numbers, parse_numbers

seeded = settings(derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("a", "a"),
        ("b,a b", "b a b"),
        ("n[008-010,012]", "n008 n009 n010 n012"),
        ("n[9-11]", "n9 n10 n11"),
        ("n[098-101]", "n098 n099 n100 n101"),
        ("n[99-101,01]", "n99 n100 n101 n01"),
        ("n[3,1-2]", "n3 n1 n2"),
        ("r[1-2]n[1-2]", "r1n1 r1n2 r2n1 r2n2"),
        ("a[1-2]b[1-2]c[1]", "a1b1c1 a1b2c1 a2b1c1 a2b2c1"),
        ("n[1-2]-ib.example.com,big", "n1-ib.example.com n2-ib.example.com big"),
        ("192.0.2.[1, 3]", "192.0.2.1 192.0.2.3"),
        ("", ""),
    ],
)
def test_ranges_expand_in_written_order_with_their_padding(text, names):
    assert expand(text) == names.split()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n[3-1]", "runs backwards; write 1-3"),
        ("n[1-3", "do not pair up"),
        ("n1-3]", "do not pair up"),
        ("n[[1-2]]", "do not pair up"),
        ("n[]", "not a list of numbers"),
        ("n[a-c]", "not a list of numbers"),
        ("n[1-]", "not a list of numbers"),
        ("n[1:4]", "not a list of numbers"),
        ("n[١-٢]", "not a list of numbers"),
        ("n[" + "9" * 19 + "]", "18 digits"),
        ("n" * 255 + "[1-2]", "255 characters"),
    ],
)
def test_a_faulty_range_is_an_error(text, message):
    with pytest.raises(InputError, match=message):
        expand(text)


@pytest.mark.parametrize("text", ["n[1-999999999]", "a[1-999]b[1-999]c[1-999]", "n" + "[0-9]" * 200])
def test_a_huge_range_is_refused_before_it_is_built(text):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="limit of 65,536 hosts"):
            expand(text)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_the_host_limit_covers_the_whole_list():
    assert len(expand("n[1-65535],a")) == 65_536
    with pytest.raises(InputError, match="limit of 65,536 hosts"):
        expand("n[1-65535],a,b")


@pytest.mark.parametrize(
    ("names", "text"),
    [
        ("node2 node3 node4 big node7", "node[2-4,7],big"),
        ("n10 n9 n8", "n[8-10]"),
        ("n008 n009 n010", "n[008-010]"),
        ("n1 n02 n2", "n[1-2,02]"),
        ("n1-ib n2-ib n3", "n[1-2]-ib,n3"),
        ("box:2201 box:2202 2001:db8::5 [::1]:22", "box:2201,box:2202,2001:db8::5,[::1]:22"),
        ("", ""),
    ],
)
def test_names_fold_into_ranges(names, text):
    assert fold(names.split()) == text


def test_numbers_fold_into_ranges():
    assert fold_numbers([7, 0, 1, 2, 4, 5, 6, 6, 10]) == "0-2,4-7,10"


def test_a_list_of_ranks_is_read():
    assert parse_numbers("0, 4-7,5") == {0, 4, 5, 6, 7}


@pytest.mark.parametrize("text", ["", "x", "-1", "1,,2", "7-4", "0-99999999999", "0-999999,0-999999"])
def test_a_faulty_or_huge_list_of_ranks_is_an_error(text):
    with pytest.raises(InputError):
        parse_numbers(text)


@seeded
@given(
    st.sets(
        st.tuples(st.sampled_from(["", "n", "r1n"]), st.text("019", max_size=3), st.text("a", max_size=1))
    )
)
def test_folding_loses_no_name(parts):
    names = {"".join(part) for part in parts} - {""}
    assert sorted(expand(fold(names))) == sorted(names)


@seeded
@given(st.text())
def test_any_label_can_be_folded(label):
    assert fold([label]) == label


@seeded
@given(st.sets(st.integers(0, 120), min_size=1))
def test_folding_loses_no_number(numbers):
    assert parse_numbers(fold_numbers(numbers)) == numbers


@seeded
@given(st.lists(st.sampled_from(["n", "[", "]", "[1-3]", "[07,9]", "-", ",", "1", " "])).map("".join))
def test_any_text_expands_fully_or_is_refused(text):
    try:
        names = expand(text)
    except InputError as error:
        assert str(error).isprintable()
    else:
        assert all(name and not set(name) & set("[], ") for name in names)
