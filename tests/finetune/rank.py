"""`python -m edgevid` with a shorter frozen fit, which counts the clips that it computes."""

import os
import sys

from edgevid.cli import main
from edgevid.training import features, study

STEPS = 30

if __name__ == "__main__":
    compute, clips = features.Features._compute, []
    features.Features._compute = lambda self, clip: clips.append(clip) or compute(self, clip)
    study._STEPS = STEPS
    try:
        main()
    finally:
        sys.stderr.write(f"rank {os.environ['RANK']} computed {len(clips)}\n")
