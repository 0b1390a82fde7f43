"""`make simulate`: many seeds, or with one seed its trace."""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.seeds import run_seed, violation_of


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--jobs", type=int, help="by default, one for each core")
    parser.add_argument("--seed", type=int, help="run only this one, and print its trace")
    options = parser.parse_args()
    if options.seed is not None:
        violation = violation_of(options.seed)
        print(violation or "\n".join(run_seed(options.seed)))
        return bool(violation)
    seeds, failed = range(options.first, options.first + options.seeds), 0
    with ProcessPoolExecutor(options.jobs) as pool:
        for seed, violation in zip(seeds, pool.map(violation_of, seeds, chunksize=5), strict=True):
            if violation:
                failed += 1
                print(f"seed {seed}: {violation}\n", flush=True)
    print(f"{len(seeds) - failed} of {len(seeds)} seeds passed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
