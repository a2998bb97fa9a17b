"""`edgevid export --engine`, as far as it goes without a GPU."""

import subprocess
import sys

from tests.support import assert_refused, run_cli_in_process

_WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from edgevid.cli import export, main
export.build_ahead = print
main()
"""


def test_a_bundle_goes_to_the_builder_without_torch(bundle):
    command = [
        sys.executable,
        "-c",
        _WITHOUT_TORCH,
        "export",
        bundle,
        "--engine",
        "--device",
        "jetson",
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stdout == f"{bundle} jetson\n"


def test_options_that_would_do_nothing_are_refused(bundle):
    assert_refused(
        run_cli_in_process("export", bundle, "--engine", "--window", 2), "already a bundle"
    )
    assert_refused(run_cli_in_process("export", bundle, "--device", "cuda"), "--engine", "--target")
