"""Ray Data and Ray Serve, on the emulator, in a network that has nothing but loopback.

Serve's replicas listen on every address that there is, and no setting changes that.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from cudaep.kernels import cache
from tests.clients import lacking, require

OWN_NETWORK = "unshare", "--net", "--map-root-user"
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",  # or it queries a Prometheus server
    # On every system, this keeps Ray on loopback, and from learning its address by the route to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
WITH_LOOPBACK_UP = """
import fcntl, socket, struct, sys, pytest
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
sys.exit(pytest.main(sys.argv[1:]))
"""


def test_ray_data_and_ray_serve():
    require("ray")
    if subprocess.run([*OWN_NETWORK, "true"], capture_output=True).returncode:
        lacking("this user may not make a network namespace")
    # Ray's sockets lie in this folder, and their paths must be short.
    with tempfile.TemporaryDirectory() as home:
        # Without this file Ray asks the clouds' metadata servers where it runs, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        ours = {"CUDAEP_DEVICE": "emulator", "CUDAEP_CACHE_DIR": str(cache.folder().parent), "HOME": home}
        tests = Path(__file__).with_name("on_a_cluster.py")
        command = [*OWN_NETWORK, sys.executable, "-c", WITH_LOOPBACK_UP, tests, "-q", "--disable-warnings"]
        done = subprocess.run(command, env=os.environ | QUIET | ours, stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0 and "3 passed" in done.stdout, done.stdout
