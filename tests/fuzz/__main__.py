"""Fit and judge a range of seeds, at three fits a seed on average.

Fails on a false verdict, or if plain or traced calls solve under 99% of their solvable fits.
"""

import argparse
import multiprocessing
import sys
from collections import Counter, defaultdict

from tqdm import tqdm

from fuzz.cases import FURTHER_SEEDS, WAYS, draw
from fuzz.ways import tally_seed

KINDS = ["solved", "missed", "false", "unsolvable", "separated"]
SEEDS = [*range(6800), *range(FURTHER_SEEDS, FURTHER_SEEDS + 1000)]


def programs_needed(seed):
    case = draw(seed)
    return case.X.shape, str(case.model), case.strata is None, case.way, case.penalty


def share_solved(found):
    solvable = found["solved"] + found["missed"]
    return found["solved"] / solvable if solvable else 1.0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, metavar=("FIRST", "END"))
    parser.add_argument("--ways", nargs="+", default=WAYS, choices=sorted(set(WAYS)))
    arguments = parser.parse_args()

    # In the order drawn, the cases would need more programs than the library keeps.
    every = range(*arguments.seeds) if arguments.seeds else SEEDS
    seeds = [seed for seed in every if draw(seed).way in arguments.ways]
    seeds.sort(key=programs_needed)
    by_way = defaultdict(Counter)
    with multiprocessing.get_context("spawn").Pool() as pool:
        for case, found in tqdm(pool.imap_unordered(tally_seed, seeds, 16), total=len(seeds)):
            by_way[case.way] += found
            if found["false"] or found["missed"]:
                tqdm.write(f"{found['false']} false, {found['missed']} missed: {case}")

    total = sum(by_way.values(), Counter())
    plain = total - by_way.get("vmap", Counter())
    print(f"{'':10}" + "".join(f"{kind:>12}" for kind in [*KINDS, "share"]))
    for way, found in [*sorted(by_way.items()), ("plain", plain), ("all", total)]:
        counts = "".join(f"{found[kind]:12}" for kind in KINDS)
        print(f"{way:10}{counts}{share_solved(found):12.2%}")
    sys.exit(bool(total["false"]) or min(map(share_solved, [plain, by_way["vmap"]])) < 0.99)


if __name__ == "__main__":
    main()
