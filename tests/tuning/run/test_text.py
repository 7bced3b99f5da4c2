"""Fine-tuning and scoring text models: small random ones, with a token for each word."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import shardwright as sw
from shardwright.tuning.tasks.text_tasks import rouge_l
from shardwright.tuning.tasks.tokens import Tokens
from tests import zoo
from tests.cli.conftest import command  # noqa: F401
from tests.parallel.hf_trainer import runs
from tests.ranks import run_ranks
from tests.tuning.run.test_recipe import bare, edit_record
from tests.tuning.small import finetune, metrics, prepared

# w2 opens the user's turn, and w3 the assistant's.
TEMPLATE = (
    "{% for m in messages %}{{ 'w3' if m.role == 'assistant' else 'w2' }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}w3 {% endif %}"
)
TEXTS = [" ".join(f"w{5 + (row * step) % 9}" for step in range(1, 3 + row % 3)) for row in range(7)]


def chat(*contents):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]


def ids(text):
    return [int(word[1:]) for word in text.split()]


# For each kind: the model, a text's row, and the ids and labels that a stock model is given for that row.
KINDS = {
    "chats": (
        "LlamaForCausalLM",
        lambda text: {"messages": chat(text, "w20 w21", "w4", "w22")},
        lambda own: (
            [2, *own, 1, 3, 20, 21, 1, 2, 4, 1, 3, 22, 1],
            [-100] * (len(own) + 3) + [20, 21, 1] + [-100] * 4 + [22, 1],
        ),
    ),
    "plain": ("GPT2LMHeadModel", lambda text: {"text": text}, lambda own: ([*own, 1], [*own, 1])),
    "labels": ("BertModel", lambda text: {"text": text, "label": "abc"[len(ids(text)) - 2]}, None),
    "targets": (
        "T5ForConditionalGeneration",
        lambda text: {"text": text, "summary": "w20 w21"},
        lambda own: (own, [20, 21, 1]),
    ),
    "answers": (
        "LlamaForCausalLM",
        lambda text: {"prompt": text, "completion": "w20"},
        lambda own: ([2, *own, 1, 3, 20, 1], [-100] * (len(own) + 3) + [20, 1]),
    ),
}


def flags_for(kind, folder, rows=None, **flags):
    name, row, _ = KINDS[kind]
    tokenizer = runs.tokenizer()
    tokenizer.chat_template = TEMPLATE
    for part in (zoo.build(name), tokenizer):
        part.save_pretrained(folder / "model")
    data = folder / "rows.jsonl"
    data.write_text("".join(json.dumps(each) + "\n" for each in rows or map(row, TEXTS)))
    usual = {"steps": 4, "batch_size": 3, "learning_rate": 1e-2, "output": folder / "run", "allow_eval_overlap": True}
    return {"data": data, "eval_data": data, "model": str(folder / "model")} | usual | flags


def figures(output, name):
    return [line[name] for line in metrics(output) if name in line]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "labels"])
def test_the_loss_is_the_stock_models_on_the_tokens_to_learn_and_falls(kind, tmp_path):
    finetune(flags_for(kind, tmp_path, batch_size=len(TEXTS)))
    stock, total, count = zoo.build(KINDS[kind][0]).eval(), 0, 0
    for given, labels in (KINDS[kind][2](ids(text)) for text in TEXTS):
        learned = sum(label != -100 for label in labels[kind != "targets" :])
        total += stock(input_ids=torch.tensor([given]), labels=torch.tensor([labels])).loss.item() * learned
        count += learned
    losses = figures(tmp_path / "run", "loss")
    assert losses[0] == pytest.approx(total / count, rel=1e-5)
    assert losses[-1] < losses[0]


def test_a_causal_classifier_passes_over_the_padding_whatever_id_its_config_names(tmp_path):
    flags = flags_for("labels", tmp_path, steps=1)
    model = zoo.build("LlamaForCausalLM", pad_token_id=-1)
    model.generation_config.pad_token_id = None  # transformers 5.0 would not save it.
    model.save_pretrained(flags["model"])
    for size in (1, 7):
        finetune(flags | {"batch_size": size, "output": tmp_path / str(size)})
    assert figures(tmp_path / "1", "initial_eval_loss") == pytest.approx(figures(tmp_path / "7", "initial_eval_loss"))


def test_every_score_counts_in_the_held_out_loss(tmp_path):
    rows = [{"text": text, "score": score} for text, score in zip(TEXTS, (-100, 0.5, 2), strict=False)]
    finetune(flags_for("labels", tmp_path, rows, steps=1, batch_size=2, save_every=0))
    assert figures(tmp_path / "run", "eval_loss") == pytest.approx(figures(tmp_path / "run", "eval_mse"), rel=1e-5)


@pytest.mark.parametrize(("config", "message"), [(None, "has no config.json"), ('{"model_type": "novel"}', "novel")])
def test_a_model_that_cannot_be_read_is_blamed_and_not_the_data(tmp_path, config, message):
    flags = flags_for("plain", tmp_path)
    (tmp_path / "model/config.json").unlink()
    if config:
        (tmp_path / "model/config.json").write_text(config)
    with pytest.raises(sw.ModelError, match=message):
        prepared(flags)


def test_a_classifiers_adapter_holds_the_pooler_that_its_base_lacks(tmp_path):
    flags = flags_for("labels", tmp_path, lora=2, steps=1)
    zoo.build("BertForMaskedLM").save_pretrained(flags["model"])
    run_ranks(2, finetune, flags, sw.Layout(pp=2))
    load, batch = transformers.AutoModelForSequenceClassification.from_pretrained, torch.tensor([[5, 6, 7]])
    adapted = peft.PeftModel.from_pretrained(load(flags["model"], num_labels=3), flags["output"] / "adapter")
    torch.testing.assert_close(adapted(batch).logits, load(flags["output"])(batch).logits)


def _finetune_all(each_flags, layout):
    for flags in each_flags:
        finetune(flags, layout)


@pytest.mark.parity
@pytest.mark.parametrize(
    "layout",
    [sw.Layout(dp=2), *(pytest.param(sw.Layout(**{axis: 2}), marks=pytest.mark.slow) for axis in ("tp", "pp"))],
)
def test_a_layout_gives_the_figures_of_one_process(layout, tmp_path):
    each_flags = [flags_for(kind, tmp_path / kind, steps=3) for kind in ("chats", "labels", "targets")]
    run_ranks(2, _finetune_all, [flags | {"output": flags["output"] / "../sharded"} for flags in each_flags], layout)
    for flags in each_flags:
        finetune(flags)
        for found, expected in zip(metrics(flags["output"] / "../sharded"), metrics(flags["output"]), strict=True):
            numbers = {name: value for name, value in expected.items() if isinstance(value, int | float)}
            assert {name: found[name] for name in numbers} == pytest.approx(numbers, rel=1e-3)


def test_a_stopped_run_resumes_to_the_same_model_and_not_on_other_rows(tmp_path):
    flags = flags_for("labels", tmp_path, save_every=2)
    finetune(flags | {"output": tmp_path / "whole"})
    seen = []

    def stop(*step):
        seen.append(step)
        if len(seen) == 3:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        finetune(flags, on_step=stop)
    rows = flags["data"].read_text()
    flags["data"].write_text(rows.replace("w5", "w6"))
    with pytest.raises(sw.ShardwrightError, match=r"data|rows"):
        finetune({"output": flags["output"], "resume": True})
    flags["data"].write_text(rows)
    finetune({"output": flags["output"], "resume": True})
    torch.testing.assert_close(*(load_file(tmp_path / each / "model.safetensors") for each in ("run", "whole")))


@pytest.mark.parametrize("lora", [None, 2])
def test_evaluate_gives_what_plain_transformers_chooses(lora, tmp_path, command):  # noqa: F811
    flags = flags_for("labels", tmp_path, **({"lora": lora} if lora else {}))
    finetune(flags)
    status, _, messages = command("evaluate", flags["data"], "--model", flags["output"], "-o", "out.jsonl")
    assert status in (0, None), messages
    classify = transformers.pipeline("text-classification", str(flags["output"]), device="cpu")
    results = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert [each["hypothesis"] for each in results] == [each["label"] for each in classify(TEXTS)]
    assert [each["reference"] for each in results] == list("abcabca")


@pytest.mark.parametrize("kind", ["labels", "chats"])
def test_evaluate_scores_an_adapter_as_the_model_that_it_was_merged_into(kind, tmp_path, command):  # noqa: F811
    flags = flags_for(kind, tmp_path, lora=2)
    finetune(flags)
    adapters = [shutil.copytree(flags["output"] / "adapter", tmp_path / "moved"), flags["output"] / "adapter"]
    (adapters[1] / "tuned_config.json").unlink()  # 0.2.0 wrote none.
    for adapter in adapters:
        status, output, messages = command("evaluate", flags["data"], "--model", adapter, "--json")
        assert status in (0, None), messages
        assert json.loads(output)["loss"] == pytest.approx(figures(flags["output"], "eval_loss")[-1], rel=1e-5)


def test_a_turn_of_weight_0_is_read_but_not_learned(tmp_path):
    messages = chat("w5", "w20 w21", "w4", "w22")
    messages[1]["weight"] = 0
    messages[3]["weight"] = 1
    job = prepared(flags_for("chats", tmp_path, [{"messages": messages}]))
    example = job.task.example(job.training[0].rows[0], None)
    assert example.ids == [2, 5, 1, 3, 20, 21, 1, 2, 4, 1, 3, 22, 1]
    assert example.labels == [-100] * 11 + [22, 1]


def test_a_stray_training_row_is_not_scored_and_more_are_refused(tmp_path):
    flags = flags_for("plain", tmp_path, eval_data=tmp_path / "test.txt", allow_eval_overlap=False)
    flags["eval_data"].write_text(f"w30\n {TEXTS[0]}\n")
    with pytest.raises(sw.DataError, match=r"1 of the 2 held-out rows.*row 2 of .*--allow-eval-overlap"):
        prepared(flags)
    flags["eval_data"].write_text("w30\n" * 99 + TEXTS[0])
    assert [row.text for row in prepared(flags).held_out[0].rows] == ["w30"] * 99


def test_a_run_that_took_a_table_for_plain_text_goes_on_so(tmp_path):
    (tmp_path / "rows.txt").write_text("text\tlabel\nw5\tw6\nw7\tw8\n")
    flags = flags_for("plain", tmp_path, data=tmp_path / "rows.txt", eval_data=(), steps=1)
    finetune(flags | {"plain_text": True})
    edit_record(flags["output"], lambda record: (record.update(version=2), record["settings"].pop("plain_text")))
    assert finetune(bare(flags, steps=2)).step == 2
    assert finetune(bare(flags, steps=3)).step == 3


@pytest.mark.parametrize(("kind", "figure"), [("chats", "token_accuracy"), ("answers", "rouge_l")])
def test_evaluate_gives_the_runs_own_scores(kind, figure, tmp_path, command):  # noqa: F811
    flags = flags_for(kind, tmp_path, steps=6)
    finetune(flags)
    _, output, _ = command(
        "evaluate", flags["data"], "--model", flags["output"], "--baseline", flags["model"], "--json"
    )
    report, run = json.loads(output), flags["output"]
    assert report[figure] == pytest.approx(figures(run, f"eval_{figure}")[-1])
    assert report["loss"] == pytest.approx(figures(run, "eval_loss")[-1], rel=1e-5)
    assert 1 - report["baseline"]["before"] == pytest.approx(figures(run, f"initial_eval_{figure}")[0])
    assert report["baseline"]["after"] < report["baseline"]["before"]


def test_a_long_chat_is_a_bad_row_and_is_never_cut(tmp_path):
    flags = flags_for("chats", tmp_path, [{"messages": chat(text, "w6")} for text in ("w5", "w5 " * 5)], max_length=9)
    with pytest.raises(sw.DataError, match=r"2.* 10 tokens, and --max-length is 9"):
        prepared(flags)
    assert [row.row for row in prepared(flags | {"skip_bad_rows": True}).training[0].rows] == [1]


def test_long_plain_text_is_cut_into_blocks_that_predict_each_token_once(tmp_path, command):  # noqa: F811
    rows = [{"text": "w5 w6"}, {"text": "w10 w11 w12 w13 w14 w15 w16"}]
    flags = flags_for("plain", tmp_path, rows, max_length=4, steps=1, batch_size=4)
    finetune(flags)
    stock = zoo.build("GPT2LMHeadModel").eval()
    blocks = [torch.tensor([ids]) for ids in ([5, 6, 1], [10, 11, 12, 13], [13, 14, 15, 16], [16, 1])]
    expected = sum(stock(input_ids=ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in blocks) / 9
    assert figures(flags["output"], "loss") == [pytest.approx(expected, rel=1e-5)]
    report = json.loads(command("evaluate", flags["data"], "--model", flags["model"], "--max-length=4", "--json")[1])
    assert report["tokens"] == 9
    assert report["loss"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(sw.OptionError, match="other blocks"):
        finetune(bare(flags, steps=2, max_length=6))


def test_each_block_starts_with_the_tokenizers_first_token():
    tokenizer = runs.tokenizer()
    tokenizer.bos_token = "w2"
    assert Tokens(tokenizer, 3, "", 3).blocks([2, 5, 6, 7, 8, 1]) == [[2, 5, 6], [2, 7, 8], [2, 1]]


def _sharegpt(messages):
    speakers = {"user": "human", "assistant": "gpt", "system": "system"}
    return [{"from": speakers[turn["role"]], "value": turn["content"]} for turn in messages]


def test_one_chat_gives_the_same_losses_in_every_format(tmp_path):
    system = [{"role": "system", "content": "w30"}]
    formats = [
        lambda text: {"messages": system + chat(f"w4\n\n{text}", "w20")},
        lambda text: {"conversations": _sharegpt(system + chat(f"w4\n\n{text}", "w20"))},
        lambda text: {"system": "w30", "conversations": _sharegpt(chat(f"w4\n\n{text}", "w20"))},
        lambda text: {"prompt": system + chat(f"w4\n\n{text}"), "completion": chat("", "w20")[1:]},
        lambda text: {"system": "w30", "instruction": "w4", "input": text, "output": "w20"},
        lambda text: {"system_prompt": "w30", "question": f"w4\n\n{text}", "response": "w20"},
    ]
    jobs = [prepared(flags_for("chats", tmp_path, list(map(row, TEXTS)))) for row in formats]
    expected = [([2, 30, 1, 2, 4, *ids(text), 1, 3, 20, 1], [-100] * (len(ids(text)) + 7) + [20, 1]) for text in TEXTS]
    for job in jobs:
        assert type(job.task) is type(jobs[0].task)
        assert [job.task.example(row, None)[:2] for row in job.training[0].rows] == expected


def test_of_a_prompt_and_its_completion_only_the_completion_is_learned(tmp_path):
    turns = chat("w5", "w20 w21", "w4", "w22")
    job = prepared(flags_for("chats", tmp_path, [{"prompt": turns[:3], "completion": turns[3:]}]))
    assert job.task.example(job.training[0].rows[0], None).labels == [-100] * 11 + [22, 1]


def test_a_model_that_takes_no_chats_learns_instructions_as_texts_with_targets(tmp_path):
    job = prepared(flags_for("targets", tmp_path, [{"instruction": "w4", "input": "w5", "output": "w20"}]))
    assert job.task.example(job.training[0].rows[0], None)[:2] == ([4, 5], [20, 1])


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("labels", {"rows": [{"messages": chat("w5", "w6")}]}, "can learn only labels"),
        ("chats", {"rows": [{"messages": chat("w5 <end>", "w6")}]}, "would not read as text"),
        (
            "chats",
            {"rows": [{"messages": [{"role": "asistant", "content": "w5"}, *chat("w5", "w6")]}]},
            "the role 'asistant'",
        ),
        ("plain", {"rows": [{"text": "w5", "score": 1}]}, "may only rate plain text"),
        ("labels", {"pack": True}, "--pack is for a causal model"),
        ("labels", {"rows": [{"text": "w5", "label": each} for each in ("a", None, "b")]}, "row 2: it has no label"),
        ("chats", {"language": "en"}, "--language is for recordings"),
    ],
)
def test_what_does_not_fit_is_refused(kind, changes, message, tmp_path):
    with pytest.raises(sw.ShardwrightError, match=message):
        finetune(flags_for(kind, tmp_path, **changes))


def test_a_real_template_has_labels_on_the_assistants_turns_alone():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = chat("Say yes.", "yes", "yes", " Again: yes.\n")
    found = Tokens(tokenizer, 99, "").chat(messages)
    assert tokenizer.decode(found.ids) == tokenizer.apply_chat_template(messages, tokenize=False)
    learned = tokenizer.decode([label for label in found.labels if label != -100])
    assert learned.split() == ["yes<|im_end|>", "Again:", "yes.", "<|im_end|>"]


def test_rouge_l_counts_words_in_order():
    assert rouge_l("The cat sat on the mat.", "the mat, the cat") == pytest.approx(2 * 2 / 10)
    assert (rouge_l("我爱你", "我恨你"), rouge_l("a", ""), rouge_l("A b", "a B!")) == (pytest.approx(2 / 3), 0, 1)
