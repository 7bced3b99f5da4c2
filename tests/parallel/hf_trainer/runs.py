"""The same small run in a stock trainer with the global batch, and in a parallel one."""

import importlib
import os

import datasets
import filelock
import peft
import PIL.Image
import tokenizers
import torch
import transformers
import trl
import trl.trainer.utils
from safetensors.torch import load_file

import shardwright as sw
from tests import zoo

GLOBAL_BATCH = 4
# With two batches a step, an epoch ends on a step of one batch, which has one row.
TRAIN_ROWS = 9
HELD_OUT_ROWS = 5
IMAGE = f"w{zoo.VOCABULARY - 1}"
MODELS = {
    "Trainer": "BertForSequenceClassification",
    "Seq2SeqTrainer": "T5ForConditionalGeneration",
    "RewardTrainer": "LlamaForSequenceClassification",
}


def tokenizer():
    vocabulary = {"<pad>": 0, "<end>": 1, **{f"w{number}": number for number in range(2, zoo.VOCABULARY)}}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>", model_input_names=["input_ids", "attention_mask"]
    )
    made.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    return made


def vision_processor():
    """For the zoo's Llava, whose last token stands for an image."""
    made = tokenizer()
    made.add_special_tokens({"additional_special_tokens": [IMAGE]})
    parts = "{% for part in message.content %}{{ part.text if part.type == 'text' else '" + IMAGE + " ' }}{% endfor %}"
    return transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8),
        made,
        patch_size=4,
        image_token=IMAGE,
        chat_template="{% for message in messages %}" + parts + "{% endfor %}",
    )


def rows_for(kind, count, seed):
    generator = torch.Generator().manual_seed(seed)

    def ids():
        return torch.randint(
            2, zoo.VOCABULARY, (int(torch.randint(2, 8, (), generator=generator)),), generator=generator
        ).tolist()

    def text():
        return "".join(f"w{number} " for number in ids())

    def pair():
        return {"prompt": text(), "chosen": text(), "rejected": text()}

    def pictured():
        """Up to two images, so that some rows, and some ranks' batches, have none."""
        pixels = torch.randint(256, (ids()[0] % 3, 8, 8, 3), generator=generator, dtype=torch.uint8)
        messages = [{"role": role, "content": text().replace(IMAGE, "w2")} for role in ("user", "assistant")]
        return {"messages": messages, "images": [PIL.Image.fromarray(each.numpy()) for each in pixels]}

    row = {
        "images": pictured,
        "tokens": lambda: {"input_ids": ids()},
        "Trainer": lambda: {"input_ids": ids(), "label": ids()[0] % 3},
        "Seq2SeqTrainer": lambda: {"input_ids": ids(), "labels": ids()},
        "SFTTrainer": lambda: {"prompt": text(), "completion": text()},
        "KTOTrainer": lambda: {"prompt": text(), "completion": text(), "label": ids()[0] % 2 == 0},
        "GKDTrainer": lambda: {"messages": [{"role": role, "content": text()} for role in ("user", "assistant")]},
    }.get(kind, pair)
    return datasets.Dataset.from_list([row() for _ in range(count)])


def on_disk(rows, folder):
    """Where all ranks see one cache beside it, as TRL needs for the reference's scores."""
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            rows.save_to_disk(folder)
    return datasets.load_from_disk(folder)


def _metrics(prediction):
    found = prediction.predictions[0] if isinstance(prediction.predictions, tuple) else prediction.predictions
    return {"rows": len(found), "checksum": float((found.clip(0).sum(-1) * range(1, len(found) + 1)).sum())}


def make(
    kind,
    folder,
    layout=None,
    lora=False,
    name=None,
    cls=None,
    options=None,
    loss_function=None,
    saved=None,
    streams=False,
    data=None,
    keywords=None,
    parallel=None,
    edit=None,
    **settings,
):
    """`keywords` go to any trainer, `parallel` only to a parallel one, and `edit` changes the model first."""
    name = name or MODELS.get(kind, "LlamaForCausalLM")
    library = transformers if kind in ("Trainer", "Seq2SeqTrainer") else trl
    if kind in ("ORPOTrainer", "CPOTrainer", "GKDTrainer"):
        library = importlib.import_module(f"trl.experimental.{kind.removesuffix('Trainer').lower()}")
    config = getattr(library, kind.replace("Trainer", "TrainingArguments" if library is transformers else "Config"))
    per_device = GLOBAL_BATCH // (layout.dp if layout else 1)
    defaults = dict(
        use_cpu=True, bf16=False, report_to=[], disable_tqdm=True, optim="sgd", learning_rate=0.3, max_steps=4,
        per_device_train_batch_size=per_device, per_device_eval_batch_size=per_device, gradient_accumulation_steps=2,
        max_grad_norm=1.5, warmup_steps=1, logging_steps=1, eval_strategy="steps", eval_steps=2, save_steps=2,
        load_best_model_at_end=True, weight_decay=0.1, dataloader_pin_memory=False,
    )  # fmt: skip
    if kind == "Seq2SeqTrainer":
        defaults |= dict(predict_with_generate=True, generation_max_length=5)
    model = zoo.build(name, **{"num_labels": 1} if kind == "RewardTrainer" else {})
    model = edit(model) if edit else model
    given = keywords or {}
    keywords = {"compute_loss_func": loss_function} if loss_function else {}
    # At PEFT's default alpha, a change in the weights' last bit moves the stock T5's fourth gradient norm by 5e-4.
    adapter = peft.LoraConfig(
        target_modules="all-linear", init_lora_weights=False, r=2, lora_alpha=3, modules_to_save=saved and list(saved)
    )
    if library is transformers:
        keywords["compute_metrics"] = _metrics
        if kind == "Seq2SeqTrainer":
            keywords["data_collator"] = transformers.DataCollatorForSeq2Seq(tokenizer())
        adapter.task_type = "SEQ_CLS" if kind == "Trainer" else "SEQ_2_SEQ_LM"
        model = peft.get_peft_model(model, adapter) if lora else model
    elif lora:
        adapter.task_type = "CAUSAL_LM"
        keywords["peft_config"] = adapter
    elif kind in ("DPOTrainer", "KTOTrainer"):
        keywords["ref_model"] = zoo.build(name, initializer_range=0.15)
    elif kind == "GKDTrainer":
        keywords["teacher_model"] = zoo.build(name, initializer_range=0.15)
    cls = cls or getattr(library, kind)
    if layout:
        cls = sw.parallel_trainer(cls)
        keywords = keywords | {"layout": layout, "options": options} | (parallel or {})
    held_out = on_disk(rows_for(data or kind, HELD_OUT_ROWS, 1), folder / "held-out")
    return cls(
        model=model,
        args=config(output_dir=str(folder), **defaults | settings),
        train_dataset=on_disk(rows_for(data or kind, TRAIN_ROWS, 0), folder / "train"),
        eval_dataset=held_out.to_iterable_dataset() if streams else held_out,
        processing_class=vision_processor() if data == "images" else tokenizer(),
        **keywords | given,
    )


def train(kind, folder, layout=None, resume=None, **settings):
    """What was logged, but for times, and the weights that were saved at the end."""
    trainer = make(kind, folder, layout, **settings)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(f"{folder}/final")
    logged = {
        f"{name} at {entry['step']}": value
        for entry in trainer.state.log_history
        for name, value in entry.items()
        if not name.endswith(("runtime", "second", "flos", "_time"))
    }
    return logged, load_file(next(folder.glob("final/*.safetensors")))


class _PlainScores:
    """What TRL 1.15 computes only with Triton, from the whole logits."""

    @staticmethod
    def apply(hidden, weight, bias, labels, temperature, chunk, cap, scale, outputs):
        logits = torch.nn.functional.linear(hidden, weight, bias).float() * scale
        logits = (logits if cap is None else cap * (logits / cap).tanh()) / temperature
        logs = logits.log_softmax(1)
        picked = logs.gather(1, labels[:, None])[:, 0]
        return picked, -(logs.exp() * logs).sum(1), (2 * logs).logsumexp(1), logits.mean(1), logs.argmax(1) == labels


def let_stock_trl_run_on_a_cpu():
    if trl.__version__.startswith("1.15.") or trl.trainer.utils._ChunkedLogProbFunction is None:
        trl.trainer.utils._ChunkedLogProbFunction = _PlainScores


def leave_process_group():
    """Become the one process that a stock trainer runs in."""
    let_stock_trl_run_on_a_cpu()
    torch.distributed.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    torch.distributed.barrier = lambda: None
