"""A Gymnasium ``VectorEnv``, or an envpool pool, as a VecEnv."""

import time
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_softrl.agent.masks import FINAL_MASK, layers_of
from sb3_softrl.common.observations import Observations, map_arrays
from sb3_softrl.common.structures import is_composite, is_nested, unnested, unnested_space

_SUPERSUIT = "SuperSuit's concat_vec_envs_v1(pettingzoo_env_to_vec_env_v1(env), 1, base_class='stable_baselines3')"


def as_vec_env(env: Any) -> Any:
    """An id made, a ``VectorEnv`` adapted, nested observations as one Dict, and anything else as it is."""
    if isinstance(env, str):  # SB3 would ask for rendering, which slows some envs down several times.
        env = gym.make(env)
    if hasattr(env, "possible_agents") and callable(env.observation_space):
        raise TypeError(
            "This is a PettingZoo env. Wrap a turn-based game of two players in sb3_softrl.envs.SelfPlay, and a "
            f"parallel one with {_SUPERSUIT}."
        )
    if isinstance(env, VectorEnv) and type(env).__module__.startswith("supersuit."):
        raise TypeError(f"SuperSuit's VectorEnv does not follow Gymnasium's API. Make a VecEnv with {_SUPERSUIT}.")
    if isinstance(env, VectorEnv):
        return VectorEnvAdapter(env)
    if isinstance(env, VecEnv) and not hasattr(inner := layers_of(env)[-1], "seed"):  # as SuperSuit's
        inner.seed = inner.reset
    if not is_nested(getattr(env, "observation_space", None)):
        return env
    from sb3_softrl.envs import UnnestObservation  # That package brings most of SciPy.

    return _Unnested(env) if isinstance(env, VecEnv) else UnnestObservation(env)


class _Unnested(VecEnvWrapper):
    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv, space := unnested_space(venv.observation_space))
        self._unnested = partial(unnested, keys=space.spaces)

    def reset(self) -> Observations:
        return self._unnested(self.venv.reset())

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = self._unnested(info["terminal_observation"])
        return self._unnested(observations), rewards, dones, infos


class _KeepsFinal(gym.Wrapper):
    """An env that reuses its array would overwrite its final observation when it is reset in the same step."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return deepcopy(observation) if terminated or truncated else observation, reward, terminated, truncated, info


class VectorEnvAdapter(VecEnv):
    """Resets an env in the step that ends its episode, where the vector env allows that.

    One that can only reset in its next step shows the final observation meanwhile. That step ignores the action and is
    no transition; ``resetting`` tells the collector so.
    """

    def __init__(self, env: VectorEnv) -> None:
        self.env: Any = env
        base = env.unwrapped
        # Vector envs of one kind share their metadata, so there it is the mode of the one made last.
        self._mode = AutoresetMode(
            getattr(base, "autoreset_mode", None) or env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        )
        self._pool = hasattr(base, "all_env_ids")
        if self._pool and base.config["batch_size"] not in (0, env.num_envs):  # type: ignore[attr-defined]
            raise ValueError("An envpool pool must step all its envs together: leave batch_size out of envpool.make")
        self._of_single_envs = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        # A wrapper takes any reset to be of all the envs, as do most envs that are vectorised by themselves.
        # Without shared memory, a worker resets its env in the step after an episode even if it has just been reset.
        self._always_resets = self._mode is AutoresetMode.NEXT_STEP and not getattr(base, "shared_memory", True)
        by_itself = self._of_single_envs and env is base and not self._always_resets
        self._resets_some = self._mode is AutoresetMode.DISABLED or by_itself
        if isinstance(base, SyncVectorEnv) and self._mode is AutoresetMode.SAME_STEP:
            base.envs[:] = [one if type(one) is _KeepsFinal else _KeepsFinal(one) for one in base.envs]
        self._ask_masks = self._mask_source()
        #: The envs whose next step only resets them.
        self.resetting = np.zeros(env.num_envs, bool)
        self._returns, self._lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, np.int64)
        self._start = time.time()
        space = env.single_observation_space
        self._nested, self._composite = is_nested(space), is_composite(env.single_action_space)
        super().__init__(env.num_envs, unnested_space(space) if self._nested else space, env.single_action_space)

    def _copied(self, observations: Any) -> Observations:
        space: Any = self.observation_space
        return map_arrays(np.array, unnested(observations, space.spaces) if self._nested else observations)

    def _mask_source(self) -> Any:
        layer = self.env
        while not hasattr(layer, "action_masks") and hasattr(layer, "env"):
            layer = layer.env
        if hasattr(layer, "action_masks"):
            return layer.action_masks
        if self._of_single_envs and all(layer.call("has_wrapper_attr", "action_masks")):
            return partial(layer.call, "action_masks")
        return None

    def reset(self) -> Observations:
        seed, options = None if self._pool else self._seeds[0], self._options[0] or None  # A pool is seeded when made.
        observations, _ = self.env.reset(seed=seed, options=options)
        self._reset_seeds()
        self._reset_options()
        self.resetting = self.resetting & self._always_resets
        self._returns[:], self._lengths[:] = 0, 0
        return self._copied(observations)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[Observations, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        observations, rewards, dones, infos = self.step_lazily(self._actions)
        return observations, rewards, dones, list(infos)

    def step_lazily(self, actions: np.ndarray) -> tuple[Observations, np.ndarray, np.ndarray, Any]:
        """``step``, with no loop over the envs whose episodes go on."""
        if self._composite:
            out: Any = create_empty_array(self.action_space, self.num_envs)
            actions = concatenate(self.action_space, actions, out)  # type: ignore[assignment]
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        observations, moved = self._copied(observations), ~self.resetting
        rewards, dones = np.where(moved, rewards, 0).astype(np.float32), np.logical_or(terminated, truncated) & moved
        self._returns += rewards
        self._lengths += moved
        infos: Any = info if isinstance(info, list) else LazyInfos(info, self.num_envs)
        same_step, ended = self._mode is AutoresetMode.SAME_STEP, dones.nonzero()[0].tolist()
        masks = self._ask_masks() if ended and self._ask_masks and not same_step else None
        for index in ended:
            one = infos[index]
            one |= one.pop("final_info", {})
            final = (
                self._copied(one.pop("final_obs"))
                if same_step
                else map_arrays(lambda part, i=index: part[i].copy(), observations)
            )
            one |= {"terminal_observation": final, "TimeLimit.truncated": not terminated[index]}
            elapsed = round(time.time() - self._start, 6)
            # A wrapper that records episodes may stand below one that scales the rewards, as a Monitor may.
            recorded = one.get("episode") if isinstance(one.get("episode"), dict) else {}
            earned, length = recorded.get("r", self._returns[index]), recorded.get("l", self._lengths[index])
            one["episode"] = {"r": float(earned), "l": int(length), "t": elapsed}
            if masks is not None and not terminated[index]:
                one[FINAL_MASK] = np.array(masks[index])
            self._returns[index], self._lengths[index] = 0, 0
        if not (same_step or self._resets_some):
            self.resetting = dones.copy()
        elif ended and not same_step:
            fresh, _ = self.env.reset(options={"reset_mask": dones.copy()})
            map_arrays(lambda part, new: part.__setitem__(dones, new[dones]), observations, self._copied(fresh))
        return observations, rewards, dones, infos

    # What SB3 asks of each env, a vector env can only answer for all.

    def _masks(self) -> np.ndarray:
        masks = np.array(self._ask_masks())
        masks[self.resetting] = True  # A final state may allow nothing.
        return masks

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        if attr_name == "action_masks" and self._ask_masks is None:
            raise AttributeError(attr_name)
        value = self._masks if attr_name == "action_masks" else getattr(self.env, attr_name)
        return [value for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        if indices is not None:
            raise ValueError(f"A VectorEnv takes {attr_name} for all its envs at once, got indices={indices!r}")
        base = self.env.unwrapped
        base.set_attr(attr_name, [value] * self.num_envs) if self._of_single_envs else setattr(base, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        if indices is not None:
            raise ValueError(f"A VectorEnv calls {method_name} on all its envs at once, got indices={indices!r}")
        if method_name == "action_masks":
            return list(self._masks())
        if self._of_single_envs:
            return list(self.env.unwrapped.call(method_name, *args, **kwargs))
        return [getattr(self.env, method_name)(*args, **kwargs)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        """Its infos report episodes as a ``Monitor``'s do."""
        return [wrapper_class.__name__ == "Monitor" for _ in self._get_indices(indices)]

    def get_images(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


class LazyInfos(Sequence[dict[str, Any]]):
    """A dict of arrays as a list of dicts, each of which is made when it is first read."""

    def __init__(self, info: dict[str, Any], n_envs: int) -> None:
        self._info = info
        self._made: list[Any] = [None] * n_envs

    def __len__(self) -> int:
        return len(self._made)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        if self._made[index] is None:
            self._made[index] = _info_of(self._info, index, len(self._made))
        return self._made[index]


def _info_of(info: dict[str, Any], index: int, n_envs: int) -> dict[str, Any]:
    """Under ``"_key"``, the info may say which envs have a ``"key"``."""
    own = {}
    for key, values in info.items():
        if (key == "episode" and "_episode" not in info) or (str(key).startswith("_") and key[1:] in info):
            continue
        if f"_{key}" in info and not info[f"_{key}"][index]:
            continue
        if isinstance(values, dict):
            own[key] = _info_of(values, index, n_envs)
        else:
            each = (isinstance(values, list | tuple) or np.ndim(values) > 0) and len(values) == n_envs
            own[key] = values[index] if each else values
    return own
