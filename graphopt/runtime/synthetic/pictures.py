"""Pictures with the edges, the spectrum and the colors of photographs, and with writing, in three unlike styles."""

import math
import string

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from graphopt.mnn.values import Array

# Brightness, red against blue, and green against both. In photographs each varies far less than the one before.
_COLOR_AXES = np.array([[1, 1, 1], [0.4, 0, -0.4], [-0.08, 0.16, -0.08]], np.float32)
_STRIP = 3  # a picture so many times as wide as it is high is most likely a line of text
_LARGEST_SIDE = 640  # larger pictures are drawn at this size, and enlarged
_LETTERS = list(
    string.ascii_lowercase * 3 + "aeiou" * 4 + string.ascii_uppercase + string.digits * 2 + ".,-" + " " * 24
)


def picture(random: Generator, kind: int, number: int, height: int, width: int) -> Array:
    """RGB from 0 to 255, with the channels last."""
    shrink = min(1, _LARGEST_SIDE / math.sqrt(height * width))
    size = math.ceil(height * shrink), math.ceil(width * shrink)
    is_strip, is_odd_one = width >= _STRIP * height, number % 4 == 3
    if is_strip != is_odd_one:
        backdrop = _STYLES[kind](random, *size)
        values = _writing(random, backdrop, is_strip)
    else:
        values = _STYLES[kind](random, *size)
    image = _as_image(values).filter(ImageFilter.GaussianBlur(random.uniform(0.2, 0.9))).resize((width, height))
    grain = random.standard_normal((height, width, 1), np.float32) * random.uniform(0.3, 3)
    return np.asarray(np.clip(np.asarray(image) + grain, 0, 255))


def _as_image(values: Array) -> Image.Image:
    return Image.fromarray((np.clip(values, 0, 1) * 255).astype(np.uint8))


def _colors(random: Generator, count: int) -> Array:
    """From 0 to 1, roughly. Those of one picture share a tint."""
    spread = random.uniform(0.16, 0.3) * np.array([1, *[random.uniform(0.3, 1.6)] * 2])
    mixes = random.normal(0, [0.1, 0.2, 0.2]) + spread * random.standard_normal((count, 3))
    return np.asarray(0.46 + (mixes[:, :, None] * _COLOR_AXES).sum(1), np.float32)


def _clouds(random: Generator, height: int, width: int, slope: float) -> Array:
    """Noise of deviation 1, whose amplitude falls with the frequency to this power. A photograph's is about 1."""
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    frequency[0, 0] = np.inf
    phases = random.standard_normal((*frequency.shape, 2)).view(complex)[..., 0]
    field = np.fft.irfft2(phases / frequency**slope, (height, width))
    return np.asarray(field / (field.std() or 1), np.float32)


def _dead_leaves(random: Generator, height: int, width: int) -> Array:
    """Overlapping ellipses and boxes of all sizes, each with its own shading and amount of texture."""
    count, side = int(random.choice([40, 120, 400])), math.sqrt(height * width)
    labels = Image.new("I", (width, height))
    draw = ImageDraw.Draw(labels)
    radii = np.minimum(0.4 * side / np.sqrt(count * random.uniform(0, 1, count)), 0.5 * side) * 1.5
    centers = random.uniform(0, 1, (count, 2)) * [width, height]
    for leaf in range(1, count):
        corners = (3, 4, 4, 24, 24)[random.integers(5)]
        angles = (np.arange(corners) + 0.5) * 2 * np.pi / corners
        stretch, turn = np.exp(random.normal(0, 0.5)), random.uniform(0, np.pi) * (random.random() < 0.7)
        points = radii[leaf] * (np.cos(angles) * stretch + 1j * np.sin(angles) / stretch) * np.exp(1j * turn)
        draw.polygon((points + complex(*centers[leaf])).view(float).tolist(), leaf)
    leaves = np.asarray(labels)
    radii[0] = side
    slopes = random.normal(0, 0.1, (count, 2)) / radii[:, None]
    rows, columns = np.indices((height, width), np.float32, sparse=True)
    across, down, level = np.array([*slopes.T, (centers * slopes).sum(1)], np.float32).take(leaves, 1)
    shading = columns * across + rows * down - level
    texture = _clouds(random, height, width, random.uniform(0.5, 1.3))
    texture *= random.exponential(0.05, count).astype(np.float32).take(leaves)
    light = 1 + 0.15 * _clouds(random, height, width, 2)
    return np.asarray((_colors(random, count).take(leaves, 0) + (shading + texture)[..., None]) * light[..., None])


def _terrain(random: Generator, height: int, width: int) -> Array:
    """Regions with winding borders, some smooth and some rough or striped."""
    fields = np.stack([_clouds(random, height, width, random.uniform(1.5, 2.4)) for _ in range(4)])
    regions = fields.argmax(0) * 2 + (fields[0] * fields[1] > 0.2)
    stripes = np.sin(fields[2] * random.uniform(5, 30)) * random.exponential(0.04, 8)[regions]
    roughness = _clouds(random, height, width, 1) * random.exponential(0.07, 8)[regions]
    shading = fields[3] * random.normal(0, 0.1, 8)[regions]
    return np.asarray(_colors(random, 8).take(regions, 0) + (stripes + roughness + shading)[..., None])


def _still_life(random: Generator, height: int, width: int) -> Array:
    """Lit, rounded things with spots and strokes on them, before a backdrop that is out of focus."""
    colors = _colors(random, 64)
    coarse = _as_image(colors[random.integers(0, 64, (random.integers(2, 7), random.integers(2, 7)))])
    canvas = coarse.resize((width, height), Image.Resampling.BICUBIC)
    draw, side = ImageDraw.Draw(canvas), math.sqrt(height * width)
    inks = [tuple(color) for color in (np.clip(colors, 0, 1) * 255).astype(int).tolist()]
    for _ in range(random.integers(2, 9)):
        center, radii = random.uniform(0.1, 0.9, 2) * [width, height], random.uniform(0.06, 0.3, 2) * side
        color, light = colors[random.integers(64)], random.uniform(-0.5, 0.5, 2) * radii
        for step in np.linspace(0, 0.9, 16):
            middle, reach = center + step * light, (1 - step) * radii
            shade = tuple(np.clip(color * (170 + 150 * math.sqrt(step)), 0, 255).astype(int).tolist())
            draw.ellipse([*(middle - reach), *(middle + reach)], shade)
        for _ in range(random.integers(2, 30)):
            start, ink = center + random.normal(0, 0.6, 2) * radii, inks[random.integers(64)]
            if random.random() < 0.4:
                draw.ellipse([*start, *(start + random.uniform(0.05, 0.4, 2) * radii)], ink)
            else:
                steps = random.normal(0, 0.04 * side, 2) + random.normal(0, 0.02 * side, (5, 2))
                draw.line((start + steps.cumsum(0)).ravel().tolist(), ink, int(random.integers(1, 4)))
    texture = _clouds(random, height, width, 0.9) * np.maximum(_clouds(random, height, width, 2) + 0.5, 0)
    return np.asarray(np.asarray(canvas) / 255 + random.uniform(0.02, 0.08) * texture[..., None])


_STYLES = _dead_leaves, _terrain, _still_life


def _writing(random: Generator, backdrop: Array, is_one_line: bool) -> Array:
    """Random letters on paper, through which the backdrop shows a little."""
    height, width, _ = backdrop.shape
    letters = Image.new("L", (width, height))
    draw, top = ImageDraw.Draw(letters), 0.0
    while top < height:
        pitch = height if is_one_line else max(6, min(height, width) * random.uniform(0.05, 0.2))
        size = pitch * random.uniform(0.55, 0.9)
        text = "".join(random.choice(_LETTERS, math.ceil(random.uniform(1, 2.2) * width / size)))
        corner = random.uniform(0, 0.05) * width, top + random.uniform(0, 0.8) * (pitch - 1.1 * size)
        bold = int(size > 24 and random.random() < 0.3)
        draw.text(corner, text, 255, ImageFont.load_default(size), stroke_width=bold)
        top += pitch if is_one_line else pitch * random.uniform(1, 2)
    paper, ink = random.uniform(0.7, 1) + random.normal(0, 0.03, 3), random.uniform(0, 0.3) + random.normal(0, 0.05, 3)
    if random.random() < 0.25:
        paper, ink = ink, paper
    cover = np.asarray(letters)[..., None] / 255
    return np.asarray((paper + random.uniform(0, 0.5) ** 2 * (backdrop - 0.5)) * (1 - cover) + ink * cover)
