import numpy as np

from shardwright.tuning.tasks.scores import paired_change, transcript_figures, transcript_result


def test_errors_are_told_by_kind_and_raw_ones_count_case_and_punctuation():
    results = [
        transcript_result("Red, green and blue.", "red green blue", "en"),
        transcript_result("Go on", "Go on", "en"),
        transcript_result("good day", "bad day sir", "en"),
    ]
    heard = [("en", "en"), ("en", "de"), ("en", None)]
    figures = transcript_figures(
        [
            v | {"spoken_language": said, "detected_language": found}
            for v, (said, found) in zip(results, heard, strict=True)
        ]
    )
    assert [figures[kind] for kind in ("substitutions", "deletions", "insertions")] == [1, 1, 1]
    assert (figures["wer"], figures["raw_wer"], figures["language_accuracy"]) == (3 / 8, 5 / 8, 1 / 2)


def test_three_words_are_noise_and_a_steady_gain_is_not():
    before = np.random.default_rng(0).integers(1, 8, 20).tolist()
    sizes = [10] * 20
    shuffled = [errors + change for errors, change in zip(before, [2, -1, 1, -1, 2] + [0] * 15, strict=True)]
    assert paired_change(before, shuffled, sizes).conclusion == "within noise"
    # Unpaired, the rows' own spread would hide this.
    gain = paired_change(before, [errors - 1 for errors in before], sizes)
    assert (gain.conclusion, round(gain.low, 9), round(gain.high, 9)) == ("better", -0.1, -0.1)
    assert paired_change([0] * 20, before, sizes).conclusion == "worse"
    assert paired_change([5], [0], [10]).conclusion == "too few rows to tell"
