"""What a PyTorch user would write: `torch.optim.LBFGS` on tensors resident on JAX's device."""

from __future__ import annotations

import os
from collections.abc import Callable

import torch
from torch.nn import functional

from experiments.bench.peers import BACKEND_VARIABLE
from experiments.bench.problem import Answer, Problem

DTYPES = ("float32", "float64")
MAX_ITER = 20_000

# Asking whether CUDA is available would start it, and then no forked child could use it.
DEVICES = {"cpu": "cpu"} | ({"gpu": "cuda"} if torch.backends.cuda.is_built() else {})
BACKEND = os.environ.get(BACKEND_VARIABLE, "cpu")
if BACKEND not in DEVICES:
    raise ImportError(f"this build of PyTorch cannot use the {BACKEND.upper()}")

Parameters = list[torch.Tensor]


def solvers(problem: Problem) -> list[str]:
    # optax's memory, and PyTorch's default.
    return ["history_size=10", "history_size=100"]


def _minimize(
    params: Parameters, X: torch.Tensor, y: torch.Tensor, l2: float, tol: float, **options: int
) -> None:
    """Sums over the rows: LBFGS drops curvature under a fixed 1e-10, which a mean falls below."""
    coef, intercept = params
    n = len(X)
    loss = (
        functional.cross_entropy if coef.ndim == 2 else functional.binary_cross_entropy_with_logits
    )
    optimizer = torch.optim.LBFGS(
        params, tolerance_grad=n * tol, tolerance_change=0, line_search_fn="strong_wolfe", **options
    )

    def objective() -> torch.Tensor:
        optimizer.zero_grad()
        value = loss(X @ coef + intercept, y, reduction="sum") + n * l2 * coef.square().sum() / 2
        value.backward()
        return value.detach()

    optimizer.step(objective)


def prepare(problem: Problem, solver: str, threads: int) -> Callable[[float], Answer]:
    torch.set_float32_matmul_precision("highest")  # no TF32
    X = torch.tensor(problem.X, device=DEVICES[BACKEND])
    classes = () if problem.n_logits == 1 else (problem.n_logits,)
    label_type = torch.int64 if classes else X.dtype
    labels = [torch.tensor(lane.y, dtype=label_type, device=X.device) for lane in problem.lanes]
    history_size = int(solver.removeprefix("history_size="))
    warm_starts = problem.is_sweep

    def zeros() -> Parameters:
        return [
            X.new_zeros(shape, requires_grad=True) for shape in [(X.shape[1], *classes), classes]
        ]

    def fit(tol: float) -> Answer:
        params, answer = zeros(), []
        for lane, y in zip(problem.lanes, labels, strict=True):
            _minimize(params, X, y, lane.l2, tol, max_iter=MAX_ITER, history_size=history_size)
            coef, intercept = (tensor.numpy(force=True).copy() for tensor in params)
            answer.append((coef, intercept))
            params = params if warm_starts else zeros()
        return answer

    _minimize(zeros(), X, labels[0], 0.0, 0.0, max_iter=3)  # loads modules and kernels, untimed
    return fit
