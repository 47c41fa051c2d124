"""A whole process for `processes.py`: it loads a network, runs it, and saves the result.

Arguments: LIBRARY NETWORK BATCH RUNS THREADS TUNE FOLDER. It prints the wall clock at its first
result, and its peak resident bytes.
"""

import sys
import time
from pathlib import Path

import models
import numpy as np


def load(library, network, images, threads, tune, folder):
    """Return a function that runs the network and returns an array."""
    if library == "onnxruntime":
        return models.onnxruntime_network(str(folder / "model.onnx"), images, threads)
    weights = np.load(folder / "weights.npz")  # reads each array when it is asked for
    if library == "torch":
        import torch

        torch.set_num_threads(threads)
        module = models.torch_network(network, weights, "cpu", "float32")
        return lambda: module(torch.from_numpy(images)).numpy()
    import hal_core as hal

    with hal.options(tune=tune):
        stream = hal.device("cpu").default_stream
        graph, output = models.hal_network(network, weights, images, stream, "float32")

    def run():
        graph.replay()
        return output.numpy()

    return run


def peak_resident_bytes():
    # Not getrusage, whose figure starts from that of the parent process.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def main(library, network, batch, runs, threads, tune, folder):
    images = models.random_images(int(batch))
    run = load(library, network, images, int(threads), tune == "True", Path(folder))
    result, first_result = run(), time.time()
    for _ in range(int(runs) - 1):
        run()
    np.save(Path(folder) / f"{library}.npy", result)
    print(first_result, peak_resident_bytes())


if __name__ == "__main__":
    main(*sys.argv[1:])
