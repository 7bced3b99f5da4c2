import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests import zoo
from tests.marks import slow
from tests.parallel.hf_trainer import runs
from tests.ranks import run_ranks

EXAMPLES = Path(__file__).parents[3] / "examples"


def _run(script, *arguments):
    torch.cuda.is_available = lambda: False
    if "shardwright" not in script.read_text():
        runs.let_stock_trl_run_on_a_cpu()
    sys.argv = [str(script), *map(str, arguments)]
    history = runpy.run_path(str(script))["trainer"].state.log_history
    return [entry[name] for entry in history if "loss" in entry for name in ("loss", "grad_norm")]


@pytest.mark.parametrize("name", ["sft", slow("dpo")])
@pytest.mark.parity
def test_an_example_is_two_lines_from_a_stock_script_and_has_its_curve(name, tmp_path):
    source = (EXAMPLES / f"{name}.py").read_text().replace("max_steps=10", "max_steps=3")
    stock = re.sub(r"import shardwright.*|, layout=sw.Layout\(\w+=2\)", "", source)
    stock = re.sub(r"sw.parallel_trainer\((\w+)\)", r"\1", stock)
    assert "sw." not in stock
    assert sum(a != b for a, b in zip(source.splitlines(), stock.splitlines(), strict=True)) == 2
    for part in (zoo.build("LlamaForCausalLM"), runs.tokenizer()):
        part.save_pretrained(tmp_path / "model")
    rows = runs.rows_for(f"{name.upper()}Trainer", 12, 0)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    curves = []
    for ranks, text in ((1, stock), (2, source)):
        cached = text.replace('split="train"', f'split="train", cache_dir="{tmp_path}/cache"')
        (script := tmp_path / f"script{ranks}.py").write_text(cached)
        places = (tmp_path / each for each in ("model", "rows.jsonl", f"out{ranks}"))
        curves.append(run_ranks(ranks, _run, script, *places)[0])
    assert len(curves[0]) == 6
    assert curves[1] == pytest.approx(curves[0], rel=1e-4)
    expected, found = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"out{n}") for n in (1, 2))
    torch.testing.assert_close(found.state_dict(), expected.state_dict())
