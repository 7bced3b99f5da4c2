"""faster-whisper's interface on Shardwright's engine. docs/speech/faster-whisper.md says what differs."""

from shardwright.faster_whisper.audio import decode_audio
from shardwright.faster_whisper.transcribe import BatchedInferencePipeline, WhisperModel
from shardwright.faster_whisper.utils import available_models, download_model, format_timestamp
from shardwright.faster_whisper.version import __version__

__all__ = [
    "BatchedInferencePipeline",
    "WhisperModel",
    "__version__",
    "available_models",
    "decode_audio",
    "download_model",
    "format_timestamp",
]
