import pytest


@pytest.fixture(autouse=True)
def attempts_never_overlap(tmp_path):
    yield
    assert not (tmp_path / "overlap").exists()
