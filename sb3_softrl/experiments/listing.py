"""The table that ``softrl list`` prints."""

import shutil
import textwrap
from collections import Counter

from sb3_softrl.experiments.config.yaml_files import read_mapping
from sb3_softrl.experiments.errors import ExperimentError, printable
from sb3_softrl.plugins import AlgorithmSpec

_MAX_ENVS = 12


def _tuned_envs(spec: AlgorithmSpec, every_env: bool) -> str:
    try:
        blocks = read_mapping(spec.config) if spec.config else {}
    except ExperimentError as error:
        return f"unreadable config: {error}"
    envs = [str(key) for key, block in blocks.items() if key != "default" and isinstance(block, dict)]
    if len(envs) > _MAX_ENVS and not every_env:
        return f"{len(envs)}, which `softrl list {spec.name}` names"
    return ", ".join(envs) or "none"


def _is_stock(spec: AlgorithmSpec) -> bool:
    return spec.class_path.startswith(("stable_baselines3:", "sb3_contrib:"))


def algorithm_table(specs: list[AlgorithmSpec], every_env: bool = False) -> str:
    """Give each algorithm a line with its origin, and its tuned envs below that. SB3's own come last."""
    claims = Counter(spec.name for spec in specs)
    indent = " " * (max(map(len, claims), default=0) + 2)
    width = max(shutil.get_terminal_size().columns, len(indent) + 40)
    lines = []
    for spec in sorted(specs, key=_is_stock):
        clash = " (name clash: unusable until one is uninstalled)" if claims[spec.name] > 1 else ""
        lines.append(f"{spec.name:{len(indent)}}{spec.class_path}, registered by {spec.package}{clash}")
        envs = f"tuned envs: {printable(_tuned_envs(spec, every_env))}"
        lines += textwrap.wrap(envs, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
    return "\n".join(lines)
