"""The GPT recipe: its network, its task, and files of tokens."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from harness import (
    assert_identical,
    assert_same_run,
    checkpoint_of,
    column_of,
    on_ranks,
    result_of,
    rows_of,
)
from hypothesis import given
from hypothesis import strategies as st
from parts import fit_with_stops, trainer
from test_blocks import filled
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.functional import cross_entropy

import torchbed
from torchbed.engine import UsageError
from torchbed.extras.gpt.net import GPT, rotary_angles, rotate
from torchbed.extras.gpt.task import CausalLM
from torchbed.extras.gpt.tokens import Tokens
from torchbed.extras.text.data import Text

ADAM = partial(torch.optim.AdamW, lr=0.01)
TOKENS = np.random.default_rng(0).integers(1, 20, 403)


def small_gpt(**options):
    torch.manual_seed(0)
    net = GPT(20, width=16, num_layers=2, num_heads=2, token_shift=True, **options)
    for parameter in net.parameters():  # or the blocks would start as the identity
        parameter.data += 0.2 * torch.randn_like(parameter)
    return net


def test_a_position_sees_all_before_it_and_none_after():
    net, tokens = small_gpt(), torch.arange(10)[None]
    changed = tokens.clone()
    changed[0, 4] = 15
    moved = (net(tokens) != net(changed)).any(2)[0]
    assert moved.tolist() == [False] * 4 + [True] * 6


def test_a_gpt_from_the_meta_device_starts_like_any_other():
    def make():
        return GPT(300, 96, 2, 2, token_shift=True)

    net, usual = filled(make), make().state_dict()
    for name, value in net.state_dict().items():
        moments = [(each.mean().item(), each.std().item()) for each in (value, usual[name])]
        assert moments[0] == pytest.approx(moments[1], abs=0.01), name
    assert not torch.equal(*(block.attention.qkv.weight for block in net.blocks))
    assert_identical(net.state_dict(), filled(make).state_dict())
    assert not torch.equal(net.head.weight, filled(make, seed=1).head.weight)


def test_rotary_positions_turn_pairs_as_complex_numbers_do():
    x = torch.randn(5, 8)
    turns = torch.polar(torch.ones(()), torch.arange(5.0)[:, None] * 10 ** -torch.arange(4.0))
    expected = torch.complex(x[:, :4], x[:, 4:]) * turns
    turned = rotate(x, *rotary_angles(5, 8, x))
    torch.testing.assert_close(turned, torch.cat([expected.real, expected.imag], 1))


def tokens_in(path, **options):
    options = {"vocabulary_size": 20, "sequence_length": 8, "batch_size": 6, **options}
    return Tokens(str(path), **options)


def pairs_of(split):
    """Each input with its target, in order."""
    if split is None:
        return []
    inputs, targets = split.load_batch(torch.arange(len(split)), None)
    return torch.stack([inputs[targets != -100], targets[targets != -100]], 1).tolist()


def pairs(tokens):
    return np.stack([tokens[:-1], tokens[1:]], 1).tolist()


@pytest.fixture
def file(tmp_path):
    TOKENS.astype(np.uint16).tofile(tmp_path / "tokens.bin")
    return tmp_path / "tokens.bin"


def trained_on(file):
    data, task = tokens_in(file, val_fraction=0.2), CausalLM(small_gpt(), 3, optimizer=ADAM)
    data.shuffle = False
    return task.net.state_dict(), trainer(max_epochs=1).fit(task, data, seed=0).metrics


@pytest.mark.parametrize("ranks", [1, 2])
def test_training_equals_a_plain_loop(file, ranks):
    def loss_of(net, tokens):
        pieces = [tokens[start : start + 9] for start in range(0, len(tokens) - 1, 8)]
        logits = torch.cat([net(piece[None, :-1])[0] for piece in pieces])
        return cross_entropy(logits, tokens[1:])

    net, (train, val) = small_gpt(), torch.tensor(TOKENS).split([322, 81])
    optimizer = ADAM(net.parameters())
    for start in range(0, 321, 48):
        optimizer.zero_grad()
        loss_of(net, train[start : start + 49]).backward()
        optimizer.step()
    weights, metrics = on_ranks(ranks, trained_on, file)[0]
    torch.testing.assert_close(weights, net.state_dict(), atol=1e-4, rtol=0)
    assert metrics["val/loss"] == pytest.approx(loss_of(net, val).item(), abs=1e-5)
    assert metrics["val/perplexity"] == pytest.approx(np.exp(metrics["val/loss"]))


def test_a_run_on_tokens_continues_bit_for_bit_with_its_samples(tmp_path, file):
    def make(workers=0):
        data = tokens_in(file, val_fraction=0.1, num_workers=workers)
        return CausalLM(small_gpt(dropout=0.1), 5, optimizer=ADAM), data, []

    fit_with_stops(tmp_path / "a", make, val_check_interval=5)
    fit_with_stops(tmp_path / "b", partial(make, 1), stops=[3, 10], val_check_interval=5)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    samples = [sorted((tmp_path / run).glob("media/val/sample/*")) for run in "ab"]
    texts = [[path.read_text() for path in paths] for paths in samples]
    assert texts[0] == texts[1] and [len(text.split()) for text in texts[0]] == [5] * 4


@given(st.lists(st.integers(0, 40), min_size=1, max_size=4), st.integers(1, 9), st.floats(0, 0.5))
def test_each_token_of_a_folder_is_a_target_once(tmp_path_factory, sizes, length, fraction):
    folder = tmp_path_factory.mktemp("shards")
    shards = np.split(np.arange(sum(sizes) + 10), np.cumsum([10, *sizes]))[:-1]
    for number, shard in enumerate(shards):
        np.save(folder / f"{number}.npy", shard)
    data = tokens_in(folder, vocabulary_size=200, sequence_length=length, val_fraction=fraction)
    data.setup(None)
    border = (total := sum(sizes) + 10) - round(total * fraction)
    assert pairs_of(data.train) == [x for shard in shards for x in pairs(shard[shard < border])]
    assert pairs_of(data.val) == [x for shard in shards for x in pairs(shard[shard >= border])]


def test_the_usual_formats_give_the_same_tokens(tmp_path):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(TOKENS)
    (tmp_path / "web_train_01.bin").write_bytes(header.tobytes() + TOKENS.astype("<u2").tobytes())
    TOKENS.astype("<u4").tofile(tmp_path / "val.bin")
    np.save(tmp_path / "test.npy", TOKENS.astype(">i4"))
    (tmp_path / "meta.pkl").touch()
    (data := tokens_in(tmp_path, dtype="uint32")).setup(None)
    assert pairs_of(data.train) == pairs_of(data.val) == pairs_of(data.test) == pairs(TOKENS)


def test_a_file_larger_than_the_memory(tmp_path):
    with (path := tmp_path / "huge.bin").open("wb") as sparse:
        sparse.truncate(2**38)
    data = tokens_in(path, dtype="uint16")
    result = trainer(max_steps=2, limit_val_batches=1).fit(CausalLM(small_gpt(), 0), data)
    assert result.global_step == 2 and len(data.train) == pytest.approx(0.99 * 2**34)
    path.unlink()


@pytest.mark.parametrize(
    ("name", "content", "options", "words"),
    [
        ("a.bin", TOKENS.astype("<u4").tobytes(), {}, "like uint32.*data.dtype"),
        ("a.bin", TOKENS.astype("<i8").tobytes(), {}, "like int64"),
        ("a.bin", TOKENS.astype("<i8").tobytes(), {"dtype": "uint32"}, "like int64"),
        ("a.bin", TOKENS.astype("<u2").tobytes()[:-1], {}, "cut short"),
        ("a.bin", TOKENS.astype("<u2").tobytes(), {"vocabulary_size": 19}, "the token 19"),
        ("a.bin", TOKENS.astype("<u2").tobytes(), {"vocabulary_size": None}, "data.tokenizer"),
        ("a.bin", b"", {}, "no tokens"),
        ("a.npy", b"text", {}, "no plain array"),
        ("a.txt", b"text", {}, "data=text"),
    ],
    ids=range(9),
)
def test_a_file_that_is_unclear_is_refused(tmp_path, name, content, options, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=words):
        trainer().fit(CausalLM(small_gpt(), 0), tokens_in(tmp_path / name, **options))


def test_generating_equals_a_plain_loop_and_needs_no_tokenizer_file(tmp_path, file):
    words = {f"w{number}": number for number in range(20)}
    tokenizer = Tokenizer(models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    data = tokens_in(file, tokenizer=str(tmp_path), vocabulary_size=None)
    trainer(max_steps=1).fit(task := CausalLM(small_gpt(), 10, temperature=0), data)
    (tmp_path / "tokenizer.json").unlink()
    tokens = [3, 4]
    for _ in range(10):
        tokens.append(task.net(torch.tensor([tokens[-8:]]))[0, -1].argmax().item())
    assert task.generate("w3 w4") == " ".join(f"w{token}" for token in tokens[2:])
    top_1 = copy.copy(task)
    top_1.temperature, top_1.top_k = 5.0, 1
    assert top_1.generate("w3 w4") == task.generate("w3 w4")


def test_a_prompt_with_an_unknown_character_is_refused(tmp_path):
    (tmp_path / "prompts.txt").write_text("ab\n\nac\n")
    with pytest.raises(UsageError, match=r"Line 3 .*\['c'\]"):
        Text.read_inputs(str(tmp_path / "prompts.txt"), {"vocabulary": "ab"})


def test_the_experiment_learns_and_continues_prompts(shell):
    small = ("model.net.width=32", "model.net.num_layers=1", "model.max_new_tokens=12")
    short = ("trainer.max_steps=60", "trainer.val_check_interval=30", "~callbacks.provenance")
    shell.train("experiment=gpt", "seed=0", *small, *short, "hydra.run.dir=run").succeeds()
    run = shell.folder / "run"
    assert result_of(run)["metrics"]["test/loss"] < 3.3  # guessing gives about 4.6
    assert len((run / "media/val/sample/00000030.txt").read_text("utf-8")) == 12
    assert column_of(run, "speed/tokens_per_second")[0][1] > 0

    (shell.folder / "in.txt").write_bytes(b"\xef\xbb\xbfThe class\r\n\r\nx, y\r\nThe class\r\n")
    options = ("mode=predict", "input=in.txt", "data.batch_size=2", "hydra.run.dir=out")
    shell.eval("ckpt_path=run", *options).succeeds()
    rows, task = rows_of(shell.folder / "out/predictions.csv"), torchbed.load(run)
    assert [row["prompt"] for row in rows] == ["The class", "x, y", "The class"]
    assert rows[0]["continuation"] != rows[2]["continuation"]
    assert rows[2]["continuation"].endswith(task.generate("The class", seed=4))


def test_a_cool_down_on_other_data_finds_its_own_best(shell, file):
    (TOKENS[::-1] % 3).astype("<u2").repeat(2).tofile(shell.folder / "easy.bin")
    small = ("model.net.width=8", "model.net.num_layers=1", "model.max_new_tokens=0", "logger=csv")
    data = ("data=tokens", "data.path=easy.bin", "data.vocabulary_size=20", "data.dtype=uint16")
    short = ("trainer.max_steps=20", "trainer.val_check_interval=10", "~callbacks.provenance")
    options = (*small, *data, *short, "seed=0", "model.optimizer.lr=0.1", "hydra.run.dir=a")
    assert "ckpt_path=a mode=validate" in shell.train("experiment=gpt", *options).succeeds()
    branch = ("ckpt_path=a", f"data.path={file}", "trainer.max_steps=30", "hydra.run.dir=b")
    assert "start anew" in shell.train(*branch).succeeds()
    result = result_of(run := shell.folder / "b")
    assert (result["best_step"], result["metrics"]["val/loss"]) == column_of(run, "val/loss")[-1]
    assert checkpoint_of(run, "best")["global_step"] == 30


@pytest.mark.slow
def test_a_sharded_gpt_starts_on_the_meta_device_and_from_another_runs_weights(shell):
    small = ("model.net.width=16", "model.net.num_layers=2", "model.max_new_tokens=6")
    short = ("trainer.max_steps=6", "trainer.val_check_interval=3", "trainer.limit_val_batches=2")
    common = ("experiment=gpt", "seed=0", "model.meta_init=true", "~callbacks.provenance")
    options = (*common, *small, *short, "trainer.limit_test_batches=2", "data.sequence_length=16")
    sharded = ("trainer=fsdp_sim", "trainer.devices=3", "trainer.activation_checkpointing=true")

    def train(name, *more):
        output = shell.train(*options, *more, f"hydra.run.dir={name}").succeeds()
        assert "Warning" not in output
        return shell.folder / name

    for start in ((), ("weights_path=sharded0",), ("weights_path=alone0", "seed=1")):
        runs = [
            train(f"{name}{len(start)}", *start, *x)
            for name, x in (("alone", ()), ("sharded", sharded))
        ]
        weights = [checkpoint_of(run)["state_dict"] for run in runs]
        torch.testing.assert_close(*weights, rtol=0, atol=1e-5)
        assert len({(run / "media/val/sample/00000006.txt").read_bytes() for run in runs}) == 1
    assert len({torchbed.load(run).generate("The") for run in runs}) == 1


def test_heads_that_do_not_divide_the_width_are_refused(shell):
    shell.train("experiment=gpt", "model.net.num_heads=3").is_refused("model.net.num_heads=3")


def test_the_experiments_network_stays_within_its_budget():
    net = GPT(65, token_shift=True)
    assert sum(parameter.numel() for parameter in net.parameters()) == 797_056
    tokens = torch.arange(5)[None]
    assert_identical(net(tokens), net.head(net.norm(net.embedding(tokens))))


def test_a_file_of_tokens_may_grow_only_at_its_end(tmp_path):
    old, new = np.random.default_rng(0).integers(0, 20, (2, 3000)).astype("<u2")
    old.tofile(path := tmp_path / "a.bin")
    options = {"vocabulary_size": 20, "dtype": "uint16", "val_fraction": 0.1}
    spec = (first := Tokens(str(path), **options)).setup(None)

    def set_up_again(*pieces):
        np.concatenate(pieces).tofile(path)
        (data := Tokens(str(path), **options)).split_record = first.split_record
        data.setup(spec)
        return data.val.spans[0].read().tolist()

    assert set_up_again(old, new) == new[-600:].tolist()
    with pytest.raises(UsageError, match="trained on"):
        set_up_again(new, old)
