"""Time a step of 256 sequences on a model that costs next to nothing, beside another checkout.

python -m benchmarks.host --beside /path/to/another/checkout
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.host import side
from tests.models import byte_tokenizer, tiny_model

_SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16}
_HEADS = {"num_attention_heads": 1, "num_key_value_heads": 1}


def start(checkout: Path, model: str) -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [sys.executable, "-P", side.__file__, model],
        env=os.environ | {"PYTHONPATH": str(checkout), "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def ask(process: "subprocess.Popen[str]", setting: str) -> dict[str, float]:
    assert process.stdout is not None
    print(setting, file=process.stdin, flush=True)
    return dict(json.loads(process.stdout.readline()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", type=Path, required=True, help="The other checkout.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--busy", action="store_true", help="Also beside a busy thread. Slow.")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        model = stack.enter_context(tempfile.TemporaryDirectory())
        tiny_model(**_SHAPE, **_HEADS).save_pretrained(model)
        byte_tokenizer().save_pretrained(model)
        checkouts = (Path(__file__).parents[2], arguments.beside.resolve())
        sides = [stack.enter_context(start(checkout, model)) for checkout in checkouts]
        for each in sides:
            ask(each, "plain")  # To warm up.
        print("| Setting | A step, ms | The other's | Ratio | Longest pause, ms | The other's |")
        print("|---|---|---|---|---|---|")
        for setting in [each for each in side.SETTINGS if arguments.busy or each != side.BUSY]:
            rounds = [[ask(each, setting) for each in sides] for _ in range(arguments.rounds)]
            ours, other = (median(both[n]["step"] for both in rounds) for n in (0, 1))
            pauses = (f"{max(both[n]['pause'] for both in rounds):.0f}" for n in (0, 1))
            cells = (setting, f"{ours:.2f}", f"{other:.2f}", f"{other / ours:.1f}", *pauses)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
