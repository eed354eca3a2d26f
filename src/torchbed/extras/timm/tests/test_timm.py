"""The recipe for timm's pretrained networks."""

from functools import partial

import numpy as np
import parts
import pytest
import timm
import timm.optim
import torch
from harness import checkpoint_of, result_of
from PIL import Image
from released import check_out
from torchvision.transforms import v2

from torchbed.data.digits import Digits
from torchbed.engine import UsageError
from torchbed.engine.ddp import synchronize_batch_norms
from torchbed.extras.image_folder.data import ImageFolder
from torchbed.extras.timm.net import TimmNet
from torchbed.tasks.classifier import Classifier

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HOME": "nowhere"}


def photos(root, size=(40, 36)):
    generator = np.random.default_rng(0)
    for index in range(24):
        (folder := root / "photos" / "abc"[index % 3]).mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(0, 256, (*size, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return "experiment=finetune", "data.root=photos", "data.image_size=32", "trainer.max_epochs=1"


def test_grey_images_get_the_average_of_the_weights_normalisation():
    task = Classifier(partial(TimmNet, name="timm/test_resnet.r160_in1k", pretrained=False))
    parts.trainer(max_steps=1).fit(task, Digits(mean=None, std=[0.3]), test=False)
    assert (task.spec["mean"], task.spec["std"]) == ([0.5], [0.3])
    assert task.eval()(torch.zeros(2, 1, 8, 8)).shape == (2, 10)


@pytest.mark.parametrize(
    "name", ["resnet18.a1_in1k", "resnet18.tv_in1k", "swin_base_patch4_window12_384", "test_vit"]
)
@pytest.mark.parametrize("size", [(301, 457), (224, 224), (90, 60)])
def test_images_are_evaluated_as_timm_preprocesses_them(tmp_path, name, size):
    photos(tmp_path, size)
    data = ImageFolder(str(tmp_path / "photos"), "auto", mean=None, std=None)
    data.task_needs = TimmNet.data_needs(name)
    spec = data.setup(None)
    config = timm.data.resolve_data_config(timm.models.get_pretrained_cfg(name).to_dict())
    image = Image.open(path := data.test.paths[0])
    expected, first = timm.data.create_transform(**config)(image), torch.tensor([0])
    exported = ImageFolder.preprocessor(spec)
    assert exported.input_shape == [3, *size]
    assert (exported(v2.functional.to_image(image)[None] / 255)[0] - expected).abs().mean() < 0.05
    for split in (data.test, ImageFolder.read_inputs(path, spec)):
        # Pillow and torch round differently, by up to two of the 255 levels.
        found = split.load_batch(first, first)[0][0]
        torch.testing.assert_close(found, expected, atol=2.1 / 255 / min(config["std"]), rtol=0)


def test_the_crop_can_be_typed_and_training_gets_the_interpolation():
    data = Digits(image_size=16, crop_fraction=0.5, transform=partial(v2.RandomResizedCrop))
    data.task_needs = TimmNet.data_needs("resnet18.a1_in1k")
    data.setup(None)
    assert data.train.pipeline.steps[0].interpolation == v2.InterpolationMode.BICUBIC
    whole = v2.Resize(32, v2.InterpolationMode.BICUBIC)(image := data.test.source.image(0))
    assert torch.equal(data.test.pipeline(image), whole[:, 8:24, 8:24])


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_weight_decay_skips_what_timm_skips(name):
    net, adamw = TimmNet((3, 32, 32), 3, name, False), partial(torch.optim.AdamW, weight_decay=0.1)
    ours = Classifier(net, optimizer=adamw, decay_norms_and_biases=False).configure_optimizers()
    theirs = timm.optim.create_optimizer_v2(net.backbone, "adamw", weight_decay=0.1)
    found, expected = (
        {
            x
            for group in optimizer.param_groups
            if not group["weight_decay"]
            for x in group["params"]
        }
        for optimizer in (ours.optimizer, theirs)
    )
    assert found == expected | {net.head.bias}


@pytest.mark.slow
def test_a_released_run_keeps_its_size_its_preprocessing_and_its_decay(shell):
    check_out("d4d9e36", shell.folder / "release")
    command = (*photos(shell.folder)[:2], "model.net.name=test_vit", "model.net.pretrained=false")
    command += ("model.scheduler=null", "logger=csv", "callbacks=default", "seed=0")
    then = partial(shell.python, "release/train.py", *command, PYTHONPATH="release/src")
    for epochs in (1, 2):
        then(f"trainer.max_epochs={epochs}", f"hydra.run.dir=run{epochs}").succeeds()
    shell.train(*command, "trainer.max_epochs=2", "hydra.run.dir=run1").succeeds()
    resumed, unbroken = (checkpoint_of(shell.folder / name) for name in ("run1", "run2"))
    assert resumed["spec"]["input_shape"] == [3, 224, 224]
    torch.testing.assert_close(resumed["state_dict"], unbroken["state_dict"], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"name": "resnet81"}, "Nearest: .*resnet"),
        ({"name": "resnet18.a1"}, "Nearest: .*resnet18.a1_in1k"),
        ({"name": "hf-hub:someone/net"}, "weights_path=FILE"),
        ({"checkpoint_path": "a.pt"}, "set weights_path"),
    ],
)
def test_names_that_cannot_be_built_offline_are_refused(options, words):
    with pytest.raises(UsageError, match=words):
        TimmNet((3, 32, 32), 3, pretrained=False, **options)


def test_a_list_over_the_recipes_transform_is_refused_with_its_fix(shell):
    typed = "data.transform=[{_target_:torchvision.transforms.v2.RandAugment}]"
    shell.train("experiment=finetune", typed).is_refused("data/transform=none")


@pytest.mark.slow
def test_the_normalisation_is_the_weights_unless_it_is_typed(shell):
    options = (*photos(shell.folder), "model.net.name=test_vit")
    shell.train(*options, **OFFLINE).exits(1)
    typed = ("model.net.pretrained=false", "data.std=[0.229,0.224,0.225]", "hydra.run.dir=run")
    shell.train(*options, *typed, **OFFLINE).succeeds()
    spec = checkpoint_of(shell.folder / "run")["spec"]
    assert (spec["mean"], spec["std"]) == ([0.5] * 3, [0.229, 0.224, 0.225])


@pytest.mark.slow
def test_fine_tuning_starts_from_the_real_weights_and_evaluates_offline(shell):
    shell.train(*photos(shell.folder), "model.optimizer.lr=0", "hydra.run.dir=run").succeeds()
    weights = checkpoint_of(shell.folder / "run")["state_dict"]
    for name, value in timm.create_model("resnet18.a1_in1k", pretrained=True).named_parameters():
        assert name.startswith("fc.") or torch.equal(weights[f"net.backbone.{name}"], value)
    assert weights["net.head.weight"].shape == (3, 512)
    shell.eval("ckpt_path=run", "hydra.run.dir=out", **OFFLINE).succeeds()
    trained, again = (result_of(shell.folder / name)["metrics"] for name in ("run", "out"))
    assert again["test/loss"] == trained["test/loss"]
    assert (shell.folder / "out/confusion_matrix.png").exists()


def test_sync_batchnorm_keeps_the_activations_inside_timms_norms():
    net, images = (
        TimmNet((3, 32, 32), 5, "regnetx_002", pretrained=False),
        torch.randn(8, 3, 32, 32),
    )
    torch.optim.swa_utils.update_bn([images], net)
    before = net.eval()(images)
    synchronize_batch_norms(net, None)
    assert isinstance(net.backbone.stem.bn, torch.nn.SyncBatchNorm)
    assert torch.equal(net(images), before)
