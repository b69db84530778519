"""The libraries that jaxlogit is timed against, one module each.

A module defines `solvers(problem)`, the names of those that apply, likeliest winner first;
`DTYPES`; and `prepare(problem, solver, threads)`, which does the set-up and returns the
function from a tolerance to an `Answer`. It may define `warm_up(problem)`, for compilation that
every configuration can share, which runs before the search forks. Those two count in a peer's
first call, and not in its best time.
"""

from __future__ import annotations

from dataclasses import dataclass

BACKEND_VARIABLE = "JAXLOGIT_BENCH_BACKEND"  # tells a peer's process where jaxlogit ran


@dataclass(frozen=True)
class Peer:
    name: str
    module: str
    distribution: str
    isolated: bool = False  # installed in the peers' environment, not beside jaxlogit
    tunes_threads: bool = True
    on_device: bool = False  # runs where jaxlogit does, on an accelerator if there is one

    @property
    def how_to_install(self) -> str:
        command = "make peers" if self.isolated else f"pip install {self.distribution}"
        return f"`{command}` installs it"


SKLEARN = Peer("scikit-learn", "sklearn_loop", "scikit-learn")
SKLEARN_CV = Peer("LogisticRegressionCV", "sklearn_cv", "scikit-learn")
OPTAX = Peer("optax", "optax_loop", "optax", tunes_threads=False, on_device=True)
OPTAX_VMAP = Peer("optax", "optax_vmap", "optax", tunes_threads=False, on_device=True)
TORCH = Peer("PyTorch", "torch_loop", "torch", tunes_threads=False, on_device=True)
GLUM = Peer("glum", "glum_loop", "glum", isolated=True)
GLUM_PATH = Peer("glum", "glum_path", "glum", isolated=True)
SKGLM = Peer("skglm", "skglm_loop", "skglm", isolated=True)
SKGLM_GROUPS = Peer("skglm", "skglm_groups", "skglm", isolated=True)
GLMNET = Peer("glmnet", "glmnet_path", "python-glmnet", isolated=True, tunes_threads=False)
ADELIE = Peer("adelie", "adelie_path", "adelie", isolated=True)
