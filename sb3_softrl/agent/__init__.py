"""The module that a model acts by: its normaliser, its networks, their distribution of actions and its prior.

Training, ``predict``, datasets and exports all act by this one module, from raw observations and masks. Its formulas
take arrays and tensors alike. The normaliser measures only between updates. When the units change, it converts the
weights of the layers that meet them (see ``edges``), so that the networks compute what they did.
"""

__all__: list[str] = []
