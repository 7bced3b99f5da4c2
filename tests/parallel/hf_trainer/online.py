"""Runs of the trainers that sample. Their models search greedily, so that every layout has the same completions."""

import functools

import peft
import torch
import transformers
import trl
from trl.experimental import gkd

from tests import zoo
from tests.parallel.hf_trainer import runs

SHORT = dict(max_steps=2, eval_steps=2, save_strategy="no", load_best_model_at_end=False)
ENDS = list(range(1, 60))  # So that completions have several lengths.


def save_models(folder):
    """Saved models, by role."""
    models = {
        "policy": zoo.build("LlamaForCausalLM"),
        "teacher": zoo.build("LlamaForCausalLM", initializer_range=0.15, num_hidden_layers=2),
        "reward": zoo.build("LlamaForSequenceClassification", num_labels=1),
        "experts": zoo.build("MixtralForCausalLM", output_router_logits=False),
    }
    for role, model in models.items():
        if model.can_generate():
            model.generation_config.eos_token_id = ENDS
        model.save_pretrained(folder / role)
        runs.tokenizer().save_pretrained(folder / role)
    return {role: str(folder / role) for role in models}


class _Varied:
    """Each copy of a prompt ends in a token of its own, and so has its own completion."""

    def _tokenize_prompts(self, prompts):
        return super()._tokenize_prompts([f"{prompt} w{70 + row}" for row, prompt in enumerate(prompts)])


class GRPO(_Varied, trl.GRPOTrainer):
    pass


class RLOO(_Varied, trl.RLOOTrainer):
    pass


class GKD(gkd.GKDTrainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.generation_config.do_sample = False


def by_tokens(completion_ids, log_metric, **kwargs):
    log_metric("longest", max(map(len, completion_ids)))
    return [sum(ids) % 7 / 3 for ids in completion_ids]


async def by_rank_in_batch(completion_ids, **kwargs):
    return [sum(other < ids for other in completion_ids) / 8 for ids in completion_ids]


def rollout(prompts, trainer):
    """Through TRL's own hook, with a call of the model."""
    prompt_ids = trainer.processing_class(prompts)["input_ids"]
    first = trainer.model(input_ids=torch.tensor([ids[-1:] for ids in prompt_ids])).logits[:, 0].argmax(-1).tolist()
    completion_ids = [[token, *range(70, 70 + row % 3), 1] for row, token in enumerate(first)]
    return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}


def _loaded(name, _):
    return transformers.AutoModelForCausalLM.from_pretrained(name)


def _adapted(name, _):
    adapter = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, r=2, task_type="CAUSAL_LM")
    return peft.get_peft_model(_loaded(name, _), adapter)


def cases(saved):
    """The settings of `runs.make`, by name."""

    def named(role):
        return lambda _: saved[role]

    def rewarded(kind, *rewards, edit=None, keywords=None, **settings):
        defaults = dict(num_generations=2, max_completion_length=5, generation_kwargs={"do_sample": False}, beta=0.1)
        keywords = {"reward_funcs": [by_tokens, *rewards]} | (keywords or {})
        given = dict(kind=f"{kind.__name__}Trainer", cls=kind, edit=edit or named("policy"), keywords=keywords)
        return given | SHORT | defaults | settings

    def distilled(**settings):
        given = dict(kind="GKDTrainer", cls=GKD, edit=named("policy"), keywords={"teacher_model": saved["teacher"]})
        return given | SHORT | dict(max_new_tokens=4, lmbda=0.5, seq_kd=True) | settings

    return {
        "GRPO": rewarded(GRPO, saved["reward"], by_rank_in_batch, scale_rewards="batch", temperature=0.8),
        "GRPO, LoRA": rewarded(GRPO, lora=True, steps_per_generation=4, loss_type="bnpo", max_steps=3),
        "GRPO, an adapter as reference": rewarded(GRPO, edit=functools.partial(_adapted, saved["policy"])),
        "GRPO, a moving reference": rewarded(
            GRPO,
            edit=functools.partial(_loaded, saved["policy"]),
            sync_ref_model=True,
            ref_model_sync_steps=1,
            num_iterations=2,
            top_entropy_quantile=0.6,
            max_steps=3,
            streams=True,
        ),
        "GRPO, rollouts": rewarded(GRPO, keywords={"rollout_func": rollout}, loss_type="grpo"),
        "GRPO, experts": rewarded(GRPO, edit=named("experts"), router_aux_loss_coef=0.1),
        "RLOO": rewarded(RLOO, saved["reward"], normalize_advantages=True),
        "RLOO, LoRA": rewarded(RLOO, lora=True, num_iterations=2),
        "GKD": distilled(),
        "GKD, LoRA": distilled(lora=True, lmbda=1.0),
    }
