"""BERT's encoder on hal's public API, from weights under the names that transformers gives them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import hal_core as hal


class Bert:
    """Turns token ids into a vector for each token."""

    def __init__(
        self, weights: Mapping[str, Any], config: Mapping[str, Any], device: hal.Device, dtype: str
    ) -> None:
        def tensor(name: str) -> hal.Tensor:
            return device.tensor(weights[name], dtype)

        def linear(*names: str, activation: str | None = None) -> hal.Linear:
            """Layers that read one input become one, which is faster."""
            w, bias = (
                hal.concat([tensor(f"{name}.{part}") for name in names])
                for part in ("weight", "bias")
            )
            return hal.Linear(w, bias, activation=activation)

        def norm(name: str) -> Callable[[hal.Tensor], hal.Tensor]:
            weight, bias = tensor(f"{name}.LayerNorm.weight"), tensor(f"{name}.LayerNorm.bias")
            return lambda x: hal.layer_norm(x, weight, bias, eps=config["layer_norm_eps"])

        self.heads = config["num_attention_heads"]
        self.words = tensor("embeddings.word_embeddings.weight")
        first_segment = tensor("embeddings.token_type_embeddings.weight")[0]
        self.positions = tensor("embeddings.position_embeddings.weight") + first_segment
        self.first_norm = norm("embeddings")
        self.layers = [
            (
                linear(*(f"{at}.attention.self.{part}" for part in ("query", "key", "value"))),
                linear(f"{at}.attention.output.dense"),
                norm(f"{at}.attention.output"),
                linear(f"{at}.intermediate.dense", activation=config["hidden_act"]),
                linear(f"{at}.output.dense"),
                norm(f"{at}.output"),
            )
            for at in (f"encoder.layer.{n}" for n in range(config["num_hidden_layers"]))
        ]

    def __call__(self, ids: hal.Tensor, present: hal.Tensor) -> hal.Tensor:
        """`ids` are (sentences, tokens), and `present` is False for those that only pad."""
        count, length = ids.shape
        x = self.first_norm(self.words[ids] + self.positions[:length])
        for project, merge, attention_norm, widen, narrow, output_norm in self.layers:
            q, k, v = project(x).reshape(count, length, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
            attended = hal.attention(q, k, v, present[:, None, None, :])
            x = attention_norm(merge(attended.transpose(0, 2, 1, 3).reshape(x.shape), x))
            x = output_norm(narrow(widen(x), x))
        return x

    def embed(self, ids: hal.Tensor, present: hal.Tensor) -> hal.Tensor:
        """Return each sentence's mean vector, with length 1."""
        total = hal.where(present[..., None], self(ids, present), 0).sum(1, dtype="float32")
        return total / hal.sqrt(hal.square(total).sum(1, keepdims=True))
