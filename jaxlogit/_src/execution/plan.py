"""Every choice that is made by shape or by device. None of them changes what "solved" means."""

import math
from typing import Any, Literal, NamedTuple, SupportsInt

from jax import lax

PILOT_ROWS = 2048
"""Enough to find a column's usual range."""
MAX_BLOCK_ROWS = 2**16
"""A matrix product over more rows loses too many digits of its sums."""
_LEAST_PRODUCT_ROWS = 1024
"""With fewer, adding a block's gradient to the total rivals the products that give it."""
FEW_CLASSES = 8
"""With more, writing out a sum over the classes costs more to compile than it saves."""
_DEVICE_BLOCK_CELLS = 2**26
"""A quarter of a gigabyte, which takes an accelerator far longer to read than a kernel to start."""
BAND = 64
"""Working sets grow by this many columns."""


def compiles_steps(parameters: int, platform: str) -> bool:
    """Past this size, over all lanes, NumPy's share of two fits costs more than compiling it."""
    return parameters > (2**17 if platform == "cpu" else 2**14)


def is_cheap_in_numpy(shape: tuple[int, ...]) -> bool:
    """Within a few milliseconds. NumPy is quick along rows, and slow across classes or lanes."""
    return math.prod(shape) <= (2**21 if len(shape) < 2 else 2**16)


def travels_with_each_launch(size: int) -> bool:
    """Up to here, a dozen copies of an array take no longer than putting it on the device once."""
    return size <= 2**14


def compiles_for_longer_than_it_runs(size: int) -> bool:
    """Of a kernel whose largest array has this size, over the launches of dozens of fits."""
    return size <= 2**16


def steps_per_launch(work: int) -> int:
    """Of a solver whose steps are compiled, at `work` products each: some milliseconds' worth."""
    return min(max(2**25 // work, 1), 1024)


# How X is held.


def stores_working_matrix(cells: int) -> bool:
    """One centred copy serves all passes. That pays while it stays in cache."""
    return cells <= 2**23


def stages_in_numpy(cells: int, platform: str | None) -> bool:
    """Whether to pad X. A host array (no `platform`) must be copied to its device anyway."""
    return (
        stores_working_matrix(cells) if platform is None else platform == "cpu" and cells <= 2**20
    )


def fills_in(rows: int, width: int, entries: SupportsInt) -> bool:
    """Whether to fit a small sparse X as a dense one, as suits one-hot tables.

    An entry costs a pass as much as some 25 cells, and a dense X gets a better preconditioner.
    """
    return stores_working_matrix(rows * width) and rows * width <= 50 * int(entries)


def round_up(size: int, steps: int, least: int = 1) -> int:
    """To one of `steps` sizes between each two powers of two, and to a multiple of `least`."""
    step = max(2 ** max(size - 1, 1).bit_length() // (2 * steps), least)
    return max(-(-size // step), 1) * step


def padded_shape(rows: int, width: int, logits: int) -> tuple[int, int]:
    """Coarse while a pass costs little more than its launch. `logits` counts classes and lanes."""
    if rows <= 8192 and width <= 64 and logits <= 4:
        return round_up(rows, 1, 1024), round_up(width, 4, 16)
    # Two sizes an octave waste up to half a pass, and eight up to an eighth.
    steps = 2 if rows * width * logits <= 2**18 else 8
    return round_up(rows, steps, 32), round_up(width, steps, 4)


def padded_sparse_shape(rows: int, width: int) -> tuple[int, int]:
    """A sparse pass costs by its entries, so the sides can be coarse."""
    return round_up(rows, 4, 1024), round_up(width, 1, 1024) if width <= 2**13 else round_up(
        width, 4
    )


SPARSE_BLOCK = 1024
"""The segments that a CPU scatters at once, which keeps their terms in cache."""


def segment_capacity(needed: int, steps: int) -> int:
    return round_up(needed, steps, SPARSE_BLOCK)


def scatter_sizes(segments: int, width: int, platform: str) -> tuple[int, int]:
    """A scatter adds entry after entry, so each *run* of segments gets a float32 total of its own.

    That costs a sweep over the columns, so a run grows with their number. Returns it and a block.
    """
    run = math.gcd(segments, min(max(2 ** width.bit_length(), 2**13), 2**16))
    return run, math.gcd(run, SPARSE_BLOCK) if platform == "cpu" else run


def level_copies(rows: int, levels: int) -> int:
    """Of a factor's totals: a power of two. Each gets 512 rows, as far as 4 places a row allow."""
    return 2 ** (min(rows // 512, 4 * rows // levels) // 2).bit_length()


def block_count(rows: int, width: int, platform: str, least_rows: int) -> int:
    """A CPU's block fits its cache."""
    cells = 2**21 if platform == "cpu" else _DEVICE_BLOCK_CELLS
    return -(-rows // min(max(cells // max(width, 1), least_rows), MAX_BLOCK_ROWS))


FOLD, NARROW = 4, 24
"""Rows of up to `NARROW` columns are summed `FOLD` at a time, which is 3 to 15 times as quick."""


def folds_rows(rows: int, width: int) -> bool:
    """Few rows gain nothing, and too many lose digits."""
    return 0 < width <= NARROW and rows % FOLD == 0 and 8192 < rows <= FOLD * MAX_BLOCK_ROWS


def block_rows(rows: int, count: int, runs: int = 1) -> int:
    """Of `count` blocks of equal `runs`. The last block overlaps the others."""
    return min(-(-rows // (count * runs * FOLD)) * runs * FOLD, rows)


def runs_per_block(count: int, cells: int, platform: str) -> int:
    """An accelerator takes so many of `count` blocks at once, so that a pass is a few kernels."""
    return 1 if platform == "cpu" else -(-count // max(-(-cells // _DEVICE_BLOCK_CELLS), 2))


def holds_logits(logits: int, samples: bool) -> bool:
    """A fit has a dozen arrays of this size, which past 2**24 is nearly a gigabyte.

    Without them it cannot draw `samples` of its rows, which are worth eight times that.
    """
    return logits <= (2**27 if samples else 2**24)


def logit_block_count(rows: int, width: int, classes: int, platform: str) -> int:
    """Where the logits are not held. An accelerator's block has rows enough to keep it busy."""
    least = _LEAST_PRODUCT_ROWS if platform == "cpu" else 8 * _LEAST_PRODUCT_ROWS
    return -(-rows // min(max(2**21 // max(width, classes), least), MAX_BLOCK_ROWS))


def rough_precision(work: int, logits: int, platform: str) -> Any:
    """For the steps far from the optimum: TF32 on a GPU, and three bfloat16 passes on a TPU.

    With under 32 logits a row, a pass waits for memory and not for arithmetic. With under 2**34
    products it takes a millisecond at most, and a second solver is not worth compiling.
    """
    return lax.Precision.HIGH if platform != "cpu" and logits >= 32 and work >= 2**34 else None


def stream_block_rows(rows: int, cells_per_row: int) -> int:
    """About 8 MB: enough to hide a launch, and little beside the process itself."""
    return min(2**21 // cells_per_row + 1, 2**15, round_up(rows, 1, 1024))


def stream_sums_hessian(entries: int) -> bool:
    """Whether each pass adds up the Hessian too, which then costs less than reading the data."""
    return entries <= 2**20


# How a problem is solved.


class Method(NamedTuple):
    hessian: Literal["factored", "by_class", "matrix_free"]
    """The first is for Newton's method, and the others precondition L-BFGS."""
    first_round: int = 2
    """The steps before the preconditioner is first renewed."""
    sample: int = 0
    """The rows that the Hessian is built from, or 0 for all."""


def hessian_is_cheap(rows: int, size: int, smooth: bool = True) -> bool:
    """As cheap as the passes that it saves: a few, or under L1 or bounds some dozens."""
    return rows * size**2 <= (5e7 if smooth else 3e8)


def factors_each_face(rows: int, size: int) -> bool:
    """Under L1 or bounds: whether a factor is cheaper than the products it saves, and regular."""
    return size <= min(128, rows // 4)


def factors_by_products(size: int) -> bool:
    """Whether a Hessian at each step, from a product a parameter, beats a diagonal's many."""
    return size <= 128


def default_method(rows: int, width: int, size: int, can_sample: bool) -> Method:
    """For one smooth problem with a dense X, and `size` parameters."""
    if size <= min(512, max(rows, 64)) and hessian_is_cheap(rows, size):
        return Method("factored")
    # Up to here, factoring a block for each class costs no more than a few passes.
    if size * width <= 512**2 and width <= rows:
        # Forty rows a column get the Hessian's eigenvalues right to about a third.
        sample = round_up(max(2048, 40 * width, rows // 32), 8)
        return Method("by_class", 3, sample if 2 * sample < rows and can_sample else 0)
    return MATRIX_FREE


MATRIX_FREE = Method("matrix_free", 12)
"""Renewing a diagonal costs a pass, so its first round is long."""


def steps_before_newton(size: int) -> int:
    """With a cheap preconditioner. By then they have cost as much as a few whole Hessians."""
    return 16 + size


NEWTON_STEPS_IN_FLOAT64 = 150
"""With a `Penalty`. Each can take hundreds of passes, and a search that needs more is crawling."""

NEWTON_STEPS_IN_FLOAT32 = 60
"""A wild cell's row saturates within 40. A fit that needs more is quicker in float64."""


FEW_PRODUCTS = 128
"""With the Hessian. Up to here they cost no more than a hard fit does."""


def can_factor_hessian(work: int, size: int, by_gram: bool, has_lanes: bool) -> bool:
    """Whether the whole Hessian is within reach, where nothing less will do.

    One that is no Gram matrix takes a product for each parameter, at `work` each. Many are
    allowed only while they take about a second.
    """
    if size > (256 if has_lanes else 2048):
        return False
    return by_gram or size <= FEW_PRODUCTS or work * size <= 2**32


def floors_on_pilot(rows: int, size: int) -> bool:
    """Whether a bound should first try the pilot's rows, which then span the parameters."""
    return rows >= 4 * PILOT_ROWS >= 16 * size and not hessian_is_cheap(rows, size)


def products_at_once(rows: int, size: int, has_lanes: bool) -> int:
    """With the Hessian, for `rows` logits. They share a pass, and take 16 MB a lane at most."""
    return min(max((2**14 if has_lanes else 2**22) // rows, 1), size)


def can_finish_in_float64(cells: int, platform: str | None) -> bool:
    """The copy of X takes up to 2 GB, and a TPU has no float64."""
    return cells <= 2**28 and platform != "tpu"


def shares_a_basis(rows: int, width: int) -> bool:
    """Whether one decomposition of the Gram matrix costs less than the passes that it saves."""
    return width <= min(2048, rows)


def warm_start_rows(rows: int, size: int) -> int:
    """The rows to sample for a start, or 0 where a sample would save nothing."""
    # The tolerance tightens as rows are added, so a sample of fixed size would fall behind.
    sample = max(100 * size, min(rows // 16, 20_000), rows // 32)
    return round_up(sample, 8) if 4096 <= sample <= rows // 16 else 0


def working_set_size(rows: int, features: int, roomy: bool = False) -> int:
    """The most columns that a working set of a dense X holds, or 0 where it would not pay.

    It is `roomy` where the whole problem would be dear to examine.
    """
    most = features // 2 if roomy else min(rows + BAND, features // 4)
    size = -(-min(most, 4096) // BAND) * BAND
    return size if features >= 512 and rows <= 4 * features else 0


NEWTON_BLOCKS = 16, 512
"""How many blocks the one kernel of plain Newton steps has room for, and their rows."""


def tries_plain_newton(rows: int, width: int, platform: str | None, on_host: bool) -> bool:
    """Where safeguards, or on the host launches, would take most of a fit's time."""
    small = rows <= math.prod(NEWTON_BLOCKS) and width <= 64 if on_host else rows * width <= 2**19
    return platform == "cpu" and small and width <= rows


def solves_faces_exactly(rows: int, width: int, platform: str | None) -> bool:
    """For a lasso. The copy of X in float64 takes up to 128 MB, and NumPy is slow on more rows."""
    return platform == "cpu" and rows * width <= 2**24 and rows <= 2**18


def lasso_folds_share_passes(rows: int, features: int) -> bool:
    """On a table this tall, one pass for all folds saves more than exact faces do."""
    return rows > 32 * features


def factors_in_numpy(rows: int, width: int) -> bool:
    """Whether a Hessian in float64 and its inverse take at most a tenth of a second or so."""
    return (rows + 2 * width) * width**2 <= 2**33


def lanes_per_chunk(bytes_per_lane: int, platform: str) -> int:
    """As many as half a gigabyte holds. More than 512 gain a CPU nothing."""
    lanes = max(2**29 // bytes_per_lane, 1)
    return min(lanes, 512) if platform == "cpu" else lanes
