"""The two networks, which are ONNX files from the hub or a folder. Each call runs on one thread, and any may call."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

from shardwright.common.files import expand_home
from shardwright.errors import ModelError
from shardwright.speech.speakers.filterbank import BINS, filterbank
from shardwright.store import hub

SEGMENTER = "onnx-community/pyannote-segmentation-3.0/onnx/model.onnx"
EMBEDDER = "csukuangfj/speaker-embedding-models/3dspeaker_speech_campplus_sv_zh_en_16k-common_advanced.onnx"
_OWN_SEGMENTER = "segmentation.onnx"  # The segmenter's name in a user's folder.

WINDOW = 160_000
"""The samples that the segmenter hears at once."""
FRAME = 270
"""The samples from one of its frames to the next."""
FRAMES = 589
LEAD = 360
"""The samples before the first frame's own. A frame is at the middle of the 991 that it is made from."""

# The segmenter's classes: nobody, each of three speakers, and each pair of them.
_CLASSES = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, 1], [0, 1, 1]], np.float32)
_LEVEL = 0.05  # Of ordinary speech. Fainter sound would fall under the filterbank's floor.


class SpeakerModels(NamedTuple):
    """A segmenter, which finds up to three speakers in a window, and an embedder, which tells voices apart."""

    segmenter: onnxruntime.InferenceSession
    embedder: onnxruntime.InferenceSession

    def segment(self, samples: np.ndarray) -> np.ndarray:
        """For `WINDOW` samples, the probability that each speaker speaks, as `[FRAMES, 3]`."""
        return np.exp(_run(self.segmenter, samples[None])) @ _CLASSES

    def embed(self, samples: np.ndarray) -> np.ndarray:
        """The voice in `samples`, as a vector of unit length."""
        features = filterbank(samples * np.float32(_LEVEL / (samples.std() or 1)))
        embedding = _run(self.embedder, features - features.mean(0))
        return embedding / (np.linalg.norm(embedding) or 1)


def load_models(source: str | os.PathLike[str] | None) -> SpeakerModels:
    """The models that `speaker_model` names. They are read once, and shared."""
    embedder, segmenter = _find(EMBEDDER if source is None else source if isinstance(source, str) else Path(source))
    return _load(*((path, path.stat().st_mtime_ns) for path in (segmenter or _fetch(SEGMENTER), embedder)))


def _find(source: str | Path) -> tuple[Path, Path | None]:
    """The embedder's file, and the segmenter's if that lies beside it."""
    if not hub.is_local(source):
        return _fetch(str(source)), None
    path = expand_home(source).absolute()
    if path.is_dir():
        files = [file for file in path.glob("[!.]*.onnx") if file.name != _OWN_SEGMENTER]
        if len(files) != 1:
            raise ModelError(f"{source} holds {len(files)} speaker embedding models. Name one .onnx file.")
        (path,) = files
    if not path.is_file():
        raise ModelError(f"There is no speaker model at {source}. Give an .onnx file, or the folder that holds one.")
    segmenter = path.with_name(_OWN_SEGMENTER)
    return path, segmenter if segmenter.is_file() else None


def _fetch(name: str) -> Path:
    """A file that is in the cache needs no request."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    *repository, file = name.split("/", 2)
    if len(repository) < 2 or not file.endswith(".onnx"):
        raise ModelError(f"{name} is no file or folder, and a speaker model on the hub is OWNER/REPO/FILE.onnx.")
    try:
        cached = try_to_load_from_cache("/".join(repository), file)
        return Path(cached if isinstance(cached, str) else hf_hub_download("/".join(repository), file))
    except Exception as error:  # The hub's errors, and those of its HTTP client, share no base.
        reason = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        place = f"as {_OWN_SEGMENTER} beside the file" if name == SEGMENTER else "in a folder"
        raise ModelError(
            f"The speaker model {name} cannot be fetched from the hub ({reason}). "
            f"Put a copy {place} that speaker_model (--speaker-model) names."
        ) from error


@functools.lru_cache(maxsize=2)
def _load(segmenter: tuple[Path, int], embedder: tuple[Path, int]) -> SpeakerModels:
    """Each argument is a file and its modification time, so that a file which has changed is read again."""
    return SpeakerModels(
        _session(segmenter[0], "pyannote's segmentation model", (1, WINDOW), (FRAMES, len(_CLASSES))),
        _session(embedder[0], f"a speaker embedding model that takes {BINS} filterbank features", (100, BINS), (None,)),
    )


def _session(path: Path, kind: str, takes: tuple[int, ...], gives: tuple[int | None, ...]) -> Any:
    """Load a model, and try it once, so that the wrong one is refused before any work."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # Its errors are raised too.
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        shape = _run(session, np.zeros(takes, np.float32)).shape
    except Exception as error:  # ONNX Runtime's errors share no other base.
        raise ModelError(f"{path} is not {kind}, in ONNX: {' '.join(str(error).split())}") from None
    if len(shape) != len(gives) or any(wanted not in (size, None) for size, wanted in zip(shape, gives, strict=True)):
        raise ModelError(f"{path} is not {kind}: it gives an array of shape {shape}.")
    return session


def _run(session: Any, values: np.ndarray) -> np.ndarray:
    output: np.ndarray = session.run(None, {session.get_inputs()[0].name: values[None]})[0][0]
    return output
