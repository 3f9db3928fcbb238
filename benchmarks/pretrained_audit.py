"""`etude audit` on SmolLM2-135M-Instruct and the wide bank of word problems, with replies that give a reason first."""

import argparse
import json
from pathlib import Path

from pretrained_methods import one_agent, plain_errors

from etude.config.sources import flatten
from etude.jobs.frozen import audit_job

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the example's data files")
    design = {"rollout.problems": 12, "allocation.budget": 0.33, "allocation.prefix": 0}
    with plain_errors():
        task = flatten(one_agent(parser.parse_args().data, wide=True, explain=True))
        print(json.dumps(audit_job(None, task | design, practice=10, batches=8, replays=20_000), indent=1))
