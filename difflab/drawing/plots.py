"""Plots as pictures, drawn without pyplot and its global state."""

from collections.abc import Iterator, Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor


def new_axes(title: str, x_label: str, y_label: str, size: tuple[float, float] = (5.6, 4.0)) -> Axes:
    axes = Figure(figsize=size, dpi=100, layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label)
    axes.set_title(title, parse_math=False)
    return axes


def picture_of(axes: Axes) -> Image.Image:
    assert isinstance(axes.figure, Figure)
    canvas = FigureCanvasAgg(axes.figure)
    canvas.draw()  # type: ignore[no-untyped-call]
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")  # type: ignore[no-untyped-call]


def loss_plot(losses: Sequence[float], title: str) -> Image.Image:
    axes = new_axes(title, "iteration", "loss")
    axes.plot(losses, marker="." if len(losses) < 30 else None)
    axes.set_yscale("log" if 0 < 10 * min(losses) < max(losses) else "linear")
    axes.grid(alpha=0.3)
    return picture_of(axes)


def curves(title: str, x_label: str, y_label: str, dashed: Tensor, solid: Tensor) -> Image.Image:
    """The columns of `solid` against those of `dashed`, which sets the scale."""
    axes = new_axes(title, x_label, y_label)
    axes.plot(dashed.numpy(force=True), "--", color="0.5", linewidth=1)
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())
    axes.plot(solid.numpy(force=True), linewidth=1.5)
    return picture_of(axes)


def shares(
    title: str, x_label: str, y_label: str, x: Sequence[float], named: Mapping[str, Sequence[float]]
) -> Image.Image:
    """Curves from 0 to 100%, over a logarithmic axis."""
    axes = new_axes(title, x_label, y_label)
    lines = [axes.plot(x, values, marker="o", clip_on=False)[0] for values in named.values()]
    axes.set(xscale="log", ylim=(0, 1))
    axes.set_xticks(x, [f"{value:g}" for value in x])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.grid(alpha=0.3)
    for text in axes.legend(lines, list(named), fontsize="small").get_texts():
        text.set_parse_math(False)
    return picture_of(axes)


def landscape(
    title: str, x_label: str, y_label: str, places: Tensor, values: Tensor, marks: Mapping[str, Tensor]
) -> Image.Image:
    """Positive `values` at a grid of `places`, (m, n, 2), with named sets of points over them."""
    axes = new_axes(title, x_label, y_label, size=(8, 4.5))
    cells = axes.pcolormesh(*places.movedim(-1, 0).cpu().numpy(), values.cpu().numpy(), norm="log", shading="nearest")
    axes.figure.colorbar(cells)
    for (name, points), (marker, colour) in zip(marks.items(), (("o", "white"), ("*", "red")), strict=False):
        axes.plot(*points.numpy(force=True).T, marker, color=colour, markeredgecolor="black", markersize=9, label=name)
    axes.set_yscale("log")
    axes.legend(loc="lower right")
    return picture_of(axes)


def heat_map(values: Tensor, low: float, high: float, colours: str = "gray") -> Image.Image:
    """A (rows, columns) grid, one cell to a pixel."""
    shares = ((values - low) / (high - low)).clamp(0, 1).cpu().numpy()
    return Image.fromarray(matplotlib.colormaps[colours](shares, bytes=True)).convert("RGB")


def growing_curve(name: str, steps: Tensor, values: Tensor) -> Iterator[Image.Image]:
    """One picture for each of `values`, with those before it."""
    axes = new_axes("", "step", name)
    (curve,) = axes.plot(steps.numpy(), values.numpy(), marker="o", markevery=[-1])
    axes.autoscale_view()
    for shown in range(1, len(values) + 1):
        curve.set_data(steps[:shown].numpy(), values[:shown].numpy())
        yield picture_of(axes)


def moving_curve(name: str, rows: Tensor) -> Iterator[Image.Image]:
    """One picture for each of `rows`, on the same axes."""
    axes = new_axes("", "index", name)
    (curve,) = axes.plot(rows[0].numpy(), marker="o" if rows.shape[1] <= 32 else "")
    axes.update_datalim([(0, float(extreme)) for extreme in rows.aminmax()])
    axes.autoscale_view()
    for row in rows:
        curve.set_ydata(row.numpy())
        yield picture_of(axes)
