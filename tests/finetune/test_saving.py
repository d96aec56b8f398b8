import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch as th

from tests.finetune import toy
from tests.finetune.toy import Words, learn

SETTINGS = {"n_epochs": 2, "learning_rate": "lin_0.05", "target_prior_kl": 0.1, "kl_target": 1e-4}


@pytest.mark.parametrize("pause", [0, 4])
@pytest.mark.parametrize("settings", [SETTINGS, SETTINGS | {"prior": Words(seed=5)}, SETTINGS | toy.AUTO])
def test_resuming_is_bit_exact_from_any_starting_weights_and_seed(tmp_path, pause, settings):
    whole = learn(toy.tuner(**settings), 8)
    first = toy.tuner(**settings)
    if pause:
        learn(first, 8, callback=lambda tuner: tuner.num_steps < pause)
    first.save(tmp_path / "new/folder")

    second = learn(toy.tuner(Words(seed=9), seed=None, **settings), 1).load(tmp_path / "new/folder")
    for tuner in (first, second):
        learn(tuner, 8 - tuner.num_steps)
        assert th.equal(tuner.sampler.logits, whole.sampler.logits)
        assert tuner.history == whole.history


def test_a_file_of_format_1_goes_on_as_its_run_did():
    """It was saved after 4 steps of `learn(toy.tuner(**SETTINGS), 8)`."""
    old = toy.tuner(Words(seed=9), seed=1, **SETTINGS).load(Path(__file__).with_name("format_1"))
    assert old.num_steps == 4
    assert th.allclose(learn(old, 4).sampler.logits, learn(toy.tuner(**SETTINGS), 8).sampler.logits)


class WithOtherState(Words):
    def __init__(self, frozen=1.0, count=0):
        super().__init__()
        self.frozen = th.nn.Parameter(th.full((50_000,), frozen, dtype=th.bfloat16), requires_grad=False)
        self.unused = th.nn.Parameter(th.full((2, 3), float(count)).T)
        self.register_buffer("count", th.tensor(count))
        self.register_buffer("half_precision", th.full((3,), count, dtype=th.bfloat16))


def test_buffers_are_saved_and_frozen_weights_are_only_checked(tmp_path):
    learn(toy.tuner(WithOtherState(count=7)), 1).save(tmp_path)
    assert (tmp_path / "tuner.npz").stat().st_size < 20_000
    tuner = toy.tuner(WithOtherState()).load(tmp_path)
    assert tuner.prior.frozen is tuner.sampler.frozen
    for module in (tuner.sampler, tuner.prior):
        assert module.count == 7 and (module.half_precision == 7).all() and (module.unused == 7).all()
    with pytest.raises(ValueError, match="another model: sampler/frozen is frozen, with checksum"):
        toy.tuner(WithOtherState(frozen=2.0)).load(tmp_path)


def test_a_failed_save_leaves_the_last_one_whole(tmp_path, monkeypatch):
    tuner = learn(toy.tuner(), 1)
    tuner.save(tmp_path)

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        learn(tuner, 1).save(tmp_path)
    assert os.listdir(tmp_path) == ["tuner.npz"]
    assert toy.tuner().load(tmp_path).num_steps == 1


def rewrite(path, **changes):
    with np.load(path, allow_pickle=False) as arrays:
        np.savez(path, **dict(arrays) | changes)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(Words().logits.detach().numpy().tobytes())] ^= 1
    path.write_bytes(data)


NEWER = np.frombuffer(json.dumps({"format_version": 3}).encode(), np.uint8)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (Path.unlink, "No such file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "is damaged"),
        (flip_a_bit, "is damaged"),
        (lambda path: np.savez(path, other=[1]), "not written by FineTuner.save"),
        (lambda path: rewrite(path, extra=np.array([print], dtype=object)), "allow_pickle=False"),
        (lambda path: rewrite(path, manifest=NEWER), "has format 3"),
        (lambda path: toy.tuner(Words().float()).save(path.parent), "sampler/logits is torch.float32 of shape"),
        (lambda path: toy.tuner(prior=Words()).save(path.parent), "prior/logits is absent there"),
    ],
)
def test_a_bad_file_is_refused_and_changes_nothing(tmp_path, spoil, message):
    learn(toy.tuner(), 1).save(tmp_path)
    spoil(tmp_path / "tuner.npz")
    tuner = toy.tuner(Words(seed=1))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        tuner.load(tmp_path)
    assert learn(tuner, 2).history == learn(toy.tuner(Words(seed=1)), 2).history
