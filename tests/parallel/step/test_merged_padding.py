"""The oracle is the stock model on the whole window, with each group's positions set to their mean.

Equal positions stay equal through the layers, so that is what one position of the group's weight must compute.
"""

import copy

import pytest
import torch
import transformers

import shardwright as sw
from shardwright.parallel.families.whisper import WHISPER
from shardwright.parallel.layers.padding import grouping_of
from shardwright.parallel.layout import world_size
from tests import parity
from tests.marks import slow
from tests.ranks import run_ranks

POSITIONS = 160
SOUND = [9, 80, 160, 11, 100]  # In positions: fine groups, coarse ones, and a full window.


def build(kind):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        vocab_size=50,
        d_model=16,
        num_mel_bins=8,
        max_source_positions=POSITIONS,
        init_std=0.2,
        **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1),
    )
    torch.manual_seed(0)
    model = getattr(transformers, kind)(config).train()
    features = torch.randn(len(SOUND), 8, 2 * POSITIONS)
    for row, sound in zip(features, SOUND, strict=True):
        row[:, 2 * sound :] = -0.5
    shape = (len(SOUND), 6) if "Generation" in kind else (len(SOUND),)
    return model, {"input_features": features, "labels": torch.randint(2, shape)}


def with_group_means(model):
    def flatten(_, args):
        rows = []
        for row, sound in zip(args[0], SOUND, strict=True):
            groups = grouping_of(WHISPER.stacks[0].padding).groups(sound, POSITIONS)
            parts = row.split(groups.sizes("cpu").tolist() if groups else 1)
            rows.append(torch.cat([part.mean(0).expand_as(part) for part in parts]))
        return torch.stack(rows), *args[1:]

    model = copy.deepcopy(model)
    model.get_encoder().layers[0].register_forward_pre_hook(flatten)
    return model


def _check(cases):
    for kind, layout, recompute in cases:
        stock, batch = build(kind)
        oracle = with_group_means(stock)
        exact = stock(**batch).loss.detach()
        expected = oracle(**batch).loss
        expected.backward()
        assert abs(expected / exact - 1) > 1e-4
        parallel = sw.parallelize(stock, layout, sw.Options(merge_padding=True, recompute=recompute))
        share = parity.share_of(batch, parallel)
        what = f"{kind}, {parity.label(layout)}"
        parity.assert_close({"loss": parallel.forward_backward(share)}, {"loss": expected.detach()}, what)
        parity.assert_close(parity.whole_gradients(parallel), parity.gradients(oracle), what)
        parity.assert_close({"loss": parallel.eval().loss(share)}, {"loss": exact}, f"{what}, held out")


GENERATION = "WhisperForConditionalGeneration"
CLASSIFIER = "WhisperForAudioClassification"


@pytest.mark.quick
@pytest.mark.parity
def test_one_process():
    _check([(GENERATION, sw.Layout(), 0), (GENERATION, sw.Layout(microbatches=2), 1), (CLASSIFIER, sw.Layout(), 0)])


@pytest.mark.parametrize(
    "cases",
    [
        slow(
            [
                (GENERATION, sw.Layout(tp=2), 0),
                (GENERATION, sw.Layout(tp=2, sequence_parallel=True, microbatches=2), 1),
                (GENERATION, sw.Layout(pp=2, layers_per_stage=[1, 3]), 1),
                (GENERATION, sw.Layout(pp=2, layers_per_stage=[3, 1], microbatches=4), 0),
                (GENERATION, sw.Layout(pp=2, schedule="zbv"), 0),
                (GENERATION, sw.Layout(dp=2), 0),
                (CLASSIFIER, sw.Layout(pp=2), 0),
                (CLASSIFIER, sw.Layout(tp=2, sequence_parallel=True), 0),
            ]
        ),
        [
            (GENERATION, sw.Layout(tp=2, pp=2, sequence_parallel=True, layers_per_stage=[1, 3]), 0),
            (GENERATION, sw.Layout(pp=2, dp=2, schedule="interleaved"), 1),
        ],
    ],
    ids=["two ranks", "four ranks"],
)
@pytest.mark.parity
def test_every_layout(cases):
    run_ranks(world_size(cases[0][1]), _check, cases)


def test_it_is_refused_where_it_could_not_work():
    options = sw.Options(merge_padding=True)
    with pytest.raises(sw.OptionError, match="one encoder that pads its input"):
        sw.plan(transformers.BertConfig(num_hidden_layers=1), options=options, model_class=transformers.BertModel)
    with pytest.raises(sw.OptionError, match="Use parallelize"):
        sw.accelerate(build(GENERATION)[0], options)
