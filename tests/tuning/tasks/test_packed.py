import copy

import pytest
import torch
import transformers

import shardwright as sw
from shardwright.parallel.layout import microbatch_count
from shardwright.tuning.tasks.packed import packed_batch, require_packable
from shardwright.tuning.tasks.tokens import TextExample, padded
from tests import parity, zoo
from tests.ranks import run_ranks
from tests.tuning.run.test_text import flags_for
from tests.tuning.small import finetune, metrics


def examples(*lengths):
    generator = torch.Generator().manual_seed(len(lengths))
    rows = [torch.randint(2, zoo.VOCABULARY, (length,), generator=generator).tolist() for length in lengths]
    return [TextExample(ids, [-100] * (1 + len(ids) // 4) + ids[1 + len(ids) // 4 :]) for ids in rows]


def _compare(layouts):
    for layout in layouts:
        for name in ["OlmoeForCausalLM"] if layout.ep > 1 else ["LlamaForCausalLM", "GPT2LMHeadModel"]:
            stock = zoo.build(name, **{"output_router_logits": False} if layout.ep > 1 else {})
            parallel = sw.parallelize(copy.deepcopy(stock), layout)
            for rows in (examples(9, 2, 4, 3, 5, 2, 3, 7, 2), examples(6, 3)):
                ids = padded([row.ids for row in rows], 0)
                labels = padded([row.labels for row in rows], -100)
                expected = stock(input_ids=ids, attention_mask=(ids > 0).long(), labels=labels).loss
                expected.backward()
                batch = packed_batch(rows[parallel.dp_rank :: parallel.dp_size], 0, 16, microbatch_count(layout))
                loss = parallel.forward_backward(batch)
                parity.assert_close({"loss": loss}, {"loss": expected.detach()}, f"{name}, {layout}")
                parity.assert_close(parity.whole_gradients(parallel), parity.gradients(stock), f"{name}, {layout}")
                stock.zero_grad()
                parallel.module.zero_grad()


@pytest.mark.parity
def test_packed_rows_have_the_loss_and_gradients_of_padded_ones():
    _compare([sw.Layout(), sw.Layout(microbatches=2)])


@pytest.mark.parity
@pytest.mark.slow
def test_they_have_them_under_every_layout():
    layouts = [sw.Layout(**{axis: 2}) for axis in ("dp", "tp", "pp", "cp")]
    layouts += [sw.Layout(dp=2, ep=2), sw.Layout(tp=2, sequence_parallel=True), sw.Layout(pp=2, schedule="zbv")]
    run_ranks(2, _compare, layouts)


@pytest.mark.parametrize(
    ("lengths", "longest", "microbatches", "shape"),
    [
        ((6, 3, 3), 99, 1, (2, 6)),
        ((4, 4, 3), 8, 1, (3, 4)),
        ((9, 2, 2, 2, 2), 99, 4, (4, 9)),
        ((5,), 99, 2, (1, 5)),
    ],
)
def test_rows_fit_the_model_and_fill_the_microbatches(lengths, longest, microbatches, shape):
    assert packed_batch(examples(*lengths), 0, longest, microbatches)["input_ids"].shape == shape


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("mistral", {}, None),
        ("bloom", {}, "does not keep packed rows apart|fails on packed rows"),
        ("mamba", {}, "does not keep packed rows apart"),
        ("mixtral", {"output_router_logits": True}, "would count the padding"),
        ("llama", {"attn_implementation": "flash_attention_2"}, "is given no mask"),
    ],
)
def test_a_model_that_would_have_another_loss_is_refused(model_type, changes, reason):
    config = transformers.AutoConfig.for_model(model_type, **changes)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__
    if reason is None:
        assert require_packable(config, model_class, "it") is None
    else:
        with pytest.raises(sw.OptionError, match=reason):
            require_packable(config, model_class, "it")


@pytest.mark.parametrize("kind", ["chats", pytest.param("answers", marks=pytest.mark.slow)])
def test_a_packed_run_has_the_figures_of_a_padded_one(kind, tmp_path):
    flags = flags_for(kind, tmp_path, steps=2, batch_size=5, save_every=0)
    finetune(flags)
    finetune(flags | {"pack": True, "output": tmp_path / "packed"})
    for found, expected in zip(metrics(tmp_path / "packed"), metrics(flags["output"]), strict=True):
        assert found == pytest.approx(expected, rel=1e-4)
