"""Audits checkpoints on disk, from any framework's run."""

from fedward.scan.audit import MIN_UPDATES, scan, scan_rounds

__all__ = ["MIN_UPDATES", "scan", "scan_rounds"]
