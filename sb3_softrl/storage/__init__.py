"""The files of models and replay buffers. Reading one runs none of its code, unless the caller says so.

The manifest's names, the saved attributes, the names in ``classes`` and the import paths in pickles are all part of the
format. To change one, raise ``archive.FORMAT_VERSION``, convert old files in ``migrations``, and freeze the new
version's models with ``python -m tests.saved.make``. ``tests/saved/releases.py`` freezes the files of a release.

Datasets and ``FineTuner`` checkpoints have their own versions, in ``datasets/files.py`` and
``finetune/_checkpoint.py``. Their frozen samples are in ``tests/saved`` and ``tests/finetune``.
"""

__all__: list[str] = []
