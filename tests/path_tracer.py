"""A judge of water renders on Mitsuba, with none of difflab's optics. Lengths are pixels: x is the column, y the row.

Mitsuba traces each ray through a mesh of the surface to a floor that emits its own coordinates, so a render says where
every ray lands. Rays from the sun give the caustics.
"""

import math

import mitsuba as mi
import numpy as np
import torch
import torch.nn.functional as F

N, DEPTH, INDEX, MARGIN, FINE = 256, 60.0, 1.333, 32, 2
SUN = np.array([-0.25, -0.35, 1.0]) / np.linalg.norm([-0.25, -0.35, 1.0])
SUNLIT, SUN_BRIGHTNESS, SUN_WIDTH = 0.3, 50.0, 0.06
ATTENUATION, SKY = torch.tensor([[0.0022, 0.0005, 0.0001], [0.45, 0.9, 1.35]])[..., None, None]
INSIDE = (..., slice(24, -24), slice(24, -24))  # away from the pool's rim


def decode(x):
    return torch.where(x < 0.04045, x / 12.92, ((x + 0.055) / 1.055) ** 2.4)


def encode(x):
    return torch.where(x < 0.0031308, 12.92 * x, 1.055 * x.clamp(min=1e-9) ** (1 / 2.4) - 0.055)


def surface(height, material):
    """A mesh of the band-limited surface through the heights, mirrored at the walls, with exact normals."""
    mirrored = np.pad(height.double().numpy(), N // 2, mode="symmetric")
    spectrum = np.fft.ifftshift(np.pad(np.fft.fftshift(np.fft.fft2(mirrored)), N * (FINE - 1))) * FINE**2
    k = 2j * np.pi * np.fft.fftfreq(len(spectrum), 1 / FINE)
    keep = slice((N // 2 - MARGIN) * FINE, (3 * N // 2 + MARGIN) * FINE)
    z, dx, dy = (np.fft.ifft2(spectrum * factor).real[keep, keep] for factor in (1, k, k[:, None]))
    n = len(z)
    x, y = np.meshgrid(*2 * [np.arange(n) / FINE - MARGIN + 0.5])
    a = np.arange(n * n).reshape(n, n)[:-1, :-1].ravel()
    faces = np.concatenate([np.stack([a, a + 1, a + n], 1), np.stack([a + 1, a + n + 1, a + n], 1)])
    normals = np.stack([-dx, -dy, np.ones_like(z)], -1) / np.sqrt(1 + dx**2 + dy**2)[..., None]
    properties = mi.Properties()
    properties["bsdf"] = mi.load_dict(material)
    mesh = mi.Mesh("water", n * n, len(faces), has_vertex_normals=True, props=properties)
    values = mi.traverse(mesh)
    values["vertex_positions"] = np.stack([x, y, DEPTH + z], -1).astype("f4").ravel()
    values["vertex_normals"] = normals.astype("f4").ravel()
    values["faces"] = faces.astype("u4").ravel()
    values.update()
    return mesh


def look(scene, towards, rays, width=N):
    """An orthographic view from a direction, with rays² rays a pixel, aimed so that flat water centres the floor."""
    bent = towards[:2] / INDEX
    target = np.append(N / 2 + DEPTH * bent / math.sqrt(1 - bent @ bent), DEPTH)
    frame = mi.ScalarTransform4f().look_at((target + 400 * towards).tolist(), target.tolist(), [0, 1, 0])
    frame = frame.scale([width / 2, width / 2 * math.sqrt(1 - towards[1] ** 2), 1])
    film = {"type": "hdrfilm", "width": width * rays, "height": width * rays, "rfilter": {"type": "box"}}
    sensor = mi.load_dict({"type": "orthographic", "to_world": frame, "film": film})
    image = mi.render(scene, sensor=sensor, integrator=mi.load_dict({"type": "path", "max_depth": 2}), spp=1)
    return torch.from_numpy(np.array(image)).flip(0).permute(2, 0, 1)


def below(height):
    x, y = np.meshgrid(*2 * [(np.arange(64) + 0.5) / 64])
    ramp = {"type": "bitmap", "bitmap": mi.Bitmap(np.stack([x, y, 1 + 0 * x], -1).astype("f4")), "raw": True}
    place = mi.ScalarTransform4f().translate([N / 2, N / 2, 0]).scale([N, N, 1])
    floor = {"type": "rectangle", "to_world": place, "emitter": {"type": "area", "radiance": ramp}}
    water = surface(height, {"type": "dielectric", "int_ior": INDEX, "ext_ior": 1.0})
    return mi.load_dict({"type": "scene", "water": water, "floor": floor})


def landing(scene, towards, rays, width=N):
    """Each ray's (x, y) on the floor, and whether it got there."""
    image = look(scene, towards, rays, width)
    return image[:2] / image[2].clamp(min=1e-9) * 2 * N - N / 2, (image[2] > 0).float()


def caustics(scene):
    """The sun's light on the floor, over its mean."""
    place, arrived = landing(scene, SUN, 5, N + 32)
    place, light = place[:, arrived > 0] - 0.5, torch.zeros(N * N)
    for corner in torch.cartesian_prod(torch.arange(2), torch.arange(2)):
        cell = place.floor() + corner[:, None]
        weight = (1 - (place - cell).abs()).prod(0) * ((cell >= 0) & (cell < N)).all(0)
        light.index_add_(0, (cell[1] * N + cell[0]).long().clamp(0, N * N - 1), weight)
    return light.view(N, N) / light.view(N, N)[INSIDE].mean()


def mirror(height, towards):
    """The sun's glints, and Fresnel's reflectance."""
    theta, phi = np.meshgrid(np.linspace(0, np.pi, 256), (np.arange(512) + 0.5) * np.pi / 256, indexing="ij")
    directions = np.stack([np.sin(theta) * np.sin(phi), np.cos(theta), -np.sin(theta) * np.cos(phi)], -1)
    sun = SUN_BRIGHTNESS * np.exp((directions @ SUN - 1) / SUN_WIDTH**2)
    sky = {"type": "envmap", "bitmap": mi.Bitmap(np.stack([sun, 1 + 0 * sun, 0 * sun], -1).astype("f4"))}
    water = surface(height, {"type": "conductor", "eta": INDEX, "k": 0.0})
    return F.avg_pool2d(look(mi.load_dict({"type": "scene", "water": water, "sky": sky}), towards, 2), 2)[:2]


def photograph(photo, height, tilt=0.0):
    """From a floor (3, 256, 256) in sRGB and heights (256, 256). The camera leans `tilt` degrees along the rows."""
    mi.set_variant("scalar_rgb")
    mi.set_log_level(mi.LogLevel.Error)
    towards, scene = np.array([0, math.sin(math.radians(tilt)), math.cos(math.radians(tilt))]), below(height)
    floor = decode(photo) * (1 - SUNLIT + SUNLIT * caustics(scene)) * torch.exp(-2 * DEPTH * ATTENUATION)
    place, arrived = landing(scene, towards, 3)
    colours = F.grid_sample(floor[None], place.permute(1, 2, 0)[None] * 2 / N - 1, "bilinear", "border", False)[0]
    seen = F.avg_pool2d(colours * arrived, 3) / F.avg_pool2d(arrived[None], 3).clamp(min=1e-9)
    glints, reflectance = mirror(height, towards)
    return encode((1 - reflectance) * seen + SKY * reflectance + glints).clamp(0, 1)


def psnr(image, photo, height, tilt=0.0):
    return float(-10 * (image - photograph(photo, height, tilt))[INSIDE].square().mean().log10())
