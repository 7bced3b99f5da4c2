import dataclasses
from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

from shardwright import Layout, OptionError, Options
from shardwright.cli import finetune, main
from shardwright.cli.decoding_flags import RECORDING, SEARCH
from shardwright.cli.flags import ON, SWITCH, WHOLE, WHOLE_OR_NONE, Flag, FlagGroup, Given, GroupedHelp, with_flags
from shardwright.cli.layout_flags import LAYOUT, OPTIONS
from shardwright.cli.model_flags import MODEL
from shardwright.speech.options import TranscribeOptions
from shardwright.speech.whisper.model import RuntimeOptions
from shardwright.tuning.settings import Settings

# Every spelling of 0.1.0 and 0.2.0. Those that end in = take a value. Add to these lists, and never remove.
ENGINE = """
    --model= --device= --dtype= --quantize= --compile --no-compile --batch-size= --batch_size= --threads=
    --quantize-scope= --quantize_scope= --group-size= --group_size= --encoder-device= --encoder_device= --tp=
    --cuda-graphs --no-cuda-graphs --cuda_graphs= --attention-slice= --attention_slice= --vocabulary-slice=
    --vocabulary_slice= --fp16= --revision= --subfolder=
    --merge-padding --no-merge-padding --merge_padding=
"""
DECODING = """
    --language= --task= --initial-prompt= --initial_prompt= --carry-initial-prompt --no-carry-initial-prompt
    --carry_initial_prompt= --beam-size= --beam_size= --patience= --length-penalty= --length_penalty= --temperature=
    --temperature-increment-on-fallback= --temperature_increment_on_fallback= --best-of= --best_of= --seed=
    --compression-ratio-threshold= --compression_ratio_threshold= --logprob-threshold= --logprob_threshold=
    --no-speech-threshold= --no_speech_threshold= --energy-gate --no-energy-gate --energy_gate= --mode=
    --condition-on-previous-text --no-condition-on-previous-text --condition_on_previous_text= --timestamps
    --no-timestamps --word-timestamps --no-word-timestamps --word_timestamps= --max-initial-timestamp=
    --max_initial_timestamp= --clip-timestamps= --clip_timestamps= --suppress-tokens= --suppress_tokens=
    --suppress-blank --no-suppress-blank --suppress_blank= --repetition-penalty= --repetition_penalty=
    --no-repeat-ngram-size= --no_repeat_ngram_size= --max-new-tokens= --max_new_tokens= --check-every= --check_every=
    --multilingual --no-multilingual --hotwords= --channels= --track= --sample-rate= --sample_rate= --allow-damage
    --no-allow-damage --allow_damage= --vad-filter --no-vad-filter --vad_filter=
"""
TRAINING = """
    --tp= --pp= --dp= --sequence-parallel --no-sequence-parallel --zero= --fp8-communication --no-fp8-communication
    --schedule= --microbatches= --stages-per-rank= --layers-per-stage= --precision= --fuse --no-fuse --compile
    --no-compile --recompute= --vocab-multiple= --device= --cp= --replicas= --ep= --sequence_parallel=
    --fp8_communication= --stages_per_rank= --layers_per_stage= --vocab_multiple= --merge-padding --no-merge-padding
    --merge_padding= --self-check --no-self-check --self_check= --frozen-dtype= --frozen_dtype=
"""
TRANSCRIBE = """
    --output-dir= -o= --output_dir= --output-format= -f= --output_format= --max-line-width= --max_line_width=
    --max-line-count= --max_line_count= --max-words-per-line= --max_words_per_line= --highlight-words
    --no-highlight-words --highlight_words= --verbose= --skip-existing --skip_existing= --live --broadcast
    --no-broadcast
"""
EVALUATE = """
    --json --worst= --skip-bad-rows --audio-column= --audio_column= --text-column= --text_column= --label-column=
    --label_column= --language-column= --language_column= --output= -o= --baseline= --max-length= --max_length=
    --skip_bad_rows= --target-column= --target_column= --messages-column= --messages_column= --ignore-column=
    --ignore_column=
"""
FINETUNE = """
    --model= --output= --steps= --epochs= --batch-size= --learning-rate= --warmup-steps= --decay= --weight-decay=
    --max-grad-norm= --seed= --freeze-encoder --lora= --spec-augment --dropout= --language= --task= --window=
    --eval-data= --eval-every= --save-every= --keep-checkpoints= --resume --overwrite --tensorboard --workers=
    --skip-bad-rows --allow-empty-text --audio-column= --audio_column= --text-column= --text_column= --label-column=
    --label_column= --language-column= --language_column= --batch_size= --learning_rate= --eval_data= --keep-best
    --no-keep-best --keep_best= --processes= --memory= --warmup_steps= --weight_decay= --max_grad_norm=
    --freeze_encoder= --no-spec-augment --spec_augment= --augment= --noise= --weights= --timestamps --no-timestamps
    --borrow-language= --borrow_language= --eval_every= --early-stopping= --early_stopping= --save_every=
    --keep_checkpoints= --no-tensorboard --allow_empty_text= --max-length= --max_length= --skip_bad_rows=
    --target-column= --target_column= --messages-column= --messages_column= --ignore-column= --ignore_column=
"""
PLAN = """
    --model-class= --processes= --json --model_class= --memory= --batch-size= --batch_size= --sequence-length=
    --sequence_length= --processes-per-host= --processes_per_host=
"""
VERIFY = """
    --model-class= --policy= --shrink --tolerance= --seed= --model_class=
"""
EXPORT = """
    --device= --dtype= --quantize= --quantize-scope= --quantize_scope= --group-size= --group_size= --batch-size=
    --batch_size= --max-length= --max_length= --revision= --subfolder=
"""
SERVE = """
    --host= --port= --allow-no-key --allow_no_key= --max-upload-mb= --max_upload_mb= --max-audio-seconds=
    --max_audio_seconds= --max-requests= --max_requests= --max-streams= --max_streams= --idle-seconds= --idle_seconds=
"""
RELEASED = {
    "serve": ENGINE + SERVE,
    "transcribe": ENGINE + DECODING + TRANSCRIBE,
    "evaluate": ENGINE + DECODING + EVALUATE,
    "finetune": TRAINING + FINETUNE,
    "plan": TRAINING + PLAN,
    "verify": TRAINING + VERIFY,
    "export": EXPORT,
}
NEEDED = {"export": ["model", "folder"], "finetune": ["data", "--model=m", "--output=o"], "serve": []}


@pytest.mark.parametrize("name", RELEASED)
def test_every_released_spelling_is_still_taken(name):
    command = typer.main.get_command(main.app).commands[name]
    words = NEEDED.get(name, ["input"])
    plain = command.make_context(name, list(words)).params
    for spelling in RELEASED[name].split():
        flag = [spelling[:-1], "7"] if spelling.endswith("=") else [spelling]
        parsed = command.make_context(name, [*words, *flag]).params
        (changed,) = (value for key, value in parsed.items() if value != plain[key])
        changed = changed[0] if isinstance(changed, tuple | list) else changed  # It may be repeated.
        assert changed == ("7" if len(flag) == 2 else not spelling.startswith("--no-")), spelling


class Defaults:
    beam_size = 1
    energy_gate = True


@pytest.fixture
def toy():
    """Runs a small command. Gives the result of that, and what the command received."""
    received = []
    first = FlagGroup(
        "First", Flag("beam_size", WHOLE, "Beams."), Flag("energy_gate", SWITCH, "Gate."), defaults=Defaults
    )
    second = FlagGroup(
        "Second", Flag("seed", WHOLE_OR_NONE, "Seed."), Flag("json", ON, "JSON.", common=True), Flag("old", ON)
    )

    @with_flags(first=first, second=second)
    def command(name: Annotated[str, typer.Argument(help="Name.")], *, first: Given, second: Given) -> None:
        received.extend([name, first, second])

    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(cls=GroupedHelp)(command)
    return lambda line: (CliRunner().invoke(app, line.split(), catch_exceptions=False), received)


@pytest.mark.parametrize(
    ("line", "first", "second"),
    [
        ("", {}, {}),
        ("--beam-size 1 --energy-gate", {"beam_size": 1, "energy_gate": True}, {}),
        ("--beam_size 3 --energy_gate False", {"beam_size": 3, "energy_gate": False}, {}),
        ("--no-energy-gate --seed none --old", {"energy_gate": False}, {"seed": None, "old": True}),
    ],
)
def test_a_command_gets_just_the_given_flags_even_at_their_defaults(toy, line, first, second):
    assert toy(f"x {line}")[1] == ["x", first, second]


def test_a_bad_value_names_its_flag(toy):
    with pytest.raises(OptionError, match="--beam-size takes a whole number, not 'none'"):
        toy("x --beam_size none")


def test_the_help_has_common_flags_first_then_groups_with_defaults(toy):
    text = toy("--help")[0].stdout
    order = ["Arguments:", "Common options:", "--json", "First:", "Beams. Default: 1.", "Default: on.", "Second:"]
    assert sorted(order, key=text.index) == order
    assert "--old" not in text and "--beam_size" not in text


@pytest.mark.parametrize(
    ("kind", "groups"),
    [(Layout, [LAYOUT]), (Options, [OPTIONS]), (TranscribeOptions, [RECORDING, SEARCH]), (RuntimeOptions, [MODEL])],
)
def test_every_keyword_has_its_flag(kind, groups):
    assert {field.name for field in dataclasses.fields(kind)} <= {name for group in groups for name in group.flags}


def test_finetunes_flags_become_its_settings(monkeypatch, tmp_path):
    runs = []
    monkeypatch.setattr(main, "show_log", lambda: None)
    monkeypatch.setattr(finetune, "_run", lambda *arguments: runs.extend(arguments))
    words = ["finetune", str(tmp_path), "--model", "tiny", "--output", str(tmp_path / "out"), "--learning-rate", "1e-4"]
    CliRunner().invoke(main.app, [*words, "--spec-augment", "--tp", "2", "--no-fuse"], catch_exceptions=False)
    settings = Settings(data=tmp_path, model="tiny", output=tmp_path / "out", learning_rate=1e-4, spec_augment=True)
    assert [run[:3] for run in runs] == [(settings, Layout(tp=2), Options(fuse=False))]
