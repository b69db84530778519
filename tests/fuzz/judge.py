"""The minimum in float64, by a search that wild cells do not fool and the library does not share.

Every value that it returns is the objective at some point, so a gap that it finds is really there.
"""

import jax
import numpy as np
from reference import allowed_gap, indicator
from scipy.optimize import linprog

import jaxlogit as jl

_RATES = 2.0 ** np.r_[-40:-4:2, -4:6, 6:40:3]


class Problem:
    """One set of logits: `Binary`, `Softmax` or `Linear`. `theta` has the intercept first."""

    def __init__(self, model, X, y, weights=None, l2=0.0, l1=0.0, bounds=(-np.inf, np.inf)):
        self.tol = allowed_gap(len(y), jax.dtypes.canonicalize_dtype(float))
        self.linear = isinstance(model, jl.Linear)
        weights = np.ones(len(y)) if weights is None else np.asarray(weights, float)
        X, y = np.asarray(X, float)[weights > 0], np.asarray(y, float)[weights > 0]
        self.w, self.middle = weights[weights > 0] / weights.sum(), np.median(X, axis=0)
        self.A = np.c_[np.ones(len(y)), X - self.middle]
        self.k = getattr(model, "k", 1)
        self.y = indicator(y, self.k) if self.k > 1 else y[:, None]
        if self.linear:
            self.tol *= self.w @ (y - self.w @ y) ** 2
        self.l2, self.l1, self.lower, self.upper = (
            np.r_[
                np.full((1, self.k), first),
                np.zeros((X.shape[1], self.k)) + np.reshape(value, (-1, 1)),
            ]
            for first, value in zip((0, 0, -np.inf, np.inf), (l2, l1, *bounds), strict=True)
        )

    def theta(self, coef, intercept):
        coef = np.asarray(coef, float).reshape(-1, self.k)
        return np.r_[(np.asarray(intercept, float) + self.middle @ coef)[None], coef]

    def start(self):
        return np.zeros(self.l2.shape)

    def in_float32(self, theta):
        intercept = theta[0] - self.middle @ theta[1:]
        intercept -= intercept.mean() * (self.k > 1)
        return self.theta(theta[1:].astype(np.float32), intercept.astype(np.float32))

    def _log_p(self, z):
        """Classes come first, and a binary model has two."""
        z = np.moveaxis(z, -1, 0)
        z = np.concatenate([0 * z, z]) if self.k == 1 else np.ascontiguousarray(z)
        z = z - z.max(axis=0)
        return z - np.log(np.exp(z).sum(axis=0))

    def value(self, theta):
        z = self.A @ theta
        if self.linear:
            rows = (z - self.y)[..., 0] ** 2 / 2
        else:
            y = np.c_[1 - self.y, self.y] if self.k == 1 else self.y
            rows = -np.einsum("c...i,ic->...i", self._log_p(z), y)
        return rows @ self.w + (self.l2 * theta**2 / 2 + self.l1 * abs(theta)).sum(axis=(-2, -1))

    def _slopes_and_roots(self, theta):
        """Each row's Hessian in its logits is `root.T @ root`."""
        z = self.A @ theta
        if self.linear:
            return z - self.y, np.ones((len(z), 1, 1))
        p = np.exp(self._log_p(z)).T
        if self.k == 1:
            slopes = np.where(self.y > 0, -p[:, :1], p[:, 1:])
            return slopes, np.sqrt(p.prod(axis=1))[:, None, None]
        others = p @ (1 - np.eye(self.k))
        centring = np.where(np.eye(self.k) > 0, others[:, None], -p[:, None])
        return np.where(self.y > 0, -others, p), np.sqrt(p)[:, :, None] * centring

    def _gradient_and_root(self, theta):
        """Of all but the elastic net."""
        slopes, roots = self._slopes_and_roots(theta)
        root = np.sqrt(self.w)[:, None, None, None] * self.A[:, None, :, None] * roots[:, :, None]
        return self.A.T @ (self.w[:, None] * slopes), root.reshape(-1, theta.size)

    def _candidates(self, theta):
        gradient, root = self._gradient_and_root(theta)
        gradient = gradient + self.l2 * theta
        sign = np.where(theta != 0, np.sign(theta), -np.sign(gradient))
        gradient += self.l1 * sign
        low = np.where((self.l1 > 0) & (sign >= 0), np.maximum(self.lower, 0), self.lower)
        high = np.where((self.l1 > 0) & (sign <= 0), np.minimum(self.upper, 0), self.upper)
        held = ((theta <= low) & (gradient >= 0)) | ((theta >= high) & (gradient <= 0))
        # A QR decomposition keeps the directions that forming the Hessian would lose.
        root = np.r_[root, np.diag(np.sqrt(self.l2.ravel()))]
        root = np.linalg.qr(root, mode="r")
        for damping in (1e-13, 1e-6):
            free = ~held
            for _ in range(3):
                step = self._newton_step(root, gradient, free.ravel(), damping)
                room = np.where(step > 0, high - theta, low - theta) / np.where(
                    step == 0, np.nan, step
                )
                rates = np.r_[_RATES, np.nanmin(np.where(room > 0, room, 1), initial=1) * 1.000001]
                yield np.clip(theta + rates[:, None, None] * step, low, high)
                if not (room == 0).any():
                    break
                free = free & (room != 0)

    @staticmethod
    def _newton_step(root, gradient, free, damping):
        scale = 1 / (np.linalg.norm(root[:, free], axis=0) + 1e-100)
        _, singular, right = np.linalg.svd(root[:, free] * scale, full_matrices=False)
        along = right @ (scale * gradient.ravel()[free])
        # Along an exact combination of columns, a slope that is only rounding leads nowhere.
        along[(singular < 1e-13) & (abs(along) < 1e-12)] = 0
        step = np.zeros(gradient.size)
        step[free] = -scale * (right.T @ (along / (singular**2 + damping**2)))
        return step.reshape(gradient.shape)

    def descend(self, theta, most_steps=300):
        """The best point found from `theta`, and its value."""
        best, idle = self.value(theta), 0
        for _ in range(most_steps):
            before = best
            for points in list(self._candidates(theta)):
                # Far out along a combination that cancels, float64 itself loses the logits.
                usable = abs(points).max(axis=(1, 2)) < 1e15
                usable &= (abs(self.A).T @ self.w) @ abs(points).max(axis=2).T < 1e12
                values = np.where(usable, np.nan_to_num(self.value(points), nan=np.inf), np.inf)
                if values.min() < best:
                    theta, best = points[values.argmin()], values.min()
            idle = idle + 1 if before - best < 1e-8 * self.tol else 0
            if idle > 1 or best == before:
                break
        return theta, best

    def is_separated(self):
        """By a linear program, on rows that are scaled to one length."""
        if self.linear:
            return False
        y = np.c_[1 - self.y, self.y] if self.k == 1 else self.y
        if not y.any(axis=0).all():
            return True
        if not self.is_free()[1:].any():
            return False
        typical = [
            np.median(abs(column[column != 0])) if column.any() else 1 for column in self.A.T
        ]
        A = self.A / typical
        A /= np.linalg.norm(A, axis=1, keepdims=True)
        apart = y[:, None] - np.eye(y.shape[1])
        margins = (A[:, None, :, None] * apart[:, :, None]).reshape(len(A) * y.shape[1], -1)
        held = np.r_[self.held(), np.eye(len(typical))[~self.is_free()]]
        return has_gaining_direction(margins, np.kron(held / typical, np.eye(y.shape[1])))

    def is_free(self):
        return ((self.l2 == 0) & (self.l1 == 0) & np.isinf(self.lower) & np.isinf(self.upper))[:, 0]

    def held(self):
        """Combinations of the rows of `theta` that a further penalty keeps finite."""
        return np.zeros((0, len(self.l2)))


def has_gaining_direction(gains, held):
    """Whether some direction gains in some rows, loses in none, and leaves `held` at zero."""
    held = held / np.linalg.norm(held, axis=1, keepdims=True)
    zeros = np.zeros(len(gains)), np.zeros(len(held))
    best = linprog(-gains.sum(axis=0), -gains, zeros[0], held, zeros[1], bounds=(-1, 1))
    return best.status == 0 and -best.fun > 1e-3


def problems_of(model, X, y, params, **options):
    """Each with the fit's own `theta`. `OneVsAll` has one a class."""
    from fuzz.pieces import problem_of

    coef, intercept = np.asarray(params.coef), np.asarray(params.intercept)
    if not isinstance(model, jl.OneVsAll):
        problem = problem_of(model, X, y, **options)
        return [(problem, problem.theta(coef, intercept))]
    problems = [problem_of(jl.Binary(), X, y == c, **options) for c in range(model.k)]
    return [(p, p.theta(coef[:, c], intercept[c])) for c, p in enumerate(problems)]


@np.errstate(all="ignore")
def judge(result, model, X, y, **options):
    """ "solved", "false", "missed" (solvable, but not solved), "unsolvable" or "separated"."""
    problems = problems_of(model, X, y, result.params, **options)
    if not result.converged and result.gap <= min(p.tol for p, _ in problems) / 2:
        return "false"
    if result.converged:
        solved = np.isfinite(result.loss) and all(
            p.value(theta) - p.descend(theta)[1] <= p.tol for p, theta in problems
        )
        return "solved" if solved else "false"
    if any(problem.is_separated() for problem, _ in problems):
        return "separated"
    for problem, theta in problems:
        theta, least = problem.descend(
            min([theta, problem.start()], key=lambda t: np.nan_to_num(problem.value(t), nan=np.inf))
        )
        if not problem.value(problem.in_float32(theta)) - least <= problem.tol:
            return "unsolvable"
    return "missed"
