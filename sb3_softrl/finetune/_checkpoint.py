"""A tuner's file: a NumPy ``.npz`` with the bytes of each tensor, and a JSON manifest. It holds no pickle."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_softrl.common.atomic import atomic_write

FILE_NAME = "tuner.npz"
FORMAT_VERSION = 2

Tensors = dict[str, th.Tensor]


def _bytes(tensor: th.Tensor) -> np.ndarray:
    """NumPy has no bfloat16, but bytes hold anything."""
    return tensor.detach().contiguous().view(-1).view(th.uint8).cpu().numpy()


def _contents(modules: dict[str, nn.Module], optimizer: th.optim.Adam) -> tuple[Tensors, dict[str, str]]:
    """The tensors that a run changes, by name, and the layout that a tuner must match to load them."""
    tensors: Tensors = {}
    frozen, trained = {}, set(optimizer.param_groups[0]["params"])
    for name, weight in modules["sampler"].named_parameters():
        if weight not in trained:  # It is not saved, but is known by a checksum of its first numbers.
            frozen[f"sampler/{name}"] = f"frozen, with checksum {zlib.crc32(_bytes(weight.flatten()[:1024]).data)}"
            continue
        if not optimizer.state[weight]:  # What Adam would make at the weight's first step.
            step = th.zeros((), dtype=th.float32, device=weight.device if optimizer.defaults["fused"] else "cpu")
            optimizer.state[weight].update(step=step, exp_avg=th.zeros_like(weight), exp_avg_sq=th.zeros_like(weight))
        tensors |= {f"{role}/{name}": module.get_parameter(name) for role, module in modules.items()}
        tensors |= {f"adam/{key}/{name}": value for key, value in optimizer.state[weight].items()}
    for name, module in modules["sampler"].named_modules():
        if isinstance(scaling := getattr(module, "scaling", None), dict):  # LoRA's α/r, which no weight holds.
            frozen[f"sampler/{name}"] = f"scaled by {list(scaling.values())}"
    for role, module in modules.items():
        lasting = module.state_dict()
        tensors |= {f"{role}/{name}": buffer for name, buffer in module.named_buffers() if name in lasting}
    tensors = {name: tensor for name, tensor in tensors.items() if tensor.numel()}
    return tensors, frozen | {
        name: f"{tensor.dtype} of shape {tuple(tensor.shape)}" for name, tensor in tensors.items()
    }


def write(folder: Path, state: dict[str, Any], modules: dict[str, nn.Module], optimizer: th.optim.Adam) -> None:
    tensors, layout = _contents(modules, optimizer)
    manifest = json.dumps({"format_version": FORMAT_VERSION, "layout": layout, "state": state})
    arrays: dict[str, Any] = {name: _bytes(tensor) for name, tensor in tensors.items()}
    with atomic_write(folder / FILE_NAME) as file:
        np.savez(file, manifest=np.frombuffer(manifest.encode(), np.uint8), **arrays)


def read_into(folder: Path, modules: dict[str, nn.Module], optimizer: th.optim.Adam) -> dict[str, Any]:
    """Overwrite the tensors, and return the state. All of the file is read and checked before anything changes."""
    path = folder if folder.is_file() else folder / FILE_NAME
    with path.open("rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            manifest = json.loads(arrays["manifest"].tobytes())
            version = manifest["format_version"]
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
            raise ValueError(f"{path} is damaged, or was not written by FineTuner.save: {error}") from error
    if version not in (1, FORMAT_VERSION):
        raise ValueError(f"{path} has format {version}, and this sb3_softrl reads {FORMAT_VERSION}: upgrade it")
    theirs, (tensors, ours) = manifest["layout"], _contents(modules, optimizer)
    for name in ours | theirs:
        if theirs.get(name) != ours.get(name):
            raise ValueError(
                f"{path} was saved from another model: {name} is {theirs.get(name, 'absent')} there, and "
                f"{ours.get(name, 'absent')} here. Build the sampler and the prior as the saved run did."
            )
    saved = {name: th.from_numpy(arrays[name]).view(t.dtype).view(t.shape) for name, t in tensors.items()}
    with th.no_grad():
        for name, tensor in saved.items():
            tensors[name].copy_(tensor)
    return _from_format_1(manifest["state"]) if version == 1 else manifest["state"]


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Such a run had a fixed rate and τ, and its prior had the adapters off."""
    defaults, first = {"learning_rate": 1e-5, "temperature": 0.05}, (state["history"] or [{}])[0]
    fixed = {name: first.get(f"train/{name}", default) for name, default in defaults.items()}
    return state | {"steering": {"adapted": state["adapted"], "fixed": fixed}, "prior_has_adapters": False}
