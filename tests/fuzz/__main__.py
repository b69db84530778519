"""Fit and judge a range of seeds, at three fits a seed on average.

Plain calls run under the modes "never" and "always". It fails on a false verdict, or if either mode
or `jit` solves under 99% of its solvable fits.
"""

import argparse
import multiprocessing
import sys
from collections import Counter, defaultdict
from functools import partial

from tqdm import tqdm

from fuzz.cases import FURTHER_SEEDS, STRUCTURED_SEEDS, WAYS, draw
from fuzz.ways import MODES, tally_seed

KINDS = ["solved", "missed", "false", "unsolvable", "separated"]
SEEDS = [
    *range(5000),
    *range(FURTHER_SEEDS, FURTHER_SEEDS + 1000),
    *range(STRUCTURED_SEEDS, STRUCTURED_SEEDS + 1000),
]


def programs_needed(seed):
    case = draw(seed)
    return case.x64, case.X.shape, str(case.model), case.strata is None, case.way, case.penalty


def share_solved(found):
    solvable = found["solved"] + found["missed"]
    return found["solved"] / solvable if solvable else 1.0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, metavar=("FIRST", "END"))
    parser.add_argument("--ways", nargs="+", default=WAYS, choices=sorted(set(WAYS)))
    parser.add_argument("--modes", nargs="+", default=MODES, choices=MODES)
    arguments = parser.parse_args()

    # In the order drawn, the cases would need more programs than the library keeps.
    every = range(*arguments.seeds) if arguments.seeds else SEEDS
    seeds = [seed for seed in every if draw(seed).way in arguments.ways]
    seeds.sort(key=programs_needed)
    by_way, by_mode = defaultdict(Counter), defaultdict(Counter)
    with multiprocessing.get_context("spawn").Pool() as pool:
        tallies = pool.imap_unordered(partial(tally_seed, arguments.modes), seeds, 16)
        for case, each in tqdm(tallies, total=len(seeds)):
            for mode, found in each.items():
                by_way[f"{mode}: {case.way}"] += found
                by_mode[mode] += found
                if found["false"] or found["missed"]:
                    tqdm.write(f"{mode}: {found['false']} false, {found['missed']} missed: {case}")

    print(f"{'':18}" + "".join(f"{kind:>12}" for kind in [*KINDS, "share"]))
    for label, found in [*sorted(by_way.items()), *sorted(by_mode.items())]:
        counts = "".join(f"{found[kind]:12}" for kind in KINDS)
        print(f"{label:18}{counts}{share_solved(found):12.2%}")
    sys.exit(any(found["false"] or share_solved(found) < 0.99 for found in by_mode.values()))


if __name__ == "__main__":
    main()
