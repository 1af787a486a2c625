"""Size limits. Datasets are held in memory, so larger inputs are rejected before they are read."""

from fedward.core.errors import FedwardError

MAX_BYTES = 8 << 30
MAX_CATEGORIES = 200
MAX_FILES = 2_000_000
MAX_IMAGE_PIXELS = 80_000_000
MAX_IMAGE_SIDE = 224
MAX_ROWS = 2_000_000
MAX_TABLE_BYTES = 256 << 20
MAX_COMPRESSION_RATIO = 200


def check_size(size: float, source: object) -> None:
    if size > MAX_BYTES:
        raise FedwardError(
            f"{source} would take {size / 2**30:,.1f} GiB of memory, over the limit of "
            f"{MAX_BYTES / 2**30:g} GiB; use fewer or smaller examples"
        )


def check_unpacked_size(size: int, compressed_size: int, source: object) -> None:
    """Reject a decompression bomb. Under 64 MiB any ratio is harmless, and blank images reach it."""
    check_size(size, source)
    if size > max(64 << 20, MAX_COMPRESSION_RATIO * compressed_size):
        raise FedwardError(
            f"{source} unpacks to over {MAX_COMPRESSION_RATIO} times its size, which is the limit; "
            "if you trust it, store it uncompressed"
        )


def check_file_count(count: int, source: object) -> None:
    if count > MAX_FILES:
        raise FedwardError(f"{source} holds over {MAX_FILES:,} files, which is the limit; use a subset")


def check_row_count(count: int, source: object) -> None:
    if count > MAX_ROWS:
        raise FedwardError(f"{source} has over {MAX_ROWS:,} rows, which is the limit; use a subset")
