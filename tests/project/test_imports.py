"""What importing the package loads."""

import subprocess
import sys

PROGRAM = """
import sys, jaxlogit as jl

def loaded(*names):
    return set(names) & set(sys.modules)

assert not loaded("optax", "sklearn", "matplotlib", "pandas", "polars", "tqdm", "scipy")
jl.polynomial_features([[1.0]], 1)
assert not loaded("pandas", "polars", "sklearn")
jl.plot.coefficient_path, jl.formula.infer, jl.sklearn.LogisticRegression
assert not hasattr(jl, "plots")
"""


def test_the_extras_are_loaded_on_first_use():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
