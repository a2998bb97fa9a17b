"""Find the events in an archive of recordings, on every core or on a Ray cluster."""

from edgevid.scanning.archive import Result
from edgevid.scanning.driver import scan

__all__ = ["Result", "scan"]
