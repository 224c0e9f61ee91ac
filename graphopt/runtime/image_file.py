"""Decode an image file to 8 bits for each channel, or refuse it if its values have no known scale."""

import warnings
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from graphopt.errors import FormatError, file_errors

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_HEIF_SIGNATURES = b"ftypheic", b"ftypheix", b"ftypmif1"
_UNSIGNED = 1  # as TIFF's SampleFormat
_ADVICE = "save it with 8 bits, or give the values in an .npz file"


def read_image(path: Path, channels: int) -> Image.Image:
    """Upright, and laid on white unless it keeps its alpha as a fourth channel."""
    with file_errors("read", path), path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of large images and odd metadata; Pillow raises if it matters
        try:
            image = _in_8_bits(Image.open(file))
            if image.has_transparency_data and channels != 4:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert(_MODES[channels])
        except Image.DecompressionBombError:
            raise FormatError(f"{path} has over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels") from None
        except UnidentifiedImageError:
            file.seek(4)
            if file.read(8) in _HEIF_SIGNATURES:
                raise FormatError(f"{path} is a HEIC image, which Pillow cannot read; save it as JPEG or PNG") from None
            raise FormatError(f"{path} is damaged, or is not a kind of image that Pillow reads") from None
        except Exception as error:  # each decoder has its own
            raise FormatError(f"{path} cannot be read as an image: {error}") from error


def _in_8_bits(stored: Image.Image) -> Image.Image:
    bits = _bit_depth(stored)
    image = ImageOps.exif_transpose(stored)
    if not image.mode.startswith("I"):
        if bits == 16:  # Pillow has kept the high bytes
            _refuse_unscaled(int(np.asarray(image.convert("RGB")).max()) << 8)
        return image
    values, transparent = np.asarray(image), image.info.get("transparency")
    if bits == 16:
        _refuse_unscaled(int(values.max()))
    image = Image.fromarray(np.rint(values * (255 / (2**bits - 1))).astype(np.uint8))  # Pillow would clip to 255
    if transparent is not None:
        image.putalpha(Image.fromarray(values != transparent))
    return image


def _refuse_unscaled(brightest: int) -> None:
    """Cameras and scanners put 10, 12 or 14 bits into 16-bit files as they are, and the file does not say so."""
    if 0 < brightest < 2**14:
        raise ValueError(f"it has 16 bits but uses at most 14, so its scale is unknown; {_ADVICE}")


def _bit_depth(image: Image.Image) -> int:
    """Of one channel in the file. Pillow's mode does not tell, and it forgets once the image is loaded."""
    bits, is_unsigned = 16 if image.mode.startswith("I") else 8, image.mode != "F"
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        bits = max(image.tag_v2.get(ExifTags.Base.BitsPerSample, [1]))
        is_unsigned = set(image.tag_v2.get(ExifTags.Base.SampleFormat, [_UNSIGNED])) == {_UNSIGNED}
    elif isinstance(image, PngImagePlugin.PngImageFile) and any(";16" in str(args) for *_, args in image.tile):
        bits = 16
    if bits > 16 or not is_unsigned:
        raise ValueError(f"it holds floats, or signed or 32-bit integers, whose scale is unknown; {_ADVICE}")
    return bits
