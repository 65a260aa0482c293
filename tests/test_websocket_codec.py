"""Seeded property tests and fuzzing of the frame codec, with the websockets library as the reference."""

import random
import struct

import pytest
from websockets.frames import Close, Frame, Opcode
from websockets.protocol import Protocol, Side
from websockets.utils import accept_key

from xiaozhi_bridge import (
    BINARY,
    CLOSE,
    PING,
    PONG,
    TEXT,
    Fault,
    FrameDecoder,
    FrameError,
    check_handshake,
    encode_frame,
)

EDGE_SIZES = (0, 1, 2, 3, 4, 5, 124, 125, 126, 127, 128, 65535, 65536, 65537)
LIMIT = 100_000


def wire(opcode, payload, fin=True):
    return Frame(Opcode(opcode), payload, fin).serialize(mask=False)


def pieces(rng, data, most):
    cuts = sorted(rng.randint(0, len(data)) for _ in range(rng.randrange(most)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def conversation(rng, sizes):
    """A server's valid bytes, with fragments cut inside characters and control frames between them; and its events."""
    stream, events = b"", []
    for _ in range(rng.randint(1, 5)):
        size = rng.choice(sizes)
        text = "".join(rng.choices("a\0é智\uffff😀", k=size // 3))
        opcode, content = rng.choice([(TEXT, text), (BINARY, rng.randbytes(size))])
        fragments = pieces(rng, content.encode() if opcode == TEXT else content, 4)
        for index, fragment in enumerate(fragments):
            if rng.random() < 0.3:
                events.append((rng.choice([PING, PONG]), rng.randbytes(rng.choice([0, 4, 125]))))
                stream += wire(*events[-1])
            stream += wire(0 if index else opcode, fragment, index == len(fragments) - 1)
        events.append((opcode, content))
    return stream, events


def decode(chunks, limit=LIMIT):
    """The events up to the first close frame or error, and the close code of the error."""
    decoder, events = FrameDecoder(limit), []
    try:
        for chunk in chunks:
            for opcode, content in decoder.feed(chunk):
                events.append((opcode, content[:2] if opcode == CLOSE else content))
                if opcode == CLOSE:
                    return events, None
    except FrameError as error:
        return events, error.code
    return events, None


def decode_with_library(stream):
    protocol, events, fragments = Protocol(Side.CLIENT, max_size=LIMIT), [], []
    protocol.receive_data(stream)
    for frame in protocol.events_received():
        if frame.opcode == CLOSE:
            close = Close.parse(frame.data)
            return [*events, (CLOSE, (close.code, close.reason))], None
        if frame.opcode in (PING, PONG):
            events.append((frame.opcode, frame.data))
            continue
        fragments.append(frame)
        opcode, data = fragments[0].opcode, b"".join(fragment.data for fragment in fragments)
        try:
            content = data.decode() if opcode == TEXT else data
        except UnicodeDecodeError as error:
            if frame.fin or error.reason != "unexpected end of data":
                return events, error
        if frame.fin:
            events.append((opcode, content))
            fragments = []
    return events, protocol.parser_exc


@pytest.mark.parametrize("size", EDGE_SIZES)
def test_a_sent_frame_is_masked_and_has_the_shortest_length_field(size):
    payload, server = random.Random(size).randbytes(size), Protocol(Side.SERVER, max_size=None)
    frame = encode_frame(BINARY, payload)
    server.receive_data(frame)
    assert server.events_received() == [Frame(Opcode.BINARY, payload)]
    assert len(frame) == len(wire(BINARY, payload)) + 4


def test_each_frame_gets_a_new_mask():
    assert len({encode_frame(TEXT, b"same")[2:6] for _ in range(100)}) > 95


def test_valid_streams_decode_the_same_however_they_are_cut():
    for seed in range(300):
        rng = random.Random(seed)
        stream, events = conversation(rng, EDGE_SIZES if seed % 10 == 0 else EDGE_SIZES[:-3])
        assert decode(pieces(rng, stream, 30)) == (events, None), seed


def test_a_stream_may_come_one_byte_at_a_time():
    stream, events = conversation(random.Random(1), [200, 65536])
    assert decode(stream[index : index + 1] for index in range(len(stream))) == (events, None)


def test_damaged_streams_get_the_same_verdict_as_from_the_library():
    errors = 0
    for seed in range(2500):
        rng = random.Random(seed)
        stream = bytearray(conversation(rng, [0, 1, 6, 12, 130])[0] + wire(CLOSE, b"\x03\xe8bye"))
        for _ in range(rng.randint(1, 3)):
            stream[rng.randrange(len(stream))] ^= 1 << rng.randrange(8)
        # The library judges a frame only once it is whole, so a length that has grown must find its bytes.
        stream = bytes(stream) + b"\xff" * (LIMIT + 20)
        events, code = decode(pieces(rng, stream, 5))
        expected, error = decode_with_library(stream)
        if "incomplete fragmented message" in str(error) and code is None:
            assert events.pop()[0] == CLOSE, seed  # RFC 6455, 5.4 allows a close between fragments.
            error = None
        assert (events, code is None) == (expected, error is None), seed
        errors += code is not None
    assert 500 < errors < 2450


@pytest.mark.parametrize(
    "head",
    [
        struct.pack("!BBQ", 0x81, 127, LIMIT + 1),
        struct.pack("!BBQ", 0x82, 127, 2**63),
        wire(TEXT, b"x" * LIMIT, fin=False) + b"\x80\x01",
    ],
    ids=["text", "binary", "fragments"],
)
def test_an_oversize_message_is_refused_from_its_header_alone(head):
    assert decode([head]) == ([], 1009)


def test_a_message_of_exactly_the_limit_is_taken():
    assert decode([wire(TEXT, b"x" * LIMIT)]) == ([(TEXT, "x" * LIMIT)], None)


KEY = "dGhlIHNhbXBsZSBub25jZQ=="
AGREEMENT = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Accept": accept_key(KEY)}


def response(headers, status="101 Switching Protocols"):
    lines = [f"HTTP/1.1 {status}", *(f"{name}: {value}" for name, value in headers.items() if value), "", ""]
    return "\r\n".join(lines).encode()


def test_the_handshake_check_ignores_case_and_further_connection_options():
    headers = {"UPGRADE": "WebSocket", "connection": "keep-alive, upgrade", "sec-websocket-accept": accept_key(KEY)}
    assert check_handshake(response(headers), KEY.encode()) is None


@pytest.mark.parametrize(
    "change",
    [
        {"Upgrade": None},
        {"Upgrade": "h2c"},
        {"Connection": "close"},
        {"Sec-WebSocket-Accept": None},
        {"Sec-WebSocket-Accept": accept_key(KEY).lower()},
        {"Sec-WebSocket-Extensions": "permessage-deflate"},
        {"Sec-WebSocket-Protocol": "mcp"},
    ],
    ids=str,
)
def test_a_wrong_handshake_is_refused(change):
    with pytest.raises(Fault, match="handshake is wrong"):
        check_handshake(response(AGREEMENT | change), KEY.encode())
