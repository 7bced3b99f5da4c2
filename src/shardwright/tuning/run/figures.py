"""What a score's figures are called, and how they are written, by `finetune` and `evaluate` alike."""

from __future__ import annotations

from collections.abc import Mapping

# These figures are plain numbers, and not percentages.
NUMBERS = {"r2": "R²", "mse": "MSE", "mae": "MAE", "pearson": "Pearson", "spearman": "Spearman"}
TITLES = {
    "loss": "Loss",
    "wer": "WER",
    "substitutions": "  substitutions",
    "deletions": "  deletions",
    "insertions": "  insertions",
    "raw_wer": "Raw WER",
    "cer": "CER",
    "f1": "F1",
    "micro_f1": "Micro F1",
    "macro_f1": "Macro F1",
    "accuracy": "Accuracy",
    "token_accuracy": "Token accuracy",
    "rouge_l": "ROUGE-L",
    **NUMBERS,
    "language_accuracy": "Language detected",
}


def shown(name: str, value: float) -> str:
    """A figure as a count, a plain number or a percentage."""
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.4f}" if name == "loss" or name in NUMBERS else f"{value:.2%}"


def one_line(figures: Mapping[str, object]) -> str:
    """The main figures of a score, on one line."""
    main = {name: value for name in TITLES if isinstance(value := figures.get(name), float)}
    return ", ".join(f"{TITLES[name]} {shown(name, value)}" for name, value in main.items())
