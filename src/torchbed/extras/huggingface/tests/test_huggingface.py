"""The Hugging Face recipe, on tiny models that are built from a config."""

import csv
import json
import logging
import random
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from harness import (
    assert_identical,
    assert_same_run,
    checkpoint_of,
    need_extra,
    on_ranks,
    result_of,
    rows_of,
)
from parts import fit_with_stops, trainer
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.nn.functional import cross_entropy

import torchbed
from docs import blocks_of, run_python
from torchbed.callbacks.ema import EMA
from torchbed.data.digits import Digits
from torchbed.engine import Callback, UsageError, rng
from torchbed.engine.shards import whole
from torchbed.extras.huggingface import HFCausalLM, HFClassifier
from torchbed.extras.huggingface.text_table import TextTable

WORDS = ["[UNK]", "[CLS]", "[END]", "[PAD]", "good", "bad", *"abcdefgh"]
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"vocab_size": len(WORDS), "max_position_embeddings": 24, "initializer_range": 0.3}
NO_DROPOUT = {
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": {},
}


def save_model(folder, kind, seed=0):
    """In bfloat16. The decoders have no padding token, and would pad on the left."""
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "[PAD]"} if kind == "bert" else {"padding_side": "left"}
    if kind != "gpt2":
        first = [("[CLS]", 1)]
        backend.post_processor = processors.TemplateProcessing("[CLS] $A", "[CLS] $A $B:1", first)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="[UNK]", eos_token="[END]", **special
    ).save_pretrained(folder)
    more = {} if kind == "gpt2" else {"intermediate_size": 16}
    config = transformers.AutoConfig.for_model(
        kind, **SIZES, **more, bos_token_id=1, eos_token_id=2
    )
    auto = (
        transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(seed)
    auto.from_config(config).bfloat16().save_pretrained(folder)
    return str(folder)


def make_rows(count):
    draw = random.Random(0)
    words = lambda most: " ".join(draw.choices("abcdefgh", k=draw.randint(1, most)))  # noqa: E731
    labels = draw.choices(["good", "bad"], k=count)
    return [{"text": f"{words(7)} {x}", "label": x, "answer": words(4)} for x in labels]


ROWS = make_rows(22)


def write_rows(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("huggingface")
    for kind in NO_DROPOUT:
        save_model(folder / kind, kind)
    write_rows(folder / "train.csv", ROWS[:13])
    write_rows(folder / "val.csv", ROWS[13:])
    return folder


# Each has a task, a model, and the data's options.
CASES = {
    "encoder": (HFClassifier, "bert", {}),
    "pairs": (HFClassifier, "bert", {"pair_column": "answer"}),
    "decoder": (HFClassifier, "gpt2", {}),
    "texts": (HFCausalLM, "llama", {}),
    "responses": (HFCausalLM, "gpt2", {"response_column": "answer"}),
}


def make(files, case, batch_size=4, has_dropout=False, name=None, **options):
    kind, model, columns = CASES[case]
    config = None if has_dropout else NO_DROPOUT[model]
    task = kind(name or str(files / model), config=config, optimizer=SGD, **options)
    paths = [str(files / f"{split}.csv") for split in ("train", "val", "val")]
    data = TextTable(*paths, batch_size=batch_size, **columns)
    data.shuffle = has_dropout
    return task, data


class Initial(Callback):
    def on_fit_start(self, context):
        self.weights = {name: x.clone() for name, x in context.task.net.state_dict().items()}


def plain_loss(net, tokenizer, case, rows):
    """Row by row, and so without any padding."""
    logits, targets = [], []
    for row in rows:
        pair = row["answer"] if case == "pairs" else None
        inputs = tokenizer(row["text"], pair, return_tensors="pt")
        if CASES[case][0] is HFClassifier:
            logits.append(net(**inputs).logits)
            targets.append(["bad", "good"].index(row["label"]))
            continue
        prompt = inputs["input_ids"][0].tolist()
        answer = [WORDS.index(word) for word in row["answer"].split()]
        ids, first = (
            ([*prompt, *answer, 2], len(prompt)) if case == "responses" else ([*prompt, 2], 1)
        )
        logits.append(net(torch.tensor([ids])).logits[0, first - 1 : -1])
        targets += ids[first:]
    return cross_entropy(torch.cat(logits), torch.tensor(targets))


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("case", CASES)
def test_training_equals_a_plain_loop_without_padding(files, case, rank):
    import peft

    task, data = make(files, case, lora_rank=rank)
    result = trainer(max_epochs=1).fit(task, data, callbacks=[initial := Initial()], seed=0)

    kind, model, _ = CASES[case]
    net = kind.auto_class.from_pretrained(files / model, dtype=torch.float32)
    if rank:
        config = peft.LoraConfig(r=2, lora_alpha=4, fan_in_fan_out=model == "gpt2")
        net = peft.get_peft_model(net, config)
        for name, parameter in net.named_parameters():
            if {"classifier", "score", "pooler"} & set(name.split(".")):
                parameter.requires_grad_()
    net.load_state_dict(initial.weights)
    tokenizer = transformers.AutoTokenizer.from_pretrained(files / model)
    optimizer = SGD(net.parameters())
    for start in range(0, 13, 4):
        optimizer.zero_grad()
        plain_loss(net, tokenizer, case, ROWS[:13][start : start + 4]).backward()
        optimizer.step()
    torch.testing.assert_close(task.net.state_dict(), net.state_dict(), atol=1e-4, rtol=0)
    assert result.metrics["val/loss"] == pytest.approx(
        plain_loss(net, tokenizer, case, ROWS[13:]).item(), abs=1e-4
    )


def fit_all(files, **options):
    found = {}
    for case, rank in [("encoder", None), ("decoder", 2), ("texts", 2), ("responses", None)]:
        task, data = make(files, case, lora_rank=rank)
        metrics = trainer(max_epochs=1, **options).fit(task, data, seed=0).metrics
        found[case] = {name: whole(x).cpu() for name, x in task.state_dict().items()}, metrics
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "options"), [(2, {}), (3, {"strategy": "fsdp", "activation_checkpointing": True})]
)
def test_several_ranks_give_the_numbers_of_one(files, size, options):
    if options:
        need_extra("fsdp")
    found = on_ranks(size, partial(fit_all, **options), files)[0]
    torch.testing.assert_close(found, fit_all(files), atol=1e-4, rtol=1e-4)


def fit_sharded(files, folder, case, rank):
    def make_run():
        return *make(files, case, has_dropout=True, lora_rank=rank), [EMA(0.5)]

    fit_with_stops(folder / "a", make_run, strategy="fsdp")
    fit_with_stops(folder / "b", make_run, stops=[2, 5], strategy="fsdp")
    run = folder / "b"
    sharded = trainer(strategy="fsdp")
    task, data = make(files, case, lora_rank=rank)
    return sharded.test(task, data, run), [each.output for each in sharded.predict(task, data)]


@pytest.mark.slow
@pytest.mark.parametrize(("case", "rank"), [("encoder", 2), ("responses", 2), ("responses", None)])
def test_a_sharded_run_continues_and_opens_in_one_process(files, tmp_path, case, rank):
    need_extra("fsdp")
    scores, predicted = on_ranks(2, fit_sharded, files, tmp_path, case, rank)[0]
    assert_same_run(tmp_path / "a", tmp_path / "b")
    task, data = make(files, case, lora_rank=rank)
    assert trainer().test(task, data, tmp_path / "b") == pytest.approx(scores, rel=1e-5)
    column = "label" if case == "encoder" else "continuation"
    outputs = predicted, [each.output for each in trainer().predict(task, data)]
    assert len({tuple(x for batch in each for x in batch[column]) for each in outputs}) == 1
    assert task.export_to(tmp_path) == ["model"]


@pytest.mark.gpu
def test_a_gpu_gives_the_numbers_of_the_cpu(files):
    on_gpu = fit_all(files, accelerator="gpu", deterministic=True)
    torch.testing.assert_close(on_gpu, fit_all(files), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("case", ["encoder", "responses"])
def test_a_run_with_dropout_continues_bit_for_bit(files, tmp_path, case, rank):
    def make_run():
        return *make(files, case, has_dropout=True, lora_rank=rank), [EMA(0.5)]

    task, _ = fit_with_stops(tmp_path / "a", make_run)
    fit_with_stops(tmp_path / "b", make_run, stops=[2, 5])
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert all(part.training for part in task.modules())


@pytest.mark.parametrize("case", ["encoder", "responses"])
def test_a_full_run_evaluates_without_its_base_model(files, tmp_path, case):
    base = str(shutil.copytree(files / CASES[case][1], tmp_path / "base"))
    result = trainer().fit(*make(files, case, name=base), folder=tmp_path / "run")
    shutil.rmtree(base)
    scores = trainer().test(*make(files, case, batch_size=1, name=base), tmp_path / "run")
    assert scores == pytest.approx({name: result.metrics[name] for name in scores}, rel=1e-5)
    with pytest.raises(UsageError, match="weights come from"):
        trainer().test(*make(files, case), tmp_path / "run")


def test_a_lora_checkpoint_holds_what_trains_and_knows_its_base(files, tmp_path):
    task, data = make(files, "encoder", lora_rank=2)
    result = trainer().fit(task, data, folder=(run := tmp_path / "run"))
    trained = {name for name, each in task.named_parameters() if each.requires_grad}
    assert set(checkpoint_of(run)["state_dict"]) == {*trained, "base_fingerprint"}
    assert {name.split(".")[-3] for name in trained} == {"lora_A", "lora_B", "pooler", "model"}

    moved = str(shutil.copytree(files / "bert", tmp_path / "moved"))
    scores = trainer().test(*make(files, "encoder", name=moved, lora_rank=2), run)
    assert scores["test/loss"] == result.metrics["test/loss"]
    fresh, initial = make(files, "encoder", lora_rank=2), Initial()
    trainer().fit(*fresh, weights_path=run, callbacks=[initial])
    assert_identical(initial.weights, dict(task.net.state_dict()))

    other = partial(make, files, "encoder", name=save_model(tmp_path / "b", "bert", 1), lora_rank=2)
    with pytest.raises(UsageError, match="not the base model"):
        trainer().test(*other(), run)
    with pytest.raises(UsageError, match="not the base model"):
        trainer().fit(*other(), weights_path=run)
    tokenizer = json.loads((tmp_path / "moved/tokenizer.json").read_text())
    (tmp_path / "moved/tokenizer.json").write_text(
        json.dumps({**tokenizer, "pre_tokenizer": {"type": "Whitespace"}})
    )
    with pytest.raises(UsageError, match="not the base model"):
        trainer().test(*make(files, "encoder", name=moved, lora_rank=2), run)
    task.unfreeze("*embeddings*")
    with pytest.raises(UsageError, match="would train"):
        task.state_dict()


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2, "lora_targets": ["all"]}])
@pytest.mark.parametrize("case", ["decoder", "responses"])
def test_an_export_opens_with_from_pretrained(files, tmp_path, case, lora):
    task, data = make(files, case, **lora)
    trainer().fit(task, data)
    predicted, texts = trainer().predict(task, data)[0].output, [row["text"] for row in ROWS[13:17]]
    assert task.export_to(tmp_path) == ["model"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    net = task.auto_class.from_pretrained(tmp_path / "model")
    assert (tokenizer.model_max_length == 24) == (case == "decoder")
    if case == "decoder":
        best = net(**tokenizer(texts, padding=True, return_tensors="pt")).logits.softmax(1).max(1)
        assert [net.config.id2label[each] for each in best.indices.tolist()] == predicted["label"]
        torch.testing.assert_close(best.values, predicted["confidence"], atol=1e-5, rtol=0)
        return
    for text, continuation in zip(texts, predicted["continuation"], strict=True):
        inputs = tokenizer(text, return_tensors="pt")
        ids = net.generate(**inputs, max_length=24)[0, len(text.split()) :]
        assert tokenizer.decode(ids, skip_special_tokens=True) == continuation


def tied_llama(files, folder, has_own_head):
    """Its config says tied. Some published files have a head of their own all the same."""
    shutil.copytree(files / "llama", folder)
    config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": True}
    if not has_own_head:
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**config)).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize("targets", [None, ["q_proj"], ["lm_head"], ["embed_tokens"]])
@pytest.mark.parametrize("has_own_head", [False, True])
def test_reloading_and_exporting_keep_the_logits_whatever_is_tied(
    files, tmp_path, has_own_head, targets
):
    options = {"lora_rank": 2, "lora_targets": targets} if targets else {}
    options["name"] = tied_llama(files, tmp_path / "base", has_own_head)
    task, data = make(files, "texts", **options)
    trainer().fit(task, data, folder=tmp_path / "run")
    expected = task.eval()(ids := torch.tensor([[1, 6, 7, 8, 4]]))
    again, data = make(files, "texts", **options)
    trainer().test(again, data, tmp_path / "run")
    torch.testing.assert_close(again.eval()(ids), expected)
    again.export_to(tmp_path)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(exported(ids).logits, expected, atol=1e-4, rtol=0)


def test_an_export_with_other_logits_is_not_kept(files, tmp_path):
    task, data = make(files, "texts")
    trainer(max_steps=1).fit(task, data)
    task.net.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 2)
    with pytest.raises(UsageError, match="differ from the trained"):
        task.export_to(tmp_path)
    assert not [*tmp_path.iterdir()]


def test_a_stored_config_that_ties_two_trained_weights_is_refused_with_its_fix(files, tmp_path):
    trained = trainer().fit(*make(files, "texts"), folder=tmp_path / "run").metrics
    stored = (saved := checkpoint_of(tmp_path / "run"))["spec"]["base_model"]["files"]
    config = json.loads(stored["config.json"]) | {"tie_word_embeddings": True}
    stored["config.json"] = json.dumps(config)
    torch.save(saved, path := tmp_path / "tied.ckpt")
    task, data = make(files, "texts")
    with pytest.raises(UsageError, match="tie_word_embeddings=false"):
        trainer().test(task, data, path)
    task = HFCausalLM(str(files / "llama"), config={"tie_word_embeddings": False})
    assert trainer().test(task, data, path)["test/loss"] == trained["test/loss"]


def generating(files, folder, settings, **options):
    shutil.copytree(files / "llama", folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, **settings}))
    task = HFCausalLM(str(folder), optimizer=partial(SGD, lr=0), max_new_tokens=12, **options)
    trainer(max_steps=1).fit(task, TextTable(str(files / "train.csv")))
    return task.eval()


@pytest.mark.parametrize("temperature", [0, 2])
def test_generating_follows_our_keys_and_the_models_end_tokens(files, tmp_path, temperature):
    settings = {"repetition_penalty": 5.0, "do_sample": True, "top_k": 2, "num_beams": 2}
    task = generating(files, tmp_path / "a", settings, temperature=temperature)
    ids = [1, 6, 7]
    with rng.isolated(rng.derive("sample", 3)):
        while len(ids) < 15 and ids[-1] != 2:
            logits = task(torch.tensor([ids]))[:, -1]
            drawn = (logits / temperature).softmax(1).multinomial(1) if temperature else None
            ids.append(int(logits.argmax() if drawn is None else drawn))
    words = [WORDS[token] for token in ids[3:] if token > 2]
    assert task.generate("a b", 3).split() == words and len(words) > 2
    ends = {"eos_token_id": [2, WORDS.index(words[1])]}
    stopping = generating(files, tmp_path / "b", ends, temperature=temperature)
    assert stopping.generate("a b", 3).split() == words[: words.index(words[1]) + 1]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a b", "[CLS] a b"),
        ("[CLS] a b", "[CLS] a b"),
        ("a [END]", "[CLS] a [END]"),
        ("a b c d e f", "[CLS] d e f"),
    ],
)
def test_a_prompt_has_one_start_token_and_its_own_end(files, tmp_path, prompt, expected):
    task = generating(files, tmp_path / "a", {}, max_length=6)
    ids = task.tokenize({"text": [prompt], "response": ["g"]})[0][0]
    assert task.tokenizer.decode(ids) == f"{expected} g [END]"


def test_a_head_for_other_classes_is_pointed_out(files, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    task, data = make(files, "encoder")
    trainer(max_steps=1).fit(task, data, folder=tmp_path / "run")
    task.export_to(tmp_path)
    assert "was trained for" not in caplog.text
    rows = [{"text": "a" * n, "label": x} for n, x in enumerate("xyxy", 1)]
    data = TextTable(write_rows(tmp_path / "a.csv", rows))
    further = HFClassifier(str(tmp_path / "model"))
    trainer(max_steps=1).fit(further, data, weights_path=tmp_path / "run")
    assert "trained for bad, good, and now stands for x, y" in caplog.text
    assert "differs in: checksum, classes" in caplog.text


def test_a_long_prompt_gives_way_to_its_response(files, caplog):
    task, data = make(files, "responses", max_length=6)
    trainer(max_steps=1).fit(task, data)
    batch = {"text": ["a b c d e f", "a b c d", "a"], "response": ["g", "e f g h", "b"]}
    ids, mask, labels = task.tokenize(batch)
    assert task.tokenizer.batch_decode(ids[:2]) == ["c d e f g [END]", "b c d e f g"]
    assert (labels != -100).sum(1).tolist() == [2, 3, 2] and mask.sum(1).tolist() == [6, 6, 3]
    assert "cut at 6 tokens" in caplog.text


def test_a_models_own_code_never_runs(files, tmp_path):
    folder = shutil.copytree(files / "bert", tmp_path / "custom")
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'hit')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="never run"):
        trainer().fit(*make(files, "encoder", name=str(folder)))

    trainer(max_steps=1).fit(*make(files, "encoder"), folder=tmp_path / "run")
    saved = checkpoint_of(tmp_path / "run")
    stored = saved["spec"]["base_model"]["files"]
    stored[str(tmp_path / "hit")] = ""
    kernel = json.loads(stored["config.json"]) | {"attn_implementation": "someone/kernel"}
    stored["config.json"] = json.dumps(kernel)
    torch.save(saved, tmp_path / "kernel.ckpt")
    assert trainer().test(*make(files, "encoder"), tmp_path / "kernel.ckpt")
    stored |= {"mine.py": (folder / "mine.py").read_text(), "config.json": json.dumps(config)}
    torch.save(saved, tmp_path / "code.ckpt")
    with pytest.raises(UsageError, match="never run"):
        trainer().test(*make(files, "encoder"), tmp_path / "code.ckpt")
    assert not (tmp_path / "hit").exists()


@pytest.mark.parametrize(
    ("kind", "model", "options", "words"),
    [
        (HFCausalLM, "bert", {}, "Choose a decoder"),
        (HFClassifier, "bert", {"max_length": 25}, "takes 24"),
        (HFClassifier, "bert", {"config": {"dropout_prob": 0}}, "hidden_dropout_prob"),
        (HFClassifier, "bert", {"config": {"trust_remote_code": True}}, "has none"),
        (HFClassifier, "bert", {"lora_rank": 2, "lora_targets": ["key", "valu"]}, "mean value"),
        (HFClassifier, "no/such/folder", {}, "is no folder"),
        (HFClassifier, "", {}, "can't be loaded"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(files, kind, model, options, words):
    with pytest.raises(UsageError, match=words):
        trainer().fit(kind(str(files / model), **options), TextTable(str(files / "train.csv")))


def test_data_without_texts_is_refused(files):
    with pytest.raises(UsageError, match="data=text_table"):
        trainer().fit(HFClassifier(str(files / "bert")), Digits())


def table(tmp_path, labels, trained_on=None, **options):
    rows = [{"text": f"row {number}", "label": label} for number, label in enumerate(labels)]
    data = TextTable(write_rows(tmp_path / "a.csv", rows), **options)
    return data, data.setup(trained_on)


def test_rows_are_split_once_and_classes_are_in_order(tmp_path, caplog):
    labels = ["10", " 2", "2.0", "-1"] * 5
    data, spec = table(tmp_path, labels, val_fraction=0.2, test_fraction=0.25)
    assert spec["classes"] == ["-1", "2", "10"]
    splits = [[*split] for split in (data.train, data.val, data.test)]
    assert [*map(len, splits)] == [11, 4, 5]
    found = sorted((sample["row"], sample["label"]) for split in splits for sample in split)
    assert found == [*enumerate([2, 1, 1, 0] * 5, 2)]
    with pytest.raises(UsageError, match="has changed"):
        table(tmp_path, labels[:-1], spec)
    assert "two classes" not in caplog.text
    table(tmp_path, ["pos", "neg", "Neg."])
    assert "Neg. and neg count as two classes" in caplog.text


@pytest.mark.parametrize(
    ("labels", "trained_on", "words"),
    [
        (["a", "", "b"], None, "label is empty in row 3"),
        ([n / 4 for n in range(20)], None, "regression"),
        (["a", "c"], {"classes": ["a", "b"]}, "Row 3 .* the label c"),
    ],
)
def test_labels_that_are_unclear_are_refused(tmp_path, labels, trained_on, words):
    with pytest.raises(UsageError, match=words):
        table(tmp_path, labels, trained_on)


@pytest.mark.slow
def test_a_language_model_from_the_command_line(shell, files):
    (shell.folder / "a.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    model = ("model=hf_causal_lm", f"model.name={files / 'llama'}", "model.lora_rank=2")
    data = ("data=text_table", "data.path=a.jsonl", "data.response_column=answer")
    shell.train(*model, *data, "trainer.max_epochs=1", "hydra.run.dir=run").succeeds()
    (shell.folder / "in.txt").write_text("a b good\nc bad\n")
    predicting = shell.eval("ckpt_path=run", "mode=predict", "input=in.txt", "hydra.run.dir=out")
    task = torchbed.load(shell.folder / "run")
    predicting.succeeds()
    rows = [(x["prompt"], x["continuation"]) for x in rows_of(shell.folder / "out/predictions.csv")]
    assert rows == [(prompt, task.generate(prompt)) for prompt in ("a b good", "c bad")]


@pytest.mark.slow
def test_a_pretrained_model_learns_what_words_mean(shell):
    good = "wonderful great superb delightful excellent charming brilliant lovely".split()  # noqa: SIM905
    bad = "awful boring terrible dreadful poor tedious clumsy horrible".split()  # noqa: SIM905

    def rows(part):
        words = [(word, x) for x, all in {"good": good, "bad": bad}.items() for word in all[part]]
        things = ["film", "book", "meal", "trip", "concert", "hotel"]
        return [{"text": f"The {thing} was {x}.", "label": y} for x, y in words for thing in things]

    write_rows(shell.folder / "train.csv", rows(slice(6)))
    write_rows(shell.folder / "new.csv", unseen := rows(slice(6, None)))
    model = ("model=hf_classifier", "model.name=sentence-transformers/all-MiniLM-L6-v2")
    data = ("data=text_table", "data.path=train.csv", "data.test_path=new.csv")
    options = ("seed=0", "trainer.max_epochs=4", "optimized_metric=null", "hydra.run.dir=run")
    output = shell.train(*model, *data, *options, "callbacks=none").succeeds()
    assert result_of(shell.folder / "run")["metrics"]["test/acc"] > 0.9
    assert "HTTP" not in output and "it/s" not in output and "LOAD REPORT" not in output

    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(shell.folder / "empty")}
    export = shell.eval("ckpt_path=run", "mode=export", "hydra.run.dir=export", **offline)
    predicting = ("mode=predict", "input=new.csv", "hydra.run.dir=out")
    shell.eval("ckpt_path=run", *predicting, **offline).succeeds()
    export.succeeds()
    (example,) = blocks_of(Path(__file__).parents[1] / "README.md", "python")
    classify = run_python(example, {"logs/eval/EXPORT": shell.folder / "export"})["classify"]
    theirs = classify([row["text"] for row in unseen])
    ours = rows_of(shell.folder / "out/predictions.csv")
    assert [row["label"] for row in ours] == [each["label"] for each in theirs]
    assert [float(row["confidence"]) for row in ours] == pytest.approx(
        [each["score"] for each in theirs], abs=1e-5
    )


def test_rows_that_stray_quotes_have_joined_get_a_warning(tmp_path, caplog):
    (path := tmp_path / "a.tsv").write_text('id\ttext\n1\t"a\n2\tb\n3\tc"\n')
    for quoted, size in [(False, 3), (True, 1)]:
        (data := TextTable(str(path), val_fraction=0, quoted=quoted)).setup(None)
        assert len(data.train) == size and ("data.quoted=false" in caplog.text) == quoted


def test_texts_without_a_header_need_its_key(tmp_path):
    (path := tmp_path / "a.tsv").write_text("1\tgood\n0\tbad\n")
    columns = {"text_column": 1, "label_column": 0, "val_fraction": 0}
    with pytest.raises(UsageError, match=r"data\.header=false"):
        TextTable(str(path), **columns).setup(None)
    spec = (data := TextTable(str(path), header=False, **columns)).setup(None)
    assert TextTable.read_inputs(str(path), spec)[1]["text"] == "bad"
    path.write_text("a\tb\tc\n")
    with pytest.raises(UsageError, match="2 columns"):
        TextTable.read_inputs(str(path), spec)
    assert [(row["text"], row["label"]) for row in data.train] == [("good", 1), ("bad", 0)]


def test_the_latest_texts_are_held_out_without_those_that_came_before(tmp_path):
    rows = [{"text": f"text {day % 19}", "day": f"2024-01-{day + 1:02}"} for day in range(20)]
    path = write_rows(tmp_path / "a.csv", rows[::-1])
    (data := TextTable(path, time="day", val_fraction=0.1, test_fraction=0.15)).setup(None)
    found = [[sample["text"] for sample in split] for split in (data.val, data.test)]
    assert found == [["text 16", "text 15"], ["text 18", "text 17"]]
