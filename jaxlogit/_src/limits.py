"""Sizes past which a call is refused, because a mistake is likelier than a need."""

MAX_ENTRIES = 2**31
"""The largest array that a call makes: 8 GiB in float32, and all that a 32-bit index reaches."""
MAX_CLASSES = 2**20
"""Four times the vocabulary of a large language model."""
MAX_ORDERED_CLASSES = 2**13
"""An ordinal model sums its cuts by a square matrix, which at this size is 256 MiB in float32."""
MAX_CONFUSION_CLASSES = 25_000
"""Room for the 21,843 of ImageNet-21k, in a matrix of 2.3 GiB."""
MAX_BINS = 10_000
"""Each bin of a calibration error is a pass over the rows, and needs many rows to mean anything."""
MAX_GRID = 10**6
"""A thousand values of `l1`, crossed with a thousand of `l2`."""
MAX_LANES = 10**7
"""Leave-one-out on 100,000 rows, at each of 100 penalties."""
MAX_RECORDED_STEPS = 10**7
"""Room for each is set aside at the start, however soon the fit ends."""
MAX_RECORDED = 2**28
"""The numbers in a history: a gigabyte in float32, of which a search holds several copies."""


def check_size(size: int, limit: int, what: str, remedy: str) -> None:
    if size > limit:
        raise ValueError(f"Too many {what}: {size:,}, and the limit is {limit:,}. {remedy}")


def check_lanes(lanes: int, parameters: int, remedy: str) -> None:
    """Refuse too many fits. They run in chunks, but the `parameters` of all are kept in memory."""
    check_size(lanes, MAX_LANES, "fits", remedy)
    check_size(lanes * parameters, MAX_ENTRIES, f"parameters in {lanes:,} fits", remedy)
