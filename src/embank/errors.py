"""Every error that embank raises on purpose. Each is also the built-in error that a caller would expect."""


class EmbankError(Exception):
    """The base of all errors below."""


class ConfigError(EmbankError, ValueError):
    """A table, module or optimizer was declared in a way that cannot be honoured."""


class BatchError(EmbankError, ValueError):
    """A batch is malformed, or does not fit the module that it was given to."""


class IdError(BatchError, IndexError):
    """An id lies outside its table."""


class RangeError(EmbankError, ValueError):
    """A row has values that its precision cannot hold."""


class UsageError(EmbankError, RuntimeError):
    """A call would train wrongly. The message says what to do instead."""


class StoreError(EmbankError, OSError):
    """A store is damaged, full, in use or out of reach."""


class StreamError(EmbankError, OSError):
    """A log is damaged, in use or out of reach, or has nothing to serve yet."""


class LostRowsError(StoreError):
    """A store can be reached, but its rows are damaged, missing or from mixed steps."""


class CheckpointError(EmbankError, ValueError):
    """A checkpoint is missing or damaged, or was saved from a different model."""


class PretrainedFileError(CheckpointError):
    """The file of a table's `FromFile` is missing or unreadable, or is not the one that the table started from."""
