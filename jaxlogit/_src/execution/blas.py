"""One thread for NumPy's matrix products while the evaluator runs.

A BLAS's threads wait for one another by spinning. Beside any other busy process, a product of a
tenth of a millisecond then takes a tenth of a second. Work that needs more cores is soon compiled.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_limit = ExitStack()
_users: set[object] = set()


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_thread() -> Iterator[None]:
    """The setting is the whole process's, so the first user sets it and the last restores it."""
    user = object()
    try:
        with _lock:
            if not _users:
                _limit.enter_context(_libraries().limit(limits=1))
            _users.add(user)
        yield
    finally:
        with _lock:
            _users.discard(user)
            if not _users:
                _limit.close()
