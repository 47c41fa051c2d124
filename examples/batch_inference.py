"""Run an ONNX model over many inputs, with a Ray actor on each device of a cluster.

python examples/batch_inference.py model.onnx inputs.npy outputs.npy --address HOST:PORT
"""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hal_core as hal

try:
    import onnx
    import ray
    from ray._private import ray_constants
    from ray.util import ActorPool

    from hal_core.integrations import onnx as hal_onnx, ray as hal_ray
except ImportError as missing:
    sys.exit(f"batch_inference: {missing}. In the checkout, run: pip install '.[onnx,ray]'")

RETRIES = 3


class Predictor:
    """The model, on the device that Ray gave this actor."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = hal_onnx.prepare(model, hal_ray.worker_device())

    def predict(self, batch: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self.model.run([batch])[0])


class Predictors:
    """An actor on each device. Ray restarts one that dies, and repeats the call that it was in."""

    def __init__(self, model: onnx.ModelProto, resource: str, predictor: type = Predictor) -> None:
        if resource == "CPU":  # One a node, since hal uses all of its cores.
            nodes = ray.nodes()  # type: ignore[no-untyped-call]
            count = sum(node["Alive"] and "CPU" in node["Resources"] for node in nodes)
            needs: dict[str, Any] = {"num_cpus": 1, "scheduling_strategy": "SPREAD"}
        else:
            count = int(ray.cluster_resources().get(resource, 0))
            needs = {"num_cpus": 0, **hal_ray.device_options(resource)}
        if not count:
            raise hal.DeviceNotFoundError(f"The cluster has no {resource}. Choose with --resource.")
        needs |= {"max_restarts": RETRIES, "max_task_retries": RETRIES}
        actor: Any = ray.remote(**needs)(predictor)
        self._model = ray.put(model)  # Held, or a restarted actor would find it gone.
        self.actors = [actor.remote(self._model) for _ in range(count)]

    def predict(self, inputs: NDArray[Any], batch_size: int) -> NDArray[Any]:
        """Give each batch to whichever actor is free. The results keep the inputs' order."""

        def submit(actor: Any, start: int) -> Any:
            return actor.predict.remote(np.asarray(inputs[start : start + batch_size]))

        starts = list(range(0, len(inputs), batch_size))
        return np.concatenate(list(ActorPool(self.actors).map(submit, starts)))


def connect(address: str | None) -> None:
    """Join a cluster, or start one that only this machine can reach."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address is not None:
        ray.init(address)
        return
    # Otherwise Ray swaps 127.0.0.1 for an outside address, on Linux too, despite the name.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    resources = hal_ray.node_resources()
    ray.init("local", resources=resources, include_dashboard=False, _node_ip_address="127.0.0.1")


def best_resource() -> str:
    """Return the first accelerator that the cluster has, of GPUs and this machine's kinds."""
    available = ray.cluster_resources()
    return next((name for name in ("GPU", *hal_ray.node_resources()) if name in available), "CPU")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Run an ONNX model over many inputs on Ray.")
    parser.add_argument("model", help="an ONNX file with one input")
    parser.add_argument("inputs", help="a .npy file whose first axis counts the inputs")
    parser.add_argument("outputs", help="the .npy file to write")
    parser.add_argument("--address", help="a Ray cluster (default: start one on this machine)")
    parser.add_argument("--resource", help="such as GPU, MLU or CPU (default: the best there is)")
    parser.add_argument("--batch-size", type=int, default=32)
    args = parser.parse_args(argv)
    try:
        inputs = np.load(args.inputs, mmap_mode="r")
        if args.batch_size < 1 or not np.ndim(inputs) or not len(inputs):
            raise ValueError("it takes at least one input, and a batch size of 1 or more")
        # A model or inputs that cannot run would otherwise fail in every actor.
        hal_onnx.prepare(args.model, "cpu").run([inputs[:1]])
        connect(args.address)
        resource = args.resource or best_resource()
        pool = Predictors(onnx.load(args.model), resource)
        np.save(args.outputs, pool.predict(inputs, args.batch_size))
    except (OSError, ValueError, EOFError, hal.HalError) as error:
        print(f"batch_inference: {error}", file=sys.stderr)
        return 2
    finally:
        ray.shutdown()
    print(f"{len(inputs)} inputs on {len(pool.actors)} x {resource}, written to {args.outputs}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
