"""Runs a case as a user would, which covers what the core composes from a plugin's entries."""

from __future__ import annotations

from typing import Any

import hal_core as hal
from hal_core.ops.named import function_of
from hal_core.ops.operands import number_operand
from hal_core.testing.conformance.cases import Case
from hal_core.testing.conformance.direct import check_memory
from hal_core.testing.conformance.operands import Number
from hal_core.testing.conformance.subject import Subject


class PublicTrial:
    """A case as tensors, which are views into guarded allocations."""

    def __init__(self, subject: Subject, case: Case) -> None:
        self.device = subject.device
        self.patience = subject.patience
        self.case = case
        # An input whose memory is also the output's goes by the output's name.
        names = {name: name for name in case.operands} | {case.in_place: next(iter(case.outputs))}
        self.images: dict[str, Any] = {}
        for slot, (name, one) in enumerate(case.operands.items()):
            if one and not isinstance(one, Number) and names[name] not in self.images:
                self.images[names[name]] = one.image(slot)
        self.flats = {name: self.device.tensor(image) for name, image in self.images.items()}
        tensors: list[Any] = [
            number_operand(x.scalar, x.dtype, n)
            if isinstance(x, Number)
            else x and x.view(self.flats[names[n]])
            for n, x in case.operands.items()
        ]
        inputs = case.definition.inputs
        outs = tuple(tensors[len(inputs) :])
        self.function = function_of(case.definition)
        self.keywords = {name: x for name, x in zip(inputs, tensors, strict=False) if name}
        self.keywords |= case.parameters(outs[0].shape) | {"out": outs if outs[1:] else outs[0]}
        if case.layer:
            self.function, self.keywords = case.layer(**self.keywords)

    def plan(self) -> Any:
        """Return what the core would choose, and from what."""
        with self._options(None):
            return hal.plan(self.function, **self.keywords)

    def verify(self, entry: str | None, *, reduced_precision: bool) -> None:
        """Fail unless the call is right with this entry, or with the core's choice."""
        for name, flat in self.flats.items():
            flat.copy_from(self.images[name])
        with self._options(entry):
            self.function(**self.keywords)
        self.device.default_stream.synchronize(self.patience)
        after = {name: flat.numpy() for name, flat in self.flats.items()}
        check_memory(self.case, self.images, after, reduced_precision)

    def _options(self, entry: str | None) -> Any:
        options = self.case.options
        return hal.options(
            allow_tf32=options.allow_tf32,
            direct_only=options.direct_only,
            host_fallback=True,
            entry=entry,
        )
