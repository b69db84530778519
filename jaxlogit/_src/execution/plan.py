"""Every choice that is made by shape or by device. None of them changes what "solved" means.

`work` counts the products of one pass over X, and `size` the parameters.
"""

import math
from typing import SupportsInt, TypeVar

import numpy as np
from jax import Array, lax

PILOT_ROWS = 2048
"""A sample of this many rows is enough to find a column's usual range."""
MAX_BLOCK_ROWS = 2**16
"""A matrix product over more rows loses too many digits of its sums."""
FEW_CLASSES = 8
"""With more classes, an unrolled sum over them costs more to compile than it saves."""
_DEVICE_BLOCK_CELLS = 2**26
"""A quarter of a gigabyte, which takes an accelerator far longer to read than a kernel to start."""
BAND = 64
"""Working sets grow by this many columns."""
MOST_STEPS = 1024
"""The most steps of one launch, however small the problem."""
_LAUNCH_WORK = 2**29
"""This many products take a fraction of a second, which Ctrl-C can wait for."""
_FIT_STEPS = 64
"""A whole fit takes a few dozen steps."""
_SHUFFLE_WORK, _UPDATE_WORK = 2**9, 2**13
"""The products that take as long as shuffling a row, and as an optimizer's update."""
CACHED_CELLS = 2**21
"""A block of this many cells, 8 MB in float32, stays in a CPU's cache."""
_FEW_ROWS = 8192
"""Up to this many rows, the fixed costs of a pass outweigh its arithmetic."""


def steps_per_launch(work: int) -> int:
    """How many steps of `work` products one launch may hold."""
    return min(max(_LAUNCH_WORK // max(work, 1), 1), MOST_STEPS)


def is_brief(work: int) -> bool:
    """Whether one launch could hold a whole fit."""
    return steps_per_launch(work) >= _FIT_STEPS


def epoch_work(rows: int, batch_size: int) -> int:
    """What minibatches add to the work of a pass."""
    return rows * _SHUFFLE_WORK + rows // batch_size * _UPDATE_WORK


def needs_quick_code(cells: int) -> bool:
    """Whether a launch's arrays are so large that quicker code repays a longer compilation."""
    return cells > 2**18


def has_float64(platform: str) -> bool:
    return platform != "tpu"


# How X is held.


def stores_working_matrix(cells: int) -> bool:
    """Whether to keep one centred copy of X for all passes, which pays while it stays in cache."""
    return cells <= 2**23


def is_padded(cells: int, platform: str | None) -> bool:
    """Whether a plain call pads X. A host array (no `platform`) must be copied anyway."""
    if platform is None:
        return stores_working_matrix(cells)
    is_quick_to_copy = cells <= 2**20
    return platform == "cpu" and is_quick_to_copy


_CELLS_PER_ENTRY = 50
"""A sparse entry costs a pass as much as many cells, and a dense X has a better preconditioner."""


def fills_in(rows: int, width: int, entries: SupportsInt) -> bool:
    """Whether to fit a small sparse X as a dense one, as suits one-hot tables."""
    return stores_working_matrix(rows * width) and rows * width <= _CELLS_PER_ENTRY * int(entries)


Counts = TypeVar("Counts", int, np.ndarray, Array)


def ceil_div(top: Counts, bottom: int) -> Counts:
    return -(-top // bottom)


def round_up(size: int, steps: int, least: int = 1) -> int:
    """Round up to one of `steps` sizes between two powers of two, and to a multiple of `least`."""
    step = max(2 ** max(size - 1, 1).bit_length() // (2 * steps), least)
    return max(ceil_div(size, step), 1) * step


def is_small(rows: int, width: int, logits: int) -> bool:
    """Whether a pass takes about as long as a launch. `logits` counts classes and lanes."""
    return rows <= _FEW_ROWS and width <= 64 and logits <= 4


def padded_shape(rows: int, width: int, logits: int) -> tuple[int, int]:
    """The shape to pad X to, which is coarser while passes are cheap."""
    if is_small(rows, width, logits):
        return round_up(rows, 1, 1024), round_up(width, 4, 16)
    # Two sizes an octave waste up to half a pass, and eight up to an eighth.
    is_cheap = rows * width * logits <= 2**18
    steps = 2 if is_cheap else 8
    return round_up(rows, steps, 32), round_up(width, steps, 4)


def padded_count(fits: int, rows: int, width: int) -> int:
    """The number of penalties or resamples to pad a sweep to, coarser while that costs little."""
    is_cheap = rows * width <= 2**17 and 2 < fits <= 64
    return round_up(fits, 4, 4) if is_cheap else round_up(fits, 8)


def padded_sparse_shape(rows: int, width: int) -> tuple[int, int]:
    """A sparse pass costs by its entries, so the sides can be coarse."""
    is_narrow = width <= 2**13
    return round_up(rows, 4, 1024), round_up(width, 1, 1024) if is_narrow else round_up(width, 4)


SPARSE_BLOCK = 1024
"""The segments that a CPU scatters at once, which keeps their terms in cache."""
GATHERED_CLASSES, SCATTERED_CLASSES = 16, 8
"""A CPU moves a sparse product's classes in vector registers if they come in these multiples."""


def segment_capacity(needed: int, steps: int) -> int:
    return round_up(needed, steps, SPARSE_BLOCK)


def scatter_sizes(segments: int, width: int, platform: str) -> tuple[int, int]:
    """The number of segments in a *run* of a scatter, and in a block of a run.

    A scatter adds entry after entry, so each run gets a float32 total of its own. That costs a
    sweep over the columns, so a run grows with their number.
    """
    run = math.gcd(segments, min(max(2 ** width.bit_length(), 2**13), 2**16))
    return run, math.gcd(run, SPARSE_BLOCK) if platform == "cpu" else run


def level_copies(rows: int, levels: int) -> int:
    """How many copies of a factor's totals a scatter adds into: a power of two.

    Each copy gets 512 rows, as far as a budget of 4 places a row allows.
    """
    return 2 ** (min(rows // 512, 4 * rows // levels) // 2).bit_length()


def block_count(rows: int, width: int, platform: str, least_rows: int) -> int:
    """How many blocks a pass cuts the rows into. On a CPU, each block fits the cache."""
    cells = CACHED_CELLS if platform == "cpu" else _DEVICE_BLOCK_CELLS
    return ceil_div(rows, min(max(cells // max(width, 1), least_rows), MAX_BLOCK_ROWS))


FOLD, NARROW = 4, 24
"""Rows of up to `NARROW` columns are summed `FOLD` at a time, to fill a vector register."""


def sums_rows_in_turn(rows: int) -> bool:
    """Whether the rows are so few that a product, which is quicker than a tree, loses no digit."""
    return rows <= 2048


def folds_rows(rows: int, width: int) -> bool:
    """Whether to sum rows `FOLD` at a time. Few rows gain nothing, and too many lose digits."""
    return 0 < width <= NARROW and rows % FOLD == 0 and _FEW_ROWS < rows <= FOLD * MAX_BLOCK_ROWS


FEW_LANES = 16
"""With more, transposing their slopes for a product costs what it saves."""


def puts_lanes_last(rows: int, width: int) -> bool:
    """Whether X so outweighs the lanes' logits that it pays to transpose those for a product.

    With the lanes first, a CPU repacks all of X on one core.
    """
    return width >= 128 and rows * width >= 2**20


def block_rows(rows: int, count: int, runs: int = 1) -> int:
    """The rows in each of `count` blocks of equal `runs`. The last block overlaps the others."""
    return min(ceil_div(rows, count * runs * FOLD) * runs * FOLD, rows)


def runs_per_block(count: int, cells: int, platform: str) -> int:
    """How many of `count` blocks an accelerator takes at once, so that a pass is a few kernels."""
    if platform == "cpu":
        return 1
    turns = max(ceil_div(cells, _DEVICE_BLOCK_CELLS), 2)
    return ceil_div(count, turns)


_CACHED_LOGITS = 2**17
"""A CPU core's own cache holds a few arrays of this many."""
_STORED_LOGITS = 2**24
"""A fit has a dozen arrays of logits, which at this size take a gigabyte in all."""


def holds_logits(logits: int, wide: bool, lanes: int, platform: str) -> bool:
    """Whether to store all logits, or else to compute them anew for each block."""
    if wide:  # A float64 stage takes few passes, which gain more from staying in cache.
        return logits <= _CACHED_LOGITS
    if lanes > 1 and platform == "cpu":  # So do lanes, whose logits outweigh X.
        return logits <= 4 * _CACHED_LOGITS
    return logits <= _STORED_LOGITS


def logit_block_count(rows: int, width: int, logits: int, platform: str, wide: bool) -> int:
    """The number of blocks if logits are not stored. Each must keep an accelerator busy."""
    if platform == "cpu":
        cells = CACHED_CELLS // 8 if wide else CACHED_CELLS
        size = min(cells // max(width, 1), _CACHED_LOGITS // logits)
    else:
        size = _DEVICE_BLOCK_CELLS // 4 // max(width, logits)
    # With fewer rows, adding a block's gradient to the total costs as much as computing it.
    least = min(max(width, 128), 1024)
    most = rows if wide and platform != "cpu" else MAX_BLOCK_ROWS
    return ceil_div(rows, min(max(size, least), most))


def rough_precision(work: int, logits: int, platform: str) -> lax.Precision | None:
    """The precision far from the optimum: TF32 on a GPU, and three bfloat16 passes on a TPU."""
    waits_for_memory = logits < 32  # and not for arithmetic
    is_too_short_to_compile_twice = work < 2**34
    if platform == "cpu" or waits_for_memory or is_too_short_to_compile_twice:
        return None
    # At HIGH, XLA's own GPU kernels leave the tensor cores idle.
    return lax.Precision.HIGH if platform == "tpu" else lax.Precision.DEFAULT


def stream_block_rows(rows: int, cells_per_row: int) -> int:
    """The rows of about 8 MB, which hide the cost of a launch and add little to the process."""
    return min(2**21 // cells_per_row + 1, 2**15, round_up(rows, 1, 1024))


def stream_sums_hessian(entries: int) -> bool:
    """Whether each pass adds up the Hessian too, which then costs less than reading the data."""
    return entries <= 2**20


# How a problem is solved.


_NEWTON_WORK = 5e6
"""A Hessian of up to this many products in float64 costs less than the passes that it saves."""
_LANES_NEWTON_WORK = 2e8
"""Beyond this in all, lanes do better to share a preconditioner, though its program is larger."""


def takes_newton_steps(rows: int, size: int, lanes: int = 1, x64: bool = True) -> bool:
    """Whether a smooth problem is small enough for Newton's method in float64."""
    if not x64 and rows > _FEW_ROWS:  # L-BFGS is then quicker, since its passes are in float32.
        return False
    is_quick_to_factor = size <= min(512, max(rows, 64))
    return is_quick_to_factor and rows * size**2 <= min(_NEWTON_WORK, _LANES_NEWTON_WORK / lanes)


def hessian_beats_products(rows: int, size: int) -> bool:
    """Whether to form the Hessian under L1, bounds or a `Penalty`.

    Without it, each step on such a problem takes dozens of passes.
    """
    return size <= 128 and rows * size**2 <= 3e8


def factors_each_class(rows: int, width: int, size: int) -> bool:
    """Whether factoring a block of the Hessian for each class costs no more than a few passes."""
    return size * width <= 512**2 and width <= rows


def sample_rows(rows: int, width: int) -> int:
    """The size of a sample of rows for the Hessian, or 0 if it would be most of them."""
    # Forty rows a column get the Hessian's eigenvalues right to about a third.
    sample = round_up(max(2048, 40 * width, rows // 32), 8)
    return sample if 2 * sample < rows else 0


def starts_from_sample(rows: int, sample: int, size: int) -> bool:
    """Whether the sample's optimum is near, and its steps cost less than the passes they save."""
    return 30 * size <= sample <= rows // 8


def checks_on_sample(rows: int, sample: int, size: int) -> bool:
    """Whether the sample's whole Hessian takes no longer than a few passes do."""
    return 0 < sample * size <= 16 * rows and 4 * size <= sample


def checks_with_hessian(work: int, size: int) -> bool:
    """Whether the check forms a Hessian that the solver lacks: if that is no long wait."""
    return work * size <= 2**30


MATRIX_FREE_STEPS = 60
"""The most steps without the Hessian, where it could be factored.

The row of an outlying cell saturates within 40. A fit that needs more is quicker with the Hessian.
"""
PROXIMAL_STEPS = 200
"""A proximal Newton step can take hundreds of passes, and a search that needs more is crawling."""
QUICK_FACTOR = 1024
"""A Hessian of this many parameters is factored in a tenth of a second."""
FEW_PRODUCTS = 128
"""Up to this many Hessian-vector products cost no more than a hard fit does."""


def can_factor_hessian(work: int, size: int, by_gram: bool, has_lanes: bool) -> bool:
    """Whether the whole Hessian is within reach, where nothing less will do.

    One that is no Gram matrix takes a product for each parameter, at `work` each. Many are
    allowed only while they take a few seconds.
    """
    largest = 256 if has_lanes else 2048  # Each lane holds its own.
    if size > largest:
        return False
    return by_gram or size <= FEW_PRODUCTS or work * size <= 2**32


def products_at_once(rows: int, size: int, has_lanes: bool) -> int:
    """How many Hessian-vector products over `rows` logits share a pass, in 16 MB a lane at most."""
    logits = 2**14 if has_lanes else 2**22
    return min(max(logits // rows, 1), size)


def shares_a_basis(rows: int, width: int) -> bool:
    """Whether one decomposition of the Gram matrix costs less than the passes that it saves."""
    return width <= min(2048, rows)


def affords_eigenvectors(work: int, width: int) -> bool:
    """Whether an eigendecomposition costs no more than about ten passes of `work` products."""
    return width**3 <= 4 * work or width <= 256


def working_set_size(rows: int, features: int, group_size: int = 1) -> int:
    """The most columns that a working set of a dense X holds, or 0 where it would not pay."""
    # A lasso keeps at most a column for each row, and a group lasso a group.
    most = rows * group_size
    share = features // 4 if group_size == 1 else features // 2
    size = ceil_div(min(most + BAND, share, 4096), BAND) * BAND
    if features >= 512:
        return size if rows <= 4 * features else 0
    # A set that overflows has been solved in vain, so on a narrower X it needs room for the `most`.
    has_room = most + BAND // 4 < size
    return size if features > 256 and has_room else 0


def lanes_per_chunk(bytes_per_lane: int, platform: str) -> int:
    """How many lanes fit in half a gigabyte. More than 512 gain a CPU nothing."""
    lanes = max(2**29 // bytes_per_lane, 1)
    return min(lanes, 512) if platform == "cpu" else lanes
