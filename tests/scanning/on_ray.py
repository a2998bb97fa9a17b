"""`edgevid` with these arguments, on two Ray nodes whose workers die once.

It must be the first process of namespaces of its own, so that Ray reaches nothing but loopback and
all of Ray ends with it.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

from edgevid.cli import main
from edgevid.scanning import cluster
from tests.scanning import dying

if __name__ == "__main__":
    assert os.getpid() == 1 and [name for _, name in socket.if_nameindex()] == ["lo"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    home = Path(os.environ["HOME"])
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")

    from ray.cluster_utils import Cluster

    node = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "object_store_memory": 80_000_000}
    nodes = Cluster(True, head_node_args=node | {"include_dashboard": False})
    nodes.add_node(**node)
    sys.argv += ["--ray", nodes.address]
    cluster._work_there = dying.work_there
    main()
