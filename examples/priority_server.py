"""An asyncio server that answers on an urgent stream while a batch job fills the device.

python examples/priority_server.py [--device DEVICE] [--requests N]

It listens on the loopback address, and is its own client. A request is a line with a seed for a
made-up image, and the answer a line with that image's strongest feature.
"""

from __future__ import annotations

import argparse
import asyncio
import statistics
import sys
import time

import numpy as np

import hal_core as hal

CHANNELS, SIZE = 32, 28


class Service:
    """One layer, whose weights both streams read. Readers never wait for readers."""

    def __init__(self, device: hal.Device) -> None:
        weights = np.random.default_rng(0).standard_normal((CHANNELS, 3, 3, CHANNELS), "float32")
        self.layer = hal.Conv(device.tensor(weights), padding=1, layout="NHWC", activation="relu")
        self.urgent = device.stream(priority="max")
        self.background = device.stream(priority="min")
        self.device = device
        self.batches = 0

    def features(self, images: hal.Tensor) -> hal.Tensor:
        return hal.avg_pool(self.layer(images), SIZE, layout="NHWC")

    async def answer(self, seed: int) -> int:
        image = np.random.default_rng(seed).standard_normal((1, SIZE, SIZE, CHANNELS), "float32")
        with self.urgent:  # The current stream belongs to this task alone.
            result = self.features(self.device.tensor(image))
            await self.urgent.record()
        return int(result.numpy().argmax())

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async for line in reader:
            valid = line.strip().isdigit() and len(line) < 20
            reply = await self.answer(int(line)) if valid else "error: send a whole number"
            writer.write(f"{reply}\n".encode())
            await writer.drain()
        writer.close()

    async def work_in_background(self) -> None:
        with self.background:
            images = self.device.zeros((64, SIZE, SIZE, CHANNELS))
            previous = self.background.record()
            while True:  # One batch is always queued behind the one that is running.
                self.features(images)
                latest = self.background.record()
                await previous
                await asyncio.sleep(0)  # An event that is already reached does not yield.
                previous, self.batches = latest, self.batches + 1


async def demonstrate(device: hal.Device, requests: int) -> None:
    service = Service(device)
    await service.answer(0)  # Plans the layer before anybody is waiting.
    background = asyncio.create_task(service.work_in_background())
    async with await asyncio.start_server(service.serve, "127.0.0.1", 0) as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        answers, delays = [], []
        for seed in range(requests):
            began = time.perf_counter()
            writer.write(f"{seed}\n".encode())
            answers.append(int(await reader.readline()))
            delays.append(time.perf_counter() - began)
        writer.write_eof()
        await reader.read()
        writer.close()
    background.cancel()
    print(f"answers: {answers}")
    median = statistics.median(delays) * 1e3
    print(f"{device}: median {median:.2f} ms a request, beside {service.batches} batches")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answer urgent requests beside a batch job.")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--requests", type=int, default=20)
    args = parser.parse_args()
    if args.requests < 1:
        parser.error("--requests must be at least 1")
    try:
        asyncio.run(demonstrate(hal.device(args.device), args.requests))
    except hal.HalError as error:
        sys.exit(f"priority_server: {error}")
