"""Writing an agent as an ONNX file, or as a program of ``torch.export``."""

import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch as th
from gymnasium import spaces
from torch import nn

from sb3_softrl.agent.agent import Agent
from sb3_softrl.agent.mixture_agent import MixtureAgent
from sb3_softrl.agent.priors import Prior
from sb3_softrl.common.atomic import atomic_write
from sb3_softrl.common.extras import missing
from sb3_softrl.common.observations import arrays_of
from sb3_softrl.common.randomness import preserved_globals
from sb3_softrl.common.structures import key_of, leaves_of
from sb3_softrl.deployment.comparison import Comparison, Predict
from sb3_softrl.deployment.module import Deployed, RecurrentDeployed, deployed

# The lowest that PyTorch's exporter writes, and so the one that most runtimes read.
_OPSET = 18
# A recurrent agent's inputs after the observation. Their second axis is the batch.
_STATE = ("hidden", "cell")

# A file's bytes, and a function that runs those bytes on an agent's inputs.
Written = tuple[bytes, Callable[..., Sequence[Any]]]


def export_agent(original: Agent, needs_masks: bool, predict: Predict, path: str | os.PathLike[str]) -> None:
    """Write the agent to ``path``, but only once the file has been seen to act as ``predict`` does."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".onnx", ".pt2"):
        raise ValueError(f"path must end in .onnx or .pt2, got {os.fspath(path)!r}")
    if suffix == ".onnx":
        for package in ("onnx", "onnxscript", "onnxruntime"):
            if find_spec(package) is None:
                raise ImportError(f"An ONNX file {missing(package, 'onnx')}", name=package)
    agent, comparison = deployed(original, needs_masks), Comparison(original, needs_masks, predict)
    names = _onnx_names(original, needs_masks) if suffix == ".onnx" else None
    with _undisturbed(original.policy.device):
        try:
            if isinstance(agent.agent, MixtureAgent):
                agent.agent.record_slope()
            # A batch of one would be taken for a fixed size.
            content, run = (
                _as_onnx(agent, comparison.inputs(2), *names) if names else _as_pt2(agent, comparison.inputs(2))
            )
        except Exception as error:
            culprit = type(original.policy).__name__ + ("" if type(original.prior) is Prior else " or its prior")
            raise ValueError(
                f"Cannot export this model: its {culprit} does not convert to a {suffix} graph with a free batch "
                f"size, though as_module() can run it. {_reason(error)}"
            ) from error
        comparison.check(run, f"the {suffix} graph")
    with atomic_write(path) as file:
        file.write(content)


def _onnx_names(agent: Agent, needs_masks: bool) -> tuple[list[str], list[str]]:
    space = agent.observation_space
    inputs = list(space) if isinstance(space, spaces.Dict) else ["observation"]
    state = list(_STATE) if agent.memory_shape else []
    others = state + (["action_masks"] if needs_masks else [])
    outputs = [key_of(("action", *path)) for path, _ in leaves_of(agent.action_space)]
    outputs += ["probabilities"] if isinstance(agent.action_space, spaces.Discrete) else []
    outputs += [f"next_{name}" for name in state]
    if clashes := [name for name in others + outputs if name in inputs]:
        raise ValueError(
            f"Cannot export this model to ONNX: the observation has the key {clashes[0]!r}, a name that the file needs "
            "for itself. Rename the key, or export a .pt2."
        )
    return inputs + others, outputs


def _trace(module: nn.Module, agent: Deployed, inputs: tuple[Any, ...]) -> th.export.ExportedProgram:
    axes = [int(isinstance(agent, RecurrentDeployed) and index in (1, 2)) for index in range(len(inputs))]
    free: Any = th.export.ShapesCollection()
    for axis, batch in zip(axes, inputs, strict=True):
        for tensor in arrays_of(batch):
            free[tensor] = {axis: th.export.Dim.DYNAMIC}
    return th.export.export(module, inputs, dynamic_shapes=free, strict=False)


def _as_pt2(agent: Deployed, inputs: tuple[Any, ...]) -> Written:
    file = io.BytesIO()
    th.export.save(_trace(agent, agent, inputs), file)
    module = th.export.load(io.BytesIO(file.getvalue())).module()
    return file.getvalue(), lambda *batches: _tensors_in(module(*batches))


def _tensors_in(result: Any) -> list[th.Tensor]:
    if isinstance(result, th.Tensor):
        return [result]
    return [one for part in (result.values() if isinstance(result, dict) else result) for one in _tensors_in(part)]


class _AllOutputs(nn.Module):
    def __init__(self, agent: Deployed) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, *inputs: Any) -> tuple[th.Tensor, ...]:
        return self.agent.outputs(*inputs)


def _as_onnx(agent: Deployed, inputs: tuple[Any, ...], input_names: list[str], output_names: list[str]) -> Written:
    import onnxruntime

    program: Any = th.onnx.export(
        _trace(_AllOutputs(agent), agent, inputs), dynamo=True, opset_version=_OPSET, verbose=False
    )
    _label(program.model, input_names + output_names, isinstance(agent, RecurrentDeployed))
    content = program.model_proto.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def run(*batches: Any) -> Sequence[Any]:
        arrays = [tensor.numpy() for batch in batches for tensor in arrays_of(batch)]  # type: ignore[attr-defined]
        return session.run(None, dict(zip(input_names, arrays, strict=True)))

    return content, run


def _label(model: Any, names: list[str], recurrent: bool) -> None:
    """Name the inputs, the outputs and their batch axis, and drop the notes that hold the paths of source files."""
    from onnx_ir import Shape
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass

    for end, name in zip([*model.graph.inputs, *model.graph.outputs], names, strict=True):
        axis = int(recurrent and name.removeprefix("next_") in _STATE)
        end.name, end.shape = name, Shape([*end.shape[:axis], "batch", *end.shape[axis + 1 :]])
    NameFixPass()(model)  # A key of the observation may be the name of a value inside.
    ClearMetadataAndDocStringPass()(model)


def _reason(error: BaseException) -> str:
    """The first line of the error at the root. PyTorch wraps it in pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


@contextmanager
def _undisturbed(device: th.device) -> Iterator[None]:
    """Keep the exporters' chatter from the user, and what they change in the process."""
    level, validates = logging.root.manager.disable, th.distributions.Distribution._validate_args
    logging.disable(logging.CRITICAL)
    # The checks of a distribution's arguments branch on their values, which a graph cannot.
    th.distributions.Distribution.set_default_validate_args(False)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            with preserved_globals(device):
                yield
    finally:
        logging.disable(level)
        th.distributions.Distribution.set_default_validate_args(validates)
