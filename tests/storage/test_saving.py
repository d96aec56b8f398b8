import io
import json
import resource
import signal
import subprocess
import sys
import threading
import zipfile

import numpy as np
import pytest
import sb3_contrib
import torch as th
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.save_util import load_from_zip_file

import sb3_softrl
from sb3_softrl import KLPPO, TRPO, SoftDQN, SoftPG, load
from tests.support import ALL, BOX, Noise, observations, on_every_engine, outputs, small, weights


def rewrite(path, member, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    data = json.loads(members[member])
    change(data)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {**members, member: json.dumps(data)}.items():
            archive.writestr(name, content)


@on_every_engine
@pytest.mark.parametrize("safe", [False, True])
def test_load_picks_the_class_and_restores_the_model(name, engine, safe, tmp_path):
    model = small(name, engine=engine, gamma=0.9, temperature="lin_0.5").learn(32)
    model.save(tmp_path / "agent")
    loaded = load(tmp_path / "agent", device="cpu", safe=safe)
    assert type(loaded) is type(model)
    assert (loaded.gamma, loaded.temperature, loaded.num_timesteps) == (0.9, "lin_0.5", 32)
    np.testing.assert_array_equal(weights(loaded), weights(model))
    np.testing.assert_array_equal(outputs(loaded, observations(model)), outputs(model, observations(model)))


@pytest.mark.parametrize("name", ALL)
def test_the_file_is_an_sb3_zip_with_a_plain_manifest(name):
    model, file = small(name, gamma=0.9).learn(32), io.BytesIO()
    model.save(file)
    data, params, _ = load_from_zip_file(file)
    assert data["gamma"] == 0.9 and data["observation_space"] == model.observation_space and "policy" in params
    other = small(name, seed=1)
    other.set_parameters(file)
    np.testing.assert_array_equal(weights(other), weights(model))

    manifest = json.loads(zipfile.ZipFile(file).read("manifest.json"), parse_constant=pytest.fail)
    assert (manifest["format_version"], manifest["algorithm"], manifest["pickled"]) == (2, name, {})
    assert manifest["versions"]["numpy"] == np.__version__
    assert manifest["arguments"]["gamma"] == 0.9 and "num_timesteps" in manifest["state"]
    assert manifest["spaces"]["observation_space"]["$"] == "Box"


def test_the_wrong_class_is_named(tmp_path):
    small("TRPO").save(tmp_path / "trpo")
    with pytest.raises(ValueError, match="holds a TRPO model, not a KLPPO"):
        KLPPO.load(tmp_path / "trpo")
    for peer in (PPO, sb3_contrib.TRPO):
        with pytest.raises(ValueError, match="holds sb3_softrl's TRPO"):
            peer.load(tmp_path / "trpo")
    DQN("MlpPolicy", Noise(), buffer_size=1).save(tmp_path / "dqn")
    with pytest.raises(ValueError, match="not saved by sb3_softrl"):
        SoftDQN.load(tmp_path / "dqn")


class Extended(SoftPG):
    pass


def test_a_subclass_is_found_and_its_parent_warns(tmp_path):
    Extended("MlpPolicy", Noise()).save(tmp_path / "agent")
    assert type(load(tmp_path / "agent")) is Extended
    with pytest.warns(UserWarning, match="loaded as its parent SoftPG"):
        SoftPG.load(tmp_path / "agent")
    assert type(Extended.load(tmp_path / "agent", safe=True)) is Extended


@pytest.mark.parametrize("kept", [0, 0.5, 0.999])
def test_a_truncated_file_says_so(kept, tmp_path):
    path = tmp_path / "agent.zip"
    small("SoftPG", prior=small("TRPO")).save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=r"agent\.zip is truncated"):
        load(path)


def test_a_flipped_bit_in_the_weights_is_noticed(tmp_path):
    model, path = small("SoftPG"), tmp_path / "agent.zip"
    model.save(path)
    content = bytearray(path.read_bytes())
    content[content.index(model.policy.value_net.weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"damaged.*policy\.pth"):
        load(path)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    path = tmp_path / "agent.zip"
    small("SoftPG").save(path)
    rewrite(path, "manifest.json", lambda manifest: manifest.update(format_version=99))
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        load(path)


def test_a_file_opens_when_its_pickles_no_longer_do(tmp_path):
    """As after a change of NumPy or Python version."""
    model, path = small("KLPPO").learn(16), tmp_path / "agent.zip"
    model.save(path)
    unreadable = {":serialized:": "Y2dvbmUKZ29uZQou"}  # names the module `gone`
    rewrite(path, "data", lambda data: data.update(dict.fromkeys(data, unreadable)))
    np.testing.assert_array_equal(weights(load(path)), weights(model))


def test_paths_follow_sb3(tmp_path):
    model = small("SoftPG")
    (tmp_path / "agent").mkdir()
    for path in (tmp_path / "agent", str(tmp_path / "new" / "naïve model"), tmp_path / "lr_0.1"):
        model.save(path)
        np.testing.assert_array_equal(weights(load(path)), weights(model))
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {"agent.zip", "naïve model.zip", "lr_0.1"}
    with pytest.raises(FileNotFoundError, match="missing"):
        load(tmp_path / "missing")


def test_saving_again_keeps_the_permissions_and_follows_a_link(tmp_path):
    real, link = tmp_path / "real.zip", tmp_path / "link.zip"
    small("SoftPG").save(real)
    real.chmod(0o600)
    link.symlink_to(real)
    small("TRPO").save(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600 and type(load(real)) is TRPO


def test_load_takes_new_arguments_and_checks_them(tmp_path):
    model = small("KLPPO").learn(64)
    model.save(tmp_path / "agent")
    assert load(tmp_path / "agent", kl_coef=1.0).current_kl_coef == model.current_kl_coef != 1.0
    assert load(tmp_path / "agent", kl_coef=3.0).current_kl_coef == 3.0
    assert load(tmp_path / "agent", custom_objects={"kl_coef": 7.0}).current_kl_coef == 7.0
    with pytest.raises(ValueError, match="gamma must be between 0 and 1, got 2"):
        load(tmp_path / "agent", gamma=2)
    with pytest.raises(TypeError, match="no argument 'gama'"):
        load(tmp_path / "agent", gama=0.9)


def test_a_lambda_is_saved_as_a_pickle(tmp_path):
    small("SoftPG", temperature=lambda progress: 0.25 * progress).save(tmp_path / "agent")
    assert load(tmp_path / "agent", safe=False).temperature(0.123) == 0.25 * 0.123


SAVERS = [("save", "agent.zip"), ("save_replay_buffer", "buffer.pkl")]


@pytest.fixture(params=SAVERS, ids=[method for method, _ in SAVERS])
def saved(request, tmp_path):
    """A model that has moved on since it was saved. Afterwards the old file must be whole, and alone."""
    method, name = request.param
    model, path = small("SoftDQN").learn(16), tmp_path / name
    getattr(model, method)(path)
    content = path.read_bytes()
    model.learn(16, reset_num_timesteps=False)
    yield model, lambda: getattr(model, method)(path)
    assert path.read_bytes() == content
    assert list(tmp_path.iterdir()) == [path]


def test_an_unpicklable_attribute_leaves_the_old_file(saved):
    model, save = saved
    model.lock = model.replay_buffer.lock = threading.Lock()
    with pytest.raises(TypeError, match="lock"):
        save()


def test_a_write_error_leaves_the_old_file(saved):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"too large: .*(agent\.zip|buffer\.pkl)"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (512, limits[1]))
        try:
            saved[1]()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_ctrl_c_leaves_the_old_file(saved, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: signal.raise_signal(signal.SIGINT))
    # A test runner that was started in the background ignores the signal.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            saved[1]()
    finally:
        signal.signal(signal.SIGINT, previous)


KILLED_WHILE_WRITING = """
import os, resource, signal, sys
import sb3_softrl
model = sb3_softrl.load(sys.argv[1] + "/agent", device="cpu", gamma=0.5)
for save, name in ((model.save, "agent"), (model.save_replay_buffer, "buffer")):
    if os.fork() == 0:
        signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        resource.setrlimit(resource.RLIMIT_FSIZE, (512, 512))
        save(f"{sys.argv[1]}/{name}")
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.slow
def test_sigkill_in_the_middle_of_a_write_leaves_the_old_files(tmp_path):
    model = small("SoftDQN").learn(16)
    model.save(tmp_path / "agent")
    model.save_replay_buffer(tmp_path / "buffer")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, tmp_path], capture_output=True, text=True)
    assert result.stdout.split() == ["-9", "-9"], result.stderr
    assert [path.stat().st_size for path in tmp_path.glob(".*.partial")] == [512, 512]
    assert {path: path.read_bytes() for path in before} == before


def test_nan_weights_never_replace_a_checkpoint(tmp_path):
    model = small("SoftDQN")
    model.save(tmp_path / "agent")
    with th.no_grad():
        model.q_net.q_net[0].bias[0] = np.nan
    with pytest.raises(FloatingPointError, match=r"q_net\.0\.bias are not finite"):
        model.save(tmp_path / "agent")
    assert np.isfinite(weights(sb3_softrl.load(tmp_path / "agent"))).all()


def test_weights_come_over_from_another_optimizer(tmp_path):
    peer, model = A2C("MlpPolicy", Noise(), policy_kwargs={"net_arch": [8]}, device="cpu").learn(10), small("SoftPG")
    peer.save(tmp_path / "a2c")
    with pytest.warns(UserWarning, match="only its weights are taken"):
        model.set_parameters(tmp_path / "a2c")
    np.testing.assert_array_equal(weights(model), weights(peer))
    model.learn(16).save(tmp_path / "agent")
    with pytest.raises(ValueError, match="use_rms_prop=True differs"):
        load(tmp_path / "agent", use_rms_prop=True)


def test_sacs_weights_are_refused_by_name():
    env = Noise(action_space=BOX)
    with pytest.raises(ValueError, match="SoftAC cannot take SAC's"):
        small("SoftAC", env).set_parameters(SAC("MlpPolicy", env, buffer_size=1).get_parameters(), exact_match=False)


def test_an_unsquashed_policy_does_not_silently_become_a_squashed_one(tmp_path):
    small("KLPPO", Noise(action_space=BOX)).save(tmp_path / "agent")
    with pytest.raises(ValueError, match="same weights would give other actions"):
        small("KLPPO", Noise(action_space=BOX), temperature=0.1).set_parameters(tmp_path / "agent")
    with pytest.raises(ValueError, match="needs a tanh-squashed policy"):
        load(tmp_path / "agent", temperature=0.1)
