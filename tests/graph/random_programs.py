"""Programs drawn from a seed. They make the same choices with and without `hal.jit`."""

import numpy as np

import hal_core as hal

WIDTH = 6


class Program:
    """A function of an image (n, WIDTH, 4, 4), rows (n, length, WIDTH) and a vector."""

    def __init__(self, seed, device, length=24):
        self.seed, self.device, self.length = seed, device, length
        self.weights = {}

    def __call__(self, *arguments):
        self.random = np.random.default_rng(self.seed)
        self.values = list(arguments)
        for _ in range(self.length):
            x = self.pick()
            move = self.choose(MOVES)
            if (y := move(self, x)) is not None and y.ndim <= 5 and y.size < 4000:
                self.values.append(y)
        return self.values[-1], {"others": [self.pick() for _ in range(self.choose([0, 1, 3]))]}

    def choose(self, items):
        return items[int(self.random.random() * len(items))]

    def pick(self):
        """Mostly the newest value, so that chains form."""
        return self.values[-1] if self.random.random() < 0.6 else self.choose(self.values)

    def weight(self, *shape):
        key = shape, self.choose(range(3))
        if key not in self.weights:
            values = np.random.default_rng([key[1], *shape]).uniform(-0.5, 0.5, shape)
            self.weights[key] = values.astype("float32")
        return self.device.tensor(self.weights[key])

    def partner(self, x):
        """Return an operand that broadcasts to x."""
        fits = [y for y in self.values if broadcasts(y.shape, x.shape)]
        kind = self.choose(["value"] * 3 + ["number", "vector"])
        if kind == "vector" and x.ndim:
            axis = self.choose(range(x.ndim))
            return self.weight(x.shape[axis], *[1] * (x.ndim - axis - 1))
        return self.choose(fits) if kind == "value" and fits else self.choose([0.5, -1.0, 2])


def broadcasts(shape, target):
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(n in (1, m) for n, m in pairs)


def unary(p, x):
    return p.choose(
        [
            hal.tanh,
            hal.negative,
            hal.abs,
            hal.copy,
            lambda x: hal.copy(x, order="C"),
            lambda x: hal.activate(x, "relu"),
            lambda x: x * hal.activate(x, "sigmoid"),
            lambda x: x * (hal.erf(x * 0.5**0.5) + 1) / 2,
            lambda x: hal.clip(x, 0, 6),
            lambda x: hal.tanh(x) ** 2,
            lambda x: x.astype("float64").astype("float32"),
        ]
    )(x)


def binary(p, x):
    function = p.choose([hal.add, hal.add, hal.subtract, hal.multiply, hal.maximum])
    operands = x, p.partner(x)
    y = function(*operands[:: p.choose([1, -1])])
    return hal.tanh(y) if function is hal.multiply and p.choose([0, 1]) else y


def transposed(p, x):
    return x.transpose(p.random.permutation(x.ndim).tolist())


def reshaped(p, x):
    if not x.ndim:
        return x[None]
    axis, shape = p.choose(range(x.ndim)), x.shape
    if p.choose([0, 1]) and shape[axis] % 2 == 0:
        return x.reshape(*shape[:axis], 2, shape[axis] // 2, *shape[axis + 1 :])
    return x.reshape(*shape[:axis], int(np.prod(shape[axis : axis + 2])), *shape[axis + 2 :])


def sliced(p, x):
    parts = [slice(None), slice(None), slice(1, None), slice(None, None, 2), slice(None, None, -1)]
    return x[tuple(p.choose([*parts, -1] if size else parts) for size in x.shape)]


def stretched(p, x):
    return hal.broadcast_to(x[..., None], (*x.shape, 2))


def reduced(p, x):
    if x.ndim and x.size:
        function = p.choose([hal.sum, hal.mean, hal.max, hal.var])
        return hal.tanh(function(x, p.choose(range(x.ndim)), keepdims=p.choose([True, False])))


def joined(p, x):
    if x.ndim:
        axis = p.choose(range(x.ndim))

        def rest(y):
            return y.ndim, y.shape[:axis], y.shape[axis + 1 :]

        parts = [x, *(p.choose([y for y in p.values if rest(y) == rest(x)]) for _ in range(2))]
        p.values.append(hal.concat(parts[:2], axis))
        return hal.concat(parts, axis) if p.choose([0, 1]) else None


def rotated(p, x):
    if x.ndim and x.shape[axis := p.choose(range(x.ndim))] % 2 == 0:
        before, half = (slice(None),) * axis, x.shape[axis] // 2
        low, high = x[*before, :half], x[*before, half:]
        if p.choose([0, 1]):
            return hal.concat([hal.tanh(low), hal.tanh(high)], p.choose(range(x.ndim)))
        return hal.concat([-high, low], axis) * p.partner(x) + x


def product(p, x):
    if x.ndim:
        if p.choose([0, 1]):
            p.values.append(x @ p.weight(x.shape[-1], 4) + p.weight(4))
        return x @ p.weight(x.shape[-1], WIDTH)


def convolved(p, x):
    if 3 <= x.ndim <= 4 and x.size:
        if not p.choose(range(4)):
            return hal.max_pool(x, 2, stride=1, padding=1)
        return hal.conv(x, p.weight(WIDTH, x.shape[1], *[3] * (x.ndim - 2)) / 3, padding=1)


def normalised(p, x):
    if x.ndim and x.size:
        axis = p.choose(range(x.ndim))
        d = x - hal.mean(x, axis, keepdims=True) if p.choose([0, 1]) else x
        spread = hal.mean(d * d, p.choose([axis, axis, -1]), keepdims=True) + 0.1
        return d / hal.sqrt(spread) if p.choose([0, 1]) else hal.rsqrt(spread) * d


def attended(p, x):
    if x.ndim >= 2 and 0 < x.size < 600:
        scores = (x * 0.5) @ hal.tanh(x).mT
        if p.choose([0, 1]):
            scores = scores / 2 + p.partner(scores)
        if p.choose([0, 1]):
            scores = hal.where(p.weight(*scores.shape[-2:]) > -0.3, scores, -1e30)
        return hal.softmax(scores, p.choose([-1, -1, -2])) @ x


def taken(p, x):
    if x.ndim and x.size:
        return hal.take(x, p.device.tensor([0, -1, 0]), p.choose(range(x.ndim)))


def fresh(p, x):
    return p.choose([p.device.zeros, p.device.ones])(x.shape)


def written(p, x):
    if x.readonly:
        return
    target = p.choose([lambda p, x: x, sliced, sliced, transposed, reshaped])(p, x)
    kind = p.choose(["assign", "assign", "add", "out", "scatter"])
    if kind == "assign":
        target[...] = p.partner(target)
    elif kind == "add":
        target += p.partner(target)
    elif kind == "out":
        hal.tanh(target, out=target)
    elif target.ndim and target.size:
        target[[0]] = p.partner(target[:1])


MOVES = [
    *[unary, binary, binary, written] * 2,
    *(transposed, reshaped, sliced, stretched, reduced, joined, product, convolved),
    *(normalised, attended, taken, rotated, fresh, transposed, reshaped),
]
