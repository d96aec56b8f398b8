"""How a network is evaluated and updated. Internal: nothing here is a public name.

An engine knows no algorithm, and no algorithm asks which engine it has: ``interface`` is the seam. ``autograd`` runs
any policy through PyTorch and ``objectives``. ``fast`` runs stacks of Linear and LayerNorm layers, and its closed-form
gradients are tested against the other's. ``coverage`` says which policies it can run.

An engine is never saved or copied, since the modules, the optimizer and the normaliser hold all the state. Wherever
user code may have run, the model compares the engine's fingerprint with the policy, and rebuilds it if they differ.
"""

__all__: list[str] = []
