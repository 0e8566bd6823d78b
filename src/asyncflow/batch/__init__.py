"""Scores a data set: each row is in the output once and in order, or in the rejects file with its reason."""

from asyncflow.errors import needs_extra

with needs_extra("batch", "Scoring a data set"):
    from asyncflow.batch.job.runner import run
    from asyncflow.batch.job.tables import apply
    from asyncflow.batch.outcomes import JobError, Summary

__all__ = ["JobError", "Summary", "apply", "run"]
