"""Guesses at the sizes of dynamic dimensions."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from graphopt.mnn.interface import Port
from graphopt.options import Shapes
from graphopt.runtime.preprocessing import ImageInput
from graphopt.runtime.synthetic.roles import Role

# The first guess; frames of sound; sides of images; short sequences; a second of sound.
_LENGTHS = (64, 256, 512, 224, 32, 16, 8, 1, 1024, 16000)
_MOST_SHAPES, _MOST_ELEMENTS = 100, 1 << 22
# Most networks halve a picture five times. A reader of text takes a strip of one height.
_PICTURES = ((224, 224), (256, 256), (48, 320), (32, 320), (512, 512))
_WAVEFORMS, _STREAMED = (16000, 32000), (576, 512, 1024)  # whole seconds, or one frame
_TOKENS, _FEW_TOKENS, _FRAMES, _CACHED = 96, 19, 200, 1
_STRIP_HEIGHT, _STRIP_WIDTH = 64, 320

_Sizes = tuple[int, ...]


def likely_shapes(ports: Sequence[Port], roles: Mapping[str, Role]) -> Iterator[Shapes]:
    """Sizes like those of real inputs first, and then any."""
    unknown = _unknown(ports, {})
    return _distinct(itertools.chain(_by_role(unknown, roles), _by_length(unknown)), unknown, {})


def shortened(ports: Sequence[Port], roles: Mapping[str, Role], shapes: Shapes) -> Shapes | None:
    """The same for a short sentence, if the model takes text of any length."""
    if not any(roles[name] == Role.TOKENS and shape[-1] == _TOKENS for name, shape in shapes.items()):
        return None

    def shorter(declared: int, size: int) -> int:
        return size - _TOKENS + _FEW_TOKENS if declared <= 0 and size >= _TOKENS else size

    return {port.name: tuple(map(shorter, port.dims or (), shapes[port.name])) for port in _unknown(ports, {})}


def any_shapes(ports: Sequence[Port], given: Shapes) -> Iterator[Shapes]:
    """Small ones first, whatever the inputs are for. Sizes that are declared or given stay as they are."""
    unknown = _unknown(ports, given)
    return _distinct(_by_length(unknown), unknown, given)


def _unknown(ports: Sequence[Port], given: Shapes) -> list[Port]:
    return [port for port in ports if port.is_open and port.name not in given]


def _distinct(guesses: Iterator[list[_Sizes]], unknown: Sequence[Port], given: Shapes) -> Iterator[Shapes]:
    seen: set[tuple[_Sizes, ...]] = set()
    for sizes in map(tuple, guesses):
        if sizes not in seen and (not seen or sum(map(math.prod, sizes)) <= _MOST_ELEMENTS):
            seen.add(sizes)
            yield {**given, **{port.name: size for port, size in zip(unknown, sizes, strict=True)}}
        if len(seen) == _MOST_SHAPES:
            return


def _filled(port: Port, length: int, first: int = 1, second: int | None = None) -> _Sizes:
    guesses = itertools.chain([first, second or length], itertools.repeat(length))
    return tuple(size if size > 0 else guess for size, guess in zip(port.dims or (), guesses, strict=False))


def _by_role(unknown: Sequence[Port], roles: Mapping[str, Role]) -> Iterator[list[_Sizes]]:
    has_state = Role.STATE in roles.values()
    for picture, sound in zip(_PICTURES, itertools.cycle(_STREAMED if has_state else _WAVEFORMS)):
        for cached in (_CACHED, 0) if has_state else (0,):
            yield [_typical(port, roles[port.name], picture, sound, cached) for port in unknown]


def _typical(port: Port, role: Role, picture: tuple[int, int], sound: int, cached: int) -> _Sizes:
    """A mask may have to cover `cached` tokens, as well as the new ones."""
    dims = port.dims or ()
    if role == Role.PICTURE:
        return _picture(ImageInput.of(port), *picture)
    if role in (Role.STATE, Role.LENGTH):
        return _filled(port, _CACHED)
    if role == Role.SPECTROGRAM:
        return _filled(port, _FRAMES)
    if dims[-1] > 0:
        return _filled(port, _TOKENS)
    if role == Role.WAVEFORM:
        return (*_filled(port, 1)[:-1], sound)
    return (*_filled(port, _TOKENS)[:-1], _TOKENS + cached * (role == Role.MASK))


def _picture(image: ImageInput, height: int, width: int) -> _Sizes:
    if 0 < image.height <= _STRIP_HEIGHT and height == width == _PICTURES[0][0]:
        width = _STRIP_WIDTH
    sides = image.height if image.height > 0 else height, image.width if image.width > 0 else width
    batch = (max(size, 1) for size in image.leading)
    return (*batch, image.channels, *sides) if image.channels_first else (*batch, *sides, image.channels)


def _by_length(unknown: Sequence[Port]) -> Iterator[list[_Sizes]]:
    for length in _LENGTHS:
        yield [_filled(port, length) for port in unknown]
        for one in unknown:  # a signal, beside a state whose batch is not its first axis
            yield [_filled(port, length if port is one else 1) for port in unknown]
        for one in unknown:  # a mask, as long as the cache and the new tokens together
            yield [_filled(port, 2 * length if port is one else length) for port in unknown]
        for second in (3, 1):  # channels, or a batch
            yield [_filled(port, length, second=second if len(port.dims or ()) > 2 else None) for port in unknown]
        yield [_filled(port, length, first=length) for port in unknown]  # no batch
