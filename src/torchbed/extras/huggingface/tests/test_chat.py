"""Conversations, with the tokenizer's own template."""

import json
from functools import partial

import duckdb
import pandas
import pytest
import torch
import transformers
from harness import result_of, rows_of
from parts import trainer
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from torchbed.engine import UsageError
from torchbed.extras.huggingface import HFCausalLM
from torchbed.extras.huggingface.text_table import TextTable

WORDS = ["[UNK]", "[BOS]", "[END]", "[EOT]", "system", "user", "assistant", ";", *"abcdefgh"]
# The library can mask the assistant's turns only if the template marks them, as this one does.
MARKED = (
    "[BOS] {% for x in messages %}{{ x.role }} {% if x.role == 'assistant' %}{% generation %}"
    "{{ x.content }} [EOT]{% endgeneration %}{% else %}{{ x.content }} [EOT]{% endif %} ; "
    "{% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)
TEMPLATE = MARKED.replace("{% generation %}", "").replace("{% endgeneration %}", "")


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


CHATS = [chat("a b", "c"), chat("d", "e f", "g", "h a", system="b"), chat("c", "d", "e")]


def write(folder, chats, column="messages"):
    (path := folder / "a.jsonl").write_text("\n".join(json.dumps({column: x}) for x in chats))
    return str(path)


def fit(folder, chats=CHATS, template=TEMPLATE, **options):
    """Neither of the model's configs knows the token that ends a turn."""
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing("[BOS] $A", None, [("[BOS]", 1)])
    backend.add_special_tokens(WORDS[:4])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="[BOS]", eos_token="[END]", chat_template=template
    ).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes)
    config.eos_token_id = options.pop("end", 2)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    epochs = options.pop("epochs", 1)
    task = HFCausalLM(str(folder), optimizer=partial(torch.optim.Adam, lr=0.03), **options)
    data = TextTable(path := write(folder, chats), test_path=path, val_fraction=0)
    return task, data, trainer(max_epochs=epochs).fit(task, data, seed=0).metrics


@pytest.mark.parametrize("end", [2, WORDS.index("e")])
def test_the_loss_is_the_librarys_on_the_assistants_turns(tmp_path, end):
    task, _, scores = fit(tmp_path, end=end)
    total = count = 0
    for messages in CHATS:
        options = {"return_assistant_tokens_mask": True, "return_tensors": "pt"}
        inputs = task.tokenizer.apply_chat_template(messages, chat_template=MARKED, **options)
        ids, mask = inputs["input_ids"], inputs["assistant_masks"].bool()
        total += task.net(ids, labels=ids.masked_fill(~mask, -100)).loss.item() * mask.sum().item()
        count += mask.sum().item()
    assert scores["test/loss"] == pytest.approx(total / count, rel=1e-5) and count == 10


def test_a_model_answers_as_it_has_learnt_and_stops(tmp_path):
    task, data, _ = fit(tmp_path, CHATS[:2], epochs=80)
    predicted = trainer().predict(task, data)[0].output
    assert predicted["continuation"] == ["c", "h a"] and task.generate("a b") == "c"
    assert [*map(json.loads, predicted["prompt"])] == [messages[:-1] for messages in CHATS[:2]]
    task.export_to(tmp_path)
    answer = transformers.pipeline("text-generation", str(tmp_path / "model"), device="cpu")
    assert answer(chat("a b"), do_sample=False)[0]["generated_text"][-1]["content"].strip() == "c"


def test_a_long_conversation_keeps_its_template(tmp_path):
    task, _, _ = fit(tmp_path, max_length=16)
    words = partial(task.tokenizer.decode, clean_up_tokenization_spaces=False)
    ids, labels = task.tokens.of_chat(chat("a b c d e f g h " * 2, "a", system="b"))
    assert words(ids) == "[BOS] system b [EOT] ; user e f g h [EOT] ; assistant a [EOT] ;"
    assert words([token for token in labels if token >= 0]) == "a [EOT]"
    prompt = task.tokens.of_prompt(chat("a", "b", "c d e f", system="b"), 4)
    assert words(prompt) == "[BOS] system b [EOT] ; user d e f [EOT] ; assistant"
    with pytest.raises(UsageError, match="leave no room"):
        task.tokens.of_chat(chat("a", "b", system="c " * 20))


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (None, "no chat template"),
        (TEMPLATE.replace("[EOT]", ""), "no end token"),
        (TEMPLATE.replace("%}assistant {%", "%}assistant ; {%"), "changes a prompt"),
        ("{{ raise_exception('No system.') }}", "refuses .*No system"),
    ],
)
def test_a_template_that_hides_the_answers_is_refused(tmp_path, template, words):
    with pytest.raises(UsageError, match=words):
        fit(tmp_path, template=template)


def test_each_format_gives_the_same_conversations(tmp_path):
    chats = [*CHATS, chat("2020-01-01", "007 é")]
    chats[0] = [chats[0][0] | {"name": "h"}, chats[0][1]]
    lines = write(tmp_path, chats, "talk")
    duckdb.read_json(lines).write_parquet(parquet := str(tmp_path / "a.parquet"))
    pandas.DataFrame({"talk": map(json.dumps, chats)}).to_csv(csv := str(tmp_path / "a.csv"))
    for path in (lines, parquet, csv):
        (data := TextTable(path, messages_column="talk", val_fraction=0)).setup(None)
        data.setup(None)  # A test after a fit sets it up again.
        assert [json.loads(sample["messages"]) for sample in data.train] == chats


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([{"from": "human", "value": "a"}], "row 2 .*no list of messages"),
        ([{"role": "user", "content": [{"text": "a"}]}], "no list of messages"),
        ([*chat("a"), {"role": "assistant", "text": "b"}], "no list of messages"),
        (chat("a", ""), "no list of messages"),
        ("a", "no list of messages"),
        ([*chat("a", "b", "c"), {"role": "Assistant", "content": "d"}], "role is 'Assistant'"),
        (chat("a"), "row 2 .*assistant"),
    ],
)
def test_a_conversation_that_is_unclear_is_refused(tmp_path, messages, words):
    with pytest.raises(UsageError, match=words):
        TextTable(write(tmp_path, [CHATS[0], messages])).setup(None)


@pytest.mark.slow
def test_a_real_chat_model_from_the_command_line(shell):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    chats = [chat("Hi!", "Hello.", "What is 1 + 2?", "It is 3.")]
    model = ("model=hf_causal_lm", f"model.name={name}", "model.lora_rank=2")
    model += ("model.optimizer.lr=0", "model.max_new_tokens=12", "trainer.max_steps=1")
    data = ("data=text_table", f"data.path={write(shell.folder, chats)}", "data.val_fraction=0")
    shell.train(*model, *data, "data.test_path=a.jsonl", "hydra.run.dir=run").succeeds()
    (shell.folder / "in.txt").write_text(question := "What is the capital of France?")
    predicting = shell.eval("ckpt_path=run", "mode=predict", "input=in.txt", "hydra.run.dir=out")

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    net = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    render = partial(tokenizer.apply_chat_template, add_generation_prompt=True, return_dict=False)
    losses = []
    for turn in (1, 3):
        prompt, answer = render(chats[0][:turn]), tokenizer.encode(chats[0][turn]["content"])
        ids = torch.tensor([*prompt, *answer, tokenizer.eos_token_id])
        logits = net(ids[None]).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none")
    expected = torch.stack(losses).mean().item()
    assert result_of(shell.folder / "run")["metrics"]["test/loss"] == pytest.approx(expected, 1e-4)
    prompt = torch.tensor([render(chat(question))])
    ids = net.generate(prompt, max_new_tokens=12, do_sample=False)[0, prompt.shape[1] :]
    predicting.succeeds()
    (row,) = rows_of(shell.folder / "out/predictions.csv")
    assert row["continuation"] == tokenizer.decode(ids, skip_special_tokens=True)
