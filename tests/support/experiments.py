"""Short runs of every experiment and cookbook example, for trying them on another device."""

import gzip
import re
import shlex
import signal
from itertools import count

import numpy as np
import torch
from harness import ROOT, checkpoint_of, put_fashion_mnist, rows_of, wait_until
from PIL import Image

BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/cookbook.md").read_text("utf-8"), re.S)
OWN_MODULES = re.findall(r"^# src/(\S+)\.py", "".join(text for _, text in BLOCKS), re.M)


def in_one_module(text):
    """The cookbook's files go into `cookbook.py`, which saves copying the project."""
    return re.sub("|".join(name.replace("/", r"\.") for name in OWN_MODULES), "cookbook", text)


def put_cookbook(folder, name):
    code = [text for kind, text in BLOCKS if kind == "python"]
    code = [
        text for text in code if name == "graphs" or "torch_geometric" not in text
    ]  # It's slow.
    code.append("Views.__len__ = lambda self: 100")  # the probe embeds all, whatever the limits
    (folder / "cookbook.py").write_text("\n".join(code))
    for text in [text for kind, text in BLOCKS if kind == "yaml"]:
        path = folder / text.partition("\n")[0].removeprefix("# ")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(in_one_module(text))


def put_images(root):
    generator = np.random.default_rng(0)
    for name in ("cats", "dogs"):
        (root / name).mkdir(parents=True)
        for index in range(15):
            pixels = generator.integers(256, size=(16, 16, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(root / name / f"{index}.png")


def put_table(path):
    numbers = np.random.default_rng(0).normal(size=(120, 2)).round(3)
    rows = [f"{a},{b},{'north' if a > b else 'south'}" for a, b in numbers]
    path.write_text("\n".join(["width,price,region", *rows]))


COMMANDS = [shlex.split(in_one_module(text))[3:] for kind, text in BLOCKS if kind == "console"]
NAMES = ["vae", "simclr", "byol", "wgan", "segmenter", "diffusion", "graphs", "ppo"]
RECIPES = dict(zip(NAMES, COMMANDS, strict=True))
WITHOUT_FORWARD = ("vae", "wgan", "segmenter")  # so they neither predict nor export
AUGMENTED = ["data.flip=true", "data.crop_padding=1"]
EXPERIMENTS = ("char_lstm", "fashion_cnn", "fashion_mlp", "finetune", "gan", "gpt")
CASES = {
    "default": [],
    "cnn": ["model=cnn", *AUGMENTED],
    "resnet18": [
        *("model=resnet18", "data=image_folder", "data.root=images", "data.image_size=16"),
        # Most of its time goes into checkpoints, so have few and small ones.
        *("model/optimizer=sgd", "model.optimizer.momentum=0", "model.optimizer.lr=0.001"),
        *("callbacks.model_checkpoint.save_top_k=0", *AUGMENTED),
    ],
    "table": ["data=table", "data.path=rows.csv", "data.target=price", "model=regressor"],
    **{name: [f"experiment={name}"] for name in EXPERIMENTS},
    **{name: RECIPES[name] for name in NAMES[:5]},  # The others use no further part of a device.
}
EXTRAS = [
    *("model.net.hidden_sizes=[16]", "model.net.batch_norm=true", "model.net.dropout=0.2"),
    *("callbacks=[default,ema,freeze,gradient_norm]", "callbacks.gradient_norm.per_parameter=true"),
    *("callbacks.freeze.patterns=[net.head]", "callbacks.freeze.unfreeze_at_epoch=1"),
    *("model/metrics=[auroc,f1]", "trainer.gradient_clip_val=0.1"),
    *("trainer.accumulate_grad_batches=2", "trainer.limit_train_batches=3"),
]
SHORT = [
    *("seed=0", "logger=csv", "paths.data_dir=data", "callbacks.provenance.snapshot=false"),
    *("data.batch_size=8", "trainer.max_epochs=2", "trainer.check_val_every_n_epoch=1"),
    *("trainer.limit_train_batches=2", "trainer.limit_val_batches=1"),
    *("trainer.limit_test_batches=2", "trainer.log_every_n_steps=1", "trainer.devices=1"),
]
STOP = ["+callbacks.stop._target_=parts.SignalAt", "+callbacks.stop.steps=[3]"]
STOP += ["+callbacks.stop.on_rank=null"]
TRUSTED = (
    "trusted_targets=[torchbed,torch.optim,torchmetrics,torchvision.transforms,cookbook,parts]"
)


def prepare(folder, name):
    """Puts what the case needs into the folder, and returns its options."""
    options = [*(CASES | RECIPES)[name], *SHORT]
    if name in RECIPES:
        put_cookbook(folder, name)
        options.append("--config-dir=conf")
    if name == "wgan":
        options.append("trainer.max_epochs=3")  # its generator first trains at step 5
    elif name == "gpt":
        options += ["model.max_new_tokens=5", "trainer.val_check_interval=2"]
    elif name == "resnet18":
        put_images(folder / "images")
    elif name == "finetune":
        put_images(folder / "images")
        options += ["data.root=images", "data.image_size=16", "data.mixup=0.2", "data.cutmix=1"]
        options += ["model.net.name=test_resnet", "model.net.pretrained=false"]
        options.append("model.class_weights=[1,2]")
    elif name == "table":
        put_table(folder / "rows.csv")
    elif name.startswith("fashion"):
        put_fashion_mnist(folder / "data")
        for path in list(folder.glob("data/**/*.gz")):  # or each command would unpack them
            path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
    return options


class Job:
    """Runs commands on some ranks."""

    def __init__(self, shell, ranks):
        self.shell, self.ranks, self.numbers = shell, ranks, count()

    def train(self, folder, *options, code=0):
        return self._run(self.shell.train, folder, options, code)

    def stop_and_continue(self, folder, *options):
        """A run that a signal stops within its second epoch, and that then goes on to its end."""
        stopped = self.train(folder, *options, *STOP, code=128 + signal.SIGTERM)
        assert checkpoint_of(stopped)["global_step"] == 3
        return self.train(folder, *options, *STOP)

    def predict(self, run, *options):
        options = (f"ckpt_path={run}", "mode=predict", *options)
        folder = self._run(self.shell.eval, f"{run.name}-predicted", options, 0)
        return rows_of(folder / "predictions.csv")

    def export(self, run, *options):
        """An export is always made by one process, on the CPU."""
        options = (f"ckpt_path={run}", "mode=export", *options, TRUSTED, "hydra.run.dir=export")
        self.shell.eval(*options).succeeds()
        return torch.export.load(self.shell.folder / "export/model.pt2")

    def environment(self, rank):
        return {}

    def check(self, options, output):
        """Sees each rank's output."""

    def _run(self, program, folder, options, code):
        # Started as by srun, since the command's own launcher would import torch anew each time.
        step = {"NUM_TASKS": self.ranks, "NUM_NODES": 1, "ID": next(self.numbers)}
        env = {f"SLURM_STEP_{name}": str(value) for name, value in step.items()}
        arguments = (*options, TRUSTED, f"hydra.run.dir={folder}")
        commands = [
            program(
                *arguments,
                **{"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank), **env},
                **self.environment(rank),
            )
            for rank in range(self.ranks)
        ]
        # A rank that has failed would leave the other waiting, so look at it first.
        wait_until(lambda: any(command.poll() is not None for command in commands))
        for command in sorted(commands, key=lambda command: command.poll() is None):
            self.check(options, command.exits(code))
        return self.shell.folder / folder
