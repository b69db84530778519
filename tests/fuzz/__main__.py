"""Fit and judge until there are enough fits. Fails on a false verdict, or under 99% solved."""

import argparse
import sys
from collections import Counter, defaultdict
from itertools import count

from fuzz.cases import WAYS, draw
from fuzz.ways import outcomes

KINDS = ["solved", "missed", "false", "unsolvable", "separated"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=20_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--ways", nargs="+", default=WAYS, choices=sorted(set(WAYS)))
    arguments = parser.parse_args()

    total, by_way = Counter(), defaultdict(Counter)
    cases = (case for case in map(draw, count(arguments.first_seed)) if case.way in arguments.ways)
    while total.total() < arguments.fits:
        case = next(cases)
        found = Counter(outcomes(case))
        total += found
        by_way[case.way] += found
        if found["false"] or found["missed"]:
            print(f"{found['false']} false, {found['missed']} missed: {case}", flush=True)

    print(f"{'':10}" + "".join(f"{kind:>12}" for kind in KINDS))
    for way, found in [*sorted(by_way.items()), ("all", total)]:
        print(f"{way:10}" + "".join(f"{found[kind]:12}" for kind in KINDS))
    share = total["solved"] / (total["solved"] + total["missed"])
    print(f"{share:.2%} of the solvable fits are solved.")
    sys.exit(bool(total["false"]) or share < 0.99)


if __name__ == "__main__":
    main()
