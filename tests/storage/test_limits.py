"""A small file cannot make `safe=True` build anything large, and a damaged one gets a plain error."""

import io
import json
import zipfile

import numpy as np
import pytest
import torch as th

from sb3_softrl import load
from sb3_softrl.storage import limits
from tests.support import small, weights


def edited(name="KLPPO", members=None, method=zipfile.ZIP_DEFLATED, model=None, **sections):
    (model or small(name)).save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(file := io.BytesIO(), "w", method) as target:
        manifest = json.loads(source.read("manifest.json"))
        for section, entries in sections.items():
            manifest[section].update(entries)
        content = {member: source.read(member) for member in source.namelist()}
        for member, data in {**content, "manifest.json": json.dumps(manifest), **(members or {})}.items():
            target.writestr(member, data)
    return file


def array(length, dtype="float64"):
    return {"$": "array", "dtype": dtype, "shape": [length], "items": [1]}


def network(**policy_kwargs):
    return {"arguments": {"policy_kwargs": policy_kwargs}}


@pytest.fixture
def nothing_large_is_filled(monkeypatch):
    for owner, name, size in [(th.nn.init, "kaiming_uniform_", th.numel), (np, "full", np.prod)]:

        def checked(first, *args, fill=getattr(owner, name), size=size, **kwargs):  # noqa: B008
            assert size(first) < 10**6
            return fill(first, *args, **kwargs)

        monkeypatch.setattr(owner, name, checked)


@pytest.mark.parametrize(
    ("name", "sections", "message"),
    [
        ("KLPPO", network(net_arch=[6000, 6000]), "larger networks than its [\\d,]+ saved numbers"),
        ("KLPPO", network(net_arch=[1] * 50_000), "larger networks"),
        ("KLPPO", network(net_arch=[10**15]), "larger networks|cannot be built"),
        ("SoftQL", network(n_critics=10**9), "larger networks"),
        ("SoftQL", network(net_arch=[8], n_components=10**7), "larger networks"),
        ("SoftDQN", {"spaces": {"observation_space": {"$": "Discrete", "n": 10**7}}}, "larger networks"),
        ("SoftPG", {"spaces": {"action_space": {"$": "MultiBinary", "n": 10**7}}}, "larger networks"),
        ("KLPPO", {"state": {"junk": array(2 * 10**8)}}, "arrays .* over 128 MiB"),
        ("KLPPO", {"state": {"junk": [array(10**7)] * 20}}, "arrays .* over 128 MiB"),
        ("KLPPO", {"state": {"junk": {"$": "Box", "low": 0, "high": 1, "shape": [10**9]}}}, "not a stock value"),
        ("KLPPO", {"arguments": {"n_steps": 1e12}}, "n_steps=1000000000000.0, and the limit is 10,000,000"),
        ("KLPPO", {"arguments": {"n_steps": 10**7}, "state": {"n_envs": 10**5}}, "n_steps"),
        ("SoftDQN", {"arguments": {"buffer_size": 10**12}}, "pass a lower buffer_size="),
        ("SoftQL", {"arguments": {"n_particles": 10**9}}, "n_particles"),
        ("KLPPO", {"parts": {"random": {}}}, "cannot be built"),
    ],
)
def test_a_manifest_that_asks_for_too_much_is_refused(name, sections, message, nothing_large_is_filled):
    with pytest.raises(ValueError, match=message):
        load(edited(name, **sections), safe=True)


def test_the_caller_may_choose_a_size_and_a_real_large_model_loads():
    assert load(edited("SoftDQN", arguments={"buffer_size": 10**12}), safe=True, buffer_size=5).buffer_size == 5
    model = small("SoftDQN", policy_kwargs={"net_arch": [512, 512]}, buffer_size=10**7)
    np.testing.assert_array_equal(weights(load(edited(model=model), safe=True)), weights(model))


def zipped(name, content):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(name, content)
    return file.getvalue()


@pytest.mark.parametrize("within", [[], ["policy.pth"], ["policy.pth", "prior.zip"]])
def test_a_file_that_unpacks_to_too_much_is_refused(within):
    name, content = "data", bytes(2**25)
    for outer in within:
        name, content = outer, zipped(name, content)
    with pytest.raises(ValueError, match=r"unpacks to over \d+ MiB"):
        load(edited(members={name: content}), safe=True)


def test_priors_nest_only_so_deep(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NESTED_PRIORS", 1)
    model = small("SoftPG", prior=small("TRPO"))
    assert load(edited(model=model), safe=True).prior is not None
    with pytest.raises(ValueError, match="nested over 1 deep"):
        load(edited(model=small("SoftPG", prior=model)), safe=True)


def test_a_tensor_must_hold_its_numbers(nothing_large_is_filled):
    th.save({"weight": th.zeros(1).expand(6000, 6000)}, file := io.BytesIO())
    with pytest.raises(ValueError, match="without the numbers to fill it"):
        load(edited(members={"policy.pth": file.getvalue()}, **network(net_arch=[6000, 6000])), safe=True)


@pytest.mark.parametrize("safe", [False, True])
def test_any_flipped_bit_in_the_index_gives_a_plain_error_or_the_same_model(safe):
    (model := small("SoftPG")).save(file := io.BytesIO())
    content, refused = file.getvalue(), 0
    rng = np.random.default_rng(0)
    for position in range(content.rindex(b"PK\x01\x02"), len(content)):
        damaged = bytearray(content)
        damaged[position] ^= 1 << rng.integers(8)
        try:
            np.testing.assert_array_equal(weights(load(io.BytesIO(damaged), safe=safe)), weights(model))
        except ValueError as error:
            assert "damaged" in str(error) or "manifest.json of over" in str(error) or "unpacks" in str(error)
            refused += 1
    assert refused > 30


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize(
    "content", [b"", b"not weights", zipped("archive/data.pkl", "x")], ids=["empty", "text", "zip"]
)
def test_weights_that_are_none_give_a_plain_error(content, safe):
    with pytest.raises(ValueError, match="truncated or damaged"):
        load(edited(members={"policy.pth": content}), safe=safe)
