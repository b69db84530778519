"""Fit and judge until there are enough fits.

Fails on a false verdict, or if plain calls solve under 99% of their solvable fits.
"""

import argparse
import multiprocessing
import sys
from collections import Counter, defaultdict
from itertools import count, islice

from fuzz.cases import WAYS, draw
from fuzz.ways import outcomes

KINDS = ["solved", "missed", "false", "unsolvable", "separated"]


def judged(cases):
    """On every core, a batch at a time, because a pool would draw an endless supply at once."""
    with multiprocessing.get_context("spawn").Pool() as pool:
        while batch := list(islice(cases, 500)):
            yield from zip(batch, pool.imap(outcomes, batch), strict=True)


def share_solved(found):
    solvable = found["solved"] + found["missed"]
    return found["solved"] / solvable if solvable else 1.0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=20_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--ways", nargs="+", default=WAYS, choices=sorted(set(WAYS)))
    arguments = parser.parse_args()

    total, by_way = Counter(), defaultdict(Counter)
    cases = (case for case in map(draw, count(arguments.first_seed)) if case.way in arguments.ways)
    for case, kinds in judged(cases):
        found = Counter(kinds)
        total += found
        by_way[case.way] += found
        if found["false"] or found["missed"]:
            news = f"{found['false']} false, {found['missed']} missed: {case}"
            print(f"after {total.total()} fits, {news}", flush=True)
        if total.total() >= arguments.fits:
            break

    plain = total - by_way.get("vmap", Counter())
    print(f"{'':10}" + "".join(f"{kind:>12}" for kind in [*KINDS, "share"]))
    for way, found in [*sorted(by_way.items()), ("plain", plain), ("all", total)]:
        counts = "".join(f"{found[kind]:12}" for kind in KINDS)
        print(f"{way:10}{counts}{share_solved(found):12.2%}")
    sys.exit(bool(total["false"]) or share_solved(plain) < 0.99)


if __name__ == "__main__":
    main()
