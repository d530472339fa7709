"""What `Articulated.measure` returns, and the instrument for whatever is asked of it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.simulators.articulated.model.loading import Model
from difflab.simulators.articulated.model.topology import Tables
from difflab.simulators.articulated.sensing import nearest
from difflab.simulators.articulated.sensing.arrays import ARRAYS, BODY_POSES
from difflab.simulators.articulated.sensing.instrument import Instrument, Values
from difflab.simulators.articulated.sensing.objects import Sensor, UnreadableError
from difflab.simulators.articulated.sensing.sensors import sensor_reading
from difflab.simulators.articulated.sensing.surfaces import nearest_reading
from difflab.simulators.articulated.sensing.tables import GEOM

SENSORDATA = "sensordata"
_FAR = 1e12  # a cutoff that no distance reaches
Geoms = str | int | Sequence[str | int] | NDArray[np.integer[Any]] | Tensor
_Built = dl.Step | tuple[dl.Step, Callable[[Values], Values]]


class Measurement:
    """What follows from a robot's states. Each attribute is computed when it is first read, and has its gradient.

    They are `sensordata`, and arrays such as `xpos`, `site_xpos` and `cfrc_ext`: `dir()` lists them. Each has the batch
    first, or for a trajectory the frames and then the batch.
    """

    def __init__(self, meter: dl.Meter) -> None:
        self._meter = meter
        self._found: dict[str, Tensor] = {}

    def __getattr__(self, name: str) -> Tensor:
        if name != SENSORDATA and name not in ARRAYS:
            raise AttributeError(f"A measurement has no {name!r}. It has {SENSORDATA}, {', '.join(ARRAYS)}.")
        if name not in self._found:
            found, width = self._meter.read(_build_array, name), ARRAYS[name].width if name in ARRAYS else None
            self._found[name] = found.unflatten(-1, (found.shape[-1] // width, width)) if width else found
        return self._found[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), SENSORDATA, *ARRAYS]

    def sensor(self, *names: str) -> Tensor:
        """The readings of the sensors with these names, side by side, with no work for any other."""
        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError('Give the names of one or more sensors, as in sensor("gyro", "touch").')
        return self._meter.read(_build_sensors, names)

    def distance(self, first: Geoms, second: Geoms) -> Tensor:
        """Between the surfaces of two geoms, which is negative where they overlap. Each is a name or a number.

        Two lists, or a list and one geom, give a distance for each pair along a last axis.
        """
        given: list[Any] = [own.tolist() if isinstance(own, np.ndarray | Tensor) else own for own in (first, second)]
        sides = [tuple(side) if isinstance(side, list | tuple | range) else (side,) for side in given]
        found = self._meter.read(_build_distances, (sides[0], sides[1]))
        return found if any(isinstance(side, list | tuple | range) for side in given) else found[..., 0]


def body_poses(meter: dl.Meter) -> tuple[Tensor, Tensor]:
    """`xpos` and `xquat`, in one launch."""
    found = meter.read(_build_poses)
    poses = found.unflatten(-1, (found.shape[-1] // 7, 7))
    return poses[..., :3], poses[..., 3:]


def instrument_for(m: Model, t: Tables, names: Sequence[str], moves_mocap: bool = True) -> Instrument:
    """Of sensors and arrays. A sensor's name hides an array's."""
    instrument, sensors = Instrument(m, t, moves_mocap), m.names["sensor"]
    for name in names:
        arguments.one_of("sensor or array", name, [*filter(None, sensors), SENSORDATA, *ARRAYS])
        if name in sensors:
            instrument.add(sensor_reading(instrument, sensors.index(name)))
        else:
            _add_array(instrument, name)
    return instrument


def _add_array(instrument: Instrument, name: str) -> None:
    if name in ARRAYS:
        instrument.add(ARRAYS[name].reading(instrument))
    else:
        for number in range(len(instrument.m.names["sensor"])):
            instrument.add(sensor_reading(instrument, number))


def _build_array(robot: Any, name: str) -> _Built:
    instrument = Instrument(robot._model, robot._tables)
    _add_array(instrument, name)
    return instrument.step(), instrument.derive


def _build_sensors(robot: Any, names: Sequence[str]) -> _Built:
    for name in names:
        robot.index("sensor", name)
    instrument = instrument_for(robot._model, robot._tables, names)
    return instrument.step(), instrument.derive


def _build_distances(robot: Any, sides: tuple[Sequence[str | int], Sequence[str | int]]) -> _Built:
    def number_of(geom: str | int) -> int:
        number: int = robot.index("geom", geom) if isinstance(geom, str) else arguments.count("A geom", geom, least=0)
        if number >= len(robot._model.geom_type):
            raise ValueError(f"There is no geom {number}: the robot has {len(robot._model.geom_type)}.")
        return number

    first, second = ([*map(number_of, side)] for side in sides)
    if len(first) != len(second) and 1 not in (len(first), len(second)):
        raise ValueError(f"The lists of geoms must be equally long, not {len(first)} and {len(second)}.")
    instrument = Instrument(robot._model, robot._tables)
    for a, b in np.broadcast(first, second):
        try:
            sensor = Sensor(1, _FAR, GEOM, a, GEOM, b, ())
            instrument.add(nearest_reading(nearest.DISTANCE, instrument, sensor))
        except UnreadableError as error:
            raise ValueError(f"Articulated does not measure {error}. Take other geoms than {a} and {b}.") from None
    return instrument.step(), instrument.derive


def _build_poses(robot: Any, _: None) -> _Built:
    instrument = Instrument(robot._model, robot._tables, moves_mocap=False)
    instrument.add(BODY_POSES.reading(instrument))
    return instrument.step()
