"""Whatever state the compile cache is in, a run gets its kernels. Two tiny ones stand in for the engine's."""

import shutil

import numba
import numpy as np
import pytest

from sb3_softrl.engines.fast.kernels import compiling


def double(x):
    return 2 * x


def square(x):
    return x * x


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    return compiling._cache_folder()


@pytest.fixture
def start(cache, monkeypatch, capsys):
    """Load the kernels as a new process would. Gives how many came from the cache, and what the user was told."""

    def run():
        monkeypatch.setattr(compiling, "_KERNELS", [])
        dispatchers = [compiling.kernel(np.float64)(function) for function in (double, square)]
        kernels = compiling.load.__wrapped__()
        assert (kernels.double(3.0), kernels.square(3.0)) == (6, 9)
        return sum(len(one.stats.cache_hits) for one in dispatchers), capsys.readouterr().err

    return run


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def zero_a_part(path):
    data = path.read_bytes()
    third = len(data) // 3
    path.write_bytes(data[:third] + bytes(third) + data[2 * third :])


def make_unreadable(path):
    """A folder can't be read as a file, even by root."""
    path.unlink()
    path.mkdir()


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("*.nbc", cut_short),
        ("*.nbc", zero_a_part),
        ("*.nbc", make_unreadable),
        ("*.nbi", cut_short),
        ("*.nbi", lambda path: path.unlink()),
        ("checksum", zero_a_part),
    ],
)
def test_a_damaged_cache_is_rebuilt_once(name, damage, cache, start):
    start()
    damage(min(cache.rglob(name)))
    loaded, told = start()
    assert loaded == 0 and f"once. The result is kept in {cache}" in told
    assert start() == (2, "")


def test_a_full_disk_costs_only_the_cache(start, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("numba.core.caching.IndexDataCacheFile._save_data", full)
        assert "NUMBA_CACHE_DIR to a writable folder with free space: [Errno 28] No space left" in start()[1]
    assert start()[0] == 0
    assert start() == (2, "")


def test_a_cache_folder_that_cannot_be_made_costs_only_the_cache(cache, start):
    start()
    shutil.rmtree(cache.parent)
    cache.parent.touch()
    loaded, told = start()
    assert loaded == 0 and "set NUMBA_CACHE_DIR to a writable folder" in told
