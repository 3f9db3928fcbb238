"""Whether evolving programs beats sampling them independently, at an equal number of candidates.

    python benchmarks/search_modes.py grid-medium runs/modes [--candidates 12] [--seeds 0,1,2,3,4] [key=value ...]

Each figure is a search's winner on fresh seeds. The searches stay in the folder, so a stopped comparison goes on.
"""

import argparse
from pathlib import Path

from etude.config.sources import parse_overrides, read_settings
from etude.discovery.folder import SearchFolder
from etude.discovery.job import discover_job
from etude.discovery.rates import rate_interval
from etude.runs.comparison import estimate
from etude.runs.tables import text_table

MODES = ("joint", "independent")


def search(mode: str, seed: int, args: argparse.Namespace) -> dict[str, float]:
    out = args.out / f"{mode}-{seed}"
    fixed = {"search.mode": mode, "search.iterations": args.candidates, "search.target": None, "seed": seed}
    result = discover_job(read_settings(args.recipe) | parse_overrides(args.settings) | fixed | {"out": str(out)})
    first = SearchFolder(out).history()[0]
    return {"success": result["success"], "first": first.success or 0.0, "winner": result["winner"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("out", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--candidates", type=int, default=12)
    parser.add_argument("--seeds", default="0,1,2,3,4")
    args = parser.parse_intermixed_args()
    searches = [{mode: search(mode, int(seed), args) for mode in MODES} for seed in args.seeds.split(",")]
    episodes, rows = read_settings(args.recipe).get("search.episodes", 256), []
    for mode in MODES:
        rates = [pair[mode]["success"] for pair in searches]
        low, high = rate_interval(rates, episodes)
        rows.append(
            {
                "Mode": mode,
                "First tries, %": ", ".join(f"{100 * pair[mode]['first']:.0f}" for pair in searches),
                "Winners' numbers": ", ".join(str(pair[mode]["winner"]) for pair in searches),
                "Their success, %": ", ".join(f"{100 * rate:.1f}" for rate in rates),
                "Mean": f"{100 * sum(rates) / len(rates):.1f} ({100 * low:.1f} to {100 * high:.1f})",
            }
        )
    print(text_table(rows))
    lead = estimate([pair["joint"]["success"] - pair["independent"]["success"] for pair in searches])
    print(f"Joint leads by {100 * lead['mean']:+.1f} ± {100 * (lead['margin'] or 0):.1f} points, paired by seed.")


if __name__ == "__main__":
    main()
