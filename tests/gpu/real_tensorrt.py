"""Scripts that need a real TensorRT, whose libraries cannot share a process with the simulator."""

import ctypes
import json
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path


def build(*paths):
    """Print the size of the plan that edgevid's own function makes of each graph of each bundle."""
    import tensorrt_rtx_bindings as trt

    from edgevid.bundle import Bundle
    from edgevid.runtime.cuda.plans import build_plan

    # TensorRT-RTX deprecates the timing cache, which TensorRT itself uses.
    warnings.filterwarnings("ignore", ".*[Tt]iming cache", DeprecationWarning)
    for path in map(Path, paths):
        with Bundle(path) as bundle:
            graphs = {"head": (bundle.parts.head, "fp32")}
            for variant in bundle.parts.variants:
                if variant.target != "cpu":
                    graphs[variant.precision] = variant.graphs[0], variant.precision
            sizes = {k: len(build_plan(trt, bundle, *v, (1, 8), "none")) for k, v in graphs.items()}
        print(json.dumps(sizes))


def names(folder, *wanted):
    """Print which of the dotted names are absent. Empty libraries stand in for TensorRT's own."""
    module = Path(folder, "tensorrt_bindings", "tensorrt.so")
    symbols = subprocess.check_output(["nm", "-Duj", module], text=True).split()
    needed = [s for s in symbols if re.search("Infer|Onnx|PluginRegistry|nv(uff|caffe)", s)]
    source = "".join(f"long {symbol}() {{ return 0; }}" for symbol in needed)
    linked = subprocess.check_output(["readelf", "-d", module], text=True)
    with tempfile.TemporaryDirectory() as scratch:
        for library in re.findall(r"\[(libnv[\w.]+)\]", linked):
            path = Path(scratch, library)
            command = ["gcc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{library}", "-o", path]
            subprocess.run(command, input=source, text=True, check=True)
            ctypes.CDLL(str(path))
    sys.path.insert(0, folder)
    import tensorrt_bindings as trt

    def exists(name):
        owner = trt
        for part in name.split("."):
            owner = getattr(owner, part, None)
        return owner is not None

    print(json.dumps([name for name in wanted if not exists(name)]))


if __name__ == "__main__":
    {"build": build, "names": names}[sys.argv[1]](*sys.argv[2:])
