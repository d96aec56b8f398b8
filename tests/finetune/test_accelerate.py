import json
import subprocess
import sys

import pytest
import torch as th
from accelerate import Accelerator
from numpy.testing import assert_allclose

from tests.finetune import toy
from tests.finetune.two_processes import SETTINGS


@pytest.mark.slow
def test_two_processes_take_the_step_that_one_would_on_all_their_samples(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launch, "--nproc-per-node=2", "-m", "tests.finetune.two_processes", tmp_path]
    subprocess.run(command, check=True, cwd=toy.ROOT, timeout=300)
    for first, second in zip(*(json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)), strict=True):
        ours, theirs = first.pop("batches"), second.pop("batches")
        assert ours != theirs
        assert first == second
        assert first["resumed"] == first["logits"]

        class Replay(toy.Words):
            def sample(self, inputs, ours=ours, theirs=theirs):
                (xs, words), (other_xs, other_words) = ours.pop(0), theirs.pop(0)
                assert inputs == xs + other_xs
                return list(map(tuple, words + other_words))

        alone = toy.tuner(Replay(), batch_size=6, **SETTINGS)
        alone._check_log_prob = lambda _: None  # It would use up the draws.
        toy.learn(alone, 6)
        assert_allclose(first["logits"], alone.sampler.logits.detach(), atol=1e-8)
        assert first["history"][-1] == pytest.approx(alone.history[-1])


def test_an_accelerator_in_one_process_changes_nothing():
    tuner = toy.learn(toy.tuner(accelerator=Accelerator(cpu=True), micro_batch_size=9), 3)
    assert tuner.history == toy.learn(toy.tuner(micro_batch_size=9), 3).history


def test_mixed_precision_covers_sampling_and_both_models():
    class Strict(toy.Words):
        def sample(self, inputs):
            assert th.is_autocast_enabled("cpu")
            return super().sample(inputs)

        def log_prob(self, inputs, outputs):
            assert th.is_autocast_enabled("cpu")
            return super().log_prob(inputs, outputs)

    tuner = toy.tuner(Strict().float(), accelerator=Accelerator(cpu=True, mixed_precision="bf16"), n_epochs=2)
    assert toy.learn(tuner, 2).history[-1]["train/kl"] > 0


def test_what_cannot_be_run_is_refused():
    with pytest.raises(TypeError, match=r"must be an accelerate\.Accelerator"):
        toy.tuner(accelerator="cuda")
    with pytest.raises(ValueError, match="mixed_precision 'fp16'"):
        toy.tuner(accelerator=Accelerator(cpu=True, mixed_precision="fp16"))
