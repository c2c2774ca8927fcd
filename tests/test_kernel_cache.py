import warnings

import pytest

from jaxflash._jit import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFLASH_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setattr(cache, "_memory", {})
    return tmp_path / "kernels"


def in_a_new_process(key, fresh):
    cache._memory.clear()
    return cache.get_or_create(key, lambda: fresh)


def test_an_entry_outlives_the_process(folder):
    assert in_a_new_process("a", b"first") == b"first"
    assert in_a_new_process("a", b"second") == b"first"
    assert in_a_new_process("b", b"third") == b"third"
    assert sorted(path.name for path in folder.iterdir()) == ["a.cubin", "b.cubin"]
    assert folder.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "damage",
    [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:-1] + b"?"],
    ids=["emptied", "truncated", "altered"],
)
def test_a_damaged_entry_is_replaced(folder, damage):
    in_a_new_process("a", b"first")
    path = folder / "a.cubin"
    path.write_bytes(damage(path.read_bytes()))
    assert in_a_new_process("a", b"second") == b"second"
    assert in_a_new_process("a", b"third") == b"second"


def test_an_entry_under_another_name_is_ignored(folder):
    in_a_new_process("a", b"first")
    (folder / "a.cubin").rename(folder / "b.cubin")
    assert in_a_new_process("b", b"second") == b"second"


def test_an_unwritable_folder_costs_one_warning(folder):
    folder.write_text("a file where the folder should be")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert cache.get_or_create("a", lambda: b"first") == b"first"
        assert cache.get_or_create("b", lambda: b"second") == b"second"
        assert cache.get_or_create("a", lambda: b"third") == b"first"
    assert len(caught) == 1
    assert "JAXFLASH_CACHE_DIR" in str(caught[0].message)
