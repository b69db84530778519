"""Every product with X. Each kind of X is one more implementation of the same few products."""

from typing import Any

from jaxlogit._src.design.dense import Design, pilot_rows
from jaxlogit._src.design.sharded import ShardedDesign, shard_count
from jaxlogit._src.design.sparse import SparseDesign, SparseMatrix

__all__ = ["Design", "kind_of", "pilot_rows"]


def kind_of(X: Any) -> type[Design]:
    if isinstance(X, SparseMatrix):
        return SparseDesign
    return ShardedDesign if shard_count(X) > 1 else Design
