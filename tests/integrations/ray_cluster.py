"""Runs the scenarios on a Ray cluster of two nodes, and writes what it saw to FOLDER/seen.json.

Ray looks up outside addresses, so this starts nothing unless loopback is its only interface.
"""

import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

NOT_ISOLATED = 77
SET_INTERFACE_FLAGS, UP = 0x8914, 1


def isolate():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit(NOT_ISOLATED)
    with socket.socket() as control:
        fcntl.ioctl(control, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))


def scenarios(folder):
    import batch_inference as example
    import numpy as np
    import onnx
    import ray
    from ray.util.placement_group import placement_group, remove_placement_group
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    import hal_core as hal
    from hal_core.integrations import ray as hal_ray

    def where():
        return {
            "node": ray.get_runtime_context().get_node_id(),
            "devices": [device.info.uuid for device in hal_ray.worker_devices()],
            "leases": len(hal.leases()),
        }

    inputs = np.load(folder / "inputs.npy")
    fatal = inputs[8].copy()

    class Doomed(example.Predictor):
        def where(self):
            return {**where(), "model": self.model.device.info.uuid}

        def predict(self, batch):
            if np.array_equal(batch[0], fatal):
                with open(folder / "attempts", "a") as attempts:
                    first = attempts.tell() == 0
                    print(os.getpid(), file=attempts)
                if first:
                    os.kill(os.getpid(), signal.SIGKILL)
            return super().predict(batch)

    seen = {"resources": ray.cluster_resources()}
    seen["addresses"] = [node["NodeManagerAddress"] for node in ray.nodes()]
    pool = example.Predictors(onnx.load(folder / "model.onnx"), "SIM", Doomed)
    actors = pool.actors
    seen["actors"] = ray.get([actor.where.remote() for actor in actors])
    np.save(folder / "with_a_death.npy", pool.predict(inputs, 4))
    seen["actors_afterwards"] = ray.get([actor.where.remote() for actor in actors])
    for actor in actors:
        ray.kill(actor)

    task = ray.remote(num_cpus=0)(where)
    seen["no_device"] = ray.get(task.remote())
    seen["two_devices"] = ray.get(task.options(**hal_ray.device_options("SIM", 2)).remote())
    group = placement_group([{"SIM": 1}] * 2, strategy="STRICT_PACK")
    seen["bundles"] = [
        ray.get(
            task.options(
                resources={"SIM": 1},
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
            ).remote()
        )
        for bundle in range(2)
    ]
    remove_placement_group(group)
    try:
        hal_ray.worker_device()
    except hal.HalError as error:
        seen["in_the_driver"] = str(error)
    return seen


def main(folder):
    isolate()
    os.environ.update(HAL_SIM_DEVICES="4", HAL_SIM_VISIBLE_DEVICES="0,1")
    environment = {**os.environ, "HAL_SIM_VISIBLE_DEVICES": "2,3"}
    import batch_inference as example
    import ray

    example.connect(None)
    address = ray.get_runtime_context().gcs_address
    start = [sys.executable, "-m", "hal_core.integrations.ray", sys.executable, "-m"]
    start += ["ray.scripts.scripts", "start", f"--address={address}", "--block", "--num-cpus=0"]
    start += ["--node-ip-address=127.0.0.1", "--disable-usage-stats"]
    second = subprocess.Popen([*start, f"--object-store-memory={100 << 20}"], env=environment)
    try:
        while len(ray.nodes()) < 2 or ray.cluster_resources().get("SIM") != 4:
            assert second.poll() is None, "the second node did not start"
            time.sleep(0.2)
        seen = scenarios(folder)
        files = [folder / name for name in ("model.onnx", "inputs.npy", "outputs.npy")]
        command = [sys.executable, example.__file__, *files, "--address", address]
        seen["printed"] = subprocess.check_output([*command, "--batch-size=5"], text=True)
        (folder / "seen.json").write_text(json.dumps(seen))
    finally:
        second.kill()  # Its processes die with it. Asked politely, it would drain for 30 s.
        second.wait()
        ray.shutdown()


if __name__ == "__main__":
    isolate() if sys.argv[1] == "--probe" else main(Path(sys.argv[1]))
