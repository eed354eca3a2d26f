"""The release's `README.md`."""

from typing import Any

from torch import Tensor

from torchbed.app.masking import masked_values
from torchbed.engine.containers import leaves
from torchbed.extras.report.formats import markdown, number_style
from torchbed.utils import packages
from torchbed.utils.monitor import without_matrices
from torchbed.utils.nested import Config, flatten, is_below, lookup
from torchbed.utils.text import printable, show

USE = """## Use

In a checkout of the project, with this folder as `release/`:

```sh
python eval.py ckpt_path=release{trust}
```

`torchbed.load("release")` gives the model in Python, and `weights_path=release` starts a new run
from it. `model.safetensors` is a plain state dict, in which tied weights stand once. `config.yaml`
has the settings, and `spec.json` the facts about the data, such as its classes and normalisation.
"""


def model_card(
    checkpoint: dict[str, Any],
    scores: dict[str, Any],
    moved: list[str],
    trust: list[str],
    has_curves: bool,
) -> str:
    """`moved` are the keys whose paths were replaced, and `trust` is what a reader has to type."""
    config = checkpoint["config"]
    model, data = (_name(config, group) for group in ("model", "data"))
    tensors = {
        x.data_ptr(): x
        for x in leaves(checkpoint["state_dict"])
        if isinstance(x, Tensor) and not x.is_sparse
    }
    versions = packages.versions(packages.requirements())
    parts = [
        f"# {_code(model)} on {_code(data)}\n",
        f"These are the weights after {checkpoint['global_step']:,} updates, with the seed "
        f"{checkpoint['seed']}. They hold {sum(x.numel() for x in tensors.values()):,} numbers.\n",
        "## Scores\n",
    ]
    if scores:
        rows = [[name, _number(scores[name])] for name in without_matrices(scores)]
        parts.append(markdown([["metric", "value"], *rows], []).rstrip() + "\n")
        parts.append(
            "They are those of one run. The files in this folder gave them again, with torch "
            f"{versions.get('torch')}.\n"
        )
    else:
        parts.append("The run has no validation or test score of these weights.\n")
    if has_curves:
        parts.append("![The curves, which metrics.csv has as numbers](curves.png)\n")
    parts.append(USE.format(trust="".join(f" {each}" for each in trust)))
    flat = flatten(config)
    needs = [
        f"- {_code(f'{key}={show(flat[key])}')}"
        for key in moved
        if flat[key] != config["paths"]["data_dir"]
    ]
    if needs:
        parts.append("The config names these paths. Put your copies there, or type the keys:\n")
        parts.append("\n".join(needs) + "\n")
    if secrets := [key for key in masked_values(config) if is_below(key, ["model", "data"])]:
        parts.append(f"Type your own value for {', '.join(map(_code, secrets))}.\n")
    return "\n".join(parts)


def _name(config: Config, group: str) -> str:
    return str(lookup(config, f"choices.{group}") or config[group]["_target_"].rpartition(".")[2])


def _number(score: float | None) -> str:
    return "nan" if score is None else format(score, number_style(score))


def _code(text: str) -> str:
    return "`" + printable(text).replace("`", "'") + "`"
