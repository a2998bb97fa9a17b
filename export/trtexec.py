"""Write a bundle's GPU backbones as ONNX files, and print the trtexec command that times each.

    python export/trtexec.py ckpt.edgevid DIR

It needs only the base install, so it runs on the device.
"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from edgevid import Error
from edgevid.bundle import Bundle


def main(
    path: Annotated[Path, typer.Argument(metavar="BUNDLE")],
    output_directory: Annotated[Path, typer.Argument(metavar="DIR")],
    batch: int = 1,
) -> None:
    with Bundle(path) as bundle:
        preprocess = bundle.spec.branch.preprocess
        shape = "x".join(map(str, (batch, len(preprocess.mean), *preprocess.size)))
        for variant in bundle.parts.variants:
            if variant.target == "cpu":
                continue
            (variant_directory := output_directory / variant.precision).mkdir(
                parents=True, exist_ok=True
            )
            (graph,) = variant.graphs
            onnx = bundle.unpack(graph, variant_directory).replace(
                variant_directory / "backbone.onnx"
            )
            command = ["trtexec", f"--onnx={onnx}", f"--shapes=frames:{shape}"]
            command += ["--stronglyTyped", "--useCudaGraph"]  # the graph's types set the precision
            print(shlex.join(command + ["--noTF32"] * (variant.precision == "fp32")))


if __name__ == "__main__":
    try:
        typer.run(main)
    except (Error, OSError) as error:
        raise SystemExit(str(error)) from None
