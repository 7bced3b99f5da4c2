#!/bin/sh
# Install faster-whisper and OpenVINO GenAI in an environment of their own, and convert the models for them.
#
#     sh benchmarks/transcription/peers.sh FOLDER [base small]
set -eu
folder=$1
shift
[ $# -gt 0 ] || set -- base small
export CI=true # Turns OpenVINO's telemetry off.

python3 -m venv "$folder/peers"
"$folder/peers/bin/pip" install torch==2.13.0 faster-whisper openvino-genai "optimum-intel[openvino]"
# The converters do not need torchvision, and fail when its build does not match torch's.
"$folder/peers/bin/pip" uninstall --yes torchvision
mkdir -p "$folder/models"
for size in "$@"; do
    "$folder/peers/bin/ct2-transformers-converter" --model "openai/whisper-$size" --quantization int8 --force \
        --copy_files tokenizer.json preprocessor_config.json --output_dir "$folder/models/whisper-$size-ct2"
    "$folder/peers/bin/optimum-cli" export openvino --model "openai/whisper-$size" --weight-format int8 \
        --task automatic-speech-recognition-with-past "$folder/models/whisper-$size-openvino"
done
