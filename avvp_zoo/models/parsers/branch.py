"""The pipeline from features to probabilities."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from avvp_zoo.models.assembly import build_slot, ensure_list, get_named_slot_modules
from avvp_zoo.models.kernels import Dropout
from avvp_zoo.models.layers import to_modality_pair
from avvp_zoo.models.modalities import select_modalities
from avvp_zoo.models.slots import BRANCH_SLOTS
from avvp_zoo.models.text.projection import PromptProjection
from avvp_zoo.structures import Attended, Batch, DataSpec, Prediction, Streams


def _propagate_extras[Output: (Streams, Prediction)](source: Batch | Streams, output: Output) -> Output:
    """Add the extras of `source` to `output`, so that they propagate through a module that drops them."""
    return replace(output, extras={**source.extras, **output.extras}) if source.extras else output


def _detach(streams: Streams) -> Streams:
    """Detach the values for a pass without gradients. `FlopCounterMode` fails on their views otherwise."""
    return streams.replace(streams.values.detach())


def _reads_text(fusion: nn.Module) -> bool:
    return getattr(fusion, "needs_text", False)


class Branch(nn.Module):
    """encoder → fusion → attention → temporal → gate → head. An empty slot is skipped.

    Args:
        spec: The data's classes and inputs.
        width: d, the width of every module.
        slots: The config of each slot's modules.
        head_dropout: (audio, visual) dropout on the head's input.
    """

    encoder: Any
    fusion: Any
    attention: Any
    temporal: Any
    gate: Any
    head: Any

    def __init__(
        self, spec: DataSpec, width: int, slots: Mapping[str, Any], head_dropout: Sequence[float] = (0.0, 0.0)
    ) -> None:
        super().__init__()
        if not slots.get("temporal"):  # A gate then has nothing to merge.
            slots = {**slots, "gate": None}
        for slot in BRANCH_SLOTS:
            setattr(self, slot, build_slot(slot, slots.get(slot), spec, width))
            if slot == "fusion":
                self.text = (
                    PromptProjection(spec, width) if any(map(_reads_text, ensure_list(self.fusion))) else None
                )
        dropout_rates = select_modalities(to_modality_pair("head_dropout", head_dropout), spec.modalities)
        self.head_dropouts = (
            nn.ModuleList(Dropout(dropout_rate) for dropout_rate in dropout_rates)
            if any(dropout_rates)
            else None
        )

    def named_slot_modules(self) -> list[tuple[str, nn.Module]]:
        """Return (module path, module) pairs in execution order, with paths such as `temporal.1`."""
        return [
            named_module
            for slot in BRANCH_SLOTS
            for named_module in get_named_slot_modules(slot, getattr(self, slot))
        ]

    def get_slot_modules(self) -> list[nn.Module]:
        return [module for _, module in self.named_slot_modules()]

    def forward(
        self, batch: Batch, active: Tensor | None = None, with_unimodal: bool = False
    ) -> tuple[Prediction, Prediction | None]:
        """Return the prediction and, if `with_unimodal`, the one without cross-attention, with no gradient.

        Args:
            active: The (2, B, T, C) classes that the text source selected.
        """
        encoded = _propagate_extras(batch, self.encoder(batch))
        encoded = self._apply_fusion(encoded, active)
        attended = self._apply_attention(encoded, with_unimodal)
        prediction = self._predict(attended.streams, encoded)
        if attended.unimodal is None:
            return prediction, prediction if with_unimodal else None
        with torch.no_grad():
            return prediction, self._predict(_detach(attended.unimodal), None)

    def _apply_fusion(self, streams: Streams, active: Tensor | None) -> Streams:
        text = None if self.text is None else Streams(self.text(active), streams.mask)
        for fusion in ensure_list(self.fusion):
            streams = _propagate_extras(streams, fusion(streams, text if _reads_text(fusion) else None))
        return streams

    def _apply_attention(self, streams: Streams, with_unimodal: bool) -> Attended:
        unimodal = None
        for attention in ensure_list(self.attention):
            if unimodal is None:
                attended = attention(streams, with_unimodal)
                unimodal_output = attended.unimodal and _propagate_extras(streams, attended.unimodal)
            else:  # The cross-modal and unimodal features now differ, so each needs a separate pass.
                attended = attention(streams, False)
                unimodal_attended = attention(unimodal, True)
                unimodal_output = _propagate_extras(
                    unimodal, unimodal_attended.unimodal or unimodal_attended.streams
                )
            streams = _propagate_extras(streams, attended.streams)
            unimodal = unimodal_output and _propagate_extras(streams, unimodal_output)
        return Attended(streams, unimodal)

    def _predict(self, attended: Streams, encoded: Streams | None) -> Prediction:
        streams = attended
        for temporal in ensure_list(self.temporal):
            streams = _propagate_extras(streams, temporal(streams, self._classify_segments))
        for gate in ensure_list(self.gate):
            gated = _propagate_extras(streams, gate(attended, streams))
            streams = replace(gated, coarser=streams.coarser) if streams.coarser else gated
        features = streams.values
        if self.training and self.head_dropouts is not None:
            streams = streams.replace(
                torch.stack([dropout(x) for dropout, x in zip(self.head_dropouts, features)])
            )
        prediction = _propagate_extras(streams, self.head(streams, encoded))
        return replace(prediction, features=features, encoded=None if encoded is None else encoded.values)

    @torch.no_grad()
    def _classify_segments(self, streams: Streams) -> Tensor:
        return self.head(_detach(streams), None).segment_prob

    def get_entry_points(self, batch: Batch) -> dict[str, Any]:
        """Return the fields of a `Step` through which a loss calls this branch."""
        # Losses run outside autocast, and a second pass should have the precision of the first.
        device = "cpu" if batch.mask.is_meta else batch.mask.device.type
        autocast_context = torch.autocast(
            device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        )

        def from_attention(encoded: Streams) -> Prediction:
            with autocast_context:
                return self._predict(self._apply_attention(encoded, with_unimodal=False).streams, encoded)

        def run_branch(view: Batch, choose_text: Any) -> Prediction:
            with autocast_context:
                text = choose_text and choose_text(view)
                return self(view, text and text.active)[0]

        return {"head": self.apply_head_in_fp32, "from_attention": from_attention, "run_branch": run_branch}

    def apply_head_in_fp32(self, streams: Streams) -> Prediction:
        """Apply the head in fp32, for a loss that runs outside autocast on features that may be bf16."""
        extras = {name: x.float() if x.is_floating_point() else x for name, x in streams.extras.items()}
        coarser = tuple(scale.replace(scale.values.float()) for scale in streams.coarser)
        return self.head(Streams(streams.values.float(), streams.mask, extras, coarser), None)
