"""The error for a study that cannot run."""


class StudyError(ValueError):
    """A model, text, scheme or setting that cannot be used."""
