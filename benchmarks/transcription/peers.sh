#!/bin/sh
# Install faster-whisper, OpenVINO GenAI and whisper.cpp in an environment of their own, and convert the models for
# them. Parakeet is exported for ONNX Runtime and OpenVINO.
# whisper.cpp is compiled for this processor, which needs g++. A second run does only what is left.
#
#     sh benchmarks/transcription/peers.sh FOLDER [base small parakeet]
set -eu
mkdir -p "$1/models"
folder=$(cd "$1" && pwd)
shift
[ $# -gt 0 ] || set -- base small
export CI=true # Turns OpenVINO's telemetry off.
export PATH="$folder/peers/bin:$PATH"
source=$folder/pywhispercpp

install_peers() {
    python3 -m venv "$folder/peers"
    pip install torch==2.13.0 onnx faster-whisper openvino-genai "optimum-intel[openvino]"
    # The converters do not need torchvision, and fail when its build does not match torch's.
    pip uninstall --yes torchvision
}

# pywhispercpp's source package carries whisper.cpp, whose build takes this processor's instructions by default.
build_whisper_cpp() {
    rm -rf "$source"
    pip install cmake ninja
    pip download --no-deps --no-binary pywhispercpp --dest "$source" pywhispercpp
    tar --extract --file "$source"/*.tar.gz --directory "$source" --strip-components 1
    # GCC 12 drops the stores that set up AMX, as its intrinsic declares too few bytes, and whisper.cpp then crashes.
    sed -i 's/_tile_loadconfig(&tc);/asm volatile("ldtilecfg %0" :: "m"(tc));/' \
        "$source/whisper.cpp/ggml/src/ggml-cpu/amx/mmq.cpp"
    NO_REPAIR=1 CMAKE_BUILD_PARALLEL_LEVEL=$(nproc) pip install --editable "$source"
    # The quantiser is not timed, and compiles much sooner without optimisation.
    cmake -S "$source/whisper.cpp" -B "$source/tools" -G Ninja -DCMAKE_BUILD_TYPE=None
    cmake --build "$source/tools" --target whisper-quantize
}

to_ct2() {
    ct2-transformers-converter --model "$1" --quantization int8 --force \
        --copy_files tokenizer.json preprocessor_config.json --output_dir "$2"
}

to_openvino() {
    optimum-cli export openvino --model "$1" --weight-format int8 --task automatic-speech-recognition-with-past "$2"
}

to_ggml() {
    mkdir -p "$2/whisper/assets"
    # The converter wants the model as a folder, and the mel filters where openai-whisper's repository has them.
    weights=$(python - "$1" "$2/whisper/assets/mel_filters.npz" <<'END'
import os
import sys

import numpy as np
from huggingface_hub import hf_hub_download
from transformers import WhisperFeatureExtractor

files = ["config.json", "preprocessor_config.json", "vocab.json", "added_tokens.json", "model.safetensors"]
(folder,) = {os.path.dirname(hf_hub_download(sys.argv[1], file)) for file in files}
filters = WhisperFeatureExtractor.from_pretrained(folder).mel_filters.T.astype(np.float32)
np.savez(sys.argv[2], **{f"mel_{len(filters)}": filters})
print(folder)
END
    )
    python "$source/whisper.cpp/models/convert-h5-to-ggml.py" "$weights" "$2" "$2"
    "$source/tools/bin/whisper-quantize" "$2/ggml-model.bin" "$2/q8_0.bin" q8_0
    rm -r "$2/whisper" "$2/ggml-model.bin"
}

[ -x "$folder/peers/bin/optimum-cli" ] || install_peers
for size in "$@"; do
    if [ "$size" = parakeet ]; then
        model=$folder/models/parakeet
        [ -f "$model/step.xml" ] || python "$(dirname "$0")/export_parakeet.py" nvidia/parakeet-tdt-0.6b-v3 "$model"
        continue
    fi
    [ -x "$source/tools/bin/whisper-quantize" ] || build_whisper_cpp
    for format in ct2 openvino ggml; do
        model=$folder/models/whisper-$size-$format
        if [ ! -d "$model" ]; then
            rm -rf "$model.partial"
            "to_$format" "openai/whisper-$size" "$model.partial"
            mv "$model.partial" "$model"
        fi
    done
done
