"""The built-in values of the `uplink` setting."""

import numpy as np

from flwr_faaa.aggregation.angles import TWO_PI, wrap_angle
from flwr_faaa.channel.base import AngleCodec, EncodedAngles

_MAX_SCALED_PHASE = np.pi / 2  # noise must exceed π/2 before a delta wraps
_MAX_GAIN = 1e6


class PhaseCodec:
    """Each angle is its own phase, as in the paper, and so arrives wrapped."""

    def encode_angles(
        self, angles: np.ndarray, base: np.ndarray, periods: np.ndarray
    ) -> EncodedAngles:
        scale = TWO_PI / periods
        return EncodedAngles(wrap_angle(angles * scale), lambda phases: phases / scale)


class ScaledDeltaCodec:
    """Each phase is the angle's delta times one gain, which is sent classically."""

    def encode_angles(
        self, angles: np.ndarray, base: np.ndarray, periods: np.ndarray
    ) -> EncodedAngles:
        scale = TWO_PI / periods
        deltas = wrap_angle((angles - base) * scale)
        max_delta = float(np.abs(deltas).max(initial=_MAX_SCALED_PHASE / _MAX_GAIN))
        gain = max(1.0, _MAX_SCALED_PHASE / max_delta)
        return EncodedAngles(gain * deltas, lambda phases: base + phases / gain / scale, gain)


CODECS: dict[str, AngleCodec] = {"phase": PhaseCodec(), "scaled": ScaledDeltaCodec()}
