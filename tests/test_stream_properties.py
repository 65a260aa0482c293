"""Seeded properties of the line splitter, the parser of server-sent events, and paging."""

import json
import random
import re

import pytest

import xiaozhi_bridge as bridge

ROUNDS = 2000


def chunks(rng, data):
    """The data in non-empty pieces, as reads give it."""
    cuts = sorted({0, len(data), *(rng.randint(0, len(data)) for _ in range(rng.choice([0, 3, len(data)])))})
    return [data[start:end] for start, end in zip(cuts, cuts[1:], strict=False)]


def parse(pieces):
    stream = bridge.EventStream()
    return [event for piece in pieces for event in stream.feed(piece)], stream.last_id, stream.retry


def parse_by_the_standard(data):
    """WHATWG HTML 9.2.6, except that an event with empty data is skipped, and retry is capped at a minute."""
    events, name, values, id, last_id, retry = [], b"", [], "", "", 1.0
    for line in re.split(rb"\r\n|\r|\n", data.removeprefix(b"\xef\xbb\xbf"))[:-1]:
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if not line:
            if b"\n".join(values):
                events.append((name.decode(errors="replace") or "message", b"\n".join(values)))
            name, values, last_id = b"", [], id
        elif field == b"data":
            values.append(value)
        elif field == b"event":
            name = value
        elif field == b"id" and b"\0" not in value:
            id = value.decode("latin-1")
        elif field == b"retry" and value.isdigit():
            retry = min(int(value) / 1000, 60)
    return events, last_id, retry


def test_lines_are_the_same_however_the_stream_is_cut():
    rng = random.Random(1)
    for _ in range(ROUNDS):
        limit, data = rng.randint(1, 12), bytes(rng.choices(b"abcde\r\xff\n", k=rng.randint(0, 80))) + b"\n"
        lines = bridge.Lines(limit)
        given = [line[: limit + 1] for piece in chunks(rng, data) for line in lines.feed(piece)]
        assert given == [line[: limit + 1] for line in data.split(b"\n")[:-1]]


def test_an_endless_line_is_given_once_and_the_next_is_whole():
    lines = bridge.Lines(100)
    assert [line for _ in range(1000) for line in lines.feed(b"x" * 64)] == [b"x" * 101]
    assert lines.feed(b"x\nnext\n") == [b"next"]


def test_events_follow_the_standard_however_the_stream_is_cut():
    rng = random.Random(2)
    starts = [b"data", b"data:", b"data: ", b"data:  ", b"event: ", b"id: ", b"retry: ", b":", b"Data: ", b"", b"", b""]
    values = [b"", b"", b"x", b"a: b", b"250", b"99999999", b"-1", b"\0", b"\xff", "灯\u2028".encode()]
    for _ in range(ROUNDS):
        lines = [rng.choice(starts) + rng.choice(values) + rng.choice([b"\n", b"\r", b"\r\n"]) for _ in range(20)]
        data = rng.choice([b"", b"\xef\xbb\xbf"]) + b"".join(lines)
        assert parse(chunks(rng, data)) == parse_by_the_standard(data), data


def test_damaged_streams_parse_the_same_whole_and_in_pieces():
    rng = random.Random(3)
    for _ in range(ROUNDS):
        data = bytearray(b'id: 7\r\nretry: 30\r\nevent: message\r\ndata: {"id": 1}\r\n\r\n: ping\n\ndata: 2\n\n')
        for _ in range(rng.randint(1, 8)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 3))
        assert parse(chunks(rng, bytes(data))) == parse([bytes(data)]), data


def test_a_new_connection_forgets_half_an_event_but_not_the_last_id():
    stream = bridge.EventStream()
    assert list(stream.feed(b"id: 1\ndata: a\n\nid: 2\ndata: hal")) == [("message", b"a")]
    stream.restart()
    assert list(stream.feed(b"data: b\n\n")) == [("message", b"b")]
    assert stream.last_id == "1"


@pytest.mark.parametrize("end", [b"", b"\n"], ids=["one line", "many lines"])
def test_an_endless_event_is_refused(end):
    with pytest.raises(bridge.Fault, match="larger than 16"):
        parse([b"data: " + b"x" * bridge.MB + end] * 17)


def test_pages_fit_and_add_up_to_the_text():
    rng = random.Random(4)
    for _ in range(300):
        held, room = bridge.HeldResult("owner"), rng.randint(400, 3000)
        alphabet = rng.sample(["a", " ", "灯", "😀", '"', "\\", "\n", "\x01", "\u2028"], rng.randint(1, 4))
        held.text = "".join(rng.choice(alphabet) * rng.choice([1, 1, 300]) for _ in range(rng.randint(1, 60)))
        held.failed = rng.random() < 0.3
        pages, more = [], True
        while more:
            page = held.page(room)
            size = len(json.dumps(page, ensure_ascii=False).encode()) - 2
            assert size * (1 + held.failed) <= room + bridge.FOOTER_BYTES
            more = held.id in page
            pages.append(page.rpartition("\n")[0] if more else page)
        assert "".join(pages) == held.text and all(pages)
        again = rng.randrange(len(pages))
        assert held.page(room, again + 1).startswith(pages[again])
