"""The journal against a plain model, with seeded random histories."""

import copy
import errno
import os
import random

import pytest

from xiaozhi_bridge import Journal

WORDS = ["a", "b", "c", "", "客厅", 'q"\\', "line\nbreak\u2028", "../x"]


def random_changes(rng):
    def change():
        verb = rng.choice(["put", "put", "set", "del"])
        row = {rng.choice(WORDS): rng.choice([*WORDS, 0, 1.5, None, [1], {"k": True}]) for _ in range(rng.randrange(3))}
        return verb, rng.choice(["plain", "表/一"]), rng.choice(WORDS), None if verb == "del" else row

    return [change() for _ in range(rng.randrange(4))]


def apply(model, changes):
    for verb, table, key, row in copy.deepcopy(changes):
        rows = model.setdefault(table, {})
        if verb == "put":
            rows[key] = row
        elif verb == "del":
            rows.pop(key, None)
        elif key in rows:
            rows[key].update(row)


def ordered(tables):
    """The order of rows matters: it is the order of the mail."""
    return {table: list(rows.items()) for table, rows in tables.items() if rows}


def contents(path):
    journal = Journal(str(path))
    with journal.open():
        return ordered(journal.tables)


def no_space(fd):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("seed", range(10))
def test_writers_that_take_turns_restart_compact_and_fail_agree_with_the_model(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(Journal, "SLACK", 300)
    rng, path, model, headers = random.Random(seed), tmp_path / "journal", {}, set()
    writers = [Journal(str(path)) for _ in range(3)]
    for _ in range(300):
        number, changes, dice = rng.randrange(3), random_changes(rng), rng.random()
        if dice < 0.05:
            writers[number] = Journal(str(path))
        writer = writers[number]
        monkeypatch.setattr(os, "fsync", lambda fd: None)
        with writer.open():
            assert ordered(writer.tables) == ordered(model)
            if dice > 0.95:
                writer.compact()
            elif dice > 0.85 and changes:
                monkeypatch.setattr(os, "fsync", no_space)
                with pytest.raises(OSError, match="No space"):
                    writer.commit(changes)
            else:
                writer.commit(changes)
                apply(model, changes)
            assert ordered(writer.tables) == ordered(model)
        headers.update(path.read_bytes().splitlines()[:1] if path.exists() else [])
    assert contents(path) == ordered(model)
    assert len(headers) > 1, "the file was never rewritten"
    assert sorted(os.listdir(tmp_path)) == ["journal", "journal.lock"]


def test_a_file_cut_at_any_byte_holds_whole_transactions_and_takes_more(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    rng, path, model = random.Random(0), tmp_path / "journal", {}
    writer, states = Journal(str(path)), {0: {}}
    while len(states) < 7:
        if changes := random_changes(rng):
            with writer.open():
                writer.commit(changes)
            apply(model, changes)
            states[path.stat().st_size - 1] = copy.deepcopy(model)  # Whole even without its line break.
    whole, last = path.read_bytes(), [("put", "plain", "last", {})]
    for length in range(len(whole) + 1):
        path.write_bytes(whole[:length])
        expected = copy.deepcopy(states[max(end for end in states if end <= length)])
        writer = Journal(str(path))
        with writer.open():
            writer.commit(last)
        apply(expected, last)
        assert contents(path) == ordered(expected), length
