"""Made-up Jetsons. Run as a module, this is edgevid on the one whose tree $BOARD names."""

import atexit
import functools
import os
import sys
from pathlib import Path

import pytest

_INA = "sys/bus/i2c/drivers/ina3221/1-0040/hwmon/hwmon1"
ORIN_NANO = {
    "proc/device-tree/compatible": "nvidia,p3768-0000+p3767-0005\0nvidia,tegra234\0",
    "sys/firmware/devicetree/base/model": "NVIDIA Orin Nano Developer Kit\0",
    "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 38968081, BOARD: generic\n",
    "var/lib/dpkg/status": "Package: nvidia-jetpack-dev\nVersion: 1.0\n\n"
    "Package: nvidia-jetpack\nStatus: install ok installed\nVersion: 6.2+b77\n",
    "var/lib/nvpmodel/status": "pmode:0002",
    "proc/meminfo": "MemTotal:  7800000 kB\nMemFree:  1000 kB\nMemAvailable:  4800000 kB\n",
    "sys/class/devfreq/17000000.gpu/device/load": "634\n",
    "sys/class/devfreq/15340000.vic/device/load": "1000\n",
    "sys/class/thermal/thermal_zone0/type": "cpu-thermal\n",
    "sys/class/thermal/thermal_zone0/temp": "60000\n",
    "sys/class/thermal/thermal_zone1/type": "gpu-thermal\n",
    "sys/class/thermal/thermal_zone1/temp": "53343\n",
    "sys/class/thermal/thermal_zone2/type": "cv0-thermal\n",
    f"{_INA}/in1_label": "VDD_IN\n",
    f"{_INA}/in1_input": "5000\n",
    f"{_INA}/curr1_input": "2400\n",
    f"{_INA}/in2_label": "VDD_CPU_GPU_CV\n",
    f"{_INA}/in2_input": "5000\n",
    f"{_INA}/curr2_input": "900\n",
    f"{_INA}/in7_label": "sum of shunt voltages\n",
}
# In a container: no device tree, and no sensor in sysfs.
THOR = {"etc/nv_tegra_release": "# R38 (release), REVISION: 2.1, GCID: 1\n"}


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def become(root):
    from edgevid.bench import frame_generators
    from edgevid.runtime import jetson
    from tests.gpu.simulator import Driver
    from tests.gpu.standins import skip_tile_tuning, tensorrt_module

    jetson.ROOT = Path(root)
    # A 720p frame takes the interpreter a minute.
    frame_generators.draw_scene = functools.partial(frame_generators.draw_scene, height=5, width=6)
    driver = Driver().install()
    driver.integrated, driver.name = True, b"Orin"
    driver.interprets = not os.environ.get("ONLY_RECORD")
    skip_tile_tuning(pytest.MonkeyPatch(), driver)
    sys.modules["tensorrt"] = tensorrt_module(driver)


if __name__ in ("__main__", "__mp_main__"):  # `bench` starts a child, which must be there too
    become(os.environ["BOARD"])
if __name__ == "__main__":
    from edgevid.cli import main

    heavy = {"torch", "triton", "cv2"}
    atexit.register(lambda: print("imported:", sorted(heavy & set(sys.modules)), file=sys.stderr))
    main()
