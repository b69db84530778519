"""The libraries that jaxlogit is timed against, one module each.

A module defines `solvers(problem)`, the names of those that apply, likeliest winner first;
`DTYPES`; and `prepare(problem, solver, threads)`, which does the untimed set-up and returns the
timed function from a tolerance to an `Answer`. It may define `warm_up(problem)`, for compilation
that every configuration can share: that runs once, untimed, before the search forks.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Peer:
    name: str
    module: str
    distribution: str
    isolated: bool = False  # installed in the peers' environment, not beside jaxlogit
    tunes_threads: bool = True


SKLEARN = Peer("scikit-learn", "sklearn_loop", "scikit-learn")
SKLEARN_CV = Peer("LogisticRegressionCV", "sklearn_cv", "scikit-learn")
OPTAX = Peer("optax", "optax_loop", "optax", tunes_threads=False)
GLUM = Peer("glum", "glum_loop", "glum", isolated=True)
GLUM_PATH = Peer("glum", "glum_path", "glum", isolated=True)
SKGLM = Peer("skglm", "skglm_loop", "skglm", isolated=True)
GLMNET = Peer("glmnet", "glmnet_path", "python-glmnet", isolated=True, tunes_threads=False)
ADELIE = Peer("adelie", "adelie_path", "adelie", isolated=True)
