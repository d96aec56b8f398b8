"""What a subclass builds beside the policy is saved too."""

import io
from types import SimpleNamespace

import pytest
import torch as th

from sb3_softrl import KLPPO, load
from tests.support import Noise


class Curious(KLPPO):
    def _setup_model(self):
        super()._setup_model()
        self.predictor, self.heads = th.nn.Linear(3, 1), {"pair": [th.nn.Linear(1, 1), th.nn.Linear(1, 1)]}
        self.log_weight, self.mean = th.zeros(1, requires_grad=True), None
        self.own_optimizer = th.optim.Adam([*self.predictor.parameters(), self.log_weight], lr=0.1)

    def fit(self):
        self.own_optimizer.zero_grad()
        self.mean = (self.heads["pair"][1](self.predictor(th.ones(3))) + self.log_weight - 5).square()
        self.mean.backward()
        self.own_optimizer.step()
        self.mean = self.mean.detach()
        return self.mean.item()


class Wrapping(KLPPO):
    def _setup_model(self):
        super()._setup_model()
        self.helper = SimpleNamespace(network=th.nn.Linear(1, 1))


def saved(model, **options):
    model.save(file := io.BytesIO(), **options)
    return file


@pytest.mark.parametrize("safe", [False, True])
def test_networks_tensors_and_their_optimizer_go_on_as_if_they_had_never_been_saved(safe):
    model = Curious("MlpPolicy", Noise(), seed=0)
    th.nn.init.constant_(model.heads["pair"][1].weight, 2.0)
    last = [model.fit() for _ in range(3)][-1]
    loaded = load(saved(model), safe=safe)
    assert loaded.mean.item() == last
    assert [loaded.fit() for _ in range(3)] == [model.fit() for _ in range(3)]


@pytest.mark.parametrize(("name", "path"), [("predictor", "predictor.bias"), ("log_weight", "log_weight")])
def test_nan_in_one_stops_save(name, path):
    model = Curious("MlpPolicy", Noise(), seed=0)
    (model.predictor.bias if name == "predictor" else model.log_weight).data[0] = th.nan
    with pytest.raises(FloatingPointError, match=f"{path} are not finite"):
        saved(model)
    assert load(saved(model, exclude=[name])).log_weight.isfinite().all()


def test_a_network_that_the_class_does_not_build_needs_trust():
    model = KLPPO("MlpPolicy", Noise(), seed=0)
    model.teacher = th.nn.Linear(3, 1)
    with pytest.raises(ValueError, match=r"weights of teacher, which KLPPO does not build.*safe=False"):
        load(saved(model))
    assert th.equal(load(saved(model), safe=False).teacher.weight, model.teacher.weight)
    assert load(saved(model), teacher=None).teacher is None


def test_what_a_class_makes_only_as_it_learns_comes_back():
    class Late(Curious):
        def _setup_model(self):
            super()._setup_model()
            self.own_optimizer, self.history = None, []

    model = Late("MlpPolicy", Noise(), seed=0)
    model.own_optimizer = th.optim.Adam([*model.predictor.parameters(), model.log_weight], lr=0.1)
    model.history.append(th.tensor(model.fit()))
    loaded = Late.load(saved(model), safe=False)
    assert loaded.history == model.history
    assert [loaded.fit() for _ in range(3)] == [model.fit() for _ in range(3)]


def test_a_network_within_another_object_is_not_reset():
    model = Wrapping("MlpPolicy", Noise(), seed=0)
    th.nn.init.constant_(model.helper.network.weight, 7.0)
    with pytest.raises(ValueError, match=r"helper is an instance of .*safe=False"):
        load(saved(model))
    assert load(saved(model), safe=False).helper.network.weight.item() == 7


def test_what_a_state_dicts_hooks_keep_in_its_metadata_comes_back():
    class Hooked(KLPPO):
        def _setup_model(self):
            super()._setup_model()
            self.policy.register_state_dict_post_hook(lambda _, __, ___, notes: notes.update(exact=exact))
            self.policy.register_load_state_dict_pre_hook(lambda _, __, ___, notes, *rest: seen.append(notes["exact"]))

    exact, seen = th.tensor([0.1], dtype=th.float64), []
    Hooked.load(file := saved(Hooked("MlpPolicy", Noise()))).set_parameters(file)
    assert [one.item() for one in seen] == [0.1, 0.1]
