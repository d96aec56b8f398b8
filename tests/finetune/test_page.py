"""The pages on fine-tuning: their code prints what its comments say, and their defaults are the real ones."""

import ast
import inspect
import re

import pytest

from sb3_softrl.finetune import FineTuner
from tests.finetune.toy import ROOT

PAGE = "".join((ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("finetune", "finetuner"))


@pytest.mark.parametrize("download", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_code_prints_what_its_comments_say(download, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    code = "\n".join(block for block in blocks if download or "from_pretrained" not in block)
    exec(code, {})
    promised = re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)
    assert promised and capsys.readouterr().out.splitlines() == promised
    assert (tmp_path / "tuned/model.safetensors").exists() == download


def test_the_defaults_are_the_real_ones():
    stated = {
        name: ast.literal_eval(value) for name, value in re.findall(r"^\| `(\w+)` \| `(.*?)` \|", PAGE, re.MULTILINE)
    }
    parameters = inspect.signature(FineTuner).parameters.values()
    assert stated == {one.name: one.default for one in parameters if one.kind is one.KEYWORD_ONLY}
