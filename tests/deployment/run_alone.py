"""Runs an exported file where this package cannot be imported: ``run_alone.py FILE INPUTS.npz OUTPUTS.npz``.

It runs the first row alone and then all the rows, and joins the results.
"""

import sys

import numpy as np

path, source, target = sys.argv[1:]
sys.modules.update(dict.fromkeys(["sb3_softrl", "stable_baselines3", "gymnasium"]))

if path.endswith(".onnx"):
    sys.modules["torch"] = None
    import onnxruntime

    session = onnxruntime.InferenceSession(path)

    def run(inputs):
        assert [one.name for one in session.get_inputs()] == list(inputs)
        return dict(zip([one.name for one in session.get_outputs()], session.run(None, inputs), strict=True))
else:
    import torch as th

    module = th.export.load(path).module()

    def run(inputs):
        tensors = {name: th.tensor(array) for name, array in inputs.items()}
        masks = [tensors.pop("action_masks")] if "action_masks" in tensors else []
        return {"action": module(tensors.get("observation", tensors), *masks).numpy()}


first, everything = (run({name: array[:n] for name, array in np.load(source).items()}) for n in (1, None))
np.savez(target, **{name: np.concatenate([first[name], everything[name]]) for name in first})
