"""The intrinsics of `vectors`, in LLVM's generic vectors, which any CPU has. Only the compiler imports this."""

from typing import Any

from llvmlite import ir

from streamgpu.formats.json.vectors import BLOCK, WIDTH

_BYTE, _INT, _WORD = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_QUOTE, _BACKSLASH, _SPACE, _LAST_ASCII, _ZERO, _ONE, _NINE = map(_BYTE, b'"\\ \x7f019')


def bytes_between(b: Any, on_gpu: bool, data: Any, at: Any, low: Any, high: Any) -> Any:
    return _between(b, _load(b, data, at, WIDTH), low, high)


def block_between(b: Any, on_gpu: bool, data: Any, at: Any, low: Any, high: Any) -> Any:
    return _between(b, _load(b, data, at, BLOCK), low, high)


def bytes_differing(b: Any, on_gpu: bool, data: Any, at: Any, other: Any) -> Any:
    return _bits(b, b.icmp_unsigned("!=", _load(b, data, at, WIDTH), _load(b, data, other, WIDTH)))


def match_text_then_digits(b: Any, on_gpu: bool, data: Any, at: Any, text: Any, length: Any) -> Any:
    lows = b.select(_before(b, b.add(length, _WORD(1)), WIDTH), _repeat(b, _ONE, WIDTH), _repeat(b, _ZERO, WIDTH))
    found, in_text = _load(b, data, at, WIDTH), _before(b, length, WIDTH)
    return _first(b, _unlike(b, found, in_text, _text(b, data, text, WIDTH), lows, _repeat(b, _NINE, WIDTH)))


def match_text_then_plain(b: Any, on_gpu: bool, data: Any, at: Any, text: Any, length: Any) -> Any:
    found, in_text, expected = _load(b, data, at, BLOCK), _before(b, length, BLOCK), _text(b, data, text, BLOCK)
    flags = _unlike(b, found, in_text, expected, _repeat(b, _SPACE), _repeat(b, _LAST_ASCII))
    for special in _QUOTE, _BACKSLASH:
        # Within the text, this compares with a byte that is wrong there anyway.
        flags = b.or_(flags, b.icmp_unsigned("==", found, b.select(in_text, b.not_(expected), _repeat(b, special))))
    return _first(b, flags)


def block_not_plain(b: Any, on_gpu: bool, data: Any, at: Any) -> Any:
    found = _load(b, data, at, BLOCK)
    quotes, backslashes = (b.icmp_unsigned("==", found, _repeat(b, special)) for special in (_QUOTE, _BACKSLASH))
    return _bits(b, b.or_(b.or_(quotes, backslashes), b.icmp_signed("<", found, _repeat(b, _SPACE))))


def fetch_ahead(b: Any, on_gpu: bool, data: Any, at: Any) -> None:
    for_reading, second_level, data_cache = _INT(0), _INT(2), _INT(1)
    signature = ir.FunctionType(ir.VoidType(), [_BYTE.as_pointer(), _INT, _INT, _INT])
    function = b.module.declare_intrinsic("llvm.prefetch.p0i8", fnty=signature)
    b.call(function, [b.inttoptr(b.add(data, at), _BYTE.as_pointer()), for_reading, second_level, data_cache])


def _text(b: Any, data: Any, text: Any, width: int) -> Any:
    expected = _load(b, data, text, width)
    expected.set_metadata("invariant.load", b.module.add_metadata([]))
    return expected


def _before(b: Any, place: Any, width: int) -> Any:
    places = ir.VectorType(_BYTE, width)([_BYTE(each) for each in range(width)])
    return b.icmp_signed("<", places, _repeat(b, b.trunc(place, _BYTE), width))


def _unlike(b: Any, found: Any, in_text: Any, expected: Any, lows: Any, highs: Any) -> Any:
    """Each byte has a range of its own, so one comparison checks both the text and the value after it."""
    spans = b.select(in_text, found.type(None), b.sub(highs, lows))
    return b.icmp_unsigned(">", b.sub(found, b.select(in_text, expected, lows)), spans)


def _first(b: Any, flags: Any) -> Any:
    """The place of the first flag that is set, or else how many there are."""
    return b.zext(b.cttz(b.bitcast(flags, ir.IntType(flags.type.count)), ir.IntType(1)(0)), _WORD)


def _between(b: Any, found: Any, low: Any, high: Any) -> Any:
    low, span = (_repeat(b, b.trunc(each, _BYTE), found.type.count) for each in (low, b.sub(high, low)))
    return _bits(b, b.icmp_unsigned("<=", b.sub(found, low), span))


def _load(b: Any, data: Any, at: Any, width: int) -> Any:
    first = b.gep(b.inttoptr(data, _BYTE.as_pointer()), [at])
    return b.load(b.bitcast(first, ir.VectorType(_BYTE, width).as_pointer()), align=1)


def _repeat(b: Any, byte: Any, width: int = BLOCK) -> Any:
    one = b.insert_element(ir.VectorType(_BYTE, width)(None), byte, _INT(0))
    return b.shuffle_vector(one, one, ir.VectorType(_INT, width)(None))


def _bits(b: Any, flags: Any) -> Any:
    return b.zext(b.bitcast(flags, ir.IntType(flags.type.count)), _WORD)
