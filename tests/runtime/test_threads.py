"""Many threads that use one device in every way at once."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import hal_core as hal


def test_eight_threads_capture_tune_allocate_and_wait_at_once(dev):
    on_gpu = dev.info.backend == "cuda"
    end, shared = time.monotonic() + (60 if on_gpu else 2), dev.stream()
    w = dev.tensor(np.full((16, 3, 3, 16), 1 / 16, "float16" if on_gpu else "float32"))
    layer = hal.Conv(w, layout="channels_last")

    def image(chance, side=8):
        value = chance.randrange(1, 9)
        return value, dev.tensor(np.full((1, side, side, 16), value, w.dtype))

    def capture(chance, stream):
        value, x = image(chance)
        with chance.choice([stream, shared, dev.default_stream]).capture() as graph:
            y = hal.add(layer(x), 1)
        for _ in range(3):
            graph.replay(stream=stream)
            assert (y.numpy() == 9 * value + 1).all()
            x.copy_from(np.full(x.shape, value := value + 1))

    def tune(chance, stream):
        value, x = image(chance, chance.randrange(3, 64 if on_gpu else 6))
        with hal.options(tune=True, direct_only=True):
            y = hal.conv(x, w, layout="channels_last", stream=stream)
        assert (y.numpy() == 9 * value).all()

    def allocate(chance, stream):
        y = hal.add(dev.zeros(chance.randrange(1, 1 << 18), stream=shared), 3, stream=stream)
        if dev.info.backend != "sim":
            y.__dlpack__()  # Its reuse needs a device-wide wait.
        assert (y.numpy() == 3).all()

    def synchronize(chance, stream):
        dev.synchronize()

    def empty_cache(chance, stream):
        dev.empty_cache()

    def work(seed):
        chance, done = random.Random(seed), Counter()
        actions = [capture, tune, allocate, synchronize, empty_cache]
        while time.monotonic() < end or len(done) < len(actions):
            action = chance.choices(actions, [8, 1, 4, 4, 2])[0]
            action(chance, dev.stream())
            done[action.__name__] += 1
        return done

    with ThreadPoolExecutor(8) as threads:
        print(sum(threads.map(work, range(8)), Counter()))
