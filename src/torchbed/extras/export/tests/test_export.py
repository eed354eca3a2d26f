"""`mode=export`."""

import json
from pathlib import Path

import pytest
import torch
from harness import result_of, rows_of

import torchbed
from docs import blocks_of, run_python
from torchbed.data.digits import Digits


def test_predictions_and_the_exported_program_agree(shell, trained):
    shell.eval(f"ckpt_path={trained}", "mode=predict", "hydra.run.dir=rows").succeeds()
    shell.eval(f"ckpt_path={trained}", "mode=export", "hydra.run.dir=program").succeeds()
    (example,) = blocks_of(Path(__file__).parents[1] / "README.md", "python")
    files = run_python(example, {"model.pt2": shell.folder / "program/model.pt2"})["files"]
    assert json.loads(files["spec.json"])["num_classes"] == 10
    images, labels = Digits().read(train=False)
    torch.save(images / 16, shell.folder / "images.pt")
    script = (
        "import sys, torch; sys.modules['torchbed'] = None; images = torch.load('images.pt');"
        "model = torch.export.load('program/model.pt2').module();"
        "torch.save(torch.cat([model(images[:1]), model(images[1:])]), 'logits.pt')"
    )
    shell.python("-c", script).succeeds()
    confidence, predicted = torch.load(shell.folder / "logits.pt").softmax(1).max(1)
    rows = rows_of(shell.folder / "rows/predictions.csv")
    assert [int(row["label"]) for row in rows] == predicted.tolist()
    assert [float(row["confidence"]) for row in rows] == pytest.approx(
        confidence.tolist(), abs=1e-5
    )
    accuracy = (predicted == labels).double().mean().item()
    assert accuracy == pytest.approx(result_of(trained)["metrics"]["test/acc"])


@pytest.mark.slow
def test_onnxruntime_gives_the_tasks_logits(shell):
    import onnxruntime

    resize = "data.eval_transform={_target_:torchvision.transforms.v2.Resize,size:12}"
    shell.train("model=cnn", resize, "trainer.max_epochs=1", "hydra.run.dir=run").succeeds()
    shell.eval("ckpt_path=run", "export_format=onnx").is_refused("mode=export")
    shell.eval("ckpt_path=run", "mode=export", "export_format=onnx", "hydra.run.dir=out").succeeds()
    session = onnxruntime.InferenceSession(shell.folder / "out/model.onnx")
    spec = json.loads(session.get_modelmeta().custom_metadata_map["spec"])
    pixels = torch.rand(5, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    resized = torch.nn.functional.interpolate(pixels, 12, mode="bilinear", antialias=True)
    expected = torchbed.load(shell.folder / "run")((resized - spec["mean"][0]) / spec["std"][0])
    (logits,) = session.run(None, {"input": pixels.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), expected, rtol=0, atol=1e-4)
