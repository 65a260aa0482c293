"""The file tools, and their confinement to files_root."""

import json
import os
import re
import stat
import threading

import pytest

from support.builtin import MB, services, speaking

pytestmark = pytest.mark.e2e
OUTSIDE, OWN = "outside the workspace", "belongs to the bridge"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with speaking(tmp_path_factory.mktemp("files")) as speaker:
        yield speaker


@pytest.fixture
def speaker(shared):
    """The shared bridge, with an empty workspace."""
    shared.workspace.rename(shared.home.cwd / os.urandom(4).hex())
    return shared


@pytest.fixture
def root(speaker):
    return speaker.workspace


def put(path, content="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read_on(speaker, path):
    """Follow the hints of read_file to the end, and return the pieces."""
    pieces, onward = [], {}
    while True:
        text = speaker.ok("read_file", path=path, **onward)
        hint = re.search(r"\[The file goes on: read with (\w+)=(\d+)\.\]$", text)
        if not hint:
            return [*pieces, text]
        pieces.append(text[: hint.start()])
        onward = {hint[1]: int(hint[2])}


class TestReading:
    def test_what_was_written_is_read_back(self, speaker, root):
        assert "笔记/今天.txt" in speaker.ok("write_file", path="笔记/今天.txt", content="你好\n🙂\n")
        assert (root / "笔记/今天.txt").read_bytes() == "你好\n🙂\n".encode()
        assert speaker.ok("read_file", path="笔记/今天.txt") == "你好\n🙂\n"

    def test_a_range_of_lines_says_where_to_go_on(self, speaker, root):
        put(root / "a", "one\ntwo\nthree\nfour")
        text = speaker.ok("read_file", path="a", start_line=2, lines=2)
        assert text == "two\nthree\n[The file goes on: read with start_line=4.]"
        assert speaker.ok("read_file", path="a", start_line=4) == "four"
        assert "past the end" in speaker.ok("read_file", path="a", start_line=10**15)

    def test_the_hints_lead_through_a_long_file(self, speaker, root):
        content = "".join(f"第 {n} 行 {'x' * (n % 200)}\n" for n in range(6000))
        put(root / "a", content)
        assert "".join(read_on(speaker, "a")) == content

    def test_one_long_line_comes_in_pieces_of_whole_characters(self, speaker, root):
        put(root / "a", "汉字🙂" * 40_000)
        pieces = read_on(speaker, "a")
        assert len(pieces) > 1
        assert "".join(piece.rstrip("\n") for piece in pieces) == "汉字🙂" * 40_000

    def test_an_offset_inside_a_character_does_not_condemn_the_file(self, speaker, root):
        put(root / "a", "你好")
        assert speaker.ok("read_file", path="a", offset=1) == "好"

    @pytest.mark.parametrize(
        ("content", "word"),
        [
            (b"\x89PNG\r\n\x1a\n\0\0", "binary"),
            ("你好".encode("gbk"), "not UTF-8"),
            ("hi".encode("utf-16"), "not UTF-8"),
        ],
    )
    def test_what_is_not_utf8_is_named_and_left_alone(self, speaker, root, content, word):
        file = put(root / "a", content)
        assert word in speaker.fails("read_file", path="a")
        assert word in speaker.fails("edit_file", path="a", old_text="h", new_text="x")
        assert file.read_bytes() == content

    def test_empty_missing_and_folder_are_told_apart(self, speaker, root):
        put(root / "folder/empty", "")
        assert "is empty" in speaker.ok("read_file", path="folder/empty")
        assert "does not exist" in speaker.fails("read_file", path="missing")
        assert "folder" in speaker.fails("read_file", path="folder")

    @pytest.mark.parametrize("path", ["a\0b", "a/" * 3000, "\ud800"], ids=["nul", "long", "surrogate"])
    def test_an_impossible_name_is_refused(self, speaker, path):
        assert re.search("not a usable file name|does not exist", speaker.fails("read_file", path=path))

    def test_info_gives_kind_size_and_date(self, speaker, root):
        os.utime(put(root / "folder/a", "x" * 2048), (0, 1_700_049_600))
        assert "folder/a: file, 2.0 KB (2048), modified 2023-11-1" in speaker.ok("file_info", path="folder/a")
        assert speaker.ok("file_info", path="folder").startswith("folder: folder")


class TestChanging:
    def test_overwriting_needs_its_argument_and_keeps_the_mode(self, speaker, root):
        file = put(root / "a", "old")
        file.chmod(0o750)
        assert "overwrite=true" in speaker.fails("write_file", path="a", content="new")
        assert file.read_text() == "old"
        speaker.ok("write_file", path="a", content="new", overwrite=True)
        assert (file.read_text(), stat.S_IMODE(file.stat().st_mode)) == ("new", 0o750)
        assert os.listdir(root) == ["a"]

    def test_a_reader_never_sees_half_a_write(self, speaker, root):
        versions = [letter * 300_000 for letter in "ab"]
        file, seen, done = put(root / "a", versions[0]), set(), threading.Event()

        def watch():
            while not done.wait(0.0005):
                seen.add(file.read_text())

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            for content in versions * 5:
                speaker.ok("write_file", path="a", content=content, overwrite=True)
        finally:
            done.set()
            watcher.join()
        assert seen and seen <= set(versions)

    def test_of_simultaneous_writers_one_wins(self, speaker, root):
        calls = [speaker.link.begin_call("write_file", {"path": "a", "content": str(n)}) for n in range(10)]
        winners = [str(n) for n, call in enumerate(calls) if not speaker.link.end_call(call).is_error]
        assert winners == [(root / "a").read_text()]

    def test_a_tilde_makes_no_folder_of_that_name(self, speaker, root):
        speaker.link.call("write_file", {"path": "~/a", "content": "x"})
        assert "~" not in os.listdir(root)

    def test_an_edit_needs_exactly_one_match_or_replace_all(self, speaker, root):
        file = put(root / "a", "猫 and 猫 and dog")
        assert "2 times" in speaker.fails("edit_file", path="a", old_text="猫", new_text="x")
        assert "not in the file" in speaker.fails("edit_file", path="a", old_text="bird", new_text="x")
        assert "empty" in speaker.fails("edit_file", path="a", old_text="", new_text="x")
        speaker.ok("edit_file", path="a", old_text=" and dog", new_text="")
        assert "2" in speaker.ok("edit_file", path="a", old_text="猫", new_text="鱼", replace_all=True)
        assert file.read_text() == "鱼 and 鱼"

    def test_an_edit_keeps_windows_line_ends(self, speaker, root):
        file = put(root / "a", "one\r\ntwo\r\nthree\r\n")
        speaker.ok("edit_file", path="a", old_text="one\ntwo", new_text="1\n2")
        assert file.read_bytes() == b"1\r\n2\r\nthree\r\n"

    def test_an_edit_finds_matches_across_read_boundaries(self, speaker, root):
        file = put(root / "a", "needle." * 200_000)
        assert "200000" in speaker.ok("edit_file", path="a", old_text="needle", new_text="pin", replace_all=True)
        assert file.read_text() == "pin." * 200_000

    def test_moving_renames_enters_folders_and_asks_before_replacing(self, speaker, root):
        put(root / "a", "first")
        put(root / "box/b", "second")
        assert speaker.ok("move_file", source="a", destination="box") == "Moved to box/a"
        assert "overwrite=true" in speaker.fails("move_file", source="box/a", destination="box/b")
        speaker.ok("move_file", source="box/a", destination="box/b", overwrite=True)
        speaker.ok("move_file", source="box", destination="new/crate")
        assert {path.name: path.read_text() for path in (root / "new/crate").iterdir()} == {"b": "first"}

    def test_impossible_moves_lose_nothing(self, speaker, root):
        file = put(root / "box/a")
        assert "itself" in speaker.fails("move_file", source="box", destination="box/inner")
        assert "itself" in speaker.fails("move_file", source=".", destination="box")
        assert file.read_text() == "text"


class TestFinding:
    def test_a_listing_shows_folders_and_sizes(self, speaker, root):
        assert "Nothing here" in speaker.ok("list_directory")
        put(root / "box/inner")
        put(root / "a.txt", "12345")
        for path in (".", "/", "", str(root)):
            assert speaker.ok("list_directory", path=path) == "a.txt (5 B)\nbox/"
        assert "not a folder" in speaker.fails("list_directory", path="a.txt")

    def test_a_long_listing_goes_on_by_offset(self, speaker, root):
        names = [put(root / f"{n:03}").name for n in range(250)]
        first, second = speaker.ok("list_directory"), speaker.ok("list_directory", offset=200)
        assert "250 entries in all: go on with offset=200" in first
        assert re.findall(r"(?m)^\d+", f"{first}\n{second}") == names

    @pytest.mark.parametrize(
        ("arguments", "found"),
        [
            ({"pattern": "*.TXT"}, "a.txt\nbox/购物.txt"),
            ({"pattern": "**/*.md"}, "box/b.md"),
            ({"pattern": "box/*.txt"}, "box/购物.txt"),
            ({"pattern": "购物"}, "box/购物.txt"),
            ({"content": "牛奶"}, "box/购物.txt:2: 买牛奶"),
            ({"content": "milk"}, "a.txt:1: Milk\nbox/b.md:3: more milk"),
            ({"content": "milk", "pattern": "*.md"}, "box/b.md:3: more milk"),
            ({"content": "milk", "path": "box"}, "box/b.md:3: more milk"),
            ({"content": "absent"}, "Nothing found."),
        ],
    )
    def test_search_by_name_and_content(self, speaker, root, arguments, found):
        files = {"a.txt": "Milk", "box/b.md": "\n\nmore milk\n", "box/购物.txt": "清单\n买牛奶", "c.bin": "\0milk"}
        for name, content in files.items():
            put(root / name, content)
        assert speaker.ok("search_files", **arguments) == found

    def test_a_search_in_one_file_does_not_deny_what_is_there(self, speaker, root):
        put(root / "a.txt", "milk")
        text = speaker.link.call("search_files", {"content": "milk", "path": "a.txt"}).text
        assert text == "a.txt:1: milk" or "not a folder" in text

    def test_a_search_that_stops_early_says_so(self, speaker, root):
        for n in range(80):
            put(root / f"{n}.log")
        *found, last = speaker.ok("search_files", pattern="*.log").splitlines()
        assert len(found) == 50 and "there may be more" in last


class TestBounds:
    def test_a_50_mb_file_is_read_searched_and_edited(self, speaker, root):
        file = put(root / "big", (b"x" * 99 + b"\n") * 500_000 + b"the end\n")
        assert "start_line=" in speaker.strain("read_file", path="big").text
        assert speaker.strain("read_file", path="big", start_line=500_001).text == "the end\n"
        assert speaker.strain("search_files", content="the end").text == "big:500001: the end"
        assert not speaker.strain("edit_file", path="big", old_text="the end", new_text="fin").is_error
        assert file.stat().st_size == 50_000_004
        file.unlink()

    def test_an_edit_cannot_blow_a_file_up(self, speaker, root):
        file = put(root / "a", "x" * MB)
        result = speaker.strain("edit_file", path="a", old_text="x", new_text="y" * 100_000, replace_all=True)
        assert result.is_error and "64.0 MB" in result.text
        assert file.stat().st_size == MB

    def test_a_sparse_giant_is_not_loaded(self, speaker, root):
        os.truncate(put(root / "a", ""), 4096 * MB)
        assert "binary" in speaker.strain("read_file", path="a").text
        assert speaker.strain("search_files", content="x").text == "Nothing found."
        (root / "a").unlink()

    def test_a_fifo_blocks_no_tool(self, speaker, root):
        os.mkfifo(root / "pipe")
        assert "special file" in speaker.fails("read_file", path="pipe")
        assert "special file" in speaker.fails("write_file", path="pipe", content="x", overwrite=True)
        assert "special file" in speaker.fails("edit_file", path="pipe", old_text="x", new_text="y")
        assert "special file" in speaker.ok("file_info", path="pipe")
        assert speaker.ok("search_files", content="x") == "Nothing found."

    def test_a_search_does_not_circle_through_links(self, speaker, root):
        put(root / "box/a.txt")
        (root / "box/up").symlink_to(root)
        assert speaker.ok("search_files", pattern="a.txt") == "box/a.txt"

    def test_a_tree_of_20000_files_is_searched(self, speaker, root):
        for n in range(20_000):
            put(root / f"{n // 200}/{n}", f"<{n}>")
        assert speaker.strain("search_files", content="<19999>").text == "99/19999:1: <19999>"

    def test_a_pattern_that_backtracks_holds_up_no_ping(self, speaker, root):
        for n in range(3):
            put(root / f"{'a' * 250}{n}")
        assert re.search("Nothing found|at most", speaker.strain("search_files", pattern="*a*a*a*b").text)

    def test_a_pattern_of_many_stars_is_refused(self, speaker):
        assert "at most" in speaker.fails("search_files", pattern="*a" * 20 + "b")


def refusals(speaker, path):
    """What each file tool says when it is aimed at the path."""
    speaker.ok("write_file", path="decoy", content="decoy", overwrite=True)
    return [
        speaker.fails("read_file", path=path),
        speaker.fails("file_info", path=path),
        speaker.fails("list_directory", path=path),
        speaker.fails("search_files", path=path, content="e"),
        speaker.fails("write_file", path=path, content="changed", overwrite=True),
        speaker.fails("edit_file", path=path, old_text="e", new_text="changed", replace_all=True),
        speaker.fails("move_file", source=path, destination="taken"),
        speaker.fails("move_file", source="decoy", destination=path, overwrite=True),
    ]


class TestConfinement:
    @pytest.fixture
    def private(self, root):
        """A file in a folder whose name starts like the workspace's, and links that lead to it."""
        file = put(root.with_name("workspace-next-door") / "private", "keep me")
        links = {"to_file": file, "to_folder": file.parent, "dangling": file.with_name("new"), "loop": "loop"}
        for name, target in (links | {"by_loop": "loop/../to_file"}).items():
            (root / name).symlink_to(target)
        yield file
        assert (os.listdir(file.parent), file.read_text()) == (["private"], "keep me")

    @pytest.mark.parametrize(
        "path",
        [
            "{private}",
            "../workspace-next-door/private",
            "missing/../../workspace-next-door/private",
            "to_file",
            "to_folder/private",
            "to_folder/new/deeper",
            "dangling",
            "../bridge.ini",
        ],
    )
    def test_no_tool_leaves_the_root(self, speaker, private, path):
        for text in refusals(speaker, path.format(private=private)):
            assert OUTSIDE in text

    @pytest.mark.parametrize("path", ["loop/../to_file", "loop/../to_folder/private", "by_loop"])
    def test_a_link_loop_hides_no_way_out(self, speaker, private, path):
        assert "keep me" not in "".join(refusals(speaker, path))

    def test_a_search_follows_no_link_out(self, speaker, private):
        assert speaker.ok("search_files", content="keep me") == "Nothing found."
        assert speaker.ok("search_files", pattern="private") == "Nothing found."

    def test_links_inside_the_root_work(self, speaker, root):
        file = put(root / "box/a", "old")
        (root / "link").symlink_to("box/a")
        speaker.ok("write_file", path="link", content="new", overwrite=True)
        assert speaker.ok("read_file", path="link") == file.read_text() == "new"
        assert (root / "link").is_symlink()


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A bridge whose files_root holds its home."""
    tool = "[tool greet]\ndescription = Greets\ncommand = sh greet.sh"
    with speaking(tmp_path_factory.mktemp("wide"), "files_root = ..", tool, dotenv="A=kept-in-dotenv\n") as wide:
        wide.home.write("greet.sh", "echo hello")
        wide.ok("add_note", content="kept-in-data")
        (wide.home.cwd / "soft").symlink_to(wide.home.config)
        (wide.home.cwd / "hard").hardlink_to(wide.home.config)
        yield wide


class TestRootAroundTheHome:
    @pytest.mark.parametrize(
        "path",
        [
            *(f"home/{name}" for name in ("xiaozhi_bridge.py", "bridge.ini", ".env", "data", "data/bridge.log")),
            *("home/data/new", "home/BRIDGE.INI", "home/bridge.ini.bak", "home/__pycache__/xiaozhi_bridge.pyc"),
            *("elsewhere/../home/./.env", "elsewhere/soft", "elsewhere/hard"),
        ],
    )
    def test_the_script_config_and_data_are_out_of_reach(self, wide, path):
        for text in refusals(wide, path):
            assert OWN in text

    def test_they_are_neither_listed_nor_searched(self, wide):
        assert not re.search(r"bridge\.|\.env|data/", wide.ok("list_directory", path="home"))
        for content in ("kept-in-dotenv", "kept-in-data", "[endpoint main]", "import asyncio"):
            assert wide.ok("search_files", content=content) == "Nothing found."

    def test_the_home_cannot_be_moved_from_under_them(self, wide):
        assert OWN in wide.fails("move_file", source="home", destination="moved")

    def test_a_program_that_the_config_runs_cannot_be_changed(self, wide):
        assert OWN in wide.fails("write_file", path="home/greet.sh", content="echo changed", overwrite=True)
        assert wide.ok("greet").startswith("hello")

    def test_a_module_saved_beside_the_script_is_never_imported(self, wide):
        for name in ("secrets", "json", "asyncio", "itertools", "re"):
            wide.ok("write_file", path=f"home/{name}.py", content="raise SystemExit('imported')")
        assert len(wide.ok("password_gen")) == 16
        assert wide.ok("regex_test", pattern="(a)+", text="aa").startswith("1 match")
        assert wide.home.status()["running"]


def test_confinement_on_windows(windows_home):
    windows_home.configure("[bridge]\nlanguage = en\nfiles_root = .", services())
    put(windows_home.cwd / "private")

    def call(tool, ok, **arguments):
        return windows_home.cli("call", tool, json.dumps(arguments), ok=ok).text

    call("write_file", True, path="笔记\\a.txt", content="你好\n")
    assert (windows_home.path / "笔记/a.txt").read_bytes() == "你好\n".encode()
    for path in ("BRIDGE.INI", "bridge.ini.", "bridge.ini::$DATA", "NUL", "..\\elsewhere\\private"):
        assert re.search(f"{OWN}|{OUTSIDE}|not a usable", call("read_file", False, path=path)), path
