"""Losses as users write them, and the runs that try each one."""

import random

import torch
import torch.nn.functional as F
import transformers
import trl

from tests import zoo
from tests.parallel.hf_trainer import runs


class Written(transformers.Trainer):
    """A subclass whose `compute_loss` is `loss(trainer, model, inputs, items)`, which returns the outputs too."""

    def __init__(self, *args, loss, **kwargs):
        super().__init__(*args, **kwargs)
        self.loss = loss

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = self.loss(self, model, inputs, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss


def _call(model, inputs):
    return model(inputs["input_ids"], attention_mask=inputs["attention_mask"])


def over_tokens(trainer, model, inputs, items):
    outputs = _call(model, inputs)
    logits = outputs.logits[..., :-1, :].contiguous()
    weights = torch.linspace(0.5, 2, zoo.VOCABULARY)
    return F.cross_entropy(logits.view(-1, logits.size(-1)), inputs["labels"][:, 1:].flatten(), weights), outputs


def over_rows(trainer, model, inputs, items):
    outputs = _call(model, inputs)
    labels = inputs["labels"][:, 1:]
    terms = F.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels, reduction="none")
    return (terms.sum(1) / (labels != -100).sum(1)).mean(), outputs


def own_and_more(trainer, model, inputs, items):
    """The model's own loss, a second call, and a metric that the user gathers."""
    outputs = model(**inputs)
    again = model(input_ids=inputs["input_ids"].flip(0, 1), output_hidden_states=True)
    size = trainer.accelerator.gather_for_metrics(outputs.logits.detach().logsumexp(-1)).mean()
    return outputs.loss + 0.1 * again.hidden_states[-2].std() + 0.01 * size, outputs


def contrastive(trainer, model, inputs, items):
    """Each row is compared with all the others, at a random temperature."""
    outputs = _call(model, inputs)
    scores = outputs.logits @ trainer.accelerator.gather(outputs.logits).T
    places = torch.arange(len(scores)) + trainer.accelerator.process_index * len(scores)
    return F.cross_entropy(scores * random.uniform(0.5, 1), places) + outputs.logits.mean(), outputs


def chained(trainer, model, inputs, items):
    """One call's outputs, for other rows, are the inputs of the next."""
    first = model(**inputs, output_hidden_states=True)
    outputs = model(inputs_embeds=first.hidden_states[-1].roll(1, 0), labels=inputs["labels"])
    return outputs.loss, outputs


def with_features_kept(model):
    features = model.features = []
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: features.append(output))
    return model


def on_features(trainer, model, inputs, items):
    outputs = model(**inputs)
    return outputs.loss + 0.1 * model.features.pop().mean(0).square().mean(), outputs


class Projected(transformers.Trainer):
    """The loss leaves out the model's head, and has a parameter of its own."""

    def create_optimizer(self, *args, **kwargs):
        optimizer = super().create_optimizer(*args, **kwargs)
        self.scale = torch.nn.Parameter(torch.tensor(0.5))
        self.optimizer.add_param_group({"params": [self.scale]})
        return optimizer

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = _call(model.bert, inputs)
        scores = outputs.pooler_output @ outputs.pooler_output.T * self.scale
        loss = F.cross_entropy(scores, torch.arange(len(scores))) + (self.scale * outputs.pooler_output).square().mean()
        return (loss, outputs) if return_outputs else loss


def class_weights(outputs, labels, num_items_in_batch=None):
    return F.cross_entropy(outputs.logits, labels, torch.tensor([0.2, 1.0, 3.0]))


def summed(outputs, labels, num_items_in_batch=None):
    return F.cross_entropy(outputs.logits, labels, reduction="sum") / (num_items_in_batch or len(labels))


def _squared(logits, labels, vocab_size, **kwargs):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()).square() / 10


def with_loss_function(model):
    model.loss_function = _squared
    return model


def on_meta_but_for_rank_0(model):
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        return model
    with torch.device("meta"):
        return type(model)(model.config)


class TwoPasses(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        first = super().training_step(model, inputs, num_items_in_batch)
        loss = _call(model, self._prepare_inputs(inputs)).logits.std()
        self.accelerator.backward(loss)
        with torch.no_grad():
            return first + loss + _call(model, inputs).logits.mean()


class PerToken(trl.SFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
        logits = model(input_ids=inputs["input_ids"], position_ids=inputs["position_ids"], use_cache=False).logits
        return loss + F.cross_entropy(logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten())


def _best_tokens(logits, labels):
    return logits.argmax(-1)


def _accuracy(prediction):
    return {"rows": len(prediction.label_ids), "sum": int(prediction.predictions[prediction.label_ids >= 0].sum())}


def _on_text(name="LlamaForCausalLM", loss=None, side="right", mlm=False, **settings):
    tokenizer = runs.tokenizer()
    tokenizer.padding_side = side
    tokenizer.mask_token = "w2"
    keywords = dict(
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=mlm, mlm_probability=0.7),
        compute_metrics=None,
    )
    if loss:
        keywords["loss"] = loss
        settings["cls"] = Written
    if loss in (over_tokens, over_rows):
        keywords |= dict(compute_metrics=_accuracy, preprocess_logits_for_metrics=_best_tokens)
    return dict(kind="Trainer", name=name, data="tokens", keywords=keywords, **settings)


def _with_images(rows):
    """Each row has up to two images, so the images do not go by row."""
    counts = [row["input_ids"][0] % 3 for row in rows]
    image = zoo.VOCABULARY - 1
    ids = [[image] * 4 * n + [min(i, image - 1) for i in row["input_ids"]] for n, row in zip(counts, rows, strict=True)]
    batch = runs.tokenizer().pad({"input_ids": ids}, return_tensors="pt")
    batch["labels"] = batch["input_ids"].where((batch["input_ids"] % image) > 0, -100)
    shades = [token for n, row in zip(counts, rows, strict=True) for token in row["input_ids"][:n]]
    if shades:
        batch["pixel_values"] = (torch.tensor(shades)[:, None] * torch.arange(192)).sin().view(-1, 3, 8, 8)
    return batch


def _on_images(**settings):
    def edit(model):
        model.model.vision_tower.requires_grad_(False)
        return model

    keywords = dict(data_collator=_with_images, compute_metrics=None)
    name = "LlavaForConditionalGeneration"
    return dict(kind="Trainer", name=name, data="tokens", edit=edit, keywords=keywords, **settings)


def _clip(_):
    torch.manual_seed(0)
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2)
    text = dict(sizes, vocab_size=zoo.VOCABULARY, bos_token_id=1, eos_token_id=2, pad_token_id=0)
    vision = dict(sizes, image_size=8, patch_size=4)
    return transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=4))


def _pairs(rows):
    batch = runs.tokenizer().pad(rows, return_tensors="pt")
    pixels = (batch["input_ids"][:, :1] * torch.arange(192)).sin().view(-1, 3, 8, 8)
    return {**batch, "pixel_values": pixels, "return_loss": True}


_AVERAGED = dict(parallel=dict(average_over_ranks=True))
CASES = {
    "mean over tokens": _on_text(loss=over_tokens, include_num_input_tokens_seen="all"),
    "mean over rows": _on_text(loss=over_rows, include_num_input_tokens_seen="non_padding"),
    "two calls": _on_text(loss=own_and_more),
    "chained calls": _on_text(loss=chained),
    "hooked features": _on_text(loss=on_features, edit=with_features_kept),
    "smoothed": _on_text(label_smoothing_factor=0.1),
    "left padding": _on_text("GPT2LMHeadModel", side="left"),
    "random masks": _on_text("BertForMaskedLM", mlm=True),
    "model's loss_function": _on_text(edit=with_loss_function),
    "meta": _on_text(edit=on_meta_but_for_rank_0),
    "meta, tied": dict(kind="SFTTrainer", name="GemmaForCausalLM", edit=on_meta_but_for_rank_0),
    "contrastive": dict(kind="Trainer", cls=Written, keywords=dict(loss=contrastive)),
    "no head": dict(kind="Trainer", cls=Projected, prediction_loss_only=True),
    "workers": _on_text("BertForMaskedLM", mlm=True, dataloader_num_workers=1),
    "experts": dict(kind="DPOTrainer", name="MixtralForCausalLM", router_aux_loss_coef=0.1),
    "images": _on_images(),
    "smoothed images": _on_images(label_smoothing_factor=0.1),
    "CLIP": dict(
        kind="Trainer",
        data="tokens",
        edit=_clip,
        learning_rate=0.01,
        keywords=dict(data_collator=_pairs, compute_metrics=None),
    ),
    "class weights": dict(kind="Trainer", loss_function=class_weights, train_sampling_strategy="group_by_length"),
    "two backward passes": dict(kind="Trainer", cls=TwoPasses),
    "packed": dict(kind="SFTTrainer", padding_free=True, max_length=None),
    "packed logits": dict(kind="SFTTrainer", cls=PerToken, padding_free=True, max_length=None),
    "DPO over rows": dict(kind="DPOTrainer", loss_type=["aot", "sft"], learning_rate=0.03),
    "KTO": dict(kind="KTOTrainer"),
    "KTO precomputed": dict(kind="KTOTrainer", precompute_ref_log_probs=True),
    "reward": dict(kind="RewardTrainer", center_rewards_coefficient=0.1, learning_rate=0.03),
    "ORPO": dict(kind="ORPOTrainer", remove_unused_columns=False),
    "CPO": dict(kind="CPOTrainer", remove_unused_columns=False),
    "GKD": dict(kind="GKDTrainer", lmbda=0.0),
    "averaged sum": dict(kind="Trainer", loss_function=summed, include_num_input_tokens_seen="all", **_AVERAGED),
    "averaged SFT": dict(kind="SFTTrainer", include_num_input_tokens_seen="non_padding", **_AVERAGED),
    "averaged experts": dict(kind="SFTTrainer", name="MixtralForCausalLM", **_AVERAGED),
    "averaged DPO": dict(kind="DPOTrainer", precompute_ref_log_probs=True, **_AVERAGED),
    "averaged T5": dict(kind="Seq2SeqTrainer", **_AVERAGED),
}
