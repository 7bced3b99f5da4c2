"""A session's configuration, as its client updates it and is told it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from shardwright.common.options import declared
from shardwright.common.validation import require_choice
from shardwright.speech.audio.arrays import checked_rate
from shardwright.speech.server.decoding import HINTS, LIVE_OPTIONS, Decoding, Defaults, read_decoding
from shardwright.speech.server.limits import Limits, Refusal
from shardwright.speech.server.values import Values, refuse_unknown
from shardwright.speech.vad.turns import TurnOptions

PCM = "audio/pcm"
_BETA_FORMATS = {"pcm16": PCM, "g711_ulaw": "audio/pcmu", "g711_alaw": "audio/pcma"}
_BETA_FIELDS = {
    "input_audio_format": "format",
    "input_audio_transcription": "transcription",
    "input_audio_noise_reduction": "noise_reduction",
    "turn_detection": "turn_detection",
}
_PCM_RATE = 24_000
_G711_RATE = 8_000
_LOGPROBS = "item.input_audio_transcription.logprobs"
_MODELS_WITHOUT_TURNS = ("gpt-live-transcribe", "gpt-realtime-whisper")  # Their clients commit, and expect no help.
_OF_RESPONSES = ("create_response", "interrupt_response", "idle_timeout_ms")  # A transcription session has none.
_PAUSE_BY_EAGERNESS = {"high": 500, "medium": 1000, "auto": 1000, "low": 2000}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What a client has asked for so far.

    Attributes:
        format: The type of its audio.
        transcription: Its fields for the model, as it sent them.
        turns: None if it commits its audio itself.
    """

    format: str = PCM
    rate: int = _PCM_RATE
    transcription: Mapping[str, Any] = field(default_factory=dict)
    turns: TurnOptions | None = field(default_factory=TurnOptions)
    logprobs: bool = False

    def updated(self, session: object) -> Settings:
        """These settings after a `session.update`. What it leaves out stays, and null clears."""
        if isinstance(session, dict) and session.get("type", "transcription") != "transcription":
            message = "This server only transcribes, so session.type must be 'transcription'."
            raise Refusal(400, message, param="session.type")
        fields = _object(session, "session", ("type", "audio", "include"))
        audio = _object(fields.get("audio"), "audio", ("input",))
        given = _object(audio.get("input"), "input", _BETA_FIELDS.values())
        settings = self
        if "include" in fields:
            included = Values.from_json({"include": fields["include"]}).choices("include", (_LOGPROBS,))
            settings = replace(settings, logprobs=bool(included))
        if "format" in given:
            settings = settings._with_format(given["format"])
        if "transcription" in given:
            settings = settings.with_transcription(given["transcription"])
        if "turn_detection" in given:
            settings = replace(settings, turns=_turns(given["turn_detection"], self.turns or TurnOptions()))
        return settings

    def updated_in_beta(self, session: object) -> Settings:
        """The same after a `transcription_session.update`, which has these fields in other places."""
        fields = _object(session, "session", (*_BETA_FIELDS, "include", "modalities"))
        given = {name: fields[old] for old, name in _BETA_FIELDS.items() if old in fields}
        if "format" in given:
            require_choice("input_audio_format", given["format"], list(_BETA_FORMATS))
            given["format"] = {"type": _BETA_FORMATS[given["format"]]}
        included = {"include": fields["include"]} if "include" in fields else {}
        return self.updated({"audio": {"input": given}, **included})

    def with_transcription(self, given: object) -> Settings:
        """These settings with other fields for the model."""
        fields = _object(given, "transcription", (*HINTS, "delay", *LIVE_OPTIONS))
        replaced = {"delay", *(("language", "languages") if fields.keys() & {"language", "languages"} else ())}
        kept = {name: value for name, value in self.transcription.items() if given is not None and name not in replaced}
        merged = kept | {name: value for name, value in fields.items() if name != "delay"}
        model = fields.get("model")
        is_manual = model != self.transcription.get("model") and str(model).startswith(_MODELS_WITHOUT_TURNS)
        return replace(self, transcription=merged, turns=None if is_manual else self.turns)

    def _with_format(self, given: object) -> Settings:
        fields = _object(given, "format", ("type", "rate"))
        format = fields.get("type") or PCM
        require_choice("format.type", format, list(_BETA_FORMATS.values()))
        rate = fields.get("rate") or (_PCM_RATE if format == PCM else _G711_RATE)
        return replace(self, format=format, rate=checked_rate(rate))

    def decoding(self, defaults: Defaults, limits: Limits) -> Decoding:
        """What the model is asked. The prompt describes the whole session, so every turn reads it."""
        decoding = read_decoding(Values.from_json(self.transcription), defaults, limits, live=True)
        carried = {"carry_initial_prompt": True} if decoding.prompt else {}
        return replace(decoding, options=carried | decoding.options, scores_tokens=self.logprobs)

    def describe(self) -> dict[str, object]:
        """The settings in force. No noise is reduced, whatever was asked."""
        return {
            "type": "transcription",
            "object": "realtime.transcription_session",
            "audio": {"input": self._input()},
            "include": [_LOGPROBS] if self.logprobs else None,
        }

    def describe_in_beta(self) -> dict[str, object]:
        """The same, for a client that sent `transcription_session.update`."""
        format = next(old for old, name in _BETA_FORMATS.items() if name == self.format)
        given = self._input() | {"format": format}
        return {old: given[name] for old, name in _BETA_FIELDS.items()} | {"include": self.describe()["include"]}

    def _input(self) -> dict[str, object]:
        return {
            "format": {"type": self.format, "rate": self.rate},
            "transcription": self.transcription,
            "turn_detection": self.turns and {"type": "server_vad", **asdict(self.turns)},
            "noise_reduction": None,
        }


def _object(value: object, name: str, known: Collection[str]) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise Refusal(400, f"{name} must be an object, with any of {', '.join(known)}.", param=name)
    refuse_unknown(value, known)
    return value


def _turns(given: object, before: TurnOptions) -> TurnOptions | None:
    """No model here judges whether a thought is finished, so `semantic_vad` waits for a longer pause instead."""
    if given is None:
        return None
    known = ("type", *declared(TurnOptions), "eagerness", *_OF_RESPONSES)
    values = Values.from_json(_object(given, "turn_detection", known))
    if values.choice("type", ("server_vad", "semantic_vad")) == "semantic_vad":
        eagerness = values.choice("eagerness", ("auto", "low", "medium", "high"))
        before = TurnOptions(silence_duration_ms=_PAUSE_BY_EAGERNESS[eagerness])
    return replace(before, **values.options(declared(TurnOptions)))
