"""What a ray does at the surface of water. Vectors are (row, column, up)."""

from torch import Tensor

from difflab.language import Value, func, ti


@func
def normal_of(rise: Value) -> Value:
    return ti.Vector([-rise[0], -rise[1], 1.0]).normalized()


@func
def _cos_refracted(cos_incident: Value, index: Value) -> Value:
    return ti.sqrt(ti.max(1 - (1 - cos_incident * cos_incident) / (index * index), 1e-12))


@func
def cos_incidence(toward_source: Value, normal: Value) -> Value:
    """A face that is turned away is met at a graze."""
    return ti.max(toward_source.dot(normal), 0.0)


@func
def drift(toward_source: Value, normal: Value, index: Value) -> Value:
    """Snell's law: how far a ray moves sideways, under water, for each unit that it sinks."""
    cos_incident = cos_incidence(toward_source, normal)
    ray = (cos_incident / index - _cos_refracted(cos_incident, index)) * normal - toward_source / index
    return ti.Vector([ray[0], ray[1]]) / ti.max(-ray[2], 1e-6)


@func
def reflectance(cos_incident: Value, index: Value) -> Value:
    """Fresnel's equations, for unpolarised light."""
    cos_refracted = _cos_refracted(cos_incident, index)
    across = (cos_incident - index * cos_refracted) / (cos_incident + index * cos_refracted)
    along = (index * cos_incident - cos_refracted) / (index * cos_incident + cos_refracted)
    return (across * across + along * along) / 2


def still_offset(depth: Tensor, index: Tensor, toward_source: Tensor) -> Tensor:
    """(batch, 2): where a ray enters still water, from where it reaches the floor."""
    sine = toward_source[:, :2] / index[:, None]
    return depth[:, None] * sine / (1 - sine.square().sum(1, keepdim=True)).clamp(min=1e-12).sqrt()
