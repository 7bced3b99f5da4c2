"""The exceptions that users see. The command prints their message, with no traceback."""


class ShardwrightError(Exception):
    """The base of every error that Shardwright raises on purpose."""


class OptionError(ShardwrightError, ValueError):
    """An option is out of range, conflicts with another, or does not fit the model or the machine."""


class PolicyError(ShardwrightError):
    """A model has no policy, its policy does not fit it, or it cannot be rewritten."""


class ModelError(ShardwrightError):
    """A model cannot be found, read or used for the job asked of it."""


class DataError(ShardwrightError):
    """A data set, a batch or one of their rows cannot be used."""


class AudioError(DataError):
    """A recording is missing, empty or damaged."""


class StorageError(ShardwrightError):
    """A checkpoint, an export or another output cannot be written or read back."""


class JobError(ShardwrightError):
    """A running job cannot go on, for instance because one of its ranks died."""
