"""Train from a config, resume, evaluate, plot, sweep, tune, report and export: the command line as functions."""

import lazy_loader

# Each name in __init__.pyi is imported when it is first used, which keeps `softrl --help` free of torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
