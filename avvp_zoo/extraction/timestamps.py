"""Making a file's timestamps continuous where they restart or jump, as in concatenated recordings."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

_MAX_BACKWARD_SECONDS = 0.5
# A shorter gap in every stream is treated as signal loss, as in FFmpeg.
_MAX_GAP_SECONDS = 10


class TimestampNormalizer:
    """Offsets the timestamps of the packets after a discontinuity, so that recordings are consecutive.

    Args:
        allows_jumps: The format has no index, so a long gap in every stream is a discontinuity, not a pause.
    """

    def __init__(self, streams: Collection[Any], allows_jumps: bool) -> None:
        start_times = [
            stream.start_time * stream.time_base for stream in streams if stream.start_time is not None
        ]
        self.origin = float(min(start_times, default=0))
        self.end_times = defaultdict[int, float](lambda: self.origin)  # by stream, of the packets so far
        self.stream_indices = {stream.index for stream in streams}
        self._allows_jumps = allows_jumps
        self._offsets = [0.0]  # by recording
        self._recording_indices = Counter[int]()  # by stream, its current recording
        self._last_decode_times: dict[int, float] = {}  # by stream, before any offset

    @property
    def seconds(self) -> float:
        return max(self.end_times[index] for index in self.stream_indices) - self.origin

    def _is_discontinuity(self, index: int, times: list[float]) -> bool:
        if index not in self._last_decode_times:
            return False
        if min(times) < self._last_decode_times[index] - _MAX_BACKWARD_SECONDS:
            return True
        end_time = self.origin + self.seconds
        return (
            self._allows_jumps
            and max(times) + self._offsets[self._recording_indices[index]] > end_time + _MAX_GAP_SECONDS
        )

    def _shift_timestamps(self, packet: Any) -> None:
        index = packet.stream.index
        time_base = packet.time_base
        if packet.dts is not None:
            # Either can show a discontinuity first, since FFmpeg estimates the one that a packet lacks.
            times = [
                float(timestamp * time_base)
                for timestamp in (packet.dts, packet.pts)
                if timestamp is not None
            ]
            if self._is_discontinuity(index, times):
                self._recording_indices[index] += 1
                # The first stream to reach a recording determines its offset.
                if self._recording_indices[index] == len(self._offsets):
                    self._offsets.append(self.origin + self.seconds - times[-1])
            self._last_decode_times[index] = min(times)
        if shift := round(self._offsets[self._recording_indices[index]] / time_base):
            packet.pts = None if packet.pts is None else packet.pts + shift
            packet.dts = None if packet.dts is None else packet.dts + shift

    def normalize_packet(self, packet: Any) -> float:
        """Fix the packet's timestamps in place, and return its stream's end time before this packet."""
        index = packet.stream.index
        end_time = self.end_times[index]
        if not packet.size:
            return end_time
        if index in self.stream_indices:
            self._shift_timestamps(packet)
        if not packet.is_discard:
            timestamp = packet.dts if packet.pts is None else packet.pts
            start = end_time if timestamp is None else float(timestamp * packet.time_base)
            self.end_times[index] = max(end_time, start + float((packet.duration or 0) * packet.time_base))
        return end_time
