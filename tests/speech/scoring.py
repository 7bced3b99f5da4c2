"""Error rates, as tests want them."""

from shardwright.speech.text.error_rates import Errors, compare


def count_errors(reference, hypothesis, language):
    return compare(reference, hypothesis, language)[0]


def pooled(errors):
    """The totals over clips, so that a long clip counts for more than a short one."""
    return Errors(*map(sum, zip(*errors, strict=True)))
