"""Write model_zoo.md, its chart and model-index.yml from the result files in benchmarks/results/."""

import argparse
import sys
from pathlib import Path

from zoo.pages import RESULTS, add_to_zoo, measure_costs, write_zoo

from avvp_zoo import AVVPError, open_dataset
from avvp_zoo.benchmark.summary import build_baseline_rows, read_summary, write_summary

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--baselines", nargs=2, metavar=("DATASET", "DIR"), help="first rescore its no-model rows"
    )
    parser.add_argument("--add", type=Path, metavar="SUMMARY", help="first record a benchmark's summary.json")
    parser.add_argument(
        "--costs", nargs="?", const="", metavar="COLLAGE_DIR",
        help="first measure the costs of the benchmarks' configs, and of the methods on Collage",
    )  # fmt: skip
    args = parser.parse_args()
    try:
        if args.baselines:
            rows = build_baseline_rows(open_dataset(*args.baselines))
            write_summary(RESULTS / f"{args.baselines[0]}_baselines.json", rows)
        if args.costs is not None:
            measure_costs(Path(args.costs) if args.costs else None)
        if args.add:
            add_to_zoo(read_summary(args.add))
        else:
            write_zoo()
    except AVVPError as error:
        sys.exit(str(error))
