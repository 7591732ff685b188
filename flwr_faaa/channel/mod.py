"""The link as a Flower mod, for this package's client and for any other."""

import os
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Context, Error, Message, MessageType, MetricRecord, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from flwr_faaa.aggregation.angles import TWO_PI, wrap_angle
from flwr_faaa.aggregation.arrays import Arrays, flatten_arrays, unflatten_arrays
from flwr_faaa.aggregation.periods import Periods, is_auto, resolve_periods, select_angle_arrays
from flwr_faaa.aggregation.updates import NOISE_VARIANCE
from flwr_faaa.channel.base import AngleCodec, Link, LinkUnavailableError
from flwr_faaa.channel.codecs import CODECS
from flwr_faaa.channel.options import LinkOptions
from flwr_faaa.channel.topology import LinkObjects, load_topology
from flwr_faaa.channel.transmission import CLASSICAL_TELEMETRY, LINK_SECONDS
from flwr_faaa.config.plugins import check_interface
from flwr_faaa.errors import InputError
from flwr_faaa.flower import records
from flwr_faaa.flower.call_stack import iter_calling_classes
from flwr_faaa.flower.internals import ErrorCode

_RANDOM_STREAM = 7  # separates the link's random numbers from others drawn from the same seed


class Uplink:
    """A client mod that sends the trained angles over a noisy link, and adds the telemetry.

    `ClientApp(mods=[Uplink("metro")])` wraps a Message-API client or a `NumPyClient`. A node's
    `partition-id` selects its link.

    Args:
        links: A preset, a file or a plugin's name; or a `Link`, a list of them or a `Topology`.
        periods: As for `FAAA`, for the arrays that the client returns. By default, the one float
            array that training changes holds 2π angles.
        seed: With the client and the round, it fixes the noise. None draws new noise each time.
        **options: `uplink` (a name or an `AngleCodec`), `copies_scale`, `teleportation` and
            `links_options`, like the settings.
    """

    def __init__(
        self,
        links: str | os.PathLike[str] | LinkObjects = "metro",
        *,
        periods: Periods = "auto",
        seed: int | None = None,
        **options: Any,
    ) -> None:
        self._is_codec_given = "uplink" in options
        codec = None if isinstance(options.get("uplink", ""), str) else options.pop("uplink")
        if isinstance(links, str | os.PathLike):
            self.options = LinkOptions.parse(options | {"links": os.fspath(links)})
            self.topology = load_topology(self.options)
        else:
            self.options = LinkOptions.parse(options)
            self.topology = load_topology(self.options, links)
        if codec is not None:
            check_interface(codec, AngleCodec, "uplink=")
        self.codec: AngleCodec = codec or CODECS[self.options.uplink]
        self.periods, self.seed = periods, seed

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        if _is_training(message) and "LocalDpMod" in iter_calling_classes():
            raise InputError(
                "LocalDpMod must act before the link, or the link would carry unprotected angles "
                "and wrapped ones would be clipped incorrectly: use mods=[Uplink(...), dp_mod]."
            )
        return self.transmit_reply(message, context, call_next)

    def transmit_reply(
        self, message: Message, context: Context, call_next: ClientAppCallable
    ) -> Message:
        """The mod, without the check that no `LocalDpMod` encloses it."""
        if not _is_training(message):
            return call_next(message, context)
        start = records.to_arrays(records.get_single_array_record(message.content)[1])
        server_round = _get_server_round(message, context)
        reply = call_next(message, context)
        if reply.has_error():
            return reply

        key, record = records.get_single_array_record(reply.content)
        if key == records.FITTED_ARRAYS:
            trained = records.name_by_position([a.data for a in record.values()], list(start))
        else:
            trained = records.to_arrays(record)
        client = int(context.node_config.get("partition-id", context.node_id))
        try:
            received, telemetry = self.send(trained, start, client, server_round)
        except LinkUnavailableError as error:
            return Message(Error(ErrorCode.UNKNOWN, str(error)), reply_to=message)
        if received is not trained:
            reply.content[key] = records.to_record(
                dict(zip(record, received.values(), strict=True))
            )
        _get_metric_record(reply.content).update(telemetry)
        return reply

    def send(
        self, trained: Arrays, start: Arrays, client: int, server_round: int
    ) -> tuple[Arrays, dict[str, float]]:
        """Transmit one update, without Flower.

        Args:
            trained: The client's arrays, by name.
            start: The global model that training started from.
            client: The client's index, from 0.
            server_round: The round, from 1.

        Returns:
            The arrays as they reach the server, and the telemetry.

        Raises:
            LinkUnavailableError: If the link is down in this round.
        """
        link = self.topology.get_link(client, server_round)
        if link is None:
            return trained, dict(CLASSICAL_TELEMETRY)

        periods = resolve_periods(self._select_periods(trained, start), trained)
        arrays = {name: a for name, a in trained.items() if np.isfinite(periods[name]).any()}
        flat_periods = flatten_arrays({name: periods[name] for name in arrays})
        codec, base_arrays = self._select_codec(arrays, start)
        values, base = flatten_arrays(arrays), flatten_arrays(base_arrays)
        is_angle = np.isfinite(flat_periods)
        seed = np.random.SeedSequence(self.seed, spawn_key=(_RANDOM_STREAM, client, server_round))
        values[is_angle], telemetry = self._transmit_angles(
            link, codec, values[is_angle], base[is_angle], flat_periods[is_angle], seed
        )
        return trained | unflatten_arrays(values, arrays), telemetry

    def _select_periods(self, trained: Arrays, start: Arrays) -> Periods:
        if not is_auto(self.periods):
            return self.periods
        names = [name for name, array in trained.items() if array.dtype.kind == "f"]
        if len(names) > 1:
            names = [n for n in names if n not in start or not _is_unchanged(start[n], trained[n])]
        names = select_angle_arrays(names)
        return [TWO_PI if name in names else None for name in trained]

    def _select_codec(self, arrays: Arrays, start: Arrays) -> tuple[AngleCodec, Arrays]:
        """The codec and its base. Without a base, the default codec sends the angles themselves."""
        base = {n: start[n] for n, a in arrays.items() if n in start and start[n].shape == a.shape}
        codec = self.codec if len(base) == len(arrays) else CODECS["phase"]
        if codec is not self.codec and self._is_codec_given:
            raise InputError(
                "Every uplink but 'phase' sends deltas, so the client must return its angles with "
                "the same names and shapes that it received."
            )
        return codec, {name: base.get(name, array) for name, array in arrays.items()}

    def _transmit_angles(
        self,
        link: Link,
        codec: AngleCodec,
        angles: np.ndarray,
        base: np.ndarray,
        periods: np.ndarray,
        seed: np.random.SeedSequence,
    ) -> tuple[np.ndarray, dict[str, float]]:
        is_finite, base = np.isfinite(angles), np.where(np.isfinite(base), base, 0.0)
        finite_angles = np.where(is_finite, angles, base)
        encoded = codec.encode_angles(finite_angles, base, periods)
        transmission = link.transmit_phases(encoded.phases, np.random.default_rng(seed))
        phases = getattr(transmission, "phases", None)
        if phases is None or np.shape(phases) != encoded.phases.shape:
            raise InputError(
                f"{type(link).__name__}.transmit_phases must return a Transmission whose phases "
                f"have the shape {encoded.phases.shape}."
            )
        telemetry = {key: float(value) for key, value in transmission.telemetry.items()}
        telemetry[LINK_SECONDS] = float(transmission.duration)
        if NOISE_VARIANCE in telemetry:
            telemetry[NOISE_VARIANCE] /= encoded.gain**2
        received = encoded.decode(np.asarray(phases, dtype=np.float64))
        if is_auto(self.periods):
            # The array may not hold angles at all, so a delta beyond π keeps its whole periods.
            unwrapped = finite_angles + wrap_angle(received - finite_angles)
            received = np.where(np.abs(finite_angles - base) > np.pi, unwrapped, received)
        # A diverged value must not arrive as a plausible angle.
        return np.where(is_finite, received, angles), telemetry


def _is_unchanged(start: np.ndarray, trained: np.ndarray) -> bool:
    return np.array_equal(start, trained, equal_nan=True)


def _is_training(message: Message) -> bool:
    return message.metadata.message_type.partition(".")[0] == MessageType.TRAIN


def _get_server_round(message: Message, context: Context) -> int:
    """The round in the message or, if a legacy server sends none, this node's own count."""
    for config in message.content.values():
        if isinstance(config, ConfigRecord) and isinstance(n := config.get("server-round"), int):
            return n
    counter = context.state.config_records.setdefault("uplink", ConfigRecord({"round": 0}))
    counter["round"] = server_round = int(counter["round"]) + 1  # type: ignore[arg-type]
    return server_round


def _get_metric_record(content: RecordDict) -> Any:
    if records.is_from_numpy_client(content):
        return content[records.FIT_METRICS]
    existing = next((r for r in content.values() if isinstance(r, MetricRecord)), None)
    return content.setdefault(records.METRICS, MetricRecord()) if existing is None else existing
