"""The table of real models. Importing it loads no PyTorch, so a timed process does not pay."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

Feeds = dict[str, Any]


def normal(batch: int, *, name: str = "images", shape: tuple[int, ...] = (3, 224, 224)) -> Feeds:
    return {name: np.random.default_rng(1).standard_normal((batch, *shape), np.float32)}


def tokens(batch: int, length: int = 128, *, types: bool = False, words: int = 30000) -> Feeds:
    """Return sentences that end in a little padding, so that the mask matters."""
    ids = np.random.default_rng(length).integers(1, words, (batch, length))
    mask = np.arange(length) < length - length // 16 - np.arange(batch)[:, None] % 3
    feeds = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
    return {**feeds, "token_type_ids": np.zeros_like(ids)} if types else feeds


def phonemes(batch: int) -> Feeds:
    """Return Piper's inputs, with both of its noises at 0."""
    return {
        "input": np.random.default_rng(1).integers(1, 120, (batch, 48)),
        "input_lengths": np.full(batch, 48),
        "scales": np.float32([0, 1, 0]),
    }


def in_type(feeds: Feeds, dtype: str) -> Feeds:
    return {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in feeds.items()}


@dataclass(frozen=True)
class Model:
    """How to get one model, and what to feed it."""

    builder: str | None
    """`library.name`: a function of torchvision, or a class of transformers or `architectures`."""
    feeds: Callable[..., Feeds] = normal
    """Returns the inputs for a batch size."""
    config: Mapping[str, Any] = field(default_factory=dict)
    hub: str | None = None
    """Where Hugging Face has trained weights for the builder."""
    published: tuple[str, str] | None = None
    """The repository and path of an ONNX file that somebody else exported."""
    layers: int = 0
    """The number of transformer layers."""


def _sized(side: int, name: str = "images") -> Callable[..., Feeds]:
    return partial(normal, name=name, shape=(3, side, side))


MODELS = {
    "resnet50": Model("torchvision.resnet50"),
    "efficientnet_b0": Model("torchvision.efficientnet_b0"),
    "mobilenet_v3_small": Model("torchvision.mobilenet_v3_small"),
    "densenet121": Model("torchvision.densenet121"),
    "inception_v3": Model(
        "torchvision.inception_v3", _sized(299), {"aux_logits": False, "init_weights": False}
    ),
    "convnext_tiny": Model("torchvision.convnext_tiny"),
    "unet": Model("architectures.UNet", _sized(256)),
    "yolo": Model("architectures.Yolo", _sized(320)),
    "vit": Model(
        "transformers.ViTForImageClassification",
        _sized(224, "pixel_values"),
        {"num_labels": 1000},
        hub="google/vit-base-patch16-224",
        layers=12,
    ),
    "detr": Model(
        "transformers.DetrForObjectDetection",
        _sized(384, "pixel_values"),
        {"num_labels": 91, "backbone_config": {"model_type": "resnet", "out_features": ["stage4"]}},
        hub="facebook/detr-resnet-50",
        layers=12,
    ),
    "whisper_encoder": Model(
        "transformers.WhisperModel.encoder",
        partial(normal, name="input_features", shape=(80, 3000)),
        {"d_model": 384, "encoder_layers": 4, "encoder_attention_heads": 6, "decoder_layers": 0},
        hub="openai/whisper-tiny",
        layers=4,
    ),
    "bert": Model("transformers.BertModel", tokens, hub="google-bert/bert-base-uncased", layers=12),
    "minilm": Model(
        "transformers.BertModel",
        partial(tokens, types=True),
        {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6},
        hub="sentence-transformers/all-MiniLM-L6-v2",
        published=("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        layers=6,
    ),
    "distilgpt2": Model(
        "transformers.GPT2LMHeadModel",
        partial(tokens, length=32),
        {"n_layer": 6},
        hub="distilbert/distilgpt2",
        layers=6,
    ),
    "smollm2": Model(
        "transformers.LlamaForCausalLM",
        partial(tokens, length=32),
        {
            "vocab_size": 49152,
            "hidden_size": 576,
            "intermediate_size": 1536,
            "num_hidden_layers": 30,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "tie_word_embeddings": True,
        },
        hub="HuggingFaceTB/SmolLM2-135M-Instruct",
        layers=30,
    ),
    "piper": Model(
        None,
        phonemes,
        published=("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    ),
}
