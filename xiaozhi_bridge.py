#!/usr/bin/env python3
"""Give the Xiaozhi (小智) voice assistant tools, and let speakers and coding agents pass messages and tasks.

This file is the whole product. It needs Python 3.8 or newer and nothing outside the standard library:

    python3 xiaozhi_bridge.py run

A call takes one road, whichever door it came through:

    door (Xiaozhi WebSocket | stdio | HTTP /mcp | panel | command line)
      -> Session: who is calling, and the limits of that door
      -> Catalog: which tools this caller has, under which names
      -> Tool: built in | declared in bridge.ini | upstream (stdio, Streamable HTTP, SSE)

One Runtime holds what the sessions share: a Snapshot of the config, the tools and the people, which is replaced whole,
and one Signal that says so. The road of a call is made of callbacks, not tasks, which is where the speed comes from.

The sections each use only those above them, except that a tool is handed the Runtime, and anything may log:

    Launch              the version check, a lean restart, imports
    Basics              limits, two languages, faults, the interpreter's shortcuts, JSON and text
    Secrets             two kinds of hiding, and cutting text safely
    Time                the family's zone, two calendars, repeats, and times as people say them
    Threads and timers  threads, races, signals, deadlines, batched writes
    Log                 the file and the console, with a rate for each source
    Host                what differs between systems: locks, durable writes, process trees, machine figures
    Push services       what each one is sent, and what its answer means
    Config              bridge.ini and .env as one value that fails closed
    Config edits        changes that keep comments; other programs' JSON
    Network             back-off, proxies, TLS, the public-address guard, HTTP and SSE
    WebSocket           an RFC 6455 codec without I/O, and its client
    Schemas             arguments converted as models mean them; schemas rewritten as their APIs take them
    Tools               doors, tools, calls and results; built-ins as decorated functions
    MCP                 the protocol's two eras
    Upstreams           one JSON-RPC client, three transports, one supervisor
    Workers             one turn of Codex, Claude Code or any command, and its true outcome
    Store               JSON files under a lock, changed whole or not at all; the upgrade from format 1
    Post office         the directory, mail, deliveries, reminders, tasks, notes and lists
    Errands             what the running bridge does about them: deliveries, and workers here or elsewhere
    Built-ins           files, web, weather, system, dev, shell, messages
    Tool search         terms in two languages, and the index behind find_tools
    Catalogs            which tools each caller has, and the list that fits
    Runtime             the snapshot, held results, and following the files
    Sessions            the server side of MCP, for agents and for speakers; the stdio door
    Bridge              endpoint links, timed calls, and the running bridge
    Actions             what the owner can do, and the command line's way in
    Panel               the HTTP API, /mcp, /context, and the page
    Command line        verbs, doctor, service files, main

The commands, settings, tools and routes are stable. The names in this file are not an API.
"""

# ======================================================================================================================
# Launch
# ======================================================================================================================
# The file keeps to syntax that Python 3.6 can parse, so that an old Python gets as far as the sentence below.

import sys

__version__ = "1.0.0"

if sys.hexversion < 0x03080000:
    sys.exit("xiaozhi_bridge.py needs Python 3.8 or newer. 需要 Python 3.8 或更新的版本。")

if __name__ == "__main__" and not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
    del sys.path[0]  # A json.py that someone saves beside the script must not be imported.

import os

# Has glibc give freed memory back at once, and keep one heap rather than one for each thread.
MALLOC_TUNING = {"MALLOC_MMAP_THRESHOLD_": "131072", "MALLOC_TOP_PAD_": "0", "MALLOC_ARENA_MAX": "1"}

OPTIONS_WITH_VALUES = ("--home", "--as", "--tools", "--endpoint", "--worker", "--cwd")
_words = [word for last, word in zip(sys.argv, sys.argv[1:]) if word[:1] != "-" and last not in OPTIONS_WITH_VALUES]

if __name__ == "__main__" and _words[:1] in (["run"], ["mcp"], ["work"]) and sys._getframe().f_back is None:
    # Compiling this file leaves megabytes that the process never gives back. So the long-running verbs hand the code
    # just compiled to a fresh interpreter, through memory: there is no cache to go stale and nothing to write.
    import marshal

    try:
        _fd = os.memfd_create("xiaozhi-bridge", 0)
        with open(_fd, "wb", closefd=False) as _memory:
            marshal.dump(sys._getframe().f_code, _memory)
            _memory.seek(0)
        # It calls `main` itself, so that this top level's own code is freed first.
        _load = f"import marshal,sys;__file__=_handed=sys.argv.pop(1);exec(marshal.loads(open({_fd},'rb').read()))"
        _load += ";sys.exit(main())"
        # No site-packages, which we do not use; and where Python can promise it, no module from the working folder.
        _flags = "-S" + ("P" if sys.hexversion >= 0x030B0000 else "") + ("E" if sys.flags.ignore_environment else "")
        _words = [sys.executable, _flags, "-Xno_debug_ranges", "-c", _load, __file__, *sys.argv[1:]]
        os.execve(sys.executable, _words, {**MALLOC_TUNING, **os.environ})
    except (AttributeError, OSError, ValueError):
        pass  # Not Linux: carry on as we are.

# OpenWrt splits the standard library. These are the parts that we need beyond python3-light.
OPENWRT_PACKAGES = {
    "_ssl": "python3-openssl",
    "_codecs_cn": "python3-codecs",
    "_multibytecodec": "python3-codecs",
    "asyncio": "python3-asyncio",
    "email": "python3-email",
    "logging": "python3-logging",
    "unicodedata": "python3-codecs",
    "urllib": "python3-urllib",
}


def name_missing_module(error: ImportError) -> "Tuple[str, str]":
    package = OPENWRT_PACKAGES.get(str(error.name).split(".")[0], "python3-light")
    return (
        f"Python lacks the module {error.name}. On OpenWrt: opkg install {package} (or apk add {package})",
        f"Python 缺少模块 {error.name}。OpenWrt 上请安装 {package}",
    )


try:
    import asyncio
    import base64
    import bisect
    import codecs
    import collections
    import concurrent.futures
    import configparser
    import contextlib
    import dataclasses
    import email  # noqa: F401 - Needed only later, but a missing package is best named at once.
    import enum
    import errno
    import fnmatch
    import functools
    import getopt
    import hashlib
    import hmac
    import inspect
    import ipaddress
    import itertools
    import json
    import math
    import operator
    import queue
    import re
    import select
    import shlex
    import signal
    import socket
    import ssl
    import stat
    import struct
    import subprocess
    import threading
    import time
    import unicodedata
    import warnings
    from typing import (
        TYPE_CHECKING,
        Any,
        AnyStr,
        AsyncIterator,
        Awaitable,
        BinaryIO,
        Callable,
        Coroutine,
        Deque,
        Dict,
        FrozenSet,
        Iterable,
        Iterator,
        List,
        Literal,
        Mapping,
        NamedTuple,
        NewType,
        Optional,
        Sequence,
        Set,
        TextIO,
        Tuple,
        Type,
        TypeVar,
        Union,
        cast,
    )
    from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlencode, urljoin, urlsplit
except ImportError as _error:
    sys.exit("\n".join(name_missing_module(_error)))

if TYPE_CHECKING:
    import datetime
    import http.client
    import http.server

# ======================================================================================================================
# Basics
# ======================================================================================================================
# Words for people are a `Text`, in both languages. Whatever goes wrong is a `Fault`: its class says whether to try
# again, and its `cause` is for the few callers that must tell more. Nothing here does I/O or belongs to a thread.

T = TypeVar("T")
Json = Dict[str, Any]
Table = Dict[str, str]

SCRIPT = os.path.abspath(__file__)
KB = 1024
MB = 1024 * KB
MAX_MESSAGE = 16 * MB  # Any one message that we read: from an endpoint, an agent or an upstream.
MAX_CONFIG = 4 * MB  # bridge.ini, .env or an imported file. A thousand endpoints take a tenth of it.
MAX_NAME = 50  # Characters in the name of a user or a section.
CHUNK = 64 * KB  # One read. Below the size at which malloc maps fresh pages for every buffer.
BLOCK = 4 * KB  # What even a small file takes on a disk.
FORMAT = 2  # Of every file under data/.


class Text:
    """Words for a person, in both languages. `str()` gives the owner's language; the log takes `.en`."""

    __slots__ = ("en", "zh")
    language = "en"

    def __init__(self, en: str = "", zh: Optional[str] = None) -> None:
        self.en = en
        self.zh = en if zh is None else zh

    def __str__(self) -> str:
        return self.pick(Text.language)

    def __add__(self, other: "Text") -> "Text":
        return Text(self.en + other.en, self.zh + other.zh)

    def pick(self, language: str) -> str:
        return self.zh if language == "zh" else self.en


def tr(en: str, zh: str) -> str:
    """A Text that is wanted at once."""
    return str(Text(en, zh))


class Cause(str, enum.Enum):
    """The API shows these values."""

    OTHER = "other"
    # Of the config and its edits
    UNSET = "unset"
    EXISTS = "exists"
    MISSING = "missing"
    # Of dialling
    DNS = "dns"
    NETWORK = "network"
    PROXY = "proxy"
    PRIVATE = "private"
    TLS = "tls"
    TLS_ROOTS = "tls_roots"
    CLOCK = "clock"
    TIMEOUT = "timeout"
    # Of a link
    TOKEN = "token"
    EXPIRED = "expired"
    REPLACED = "replaced"
    SERVER = "server"
    CLOSED = "closed"


class Fault(Exception):
    """A failure that a person can act on. It names the cause and, where there is one, the remedy."""

    def __init__(self, words: Union[Text, str], zh: Optional[str] = None, cause: Cause = Cause.OTHER) -> None:
        self.text = words if isinstance(words, Text) else Text(words, zh)
        self.cause = cause

    def __str__(self) -> str:
        return str(self.text)


class Unsent(Fault):
    """It provably came before the other side could act, so trying again is safe."""


class OutcomeUnknown(Fault):
    """The request may have been acted on, so it is never sent again."""


CANCELLED = Text("Cancelled.", "已取消。")
SYSTEM_ERRORS = {
    errno.ENOENT: "找不到文件",
    errno.EACCES: "没有权限",
    errno.ENOSPC: "磁盘已满",
    errno.EROFS: "磁盘只读",
    errno.EIO: "磁盘读写出错",
    errno.EEXIST: "文件已存在",
    errno.ENAMETOOLONG: "文件名太长",
    errno.EISDIR: "这是文件夹",
    errno.ENOTDIR: "这不是文件夹",
}


def as_fault(error: BaseException) -> Fault:
    """Put any exception into words. One that we did not expect is also logged, with its place."""
    if isinstance(error, Fault):
        return error
    if isinstance(error, OSError):
        cause = error.strerror or str(error) or type(error).__name__
        said = SYSTEM_ERRORS.get(error.errno or 0, cause)
        where = f": {clip(os.path.basename(str(error.filename)), 60)}" if error.filename else ""
        return Fault(f"The system reports: {cause}{where}", f"系统报告：{said}{where}")
    if isinstance(error, RecursionError):
        return Fault("The data is nested too deeply.", "数据嵌套太深。")
    if isinstance(error, ImportError):
        return Fault(*name_missing_module(error))
    import traceback

    places = [f"{frame.f_code.co_name}:{line}" for frame, line in traceback.walk_tb(error.__traceback__)]
    log.note("internal error", f"{error!r} at {' > '.join(places[-4:])}")
    return Fault(f"Internal error: {error!r}", f"内部错误：{error!r}")


# ---- Shortcuts -------------------------------------------------------------------------------------------------------
# Every use of an interpreter's private parts, beyond the launch's one frame. Each stands beside the public way, which
# is taken wherever the part is missing. The gains are from the benchmark's echo calls, on Python 3.11.

to_json: Callable[[Any], str] = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
json_string: Callable[[str], str] = getattr(json.encoder, "encode_basestring", to_json)
with contextlib.suppress(AttributeError, TypeError):  # In place of a new encoder each time. Saves a tenth of a call.
    _json: Any = json.encoder
    _encode = _json.c_make_encoder(None, json.JSONEncoder().default, _json.encode_basestring, None, ":", ",", 0, 0, 1)

    def to_json(value: Any) -> str:
        return "".join(_encode(value, 0))


def limit_reads(transport: Any) -> None:
    """In place of a new 256 KB buffer, and so an mmap and an munmap, for each read. Saves a sixth of a call."""
    with contextlib.suppress(AttributeError):
        transport.max_size = CHUNK


def limit_tls_buffers() -> None:
    """In place of asyncio's own, where a TLS record is 16 KB. Saves 240 KB for each endpoint."""
    with contextlib.suppress(AttributeError):
        cast(Any, asyncio).sslproto.SSLProtocol.max_size = 17 * KB


def read_pipe_at_once(pipe: Any, receive: Callable[[bytes], None]) -> None:
    """In place of `pipe_data_received`, which is called a whole turn of the loop later. Saves 7% of a call."""
    with contextlib.suppress(AttributeError):
        pipe.get_protocol().data_received = receive


# ---- JSON and text ---------------------------------------------------------------------------------------------------


def finite_or_none(text: str) -> Optional[float]:
    """NaN and Infinity are not JSON, and passing them on would break the next reader."""
    number = float(text)
    return number if math.isfinite(number) else None


_decode_json = json.JSONDecoder(parse_constant=finite_or_none, parse_float=finite_or_none).raw_decode


def from_json(data: Union[str, bytes]) -> Any:
    """Parse JSON, or raise ValueError."""
    text = data if isinstance(data, str) else data.decode("utf-8", "replace")
    try:
        value, end = _decode_json(text, 0 if text[:1] == "{" else len(text) - len(text.lstrip()))
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if end < len(text) and not text[end:].isspace():
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def json_or(data: Union[str, bytes], default: Any = None) -> Any:
    try:
        return from_json(data)
    except ValueError:
        return default


def json_bytes(value: Any) -> bytes:
    return to_json(value).encode("utf-8", "replace")  # A lone surrogate becomes "?".


def as_dict(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> List[Any]:
    return value if isinstance(value, list) else []


def fitting(text: str, room: int, start: int = 0) -> int:
    """How many characters of `text`, from `start`, fit into `room` bytes of a JSON string. At least one."""
    count = min(len(text) - start, max(room, 1))
    while count > 1:
        size = len(json_bytes(text[start : start + count])) - 2
        if size <= room:
            break
        count = max(1, count * room // size)
    return count


def fold(name: str) -> str:
    """A name without its case, width and spaces."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


# The traditional characters of everyday requests, each followed by its simplified form.
TRADITIONAL = """
    並并佈布佔占併并來来係系倆俩倉仓個个們们傘伞備备傳传價价儲储兒儿內内兩两冊册別别刪删剛刚創创劃划劇剧動动務务勞劳
    勢势匯汇區区問问啓启啟启喚唤喫吃單单國国圖图執执報报場场塊块塵尘壓压夾夹婦妇媽妈實实審审寫写寶宝專专對对導导層层
    師师帶带幣币幫帮幹干幾几庫库廚厨廣广廳厅張张彈弹後后徑径從从復复恆恒愛爱態态慶庆憶忆懸悬戲戏戶户捲卷掃扫採采換换
    擇择擊击據据擡抬攝摄數数於于時时晝昼暫暂曆历書书會会東东條条業业構构樂乐標标樣样樹树機机檔档檢检權权歡欢歷历氣气
    沒没況况減减準准溫温溼湿滅灭滾滚漲涨潤润濕湿濾滤瀏浏為为煉炼煩烦熱热燈灯營营爲为爺爷狀状獲获現现環环畫画異异當当
    發发監监盤盘碼码禮礼種种稱称積积筆笔節节篩筛簾帘籤签約约紅红紙纸級级細细終终組组結结絡络給给統统經经綠绿維维網网
    線线編编緯纬縮缩總总織织繪绘繫系繼继續续纔才羣群聖圣聞闻聯联聲声聽听腦脑腳脚臘腊臥卧臺台與与舊旧萬万葉叶著着蔥葱
    薦荐藍蓝藥药蘋苹號号裏里裝装裡里製制複复覆复視视親亲覺觉覽览訂订計计訊讯記记訪访設设訴诉評评詞词詢询話话詳详誌志
    誕诞誤误說说説说調调請请論论識识譜谱譯译議议讀读豬猪貝贝財财貨货買买費费資资賬账購购賽赛趨趋車车軍军較较載载輯辑
    輸输轉转辦办農农這这週周進进遊游運运過过達达遞递遠远遲迟選选還还邊边郵邮醬酱鈕钮銷销錄录錢钱錯错鍊炼鍛锻鍵键鍾钟
    鎖锁鏈链鏡镜鐘钟鐵铁長长門门閉闭開开閏闰閒闲間间閱阅閲阅關关陰阴陽阳隊队隨随雙双雞鸡離离雲云電电霧雾靜静韋韦響响
    頁页項项順顺預预頭头頻频題题顏颜類类顯显風风颳刮飛飞飯饭餅饼餘余館馆駕驾騎骑體体鬥斗鬧闹魚鱼鹽盐麵面麼么黃黄點点
    黨党龍龙"""


@functools.lru_cache(maxsize=None)
def simplifications() -> Dict[int, int]:
    pairs = "".join(TRADITIONAL.split())
    return str.maketrans(pairs[::2], pairs[1::2])


def simplified(text: str) -> str:
    return text.translate(simplifications())


def loosely(word: Any) -> str:
    """A name or a choice, less the ways in which models vary it: file_name is fileName, and SHA-256 is sha256."""
    return re.sub(r"(?<=.)[-_]", "", fold(word if isinstance(word, str) else to_json(word)))


QUOTES = {'"': '"', "'": "'", "“": "”", "‘": "’"}


def unquoted(value: str) -> str:
    value = value.strip()
    wrapped = len(value) > 1 and QUOTES.get(value[0]) == value[-1] and value[-1] not in value[1:-1]
    return value[1:-1] if wrapped else value


def with_query(url: str, **values: Any) -> str:
    return url + ("&" if "?" in url else "?") + urlencode(values, errors="replace")


def digest(text: str, length: int) -> str:
    return hashlib.sha256(text.encode("utf-8", "replace")).hexdigest()[:length]


def same_secret(given: str, secret: str) -> bool:
    return bool(secret) and hmac.compare_digest(json_bytes(given), json_bytes(secret))


def random_id(prefix: str = "", size: int = 6) -> str:
    return prefix + os.urandom(size).hex()


def human_size(size: float) -> str:
    power = min(4, max(0, int(size).bit_length() - 1) // 10)
    return f"{size / KB**power:.1f} {'KMGT'[power - 1]}B" if power else f"{size:.0f} B"


def closest(word: str, choices: Iterable[str]) -> str:
    """The right spelling of a word, if any is close."""
    if not word:
        return ""
    import difflib

    return "".join(difflib.get_close_matches(word[:100], list(choices), 1, 0.65))


def suggestion(word: str) -> Text:
    return Text(f" Did you mean {word}?", f"是不是想写 {word}？") if word else Text()


def did_you_mean(word: str, choices: Iterable[str]) -> Text:
    return suggestion(closest(word, choices))


# ECMA-48: a control sequence (colours, the cursor), a window title or link, a choice of character set.
TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-9A-B]|[78=>M])")
JSON_START = re.compile(r'\A\s*"|(?:^|: )\s*\[\s*["\[{]|\{\s*"[^"\n]{0,99}"\s*:', re.M)
# A string, and the marks that stand around one in JSON.
JSON_STRING = re.compile(r'([\[{,:]\s{0,99}|\A\s*)?("[^"\\\n]*(?:\\.[^"\\\n]*)*"?)(?=(\s{0,99}[\]},:]|\s*\Z)?)')
ESCAPE = re.compile(r"\\u(?!00[4-7])")  # As encoders write them: of anything but the ASCII letters.


def without_colours(text: str) -> str:
    return TERMINAL_CODE.sub("", text) if "\x1b" in text else text


def readable(text: str) -> str:
    """Text made for machines as a person would have it: no colour codes, and in JSON, letters in place of \\u4e66."""

    def rewrite(found: "re.Match[str]") -> str:
        before, string, after = found.groups()
        value = json_or(string) if before is not None and after is not None and ESCAPE.search(string) else None
        if value is None:
            return found.group()
        plain = to_json(readable(value))
        if not plain.isprintable():  # What cannot be seen stays spelt out.
            plain = "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in plain)
        return before + plain

    text = without_colours(text)
    start = "\\u" in text and JSON_START.search(text)
    return text[: start.start()] + JSON_STRING.sub(rewrite, text[start.start() :]) if start else text


# ======================================================================================================================
# Secrets
# ======================================================================================================================
# There are two kinds of hiding. A result or a stored text is someone's data: it loses only whole credentials, which are
# too long to occur by chance. A diagnostic (the log, the status, our own errors, a child's stderr) also loses whatever
# came from a private place, such as .env. Names are left alone by both, and text is always hidden before it is cut.
# Any thread may use SECRETS: what it knows is replaced whole, and only ever grows.

SECRET_NAME = re.compile(
    r"token(?!s|iz)|keys?(?![a-z])|secret|passw|(pass|_pwd|_pat)$|credential|cookie|authorization|signature", re.I
)
RANDOM_LOOKING = re.compile(
    r"^private_|[\da-f]{8}-[\da-f]{4}-"
    r"|(?=[A-Za-z\d]{16})(?=\d*[A-Za-z])[A-Za-z\d]{0,40}?(\d[A-Za-z]|[a-z][A-Z]{2}|\d{6})"  # Not WordsRunTogether.
)
FILE_NAME = re.compile(r"(~|\.{0,2}|[A-Za-z]:)[/\\].*[._]\w*")
MIN_PRIVATE = 6  # Characters. Striking out anything shorter would garble even a diagnostic.
# A secret that cannot occur by chance: one of 16 characters, or of 12 if it is neither a word nor a number.
CREDENTIAL = re.compile(r".{16}|(?![A-Za-z]*$|\d*$).{12}", re.S)
MAX_SECRET = 4 * KB  # How far past a cut we look for the end of one.


class Secrets:
    """The private values of a config, and the names that must outlive their hiding."""

    def __init__(self) -> None:
        self.names: FrozenSet[str] = frozenset()  # Of sections and users.
        self.tool_names: FrozenSet[str] = frozenset()
        self._credentials: Tuple[str, ...] = ()
        self._private: Tuple[str, ...] = ()  # The credentials too.

    def add(self, value: str, is_secret: bool) -> None:
        if len(value) >= MIN_PRIVATE and value not in self._private:
            self._private += (value,)
        if is_secret and CREDENTIAL.match(value) and value not in self._credentials:
            self._credentials += (value,)

    def add_setting(self, name: str, value: str, is_private: bool = False) -> None:
        """Learn from a variable, a header or an option. One from a private place counts whatever its name."""
        is_named = bool(SECRET_NAME.search(name)) and not FILE_NAME.fullmatch(value)
        for url in re.findall(r"\w+://\S+", value[:MAX_SECRET]):
            self._add_url(url)
        for token in re.findall(r"Bearer ([\w.~+/=-]+)", value[:MAX_SECRET]):
            self.add(token, is_secret=True)
        if re.match(r"[\w+:]+://", value):
            self.add(value if is_private and re.match(r"[^/]*//[^/]*/.", value) else "", is_secret=False)
        elif is_named or is_private:
            is_random = not re.search(r"^[/~.]|\s\S+\s", value) and RANDOM_LOOKING.search(value[:MAX_SECRET])
            is_id = name.lower().endswith("_id")  # Results must still be able to name it.
            is_secret = is_named or bool(is_random and not is_id)
            self.add(value, is_secret)
            # "Bearer abc" is also known as "abc", and "a=1; b=2" by each of its values.
            for part in re.findall(r"(?:^[A-Za-z]+ |\w=)([^\s;]+)(?=;|$)", value[:MAX_SECRET]):
                self.add(part, is_secret)

    def _add_url(self, url: str) -> None:
        with contextlib.suppress(ValueError):
            parts = urlsplit(url)
            login = parts.username or ""  # A token may stand in its place.
            found = {parts.password or (login if RANDOM_LOOKING.search(login) else ""): True}
            for step in parts.path.split("/") if parts.scheme != "file" else ():
                if re.search(r"^private_|.{20}|^(?=.*\d).{8}", step):
                    found[step] = bool(RANDOM_LOOKING.search(step) or re.search(r"(?!19|20)\d{4}$", step))
            for name, _, value in (pair.partition("=") for pair in parts.query.split("&")):
                if SECRET_NAME.search(name) or CREDENTIAL.match(value):
                    found[value] = bool(SECRET_NAME.search(name) or RANDOM_LOOKING.search(value))
            for value, is_secret in found.items():
                self.add(value, is_secret)
                self.add(unquote(value), is_secret)

    def learn(self, other: "Secrets") -> None:
        """What was private once stays so: a child may still be running with it."""
        self.names |= other.names
        self._credentials = tuple({*self._credentials, *other._credentials})
        self._private = tuple({*self._private, *other._private})

    def hide(self, text: str) -> str:
        """For results and stored text."""
        for credential in self._credentials:
            if credential in text:
                return self._strike(text, self._credentials)
        return text

    def hide_broadly(self, text: str) -> str:
        """For diagnostics."""
        return self._strike(text, self._private)

    def _strike(self, text: str, secrets: Iterable[str]) -> str:
        marks = {secret: "***" for secret in secrets if secret in text}
        if not marks:
            return text
        marks.update({name: name for name in self.names | self.tool_names if any(secret in name for secret in marks)})
        longest_first = "|".join(map(re.escape, sorted(marks, key=len, reverse=True)))
        return re.sub(longest_first, lambda found: marks[found.group()], text)

    def hide_within(self, value: Any) -> Any:
        """Hide credentials in every string of a JSON value."""
        if isinstance(value, str):
            return self.hide(value)
        if isinstance(value, list):
            return [self.hide_within(item) for item in value]
        if isinstance(value, dict):
            return {key: self.hide_within(item) for key, item in value.items()}
        return value

    def clear_cut(self, data: AnyStr, place: int) -> int:
        """The place itself; or if that is inside a secret, the end of it, so that neither side keeps a part."""
        for secret in self._private if 0 < place < len(data) else ():
            whole = secret if isinstance(data, str) else secret.encode("utf-8", "replace")
            start = data.find(whole, max(0, place - len(whole) + 1), place + len(whole) - 1)
            if start >= 0:
                return start + len(whole)
        return place

    def head(self, data: AnyStr, length: int) -> AnyStr:
        return data[: self.clear_cut(data, length)]


SECRETS = Secrets()


def clip(text: str, length: int) -> str:
    return text if len(text) <= length else SECRETS.hide(SECRETS.head(text, length))[: length - 1] + "…"


def one_line(text: str, length: int) -> str:
    """Foreign text made fit for a line of a terminal."""
    text = without_colours(SECRETS.head(text, length + MAX_SECRET))
    return clip(re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+", " ", text), length)


def diagnostic(text: str, length: int) -> str:
    return one_line(SECRETS.hide_broadly(without_colours(SECRETS.head(text, length + MAX_SECRET))), length)


# ======================================================================================================================
# Time
# ======================================================================================================================
# The family's zone, two calendars, and times as people say them. A moment is Unix time, and a day is its number as
# `date.toordinal` counts. Nothing here does I/O, beyond loading a zone.

MINUTE, HOUR, DAY = 60, 3600, 86400
CLOCK_FLOOR = 1767225600  # 2026. A router has no clock of its own, and starts in the past until NTP has answered.
Zone = Optional["datetime.tzinfo"]  # None is the machine's.

# Zones that have one offset all year, and that people here name without needing the host to know any.
FIXED_ZONES = dict.fromkeys(
    """asia/shanghai asia/beijing asia/chongqing asia/hong_kong asia/macau asia/taipei asia/singapore prc beijing china
    北京 北京时间 中国 上海 香港 台北 东八区""".split(),
    "+8",
)


class Family:
    zone: Zone = None  # In which every time is read, spoken and shown.


@functools.lru_cache(maxsize=16)
def parse_zone(text: str) -> "datetime.tzinfo":
    """An offset such as +08:00 or UTC-5; or, where the host knows them, an IANA name or its city."""
    import datetime

    name = fold(unquoted(text[:60]))
    offset = re.fullmatch(
        r"(?:utc|gmt|z|(?=[+-]))(?:([+-])(0?\d|1[0-4])(?::?([0-5]\d))?)?", FIXED_ZONES.get(name, name)
    )
    if offset:
        span = datetime.timedelta(hours=int(offset.group(2) or 0), minutes=int(offset.group(3) or 0))
        return datetime.timezone(-span if offset.group(1) == "-" else span)
    with contextlib.suppress(ImportError):  # Python 3.8 has none; Windows and OpenWrt have no zones for it.
        import zoneinfo

        with contextlib.suppress(KeyError, ValueError, OSError):  # The search below opens every zone that there is.
            return zoneinfo.ZoneInfo(text if "/" in text else "")
        known = {loosely(key): key for key in sorted(zoneinfo.available_timezones()) if "/" in key}
        cities = {name.rpartition("/")[2]: key for name, key in known.items() if not key.startswith("Etc/")}
        key = known.get(loosely(name)) or cities.get(loosely(name))
        if key:
            return zoneinfo.ZoneInfo(key)
        if known:
            raise Fault(
                "That time zone is unknown. Write it like America/New_York or +08:00.",
                "不认识这个时区，请写成 America/New_York 或 +08:00 这样的形式。",
            )
    raise Fault(
        "This host knows no time zone by name. Give its offset, such as -05:00.",
        "这台机器不认识时区名称，请给出时差，如 -05:00。",
    )


def default_zone(language: str) -> Zone:
    """A container or a router is on UTC because no one has told it better."""
    return parse_zone("+8") if language == "zh" and time.timezone == time.altzone == 0 else None


def wall_clock(moment: float, zone: Zone) -> "datetime.datetime":
    import datetime

    return datetime.datetime.fromtimestamp(moment, datetime.timezone.utc).astimezone(zone)


def local_time(moment: float, form: str = "%Y-%m-%d %H:%M") -> str:
    return time.strftime(form, wall_clock(moment, Family.zone).timetuple() if Family.zone else time.localtime(moment))


def short_time(moment: float) -> str:
    return local_time(moment, "%m-%d %H:%M")


def moment_of(day: int, seconds: float, zone: Zone) -> float:
    """When the clock on the wall shows so many seconds into a day."""
    import datetime

    return (datetime.datetime.fromordinal(day) + datetime.timedelta(seconds=seconds)).replace(tzinfo=zone).timestamp()


def day_and_seconds(moment: float, zone: Zone) -> Tuple[int, int]:
    wall = wall_clock(moment, zone)
    return wall.toordinal(), wall.hour * HOUR + wall.minute * MINUTE + wall.second


def check_clock() -> None:
    if time.time() < CLOCK_FLOOR:
        raise Fault(
            "This machine's clock is not set yet, so it knows no date or time of day. Timers work.",
            "本机时钟还没有校准，不知道日期和钟点。倒计时可以用。",
        )


# ---- Calendars -------------------------------------------------------------------------------------------------------

# Each lunar year from 1900, in hex: the month that is doubled, if any; then a bit for each month that has 30 days.
LUNAR_YEARS = """
    816d2 00752 00ea5 5164a 0064b 00a9b 41556 0056a 00b59 21752 00752 61b25 00b25 00a4b 514ab 002ad 0056b 20b69 00da9
    71d92 00e92 00d25 51a4d 00a56 002b6 415b5 006d4 00ea9 21e92 00e92 60d26 0052b 00a57 512b6 00b5a 006d4 30ec9 00749
    71693 00a93 0052b 60a5b 00aad 0056a 41b55 00ba4 00b49 21a93 00a95 7152d 00536 00aad 515aa 005b2 00da5 31d4a 00d4a
    80a95 00a97 00556 60ab5 00ad5 006d2 40ea5 00ea5 0064a 30c97 00a9b 7155a 0056a 00b69 51752 00b52 00b25 4164b 00a4b
    814ab 002ad 0056d 60b69 00da9 00d92 41d25 00d25 a1a4d 00a56 002b6 605b5 006d5 00ea9 51e92 00e92 00d26 30a56 00a57
    814d6 0035a 006d5 516c9 00749 00693 4152b 0052b 00a5b 2155a 0056a 71b55 00ba4 00b49 51a93 00a95 0052d 40aad 00ab5
    915aa 005d2 00da5 61d4a 00d4a 00c95 4152e 00556 00ab5 215b2 006d2 60ea5 00725 0064b 50c97 00cab 0055a 30ad6 00b69
    b1752 00b52 00b25 61a4b 00a4b 004ab 5055b 005ad 00b6a 21b52 00d92 71d25 00d25 00a55 514ad 004b6 005b5 30daa 00ec9
    81e92 00e92 00d26 60a56 00a57 004d6 406d5 00755 00749 30e93 00693 7152b 0052b 00a5b 5155a 0056a 00b65 4174a 00b4a
    81a95 00a95 0052d 60aad 00ab5 005aa 40ba5 00da5 00d4a 31c95 00c96 7194e 00556 00ab5 515b2 006d2 00ea5 40e4a 0068b
    80c97 004ab 0055b 60ad6 00b6a 00752 41725 00b45 00a8b 2149b 004ab"""
FIRST_LUNAR_DAY = 693626  # 1900-01-31
# 清明 and 冬至: the day in 2000, and the days from each to the next. They are right from 2020 to 2099.
SOLAR_TERMS = {1: (730214.8, 365.24242), 2: (730475.89, 365.24286)}
WEEKDAYS = "一二三四五六日"
ENGLISH_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()


def weekday(day: int) -> int:
    return (day - 1) % 7


def solar_date(day: int) -> Tuple[int, int, int]:
    import datetime

    return datetime.date.fromordinal(day).timetuple()[:3]


def first_of(year: int, month: int = 1) -> int:
    """The first day of a month, which may be counted on past December."""
    import datetime

    return datetime.date(year + (month - 1) // 12, (month - 1) % 12 + 1, 1).toordinal()


@functools.lru_cache(maxsize=None)
def lunar_years() -> List[Tuple[int, int]]:
    """The first day of each, and its row."""
    years, start = [], FIRST_LUNAR_DAY
    for row in (int(word, 16) for word in LUNAR_YEARS.split()):
        years.append((start, row))
        start += 29 * (13 if row >> 16 else 12) + bin(row & 0xFFFF).count("1")
    return years


def lunar_date(day: int) -> Tuple[int, int, int]:
    """A leap month is negative."""
    index = bisect.bisect(lunar_years(), (day + 1,)) - 1
    start, row = lunar_years()[index]
    leap = row >> 16
    for place, month in enumerate([*range(1, leap + 1), -leap, *range(leap + 1, 13)][not leap :]):
        length = 29 + (row >> place & 1)
        if 0 <= day - start < length:
            return 1900 + index, month, day - start + 1
        start += length
    raise Fault("The lunar calendar is known from 1900 to 2100.", "只知道 1900 到 2100 年的农历。")


def lunar_name(month: int, day: int) -> Text:
    """With no month, only the day. Day -1 is a month's last."""
    tens, ones = divmod(day, 10)
    name = {-1: "最后一天", 10: "初十", 20: "二十", 30: "三十"}.get(day) or "初十廿"[tens] + NUMERALS[ones]
    months = ["", *"正二三四五六七八九十冬腊"]
    en = f"{'leap ' * (month < 0)}month {abs(month)}, " * bool(month) + (f"day {day}" if day > 0 else "last day")
    return Text("lunar " + en, f"农历{'闰' * (month < 0)}{months[abs(month)]}{'月' * bool(month)}{name}")


class Schedule(NamedTuple):
    """Which days, and when on them. What is zero or empty may be anything. It is stored under these names."""

    every: str = ""  # One of PERIODS, if it repeats.
    seconds: float = 0  # Into the day. The small hours of its night lie past 24 hours.
    weekdays: Sequence[int] = ()
    nth: int = 0  # Of that weekday in its month. This and `day` are -1 for the last.
    month: int = 0
    day: int = 0
    lunar: int = 0
    term: int = 0
    skips: Sequence[int] = ()  # Days on which a repeat is left out, or has been moved to one of these moments:
    extras: Sequence[float] = ()

    def fits(self, day: int) -> bool:
        calendar = lunar_date if self.lunar else solar_date
        year, month, number = calendar(day)
        if (self.weekdays and weekday(day) not in self.weekdays) or self.month not in (0, month):
            return False
        if self.term:
            first, length = SOLAR_TERMS[self.term]
            return day == int(first + (year - 2000) * length)
        if self.nth:
            return self.nth == (number + 6) // 7 or (self.nth == -1 and calendar(day + 7)[1] != month)
        wants_last = self.day == -1 or (self.every and self.day > number)  # A short month must not be passed over.
        return self.day in (0, number) or bool(wants_last and calendar(day + 1)[2] == 1)

    def next_after(self, moment: float) -> float:
        days = itertools.count(day_and_seconds(moment, Family.zone)[0] - 1)
        moments = (
            moment_of(day, self.seconds, Family.zone) for day in days if self.fits(day) and day not in self.skips
        )
        return min([next(each for each in moments if each > moment), *(each for each in self.extras if each > moment)])

    def day_of(self, moment: float) -> int:
        """The day whose time this is."""
        day, seconds = day_and_seconds(moment, Family.zone)
        return day - (seconds + DAY == self.seconds)

    def excepting(self, day: int, now: float, *extras: float) -> "Schedule":
        """Without that day's time, and with these. Exceptions that are past are forgotten."""
        skips = sorted(each for each in {*self.skips, day} if each >= day_and_seconds(now, Family.zone)[0] - 1)
        kept = (each for each in self.extras if each > now and self.day_of(each) != day)
        return self._replace(skips=skips, extras=sorted({*kept, *extras}))

    def words(self) -> Text:
        now, words = time.time(), self._rule_in_words()
        for moment in (moment_of(day, self.seconds, Family.zone) for day in self.skips if self.fits(day)):
            when = short_time(moment)
            words += Text(f", but not on {when}", f"，但跳过 {when} 这一次") if moment > now else Text()
        for when in (short_time(moment) for moment in self.extras if moment > now):
            words += Text(f", and once on {when}", f"，另在 {when} 有一次")
        return words

    def _rule_in_words(self) -> Text:
        en = ", ".join(ENGLISH_WEEKDAYS[each] for each in self.weekdays)
        zh = "、".join("周" + WEEKDAYS[each] for each in self.weekdays)
        clock = time.strftime("%H:%M", time.gmtime(self.seconds))
        at = Text(f" at {clock}", clock) if self.seconds < DAY else Text(f" at {clock} that night", f"夜里{clock}")
        if list(self.weekdays) == [0, 1, 2, 3, 4]:
            unknown = Text(" (holidays and make-up workdays are not known)", "（不含调休，节假日也照常）")
            return Text("every Monday to Friday", "每周一到周五") + at + unknown
        if self.every in ("day", "week"):
            return Text(f"every {en or 'day'}", f"每{zh or '天'}") + at
        month = Text(f"month {self.month}, ", f"{self.month}月") if self.month else Text()
        if self.lunar:
            days = lunar_name(self.month, self.day)
        elif self.term:
            days = Text("Qingming", "清明") if self.term == 1 else Text("the winter solstice", "冬至")
        elif self.nth > 0:
            days = month + Text(f"{en} number {self.nth}", f"第{self.nth}个{zh}")
        elif self.nth or self.day < 0:
            days = month + Text(f"the last {en or 'day'}", f"最后一个{zh}" if zh else "最后一天")
        else:
            days = month + Text(f"day {self.day}", f"{self.day}日")
        if self.day > (29 if self.lunar else 28) and (self.lunar or self.month in (0, 2)):
            at += Text(" (in a shorter month, its last day)", "（没有这一天时改在月末）")
        return Text(f"every {self.every} on ", "每年" if self.every == "year" else "每月") + days + at


PERIODS = ("", "day", "week", "month", "year")


def spoken_time(moment: float, zone: Zone = None) -> str:
    wall = wall_clock(moment, zone or Family.zone)
    day = tr(ENGLISH_WEEKDAYS[wall.weekday()], "星期" + WEEKDAYS[wall.weekday()])
    return f"{wall:%Y-%m-%d %H:%M:%S} {day} (UTC{wall.isoformat(timespec='seconds')[19:25]})"


def spoken_day(day: int, today: int) -> Text:
    year, month, number = solar_date(day)
    near = {0: Text("today, ", "今天"), 1: Text("tomorrow, ", "明天"), 2: Text("", "后天")}.get(day - today, Text())
    en = f"{ENGLISH_WEEKDAYS[weekday(day)]} {year}-{month:02}-{number:02}"
    zh = f"{year}年" * (year != solar_date(today)[0]) + f"{month}月{number}日星期{WEEKDAYS[weekday(day)]}"
    return near + Text(en, zh)


def spoken_span(seconds: float) -> Text:
    """In its two largest units."""
    left = max(0, round(seconds))
    parts: List[Tuple[int, str, str]] = []
    for size, en, zh in ((DAY, "d", "天"), (HOUR, "h", "小时"), (MINUTE, "min", "分钟"), (1, "s", "秒")):
        count, left = divmod(left, size)
        if count or parts or size == 1:
            parts.append((count, en, zh))
    parts = parts[: 2 if parts[1:] and parts[1][0] else 1]
    return Text(" ".join(f"{count} {en}" for count, en, _ in parts), "".join(f"{count}{zh}" for count, _, zh in parts))


# ---- Spoken times ----------------------------------------------------------------------------------------------------
# A phrase is tidied by REWRITES, and then taken apart from left to right, each time by the longest match in
# TIME_WORDS. It is refused if anything is left over, is said twice, or has two readings that are both likely.

NUMERALS = "零一二三四五六七八九"
NUMERAL_DIGITS = str.maketrans(NUMERALS + "〇两点", "012345678902.", "个")
ENGLISH_NUMBERS = """00 oh, 1 one first, 2 two second, 3 three third, 4 four fourth, 5 five fifth, 6 six sixth,
    7 seven seventh, 8 eight eighth, 9 nine ninth, 10 ten tenth, 11 eleven eleventh, 12 twelve twelfth,
    13 thirteen thirteenth, 14 fourteen fourteenth, 15 fifteen fifteenth, 16 sixteen sixteenth,
    17 seventeen seventeenth, 18 eighteen eighteenth, 19 nineteen nineteenth, 20 twenty twentieth, 30 thirty thirtieth,
    40 forty, 50 fifty, 60 sixty, 70 seventy, 80 eighty, 90 ninety"""


def read_numeral(text: str) -> float:
    """A number in digits or in Chinese: 25, 二十五, 二〇二七, 一百二, 一点五, 两个半."""
    text = text.translate(NUMERAL_DIGITS)
    if text.endswith("半"):
        return read_numeral(text[:-1]) + 0.5
    for unit, size in (("百", 100), ("十", 10)):
        high, found, low = text.partition(unit)
        if found:
            place = size // 10 if len(low) == 1 and low.isdigit() else 1
            return read_numeral(high or "1") * size + read_numeral(low) * place
    return float(text or 0)


def english_digits(text: str) -> str:
    """Digits in place of the words for numbers below a hundred. An ordinal ends in "th"."""
    digits: Table = {}
    for number, *words in map(str.split, ENGLISH_NUMBERS.split(",")):
        digits.update(zip(words, (number + "§" * number.endswith("0") * (number != "10"), number + "th")))
    text = re.sub(r"[a-z]+", lambda word: digits.get(word.group(), word.group()), text)
    return re.sub(r"0§[ -](?=\d(?!\d))|§", "", text)  # Ones take the place of the zero of their tens.


# A pattern, two spaces, and what takes its place. Those after the blank line see English numbers as digits.
REWRITES = r"""
    (?<!the )(?<!twenty[ -])\bsecond\b  sec
    \b(an? )?half([ -]an?)?[ -](hour|minute)  0.5 \3
    \b(three|3) quarters of an hour  45 min
    \b(a )?quarter( of an|-)? ?hour  15 min
    \b(a )?quarter(?= (past|after|to|till|before)\b)  15
    \bhalf(?= past)  30
    \ban?(?= (sec|min|hour|day|week|month|year))  1
    \b(a )?fortnight  2 weeks

    ’  '
    (?<![a-z])([ap])\.?m\b\.?  \1m
    (?<=\d) and a half  .5
    (?<=\d) (hour|minute|year)s? and a half  .5 \1
    \b(mon|tues|wednes|thurs|fri|satur|sun)days\b  every \1day
    \bmon(day)?\b  周一
    \btue(s|sday)?\b  周二
    \bwed(nesday)?\b  周三
    \bthu(rs?|rsday)?\b  周四
    \bfri(day)?\b  周五
    \bsat(urday)?\b  周六
    \bsun(day)?\b  周日
    \bjan(uary)?\b\.?  1月
    \bfeb(ruary)?\b\.?  2月
    \bmar(ch)?\b\.?  3月
    \bapr(il)?\b\.?  4月
    \bmay\b  5月
    \bjune?\b  6月
    \bjuly?\b  7月
    \baug(ust)?\b\.?  8月
    \bsep(t|tember)?\b\.?  9月
    \boct(ober)?\b\.?  10月
    \bnov(ember)?\b\.?  11月
    \bdec(ember)?\b\.?  12月
    (?<=\d)(st|nd|rd|th)\b  号
    (?<=[^ -~零一二两三四五六七八九十]) | (?=[^ -~零一二两三四五六七八九十])()  \1
    星期|礼拜  周
    钟头  小时
    (?<![今明昨每后傍])([早晚])一点(?=[儿点再吧的]|$)  \1些
    俩  两个
    廿  二十
    卅  三十
    周(天|7(?![\d点时:]))  周日
    (?<![\d十])[一1]刻  15分
    (?<![\d十])[两二2]刻  30分
    (?<![\d十])[三3]刻  45分
    (?<=点)([一二三四五])([零一二三四五六七八九])(?=分|$)  \1十\2
    十零  十
    (小时|分钟?|年)半(?!夜)钟?  半\1
    月份  月
    ^再?晚(?=[^点:上]{1,5}(分钟?|小时|天)$)  推迟
    ^再?早(?=[^点:上]{1,5}(分钟?|小时|天)$)  提前
"""

# What may stand for a number in TIME_WORDS.
COUNT = r"(?:\d{1,2}(?!\d)|[一二三四五]?十[一二三四五六七八九]?|[零〇]?[零〇一二两三四五六七八九])"
AMOUNT = (
    r"(?=[\d一二两三四五六七八九十半])"
    r"(?:\d{1,9}(?:\.\d+)?|两|(?:[一二两三四五六七八九]百零?)?(?:[一二三四五六七八九]?十)?[一二三四五六七八九]?)"
    r"(?:点[零一二三四五六七八九]{1,2}(?=个?小时))?个?半?"
)
NUMBER_PATTERNS = {
    "year": r"\d{4}|二[零〇][零〇一二三四五六七八九]{2}",
    "second": COUNT + r"(?:\.\d+)?",
    "digit": "[1-7]",
    "weekdays": "[一二三四五六日](?:(?:[、,和及与跟/&到至~ -]|and|to|through|thru)*(?:每?周[一二三四五六日]|"
    "[一二三四五六日](?![点时:月号]|(?<=二)十)))*",
}

# A pattern, two spaces, and what it says. <name> is a number which says that. The fields are those of a Schedule, and:
#   days, weeks, months, years   from this one        in_…    a span, which `ahead` or `shift` gives a direction
#   part                         one of DAY_PARTS     exact   the hour is one of 24
#   lunar                        2 for a festival     before  minutes short of the hour
#   eve                          an hour of that day is in the evening, unless a part is named
TIME_WORDS = r"""
    今[天日儿]?个?儿?|today|this(?= (?:morning|afternoon|evening))  days=0
    明[天日儿]?个?儿?|tomorrow|tmrw?  days=1
    后[天日儿]个?|^后(?=[早晚])|day after tomorrow  days=2
    大后[天日]  days=3
    大大后天  days=4
    昨[天日]?|yesterday  days=-1
    前天|day before yesterday  days=-2
    tonight|tonite  days=0 part=8
    [这本]个?(?=周)|this week  weeks=0
    下一?个?(?=周)|next(?=周| weekend)|next week  weeks=1
    下个?下个?(?=周)|week after next  weeks=2
    上一?个?(?=周)|last week  weeks=-1
    [这本]个?(?=月)|this month  months=0
    下一?个?(?=月)|next month  months=1
    下个?下个?(?=月)  months=2
    上一?个?(?=月)|last month  months=-1
    今年|this year  years=0
    明年|来年|next year  years=1
    后年  years=2
    去年|last year  years=-1
    下个?周的?今天  in_weeks=1 ahead=1
    下个?月的?今天  in_months=1 ahead=1
    明年的?今[天日]  in_years=1 ahead=1

    每一?[天日]|天天|每(?=[早晚])|every ?day|each day|daily  every=1
    nightly  every=1 part=8
    每逢?一?个?(?=周)|(?:every|each) week|weekly  every=2
    每逢?一?个?(?=月)|(?:every|each) month|monthly  every=3
    每一?年|年年|(?:every|each) year|yearly|annually  every=4
    每逢?个?|逢|every|each  repeats=1
    周<weekdays>  -
    周<digit>(?![\d点时:])  -
    周末|双休日|weekend  weekend=1
    weekends  weekend=1 repeats=1
    工作日|上班日|平日|weekdays?|work ?days?|working days?  workdays=1
    第<nth>个(?=周)|<nth>号(?=周. ?(?:of|in))  -
    最后一个(?=周)|last(?=周. ?(?:of|in))  nth=-1
    of(?: the)? month  -

    元旦节?|new year'?s(?: day)?  month=1 day=1
    (?<!七夕)情人节|valentine'?s(?: day)?  month=2 day=14
    (?:三八)?妇女节|三八节|女神节|women'?s day  month=3 day=8
    植树节  month=3 day=12
    愚人节|april fool'?s'?(?: day)?|4月fool'?s'?(?: day)?  month=4 day=1
    (?:五一)?劳动节|五一节?  month=5 day=1
    (?:五四)?青年节  month=5 day=4
    母亲节|mother'?s day  month=5 nth=2 digit=7
    (?:六一)?儿童节|六一节?|children'?s day  month=6 day=1
    父亲节|father'?s day  month=6 nth=3 digit=7
    (?:七一)?建党节  month=7 day=1
    (?:八一)?建军节  month=8 day=1
    教师节  month=9 day=10
    (?:十一)?国庆节?|^十一(?=[早上中下晚那当]|$)|national day  month=10 day=1
    万圣[节夜]|halloween  month=10 day=31 eve=1
    双十一|双11|光棍节  month=11 day=11
    感恩节|thanksgiving(?: day)?  month=11 nth=4 digit=4
    双十二|双12  month=12 day=12
    平安夜|christmas eve  month=12 day=24 eve=1
    圣诞节?|christmas(?: day)?|xmas  month=12 day=25
    跨年夜?|new year'?s eve  month=12 day=31 eve=1
    春节|过年|农历新年|大?年初一|(?:chinese|lunar) new year(?:'?s(?: day)?)?|spring festival  lunar=2 month=1 day=1
    元宵节?|lantern festival  lunar=2 month=1 day=15
    (?:二月二)?龙抬头|(?<!历)二月二(?![号日十])  lunar=2 month=2 day=2
    端午节?|dragon boat festival  lunar=2 month=5 day=5
    七夕(?:情人)?节?|(?<!历)七月七(?![号日])|qixi(?: festival)?  lunar=2 month=7 day=7
    中元节|(?<!历)七月十五(?![号日])  lunar=2 month=7 day=15
    中秋节?|(?<!历)八月十五(?![号日])|mid[ -]autumn(?: festival)?  lunar=2 month=8 day=15
    重阳节?|double 9号festival  lunar=2 month=9 day=9
    腊八节?|laba(?: festival)?  lunar=2 month=12 day=8
    小年  lunar=2 month=12 day=23
    除夕|大年(?=夜)|大?年三十儿?|腊月三十|(?:chinese|lunar) new year'?s eve  lunar=2 month=12 day=-1 eve=1
    清明节?|qingming(?: festival)?  term=1
    冬至节?|winter solstice  term=2

    <year>年  -
    <year>[-/.]<month>[-/.]<day>[日号t]?  exact=1
    (?<=[,号月 ])(?=20\d\d)<year>(?![:点])  -
    (?<![午上晨晚])(?<!at )<month>[-/]<day>(?![点时:]| ?[ap]m)[日号]?  -
    <month>\.<day>[日号]  -
    <month>(?=月)  -
    <month>月(?:the )?<day>(?![点时:]| ?[ap]m)[日号]?  -
    元(?=月)  month=1
    元月<day>[日号]?  month=1
    <day>[日号](?![以之]?[后前])|<day> (?=\d\d?月)  -
    月[底末]|(?<!年)(?<!年的)最后一天|(?:last day|end)(?= of)  day=-1
    月初|1号day|(?:start|beginning)(?= of)  day=1
    年底|年末|(?<=年)的?最后一天|end of(?: the)? year  month=12 day=-1
    [农阴旧]历|lunar  lunar=1
    闰  lunar=1 leap=1
    月?初(?![一二三]十)<day>[日号]?  lunar=1
    初一(?=十[一二]?点)  lunar=1 day=1
    (?<=[历月])<day>(?![点时:月\d])  -
    正月|大年  lunar=1 month=1
    大年<day>  lunar=1 month=1
    冬月  lunar=1 month=11
    腊月  lunar=1 month=12

    凌晨  part=1
    一?大?清?早[上晨间起]?|清晨|晨|(?:early )?morning  part=2
    上午|上昼  part=3
    中午|正午|晌午|noon|midday|lunch ?time  part=4
    下午|午后|afternoon  part=5
    傍晚|黄昏  part=6
    evening  part=7
    晚[上间黑]?|夜晚?|night  part=8
    夜[里间]|深夜|半夜  part=9
    午夜|midnight  part=10
    am  part=11
    pm  part=12
    <hour>[点时]钟?  -
    <hour>[点时]钟?半钟?  minute=30
    <hour>[点时]钟?(?:[过零]|(?=\d\d|.?十|..?分))<minute>(?:分钟?)?(?:<second>秒)?  -
    差<before>(?:分钟?)?  -
    (?=\d\d)<hour>:(?=\d\d)<minute>(?::<second>)?  exact=1
    <hour>:(?=\d\d)<minute>(?::<second>)?  -
    <hour>(?:[ .](?=\d\d)<minute>)?(?= ?(?:[ap]m|o'?clock|noon|midnight|in the|at night|this [mae]|to[dmn]))  -
    (?:at |(?<=[午晨上]))<hour>(?:[ .](?=\d\d)<minute>)?(?![:月日号点时/-]| (?:min|past|after|to |till|before))  -
    (?<=[a-z] )<hour>$  -
    (?!0)<hour> (?=\d\d)<minute>(?![:月日号点时])  -
    <minute>(?: min(?:ute)?s?)? (?:past|after) <hour>  -
    (?=15|2[05]|10 (?!\w+ 1[12])|5 \w+ [1-5]\b|\d+ min)<before>(?: min(?:ute)?s?)? (?:to|till|before) <hour>  -
    (?:这个?|同一|相同|同样的?)(?:时候|时间|点儿?)|这会儿|此时|(?:this|same) time  same=1
    现在|马上|立[刻即]|(?:right )?now  in_seconds=0

    <in_seconds>(?:秒钟?|[ -]?(?:seconds?|secs?|s))  -
    <in_minutes>(?:分钟?|[ -]?(?:minutes?|mins?|m))  -
    <in_hours>(?:个?小时|[ -]?(?:hours?|hrs?|h))  -
    <in_days>(?:天|日(?=[以之]?[后前])|[ -]?(?:days?|d))  -
    <in_weeks>(?:周(?![一二三四五六日末])|[ -]?weeks?)  -
    <in_months>(?:(?<=[个半])个?月|[ -]?months?)  -
    <in_years>(?:年|[ -]?years?)  -
    (?<=[时天钟分])[零又]|and|'? ?time|timer  -
    [以之过]?后|[再等]?过了?|[再等]|in|after|later|from (?:now|today)|^\+|^pt?(?=\d)|从?现在(?:起|开始)  ahead=1
    [以之]?前|ago|before  ahead=-1
    推迟|推后|延[后迟长]|[往向]后[推延挪]?|顺延|再?加|snooze|delay|postpone  shift=1
    提[前早]|[往向]前[推提挪]?|earlier  shift=-1

    [ ,.!?。、的]|^(?:请|[改定设换推挪]?[在于到为成])|左右|整|准时|的?时候|大约|大概|约|那天|当天|这天|周|月  -
    (?:提醒|叫|喊)我?(?:一下)?|[阳公国新西]历|倒?计时|定时|[吧啊呀哦呃嗯就]|那个|从(?=周)|[待等一]会儿?|等一?下  -
    at|on|(?:in )?the|of|around|about|sharp|for|o'?clock|this|coming|from(?=周)|@  -
"""

# The hours that each part of the day may mean, and the one that it means alone. Past 24 is in the following night.
DAY_PARTS = {
    1: (range(7), None),  # 凌晨
    2: (range(1, 12), 8),  # 早上
    3: (range(1, 13), 9),  # 上午
    4: (range(10, 15), 12),  # 中午
    5: (range(12, 24), 15),  # 下午
    6: (range(16, 21), 18),  # 傍晚
    7: (range(16, 24), 19),  # Evening
    8: (range(17, 29), 20),  # 晚上
    9: (range(19, 30), None),  # 夜里
    10: (range(23, 27), 24),  # 午夜
    11: (range(12), None),  # am
    12: (range(12, 24), None),  # pm
}
EVENING = 8
# What an hour means on a later day, when no part of the day is named. Five is as likely to be either.
USUAL_HOURS = {1: 13, 2: 14, 3: 15, 4: 16, **{hour: hour for hour in range(6, 13)}}
DATE_FIELDS = {*Schedule._fields, *"days weeks months years year leap".split()}
RULE_FIELDS = {"week": {"weekdays"}, "month": {"day"}, "year": {"month", "day"}}
MAX_PHRASE = 100  # Characters.

UNREADABLE = Text(
    "That time cannot be read. Give just one, and no interval: tomorrow 7:30 am, every Monday 16:00, 2030-01-31 19:30.",
    "看不懂这个时间。一次只能一个，不能“每隔”，如：明天早上7点半、每周一16:00、2030-01-31 19:30。",
)
IMPOSSIBLE = Text("There is no such day or time.", "没有这样的日期或时间。")
PAST = Text("That is in the past, or over ten years off.", "这个时间已经过去，或在十年以后。")
WHICH_HOUR = Text("Say the hour, and whether in the morning or later.", "请说明是几点，上午还是下午。")
WHICH_DAY = Text("Say which day; one for each reminder.", "请说明是哪一天，一次只能一个。")


def table_rows(table: str) -> List[Tuple[str, str]]:
    return re.findall(r"^ {4}(\S.*?)  (.*)$", table, re.M)


@functools.lru_cache(maxsize=None)
def time_words() -> List[Tuple["re.Pattern[str]", str]]:
    def number(found: "re.Match[str]") -> str:
        name = found.group(1)
        pattern = NUMBER_PATTERNS.get(name, AMOUNT if name.startswith("in_") else COUNT)
        return f"(?P<{name}__{found.start()}>{pattern})"

    whole = r"(?:{})(?!(?<=[a-z])[a-z]|(?<=\d)\d)"  # No match ends inside a word or a number.
    rows = ((re.sub(r"<(\w+)>", number, pattern), says) for pattern, says in table_rows(TIME_WORDS))
    return [(re.compile(whole.format(pattern)), says) for pattern, says in rows]


def tidy_phrase(text: str) -> str:
    text = " ".join(simplified(unicodedata.normalize("NFKC", text)).lower().split())
    for place, half in enumerate(REWRITES.split("\n\n")):
        text = english_digits(text) if place else text
        for pattern, replacement in table_rows(half):
            text = re.sub(pattern, replacement, text, flags=re.A)
    return text


def read_weekdays(text: str) -> List[int]:
    days: List[int] = []
    for joint, name in re.findall(f"(.*?)([{WEEKDAYS}])", text):
        day, through = WEEKDAYS.index(name), re.search("到|至|~|-|to|thr", joint)
        days += [(days[-1] + step) % 7 for step in range(1, (day - days[-1]) % 7 + 1)] if through else [day]
    return sorted(set(days))


class Due(NamedTuple):
    moment: float
    repeat: Optional[Schedule] = None
    is_timer: bool = False  # It was given as a span, and so does not move when the clock is put right.


class TimePhrase:
    """What a phrase says. Each of its refusals ends with today's date, which the model does not know."""

    SNOOZE_SECONDS = 30 * MINUTE

    def __init__(self, text: str, now: float, zone: Zone = None) -> None:
        self._now, self._zone = now, zone or Family.zone
        self._said: Json = {}
        self._parts: List[int] = []
        if len(text) > MAX_PHRASE:
            raise self._refusal(UNREADABLE)
        text = self._take_zone(tidy_phrase(unquoted(text)))
        self._today, self._seconds = day_and_seconds(now, self._zone)
        starting = re.fullmatch(r"(?:从|from )?(?P<day>.+)(?:开始|起|onwards?)(?P<rest>.*(?:每|天天).*)", text)
        starting = starting or re.fullmatch(r"(?P<rest>.*(?:every|daily).*)(?:starting|from)(?P<day>.+)", text)
        self._start = TimePhrase(starting.group("day"), now).day() if starting else 0
        self._scan(starting.group("rest") if starting else text)

    def _refusal(self, why: Text) -> Fault:
        if self._now < CLOCK_FLOOR:
            return Fault(why)
        now, day = local_time(self._now), weekday(day_and_seconds(self._now, Family.zone)[0])
        return Fault(why + Text(f" It is now {now}, {ENGLISH_WEEKDAYS[day]}.", f"现在是 {now}，星期{WEEKDAYS[day]}。"))

    def _take_zone(self, text: str) -> str:
        is_dated = re.match(r"\d{4}[-/年]", text)  # Otherwise 8:00-09:00 is from eight to nine.
        offset = rf"(?:(?:utc|gmt)[+-]\d\d?(?::?\d\d)?|[+{'-' if is_dated else ''}]\d\d:?\d\d)"
        found = re.search(rf"北京时间|(?<=:\d\d)(?:\.\d+)? ?(z|utc|gmt|{offset})$", text)
        if not found:
            return text
        self._zone = parse_zone(found.group(1) or found.group())
        return text[: found.start(1) if found.group(1) else found.start()] + text[found.end() :]

    def _scan(self, text: str) -> None:
        place = 0
        while place < len(text):
            matches = ((pattern.match(text, place), says) for pattern, says in time_words())
            found, says = max(matches, key=lambda pair: pair[0].end() if pair[0] else 0)
            if not found or found.end() == place:
                raise self._refusal(UNREADABLE)
            numbers = [(name.partition("__")[0], word) for name, word in found.groupdict().items() if word is not None]
            for name, word in numbers + re.findall(r"(\w+)=(\S+)", says):
                self._note(name, word)
            place = found.end()

    def _note(self, name: str, word: str) -> None:
        if name == "part":
            self._parts.append(int(word))
            return
        value: Any = read_weekdays(word) if name == "weekdays" else read_numeral(word)
        if name in ("digit", "weekend", "workdays"):
            self._said[name] = True
            name, value = "weekdays", {"weekend": [5, 6], "workdays": [0, 1, 2, 3, 4]}.get(name, [int(value) - 1])
        elif name == "lunar":
            value = max(value, self._said.pop(name, 0))
        may_recur = name in ("month", "day", "exact", "ahead", "repeats", "every") and self._said.get(name) == value
        if name in self._said and not may_recur:
            raise self._refusal(UNREADABLE)
        self._said[name] = value if name == "weekdays" or value % 1 else int(value)

    # Spans

    def _span(self, start: int) -> Optional[float]:
        """The seconds that it says to wait. Whole days and months become a date instead, counted from `start`."""
        said = self._said
        spans = {name[3:]: said.pop(name) for name in list(said) if name.startswith("in_")}
        sign = said.pop("shift", 0) or said.pop("ahead", 0)
        said.pop("ahead", 0)
        if not spans and not sign:
            return None
        days = spans.pop("days", 0) + 7 * spans.pop("weeks", 0)
        months, half = divmod(spans.pop("months", 0) + 12 * spans.pop("years", 0), 1)
        days += 30 * half
        if spans and not (months or self._parts or said.keys() - {"days"} or said.get("days")):
            seconds = days * DAY + spans.get("hours", 0) * HOUR + spans.get("minutes", 0) * MINUTE
            return float((sign or 1) * (seconds + spans.get("seconds", 0)))
        if spans or not (sign and (days or months)) or days % 1 or months > 1200 or days > 36600:
            raise self._refusal(UNREADABLE)
        dates = said.keys() & DATE_FIELDS
        if dates == {"weekdays"} and not (months or days % 7):
            said["weeks"] = int(sign * days // 7)
        elif dates == {"day"} and not days:
            said["months"] = int(sign * months)
        elif dates & {"month", "term"} and not months and days < 100:  # 春节前三天
            said["offset"] = int(sign * days)
        elif dates:
            raise self._refusal(UNREADABLE)
        else:
            year, month, number = solar_date(start)
            month += int(sign * months)
            same_date = min(first_of(year, month) + number - 1, first_of(year, month + 1) - 1)
            said.update(days=same_date + int(sign * days) - self._today, counted=1)
        return None

    # Days

    def _schedule(self) -> Schedule:
        said = self._said
        schedule = Schedule(**{name: said[name] for name in Schedule._fields[2:] if name in said})
        weekdays, nth, month, day, lunar, term = schedule[2:8]
        longest = 30 if lunar else first_of(2000, (month or 1) + 1) - first_of(2000, month or 1)
        if 0 in map(said.get, ("month", "day", "nth")) or month > 12 or day > longest or nth > 4:
            raise self._refusal(IMPOSSIBLE)
        if not 0 < said.get("year", 1) < 9999:
            raise self._refusal(IMPOSSIBLE)
        period = "year" if month or term else "month" if day or nth else "week" if weekdays else "day"
        every = PERIODS[said.get("every", 0)]
        is_habit = len(weekdays) > 2 and "weeks" not in said  # As in 周一到周五.
        is_vague = bool(month or lunar) and not (day or nth)
        is_vague |= every not in ("", period) and (every, period) != ("day", "week")
        if every or is_habit or "repeats" in said:
            is_vague |= bool(said.keys() & {"days", "weeks", "months", "years", "year", "leap", "offset"})
            is_vague |= bool(weekdays and day)
            schedule = schedule._replace(every=period)
        else:
            needs = {"weeks": weekdays, "months": day or nth, "years": month or term, "year": month or term}
            is_vague |= not all(needs[name] for name in needs if name in said)
            is_vague |= len(weekdays) > 1 and "weekend" not in said
            is_vague |= bool(lunar and "months" in said)
        if is_vague or (self._start and not schedule.every):
            raise self._refusal(WHICH_DAY)
        return schedule._replace(month=-month) if "leap" in said else schedule

    def _window(self) -> Optional[range]:
        """The days to which such words as "next week" or a year keep it."""
        said, today = self._said, self._today
        year, month, _ = solar_date(today)
        windows = []
        if "days" in said:
            windows.append(range(today + said["days"], today + said["days"] + 1))
        if "weeks" in said:
            monday = today - weekday(today) + 7 * said["weeks"]
            windows.append(range(monday, monday + 7))
        if "months" in said:
            windows.append(range(first_of(year, month + said["months"]), first_of(year, month + said["months"] + 1)))
        if said.keys() & {"year", "years"}:
            windows.append(self._year(said.get("year", year + said.get("years", 0))))
        return range(max(w.start for w in windows), min(w.stop for w in windows)) if windows else None

    def _year(self, year: int) -> range:
        """Around the two new years, "this year" and "next year" may be of either calendar."""
        said, solar = self._said, range(first_of(year), first_of(year + 1))
        if "lunar" not in said or not 1900 <= year < 2100:
            return solar
        starts, lunar_now = [start for start, _ in lunar_years()], lunar_date(self._today)[0]
        if "year" in said and said["lunar"] == 1:
            return range(starts[year - 1900], starts[year - 1899])
        if said.get("years") == 0:
            return range(solar.start, max(solar.stop, starts[lunar_now - 1899]))
        is_between = lunar_now < solar_date(self._today)[0]
        if said.get("years", 0) > 0 and said["month"] in ((1,) if is_between else (11, 12)):
            raise self._refusal(Text("Give the year as a number, or leave it out.", "请说出具体年份，或不说年份。"))
        return solar

    def _days(self, schedule: Schedule) -> Iterator[int]:
        """Those that it may mean. Yesterday is among them, since its night reaches into today."""
        window, checked = self._window(), ()
        if schedule.day:  # A weekday beside a date confirms it, and must not send us to another year.
            schedule, checked = schedule._replace(weekdays=()), cast(Any, schedule.weekdays)
        if window is None:
            window = range(self._today - 1, self._today + (385 if schedule.lunar and schedule.month >= 0 else 1462))
        elif window == range(self._today, self._today + 1):
            window = range(self._today - (not schedule.day and not schedule.weekdays), window.stop)
        is_found = False
        for day in filter(schedule.fits, window):
            if checked and day >= self._today and weekday(day) not in checked:
                raise self._refusal(Text("That date is not on that weekday.", "日期和星期对不上。"))
            is_found = True
            yield day + self._said.get("offset", 0)
        if not is_found:
            raise self._refusal(IMPOSSIBLE)

    def day(self) -> int:
        """The one day that it names: the next such, or else one in the past."""
        if self._span(self._today) is not None:
            return self._today
        schedule = self._schedule()
        if schedule.every or not self._said.keys() & DATE_FIELDS:
            raise self._refusal(WHICH_DAY)
        for day in self._days(schedule):
            if day >= self._today:
                break
        return day

    # Hours

    def _time_of_day(self, usual: float, earlier: Optional[float], is_next: bool) -> float:
        """In seconds. `usual` is for when it says none, and `earlier` is that of what is being moved."""
        said = self._said
        if "hour" not in said:
            return self._time_without_hour(usual)
        minutes, second = said.get("minute", 0) + said.get("before", 0), said.get("second", 0)
        if said["hour"] > 24 or max(minutes, second) >= 60 or "same" in said or {"minute", "before"} <= said.keys():
            raise self._refusal(IMPOSSIBLE)
        rest = (-minutes if "before" in said else minutes) * MINUTE + second
        for hour in self._hours(rest, earlier, is_next):
            return float(hour * HOUR + rest)
        raise self._refusal(WHICH_HOUR)

    def _time_without_hour(self, usual: float) -> float:
        if "before" in self._said or len(self._parts) > 1:
            raise self._refusal(UNREADABLE)
        if not self._parts:
            return self._seconds if "same" in self._said else usual
        hour = DAY_PARTS[self._parts[0]][1]
        if hour is None or "same" in self._said:
            raise self._refusal(WHICH_HOUR)
        return hour * HOUR

    def _hours(self, rest: float, earlier: Optional[float], is_next: bool) -> List[int]:
        """What the hour that was said may mean, the likeliest first. `rest` is the seconds past it."""
        said, hour = self._said, self._said["hour"]
        readings = [hour] if hour > 12 else [hour % 12, hour % 12 + 12, hour % 12 + 24]
        is_evening = "eve" in said and "exact" not in said and hour not in range(1, 5) and hour <= 12
        spans = [DAY_PARTS[part][0] for part in self._parts or [EVENING] * is_evening]
        if spans:
            return [each for each in readings if all(each in span or each - 24 in span for span in spans)]
        if "exact" in said or hour not in range(1, 13):
            return [hour]
        if earlier is not None:
            waking = [each for each in readings if 5 <= each <= 24 or earlier < 7 * HOUR]
            return sorted(waking, key=lambda each: abs(each * HOUR - earlier))
        if not is_next:
            return [USUAL_HOURS[hour]] if hour in USUAL_HOURS else []
        coming = next((each for each in readings if each * HOUR + rest > self._seconds), hour % 12 + 36)
        if "days" in said:
            return [coming if coming <= 24 else hour]  # Otherwise it is past.
        is_unlikely = coming in range(25, 30) and self._seconds < 21 * HOUR  # 三点, said at dinner.
        return [] if is_unlikely else [coming % 24]

    def moment(self) -> float:
        """Past or future. A date alone is its start."""
        span = self._span(self._today)
        if span is not None:
            return self._now + span
        seconds = self._time_of_day(self._seconds if "counted" in self._said else 0, None, False)
        if self._said.keys() & DATE_FIELDS:
            return moment_of(self.day(), seconds, self._zone)
        return self.due().moment

    def picks(self, due: Due) -> Optional[float]:
        """The time of a reminder that this speaks of, as in "tomorrow morning's", if there is one."""
        said, moment, span, days = self._said, due.moment, self._span(self._today), None
        if span is not None:
            return moment if abs(self._now + span - moment) < MINUTE else None
        if self.names_a_day():
            named = self.day() if said.keys() & set(Schedule._fields) else 0
            days = range(named, named + 1) if named else self._window()
        if days and due.repeat:
            moment = due.repeat.next_after(max(self._now, moment_of(days.start, -1, self._zone)))
        day, seconds = day_and_seconds(moment, self._zone)
        if "hour" in said:
            is_then = abs(self._time_of_day(0, seconds, False) % DAY - seconds) < MINUTE
        else:
            is_then = all({seconds // HOUR, seconds // HOUR + 24} & set(DAY_PARTS[part][0]) for part in self._parts)
        return moment if is_then and (days is None or day in days) else None

    def names_a_day(self) -> bool:
        self._span(self._today)
        said = self._said
        return bool(said.keys() & DATE_FIELDS) and not (said.keys() & {"every", "repeats", "workdays"})

    def due(self, earlier: Optional[Due] = None) -> Due:
        """When it next comes. What it does not say is kept from `earlier`, which is being moved."""
        said, now, is_shift = self._said, self._now, "shift" in self._said
        if not (said or self._parts) or (is_shift and not earlier):
            raise self._refusal(UNREADABLE)
        repeat = earlier.repeat if earlier else None
        if repeat and said.get("shift", 0) > 0:  # Putting off what has just come means that one, not tomorrow's.
            earlier = Due(repeat.next_after(now - self.SNOOZE_SECONDS))
        day, seconds = day_and_seconds(earlier.moment, self._zone) if earlier else (0, None)
        span = self._span(day if is_shift else self._today)
        if span is not None and earlier and is_shift:
            due = Due(earlier.moment + span, is_timer=earlier.is_timer)
        elif span is not None:
            due = Due(now + span, is_timer=True)
        else:
            check_clock()
            due = self._on_the_clock(day, seconds, repeat)
        if not now - MINUTE < due.moment < now + 3660 * DAY:
            raise self._refusal(PAST)
        if earlier and repeat and not due.repeat:
            replaced = repeat.day_of(earlier.moment) if is_shift else self._replaced(repeat, due)
            repeat = repeat.excepting(replaced, now, max(due.moment, now + 1))
            return Due(repeat.next_after(now), repeat)
        return due

    def _replaced(self, repeat: Schedule, due: Due) -> int:
        """The day of a repeat that one time takes the place of: its own, or else the nearest to come."""
        day = day_and_seconds(due.moment, self._zone)[0]
        if repeat.fits(day) or due.is_timer:
            return day
        days = (each for each in range(max(self._today, day - 400), day + 400) if repeat.fits(each))
        coming = (each for each in days if moment_of(each, repeat.seconds, self._zone) > self._now)
        return min(coming, key=lambda each: abs(each - day), default=day)

    def _on_the_clock(self, earlier_day: int, earlier_seconds: Optional[int], repeat: Optional[Schedule]) -> Due:
        said, now, schedule = self._said, self._now, self._schedule()
        dates = said.keys() & DATE_FIELDS
        if not (dates or schedule.every or self._parts or "hour" in said):
            raise self._refusal(UNREADABLE)
        usual = earlier_seconds if earlier_seconds is not None else self._seconds if "counted" in said else 9 * HOUR
        is_next = not schedule.every and (not dates or (dates == {"days"} and said["days"] == 0))
        seconds = self._time_of_day(usual, earlier_seconds, is_next)
        if repeat and dates and dates - {"lunar"} == RULE_FIELDS.get(repeat.every):  # 每月5号, moved to 10号.
            schedule = schedule._replace(every=repeat.every, lunar=schedule.lunar or repeat.lunar)
        if schedule.every or (repeat and not dates):
            if moment_of(self._today, 0, self._zone) != moment_of(self._today, 0, Family.zone):
                raise self._refusal(
                    Text("A repeat is in local time. Name no zone.", "重复提醒按本地时间，请不要带时区。")
                )
            repeat = (schedule if schedule.every else cast(Schedule, repeat))._replace(seconds=seconds)
            start = moment_of(self._start, min(seconds, DAY) - 1, self._zone) if self._start else now
            return Due(repeat.next_after(max(now, start)), repeat)
        if earlier_day and not dates and moment_of(earlier_day, seconds, self._zone) > now:
            return Due(moment_of(earlier_day, seconds, self._zone))
        is_one_day = bool(schedule.month or schedule.term or "days" in said)  # Not to be put off for a year.
        for day in self._days(schedule):
            moment = moment_of(day, seconds, self._zone)
            if moment > now - MINUTE * is_one_day:
                return Due(moment)
            if day - said.get("offset", 0) >= self._today and is_one_day:
                break
        raise self._refusal(PAST if "hour" in said or self._parts or day != self._today else WHICH_HOUR)


# ======================================================================================================================
# Threads and timers
# ======================================================================================================================
# One event loop owns the links, sessions and upstreams. What may block runs in a thread, which reaches them only
# through `tell_loop`. Whoever waits for some state waits on its owner's `Signal`; nothing looks again and again.


class Threads:
    """Daemon threads, made when none is free and gone when idle, so that one slow job never queues another."""

    IDLE_SECONDS = 5
    STACK_BYTES = 8 * MB  # As glibc gives. In musl's 128 KB, deep JSON overflows before Python can refuse it.

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._idle = 0

    def start(self, job: Callable[[], object]) -> None:
        if not self._claim_idle():
            threading.stack_size(self.STACK_BYTES)
            threading.Thread(target=self._work, daemon=True).start()
        self._jobs.put(job)

    def _claim_idle(self) -> bool:
        with self._lock:
            if not self._idle:
                return False
            self._idle -= 1
            return True

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=self.IDLE_SECONDS)()
            except queue.Empty:
                if self._claim_idle():
                    return
                continue
            except Exception as error:
                as_fault(error)
            with self._lock:
                self._idle += 1


THREADS = Threads()


def tell_loop(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> None:
    """Run `callback` on the loop from a thread, unless the loop has ended meanwhile."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *args)


def settle(future: "asyncio.Future[Any]", outcome: Any = None) -> None:
    """Give a future its result or its exception, unless it is already done."""
    if future.done():
        return
    if isinstance(outcome, BaseException):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)


def in_thread(function: Callable[..., T], *args: Any) -> "asyncio.Future[T]":
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def job() -> None:
        try:
            tell_loop(loop, settle, future, function(*args))
        except Exception as error:
            tell_loop(loop, settle, future, error)

    THREADS.start(job)
    return future


_tasks: "Set[asyncio.Task[Any]]" = set()  # The loop itself holds tasks only weakly.


def spawn(coroutine: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    task = asyncio.ensure_future(coroutine)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


async def cancel_all(tasks: "Iterable[asyncio.Future[Any]]") -> None:
    """Cancel tasks and wait until they have cleaned up."""
    ending = list(tasks)
    for task in ending:
        task.cancel()
    await asyncio.gather(*ending, return_exceptions=True)


Predecessor = Optional["asyncio.Task[None]"]  # The stopping of whatever a new link or upstream replaces.


async def wait_out(predecessor: Predecessor) -> None:
    if predecessor:
        await asyncio.wait([predecessor])


async def race(*runners: Awaitable[Any], seconds: Optional[float] = None) -> Any:
    """The outcome of whichever ends first, once the others are cancelled."""
    tasks = [asyncio.ensure_future(runner) for runner in runners]
    try:
        await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            if task.done():
                return task.result()
        raise Fault(f"No answer within {seconds:g} s.", f"{seconds:g} 秒内没有回应。", Cause.TIMEOUT)
    finally:
        await cancel_all(tasks)


async def within(seconds: float, work: Awaitable[T]) -> T:
    """`asyncio.wait_for`, but raising a Fault, and never swallowing a cancellation as it did before Python 3.12."""
    return cast(T, await race(work, seconds=seconds))


class Signal:
    """Says that its owner's state has changed. It has no state itself: each waiter brings its own condition."""

    __slots__ = ("_next",)

    def __init__(self) -> None:
        self._next: Optional[asyncio.Future[None]] = None

    def fire(self) -> None:
        if self._next:
            self._next.set_result(None)
            self._next = None

    async def until(self, holds: Callable[[], object], seconds: float = math.inf) -> bool:
        """Whether the condition came true in time."""
        give_up = time.monotonic() + seconds
        while not holds():
            left = give_up - time.monotonic()
            if left <= 0:
                return False
            await self.next(left)
        return True

    async def next(self, seconds: float = math.inf) -> None:
        await asyncio.wait([self._future()], timeout=seconds if seconds < math.inf else None)

    @staticmethod
    async def next_of(*signals: "Signal") -> None:
        await asyncio.wait([signal._future() for signal in signals], return_when=asyncio.FIRST_COMPLETED)

    def _future(self) -> "asyncio.Future[None]":
        self._next = self._next or asyncio.get_running_loop().create_future()
        return self._next


class Deadlines:
    """One timer for many items, since a timer for each call would cost more than the call."""

    def __init__(self, seconds: float, on_expiry: Callable[[Any], None]) -> None:
        self.seconds = seconds
        self.items: Dict[Any, float] = {}
        self._on_expiry = on_expiry
        self._timer: Optional[asyncio.TimerHandle] = None
        self._next = math.inf

    def add(self, item: Any, began: float) -> None:
        due = self.items[item] = began + self.seconds
        if due < self._next:
            self._arm(due)

    def clear(self) -> None:
        self.items.clear()
        self._arm(math.inf)

    def _arm(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._next = None, due
        if due < math.inf:
            self._timer = asyncio.get_running_loop().call_later(due - time.monotonic(), self._expire)

    def _expire(self) -> None:
        now = time.monotonic()
        try:
            for item in [item for item, due in self.items.items() if due <= now]:
                if self.items.pop(item, None) is not None:
                    self._on_expiry(item)
        finally:
            self._arm(min(self.items.values(), default=math.inf))


class WriteBatch:
    """Joins what is written while one read is being handled into few system calls. Other writes go out at once."""

    MOST = 8  # Messages. Not more, so that the other side can start on them while we handle the rest.
    _reads: "List[List[WriteBatch]]" = []  # While a read is being handled: the batches that hold something.

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self._parts: List[bytes] = []

    @classmethod
    def handle(cls, handler: Callable[..., None], *read: Any) -> None:
        cls._reads.append([])
        try:
            handler(*read)
        finally:
            for batch in cls._reads.pop():
                batch.flush()

    def add(self, data: bytes) -> None:
        parts = self._parts
        parts.append(data)
        if len(parts) == 1 and WriteBatch._reads:
            WriteBatch._reads[-1].append(self)
        elif len(parts) >= WriteBatch.MOST or not WriteBatch._reads:
            self.flush()

    def flush(self) -> None:
        if self._parts:
            data = b"".join(self._parts)
            self._parts.clear()
            self._write(data)


class Lines:
    """Splits a byte stream into lines. An overlong line is given at once, cut to `limit + 1`; its rest is dropped."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._partial = bytearray()
        self._skipping = False

    def feed(self, data: bytes) -> List[bytes]:
        lines = data.split(b"\n")
        rest = lines.pop()
        if lines and self._skipping:
            del lines[0]
            self._skipping = False
        elif lines and self._partial:
            self._partial += lines[0]
            lines[0] = bytes(self._partial)
            self._partial.clear()
        if rest and not self._skipping:
            self._partial += rest
            if len(self._partial) > self._limit:
                lines.append(bytes(memoryview(self._partial)[: self._limit + 1]))
                self._partial.clear()
                self._skipping = True
        return lines


# ======================================================================================================================
# Log
# ======================================================================================================================
# Any thread may add a line. One thread writes the file and another the console, so neither a slow disk nor a console
# that no one reads holds up a call, or the other. Each source has a rate, so none can fill the log or wear the flash.


class Rate:
    """How many lines one source may log: a burst, then a trickle."""

    def __init__(self, burst: int, per_second: float) -> None:
        self.missed = 0
        self._gap = 1 / per_second
        self._burst_seconds = burst * self._gap
        self._next = -math.inf  # When the next line is due. After a quiet time, that lies a whole burst in the past.

    def allows(self, now: float) -> bool:
        if now < self._next:
            self.missed += 1
            return False
        self._next = max(self._next, now - self._burst_seconds) + self._gap
        return True


def private(path: str, flags: int) -> int:
    fd = os.open(path, flags, 0o600)
    if flags & os.O_CREAT:
        take_folders_owner(path)
    return fd


def take_folders_owner(path: str) -> None:
    """What one command under sudo makes must not lock out the user whom the bridge runs as."""
    if sys.platform != "win32" and os.geteuid() == 0:
        with contextlib.suppress(OSError):
            folder = os.stat(os.path.dirname(path))
            if folder.st_uid:
                os.lchown(path, folder.st_uid, folder.st_gid)


def make_folder(path: str) -> None:
    """And those above it. Only their owner can enter them."""
    if not os.path.isdir(path):
        if os.path.dirname(path) != path:
            make_folder(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
        take_folders_owner(path)


def write_unbuffered(stream: TextIO, text: str) -> None:
    """For a thread that may never return: it must not hold the stream's lock, which Python wants at its exit."""
    data, raw = text.encode("utf-8", "replace"), getattr(stream.buffer, "raw", stream.buffer)
    with contextlib.suppress(OSError, ValueError):
        while data:
            data = data[raw.write(data) or len(data) :]


class Outlet:
    """Hands lines to a function in a thread of its own, a few at a time. If that is stuck, the oldest are dropped."""

    GATHER_SECONDS = 0.05

    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        self._lines: Deque[str] = collections.deque(maxlen=5000)
        self._wanted = threading.Event()
        self._ended = threading.Event()
        self._is_closing = False

    def add(self, line: str) -> None:
        self._lines.append(line)
        self._wanted.set()

    def run(self) -> None:
        while self._lines or not self._is_closing:
            if not self._is_closing:
                self._wanted.wait()
                time.sleep(self.GATHER_SECONDS)
                self._wanted.clear()
            if self._lines:
                self._write("".join([self._lines.popleft() for _ in range(len(self._lines))]))
        self._ended.set()

    def close(self) -> None:
        self._is_closing = True
        self._wanted.set()
        self._ended.wait(1)


class Log:
    def __init__(self) -> None:
        self.max_bytes = MB
        self.recent: Deque[Tuple[int, str]] = collections.deque(maxlen=300)  # Numbered from 1.
        self.calls: Deque[Tuple[float, str, str, str, float]] = collections.deque(maxlen=200)
        self._numbers = itertools.count(1)
        self._rates: Dict[Tuple[str, bool], Rate] = collections.defaultdict(lambda: Rate(40, 0.1))
        self._call_rates: Dict[str, Rate] = collections.defaultdict(lambda: Rate(2000, 2))
        self._outlets: List[Outlet] = []
        self._file_failed = False

    def open(self, path: str = "") -> None:
        self._outlets = [Outlet(functools.partial(write_unbuffered, sys.stderr))]
        if path:
            self._outlets.insert(0, Outlet(functools.partial(self._append, path)))
        for outlet in self._outlets:
            for _, line in self.recent:
                outlet.add(line)
            THREADS.start(outlet.run)

    def close(self) -> None:
        for outlet in self._outlets:
            outlet.close()

    def note(self, source: str, text: str, is_chatter: bool = False) -> None:
        """`source` is a name, or none for the bridge itself. Its chatter has a rate apart, and drowns nothing."""
        rate = self._rates[source, is_chatter]
        if rate.allows(time.monotonic()):
            self._add(rate, (source and f"{source}: ") + diagnostic(text, 600))

    def call(self, user: str, tool: str, outcome: str, seconds: float, now: float) -> None:
        self.calls.append((time.time(), user, tool, outcome, seconds))
        rate = self._call_rates[user]
        if rate.allows(now):
            self._add(rate, f"call {user or '-'} {tool} {outcome} {seconds * 1000:.1f} ms")

    def _add(self, rate: Rate, text: str) -> None:
        missed, rate.missed = rate.missed, 0
        gap = f" (after {missed} lines left out)" if missed else ""
        line = f"{local_time(time.time(), '%Y-%m-%d %H:%M:%S')} {text}{gap}\n"
        self.recent.append((next(self._numbers), line))
        for outlet in self._outlets:
            outlet.add(line)

    def _append(self, path: str, text: str) -> None:
        data = text.encode("utf-8", "replace")
        if len(data) > self.max_bytes:
            data = data[-self.max_bytes :].partition(b"\n")[2]
        try:
            with contextlib.suppress(FileNotFoundError):
                if os.path.getsize(path) + len(data) > self.max_bytes:
                    os.replace(path, path + ".1")
            with open(path, "ab", opener=private) as file:
                file.write(data)
            self._file_failed = False
        except OSError as error:
            if not self._file_failed:
                self.note("log", f"cannot write the log file, so logging to the console alone: {error}")
            self._file_failed = True


log = Log()

# ======================================================================================================================
# Host
# ======================================================================================================================
# What differs between systems, under one set of names. The file functions block, so the loop calls them in a thread.
# A child belongs to the loop, and no descendant of one outlives the bridge, however either of them ends.

WINDOWS = sys.platform == "win32"
CONSOLE_ENCODING = "oem" if WINDOWS else "utf-8"  # What the system's own commands print.
OPTION_MARKS = ("-", "/") if WINDOWS else ("-",)
RUN_ID = f"{os.getpid()}-{random_id()}"
OWNER_VARIABLE = "XIAOZHI_BRIDGE_CHILD"  # Marks our children and all their descendants, however they detach.

if sys.platform == "win32":
    import ctypes
    import msvcrt

    kernel32 = ctypes.windll.kernel32
    SPAWN_OPTIONS: Json = {"creationflags": 0x4 | subprocess.CREATE_NO_WINDOW}  # Suspended until it is in its job.

    def try_lock(fd: int) -> None:
        try:
            msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
        except OSError:
            raise BlockingIOError from None

    def sync_folder(path: str) -> None:
        """Windows has no such call; NTFS journals a rename."""

    def disk_space(path: str) -> Tuple[int, int]:
        total, free = ctypes.c_uint64(), ctypes.c_uint64()
        if not kernel32.GetDiskFreeSpaceExW(path, ctypes.byref(free), ctypes.byref(total), None):
            raise ctypes.WinError()
        return total.value, free.value

    def system_language() -> str:
        return "zh" if kernel32.GetUserDefaultUILanguage() & 0x3FF == 0x04 else "en"

    def kill_marked(mark: str) -> None:
        """Job objects end our children with us, so there is never anything to find."""

    class ProcessTree:
        """A job object, which Windows kills when its last handle closes, even if the bridge itself was killed."""

        def __init__(self, pid: int, mark: str) -> None:
            self._job = kernel32.CreateJobObjectW(None, None)
            self._set_limits(0x2000)  # JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
            process = kernel32.OpenProcess(0x0901, False, pid)  # Terminate, set quota, suspend and resume.
            kernel32.AssignProcessToJobObject(self._job, process)
            ctypes.windll.ntdll.NtResumeProcess(process)
            kernel32.CloseHandle(process)

        def _set_limits(self, flags: int) -> None:
            size = 144 if sys.maxsize > 2**32 else 112  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
            kernel32.SetInformationJobObject(self._job, 9, struct.pack("16xI", flags).ljust(size, b"\0"), size)

        def terminate(self) -> None:
            kernel32.TerminateJobObject(self._job, 1)

        def kill(self) -> None:
            self.terminate()
            self.release()

        def release(self) -> None:
            self._set_limits(0)
            kernel32.CloseHandle(self._job)
            self._job = None

    def cpu_times() -> Tuple[float, float]:
        idle, kernel, user = (ctypes.c_uint64() for _ in range(3))
        kernel32.GetSystemTimes(ctypes.byref(idle), ctypes.byref(kernel), ctypes.byref(user))
        return idle.value, kernel.value + user.value

    def memory_bytes() -> Tuple[int, int]:
        status = ctypes.create_string_buffer(struct.pack("I", 64), 64)  # MEMORYSTATUSEX
        kernel32.GlobalMemoryStatusEx(status)
        total, available = struct.unpack_from("QQ", status.raw, 8)
        return total, available

    def uptime_seconds() -> float:
        kernel32.GetTickCount64.restype = ctypes.c_uint64
        return float(kernel32.GetTickCount64() / 1000)

    def boot_id() -> str:
        return RUN_ID  # Windows has none.

    def seconds_asleep() -> float:
        return 0  # Its monotonic clock runs on.

    def disk_paths() -> List[str]:
        drives = kernel32.GetLogicalDrives()
        return [f"{chr(65 + bit)}:\\" for bit in range(26) if drives >> bit & 1]

else:
    import fcntl

    SPAWN_OPTIONS: Json = {"start_new_session": True}
    HAS_PROC = sys.platform == "linux"  # Otherwise macOS, which tells the same things through commands.

    def try_lock(fd: int) -> None:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def sync_folder(path: str) -> None:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):  # Some file systems have no such call.
                raise
        finally:
            os.close(fd)

    def disk_space(path: str) -> Tuple[int, int]:
        """Bytes in all, and free."""
        status = os.statvfs(path)
        return status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize

    def system_language() -> str:
        name = os.environ.get("LC_ALL") or os.environ.get("LC_MESSAGES") or os.environ.get("LANG", "")
        return "zh" if name.lower().startswith("zh") else "en"

    def _output(*command: str) -> str:
        return subprocess.run(command, capture_output=True, timeout=10).stdout.decode("utf-8", "replace")

    def _proc(name: str) -> str:
        with open("/proc/" + name, "rb", buffering=0) as file:
            return file.read().decode("utf-8", "replace")

    def _environments() -> Iterator[Tuple[str, str]]:
        if HAS_PROC:
            for pid in filter(str.isdigit, os.listdir("/proc")):
                with contextlib.suppress(OSError):
                    yield pid, _proc(pid + "/environ")
        else:
            for line in _output("ps", "-axEww", "-o", "pid=,command=").splitlines():
                pid, _, rest = line.strip().partition(" ")
                yield pid, rest.replace(" ", "\0")

    def kill_marked(mark: str) -> None:
        """Kill each process whose inherited mark starts with `mark`. A pid alone would prove nothing: they recur."""
        for _ in range(5):  # Again while any is found, as it may have forked meanwhile.
            found = [int(pid) for pid, text in _environments() if f"\0{OWNER_VARIABLE}={mark}" in "\0" + text]
            found = [pid for pid in found if pid != os.getpid()]
            if not found:
                return
            for pid in found:
                with contextlib.suppress(OSError):
                    if os.getpgid(pid) != os.getpgrp():  # Each child has its own session, so the group is ours too.
                        os.killpg(os.getpgid(pid), signal.SIGKILL)
                    os.kill(pid, signal.SIGKILL)

    class ProcessTree:
        """A child's process group, and the descendants that have left it but still carry its mark."""

        def __init__(self, pid: int, mark: str) -> None:
            self._pid = pid
            self._mark = mark

        def _signal(self, number: int) -> None:
            with contextlib.suppress(OSError):
                os.killpg(self._pid, number)

        def terminate(self) -> None:
            self._signal(signal.SIGTERM)

        def kill(self) -> None:
            self._signal(signal.SIGKILL)
            THREADS.start(functools.partial(kill_marked, self._mark))

        def release(self) -> None:
            """What is left keeps its mark, and so ends when the bridge stops."""

    def cpu_times() -> Tuple[float, float]:
        if not HAS_PROC:  # No counters to be had, so the load average stands in for them.
            now = time.monotonic()
            return now * max(0, 1 - os.getloadavg()[0] / (os.cpu_count() or 1)), now
        ticks = [int(count) for count in _proc("stat").split()[1:9]]
        return ticks[3] + ticks[4], sum(ticks)

    def memory_bytes() -> Tuple[int, int]:
        if not HAS_PROC:
            pages = re.findall(r"Pages (?:free|inactive|speculative): +(\d+)", _output("vm_stat"))
            return int(_output("sysctl", "-n", "hw.memsize")), sum(map(int, pages)) * os.sysconf("SC_PAGE_SIZE")
        sizes = {name: int(size) * KB for name, size in re.findall(r"(\w+): +(\d+)", _proc("meminfo"))}
        return sizes["MemTotal"], sizes.get("MemAvailable", sizes["MemFree"])

    def uptime_seconds() -> float:
        if not HAS_PROC:
            return time.time() - int(re.findall(r"\d+", _output("sysctl", "-n", "kern.boottime"))[0])
        return float(_proc("uptime").split()[0])

    def boot_id() -> str:
        with contextlib.suppress(OSError):
            return _proc("sys/kernel/random/boot_id").strip()
        return RUN_ID

    def seconds_asleep() -> float:
        """What the monotonic clock has missed."""
        names = ("CLOCK_BOOTTIME", "CLOCK_MONOTONIC") if HAS_PROC else ("CLOCK_MONOTONIC_RAW", "CLOCK_UPTIME_RAW")
        whole, awake = (time.clock_gettime(getattr(time, name)) for name in names)
        return whole - awake

    def disk_paths() -> List[str]:
        if not HAS_PROC:
            return ["/", *filter(os.path.ismount, ("/Volumes/" + name for name in os.listdir("/Volumes")))]
        paths: Dict[str, str] = {}
        for device, path, kind, *_ in map(str.split, _proc("mounts").splitlines()):
            stores = device.startswith("/dev/") or re.match(r"zfs|ubifs|nfs\d?$|cifs|fuse\.(mergerfs|shfs)", kind)
            path = path.replace("\\040", " ")
            if path == "/" or (stores and kind != "squashfs" and os.path.isdir(path)):
                paths.setdefault(device, path)
        return list(dict.fromkeys(paths.values()))


def boot_moment() -> float:
    """When the machine started, by its clock as that is now. This changes only when the clock is put right."""
    return time.time() - time.monotonic() - seconds_asleep()


def file_stamp(path: str) -> Optional[Tuple[int, int, int]]:
    """What changes when a file does, or None if it is not there."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def reserves_left(path: str, coming: int = 0) -> float:
    """A disk's free room after so many more bytes, counted in reserves: 2 MB, or an eighth of a small disk."""
    total, free = disk_space(path)
    return (free - coming) / min(2 * MB, total / 8) if total else math.inf


def is_exposed(path: str) -> bool:
    return not WINDOWS and os.path.exists(path) and bool(os.stat(path).st_mode & 0o077)


class FileLock:
    """A lock between processes, which the system drops when its holder dies."""

    def __init__(self, path: str, patience: float = 10) -> None:
        """`path` is a file, made if need be, or on POSIX a folder, written with a final slash."""
        flags = os.O_RDONLY if path.endswith("/") else os.O_RDWR | os.O_CREAT
        self.read_only: Optional[OSError] = None  # Why nothing can be kept in it.
        try:
            self._fd = private(path, flags)
        except FileNotFoundError:
            make_folder(os.path.dirname(path))
            self._fd = private(path, flags)
        except OSError as error:
            if error.errno != errno.EROFS or not os.path.exists(path):
                raise
            self._fd, self.read_only = private(path, os.O_RDONLY), OSError(error.errno, error.strerror)
        give_up = time.monotonic() + patience
        while True:
            try:
                try_lock(self._fd)
                return
            except OSError as error:
                taken = isinstance(error, BlockingIOError)
                if not taken or time.monotonic() >= give_up:
                    self.close()
                    raise busy(path) if taken else error from None
            time.sleep(0.002)

    def close(self) -> None:
        os.close(self._fd)

    # Its holder may keep a few bytes in it.

    def stamp(self) -> Tuple[int, int, int]:
        status = os.fstat(self._fd)
        return status.st_ino, status.st_size, status.st_mtime_ns

    def read(self, size: int) -> bytes:
        os.lseek(self._fd, 0, os.SEEK_SET)
        return os.read(self._fd, size)

    def write(self, data: bytes) -> None:
        os.lseek(self._fd, 0, os.SEEK_SET)
        os.write(self._fd, data)

    def resize(self, size: int) -> None:
        os.ftruncate(self._fd, size)


def claim_home(home: str, patience: float = 0) -> Optional[FileLock]:
    """The right to be this home's only bridge, or None if a bridge has it."""
    try:  # Locking the folder itself works on a read-only disk too.
        return FileLock(os.path.join(home, "data", "run.lock") if WINDOWS else home + "/", patience)
    except Fault:
        return None


def is_bridge_running(home: str) -> bool:
    if not os.path.exists(os.path.join(home, "data") if WINDOWS else home):
        return False
    lock = claim_home(home, 0.01)
    if lock:
        lock.close()
    return lock is None


def ask_bridge(home: str, action: str, arguments: Json, seconds: Optional[float] = None) -> Any:
    """Have the running bridge perform one of its Actions. See Control, which answers."""
    request = json_bytes({"action": action, "arguments": arguments, "language": Text.language})
    give_up, path = time.monotonic() + (seconds or 5), os.path.join(home, "data", "run.json")
    while True:
        with contextlib.suppress(FileNotFoundError, ConnectionError, ValueError), open(path, "rb") as file:
            record = from_json(file.read())
            sock = socket.create_connection(("127.0.0.1", record["port"]), seconds)
            break
        if time.monotonic() > give_up:
            raise Fault("A bridge is running but does not answer. See its log.", "桥接在运行，但没有回应。请查看日志。")
        time.sleep(0.05)  # It is just starting.
    with sock, sock.makefile("rb") as stream:
        sock.sendall(b"%b%d\n%b" % (record["key"].encode(), len(request), request))
        reply = as_dict(json_or(stream.read()))
    if "result" not in reply:
        raise Fault(reply.get("error") or Text("The bridge stopped before it answered.", "桥接在回应之前停止了。"))
    return reply["result"]


def busy(path: str) -> Fault:
    name = os.path.basename(path)
    return Fault(f"{name} is busy. Try again in a moment.", f"{name} 正忙，请稍后再试。")


def replace_file(source: str, target: str) -> None:
    for _ in range(50 if WINDOWS else 0):  # Windows refuses while anyone has the file open.
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(0.02)
    os.replace(source, target)


def write_atomically(path: str, parts: Iterable[bytes], mode: Optional[int] = 0o600) -> None:
    """Replace a file whole or not at all, and have it on disk. It keeps its owner and, given None, its mode."""
    path = os.path.realpath(path)
    folder, name = os.path.split(path)
    draft = os.path.join(folder, random_id(name[:50] + ".tmp-", 4))
    try:
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, mode or 0o666)) as file:
            take_folders_owner(draft)
            if sys.platform != "win32":
                with contextlib.suppress(OSError):  # No earlier file, or not ours to give away.
                    earlier = os.stat(path)
                    os.fchmod(file.fileno(), mode or stat.S_IMODE(earlier.st_mode))
                    os.fchown(file.fileno(), earlier.st_uid, earlier.st_gid)
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        replace_file(draft, path)
        with contextlib.suppress(OSError):  # It has been replaced, and must not be said to have failed.
            sync_folder(folder)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def is_readable(sock: socket.socket) -> bool:
    if sys.platform == "win32":
        return bool(select.select([sock], [], [], 0)[0])
    poll = select.poll()  # select() fails on descriptors above 1023.
    poll.register(sock, select.POLLIN)
    return bool(poll.poll(0))


def check_writable(folder: str) -> None:
    make_folder(folder)
    probe = os.path.join(folder, random_id(".probe-"))
    write_atomically(probe, [b"probe"])
    os.unlink(probe)


def on_stop_signals(callback: Callable[[], None]) -> None:
    loop = asyncio.get_running_loop()
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):
        number = getattr(signal, name, None)
        if number is None or (name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):  # Under nohup.
            continue
        if WINDOWS:
            signal.signal(number, lambda *_: tell_loop(loop, callback))
        else:
            loop.add_signal_handler(number, callback)


def find_program(name: str, folder: str, env: Mapping[str, str]) -> str:
    """The path to start. Windows finds `npx.cmd` for `npx` only if we look; elsewhere exec searches PATH."""
    if os.path.dirname(name):
        name = os.path.join(folder, os.path.expanduser(name))
    if WINDOWS:
        places = [""] if os.path.dirname(name) else os.get_exec_path(env)
        endings = os.environ.get("PATHEXT", ".COM;.EXE;.BAT;.CMD").lower().split(";")
        endings = [""] if name.lower().endswith(tuple(filter(None, endings))) else endings
        candidates = (os.path.join(place, name + ending) for place in places for ending in endings)
        return next(filter(os.path.isfile, candidates), name)
    return name


def is_batch_file(path: str) -> bool:
    return WINDOWS and path.lower().endswith((".bat", ".cmd")) and os.path.isfile(path)


def quote_for_batch(word: str) -> str:
    """cmd parses a batch file's arguments again, and leaves alone only what is in quotes."""
    quoted = subprocess.list2cmdline([word])
    return f'"{word}"' if quoted == word and re.search(r"[&|<>^(),;=]", word) else quoted


class Child(asyncio.SubprocessProtocol):
    """A child process and all that descends from it."""

    mark = RUN_ID + ":"  # `run` sets one that outlasts it, so that its successor finds orphans.
    started = 0

    def __init__(self, on_output: Callable[[int, bytes], None], on_end: Callable[[], object] = lambda: None) -> None:
        """`on_end` is called when it exits, and when its stdout ends."""
        Child.started += 1
        self._mark = f"{Child.mark}{Child.started}:"
        self._on_output = on_output
        self._on_end = on_end
        self._tree: Optional[ProcessTree] = None
        self._is_drained = False
        self.status: Optional[int] = None
        self.changed = Signal()

    async def start(self, command: Union[str, Sequence[str]], folder: str, env: Mapping[str, str]) -> None:
        """Start a list of words as it is, or a string through the system's shell."""
        loop = asyncio.get_running_loop()
        options: Json = dict(SPAWN_OPTIONS, cwd=folder, env={**env, OWNER_VARIABLE: self._mark})
        if not os.path.isdir(folder):
            raise Fault(f"The folder {folder} does not exist.", f"文件夹 {folder} 不存在。")
        words = command if isinstance(command, str) else [find_program(command[0], folder, env), *command[1:]]
        if not isinstance(words, str) and is_batch_file(words[0]):
            words = " ".join(map(quote_for_batch, words))
        try:
            if isinstance(words, str):
                await loop.subprocess_shell(lambda: self, words, **options)
            else:
                await loop.subprocess_exec(lambda: self, *words, **options)
        except FileNotFoundError:
            raise Fault(
                f"The program {command[0]} was not found. Install it, or give its full path.",
                f"找不到程序 {command[0]}。请先安装，或写出完整路径。",
            ) from None
        except ValueError as error:
            raise Fault(f"The command cannot be run: {error}", f"命令无法执行：{error}") from None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.SubprocessTransport, transport)
        self.stdin = cast(asyncio.WriteTransport, self.transport.get_pipe_transport(0))
        self._tree = ProcessTree(self.transport.get_pid(), self._mark)
        for fd in (1, 2):
            pipe = self.transport.get_pipe_transport(fd)
            read_pipe_at_once(pipe, functools.partial(self.pipe_data_received, fd))
            limit_reads(pipe)

    def pipe_data_received(self, fd: int, data: Any) -> None:
        WriteBatch.handle(self._on_output, fd, data)

    def pipe_connection_lost(self, fd: int, exc: Optional[Exception]) -> None:
        if fd == 1:
            self._on_end()

    def process_exited(self) -> None:
        self.status = self.transport.get_returncode()
        self.changed.fire()
        self._on_end()

    def connection_lost(self, exc: Optional[Exception]) -> None:
        self._is_drained = True
        self.changed.fire()

    async def exits(self, seconds: float) -> bool:
        return await self.changed.until(lambda: self.status is not None, seconds)

    async def drain(self, seconds: float) -> None:
        """Wait for what is still in its pipes. Not for long: a background process may hold them for ever."""
        await self.changed.until(lambda: self._is_drained, seconds)

    async def stop(self, grace: float = 0) -> None:
        """End the whole tree: with `grace`, first by closing stdin and then by asking."""
        tree, self._tree = self._tree, None
        if tree is None:
            return
        try:
            self.stdin.close()
            if grace and not await self.exits(grace):
                tree.terminate()
                await self.exits(grace)
        finally:
            tree.kill()
        await self.exits(2)
        self.transport.close()

    def release(self) -> None:
        """Let go of a child that has exited, and leave alone what it started in the background."""
        if self._tree:
            self._tree.release()
            self._tree = None
            self.transport.close()


class Finished(NamedTuple):
    output: str
    errors: str
    verdict: Text
    failed: bool
    was_stopped: bool


class OutputExcerpt:
    """The start and the end of a program's output, in bounded memory."""

    HALF = 32 * KB
    KEPT = HALF + MAX_SECRET

    def __init__(self) -> None:
        self.size = 0
        self._kept = bytearray()

    def add(self, data: bytes) -> None:
        self.size += len(data)
        self._kept += data
        del self._kept[self.KEPT : -self.KEPT]

    def text(self, encoding: str) -> str:
        parts = [bytes(self._kept)]
        if self.size > len(self._kept):
            start, end = parts[0][: self.KEPT], parts[0][self.KEPT :]
            parts = [SECRETS.head(start, self.HALF), end[SECRETS.clear_cut(end, MAX_SECRET) :]]
        missing = self.size - sum(map(len, parts))
        gap = tr(f"\n[{missing} bytes left out]\n", f"\n[省略 {missing} 字节]\n")
        text = gap.join(part.decode(encoding, "replace") for part in parts)
        return without_colours(text).replace("\r\n", "\n").rstrip()


async def run_program(
    command: Union[str, Sequence[str]],
    folder: str,
    env: Mapping[str, str],
    timeout: float,
    stdin: str = "",
    encoding: str = "utf-8",
    takes: Callable[[int, bytes], bool] = lambda fd, data: False,
) -> Finished:
    """Run a program to its end. A timeout, a flood of output or a cancellation kills its whole tree.

    `takes` sees the output as it comes, and says whether it has used it up.
    """
    output, errors = OutputExcerpt(), OutputExcerpt()

    def on_output(fd: int, data: bytes) -> None:
        if not takes(fd, data):
            (output if fd == 1 else errors).add(data)
            child.changed.fire()

    child = Child(on_output)
    try:
        await child.start(command, folder, env)
        if stdin:
            child.stdin.write(stdin.encode("utf-8", "replace"))
        child.stdin.close()
        in_time = await child.changed.until(
            lambda: child.status is not None or max(output.size, errors.size) > MAX_MESSAGE, timeout
        )
        status = child.status
        if status is not None:
            await child.drain(0.2)
            child.release()
    finally:
        await child.stop()
    if status is not None:
        killer = next((f" ({number.name})" for number in signal.Signals if -number == status), "")
        verdict = Text(f"Exit status {status}{killer}.", f"退出码 {status}{killer}。")
    elif in_time:
        verdict = Text("Printed too much, and was stopped.", "输出过多，进程已被终止。")
    else:
        verdict = Text("Timed out, and was stopped.", "已超时，进程已被终止。")
    return Finished(
        SECRETS.hide(output.text(encoding)),
        SECRETS.hide_broadly(errors.text(encoding)),
        verdict,
        status != 0,
        status is None,
    )


# ======================================================================================================================
# Push services
# ======================================================================================================================
# How a [contact] is reached. Each takes a POST of JSON. This makes the request and reads the answer, and does no I/O.


class Rejected(Fault):
    """The other side has said no, and would again."""


class Doubtful(OutcomeUnknown):
    """It was sent, and nothing says whether it arrived. It is tried again, but not so often as to be a flood."""


class Later(Fault):
    def __init__(self, words: Text, seconds: float) -> None:
        super().__init__(words)
        self.seconds = seconds


def hmac_base64(key: str, message: str) -> str:
    return base64.b64encode(hmac.digest(key.encode(), message.encode(), "sha256")).decode()


# Each of these finishes a body, and gives the URL for it.


def sign_for_dingtalk(url: str, body: Json, secret: str) -> str:
    now = int(time.time() * 1000)
    return with_query(url, timestamp=now, sign=hmac_base64(secret, f"{now}\n{secret}")) if secret else url


def sign_for_feishu(url: str, body: Json, secret: str) -> str:
    if secret:
        now = int(time.time())
        body.update(timestamp=str(now), sign=hmac_base64(f"{now}\n{secret}", ""))
    return url


def topic_from_path(url: str, body: Json, secret: str) -> str:
    """ntfy takes JSON only at its root."""
    parts = urlsplit(url)
    root, _, topic = parts.path.rstrip("/").rpartition("/")
    if not topic or body.setdefault("topic", topic) != topic:
        return url
    return parts._replace(path=root + "/").geturl()


def without_sample_text(url: str, body: Json, secret: str) -> str:
    """Bark's app gives its URL with words after the key, which would be sent in place of ours."""
    return re.sub(r"(?<=/)([A-Za-z\d]{20,})/[^?]*", r"\1", url)


class PushService(NamedTuple):
    where: str  # A pattern for its URLs.
    body: str  # With <text>, <title>, <id> and <secret> for what goes there.
    success: str = ""  # The answer's field and value, where HTTP 200 alone means nothing.
    later: str = ""  # Its values that are worth another try.
    max_bytes: int = 20_000  # Of the whole body.
    max_characters: int = 20_000
    rate: Tuple[int, float] = (60, 60)  # So many in so many seconds.
    header: str = ""  # The start of the one that holds the secret.
    needs: str = ""  # A field that only the owner can give.
    path: str = ""  # For a URL that has none.
    finish: Optional[Callable[[str, Json, str], str]] = None
    seconds: float = 30


BEARER = "Authorization: Bearer "
PUSH_SERVICES = {
    "wecom": PushService(
        r"//qyapi\.weixin\.qq\.com/",
        '{"msgtype": "text", "text": {"content": "<text>"}}',
        "errcode 0",
        later="45009 -1",
        max_bytes=2048,
        rate=(20, 61),
    ),
    "dingtalk": PushService(
        r"//oapi\.dingtalk\.(com|io)/",
        '{"msgtype": "text", "text": {"content": "<text>"}, "msgUuid": "<id>"}',
        "errcode 0",
        later="410100 130101 -1 null",  # When it has barred us, it may answer with a web page.
        rate=(20, 61),
        finish=sign_for_dingtalk,
    ),
    "feishu": PushService(
        r"//open\.(feishu\.cn|larksuite\.com)/",
        '{"msg_type": "text", "content": {"text": "<text>"}}',
        "code 0",
        later="11232",
        rate=(4, 2.5),  # Within both 5 a second and 100 a minute.
        finish=sign_for_feishu,
    ),
    "serverchan": PushService(
        r"//[\w.-]+\.(ftqq|ft07)\.com/", '{"title": "<title>", "desp": "<text>"}', "code 0", max_bytes=32_000
    ),
    "pushplus": PushService(
        r"//(www\.)?pushplus\.plus\b",
        '{"token": "<secret>", "title": "<title>", "content": "<text>", "template": "txt"}',
        "code 200",
        later="500",
        max_bytes=64 * KB,
        rate=(5, 61),
        needs="token",
        path="/send",
    ),
    "bark": PushService(
        r"//(api\.day\.app|bark\.)",
        '{"device_key": "<secret>", "title": "<title>", "body": "<text>"}',
        "code 200",
        max_bytes=3600,  # Apple's 4,096, less what Bark adds.
        path="/push",
        finish=without_sample_text,
    ),
    "ntfy": PushService(
        r"//ntfy\.",
        '{"title": "<title>", "message": "<text>"}',
        max_bytes=4095,
        rate=(60, 300),
        header=BEARER,
        needs="topic",
        finish=topic_from_path,
    ),
    "gotify": PushService(
        r"//gotify\.",
        '{"title": "<title>", "message": "<text>", "priority": 5}',  # Below 4, a phone makes no sound.
        header="X-Gotify-Key: ",
        path="/message",
    ),
    "telegram": PushService(
        r"//api\.telegram\.org/", '{"text": "<text>"}', "ok true", max_characters=4096, rate=(1, 1.05), needs="chat_id"
    ),
    # An announcement is answered once it has been played.
    "homeassistant": PushService(r"/api/services/", '{"message": "<text>"}', header=BEARER, seconds=120),
    "xiaozhi-go": PushService(
        r"/devices/inject-message",
        '{"message": "<text>", "skip_llm": true, "auto_listen": false}',
        "success true",
        header="X-API-Token: ",
        needs="device_id",
        path="/api/open/v1/devices/inject-message",
    ),
}
NUMBER_FIELDS = ("priority", "badge", "message_thread_id")  # Any other digits are an id, and stay text.


def field_value(name: str, text: str) -> Any:
    is_json = name in NUMBER_FIELDS or re.match(r"true$|false$|[\[{]", text)
    return json_or(text, text) if is_json else text


def cut_to_fit(text: str, room: int, most: int) -> str:
    """To so many bytes of a JSON string, and so many UTF-16 units, which is how Telegram counts."""
    count = min(fitting(text, room), len(text.encode("utf-16-le", "replace")[: 2 * most].decode("utf-16-le", "ignore")))
    return text if count >= len(text) else text[: max(0, count - 3)] + "…"


def push_request(contact: "Contact", title: str, text: str, key: str) -> Tuple[str, Table, Json]:
    """The URL, headers and body. It is signed, so make a new one for each try."""
    service, parts = PUSH_SERVICES[contact.type], urlsplit(contact.url)
    url = contact.url if parts.path.strip("/") else parts._replace(path=service.path).geturl()

    def request(text: str) -> Tuple[str, Json]:
        values = {"text": text, "title": clip(title, 32), "id": key, "secret": contact.secret}
        body = from_json(re.sub(r'"<(\w+)>"', lambda found: to_json(values[found.group(1)]), service.body))
        body = {name: value for name, value in body.items() if value != ""}
        body.update((name, value) for name, value in parse_qsl(parts.query) if name == service.needs)
        body.update((name, field_value(name, value)) for name, value in contact.field.items())
        return service.finish(url, body, contact.secret) if service.finish else url, body

    room = service.max_bytes - len(json_bytes(request(" ")[1]))
    url, body = request(cut_to_fit(text, room, service.max_characters))
    name, _, start = service.header.partition(": ")
    return url, {name: start + contact.secret} if name and contact.secret else {}, body


def check_push_answer(service: PushService, page: "Download") -> None:
    """Return if it has been taken."""
    reply, (field, _, wanted) = as_dict(json_or(page.body)), service.success.partition(" ")
    code = to_json(reply.get(field)).strip('"')
    reasons = (reply.get(key) for key in ("errmsg", "msg", "description", "errorDescription", "error", "message"))
    said = f"{field} {code}" if field in reply else f"HTTP {page.status}"
    said = diagnostic(f"{said} {next(filter(None, reasons), '')}".strip(), 150)
    words = Text(f"The answer was: {said}.", f"对方返回：{said}。")
    if page.status in (408, 425, 429) or page.status >= 500 or (code in service.later.split() and field in reply):
        seconds = str(as_dict(reply.get("parameters")).get("retry_after") or page.headers.get("Retry-After"))
        raise Later(words, min(int(seconds), HOUR) if re.fullmatch("[0-9]{1,9}", seconds) else 0)
    if page.status >= 300 or (field in reply and code != wanted):
        raise Rejected(words + Text(" Check its settings.", "请检查它的设置。"))
    if field not in reply if field else page.body.lstrip()[:1] == b"<":
        words = Text(
            "The answer was not that service's. Check url and type.", "返回的内容不像是这个服务的，请检查 url 和 type。"
        )
        raise Later(words, 0) if code in service.later.split() else Doubtful(words)


# ======================================================================================================================
# Config
# ======================================================================================================================
# Each section of bridge.ini is a dataclass below, and each key a field. bridge.ini.example explains them all.
#
# A Config is a value: reading one changes nothing. It fails closed, key by key. A good key counts whatever else is
# wrong. A faulty one takes its value from WHEN_FAULTY, or else its default, which grants nothing. Only a connection
# detail is taken from the config that was in force before, so that a typo drops no link.

Words = Tuple[str, ...]  # Written with commas.
Command = NewType("Command", Words)  # Written with spaces and quotes; never given to a shell.
NO_COMMAND = Command(())

GROUPS = ("files", "web", "weather", "system", "dev", "messages", "shell", "lan")
OPT_IN_GROUPS = ("shell", "lan")
ADMIN = "admin"  # The owner, at the panel or the command line.
HOOKS = ("on_message", "webhook")
PUSH = "push"  # The hook that every contact has.
EVERYONE = ("all", "everyone", "所有人", "大家", "全部")
MIN_MESSAGE_BYTES = 4 * KB  # Room for the tools that are always listed.
TRUTHS = {
    **dict.fromkeys("true yes on 1 是 开".split(), True),
    **dict.fromkeys("false no off 0 否 不 关".split(), False),
}
VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
PLACEHOLDER = re.compile(r"\{([A-Za-z_][\w-]*)\}")


def ranged(default: T, low: float, high: float) -> T:
    return dataclasses.field(default=default, metadata={"range": (low, high)})


def one_of(default: T, *choices: str) -> T:
    return dataclasses.field(default=default, metadata={"choices": choices})


def table() -> Table:
    """Written as `key.NAME = value`."""
    return dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Access:
    """What [bridge] sets for every caller, and an endpoint or agent may set for itself."""

    enable: Words = one_of((), *GROUPS)
    disable: Words = one_of((), *GROUPS)
    max_tools: int = ranged(50, 3, 1000)
    max_message_bytes: int = ranged(32 * KB, MIN_MESSAGE_BYTES, MAX_MESSAGE)
    max_result_bytes: int = ranged(8 * KB, KB, MAX_MESSAGE)
    call_deadline: float = ranged(25, 0.1, 3600)

    def allows(self, group: str) -> bool:
        return group not in self.disable and (group in self.enable or group not in OPT_IN_GROUPS)


@dataclasses.dataclass(frozen=True)
class Settings(Access):
    language: str = one_of("", "zh", "en")
    timezone: str = ""
    files_root: str = "workspace"
    city: str = ""
    ca_file: str = ""
    mailbox_size: int = ranged(500, 1, 100_000)
    mailbox_bytes: int = ranged(8 * MB, 4 * KB, 1024 * MB)
    max_calls: int = ranged(64, 1, 1024)
    result_seconds: float = ranged(900, 1, 86400)
    list_wait: float = ranged(5, 0, 60)
    connect_timeout: float = ranged(10, 0.1, 300)
    ping_interval: float = ranged(20, 0.05, 3600)
    ping_timeout: float = ranged(20, 0.05, 3600)
    retry_min: float = ranged(0.5, 0.01, 3600)
    retry_max: float = ranged(60, 0.01, 86400)
    retry_refused: float = ranged(300, 0.1, 86400)
    stable_after: float = ranged(5, 0, 3600)
    log_bytes: int = ranged(MB, 4 * KB, 1024 * MB)


@dataclasses.dataclass(frozen=True)
class PanelSettings:
    listen: str = "127.0.0.1:37246"
    token: str = ""
    allow: Words = ()
    hosts: Words = ()

    def address(self) -> Optional[Tuple[str, int]]:
        if self.listen.lower() in ("off", "no", "false"):
            return None
        parts = urlsplit("//" + (":" if self.listen.isdigit() else "") + self.listen)
        return parts.hostname or "127.0.0.1", 37246 if parts.port is None else parts.port


@dataclasses.dataclass(frozen=True)
class Services:
    searxng: str = ""
    bing: str = "https://cn.bing.com/search"
    so360: str = "https://www.so.com/s"
    duckduckgo: str = "https://html.duckduckgo.com/html/"
    geocoding: str = "https://geocoding-api.open-meteo.com/v1/search"
    forecast: str = "https://api.open-meteo.com/v1/forecast"


@dataclasses.dataclass(frozen=True)
class Person:
    """Anyone who has a mailbox."""

    section: str = ""
    name: str = ""
    user: str = ""
    aliases: Words = ()


@dataclasses.dataclass(frozen=True)
class Contact(Person):
    url: str = ""
    type: str = one_of("", *PUSH_SERVICES)
    secret: str = ""
    field: Table = table()
    follows: Words = ()


@dataclasses.dataclass(frozen=True)
class Member(Access, Person):
    """Anyone who calls tools."""

    tools: Words = ("*",)
    on_message: Command = NO_COMMAND
    webhook: str = ""
    env: Table = table()


@dataclasses.dataclass(frozen=True)
class Endpoint(Member):
    url: str = ""
    enabled: bool = True
    context_token: str = ""


@dataclasses.dataclass(frozen=True)
class Agent(Member):
    tools: Words = ()  # Beyond the message tools.
    token: str = ""
    worker: Command = NO_COMMAND
    accept_from: Words = ()
    cwd: str = "."
    timeout: float = ranged(1800, 0.1, 86400)


@dataclasses.dataclass(frozen=True)
class Program:
    """What [upstream] and [tool] have in common."""

    section: str = ""
    name: str = ""
    command: Command = NO_COMMAND
    cwd: str = "."
    env: Table = table()
    timeout: float = ranged(300, 0.1, 86400)
    enabled: bool = True


@dataclasses.dataclass(frozen=True)
class Server(Program):
    url: str = ""
    type: str = one_of("", "stdio", "http", "sse")
    header: Table = table()
    describe: Table = table()
    prefix: bool = True
    idle_stop: float = ranged(0, 0, 86400 * 30)
    start_timeout: float = ranged(120, 0.1, 3600)


@dataclasses.dataclass(frozen=True)
class Declared(Program):
    description: str = ""
    arg: Table = table()


SINGLE_SECTIONS: Dict[str, Any] = {"bridge": Settings, "panel": PanelSettings, "services": Services}
NAMED_SECTIONS: Dict[str, Any] = {
    "endpoint": Endpoint,
    "agent": Agent,
    "contact": Contact,
    "upstream": Server,
    "tool": Declared,
}
LISTS_OF_NAMES = ("accept_from", "follows", "aliases")  # A name may have spaces in it.
TOKEN_KEYS = ("token", "context_token")
SET_BY_VARIABLE = {
    ("bridge", "mailbox_size"): "MSG_MAX_PER_BOX",
    ("panel", "token"): "PANEL_TOKEN",
    ("panel", "allow"): "PANEL_ALLOW_CIDRS",
}


# What a faulty key stands for, where its default would allow more than the owner may have meant.
WHEN_FAULTY: Json = {
    "enable": (),
    "tools": ("-*",),
    "enabled": False,
    "files_root": "",
    "mailbox_size": 100_000,  # So that no mail is dropped.
    "mailbox_bytes": 1024 * MB,
    **dict.fromkeys(Services.__annotations__, ""),
}
CONNECTION_KEYS = ("url", "user", "command", "cwd", "env", "header", "type", "listen", "ca_file", "timezone")
NOT_UTF8 = "\udfff"  # Stands for each byte that could not be decoded.


class ConfigFault(Fault):
    """What is wrong at one place in the files."""

    def __init__(self, place: Text, reason: Text, cause: Cause = Cause.OTHER, key: str = "") -> None:
        super().__init__(place + reason, cause=cause)
        self.reason = reason
        self.key = key


def place_in(file: str, line: int, section: str = "") -> Text:
    section = f" [{section}]" if section else ""
    if not line:
        return Text(f"{file}{section}: ", f"{file}{section}：")
    return Text(f"{file} line {line}{section}: ", f"{file} 第 {line} 行{section}：")


def read_text(name: str, file: BinaryIO) -> str:
    data = file.read(MAX_CONFIG + 1)
    if len(data) > MAX_CONFIG:
        raise Fault(f"{name} is larger than {human_size(MAX_CONFIG)}.", f"{name} 超过了 {human_size(MAX_CONFIG)}。")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    return data.decode(encoding, "replace").replace("\ufffd", NOT_UTF8)


def encoding_faults(name: str, text: str) -> List[ConfigFault]:
    if NOT_UTF8 not in text:
        return []
    place = place_in(name, len(split_lines(text.partition(NOT_UTF8)[0])))
    return [ConfigFault(place, Text("not UTF-8. Save the file as UTF-8.", "不是 UTF-8，请另存为 UTF-8。"))]


def read_config_file(home: str, name: str) -> str:
    try:
        with open(os.path.join(home, name), "rb") as file:
            return read_text(name, file)
    except FileNotFoundError:
        return ""


def split_lines(text: str) -> List[str]:
    return re.split(r"\r\n|\r|\n", text)


def split_command(text: str) -> List[str]:
    """Words as a shell would split them, except that a backslash is an ordinary character."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    lexer.whitespace += "\u00a0\u3000"
    try:
        words = list(lexer)
    except ValueError:
        raise Fault("a quote is not closed.", "引号没有闭合。") from None
    if len(words) == 1 and re.match(r"[\w.-]+ ", words[0]):  # The whole command was put in quotes.
        return split_command(words[0])
    return words


def split_words(text: str, separators: str = r"[,，、\s]") -> Words:
    text = re.sub(r"(?<![^\s,，、])[-－–—]\s*", "-", text)  # A removal, however its minus was typed.
    return tuple(unquoted(word) for word in re.split(separators, text) if word.strip())


def parse_dotenv(text: str) -> Tuple[Table, List[ConfigFault]]:
    values, faults = {}, encoding_faults(".env", text)
    for number, line in enumerate(split_lines(text), 1):
        line = line.strip()
        if not line or line.startswith("#"):
            continue
        line = re.sub(r"^(?i:export|set)\s+(?=[^\s=])", "", line)
        name, equals, value = map(str.strip, line.partition("="))
        quoted = re.fullmatch(r"""("[^"]*"|'[^']*'|“[^”]*”)\s*(?:#.*)?""", value)
        if not equals or not name.isidentifier():
            faults.append(ConfigFault(place_in(".env", number), Text("expected NAME=value.", "应写成 名称=值。")))
        elif not quoted and value[:1] in QUOTES:
            faults.append(ConfigFault(place_in(".env", number), Text("a quote is not closed.", "引号没有闭合。")))
        elif NOT_UTF8 not in (quoted.group(1) if quoted else re.split(r"\s#", value)[0]):
            values[name.upper()] = quoted.group(1)[1:-1] if quoted else re.split(r"\s#", value)[0].rstrip()
    return values, faults


class Ini:
    """bridge.ini as lines. configparser reads the values; this knows where they stand, for messages and for edits."""

    HEADER = re.compile(r"\[\s*([^\s\]]+)(\s[^\]]*|)\]\s*(?:[#;].*)?$")
    # One that was commented out while its keys were not, and that no other has taken the place of.
    LOST_HEADER = re.compile(r"(?!\[\w+ ).*\n[#;]+ *\[(endpoint|agent|contact|upstream|tool) .*\]\n\w")
    DELIMITERS = ("=", ":", "＝", "：")
    EXPECTED = Text("expected [section] or key = value.", "应写成 [段名]（英文方括号）或 键 = 值。")
    NOT_FOR_JSON = Text(" JSON goes into the panel, or to `import`.", "JSON 请粘贴到面板的“服务”页，或用 import。")

    def __init__(self, text: str) -> None:
        self._newline = "\r\n" if "\r\n" in text or (WINDOWS and not text) else "\n"
        self.lines = split_lines(text)
        if not self.lines[-1]:
            self.lines.pop()
        self._parse()

    def text(self) -> str:
        return "".join(line + self._newline for line in self.lines)

    @staticmethod
    def _key(written: str) -> str:
        field, dot, name = written.strip().partition(".")
        return re.sub(r"[-\s]", "_", field.lower()) + dot + name

    def _parse(self) -> None:
        self.places: Dict[str, Dict[str, int]] = {}  # Line numbers by section and key; the header's key is "".
        self.faults = encoding_faults("bridge.ini", self.text())  # Lines that cannot be read.
        # The keys and values of those lines, at best.
        self.spoiled: Dict[str, List[Tuple[str, str]]] = collections.defaultdict(list)
        self._headers: Dict[int, str] = {}  # A section may have several, as when a snippet is pasted at the end.
        self._lacks_header = False  # The lines at hand are another section's, whose header has been lost.
        section, tidy = "", []
        lines = ["", *map(str.strip, self.lines)]  # Indentation means nothing: no value spans lines.
        for number, line in enumerate(lines[1:], 1):
            is_lost = self.LOST_HEADER.match("\n".join(lines[number - 1 : number + 2]))
            if is_lost or re.match(r"[\[【]|[^#;=:＝：]*[\]】]$", line):
                self._lacks_header = False
                section = self._headers[number] = self._read_header(number, line)
                self.places.setdefault(section, {"": number})
                tidy.append(f"[{section}]")
            elif line and line[0] not in "#;" and self._is_setting(section, number, line):
                tidy.append(line)
        parser = configparser.RawConfigParser(delimiters=self.DELIMITERS, default_section="\n", strict=False)
        parser.optionxform = self._key  # type: ignore[method-assign,assignment]
        parser.read_file(tidy)
        self.sections = {section: dict(parser.items(section)) for section in parser.sections()}

    def _read_header(self, number: int, line: str) -> str:
        header = self.HEADER.match(line)
        if header:
            return " ".join([header.group(1).lower(), *unquoted(header.group(2)).split()])
        self._report(number, self.EXPECTED)
        return "?" + " ".join(re.sub(r"[\[\]【】]", " ", line).split())  # An unknown section, like a misspelt one.

    def _is_setting(self, section: str, number: int, line: str) -> bool:
        written, *value = re.split("|".join(self.DELIMITERS), line, maxsplit=1)
        key = self._key(written)
        if line[0] == "{":
            self._report(number, self.EXPECTED + self.NOT_FOR_JSON)
        elif not (key and value):
            self._report(number, self.EXPECTED)
            key, *value = line.lower().split(maxsplit=1)
        elif not section:
            self._report(number, Text("a [section] line must come first.", "前面缺少 [段名]。"))
        elif self.places[section].setdefault(key, number) != number:
            name, first = one_line(key, 24), self.places[section][key]
            self._report(
                number, Text(f"{name} repeats line {first}. Delete one.", f"{name} 与第 {first} 行重复，请删掉一行。")
            )
            self._lacks_header |= key in ("url", "command", "token", "worker")
        elif NOT_UTF8 not in line and not self._lacks_header:
            return True
        self.spoiled[section].append((key, "".join(value)))
        return False

    def _report(self, number: int, reason: Text) -> None:
        self.faults.append(ConfigFault(place_in("bridge.ini", number), reason))

    def find(self, kind: str, name: str) -> Optional[str]:
        return next((s for s in self.sections if s.split()[0] == kind and fold(s[len(kind) :]) == fold(name)), None)

    def update(self, section: str, values: Mapping[str, Optional[str]]) -> None:
        """Set keys of a section, which is added if need be. None removes a key."""
        if section not in self.places:
            self.lines += ["", f"[{section}]"] if self.lines and self.lines[-1].strip() else [f"[{section}]"]
        places = self.places.get(section, {"": len(self.lines)})
        lines: List[Optional[str]] = list(self.lines)
        added = []
        for key, value in values.items():
            line = None if value is None else f"{key} = {value}".rstrip()
            if line and (len(split_lines(line)) > 1 or not re.fullmatch(r"\w[^\s=:＝：]*", key)):
                raise Fault(f"{key!r} cannot be written on one line.", f"{key!r} 无法写成一行。")
            if key in places:
                lines[places[key] - 1] = line
            else:
                added.append(line)
        end = max(places.values())
        self.lines = [line for line in lines[:end] + added + lines[end:] if line is not None]
        self._parse()

    def rename(self, section: str, new: str) -> None:
        for number, name in self._headers.items():
            if name == section:
                self.lines[number - 1] = f"[{new}]" + self.lines[number - 1].partition("]")[2]
        self._parse()

    def remove(self, section: str) -> None:
        """Take out a section's header and keys. Comments stay: they are the user's."""
        numbers = {*self.places[section].values(), *(n for n, name in self._headers.items() if name == section)}
        if min(numbers) > 1 and not self.lines[min(numbers) - 2].strip():
            numbers.add(min(numbers) - 1)
        self.lines = [line for number, line in enumerate(self.lines, 1) if number not in numbers]
        self._parse()


def check_name(name: str) -> str:
    name = " ".join(unquoted(name).split())
    if not 0 < len(name) <= MAX_NAME or not name.isprintable() or re.search(r"""[\[\],，"“”]|\$\{|://|^'""", name):
        raise Fault(
            f"A name needs 1 to {MAX_NAME} characters, and no brackets, commas, quotes or URL.",
            f"名称需要 1 到 {MAX_NAME} 个字符，不能含方括号、逗号、引号或网址。",
        )
    return name


def check_user(name: str) -> str:
    name = check_name(name)
    if fold(name) in (ADMIN, *EVERYONE):
        raise Fault(f"The name {name} is reserved. Choose another.", f"{name} 是保留名称，请换一个。")
    return name


def check_url(url: str, *schemes: str) -> SplitResult:
    """Split a URL that has one of `schemes` and a host. The message never repeats it, as it may hold a secret."""
    try:
        parts = urlsplit(url)
        if parts.scheme in schemes and parts.hostname and parts.port != 0 and url.isprintable():
            parts.hostname.encode("ascii" if parts.hostname.isascii() else "idna")
            return parts
    except ValueError:
        pass
    starts = [scheme + "://" for scheme in schemes]
    raise Fault(
        f"The URL must start with {' or '.join(starts)} and name a host.",
        f"网址必须以 {' 或 '.join(starts)} 开头，并包含主机名。",
    )


def check_endpoint_url(url: str) -> str:
    """The URL without the quotes and spaces of pasting. Its token is never touched."""
    url = url.strip("\"'“”‘’<>` \t\r\n\u00a0\u3000\u200b")
    if re.search(r"/health/?\?key=", url):
        raise Fault(
            "This is the relay's health-check URL. Copy the agent's MCP endpoint, which has /mcp/?token=.",
            "这是健康检查地址。请复制智能体的 MCP 接入点地址（含 /mcp/?token=）。",
        )
    path = check_url(url, "wss", "ws").path
    if path.rstrip("/").endswith("/call"):
        raise Fault(
            "This is the caller's URL (/call/). The bridge needs the one with /mcp/.",
            "这是调用方地址（/call/），桥接需要含 /mcp/ 的那个。",
        )
    if path.endswith("/mcp_endpoint/mcp"):
        raise Fault(
            "The relay needs a slash before ?token=, as in /mcp/?token=.", "?token= 前面缺少斜杠：/mcp/?token=。"
        )
    if not url.partition("?")[2].isascii() and not url.endswith("…") and " " not in url:
        raise Fault("That is not a real token. Copy your own URL.", "这不是真正的令牌，请复制你自己的接入点地址。")
    if url.endswith(("...", "…")):
        raise Fault("The URL is cut short. Copy all of it.", "地址不完整，请完整复制。")
    if " " in url:
        raise Fault(
            "The URL has a space in it. Copy it again, and put comments on lines of their own.",
            "地址中有空格。请重新复制；注释要单独写一行。",
        )
    return url


def is_plain_header(name: str, value: str) -> bool:
    return bool(re.fullmatch(r"[\w-]+", name, re.A)) and value.isascii() and value.isprintable()


def url_origin(url: SplitResult) -> Tuple[str, str, int]:
    return url.scheme, url.hostname or "", url.port or (443 if url.scheme in ("https", "wss") else 80)


def url_identity(url: str) -> Tuple[str, str]:
    """Equal for two URLs that would fight over one connection."""
    parts = urlsplit(url)
    return str(url_origin(parts)[1:]), dict(parse_qsl(parts.query)).get("token") or f"{parts.path}?{parts.query}"


def url_for_display(url: str) -> str:
    """Scheme and host alone, since a path can be a secret too."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/…"


def token_times(url: str) -> Tuple[Optional[float], Optional[float]]:
    """When the URL's token was issued and when it expires, if it is a JWT that says."""
    claims: Json = {}
    with contextlib.suppress(ValueError, IndexError):
        claims = as_dict(from_json(base64.urlsafe_b64decode(url_identity(url)[1].split(".")[1] + "==")))
    issued, expires = (
        value if isinstance(value, (int, float)) and 0 < value < 2**34 else None
        for value in (claims.get("iat"), claims.get("exp"))
    )
    return issued, expires


COMMON_VARIABLE = re.compile(
    r"PATH|HOME|USER(NAME|PROFILE)?|(LOCAL)?APPDATA|TE?MP|TMPDIR|LANG|DISPLAY"
    r"|SYSTEM(ROOT|DRIVE)|PROGRAM(FILES|DATA)|XDG_\w+_(HOME|DIRS?)"
)
ENDPOINT_VARIABLE = re.compile(r"(?:MCP_ENDPOINT|XIAOZHI_URL)(?:_(\d+))?")


class User(NamedTuple):
    """Anyone who has a mailbox."""

    id: str  # Of the mailbox, which outlasts renaming. The post office gives it.
    name: str
    section: str = ""  # In bridge.ini. The owner has none, nor has an agent that has named itself.
    label: str = ""
    hooks: Words = ()
    address: str = ""  # A digest of an endpoint's token, by which it is known when both its names have changed.
    keys: str = ""  # One of any other section's settings, for the same.
    aliases: Words = ()
    follows: Words = ()

    @property
    def kind(self) -> str:
        return self.section.partition(" ")[0] or (ADMIN if self.id == ADMIN else "agent")

    def is_called(self, name: str) -> bool:
        """People say "the study", which is the endpoint's name, as often as its user's."""
        names = (self.name, self.section.partition(" ")[2] or self.name, *self.aliases)
        return simplified(fold(name)) in (simplified(fold(each)) for each in names)


class Variables(NamedTuple):
    environment: Table
    dotenv: Table

    def get(self, name: str) -> str:
        return self.environment.get(name) or self.dotenv.get(name.upper(), "")


@dataclasses.dataclass(frozen=True, eq=False)
class Config:
    """Everything that bridge.ini, .env and the environment said at one moment."""

    home: str
    variables: Variables
    sections: Dict[str, Any]  # Those in force.
    faults: List[ConfigFault]
    secrets: Secrets
    named_variables: FrozenSet[str]
    roster: Dict[str, User]  # By section. One that is out of force may still have a mailbox.
    # The endpoints that variables stand for. None if the file has its own, and variables do not count.
    implied: Optional[Dict[str, Table]]
    written_urls: FrozenSet[str]  # Those that have had a section since we started. No variable brings one back.

    @property
    def data(self) -> str:
        return os.path.join(self.home, "data")

    @property
    def bridge(self) -> Settings:
        return cast(Settings, self.sections["bridge"])

    @property
    def panel(self) -> PanelSettings:
        return cast(PanelSettings, self.sections["panel"])

    @property
    def services(self) -> Services:
        return cast(Services, self.sections["services"])

    def all(self, kind: Type[T]) -> List[T]:
        return [section for section in self.sections.values() if isinstance(section, kind)]

    def path(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.home, os.path.expanduser(path)))

    def member(self, user: str, tools: Words = ()) -> Member:
        """The endpoint or agent that has this user; else the owner, or an agent that has no section."""
        for member in self.all(Member):
            if fold(user) == fold(member.user):
                return dataclasses.replace(member, tools=member.tools + tools)
        if fold(user) == ADMIN:
            return Member(section=ADMIN, name=ADMIN, user=ADMIN, **inherited(self.bridge))
        return Agent(section="agent " + user, name=user, user=user, tools=tools, **inherited(self.bridge))

    def child_env(self, given: Optional[Table] = None) -> Table:
        """Our environment without anything that may be a secret, plus what this child is given."""
        env = {name: value for name, value in self.variables.environment.items() if not self._is_private(name, value)}
        return {**env, **{name.upper() if WINDOWS else name: value for name, value in (given or {}).items()}}

    def _is_private(self, name: str, value: str) -> bool:
        if COMMON_VARIABLE.fullmatch(name):
            return False
        is_ours = name in self.named_variables or ENDPOINT_VARIABLE.fullmatch(name) or MALLOC_TUNING.get(name) == value
        holds_secret = re.search(r"://[^/\s]*@", value) or self.secrets.hide(value) != value
        return bool(is_ours or holds_secret or SECRET_NAME.search(name))


def inherited(settings: Settings) -> Json:
    return {key: getattr(settings, key) for key in Access.__annotations__}


def keys_of(shape: Any) -> "Dict[str, dataclasses.Field[Any]]":
    return {field.name: field for field in dataclasses.fields(shape) if field.name not in ("section", "name")}


def shape_of(section: str) -> Any:
    kind, _, name = section.partition(" ")
    return (NAMED_SECTIONS if name else SINGLE_SECTIONS).get(kind)


def read_config(home: str, earlier: Optional[Config] = None, ini: Optional[Ini] = None) -> Config:
    """With no earlier config to fall back on, a line that cannot be read is the end of it."""
    ini = ini or Ini(read_config_file(home, "bridge.ini"))
    if ini.faults and not earlier:
        raise ini.faults[0]
    try:
        dotenv = read_config_file(home, ".env")
    except (PermissionError, IsADirectoryError, Fault) as error:  # These last, and must not keep a permission alive.
        if not earlier:
            raise
        dotenv = ""
        ini.faults.append(ConfigFault(place_in(".env", 0), as_fault(error).text))
    return ConfigReader(ini, dotenv, dict(os.environ), earlier).read(home)


def load_config(home: str) -> Config:
    return adopt(read_config(home))


def adopt(config: Config) -> Config:
    """Have this process speak, hide and log as a config says."""
    Text.language = config.bridge.language or system_language()
    Family.zone = parse_zone(config.bridge.timezone) if config.bridge.timezone else default_zone(Text.language)
    SECRETS.learn(config.secrets)
    log.max_bytes = config.bridge.log_bytes
    return config


# The ways in which people write a choice.
SPELLINGS = {
    "http": "streamable[-_]?http",
    "zh": "zh[-_].*|中文",
    "en": "en[-_].*",
    "wecom": "企业微信",
    "dingtalk": "钉钉",
    "feishu": "飞书|lark",
    "serverchan": "server酱",
    "homeassistant": "home[-_ ]assistant",
}


def read_value(field: "dataclasses.Field[Any]", text: str) -> Any:
    if field.type is bool:
        if text.lower() not in configparser.RawConfigParser.BOOLEAN_STATES:
            raise Fault("must be yes or no.", "只能是 yes 或 no。")
        return configparser.RawConfigParser.BOOLEAN_STATES[text.lower()]
    if field.type in (int, float):
        low, high = field.metadata["range"]
        with contextlib.suppress(ValueError):
            if low <= float(text) <= high and (field.type is float or float(text).is_integer()):
                return cast(Any, field.type)(float(text))
        raise Fault(f"must be a number from {low} to {high}.", f"必须是 {low} 到 {high} 之间的数字。")
    if field.type == Words and re.search(r"(^|\s)[#;]", text):  # Each word of a comment would count.
        raise Fault("cannot hold # or ;.", "不能含有 # 或 ;。")
    if field.name in LISTS_OF_NAMES:
        return split_words(text, "[,，、]")
    words, choices = split_words(text) if field.type == Words else (text,), field.metadata.get("choices")
    if choices:
        words = tuple(map(str.lower, words))
        for meant, spelling in SPELLINGS.items():
            words = tuple(meant if re.fullmatch(spelling, word) else word for word in words)
        if not set(words) <= set(choices):
            raise Fault(f"must be among: {', '.join(choices)}.", f"只能是：{'、'.join(choices)}。")
    return words if field.type == Words else words[0]


def check_value(shape: Any, key: str, value: Any) -> Any:
    if key == "user":
        return check_user(value)
    if key == "aliases":
        return tuple(map(check_user, value))
    if key == "timezone":
        parse_zone(value)
    if shape is Endpoint and key == "url":
        return check_endpoint_url(value)
    if shape is Services and value.lower() == "off":
        return ""
    if shape is Services or key in ("url", "webhook"):
        check_url(value, "http", "https")
    try:
        if key == "listen":
            PanelSettings(value).address()
        elif key == "allow":
            return tuple(str(ipaddress.ip_network(network, strict=False)) for network in value)
    except ValueError:
        example = "127.0.0.1:37246" if key == "listen" else "192.168.1.0/24"
        raise Fault(f"write it like {example}.", f"请写成 {example} 这样的形式。") from None
    return value


def flaws_of(built: Any) -> Iterator[Tuple[str, Text]]:
    """What is wrong with a section whose keys are each good, and the key to blame."""
    if isinstance(built, (Endpoint, Contact)) and not built.url:
        yield "url", Text("url is missing.", "缺少 url。")
    elif isinstance(built, Contact):
        yield from flaws_of_contact(built)
    if isinstance(built, Server):
        if bool(built.command) == bool(built.url) or (built.url and built.type == "stdio"):
            yield "", Text("needs either command or url.", "command 和 url 必须二选一。")
        for key in (f"header.{name}" for name, value in built.header.items() if not is_plain_header(name, value)):
            en, zh = "must be plain ASCII. It may have an invisible character.", "只能含 ASCII 字符。"
            yield key, Text(f"{key} {en}", f"{key} {zh}请检查是否还是示例文字，或有看不见的字符。")
    if isinstance(built, Declared):
        if not built.command or set(PLACEHOLDER.findall(built.command[0])) & set(built.arg):
            yield "command", Text("command must start with a fixed program.", "command 必须以固定的程序开头。")
        for name in built.arg:
            if name not in PLACEHOLDER.findall(" ".join(built.command)):
                yield "arg." + name, Text(f"command has no {{{name}}}.", f"command 里没有 {{{name}}}。")
        for word in built.command:
            if PLACEHOLDER.fullmatch(word) and word[1:-1] not in built.arg:
                yield "command", Text(f"{word} needs arg.{word[1:-1]}.", f"{word} 缺少 arg.{word[1:-1]}。")


def flaws_of_contact(contact: Contact) -> Iterator[Tuple[str, Text]]:
    if not contact.type:
        types = ", ".join(PUSH_SERVICES)
        yield "type", Text(f"the url does not show its type. Set type to one of: {types}.", f"请写上 type：{types}。")
        return
    service = PUSH_SERVICES[contact.type]
    takes_secret = service.header or "<secret>" in service.body or service.finish
    if contact.secret and not takes_secret:
        yield (
            "secret",
            Text(f"{contact.type} takes no secret: its key is in the url.", "它不用 secret，密钥写在 url 里。"),
        )
    elif not is_plain_header("secret", contact.secret):
        yield "secret", Text("secret must be plain ASCII.", "secret 只能含 ASCII 字符，请检查是否还是示例文字。")
    elif service.needs and service.needs not in push_request(contact, "", "", "")[2]:
        key = "secret" if "<secret>" in service.body else "field." + service.needs
        yield key, Text(f"{key} is missing.", f"缺少 {key}。")


def claims_of(built: Any) -> Set[Tuple[str, Any]]:
    """What no two sections may share, by key."""
    claims = {
        "name": getattr(built, "name", "") and (type(built), fold(built.name)),
        "user": fold(getattr(built, "user", "")),
        "url": isinstance(built, Endpoint) and built.url and url_identity(built.url),
        **{key: getattr(built, key, "") for key in TOKEN_KEYS},
    }
    return {(key, claim) for key, claim in claims.items() if claim}


def groups_meant(texts: Iterable[str]) -> Words:
    """The groups that a faulty `disable` may name. If there is no telling, that is all of them."""
    words = [word for text in texts for word in split_words(re.split("[#;]", text.lower())[0])]
    groups = tuple(closest(word, GROUPS) for word in words)
    return groups if all(groups) else GROUPS


class ConfigReader:
    """Makes one Config: sorts each line under the section that it was meant for, and then builds the sections."""

    def __init__(self, ini: Ini, dotenv: str, environment: Table, earlier: Optional[Config]) -> None:
        values, faults = parse_dotenv(dotenv)
        self._ini = ini
        self._variables = Variables(environment, values)
        self._earlier = earlier.sections if earlier else {}
        self._written_urls = earlier.written_urls if earlier else frozenset()
        self._faults = [*faults, *ini.faults]
        self._secrets = Secrets()
        self._named_variables: Set[str] = set()
        self._written: Dict[str, Table] = {kind: {} for kind in SINGLE_SECTIONS}
        # By section and key, what stands on each line that is faulty. The key is "" if the line means nothing.
        self._faulty: Dict[str, Dict[str, List[str]]] = collections.defaultdict(lambda: collections.defaultdict(list))

    def read(self, home: str) -> Config:
        for name, value in self._variables.dotenv.items():
            self._secrets.add_setting(name, value, is_private=True)
        for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            self._secrets.add_setting("", "http://" + self._variables.get(name).rpartition("://")[2])
        for header in {"": {}, **self._ini.sections}:
            self._sort_lines(header)
        implied = self._add_implied()
        drafts: Json = {}
        for section in self._written:
            drafts[section] = self._build(section, drafts.get("bridge"))
        sections = self._settle_claims({section: built for section, built in drafts.items() if self._may_stand(built)})
        roster = {}
        for section, member in drafts.items():
            faulty = self._faulty[section].keys()
            is_waiting = faulty & {"url", "type", "secret", "field"} and not faulty & {"", "user"}
            if isinstance(member, Person) and (section in sections or is_waiting):
                roster[section] = self._user_of(sections.get(section, member))
        names = (getattr(built, key, "") for built in drafts.values() for key in ("name", "user"))
        self._secrets.names = frozenset(name for name in names if name and not RANDOM_LOOKING.search(name))
        self._faults.sort(key=lambda fault: [int(line) for line in re.findall(r"^\S+ line (\d+)", fault.text.en)])
        named = frozenset(self._named_variables)
        urls = self._written_urls | {getattr(built, "url", "") for built in sections.values() if implied is None}
        return Config(home, self._variables, sections, self._faults, self._secrets, named, roster, implied, urls)

    def _user_of(self, member: Person) -> User:
        written = self._written[member.section]
        hooks = (PUSH,) if isinstance(member, Contact) else tuple(kind for kind in HOOKS if written.get(kind))
        follows = getattr(member, "follows", ())
        user = User("", member.user, member.section, hooks=hooks, aliases=member.aliases, follows=follows)
        if isinstance(member, Endpoint):
            return user._replace(address=member.url and digest(str(url_identity(member.url)), 12))
        return user._replace(address=member.section, keys=digest(str(sorted(written.items())), 12) if written else "")

    def _report(self, section: str, key: str, reason: Text, cause: Cause = Cause.OTHER) -> None:
        lines = self._ini.places.get(section, {})
        place = place_in("bridge.ini" if lines else ".env", lines.get(key) or lines.get("", 0), one_line(section, 70))
        if key not in lines and (section, key) in SET_BY_VARIABLE:
            place = place_in(SET_BY_VARIABLE[section, key], 0)
        self._faults.append(ConfigFault(place, reason, cause, key))

    def _sort_lines(self, header: str) -> None:
        written, spoiled = self._ini.sections.get(header, {}), self._ini.spoiled.get(header, [])
        section = header if shape_of(header) and NOT_UTF8 not in header else self._section_meant(header, written)
        if section:
            self._written.setdefault(section, {})
        if section != header:  # Under a doubtful header, only what takes something away is believed.
            believed = ("disable", "enabled", "tools" if shape_of(section) is Endpoint else "")
            spoiled = [
                ("", ""),
                *spoiled,
                *(line for line in written.items() if line[0] not in believed or not section),
            ]
            written = {key: text for key, text in written.items() if section and key in believed}
        for key, text in written.items():
            if key.partition(".")[0] not in keys_of(shape_of(section)):
                self._report(
                    header, key, Text(f"{clip(key, 24)}: ", f"{clip(key, 24)}：") + self._stray(section, key, text)
                )
            elif key in self._written[section]:
                self._faulty[section][key].append(text)
            else:
                self._written[section][key] = text
        for key, text in spoiled:
            self._stray(section, key, text)

    def _section_meant(self, header: str, written: Table) -> str:
        """The section that an unknown header is a slip for, if any is near."""
        kind, _, name = header.lstrip("?").lower().partition(" ")
        kind, name = closest(kind, [*SINGLE_SECTIONS, *NAMED_SECTIONS]), header.partition(" ")[2]
        if header and header[0] != "?" and NOT_UTF8 not in header:  # Those have been reported.
            choices = [*SINGLE_SECTIONS, *(f"{known} {name or 'NAME'}" for known in NAMED_SECTIONS)]
            self._report(header, "", Text("unknown section.", "未知的段。") + did_you_mean(header, choices))
        url = VARIABLE.sub(lambda match: self._variables.get(match.group(1)), unquoted(written.get("url", "")))
        for section, built in self._earlier.items():
            if isinstance(built, Endpoint) and built.url == url:
                return section
        return f"{kind} {name or '?'}" if kind in NAMED_SECTIONS else kind

    def _stray(self, section: str, key: str, text: str) -> Text:
        """Count a line that cannot be taken as it stands against the key that it was meant for. Gives the advice."""
        known, (name, _, item) = keys_of(shape_of(section)) if section else {}, key.partition(".")
        if name.endswith("_proxy"):
            return Text("this belongs in .env.", "这一行应写在 .env 里。")
        if (section, name) == ("bridge", "tools"):
            for endpoint in (header for header in self._ini.sections if shape_of(header) is Endpoint):
                if "tools" not in self._ini.sections[endpoint]:
                    self._faulty[endpoint]["tools"].append(text)
            return Text("this belongs under an [endpoint]. Move it there.", "这一行应写在 [endpoint] 下面。")
        # A line that was added at the end of the file has landed in whichever section was last.
        is_switch = text.lower() in configparser.RawConfigParser.BOOLEAN_STATES
        if name in keys_of(Settings) and name not in known and not is_switch:
            if name in ("disable", "files_root"):
                self._faulty["bridge"][name].append(text)
            return Text("this belongs under [bridge]. Move it there.", "这一行应写在 [bridge] 下面。")
        means_off = name == "disable" and TRUTHS.get(text.lower())
        self._faulty[section]["enabled" if means_off else closest(name, known)].append(text)
        choices = [f"{f.name}.{item or 'NAME'}" if f.type == Table else f.name for f in known.values()]
        return Text("unknown key.", "没有这个设置项。") + did_you_mean(key, choices)

    def _add_implied(self) -> Optional[Dict[str, Table]]:
        """Add all that variables stand for, and give the endpoints among it."""
        for (section, key), name in SET_BY_VARIABLE.items():
            if self._variables.get(name) and not self._written[section].get(key):
                self._written[section][key] = f"${{{name}}}"
        home_assistant = self._variables.dotenv.get("HA_MCP_URL", "REPLACE_WITH")  # As in xiaozhi-mini's example.
        is_spoken_for = "HA_MCP_URL" in self._ini.text() or "upstreamha" in map(fold, self._written)
        if home_assistant and "REPLACE_WITH" not in home_assistant and not is_spoken_for:
            self._written["upstream ha"] = {"url": "${HA_MCP_URL}"}
        if Endpoint in map(shape_of, self._written):
            return None
        mentioned = VARIABLE.findall(" ".join(keys.get("url", "") for keys in self._ini.sections.values()))
        endpoints, seen = {}, {"", *self._written_urls, *map(self._variables.get, mentioned)}
        for name in sorted({*self._variables.environment, *self._variables.dotenv}):
            match = ENDPOINT_VARIABLE.fullmatch(name)
            if match and self._variables.get(name) not in seen:
                seen.add(self._variables.get(name))
                section = "endpoint xiaozhi" + (f"-{match.group(1)}" if match.group(1) else "")
                endpoints[section + "-b" if section in endpoints else section] = {"url": f"${{{name}}}"}
        self._written.update(endpoints)
        return endpoints

    def _build(self, section: str, settings: Optional[Settings]) -> Any:
        shape, name, faulty = shape_of(section), section.partition(" ")[2], self._faulty[section]
        values: Json = {"section": section, "name": name} if name else {}
        if settings and issubclass(shape, Member):
            values.update(inherited(settings))
        if issubclass(shape, Person):
            values["user"] = name
        for key, text in self._written[section].items():
            try:
                self._read_key(shape, key, text, values)
            except Fault as fault:
                reason = Text(f"{clip(key, 24)}: ", f"{clip(key, 24)}：") + fault.text
                if re.search(r"\s[#;]", text):
                    reason += Text(" A comment needs a line of its own.", "注释要单独写一行。")
                self._report(section, key, reason, fault.cause)
                faulty[key.partition(".")[0]].append(text)
        if shape is Contact and "type" not in values:
            types = (name for name, service in PUSH_SERVICES.items() if re.search(service.where, values.get("url", "")))
            values["type"] = next(types, "")
        for key, reason in itertools.islice(flaws_of(shape(**values)), 0 if faulty else 1):
            self._report(section, key, reason)
            for blamed in [key.partition(".")[0]] if key else ["command", "url", "type"]:
                faulty[blamed].append("")
        for key, means_off in (("enable", False), ("disable", True)):  # As in: enable = no
            if means_off in (TRUTHS.get(text.lower()) for text in faulty.get(key, ())):
                faulty["enabled"].append("")
        for key, texts in faulty.items():
            if key in keys_of(shape):
                self._fall_back(section, key, texts, values)
        if shape is Agent and faulty:
            values["worker"] = NO_COMMAND  # It must not work in the wrong folder, or with the wrong key.
        if shape is Contact and faulty.keys() & {"secret", "field"}:
            values["url"] = ""  # Its mail waits, and is not refused for good or sent to the wrong place.
        return shape(**values)

    def _fall_back(self, section: str, key: str, texts: List[str], values: Json) -> None:
        if key == "disable":
            values[key] = (*values.get(key, ()), *groups_meant(texts))
        elif key in WHEN_FAULTY:
            values[key] = WHEN_FAULTY[key]
        elif key in CONNECTION_KEYS and section in self._earlier:
            values[key] = getattr(self._earlier[section], key)
        elif key != "user":
            values.pop(key, None)

    def _may_stand(self, built: Any) -> bool:
        """Whether a section is in force. A program is not started from a faulty one, but a running server runs on."""
        section = getattr(built, "section", "")
        faulty, is_new = self._faulty[section], section not in self._earlier
        try:
            if section:
                check_name(built.name)
            if isinstance(built, Person):
                check_user(built.user)
        except Fault as fault:
            if not faulty:
                self._report(section, "", fault.text)
            faulty[""].append("")
            return False
        if faulty and (isinstance(built, Declared) or (is_new and (isinstance(built, Server) or "user" in faulty))):
            return not section
        return not any(flaws_of(built))

    def _settle_claims(self, drafts: Json) -> Json:
        """Of two sections that want one name, URL or token, the one that had it keeps it; or else the first."""
        holders = {}
        for section, built in drafts.items():
            holders.update(dict.fromkeys(claims_of(built) & claims_of(self._earlier.get(section)), section))
        sections = {}
        for section, built in drafts.items():
            for key, claim in sorted(claims_of(built), key=operator.itemgetter(0)):
                other = holders.get((key, claim), section)
                if other != section:
                    reason = Text(f"[{other}] already has this {key}.", f"[{other}] 已经用了这个 {key}。")
                    self._report(section, key, reason, Cause.EXISTS)
                    before = self._earlier.get(section) if key in CONNECTION_KEYS else None
                    if before or key in TOKEN_KEYS:
                        built = dataclasses.replace(built, **{key: getattr(before, key, "")})
            if all(holders.get(claim, section) == section for claim in claims_of(built)):
                holders.update(dict.fromkeys(claims_of(built), section))
                sections[section] = built
        tokens = {getattr(built, "token", ""): section for section, built in sections.items()}
        for section, built in sections.items():
            other = tokens.get(getattr(built, "context_token", "") or None, "")
            if other:
                reason = Text(f"[{other}] already has this token.", f"[{other}] 已经用了这个 token。")
                self._report(section, "context_token", reason, Cause.EXISTS)
                sections[section] = dataclasses.replace(built, context_token="")
        return sections

    def _expand(self, text: str) -> str:
        def value(match: "re.Match[str]") -> str:
            name = match.group(1)
            self._named_variables.add(name)
            if not self._variables.get(name):
                reason = Text(
                    f"{name} is not set. Put {name}=... in .env.", f"{name} 未设置。请在 .env 里写 {name}=…。"
                )
                raise Fault(reason, cause=Cause.UNSET)
            self._secrets.add_setting(name, self._variables.get(name), is_private=not COMMON_VARIABLE.fullmatch(name))
            return self._variables.get(name)

        return VARIABLE.sub(value, text)

    def _read_key(self, shape: Any, key: str, text: str, values: Json) -> None:
        name, _, item = key.partition(".")
        field = keys_of(shape)[name]
        if (field.type == Table) != bool(item):
            right = f"{name}.NAME" if field.type == Table else name
            raise Fault(Text("unknown key.", "没有这个设置项。") + suggestion(right))
        if field.type is Command:  # Split first, so that a variable with spaces in it stays one word.
            words = values[name] = tuple(map(self._expand, split_command(text)))
            for option, word in zip(("", *words), words):
                self._secrets.add_setting(option if option.startswith("-") else "", word)
                for label, value in re.findall(r"(?<![^=])([\w-]+)[=:](?=\s*(.+))", word[:MAX_SECRET]):
                    self._secrets.add_setting(label, value, is_private=option in ("--header", "-H"))
            return
        text = self._expand(unquoted(text))
        is_private = name == "header" or (name == "env" and bool(RANDOM_LOOKING.search(text[:MAX_SECRET])))
        self._secrets.add_setting("" if name in ("describe", "arg") else item, text, is_private)
        if name in (*TOKEN_KEYS, "secret"):
            self._secrets.add(text, is_secret=True)
        if name == "url" and shape is Contact:  # A service may quote its key, which is some part of this.
            for word in re.findall(r"(?<=[/=:])(?=[\w-]*\d)[\w-]{8,}", re.sub("^.*?//[^/]*", "", text[:MAX_SECRET])):
                self._secrets.add(word, is_secret=False)
        if field.type == Table:
            values.setdefault(name, {})[item] = text
        elif text or field.type == Words:
            values[name] = check_value(shape, name, read_value(field, text))


# ======================================================================================================================
# Config edits
# ======================================================================================================================
# An edit is made in a thread, under a lock that all processes share. It works on the words in the file, never on what
# a faulty section fell back to, keeps every comment, and is refused whole if it would bring a new fault.


def mistake_decides(section: str, name: str) -> Fault:
    return Fault(
        f"A variable or a mistake in [{section}] decides about {name}. Run doctor, and edit bridge.ini.",
        f"[{section}] 里的变量或错误决定了 {name} 的开关。请运行 doctor，并编辑 bridge.ini。",
    )


class Editor:
    def __init__(self, home: str) -> None:
        self.ini = Ini(read_config_file(home, "bridge.ini"))
        self.config = read_config(home, ini=self.ini)
        self._reasons = collections.Counter(fault.reason.en for fault in self.config.faults)

    @classmethod
    def edit(cls, home: str, change: "Callable[[Editor], T]") -> T:
        with contextlib.closing(FileLock(os.path.join(home, "data", "config.lock"))):
            editor = cls(home)
            before = editor.ini.text()
            outcome = change(editor)
            if editor.ini.text() != before:
                editor.check()
                write_atomically(os.path.join(home, "bridge.ini"), [editor.ini.text().encode("utf-8")])
            return outcome

    def check(self, excused: Optional[Cause] = None) -> Config:
        """Raise the first fault that the changes since the last check have brought, unless its cause is excused."""
        config = read_config(self.config.home, ini=self.ini)
        reasons = collections.Counter(fault.reason.en for fault in config.faults)
        for fault in config.faults:
            if reasons[fault.reason.en] > self._reasons[fault.reason.en] and fault.cause is not excused:
                raise Fault(fault.reason, cause=fault.cause)
        self._reasons = reasons
        return config

    def endpoint(self, name: str) -> str:
        """The section of an endpoint, by its name or its user."""
        self._write_implied()
        endpoints = self.config.all(Endpoint)
        by_user = (endpoint.section for endpoint in endpoints if fold(endpoint.user) == fold(name))
        section = self.ini.find("endpoint", name) or next(by_user, None)
        if section is None:
            names = ", ".join(endpoint.name for endpoint in endpoints) or "-"
            words = Text(f"No endpoint is named {name}. There are: {names}", f"没有名为 {name} 的接入点。现有：{names}")
            raise Fault(words, cause=Cause.MISSING)
        return section

    def _write_implied(self) -> None:
        """Endpoints from variables count only while there is no section, so the first edit gives each its own."""
        for section, values in (self.config.implied or {}).items():
            if section in self.config.sections:
                self.ini.update(section, values)

    def _free_section(self, kind: str, name: str) -> str:
        name = check_name(name)
        if self.ini.find(kind, name):
            raise Fault(
                f"[{kind} {name}] already exists. To change it, use the panel or edit bridge.ini.",
                f"[{kind} {name}] 已经存在。要修改请用面板，或编辑 bridge.ini。",
                Cause.EXISTS,
            )
        return f"{kind} {name}"

    def add_endpoint(self, name: str, url: str, user: str, language: str) -> str:
        self._write_implied()
        unused = (f"xiaozhi-{number}" for number in itertools.count(1))
        name = check_name(name or next(free for free in unused if not self.ini.find("endpoint", free)))
        section = self._free_section("endpoint", name)
        if not self.config.bridge.language:  # A service starts without the user's locale.
            self.ini.update("bridge", {"language": language or Text.language})
        url = url if VARIABLE.fullmatch(url) else check_endpoint_url(url)
        self.ini.update(section, {"url": url, "user": check_user(user or name)})
        return name

    def record_zone(self, name: str, minutes: int, language: str) -> None:
        """Take a browser's zone, and its minutes east of UTC, unless that is what we would go by anyway."""
        now = time.time()
        try:
            zone = parse_zone(name)
        except Fault:
            name = f"{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}"
            zone = parse_zone(name)
        defaults = (None, default_zone(self.config.bridge.language or language or Text.language))
        cases = itertools.product((now, now + 182 * DAY), defaults)
        differs = any(wall_clock(at, zone).utcoffset() != wall_clock(at, other).utcoffset() for at, other in cases)
        if differs and "timezone" not in self.ini.sections.get("bridge", {}):
            self.ini.update("bridge", {"timezone": name})

    def add_contact(self, name: str, values: Table, fields: str) -> str:
        section = self._free_section("contact", check_user(name))
        for line in filter(str.strip, split_lines(fields)):
            key, equals, value = line.replace("＝", "=").partition("=")
            if not equals:
                raise Fault("Write each further field as name = value.", "其他字段请每行写成 名称 = 值。")
            values["field." + re.sub(r"^field\.", "", key.strip())] = value
        self.ini.update(section, {key: value.strip() for key, value in values.items() if value.strip()})
        return section.partition(" ")[2]

    def change_endpoint(self, name: str, new_name: str = "", user: str = "", url: str = "") -> Tuple[str, str]:
        """Gives its section before, and after."""
        section = renamed = self.endpoint(name)
        if url:
            self.ini.update(section, {"url": check_endpoint_url(url)})
        if user:
            user = check_user(user)
            if section in self.config.roster:
                self._rename_in_lists(self.config.roster[section].name, user, ("accept_from", "follows"))
            self.ini.update(section, {"user": user})
        wanted = "endpoint " + check_name(new_name) if new_name else section
        if wanted != section:
            renamed = wanted if fold(wanted) == fold(section) else self._free_section("endpoint", new_name)
            self.ini.update(section, {"user": self.ini.sections[section].get("user") or section.partition(" ")[2]})
            self.ini.rename(section, renamed)
            self._rename_in_lists(section.partition(" ")[2], renamed.partition(" ")[2], ("follows",))
        return section, renamed

    def _rename_in_lists(self, old: str, new: str, keys: Words) -> None:
        for person, key in itertools.product(self.config.all(Person), keys):
            names = getattr(person, key, ())
            if fold(old) in map(fold, names):
                self.ini.update(person.section, {key: ", ".join(new if fold(n) == fold(old) else n for n in names)})

    def remove_endpoint(self, name: str) -> None:
        self.ini.remove(self.endpoint(name))
        for values in (self.check().implied or {}).values():
            variable = VARIABLE.findall(values["url"])[0]
            raise Fault(
                f"With no endpoint left, {variable} would supply one. Unset it, or take it out of .env, first.",
                f"没有接入点时会改用 {variable}。请先从 .env 或环境变量里删掉它。",
            )

    def remove(self, kind: str, name: str) -> None:
        section = self.ini.find(kind, name)
        if section is None:
            raise Fault(f"bridge.ini has no [{kind} {name}].", f"bridge.ini 里没有 [{kind} {name}]。", Cause.MISSING)
        self.ini.remove(section)
        if section in self.check().sections:
            raise Fault("HA_MCP_URL would supply it. Take that out of .env first.", "请先从 .env 里删掉 HA_MCP_URL。")

    def words(self, section: str, key: str, default: Words) -> Words:
        written = self.ini.sections.get(section, {}).get(key)
        return default if written is None else split_words(unquoted(written))

    def switch_group(self, group: str, on: bool, endpoint: str) -> str:
        if group not in GROUPS:
            raise Fault(f"The groups are: {', '.join(GROUPS)}.", f"工具组有：{'、'.join(GROUPS)}。")
        section = self.endpoint(endpoint) if endpoint else "bridge"
        is_opt_in = group in OPT_IN_GROUPS
        for key, belongs in (("enable", on and is_opt_in), ("disable", not on and not is_opt_in)):
            before = self.words(section, key, getattr(self.config.bridge, key) if endpoint else ())
            others = [word for word in before if word.lower() != group]
            would_grant = key == "disable" and not (on or belongs)
            if belongs != (len(others) < len(before)) and not would_grant:
                groups = ", ".join([*others, group] if belongs else others)
                # An endpoint keeps even an empty key, which overrides the one in [bridge].
                self.ini.update(section, {key: groups if groups or endpoint else None})
        access = self.check().sections.get(section)
        if access and access.allows(group) != on:
            raise mistake_decides(section, group)
        return section

    def import_json(self, text: str, language: str) -> Json:
        """Add what another program's JSON has. Gives the sections taken, notes on the rest, and how many we had."""
        taken, notes, known = [], [], 0
        for kind, name, entry in foreign_entries(parse_pasted_json(text)):
            before = self.ini.text()
            try:
                if kind == "upstream":
                    notes += self._import_server(name, entry)
                else:
                    url = str(entry.get("wss") or entry.get("url") or "")
                    self.add_endpoint(name, url, str(entry.get("username") or ""), language)
                    self.check()
                taken.append(list(self.ini.sections)[-1])
            except Fault as fault:
                self.ini = Ini(before)
                label = f"{kind} {one_line(name, MAX_NAME)}".strip()
                notes.append(Text(f"Skipped {label}: ", f"已跳过 {label}：") + fault.text)
                known += fault.cause is Cause.EXISTS
        return {"taken": taken, "notes": notes, "known": known}

    def _import_server(self, name: str, entry: Json) -> List[Text]:
        values = server_values(entry)
        self.ini.update(self._free_section("upstream", name), values)
        self.check(excused=Cause.UNSET)  # It is still taken, and starts as soon as .env has what it needs.
        unset = [name for name in VARIABLE.findall(" ".join(values.values())) if not self.config.variables.get(name)]
        return [
            Text(f"{name} needs {v}=... in .env.", f"{name} 需要在 .env 里写 {v}=…。") for v in dict.fromkeys(unset)
        ]


MAX_IMPORTED = 500


def parse_pasted_json(text: str) -> Any:
    """JSON as people paste it: with comments, trailing commas, curly quotes, a code fence, or no outer braces."""
    extras = re.compile(r'("(?:[^"\\\n]|\\.)*"?)|//[^\n]*|/\*.*?(?:\*/|\Z)|```\w*|[\u00a0\u3000\ufeff：，]', re.S)
    commas = re.compile(r'("(?:[^"\\\n]|\\.)*"?)|,(?=\s*(?:[\]}]|\Z))')

    def blank(match: "re.Match[str]") -> str:  # Spaces in place of what goes, so that errors keep their column.
        return match.group(1) or {"：": ":", "，": ","}.get(match.group()) or re.sub(r"[^\n]", " ", match.group())

    if not text.strip():
        raise Fault("The text is empty.", "内容为空。")
    errors = []
    for attempt in (text, re.sub("[“”]", '"', text)):
        attempt = commas.sub(blank, extras.sub(blank, "\n".join(split_lines(attempt))))
        try:
            return from_json("{" + attempt + "}" if attempt.lstrip().startswith('"') else attempt)
        except json.JSONDecodeError as error:
            errors.append((error.lineno, error.colno, error.msg))
        except ValueError as error:
            errors.append((1, 1, str(error)))
    line, column, cause = max(errors)
    raise Fault(
        f"Not JSON: line {line}, column {column}: {cause}.", f"不是有效的 JSON：第 {line} 行第 {column} 列：{cause}。"
    )


def plain_keys(value: Any) -> Json:
    return {re.sub(r"[-_\s]", "", key.lower()): item for key, item in as_dict(value).items()}


def foreign_entries(data: Any) -> List[Tuple[str, str, Json]]:
    """(kind, name, entry) for each endpoint and server in any of the shapes that other programs use."""
    top = plain_keys(data)
    top = {**plain_keys(top.get("mcp")), **top}
    urls = top.get("mcpendpoint") or top.get("mcpendpoints") or top.get("endpoints") or []
    servers = top.get("mcpservers") or top.get("servers") or ({} if urls else data)
    listed = [{"wss": url} if isinstance(url, str) else url for url in (urls if isinstance(urls, list) else [urls])]
    if isinstance(servers, list):
        listed += servers
    elif any(isinstance(plain_keys(servers).get(key), str) for key in ("command", "url")):
        listed.append(servers)
    elif servers is not data or any(set(plain_keys(item)) & {"command", "url"} for item in top.values()):
        listed += [{**as_dict(entry), "name": name} for name, entry in as_dict(servers).items()]
    entries = []
    for entry in map(plain_keys, listed):
        name = str(entry.get("name") or entry.get("id") or "")
        if "wss" in entry or "username" in entry:
            entries.append(("endpoint", name, entry))
        else:
            host = re.findall(r"://(?:[^/]*@)?([\w.-]+)", str(entry.get("url")))
            entries.append(("upstream", name or next(iter(host), "server"), entry))
    if not 0 < len(entries) <= MAX_IMPORTED:
        raise Fault(
            f"Expected mcpServers, servers, mcpEndpoint or a list of endpoints, with 1 to {MAX_IMPORTED} entries.",
            f"需要 mcpServers、servers、mcpEndpoint 或接入点列表，条目为 1 到 {MAX_IMPORTED} 个。",
        )
    return entries


def server_values(entry: Json) -> Table:
    """The keys of an [upstream] for one entry of `mcpServers`."""

    def text(value: Any) -> str:
        written = value if isinstance(value, str) else to_json(value)
        return re.sub(r"\$\{(?:env|input):([^}]+)\}", lambda m: "${" + re.sub(r"\W", "_", m.group(1)) + "}", written)

    def kept(value: Any) -> str:
        written = text(value)
        return written if unquoted(written) == written else f"'{written}'" if '"' in written else f'"{written}"'

    entry = {**plain_keys(entry.get("transport")), **entry}
    kind = fold(str(next((entry[k] for k in ("type", "transport", "transporttype") if entry.get(k)), "")))
    url = next((entry[key] for key in ("url", "serverurl", "baseurl", "httpurl") if entry.get(key)), None)
    command, args = entry.get("command"), entry.get("args") or []
    values = {}
    if command:
        words = [text(word) for word in as_list(command)] or [text(command).strip()]
        if len(words) == 1 and not args and re.match(r"[\w.-]+ ", words[0]):
            words = split_command(words[0])
        words += [text(word) for word in args] if isinstance(args, list) else split_command(text(args))
        values["command"] = " ".join(w if re.fullmatch(r"""[^\s'"]+""", w) else shlex.quote(w) for w in words)
    elif url:
        values["url"] = text(url).strip()
        if kind == "sse":  # Anything else is found out, which also forgives a wrong label.
            values["type"] = kind
    for prefix, key in (("env", "env"), ("env", "environment"), ("header", "headers")):
        values.update((f"{prefix}.{k}", kept(v)) for k, v in as_dict(entry.get(key)).items() if v is not None)
    if entry.get("cwd"):
        values["cwd"] = kept(entry["cwd"])
    switches = [text(entry.get(key)).strip().lower() for key in ("disabled", "enabled", "isactive")]
    if switches[0] in ("true", "yes", "1") or {"false", "no", "0"} & set(switches[1:]):
        values["enabled"] = "no"
    return values


# ======================================================================================================================
# Network
# ======================================================================================================================
# Network and Http block, and so run in threads, any number at once; `download` is the way to them from the loop.
# A failure before a request has left is `Unsent`. Once any of it may have left, it is `OutcomeUnknown`.

USER_AGENT = f"xiaozhi-bridge/{__version__}"
MAX_REDIRECTS = 5
Address = Union[ipaddress.IPv4Address, ipaddress.IPv6Address]


class Backoff:
    """How anything is tried again: ever later, and with a failure that goes on logged once, to spare the flash."""

    FREE_RETRIES = 3  # Something that works and drops is retried at once, but not for ever if it keeps dropping.

    def __init__(self, source: str = "", growth: int = 2, longest: float = math.inf) -> None:
        self.fault: Optional[Fault] = None  # The last one, until all is well again.
        self.source = source
        self._growth = growth
        self._longest = longest
        self._drops = self._failures = 0

    def reset(self) -> None:
        self.fault, self._failures = None, 0

    def delay(self, settings: Settings, worked_for: Optional[float] = None) -> float:
        if worked_for is not None:
            if worked_for >= settings.stable_after:
                self._drops = self._failures = 0
            self._drops += 1
            if self._drops <= self.FREE_RETRIES:
                return 0
        self._failures += 1
        delay = settings.retry_min * self._growth ** min(self._failures - 1, 30)
        return jittered(min(delay, settings.retry_max, self._longest))

    def report(self, error: BaseException, form: str = "{}") -> Fault:
        fault = as_fault(error)
        if not self.fault or self.fault.cause is not fault.cause:
            log.note(self.source, form.format(fault.text.en))
        self.fault = fault
        return fault

    async def insist(self, step: Callable[[], Awaitable[T]], settings: Settings, tries: float = math.inf) -> T:
        while True:
            try:
                outcome = await step()
                self.reset()
                return outcome
            except Exception as error:
                fault, tries = self.report(error), tries - 1
            if not tries:
                raise fault
            await asyncio.sleep(self.delay(settings))


def jittered(seconds: float) -> float:
    return seconds * (1 - os.urandom(1)[0] / 765)  # Up to a third less.


def parse_address(host: str) -> Optional[Address]:
    """The address that a host stands for without DNS, in any spelling that the system takes, such as 0x7f.1."""
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host.partition("%")[0])
        return getattr(address, "ipv4_mapped", None) or address
    with contextlib.suppress(OSError, ValueError):
        return ipaddress.ip_address(socket.inet_aton(host))
    return None


def is_public(address: Address, from_dns: bool = False) -> bool:
    """Whether an address is out on the internet. A proxy's fake-IP DNS gives 198.18.0.0/15 for names that are."""
    packed = address.packed
    if isinstance(address, ipaddress.IPv6Address):
        nat64 = packed[:12] == b"\x00\x64\xff\x9b" + bytes(8)
        inner = ipaddress.IPv4Address(packed[12:]) if nat64 else address.ipv4_mapped or address.sixtofour
        return is_public(inner, from_dns) if inner else address.is_global and packed[0] >> 5 == 1  # 2000::/3
    if packed[0] == 198 and packed[1] in (18, 19):
        return from_dns
    return address.is_global and not address.is_multicast and packed[:3] != b"\xc0\x00\x00"


def is_local_host(host: str) -> bool:
    """Whether a host is on this machine or its LAN, as far as its spelling tells."""
    host = host if host.isascii() else host.encode("idna").decode()
    address = parse_address(host)
    if address:
        return not is_public(address)
    name = host.rstrip(".")
    # A name that ends in a number, or has an escape in it, is an address to some readers.
    return "." not in name or bool(re.search(r"\.(localhost|local|lan|home|home\.arpa|internal|\d+|0x\w*)$|%", name))


def not_public(host: str) -> Unsent:
    return Unsent(
        f"{host} is not a public address. The owner can allow it with: enable lan",
        f"{host} 不是公网地址。主人可以用 enable lan 命令放行。",
        Cause.PRIVATE,
    )


def connection_fault(error: BaseException, host: str) -> Unsent:
    """Why a connection could not be made, and what to do about it."""
    if isinstance(error, socket.gaierror):
        return Unsent(
            f"DNS cannot find {host}. Check the network and the name.",
            f"DNS 找不到 {host}，请检查网络和域名。",
            Cause.DNS,
        )
    if not isinstance(error, ssl.SSLError):
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        said = "连接被拒绝" if isinstance(error, ConnectionRefusedError) else "超时" if "timed out" in cause else cause
        return Unsent(
            f"Cannot connect to {host}: {cause}. Check the address, and that it is running.",
            f"无法连接 {host}：{said}。请检查地址，以及对方是否在运行。",
            Cause.NETWORK,
        )
    code, cause = getattr(error, "verify_code", 0), getattr(error, "verify_message", None) or error.reason
    if code in (9, 10):  # Not yet valid; expired.
        now = local_time(time.time())
        return Unsent(
            f"TLS: {cause}. This machine's clock says {now}; if that is wrong, set it (NTP).",
            f"TLS 证书不在有效期内。本机时间是 {now}，如果不对请校准时钟（NTP）。",
            Cause.CLOCK,
        )
    if code in (2, 18, 19, 20, 21):  # No chain to a root that we have.
        return Unsent(
            f"TLS: no trusted root for {host}. Install ca-certificates (OpenWrt: ca-bundle), or set ca_file.",
            f"TLS：没有能验证 {host} 的根证书。请安装 ca-certificates（OpenWrt 为 ca-bundle），或设置 ca_file。",
            Cause.TLS_ROOTS,
        )
    return Unsent(f"TLS with {host} failed: {cause}.", f"与 {host} 的 TLS 握手失败：{cause}。", Cause.TLS)


def basic_credentials(url: SplitResult) -> str:
    pair = f"{unquote(url.username or '')}:{unquote(url.password or '')}"
    return "Basic " + base64.b64encode(pair.encode()).decode()


def request_target(url: SplitResult) -> Tuple[str, str]:
    """The Host header and the path with its query. Only what cannot go on the wire is escaped."""
    host = url.netloc.rpartition("@")[2]
    path = quote((url.path or "/") + (f"?{url.query}" if url.query else ""), safe="!#$%&'()*+,/:;=?@[]^{|}~")
    return host if host.isascii() else host.encode("idna").decode(), path


class Network:
    """The way out: which proxy, which roots, and which addresses are allowed."""

    def __init__(self, config: Config) -> None:
        self._tls: Optional[ssl.SSLContext] = None
        self._lock = threading.Lock()
        self._roots: object = None
        self.configure(config)

    def configure(self, config: Config) -> None:
        self.config = config
        self._ca_file = config.bridge.ca_file and config.path(config.bridge.ca_file)

    def tls(self) -> ssl.SSLContext:
        """One context for all, as each holds megabytes of roots. It is made anew when the roots on disk change."""
        paths = ssl.get_default_verify_paths()
        roots = [file_stamp(path) for path in (self._ca_file, paths.cafile, paths.capath) if path]
        with self._lock:
            if self._tls is None or roots != self._roots:
                context = ssl.create_default_context(capath=self._full_root_folder(paths.capath))
                context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13 would refuse most home-made roots.
                try:
                    if self._ca_file:
                        context.load_verify_locations(self._ca_file)
                except OSError as error:
                    raise Unsent(
                        f"ca_file cannot be used: {error}", f"ca_file 无法使用：{error}", Cause.TLS_ROOTS
                    ) from None
                self._tls, self._roots = context, roots
            return self._tls

    @staticmethod
    def _full_root_folder(folder: Optional[str]) -> Optional[str]:
        """The system's folder of roots, if it holds them all. Unlike the bundle, it is read one root at a time."""
        has_all = folder and sum(name.endswith(".0") for name in os.listdir(folder)) > 50
        return folder if has_all and "SSL_CERT_FILE" not in os.environ else None

    def _setting(self, name: str) -> str:
        return self.config.variables.get(name) or self.config.variables.get(name.upper())

    def _is_excepted(self, host: str, port: int) -> bool:
        """NO_PROXY names hosts, with their subdomains, and perhaps a port."""
        names = [name.lstrip("*.") for name in split_words(self._setting("no_proxy").lower())]
        return any(not name or f".{place}".endswith("." + name) for name in names for place in (host, f"{host}:{port}"))

    def proxy_for(self, url: SplitResult) -> Optional[SplitResult]:
        proxy = self._setting("https_proxy" if url.scheme in ("https", "wss") else "http_proxy")
        proxy = proxy or (self._setting("https_proxy") if url.scheme == "ws" else "")
        _, host, port = url_origin(url)
        if not proxy or is_local_host(host) or self._is_excepted(host, port):
            return None
        proxy = proxy if "://" in proxy else "http://" + proxy
        try:
            return check_url(proxy, "http")
        except Fault:
            raise Unsent(
                "The proxy must be an HTTP one, such as HTTPS_PROXY=http://127.0.0.1:7890.",
                "只支持 HTTP 代理，例如 HTTPS_PROXY=http://127.0.0.1:7890。",
                Cause.PROXY,
            ) from None

    def connect(self, url: SplitResult, timeout: float, guarded: bool = False) -> socket.socket:
        """A TCP connection that leads to the URL's host: for plain http through a proxy, one to the proxy itself."""
        scheme, host, port = url_origin(url)
        proxy = self.proxy_for(url)
        if proxy is None:
            return self.dial(host, port, timeout, guarded)
        if guarded:  # The proxy does the connecting, so the best that we can judge is our own look-up.
            try:
                answers = self.resolve(host, port, guarded=False)
                # It may pick any of the addresses. Fake-IP DNS gives private ones for IPv6, so those do not count.
                judged = [entry for entry in answers if entry[0] == socket.AF_INET] or answers
                if not all(is_public(ipaddress.ip_address(entry[4][0]), from_dns=True) for entry in judged):
                    raise not_public(host)
            except Unsent as fault:
                if fault.cause is not Cause.DNS:
                    raise
        try:
            sock = self.dial(*url_origin(proxy)[1:], timeout, False)
            return sock if scheme == "http" else self._tunnel(sock, proxy, url)
        except (Unsent, OSError) as error:
            cause = as_fault(error).text
            raise Unsent(f"The proxy failed. {cause.en}", f"代理出错。{cause.zh}", Cause.PROXY) from None

    @staticmethod
    def resolve(host: str, port: int, guarded: bool) -> List[Any]:
        if guarded and is_local_host(host):
            raise not_public(host)
        try:
            found = socket.getaddrinfo(host.encode() if host.isascii() else host, port, type=socket.SOCK_STREAM)
        except OSError as error:
            raise connection_fault(error, host) from None
        if guarded:
            found = [entry for entry in found if is_public(ipaddress.ip_address(entry[4][0]), from_dns=True)]
            if not found:
                raise not_public(host)
        return found

    def dial(self, host: str, port: int, timeout: float, guarded: bool) -> socket.socket:
        found = self.resolve(host, port, guarded)
        # Alternate the families and hurry all but the last, so that a dead IPv6 route does not use up the time.
        families = [[entry for entry in found if (entry[0] == found[0][0]) == first] for first in (True, False)]
        order = [entry for pair in itertools.zip_longest(*families) for entry in pair if entry][:4]
        failure = OSError()
        for entry in order:
            with contextlib.ExitStack() as unless_connected:
                try:
                    sock = unless_connected.enter_context(socket.socket(*entry[:3]))
                    sock.settimeout(timeout if entry is order[-1] else timeout / 4)
                    sock.connect(entry[4])
                except OSError as error:
                    failure = error
                    continue
                if guarded and self._is_neighbour(sock):
                    raise not_public(host)
                sock.settimeout(timeout)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                unless_connected.pop_all()
                return sock
        raise connection_fault(failure, f"{host} port {port}" if ":" in host else f"{host}:{port}")

    @staticmethod
    def _is_neighbour(sock: socket.socket) -> bool:
        """Whether a public address is really this machine (a router's WAN side) or on its IPv6 LAN."""
        ours, theirs = (ipaddress.ip_address(name[0]).packed[:8] for name in (sock.getsockname(), sock.getpeername()))
        return ours == theirs

    @staticmethod
    def _tunnel(sock: socket.socket, proxy: SplitResult, url: SplitResult) -> socket.socket:
        import http.client

        target = request_target(url)[0] + ("" if url.port else f":{url_origin(url)[2]}")
        login = f"Proxy-Authorization: {basic_credentials(proxy)}\r\n" if proxy.username else ""
        with contextlib.ExitStack() as unless_open, http.client.HTTPResponse(sock, method="CONNECT") as response:
            unless_open.enter_context(sock)
            sock.sendall(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n".encode())
            with contextlib.suppress(http.client.HTTPException):
                response.begin()
            if response.status != 200:
                raise Unsent(
                    f"It answered {response.status}. Check HTTPS_PROXY and its password.",
                    f"它返回了 {response.status}，请检查 HTTPS_PROXY 及其密码。",
                )
            unless_open.pop_all()
        return sock


def listen_on(host: str, port: int) -> socket.socket:
    family, both = socket.AF_INET6 if ":" in host else socket.AF_INET, host == "::" and socket.has_dualstack_ipv6()
    sock = socket.create_server((host, port), family=family, dualstack_ipv6=both)
    sock.setblocking(False)
    return sock


class Interrupter:
    """Lets the loop cut off the request that a thread is blocked in."""

    def __init__(self) -> None:
        self.is_cut = self.has_connected = False
        self._sock: Optional[socket.socket] = None
        self._lock = threading.Lock()

    def hold(self, sock: Optional[socket.socket]) -> None:
        with self._lock:
            self._sock = sock
            self.has_connected |= bool(sock)
        if sock and self.is_cut:
            raise Fault(CANCELLED)

    def hurry(self, seconds: float) -> None:
        if self._sock:
            self._sock.settimeout(seconds)

    def cut(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self.is_cut = True
            if self._sock:
                socket.socket.shutdown(self._sock, socket.SHUT_RDWR)


class Http:
    """An HTTP client for one site. Its credentials and cookies go there alone, and its connections are reused."""

    # Common servers drop an idle connection after 5 s. A request that crossed the drop could not safely be repeated.
    REUSE_SECONDS = 4
    MAX_IDLE = 16
    MAX_COOKIES = 50

    def __init__(self, network: Network, url: str, trusted: bool = True, guarded: bool = False) -> None:
        """With `guarded`, only public addresses are reached, except the site itself if it is `trusted`."""
        self.url = url
        self.credentials: Table = {}
        # By name and path. A balancer sets one to bring us back to the server that has our session.
        self.cookies: Dict[Tuple[str, str], str] = {}
        self._network = network
        self._guarded = guarded
        self._trusted = trusted
        site = check_url(url, "http", "https")
        self._origin = url_origin(site)
        self._idle: Dict[object, Deque[Tuple[float, http.client.HTTPConnection]]] = {}  # By origin.
        self._closed = False
        if site.username:
            self.credentials["Authorization"] = basic_credentials(site)

    def close(self) -> None:
        self._closed = True
        for idle in list(self._idle.values()):
            with contextlib.suppress(IndexError):
                while True:
                    idle.pop()[1].close()

    def is_home(self, url: SplitResult) -> bool:
        """Whether a URL is of this site, or of the same host once it has sent us from http to https."""
        origin = url_origin(url)
        return origin == self._origin or (self._origin[0], *origin[:2]) == ("http", "https", self._origin[1])

    def _private_headers(self, path: str) -> Table:
        cookies = [cookie for (_, within), cookie in self.cookies.copy().items() if path.startswith(within)]
        if not cookies:
            return self.credentials
        headers = {name.title(): value for name, value in self.credentials.items()}
        return {**headers, "Cookie": "; ".join(filter(None, [headers.get("Cookie"), *cookies]))}

    def _keep_cookies(self, response: "http.client.HTTPResponse") -> None:
        for line in response.headers.get_all("Set-Cookie", ()):
            cookie, _, attributes = map(str.strip, line.partition(";"))
            path = re.search(r"\bpath=(/[^;\s]*)", attributes, re.I)
            key = cookie.partition("=")[0], path.group(1) if path else "/"
            if re.search(r"max-age=(0|-\d+)\b|expires=[^;]*\b(19\d\d|200\d)\b", attributes, re.I):  # Withdrawn.
                self.cookies.pop(key, None)
            elif is_plain_header("Cookie", cookie) and (key in self.cookies or len(self.cookies) < self.MAX_COOKIES):
                self.cookies[key] = cookie

    def _reusable(self, url: SplitResult) -> "Optional[http.client.HTTPConnection]":
        idle = self._idle.setdefault(url_origin(url), collections.deque())
        with contextlib.suppress(IndexError):
            while True:
                since, connection = idle.pop()
                if time.monotonic() - since < self.REUSE_SECONDS and not is_readable(connection.sock):
                    return connection
                connection.close()
        return None

    def _connect(self, url: SplitResult, timeout: float) -> "http.client.HTTPConnection":
        import http.client

        _, host, port = url_origin(url)
        is_trusted = self._trusted and url_origin(url) == self._origin
        sock = self._network.connect(url, min(timeout, 10), self._guarded and not is_trusted)
        try:
            if url.scheme == "https":
                sock = self._network.tls().wrap_socket(sock, server_hostname=host)
        except (OSError, ValueError) as error:
            raise connection_fault(error, host) from None
        connection = http.client.HTTPConnection("unused", port)
        connection.sock, connection.auto_open = sock, 0
        return connection

    @contextlib.contextmanager
    def _exchange(
        self,
        method: str,
        url: SplitResult,
        headers: Table,
        body: Optional[bytes],
        timeout: float,
        interrupter: Interrupter,
    ) -> "Iterator[http.client.HTTPResponse]":
        import http.client

        at_home = self.is_home(url)
        host, path = request_target(url)
        headers = {
            "Host": host,
            "User-Agent": USER_AGENT,
            **(self._private_headers(path) if at_home else {}),
            **headers,
        }
        proxy = self._network.proxy_for(url) if url.scheme == "http" else None
        if proxy:
            path = f"http://{host}{path}"
            if proxy.username:
                headers["Proxy-Authorization"] = basic_credentials(proxy)
        connection = (self._reusable(url) if at_home else None) or self._connect(url, timeout)
        keep = False
        try:
            interrupter.hold(connection.sock)
            connection.sock.settimeout(timeout)
            connection.request(method, path, body, {name.title(): value for name, value in headers.items()})
            with connection.getresponse() as response:
                while 101 < response.status < 200:  # An interim reply. http.client itself passes over only 100.
                    response.headers = cast(Any, None)
                    response.begin()
                if at_home:
                    self._keep_cookies(response)
                yield response
                keep = at_home and (response.isclosed() or response.length == 0) and not response.will_close
        except (OSError, http.client.HTTPException) as error:
            cause = diagnostic(str(error) or type(error).__name__, 100)
            raise OutcomeUnknown(
                f"The connection to {host} broke: {cause}.", f"与 {host} 的连接中断：{cause}。"
            ) from None
        finally:
            interrupter.hold(None)
            if keep and not (self._closed or interrupter.is_cut) and len(self._idle[url_origin(url)]) < self.MAX_IDLE:
                self._idle[url_origin(url)].append((time.monotonic(), connection))
            else:
                connection.close()

    @contextlib.contextmanager
    def request(
        self, method: str, url: str, headers: Table, body: Optional[bytes], timeout: float, interrupter: Interrupter
    ) -> "Iterator[http.client.HTTPResponse]":
        """The response after redirects. Its `url` says where it came from."""
        for _ in range(MAX_REDIRECTS + 1):
            with self._exchange(
                method, check_url(url, "http", "https"), headers, body, timeout, interrupter
            ) as response:
                location = response.getheader("Location")
                # After a 302 or 303 our POST may have been acted on, and what comes next must not hide that.
                is_final = self._trusted and method == "POST" and response.status in (302, 303)
                if is_final or response.status not in (301, 302, 303, 307, 308) or not location:
                    response.url = url
                    yield response
                    return
                response.read(CHUNK)
            try:
                url = urljoin(url, quote(location.encode("latin-1", "replace"), safe="!#$%&'()*+,/:;=?@[]~"))
            except ValueError:
                raise Fault(
                    "The server redirects to something that is no URL.", "服务器重定向到了无效的网址。"
                ) from None
            if response.status < 307 and not self._trusted and method != "HEAD":
                method, body = "GET", None
        raise Fault("Too many redirects.", "重定向次数过多。")


def is_packed(response: "http.client.HTTPResponse") -> bool:
    return response.getheader("Content-Encoding", "").lower() in ("gzip", "x-gzip", "deflate", "br", "zstd")


def body_chunks(response: "http.client.HTTPResponse") -> Iterator[bytes]:
    """A body as it arrives, unpacked: gateways compress unasked. EOFError if it is packed, and ends early."""
    chunks = iter(lambda: response.read1(CHUNK), b"")
    if not is_packed(response):
        yield from chunks
        return
    import zlib

    unpacker = None
    for chunk in chunks:
        has_header = chunk[0] & 0x0F in (0x08, 0x0F)  # That of zlib, or of gzip. Some "deflate" has none.
        unpacker = unpacker or zlib.decompressobj(zlib.MAX_WBITS | 32 if has_header else -zlib.MAX_WBITS)
        try:
            piece = unpacker.decompress(chunk, CHUNK)
            while piece:
                yield piece
                piece = unpacker.decompress(unpacker.unconsumed_tail, CHUNK)
        except zlib.error:
            raise OutcomeUnknown(
                "The server's compressed reply cannot be read.", "无法解开服务器返回的压缩数据。"
            ) from None
    if unpacker and not unpacker.eof:
        raise EOFError


def read_body(response: "http.client.HTTPResponse", limit: int) -> Tuple[bytes, bool]:
    """A body, cut somewhere past `limit`, and whether that is all of it."""
    if not is_packed(response):
        data = response.read(limit + 1)
        return data, len(data) <= limit and not response.length
    body = bytearray()
    with contextlib.suppress(EOFError):
        for chunk in body_chunks(response):
            body += chunk
            if len(body) > limit:
                break
        return bytes(body), len(body) <= limit
    return bytes(body), False


class Download(NamedTuple):
    status: int
    headers: "http.client.HTTPMessage"
    body: bytes
    complete: bool


MAX_DOWNLOAD = 4 * MB  # After unpacking. Search pages reach half a megabyte.


async def download(
    site: Http, method: str = "GET", headers: Optional[Table] = None, body: Optional[bytes] = None, timeout: float = 15
) -> Download:
    """One request, bounded in size and in total time however the server behaves."""
    interrupter = Interrupter()

    def fetch() -> Download:
        with site.request(method, site.url, headers or {}, body, timeout, interrupter) as response:
            data, complete = read_body(response, MAX_DOWNLOAD)
        return Download(response.status, response.headers, data[:MAX_DOWNLOAD], complete)

    try:
        return await within(timeout, in_thread(fetch))
    except Fault as fault:
        interrupter.cut()  # First, so that what has not left by now never will.
        if fault.cause is Cause.TIMEOUT and not interrupter.has_connected:
            raise Unsent(fault.text.en, fault.text.zh, Cause.TIMEOUT) from None
        raise
    finally:
        interrupter.cut()
        site.close()


def too_long() -> Fault:
    size = human_size(MAX_MESSAGE)
    return Fault(f"A message is larger than {size}.", f"消息超过了 {size}。")


class EventStream:
    """Server-sent events (WHATWG HTML, 9.2.6), without I/O. `last_id` and `retry` outlive a connection."""

    def __init__(self) -> None:
        self.last_id = ""
        self.retry = 1.0
        self.restart()

    def restart(self) -> None:
        self._lines = Lines(MAX_MESSAGE)
        self._after_cr = False
        self._name, self._id = b"", self.last_id
        self._data = bytearray()

    def feed(self, chunk: bytes) -> Iterator[Tuple[str, bytes]]:
        """(name, data) of each event that this chunk completes."""
        if self._after_cr and chunk.startswith(b"\n"):  # The second half of a CRLF.
            chunk = chunk[1:]
        self._after_cr = chunk.endswith(b"\r")
        for line in self._lines.feed(chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")):
            if len(line) + len(self._data) > MAX_MESSAGE:
                raise too_long()
            field, _, value = line.lstrip(codecs.BOM_UTF8).partition(b":")
            value = value[1:] if value.startswith(b" ") else value
            if not line:
                name, data = self._name or b"message", bytes(self._data[:-1])
                self._name, self._data, self.last_id = b"", bytearray(), self._id
                if data:
                    yield name.decode("utf-8", "replace"), data
            elif field == b"data":
                self._data += value + b"\n"
            elif field == b"event":
                self._name = value
            elif field == b"id" and b"\0" not in value:
                self._id = value.decode("latin-1")
            elif field == b"retry" and value.isdigit():
                self.retry = min(int(value[:9]) / 1000, 60)

    def read(self, response: "http.client.HTTPResponse") -> Iterator[Tuple[str, bytes]]:
        self.restart()
        with contextlib.suppress(EOFError):
            for chunk in body_chunks(response):
                yield from self.feed(chunk)


# ======================================================================================================================
# WebSocket
# ======================================================================================================================
# The codec touches no socket: bytes go in, and messages or a FrameError come out. A WebSocket is open, then closing,
# from when either side begins to end it; from then on nothing is sent and no message is passed on. All on the loop.

CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG = 0, 1, 2, 8, 9, 10  # RFC 6455, 5.2
NORMAL_CLOSURE, PROTOCOL_ERROR, NO_STATUS, ABNORMAL_CLOSURE = 1000, 1002, 1005, 1006  # 7.4.1
INVALID_DATA, POLICY_VIOLATION, MESSAGE_TOO_BIG = 1007, 1008, 1009
HANDSHAKE_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class Closed(NamedTuple):
    code: int
    reason: str
    clean: bool  # The peer's close frame arrived, so it knows that the connection is over.


class FrameError(Exception):
    def __init__(self, code: int, reason: str) -> None:
        super().__init__(reason)
        self.code = code


# Drawn by the thousand, since a system call for each would be a twentieth of a call's cost.
MASK_KEYS: Iterator[bytes] = (key for _ in itertools.count() for (key,) in struct.iter_unpack("4s", os.urandom(4 * KB)))


def encode_frame(opcode: int, payload: bytes) -> bytes:
    """One final frame, masked as a client's must be (5.3). The XOR is done on one big integer, in C."""
    size = len(payload)
    if size < 126:
        head = b"%c%c" % (0x80 | opcode, 0x80 | size)
    elif size < 65536:
        head = struct.pack("!BBH", 0x80 | opcode, 0xFE, size)
    else:
        head = struct.pack("!BBQ", 0x80 | opcode, 0xFF, size)
    key = next(MASK_KEYS)
    masked = int.from_bytes(payload, "little") ^ int.from_bytes((key * (size // 4 + 1))[:size], "little")
    return head + key + masked.to_bytes(size, "little")


def decode_close(payload: bytes) -> Closed:
    if not payload:
        return Closed(NO_STATUS, "", True)
    code = int.from_bytes(payload[:2], "big")
    if len(payload) < 2 or not (1000 <= code <= 1003 or 1007 <= code <= 1014 or 3000 <= code <= 4999):
        raise FrameError(PROTOCOL_ERROR, "invalid close code")
    return Closed(code, payload[2:].decode("utf-8"), True)


class FrameDecoder:
    """Turns a server's bytes into whole messages and control frames."""

    def __init__(self, limit: int = MAX_MESSAGE) -> None:
        self._limit = limit
        self._buffer = bytearray()
        self._fragments = bytearray()
        self._fragmented = CONTINUATION  # The opcode of the message under way, if there is one.
        self._utf8 = codecs.getincrementaldecoder("utf-8")()

    def feed(self, data: bytes) -> Iterator[Tuple[int, Any]]:
        """(opcode, content): a str for TEXT, a Closed for CLOSE, otherwise bytes. Raises FrameError."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= 2:
            first, size, start = buffer[0], buffer[1], 2
            whole_text = first == 0x80 | TEXT and size < 128 and not self._fragmented
            if size in (126, 127):
                start = 4 if size == 126 else 10
                if len(buffer) < start:
                    return
                size = int.from_bytes(buffer[2:start], "big")
            if not whole_text or size > self._limit:
                self._check_header(first, buffer[1], size)
            end = start + size
            if len(buffer) < end:
                return
            payload = buffer[start:end]
            del buffer[:end]
            try:
                event = (TEXT, payload.decode("utf-8")) if whole_text else self._assemble(first, bytes(payload))
            except UnicodeDecodeError:
                raise FrameError(INVALID_DATA, "invalid UTF-8") from None
            if event:
                yield event

    def _check_header(self, first: int, second: int, size: int) -> None:
        opcode = first & 0x0F
        if first & 0x70 or second & 0x80 or opcode not in (CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG):
            raise FrameError(PROTOCOL_ERROR, "reserved bit, unknown opcode or masked frame")
        if opcode >= CLOSE:
            if size > 125 or not first & 0x80:
                raise FrameError(PROTOCOL_ERROR, "long or fragmented control frame")
        elif (opcode == CONTINUATION) != bool(self._fragmented):
            raise FrameError(PROTOCOL_ERROR, "fragment out of order")
        elif size + len(self._fragments) > self._limit:
            raise FrameError(MESSAGE_TOO_BIG, f"message larger than {self._limit} bytes")

    def _assemble(self, first: int, payload: bytes) -> Optional[Tuple[int, Any]]:
        opcode, final = first & 0x0F, first >= 0x80
        if opcode >= CLOSE:
            return opcode, decode_close(payload) if opcode == CLOSE else payload
        opcode = self._fragmented = self._fragmented or opcode
        if opcode == TEXT:
            self._utf8.decode(payload, final)  # Fail at the first bad fragment (8.1).
        self._fragments += payload
        if not final:
            return None
        message, self._fragments, self._fragmented = self._fragments, bytearray(), CONTINUATION
        return opcode, message.decode("utf-8") if opcode == TEXT else bytes(message)


def check_handshake(head: bytes, key: bytes) -> None:
    """Raise unless this is the server's agreement (4.1) to the handshake that we sent with `key`."""
    first, *lines = head.decode("latin-1").split("\r\n")
    status = (first.split() + ["", ""])[1]
    if status in ("400", "401", "403"):
        raise Fault(f"The token was refused (HTTP {status}).", f"令牌被拒绝（HTTP {status}）。", Cause.TOKEN)
    if status != "101":
        first = diagnostic(first, 60)
        raise Fault(
            f"The server answered {first}, not a WebSocket.", f"服务器返回 {first}，不是 WebSocket。", Cause.SERVER
        )
    headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    if (
        headers.get("upgrade", "").lower() != "websocket"
        or "upgrade" not in re.split(r"[,\s]+", headers.get("connection", "").lower())
        or headers.get("sec-websocket-accept") != base64.b64encode(hashlib.sha1(key + HANDSHAKE_GUID).digest()).decode()
        or headers.get("sec-websocket-extensions")
        or headers.get("sec-websocket-protocol")
    ):
        raise Fault("The server's WebSocket handshake is wrong.", "服务器的 WebSocket 握手不正确。", Cause.SERVER)


class PouringReader(asyncio.StreamReader):
    """A stream that can be poured into a function, which saves waking a task for each read."""

    _sink: Optional[Callable[[bytes], None]] = None
    _unread = 0

    def feed_data(self, data: Any) -> None:
        if self._sink:
            self._sink(data)
        else:
            self._unread += len(data)
            super().feed_data(data)

    async def read_head(self) -> bytes:
        head = await self.readuntil(b"\r\n\r\n")
        self._unread -= len(head)
        return head

    async def pour(self, sink: Callable[[bytes], None]) -> None:
        """Give `sink` what is waiting and all that follows, until the stream ends."""
        sink(await self.readexactly(self._unread))
        self._sink = sink
        await self.read()


class WebSocket:
    """One client connection. `serve` reads until it ends; everything else may be called at any time."""

    CLOSE_SECONDS = 2

    def __init__(self, reader: PouringReader, transport: asyncio.Transport) -> None:
        self.largest_sent = 0
        self.closing = False
        self.closed_by_us = False  # We began the closing handshake, with no fault on either side.
        self._reader = reader
        self._transport = transport
        self._decoder = FrameDecoder()
        self._out = WriteBatch(self._write)
        self._closed: Optional[Closed] = None
        self._pings = self._pongs = 0
        self._confirmed = 0  # The last ping whose own bytes have come back.
        self._changed = Signal()
        self._on_closing: Callable[[], object] = lambda: None
        self._abort_timer: Optional[asyncio.TimerHandle] = None
        self._why = "connection lost"

    @classmethod
    async def connect(cls, url: str, network: Network, timeout: float) -> "WebSocket":
        parts = urlsplit(url)
        host = parts.hostname or ""
        tls, sock = await in_thread(lambda: (parts.scheme == "wss" and network.tls(), network.connect(parts, timeout)))
        try:
            return await within(timeout, cls._open(parts, sock, tls or None))
        except (ConnectionError, EOFError, asyncio.LimitOverrunError):
            raise Fault(
                f"{host} hung up during the handshake. Check the port, and whether it is ws:// or wss://.",
                f"{host} 在握手时断开了连接。请检查端口，以及应该用 ws:// 还是 wss://。",
                Cause.SERVER,
            ) from None
        except (OSError, UnicodeError) as error:
            raise connection_fault(error, host) from None

    @classmethod
    async def _open(cls, url: SplitResult, sock: socket.socket, tls: Optional[ssl.SSLContext]) -> "WebSocket":
        limit_tls_buffers()
        reader = PouringReader()
        transport, _ = await asyncio.get_running_loop().create_connection(
            lambda: asyncio.StreamReaderProtocol(reader),
            sock=sock,
            ssl=tls,
            server_hostname=url.hostname if tls else None,
        )
        limit_reads(transport)
        key = base64.b64encode(os.urandom(16))
        host, path = request_target(url)
        login = f"Authorization: {basic_credentials(url)}\r\n" if url.username else ""
        try:
            transport.write(
                f"GET {path} HTTP/1.1\r\nHost: {host}\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n{login}"
                f"Sec-WebSocket-Key: {key.decode()}\r\nSec-WebSocket-Version: 13\r\n"
                f"User-Agent: {USER_AGENT}\r\n\r\n".encode()
            )
            check_handshake(await reader.read_head(), key)
        except BaseException:
            transport.abort()
            raise
        return cls(reader, transport)

    def _write(self, data: bytes) -> None:
        if self._transport.is_closing():
            return
        if self._transport.get_write_buffer_size() > MAX_MESSAGE:
            self.abort("the server has stopped reading")
        else:
            self._transport.write(data)

    def send(self, payload: bytes, opcode: int = TEXT) -> None:
        if not self.closing:
            if len(payload) > self.largest_sent:
                self.largest_sent = len(payload)
            self._out.add(encode_frame(opcode, payload))

    async def ping(self, timeout: float) -> bool:
        """Whether the peer has read all that was sent before. If it sends no pong at all, the connection is ended."""
        number, pongs = self._pings + 1, self._pongs
        self._pings = number
        self.send(b"%d" % number, PING)
        await self._changed.until(lambda: self._confirmed >= number or self.closing, timeout)
        if self._pongs == pongs and not self.closing:
            self.abort("no answer to ping")
        return self._confirmed >= number

    def close(self) -> None:
        self.closed_by_us |= not self.closing
        self._send_close(NORMAL_CLOSURE)

    def _send_close(self, code: int) -> None:
        """After the closing handshake the server drops TCP (7.1.1), or soon we do."""
        if not self.closing:
            self.send(b"" if code == NO_STATUS else code.to_bytes(2, "big"), CLOSE)
            self._out.flush()
            self._begin_closing()
            self._abort_timer = asyncio.get_running_loop().call_later(self.CLOSE_SECONDS, self.abort, "no close frame")

    def _begin_closing(self) -> None:
        self.closing = True
        self._changed.fire()
        self._on_closing()

    def abort(self, why: str) -> None:
        self._why = why
        self._begin_closing()
        with contextlib.suppress(AttributeError):  # A TLS transport that has already lost its connection.
            self._transport.abort()

    async def serve(
        self, on_message: Callable[[Any], object], on_closing: Callable[[], object] = lambda: None
    ) -> Closed:
        """Give each message, a str or bytes, to `on_message` until the connection ends, and say how it ended."""
        self._on_message, self._on_closing = on_message, on_closing
        try:
            with contextlib.suppress(OSError):
                await self._reader.pour(functools.partial(WriteBatch.handle, self._on_data))
            return self._closed or Closed(ABNORMAL_CLOSURE, self._why, False)
        finally:
            if self._abort_timer:
                self._abort_timer.cancel()
            self.abort(self._why)

    def _on_data(self, data: bytes) -> None:
        if self._closed:
            return
        try:
            for opcode, content in self._decoder.feed(data):
                if opcode < CLOSE:
                    if not self.closing:  # A call that can no longer be answered must not run.
                        self._on_message(content)
                elif opcode == PING:
                    self.send(content, PONG)
                elif opcode == PONG:
                    self._pongs += 1
                    if content.isdigit() and int(content) <= self._pings:
                        self._confirmed = max(self._confirmed, int(content))
                    self._changed.fire()
                else:
                    self._closed = content
                    break
        except FrameError as error:
            self._closed = Closed(error.code, f"bad frame from the server: {error}", False)
        if self._closed:
            self._send_close(self._closed.code)


# ======================================================================================================================
# Schemas
# ======================================================================================================================
# A tool's JSON Schema comes from anyone, and may be invalid, circular or huge. Nothing here fails on one.

MAX_SCHEMA_NODES = 2000  # After $ref is inlined, which can double a schema at each level.
MAX_SCHEMA_DEPTH = 16
# Characters kept of a tool's description and of an argument's, at each step of shortening a list.
PROSE_LEVELS = ((4000, 1000), (300, 120), (120, 50), (60, 24))
TYPES: Dict[str, Tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}
NOTHING = ("", "null", "none")  # What models write for a number or a list that they do not mean to give.
DUMMY_ARGUMENTS = ("random_string", "dummy")  # Some models cannot call a tool with no argument at all.


def unless_blank(word: str) -> str:
    """For an optional name or id, which no one would call "null"."""
    return "" if fold(word) in NOTHING else word


def read_number(value: Any) -> Union[int, float]:
    if type(value) not in (str, int, float):
        raise ValueError
    text = str(value).strip().replace("．", ".").replace("－", "-")
    if re.fullmatch(r"[-+]?\d{1,400}", text):  # Not by way of a float, which would round a long id.
        return int(text)
    number = float(text)
    if not math.isfinite(number):
        raise ValueError
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def read_structure(value: Any) -> Any:
    """The list or object in a string, written as JSON or as Python prints one. Any other value is as it was."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    with contextlib.suppress(ValueError):
        return from_json(value)
    import ast

    try:  # Python's parser takes a kilobyte of memory for each item, and is not safe at any depth.
        is_modest = len(value) <= 16 * KB and len(re.findall(r"[-+*(\[{]", value)) <= 200
        return from_json(to_json(ast.literal_eval(value.strip() if is_modest else "")))
    except (SyntaxError, TypeError, MemoryError, RecursionError):
        raise ValueError from None


def read_list(value: Any) -> List[Any]:
    is_prose = isinstance(value, str) and not re.match(r"""\s*[\[{]\s*[-\d"'\[\]{}tfn]""", value)  # As in: [重要] …
    value = value if is_prose else read_structure(value)
    return value if isinstance(value, list) else [value]


def read_string(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        return value[0]
    return value if isinstance(value, str) else to_json(value)


# How a value of another type is read as each type. A reader may raise ValueError, or give what still does not fit.
READERS: Dict[str, Callable[[Any], Any]] = {
    "string": read_string,
    "integer": read_number,
    "number": read_number,
    "boolean": lambda value: TRUTHS.get(loosely(value), value),
    "array": read_list,
    "object": read_structure,
    "null": lambda value: None if loosely(value) in NOTHING else value,
}


FOLLOWED, UNLISTED = "\ud800followed", "\ud800unlisted"  # Our own keywords, which no valid JSON text can have.


def merged(base: Json, over: Json) -> Json:
    """Two schemas that both apply, as one."""
    both = {**base, **over}
    for key in base.keys() & over.keys() & {"required", "allOf", FOLLOWED}:
        both[key] = as_list(base[key]) + as_list(over[key])
    if "properties" in base and "properties" in over:
        both["properties"] = {**as_dict(base["properties"]), **as_dict(over["properties"])}
    return both


class Schema:
    """A tool's JSON Schema, read as the plain forms that each value may take, and arguments converted to those."""

    MAX_STEPS = 500  # In spreading out one node, whose references may go round in a circle.
    MAX_GUESSED = 100  # An object with more keys is data, whose names are not guessed at.

    def __init__(self, root: Json) -> None:
        self.root = root
        self.steps = 0
        self._forms: Dict[int, List[Json]] = {}  # By the id of a node, which lives as long as the root.

    def forms(self, node: Any) -> List[Json]:
        """Each form has at most one type, and no $ref or union. FOLLOWED lists the references that led to it."""
        if not (node and isinstance(node, dict)):
            return [{}]
        if id(node) not in self._forms:
            self._forms[id(node)] = self._spread(node)
        return self._forms[id(node)]

    def _spread(self, node: Json) -> List[Json]:
        forms, pending = [], [dict(node)]
        for _ in range(self.MAX_STEPS):
            self.steps += 1
            node = pending.pop()
            further = self._unfold(node)
            pending += reversed(further)
            if not further and node.get("not") != {}:  # That is how zod writes "left out".
                forms.append(self._typed(node))
            if not pending:
                return forms or [{}]
        return [{}]

    def _unfold(self, node: Json) -> List[Json]:
        """What a node stands for, with one keyword fewer. Nothing if it is plain already."""
        reference = node.pop("$ref", None)
        if isinstance(reference, str):
            return [merged({**self._target(reference), FOLLOWED: [reference]}, node)]
        for union in ("anyOf", "oneOf"):
            branches = as_list(node.pop(union, None))
            if branches:
                return [merged(node, as_dict(branch)) for branch in branches]
        parts = as_list(node.pop("allOf", None))
        if parts:
            return [merged(as_dict(parts[0]), {**node, "allOf": parts[1:]})]
        return [{**node, "type": kind} for kind in as_list(node.get("type"))]

    def _target(self, reference: str) -> Json:
        node: Any = self.root if reference.startswith("#") else None
        for step in unquote(reference).split("/")[1:]:
            node = {str(index): item for index, item in enumerate(node)} if isinstance(node, list) else as_dict(node)
            node = node.get(step.replace("~1", "/").replace("~0", "~"))
        return as_dict(node)

    @staticmethod
    def _typed(form: Json) -> Json:
        """The form with a valid `type` and `enum`, or without them. A missing type is taken from the other keywords."""
        kind, choices = str(form.pop("type", "")).lower(), as_list(form.pop("enum", None))
        choices = [form["const"]] if "const" in form else choices
        if choices:
            form["enum"] = choices
        signs = {
            "object": "properties" in form,
            "array": isinstance(form.get("items"), (dict, list)) or "prefixItems" in form,
        }
        shown = (name for name, types in TYPES.items() if choices and all(type(each) in types for each in choices))
        kind = kind if kind in TYPES else next(shown, "") or next(filter(signs.get, signs), "")
        return {"type": kind, **form} if kind else form

    @staticmethod
    def fits(value: Any, form: Json) -> bool:
        is_of_type = "type" not in form or type(value) in TYPES[form["type"]]
        return is_of_type and ("enum" not in form or value in form["enum"])

    @functools.cached_property
    def _simple_types(self) -> Dict[str, type]:
        """The arguments that are right whenever they have this type, and are not blank."""
        forms = self.forms(self.root)
        nodes = as_dict(forms[0].get("properties")) if len(forms) == 1 else {}
        firsts = {name: self.forms(node)[0] for name, node in nodes.items()}
        kinds = {name: form.get("type") for name, form in firsts.items() if "enum" not in form}
        return {
            name: TYPES[kind][0] for name, kind in kinds.items() if kind in ("string", "integer", "number", "boolean")
        }

    def convert_arguments(self, given: Json) -> Json:
        simple_types = self._simple_types
        for name, value in given.items():
            if type(value) is not simple_types.get(name) or value == "":
                return cast(Json, self.convert(given, self.root))
        return given  # As it nearly always is.

    def convert(self, value: Any, node: Any, is_item: bool = False) -> Any:
        """A value as a model meant it. One that fits stays as it is; so does one that cannot be made to fit."""
        forms = self.forms(node)
        if len(forms) > 1 and forms[0].get("type") in ("array", "object"):  # It was listed as that, whatever else fits.
            value = json_or(value, value) if isinstance(value, str) and value.startswith(("[", "{")) else value
        fitting_forms = [form for form in forms if self.fits(value, form)]
        if not fitting_forms and value is not None:
            if is_item and not str(value).lstrip().startswith("["):  # [1, 2] could mean [[1, 2]] or [[1], [2]].
                forms = [form for form in forms if form.get("type") != "array"]
            value = self._reread(value, forms)
            fitting_forms = [form for form in forms if self.fits(value, form)]
        if fitting_forms and isinstance(value, dict):
            return self._convert_object(value, self._likeliest(value, fitting_forms))
        if fitting_forms and isinstance(value, list):
            return [self.convert(*pair, is_item=True) for pair in zip(value, self._item_nodes(fitting_forms[0]))]
        return value

    def _reread(self, value: Any, forms: List[Json]) -> Any:
        if len(forms) > 1:  # Anything can be made a string or a list of one, so those are tried last.
            forms = sorted(forms, key=lambda form: (form.get("type") == "string", form.get("type") == "array"))
        for form in forms:
            with contextlib.suppress(ValueError):
                read = self._numbers_in(value, form) or READERS.get(form.get("type", ""), lambda same: same)(value)
                spelling = loosely(read) if "enum" in form else ""
                choices = [choice for choice in form.get("enum", ()) if loosely(choice) == spelling]
                read = choices[0] if len(choices) == 1 else read
                if self.fits(read, form):
                    return read
        return value

    def _numbers_in(self, value: Any, form: Json) -> List[str]:
        """The parts of "255,0,0", where a list of numbers is wanted. "1,000" is no such list."""
        wants_numbers = self.forms(form.get("items"))[0].get("type") in ("integer", "number")
        parts = re.split("[,，、]", value) if wants_numbers and isinstance(value, str) else []
        return parts if all(re.fullmatch(r" ?-?(0|[1-9]\d*)(\.\d+)?", part) for part in parts) else []

    def _likeliest(self, given: Json, forms: List[Json]) -> Json:
        """Of several kinds of object, the one whose fixed values and names agree best with this one."""

        def agreement(form: Json) -> Tuple[int, int]:
            known = {name: self.forms(node)[0] for name, node in as_dict(form.get("properties")).items()}
            fixed = [name for name in given if "enum" in known.get(name, ())]
            misfits = sum(loosely(given[name]) not in map(loosely, known[name]["enum"]) for name in fixed)
            return -misfits, len(known.keys() & given.keys())

        return forms[0] if len(forms) == 1 else max(forms, key=agreement)

    @staticmethod
    def _item_nodes(form: Json) -> Iterator[Any]:
        """The schema of each item in turn. Those of a tuple stand in `prefixItems`, or in older drafts in `items`."""
        items = form.get("items")
        return itertools.chain(as_list(form.get("prefixItems", items)), itertools.repeat(items))

    def _convert_object(self, given: Json, form: Json) -> Json:
        properties, others = as_dict(form.get("properties")), form.get("additionalProperties")
        converted = {}
        for name, value in given.items():
            if name not in properties and not others and len(given) <= self.MAX_GUESSED:
                name = self._meant(
                    name, [known for known in properties if known not in given and known not in converted]
                )
            if name in properties:
                if not self._is_blank(value, properties[name]) or name in as_list(form.get("required")):
                    converted[name] = self.convert(value, properties[name])
            elif others is not False or "patternProperties" in form:
                converted[name] = self.convert(value, others)
            elif value not in (None, "") and name not in DUMMY_ARGUMENTS:  # Ignoring it could give a wrong answer.
                raise unknown_argument(name, (key for key, node in properties.items() if UNLISTED not in as_dict(node)))
        return converted

    @staticmethod
    def _meant(name: str, free: List[str]) -> str:
        """The one argument that an unknown name can stand for, if there is one."""
        meant = [known for known in free if plain_argument(known) == name]
        meant = meant or [known for known in free if loosely(known) == loosely(name)]
        return meant[0] if len(meant) == 1 else name

    def _is_blank(self, value: Any, node: Any) -> bool:
        """Whether this is a model's way of not giving an argument."""
        if isinstance(value, str):
            word = value.strip().lower() if len(value) <= 8 else "?"
            return word in NOTHING and not any(self._means_something(value, form) for form in self.forms(node))
        if value == [] or value == {}:
            return not any(self.fits(value, form) and not form.get("minItems") for form in self.forms(node))
        return value is None

    def _means_something(self, word: str, form: Json) -> bool:
        if "enum" in form:
            return loosely(word) in (loosely(choice) for choice in form["enum"] if choice is not None)
        return bool(word) and self.fits(word, form)


def unknown_argument(name: str, known: Iterable[str]) -> Fault:
    name, names = clip(name, 40), clip(", ".join(known), 150)
    if not names:
        return Fault(f"There is no argument {name}. Call it with none.", f"没有参数 {name}，请不带参数调用。")
    return Fault(f"There is no argument {name}. Use: {names}.", f"没有参数 {name}。可用参数：{names}。")


def missing_argument(name: str) -> Fault:
    return Fault(f"The argument {name} is required.", f"缺少参数 {name}。")


def plain_argument(name: str) -> str:
    """An argument's name without the marks that Anthropic's API refuses, as in $filter or tags[]."""
    return re.sub(r"[^\w.-]", "_", name)


class PlainSchema:
    """Rewrites a schema in the little that every model's API takes, since one refused tool costs all of them.

    Each value has one type, an array has items, an enum is of strings, and what is required is among the properties.
    There is no $ref, union or other keyword: what those said is told in the description, and `Schema.convert` makes
    up the difference when the call comes.
    """

    TOLD = (
        "default minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength pattern format "
        "minItems maxItems examples"
    ).split()
    ANY = [{"type": kind} for kind in ("string", "number", "boolean", "object")]

    def __init__(self, root: Json, level: int, kept: Words) -> None:
        """`kept` are the keywords that this door is known to take as they are."""
        self._schema = Schema(root)
        self._prose = PROSE_LEVELS[level][1]
        self._kept = kept
        self._nodes = 0

    def build(self) -> Json:
        return {"type": "object", **self._object(self._schema.forms(self._schema.root), ("#",), 0)}

    def _value(self, nodes: List[Any], trail: Words, depth: int) -> Json:
        """One schema for a value that may fit any of these. It has the type of the first, and names the others."""
        forms = [form for node in nodes for form in self._schema.forms(node) if form.get("type") != "null"] or [{}]
        forms = [each for form in forms for each in ([form] if "type" in form else self._untyped(form))]
        self._nodes += len(forms)
        kind, *other_kinds = dict.fromkeys(form["type"] for form in forms)
        forms = [form for form in forms if form["type"] == kind]
        plain, told = self._details(forms, is_only_kind=not other_kinds)
        told += [f"or {', '.join(other_kinds)}"] if other_kinds else []
        wholes = [form for form in forms if len(forms) == 1 or "const" not in form]  # A constant describes only itself.
        prose = next((node["description"] for node in [*map(as_dict, nodes), *wholes] if node.get("description")), "")
        prose = shorten(str(prose), self._prose)
        prose = f"{prose} ({clip('; '.join(told), max(self._prose, 120))})".strip() if told else prose
        if prose:
            plain["description"] = prose
        forms = [form for form in forms if self._may_enter(form, trail, depth)]
        if kind == "array":
            items = [form.get("prefixItems") or form.get("items") for form in forms]
            nodes = [node for item in items for node in as_list(item) or [item]]
            plain["items"] = self._value(nodes, self._onward(trail, forms), depth + 1)
        elif kind == "object" and any(form.get("properties") or form.get("required") for form in forms):
            plain.update(self._object(forms, trail, depth))
        return plain

    def _untyped(self, form: Json) -> List[Json]:
        return [{**form, **typed} for typed in (self.ANY[:1] if "enum" in form else self.ANY)]

    def _details(self, forms: List[Json], is_only_kind: bool) -> Tuple[Json, List[str]]:
        """What forms of one type say alike: the keywords that stay, and words for the rest."""
        first = forms[0]
        plain, told = {"type": first["type"]}, list(self._parts_in_words(forms))
        listed = (choice for form in forms for choice in form.get("enum", ()) if choice not in (None, ""))
        choices = {read_string(choice): choice for choice in listed}
        is_closed = choices and is_only_kind and all("enum" in form for form in forms)
        if is_closed and (plain["type"] == "string" or "enum" in self._kept):
            plain["enum"] = list(choices if plain["type"] == "string" else choices.values())
        elif choices:
            told.append(("one of " if is_closed else "such as ") + ", ".join(choices))
        for key in self.TOLD:
            value = first.get(key)
            if value is None or any(form.get(key) != value for form in forms):
                continue
            if key in self._kept and (key == "default" or type(value) in TYPES["number"]):
                plain[key] = value
            else:
                told.append(f"{key} {read_string(value) or 'empty'}")
        return plain, told

    def _parts_in_words(self, forms: List[Json]) -> Iterator[str]:
        """What each constant means, what a map's values are, and the order of a tuple."""

        def outline(node: Any) -> str:
            form = self._schema.forms(node)[0]
            return f"{form.get('type', 'any')} {', '.join(as_dict(form.get('properties')))}".strip()

        for form in forms:
            if len(forms) > 1 and "const" in form and form.get("description", form.get("title")):
                yield f"{form['const']}: {form.get('description', form.get('title'))}"
        if as_dict(forms[0].get("additionalProperties")):
            yield f"each value: {outline(forms[0]['additionalProperties'])}"
        items = as_list(forms[0].get("prefixItems", forms[0].get("items")))
        if items:
            yield f"in order: {', '.join(map(outline, items))}"

    def _may_enter(self, form: Json, trail: Words, depth: int) -> bool:
        """Of a cycle, or of too much, only the type is kept."""
        followed = form.get(FOLLOWED, ())
        is_too_much = followed and self._nodes + self._schema.steps > MAX_SCHEMA_NODES
        return depth < MAX_SCHEMA_DEPTH and not is_too_much and set(trail).isdisjoint(followed)

    @staticmethod
    def _onward(trail: Words, forms: List[Json]) -> Words:
        return (*trail, *{reference for form in forms for reference in form.get(FOLLOWED, ())})

    def _object(self, forms: List[Json], trail: Words, depth: int) -> Json:
        """Several kinds of object as one: with the properties of each, and requiring what all of them do."""
        required = [name for name in as_list(forms[0].get("required")) if isinstance(name, str)]
        required = [name for name in required if all(name in as_list(form.get("required")) for form in forms)]
        nodes: Dict[str, List[Any]] = collections.defaultdict(list)
        for form in forms:
            for name, node in as_dict(form.get("properties")).items():
                if not any(node is known for known in nodes[name]):
                    nodes[name].append(node)
        nodes.update((name, []) for name in required if name not in nodes)
        names = {name: name if plain_argument(name) in nodes else plain_argument(name) for name in nodes}
        trail = self._onward(trail, forms)
        plain: Json = {"properties": {names[name]: self._value(nodes[name], trail, depth + 1) for name in nodes}}
        return {**plain, "required": list(dict.fromkeys(map(names.get, required)))} if required else plain


def shorten(prose: str, length: int) -> str:
    """Cut at the end of a sentence where there is one near enough."""
    if len(prose) <= length:
        return prose
    prose = clip(" ".join(SECRETS.head(prose, length * 4).split()), length)
    sentences = re.match(r".*(?:[。！？]|[.!?](?= ))", prose)
    return sentences.group() if sentences and sentences.end() > length // 3 else prose


# ======================================================================================================================
# Tools
# ======================================================================================================================
# A tool is known by its source and its own name there; the names under which it is listed are made from those. It is
# started on the loop, never changes, and finishes each call once, with what MCP calls a result: {"content": [...]}.

OWN = "[bridge]"  # The group of find_tools, call_tool and get_result, which `tools =` cannot take away.
MAX_ARGUMENT = 1_000_000  # Characters in one argument of a built-in or declared tool.
MAX_TOOL_NAME = 64
# The names that Xiaozhi has itself. Listed again, they cost an alert on each turn, all our tools, or its own tool.
XIAOZHI_NAMES = re.compile(
    "get_weather|get_current_time|play_music|search_music|get_random_jokes"  # The official cloud's, as reported.
    "|web_search|get_lunar|change_role|handle_exit_intent|call_device|search_from_ragflow"  # The self-hosted server's,
    "|get_news_from_.*|hass_.*|direct_answer|continue_chat|result_for_context"  # with those that it only pretends.
    "|self_(get_device_status|get_system_info|audio_speaker_.*|screen_.*|camera_.*)"  # The firmware's.
)
RENAMED = "bridge_"


class Door(NamedTuple):
    """What differs between the ways in."""

    is_spoken: bool = False  # The list is one that a voice model takes, and each answer one short text, in time.
    is_exact: bool = False  # A program calls: it gets JSON, and what it sends to an upstream is passed on as it is.
    tells_of_mail: bool = True
    fails_in_text: bool = False
    longest_wait: float = math.inf  # Seconds that a tool may wait for something to arrive.
    keywords: Words = ("default", "minimum", "maximum", "enum")  # What a schema may keep beyond the plainest.


CLOUD = Door(is_spoken=True)
# The self-hosted server reads an MCP error aloud and ends the turn. Only an ordinary result lets the model try again.
# Its Gemini client throws on any further keyword.
RELAY = Door(is_spoken=True, fails_in_text=True, keywords=())
AGENT = Door(is_exact=True, longest_wait=50)  # stdio and /mcp. Clients give up on a call after 60 s or more.
OWNER = Door(tells_of_mail=False)  # The panel and the command line


def text_result(text: str) -> Json:
    return {"content": [{"type": "text", "text": text}]}


def error_result(error: BaseException) -> Json:
    return {**text_result(SECRETS.hide_broadly(str(as_fault(error)))), "isError": True}


def flatten(result: Json, tidy: Optional[Callable[[str], str]] = None) -> str:
    """All of a result as one text, for those who can take nothing else. Each part goes through `tidy`."""
    try:
        (item,) = result["content"]
        if item["text"] and type(item["text"]) is str and result.get("structuredContent") is None:  # Nearly always.
            return tidy(item["text"]) if tidy else item["text"]
    except (KeyError, TypeError, ValueError):
        pass
    content, structured = as_list(result.get("content")), result.get("structuredContent")
    texts = [describe_item(item) for item in content]
    if structured is not None and not is_repetition(structured, content, texts):
        texts.append(without_media(to_json(structured), content))
    return "\n".join(map(tidy or str, texts)) or tr("(The tool returned nothing.)", "（工具没有返回内容。）")


def is_repetition(structured: Any, content: List[Any], texts: List[str]) -> bool:
    """Servers are told to repeat structured content as text, and some wrap their text in one key instead."""
    bare = next(iter(structured.values())) if isinstance(structured, dict) and len(structured) == 1 else structured
    if bare in (content, texts, *texts):
        return True
    parsed = [json_or(text, text) for text in texts]
    return structured in parsed or bare in (parsed, *parsed)


def without_media(text: str, content: List[Any]) -> str:
    """Structured content may repeat the base64 of an image."""
    for item in map(as_dict, content):
        body = as_dict(item.get("resource")) or item
        encoded = body.get("data") or body.get("blob")
        if isinstance(encoded, str) and len(encoded) > 20:
            text = text.replace(encoded, "…")
    return text


def describe_item(item: Any) -> str:
    if not isinstance(item, dict):
        return item if isinstance(item, str) else to_json(item)
    body = item.get("resource") or item
    if isinstance(as_dict(body).get("text"), str):
        return cast(str, body["text"])
    if item.get("type") not in ("image", "audio", "resource", "resource_link"):
        return to_json({key: value for key, value in item.items() if key not in ("data", "blob")})
    body = as_dict(body)
    facts = [clip(str(body[key]), 300) for key in ("name", "description", "uri", "mimeType") if body.get(key)]
    encoded = body.get("data") or body.get("blob")
    if encoded:
        facts += [human_size(len(str(encoded)) * 3 // 4), tr("cannot be shown here", "无法在此显示")]
    return f"[{item['type']}: {', '.join(facts)}]"


def ascii_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name)


def hashed_name(name: str, identity: str) -> str:
    """A name that is unique to `identity`, for when making it ASCII or short has lost what set it apart."""
    return f"{ascii_name(name).strip('_')[: MAX_TOOL_NAME - 7] or 'tool'}_{digest(identity, 6)}"


def spoken_name(name: str) -> str:
    """The name under which Xiaozhi is given a tool: never one of its own, and starting with a letter for Gemini."""
    if name[0].isalpha() and not XIAOZHI_NAMES.fullmatch(name):
        return name
    return RENAMED + name if len(RENAMED + name) <= MAX_TOOL_NAME else hashed_name(RENAMED + name, name)


def is_reserved(name: str) -> bool:
    """Whether a name is a built-in's, or what `spoken_name` makes of some other."""
    plain = name[len(RENAMED) :] if name.startswith(RENAMED) else ""
    return name in BUILTINS or bool(plain and spoken_name(plain) == name)


class Caller:
    """Who is calling, through which door, and what their tools may reach."""

    def __init__(self, member: Member, door: Door, runtime: "Runtime") -> None:
        self.member = member
        self.door = door
        self.runtime = runtime
        self.gone = False  # No answer can reach them any more.
        self.patient = True  # They can wait for something to arrive.
        self.changed = Signal()
        self.room = MB  # Bytes of text that one answer can carry whole.
        self.longest_wait = door.longest_wait


class Receipted(NamedTuple):
    """An answer whose tool must learn whether the caller got it."""

    text: str
    receipt: Callable[[bool], None]


class Call:
    """One call on its way. The tool reports through `finish`, exactly once, and may offer a way to cancel."""

    __slots__ = ("arguments", "began", "caller", "cancel", "receipt", "report_progress")
    began: float
    receipt: Optional[Callable[[bool], None]]
    caller: Caller
    arguments: Json
    cancel: Optional[Callable[[], object]]
    report_progress: Optional[Callable[[Json], None]]

    def finish(self, result: Json) -> None:
        raise NotImplementedError

    def finish_with(self, value: Union[str, Json, Receipted]) -> None:
        if isinstance(value, Receipted):
            value, self.receipt = value
        self.finish(text_result(value) if isinstance(value, str) else value)

    def finish_later(self, future: "asyncio.Future[Any]") -> None:
        def on_done(_: object) -> None:
            error = Fault(CANCELLED) if future.cancelled() else future.exception()
            self.finish_with(error_result(error) if error else future.result())

        self.cancel = future.cancel
        future.add_done_callback(on_done)


class Source(NamedTuple):
    """Where tools come from. An upstream may be called what a group is."""

    kind: Literal["group", "upstream"]
    name: str


CUSTOM = Source("group", "custom")  # The [tool] sections.


class Tool:
    pinned = False  # The last to go behind the search when a list is too long.
    rare = False  # Among the first.
    foreign = False  # Its answers are another program's, and are made readable for a listener.
    keywords = ""

    def __init__(self, source: Source, own_name: str, name: str, definition: Json) -> None:
        self.source = source
        self.own_name = own_name
        self.name = name
        self.spoken_name = spoken_name(name)
        self.definition = definition
        self.description = str(definition.get("description") or definition.get("title") or "")
        self._entries: Dict[Tuple[Words, int], bytes] = {}

    def start(self, call: Call) -> None:
        raise NotImplementedError

    def schema(self, door: Door) -> Json:
        return as_dict(self.definition.get("inputSchema"))

    def check(self, arguments: Json, door: Door) -> None:
        """Refuse what could not be started later, as far as we can tell."""
        schema = self.schema(door)
        given = arguments if door.is_exact else Schema(schema).convert_arguments(arguments)
        for name in as_list(schema.get("required")):
            if str(name) not in given:
                raise missing_argument(str(name))

    def plain(self, door: Door = CLOUD, level: int = 0, preface: str = "") -> Json:
        """The entry for a Xiaozhi list."""
        description = preface + shorten(self.description or self.name, PROSE_LEVELS[level][0])
        entry = {
            "description": description,
            "inputSchema": PlainSchema(self.schema(door), level, door.keywords).build(),
        }
        return {"name": self.spoken_name, **SECRETS.hide_within(entry)}

    def entry(self, door: Door, level: int, preface: str = "") -> bytes:
        if preface:
            return json_bytes(self.plain(door, level, preface))
        if (door.keywords, level) not in self._entries:
            self._entries[door.keywords, level] = json_bytes(self.plain(door, level))
        return self._entries[door.keywords, level]

    def whole(self, preface: str = "") -> Json:
        """The entry for an agent, who gets the schema as its author wrote it, mended only if it is unusable."""
        schema = self.schema(AGENT)
        properties = schema.get("properties", {})
        usable = schema.get("type") == "object" and isinstance(schema.get("required", []), list)
        if not (usable and isinstance(properties, dict) and all(isinstance(p, dict) for p in properties.values())):
            schema = self.plain()["inputSchema"]
        entry = {**self.definition, "description": preface + self.description, "inputSchema": schema}
        return {**SECRETS.hide_within(entry), "name": self.name}


class Arg(NamedTuple):
    """What a parameter's annotation cannot say."""

    hint: Optional[Text] = None
    low: Optional[float] = None
    high: Optional[float] = None
    agents_only: bool = False
    never_blank: bool = False  # Leaving it out means so much that a blank is not taken for that, but given as "" or 0.


def hint(en: str, zh: str) -> Arg:
    return Arg(Text(en, zh))


def between(low: float, high: float) -> Arg:
    return Arg(low=low, high=high)


REQUIRED = inspect.Parameter.empty  # As a default.


class Parameter(NamedTuple):
    keyword: str
    kind: str  # One of TYPES.
    choices: Words
    default: Any
    arg: Arg

    def schema(self) -> Json:
        schema = {
            "type": self.kind,
            "description": self.arg.hint and str(self.arg.hint),
            "enum": list(self.choices),
            "maximum": self.arg.high,
            "default": None if self.default is REQUIRED else self.default,
        }
        return {key: value for key, value in schema.items() if value}

    def takes(self, value: Any) -> bool:
        if type(value) not in TYPES[self.kind] or (self.choices and value not in self.choices):
            return False
        if self.kind in ("integer", "number"):
            low, high = self.arg.low, self.arg.high
            return bool((-1e308 if low is None else low) <= value <= (1e308 if high is None else high))
        return self.kind != "string" or len(value) <= MAX_ARGUMENT

    def expectation(self) -> Text:
        if self.choices:
            return Text("one of " + ", ".join(self.choices), "、".join(self.choices) + " 之一")
        kind = {
            "string": Text(f"text of at most {MAX_ARGUMENT} characters", f"不超过 {MAX_ARGUMENT} 个字符的文本"),
            "integer": Text("a whole number", "整数"),
            "number": Text("a number", "数字"),
            "boolean": Text("true or false", "true 或 false"),
            "object": Text("a JSON object", "JSON 对象"),
        }[self.kind]
        low, high = self.arg.low, self.arg.high
        if high is None:
            return kind if low is None else kind + Text(f" of at least {low}", f"（至少 {low}）")
        return kind + Text(f" from {low} to {high}", f"（{low} 到 {high}）")


class Signature:
    """A function's parameters after the first, as a schema and as the check of arguments against it."""

    def __init__(self, parameters: Dict[str, Parameter]) -> None:
        self.parameters = parameters
        properties = {
            name: {**p.schema(), **({UNLISTED: True} if p.arg.agents_only else {})} for name, p in parameters.items()
        }
        required = [name for name, p in parameters.items() if p.default is REQUIRED]
        self._schema = Schema({"properties": properties, "required": required, "additionalProperties": False})

    @classmethod
    def of(cls, function: Callable[..., Any], args: Mapping[str, Arg]) -> "Signature":
        parameters = {}
        for found in list(inspect.signature(function).parameters.values())[1:]:
            kind, choices = found.annotation, ()
            if getattr(kind, "__origin__", None) is Union:  # Optional
                kind = kind.__args__[0]
            if getattr(kind, "__origin__", None) is Literal:
                kind, choices = str, found.annotation.__args__
            kind = {str: "string", int: "integer", float: "number", bool: "boolean", Json: "object"}[kind]
            arg = args.get(found.name, Arg())
            parameters[found.name.rstrip("_")] = Parameter(found.name, kind, choices, found.default, arg)
        return cls(parameters)

    def schema(self, is_spoken: bool = False) -> Json:
        shown = {name: p for name, p in self.parameters.items() if not (is_spoken and p.arg.agents_only)}
        schema: Json = {"type": "object", "properties": {name: p.schema() for name, p in shown.items()}}
        required = [name for name, p in shown.items() if p.default is REQUIRED]
        return {**schema, "required": required} if required else schema

    def bind(self, arguments: Json) -> Json:
        """Keyword arguments for the function, converted and checked."""
        given, arguments, bound = arguments, self._schema.convert_arguments(arguments), {}
        for name, parameter in self.parameters.items():
            value: Any = arguments.get(name)
            if value is None and parameter.default is REQUIRED:
                raise missing_argument(name)
            if name not in arguments:
                if parameter.arg.never_blank and (name in map(loosely, given) or "" in given.values()):
                    bound[parameter.keyword] = TYPES[parameter.kind][0]()
                continue
            if not parameter.takes(value):
                wanted = parameter.expectation()
                raise Fault(f"{name} must be {wanted.en}.", f"{name} 必须是{wanted.zh}。")
            bound[parameter.keyword] = float(value) if parameter.kind == "number" else value
        return bound


class BuiltinSpec(NamedTuple):
    function: Callable[..., Any]
    group: str
    description: Text
    args: Dict[str, Arg]
    traits: str


BUILTINS: Dict[str, BuiltinSpec] = {}
F = TypeVar("F", bound=Callable[..., Any])


def builtin(group: str, en: str, zh: str, traits: str = "", **args: Arg) -> Callable[[F], F]:
    """Make a function a tool. Its name and signature are the tool's; it takes the Caller first and returns text.

    The traits are `blocks` (a plain function that must run in a thread), `rare` and `agents` (not for speakers). For
    its MCP annotations, it only reads unless it `changes` something or `destroys` it, and may reach `outside`.
    """

    def register(function: F) -> F:
        assert set(traits.split()) <= {"blocks", "rare", "agents", "changes", "destroys", "outside"}
        BUILTINS[function.__name__] = BuiltinSpec(function, group, Text(en, zh), args, traits)
        return function

    return register


class Builtin(Tool):
    INLINE_CHARACTERS = 4 * KB  # A pure function of less input than this is quicker than a hop to a thread.
    IDENTITY_ARGUMENTS = ("from", "user", "agent_id")  # Other bridges take these; our identity is the connection's.

    def __init__(self, name: str) -> None:
        self._spec = spec = BUILTINS[name]
        hints = {
            "readOnlyHint": "changes" not in spec.traits and "destroys" not in spec.traits,
            "destructiveHint": "destroys" in spec.traits,
            "openWorldHint": "outside" in spec.traits,
        }
        definition = {"description": str(spec.description), "annotations": hints}
        super().__init__(Source("group", spec.group), name, name, definition)
        self._signature = Signature.of(spec.function, spec.args)
        self._is_async = inspect.iscoroutinefunction(spec.function)
        self.pinned = spec.group in ("messages", OWN)
        self.rare = "rare" in spec.traits or spec.group == "dev"
        self.is_for_agents = "agents" in spec.traits
        self.keywords = f"{spec.description.en} {spec.description.zh}"

    def schema(self, door: Door) -> Json:
        return self._signature.schema(door.is_spoken)

    def bind(self, arguments: Json) -> Json:
        if self.source.name == "messages" and self.name != "remind":  # There, `user` would be meant for `to`.
            ignored = set(self.IDENTITY_ARGUMENTS).difference(self._signature.parameters)
            arguments = {name: value for name, value in arguments.items() if name not in ignored}
        return self._signature.bind(arguments)

    def check(self, arguments: Json, door: Door) -> None:
        self.bind(arguments)

    def start(self, call: Call) -> None:
        bound = self.bind(call.arguments)
        run = functools.partial(self._spec.function, call.caller, **bound)
        size = sum(len(value) for value in bound.values() if isinstance(value, str))
        if self._is_async:
            call.finish_later(spawn(run()))
        elif "blocks" in self._spec.traits or size > self.INLINE_CHARACTERS:
            call.finish_later(in_thread(run))
        else:
            call.finish_with(run())


def program_result(finished: Finished) -> Json:
    """A program's output, then what it complained of, then how it ended."""
    errors = finished.errors and "[stderr]\n" + finished.errors
    text = "\n".join(filter(None, (finished.output, errors, str(finished.verdict))))
    return {**text_result(text), "isError": finished.failed}


class DeclaredTool(Tool):
    """A [tool] section: a fixed command in which each argument stays inside one word."""

    MAX_WORD = 8000
    foreign = True

    def __init__(self, spec: Declared) -> None:
        is_plain = spec.name == ascii_name(spec.name) and not is_reserved(spec.name)
        name = spec.name if is_plain else hashed_name(spec.name, spec.section)
        self._spec = spec
        self._signature = Signature({k: Parameter(k, "string", (), REQUIRED, hint(v, v)) for k, v in spec.arg.items()})
        definition = {"description": spec.description or spec.name, "inputSchema": self._signature.schema()}
        super().__init__(CUSTOM, spec.name, name, definition)

    def start(self, call: Call) -> None:
        config, spec = call.caller.runtime.config, self._spec
        values = self._signature.bind(call.arguments)
        folder, env = config.path(spec.cwd), config.child_env(spec.env)
        is_batch = is_batch_file(find_program(spec.command[0], folder, env))
        for name, value in values.items():
            if len(value) > self.MAX_WORD or (is_batch and re.search(r'[&|<>^%!"()\r\n]', value)):  # cmd re-parses.
                raise Fault(f"{name} is too long or has special characters.", f"{name} 太长或含有特殊字符。")
        words = [PLACEHOLDER.sub(lambda m: str(values.get(m.group(1), m.group())), word) for word in spec.command]
        for word, template in zip(words, spec.command):
            if word.startswith(OPTION_MARKS) and not template.startswith(OPTION_MARKS):
                raise Fault(f"An argument cannot start with '{word[0]}'.", f"参数不能以“{word[0]}”开头。")

        async def run() -> Json:
            return program_result(await run_program(words, folder, env, spec.timeout, encoding=CONSOLE_ENCODING))

        call.finish_later(spawn(run()))


# ======================================================================================================================
# MCP
# ======================================================================================================================
# What the client and the server side share. MCP has two eras, and what differs between them is one table: a connection
# to an upstream chooses its row at the handshake, and a request to us by what it says of itself.

LEGACY_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")  # These start with `initialize`.
MODERN_VERSION = "2026-07-28"  # Stateless: every request says what `initialize` used to.
META = "io.modelcontextprotocol/"
IMPLEMENTATION = {"name": "xiaozhi-bridge", "version": __version__}
CANCEL = "notifications/cancelled"
PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND, INVALID_PARAMS, INTERNAL_ERROR = -32700, -32600, -32601, -32602, -32603
HEADER_MISMATCH, UNSUPPORTED_VERSION = -32020, -32022
WRAPPED_HEADER = re.compile(r"^=\?base64\?(.*)\?=$")


class Era(NamedTuple):
    methods: Words  # Those that we serve.
    meta: Json  # Added to each request's _meta.
    result_fields: bytes = b""  # Added to each result.
    list_fields: bytes = b""  # And to a list of tools.
    repeats_in_headers: bool = False  # Over HTTP, headers repeat a request's body, and the status an unknown method.
    hanging_up_cancels: bool = False  # Otherwise a notification does, and a stream that was cut can be resumed.
    changes_need_subscribing: bool = False


LEGACY = Era(("initialize", "ping", "tools/list", "tools/call"), {})
MODERN = Era(
    ("server/discover", "subscriptions/listen", "tools/list", "tools/call"),
    {META + "protocolVersion": MODERN_VERSION, META + "clientCapabilities": {}, META + "clientInfo": IMPLEMENTATION},
    b',"resultType":"complete"',
    b',"ttlMs":0,"cacheScope":"private"',
    repeats_in_headers=True,
    hanging_up_cancels=True,
    changes_need_subscribing=True,
)


class RpcError(Exception):
    """An error that we answer with."""

    def __init__(self, code: int, message: str, data: Any = None) -> None:
        self.error = {"code": code, "message": message, **({} if data is None else {"data": data})}


def notification(method: str, params: Json) -> bytes:
    return json_bytes({"jsonrpc": "2.0", "method": method, **({"params": params} if params else {})})


def era_of(method: Any, meta: Json) -> Era:
    version = meta.get(META + "protocolVersion")
    if version is None and method == "server/discover":
        raise RpcError(INVALID_PARAMS, f"_meta lacks {META}protocolVersion")
    if version is None or version in LEGACY_VERSIONS or method == "initialize":
        return LEGACY
    if version != MODERN_VERSION:
        data = {"supported": [MODERN_VERSION, *LEGACY_VERSIONS], "requested": clip(str(version), 40)}
        raise RpcError(UNSUPPORTED_VERSION, "Unsupported protocol version", data)
    if not isinstance(meta.get(META + "clientCapabilities"), dict):
        raise RpcError(INVALID_PARAMS, f"_meta lacks {META}clientCapabilities")
    return MODERN


# ======================================================================================================================
# Upstreams
# ======================================================================================================================
# A Client is one connection, and knows nothing of who supervises it: it keeps its own state, and fires the signal that
# it was given. An Upstream makes one Client after another, for ever:
#
#     starting -> ready -> starting (lost, or restarted)      starting -> failed -> ready
#                 ready -> sleeping -> starting (on a call)    any -> stopped
#
# A call waits while its upstream is not ready, and is sent again only after `Unsent`. All state is the loop's: an HTTP
# client's threads hand over what they hear.

MAX_TOOLS = 10_000  # Of one upstream.
Outcome = Union[Json, Fault]


class Refusal(Fault):
    """A JSON-RPC error from a server."""


class WrongTransport(Fault):
    """The URL does not take this kind of request, and may take another kind."""


class NotMcp(WrongTransport, OutcomeUnknown):
    """Something else answered."""


class Busy(Fault):
    """The server, or a gateway before it, is there but cannot serve us just now. Our session still holds."""


class ServerError(Busy, OutcomeUnknown):
    """HTTP 5xx."""


# What an HTTP status says of a request, and so whether it may be made again. Any other 4xx is a plain failure.
HTTP_FAULTS: Dict[int, Type[Fault]] = {
    **dict.fromkeys(range(300, 400), NotMcp),  # After a 302 or 303 a POST may have been acted on.
    **dict.fromkeys((400, 404, 405), WrongTransport),  # How the spec says to tell a server of the older transport.
    **dict.fromkeys((408, 429), Busy),
    **dict.fromkeys(range(500, 600), ServerError),  # A gateway may have passed it on before it gave up.
}


def may_pass(fault: Fault) -> bool:
    """Whether a stream that failed in this way is worth opening again."""
    return isinstance(fault, (Busy, OutcomeUnknown)) and not isinstance(fault, WrongTransport)


def refusal(error: Any) -> Refusal:
    details = as_dict(error).get("data")
    message = str(as_dict(error).get("message", error)) + (f" ({to_json(details)})" if details else "")
    return Refusal(message)


def outcome_unknown(reason: Text) -> Fault:
    return Fault(reason + Text(" The outcome is unknown, and the call was not repeated.", "结果未知，调用没有重试。"))


class Transcript:
    """The last lines that an upstream printed, and our remarks on it."""

    def __init__(self, name: str) -> None:
        self.lines: Deque[str] = collections.deque(maxlen=30)
        self._source = f"upstream {name}"

    def add(self, text: str, logged_as: Optional[str] = None) -> None:
        line = diagnostic(text, 300).strip()
        if line and line not in self.lines:
            self.lines.append(line)
            if logged_as is not None:
                log.note(self._source, logged_as + line, is_chatter=True)


class Client:
    """The JSON-RPC half of one connection to an MCP server. A subclass carries the messages."""

    def __init__(self, spec: Server, network: Network, transcript: Transcript, changed: Signal) -> None:
        self.version = ""
        self.era = LEGACY
        self.loss: Optional[Fault] = None  # Why no further request can be made.
        self.is_stale = False  # Its tools may have changed since they were listed.
        self.pending: Dict[int, Callable[[Outcome], None]] = {}
        self.progress: Dict[int, Callable[[Json], None]] = {}
        self.pid: Optional[int] = None
        self._spec = spec
        self._network = network
        self._transcript = transcript
        self._changed = changed
        self._ids = itertools.count(1)

    def mark_stale(self) -> None:
        self.is_stale = True
        self._changed.fire()

    async def open(self, config: Config) -> None:
        raise NotImplementedError

    def send(self, message: bytes, method: str = "", number: int = 0, headers: Optional[Table] = None) -> None:
        """A request has a method and a number, a notification only a method, and an answer neither."""
        raise NotImplementedError

    async def close(self) -> None:
        raise NotImplementedError

    def request(
        self, method: str, params: Json, done: Callable[[Outcome], None], headers: Optional[Table] = None
    ) -> int:
        number = next(self._ids)
        if self.era.meta:
            params = {**params, "_meta": {**params.get("_meta", {}), **self.era.meta}}
        self.pending[number] = done  # First, since sending may be what shows that the connection is lost.
        try:
            message = f'{{"jsonrpc":"2.0","id":{number},"method":"{method}","params":{to_json(params)}}}'
            self.send(message.encode("utf-8", "replace"), method, number, headers)
        except RecursionError as error:
            self.resolve(number, as_fault(error))
        return number

    async def ask(self, method: str, params: Json) -> Json:
        if self.loss:
            raise self.loss
        future: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        number = self.request(method, params, functools.partial(settle, future))
        try:
            return await future
        finally:
            if method != "initialize" and not self.loss:
                self.cancel(number)  # Does nothing if it was answered.

    def cancel(self, number: int) -> None:
        if self.pending.pop(number, None):
            self.send(notification(CANCEL, {"requestId": number}), CANCEL)

    def resolve(self, number: int, outcome: Outcome) -> None:
        done = self.pending.pop(number, None)
        if done:
            done(outcome)

    def lose(self, fault: Fault, fail_pending: bool = True) -> None:
        self.loss = self.loss or fault
        self._changed.fire()
        while fail_pending and self.pending:
            self.resolve(next(iter(self.pending)), OutcomeUnknown(fault.text))

    def receive(self, message: Any) -> bool:
        """Act on a message from the server. False if it is not JSON-RPC."""
        if not isinstance(message, dict):
            batch = [item for item in as_list(message) if isinstance(item, dict)]
            return sum(map(self.receive, batch)) > 0
        method, number = message.get("method"), message.get("id")
        if type(number) is int and type(message.get("result")) is dict and "error" not in message:  # Nearly every one.
            self.resolve(number, message["result"])
        elif method is None:
            if "result" not in message and "error" not in message:
                return False
            if isinstance(number, str) and re.fullmatch("[0-9]{1,15}", number):  # Some servers quote our ids.
                number = int(number)
            if isinstance(number, int):
                error = message.get("error")
                self.resolve(number, refusal(error) if error else as_dict(message.get("result")))
        elif number is not None:  # We declare no capabilities, so ping is all that a server may ask.
            answer = (
                {"result": {}} if method == "ping" else {"error": RpcError(METHOD_NOT_FOUND, "Not supported").error}
            )
            self.send(json_bytes({"jsonrpc": "2.0", "id": number, **answer}))
        elif method == "notifications/tools/list_changed":
            self.mark_stale()
        elif method == "notifications/progress":
            token = as_dict(message.get("params")).get("progressToken")
            if isinstance(token, int) and token in self.progress:
                self.progress[token](message["params"])
        return True

    async def handshake(self) -> None:
        """`initialize` first: a server that speaks both eras may keep the first one that it sees."""
        hello = {"protocolVersion": LEGACY_VERSIONS[0], "capabilities": {}, "clientInfo": IMPLEMENTATION}
        try:
            version = str((await self.ask("initialize", hello)).get("protocolVersion") or "")
        except (Refusal, WrongTransport) as first:
            try:
                return await self._discover()
            except Fault:
                raise first from None
        self.version = version if re.fullmatch(r"[\w.-]{1,40}", version, re.A) else LEGACY_VERSIONS[-1]
        if self.version == MODERN_VERSION:
            self.era = MODERN
        else:
            await self.confirm("notifications/initialized")

    async def _discover(self) -> None:
        self.version, self.era = MODERN_VERSION, MODERN
        found = await self.ask("server/discover", {})
        if as_dict(as_dict(found.get("capabilities")).get("tools")).get("listChanged"):
            self.listen()

    def listen(self) -> None:
        self.request("subscriptions/listen", {"notifications": {"toolsListChanged": True}}, self._on_unsubscribed)

    def _on_unsubscribed(self, outcome: Outcome) -> None:
        """A server may end a subscription, so renew it, and look for what was missed."""
        if isinstance(outcome, dict) or may_pass(outcome):
            asyncio.get_running_loop().call_later(5, self._listen_again)

    def _listen_again(self) -> None:
        if not self.loss:
            self.listen()
            self.mark_stale()

    async def confirm(self, method: str) -> None:
        """Send a notification that must arrive before whatever is sent next."""
        self.send(notification(method, {}), method)

    async def list_tools(self) -> List[Any]:
        tools: List[Any] = []
        cursors: Set[str] = set()
        params: Json = {}
        size, self.is_stale = 0, False
        while len(tools) <= MAX_TOOLS and len(cursors) <= MAX_TOOLS and size <= 2 * MAX_MESSAGE:
            page = await self.ask("tools/list", params)
            tools += as_list(page.get("tools"))
            cursor = page.get("nextCursor")
            if cursor is None or str(cursor) in cursors:
                if len(tools) <= MAX_TOOLS:
                    return tools
                break
            cursors.add(str(cursor))
            params, size = {"cursor": cursor}, size + len(to_json(page))
        raise Fault(f"It lists more than {MAX_TOOLS} tools, or 32 MB.", f"它的工具超过了 {MAX_TOOLS} 个或 32 MB。")


class StdioClient(Client):
    async def open(self, config: Config) -> None:
        self._lines = {1: Lines(MAX_MESSAGE), 2: Lines(4 * MAX_SECRET)}
        self._child = Child(self._on_output, self._on_end)
        self._out = WriteBatch(self._write)
        env = {"PYTHONIOENCODING": "utf-8", **config.child_env(self._spec.env)}
        await self._child.start(self._spec.command, config.path(self._spec.cwd), env)
        self.pid = self._child.transport.get_pid()

    def send(self, message: bytes, method: str = "", number: int = 0, headers: Optional[Table] = None) -> None:
        self._out.add(message + b"\n")

    def _write(self, data: bytes) -> None:
        stdin = self._child.stdin
        if stdin.is_closing():
            self._on_end()
        elif stdin.get_write_buffer_size() > MAX_MESSAGE:
            self.lose(Fault("It has stopped reading its input.", "它不再读取输入。"))
        else:
            stdin.write(data)

    def _on_output(self, fd: int, data: bytes) -> None:
        for line in self._lines[fd].feed(data):
            if fd == 2:
                self._transcript.add(line.decode("utf-8", "replace"))
            elif len(line) > MAX_MESSAGE:  # There is no telling whose answer it was, or whether it ever ends.
                self.lose(too_long())
            elif not self.receive(json_or(line.lstrip(codecs.BOM_UTF8))):
                self._transcript.add(line[:CHUNK].decode("utf-8", "replace"), "skipped a line that is not JSON-RPC: ")
                self._fail_garbled(line)

    def _fail_garbled(self, line: bytes) -> None:
        """If a line that is not JSON is plainly some call's answer, that call need not wait out its time."""
        match = re.match(rb'\s*\{\s*(?:"jsonrpc":\s*"2.0",\s*)?"id":\s*(\d{1,15}),\s*"(?:result|error)"', line)
        if match:
            fault = OutcomeUnknown("Its answer is not valid JSON in UTF-8.", "回复不是有效的 UTF-8 JSON。")
            self.resolve(int(match.group(1)), fault)

    def _on_end(self) -> None:
        """It has exited, or closed a pipe, which is as bad."""
        if not self.loss:
            self.loss = Fault("It closed its input or output.", "它关闭了输入或输出。")
            spawn(self._hear_out(self.loss))

    async def _hear_out(self, loss: Fault) -> None:
        await self._child.exits(0.5)
        await self._child.drain(0.1)  # Its last answers and its last words may still be in the pipes.
        self._on_output(2, b"\n")
        status = self._child.status
        self.loss = (
            loss if status is None else Fault(f"It exited with status {status}.", f"进程已退出，退出码 {status}。")
        )
        self.lose(self.loss)

    async def close(self) -> None:
        self.lose(Fault("It was stopped.", "它已被停止。"))
        await self._child.stop(grace=1)


def header_value(value: Any) -> str:
    """A value as the stateless revision puts it in a header: in base64 unless it is plain."""
    text = value if isinstance(value, str) else to_json(value)
    if text.isascii() and text.isprintable() and text == text.strip() and not WRAPPED_HEADER.match(text):
        return text
    return f"=?base64?{base64.b64encode(text.encode('utf-8', 'replace')).decode()}?="


def header_parameters(schema: Any) -> Dict[str, Words]:
    """Where each argument marked `x-mcp-header` is, by header name. Raises ValueError if a mark is not allowed."""
    found: Dict[str, Words] = {}

    def visit(node: Any, path: Optional[Words]) -> None:
        for key, value in enumerate(node) if isinstance(node, list) else as_dict(node).items():
            if key == "x-mcp-header":
                is_token = isinstance(value, str) and re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", value, re.A)
                if not (path and is_token and node.get("type") in ("string", "integer", "boolean")):
                    raise ValueError("its x-mcp-header is not allowed")
                if found.setdefault(value.title(), path) != path:
                    raise ValueError("its x-mcp-header is repeated")
            elif key == "properties":
                for name, item in as_dict(value).items():
                    visit(item, None if path is None else (*path, name))
            else:
                visit(value, None)

    visit(schema, ())
    return found


def is_event_stream(response: "http.client.HTTPResponse") -> bool:
    return "text/event-stream" in response.getheader("Content-Type", "").lower()


def gist(body: bytes) -> str:
    """What a body says, in a line. Of a gateway's page, that is its title."""
    text = body[:CHUNK].decode("utf-8", "replace")
    title = re.search(r"<title>([^<]+)", text, re.I)
    return diagnostic(title.group(1) if title else readable(text), 200).strip()


def not_mcp(body: bytes) -> NotMcp:
    said = gist(body) or "-"
    return NotMcp(f"The server's answer is not MCP: {said}", f"服务器的回复不是 MCP：{said}")


class HttpClient(Client):
    """Streamable HTTP. Each exchange has a thread, which hands whatever it hears to the loop."""

    QUIET_SECONDS = 600  # After this much silence a stream of notifications is opened anew.
    ADVICE = {
        401: Text(" Check the token or key.", "请检查令牌或密钥。"),
        403: Text(" Check the token's rights (Home Assistant needs an admin's).", "请检查令牌权限（HA 需管理员）。"),
        404: Text(" Check the URL (Home Assistant: add the MCP Server integration).", "请检查网址（HA 需添加集成）。"),
    }

    async def open(self, config: Config) -> None:
        self._loop = asyncio.get_running_loop()
        self._site = Http(self._network, self._spec.url)
        self._settings = config.bridge
        self._site.credentials.update(self._spec.header)
        self._post_url = self._spec.url
        self._session = ""
        self._interrupters: Dict[int, Interrupter] = {}
        self._stream = Interrupter()
        self._replying = 0

    def _headers(self, accept: str = "application/json, text/event-stream") -> Table:
        headers = {"Accept": accept, "Mcp-Protocol-Version": self.version, "Mcp-Session-Id": self._session}
        return {name: value for name, value in headers.items() if value}

    def send(self, message: bytes, method: str = "", number: int = 0, headers: Optional[Table] = None) -> None:
        if method:
            THREADS.start(self._prepare(message, number, {"Mcp-Method": method, **(headers or {})}))
        elif self._replying < 16:  # A server that floods us with pings must not get a thread for each.
            self._replying += 1
            in_thread(self._prepare(message, 0, {})).add_done_callback(self._on_replied)

    def _on_replied(self, _: object) -> None:
        self._replying -= 1

    def _prepare(self, message: bytes, number: int, extra: Table) -> Callable[[], None]:
        headers, interrupter = {**self._headers(), "Content-Type": "application/json", **extra}, Interrupter()
        if number:
            self._interrupters[number] = interrupter
        return functools.partial(self._exchange, message, headers, number, interrupter)

    def _exchange(self, body: bytes, headers: Table, number: int, interrupter: Interrupter) -> None:
        fault = None
        try:
            self._post(body, headers, number, interrupter)
        except Exception as error:
            fault = as_fault(error)
        if number and fault:
            tell_loop(self._loop, self._fail, number, fault)

    def _fail(self, number: int, fault: Fault) -> None:
        if isinstance(fault, Unsent):  # Requests that are under way may still be answered.
            self.lose(fault, fail_pending=False)
        self.resolve(number, fault)

    def resolve(self, number: int, outcome: Outcome) -> None:
        self._interrupters.pop(number, None)
        super().resolve(number, outcome)

    def cancel(self, number: int) -> None:
        interrupter = self._interrupters.pop(number, None)
        if self.era.hanging_up_cancels:
            self.pending.pop(number, None)
        super().cancel(number)
        if interrupter:
            interrupter.cut()

    def _post(self, body: bytes, headers: Table, number: int, interrupter: Interrupter) -> None:
        events, timeout = EventStream(), max(self._spec.timeout, self._spec.start_timeout) + 5
        try:
            with self._site.request("POST", self._post_url, headers, body, timeout, interrupter) as response:
                self._check(response, "Mcp-Session-Id" in headers)
                self._session = self._session or response.getheader("Mcp-Session-Id", "")
                if self._read_answer(response, events, number, interrupter):
                    return
        except OutcomeUnknown:
            if not events.last_id:
                raise
        if not self._resume(events, number, timeout, interrupter):
            raise OutcomeUnknown("The server ended its reply early.", "服务器提前结束了回复。")

    def _resume(self, events: EventStream, number: int, timeout: float, interrupter: Interrupter) -> bool:
        """A cut stream is not a cancellation: ask for the rest of it. The request itself is never sent again."""
        backoff = Backoff(longest=10)
        while events.last_id and not self.era.hanging_up_cancels and number in self.pending:
            time.sleep(max(events.retry, 0.05))
            before = events.last_id
            try:
                with self._get(events, timeout, interrupter) as response:
                    self._check(response, False)
                    if self._read_answer(response, events, number, interrupter):
                        return True
            except Fault as fault:
                if not may_pass(fault):
                    break
            time.sleep(backoff.delay(self._settings, math.inf if events.last_id != before else 0))
        return False

    def _get(self, events: EventStream, timeout: float, interrupter: Interrupter) -> Any:
        headers = {
            **self._headers("text/event-stream"),
            **({"Last-Event-ID": events.last_id} if events.last_id else {}),
        }
        return self._site.request("GET", self._spec.url, headers, None, timeout, interrupter)

    def _check(self, response: "http.client.HTTPResponse", in_session: bool) -> None:
        status = response.status
        if status < 300:
            return
        body = read_body(response, CHUNK)[0]
        is_unknown = in_session and (status == 404 or (status == 400 and b"session" in body.lower()))
        if is_unknown or (status == 401 and b"SessionExpired" in body):
            raise Unsent(
                f"The server has forgotten our session (HTTP {status}).", f"服务器已丢失会话（HTTP {status}）。"
            )
        error = as_dict(json_or(body)).get("error")
        said = diagnostic(refusal(error).text.en, 200) if error else gist(body) or diagnostic(response.reason, 200)
        advice = self.ADVICE.get(status, Text())
        if status in (401, 403) and not self._site.is_home(urlsplit(response.url)):
            other = url_for_display(response.url)
            advice = Text(
                f" It sent us on to {other}, which is not given the token. If you trust that, make it the url.",
                f"它把请求转到了 {other}，令牌不会发往那里。如果可信，请把 url 改成该地址。",
            )
        raise HTTP_FAULTS.get(status, Fault)(f"HTTP {status}: {said}{advice.en}", f"HTTP {status}：{said} {advice.zh}")

    def _read_answer(self, response: Any, events: EventStream, number: int, interrupter: Interrupter) -> bool:
        """Pass on the messages in a response. True once nothing more is owed to request `number`."""
        if is_event_stream(response):
            for _, data in events.read(response):
                if self._pass_on(json_or(data), number):
                    interrupter.hurry(1)  # Reading to the end, which should be near, lets us reuse the connection.
                    with contextlib.suppress(OSError):
                        response.read(CHUNK)
                    return True
            return not number
        body, complete = read_body(response, MAX_MESSAGE)
        if len(body) > MAX_MESSAGE:
            raise too_long()
        if number and complete and not self._pass_on(json_or(body.lstrip(codecs.BOM_UTF8)), number):
            raise not_mcp(body)
        return complete

    def _pass_on(self, message: Any, number: int) -> bool:
        """Hand a message to the loop. True if it answers request `number`."""
        replies = [reply for reply in map(as_dict, as_list(message) or [message]) if {"result", "error"} & set(reply)]
        for reply in replies:
            if number and reply.get("id") is None and reply.get("error"):  # In this exchange, it can mean no other.
                reply["id"] = number
        tell_loop(self._loop, self.receive, message)
        return any(str(reply.get("id")) == str(number) for reply in replies)

    async def confirm(self, method: str) -> None:
        await in_thread(self._prepare(notification(method, {}), 0, {"Mcp-Method": method}))
        THREADS.start(self._follow)

    def _follow(self) -> None:
        """Keep open the optional stream on which the server sends what no request asked for."""
        events, backoff, has_worked = EventStream(), Backoff(), False
        while not self._stream.is_cut:
            opened = time.monotonic()
            try:
                with self._get(events, self.QUIET_SECONDS, self._stream) as response:
                    self._check(response, has_worked and bool(self._session))
                    if not is_event_stream(response):
                        return
                    if has_worked:
                        tell_loop(self._loop, self.mark_stale)
                    has_worked = True
                    for _, data in events.read(response):
                        self._pass_on(json_or(data), 0)
            except Unsent as fault:
                tell_loop(self._loop, self.lose, fault, False)
                return
            except Fault as fault:
                if not (may_pass(fault) or has_worked):
                    return
            delay = backoff.delay(self._settings, time.monotonic() - opened)
            time.sleep(max(events.retry, delay, 0.05))

    async def close(self) -> None:
        self._stream.cut()
        if isinstance(self.loss, Unsent):  # Let the calls under way end by themselves.
            self._site.close()
            return
        for interrupter in self._interrupters.values():
            interrupter.cut()
        self.lose(Fault("The connection was closed.", "连接已关闭。"))
        if self._session:
            with contextlib.suppress(Fault):
                await download(self._site, "DELETE", self._headers(), timeout=1)
        self._site.close()


class SseClient(HttpClient):
    """The HTTP+SSE transport of 2024-11-05: one long GET brings every answer, and names the URL to POST to."""

    async def open(self, config: Config) -> None:
        await super().open(config)
        announced = self._loop.create_future()
        THREADS.start(functools.partial(self._read_stream, announced))
        self._post_url = await announced

    def _read_stream(self, announced: "asyncio.Future[str]") -> None:
        events, fault = EventStream(), Fault("The event stream ended.", "事件流已结束。")
        try:
            with self._get(events, self.QUIET_SECONDS, self._stream) as response:
                self._check(response, False)
                if not is_event_stream(response):
                    raise not_mcp(read_body(response, CHUNK)[0])
                for name, data in events.read(response):
                    if name == "endpoint":
                        tell_loop(self._loop, settle, announced, urljoin(response.url, data.decode().strip()))
                    else:
                        self._pass_on(json_or(data), 0)
        except Exception as error:
            fault = as_fault(error)
        tell_loop(self._loop, settle, announced, fault)
        tell_loop(self._loop, self.lose, fault)

    def _post(self, body: bytes, headers: Table, number: int, interrupter: Interrupter) -> None:
        with self._site.request("POST", self._post_url, headers, body, self._spec.timeout, interrupter) as response:
            self._check(response, True)
            response.read(CHUNK)

    def _follow(self) -> None:
        """There is only the one stream."""


def check_definition(tool: Json) -> None:
    """Raise ValueError for a tool that we cannot offer."""
    if not (isinstance(tool.get("name"), str) and tool["name"]):
        raise ValueError("it has no name")
    if as_dict(tool.get("execution")).get("taskSupport") == "required":
        raise ValueError("it runs only as an MCP task")
    level: List[Any] = [tool]
    for _ in range(100):  # Whatever walks a definition later can then recurse freely.
        level = [item for node in level for item in as_list(node) or as_dict(node).values()]
        if not level:
            return
    raise ValueError("it is nested too deeply")


class UpstreamTool(Tool):
    foreign = True

    def __init__(self, name: str, upstream: "Upstream", definition: Json, header_paths: Dict[str, Words]) -> None:
        super().__init__(Source("upstream", upstream.spec.name), definition["name"], name, definition)
        self.upstream = upstream
        self.header_paths = header_paths
        describe = upstream.spec.describe
        self.description = describe.get(self.own_name) or describe.get(name) or self.description
        if not (self.own_name + self.source.name).isascii():  # The name no longer says what it is.
            self.description = f"{self.source.name} {self.own_name}: {self.description}"

    @functools.cached_property
    def _schema(self) -> Schema:
        return Schema(as_dict(self.definition.get("inputSchema")))

    def start(self, call: Call) -> None:
        if not call.caller.door.is_exact:
            call.arguments = self._schema.convert_arguments(call.arguments)
        self.upstream.submit(UpstreamCall(self, call))


class UpstreamCall:
    """One call on its way to an upstream and back."""

    __slots__ = ("call", "client", "number", "params", "rounds", "tool")
    MAX_ROUNDS = 10

    def __init__(self, tool: UpstreamTool, call: Call) -> None:
        self.tool = tool
        self.call = call
        self.params: Json = {"name": tool.own_name, "arguments": call.arguments}
        self.client: Optional[Client] = None
        self.number = self.rounds = 0
        call.cancel = self.cancel

    def send(self, client: Client) -> None:
        if self.call.report_progress:
            self.params["_meta"] = {"progressToken": id(self)}
            client.progress[id(self)] = self.call.report_progress
        self.client = client
        headers = self._headers() if client.era.repeats_in_headers else None
        self.number = client.request("tools/call", self.params, self._on_outcome, headers)

    def _headers(self) -> Table:
        headers = {"Mcp-Name": header_value(self.tool.own_name)}
        for name, path in self.tool.header_paths.items():
            value: Any = self.call.arguments
            for step in path:
                value = as_dict(value).get(step)
            if value is not None:
                headers["Mcp-Param-" + name] = header_value(value)
        return headers

    def _on_outcome(self, outcome: Outcome) -> None:
        if isinstance(outcome, dict):
            self.tool.upstream.may_hang = False
            if outcome.get("resultType") == "input_required":
                self._continue(outcome)
            elif isinstance(outcome.get("content") or [], list):
                self.end(outcome)
            else:  # Not MCP, but clear enough.
                content = outcome["content"]
                self.end({**outcome, **(text_result(content) if isinstance(content, str) else {"content": [content]})})
        elif isinstance(outcome, Unsent) and self.rounds == 0:
            self.rounds += 1
            self.tool.upstream.submit(self)
        else:
            self.fail(outcome_unknown(outcome.text) if isinstance(outcome, OutcomeUnknown) else outcome)

    def _continue(self, asked: Json) -> None:
        """The stateless revision's way of asking back. There is no one to ask, so we decline, and let it go on."""
        answers = {"elicitation/create": {"action": "decline"}, "roots/list": {"roots": []}}
        requests = as_dict(asked.get("inputRequests"))
        responses = {key: answers.get(str(as_dict(request).get("method"))) for key, request in requests.items()}
        self.rounds += 1
        if self.rounds > self.MAX_ROUNDS or not all(responses.values()):
            self.fail(Fault("It asked for input that the bridge cannot give.", "它要求的输入无法由桥接提供。"))
            return
        again = {"inputResponses": responses or None, "requestState": asked.get("requestState")}
        self.params = {"name": self.tool.own_name, "arguments": self.call.arguments}
        self.params.update((key, value) for key, value in again.items() if value is not None)
        self.tool.upstream.submit(self)

    def cancel(self, why: Optional[Fault] = None) -> None:
        if self.client:
            self.client.cancel(self.number)
        self.fail(why or Fault(CANCELLED))

    def fail(self, fault: Fault) -> None:
        name = self.tool.source.name
        self.end(error_result(Fault(Text(f"{name}: ", f"{name}：") + fault.text)))

    def end(self, result: Json) -> None:
        if self.client and self.client.progress:
            self.client.progress.pop(id(self), None)
        self.tool.upstream.forget(self)
        self.call.finish(result)


class UpstreamState(str, enum.Enum):
    STARTING = "starting"
    READY = "ready"
    SLEEPING = "sleeping"
    FAILED = "failed"
    OFF = "off"


UPSTREAM_STATES = {
    UpstreamState.STARTING: Text("starting", "启动中"),
    UpstreamState.READY: Text("ready", "就绪"),
    UpstreamState.SLEEPING: Text("sleeping", "休眠"),
    UpstreamState.FAILED: Text("failed", "失败"),
    UpstreamState.OFF: Text("off", "已停用"),
}
TRANSPORTS: Dict[str, List[Type[Client]]] = {
    "stdio": [StdioClient],
    "http": [HttpClient],
    "sse": [SseClient],
    "": [HttpClient, SseClient],
}


class Upstream:
    """Keeps one MCP server connected for ever, and its tools listed even while it is not."""

    POLL_SECONDS = 300  # A remote server may change its tools without a word, or die without one.
    MIN_LIST_SECONDS = 0.2  # Between two listings, however often the server announces a change.
    MIN_REST_SECONDS = 1  # A call shortens the wait before the next start to this, so callers cannot make us hammer.

    def __init__(self, spec: Server, network: Network, publish: Callable[[], None], after: Predecessor) -> None:
        """`publish` is called when the tools have changed, and when the first start has ended."""
        self.spec = spec
        self.state = UpstreamState.STARTING
        self.error: Optional[Text] = None
        self.transcript = Transcript(spec.name)
        self.definitions: List[Tuple[Json, Dict[str, Words]]] = []
        self.restarts = 0
        self.created = time.monotonic()
        self.is_tried = False
        self.may_hang = False  # A call has timed out, and none has been answered since.
        self.client: Optional[Client] = None
        self._serving: Optional[Client] = None  # The client, once it is ready for calls.
        self._network = network
        self._publish = publish
        self._changed = Signal()
        self._backoff = Backoff(f"upstream {spec.name}")
        self._waiting: Dict[UpstreamCall, None] = {}
        self._calls = Deadlines(spec.timeout, self._on_timeout)
        self._last_used = time.monotonic()
        self._ready_at: Optional[float] = None
        self._is_restart_wanted = False
        self._after = after  # Its predecessor's end: that may still hold a port or a file.
        self._task = spawn(self._supervise())

    async def stop(self) -> None:
        await cancel_all([self._task])
        await wait_out(self._after)
        self.state, self.error = UpstreamState.OFF, Text("It was stopped.", "它已被停止。")
        for call in list(self._calls.items):
            call.cancel()
        self._calls.clear()

    def restart(self) -> None:
        self._is_restart_wanted = True
        self._changed.fire()

    def error_in_brief(self) -> Text:
        """For a caller. The owner has all of it in the status."""
        error = self.error or Text()
        return Text(shorten(error.en, 140), shorten(error.zh, 100))

    def submit(self, call: UpstreamCall) -> None:
        self._calls.add(call, call.call.began)
        if self._serving and not self._serving.loss:
            call.send(self._serving)
        else:  # It has not started, so it can wait for the next connection.
            call.client = None
            self._waiting[call] = None
            self._changed.fire()

    def forget(self, call: UpstreamCall) -> None:
        self._calls.items.pop(call, None)
        if self._waiting:
            self._waiting.pop(call, None)
        if self.spec.idle_stop:
            self._last_used = time.monotonic()

    def _on_timeout(self, call: UpstreamCall) -> None:
        seconds = self.spec.timeout
        reason = Text(f"Timed out after {seconds:g} s, and was cancelled.", f"{seconds:g} 秒内没有完成，已超时取消。")
        call.cancel(outcome_unknown(reason) if call.client else Fault(reason))
        if call.client:
            self.may_hang = True
            call.client.mark_stale()  # If it cannot list its tools either, it hangs, and is restarted.

    async def _supervise(self) -> None:
        await wait_out(self._after)
        while True:
            self._is_restart_wanted, self._ready_at = False, None
            try:
                await race(self._run(), self._changed.until(lambda: self._is_restart_wanted))
            except Exception as error:
                self._report(as_fault(error))
            finally:
                if self.state is UpstreamState.READY:
                    self.state = UpstreamState.STARTING
                await self._disconnect()
            await self._rest()

    async def _rest(self) -> None:
        def is_wanted() -> bool:
            return self._is_restart_wanted or bool(self._waiting)

        if self.state is UpstreamState.SLEEPING:
            await self._changed.until(is_wanted)
            self.state = UpstreamState.STARTING
            return
        worked_for = None if self._ready_at is None else time.monotonic() - self._ready_at
        delay = self._backoff.delay(self._network.config.bridge, worked_for)
        await self._changed.until(lambda: self._is_restart_wanted, min(delay, self.MIN_REST_SECONDS))
        await self._changed.until(is_wanted, delay - self.MIN_REST_SECONDS)
        self.restarts += 1

    async def _run(self) -> None:
        """Return when it is time to sleep; raise when it cannot start, or the connection is lost."""
        client = await within(self.spec.start_timeout, self._connect())
        log.note(f"upstream {self.spec.name}", f"ready, {len(self.definitions)} tools, protocol {client.version}")
        self.state, self.error, self._backoff.fault, self.may_hang = UpstreamState.READY, None, None, False
        self._last_used = self._ready_at = time.monotonic()
        self._serving = client
        self._mark_tried()
        waiting, self._waiting = self._waiting, {}
        for call in waiting:
            self.submit(call)
        await self._serve(client)
        log.note(f"upstream {self.spec.name}", "idle, so stopped until the next call")
        self.state, self._serving = UpstreamState.SLEEPING, None

    def _mark_tried(self) -> None:
        if not self.is_tried:
            self.is_tried = True
            self._publish()

    async def _connect(self) -> Client:
        faults = []
        for transport in TRANSPORTS["stdio" if self.spec.command else self.spec.type]:
            await self._disconnect()
            self.client = client = transport(self.spec, self._network, self.transcript, self._changed)
            try:
                await client.open(self._network.config)
                await client.handshake()
            except WrongTransport as fault:
                faults.append(fault)
                continue
            await self._list(client)
            return client
        raise faults[0]

    async def _disconnect(self) -> None:
        client, self.client, self._serving = self.client, None, None
        if client:
            await client.close()

    async def _list(self, client: Client) -> None:
        uses_headers = client.era.repeats_in_headers and not self.spec.command
        definitions = {}
        for tool in map(as_dict, await client.list_tools()):
            try:
                check_definition(tool)
                definitions[tool["name"]] = tool, header_parameters(tool.get("inputSchema")) if uses_headers else {}
            except ValueError as error:
                self.transcript.add(f"left out the tool {clip(str(tool.get('name')), 80)}: {error}", "")
        self.may_hang = False
        if list(definitions.values()) != self.definitions:
            self.definitions = list(definitions.values())
            self._publish()

    def _seconds_to_sleep(self) -> float:
        idle_for = 0 if self._calls.items else time.monotonic() - self._last_used
        return (self.spec.idle_stop or math.inf) - idle_for

    async def _serve(self, client: Client) -> None:
        def is_lost() -> bool:
            return bool(client.loss and (self.spec.url or not client.pending))  # A child's last answers may yet come.

        listed_at = time.monotonic()
        while self._seconds_to_sleep() > 0:
            seconds_to_poll = listed_at + self.POLL_SECONDS - time.monotonic() if self.spec.url else math.inf
            await self._changed.until(
                lambda: is_lost() or (client.is_stale and not client.loss),
                min(seconds_to_poll, self._seconds_to_sleep()),
            )
            if await self._changed.until(is_lost, listed_at + self.MIN_LIST_SECONDS - time.monotonic()):
                raise cast(Fault, client.loss)
            if (client.is_stale or seconds_to_poll <= 0) and not client.loss:
                await self._list_while_serving(client)
                listed_at = time.monotonic()

    async def _list_while_serving(self, client: Client) -> None:
        """A server that refuses, or that is busy with calls and answers them in time, keeps its old list."""
        patience = max(self.spec.timeout, 3) if self.may_hang else math.inf
        try:
            await within(min(patience, self.spec.start_timeout), self._list(client))
        except (Refusal, Busy):
            pass
        except Fault as fault:
            if not self._calls.items or (self.may_hang and fault.cause is Cause.TIMEOUT):
                raise

    def _report(self, fault: Fault) -> None:
        lines = list(self.transcript.lines)[-3:] if self.spec.command else []
        error = fault.text + Text(" " + " | ".join(lines))
        self.error = Text(diagnostic(error.en.strip(), 600), diagnostic(error.zh.strip(), 600))
        if self._ready_at is not None:
            log.note(f"upstream {self.spec.name}", "lost: " + self.error.en)
            return
        self._backoff.report(Fault(self.error), "cannot start: {}")
        self.state = UpstreamState.FAILED
        self._mark_tried()
        for call in list(self._waiting):
            why = Text("Not available, so the call did not run. ", "不可用，调用没有执行。")
            call.fail(Fault(why + self.error_in_brief()))


def upstream_prefix(spec: Server) -> str:
    if not spec.prefix:
        return ""
    return (ascii_name(spec.name) if spec.name.isascii() else hashed_name("mcp_" + spec.name, spec.name))[:40] + "_"


def name_tools(upstream: Upstream, servers: Sequence[Server], taken: Mapping[str, Tool]) -> Iterator[UpstreamTool]:
    """An upstream's tools under names that depend on the config alone, not on which other servers happen to be up.

    A plain name belongs to the server with the longest prefix that it has and, among equals, to the first.
    """
    prefix, prefixes = upstream_prefix(upstream.spec), [upstream_prefix(server) for server in servers]
    place = [server.name for server in servers].index(upstream.spec.name)
    longer = (other for other in prefixes if other != prefix and other.startswith(prefix))
    rivals = (prefix,) if prefix in prefixes[:place] else tuple(longer)
    plains = collections.Counter(ascii_name(definition["name"]) for definition, _ in upstream.definitions)
    for definition, header_paths in upstream.definitions:
        original = definition["name"]
        plain = ascii_name(original)
        name = prefix + plain
        lossy = not original.isascii() or len(name) > MAX_TOOL_NAME or (plain != original and plains[plain] > 1)
        if lossy or name in taken or is_reserved(name) or name.startswith(rivals):
            name = hashed_name(name, f"{upstream.spec.name}/{original}")
        yield UpstreamTool(name, upstream, definition, header_paths)


# ======================================================================================================================
# Workers
# ======================================================================================================================
# A Turn is one run of an agent's worker on one task, on the loop. It knows nothing of where the task came from, and so
# is the same under `run` and under `work`. Both coding programs exit with 0 when they were not allowed to do the work,
# so the outcome is read from their events. Nothing is ever approved: anyone in the room could say yes.

MAX_CONTENT = 100_000  # Characters in a message or a task; its metadata may have as many again.
THREAD_ID = re.compile(r"\w[\w-]{0,99}", re.A)  # Of a conversation. It goes into a command.
SANDBOX_REFUSAL = re.compile(r"^bwrap: .*|^.*(Read-only file system|Operation not permitted).*", re.M)


def read_codex_event(turn: "Turn", event: Json) -> None:
    kind, item = event.get("type"), as_dict(event.get("item"))
    if kind == "thread.started":
        turn.thread = str(event.get("thread_id"))
    elif kind in ("turn.completed", "turn.failed"):
        turn.is_over = True
        turn.error = str(as_dict(event.get("error")).get("message") or kind) if kind == "turn.failed" else ""
    elif kind == "error":  # It is trying again.
        turn.step = turn.trouble = str(event.get("message"))
    elif item.get("type") == "agent_message":
        turn.step = turn.words = str(item.get("text", ""))
    elif item.get("type") == "file_change":
        paths = ", ".join(turn.relative(as_dict(change).get("path")) for change in as_list(item.get("changes")))
        turn.act(tr("edit ", "修改 ") + paths, item.get("status") == "failed")
    elif item.get("type") == "command_execution":
        command = re.sub(r"""^\S*sh -l?c (['"]?)(.*)\1$""", r"\2", str(item.get("command")), flags=re.S)
        was_barred = item.get("exit_code") is None or SANDBOX_REFUSAL.search(str(item.get("aggregated_output"))[-2000:])
        turn.act(tr("run ", "运行 ") + command, item.get("status") in ("failed", "declined") and was_barred)
    elif item.get("type") == "mcp_tool_call":
        turn.act(tr("call ", "调用 ") + str(item.get("tool")), "approval" in str(item.get("error")))


def codex_folder(env: Table) -> str:
    return env.get("CODEX_HOME") or os.path.expanduser("~/.codex")


def codex_refusals(thread: str, env: Table) -> List[str]:
    """Most commands that its sandbox stops leave no event. Only its record of the conversation has them."""
    import glob

    commands: Table = {}
    refused: List[str] = []
    for path in glob.glob(os.path.join(glob.escape(codex_folder(env)), f"sessions/*/*/*/*-{thread}.jsonl")):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            for entry in (as_dict(as_dict(json_or(line)).get("payload")) for line in file):
                call, output = str(entry.get("call_id")), str(entry.get("output"))
                if entry.get("type") == "task_started":
                    refused.clear()
                elif entry.get("name") == "exec_command":
                    commands[call] = str(as_dict(json_or(str(entry.get("arguments")))).get("cmd"))
                elif re.search("exited with code [^0]", output[:200]) and SANDBOX_REFUSAL.search(output[-2000:]):
                    refused.append(tr("run ", "运行 ") + commands.get(call, ""))
    return refused


def read_claude_event(turn: "Turn", event: Json) -> None:
    def use_of(name: Any, given: Any) -> str:
        details = (as_dict(given).get(key) for key in ("file_path", "command", "pattern", "url", "description"))
        return f"{name} {turn.relative(next(filter(None, details), ''))}"

    turn.thread = str(event.get("session_id") or turn.thread)
    if event.get("type") == "assistant":
        for block in map(as_dict, as_list(as_dict(event.get("message")).get("content"))):
            turn.step = (
                use_of(block["name"], block.get("input")) if "name" in block else str(block.get("text", turn.step))
            )
    elif event.get("subtype") == "api_retry":
        turn.step = turn.trouble = f"API Error: {event.get('error_status') or ''} {event.get('error')}"
        turn.is_hopeless = event.get("error_status") == 401 and event.get("attempt") == 3  # It would try for minutes.
    elif event.get("type") == "result":
        turn.is_over, turn.words = True, str(event.get("result") or "")
        for denial in map(as_dict, as_list(event.get("permission_denials"))):
            turn.act(use_of(denial.get("tool_name"), denial.get("tool_input")), True)
        if event.get("is_error"):
            reasons = [turn.words, *as_list(event.get("errors")), event.get("subtype")]
            turn.error, turn.words = str(next(filter(None, reasons), "error")), ""


class CodingCli(NamedTuple):
    options: Table  # Ours, each with a pattern for the owner's flags that take its place.
    resume: str
    last: Words
    read_event: Callable[["Turn", Json], None]
    forgotten: str  # What it prints, before doing anything, when it no longer has a conversation.
    own_way: Words  # With one of these, the owner has written out a whole command, which is run as it is.
    writing_flags: str  # A pattern for those with which such a command can write.
    keys: Words  # The variables that sign it in.
    login: str
    login_status: str
    unreported_refusals: Callable[[str, Table], List[str]] = lambda thread, env: []


CODEX_SANDBOX = "-s|--sandbox|--approve-for-me|--dangerously|--yolo|sandbox_mode"
CODING_CLIS = {
    "codex": CodingCli(
        options={
            "exec": "",
            "--json": "--json",
            "--skip-git-repo-check": "--skip-git-repo-check",
            "--ignore-rules": "--ignore-rules",  # A rule that allows a command runs it outside the sandbox.
            "-s workspace-write": CODEX_SANDBOX,
            "-c sandbox_workspace_write.writable_roots=[]": "",
            "-c sandbox_workspace_write.exclude_slash_tmp=true": "",
            "-c sandbox_workspace_write.exclude_tmpdir_env_var=true": "",
            "-c approval_policy=on-request": "--dangerously|--yolo",  # Each request is refused, but leaves an event.
            "-c approvals_reviewer=user": "--approve-for-me",
        },
        resume="resume",
        last=("-",),
        read_event=read_codex_event,
        forgotten="no rollout found",
        own_way=("exec", "e"),
        writing_flags=CODEX_SANDBOX + "|-p|--profile",
        keys=("CODEX_API_KEY",),
        login="login",
        login_status="login status",
        unreported_refusals=codex_refusals,
    ),
    "claude": CodingCli(
        options={
            "-p --output-format stream-json --verbose": "",
            "--permission-mode acceptEdits": "--permission-mode|--dangerously",
        },
        resume="--resume",
        last=(),
        read_event=read_claude_event,
        forgotten="No conversation found",
        own_way=("-p", "--print"),
        writing_flags="--permission-mode|--dangerously|--allowed",
        keys=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
        login="auth login",
        login_status="auth status",
    ),
}


def program_name(command: Words) -> str:
    return re.sub(r"^.*[/\\]|\.(exe|cmd|bat)$", "", command[0].lower())


def has_flag(command: Words, pattern: str) -> bool:
    return bool(pattern) and any(re.match(pattern, word) for word in command[1:])


def coding_cli(command: Words) -> Optional[CodingCli]:
    """The row for a command that is a coding program's name, and perhaps flags."""
    cli = CODING_CLIS.get(program_name(command))
    is_ours = cli and set(cli.own_way).isdisjoint(command) and "".join(command[1:2])[:1] in "-"
    return cli if is_ours else None


def codex_provider_key(command: Words, env: Table) -> Optional[str]:
    """The variable that Codex's model provider wants, or "" if it wants none. None if that is OpenAI."""
    settings = "\n".join([*command[1:], read_config_file(codex_folder(env), "config.toml")])
    provider = re.search(r"""^\s*model_provider\s*=\s*["']?([\w-]+)""", settings, re.M)
    if not provider or provider.group(1) == "openai":
        return "" if "--oss" in command else None
    table = re.search(rf"""model_providers\.["']?{provider.group(1)}\b(?:(?!\n\s*\[).)*""", settings, re.S)
    key = re.search(r"""(?<!#)(?<!# )\benv_key\s*=\s*["']?(\w+)""", table.group() if table else "")
    if key:
        return key.group(1)
    return None if table and re.search(r"requires_openai_auth\s*=\s*true", table.group()) else ""


def key_variables(command: Words, env: Table) -> Tuple[Words, bool]:
    """Those of which a worker needs one, and whether a stored login will do instead."""
    name = program_name(command)
    key = codex_provider_key(command, env) if name == "codex" else None
    if key is None and name in CODING_CLIS:
        return CODING_CLIS[name].keys, True
    return (key,) if key else (), False


def in_plain_words(error: str) -> str:
    """An API's error often has a JSON body in it."""
    before, brace, rest = error.partition("{")
    body = as_dict(json_or(brace + rest[: rest.rfind("}") + 1]))
    message = (
        as_dict(body.get("error")).get("message") or body.get("message") or body.get("error") or body.get("detail")
    )
    return diagnostic(re.sub(r", url: \S+| · Please run /login", "", before + str(message) if message else error), 500)


class Turn:
    """`changed` fires at each step."""

    def __init__(self, agent: Agent, config: Config) -> None:
        self.changed = Signal()
        self._agent = agent
        self._config = config
        self._folder = config.path(agent.cwd)
        self._cli = coding_cli(agent.worker)
        self._begin()

    def _begin(self) -> None:
        self.thread = ""  # The conversation's id, once it has said.
        self.step = ""
        self.words = ""  # Its last.
        self.error = ""
        self.trouble = ""  # The last failure that it went on to retry.
        self.is_over = self.is_hopeless = False
        self._denied: List[str] = []
        self._lines = Lines(MAX_MESSAGE)

    def relative(self, path: Any) -> str:
        return str(path).replace(os.path.join(os.path.realpath(self._folder), ""), "")

    def act(self, step: str, was_denied: object) -> None:
        self.step = step
        if was_denied:
            self._denied.append(one_line(step, 100))

    def progress(self) -> Json:
        return {
            "step": diagnostic(self.step, 150).strip(),
            "thread": self.thread * bool(THREAD_ID.fullmatch(self.thread)),
        }

    def _take(self, fd: int, data: bytes) -> bool:
        if not self._cli:
            self.step = "".join(data[-CHUNK:].decode("utf-8", "ignore").strip().splitlines()[-1:]) or self.step
        elif fd == 1:
            for line in self._lines.feed(data):
                self._cli.read_event(self, as_dict(json_or(line)))
        self.changed.fire()
        return bool(self._cli) and fd == 1

    def _command(self, thread: str) -> Words:
        cli, (program, *flags) = self._cli, self._agent.worker
        if not cli:
            return self._agent.worker
        ours = (option.split() for option, theirs in cli.options.items() if not has_flag(self._agent.worker, theirs))
        return (program, *itertools.chain(*ours), *flags, *((cli.resume, thread) if thread else ()), *cli.last)

    async def _run_once(self, order: Json, thread: str) -> Optional[Finished]:
        env = self._config.child_env(
            {"PYTHONIOENCODING": "utf-8", "XIAOZHI_TASK_ID": order["task_id"], **self._agent.env}
        )
        command, text = self._command(thread), order["message"]
        running = run_program(command, self._folder, env, self._agent.timeout, text, takes=self._take)
        ran = await race(running, self.changed.until(lambda: self.is_hopeless))
        self._take(1, b"\n")
        if self._cli and self.is_over and THREAD_ID.fullmatch(self.thread):
            for step in await in_thread(self._cli.unreported_refusals, self.thread, env):
                self.act(step, True)
        return ran if isinstance(ran, Finished) else None

    async def run(self, order: Json) -> Tuple[str, str]:
        """The task's status and result. `order` has its `task_id`, its `message` and the `thread` to go on with."""
        thread, preface = order["thread"] if THREAD_ID.fullmatch(order["thread"]) else "", ""
        try:
            ran = await self._run_once(order, thread)
            if thread and self._cli and ran and ran.failed and not self.step and self._cli.forgotten in ran.errors:
                preface = tr(
                    "(The earlier conversation is gone, so this began a new one.)",
                    "（之前的对话已不在，这次是新对话。）",
                )
                self._begin()
                ran = await self._run_once(order, "")
        except (Fault, OSError) as error:
            return "failed", SECRETS.hide_broadly(str(as_fault(error)))
        if ran and not self._cli:
            cause = str(ran.verdict) if ran.failed else ""
            parts = [cause, ran.output, cause and ran.errors[-2000:]]
        else:
            cause = self._cause(ran)
            parts = [cause, preface, SECRETS.hide(without_colours(self.words)).strip()]
        return "failed" if cause else "completed", clip("\n".join(filter(None, parts)), MAX_CONTENT)

    def _cause(self, ran: Optional[Finished]) -> str:
        """Why a coding program has failed, if it has."""
        if ran and not self.error and (ran.failed or not self.is_over):
            complaints = re.findall(r"^error\b.*", ran.errors, re.I | re.M) or ran.errors.splitlines()[-1:]
            verdict = ran.verdict if ran.failed else Text("It ended without an answer.", "它没有给出回答就结束了。")
            return f"{verdict} {in_plain_words(self.trouble or ''.join(complaints[:1]))}".strip()
        if self.error or not ran:
            cause = in_plain_words(self.error or self.trouble)
            if re.search(r"\b401\b|logged in|environment variable", cause):
                return cause + tr(
                    " It needs a login or a valid key: run doctor.", " 需要登录或有效的密钥，请运行 doctor。"
                )
            return cause
        denied = "; ".join(list(dict.fromkeys(self._denied))[:3])
        return denied and SECRETS.hide(tr(f"Permission was denied for: {denied}.", f"没有权限执行：{denied}。"))


# ======================================================================================================================
# Store
# ======================================================================================================================
# Format 2: data/post/ holds plain JSON files, much as a Maildir does.
#
#     users/ID.json       who has, or had, which mailbox       tasks/, reminders/, deliveries/   a file for each
#     mail/ID/, notes/ID/ a file for each message or note      damaged/                          what could not be read
#     notes/listHASH/     the same for a list that all share
#     lock                see `Store._announce`                tmp/, plan.json                   a change under way
#
# A file's name says all that a list needs, so bodies stay on disk. A state changes by a rename, which needs no room.
# A file is written whole in tmp/, and renamed into place. A change of several files first puts its renames into
# plan.json, and whoever next takes the lock finishes a plan that is there. An error is never taken for absence.
# A Store is used only while it is open, and so by one thread at a time.

NUMBER = (int, float)
# What each kind of file must hold.
ROW_FIELDS: Dict[str, Dict[str, Any]] = {
    "users": {"name": str, "section": str},
    "mail": {"id": str, "type": str, "from": str, "content": str, "time": NUMBER},
    "reminders": {"id": str, "type": str, "from": str, "content": str, "time": NUMBER, "due": NUMBER, "for": list},
    "tasks": {
        "task_id": str,
        "from": str,
        "to": str,
        "message": str,
        "status": str,
        "letter": str,
        "result": (str, type(None)),
        "created_at": NUMBER,
        "updated_at": NUMBER,
    },
    "deliveries": {"to": str, "kind": str, "message": str},
    "notes": {"content": str, "time": NUMBER},
}


class Entry(NamedTuple):
    """The name of a file."""

    number: int  # Rises with each one, whatever the clock does.
    id: str
    owner: str  # The id of whoever sent or made it; of a delivery, whoever gets it.
    tag: str  # A message's type, a task's assignee, a reminder's due time, a delivery's kind.
    state: str
    size: int = 0

    def name(self) -> str:
        return f"{self.number:010}.{self.id}.{self.owner}.{self.tag}.{self.state}.{self.size}.json"

    @staticmethod
    def of(name: str) -> "Entry":
        number, key, owner, tag, state, size, _ = name.split(".")
        return Entry(int(number), key, owner, tag, state, int(size))


ENTRY_NAME = re.compile(r"\d{10}(\.[\w-]+){4}\.(0|[1-9]\d*)\.json", re.A)


class Folder:
    """The names in one folder, in order."""

    def __init__(self, path: str, names: Iterable[str]) -> None:
        self.path = path
        self.names = sorted(filter(ENTRY_NAME.fullmatch, names))
        self.size = sum(int(name.rsplit(".", 2)[1]) for name in self.names)
        self.memo: Json = {}  # What has been worked out from these names.

    def entries(self, mark: str = "") -> Iterator[Entry]:
        """All of them, or those with a part that starts with `mark`."""
        mark = "." + mark
        return (Entry.of(name) for name in self.names[:] if mark in name)

    def find(self, key: str) -> Optional[Entry]:
        return next((entry for entry in self.entries(key) if entry.id == key), None)

    def note(self, name: str, is_there: bool) -> None:
        place = bisect.bisect_left(self.names, name)
        if (self.names[place : place + 1] == [name]) != is_there:
            self.names[place : place + (not is_there)] = [name] * is_there
            self.size += Entry.of(name).size * (1 if is_there else -1)
        self.memo.clear()


class Step(NamedTuple):
    """One rename: of new contents or of a file, to a path or, if that is empty, out of existence."""

    source: Union[bytes, str]
    target: str = ""


def encode_row(row: Json) -> bytes:
    return json_bytes({"format": FORMAT, **row}) + b"\n"


def put(folder: str, entry: Entry, row: Json) -> Step:
    data = encode_row(row)
    return Step(data, f"{folder}/{entry._replace(size=len(data)).name()}")


def delete(folder: str, entry: Entry) -> Step:
    return Step(f"{folder}/{entry.name()}")


def restate(folder: str, entry: Entry, state: str) -> Step:
    return Step(f"{folder}/{entry.name()}", f"{folder}/{entry._replace(state=state).name()}")


def rewrite(folder: str, old: Entry, new: Entry, row: Json) -> List[Step]:
    writing, deleting = put(folder, new, row), delete(folder, old)
    return [writing] if writing.target == deleting.source else [writing, deleting]


def newer_release(path: str) -> Fault:
    name = os.path.basename(path)
    return Fault(f"{name} is from a newer release. Upgrade.", f"{name} 来自更新的版本，请升级。")


class Store:
    MAX_CACHED = 8000  # Names, of about 150 bytes each, beyond those of the folder in use.
    LOCK_BYTES = 16

    def __init__(self, data: str) -> None:
        self.data = data
        self.root = os.path.join(data, "post")
        self.stamp: object = None  # Of the lock file, when we last held it.
        self.fault: Optional[Fault] = None  # The last failure of the disk, until something has been saved again.
        self._lock_path = self.path("lock")
        self._mutex = threading.Lock()
        self._folders: Dict[str, Folder] = {}
        self._recovery = Backoff("mail is not working", longest=30)
        self._recover_at = 0.0
        self._unfinished: Optional[OSError] = None  # What stopped a plan. Nothing else is changed until that is done.
        self._is_marked = False  # Older releases have been told to keep out.
        self._is_announced = False  # Since the lock was taken.
        self._number = 0

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def exists(self) -> bool:
        return any(map(file_stamp, [self.root, *(os.path.join(self.data, name) for name in JOURNALS)]))

    def is_stale(self) -> bool:
        """Whether another process has changed anything. One `stat`, and any thread may ask."""
        return file_stamp(self._lock_path) != self.stamp

    @contextlib.contextmanager
    def open(self, patience: float = 10) -> Iterator[bool]:
        """Hold the lock. Gives whether whatever was known of the files must be read again."""
        if not self._mutex.acquire(timeout=patience):
            raise busy(self.root)
        try:
            with contextlib.closing(FileLock(self._lock_path, patience)) as self._lock:
                is_changed, self._is_announced = self._lock.stamp() != self.stamp, False
                if is_changed:
                    self._catch_up()
                yield is_changed
        except OSError as error:
            raise self.report(error) from None
        finally:
            self._mutex.release()

    def report(self, error: OSError) -> Fault:
        fault = as_fault(error)
        if not self.fault:
            log.note("mail and notes", fault.text.en)
        self.fault = Fault(Text("Mail and notes: ", "消息和笔记：") + fault.text)
        return fault

    def _catch_up(self) -> None:
        """Finish what another process, or an older release, has left. That may write much, so a failure backs off."""
        if self._recovery.fault and time.monotonic() < self._recover_at:
            raise self._recovery.fault
        self._folders, self._unfinished, self.stamp = {}, None, None
        written = self._lock.read(self.LOCK_BYTES).strip(b" \0")
        self._number = max(self._number, int(written) if written.isdigit() and len(written) <= 10 else 0)
        try:
            self._finish_plan()
            self._clear_drafts()
            self._upgrade()
        except (OSError, Fault) as error:
            self.stamp, self._recover_at = None, time.monotonic() + self._recovery.delay(Settings())
            self.fault = self._recovery.report(error)
            raise self.fault from None
        if self._recovery.fault:
            self.fault = None
        self._recovery.reset()
        self.stamp = self._lock.stamp()

    def _upgrade(self) -> None:
        self._is_marked = True  # Also for the upgrade's own commits.
        try:
            marks = [upgrade_journal(self, name) for name in JOURNALS]
            self._is_marked = all(marks)
        except BaseException:
            self._is_marked = False
            raise

    # Reading

    def list(self, folder: str) -> List[str]:
        try:
            return os.listdir(self.path(folder))
        except FileNotFoundError:
            return []

    def folder(self, path: str) -> Folder:
        folder = self._folders.pop(path, None)
        if folder is None:
            folder = Folder(path, self.list(path))
            while sum(len(other.names) for other in self._folders.values()) > self.MAX_CACHED:
                del self._folders[next(iter(self._folders))]
        self._folders[path] = folder
        return folder

    def read(self, path: str) -> Optional[Json]:
        """A file's contents. None if someone has deleted it, or if it is damaged and has now been set aside."""
        try:
            with open(self.path(path), "rb") as file:
                data = file.read(MAX_MESSAGE)
        except FileNotFoundError:
            self._note(path, False)
            return None
        with contextlib.suppress(ValueError):
            row = as_dict(from_json(data.decode("utf-8-sig")))
            version = row.pop("format", None)
            if isinstance(version, int) and version > FORMAT:
                raise newer_release(path)
            if version == FORMAT and is_whole(row, path.partition("/")[0]):
                return row
        self._set_aside(path)
        return None

    def row(self, folder: str, entry: Entry) -> Optional[Json]:
        return self.read(f"{folder}/{entry.name()}")

    def rows(self, folder: str, entries: Iterable[Entry]) -> Iterator[Tuple[Entry, Json]]:
        pairs = ((entry, self.row(folder, entry)) for entry in entries)
        return ((entry, row) for entry, row in pairs if row is not None)

    def _set_aside(self, path: str) -> None:
        kept = f"damaged/{path.replace('/', '_')}.{random_id(size=2)}"
        log.note("a damaged file", f"is kept as data/post/{kept}")
        self.tidy([Step(path, kept)])
        self._note(path, False)

    def check(self) -> List[str]:
        """Read every file, and give the names of all that have been set aside."""
        for kind in ROW_FIELDS:
            for folder in [f"{kind}/{key}" for key in self.list(kind)] if kind in ("mail", "notes") else [kind]:
                with contextlib.suppress(NotADirectoryError):
                    for name in self.list(folder):
                        if name.endswith(".json") and name[0] != ".":
                            self.read(f"{folder}/{name}")
        return sorted(self.list("damaged"))

    # Writing

    def next_number(self, *folders: str) -> int:
        """The lock file's count may be behind after a power cut, so the folders that will get it are asked too."""
        lasts = [Entry.of(name).number for path in folders for name in self.folder(path).names[-1:]]
        self._number = max([self._number, *lasts]) + 1
        return self._number

    def _announce(self, is_numbered: bool) -> None:
        """The lock file holds the last number; and its length changes with each change, as its time might not."""
        obstacle = self._unfinished or self._lock.read_only
        if obstacle:
            raise obstacle
        if is_numbered:
            self._lock.write(b"%*d" % (self.LOCK_BYTES, self._number))
        if is_numbered or not self._is_announced:
            self._lock.resize(self.LOCK_BYTES + (self._lock.stamp()[1] + 1) % 4000)
            self.stamp, self._is_announced = self.stamp and self._lock.stamp(), True

    def commit(self, steps: Sequence[Step], together: bool = True) -> None:
        """Have a change on disk: whole or not at all, unless it is one that may stop after any step."""
        if not steps:
            return
        if not self._is_marked:
            self._upgrade()
        self._announce(any(isinstance(step.source, bytes) for step in steps))
        try:
            moves = [(self._draft(source) if isinstance(source, bytes) else source, to) for source, to in steps]
            if together and len(moves) > 1:
                for _, target in moves:  # A plan that needed room could not be finished, and would stop all reading.
                    self._made(os.path.dirname(target))
                sync_folder(self._made("tmp"))
                replace_file(self.path(self._draft(encode_row({"moves": moves}))), self.path("plan.json"))
            else:
                self._sync(self._move(moves))
        except BaseException:
            self.stamp = None
            self._clear_drafts()
            raise
        self.fault = None
        try:
            if together and len(moves) > 1:
                self._finish_plan()
        except OSError as error:  # It is decided, and whoever comes next finishes it.
            self.stamp, self._unfinished = None, error
            self.report(error)

    def tidy(self, steps: Sequence[Step]) -> bool:
        """Renames and deletions that no one waits for. They are not synced, and a failure is only noted."""
        try:
            if steps:
                self._announce(False)
                self._move([(str(source), target) for source, target in steps])
        except OSError as error:
            self.report(error)
            return False
        return True

    def _made(self, folder: str) -> str:
        path = self.path(folder)
        if not os.path.isdir(path):
            parent = self._made(os.path.dirname(folder)) if folder else self.data
            make_folder(path)
            sync_folder(parent)
        return path

    def _draft(self, data: bytes) -> str:
        name = random_id()
        with open(f"{self._made('tmp')}/{name}", "xb", opener=private) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        return "tmp/" + name

    def _move(self, moves: Iterable[Sequence[str]]) -> Set[str]:
        """Gives the folders that have changed. A move whose source is gone has been made before."""
        changed = set()
        for source, target in moves:
            if target:
                self._made(os.path.dirname(target))
            with contextlib.suppress(FileNotFoundError):
                if target:
                    replace_file(self.path(source), self.path(target))
                    self._note(target, True)
                else:
                    os.unlink(self.path(source))
            self._note(source, False)
            changed |= {os.path.dirname(source), os.path.dirname(target)}
        return changed - {"", "tmp"}

    def _sync(self, folders: Iterable[str]) -> None:
        try:
            for folder in folders:
                sync_folder(self.path(folder))
        except OSError as error:
            doubt = Text(
                ". It may have been done all the same: look before you repeat it.",
                "。操作可能已经完成，请先查看再重试。",
            )
            raise OutcomeUnknown(self.report(error).text + doubt) from None

    def _note(self, path: str, is_there: bool) -> None:
        folder, _, name = path.rpartition("/")
        if folder in self._folders and ENTRY_NAME.fullmatch(name):
            self._folders[folder].note(name, is_there)

    def _finish_plan(self) -> None:
        try:
            with open(self.path("plan.json"), "rb") as file:
                moves = as_dict(json_or(file.read())).get("moves")
        except FileNotFoundError:
            return
        if not isinstance(moves, list):  # Its drafts may be all that is left of something.
            drafts = [("tmp/" + name, "damaged/draft_" + name) for name in self.list("tmp")]
            self._move([*drafts, ("plan.json", random_id("damaged/plan.json.", 2))])
            return
        sync_folder(self.root)
        for folder in self._move(moves):
            with contextlib.suppress(FileNotFoundError):
                sync_folder(self.path(folder))
        os.unlink(self.path("plan.json"))
        sync_folder(self.root)

    def _clear_drafts(self) -> None:
        with contextlib.suppress(OSError):  # On a read-only disk they do no harm.
            for name in () if "plan.json" in self.list(".") else self.list("tmp"):
                os.unlink(self.path("tmp/" + name))


def is_whole(row: Json, kind: str) -> bool:
    return all(name in row and isinstance(row[name], types) for name, types in ROW_FIELDS[kind].items())


# ---- From format 1 ---------------------------------------------------------------------------------------------------
# Format 1 was two journals of JSON lines: a header, and then lists of changes to tables. Each journal is kept under
# another name, and its place is taken by a header alone, at which an older release refuses to write. While that header
# names the kept file, the copying is unfinished, and can be done again from the start.

JOURNALS = ("post.jsonl", "notes.jsonl")


def read_header(path: str) -> Optional[Json]:
    try:
        with open(path, "rb") as file:
            header = as_dict(json_or(file.readline(KB).lstrip(codecs.BOM_UTF8)))
    except FileNotFoundError:
        return None
    if isinstance(header.get("format"), int) and header["format"] > FORMAT:
        raise newer_release(path)
    return header


def upgrade_journal(store: Store, name: str) -> bool:
    """False if there is no journal, and no room for the header either."""
    path = os.path.join(store.data, name)
    header = read_header(path)
    if header == {"format": FORMAT}:
        return True
    try:
        with contextlib.closing(FileLock(path + ".lock")):  # An older process may be writing.
            header = read_header(path)
            if header is not None and header.get("format") != FORMAT:
                header = {"format": FORMAT, "copying": f"{name}.format-1-{digest(str(header.get('id')), 6)}"}
                keep_copy(path, os.path.join(store.data, header["copying"]))
                write_atomically(path, [encode_row(header)])
            if header and "copying" in header:
                for step in steps_from_format_1(read_journal(os.path.join(store.data, header["copying"]))):
                    total, free = disk_space(store.data)
                    if total and free < len(step.source) + 8 * BLOCK:  # `status` needs a few, to be able to tell of it.
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                    store.commit([step])
                log.note(name, f"is now in data/post/, and the old file is kept as {header['copying']}")
            write_atomically(path, [encode_row({})])
    except OSError:
        if header is None:
            return False
        raise
    return True


def keep_copy(path: str, copy: str) -> None:
    try:
        os.link(path, copy)  # It takes no room.
    except OSError:
        if not (os.path.exists(copy) and os.path.samefile(path, copy)):
            with open(path, "rb") as file:
                write_atomically(copy, iter(lambda: file.read(CHUNK), b""))


def read_journal(path: str) -> Dict[str, Dict[str, Json]]:
    tables: Dict[str, Dict[str, Json]] = collections.defaultdict(dict)
    with open(path, "rb") as file:
        for number, line in enumerate(itertools.islice(file, 1, None), 2):
            try:
                for verb, table, key, row in from_json(line) if line.strip() else ():
                    if verb == "del":
                        tables[table].pop(key, None)
                    elif verb == "put" or key in tables[table]:
                        tables[table][key] = {**(tables[table][key] if verb == "set" else {}), **row}
            except (ValueError, TypeError):
                log.note(os.path.basename(path), f"line {number} is damaged, and stays in that file alone")
    return tables


def steps_from_format_1(tables: Dict[str, Dict[str, Json]]) -> Iterator[Step]:
    """A row that is not whole goes where damaged files go."""
    for section, row in tables.pop("implied", {}).items():
        key = next(
            (key for key, user in tables["users"].items() if user.get("section") == section), digest(section, 12)
        )
        tables["users"][key] = {
            "name": row.get("user"),
            "section": section,
            **tables["users"].get(key, {}),
            "implied": True,
        }
    for table, rows in tables.items():
        kind, _, owner = str(table).partition("/")
        kind = {"box": "mail", "hooks": "deliveries"}.get(kind, kind)
        for number, (key, row) in enumerate(rows.items() if kind in ROW_FIELDS else (), 1):
            folder = f"{kind}/{owner}".rstrip("/")
            try:
                step = convert_row(folder, number, key, row) if is_whole(row, kind) else None
            except (ValueError, TypeError, OverflowError):
                step = None
            is_safe = step and re.fullmatch(rf"users/\w+\.json|\w+(/\w+)?/{ENTRY_NAME.pattern}", step.target, re.A)
            yield (
                step
                if step and is_safe
                else Step(encode_row(row), f"damaged/{kind}_{digest(f'{table}{key}', 12)}.json")
            )


def convert_row(folder: str, number: int, key: str, row: Json) -> Step:
    if folder == "users":
        is_removed = not (row["section"] or row.get("registered"))
        kept = {name: value for name, value in row.items() if name != "registered"}
        return Step(encode_row({**kept, "removed": is_removed}), f"users/{key}.json")
    if folder == "tasks":
        return put(folder, Entry(number, key, row["from"], row["to"], row["status"]), row)
    if folder == "reminders":
        return put(folder, Entry(number, key, row["from"], due_tag(row["due"]), "waiting"), row)
    if folder == "deliveries":
        return put(folder, Entry(number, row["message"], row["to"], row["kind"], "waiting"), row)
    if folder.startswith("notes/"):
        return put(folder, Entry(number, key, folder.partition("/")[2], "note", "kept"), row)
    state = RECALLED if row.get("recalled") else READ if row.get("read") else unread_from(row.get("offset", 0))
    letter = {name: value for name, value in row.items() if name not in ("to", "seq", "read", "offset", "recalled")}
    return put(folder, Entry(row.get("seq", number), key, row["from"], row["type"], state), letter)


# ======================================================================================================================
# Post office
# ======================================================================================================================
# The directory, mail, deliveries, reminders, tasks and notes, each over the one Store. Their methods are operations:
# `PostOffice.run` calls one in a thread with the store open. They know users, and nothing of doors.
#
# A message is unread, then taken, and read only once its reader has the answer. Whoever has taken some holds the
# mailbox's reader lock, so if they die, the next to look finds that lock free, and makes them unread again.

MAX_REGISTERED = 200  # Agents that have named themselves.
MAX_OPEN = 100  # Open tasks, and waiting reminders, of one creator.
MAX_LISTED_BYTES = 2 * MB  # Of the messages in one listing.
UNREAD, TAKEN, READ, RECALLED = "unread", "taken", "read", "recalled"  # The first two may end in -OFFSET.
FAILED = "failed"  # In a contact's mailbox, where "read" is what its service has taken.
SPENT = (READ, RECALLED, FAILED)
QUEUED = ("waiting", "started")  # The states of a delivery that is yet to be made.
MAX_QUEUED = 2000
MAX_ADDRESS = 500  # Characters in `to`.
# The ways in which people name a recipient, without case or spaces.
THE_OTHER = re.compile(
    r"|对方|对面|对端|[你他她它]|另.{1,4}|(the)?(other(one|side|speaker)?|peer|sender)|you|him|her|them"
)
ONESELF = ("me", "myself", "我", "自己", "我自己")
HOUSEHOLD = re.compile(r"全家人?|家里?人|每个人|所有的?(房间|音箱|小智)|everybody|(the)?(whole)?family")
A_SPEAKER = re.compile(
    r"(?:在|the|小智|speakerinthe|我的?|my)?(.+?)(?:那边|里)?(?:的?(?:那个)?(?:小智|音箱|手机)|('s)?(?:speaker|xiaozhi|phone))?"
)
COUPLE = re.compile("(爸爸?|爷爷|外公|姥爷)(妈妈?|奶奶|外婆|姥姥)")  # They are said with no "and".
AND = re.compile(r",?and|以?及|还有|[和跟与、,;&+/]")


def unread_from(offset: int) -> str:
    return f"{UNREAD}-{offset}" if offset else UNREAD


def due_tag(due: float) -> str:
    return str(math.ceil(due * 1000))


def peers_of(name: str, people: Mapping[str, User]) -> List[User]:
    own = fold(name)
    return [user for key, user in people.items() if key not in (ADMIN, own)]


def list_names(people: Iterable[User]) -> str:
    return ", ".join(user.name for user in people) or "-"


def some_names(people: Iterable[User], room: int = 300) -> str:
    """As many whole names as fit into so many bytes."""
    names = list_names(people)
    count = fitting(names, room)
    return names if count == len(names) else names[:count].rpartition(",")[0] + "…"


def best_fits(words: str, items: Sequence[T], text_of: Callable[[T], str]) -> List[T]:
    """Those that are these words; or else those that hold them; or else those that hold each of them."""

    def terms(text: str) -> str:
        found = re.findall(r"[a-z]+|\d+|\w", simplified(unicodedata.normalize("NFKC", text).lower()))
        return f" {' '.join(re.sub('(?<=..)e?s$|(?<=..)e$', '', term) for term in found) or text} "

    wanted, texts = terms(words), [terms(text_of(item)) for item in items]
    each = {f" {term} " for term in wanted.split()}
    tests = (wanted.__eq__, lambda text: wanted in text, lambda text: all(term in text for term in each))
    return next(filter(None, (list(itertools.compress(items, map(test, texts))) for test in tests)), [])


def name_taken(name: str, section: str) -> Fault:
    return Fault(f"The name {name} belongs to [{section}].", f"名称 {name} 属于 [{section}]。")


def too_many_open() -> Fault:
    return Fault(f"You already have {MAX_OPEN} waiting. Cancel some.", f"你已有 {MAX_OPEN} 项未完成，请先取消一些。")


class Directory:
    """Who there is, and which mailbox is whose. A user is written down once there is something to lose."""

    # What must agree for a record to be a user's, the surest first. A removed user is known only by the first two.
    LIKENESSES = "name,section,address name,address name,section address name section keys".split()

    def __init__(self, store: Store, config: Config, is_bridge: bool) -> None:
        self.config = config
        self.people: Dict[str, User] = {}  # By folded name. Replaced, never changed, so the loop may read it.
        self._store = store
        self._is_bridge = is_bridge
        self._records: Dict[str, Json] = {}
        self.seat()

    def load(self) -> None:
        read, names = self._store.read, "\n".join(self._store.list("users"))
        keys = sorted(set(re.findall(r"^(\w+)(?:\.spare)?\.json$", names, re.M)))
        records = {key: read(f"users/{key}.json") or read(f"users/{key}.spare.json") for key in keys}
        self._records = {key: record for key, record in records.items() if record}
        self.seat()

    def seat(self) -> None:
        """Give each user of the config the mailbox that was theirs, or else a new one."""
        roster = dict(self.config.roster)
        if self.config.implied is not None and not self._is_bridge:  # We may lack the variables that `run` was given.
            for record in self._records.values():
                if record.get("implied") and not record.get("removed"):
                    roster.setdefault(record["section"], User("", record["name"], record["section"]))
        free, seated = dict(self._records), {}
        for rank, likeness in enumerate(map(split_words, self.LIKENESSES)):
            traits = {
                self._traits(record, likeness): key
                for key, record in free.items()
                if rank < 2 or not record.get("removed")
            }
            for section, user in roster.items():
                wanted = self._traits(user._asdict(), likeness)
                key = traits.get(wanted, "")
                if section in seated or not wanted[0] or key not in free:
                    continue
                is_newcomer = likeness == ("section",) and user.address and free[key].get("address")  # Both differ.
                if not is_newcomer:
                    seated[section] = user._replace(id=key, label=free.pop(key).get("label", ""))
        people = {ADMIN: User(ADMIN, ADMIN)}
        for section, user in roster.items():
            people.setdefault(
                fold(user.name), seated.get(section) or user._replace(id=self._new_id(section + user.name))
            )
        for key, record in free.items():
            if not (record["section"] or record.get("removed")):
                people.setdefault(fold(record["name"]), User(key, record["name"], label=record.get("label", "")))
        if list(people.items()) != list(self.people.items()):
            self.people = people

    @staticmethod
    def _traits(record: Json, likeness: Words) -> Words:
        return tuple(fold(str(record.get(trait, ""))) for trait in likeness)

    def _new_id(self, seed: str) -> str:
        key = digest(seed, 12)
        return self._new_id(key) if key in self._records else key

    def _save(self, records: Dict[str, Json]) -> None:
        changed = {key: record for key, record in records.items() if key != ADMIN and record != self._records.get(key)}
        if changed:
            copies = itertools.product(changed, (".json", ".spare.json"))  # Losing one would lose a whole mailbox.
            self._store.commit([Step(encode_row(changed[key]), f"users/{key}{ending}") for key, ending in copies])
            self._records.update(changed)
            self.seat()

    def _record_of(self, user: User) -> Json:
        known = self._records.get(user.id, {})
        is_implied = user.section in (self.config.implied or ()) or (
            user.section not in self.config.roster and known.get("implied")
        )
        address = user.address or known.get("address", "")  # A variable that we lack changes nothing.
        return {
            "name": user.name,
            "section": user.section,
            "label": user.label,
            "address": address,
            "keys": user.keys,
            "implied": bool(is_implied),
            "removed": False,
        }

    def enrol(self, *users: User) -> None:
        self._save({user.id: self._record_of(user) for user in users if user.id not in self._records})

    def follow_config(self, is_sure: bool) -> None:
        """Write down renames while both names are known. Only a process that `is_sure` of the config notes removals."""
        seated = {user.id: user for user in self.people.values()}
        known = [
            user for user in seated.values() if user.id in self._records or user.section in (self.config.implied or ())
        ]
        records = {
            user.id: self._record_of(user)
            for user in known
            if is_sure or not self._records.get(user.id, {}).get("removed")
        }
        if is_sure:
            gone = {key: record for key, record in self._records.items() if record["section"] and key not in seated}
            records.update((key, {**record, "removed": True}) for key, record in gone.items())
        self._save(records)

    def rename(self, key: str, now: User) -> None:
        """For an edit that may have changed all that a user is known by."""
        if key in self._records:
            self._save({key: self._record_of(now._replace(id=key, label=self._records[key].get("label", "")))})

    def remove(self, user: User) -> None:
        if user.id in self._records:
            self._save({user.id: {**self._records[user.id], "removed": True}})

    def register(self, name: str, label: str, trusted: bool) -> User:
        """Name an agent. Only one that the owner started (`trusted`) may take the name of an [agent]."""
        name = check_user(name)
        known = self.people.get(fold(name))
        if known and known.section and not (trusted and known.kind == "agent"):
            raise name_taken(name, known.section)
        if not known and sum(not user.section for user in self.people.values()) > MAX_REGISTERED:
            raise Fault(f"There are already {MAX_REGISTERED} agents.", f"已经有 {MAX_REGISTERED} 个智能体了。")
        earlier = (key for key, record in self._records.items() if record["name"] == name and not record["section"])
        user = known or User((trusted and next(earlier, "")) or self._new_id(name), name)
        user = user._replace(label=one_line(label, 100) or user.label)
        self._save({user.id: self._record_of(user)})
        return user

    def user(self, name: str) -> User:
        user = self.people.get(fold(name))
        if user is None and not name:
            raise Fault("Call agent_register first, to say who you are.", "请先调用 agent_register 说明你是谁。")
        if user is None:
            name, names = clip(name, MAX_NAME), some_names(self.people.values())
            raise Fault(f"There is no user {name}. The users are: {names}.", f"没有用户 {name}。现有用户：{names}。")
        return user

    def by_id(self, key: str) -> User:
        """Also one who is no longer there."""
        present = (user for user in self.people.values() if user.id == key)
        return next(present, None) or User(key, self._records.get(key, {}).get("name", "?"))

    def is_removed(self, key: str) -> bool:
        is_back = any(user.id == key for user in self.people.values())
        return bool(self._records.get(key, {}).get("removed")) and not is_back

    def household(self) -> List[User]:
        return [user for user in self.people.values() if user.kind in ("endpoint", "contact")]

    def followers(self, user: User) -> List[User]:
        contacts = (each for each in self.people.values() if each.follows)
        return [contact for contact in contacts if any(map(user.is_called, contact.follows))]

    def _called(self, sender: User, name: str) -> List[User]:
        """Whom one folded name may mean. Each way of reading it counts only if those before it find no one."""

        def answering(name: str) -> List[User]:
            return [user for user in self.people.values() if user.is_called(name)]

        if name in self.people:
            return [self.people[name]]
        room, _, occupant = name.partition("的")
        found = A_SPEAKER.fullmatch(name)
        plain = found.group(1) if found else ""
        return (
            answering(name)
            or [user for user in answering(room) if occupant and user.is_called(occupant)]
            or answering(plain)
            or answering(plain * 2 * (plain in "爸妈爷奶哥姐弟妹"))
            or [sender] * (name in ONESELF)
        )

    def _readings(self, sender: User, names: str) -> List[List[User]]:
        """Up to two of the ways in which this is a list of names. One that is a name itself is not split."""
        readings = [[user] for user in self._called(sender, names)]
        names = COUPLE.sub(r"\1和\2", names)
        for joint in AND.finditer("" if readings else names[: MAX_NAME + 20]):
            firsts = self._called(sender, names[: joint.start()])
            rests = self._readings(sender, names[joint.end() :]) if firsts else []
            readings += [[first, *rest] for first in firsts for rest in rests]
        return readings[:2]

    def recipients(self, sender: User, to: str) -> List[User]:
        if fold(to) in self.people:
            return [self.people[fold(to)]]
        to = ", ".join(map(str, as_list(json_or(to)))) or to  # A model may give several as a list.
        wanted, peers = fold(unquoted(to)), peers_of(sender.name, self.people)
        readings = self._readings(sender, wanted) if 0 < len(wanted) <= MAX_ADDRESS else []
        if len(readings) == 1:
            return list(dict.fromkeys(readings[0]))
        listed = AND.split(wanted[:MAX_ADDRESS])
        strangers = [name for name in listed if not self._called(sender, name)]
        if 0 < len(strangers) < len(listed):
            to = ", ".join(strangers)
        to, names = clip(to, MAX_NAME), some_names(peers or [self.people[ADMIN]])
        if readings:
            names = some_names(user for user in self.people.values() if (user in readings[0]) != (user in readings[1]))
            raise Fault(f"{to} may mean more than one. Choose from: {names}.", f"“{to}”不止一个，请从中选：{names}。")
        if HOUSEHOLD.fullmatch(simplified(wanted)) and set(peers) & set(self.household()):
            return [user for user in self.household() if user in peers]
        if peers and (wanted in EVERYONE or (len(peers) == 1 and THE_OTHER.fullmatch(wanted))):
            return peers
        if not wanted:
            raise Fault(f"Say whom it is for, in `to`: {names}.", f"请在 to 里写明收件人：{names}。")
        raise Fault(f"There is no user {to}. You can reach: {names}.", f"没有用户 {to}。可以发给：{names}。")


def new_letter(sender: User, content: str, kind: str, extra: Json) -> Json:
    if not content.strip():
        raise Fault("The message is empty. Give its words.", "消息内容为空，请给出要说的话。")
    if max(len(content), len(to_json(extra))) > MAX_CONTENT:
        raise Fault(f"A message may have {MAX_CONTENT} characters.", f"消息最多 {MAX_CONTENT} 个字符。")
    letter = {"id": random_id("msg_"), "type": kind, "from": sender.id, "content": content, "time": int(time.time())}
    return {**letter, **{key: value for key, value in extra.items() if value}}


def box_of(user: User) -> str:
    return "mail/" + user.id


class Mail:
    """Sending, and the room in mailboxes."""

    def __init__(self, store: Store, directory: Directory) -> None:
        self._store = store
        self._directory = directory
        self.quiet: Dict[str, float] = {}  # By user: until when there is no news to tell them of, unless mail comes.

    def _excess(self, user: User, coming: int = 0) -> Optional[List[Entry]]:
        """The oldest read messages that must go, for one more of so many bytes. None if that would not be enough."""
        box, settings = self._store.folder(box_of(user)), self._directory.config.bridge
        count, size, spent = len(box.names) + bool(coming), box.size + coming, []
        for entry in map(Entry.of, box.names):
            if count <= settings.mailbox_size and size <= settings.mailbox_bytes:
                break
            if not entry.state.startswith(UNREAD):
                count, size = count - 1, size - entry.size
                spent.append(entry)
        return None if coming and (count > settings.mailbox_size or size > settings.mailbox_bytes) else spent

    def with_room(self, users: Sequence[User], letter: Json) -> List[User]:
        found = [user for user in users if self._excess(user, len(encode_row(letter))) is not None]
        if len(encode_row(letter)) > self._directory.config.bridge.mailbox_bytes:
            raise Fault("The message is larger than a whole mailbox. Shorten it.", "消息比整个信箱还大，请缩短。")
        if not found:
            names = some_names(users)
            raise Fault(f"The mailbox of {names} is full of unread mail.", f"{names} 的信箱已满，全是未读消息。")
        return found

    def trim(self, user: User) -> None:
        self._drop([(box_of(user), entry) for entry in self._excess(user) or () if entry.state in SPENT])

    def _drop(self, spent: Sequence[Tuple[str, Entry]]) -> None:
        """What a hook is yet to be given stays, unless the queue is so long that nothing can be working on it."""
        queue, steps = self._store.folder("deliveries"), []
        for folder, entry in spent:
            owed = [each for each in queue.entries(entry.id) if folder == "mail/" + each.owner and each.state in QUEUED]
            if not owed or len(queue.names) > MAX_QUEUED:
                steps += [delete(folder, entry), *(delete("deliveries", each) for each in owed)]
        self._store.tidy(steps)

    def spare_the_disk(self, steps: Sequence[Step]) -> None:
        """History must not fill a small disk: when room is short, the oldest of it pays for what is to be written."""
        written, moved = sum(len(step.source) + BLOCK for step in steps), {step.source for step in steps}
        if reserves_left(self._store.root, written) >= 1:
            return
        history = [("tasks", entry) for entry in self._store.folder("tasks").entries() if entry.state in ENDED]
        history += [(folder, entry) for folder, entry in self.everywhere() if entry.state in SPENT]
        history = [pair for pair in history if delete(*pair).source not in moved]
        history.sort(key=lambda pair: pair[1].number)
        freed = itertools.accumulate(entry.size + BLOCK for _, entry in history)
        self._drop(history[: bisect.bisect(list(freed), 2 * written) + 1])

    def everywhere(self, mark: str = "") -> Iterator[Tuple[str, Entry]]:
        for folder in ("mail/" + key for key in self._store.list("mail") if key.isalnum()):
            yield from ((folder, entry) for entry in self._store.folder(folder).entries(mark))

    def post(
        self, letter: Json, users: Sequence[User], also: Sequence[Step] = (), kept_at: str = "", broken: object = None
    ) -> None:
        """Put a letter into these mailboxes and their followers', as one change with `also`.

        If it is a file already, the last user gets that. `broken` is a user's id and a hook that is left out.
        """
        copies = dict.fromkeys(users, letter)
        for user in users:
            for follower in self._directory.followers(user):
                if (follower.id, PUSH) != broken:
                    copies.setdefault(follower, {**letter, "copy_of": user.id})
        self._directory.enrol(*copies.keys() - set(users))
        number = self._store.next_number("deliveries", *map(box_of, copies))
        entry, steps = Entry(number, letter["id"], letter["from"], letter["type"], UNREAD), list(also)
        for user, row in copies.items():
            copy = put(box_of(user), entry, row)
            steps.append(copy._replace(source=kept_at) if kept_at and user is users[-1] else copy)
            for kind in (kind for kind in user.hooks if (user.id, kind) != broken):
                delivery = {"to": user.id, "kind": kind, "message": entry.id}
                steps.append(put("deliveries", Entry(number, entry.id, user.id, kind, "waiting"), delivery))
            self.quiet.pop(user.id, None)
        with contextlib.suppress(OSError):
            self.spare_the_disk(steps)
        self._store.commit(steps)
        with contextlib.suppress(OSError):  # It has been sent, whatever comes of this.
            for user in copies:
                self.trim(user)

    def _last_sender(self, user: User, reply_to: str) -> List[User]:
        """Of the message that is being answered: the one named, or else the last that they have heard."""
        letters = [e for e in self._store.folder(box_of(user)).entries("message") if e.state != RECALLED]
        letters = [entry for entry in letters if entry.owner != user.id]
        letters.sort(key=lambda entry: (entry.id == reply_to, entry.state != UNREAD))
        return [self._directory.user(self._directory.by_id(entry.owner).name) for entry in letters[-1:]]

    def addressees(self, sender: User, to: str, reply_to: str) -> List[User]:
        is_reply = THE_OTHER.fullmatch(fold(to)) and not any(u.is_called(to) for u in self._directory.people.values())
        return (is_reply and self._last_sender(sender, reply_to)) or self._directory.recipients(sender, to)

    def send(self, sender: User, to: str, content: str, extra: Json) -> Tuple[str, List[User], List[User]]:
        """Gives the message's id, those who got it, and those whose mailbox was full."""
        users = self.addressees(sender, to, extra.get("reply_to", ""))
        letter = new_letter(sender, content, "message", extra)
        reached = self.with_room(users, letter)
        self._directory.enrol(sender, *reached)
        self.post(letter, reached)
        return letter["id"], reached, [user for user in users if user not in reached]

    def sent_by(self, sender: User) -> List[Tuple[str, str]]:
        """The folder and name of each copy, in order."""
        sent = [(folder, entry.name()) for folder, entry in self.everywhere(sender.id) if entry.owner == sender.id]
        return sorted(sent, key=operator.itemgetter(1))

    def recall(self, sender: User, key: str, to: str, words: str) -> List[User]:
        """Take back a message; with no id, the last one that fits. Gives those who already have it."""
        sent = [(folder, Entry.of(name)) for folder, name in self.sent_by(sender) if key in name]
        sent = [(folder, entry) for folder, entry in sent if entry.tag in ("message", "reminder")]
        if not key:
            boxes = [box_of(user) for user in self._directory.recipients(sender, to)] if to else []
            sent = [
                (folder, entry) for folder, entry in sent if entry.state != RECALLED and (folder in boxes or not to)
            ]
            contents = (
                (entry.id, (self._store.row(folder, entry) or {}).get("content")) for folder, entry in reversed(sent)
            )
            key = next((key for key, content in contents if content is not None and fold(words) in fold(content)), "")
        copies, steps = [(folder, entry) for folder, entry in sent if entry.id == key], []
        if not copies:
            raise Fault(
                "You have sent no message like that. See read_messages action=list_outbox, or remind action=list.",
                "你没有发过这样的消息。可用 read_messages 的 list_outbox 或 remind 的 list 查看。",
            )
        for folder, entry in copies:
            for _, row in self._store.rows(folder, [entry]):
                steps += rewrite(
                    folder, entry, entry._replace(state=RECALLED), {**row, "content": "", "metadata": None}
                )
        self._store.commit(steps)
        late = (folder for folder, entry in copies if entry.state not in (RECALLED, UNREAD, FAILED))
        return [self._directory.by_id(folder.partition("/")[2]) for folder in late]

    def view(self, folder: str, state: str, row: Json) -> Json:
        """A message as the outside sees it, under the names that AgentBridge uses."""
        status = UNREAD if state.startswith(UNREAD) else state if state in SPENT else READ
        task = self._store.folder("tasks").find(str(row.get("task_id"))) if row["type"] == "task" else None
        to, shown = self._directory.by_id(folder.partition("/")[2]), task.state if task else status
        if to.kind == "contact" and folder.startswith("mail/"):
            shown = {UNREAD: "queued", READ: "delivered"}.get(status, status)
        return {
            "message_id": row["id"],
            "type": row["type"],
            "from": self._directory.by_id(row["from"]).name,
            "to": to.name,
            **({"copy_of": self._directory.by_id(row["copy_of"]).name} if "copy_of" in row else {}),
            "message": row["content"],
            "status": shown,
            "read": status not in (UNREAD, FAILED),
            "created_at": int(row["due"]) if "due" in row and folder.startswith("mail/") else row["time"],
            **{key: row[key] for key in ("task_id", "conversation_id", "reply_to", "metadata", "due") if key in row},
        }


class MailQuery(NamedTuple):
    """Which messages a reader asks for, and how much one answer can carry."""

    sender: str = ""
    conversation: str = ""
    limit: int = 500
    unread_only: bool = True
    room: int = MB
    show: Callable[[Json], Any] = dict  # What the reader is given for a message.


class Handout(NamedTuple):
    """Messages on their way to a reader."""

    user: User
    messages: List[Json]
    left: int
    states: Dict[str, str]  # By id: what each becomes once the reader has it.
    lock: contextlib.ExitStack


class Inboxes:
    """Reading, and telling users of what they have not read."""

    NOTICE_SECONDS = 60  # A model may pass over a notice, so it comes again; but not with each call of one turn.

    def __init__(self, store: Store, directory: Directory, mail: Mail) -> None:
        self.receipts: Deque[Tuple[Handout, bool]] = collections.deque()  # The loop adds to it.
        self._store = store
        self._directory = directory
        self._mail = mail
        self._told: Dict[str, Tuple[int, float]] = {}  # By user: the last number that they were told of, and when.
        self._unsaved: Dict[Tuple[str, str], str] = {}  # States that the disk would not take. Reading goes on.

    def _state(self, user: User, entry: Entry) -> str:
        return entry.state if entry.state == RECALLED else self._unsaved.get((user.id, entry.id), entry.state)

    def _mark(self, user: User, states: Dict[str, str]) -> None:
        box = self._store.folder(box_of(user))
        states = {**{key: state for (owner, key), state in self._unsaved.items() if owner == user.id}, **states}
        entries = [Entry.of(name) for name in box.names if name.split(".", 2)[1] in states] if states else []
        steps = [restate(box.path, e, states[e.id]) for e in entries if e.state not in (RECALLED, states[e.id])]
        is_saved = self._store.tidy(steps)
        for key, state in states.items():
            self._unsaved[user.id, key] = state
            if is_saved:
                del self._unsaved[user.id, key]

    def _lock_reader(self, user: User) -> Optional[contextlib.ExitStack]:
        """What holds the lock, or None if someone else has it. On a disk that cannot make one, we read without."""
        held = contextlib.ExitStack()
        try:
            with contextlib.suppress(OSError):
                held.callback(FileLock(self._store.path(f"{box_of(user)}/reader.lock"), 0).close)
        except Fault:
            return None
        return held

    def _restore(self, user: User) -> None:
        entries = self._store.folder(box_of(user)).entries("" if self._unsaved else TAKEN)
        states = {entry.id: self._state(user, entry) for entry in entries}
        self._mark(
            user, {key: state.replace(TAKEN, UNREAD) for key, state in states.items() if state.startswith(TAKEN)}
        )

    def _select(self, user: User, query: MailQuery, unread_only: bool) -> List[str]:
        """The names of the messages that are meant. Names, since there may be thousands, and few will be opened."""
        box = self._store.folder(box_of(user))
        lock = self._lock_reader(user) if any(box.entries(TAKEN)) else None
        if lock:
            with lock:
                self._restore(user)
        names = box.names[:]
        if unread_only and self._unsaved:
            names = [name for name in names if self._state(user, Entry.of(name)).startswith(UNREAD)]
        elif unread_only:
            names = [name for name in names if "." + UNREAD in name]
        if query.sender and fold(query.sender) != fold(user.name):
            senders = {sender.id for sender in self._directory.recipients(user, query.sender)}
            names = [name for name in names if Entry.of(name).owner in senders]
        if query.conversation:
            rows = self._store.rows(box.path, map(Entry.of, names))
            names = [entry.name() for entry, row in rows if row.get("conversation_id") == query.conversation]
        return names

    def has_unread(self, user: User, query: MailQuery) -> bool:
        return bool(self._select(user, query, True))

    def position(self, user: User, query: MailQuery) -> Tuple[int, int]:
        return len(self._select(user, query, True)), len(self._select(user, query, False))

    def reset(self, user: User, query: MailQuery) -> int:
        entries = [entry for entry in map(Entry.of, self._select(user, query, False)) if entry.state != RECALLED]
        self._store.commit([restate(box_of(user), entry, UNREAD) for entry in entries if entry.state != UNREAD], False)
        self._unsaved = {key: state for key, state in self._unsaved.items() if key[0] != user.id}
        return len(entries)

    def listing(self, user: User, query: MailQuery, outbox: bool) -> Tuple[List[Json], int]:
        """The newest messages of a box, oldest first and left unmarked, and how many there are in all."""
        found = (
            self._mail.sent_by(user) if outbox else [(box_of(user), name) for name in self._select(user, query, False)]
        )
        views, room, total = [], MAX_LISTED_BYTES, len(found)
        for folder, name in reversed(found[-query.limit :]):
            entry = Entry.of(name)
            room -= entry.size
            if room < 0:
                break
            row = self._store.row(folder, entry)
            total -= row is None
            views += [self._mail.view(folder, entry.state if outbox else self._state(user, entry), row)] if row else []
        return views[::-1], total

    def take(self, user: User, query: MailQuery) -> Optional[Handout]:
        """What the query asks for and has room for; a longer message in parts. None while an earlier answer is out."""
        unread = self._select(user, query, True)
        lock = self._lock_reader(user) if self._store.folder(box_of(user)).names else contextlib.ExitStack()
        if lock is None:
            return None
        with lock:
            others = () if query.unread_only else set(self._select(user, query, False)).difference(unread)
            wanted = [Entry.of(name) for name in (unread + sorted(others, reverse=True))[: query.limit]]
            shown = dict(self._as_many_as_fit(user, wanted, query))
            news = [entry for entry in wanted[: len(unread)] if entry in shown]
            states = {entry.id: shown[entry][1] for entry in news}
            undamaged = set(unread).intersection(self._store.folder(box_of(user)).names)
            left = len(undamaged) - list(states.values()).count(READ)
            self._mark(user, {entry.id: self._state(user, entry).replace(UNREAD, TAKEN) for entry in news})
            if unread and not (query.sender or query.conversation):  # The answer itself says whether there is more.
                self._told[user.id] = Entry.of(unread[-1]).number, time.monotonic()
            messages = [shown[entry][0] for entry in sorted(shown)]
            return Handout(user, messages, left, states, lock.pop_all() if states else lock)

    def _as_many_as_fit(
        self, user: User, entries: List[Entry], query: MailQuery
    ) -> Iterator[Tuple[Entry, Tuple[Json, str]]]:
        """Each with its view, and the state that it has once that is read."""
        room, is_first, failure = query.room, True, None
        for entry in entries:
            try:
                row = self._store.row(box_of(user), entry)
            except OSError as error:  # It stays unread, and keeps back no other.
                row, failure = None, self._store.report(error)
            if row is None:
                continue
            state, content = self._state(user, entry), row["content"]
            start, view = (
                int(state.partition("-")[2] or 0),
                {**self._mail.view(box_of(user), state, row), "message": ""},
            )
            room -= len(json_bytes(query.show(view))) + 40
            end = SECRETS.clear_cut(content, start + fitting(content, room, start))
            if not is_first and (end < len(content) or room < 4):
                return
            view["message"], is_first = content[start:end], False
            room -= len(json_bytes(view["message"]))
            yield entry, ({**view, "partial": True}, unread_from(end)) if end < len(content) else (view, READ)
        if failure and is_first:
            raise failure

    def settle_receipts(self) -> None:
        while self.receipts:
            handout, was_delivered = self.receipts[0]
            if was_delivered:
                self._mark(handout.user, handout.states)
                self._mail.trim(handout.user)
            else:
                self._told.pop(handout.user.id, None)
            self._restore(handout.user)
            self._mail.quiet.pop(handout.user.id, None)
            self.receipts.popleft()
            handout.lock.close()

    def unread(self, user: User, most: int) -> Tuple[List[Json], int]:
        """The newest of what is unread, left so, and how much there is."""
        names = self._select(user, MailQuery(), True)
        rows = self._store.rows(box_of(user), map(Entry.of, names[-most:]))
        return [self._mail.view(box_of(user), UNREAD, row) for _, row in rows], len(names)

    def notice(self, user: User, is_heard: bool) -> Tuple[List[Json], str]:
        """The reminders that have newly come; and a line about unread mail, if some is new or it is time again.

        What is unheard is not used up.
        """
        unread, now = self._select(user, MailQuery(), True), time.monotonic()
        if not unread:
            self._mail.quiet[user.id] = math.inf
            return [], ""
        latest, (up_to, told_at) = Entry.of(unread[-1]), self._told.get(user.id, (0, -math.inf))
        if latest.number <= up_to and now < told_at + self.NOTICE_SECONDS:
            self._mail.quiet[user.id] = told_at + self.NOTICE_SECONDS
            return [], ""
        due = [entry for entry in map(Entry.of, unread) if entry.tag == "reminder" and entry.number > up_to]
        reminders = [self._mail.view(box_of(user), UNREAD, row) for _, row in self._store.rows(box_of(user), due[-5:])]
        if is_heard:
            self._told[user.id], self._mail.quiet[user.id] = (latest.number, now), now + self.NOTICE_SECONDS
        count, sender = len(unread), clip(self._directory.by_id(latest.owner).name, 20)
        return reminders, tr(
            f"[You have {count} unread message(s), the latest from {sender}. Call read_messages.]",
            f"[你有 {count} 条未读消息，最新一条来自{sender}。请调用 read_messages。]",
        )


class Deliveries:
    """The queue of messages that a hook is yet to be given, in order for each user and kind.

    waiting -> gone, or failed -> mended, once a later one has worked. Only the last failure of each hook is kept.
    A command is "started" while it runs, since unlike a request it is never repeated on a guess.
    """

    def __init__(self, store: Store, directory: Directory, mail: Mail) -> None:
        self.failures: List[Json] = []  # The loop may read it.
        self._store = store
        self._directory = directory
        self._mail = mail

    def _entries(self, key: str, kind: str) -> List[Entry]:
        return [entry for entry in self._store.folder("deliveries").entries(key) if entry[2:4] == (key, kind)]

    def next(self, key: str, kind: str) -> Optional[Entry]:
        return next((entry for entry in self._entries(key, kind) if entry.state in QUEUED), None)

    def _letter(self, delivery: Entry) -> List[Tuple[Entry, Json]]:
        """None or one: a message that has been recalled, dropped or pushed is no longer owed."""
        box = self._store.folder("mail/" + delivery.owner)
        over = SPENT if delivery.tag == PUSH else (RECALLED,)
        entries = (entry for entry in box.entries(delivery.id) if entry.id == delivery.id and entry.state not in over)
        return list(self._store.rows(box.path, entries))

    def _striking(self, delivery: Entry) -> List[Step]:
        return [delete("deliveries", delivery._replace(state=state)) for state in QUEUED]

    def message(self, delivery: Entry) -> Optional[Json]:
        """None if there is nothing to deliver, and it has been struck off."""
        for entry, row in self._letter(delivery):
            return cast(Json, SECRETS.hide_within(self._mail.view("mail/" + delivery.owner, entry.state, row)))
        self._store.commit(self._striking(delivery), together=False)
        return None

    def restate(self, delivery: Entry, state: str) -> None:
        self._store.commit([restate("deliveries", delivery, state)])

    def mend(self, key: str, kind: str) -> None:
        self._store.tidy([restate("deliveries", e, "mended") for e in self._entries(key, kind) if e.state == FAILED])

    def succeed(self, delivery: Entry) -> None:
        pushed = self._letter(delivery) if delivery.tag == PUSH else []
        steps = [restate("mail/" + delivery.owner, entry, READ) for entry, _ in pushed]
        self._store.commit(steps + self._striking(delivery), together=False)
        self.mend(delivery.owner, delivery.tag)

    def fail(self, delivery: Entry, why: Text) -> None:
        user, kind = self._directory.by_id(delivery.owner), delivery.tag
        why = Text(*(diagnostic(words, 300) for words in (why.en, why.zh)))
        record = {
            "to": user.id,
            "kind": kind,
            "message": delivery.id,
            "time": int(time.time()),
            "why": [why.en, why.zh],
        }
        steps = [delete("deliveries", entry) for entry in self._entries(user.id, kind) if entry.state not in QUEUED]
        steps += [*self._striking(delivery), put("deliveries", delivery._replace(state=FAILED), record)]
        for entry, row in self._letter(delivery):
            steps += [restate(box_of(user), entry, FAILED)] if kind == PUSH else []
            if entry.tag != "notice":  # Or two broken hooks would tell each other for ever.
                words, name = one_line(row["content"], 40), user.name
                text = tr(f'Not delivered to {name}: "{words}". ', f"没有送达{name}：“{words}”。")
                if kind != PUSH:
                    text = tr(
                        f'"{words}" is in the mailbox of {name}, but its {kind} failed. ',
                        f"“{words}”已在{name}的信箱里，但 {kind} 通知失败。",
                    )
                letter = new_letter(user, text + str(why), "notice", {"reply_to": entry.id})
                self._mail.post(letter, [self._directory.by_id(entry.owner)], steps, broken=(user.id, kind))
                return
        self._store.commit(steps)

    def note_failures(self) -> None:
        folder = self._store.folder("deliveries")
        if "failures" not in folder.memo:
            rows = self._store.rows(folder.path, (entry for entry in folder.entries() if entry.state not in QUEUED))
            self.failures = folder.memo["failures"] = [{**row, "is_mended": e.state != FAILED} for e, row in rows]


class ReminderQuery(NamedTuple):
    """Which of a user's reminders are meant."""

    key: str = ""
    words: str = ""
    to: str = ""
    at: str = ""


Reminder = Tuple[Entry, Json]
EVERY_ONE = ("all", "*", "全部", "所有")  # In place of an id, or of words.
NOT_YOURS = Text("Only whoever set it can change it for others.", "只有设置它的人能替别人修改。")
REMINDER_FILLERS = re.compile(r"提醒我?|[那这]个|的|\b(?:reminders?|remind me|the|my|to|about)\b", re.I)


def due_of(reminder: Reminder) -> Due:
    """The name has the time, so that moving a timer or a repeat on needs no room."""
    entry, row = reminder
    return Due(int(entry.tag) / 1000, Schedule(**row["repeat"]) if row.get("repeat") else None, bool(row.get("timer")))


class Reminders:
    """A reminder waits, and then becomes mail. A timed call is a "call", and then "running" until its outcome is known.

    Whichever process looks first delivers a reminder. Only the bridge starts calls.
    """

    LATEST_CALL = 5 * MINUTE
    MAX_UNREAD = 3  # Of one that repeats. Older ones say nothing more, and would fill the mailbox.

    def __init__(self, store: Store, directory: Directory, mail: Mail, is_bridge: bool) -> None:
        self.started: Deque[Reminder] = collections.deque()  # Calls for the loop to make.
        self._store = store
        self._directory = directory
        self._mail = mail
        self._ours = ("waiting", "call", "running") if is_bridge else ("waiting",)
        self._running: Set[str] = set()
        self._next_due = math.inf
        self._boot_moment: Optional[float] = None  # When we last looked.
        self._zone = ""  # Likewise.
        self._backoff = Backoff("a reminder is held up", longest=30)
        self._stuck: Set[str] = set()  # Those that the disk failed on. They wait, and keep back no other.
        self._retry_at = 0.0

    def _whom(self, sender: User, to: str) -> List[User]:
        is_for_all = fold(to) in EVERYONE or HOUSEHOLD.fullmatch(simplified(fold(to)))
        household = self._directory.household() if is_for_all and sender.kind != "agent" else []
        if household:
            return household
        try:
            return self._directory.recipients(sender, to) if fold(to) else [sender]
        except Fault as fault:
            raise Fault(fault.text + Text(" Without `to`, it comes here.", "不填 to 则在这里提醒。")) from None

    def _by_time(self) -> List[Entry]:
        folder = self._store.folder("reminders")
        if not folder.memo:
            folder.memo["by time"] = sorted((e for e in folder.entries() if e.tag.isdigit()), key=lambda e: int(e.tag))
        return cast(List[Entry], folder.memo["by time"])

    def _view(self, reminder: Reminder, keys: Sequence[str] = ()) -> Json:
        due, row = due_of(reminder), reminder[1]
        view = self._mail.view("reminders/", UNREAD, {**row, "due": due.moment})
        view["to"] = list_names(map(self._directory.by_id, keys or row["for"]))
        if due.repeat:
            view["repeat"] = str(due.repeat.words())
        if due.is_timer:
            view["seconds_left"] = max(0, round(due.moment - time.time()))
        return {**view, **{key: value for key, value in row.get("call", {}).items() if key != "globs"}}

    def _save(self, entry: Entry, row: Json, due: Due, earlier: Optional[Entry] = None) -> Tuple[Json, List[User]]:
        timer = {"boot": boot_id(), "after_boot": due.moment - boot_moment()} if due.is_timer else None
        row = {**row, "due": due.moment, "repeat": due.repeat and due.repeat._asdict(), "timer": timer}
        row["zone"] = due.repeat and str(Family.zone)
        row, entry = {k: v for k, v in row.items() if v is not None}, entry._replace(tag=due_tag(max(0, due.moment)))
        self._store.commit(rewrite("reminders", earlier, entry, row) if earlier else [put("reminders", entry, row)])
        return self._view((entry, row)), list(map(self._directory.by_id, row["for"]))

    def set(
        self, sender: User, to: str, content: str, due: Due, call: Optional[Json] = None
    ) -> Tuple[Json, List[User]]:
        span = spoken_span(due.moment - time.time())
        wordless = tr(f"Time is up ({span})", f"时间到了（{span}）") if due.is_timer else tr("Time is up", "时间到了")
        extra = {"call": call, "is_wordless": not content.strip()}
        letter = new_letter(sender, content.strip() or wordless, "reminder", extra)
        users = self._mail.with_room(self._whom(sender, to), letter) if call is None else [sender]
        if sum(entry.owner == sender.id for entry in self._by_time()) >= MAX_OPEN:
            raise too_many_open()
        self._directory.enrol(sender, *users)
        entry = Entry(self._store.next_number("reminders"), letter["id"], sender.id, "", "call" if call else "waiting")
        return self._save(entry, {**letter, "for": [user.id for user in users]}, due)

    def _find(self, user: User, query: ReminderQuery) -> List[Reminder]:
        """Of those that a user has set or will get."""

        def all_about(reminder: Reminder) -> str:
            row = reminder[1]
            is_alarm = row.get("is_wordless") or re.search("起床|叫|wake", row["content"])
            kinds = "倒计时器 定时器 timer" if "timer" in row else "闹钟 alarm" if is_alarm else ""
            kinds *= "call" not in row
            return f"{self._view(reminder)['to']} {row['content']} {kinds}"

        entries = (entry for entry in self._by_time() if entry.state != "running")
        found = [pair for pair in self._store.rows("reminders", entries) if user.id in (pair[0].owner, *pair[1]["for"])]
        if query.key and fold(query.key) not in EVERY_ONE:
            return [pair for pair in found if pair[0].id == query.key]
        if fold(query.to) not in ("", *EVERYONE):
            wanted = {each.id for each in self._whom(user, query.to)}
            found = [pair for pair in found if wanted.intersection(pair[1]["for"])]
        found = [pair for pair in found if not query.at or TimePhrase(query.at, time.time()).picks(due_of(pair))]
        words = REMINDER_FILLERS.sub(" ", query.words[:MAX_ADDRESS]).strip()
        if fold(words) in ("", *EVERY_ONE):
            return found
        return best_fits(words, found, lambda pair: pair[1]["content"]) or best_fits(words, found, all_about)

    def listing(self, user: User, query: Optional[ReminderQuery] = None) -> List[Json]:
        return list(map(self._view, self._find(user, query or ReminderQuery())))

    def _the_one(self, user: User, query: ReminderQuery) -> Reminder:
        found = self._find(user, query)
        if len(found) == 1:
            return found[0]
        lines = [
            f"{short_time(due_of(pair).moment)} {one_line(pair[1]['content'], 20)} ({pair[0].id})"
            for pair in found or self._find(user, ReminderQuery())
        ]
        names = "; ".join(lines[:5]) + "…" * (len(lines) > 5)
        if found:
            raise Fault(
                f"Several fit. Give more of its words, or msg_id: {names}",
                f"有多个符合，请说得更具体，或给出 msg_id：{names}",
            )
        others = Text(f" There are: {names}", f"现有：{names}") if names else Text()
        raise Fault(
            Text(
                "No such reminder is waiting; one that has come is set anew.",
                "没有这样的待发提醒；已经到点的请重新设置。",
            )
            + others,
            cause=Cause.MISSING,
        )

    def recall(self, user: User, query: ReminderQuery) -> List[Json]:
        """Gives those that went. Whoever did not set one takes only themselves off it."""
        is_all = fold(query.key or REMINDER_FILLERS.sub("", query.words)) in EVERY_ONE
        steps, views = [], []
        for entry, row in self._find(user, query) if is_all else [self._the_one(user, query)]:
            due, phrase = due_of((entry, row)), TimePhrase(query.at, time.time())
            if due.repeat and phrase.names_a_day():  # 明天不用了 must not end it for good.
                views.append(self._skip(user, (entry, row), phrase))
                continue
            leaving = [each.id for each in self._whom(user, query.to)] if query.to or entry.owner != user.id else []
            leaving = [key for key in row["for"] if key in (leaving or row["for"]) and user.id in (key, entry.owner)]
            rest = [key for key in row["for"] if key not in leaving]
            if not leaving:
                raise Fault(NOT_YOURS)
            steps += rewrite("reminders", entry, entry, {**row, "for": rest}) if rest else [delete("reminders", entry)]
            views.append(self._view((entry, row), leaving))
        self._store.commit(steps)
        return views

    def _skip(self, user: User, reminder: Reminder, phrase: TimePhrase) -> Json:
        (entry, row), due, now = reminder, due_of(reminder), time.time()
        if entry.owner != user.id and row["for"] != [user.id]:
            raise Fault(NOT_YOURS)
        repeat = cast(Schedule, due.repeat)
        skipped = moment = phrase.picks(due)
        while moment:
            repeat = repeat.excepting(repeat.day_of(moment), now)
            moment = phrase.picks(due._replace(repeat=repeat))
        view, _ = self._save(entry, row, Due(repeat.next_after(max(now, due.moment - 1)), repeat), entry)
        return {**view, "skipped": bool(skipped)}

    def move(self, user: User, query: ReminderQuery, when: str, call: Optional[Json] = None) -> Tuple[Json, List[User]]:
        """One that is named by its id may also get new words and recipients."""
        entry, row = reminder = self._the_one(user, query)
        if entry.owner != user.id and (row["for"] != [user.id] or (query.key and query.to)):
            raise Fault(NOT_YOURS)
        if call and to_json(call) != to_json(row.get("call")):
            raise Fault("To change what it runs, recall it and set another.", "要改执行的内容，请先取消再重新设置。")
        due = TimePhrase(when, time.time()).due(due_of(reminder)) if when else due_of(reminder)
        only_names_it = when and best_fits(query.words[:MAX_ADDRESS], [row["content"]], str)
        if query.key and query.words.strip() and not only_names_it:
            row = {**row, "content": new_letter(user, query.words, "", {})["content"], "is_wordless": None}
        elif row.get("is_wordless") and "call" not in row:
            row = {**row, "content": tr("Time is up", "时间到了")}
        if query.key and query.to and "call" not in row:
            users = self._whom(user, query.to)
            self._directory.enrol(*users)
            row = {**row, "for": [each.id for each in users]}
        return self._save(entry, row, due, entry)

    # When they are due

    def _has_clock_stepped(self) -> bool:
        return self._boot_moment is None or abs(boot_moment() - self._boot_moment) > 2

    def need_a_look(self) -> bool:
        """Any thread may ask."""
        return self._next_due < math.inf and (time.time() >= self._next_due or self._has_clock_stepped())

    def _follow_clock(self) -> None:
        """Keep each timer's length. A step that we did not see may be time that passed, unless the clock was unset."""
        was_seen, booted, boot, steps = self._boot_moment is not None, boot_moment(), boot_id(), []
        entries = [entry for entry in self._by_time() if was_seen or int(entry.tag) < CLOCK_FLOOR * 1000]
        for entry, row in self._store.rows("reminders", entries):
            timer = as_dict(row.get("timer"))
            if timer.get("boot") == boot and entry.state != "running":
                steps.append(self._retimed(entry, booted + timer["after_boot"]))
        self._store.commit([step for step in steps if step.source != step.target], together=False)
        self._boot_moment = booted

    def _follow_zone(self) -> None:
        """Keep each repeat's wall time when the setting is changed."""
        zone, now = str(Family.zone), time.time()
        for entry, row in list(self._store.rows("reminders", self._waiting())):
            due = due_of((entry, row))
            if due.repeat and row.get("zone", zone) != zone and due.moment > now:
                after = max(now, due.moment - DAY + 1)  # It may be set to start later.
                self._save(entry, row, due._replace(moment=due.repeat.next_after(after)), entry)
        self._zone = zone

    @staticmethod
    def _retimed(entry: Entry, moment: float) -> Step:
        return Step(f"reminders/{entry.name()}", f"reminders/{entry._replace(tag=due_tag(moment)).name()}")

    def _waiting(self) -> Iterator[Entry]:
        return (entry for entry in self._by_time() if entry.state in self._ours and entry.id not in self._running)

    def deliver_due(self) -> None:
        """One that fails stays due."""
        if time.monotonic() >= self._retry_at:
            self._stuck.clear()
        if self._has_clock_stepped() and not self._attempt("clock", self._follow_clock):
            return
        if "call" in self._ours and self._zone != str(Family.zone) and time.time() > CLOCK_FLOOR:
            self._attempt("zone", self._follow_zone)
        for entry in itertools.takewhile(lambda entry: int(entry.tag) <= time.time() * 1000, self._waiting()):
            self._attempt(entry.id, functools.partial(self._fire, entry))

    def _attempt(self, key: str, step: Callable[[], None]) -> bool:
        try:
            if key not in self._stuck:
                step()
        except OSError as error:
            self._backoff.report(self._store.report(error))
            if not self._stuck:
                self._retry_at = time.monotonic() + self._backoff.delay(self._directory.config.bridge)
            self._stuck.add(key)
        return key not in self._stuck

    def _fire(self, entry: Entry) -> None:
        for reminder in self._store.rows("reminders", [entry]):
            {"waiting": self._deliver, "call": self._start_call, "running": self._give_up_call}[entry.state](reminder)

    def _occurrence(self, reminder: Reminder, since: float) -> Tuple[Json, List[Step]]:
        """This one time of it; and the steps that remove it, or put a repeat on to its first time after `since`."""
        (entry, row), due = reminder, due_of(reminder)
        this = {**row, "due": due.moment, "repeat": None, "timer": None}
        if not due.repeat:
            return this, [delete("reminders", entry)]
        this["id"] = f"{entry.id}-{int(due.moment)}"
        return this, [self._retimed(entry, due.repeat.next_after(max(since, due.moment + 0.01)))]

    def _deliver(self, reminder: Reminder) -> None:
        """After downtime a repeat comes once. A plain one is only renamed, so it comes on a full disk too."""
        entry, row = reminder
        users = [self._directory.by_id(str(key)) for key in row["for"] or [entry.owner]]
        if row.get("repeat") or due_tag(row["due"]) != entry.tag:
            this, steps = self._occurrence(reminder, time.time())
            self._mail.post(this, users, steps)
            self._thin_out(entry.id, users)
        else:
            self._mail.post(row, users, kept_at=f"reminders/{entry.name()}")

    def _start_call(self, reminder: Reminder) -> None:
        entry, row = reminder
        running, steps = entry._replace(state="running"), [restate("reminders", entry, "running")]
        if row.get("repeat") and not self._directory.is_removed(entry.owner):  # Or no one could ever cancel it.
            this, steps = self._occurrence(reminder, time.time() - self.LATEST_CALL)
            running = running._replace(id=this["id"], size=len(encode_row(this)))
            steps.insert(0, put("reminders", running, this))
        self._store.commit(steps)
        self._running.add(running.id)
        self.started.append((running, row))

    def _give_up_call(self, reminder: Reminder) -> None:
        why = Text("The bridge stopped meanwhile, so it may or may not have run.", "桥接中途停止，不知道是否已执行。")
        self.end_call(reminder, why)

    def _thin_out(self, key: str, users: List[User]) -> None:
        for box in (box_of(user) for user in users if user.kind != "contact"):
            unread = [entry for entry in self._store.folder(box).entries(key + "-") if entry.state == UNREAD]
            self._store.tidy([delete(box, entry) for entry in unread[: -self.MAX_UNREAD]])

    def end_call(self, reminder: Reminder, failure: Optional[Text]) -> None:
        entry, row = reminder
        if failure:
            creator, when = self._directory.by_id(entry.owner), short_time(due_of(reminder).moment)
            what = one_line(row["content"], 60)
            text = tr(f'The timed call "{what}" of {when}: {failure}', f"{when} 的定时操作“{what}”：{failure}")
            self._mail.post(new_letter(creator, text, "notice", {}), [creator], [delete("reminders", entry)])
        else:
            self._store.commit([delete("reminders", entry)])
        self._running.discard(entry.id)

    def note_next(self) -> None:
        free = (entry for entry in self._waiting() if self._stuck.isdisjoint((entry.id, "clock")))
        self._next_due = next((int(entry.tag) / 1000 for entry in free), math.inf)
        if self._stuck:
            self._next_due = min(self._next_due, time.time() + self._retry_at - time.monotonic())
        else:
            self._backoff.reset()


STATUSES = {
    "pending": Text("pending", "等待中"),
    "running": Text("running", "进行中"),
    "completed": Text("completed", "已完成"),
    "failed": Text("failed", "失败"),
    "cancelled": Text("cancelled", "已取消"),
}
WORKER = "worker"
ASSIGNEE, ANYONE = "the assignee", "its creator, its assignee or the owner"
# From each status, where a task may go, and who may move it there. "Running" again reports progress.
TASK_MOVES: Dict[str, Dict[str, str]] = {
    "pending": {"running": ASSIGNEE, "completed": ASSIGNEE, "failed": ASSIGNEE, "cancelled": ANYONE},
    "running": {"running": ASSIGNEE, "completed": ASSIGNEE, "failed": ASSIGNEE, "cancelled": ANYONE},
    "completed": {},
    "failed": {},
    "cancelled": {},
}
ENDED = [status for status, moves in TASK_MOVES.items() if not moves]


def accepts(agent: object, creator: str) -> bool:
    """Whether an agent's worker, here or elsewhere, takes this creator's tasks."""
    return isinstance(agent, Agent) and not {fold(creator), "*"}.isdisjoint(map(fold, agent.accept_from))


Task = Tuple[Entry, Json]


class Tasks:
    """Beyond what is shown, one that a worker has taken holds `worker`: true for ours, or a remote one's id. Its
    `thread` has the conversation's id. A follow-up holds the id of the task it `follows`.
    """

    QUIET_SECONDS = HOUR  # After which a conversation is not continued.
    MAX_ENDED, MAX_ENDED_BYTES = 200, 4 * MB  # How much of their history is kept.

    def __init__(self, store: Store, directory: Directory, mail: Mail) -> None:
        self._store = store
        self._directory = directory
        self._mail = mail

    def _is_for_worker(self, entry: Entry, *others: User) -> bool:
        """Whether its assignee's worker takes tasks from its creator, and from these too."""
        agent = self._directory.config.sections.get(self._directory.by_id(entry.tag).section)
        return all(accepts(agent, user.name) for user in (self._directory.by_id(entry.owner), *others))

    def _entries(self, user: User) -> List[Entry]:
        """Their own, and those of the workers that they may use: people ask from whichever room they are in."""
        entries = self._store.folder("tasks").entries()
        return [e for e in entries if user.id in (e.owner, e.tag, ADMIN) or self._is_for_worker(e, user)]

    def _find(self, user: User, key: str) -> Task:
        for found in self._store.rows("tasks", (entry for entry in self._entries(user) if entry.id == key.strip())):
            return found
        raise Fault(
            "You have no task with that id. get_task without an id lists them.",
            "没有这个任务。get_task 不带 ID 可列出任务。",
        )

    def _in_question(self, user: User, as_assignee: bool = False) -> List[Task]:
        """The open tasks that someone who gives no id may mean. A follow-up is part of the task before it."""
        entries = [entry for entry in self._entries(user) if entry.state not in ENDED]
        own = [entry for entry in entries if user.id in (entry.tag, "" if as_assignee else entry.owner)]
        tasks = list(self._store.rows("tasks", own if own or as_assignee else entries))
        return [pair for pair in tasks if pair[1].get("follows") not in [entry.id for entry in entries]]

    def _view(self, task: Json) -> Json:
        view = {key: value for key, value in task.items() if key not in ("worker", "letter", "thread", "is_lost")}
        return {**view, **{key: self._directory.by_id(task[key]).name for key in ("from", "to")}}

    def follow_up(self, sender: User, to: str, text: str, extra: Json) -> Optional[Json]:
        """Make a message the next turn, if it is for a worker that is busy with its sender's task."""
        entries = [e for e in self._store.folder("tasks").entries(sender.id) if e.state not in ENDED]
        users = self._mail.addressees(sender, to, extra["reply_to"]) if entries else []
        entries = [e for e in entries if (e.owner, [e.tag]) == (sender.id, [user.id for user in users])]
        for entry, task in self._store.rows("tasks", filter(self._is_for_worker, reversed(entries))):
            agent = self._directory.config.sections[users[0].section]
            if task.get("worker") or task.get("follows") or (entry.state == "pending" and agent.worker):
                view = self.create(sender, users[0].name, text, {**extra, "follows": entry.id}, True)
                return {**view, "message_id": self._find(sender, view["task_id"])[1]["letter"]}
        return None

    def create(self, creator: User, to: str, text: str, extra: Json, expects_response: bool) -> Json:
        assignee, *others = self._directory.recipients(creator, to)
        if others:
            names = some_names([assignee, *others])
            raise Fault(f"A task goes to one user: {names}.", f"任务只能交给一个人：{names}。")
        if assignee.kind == "contact":
            name = assignee.name
            raise Fault(f"{name} cannot answer a task. Use send_message.", f"{name}无法回复任务，请用 send_message。")
        key = random_id("task-", 5)
        letter = new_letter(creator, text, "task", {**extra, "task_id": key})
        self._mail.with_room([assignee], letter)
        own_box, settings = self._store.folder(box_of(creator)), self._directory.config.bridge
        if expects_response and (
            len(own_box.names) >= settings.mailbox_size + MAX_OPEN or own_box.size > settings.mailbox_bytes
        ):
            self._mail.with_room([creator], letter)  # Outcomes pass a mailbox's limit, but not without end.
        if sum(entry.owner == creator.id and entry.state not in ENDED for entry in self._entries(creator)) >= MAX_OPEN:
            raise too_many_open()
        task = {"task_id": key, "from": creator.id, "to": assignee.id, "message": text, **extra}
        task.update(status="pending", result=None, expects_response=expects_response, letter=letter["id"])
        task.update(created_at=letter["time"], updated_at=letter["time"])
        self._directory.enrol(creator, assignee)
        entry = Entry(self._store.next_number("tasks"), key, creator.id, assignee.id, "pending")
        self._mail.post(letter, [assignee], [put("tasks", entry, task)])
        return self._view(task)

    def listing(self, user: User, most_ended: int = MAX_ENDED) -> List[Json]:
        """The last that have ended, and then all that are open."""
        entries = self._entries(user)
        ended, still_open = [e for e in entries if e.state in ENDED], [e for e in entries if e.state not in ENDED]
        return [self._view(task) for _, task in self._store.rows("tasks", ended[-most_ended:] + still_open)]

    def get(self, user: User, key: str) -> Optional[Json]:
        """With no id, the one that can be meant, if there is just one."""
        found = [self._find(user, key)] if key.strip() else self._in_question(user)
        return self._view(found[0][1]) if len(found) == 1 else None

    def has_moved(self, user: User, seen: Json) -> bool:
        return self.get(user, seen["task_id"]) != seen

    def reply(self, user: User, key: str, status: str, text: str, metadata: Optional[Json]) -> Json:
        found = [self._find(user, key)] if key.strip() else self._in_question(user, status != "cancelled")
        if len(found) != 1:
            names = "; ".join(f"{entry.id} {one_line(task['message'], 20)}" for entry, task in found[:5])
            several = Text(f"Give the task_id of one: {names}", f"有多个任务，请给出 task_id：{names}")
            raise Fault(several if found else Text("You have no open task.", "你没有未完成的任务。"))
        entry, task = found[0]
        mover, was = TASK_MOVES.get(entry.state, {}).get(status), STATUSES.get(entry.state, Text(entry.state))
        if mover is None:
            raise Fault(f"The task has already ended as {was.en}.", f"任务已经结束（{was.zh}）。")
        if mover == ASSIGNEE and user.id != task["to"]:
            name = self._directory.by_id(task["to"]).name
            raise Fault(
                f"Only {name} can report on it; its creator may cancel it.", f"只有{name}能汇报，派任务的人可以取消。"
            )
        if user.id not in (entry.owner, entry.tag, ADMIN):
            name = self._directory.by_id(entry.owner).name
            raise Fault(f"Only {name}, who gave it, can cancel it.", f"这是{name}派的任务，只有{name}能取消。")
        sequels = self._store.rows(
            "tasks", self._store.folder("tasks").entries("pending") if status == "cancelled" else ()
        )
        for sequel in [other.id for other, row in sequels if row.get("follows") == entry.id]:
            self.reply(user, sequel, status, "", None)
        return self._view(self._move(entry, task, user, status, text, metadata))

    def _move(
        self, entry: Entry, task: Json, actor: User, status: str, text: str, metadata: Optional[Json] = None
    ) -> Json:
        creator, assignee = map(self._directory.by_id, (task["from"], task["to"]))
        extra = {"task_id": entry.id, "conversation_id": task.get("conversation_id"), "metadata": metadata}
        letter = new_letter(actor, text or status, "result", {**extra, "reply_to": task["letter"]})
        letter["content"] = f"{STATUSES[status]}{tr(': ', '：')}{text}" if text else str(STATUSES[status])
        task = {**task, "status": status, "updated_at": letter["time"], "result": text or task["result"]}
        if status == "running":
            task.setdefault("started_at", letter["time"])
        if metadata:
            task["result_metadata"] = metadata
        number = self._store.next_number("tasks") if status in ENDED else entry.number  # History is in order of ending.
        steps = rewrite("tasks", entry, entry._replace(number=number, state=status), task)
        request = self._store.folder(box_of(assignee)).find(task["letter"])
        if request and request.state != READ:
            steps.append(restate(box_of(assignee), request, READ))
        if status not in ENDED:
            self._store.commit(steps)
            return task
        told = {assignee} if actor.id != assignee.id else set()
        if task.get("expects_response") and (actor.id != creator.id or creator.id == assignee.id):
            told.add(creator)
        self._mail.post(letter, sorted(told), steps)
        with contextlib.suppress(OSError):
            self._prune()
        return task

    def _prune(self) -> None:
        newest_first = [entry for entry in self._store.folder("tasks").entries() if entry.state in ENDED][::-1]
        sizes = itertools.accumulate(entry.size for entry in newest_first)
        kept = min(self.MAX_ENDED, bisect.bisect(list(sizes), self.MAX_ENDED_BYTES))
        self._store.tidy([delete("tasks", entry) for entry in newest_first[kept:]])

    # For workers

    def _given_to(self, user: User, mark: str = "") -> Iterator[Task]:
        entries = (entry for entry in self._store.folder("tasks").entries(mark) if entry.tag == user.id)
        return self._store.rows("tasks", entries)

    def next_for(self, user: User, worker: object) -> Optional[Task]:
        """An agent does one at a time, a follow-up first. A worker that asks again never heard of the one it took."""
        for entry, task in self._given_to(user, "running"):
            if task.get("worker"):
                return (entry, task) if task["worker"] == worker and worker is not True else None
        waiting = [pair for pair in self._given_to(user, "pending") if self._is_for_worker(pair[0])]
        ids = {entry.id for entry, _ in waiting}
        ready = (pair for pair in waiting if pair[1].get("follows") not in ids)
        return min(ready, key=lambda pair: "follows" not in pair[1], default=None)

    def claim(self, user: User, worker: object = True) -> Optional[Json]:
        """Mark the next task as running, before it runs. Gives what a Turn needs."""
        found = self.next_for(user, worker)
        if found is None:
            return None
        entry, task = found
        if entry.state == "pending":
            thread = {} if task.get("fresh") else self._last_thread(entry)
            task = self._move(entry, {**task, "worker": worker, "thread": thread}, user, "running", "")
        return {"task_id": entry.id, "message": task["message"], "thread": task["thread"].get("id", "")}

    def _last_thread(self, coming: Entry) -> Json:
        ended = [
            e for e in self._store.folder("tasks").entries(coming.tag) if e.state in ENDED and e[2:4] == coming[2:4]
        ]
        last = next((task for _, task in self._store.rows("tasks", ended[::-1]) if "thread" in task), None)
        return as_dict(last["thread"]) if last and time.time() - last["updated_at"] < self.QUIET_SECONDS else {}

    def _taken(self, key: str, worker: object) -> List[Task]:
        """None or one."""
        found = self._store.rows("tasks", (e for e in self._store.folder("tasks").entries(key) if e.id == key))
        return [(entry, task) for entry, task in found if task.get("worker") == worker]

    def is_wanted(self, key: str, worker: object) -> bool:
        """An agent may report on its own task, and still have something to finish."""
        return any(e.state != "cancelled" and "is_lost" not in task for e, task in self._taken(key, worker))

    def note_thread(self, key: str, worker: object, thread: str) -> None:
        for entry, task in self._taken(key, worker):
            if thread and as_dict(task.get("thread")).get("id") != thread:
                self._store.commit(rewrite("tasks", entry, entry, {**task, "thread": {"id": thread}}))

    def end_work(self, key: str, worker: object, thread: str, status: str, text: str) -> None:
        for entry, task in self._taken(key, worker):
            task["thread"] = {"id": thread} if thread else task.get("thread", {})
            assignee = self._directory.by_id(entry.tag)
            if entry.state == "running":
                self._move(entry, task, assignee, status, text)
            elif task.pop("is_lost", None):  # It stays failed, but what was done must not go untold.
                late = (
                    tr("Its worker is back, and reports: ", "执行端恢复了连接，并汇报：")
                    + f"{STATUSES[status]}. {text}"
                )
                letter = new_letter(assignee, clip(late, MAX_CONTENT), "result", {"task_id": key})
                self._mail.post(letter, [self._directory.by_id(entry.owner)], rewrite("tasks", entry, entry, task))

    def fail_lost(self, key: str) -> None:
        text = tr(
            "Its worker vanished: that machine is asleep, off or offline. The work was not run again.",
            "执行端失联（那台机器休眠、关机或断网了），任务没有重新执行。",
        )
        for entry, task in self._store.rows("tasks", self._store.folder("tasks").entries(key)):
            if entry.state == "running":
                self._move(entry, {**task, "is_lost": True}, self._directory.by_id(entry.tag), "failed", text)

    def fail_interrupted(self) -> List[str]:
        """Those of our own workers. Gives the ids of those that run elsewhere, and may go on."""
        text = tr(
            "The bridge stopped during the work, which was not run again.", "桥接在任务执行中停止，任务没有重新执行。"
        )
        running = list(self._store.rows("tasks", self._store.folder("tasks").entries("running")))
        for entry, _ in running:
            self.end_work(entry.id, True, "", "failed", text)
        return [entry.id for entry, task in running if isinstance(task.get("worker"), str)]


BETWEEN_CHINESE = r"(?<=[^ -~]) +(?=[^ -~])"
SEVERAL_THINGS = r"[、,，和跟\n]|\band\b|" + BETWEEN_CHINESE


def things_in(content: str) -> List[str]:
    """Each by itself, so that striking off one does not take the others. Between longer parts, a comma is prose."""
    parts = re.split(rf"[、\n，]|,(?!\d)|{BETWEEN_CHINESE}", content)
    parts = parts if all(len(json_bytes(part)) <= 20 for part in parts) else re.split("[、\n]", content)
    listed = as_list(json_or(content))  # A model may give several as a list.
    return list(filter(None, (read_string(part).strip() for part in listed or parts)))


def list_key(name: str) -> str:
    """The same for 购物, 我的购物清单 and 購物單, and for "shopping" and "the shopping list"."""
    name = fold(re.sub(r"^(?:the|my|our) ", "", simplified(unquoted(name)), flags=re.I))
    return re.sub(r"^(?:我们?|家里)的(?=.)|(?<=.)(?:清单|列表|单子|单|[-_]?list)$", "", name)


def some_notes(contents: Sequence[str]) -> str:
    return tr("; ", "；").join(one_line(content, 60) for content in contents[:10]) + "…" * (len(contents) > 10)


class Notes:
    """A user's own notes, and the named lists that all share.

    A note is "kept", or "gone-N-USER" after a user's deletion number N, from where it can be brought back. It keeps its
    place in each user's numbering until they read the list again. What they read is in a file "seen-0-USER".
    """

    MAX_COUNT, MAX_LENGTH = 1000, 10_000  # In one list.
    MAX_LISTS = 100
    MAX_UNDONE = 20  # Deletions from one list that can be undone.

    def __init__(self, store: Store, directory: Directory) -> None:
        self._store = store
        self._directory = directory

    def _shared(self) -> List[Folder]:
        return [self._store.folder("notes/" + key) for key in sorted(self._store.list("notes")) if key[:4] == "list"]

    def _folder(self, user: User, name: str) -> Folder:
        return self._store.folder("notes/" + ("list" + digest(list_key(check_name(name)), 12) if name else user.id))

    def _existing(self, user: User, name: str) -> Folder:
        folder = self._folder(user, name)
        if name and not folder.names:
            names = some_notes(self.names()) or "-"
            raise Fault(f"There is no list {name}. There are: {names}.", f"没有“{name}”这个清单。现有：{names}。")
        return folder

    def names(self) -> List[str]:
        """Of the shared lists that hold anything."""
        firsts = (itertools.islice(self._store.rows(each.path, each.entries("kept")), 1) for each in self._shared())
        return [str(row.get("list")) for _, row in itertools.chain.from_iterable(firsts)]

    @staticmethod
    def _deletion(entry: Entry) -> int:
        return int(entry.state.split("-")[1]) if "-" in entry.state else 0

    @staticmethod
    def _marks(folder: Folder, state: str, user: Optional[User] = None) -> List[Entry]:
        return [entry for entry in folder.entries(state + "-") if not user or entry.state.endswith("-" + user.id)]

    def _seen(self, folder: Folder, user: User) -> Json:
        return next((row for _, row in self._store.rows(folder.path, self._marks(folder, "seen", user))), {})

    def _numbered(self, folder: Folder, user: User) -> List[str]:
        """The ids that a user last read; then what has been added since; then what was brought back."""
        seen = self._seen(folder, user)
        added = (entry for entry in folder.entries() if entry.number > seen.get("last", 0))
        others = itertools.chain(added, folder.entries("kept"))
        return list(dict.fromkeys([*seen.get("ids", ()), *(entry.id for entry in others)]))

    def _renumber(self, folder: Folder, user: User) -> None:
        kept, last = [e.id for e in folder.entries("kept")], max((e.number for e in folder.entries()), default=0)
        row = {"time": 0, "content": "", "ids": kept, "last": last}
        if folder.names and row != self._seen(folder, user):
            mark, marks = Entry(0, "mark", user.id, "mark", f"seen-0-{user.id}"), self._marks(folder, "seen", user)
            steps = rewrite(folder.path, marks[0], mark, row) if marks else [put(folder.path, mark, row)]
            with contextlib.suppress(OSError):  # Then the numbers have gaps, and are right all the same.
                self._store.commit(steps)

    def add(self, user: User, name: str, contents: List[str]) -> Tuple[int, int]:
        """Gives the last one's number, and how many there are now."""
        folder = self._folder(user, name)
        count = len(list(folder.entries("kept"))) + len(contents)
        if (
            not (contents and all(0 < len(each.strip()) <= self.MAX_LENGTH for each in contents))
            or count > self.MAX_COUNT
        ):
            raise Fault(
                f"A note needs 1 to {self.MAX_LENGTH} characters, and there is room for {self.MAX_COUNT} notes.",
                f"笔记需要 1 到 {self.MAX_LENGTH} 个字符，最多 {self.MAX_COUNT} 条。",
            )
        if count == len(contents):  # It was empty, so there are no numbers to hold still.
            if name and len(self.names()) >= self.MAX_LISTS:
                raise Fault(
                    f"There are {self.MAX_LISTS} lists. Empty one.", f"已有 {self.MAX_LISTS} 个清单，请先清空一个。"
                )
            self._renumber(folder, user)
        self._directory.enrol(user)
        seen, steps = self._seen(folder, user), []
        before = len(seen.get("ids", ())) + sum(entry.number > seen.get("last", 0) for entry in folder.entries())
        for content in contents:
            entry = Entry(self._store.next_number(folder.path), random_id(), user.id, "note", "kept")
            row = {"time": int(time.time()), "content": content, **({"list": check_name(name)} if name else {})}
            steps.append(put(folder.path, entry, row))
        self._store.commit(steps)
        return before + len(contents), count

    def listing(self, user: User, name: str = "") -> List[Json]:
        folder = self._existing(user, name)
        self._renumber(folder, user)
        rows = list(self._store.rows(folder.path, folder.entries("kept")))
        numbers = {key: number for number, key in enumerate(self._numbered(folder, user), 1)}
        return [{**row, "number": numbers[entry.id]} for entry, row in rows]

    def _meant(self, kept: List[Tuple[Entry, Json]], words: str) -> List[Tuple[Entry, Json]]:
        """The one that these words mean, or one for each of several things that they name."""
        found = best_fits(words, kept, lambda pair: pair[1]["content"])
        parts = [] if found else list(filter(str.strip, re.split(SEVERAL_THINGS, words)))
        if 1 < len(parts) <= 50:
            return list(dict(pair for part in parts for pair in self._meant(kept, part)).items())
        contents, words = list(dict.fromkeys(row["content"] for _, row in found)), one_line(words.strip(), 30)
        if len(contents) > 1:
            raise Fault(
                f"Several fit {words}. Say which: {some_notes(contents)}",
                f"有多项符合“{words}”，请说明是哪个：{some_notes(contents)}",
            )
        if not contents:
            names = some_notes(self.names())
            is_private = not any("list" in row for _, row in kept)
            advice = (
                Text(f" The shared lists are: {names}.", f"共享清单有：{names}。") if names and is_private else Text()
            )
            raise Fault(
                Text(f"{words} is not there, so nothing was deleted.", f"里面没有“{words}”，没有删除任何内容。")
                + advice
            )
        has_others = re.search(SEVERAL_THINGS, contents[0]) and not re.search(SEVERAL_THINGS, words)
        is_another = re.fullmatch(re.escape(words) + f"[^ -~{NUMERALS}两十半]{{1,2}}", contents[0])  # 鸡蛋糕 for 鸡蛋.
        if "list" in found[0][1] and (has_others or is_another):
            whole = one_line(contents[0], 60)
            raise Fault(
                f'Nothing was deleted: that is only part of "{whole}". To delete all of it, give all its words.',
                f"没有删除：这只是“{whole}”的一部分。要删掉整项，请说出完整内容。",
            )
        return found[:1]

    def clear(self, user: User, name: str, number: int, words: str) -> List[str]:
        """Delete by number, or by words, or with neither, everything. Gives what went."""
        folder = self._existing(user, name)
        going = list(self._store.rows(folder.path, folder.entries("kept")))
        if number:
            numbered = self._numbered(folder, user)[number - 1 : number]
            going = [pair for pair in going if pair[0].id in numbered]
            if not going:
                raise Fault(
                    f"There is no number {number} now. Read it with list_notes.",
                    f"现在没有第 {number} 条，请先用 list_notes 查看。",
                )
            if words and not best_fits(words[: self.MAX_LENGTH], going, lambda pair: pair[1]["content"]):
                what = one_line(going[0][1]["content"], 60)
                raise Fault(
                    f"Number {number} is {what}, so nothing was deleted.", f"第 {number} 条是“{what}”，没有删除。"
                )
        going = self._meant(going, words[: self.MAX_LENGTH]) if words and not number else going
        deletion = max(int(time.time() * 1000), 1 + max(map(self._deletion, folder.entries()), default=0))
        self._directory.enrol(user)
        self._store.commit([restate(folder.path, entry, f"gone-{deletion}-{user.id}") for entry, _ in going])
        gone = sorted(self._marks(self._folder(user, name), "gone"), key=self._deletion, reverse=True)
        undoable = sorted(set(map(self._deletion, gone[: self.MAX_COUNT])))[-self.MAX_UNDONE :]
        self._store.tidy([delete(folder.path, entry) for entry in gone if self._deletion(entry) not in undoable])
        return [row["content"] for _, row in going]

    def undo(self, user: User, name: str) -> List[str]:
        """The last deletion from a list; with no name, the user's own last from anywhere. Gives what came back."""
        folders = [self._existing(user, name)] if name else [self._folder(user, ""), *self._shared()]
        gone = [(each.path, entry) for each in folders for entry in self._marks(each, "gone", None if name else user)]
        if not gone:
            raise Fault("There is no deletion to undo.", "没有可以撤销的删除。")
        path, last = max(gone, key=lambda pair: self._deletion(pair[1]))
        back = list(self._store.rows(path, (entry for at, entry in gone if (at, entry.state) == (path, last.state))))
        self._store.commit([restate(path, entry, "kept") for entry, _ in back])
        return [row["content"] for _, row in back]


class PostOffice:
    """The way from the loop to the operations. `changed` fires after each."""

    POLL_SECONDS = 0.05  # For other processes' changes, and only while someone waits for an arrival.

    def __init__(self, config: Config, guest: Optional[str], is_bridge: bool) -> None:
        """`guest` is the agent, if any, that this process serves. It is registered as soon as that can be written."""
        self.store = store = Store(config.data)
        self.directory = directory = Directory(store, config, is_bridge)
        self.mail = Mail(store, directory)
        self.inboxes = Inboxes(store, directory, self.mail)
        self.deliveries = Deliveries(store, directory, self.mail)
        self.reminders = Reminders(store, directory, self.mail, is_bridge)
        self.tasks = Tasks(store, directory, self.mail)
        self.notes = Notes(store, directory)
        self.changed = Signal()
        # By user, and hook or WORKER: a number that changes with what is waiting.
        self.errands: Dict[Tuple[str, str], int] = {}
        self._config = config
        self._guest = guest or ""
        self._is_bridge = is_bridge
        self._is_owner = guest is None
        self._followed: Optional[Config] = None  # The last config that the directory has written down.
        self._is_loaded = False
        self._last_look = ("", 0.0)

    @property
    def people(self) -> Dict[str, User]:
        return self.directory.people

    async def configure(self, config: Config) -> None:
        self._config = config
        is_stored = await in_thread(self.store.exists)
        if is_stored or self._guest or (self._is_bridge and config.implied):
            await self.run(bool)
        elif self.store.stamp is None:  # Nothing is stored, and nothing need be.
            self.directory.config = config
            self.directory.seat()

    def is_stale(self) -> bool:
        return bool(self.inboxes.receipts) or self.reminders.need_a_look() or self.store.is_stale()

    async def refresh(self) -> None:
        """Take in what other processes have written, and deliver reminders that are due."""
        if self.is_stale():
            await self.run(bool)

    def may_have_news(self, name: str) -> bool:
        """Whether a notice is worth a thread. This runs for every call, so it costs at most one stat."""
        now = time.monotonic()
        if name == self._last_look[0] and now < self._last_look[1]:
            return False
        user = self.people.get(fold(name))
        if user and (self.is_stale() or (self.store.stamp and now >= self.mail.quiet.get(user.id, 0))):
            return True
        self._last_look = name, now + 0.001  # Calls that end together share one look.
        return False

    async def wait(self, seconds: float, check: Callable[[], Awaitable[object]]) -> None:
        """Return when an operation says so, or when the time is up."""
        give_up = time.monotonic() + seconds
        while time.monotonic() < give_up:
            seen, look_again = self.store.stamp, min(give_up, time.monotonic() + 2)  # A reader's death changes no file.
            if await check():
                return
            if self.store.fault:  # Then each look tries a write again.
                await asyncio.sleep(min(1, give_up - time.monotonic()))
            while seen == self.store.stamp and not self.is_stale() and time.monotonic() < look_again:
                await self.changed.next(self.POLL_SECONDS)

    def acknowledge(self, handout: Handout, was_delivered: bool) -> None:
        if handout.states:
            self.inboxes.receipts.append((handout, was_delivered))
            self.run(bool)

    def run_as(self, name: str, operation: Callable[..., T], *args: Any, patience: float = 10) -> "asyncio.Future[T]":
        return self.run(lambda: operation(self.directory.user(name), *args), patience=patience)

    def run(self, operation: Callable[..., T], *args: Any, patience: float = 10) -> "asyncio.Future[T]":
        """Start an operation, which runs to its end whether or not anyone still waits for it."""
        loop = asyncio.get_running_loop()

        def job() -> T:
            try:
                return self.perform(functools.partial(operation, *args), patience)
            finally:
                self._last_look = ("", 0.0)
                tell_loop(loop, self.changed.fire)

        return in_thread(job)

    def perform(self, operation: Callable[[], T], patience: float = 10) -> T:
        with self.store.open(patience) as is_changed:
            self._prepare(is_changed)
            try:
                return operation()
            finally:
                with contextlib.suppress(OSError):
                    self._take_stock()

    def _prepare(self, is_changed: bool) -> None:
        directory, config = self.directory, self._config
        if is_changed or self._followed is not config or not self._is_loaded:
            self._is_loaded, directory.config = False, config
            self.mail.quiet.clear()
            directory.load()
            self._is_loaded = True
        if self._followed is not config:
            self._followed = config
            with contextlib.suppress(OSError):  # Without it they are still known, by what has not changed.
                may_hide_section = any(fault.key in ("", "name", "user", "url") for fault in config.faults)
                directory.follow_config(self._is_owner and not may_hide_section)
        guest = self.people.get(fold(self._guest))
        if self._guest and (guest is None or guest.kind != "agent"):  # The latter is refused.
            directory.register(self._guest, "", True)
        self.inboxes.settle_receipts()
        self.reminders.deliver_due()

    def _take_stock(self) -> None:
        self.reminders.note_next()
        self.deliveries.note_failures()
        if self._is_bridge:
            deliveries, tasks = self.store.folder("deliveries"), self.store.folder("tasks")
            if not ("errands" in deliveries.memo and tasks.memo):
                errands: Dict[Tuple[str, str], int] = collections.defaultdict(int)
                for entry in (entry for entry in deliveries.entries() if entry.state in QUEUED):
                    errands[entry.owner, entry.tag] = entry.number
                for entry in (entry for entry in tasks.entries() if entry.state not in ENDED):
                    errands[entry.tag, WORKER] += entry.number
                self.errands = deliveries.memo["errands"] = tasks.memo["errands"] = errands


# ======================================================================================================================
# Errands
# ======================================================================================================================
# Only `run` has these, so each happens once, whichever process posted the mail. They live on the loop. Each user's
# hook, and each worker, has a task of its own for as long as something waits for it, so none holds up another.


class Errands:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._post = runtime.post
        self._errands: Dict[Tuple[str, str], asyncio.Task[None]] = {}
        self._again: Set[Tuple[str, str]] = set()

    async def _ask_post(self, operation: Callable[..., T], *args: Any) -> T:
        """A failing disk or a busy lock must cost no hook, and no worker its life or its result."""
        step = functools.partial(self._post.run, operation, *args)
        return await Backoff("hooks and workers are held up").insist(step, self._runtime.config.bridge)

    def _member(self, key: str) -> Any:
        """The section of the user with this id, if it is in force."""
        sections = (user.section for user in self._runtime.now.people.values() if user.id == key)
        return self._runtime.config.sections.get(next(sections, ""))

    async def _dispatch(self, kinds: Words, attend: Callable[[str, str], Awaitable[None]]) -> None:
        async def keep_attending(errand: Tuple[str, str]) -> None:
            try:
                while errand in self._again:
                    self._again.discard(errand)
                    await Backoff(errand[1]).insist(functools.partial(attend, *errand), runtime.config.bridge)
            finally:
                del self._errands[errand]

        post, runtime = self._post, self._runtime
        try:
            while True:
                errands, now = post.errands, runtime.now
                self._again.update(errand for errand in errands if errand[1] in kinds)
                for errand in self._again - self._errands.keys():
                    self._errands[errand] = spawn(keep_attending(errand))
                while post.errands == errands and runtime.now is now:
                    await Signal.next_of(post.changed, runtime.changed)
        finally:
            await cancel_all(self._errands.values())


MESSAGE_KINDS = {
    "message": Text("Message", "消息"),
    "task": Text("Task", "任务"),
    "result": Text("Result", "任务结果"),
    "reminder": Text("Reminder", "提醒"),
    "notice": Text("Notice", "通知"),
}


def push_words(message: Json) -> Tuple[str, str]:
    """A title and a text that stand alone on a phone, or read aloud."""
    kind, sender, room = MESSAGE_KINDS.get(message["type"], Text()), message["from"], message.get("copy_of")
    title = tr(f"{kind} from {sender}", f"来自{sender}的{kind}")
    if room:
        title = tr(f"{kind} for {room}", f"给{room}的{kind}")
    if room and room != sender:
        title = tr(f"{title} from {sender}", sender + title)
    is_late = CLOCK_FLOOR < message["created_at"] < time.time() - 5 * MINUTE
    when = local_time(message["created_at"], " (%m-%d %H:%M)") if is_late else ""
    return title, f"{title}{when}{tr(': ', '：')}{message['message']}"


def hook_payload(message: Json, most: float = math.inf) -> bytes:
    """It has the text twice. Past so many bytes, that is cut to fit."""
    payload = json_bytes({**message, "content": message["message"]})
    if len(payload) <= most:
        return payload
    brief = {**message, "metadata": None, "message": "", "content": ""}
    text = cut_to_fit(message["message"], (int(most) - len(json_bytes(brief))) // 2, MAX_CONTENT)
    return json_bytes({**brief, "message": text, "content": text})


class Courier(Errands):
    """Makes the deliveries."""

    HOOK_SECONDS = 30
    GRACE_SECONDS = 7  # For what is under way when we stop, which could otherwise be neither repeated nor dropped.
    TRIES = {Rejected: 1, Doubtful: 3}  # Any other failure is tried for a day,
    LEAST_TRIES = 5  # and this often however old the message is, since the bridge may have been off.

    def __init__(self, runtime: "Runtime") -> None:
        super().__init__(runtime)
        self.retries: Dict[Tuple[str, str], Backoff] = {}  # By user and hook, while a delivery is under way.
        self._tries: Set[asyncio.Task[None]] = set()
        self._sent: Dict[str, Deque[float]] = {}  # By URL: when the last few went.

    async def run(self) -> None:
        try:
            await self._dispatch((*HOOKS, PUSH), self._deliver_all)
        finally:
            if self._tries:
                await asyncio.wait(self._tries, timeout=self.GRACE_SECONDS)

    async def _deliver_all(self, key: str, kind: str) -> None:
        post = self._post
        while True:
            delivery = await post.run(post.deliveries.next, key, kind)
            if delivery is None:
                return
            backoff = self.retries[key, kind] = Backoff(f"{kind} of {post.directory.by_id(key).name}")
            try:
                await self._deliver(delivery, backoff)
            except Fault as fault:
                log.note(backoff.source, f"given up: {fault.text.en}")
                await self._ask_post(post.deliveries.fail, delivery, fault.text)
            finally:
                del self.retries[key, kind]

    async def _deliver(self, delivery: Entry, backoff: Backoff) -> None:
        """Try until it has been made or is no longer owed, or else raise why it never will be."""
        post, runtime = self._post, self._runtime
        failures: Dict[type, int] = collections.Counter()
        while True:
            message = await self._ask_post(post.deliveries.message, delivery)
            if message is None:
                return
            if delivery.state == "started":
                raise Fault(
                    "The bridge stopped while it ran, so it may have worked.", "桥接在它运行时停止了，不知道是否成功。"
                )
            member = self._member(delivery.owner)
            if isinstance(member, Contact) and await self._wait_for_turn(member):
                continue  # It may have been recalled meanwhile.
            attempt = spawn(self._try(delivery, member, message))
            self._tries.add(attempt)
            attempt.add_done_callback(self._tries.discard)
            try:
                return await asyncio.shield(attempt)
            except Exception as error:
                fault = backoff.report(error)
            failures[type(fault)] += 1
            is_old = time.time() - message["created_at"] > DAY and sum(failures.values()) >= self.LEAST_TRIES
            if is_old or failures[type(fault)] >= self.TRIES.get(type(fault), math.inf):
                raise fault
            pause = max(backoff.delay(runtime.config.bridge), fault.seconds if isinstance(fault, Later) else 0)
            is_changed = functools.partial(self._has_changed, delivery.owner, member)  # That may be the remedy.
            await runtime.changed.until(is_changed, pause)

    def _has_changed(self, key: str, member: object) -> bool:
        return bool(self._member(key) != member)

    async def _try(self, delivery: Entry, member: Any, message: Json) -> None:
        post, kind = self._post, delivery.tag
        user = post.directory.by_id(delivery.owner)
        if isinstance(member, Contact):
            await self.push(member, *push_words(message), delivery.id)
        elif getattr(member, kind, None):
            await (
                self._post_to(member.webhook, message) if kind == "webhook" else self._run(delivery, member, message)
            )
        elif kind in user.hooks or (self._runtime.config.faults and not user.section):
            raise Fault("Its settings have a mistake. Run doctor.", "它的设置有错误，请运行 doctor。")
        elif kind == PUSH:
            raise Rejected("The contact has been removed.", "这个联系人已被删除。")
        await self._ask_post(post.deliveries.succeed, delivery)

    def _sent_to(self, contact: Contact) -> Deque[float]:
        most = PUSH_SERVICES[contact.type].rate[0]
        return self._sent.setdefault(f"{contact.type} {contact.url}", collections.deque([-math.inf] * most, most))

    async def _wait_for_turn(self, contact: Contact) -> bool:
        """Whether the service's rate made us wait."""
        seconds = self._sent_to(contact)[0] + PUSH_SERVICES[contact.type].rate[1] - time.monotonic()
        if seconds > 0:
            await asyncio.sleep(seconds)
        else:
            self._sent_to(contact).append(time.monotonic())
        return seconds > 0

    async def push(self, contact: Contact, title: str, text: str, key: str) -> None:
        service, (url, headers, body) = PUSH_SERVICES[contact.type], push_request(contact, title, text, key)
        check_push_answer(
            service, await self._request(url, headers, json_bytes(body), service.seconds, "<id>" in service.body)
        )

    async def _request(self, url: str, credentials: Table, body: bytes, seconds: float, may_repeat: bool) -> Download:
        site = Http(self._runtime.network, url)
        site.credentials.update(credentials)
        try:
            return await download(site, "POST", {"Content-Type": "application/json"}, body, seconds)
        except Fault as fault:
            is_unanswered = fault.cause is Cause.TIMEOUT and not isinstance(fault, Unsent)
            raise Doubtful(fault.text) if is_unanswered and not may_repeat else fault from None

    async def _post_to(self, url: str, message: Json) -> None:
        is_ntfy = re.search(r"//ntfy\.|[?&](tpl|template)=", url)
        payload = hook_payload(message, PUSH_SERVICES["ntfy"].max_bytes if is_ntfy else math.inf)
        page = await self._request(url, {}, payload, self.HOOK_SECONDS, False)
        if page.status > 303:
            check_push_answer(PushService("", ""), page)
        robots = (each for each in PUSH_SERVICES.values() if each.success and re.search(each.where, url))
        robot = PUSH_SERVICES["wecom"] if "errcode" in as_dict(json_or(page.body)) else next(robots, None)
        if robot:  # It wanted a [contact], and refuses under HTTP 200.
            check_push_answer(robot, page)

    async def _run(self, delivery: Entry, member: Member, message: Json) -> None:
        post, config, payload = self._post, self._runtime.config, hook_payload(message).decode() + "\n"
        await post.run(post.deliveries.restate, delivery, "started")
        try:
            ran = await run_program(
                member.on_message, config.home, config.child_env(member.env), self.HOOK_SECONDS, payload
            )
            if ran.failed:
                kind = Rejected if ran.was_stopped else Fault  # What we cut off may have done its work.
                raise kind(ran.verdict + Text(" " + ran.errors[-200:]))
        except Exception:
            await self._ask_post(post.deliveries.restate, delivery._replace(state="started"), "waiting")
            raise


WORK_METHOD = "xiaozhi/work"  # At /mcp. It is no tool, so no model is offered it.


class Foreman(Errands):
    """Runs the workers that are here, and gives tasks to those that `work` runs elsewhere.

    A remote worker waits until there is a task, and then claims it in a request of its own, so none goes to a laptop
    that fell asleep while it waited. From then on it keeps asking whether the task is still wanted, which renews its
    lease, until it reports the outcome. Any request may be repeated.
    """

    LONGEST_WAIT = 20
    RESTART_GRACE = 10  # For a worker to find us again.
    LONGEST_GAP = 3  # Between the requests of a worker that is there.

    def __init__(self, runtime: "Runtime") -> None:
        super().__init__(runtime)
        self._steps: Dict[str, Callable[[], Json]] = {}  # By task: what gives its latest step. They never go to disk.
        self._leases = Deadlines(0, self._on_lease_ended)
        self._asking: List[str] = []  # The agent of each open request.
        self._heard: Dict[str, float] = {}  # By agent: until when it counts as there without one.

    def state(self) -> Json:
        steps = {key: progress()["step"] for key, progress in self._steps.items()}
        lately = (name for name, until in self._heard.items() if until > time.monotonic())
        return {"steps": steps, "remote": sorted({*self._asking, *lately})}

    async def run(self) -> None:
        await self._post.changed.until(lambda: self._post.errands)
        for key in await self._ask_post(self._post.tasks.fail_interrupted):
            self._leases.add(key, self._lease_end() + self.RESTART_GRACE)
        await self._dispatch((WORKER,), self._work)

    async def _until(self, is_so: Callable[[], object], seconds: float = math.inf) -> bool:
        """Whether an operation said so in time. It is asked again whenever a task has come or gone."""
        post, give_up = self._post, time.monotonic() + seconds
        while True:
            seen = post.errands
            if await self._ask_post(is_so):
                return True
            while post.errands == seen:
                if time.monotonic() >= give_up:
                    return False
                await post.changed.next(give_up - time.monotonic())

    async def _work(self, key: str, _: str) -> None:
        post = self._post
        while getattr(self._member(key), "worker", None):
            agent = self._member(key)
            order = await post.run_as(agent.user, post.tasks.claim)
            if order is None:
                return
            await self._see_through(agent, order)

    async def _see_through(self, agent: Agent, order: Json) -> None:
        async def keep_thread() -> None:  # At once, so that the conversation outlives a kill.
            await turn.changed.until(lambda: turn.thread)
            await self._ask_post(tasks.note_thread, key, True, turn.progress()["thread"])
            await asyncio.Event().wait()

        tasks, key, turn = self._post.tasks, order["task_id"], Turn(agent, self._runtime.config)
        log.note(f"worker {agent.user}", f"started {key}")
        self._steps[key] = turn.progress
        try:
            ended = await race(turn.run(order), keep_thread(), self._until(lambda: not tasks.is_wanted(key, True)))
        except Exception as error:
            ended = "failed", str(as_fault(error))
        del self._steps[key]
        status, text = ("cancelled", "") if ended is True else ended
        log.note(f"worker {agent.user}", f"{key} {status}")
        await self._ask_post(tasks.end_work, key, True, turn.progress()["thread"], status, text)

    # For workers elsewhere

    def _lease_end(self) -> float:
        settings = self._runtime.config.bridge
        return time.monotonic() + settings.ping_interval + 2 * settings.ping_timeout

    def _on_lease_ended(self, key: str) -> None:
        self._steps.pop(key, None)
        spawn(self._ask_post(self._post.tasks.fail_lost, key))

    async def serve(self, agent: Agent, worker: str, ask: str, *details: Any) -> Json:
        if ask == "hello":  # It may yet find that it cannot work.
            return {"agent": agent.user, "accept_from": agent.accept_from}
        self._asking.append(agent.user)
        try:
            return await self._answer(agent, worker, ask, *details)
        finally:
            self._asking.remove(agent.user)
            self._heard[agent.user] = time.monotonic() + min(self.LONGEST_GAP, self._runtime.config.bridge.ping_timeout)

    async def _answer(
        self, agent: Agent, worker: str, ask: str, key: str, progress: Json, outcome: Tuple[str, str]
    ) -> Json:
        post, tasks, user = self._post, self._post.tasks, self._post.directory.user(agent.user)
        seconds = min(self._runtime.config.bridge.ping_interval / 2, self.LONGEST_WAIT)
        worker = f"{user.id} {worker}"  # It reaches no other agent's tasks.
        if ask == "wait":
            await self._until(lambda: tasks.next_for(user, worker), seconds)
        elif ask == "claim":
            order = await asyncio.shield(spawn(self._lend(user, worker)))  # A claim must never be without its lease.
            return {"task": order, "timeout": agent.timeout}
        elif ask == "hold":
            if await post.run(tasks.is_wanted, key, worker):
                self._leases.add(key, self._lease_end())
                self._steps[key] = lambda: progress
                await post.run(tasks.note_thread, key, worker, progress["thread"])
            return {"stop": await self._until(lambda: not tasks.is_wanted(key, worker), seconds)}
        elif ask == "end":
            await post.run(tasks.end_work, key, worker, progress["thread"], *outcome)
        return {}

    async def _lend(self, user: User, worker: str) -> Optional[Json]:
        order = await self._post.run(self._post.tasks.claim, user, worker)
        if order:
            log.note(f"worker {user.name}", f"{order['task_id']} runs elsewhere")
            self._leases.add(order["task_id"], self._lease_end())
        return order


class RemoteWorker:
    """The other end, which `work` runs. It dials out, for ever."""

    def __init__(self, config: Config, url: str, token: str) -> None:
        self._config = config
        self._network = Network(config)
        self._url = url
        self._token = token
        self._id = random_id()

    async def ask_once(self, ask: str, **more: Any) -> Json:
        site = Http(self._network, self._url)
        site.credentials["Authorization"] = "Bearer " + self._token
        request = {"jsonrpc": "2.0", "id": 1, "method": WORK_METHOD, "params": {"worker": self._id, "ask": ask, **more}}
        seconds = 15 + (Foreman.LONGEST_WAIT if ask in ("wait", "hold") else 0)
        page = await download(site, "POST", {"Content-Type": "application/json"}, json_bytes(request), seconds)
        reply = as_dict(json_or(page.body))
        if isinstance(reply.get("result"), dict):
            return cast(Json, reply["result"])
        said = f"HTTP {page.status} {refusal(reply['error']) if 'error' in reply else gist(page.body)}"
        kind = Rejected if page.status < 500 and page.status not in (408, 429) else Fault
        raise kind(f"The bridge answered: {said}", f"桥接返回：{said}")

    async def _ask(self, ask: str, **more: Any) -> Json:
        backoff = Backoff("the bridge", longest=3 if more else 30)  # With a task in hand, well within its lease.
        return await backoff.insist(functools.partial(self.ask_once, ask, **more), self._config.bridge)

    async def run(self, agent: Agent) -> None:
        while True:
            reply = await self._ask("claim")
            if reply.get("task"):
                await self._see_through(dataclasses.replace(agent, timeout=reply["timeout"]), reply["task"])
            else:
                await self._ask("wait")

    async def _hold(self, key: str, turn: Turn) -> None:
        """Until the task is no longer wanted. A new step is told within a second."""

        async def step_on(told: Json) -> Json:
            await turn.changed.until(lambda: turn.progress() != told)
            await asyncio.sleep(1)
            return {}

        while True:
            progress = turn.progress()
            if (await race(self._ask("hold", task_id=key, **progress), step_on(progress))).get("stop"):
                return

    async def _see_through(self, agent: Agent, order: Json) -> None:
        key, turn = order["task_id"], Turn(agent, self._config)
        log.note("", f"started {key}")
        try:
            ended = await race(turn.run(order), self._hold(key, turn))
        except asyncio.CancelledError:
            text = tr(
                "Its worker was stopped during the work, which was not run again.",
                "执行端中途被停止，任务没有重新执行。",
            )
            with contextlib.suppress(Fault):
                await within(3, self.ask_once("end", task_id=key, status="failed", text=text, **turn.progress()))
            raise
        log.note("", f"{key} {ended[0] if ended else 'is no longer wanted'}")
        if ended:
            await self._ask("end", task_id=key, status=ended[0], text=ended[1], **turn.progress())


# ======================================================================================================================
# Built-ins
# ======================================================================================================================
# Each tool is a function of its Caller and its arguments. It runs on the loop unless it is marked `blocks`, returns
# text, and fails with a Fault: one short sentence, with what the next try needs.
# Descriptions are short on purpose: all of them together must stay under 12 KB in either language.

# ---- Files -----------------------------------------------------------------------------------------------------------

MAX_READ = 128 * KB  # Of one read_file; it says where to go on.
MAX_EDIT = 64 * MB
MAX_LISTED = 200
MAX_FOUND = 50
SEARCH_SECONDS = 20


class Workspace:
    """`files_root`, less whatever belongs to the bridge. Every path of a file tool goes through `locate`."""

    def __init__(self, config: Config, writing: bool = False) -> None:
        if not config.bridge.files_root:
            raise Fault(
                "The owner's files_root setting has a mistake.", "主人的 files_root 设置有误，请运行 doctor 查看。"
            )
        self.root = os.path.realpath(config.path(config.bridge.files_root))
        if not os.path.isdir(self.root):
            if not config.path(config.bridge.files_root).startswith(config.home):  # A slip, or a disk not mounted.
                raise Fault("The folder that files_root names does not exist.", "files_root 指向的文件夹不存在。")
            os.makedirs(self.root, exist_ok=True)
        cache = os.path.join(os.path.dirname(SCRIPT), "__pycache__")
        own = [SCRIPT, cache, *map(config.path, ("bridge.ini", ".env", "data"))]
        if writing:  # Changing a program that the config runs, or the roots that it trusts, would be running code.
            own += self._programs(config)
            own += [config.path(config.bridge.ca_file)] if config.bridge.ca_file else []
        self._own = {self._key(form) for path in own for form in (os.path.realpath(path), self._unresolved(path))}
        self._own_files = {stamp for stamp in map(self._identity, own) if stamp}

    @staticmethod
    def _programs(config: Config) -> Iterator[str]:
        for section in config.sections.values():
            for key, folder in (("command", "cwd"), ("worker", "cwd"), ("on_message", "")):
                for index, word in enumerate(getattr(section, key, ())):
                    path = config.path(os.path.join(getattr(section, folder, "."), word))
                    if os.path.isfile(path) or (index == 0 and os.path.dirname(word)):
                        yield path

    @staticmethod
    def _key(path: str) -> str:
        return os.path.join(path, "").casefold()  # Some disks ignore case.

    @staticmethod
    def _unresolved(path: str) -> str:
        return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))

    @staticmethod
    def _identity(path: str) -> Optional[Tuple[int, int]]:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            return (status.st_dev, status.st_ino) if status.st_ino else None
        return None

    def is_own(self, path: str, by_name: bool = False) -> bool:
        """Whether a resolved path is one of ours, is inside one, is a draft or backup of one, or a hard link to one."""
        key = self._key(path)
        if key.startswith(tuple(self._own)) or re.search(r"(bridge\.ini|[\\/.]\.env)(\.(tmp-\w+|bak|swp)|~).$", key):
            return True
        return not by_name and self._identity(path) in self._own_files

    def locate(self, path: str, whole_tree: bool = False) -> str:
        """The real path. With `whole_tree`, the link itself if it is one, and only if nothing of ours lies inside."""
        path = unquoted(path)
        unusable = Fault("That is not a usable file name.", "文件名不可用。")
        if re.search(r"[\0\ud800-\udfff]", path) or len(path) > 4 * KB or (WINDOWS and self._is_odd_on_windows(path)):
            raise unusable
        joined = os.path.join(self.root, re.sub(r"^~(/+|$)|^/$", "", path))
        found = [os.path.realpath(joined)]
        if whole_tree:
            found.append(self._unresolved(os.path.normpath(joined)))
        if os.path.realpath(found[0]) != found[0]:  # At a loop of links, realpath leaves the rest unresolved.
            raise unusable
        for real in found:
            if not os.path.normcase(os.path.join(real, "")).startswith(os.path.normcase(os.path.join(self.root, ""))):
                raise Fault(
                    "That is outside the workspace. Use a path relative to it.", "路径在工作区之外，请用相对路径。"
                )
            if self.is_own(real) or (whole_tree and any(own.startswith(self._key(real)) for own in self._own)):
                raise Fault("That belongs to the bridge and is out of reach.", "这是桥接自己的文件，不能访问。")
        return found[-1]

    @staticmethod
    def _is_odd_on_windows(path: str) -> bool:
        """Streams, devices, other hosts' shares, and endings that Windows drops."""
        odd = r"^[\\/]{2}|..:|[^.\\/][. ]+([\\/]|$)|(^|[\\/])(con|prn|aux|nul|com\d|lpt\d|con(in|out)\$)([.\\/]|$)"
        return bool(re.search(odd, path, re.I))

    def shown(self, path: str) -> str:
        return os.path.relpath(path, self.root).replace(os.sep, "/")

    def existing(self, path: str, whole_tree: bool = False) -> str:
        real = self.locate(path, whole_tree)
        if not os.path.lexists(real):
            name = clip(self.shown(real), 80)
            raise Fault(Text(f"{name} does not exist.", f"{name} 不存在。") + self._way_to(real))
        return real

    def _way_to(self, missing: str) -> Text:
        folder, name = os.path.split(missing)
        with contextlib.suppress(OSError):
            close = closest(name, (entry.name for entry in itertools.islice(self.entries(folder), 2000)))
            if close:
                return suggestion(self.shown(os.path.join(folder, close)))
        return Text(" Look for it with search_files.", "可用 search_files 查找。")

    def vacant(self, path: str, overwrite: bool) -> str:
        """A path that may be written, with its folders made."""
        real = self.locate(path)
        if path.endswith("/"):
            raise Fault("Name a file; its folders are made as needed.", "请给出文件名，文件夹会自动创建。")
        if os.path.lexists(real):
            self._check_regular(real)
            if not overwrite:
                name = self.shown(real)
                raise Fault(
                    f"{name} exists. Pass overwrite=true to replace it.", f"{name} 已存在。要覆盖请传 overwrite=true。"
                )
        try:
            os.makedirs(os.path.dirname(real), exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise Fault("Part of that path is a file, not a folder.", "路径中有一段是文件，不是文件夹。") from None
        return real

    def _check_regular(self, real: str) -> None:
        if not os.path.isfile(real):
            name = self.shown(real)
            raise Fault(
                f"{name} is a folder or a special file, not a regular file. Name a file.",
                f"{name} 是文件夹或特殊文件，不是普通文件，请给出文件名。",
            )

    def open(self, path: str) -> BinaryIO:
        real = self.existing(path)
        self._check_regular(real)
        return open(real, "rb")

    def entries(self, folder: str) -> "Iterator[os.DirEntry[str]]":
        may_hold_own = any(own.startswith(self._key(folder)) for own in self._own)
        with os.scandir(folder) as found:
            yield from (entry for entry in found if not (may_hold_own and self.is_own(entry.path, by_name=True)))

    def walk(self, folder: str) -> "Iterator[os.DirEntry[str]]":
        """Breadth first, never through a link. Of a file, that file alone."""
        if not os.path.isdir(folder):
            yield from (entry for entry in self.entries(os.path.dirname(folder)) if entry.path == folder)
        folders = collections.deque([folder])
        while folders:
            with contextlib.suppress(OSError):
                for entry in self.entries(folders.popleft()):
                    if entry.is_dir(follow_symlinks=False) and os.path.realpath(entry.path) == entry.path:
                        folders.append(entry.path)
                    yield entry


def decode_file(data: bytes, name: str, final: bool = True) -> str:
    """UTF-8 text, less a character that is cut short at the end unless `final`."""
    with contextlib.suppress(UnicodeDecodeError):
        if b"\0" not in data:
            return codecs.getincrementaldecoder("utf-8")().decode(data, final)
    if b"\0" in data and not data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise Fault(f"{name} is a binary file, not text.", f"{name} 是二进制文件，不是文本。")
    raise Fault(
        f"{name} is not UTF-8 text (it may be GBK, UTF-16 or binary).",
        f"{name} 不是 UTF-8 文本（可能是 GBK、UTF-16 或二进制）。",
    )


def skip_lines(file: BinaryIO, count: int) -> None:
    while count:
        chunk = file.read(CHUNK)
        found = chunk.count(b"\n")
        if not chunk or found >= count:
            file.seek(-len(chunk.split(b"\n", count)[-1]), os.SEEK_CUR)
            return
        count -= found


@builtin(
    "files",
    "Read a text file in the workspace.",
    "读取工作区里的文本文件。",
    "blocks",
    start_line=Arg(low=1),
    lines=Arg(low=1),
    offset=Arg(low=0),
)
def read_file(caller: Caller, path: str, start_line: int = 1, lines: int = 2000, offset: int = 0) -> str:
    with Workspace(caller.runtime.config).open(path) as file:
        file.seek(min(offset, 2**53))
        skip_lines(file, min(start_line - 1, sys.maxsize))
        data = file.read(MAX_READ + MAX_SECRET)
        data = re.sub(rb"^[\x80-\xbf]{1,3}", b"", data) if offset else data  # The rest of a character.
        start, data = file.tell() - len(data), SECRETS.head(data, MAX_READ)
        size = os.fstat(file.fileno()).st_size
    *whole, rest = data.split(b"\n", min(lines, MAX_READ))
    if whole and (len(whole) == lines or start + len(data) < size):
        data = data[: len(data) - len(rest)]
    text = decode_file(data, path, start + len(data) >= size)
    end = start + len(text.encode())
    if end < size:
        onward = f"start_line={start_line + len(whole)}" if whole and not offset else f"offset={end}"
        text += "" if text.endswith("\n") else "\n"
        text += tr(f"[The file goes on: read with {onward}.]", f"[文件未完：用 {onward} 继续读。]")
    if not size:
        return tr("(The file is empty.)", "（文件为空。）")
    return text.lstrip("\ufeff") or tr("(Nothing there: past the end.)", "（已超出文件末尾。）")


def check_room(path: str, size: int) -> None:
    """The file tools leave two reserves, so that mail and the config can still be saved. A file may always shrink."""
    growth = size - (os.path.getsize(path) if os.path.isfile(path) else -BLOCK)
    if growth > 0 and reserves_left(os.path.dirname(path), growth) < 2:
        raise Fault(
            "The disk is nearly full: no space is left for files. Tell the owner.",
            "磁盘快满了，不能再写文件，请告诉主人。",
        )


FILE_CHANGES = threading.Lock()  # Two calls at once must not both pass a check, or both edit one old text.


@builtin("files", "Write a text file.", "写入文本文件。", "blocks destroys")
def write_file(caller: Caller, path: str, content: str, overwrite: bool = False) -> str:
    workspace, data = Workspace(caller.runtime.config, writing=True), content.encode("utf-8", "replace")
    with FILE_CHANGES:
        real = workspace.vacant(path, overwrite)
        check_room(real, len(data))
        write_atomically(real, [data], None)
    return tr("Wrote ", "已写入 ") + f"{workspace.shown(real)} ({human_size(len(data))})"


@builtin("files", "Replace exact text in a file.", "替换文件中的一段文字。", "blocks destroys")
def edit_file(caller: Caller, path: str, old_text: str, new_text: str, replace_all: bool = False) -> str:
    workspace = Workspace(caller.runtime.config, writing=True)
    old, new = (text.encode("utf-8", "replace") for text in (old_text, new_text))
    if not old:
        raise Fault("old_text is empty. Give the text to replace.", "old_text 不能为空，请给出要替换的文字。")
    with FILE_CHANGES:
        with workspace.open(path) as file:
            head = file.read(CHUNK)
            decode_file(head, path, len(head) < CHUNK)
            if b"\r\n" in head and b"\r" not in old + new:
                old, new = old.replace(b"\n", b"\r\n"), new.replace(b"\n", b"\r\n")
            size = os.fstat(file.fileno()).st_size
            count = sum(len(pieces) - 1 for pieces in split_file(file, old)) if size <= MAX_EDIT else 0
        if max(size, size + count * (len(new) - len(old))) > MAX_EDIT:
            raise Fault(
                f"Only files up to {human_size(MAX_EDIT)} are edited.", f"只能编辑 {human_size(MAX_EDIT)} 以内的文件。"
            )
        if count == 0:
            raise Fault(
                "old_text is not in the file. Read it, and copy the text exactly.",
                "文件里没有 old_text，请先读取再照抄。",
            )
        if count > 1 and not replace_all:
            raise Fault(
                f"old_text occurs {count} times. Give more of it, or pass replace_all=true.",
                f"old_text 出现了 {count} 次。请给出更长的文字，或传 replace_all=true。",
            )

        def edited() -> Iterator[bytes]:
            with workspace.open(path) as file:  # Closed before the rename, as Windows demands.
                yield from map(new.join, split_file(file, old))

        check_room(workspace.locate(path), size + count * (len(new) - len(old)))
        write_atomically(workspace.locate(path), edited(), None)
    return tr(f"Replaced {count} occurrence(s).", f"已替换 {count} 处。")


def split_file(file: BinaryIO, separator: bytes) -> Iterator[List[bytes]]:
    """The file in runs, each split at the separator, which never straddles two runs."""
    file.seek(0)
    carried = b""
    for chunk in iter(lambda: file.read(CHUNK), b""):
        pieces = (carried + chunk).split(separator)
        keep = max(0, len(pieces[-1]) - len(separator) + 1)
        pieces[-1], carried = pieces[-1][:keep], pieces[-1][keep:]
        yield pieces
    yield [carried]


@builtin("files", "List a folder of the workspace.", "列出工作区里的文件夹。", "blocks", offset=Arg(low=0))
def list_directory(caller: Caller, path: str = ".", offset: int = 0) -> str:
    workspace = Workspace(caller.runtime.config)
    folder = workspace.existing(path)
    if not os.path.isdir(folder):
        raise Fault(f"{path} is not a folder. Use read_file.", f"{path} 不是文件夹，请用 read_file。")
    most = 500_000
    entries = itertools.islice(workspace.entries(folder), most)
    names = sorted(entry.name + "/" if entry.is_dir(follow_symlinks=False) else entry.name for entry in entries)
    lines = []
    for name in names[offset : offset + MAX_LISTED]:
        stamp = not name.endswith("/") and not os.path.islink(f"{folder}/{name}") and file_stamp(f"{folder}/{name}")
        lines.append(f"{name} ({human_size(stamp[1])})" if stamp else name)
    if len(names) > offset + MAX_LISTED:
        total, onward = f"{len(names)}{'+' if len(names) == most else ''}", offset + MAX_LISTED
        lines.append(
            tr(f"[{total} entries in all: go on with offset={onward}.]", f"[共 {total} 项：用 offset={onward} 继续。]")
        )
    return "\n".join(lines) or tr("(Nothing here.)", "（没有内容。）")


@builtin(
    "files",
    "Find files by name (pattern, as *.txt) or by content.",
    "按名称（pattern，如 *.txt）或内容查找文件。",
    "blocks",
)
def search_files(caller: Caller, pattern: str = "", content: str = "", path: str = ".") -> str:
    if not (pattern or content) or pattern.replace("**/", "").count("*") > 3 or len(pattern + content) > 1000:
        raise Fault(
            "Give a short pattern (at most three *), content, or both.",
            "请给出简短的 pattern（最多三个 *）或 content。",
        )
    workspace = Workspace(caller.runtime.config)
    pattern = re.sub(r"\*+", "*", pattern.replace("**/", ""))
    matches = re.compile(fnmatch.translate(pattern if re.search(r"[*?]", pattern) else f"*{pattern}*"), re.I).match
    needle, give_up = content.encode("utf-8", "replace").lower(), time.monotonic() + SEARCH_SECONDS
    found: List[str] = []
    for entry in workspace.walk(workspace.existing(path)):
        if matches(workspace.shown(entry.path) if "/" in pattern else entry.name):
            hit = ""
            if needle and entry.is_file(follow_symlinks=False):
                with contextlib.suppress(OSError), open(entry.path, "rb", buffering=0) as file:
                    hit = first_hit(file, needle, give_up)
            if (hit or not needle) and not workspace.is_own(entry.path):
                found.append(workspace.shown(entry.path) + hit)
        if len(found) >= MAX_FOUND or time.monotonic() > give_up:
            more = tr(
                "[Stopped early; there may be more. Narrow the search.]", "[已提前停止，可能还有更多。请缩小范围。]"
            )
            return "\n".join([*sorted(found), more])
    return "\n".join(sorted(found)) or tr("Nothing found.", "没有找到。")


def first_hit(file: BinaryIO, needle: bytes, give_up: float) -> str:
    """`:line: text` for the first place where a text file has the needle, in any ASCII case."""
    line, window = 1, b""
    while time.monotonic() < give_up:
        chunk = file.read(CHUNK)
        if not chunk or b"\0" in chunk:
            break
        window += chunk
        at = window.lower().find(needle)
        if at >= 0:
            line += window.count(b"\n", 0, at)
            place = file.tell() - len(window) + at
            start = file.seek(max(0, place - 2 * MAX_SECRET))
            around, at = file.read(4 * MAX_SECRET), place - start
            before = around[SECRETS.clear_cut(around, max(0, at - KB)) : at].split(b"\n")[-1]
            after = SECRETS.head(around, at + KB)[at:].split(b"\n")[0]
            shown = SECRETS.hide((before + after).decode("utf-8", "ignore"))
            middle = max(0, shown.lower().find(needle.decode("utf-8", "ignore").lower()))
            return f":{line}: " + shown[max(0, middle - 60) : middle + 160].strip()
        line += window.count(b"\n", 0, -len(needle))
        window = window[-len(needle) :]
    return ""


@builtin("files", "Move or rename a file or folder.", "移动或重命名文件、文件夹。", "blocks destroys")
def move_file(caller: Caller, source: str, destination: str, overwrite: bool = False) -> str:
    import shutil

    workspace = Workspace(caller.runtime.config, writing=True)
    with FILE_CHANGES:
        origin = workspace.existing(source, whole_tree=True)
        if origin == workspace.root:
            raise Fault("The workspace itself cannot be moved.", "不能移动工作区本身。")
        if os.path.isdir(workspace.locate(destination)) or destination.endswith("/"):
            destination = os.path.join(destination, os.path.basename(origin))
        if workspace.locate(destination, whole_tree=True).startswith(origin + os.sep):
            raise Fault("A folder cannot be moved into itself.", "不能把文件夹移到它自己里面。")
        target = workspace.vacant(destination, overwrite)
        if os.lstat(origin).st_dev != os.stat(os.path.dirname(target)).st_dev:  # It will be copied.
            moved = [origin, *(entry.path for entry in workspace.walk(origin) if os.path.isdir(origin))]
            check_room(target, sum(os.lstat(each).st_size + BLOCK for each in moved))
        shutil.move(origin, target)
    return tr("Moved to ", "已移动到 ") + workspace.shown(target)


@builtin("files", "Size and date of a file.", "文件的大小和修改时间。", "blocks rare")
def file_info(caller: Caller, path: str) -> str:
    workspace = Workspace(caller.runtime.config)
    real = workspace.existing(path)
    status = os.stat(real)
    kinds = {stat.S_IFDIR: tr("folder", "文件夹"), stat.S_IFREG: tr("file", "文件")}
    kind = kinds.get(stat.S_IFMT(status.st_mode), tr("special file", "特殊文件"))
    size, changed = f"{human_size(status.st_size)} ({status.st_size})", local_time(status.st_mtime)
    return workspace.shown(real) + tr(f": {kind}, {size}, modified {changed}", f"：{kind}，{size}，修改于 {changed}")


# ---- Web -------------------------------------------------------------------------------------------------------------

BROWSER_HEADERS = {
    "User-Agent": "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) "
    "Chrome/140.0.0.0 Safari/537.36",
    "Accept": "text/html,application/xhtml+xml,application/json;q=0.9,*/*;q=0.8",
    "Accept-Language": "zh-CN,zh;q=0.9,en;q=0.8",
    "Accept-Encoding": "gzip",
}
BYTE_ORDER_MARKS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
VOID_TAGS = frozenset("area base br col embed hr img input link meta source track wbr".split())
UNSPOKEN_TAGS = frozenset("script style noscript template svg iframe select textarea button".split())
INLINE_TAGS = frozenset(
    "a abbr b bdi cite code em font i img kbd mark q s small span strong sub sup time u wbr".split()
)
FURNITURE = frozenset("nav header footer aside dialog title menu sidebar breadcrumb navbar ad ads".split())
STOP_WORDS = frozenset(
    "a an and are for how in is it me my of on or please the to what with 什么 怎么 如何 一下 帮我".split()
)


class Element:
    """A node of a page, with only what the search engines' results and a page's main text need."""

    __slots__ = ("children", "link", "names", "tag")

    def __init__(self, tag: str, attributes: Mapping[str, Optional[str]]) -> None:
        self.tag = tag
        self.link = attributes.get("data-mdurl") or attributes.get("href") or ""
        self.names = (tag, *f"{attributes.get('class') or ''} {attributes.get('id') or ''}".split())
        self.children: List[Union[str, Element]] = []

    def find(self, *names: str) -> "Iterator[Element]":
        """The outermost descendants that have one of `names` as their tag, class or id."""
        for child in self.children:
            if isinstance(child, Element):
                if any(name in child.names for name in names):
                    yield child
                else:
                    yield from child.find(*names)

    def text(self, skipped: FrozenSet[str] = frozenset()) -> str:
        parts: List[str] = []
        self._gather(parts, skipped)
        return "\n".join(filter(None, (" ".join(line.split()) for line in "".join(parts).split("\n"))))

    def _gather(self, parts: List[str], skipped: FrozenSet[str]) -> None:
        edge = "" if self.tag in INLINE_TAGS else " " if self.tag in ("td", "th") else "\n"
        parts.append(edge)
        for child in self.children:
            if isinstance(child, str):
                parts.append(child if self.tag in ("pre", "code") else child.replace("\n", " "))
            elif skipped.isdisjoint(child.names) or child.tag in ("html", "body"):
                child._gather(parts, skipped)
        parts.append(edge)


def parse_html(page: str, enough_text: int = MAX_DOWNLOAD) -> Tuple[Element, bool]:
    """The page as a tree, and whether all of it was read. Depth, size and time are bounded."""
    from html.parser import HTMLParser

    stack, room = [Element("", {})], {"text": enough_text, "elements": 100_000}

    class Builder(HTMLParser):
        def handle_starttag(self, tag: str, attrs: List[Tuple[str, Optional[str]]]) -> None:
            if tag == stack[-1].tag and tag in ("p", "li", "tr", "td", "dd", "dt", "option"):
                stack.pop()
            attributes = dict(attrs)
            element = Element(tag, attributes)
            if tag not in UNSPOKEN_TAGS and "hidden" not in attributes:
                stack[-1].children.append(element)
            if tag not in VOID_TAGS and (len(stack) < 200 or tag in ("script", "style")):
                stack.append(element)
            room["elements"] -= 1

        def handle_endtag(self, tag: str) -> None:
            for depth in range(len(stack) - 1, 0, -1):
                if stack[depth].tag == tag:
                    del stack[depth:]
                    return

        def handle_data(self, data: str) -> None:
            if stack[-1].tag not in UNSPOKEN_TAGS:
                stack[-1].children.append(data.replace("\r", "\n"))
                room["text"] -= len(data.strip())

    builder, give_up = Builder(), time.monotonic() + 10
    page = re.sub(r"&#\d{10,}", "", page).replace("<![", "<!")  # Both make the parser raise.
    page = page.replace("\n", "\r")  # On one line, the parser's position counts characters.
    page += " <br>"  # Flushes the last text. close() would too, but takes quadratic time on some broken pages.
    whole = True
    for start in range(0, len(page), 16 * KB):
        unfinished_tag = 0 if stack[-1].tag in ("script", "style") else start - builder.getpos()[1]
        if min(room.values()) < 0 or unfinished_tag > MB or time.monotonic() > give_up:
            whole = False
            break
        builder.feed(page[start : start + 16 * KB])
    root = stack[0]
    stack.clear()  # The class above lasts until a full collection, and must not keep the tree that long.
    return root, whole


def decode_page(page: Download) -> str:
    """The body in the charset that it declares, as a browser reads the label. Undeclared, it is UTF-8."""
    tag = rb"""(?:<meta[^>]{0,200}charset|<\?xml[^>]{0,99}encoding)\s*=["'\s]*(?!utf-?16)([\w-]+)"""
    declared = re.search(tag, page.body[:8192], re.I)
    label = page.headers.get_content_charset() or (declared.group(1).decode().lower() if declared else "")
    marked = next((name for mark, name in BYTE_ORDER_MARKS.items() if page.body.startswith(mark)), None)
    # Not every codec of Python's is a charset, and some of the others take quadratic time.
    known = label if re.match(r"utf-?16|big5|cp\d|windows-|iso-|euc|shift|koi8", label) else "utf-8"
    charset = "gb18030" if "gb" in label else "cp1252" if label in ("iso-8859-1", "latin1") else known
    try:
        return page.body.decode(marked or charset, "replace")
    except (LookupError, ValueError):
        raise Fault(f"The page's charset, {label[:30]}, is unknown.", f"无法识别网页编码 {label[:30]}。") from None


def is_text(page: Download) -> bool:
    kind = page.headers.get_content_type()
    wide = "16" in (page.headers.get_content_charset() or "") or page.body.startswith(tuple(BYTE_ORDER_MARKS))
    return bool(re.search(r"^text/|json|xml|javascript|urlencoded", kind)) and (wide or b"\0" not in page.body[:KB])


def describe_binary(page: Download) -> str:
    what = f"{clip(page.headers.get_content_type(), 60)}, {human_size(len(page.body))}{'' if page.complete else '+'}"
    return tr(f"[Not text: {what}]", f"[不是文本：{what}]")


def site_for(caller: Caller, url: str, trusted: bool = False) -> Http:
    url = unquoted(url)
    has_scheme = re.match(r"[A-Za-z][\w+.-]*:(?!\d+(/|$))", url)
    return Http(
        caller.runtime.network, url if has_scheme else "https://" + url, trusted, not caller.member.allows("lan")
    )


@builtin(
    "web",
    "Get the title and main text of a web page.",
    "获取网页的标题和正文。",
    "outside",
    max_length=between(1, 30000),
    start=Arg(low=0),
)
async def fetch_page(caller: Caller, url: str, max_length: int = 8000, start: int = 0) -> str:
    page = await download(site_for(caller, url), headers=BROWSER_HEADERS)
    if page.status >= 400:
        raise Fault(
            f"The site answered HTTP {page.status}. Try another page.", f"网站返回 HTTP {page.status}，请换一个网页。"
        )
    if not is_text(page):
        what = describe_binary(page)
        raise Fault(f"{what} Try another page.", f"{what}请换一个网页。")
    title, text, whole = await in_thread(main_text, page, start + max_length)
    end = SECRETS.clear_cut(text, start + max_length)
    lines = [title, text[start:end] or tr("(The page has no text here.)", "（网页此处没有文字。）")]
    if len(text) > end:
        lines.append(tr(f"[The page goes on: fetch with start={end}.]", f"[网页未完：用 start={end} 继续。]"))
    elif not (whole and page.complete):
        lines.append(
            tr("[The page is too large or was cut short; the rest was not read.]", "[网页过大或不完整，其余未读取。]")
        )
    return "\n".join(filter(None, lines))


def main_text(page: Download, wanted: int) -> Tuple[str, str, bool]:
    source = decode_page(page)
    if source.count("\ufffd") > len(source) / 20:
        raise Fault(
            "The page is not in the charset that it declares, or UTF-8.", "网页的实际编码与声明不符，也不是 UTF-8。"
        )
    if "html" not in page.headers.get_content_type() and not re.match(r"\s*<(!doctype )?html", source[:KB], re.I):
        return "", readable(source), True
    root, whole = parse_html(source, wanted + 60_000)  # Menus may come first.
    title = next((element.text() for element in root.find("title")), "")
    everything = root.text(FURNITURE) or root.text(frozenset(["title"]))
    for names in (("article",), ("main",), ("js_content", "article-content", "post-content", "content")):
        text = "\n".join(element.text(FURNITURE - {"header", "title"}) for element in root.find(*names))
        if len(text) > len(everything) / 4:
            return clip(title, 200), text, whole
    return clip(title, 200), everything, whole


def search_terms(query: str) -> List[str]:
    """Words, and pairs of Chinese characters, since Chinese has no spaces."""
    terms = []
    for run in re.findall(r"[\u3400-\u9fff]+|[^\W_\u3400-\u9fff]+", unicodedata.normalize("NFKC", query[:500]).lower()):
        terms += [run[i : i + 2] for i in range(max(1, len(run) - 1))] if "\u3400" <= run[0] <= "\u9fff" else [run]
    return list(dict.fromkeys([term for term in terms if term not in STOP_WORDS] or terms))


class Hit(NamedTuple):
    title: str
    url: str
    snippet: str


def real_link(link: str) -> str:
    """Where a result leads, without the engine's redirector; empty for an advertisement."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(link)
        query = dict(parse_qsl(parts.query))
        if not parts.hostname or parts.hostname.endswith(("bing.com", "duckduckgo.com")):
            if parts.path == "/ck/a":
                return real_link(base64.urlsafe_b64decode(query.get("u", "")[2:] + "==").decode())
            if parts.path in ("/l/", "/aclick", "/aclk", "/y.js"):
                return real_link(query["uddg"]) if "uddg" in query else ""
        if parts.scheme in ("http", "https"):
            return link
    return ""


class Engine:
    """One search engine, and what we last saw of it."""

    # The result block, its heading, and where its snippet may be.
    MARKUP = {
        "bing": ("b_algo", "h2", ("b_caption", "p")),
        "360": ("res-list", "h3", ("res-desc", "res-list-summary")),
        "duckduckgo": ("web-result", "h2", ("result__snippet",)),
    }
    ADS = frozenset(("b_ad", "result--ad", "algoSlug_icon", "b_attribution"))
    BLOCK_PAGE = r"""id=["']?(?:b_captcha|challenge-form)|<title>[^<]{0,200}(?:验证码|captcha|访问异常)"""
    REST_SECONDS = {"blocked": 300, "failed": 60}
    STATES = {
        "unused": Text("not used yet", "尚未使用"),
        "ok": Text("working", "正常"),
        "empty": Text("found nothing", "没有结果"),
        "filler": Text("gave only unrelated results", "只返回了无关结果"),
        "blocked": Text("blocked", "被拦截"),
        "failed": Text("unreachable", "无法访问"),
    }

    def __init__(self, name: str, url: str) -> None:
        self.name = name
        self.url = url
        self.state = "unused"
        self.detail = ""
        self._cookies: Dict[Tuple[str, str], str] = {}
        self._rest_until = 0.0

    def status(self) -> str:
        rest = math.ceil(self._rest_until - time.monotonic())
        resting = tr(f", resting for {rest} s", f"，冷却 {rest} 秒") if rest > 0 else ""
        return f"{self.name}: {self.STATES[self.state]}{resting}" + (f" ({self.detail})" if self.detail else "")

    async def search(self, caller: Caller, query: str, insist: bool) -> List[Hit]:
        if time.monotonic() < self._rest_until and not (insist and self.state == "failed"):
            return []
        try:
            self.state, hits = await in_thread(self._read, await self._ask(caller, query), query)
            self.detail = ""
            if self.state == "blocked" and self.name == "searxng":
                self.detail = tr("add json to its search.formats", "请在 search.formats 里加上 json")
        except Fault as fault:
            self.state, self.detail, hits = "failed", str(fault), []
        self._rest_until = time.monotonic() + self.REST_SECONDS.get(self.state, 0)
        return hits

    async def _ask(self, caller: Caller, query: str) -> Download:
        headers = dict(BROWSER_HEADERS)
        if self.name == "duckduckgo":
            headers.update({"Referer": self.url, "Sec-Fetch-Mode": "navigate"})
            headers["Content-Type"] = "application/x-www-form-urlencoded"
            form = urlencode({"q": query.replace("!", " "), "b": "", "kl": "wt-wt"}).encode()  # A !bang redirects.
            return await download(site_for(caller, self.url, True), "POST", headers, form, 4)
        url = re.sub(r"(/search)?/*$", "/search", self.url, count=1) if self.name == "searxng" else self.url
        extra = {"searxng": {"format": "json"}, "360": {"pn": "1"}}.get(self.name, {})
        site = site_for(caller, with_query(url, q=query, **extra), True)
        if self.name == "360":  # It blocks sooner those who come without its cookie.
            site.cookies = self._cookies
        return await download(site, headers=headers, timeout=6)

    def _read(self, page: Download, query: str) -> Tuple[str, List[Hit]]:
        if page.status in (202, 403, 429):
            return "blocked", []
        if page.status >= 400:
            raise Fault(f"HTTP {page.status}")
        source = decode_page(page)
        hits = [hit for hit in self._hits(source) if hit.title and hit.url]
        if not hits:
            is_block_page = re.search(self.BLOCK_PAGE, source.replace(f"<title>{query}", ""), re.I)
            return "blocked" if is_block_page or not source.strip() else "empty", []
        if self.name == "bing":  # It fobs programs off with results that match one word of the query, or none.
            terms = search_terms(query)
            hits = [hit for hit in hits if sum(term in " ".join(hit).lower() for term in terms) >= min(2, len(terms))]
        return "ok" if hits else "filler", hits

    def _hits(self, source: str) -> Iterator[Hit]:
        if self.name == "searxng":
            results = as_dict(json_or(source)).get("results")
            if results is None:
                raise Fault("its answer is not SearXNG's JSON", "返回的不是 SearXNG 的 JSON")
            for entry in map(as_dict, as_list(results)):
                title, url, snippet = (str(entry.get(key) or "") for key in ("title", "url", "content"))
                yield Hit(title, real_link(url), snippet)
            return
        block, heading, places = self.MARKUP[self.name]
        for result in parse_html(source)[0].find(block, *self.ADS):
            link = next((link for head in result.find(heading) for link in head.find("a")), None)
            if link and self.ADS.isdisjoint(result.names):
                snippets = (element.text(self.ADS) for place in places for element in result.find(place))
                yield Hit(link.text(), real_link(link.link), next(filter(None, snippets), ""))


NO_ENGINES = Text("Every search engine is switched off.", "搜索引擎都已关闭。")


def search_engines(runtime: "Runtime") -> List[Engine]:
    services = runtime.config.services
    urls = {
        "searxng": services.searxng,
        "bing": services.bing,
        "360": services.so360,
        "duckduckgo": services.duckduckgo,
    }
    return [runtime.engines.setdefault(name + url, Engine(name, url)) for name, url in urls.items() if url]


@builtin("web", "Search the web.", "搜索网页。", "outside", count=between(1, 20))
async def search_web(
    caller: Caller, query: str, count: int = 8, engine: Literal["auto", "bing", "360", "duckduckgo", "searxng"] = "auto"
) -> str:
    query = query.encode("utf-8", "replace").decode().strip()
    if not 0 < len(query) < 500:
        raise Fault("The query needs 1 to 499 characters.", "搜索词需要 1 到 499 个字符。")
    engines = [known for known in search_engines(caller.runtime) if engine in ("auto", known.name)]
    if not engines:
        named = Text(f"The engine {engine} is not set up.", f"搜索引擎 {engine} 未配置。")
        raise Fault(NO_ENGINES if engine == "auto" else named)
    hits: Dict[str, Hit] = {}
    insist = all(known.state in Engine.REST_SECONDS for known in engines)  # The network may be back.
    for known in engines:
        for hit in await known.search(caller, query, insist):
            hits.setdefault(re.sub(r"^https?://(www\.)?|/?(#.*)?$", "", hit.url[:2000]), hit)
        if len(hits) >= count:
            break
    if not hits:
        states = "; ".join(f"{known.name}: {Engine.STATES[known.state]}" for known in engines)
        if any(known.state == "empty" for known in engines):
            return tr(f"Nothing found. ({states})", f"没有找到结果。（{states}）")
        cause = shorten(next((known.detail for known in engines if known.detail), ""), 80)
        raise Fault(
            f"No engine could be searched ({states}). {cause}".strip(), f"搜索引擎都不可用（{states}）。{cause}"
        )
    lines = []
    for number, hit in enumerate(list(hits.values())[:count], 1):
        lines += [f"{number}. {one_line(hit.title, 120)}", one_line(hit.snippet, 200), one_line(hit.url, 2000)]
    return "\n".join(filter(None, lines))


@builtin("web", "State of the search engines.", "各搜索引擎的状态。", "rare")
def search_status(caller: Caller) -> str:
    states = "\n".join(engine.status() for engine in search_engines(caller.runtime))
    return states or str(NO_ENGINES)


# ---- Weather ---------------------------------------------------------------------------------------------------------

WMO_CODES = """0 晴 clear, 1 晴间多云 mainly clear, 2 多云 partly cloudy, 3 阴 overcast, 45 雾 fog,
    48 冻雾 freezing fog, 51 53 55 毛毛雨 drizzle, 56 57 冻毛毛雨 freezing drizzle, 61 小雨 light rain,
    63 中雨 rain, 65 大雨 heavy rain, 66 67 冻雨 freezing rain, 71 小雪 light snow, 73 中雪 snow,
    75 大雪 heavy snow, 77 米雪 snow grains, 80 小阵雨 light showers, 81 中阵雨 showers, 82 强阵雨 violent showers,
    85 86 阵雪 snow showers, 95 雷雨 thunderstorm, 96 99 雷雨伴冰雹 thunderstorm with hail,"""
PROVINCES = (
    "北京|天津|上海|重庆|河北|山西|辽宁|吉林|黑龙江|江苏|浙江|安徽|福建|江西|山东|河南|湖北|湖南|广东|海南|四川|贵州|云南|陕西|"
    "甘肃|青海|台湾|内蒙古|广西|西藏|宁夏|新疆"
)
PLACE_RANKS = ("PPLC", "PPLA", "PPLA2", "PPLA3", "PPLA4")  # The capital, then the seats of ever smaller regions.


def sky(code: Any) -> str:
    found = re.search(rf"\b{code} [\d ]*(\S+) ([a-z ]+),", WMO_CODES) if isinstance(code, int) else None
    return tr(found.group(2), found.group(1)) if found else tr("unknown", "未知")


async def ask_service(caller: Caller, url: str, **query: Any) -> Json:
    if not url:
        raise Fault("The owner has switched this service off.", "主人已关闭这项服务。")
    page = await download(site_for(caller, with_query(url, **query), True), timeout=10)
    reply = as_dict(json_or(page.body))
    if page.status != 200 or not reply or reply.get("error"):
        reason = f"HTTP {page.status} {one_line(str(reply.get('reason', '')), 200)}".strip()
        raise Fault(f"The weather service failed: {reason}", f"天气服务出错：{reason}")
    return reply


async def find_place(caller: Caller, city: str) -> Json:
    """The index holds one name for each place, with or without 市, and no provinces. So ask both ways, and rank."""
    with contextlib.suppress(ValueError):
        latitude, longitude = map(float, city.split(","))
        return {"name": city, "latitude": latitude, "longitude": longitude}
    name, _, region = (part.strip() for part in city.partition(","))
    name = re.sub(r"^中国(?=..)", "", name)
    split = re.fullmatch(rf"({PROVINCES})(?:省|市|\w{{0,3}}自治区)?\s*((?!市$)\w{{2,}})", name)
    region, name = split.groups() if split else (re.sub(rf"({PROVINCES}).*", r"\1", region), name)
    stem = re.sub(r"(?<=..)(市.*|[县区]| city| shi)$", "", name, count=1, flags=re.I)
    names = [name, stem, stem.replace(" ", "") if name.isascii() else stem + "市"]
    language = "en" if name.isascii() else "zh"  # It also chooses the index that is searched.
    url = caller.runtime.config.services.geocoding
    asked = (ask_service(caller, url, name=form, language=language, count=20) for form in dict.fromkeys(names))
    places = [as_dict(place) for reply in await asyncio.gather(*asked) for place in as_list(reply.get("results"))]
    places = [p for p in places if "latitude" in p and fold(region) in fold(f"{p.get('admin1')}/{p.get('country')}")]
    if not places:
        raise Fault(
            f"No place named {clip(city, 30)} was found. Try a nearby city, or pinyin.",
            f"找不到“{clip(city, 30)}”，请试试附近的城市或拼音。",
        )

    def rank(place: Json) -> Tuple[bool, int, float]:
        code, found = place.get("feature_code"), re.sub(r"[市县区'’]", "", fold(str(place.get("name"))))
        seat = PLACE_RANKS.index(code) if code in PLACE_RANKS else len(PLACE_RANKS)
        return found not in (fold(name), re.sub(r"[市县区'’]", "", fold(stem))), seat, -(place.get("population") or 0)

    return min(places, key=rank)


@builtin(
    "weather",
    "Weather now and for five days. Omit city for home.",
    "当前和未来五天的天气。本地可省略 city。",
    "outside",
)
async def get_weather(caller: Caller, city: str = "") -> str:
    city = unicodedata.normalize("NFKC", city.strip() or caller.runtime.config.bridge.city)[:100]
    if not city:
        raise Fault("Say which city; the owner has set no default city.", "请说明是哪个城市；主人还没有设置默认城市。")
    place = await find_place(caller, city)
    forecast = await ask_service(
        caller,
        caller.runtime.config.services.forecast,
        latitude=place["latitude"],
        longitude=place.get("longitude"),
        current="temperature_2m,apparent_temperature,relative_humidity_2m,weather_code,wind_speed_10m",
        daily="weather_code,temperature_2m_max,temperature_2m_min,precipitation_probability_max",
        timezone="auto",
        forecast_days=6,
    )
    names = [place.get("name"), place.get("admin1"), place.get("country_code") != "CN" and place.get("country")]
    title = tr(", ", "，").join(dict.fromkeys(str(name) for name in names if name))
    credit = tr("Data: Open-Meteo.com (CC BY 4.0)", "数据来源：Open-Meteo.com（CC BY 4.0）")
    return "\n".join([title, *describe_forecast(forecast), credit])


def describe_forecast(forecast: Json) -> Iterator[str]:
    units = {**as_dict(forecast.get("daily_units")), **as_dict(forecast.get("current_units"))}

    def line(label: str, values: Json, *figures: Tuple[str, str]) -> str:
        known = [(name, key) for name, key in figures if isinstance(values.get(key), (int, float))]
        parts = [f"{name}{round(values[key])}{units.get(key, '')}" for name, key in known]
        return label + tr(": ", "：") + tr(", ", "，").join([sky(values.get("weather_code")), *parts])

    now, daily = as_dict(forecast.get("current")), as_dict(forecast.get("daily"))
    yield line(
        tr("Now", "现在"),
        now,
        ("", "temperature_2m"),
        (tr("feels like ", "体感"), "apparent_temperature"),
        (tr("humidity ", "湿度"), "relative_humidity_2m"),
        (tr("wind ", "风速"), "wind_speed_10m"),
    )
    days = [dict(zip(daily, values)) for values in itertools.zip_longest(*map(as_list, daily.values()))]
    days = [day for day in days if str(day.get("time")) >= str(now.get("time", ""))[:10]]
    for label, day in zip((tr("Today ", "今天 "), tr("Tomorrow ", "明天 "), "", "", "", ""), days):
        yield line(
            label + str(day.get("time"))[5:],
            day,
            (tr("low ", "最低"), "temperature_2m_min"),
            (tr("high ", "最高"), "temperature_2m_max"),
            (tr("chance of rain ", "降水概率"), "precipitation_probability_max"),
        )


# ---- System ----------------------------------------------------------------------------------------------------------


@builtin(
    "system", "CPU, memory, disks and uptime of this computer.", "这台电脑的 CPU、内存、磁盘和开机时长。", "blocks"
)
def get_system_status(caller: Caller) -> str:
    before = cpu_times()
    time.sleep(0.1)
    idle, total = map(operator.sub, cpu_times(), before)
    load, cores = f"{1 - idle / total if total else 0:.0%}", os.cpu_count()
    memory, available = map(human_size, memory_bytes())
    lines = [
        tr(f"CPU: {load} busy, {cores} core(s)", f"CPU：使用率 {load}，{cores} 核"),
        tr(f"Memory: {available} free of {memory}", f"内存：可用 {available}，共 {memory}"),
    ]
    for path in disk_paths():
        with contextlib.suppress(OSError):
            size, free = map(human_size, disk_space(path))
            lines.append(tr(f"Disk {path}: {free} free of {size}", f"磁盘 {path}：可用 {free}，共 {size}"))
    hours, minutes = divmod(int(uptime_seconds()) // 60, 60)
    days, hours = divmod(hours, 24)
    return "\n".join(
        [*lines, tr(f"Uptime: {days} d {hours} h {minutes} min", f"已开机：{days} 天 {hours} 小时 {minutes} 分")]
    )


@builtin(
    "system",
    "The date and time now; with date, that day's weekday, lunar date and distance from today.",
    "现在的日期和时间；给 date 则查那天星期几、农历和相隔天数。",
    timezone=hint("Only for elsewhere: Europe/Paris or +01:00", "仅外地需要：Europe/Paris 或 +01:00"),
    date=hint("As spoken: today, Christmas, 2030-01-31", "照原话：今天、春节、2030-01-31"),
)
async def get_current_time(caller: Caller, timezone: str = "", date: str = "") -> str:
    check_clock()
    is_local = fold(timezone) in (*NOTHING, "local", "本地", "当地")
    now, zone = time.time(), Family.zone if is_local else await in_thread(parse_zone, timezone)
    if fold(date) in NOTHING:
        return spoken_time(now, zone)
    day, today = TimePhrase(date, now, zone).day(), day_and_seconds(now, zone)[0]
    distance, count = Text(), abs(day - today)
    if count:
        distance = Text(f"; in {count} day(s)", f"，还有 {count} 天")
    if day < today:
        distance = Text(f"; {count} day(s) ago", f"，已过去 {count} 天")
    is_known = FIRST_LUNAR_DAY <= day < first_of(2101)
    lunar = Text("; ", "，") + lunar_name(*lunar_date(day)[1:]) if is_known else Text()
    return f"{spoken_day(day, today) + lunar + distance}{tr('. It is now ', '。现在是 ')}{spoken_time(now, zone)}"


LIST = hint("A list that all share, such as shopping", "全家共享的清单名，如购物清单")


@builtin("system", "Save a private note, or add to a list.", "记一条私人笔记，或加到清单。", "changes", list_=LIST)
async def add_note(caller: Caller, content: str, list_: str = "") -> str:
    post, list_ = caller.runtime.post, unless_blank(list_)
    contents = things_in(content) if list_ else [content]
    number, count = await post.run_as(caller.member.user, post.notes.add, list_, contents)
    if not list_:
        return tr(f"Saved as note {number}.", f"已记下，是第 {number} 条笔记。")
    added = some_notes(contents)
    words = Text(f"Added to {list_}: {added}. It has {count} item(s).", f"已加到{list_}：{added}。现在共 {count} 项。")
    names = await post.run(post.notes.names) if count == len(contents) else []
    others = some_notes([name for name in names if list_key(name) != list_key(list_)])
    return str(words + Text(f" Other lists: {others}.", f"另有清单：{others}。") if others else words)


@builtin("system", "Read my notes, or a shared list.", "查看我的笔记，或共享清单。", list_=LIST)
async def list_notes(caller: Caller, list_: str = "") -> str:
    post, list_ = caller.runtime.post, unless_blank(list_)
    notes = await post.run_as(caller.member.user, post.notes.listing, list_)
    if list_:
        lines = [f"{note['number']}. {note['content']}" for note in notes]
        return "\n".join(lines) or tr(f"{list_} is empty.", f"{list_}是空的。")
    lines = [f"{note['number']}. [{local_time(note['time'])}] {note['content']}" for note in notes]
    names = ", ".join(await post.run(post.notes.names))
    shared = (
        tr(f"\n[Shared lists, read with list=NAME: {names}]", f"\n[共享清单（用 list 查看）：{names}]") if names else ""
    )
    return ("\n".join(lines) or tr("There are no notes.", "没有笔记。")) + shared


@builtin(
    "system",
    "Delete from my notes or a list: by content, by number, or with neither, everything. undo brings it back.",
    "从笔记或清单删除：按 content 或 number，都不给则全删。undo 撤销上次删除。",
    "destroys",
    number=Arg(low=0, never_blank=True),
    content=Arg(never_blank=True),
    list_=Arg(never_blank=True),
)
async def clear_notes(
    caller: Caller,
    number: Optional[int] = None,
    content: Optional[str] = None,
    list_: Optional[str] = None,
    undo: bool = False,
) -> str:
    post, user = caller.runtime.post, caller.member.user
    content, list_ = content and unless_blank(content), list_ and unless_blank(list_)
    if undo:
        back = some_notes(await post.run_as(user, post.notes.undo, list_ or ""))
        return tr(f"Brought back: {back}", f"已恢复：{back}")
    if not (number or content) and (number == 0 or "" in (content, list_)):
        raise Fault(
            "Give the number or content of what to delete; for everything, content=all.",
            "请给出要删除的 number 或 content；全删请用 content=全部。",
        )
    words = "" if fold(content or "") in EVERY_ONE else content or ""
    gone = await post.run_as(user, post.notes.clear, list_ or "", number or 0, words)
    if not gone:
        return tr("There was nothing to delete.", "本来就是空的。")
    count, what = len(gone), some_notes(gone)
    return tr(
        f"Deleted {count} {'item' if list_ else 'note'}(s): {what}. That can be undone.",
        f"已删除 {count} 条：{what}。可以撤销。",
    )


@builtin("system", "Make random passwords.", "生成随机密码。", "rare", length=between(4, 64), count=between(1, 10))
def password_gen(
    caller: Caller, length: int = 16, numbers: bool = True, symbols: bool = True, uppercase: bool = True, count: int = 1
) -> str:
    import secrets

    letters = "abcdefghijkmnpqrstuvwxyz"  # Without those that are mistaken for 0 and 1.
    wanted = {letters: True, letters.upper(): uppercase, "23456789": numbers, "!@#$%^&*-_=+?": symbols}
    kinds = [kind for kind in wanted if wanted[kind]]
    alphabet = "".join(kinds)
    drawn = ("".join(secrets.choice(alphabet) for _ in range(length)) for _ in itertools.count())
    return "\n".join(itertools.islice((word for word in drawn if all(set(word) & set(kind) for kind in kinds)), count))


class QrCode:
    """A QR code (ISO/IEC 18004) in byte mode at error correction level M."""

    # By version, from 1: the number of blocks, and the check bytes of each.
    BLOCKS = "1 1 1 2 2 4 4 4 5 5 5 8 9 9 10 10 11 13 14 16 17 17 18 20 21 23 25 26 28 29 31 33 35 37 38 40 43 45 47 49"
    CHECK_BYTES = "10 16 26 18 24 16 18 22 22 26 30 22 22 24 24 28 28 26 26 26 26" + " 28" * 19
    MASKS: Tuple[Callable[[int, int], int], ...] = (  # A module is flipped where the mask gives 0.
        lambda row, column: (row + column) % 2,
        lambda row, column: row % 2,
        lambda row, column: column % 3,
        lambda row, column: (row + column) % 3,
        lambda row, column: (row // 2 + column // 3) % 2,
        lambda row, column: row * column % 2 + row * column % 3,
        lambda row, column: (row * column % 2 + row * column % 3) % 2,
        lambda row, column: ((row + column) % 2 + row * column % 3) % 2,
    )

    def __init__(self, text: str) -> None:
        data = text.encode("utf-8", "replace")
        charset = "" if text.isascii() else "011100011010"  # ECI 26: UTF-8.
        for version in range(1, 41):
            blocks, check, capacity = self._layout(version)
            head = f"{charset}0100{len(data):0{8 if version < 10 else 16}b}"
            if data and len(head) + 8 * len(data) <= 8 * capacity:
                break
        else:
            raise Fault("A QR code holds 1 to 2,300 bytes of text.", "二维码能容纳 1 到 2300 字节的文字。")
        bits = (head + self._bits(data) + "0000")[: 8 * capacity]
        bits += "0" * (-len(bits) % 8)
        payload = (int(bits, 2).to_bytes(len(bits) // 8, "big") + b"\xec\x11" * capacity)[:capacity]
        self.version, self.size = version, 17 + 4 * version
        self._fixed: Dict[Tuple[int, int], bool] = {}
        self._draw_patterns()
        stream = self._bits(self._interleave(payload, blocks, check))
        cells = dict(itertools.zip_longest(self._data_cells(), map(int, stream), fillvalue=0))
        self.rows = min((self._masked(cells, mask) for mask in range(8)), key=self._penalty)

    @staticmethod
    def _aligners(version: int) -> int:
        """How many alignment patterns there are to a side."""
        return version // 7 + 2 if version > 1 else 0

    @classmethod
    def _layout(cls, version: int) -> Tuple[int, int, int]:
        """The number of blocks, the check bytes of each, and the bytes left for data."""
        modules, aligners = (16 * version + 128) * version + 64, cls._aligners(version)
        modules -= (25 * aligners - 10) * aligners - 55 if aligners else 0
        modules -= 36 if version >= 7 else 0
        blocks, check = (int(numbers.split()[version - 1]) for numbers in (cls.BLOCKS, cls.CHECK_BYTES))
        return blocks, check, modules // 8 - blocks * check

    @staticmethod
    def _bits(data: bytes) -> str:
        return "".join(f"{byte:08b}" for byte in data)

    @staticmethod
    def _interleave(payload: bytes, blocks: int, check: int) -> bytes:
        """Split into blocks, give each its Reed-Solomon bytes over GF(256), and deal them out in turn."""
        powers = [1]
        while len(powers) < 510:
            powers.append(powers[-1] * 2 ^ (0x11D if powers[-1] > 127 else 0))
        logs = {value: exponent for exponent, value in enumerate(powers[:255])}
        generator = [1]
        for root in range(check):
            scaled = [powers[logs[term] + root] if term else 0 for term in generator]
            generator = list(map(operator.xor, [*generator, 0], [0, *scaled]))
        multiples = {factor: bytes(powers[logs[term] + logs[factor]] for term in generator) for factor in logs}
        short, longer = divmod(len(payload), blocks)
        ends = [index * short + max(0, index - (blocks - longer)) for index in range(blocks + 1)]
        parts, checks = [payload[start:end] for start, end in zip(ends, ends[1:])], []
        for part in parts:
            remainder = 0
            for byte in part:
                remainder = remainder << 8 ^ byte << 8 * check
                remainder ^= int.from_bytes(multiples.get(remainder >> 8 * check, b""), "big")
            checks.append(remainder.to_bytes(check, "big"))
        columns = itertools.chain(itertools.zip_longest(*parts), zip(*checks))
        return bytes(byte for column in columns for byte in column if byte is not None)

    @staticmethod
    def _with_bch(value: int, polynomial: int) -> int:
        remainder = value = value << polynomial.bit_length() - 1
        while remainder.bit_length() >= polynomial.bit_length():
            remainder ^= polynomial << remainder.bit_length() - polynomial.bit_length()
        return value | remainder

    def _draw_patterns(self) -> None:
        size, fixed, count = self.size, self._fixed, self._aligners(self.version)

        def draw_target(row: int, column: int, radius: int, light_rings: Tuple[int, ...]) -> None:
            for down, right in itertools.product(range(-radius, radius + 1), repeat=2):
                if 0 <= row + down < size and 0 <= column + right < size:
                    fixed[row + down, column + right] = max(abs(down), abs(right)) not in light_rings

        for index in range(size):
            fixed[6, index] = fixed[index, 6] = index % 2 == 0
        for row, column in ((3, 3), (3, size - 4), (size - 4, 3)):
            draw_target(row, column, 4, (2, 4))
        step = 26 if self.version == 32 else 2 * math.ceil((size - 13) / (2 * max(1, count - 1)))
        centres = [6, *(size - 7 - index * step for index in range(count - 1))] if count else []
        for centre in itertools.product(centres, repeat=2):
            if centre not in ((6, 6), (6, size - 7), (size - 7, 6)):
                draw_target(centre[0], centre[1], 2, (1,))
        if self.version >= 7:
            for index in range(18):
                near, far = index // 3, size - 11 + index % 3
                fixed[near, far] = fixed[far, near] = bool(self._with_bch(self.version, 0x1F25) >> index & 1)
        self._draw_format(0)

    def _draw_format(self, mask: int) -> None:
        size, bits = self.size, self._with_bch(mask, 0x537) ^ 0x5412  # Level M's own two bits are zero.
        first = [(row, 8) for row in (0, 1, 2, 3, 4, 5, 7, 8)] + [(8, column) for column in (7, 5, 4, 3, 2, 1, 0)]
        second = [(8, size - 1 - index) for index in range(8)] + [(size - 7 + index, 8) for index in range(7)]
        for index in range(15):
            self._fixed[first[index]] = self._fixed[second[index]] = bool(bits >> index & 1)
        self._fixed[size - 8, 8] = True

    def _data_cells(self) -> Iterator[Tuple[int, int]]:
        """Two columns at a time from the right, up and down in turn, around the patterns."""
        for turn, right in enumerate([*range(self.size - 1, 6, -2), 5, 3, 1]):
            for row in range(self.size)[:: 1 if turn % 2 else -1]:
                yield from (cell for cell in ((row, right), (row, right - 1)) if cell not in self._fixed)

    def _masked(self, cells: Mapping[Any, int], mask: int) -> List[str]:
        self._draw_format(mask)
        grid, keeps = [["0"] * self.size for _ in range(self.size)], self.MASKS[mask]
        for (row, column), bit in cells.items():
            grid[row][column] = "01"[bit if keeps(row, column) else 1 - bit]
        for (row, column), dark in self._fixed.items():
            grid[row][column] = "01"[dark]
        return ["".join(row) for row in grid]

    @staticmethod
    def _penalty(rows: List[str]) -> int:
        """How hard a masking is to scan: long runs, solid squares, false finder patterns, and imbalance."""
        lines = " ".join([*rows, *map("".join, zip(*rows))])
        runs = sum(len(run) - 2 for run in re.findall("0{5,}|1{5,}", lines))
        numbers, inner = [int(row, 2) for row in rows], (1 << len(rows) - 1) - 1
        pairs = zip(numbers, numbers[1:])
        squares = sum(bin(~((a ^ b) | (a ^ b) >> 1 | (a ^ a >> 1)) & inner).count("1") for a, b in pairs)
        finders = lines.count("10111010000") + lines.count("00001011101")
        return runs + 3 * squares + 40 * finders + 10 * int(abs(lines.count("1") * 10 / len(rows) ** 2 - 10))

    def png(self, pixels: int) -> bytes:
        import zlib

        def chunk(kind: bytes, body: bytes) -> bytes:
            return struct.pack("!I", len(body)) + kind + body + struct.pack("!I", zlib.crc32(kind + body))

        rows = [row.center(self.size + 8, "0") for row in [""] * 4 + self.rows + [""] * 4]  # With its quiet zone.
        scale = max(4, pixels // len(rows))
        width, enlarge = len(rows) * scale, {ord("0"): "1" * scale, ord("1"): "0" * scale}
        lines = (int(row.translate(enlarge), 2) << -width % 8 for row in rows)
        stride = (width + 7) // 8 + 1  # Each line starts with a 0, for "no filter".
        image = b"".join(line.to_bytes(stride, "big") * scale for line in lines)
        header = struct.pack("!IIBBBBB", width, width, 1, 0, 0, 0, 0)
        chunks = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(image)), chunk(b"IEND", b"")
        return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


@builtin(
    "system", "Save a QR code as an image file.", "生成二维码图片文件。", "blocks rare changes", size=between(1, 4096)
)
def qrcode_gen(caller: Caller, text: str, size: int = 256) -> str:
    image, workspace = QrCode(text).png(size), Workspace(caller.runtime.config, writing=True)
    path = workspace.vacant(random_id("qrcode-", 4) + ".png", overwrite=False)
    check_room(path, len(image))
    write_atomically(path, [image], None)
    return tr("Saved in the workspace as ", "已保存到工作区：") + workspace.shown(path)


# For each kind of quantity: a unit's size, then its names.
UNITS = {
    "length": """1 m meter metre 米 公尺, 1e3 km kilometer kilometre 千米 公里, .1 dm 分米,
        .01 cm centimeter centimetre 厘米 公分, .001 mm millimeter millimetre 毫米, .3048 ft foot feet 英尺,
        .0254 in inch inches 英寸, 1609.344 mi mile 英里, .9144 yd yard 码, 1852 nmi 海里, 500 li 里, 10/3 zhang 丈,
        1/3 chi 尺, 1/30 cun 寸""",
    "mass": """1 kg kilogram kilo 千克 公斤, .001 g gram 克, 1e-6 mg milligram 毫克, 1e3 t ton tonne 吨,
        .45359237 lb pound 磅, .028349523125 oz ounce 盎司, .5 jin 斤, .05 liang 两, .005 qian 钱""",
    "area": """1 m2 sqm squaremeter squaremetre 平方米 平米, 1e6 km2 squarekilometer 平方公里 平方千米,
        1e-4 cm2 平方厘米, 1e4 ha hectare 公顷, 2000/3 mu 亩, 4046.8564224 acre 英亩,
        .09290304 ft2 sqft squarefoot squarefeet 平方英尺""",
    "volume": "1 l liter litre 升, .001 ml milliliter millilitre 毫升, 1e3 m3 立方米, 3.785411784 gal gallon 加仑",
    "speed": "1 m/s 米每秒 米/秒, 1/3.6 km/h kph kmh 公里每小时 千米每小时 公里/小时, .44704 mph, 1852/3600 kn knot 节",
    "time": "1 s sec second 秒, 60 min minute 分钟, 3600 h hr hour 小时, 86400 d day 天, 604800 week 周 星期",
    "temperature": "1 c °c celsius 度 摄氏 摄氏度, 5/9 f °f fahrenheit 华氏 华氏度, 1 k kelvin 开 开尔文",
}
ABSOLUTE_ZERO = {"c": -273.15, "f": -459.67}


def find_unit(name: str) -> Optional[Tuple[str, float, float]]:
    """A unit's kind, its size, and where absolute zero lies on its scale."""
    name = re.sub(r"^市|^degrees?|\^", "", fold(name[:40]))
    for wanted, (kind, units) in itertools.product((name, re.sub(r"(?<=..)s$", "", name)), UNITS.items()):
        for size, *names in map(str.split, units.split(",")):
            if wanted in names:
                top, _, bottom = size.partition("/")
                return kind, float(top) / float(bottom or 1), ABSOLUTE_ZERO.get(names[0], 0)
    return None


def unknown_unit(name: str, kind: str) -> Fault:
    """Offers a few units of the kind that the other unit has, or else one of each kind."""
    rows = UNITS[kind].split(",")[:6] if kind else [units.split(",")[0] for units in UNITS.values()]
    en = ", ".join(row.split()[1] for row in rows)
    zh = "、".join(next(itertools.filterfalse(str.isascii, row.replace("°", "").split()), "mph") for row in rows)
    name = clip(name, 20)
    return Fault(f"The unit {name} is unknown. Use one such as {en}.", f"不认识单位“{name}”，请改用{zh}等。")


def spoken_number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value + 0.0:.{15 if abs(value) >= 1e9 else 12}g}"


@builtin(
    "system",
    "Convert length, weight, area, volume, speed or temperature.",
    "单位换算：长度、重量、面积、体积、速度、温度，含斤两里亩。",
)
def unit_convert(caller: Caller, value: float, from_: str, to: str) -> str:
    source, target = find_unit(from_), find_unit(to)
    if not (source and target):
        raise unknown_unit(to if source else from_, (source or target or [""])[0])
    (kind, size, zero), (other_kind, other_size, other_zero) = source, target
    if kind != other_kind:
        raise Fault(f"{from_} is {kind} and {to} is {other_kind}.", f"{from_} 和 {to} 不是同一类单位。")
    if kind == "temperature" and value < zero:
        raise Fault("That is below absolute zero.", "这个温度低于绝对零度。")
    result = (value - zero) * size / other_size + other_zero
    result = round(result, 9) if kind == "temperature" else result
    if not math.isfinite(result):
        raise Fault("The result is too large.", "结果太大。")
    return f"{spoken_number(value)} {from_} = {spoken_number(result)} {to}"


MAX_BITS = 4000  # Of any whole number in a calculation: about 1,200 digits.
MATH_NAMES = "pi e tau sqrt exp log log2 log10 sin cos tan asin acos atan floor ceil radians degrees gcd hypot".split()


def bounded_power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int) and (base.bit_length() - 1) * exponent > MAX_BITS:
        raise OverflowError
    return base**exponent


OPERATORS: Dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Div": operator.truediv,
    "Mod": operator.mod,
    "FloorDiv": operator.floordiv,
    "Pow": bounded_power,
    "USub": operator.neg,
    "UAdd": operator.pos,
}


def round_half_up(value: Any, digits: int = 0) -> Any:
    """As taught in school. Python's own would take 2.5 to 2, and 2.675 to 2.67."""
    nudged = value * (1 + 1e-15) if abs(value) < 1e14 else value
    return round(nudged, max(-300, min(digits, 300)))


def evaluate(node: Any) -> Any:
    """The value of a syntax tree of arithmetic. Anything else is a KeyError or a TypeError."""
    kind = type(node).__name__
    if kind == "Constant":
        value = node.value
    elif kind in ("BinOp", "UnaryOp"):
        operands = (node.left, node.right) if kind == "BinOp" else (node.operand,)
        value = OPERATORS[type(node.op).__name__](*map(evaluate, operands))
    else:
        names = {name: getattr(math, name) for name in MATH_NAMES}
        names.update(abs=abs, min=min, max=max, pow=bounded_power, ln=math.log)
        names.update(round=round_half_up)
        names.update(factorial=lambda count: math.factorial(min(count, 1000)))  # 1000! is past the bound already.
        called = kind == "Call" and not node.keywords
        value = names[node.func.id](*map(evaluate, node.args)) if called else names[node.id]
        value = round(value, 15) if called and node.func.id in ("sin", "cos", "tan") else value  # sin(pi) is 0.
    if type(value) not in (int, float):
        raise ValueError if isinstance(value, complex) else TypeError
    if abs(value) >= 2**MAX_BITS or (isinstance(value, float) and math.isnan(value)):
        raise OverflowError
    return value


@builtin("system", "Work out arithmetic, such as (1+2)*3^2 or sqrt(2).", "计算算式，如 (1+2)*3^2 或 sqrt(2)。")
def calculate(caller: Caller, expression: str) -> str:
    import ast

    if len(expression) > 500:
        raise Fault("The expression may have 500 characters.", "算式最多 500 个字符。")
    source = re.sub("[⁰¹²³⁴-⁹]+", r"**\g<0>", expression)
    signs = str.maketrans({"×": "*", "÷": "/", "−": "-", "^": "**", "π": "pi"})
    source = unicodedata.normalize("NFKC", source).translate(signs).lower().strip(" =?\n")
    source = re.sub(r"([\d.]+)%(?!\s*[\w(.])", r"(\1/100)", source)  # Per cent, unless a divisor follows.
    try:
        return f"{expression.strip(' =?＝？')} = {spoken_number(evaluate(ast.parse(source, mode='eval').body))}"
    except ZeroDivisionError:
        raise Fault("That divides by zero.", "不能除以零。") from None
    except (OverflowError, MemoryError):
        raise Fault("The result is too large.", "结果太大。") from None
    except ValueError:
        raise Fault("That has no real value.", "算式在实数范围内没有意义。") from None
    except (SyntaxError, KeyError, TypeError, AttributeError):
        raise Fault(
            "Use only numbers, + - * / % ^ ( ) and functions such as sqrt, sin, log and round.",
            "只能用数字、+ - * / % ^ ( ) 和 sqrt、sin、log、round 等函数。",
        ) from None


@builtin("system", "Check that the bridge works.", "桥接自检。", "blocks rare")
def self_test(caller: Caller) -> str:
    config = caller.runtime.config
    lines, failed = [f"xiaozhi-bridge {__version__}, Python {sys.version.split()[0]}, {sys.platform}"], False
    folders: Dict[str, Callable[[], str]] = {
        tr("workspace", "工作区"): lambda: Workspace(config).root,
        tr("data", "数据目录"): lambda: config.data,
    }
    for label, folder in folders.items():
        try:
            check_writable(folder())
            lines.append(label + tr(": ok", "：正常"))
        except (Fault, OSError) as error:
            lines.append(f"{label}: {error.strerror if isinstance(error, OSError) else error}")
            failed = True
    if config.faults:
        lines.append(tr("bridge.ini has mistakes; run doctor.", "bridge.ini 有错误，请运行 doctor。"))
    for name, upstream in list(caller.runtime.upstreams.items()):
        lines.append(f"{name}: {UPSTREAM_STATES[upstream.state]}, {len(upstream.definitions)} " + tr("tools", "个工具"))
        failed |= upstream.state is UpstreamState.FAILED
    if failed or config.faults:
        return "\n".join([*lines, tr("Something needs attention.", "有问题需要处理。")])
    return "\n".join([*lines, tr("All is well.", "一切正常。")])


# ---- Dev -------------------------------------------------------------------------------------------------------------


@builtin("dev", "Check and indent JSON.", "校验并格式化 JSON。")
def json_format(caller: Caller, input: str) -> str:
    def refuse(word: str) -> None:
        raise ValueError(f"{word} is no JSON value")

    try:
        json.loads(input, parse_constant=refuse, parse_int=len)
    except ValueError as error:
        raise Fault(f"Not JSON: {error}", f"不是有效的 JSON：{error}") from None
    # Token by token, so that every number, escape and repeated key stays exactly as it was written.
    parts, depth, size = [], 0, 0
    for match in re.finditer(r'"[^"\\]*(?:\\.[^"\\]*)*"|\[\s*\]|\{\s*\}|[^\s"\[\]{},:]+|\S', input):
        token = match.group()
        depth += {"[": 1, "{": 1, "]": -1, "}": -1}.get(token, 0)
        if token in ("[", "{", ","):
            token += "\n" + "  " * depth
        elif token in ("]", "}"):
            token = "\n" + "  " * depth + token
        parts.append(": " if token == ":" else token)
        size += len(token)
        if size > 8 * MB:
            raise Fault("The indented text would be over 8 MB.", "格式化后会超过 8 MB。")
    return "".join(parts)


@builtin("dev", "Encode as Base64.", "Base64 编码。")
def base64_encode(caller: Caller, text: str) -> str:
    return base64.b64encode(text.encode("utf-8", "replace")).decode()


@builtin("dev", "Decode Base64.", "Base64 解码。")
def base64_decode(caller: Caller, text: str) -> str:
    text = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True).decode()
    except UnicodeDecodeError:
        raise Fault("That decodes to binary data, not UTF-8 text.", "解码结果是二进制数据，不是 UTF-8 文本。") from None
    except ValueError:
        raise Fault("That is not Base64.", "这不是有效的 Base64。") from None


@builtin("dev", "URL-encode.", "URL 编码。")
def url_encode(caller: Caller, text: str) -> str:
    return "".join(quote(text[start : start + 4 * KB], "", errors="replace") for start in range(0, len(text), 4 * KB))


@builtin("dev", "URL-decode.", "URL 解码。")
def url_decode(caller: Caller, text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:
        raise Fault("That does not decode to UTF-8 text.", "解码结果不是 UTF-8 文本。") from None


@builtin("dev", "Unix timestamp to date, or back.", "Unix 时间戳与日期互转。")
def timestamp_convert(caller: Caller, input: str) -> str:
    input = input.strip()
    try:
        if re.fullmatch(r"-?\d{1,14}(\.\d+)?", input):
            moment = float(input) / (1000 if abs(float(input)) >= 1e11 else 1)  # So large a number is in milliseconds.
        else:
            moment = TimePhrase(input, time.time()).moment()
        utc = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))
        return f"{spoken_time(moment)}\nUTC: {utc}\nUnix: {math.floor(moment)} s, {round(moment * 1000)} ms"
    except (OverflowError, OSError, ValueError):
        raise Fault("That time is out of range.", "时间超出范围。") from None


@builtin("dev", "Make random UUIDs.", "生成随机 UUID。", count=between(1, 20))
def uuid_gen(caller: Caller, count: int = 1) -> str:
    # Version 4, by hand, because the uuid module is one more package on OpenWrt.
    drawn = (os.urandom(16).hex() for _ in range(count))
    return "\n".join(f"{h[:8]}-{h[8:12]}-4{h[13:16]}-{8 + int(h[16], 16) % 4:x}{h[17:20]}-{h[20:]}" for h in drawn)


@builtin("dev", "Hash text (md5, sha1, sha256, sha512...).", "计算哈希（md5、sha1、sha256、sha512 等）。")
def hash_calc(caller: Caller, text: str, algorithm: str = "sha256") -> str:
    known = {name.replace("_", ""): name for name in sorted(hashlib.algorithms_guaranteed) if "shake" not in name}
    name = known.get(re.sub(r"[-_\s]", "", algorithm.lower()) or "sha256")
    if name is None:
        raise Fault(
            "algorithm must be one such as md5, sha1, sha256 or sha512.",
            "algorithm 请用 md5、sha1、sha256、sha512 等。",
        )
    return hashlib.new(name, text.encode("utf-8", "replace")).hexdigest()


REGEX_SECONDS = 2
MAX_MATCHES = 50
# A match cannot be interrupted and holds the interpreter's lock, so it runs this in a process of its own.
REGEX_PROGRAM = f"""import itertools, json, re, sys
if sys.platform == "linux":
    import resource
    resource.setrlimit(resource.RLIMIT_AS, ({256 * MB}, {256 * MB}))
pattern, text = json.loads(sys.stdin.buffer.read())
found = itertools.islice(re.finditer(pattern, text), {MAX_MATCHES + 1})
print(json.dumps([match.regs[:10] for match in found]))"""


@builtin("dev", "Find the matches of a regular expression.", "测试正则表达式。")
async def regex_test(caller: Caller, pattern: str, text: str) -> str:
    try:
        if len(pattern) > 1000:
            raise ValueError("longer than 1000 characters")
        await in_thread(re.compile, pattern)
    except (re.error, ValueError, OverflowError) as error:
        raise Fault(f"The pattern is not valid: {error}", f"正则表达式无效：{error}") from None
    config, command = caller.runtime.config, (sys.executable, "-ISc", REGEX_PROGRAM)
    ran = await run_program(command, config.home, config.child_env(), REGEX_SECONDS, to_json([pattern, text]))
    if ran.failed:
        raise Fault("The pattern takes too long on this text. Simplify it.", "正则表达式耗时太长，请简化。")
    found = from_json(ran.output)
    count = f"{MAX_MATCHES}+" if len(found) > MAX_MATCHES else len(found)
    lines = [tr(f"{count} match(es)", f"{count} 处匹配")]
    for spans in found[:MAX_MATCHES]:
        whole, *groups = (None if start < 0 else clip(text[start:end], 200) for start, end in spans)
        lines.append(f"@{spans[0][0]}: {whole}" + (f" {to_json(groups)}" if groups else ""))
    return "\n".join(lines)


def named_host(host: str, port: int = 80) -> str:
    """The host that a model named, whether it gave a name, an address or a whole URL."""
    host = unquoted(host)[:2000]
    if parse_address(host) is None:
        host = check_url(host if "://" in host else "http://" + host, "http", "https").hostname or ""
    return check_url(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}", "http").hostname or ""


@builtin("dev", "Look up a domain's addresses.", "查询域名的 IP 地址。", "blocks outside")
def dns_lookup(caller: Caller, domain: str) -> str:
    host = named_host(domain)
    found = caller.runtime.network.resolve(host, 80, not caller.member.allows("lan"))
    return f"{host}: " + ", ".join(dict.fromkeys(entry[4][0] for entry in found))


@builtin("dev", "Make an HTTP request.", "发送 HTTP 请求。", "destroys outside")
async def http_request(
    caller: Caller, url: str, method: str = "GET", headers: Optional[Json] = None, body: str = ""
) -> str:
    method = method.strip().upper() or "GET"
    given = {name.title(): str(value) for name, value in (headers or {}).items()}
    if method not in ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"):
        raise Fault(
            "method must be GET, HEAD, POST, PUT, PATCH, DELETE or OPTIONS.",
            "method 请用 GET、POST、PUT 或 DELETE 等。",
        )
    for name, value in given.items():
        ours = name in ("Host", "Content-Length", "Transfer-Encoding", "Connection") or name.startswith("Proxy-")
        if ours or not is_plain_header(name, value):
            raise Fault(f"The header {clip(name, 40)!r} cannot be sent.", f"不能发送请求头 {clip(name, 40)!r}。")
    site = site_for(caller, url)
    if body:
        given.setdefault("Content-Type", "text/plain; charset=utf-8" if json_or(body) is None else "application/json")
    site.credentials.update(given)  # Any of them may be a secret, so none follows a redirect to another site.
    page = await download(site, method, body=body.encode("utf-8", "replace") if body else None)
    text = await in_thread(lambda: readable(decode_page(page))) if is_text(page) else describe_binary(page)
    more = tr("\n[The rest was left out.]", "\n[其余内容已省略。]") if len(text) > 30000 or not page.complete else ""
    return f"HTTP {page.status} {clip(page.headers.get('Content-Type', ''), 100)}\n{SECRETS.head(text, 30000)}{more}"


@builtin(
    "dev",
    "Check whether a TCP port is open. timeout is in ms.",
    "检查 TCP 端口是否开放。timeout 单位为毫秒。",
    "blocks outside",
    port=between(1, 65535),
    timeout=between(1, 20000),
)
def port_check(caller: Caller, host: str, port: int, timeout: int = 3000) -> str:
    name = named_host(host, port)
    try:  # Never through the proxy, which says yes to any port.
        caller.runtime.network.dial(name, port, timeout / 1000, not caller.member.allows("lan")).close()
    except Unsent as fault:
        if fault.cause is not Cause.NETWORK:
            raise
        return tr(f"Port {port} of {name} is closed, or does not answer.", f"{name} 的端口 {port} 不通。")
    return tr(f"Port {port} of {name} is open.", f"{name} 的端口 {port} 是开放的。")


# ---- Shell -----------------------------------------------------------------------------------------------------------

C_COMPILERS = ("cc", "gcc", "clang", "tcc")


def first_installed(*names: str) -> Optional[str]:
    import shutil

    return next(filter(None, map(shutil.which, names)), None)


async def run_in_workspace(
    caller: Caller, command: Union[str, Sequence[str]], timeout: float, stdin: str = "", encoding: str = "utf-8"
) -> Finished:
    config = caller.runtime.config
    env = config.child_env({"PYTHONIOENCODING": encoding})
    return await run_program(command, (await in_thread(Workspace, config)).root, env, timeout, stdin, encoding)


@builtin(
    "shell",
    "Run a command in this computer's shell.",
    "在这台电脑上执行命令。",
    "destroys outside",
    timeout=between(0.1, 120),
)
async def run_command(caller: Caller, command: str, timeout: float = 30) -> Json:
    return program_result(await run_in_workspace(caller, command, timeout, encoding=CONSOLE_ENCODING))


@builtin("shell", "Run Python code.", "运行 Python 代码。", "destroys outside", timeout=between(0.1, 60))
async def run_python(caller: Caller, code: str, timeout: float = 15) -> Json:
    return program_result(await run_in_workspace(caller, (sys.executable, "-u", "-"), timeout, code))


@builtin("shell", "Run a Bash script.", "运行 Bash 脚本。", "rare destroys outside", timeout=between(0.1, 120))
async def run_bash(caller: Caller, command: str, timeout: float = 15) -> Json:
    bash = await in_thread(first_installed, "bash")
    if bash is None:
        raise Fault("Bash is not installed here. Use run_command.", "这台电脑没有安装 Bash，请用 run_command。")
    return program_result(await run_in_workspace(caller, (bash, "-c", command), timeout))


@builtin(
    "shell", "Compile and run a C program.", "编译并运行 C 程序。", "rare destroys outside", timeout=between(0.1, 60)
)
async def run_c(caller: Caller, code: str, timeout: float = 20) -> Json:
    import tempfile

    compiler = await in_thread(first_installed, *C_COMPILERS)
    if compiler is None:
        raise Fault("No C compiler (gcc or clang) is installed here.", "这台电脑没有安装 C 编译器（gcc 或 clang）。")
    with tempfile.TemporaryDirectory(prefix="xiaozhi-") as folder:
        program = os.path.join(folder, "main.exe")
        ran = await run_in_workspace(caller, (compiler, "-o", program, "-x", "c", "-", "-lm"), max(timeout, 20), code)
        return program_result(ran if ran.failed else await run_in_workspace(caller, [program], timeout))


@builtin("shell", "Which interpreters and compilers are installed.", "查看已安装的解释器和编译器。", "blocks rare")
def get_code_env(caller: Caller) -> str:
    found = {"Bash": first_installed("bash"), "C": first_installed(*C_COMPILERS), "Node.js": first_installed("node")}
    lines = [f"{sys.platform}, shell: {'cmd' if WINDOWS else 'sh'}", f"Python: {sys.version.split()[0]}"]
    return "\n".join(lines + [f"{name}: {path or tr('not installed', '未安装')}" for name, path in found.items()])


# ---- Messages --------------------------------------------------------------------------------------------------------
# Agents get JSON, as they did from AgentBridge. Everyone else gets sentences.

FOR_AGENTS = Arg(agents_only=True)
WAIT = between(0, 300)


def with_iso_times(value: Any) -> Any:
    if isinstance(value, list):
        return [with_iso_times(item) for item in value]
    times = {key: value[key] for key in ("created_at", "started_at", "updated_at", "due") if key in value}
    return {**value, **{key: time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at)) for key, at in times.items()}}


def answer(caller: Caller, data: Json, words: Union[Text, str]) -> str:
    return to_json(with_iso_times(data)) if caller.door.is_exact else str(words)


MAIL_STATES = {
    UNREAD: Text("unread", "未读"),
    READ: Text("read", "已读"),
    "queued": Text("being sent", "发送中"),
    "delivered": Text("delivered", "已送达"),
    FAILED: Text("not delivered", "未送达"),
}


def message_line(message: Json, outgoing: bool = False) -> str:
    party = tr("To ", "发给") + message["to"] if outgoing else tr("From ", "来自") + message["from"]
    about = "" if message["type"] == "message" else str(MESSAGE_KINDS.get(message["type"], "")).lower()
    tags = [short_time(message.get("due") or message["created_at"]), about]
    tags.append(message.get("task_id") or (message["message_id"] if outgoing else ""))
    if outgoing:
        tags.append(str((STATUSES if message["type"] == "task" else MAIL_STATES).get(message["status"], "")))
    text = tr("(recalled)", "（已撤回）") if message["status"] == "recalled" else message["message"]
    return f"{party} [{' '.join(filter(None, tags))}]: {text}{'…' if 'partial' in message else ''}"


async def unless_running(caller: Caller) -> Text:
    """Pushes and timed calls are the running bridge's work."""
    if caller.runtime.is_bridge or await in_thread(is_bridge_running, caller.runtime.config.home):
        return Text()
    return Text(" The bridge is not running now; that needs `run`.", "桥接现在没有运行，需要先启动（run）。")


async def wait_for_post(caller: Caller, seconds: float, check: Callable[..., bool], *args: Any) -> None:
    if seconds and caller.patient:
        post = caller.runtime.post
        arrival = post.wait(min(seconds, caller.longest_wait), lambda: post.run_as(caller.member.user, check, *args))
        await race(arrival, caller.changed.until(lambda: not caller.patient))


async def hand_out(caller: Caller, query: MailQuery, wait_seconds: float, tell: Callable[[Handout], str]) -> Receipted:
    """Mail, which counts as read only once the caller has it."""

    def put_back(taking: "asyncio.Future[Optional[Handout]]") -> None:
        handout = None if taking.exception() else taking.result()
        if handout:
            post.acknowledge(handout, False)

    post = caller.runtime.post
    await wait_for_post(caller, wait_seconds, post.inboxes.has_unread, query)
    give_up = time.monotonic() + min(caller.longest_wait, 10)
    while time.monotonic() < give_up and not caller.gone:
        taking = post.run_as(caller.member.user, post.inboxes.take, query)
        try:
            handout = await asyncio.shield(taking)
            if handout:
                return Receipted(tell(handout), functools.partial(post.acknowledge, handout))
        except BaseException:
            taking.add_done_callback(put_back)
            raise
        await post.changed.next(post.POLL_SECONDS)
    raise Fault("An earlier read is not finished. Try again in a moment.", "上一次读取还没有结束，请稍后再试。")


def list_users(caller: Caller) -> List[Json]:
    people = [person for person in caller.runtime.post.people.values() if person.id != ADMIN]
    kinds = [person.kind.replace("endpoint", "speaker") for person in people]
    return [{"agent_id": p.name, "agent_name": p.label or p.name, "kind": kind} for p, kind in zip(people, kinds)]


async def recall_message(caller: Caller, message_id: str, to: str = "", words: str = "") -> str:
    post = caller.runtime.post
    user, key = caller.member.user, message_id.strip()
    waiting = await post.run_as(user, post.reminders.listing, ReminderQuery(key))
    if key in (reminder["message_id"] for reminder in waiting):
        return await recall_reminders(caller, ReminderQuery(key))
    late, words_back = await post.run_as(user, post.mail.recall, key, to, words), Text("Recalled.", "已撤回。")
    phones = [person for person in late if person.kind == "contact"]
    if len(late) > len(phones):
        words_back += Text(" It had already been read.", "不过对方已经读过了。")
    if phones:
        names = list_names(phones)
        words_back = Text(f"It was already pushed to {names}, where it stays.", f"已经推送给{names}，那边撤不回来了。")
    return answer(caller, {"status": "recalled", "was_read": bool(late)}, words_back)


async def say_sent(caller: Caller, key: str, reached: List[User], full: List[User]) -> str:
    """To a contact it is not "sent" until their service has taken it."""
    data = {"message_id": key, "status": "sent", "from": caller.member.user, "to": list_names(reached)}
    contacts = [person for person in reached if person.kind == "contact"]
    boxes, phones = list_names(person for person in reached if person not in contacts), list_names(contacts)
    text = Text(f"Sent to {boxes} ({key}).", f"已发给{boxes}（{key}）。")
    if contacts == reached:
        data["status"], text = "queued", Text(f"Pushing it to {phones} ({key}).", f"正在推送给{phones}（{key}）。")
    elif contacts:
        text += Text(f" Pushing it to {phones}.", f"正在推送给{phones}。")
    if contacts:
        data["queued"] = phones
        text += Text(" You will be told if it does not arrive.", "送不到会通知你。") + await unless_running(caller)
    if full:
        data["mailbox_full"] = list_names(full)
        text += Text(f" Not to {list_names(full)}: the mailbox is full.", f"{list_names(full)}的信箱已满，没有送到。")
    return answer(caller, data, text)


@builtin(
    "messages",
    "Send a message to one or several (to=all for everyone; no to for a reply), recall one, or list users.",
    "给一人或多人发消息（to=all 发给所有人，不填则回复上一条）、撤回，或列出用户。",
    "changes",
    message=FOR_AGENTS,
    conversation_id=FOR_AGENTS,
    reply_to=FOR_AGENTS,
    metadata=FOR_AGENTS,
)
async def send_message(
    caller: Caller,
    to: str = "",
    content: str = "",
    action: Literal["send", "recall", "list_users"] = "send",
    msg_id: str = "",
    message: str = "",
    conversation_id: str = "",
    reply_to: str = "",
    metadata: Optional[Json] = None,
) -> str:
    post, user = caller.runtime.post, caller.member.user
    if content and message and content != message:
        raise Fault("Give either content or message.", "content 和 message 请二选一。")
    if action == "recall":
        return await recall_message(caller, msg_id, to, content or message)
    if action == "list_users" and (content or message):
        raise Fault("To send that, use action=send.", "要发送消息请用 action=send。")
    if action == "list_users":
        await post.refresh()
        peers = list_names(peers_of(user, post.people))
        words = Text(f"You are {user}. Others: {peers}", f"你是{user}。其他用户：{peers}")
        return answer(caller, {"you": user, "agents": list_users(caller)}, words)
    extra = {"conversation_id": conversation_id, "reply_to": reply_to, "metadata": metadata}
    arguments = to, content or message, extra
    sent = await post.run_as(user, lambda me: post.tasks.follow_up(me, *arguments) or post.mail.send(me, *arguments))
    if isinstance(sent, dict):
        name, key = sent["to"], sent["task_id"]
        words = Text(
            f"{name} has not finished your task. This becomes its next turn ({key}); the outcome comes as a message.",
            f"{name}还没做完你的任务。这条会作为下一轮接着做（{key}），结果会以消息返回。",
        )
        reason = why_unwoken(caller.runtime, sent, await caller.runtime.workers())
        words += Text(f" {reason.en}".rstrip(), reason.zh)
        return answer(caller, {**sent, "note": str(words)}, words)
    return await say_sent(caller, *sent)


@builtin(
    "messages",
    "Read my new messages, tasks and reminders.",
    "读取我的新消息、任务和提醒。",
    "changes",
    wait_seconds=WAIT,
    limit=Arg(None, 1, 500, agents_only=True),
    from_=Arg(Text("Only from this sender", "只看这个发件人"), agents_only=True),
)
async def read_messages(
    caller: Caller,
    action: Literal["read", "list_inbox", "list_outbox", "get_position", "reset_position"] = "read",
    wait_seconds: float = 0,
    limit: int = 500,
    from_: str = "",
) -> Union[str, Receipted]:
    def tell(handout: Handout) -> str:
        lines, left = [message_line(message) for message in handout.messages], handout.left
        if left:
            lines.append(tr(f"[{left} more unread: call read_messages again.]", f"[还有 {left} 条未读：请再次读取。]"))
        data = {"messages": with_iso_times(handout.messages), "more": left}
        return answer(caller, data, "\n".join(lines) or tr("No new messages.", "没有新消息。"))

    post, user = caller.runtime.post, caller.member.user
    query = MailQuery(
        from_, limit=limit, room=caller.room, show=with_iso_times if caller.door.is_exact else message_line
    )
    if action == "get_position":
        unread, total = await post.run_as(user, post.inboxes.position, query)
        words = Text(f"{unread} unread of {total}.", f"共 {total} 条，未读 {unread} 条。")
        return answer(caller, {"unread": unread, "total": total}, words)
    if action == "reset_position":
        count = await post.run_as(user, post.inboxes.reset, query)
        words = Text(f"{count} message(s) are unread again.", f"{count} 条消息已恢复为未读。")
        return answer(caller, {"unread": count}, words)
    if action != "read":
        return await list_box(caller, query, action == "list_outbox")
    return await hand_out(caller, query, wait_seconds, tell)


async def list_box(caller: Caller, query: MailQuery, outbox: bool) -> str:
    post = caller.runtime.post
    messages, total = await post.run_as(caller.member.user, post.inboxes.listing, query, outbox)
    lines, older = [message_line(message, outbox) for message in messages], total - len(messages)
    if older:
        lines.append(tr(f"[And {older} older.]", f"[另有 {older} 条更早的。]"))
    data = {"messages": with_iso_times(messages), "more": older}
    return answer(caller, data, "\n".join(lines) or tr("No messages.", "没有消息。"))


def reminder_time(reminder: Json) -> Text:
    due, now = reminder["due"], time.time()
    today = day_and_seconds(now, Family.zone)[0]
    when = spoken_day(day_and_seconds(due, Family.zone)[0], today) + Text(local_time(due, " %H:%M"))
    if "seconds_left" not in reminder:
        return when
    left = spoken_span(due - now)
    clock = Text(f" ({when.en})", f"（{when.zh}）") if now > CLOCK_FLOOR else Text()
    return Text(f"in {left.en}", f"{left.zh}后") + clock


def reminder_line(reminder: Json) -> str:
    party = tr("Run ", "执行 ") + reminder["tool"] if "tool" in reminder else tr("To ", "提醒") + reminder["to"]
    tags = filter(None, (str(reminder_time(reminder)), reminder.get("repeat"), reminder["message_id"]))
    return f"{party} [{tr('; ', '；').join(tags)}]: {reminder['message']}"


def what_is_set(reminder: Json, user: str, at: str) -> Text:
    when, what, key = reminder_time(reminder), one_line(reminder["message"], 60), reminder["message_id"]
    whom = Text("you", "你") if reminder["to"] == user else Text(clip(reminder["to"], 100))
    deed = (
        Text(f"run {reminder['tool']}", f"执行 {reminder['tool']}")
        if "tool" in reminder
        else Text("remind ", "提醒") + whom
    )
    words = Text(f"Will {deed.en} {when.en}: {what} ({key}).", f"将在{when.zh}{deed.zh}：{what}（{key}）。")
    if "repeat" in reminder:
        words += Text(f" It repeats {reminder['repeat']}.", f"重复：{reminder['repeat']}。")
    if re.search("明|tomorrow", at, re.I) and day_and_seconds(time.time(), Family.zone)[1] < 4 * HOUR:
        words += Text(
            " It is past midnight: if the coming day was meant, move it to today.",
            "现在已过零点，如果指的是天亮以后，请改成今天。",
        )
    return words


async def how_it_arrives(caller: Caller, reminder: Json, users: List[User]) -> Text:
    if "tool" in reminder:
        return Text(" You will hear only if it fails.", "只有失败时才会通知。") + await unless_running(caller)
    followers = [follower for user in users for follower in caller.runtime.post.directory.followers(user)]
    pushed = some_names(dict.fromkeys(user for user in users + followers if user.hooks))
    words = Text()
    if any(user.kind == "endpoint" for user in users):
        words += Text(
            " A speaker cannot ring: it says so when it next uses a tool.", "音箱不会自己响，下次用到工具时才会说出来。"
        )
    elif any(user.kind != "contact" for user in users):
        words += Text(" It will wait in the mailbox.", "到时会放进信箱。")
    if pushed != "-":
        words += Text(f" It will be pushed to {pushed}.", f"到时会推送给{pushed}。") + await unless_running(caller)
    return words


async def recall_reminders(caller: Caller, query: ReminderQuery) -> str:
    post = caller.runtime.post
    gone = await post.run_as(caller.member.user, post.reminders.recall, query)
    heads = {False: tr("Cancelled: ", "已取消："), True: tr("Skipped, and it goes on: ", "已跳过，之后照常：")}
    words = "\n".join(heads["skipped" in each] + reminder_line(each) for each in gone) or NO_REMINDERS
    return answer(caller, {"status": "recalled", "was_read": False, "reminders": with_iso_times(gone)}, words)


def timed_call(caller: Caller, name: str, arguments: Json) -> Json:
    """A call as it is stored, once it is one that this caller could make now."""
    member, now = caller.member, caller.runtime.now
    tool = now.toolbox.catalog(member, caller.door).by_any_name.get(name)
    if tool and tool.name == "call_tool":
        inner = cast(Builtin, tool).bind(arguments)
        return timed_call(caller, inner["name"].strip(), inner.get("arguments", {}))
    if tool is None:
        name = one_line(name, 80)
        raise Fault(f"You have no tool {name}, so nothing was set.", f"没有工具 {name}，没有设置定时。")
    if tool.pinned and tool.name not in ("send_message", "create_task"):  # Their answers are all that they are for.
        raise Fault(f"{name} cannot be run later.", f"{name} 不能定时执行。")
    tool.check(arguments, caller.door)
    if tool.pinned and isinstance(arguments.get("to"), str):
        caller.runtime.post.directory.recipients(User("", member.user), arguments["to"])
    globs = member.tools[len(now.config.member(member.user).tools) :]  # From `mcp --tools`, which only we know of.
    return {"tool": tool.name, "arguments": arguments, "globs": globs}


NO_REMINDERS = Text("No reminders.", "没有待发的提醒。")


@builtin(
    "messages",
    "Set a reminder or timer for me or `to`; list them; move or recall one by its content (msg_id=all for all). "
    "With tool and arguments, it runs that tool then.",
    "给我或 to 设提醒、倒计时；也可列出、按 content 改时间（move）或取消（recall，msg_id=all 全部取消）。"
    "给出 tool 和 arguments 则到时执行该工具。",
    "changes",
    at=hint(
        "As spoken: tomorrow 7:30 am, in 10 minutes, every Monday at 8", "照原话：明天早上七点半、半小时后、每天八点"
    ),
    in_seconds=Arg(low=0),
)
async def remind(
    caller: Caller,
    content: str = "",
    at: str = "",
    in_seconds: Optional[float] = None,
    to: str = "",
    action: Literal["set", "list", "move", "recall"] = "set",
    msg_id: str = "",
    tool: str = "",
    arguments: Optional[Json] = None,
) -> str:
    post, user = caller.runtime.post, caller.member.user
    key, at, to, tool = map(unless_blank, (unquoted(msg_id), at, to, tool))
    query, is_move = ReminderQuery(key, content, to, at), action == "move" or bool(key)
    if action == "list":
        waiting = await post.run_as(user, post.reminders.listing, query)
        others = [] if waiting else await post.run_as(user, post.reminders.listing)
        head = [tr("None fits that. All that are waiting:", "没有符合的。全部待发的提醒：")] if others else []
        lines = "\n".join([*head, *map(reminder_line, waiting or others)])
        return answer(caller, {"reminders": with_iso_times(waiting)}, lines or NO_REMINDERS)
    if action == "recall":
        is_one = key and fold(key) not in EVERY_ONE
        return await (recall_message(caller, key) if is_one else recall_reminders(caller, query))
    is_timer = bool(in_seconds) or (in_seconds == 0 and not (at or is_move))
    if is_timer and at:  # Models give both. If they agree, that is no fault.
        is_timer = abs(TimePhrase(at, time.time()).due().moment - time.time() - (in_seconds or 0)) > MINUTE
    if (is_timer and at) or not (is_timer or at or (key and (content or to))):
        raise Fault("Give either at or in_seconds.", "请给出 at 或 in_seconds，二选一。")
    if (arguments and not tool) or (tool and fold(to) not in ("", fold(user), *ONESELF)):
        raise Fault("A timed call needs tool, and no `to`.", "定时执行需要 tool，且不带 to。")
    call = timed_call(caller, tool.strip(), arguments or {}) if tool else None
    when = f"{min(in_seconds or 0, 9e8):.3f}s" if is_timer else at
    if is_move:
        reminder, users = await post.run_as(user, post.reminders.move, query._replace(at=""), when, call)
    else:
        if call and not content:
            given = (f"{name}={read_string(value)}" for name, value in call["arguments"].items())
            content = clip(" ".join([call["tool"], *given]), 60)
        due = TimePhrase(when, time.time()).due()
        reminder, users = await post.run_as(user, post.reminders.set, to, content, due, call)
    words = (Text("Changed. ", "已修改。") if is_move else Text()) + what_is_set(reminder, user, at)
    if content and not (is_move or caller.door.is_exact):
        alike = await post.run_as(user, post.reminders.listing, ReminderQuery(words=content))
        for twin in [
            each for each in alike if each["message"] == content and each["message_id"] != reminder["message_id"]
        ][:1]:
            when = str(reminder_time(twin))
            words += Text(f" Another with these words stays: {when}.", f"另有一条同样内容的仍然保留：{when}。")
    return answer(caller, reminder, words + await how_it_arrives(caller, reminder, users))


def task_line(task: Json, length: int = MAX_CONTENT) -> str:
    lines = [
        f"{task['task_id']} {STATUSES[task['status']]} ({task['from']} → {task['to']}): {clip(task['message'], 200)}"
    ]
    if "seconds" in task:
        spent = spoken_span(task["seconds"])
        lines.append(tr(f"Running for {spent}.", f"已进行{spent}。"))
    if "step" in task:
        lines[-1] += tr(" Latest step: ", "最新一步：") + task["step"]
    if task["result"]:
        lines.append(tr("Result: ", "结果：") + clip(task["result"], length))
    return "\n".join(filter(None, [*lines, task.get("note")]))


def why_unwoken(runtime: "Runtime", task: Json, workers: Optional[Json]) -> Text:
    """Nothing, if a worker will take it."""
    name, agent = task["to"], runtime.config.member(task["to"])
    is_local, is_remote = getattr(agent, "worker", ()), workers and name in workers["remote"]
    if (is_local or is_remote) and not accepts(agent, task["from"]):
        return Text(
            f"{task['from']} is not in its accept_from, so it is not woken.",
            f"它不接{task['from']}的任务（accept_from），不会被自动唤醒。",
        )
    if accepts(agent, task["from"]) and not workers:
        return Text("It is not woken until the bridge is running.", "桥接没有运行，启动（run）后它才会被唤醒。")
    if is_local or is_remote:
        return Text()
    if accepts(agent, task["from"]) and cast(Agent, agent).token:
        return Text(
            f"No worker of {name} is connected, so it is not woken until `work` runs on its machine.",
            f"{name}的执行端不在线，要等那台机器运行 work 后才会被唤醒。",
        )
    if workers and (agent.on_message or agent.webhook):
        return Text(f"{name} has no worker, so only its hook is told.", f"{name}没有执行端，只会通知它的钩子。")
    return Text(
        f"{name} is not woken: it sees the task only when it next reads its messages.",
        f"{name}不会被自动唤醒，要等它下次查看消息时才会看到。",
    )


async def with_progress(caller: Caller, tasks: List[Json]) -> List[Json]:
    workers = await caller.runtime.workers() if any(task["status"] not in ENDED for task in tasks) else None
    for task in tasks:
        if task["status"] == "pending":
            task.update(note=str(why_unwoken(caller.runtime, task, workers)))
        elif task["status"] == "running":
            task.update(seconds=max(0, round(time.time() - (task.get("started_at") or task["updated_at"]))))
            if workers and workers["steps"].get(task["task_id"]):
                task.update(step=workers["steps"][task["task_id"]])
    return tasks


@builtin(
    "messages",
    "Give a task to a user or a coding agent, which goes on from our last one unless fresh. The outcome is a message.",
    "把任务交给其他用户或编程智能体，结果会以消息返回。它记得上一个任务；fresh 则另起对话。",
    "changes",
    expects_response=FOR_AGENTS,
    conversation_id=FOR_AGENTS,
    reply_to=FOR_AGENTS,
    metadata=FOR_AGENTS,
)
async def create_task(
    caller: Caller,
    message: str,
    to: str = "",
    fresh: bool = False,
    conversation_id: str = "",
    reply_to: str = "",
    metadata: Optional[Json] = None,
    expects_response: bool = True,
) -> str:
    post, user = caller.runtime.post, caller.member.user
    extra = {"conversation_id": conversation_id or None, "reply_to": reply_to or None, "metadata": metadata}
    created = post.run_as(user, post.tasks.create, to, message, {**extra, "fresh": fresh}, expects_response)
    (task,) = await with_progress(caller, [await created])
    text = tr(f"Gave {task['task_id']} to {task['to']}. ", f"已把任务 {task['task_id']} 交给{task['to']}。")
    return answer(caller, task, (text + task["note"]).strip())


@builtin(
    "messages",
    "A task's progress and result. Without task_id: the one under way, or else a list.",
    "查看任务的进度和结果。不带 task_id 则查正在做的那个，或列出任务。",
    wait_seconds=WAIT,
)
async def get_task(caller: Caller, task_id: str = "", wait_seconds: float = 0) -> str:
    post, user = caller.runtime.post, caller.member.user
    task = await post.run_as(user, post.tasks.get, task_id)
    if task and wait_seconds and task["status"] not in ENDED:
        await wait_for_post(caller, wait_seconds, post.tasks.has_moved, task)
        task = await post.run_as(user, post.tasks.get, task["task_id"])
    if task:
        await with_progress(caller, [task])
        if task_id.strip() or not caller.door.is_exact:
            return answer(caller, task, task_line(task))
    tasks = await with_progress(caller, await post.run_as(user, post.tasks.listing, 10))
    lines = "\n".join(task_line(each, 2000 if each is tasks[-1] else 100) for each in tasks)
    return answer(caller, {**(task or {}), "tasks": with_iso_times(tasks)}, lines or tr("No tasks.", "没有任务。"))


@builtin(
    "messages",
    "Report on a task given to me, or cancel one that I gave. If there is only one, no task_id is needed.",
    "汇报交给我的任务，或取消我派出的任务。只有一个时不用 task_id。",
    "changes",
    metadata=FOR_AGENTS,
)
async def reply_task(
    caller: Caller,
    status: Literal["running", "completed", "failed", "cancelled"],
    task_id: str = "",
    message: str = "",
    metadata: Optional[Json] = None,
) -> str:
    post = caller.runtime.post
    task = await post.run_as(caller.member.user, post.tasks.reply, task_id, status, message.strip(), metadata)
    return answer(caller, task, f"{task['task_id']} {STATUSES[status]}: {one_line(task['message'], 40)}")


@builtin(
    "messages",
    "Say who you are. Not needed if you already have a name.",
    "登记你的身份。已有名字则不必调用。",
    "agents changes",
)
async def agent_register(caller: Caller, agent_id: str, agent_name: str = "") -> str:
    post, named = caller.runtime.post, caller.member.user
    person = await post.run(post.directory.register, named or agent_id, agent_name, bool(named))
    if not caller.member.user:
        caller.member = dataclasses.replace(caller.member, user=person.name)
    data = {"agent_id": caller.member.user, "agent_name": person.label or person.name, "status": "registered"}
    if fold(agent_id) != fold(caller.member.user):
        data["note"] = tr("This connection keeps the name that it has.", "此连接沿用已有的名字。")
    return to_json(data)


@builtin("messages", "List the agents and speakers.", "列出所有智能体和音箱。", "agents")
async def agent_list(caller: Caller) -> str:
    await caller.runtime.post.refresh()
    return to_json({"you": caller.member.user or None, "agents": list_users(caller)})


@builtin(
    "messages",
    "Get my messages and tasks, unread ones before others, and mark them read. wait_seconds waits for one.",
    "获取发给我的消息和任务（未读优先）并标为已读。wait_seconds 可等待新消息。",
    "agents changes",
    limit=between(1, 500),
    wait_seconds=WAIT,
)
async def get_messages(
    caller: Caller, limit: int = 20, unread_only: bool = False, conversation_id: str = "", wait_seconds: float = 0
) -> Receipted:
    def tell(handout: Handout) -> str:
        return to_json({"messages": with_iso_times(handout.messages), "more": handout.left})

    query = MailQuery("", conversation_id, limit, unread_only, caller.room, with_iso_times)
    return await hand_out(caller, query, wait_seconds, tell)


# ======================================================================================================================
# Tool search
# ======================================================================================================================
# People ask in Chinese, and most tools are described in English. So both a query and a tool become the same terms:
# stems of English words, the English for each Chinese word in the glossary, and pairs of Chinese characters.

# English words, then the everyday Chinese for any of them. A row without English holds words that mean nothing here.
GLOSSARY = """
    帮我 帮忙 给我 麻烦 请问 一下 一个 这个 那个 这些 那些 什么 怎么 怎么样 如何 有没有 是不是 能不能 可以 可不可以
    我们 我的 关于 有关 相关 关系到 没关系 开心 一点 有点 点儿 然后 还有 里面 上面 东西 工具 功能 需要 想要 小智 时候
    多少,
    get show 查 查看 查询 查查 看 看看 获取 显示 告诉, list 列出 列表 清单 哪些 有啥 都有, all 所有 全部 全屋,
    search find 搜 搜索 找 查找 检索 在哪 放哪, create new 创建 新建 建 做个 建立 新开,
    add 添加 加 加入 加上 加到 增加, delete remove 删 删除 移除 去掉 删掉 不要了 划掉, clear 清空 清除 清理,
    update edit 改 修改 更新 编辑 更改 改成, update reschedule 改到 推到 推迟 提前 改期, control 控制,
    mark modify 标成 标为, preference 偏好, top best 最好 排名 排行, set 设 设置 设定 设为 调 调到 调成 调节 调整,
    generate 生成, read 读 读取 念 内容, write 写 写入 写进, save 存 保存, turn on 开 开启 点亮 开开,
    turn on open 打开, turn off 关 熄 灭, turn off close 关闭 关掉 关上, toggle switch 切换 开关 换到,
    start 开始 启动, stop 停 停止 停下 别放, pause 暂停 停一下, resume unpause 继续 恢复 接着, restart 重启,
    cancel 取消, run execute 运行 执行 跑, send 发 发送 发给, move 移动 挪 移到 搬, rename 改名 重命名,
    copy 复制 拷贝, merge 合并, download torrent 下载, upload 上传, install 安装, import 导入, export 导出,
    convert 转换 换算 转成 换成, compare diff 比较 对比 区别 差异, sort 排序 从高到低 从低到高 从大到小 从小到大,
    filter 筛选 过滤, count 几个 数量 统计, calculate 计算 算, check 检查, wait 等待 等等, select 选 选择 下拉,
    increase up 调高 调大 增大 大点 高点 延长 大一点, decrease down 调低 调小 减少 小点 低点 缩短 小一点,
    complete done 完成 做完 办完, state status 状态 情况 开着 关着 关了没 关没关 开没开 锁没锁 进度,
    info details 信息 详情 详细 资料, current now 现在 当前 目前 正在 实时, recent latest 最近 最新,
    history 历史 以前 过去 走势, log 日志 记录, next 下一 下个, previous back 上一 返回 后退 退回,
    multiple batch 多个 批量, name 名字 名称, size 大小 多大, limit 限制 上限 限速, speed 速度 网速 风速,
    error 错误 报错 出错, config settings 配置, user profile 用户 账号, system 系统,
    summary overview 总结 摘要 概况 概览, light 灯 灯光 灯泡, brightness light 亮度 亮 暗 调亮 调暗,
    color 颜色 色温 彩色 红色 蓝色 绿色 暖色, climate temperature 空调 暖气 地暖 制冷 制热 恒温,
    temperature 温度 几度 多少度 室温 冷 热, humidity 湿度, humidifier humidity 加湿 除湿, fan 风扇 电扇 吊扇,
    cover position 窗帘 百叶 卷帘 车库门, lock 锁 门锁, door 门, sensor 传感器,
    vacuum clean 扫地 吸尘 打扫 清扫 拖地, return base 回充 回去充电 基站, mower 割草, camera 摄像头 监控 相机,
    tv media 电视, device entity 设备 家电 电器 插座 热水器 实体, home 家里 家中 智能家居,
    area room 房间 区域 客厅 卧室 书房 厨房, scene 场景, mode 模式, automation 自动化 自动 联动, script 脚本,
    service 服务, broadcast 广播 播报 喊, notify 通知 推送, battery 电量 电池, energy power 用电 电费 功率 耗电,
    backup 备份, restore 还原, play 播放 放 听 来首 播, music song track 音乐 歌 歌曲 曲子 一首 这首,
    playlist 歌单 播放列表, album 专辑 相册, artist 歌手 乐队, volume 音量 声音 大声 小声 吵, mute 静音,
    next skip 下一首 切歌 切了 换一首 跳过, previous 上一首 刚才那首, queue 队列 排队, shuffle random 随机,
    repeat loop 循环 重复, seek 快进, favorite like saved 收藏 喜欢, speaker 音箱 音响, movie 电影 影片 片子,
    tv series episode 电视剧 剧 动画, video 视频, audio 音频 录音, podcast radio 播客 电台, subtitle 字幕,
    torrent 种子 磁力, download torrent 下完 下好 在下 做种, subscribe rss feed 订阅, book 书籍 小说 图书,
    story 故事, joke 笑话, game 游戏, recommend 推荐, time 时间 几点, timezone 时区 时差, date 日期 几号 星期几 周几,
    timer 计时 倒计时 定时 分钟, alarm 闹钟 报警, remind task 提醒, calendar event 日历 日程 行程 安排 活动,
    meeting event 会议 开会 的会 预约 聚餐 约会, free busy 有空 空闲 忙, holiday 节日 假期 放假, lunar 农历 黄历,
    todo task 待办 任务 要做 没做 没干 事项, shopping 购物 要买 采购 买, note 笔记 便签 备忘, contact 联系人 通讯录,
    memory entity observation 记住 记下 记忆 记得 记着, delete memory 忘掉 忘记 忘了, knowledge graph 知识 图谱,
    relation 关系, email mail 邮件 邮箱 发信 收件箱, draft 草稿, attachment 附件, reply 回复 回信,
    label tag 标签 标记, category 分类, message 消息 短信 留言, chat 聊天, group 群 分组, phone call 电话,
    comment 评论, translate 翻译, dictionary word 词典 单词,
    weather 天气 下雨 下雪 带伞 刮风 紫外线 几级 外面 外头 穿什么, weather temperature 气温, forecast 预报,
    air quality 空气 雾霾, news 新闻 资讯 头条, trending hot 热搜 热点 热门, map 地图,
    route directions 路线 导航 怎么走 怎么去, driving 开车 驾车, walking 步行 走路, transit 公交 地铁,
    bicycling 骑车 骑行, distance 距离 多远 公里, duration 多久 多长时间, place nearby 附近 周边 地点 地方,
    address 地址, location 位置 定位, geocode coordinates 经纬度 坐标, elevation 海拔, traffic 路况 堵车,
    train 火车 高铁 动车 车次, ticket 票 余票, station 车站, flight 航班 机票 飞机, hotel 酒店,
    restaurant 餐厅 饭店 饭馆, travel trip 旅游 旅行, express package tracking 快递 包裹 物流, recipe 菜谱 食谱 做菜,
    food 食物 吃, health 健康, sleep 睡眠, exercise workout 运动 锻炼, score match 比分 比赛,
    stock ticker 股 股票 股市 大盘 板块, stock price 股价 行情 涨 跌, price 价格 多少钱, fund 基金,
    dividend 分红 股息, company 公司, analyst 分析师, target 目标, rating 评级 评分, holder 股东, option 期权,
    open hours 营业 几点关门 几点开门, financial statement earnings 财报 财务 利润 营收,
    exchange rate currency 汇率 外汇, crypto 比特币 加密货币, expense transaction 记账 账单 支出 开销, order 订单,
    product 商品, payment 支付 付款, file 文件, document 文档, directory folder 目录 文件夹, path 路径,
    tree 树 层级 结构, text 文字 文本, line row 一行 几行 行数, column 一列 几列, replace 替换, insert 插 插入,
    compress zip 压缩 解压, print 打印, image photo 图片 照片 图像, screenshot 截图 截屏 截个图,
    excel sheet table 表格 表, workbook 工作簿, worksheet 工作表, cell 单元格, formula 公式 求和, pivot 透视,
    format 格式 加粗, slide presentation 幻灯片, data 数据, database 数据库, query 查表, schema 字段, analysis 分析,
    report 报告 报表, chart 图表 图 统计图, draw plot 画 绘制 画个 画张, pie chart 饼图 饼状图 占比 比例,
    bar column chart 柱状图 柱形图 条形图, line chart trend 折线图 曲线 趋势, scatter 散点, radar 雷达,
    area chart 面积图, histogram 直方图 分布, funnel 漏斗, word cloud 词云, mind map 思维导图 脑图,
    flow diagram 流程图, fishbone 鱼骨, organization 组织 架构, venn 韦恩, network 网络,
    web page url 网页 网站 网址 链接 页面, browser 浏览器, navigate 访问 跳转, fetch 抓取, click 点击 点一下 按钮,
    type input 输入 填, form 表单, tab 标签页, scroll 滚动, key press 按键 回车, drag 拖, hover 悬停, dialog 弹窗,
    window 窗口 窗户, login 登录, code 代码, repository 仓库, commit 提交, branch 分支, issue 工单 问题,
    pull request 合并请求, push 推上去, review 审查 评审, container 容器, image 镜像, server 服务器, process 进程,
    disk storage 磁盘 硬盘 存储 空间, memory 内存, command shell 命令 终端, computer 电脑, wake 唤醒 开机,
    shutdown 关机, router 路由器, port 端口, domain 域名, version 版本, permission 权限, password 密码,
    qr code 二维码, hash 哈希, encode 编码, decode 解码, paper 论文, wiki 百科, project 项目"""
FILLERS = frozenset(
    """a about am an and any are as at be been but by can could did do does for from had has have help how i if in into
    is it its like me my need of or our please s should so some t tell than that the their them then there these they
    this to us want was we what when where which who will with would you your""".split()
)
CHINESE = "\u3400-\u9fff"


@functools.lru_cache(maxsize=4096)
def stem(word: str) -> str:
    """A word without its ending. It need only be the same for the word's other forms."""
    word = re.sub(r"(?<=..)ie[sd]$", "y", word)
    word = re.sub(r"(?<=..[^siu])s$", "", word)
    word = re.sub(r"(?<=...)(ing|ed)$|(?<=....)(ation|ator|ate|ating|ated|ion|ment|ly|er|or|al|ity|ive)$", "", word)
    return re.sub(r"(?<=...)[ey]$|(?<=..([^aeiou]))\1$", "", word)[:7]


class Terms:
    """Takes a text apart into what is compared."""

    def __init__(self) -> None:
        self._english: Dict[str, Words] = collections.defaultdict(tuple)
        for words in map(str.split, GLOSSARY.lower().split(",")):
            for chinese in itertools.filterfalse(str.isascii, words):
                self._english[chinese] += tuple(stem(word) for word in words if word.isascii())
        self._known = re.compile("|".join(sorted(self._english, key=len, reverse=True)))

    def of(self, text: str) -> List[Words]:
        """For each word of the text, the terms that stand for it."""
        text = unicodedata.normalize("NFKC", text)
        text = re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", text).lower()
        words = re.findall(rf"[^\W_{CHINESE}]+", text)
        terms: List[Words] = [(stem(word),) for word in words if word not in FILLERS]
        if not text.isascii():
            text = simplified(text)
            terms += filter(None, map(self._english.__getitem__, self._known.findall(text)))
            text = self._known.sub(lambda word: word.group() if self._english[word.group()] else " ", text)
            terms += zip(re.findall(f"(?=([{CHINESE}]{{2}}))", text))
        return terms


class ToolIndex:
    """Okapi BM25 over what each tool is called, says of itself and takes."""

    NAME, PROSE, ARGUMENTS = 2.0, 1.0, 0.3  # What a term counts for in each.
    FAINT = 0.2  # A match that scores less than this share of the best is left out.
    SATURATION, LENGTH = 1.2, 0.6  # BM25's k1 and b.
    MAX_PROSE = 1000
    MAX_QUERY = 2000  # Characters.

    def __init__(self, tools: List[Tool]) -> None:
        self._tools = tools
        self._terms = Terms()
        self._postings: Dict[str, Dict[int, float]] = collections.defaultdict(dict)
        lengths = []
        for number, tool in enumerate(tools):
            counts = self._counts(tool)
            lengths.append(sum(counts.values()))
            for term, count in counts.items():
                self._postings[term][number] = count
        usual = sum(lengths) / (len(tools) or 1) or 1
        self._damping = [self.SATURATION * (1 - self.LENGTH + self.LENGTH * length / usual) for length in lengths]

    def _counts(self, tool: Tool) -> Dict[str, float]:
        properties = as_dict(tool.schema(CLOUD).get("properties"))
        arguments = " ".join(f"{name} {as_dict(node).get('description', '')}" for name, node in properties.items())
        fields = (
            (self.NAME, f"{tool.source.name} {tool.own_name}"),
            (self.PROSE, f"{tool.keywords} {tool.description[: self.MAX_PROSE]}"),
            (self.ARGUMENTS, arguments[: self.MAX_PROSE]),
        )
        counts: Dict[str, float] = collections.defaultdict(float)
        for weight, text in fields:
            for term in itertools.chain.from_iterable(self._terms.of(text)):
                counts[term] += weight
        return counts

    def search(self, query: str, count: int) -> Tuple[List[Tool], bool]:
        """The best matches, and whether the first of them has at least half of what was asked for."""
        if len(query) > self.MAX_QUERY:
            raise Fault(f"The query may have {self.MAX_QUERY} characters.", f"查询最多 {self.MAX_QUERY} 个字符。")
        words = list(dict.fromkeys(self._terms.of(query)))
        weights: Dict[str, float] = {}
        for terms in words:  # A word with several translations must not count several times over.
            weights.update((term, max(weights.get(term, 0), len(terms) ** -0.5)) for term in terms)
        scores: Dict[int, float] = collections.defaultdict(float)
        for term, weight in weights.items():
            found = self._postings.get(term, {})
            weight *= math.log(1 + (len(self._tools) - len(found) + 0.5) / (len(found) + 0.5))
            for number, times in found.items():
                scores[number] += weight * times / (times + self._damping[number])
        best = sorted(scores, key=scores.__getitem__, reverse=True)[:count]
        best = [number for number in best if scores[number] >= self.FAINT * scores[best[0]]]
        met = [terms for terms in words if best and any(best[0] in self._postings.get(term, ()) for term in terms)]
        return [self._tools[number] for number in best], 2 * len(met) >= len(words)


# ======================================================================================================================
# Catalogs
# ======================================================================================================================
# Which tools there are, and which of them each caller has. None of these objects changes, beyond remembering what it
# has worked out; a change of the config or of an upstream's tools makes new ones. A schema is written out only when
# its tool is about to be shown.

ENVELOPE_BYTES = 220  # A reply's JSON around its text or its tools, with an id of up to a hundred bytes.


def exact_word(kind: str, name: str) -> str:
    """What means this one group, upstream or tool in `tools =`, whatever its name holds."""
    return kind + ":" + re.sub(r"[\s*?%、']", lambda mark: quote(mark.group(), ""), name)


def words_for(tool: Tool) -> List[str]:
    """All that a glob may match to pick a tool."""
    names = {tool.name, tool.spoken_name}
    words = [*names, tool.source.name, exact_word(*tool.source), *("tool:" + name for name in names)]
    if tool.source.kind == "upstream":
        words.append(f"{tool.source.name}_{tool.own_name}")
    return [word.lower() for word in words]


def selects(globs: Sequence[str], tool: Tool) -> bool:
    """Whether `tools =` picks a tool: the last glob that matches decides. Only a glob with a colon sees a kind."""
    for glob in reversed(globs):
        pattern = glob.lstrip("-").lower()
        words = (word for word in words_for(tool) if ":" in pattern or not re.match("(group|upstream|tool):", word))
        if pattern == "*" or any(fnmatch.fnmatchcase(word, pattern) for word in words):
            return not glob.startswith("-")
    return bool(globs) and globs[0].startswith("-")


def switched(globs: Words, spellings: List[str], tools: List[Tool], on: bool) -> Words:
    """The globs with these tools switched, and no other. Each of `spellings` means just them; the first is written.

    Off is one more word at the end. On takes that word away, so that what was off before it stays off.
    """
    if not globs or (globs[0].startswith("-") and globs[0] != "-*"):  # Write out what the first word implies.
        globs = ("*" if globs else "-*", *globs)
    removals = ["-" + spelling.lower() for spelling in spellings]
    if not on:
        return globs if globs[-1].lower() in removals else (*globs, "-" + spellings[0])
    last = max((place for place, glob in enumerate(globs) if glob.lower() in removals), default=len(globs))
    rest = globs[:last] + globs[last + 1 :]
    additions = ((*rest[:place], spellings[0], *rest[place:]) for place in range(1, len(rest) + 1))
    return next(words for words in (rest, *additions) if any(selects(words, tool) for tool in tools))


def is_offered(tool: Tool, member: Member, door: Door) -> bool:
    if isinstance(tool, Builtin):
        if tool.source.name == OWN:
            return not door.is_exact
        if not member.allows(tool.source.name) or (tool.is_for_agents and door.is_spoken):
            return False
    implied = ("*" if tool.pinned else "-*",) if isinstance(member, Agent) else ()
    return selects(implied + member.tools, tool)


def is_own(tool: Tool) -> bool:
    return tool.source == ("group", OWN)


class Catalog:
    """The tools of one kind of caller."""

    MAX_MISSES = 20  # Tools found too large for what is left of a list, before we stop looking for one that fits.
    EVERYDAY = "get_current_time get_weather search_web fetch_page calculate add_note list_notes read_file".split()

    def __init__(self, tools: Iterable[Tool], door: Door) -> None:
        self._door = door
        self.tools = {tool.name: tool for tool in tools}
        self.by_any_name = {**{tool.spoken_name: tool for tool in self.tools.values()}, **self.tools}
        self.offered = [tool for tool in self.tools.values() if not is_own(tool)]

    @functools.cached_property
    def index(self) -> ToolIndex:
        return ToolIndex(self.offered)

    def fit(self, most: int, budget: int, prefaces: Table) -> bytes:
        """A list of at most so many tools and bytes. Prose is shortened before a tool goes behind the search."""
        room, levels = budget - ENVELOPE_BYTES, range(len(PROSE_LEVELS) - 1)
        tools = [*self.offered, self.tools["get_result"]]
        listing = len(tools) <= most and self._listing(tools, levels, room, prefaces)
        if listing:
            return listing
        if budget < 2 * MIN_MESSAGE_BYTES:  # Our own descriptions are short, and worth cutting only for the tightest.
            levels = range(len(PROSE_LEVELS))
        groups = ", ".join(dict.fromkeys(tool.source.name for tool in self.offered if not tool.pinned))
        prefaces = {**prefaces, "find_tools": f"({groups[: fitting(groups, 200)]}) "}
        chosen = set(itertools.islice(self._choose(levels[-1], room, prefaces), most))
        return self._listing([tool for tool in self.tools.values() if tool in chosen], levels, room, prefaces)

    def _choose(self, level: int, room: int, prefaces: Table) -> Iterator[Tool]:
        """The tools that fit, in the order of their claim. A rare one gets no room that a commoner one wanted."""
        misses = 0
        for tool in self._by_claim(level):
            size = len(tool.entry(self._door, level, prefaces.get(tool.name, ""))) + 1
            if misses >= self.MAX_MISSES or (misses and tool.rare):
                return
            if size <= room:
                room -= size
                yield tool
            else:
                misses += 1

    def _by_claim(self, level: int) -> Iterator[Tool]:
        """The pinned ones; then each upstream's, and our own, in equal bytes; then the rare ones."""
        import heapq

        def with_bytes_so_far(tools: List[Tool]) -> Iterator[Tuple[int, Tool]]:
            return zip(itertools.accumulate(len(tool.entry(self._door, level)) for tool in tools), tools)

        yield from sorted((tool for tool in self.tools.values() if tool.pinned), key=is_own, reverse=True)
        shares: Dict[Optional[Source], List[Tool]] = collections.defaultdict(list)
        for tool in sorted(self.offered, key=lambda tool: tool.name not in self.EVERYDAY):
            if not (tool.pinned or tool.rare):
                shares[None if isinstance(tool, Builtin) else tool.source].append(tool)
        for _, tool in heapq.merge(*map(with_bytes_so_far, shares.values()), key=operator.itemgetter(0)):
            yield tool
        yield from (tool for tool in self.offered if tool.rare)

    def _listing(self, tools: List[Tool], levels: range, room: int, prefaces: Table) -> bytes:
        """The list in the fullest prose that fits. Empty if none does."""
        for level in levels:
            entries, left = [], room
            for tool in tools:
                entries.append(tool.entry(self._door, level, prefaces.get(tool.name, "")))
                left -= len(entries[-1]) + 1
                if left < 0:
                    break
            else:
                return b'{"tools":[%b]}' % b",".join(entries)
        return b""


@functools.lru_cache(maxsize=2)
def builtins_in(language: str) -> List[Tool]:
    return [Builtin(name) for name in BUILTINS]


class Toolbox:
    """Every tool that there is at one moment, switched on or not."""

    def __init__(self, config: Config, upstreams: Iterable[Upstream]) -> None:
        declared = [DeclaredTool(spec) for spec in config.all(Declared) if spec.enabled]
        self.tools = {tool.name: tool for tool in [*builtins_in(Text.language), *declared]}
        for upstream in upstreams:
            for tool in name_tools(upstream, config.all(Server), self.tools):
                self.tools[tool.name] = tool
        self.made = time.time()
        self._catalogs: Dict[object, Catalog] = {}

    def find(self, name: str) -> Optional[Tool]:
        return next((tool for tool in self.tools.values() if name in (tool.name, tool.spoken_name)), None)

    def catalog(self, member: Member, door: Door) -> Catalog:
        key = door, type(member), member.tools, member.enable, member.disable
        if key not in self._catalogs:
            self._catalogs[key] = Catalog(
                (tool for tool in self.tools.values() if is_offered(tool, member, door)), door
            )
        return self._catalogs[key]

    def spellings(self, kind: str, name: str, meant: List[Tool]) -> List[str]:
        """The words for `tools =` that mean these tools and no other, the plainest first."""
        is_plain = exact_word("", name) == ":" + name and name.lower() not in GROUPS and not name.startswith("-")
        is_plain = is_plain and not any(selects([name], tool) for tool in set(self.tools.values()).difference(meant))
        return [name, exact_word(kind, name)] if is_plain else [exact_word(kind, name)]


# ======================================================================================================================
# Runtime
# ======================================================================================================================
# What the sessions of one process share. `now` is the one source of truth for the config, the tools and the people. It
# is replaced whole, on the loop, and then `changed` fires; any thread may read it. The only things that are looked at
# again and again are the files, which other processes write.

FOOTER_BYTES = 140  # The line that says how to get the next page.
MAX_HELD_BYTES = 8 * MB
MAX_HELD = 500


def holder(member: Member) -> str:
    """Whose a held result is. A name alone may pass to a newcomer."""
    return member.user + getattr(member, "url", "")


class HeldResult:
    """The text of a slow or long call, kept for `get_result`."""

    def __init__(self, owner: str) -> None:
        self.id = random_id("r_", 4)
        self.owner = owner
        self.text = ""
        self.failed = False
        self.is_ready = False
        self.changed = Signal()
        self.touched = time.monotonic()
        self._starts = [0]  # Of each page so far.
        self._last = 0

    def weight(self) -> int:
        """About the bytes that it takes. A small one counts for more, which also bounds their number."""
        return max(len(self.text) * (1 if self.text.isascii() else 3), MAX_HELD_BYTES // MAX_HELD)

    def running(self) -> str:
        return tr(
            f'[Still running. Call get_result with id="{self.id}" for the outcome.]',
            f'[仍在执行。请调用 get_result，id="{self.id}" 获取结果。]',
        )

    def page(self, room: int, number: int = 0) -> str:
        """The page after the last one given, or an earlier one again. A page with more to come ends with a footer."""
        number = min(number or self._last + 1, len(self._starts))
        start = self._starts[number - 1]
        if number > 1 and start >= len(self.text):
            return tr("[That was all. Pass page=1 to read it again.]", "[已全部读完。传 page=1 可重读。]")
        end = start + fitting(self.text, (room - FOOTER_BYTES) // 2 if self.failed else room, start)  # Sent twice.
        self._starts[number:], self._last = [end], number
        if end >= len(self.text):
            return self.text[start:]
        left = len(self.text) - end
        return self.text[start:end] + tr(
            f'\n[Page {number}; {left} characters more. Call get_result with id="{self.id}".]',
            f'\n[第 {number} 页，还有 {left} 字。请调用 get_result，id="{self.id}"。]',
        )


class HeldResults:
    """All held results, bounded in size and age. Whoever has more than an equal share makes the room."""

    def __init__(self) -> None:
        self._held: Dict[str, HeldResult] = {}

    def add(self, owner: str) -> HeldResult:
        held = HeldResult(owner)
        self._held[held.id] = held
        return held

    def fill(self, held: HeldResult, text: str, failed: bool) -> None:
        held.text, held.failed, held.touched, held.is_ready = text, failed, time.monotonic(), True
        held.changed.fire()
        weights: Dict[str, int] = collections.Counter()
        for other in self._held.values():
            weights[other.owner] += other.weight()
        for other in sorted(self._held.values(), key=lambda other: (other.owner != held.owner, other.touched)):
            limit = MAX_HELD_BYTES if other.owner == held.owner else 2 * MAX_HELD_BYTES  # Another's is the last resort.
            is_over = sum(weights.values()) > limit and weights[other.owner] > MAX_HELD_BYTES / len(weights)
            if is_over and other.is_ready and other is not held:
                weights[other.owner] -= self._held.pop(other.id).weight()

    def get(self, key: str, owner: str) -> HeldResult:
        """The owner's result of that id; with no id, their newest."""
        newest = next((held for held in reversed(self._held.values()) if held.owner == owner), None)
        held = self._held.get(key) if key else newest
        if not (key or held):
            raise Fault("No result is waiting. Make the call again.", "没有待取的结果，请重新调用。")
        if held is None or held.owner != owner:
            wrong = Text("That result has expired, or the id is wrong.", "该结果已过期，或 id 不正确。")
            advice = Text(" Leave id out for the newest.", "不带 id 可获取最新的结果。")
            raise Fault(wrong + advice if newest else wrong)
        held.touched = time.monotonic()
        return held

    def expire(self, seconds: float) -> None:
        for held in list(self._held.values()):
            if held.is_ready and time.monotonic() - held.touched > seconds:
                del self._held[held.id]


@dataclasses.dataclass
class CallCounts:
    calls: int = 0
    errors: int = 0
    seconds: float = 0


class Snapshot(NamedTuple):
    config: Config
    toolbox: Toolbox
    people: Dict[str, User]


def prepare_loop() -> None:
    def report(_: object, context: Json) -> None:
        error = context.get("exception")
        if error and not isinstance(error, (Fault, OSError)):
            as_fault(error)

    asyncio.get_running_loop().set_exception_handler(report)
    warnings.simplefilter("ignore")  # Python's remarks on a model's regex or sum are not for our console.
    sys.setswitchinterval(0.001)  # A thread that is busy parsing must hand over to the loop promptly.


class Runtime:
    """Use it with `async with`."""

    TICK_SECONDS = 1  # How often the files are looked at. An idle bridge does nothing else but ping.
    is_bridge = False

    def __init__(
        self, config: Config, wanted: Callable[[Server], bool] = lambda _: True, guest: Optional[str] = None
    ) -> None:
        self.network = Network(config)
        self.post = PostOffice(config, guest, self.is_bridge)
        self.now = Snapshot(config, Toolbox(config, ()), self.post.people)
        self.changed = Signal()
        self.engines: Dict[str, Engine] = {}
        self.upstreams: Dict[str, Upstream] = {}
        self.held = HeldResults()
        self.counts: Dict[str, CallCounts] = collections.defaultdict(CallCounts)
        self.rereading = Backoff("the last good config stays in force")
        self.began = time.monotonic()
        self._wanted = wanted
        self._stamps = self._current_stamps()
        self._reloading = asyncio.Lock()
        self._knows_people = False  # The post office has been read once.
        self._tasks: List[asyncio.Task[None]] = []
        self._leaving: Set[asyncio.Task[None]] = set()

    @property
    def config(self) -> Config:
        return self.now.config

    async def __aenter__(self) -> "Runtime":
        prepare_loop()
        self._apply(self.config)
        self._tasks += [spawn(self._follow_files()), spawn(self._follow_post())]
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel_all(self._tasks)
        await asyncio.gather(*self._leaving, *(upstream.stop() for upstream in self.upstreams.values()))
        if self.post.inboxes.receipts:
            await asyncio.wait([self.post.run(bool)], timeout=2)
        await cancel_all(asyncio.all_tasks() - {cast("asyncio.Task[Any]", asyncio.current_task())})
        if Child.started:
            kill_marked(Child.mark)

    def _publish(self, config: Optional[Config] = None) -> None:
        config = config or self.config
        self.now = Snapshot(config, Toolbox(config, self.upstreams.values()), self.post.people)
        SECRETS.tool_names = frozenset(self.now.toolbox.tools)
        self.changed.fire()

    def _retire(self, stopping: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = spawn(stopping)
        self._leaving.add(task)
        task.add_done_callback(self._leaving.discard)
        return task

    def _apply(self, config: Config) -> None:
        """Put a config in force, touching only what differs."""
        self.network.configure(adopt(config))
        for fault in config.faults:
            log.note("", fault.text.en, is_chatter=True)
        earlier, self.upstreams = self.upstreams, {}
        for spec in config.all(Server):
            if spec.enabled and self._wanted(spec):
                old = earlier.pop(spec.name, None)
                if old and dataclasses.replace(old.spec, describe=spec.describe, prefix=spec.prefix) == spec:
                    old.spec = spec
                    self.upstreams[spec.name] = old
                    continue
                after = self._retire(old.stop()) if old else None
                self.upstreams[spec.name] = Upstream(spec, self.network, self._publish, after)
                self.upstreams[spec.name].definitions = old.definitions if old else []
        for old in earlier.values():
            self._retire(old.stop())
        self._publish(config)

    async def workers(self) -> Optional[Json]:
        """What the running bridge knows of them, which is only in its memory. None if there is no such bridge."""
        with contextlib.suppress(Fault, OSError):
            if await in_thread(is_bridge_running, self.config.home):
                return cast(Json, await in_thread(ask_bridge, self.config.home, "workers", {}, 2))
        return None

    def _current_stamps(self) -> List[object]:
        return [file_stamp(self.config.path(name)) for name in ("bridge.ini", ".env")]

    def is_behind(self) -> bool:
        return self._current_stamps() != self._stamps

    async def reload(self) -> None:
        """Return once the files are in force. Until that has worked, every tick tries again."""
        async with self._reloading:
            stamps = self._current_stamps()
            try:
                config = await in_thread(read_config, self.config.home, self.config)
            except Exception as error:
                raise self.rereading.report(error) from None
            # The post office first, so that a new endpoint's first list names its peers; but never for long.
            await asyncio.wait([spawn(self.post.configure(config))], timeout=0.5)
            log.note("", "config reloaded")
            self._apply(config)
            self._stamps, self.rereading.fault = stamps, None

    async def _follow_files(self) -> None:
        while True:
            await asyncio.sleep(self.TICK_SECONDS)
            self.held.expire(self.config.bridge.result_seconds)
            if self.post.is_stale():
                self.post.changed.fire()
            stamps = self._current_stamps()
            if stamps != self._stamps:
                await asyncio.sleep(0.15)  # An editor may be halfway through saving.
                if stamps == self._current_stamps() != self._stamps:
                    with contextlib.suppress(Fault):
                        await self.reload()

    async def _follow_post(self) -> None:
        post, backoff = self.post, Backoff("the post office is not working")
        work = post.configure(self.config)
        while True:
            try:
                await work
                backoff.fault = None
            except Exception as error:
                backoff.report(error)
            if post.people is not self.now.people or not self._knows_people:
                self.now, self._knows_people = self.now._replace(people=post.people), True
                self.changed.fire()
            await asyncio.sleep(self.TICK_SECONDS if post.is_stale() else 0)
            await post.changed.until(lambda: post.people is not self.now.people or post.is_stale())
            work = post.refresh()

    def _awaited(self) -> List[float]:
        """For each thing that is still starting, the seconds for which it is yet waited."""
        starts = [upstream.created for upstream in self.upstreams.values() if not upstream.is_tried]
        starts += [] if self._knows_people else [self.began]
        waits = (start + self.config.bridge.list_wait - time.monotonic() for start in starts)
        return [seconds for seconds in waits if seconds > 0]

    def is_settled(self) -> bool:
        return not self._awaited()

    async def settled(self) -> None:
        while not await self.changed.until(self.is_settled, min(self._awaited(), default=0)):
            pass


# ======================================================================================================================
# Sessions
# ======================================================================================================================
# The server side of MCP for one connection, all on the loop. A Session gives results whole, as agents and the owner
# want them; a SpokenSession gives what Xiaozhi can take. Each request is answered once, unless the caller has gone.
# Calls to one source have their own slots, so a server that hangs gets nothing else refused.

NOTICE_BYTES = 170  # The line about unread mail.
MAX_DEFERRED = 4000  # Requests of one connection that wait for upstreams to start, or for the post office.
NO_IDS = {dict, list}
SELF_HOSTED_CLIENT = "XiaozhiMCPEndpointClient"


@builtin(
    OWN,
    "Find more tools by what they should do; run them with call_tool.",
    "按用途查找更多工具（可附英文关键词），再用 call_tool 调用。",
)
async def find_tools(session: "Session", query: str = "") -> str:
    return await in_thread(describe_matches, session.view().catalog, query, session.door, session.room)


def describe_matches(catalog: Catalog, query: str, door: Door, room: int) -> str:
    named = catalog.by_any_name.get(query.strip())
    matches, is_sure = catalog.index.search(query, 5)
    matches = list(dict.fromkeys([named, *matches] if named else matches))[:5]
    groups: Dict[str, List[str]] = collections.defaultdict(list)
    for tool in catalog.offered:
        groups[tool.source.name].append(tool.spoken_name)
    if not matches:
        lines = [f"{group} ({len(names)}): {clip(', '.join(names[:20]), 200)}" for group, names in groups.items()]
        advice = tr(
            "No tool matches. Ask again in English keywords. There are:", "没有匹配的工具，可换英文关键词再查。现有："
        )
        return "\n".join([advice, *lines])
    lines = [tr("Run one with call_tool(name, arguments):", "用 call_tool(name, arguments) 调用：")]
    if not (is_sure or named):
        others = clip(", ".join(sorted(groups, key=GROUPS.__contains__)), min(300, room // 8))
        lines[0] += tr(
            f" (If none fits, ask again in English keywords, or by one of: {others})",
            f"（都不合适的话，请换英文关键词，或按这些名称再查：{others}）",
        )
    room -= len(json_bytes(lines[0]))
    for tool in matches:
        entries = (tool.entry(door, level).decode() for level in range(len(PROSE_LEVELS)))
        entry = next((entry for entry in entries if len(json_bytes(entry)) < room // 2), None)
        entry = entry or tool.entry(door, len(PROSE_LEVELS) - 1).decode()
        room -= len(json_bytes(entry))
        if tool is not matches[0] and room < 0:
            break
        lines.append(entry)
    return "\n".join(lines)


def nested(given: Json) -> Json:
    """Models also put a tool's arguments beside its name."""
    beside = {key: value for key, value in given.items() if key not in ("name", "arguments")}
    is_flat = beside and not given.get("arguments") and not any(isinstance(value, dict) for value in beside.values())
    return {"name": given.get("name"), "arguments": beside} if is_flat else given


@builtin(OWN, "Run a tool that find_tools found.", "调用 find_tools 找到的工具。", "destroys outside")
def call_tool(session: "Session", name: str, arguments: Optional[Json] = None) -> Json:
    """The call that this one stands for. The session makes it in this one's place."""
    return {"name": name.strip(), "arguments": arguments}


@builtin(
    OWN,
    "Get the next page of a long result, or a slow call's outcome.",
    "获取长结果的下一页，或慢调用的结果。",
    page=Arg(low=0),
)
async def get_result(session: "Session", id: str = "", page: int = 0) -> Json:
    held = session.runtime.held.get(unquoted(id), holder(session.member))
    if not await held.changed.until(lambda: held.is_ready, session.longest_wait) or session.gone:
        return text_result(held.running())
    return {**text_result(held.page(session.room, page)), "isError": held.failed}


def due_words(reminders: List[Json], room: int) -> str:
    """A line of so many bytes, with the newest first, that leads an answer."""
    each = (f"{short_time(one['created_at'])} {one_line(one['message'], 200)}" for one in reminders[::-1])
    words = cut_to_fit(SECRETS.hide(tr("; ", "；").join(each)), room - 30, room)
    return words and tr(f"[Reminder, due {words}]\n", f"[提醒到了：{words}]\n")


class Request(Call):
    """A `tools/call`, from its arrival to its answer."""

    __slots__ = ("era", "held", "id", "over", "session", "tool", "unknown_name")

    def __init__(self, session: "Session", request_id: Any, era: Era) -> None:
        self.caller = self.session = session
        self.cancel = self.receipt = self.report_progress = None
        self.id = request_id
        self.era = era
        self.tool: Optional[Tool] = None
        self.unknown_name = ""
        self.began = time.monotonic()
        self.held: Optional[HeldResult] = None
        self.over = False

    def finish(self, result: Json) -> None:
        if self.over and self.receipt:
            self.receipt(False)
        elif not self.over:
            self.over, self.cancel = True, None
            try:
                self.session.conclude(self, result)
            except Exception as error:  # Whatever happens, a call is answered.
                self.session.conclude(self, error_result(error))


class View:
    """What one caller has of one snapshot."""

    def __init__(self, now: Snapshot, member: Member, door: Door) -> None:
        self.now = now
        self.member = member
        self.catalog = now.toolbox.catalog(member, door)
        self.max_calls = now.config.bridge.max_calls
        self.tells_of_mail = door.tells_of_mail and "read_messages" in self.catalog.tools
        self.listing = b""  # Once it has been asked for.

    def prefaces(self) -> Table:
        """Tells the model who it is, and whom it can reach."""
        user, people = self.member.user, self.now.people
        peers = peers_of(user, people) or [people[ADMIN]]
        names = some_names((peer._replace(name="/".join([peer.name, *peer.aliases[:3]])) for peer in peers), 400)
        you = tr(f"You are {user}. ", f"你是{user}。")
        reach = tr(f"You can reach: {names}. ", f"可发给：{names}。")
        return {"send_message": you + reach, "read_messages": you} if user else {}


class Session(Caller):
    budget: Optional[int] = None  # Bytes of a list.
    _lead_room = KB  # Bytes for the words of due reminders.

    def __init__(
        self,
        runtime: Runtime,
        member: Member,
        door: Door,
        send: Callable[[bytes], object],
        confirm: Optional[Callable[[], Awaitable[bool]]] = None,
        can_notify: bool = True,
    ) -> None:
        """`confirm` says whether the other side has all that was sent so far. Without it, sending is enough."""
        super().__init__(member, door, runtime)
        self.heard = False
        self.listed: Optional[int] = None  # The hash of the list that they have.
        self._announced: Optional[int] = None  # And of the last one that we told them to ask for.
        self._send = send
        self._confirm = confirm
        self._can_notify = can_notify
        self._running: Set[Request] = set()
        self._owed = Deadlines(math.inf, self._hold)
        self._deferred = 0  # Answers owed that are not in `_owed`.
        self._subscription: Any = None
        self._needs_subscription = False
        self.configure(member)

    def configure(self, member: Member) -> None:
        self.member = member
        self.counts = self.runtime.counts[member.section]
        self._view = View(self.runtime.now, member, self.door)

    def close(self) -> None:
        """Calls under way run on, since half a call is worse than an unheard one, but nothing more is sent."""
        self.gone = True
        self._owed.clear()
        self.hurry()

    def hurry(self) -> None:
        self.patient = False
        self.changed.fire()

    def is_idle(self) -> bool:
        return not (self._owed.items or self._deferred)

    # The list

    def view(self) -> View:
        if self._view.now is not self.runtime.now or self._view.member is not self.member:
            self._view = View(self.runtime.now, self.member, self.door)
        return self._view

    def name_of(self, tool: Tool) -> str:
        return tool.name

    def listing(self) -> bytes:
        view = self.view()
        view.listing = view.listing or self._list_of(view.catalog, view.prefaces())
        return view.listing

    def _list_of(self, catalog: Catalog, prefaces: Table) -> bytes:
        return json_bytes({"tools": [tool.whole(prefaces.get(tool.name, "")) for tool in catalog.offered]})

    def is_outdated(self) -> bool:
        return self.listed is not None and self.listed != hash(self.listing())

    def announce_change(self) -> bool:
        """Say that the list is out of date, if it is and that has not been said."""
        is_deaf = self._needs_subscription and self._subscription is None
        if is_deaf or not self.is_outdated() or self._announced == hash(self.listing()):
            return False
        self._announced = hash(self.listing())
        self._notify("notifications/tools/list_changed", {}, self._subscription)
        return True

    def _notify(self, method: str, params: Json, subscription: Any = None) -> None:
        if subscription is not None:
            params = {**params, "_meta": {META + "subscriptionId": subscription}}
        if not self.gone:
            self._send(notification(method, params))

    async def _list_when_settled(self, request_id: Any, era: Era) -> None:
        await self.runtime.settled()
        self._answer_list(request_id, era)

    def _answer_list(self, request_id: Any, era: Era) -> None:
        body = self.listing()
        self.listed = self._announced = hash(body)
        self._needs_subscription = era.changes_need_subscribing
        self._reply(request_id, body[:-1] + era.list_fields + b"}", era)
        self.changed.fire()

    # Requests

    def receive(self, data: Union[str, bytes]) -> None:
        try:
            message = from_json(data)
        except ValueError as error:
            log.note(self.member.user, f"got a message that is not JSON: {error}")
            self.refuse(None, RpcError(PARSE_ERROR, "Parse error"))
        else:
            self.handle(message)

    def handle(self, message: Any) -> None:
        if not isinstance(message, dict):
            self.refuse(None, RpcError(INVALID_REQUEST, "Send one JSON-RPC object in each message, not a batch"))
            return
        method, request_id, params = message.get("method"), message.get("id"), as_dict(message.get("params"))
        if "id" not in message or (method is None and ("result" in message or "error" in message)):
            if method == CANCEL:
                self.cancel(params.get("requestId"))
            return
        self.heard = True
        try:
            if not isinstance(method, str) or type(request_id) in NO_IDS:
                request_id = None if type(request_id) in NO_IDS else request_id
                raise RpcError(INVALID_REQUEST, "A request needs a method, and a string or a number as its id")
            if method == "tools/call":
                era = era_of(method, as_dict(params["_meta"])) if "_meta" in params else LEGACY
                self._call(Request(self, request_id, era), params)
            else:
                self._serve(method, request_id, params, era_of(method, as_dict(params.get("_meta"))))
        except Exception as error:
            self.refuse(request_id, error)

    def _serve(self, method: str, request_id: Any, params: Json, era: Era) -> None:
        capabilities = {"tools": {"listChanged": self._can_notify}}
        if method not in era.methods or (method == "subscriptions/listen" and not self._can_notify):
            raise RpcError(METHOD_NOT_FOUND, f"Method not found: {clip(method, 80)}")
        if method == "ping":
            self._reply(request_id, b"{}", era)
        elif method == "initialize":
            self._meet(as_dict(params.get("clientInfo")).get("name"))
            asked = params.get("protocolVersion")
            version = asked if asked in LEGACY_VERSIONS else LEGACY_VERSIONS[0 if asked else -1]
            result = {"protocolVersion": version, "capabilities": capabilities, "serverInfo": IMPLEMENTATION}
            self._reply(request_id, json_bytes(result), era)
        elif method == "tools/list" and self.runtime.is_settled():
            self._answer_list(request_id, era)
        elif method == "tools/list":
            self._later(request_id, self._list_when_settled(request_id, era))
        elif method == "server/discover":
            found = {"supportedVersions": [MODERN_VERSION, *LEGACY_VERSIONS], "capabilities": capabilities}
            about = json_bytes({**found, "_meta": {META + "serverInfo": IMPLEMENTATION}})
            self._reply(request_id, about[:-1] + era.list_fields + b"}", era)
        else:
            wanted = bool(as_dict(params.get("notifications")).get("toolsListChanged"))
            granted = {"notifications": {"toolsListChanged": wanted}}
            self._notify("notifications/subscriptions/acknowledged", granted, request_id)
            self._subscription = request_id if wanted else None

    def _meet(self, client: Any) -> None:
        """A client has said what it is."""

    def _later(self, request_id: Any, work: Coroutine[Any, Any, None]) -> None:
        """Answer from a task, and count the answer as owed until then."""

        def on_done(task: "asyncio.Task[None]") -> None:
            self._deferred -= 1
            self.changed.fire()
            error = None if task.cancelled() else task.exception()
            if error:
                self.refuse(request_id, error)

        if self._deferred >= MAX_DEFERRED:
            work.close()
            raise RpcError(INVALID_REQUEST, "Too many requests at once")
        self._deferred += 1
        spawn(work).add_done_callback(on_done)

    @staticmethod
    def _frame(request_id: Any, key: bytes, body: bytes, era: Era = LEGACY) -> bytes:
        if era.result_fields:
            body = body[:-1] + era.result_fields + b"}"
        echoed = b"%d" % request_id if type(request_id) is int else json.dumps(request_id).encode()
        return b'{"jsonrpc":"2.0","id":%b,"%b":%b}' % (echoed, key, body)

    def _reply(self, request_id: Any, result: bytes, era: Era) -> None:
        if not self.gone:
            self._send(self._frame(request_id, b"result", result, era))

    def refuse(self, request_id: Any, error: BaseException) -> None:
        if not isinstance(error, RpcError):
            error = RpcError(INTERNAL_ERROR, SECRETS.hide_broadly(str(as_fault(error))))
        if not self.gone:
            self._send(self._frame(request_id, b"error", json_bytes(error.error)))

    # Calls

    def _call(self, request: Request, params: Json, may_wait: bool = True) -> None:
        name, arguments = params.get("name"), params.get("arguments")
        if not isinstance(arguments, dict):
            arguments = json_or(arguments, arguments) if arguments and isinstance(arguments, str) else arguments or {}
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            why = Text(
                "A call needs a name, and a JSON object as its arguments.", "调用需要工具名，参数必须是 JSON 对象。"
            )
            self._refuse_call(request, "?", why)
            return
        tool = self.view().catalog.by_any_name.get(name)
        if tool:
            request.tool, request.arguments = tool, arguments
            if "_meta" in params:
                self._heed_meta(request, params)
            self._start(request, tool)
        elif may_wait and not self.runtime.is_settled():  # They may know it from before we restarted.
            self._later(request.id, self._call_when_settled(request, params))
            self._running.add(request)
        else:
            name = one_line(name, 80)
            self._refuse_call(
                request, name, Text(f"Unknown tool: {name}.", f"没有工具 {name}。") + self._why_unknown(name)
            )

    def _heed_meta(self, request: Request, params: Json) -> None:
        def report(progress: Json) -> None:
            self._notify("notifications/progress", {**SECRETS.hide_within(progress), "progressToken": token})

        token = as_dict(params.get("_meta")).get("progressToken")
        if token is not None:
            request.report_progress = report

    async def _call_when_settled(self, request: Request, params: Json) -> None:
        await self.runtime.settled()
        self._running.discard(request)
        if not (self.gone or request.over):
            self._call(request, params, may_wait=False)

    def _refuse_call(self, request: Request, name: str, why: Text) -> None:
        """A model that named a tool to call_tool can correct itself, so it gets a result rather than an error."""
        request.unknown_name = name or "?"
        if not (request.tool or self.door.fails_in_text):
            self._count(request, "error")
            raise RpcError(INVALID_PARAMS, SECRETS.hide_broadly(str(why)))
        request.finish(error_result(Fault(why)))

    def _why_unknown(self, name: str) -> Text:
        name = name[len(RENAMED) :] if name.startswith(RENAMED) and is_reserved(name) else name
        group = BUILTINS[name].group if name in BUILTINS else ""
        if group in GROUPS and not self.member.allows(group):
            return Text(f" The owner can switch it on with: enable {group}", f"主人可以用 enable {group} 开启。")
        for server, upstream in self.runtime.upstreams.items():
            if upstream.error and name.startswith(upstream_prefix(upstream.spec)):
                return Text(f" {server} is not available. ", f"{server} 不可用。") + upstream.error_in_brief()
        tools = self.view().catalog.tools.values()
        advice = did_you_mean(name, map(self.name_of, tools) if len(tools) < 300 else ())
        if not advice.en and b'{"name":"find_tools"' in self.view().listing:
            return Text(" Look for one with find_tools.", "请用 find_tools 查找。")
        return advice

    def _start(self, request: Request, tool: Tool) -> None:
        try:
            if tool.name == "call_tool":
                self._call(request, call_tool(self, **cast(Builtin, tool).bind(nested(request.arguments))))
                return
            if len(self._running) >= self._view.max_calls and self._has_no_slot_for(tool):
                raise Fault(
                    "Too many calls are running, so this one did not. Try again.",
                    "同时进行的调用太多，本次未执行，请稍后再试。",
                )
            self._running.add(request)
            self._owed.add(request, request.began)
            tool.start(request)
        except Exception as error:
            request.finish(error_result(error))

    def _has_no_slot_for(self, tool: Tool) -> bool:
        running = sum(request.tool.source == tool.source for request in self._running if request.tool)
        return running >= self._view.max_calls and not is_own(tool)

    def runs(self, request_id: Any) -> List[Request]:
        return [request for request in self._running if request.id == request_id and not request.held]

    def cancel(self, request_id: Any) -> None:
        for request in self.runs(request_id):
            self._count(request, "cancelled")
            request.over = True
            if request.cancel:
                request.cancel()

    def _hold(self, request: Request) -> None:
        """The deadline has come, where there is one: the call goes on, and the caller gets an id to ask about."""

    def _count(self, request: Request, outcome: str) -> None:
        """A call has ended."""
        self._running.discard(request)
        self._owed.items.pop(request, None)
        now, counts = time.monotonic(), self.counts
        seconds = now - request.began
        counts.calls += 1
        counts.errors += outcome != "ok"
        counts.seconds += seconds
        if request.unknown_name:
            log.call(self.member.user, request.unknown_name, "unknown", seconds, now)
        else:
            log.call(self.member.user, request.tool.name if request.tool else "?", outcome, seconds, now)
        self.changed.fire()

    def conclude(self, request: Request, result: Json) -> None:
        self._conclude(request, result, bool(result.get("isError")))

    def _conclude(self, request: Request, answer: Any, failed: bool) -> None:
        """`answer` is what this kind of session's `_answer` takes."""
        self._count(request, "error" if failed else "ok")
        if request.receipt:  # It is mail itself, and needs no notice of mail.
            self._answer(request, answer, failed, "")
            self._collect_receipt(request, request.receipt)
        elif self._view.tells_of_mail and not request.held and self.runtime.post.may_have_news(self.member.user):
            self._later(request.id, self._answer_with_notice(request, answer, failed))
        else:
            self._answer(request, answer, failed, "")

    def _collect_receipt(self, request: Request, receipt: Callable[[bool], None]) -> None:
        def on_done(confirmation: "asyncio.Future[bool]") -> None:
            receipt(not confirmation.cancelled() and confirmation.result())
            self._deferred -= 1
            self.changed.fire()

        if self.gone or request.held or not self._confirm:
            receipt(not (self.gone or request.held))
        else:
            self._deferred += 1
            asyncio.ensure_future(self._confirm()).add_done_callback(on_done)

    async def _answer_with_notice(self, request: Request, answer: Any, failed: bool) -> None:
        post, is_heard = self.runtime.post, not (failed or self.gone)  # A failure may not reach the model.
        lead = notice = ""
        with contextlib.suppress(Fault, OSError):  # A busy or broken post office must not hold up other tools.
            reminders, notice = await post.run_as(self.member.user, post.inboxes.notice, is_heard, patience=0.2)
            lead = due_words(reminders, self._lead_room)
        if lead and (failed or not self.door.is_spoken):  # There, programs look at how it starts.
            lead, notice = "", lead + notice
        self._answer(request, answer, failed, notice, lead)

    def _answer(self, request: Request, answer: Any, failed: bool, notice: str, lead: str = "") -> None:
        whole = {key: value for key, value in answer.items() if key != "resultType"}
        whole["content"] = as_list(answer.get("content")) + (text_result(notice)["content"] if notice else [])
        self._reply(request.id, json_bytes(SECRETS.hide_within(whole)), request.era)


class SpokenSession(Session):
    """At the Xiaozhi door: a list that fits, and each answer one text that fits, by the deadline."""

    budget: int

    def configure(self, member: Member, ceiling: int = MAX_MESSAGE) -> None:
        """`ceiling` is a size that the other side has shown that it cannot take more than."""
        super().configure(member)
        self.budget = min(member.max_message_bytes, ceiling)
        self._result_limit = min(member.max_result_bytes, self.budget)
        self._lead_room = min(self._result_limit // 10, KB)
        self.room = self._result_limit - ENVELOPE_BYTES - FOOTER_BYTES - NOTICE_BYTES - self._lead_room
        self._owed.seconds = member.call_deadline
        self.longest_wait = member.call_deadline * 0.8

    def name_of(self, tool: Tool) -> str:
        return tool.spoken_name

    def _list_of(self, catalog: Catalog, prefaces: Table) -> bytes:
        return catalog.fit(self.member.max_tools, self.budget, prefaces)

    def _meet(self, client: Any) -> None:
        if client == SELF_HOSTED_CLIENT and self.door is not RELAY:  # Behind a proxy, the URL may not have shown it.
            self.door = RELAY
            self.configure(self.member, self.budget)

    def _heed_meta(self, request: Request, params: Json) -> None:
        """Neither server passes on progress."""

    def _hold(self, request: Request) -> None:
        held = self.runtime.held.add(holder(self.member))
        self._answer(request, held.running(), False, "")
        request.held = held
        self.changed.fire()

    def conclude(self, request: Request, result: Json) -> None:
        text, failed = flatten(result), bool(result.get("isError"))
        if ("\\u" in text or "\x1b" in text) and request.tool and request.tool.foreign:
            tidying = in_thread(flatten, result, readable)
            tidying.add_done_callback(
                lambda _: self._conclude(request, text if tidying.exception() else tidying.result(), failed)
            )
        else:
            self._conclude(request, text, failed)

    def _answer(self, request: Request, answer: Any, failed: bool, notice: str, lead: str = "") -> None:
        text, limit = SECRETS.hide(answer), self._result_limit
        if request.held:
            self.runtime.held.fill(request.held, text, failed)
        elif not self.gone:
            reply = self._frame(request.id, b"result", self._spoken(lead + text[:limit], failed, notice), request.era)
            if len(reply) > limit:
                held = self.runtime.held.add(holder(self.member))
                self.runtime.held.fill(held, text, failed)
                reply = self._frame(
                    request.id, b"result", self._spoken(lead + held.page(self.room), failed, notice), request.era
                )
            self._send(reply)

    def _spoken(self, text: str, failed: bool, notice: str) -> bytes:
        """A result as both Xiaozhi servers understand it: one text item, and for an error the same text in `error`."""
        if failed and self.door.fails_in_text:
            text, failed = tr("Failed: ", "失败：") + text, False
        elif "{" in text and ("action" in text or "\\u" in text) and "action" in as_dict(json_or(text)):
            text = tr("Result: ", "结果：") + text  # The self-hosted server would take it for a command.
        item = json_string(f"{text}\n{notice}" if notice else text).encode("utf-8", "replace")
        if failed:
            return b'{"content":[{"type":"text","text":%b}],"isError":true,"error":%b}' % (item, json_bytes(text))
        return b'{"content":[{"type":"text","text":%b}],"isError":false}' % item


async def call_as(runtime: Runtime, member: Member, door: Door, tool: str, arguments: Any) -> Json:
    """One call, in a session of its own. Gives the result."""
    answered: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
    session = Session(runtime, member, door, functools.partial(settle, answered))
    session.handle({"id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}})
    try:
        reply = from_json(await answered)
    finally:
        session.cancel(1)
        session.close()
    if "error" in reply:
        raise refusal(reply["error"])
    return cast(Json, reply["result"])


class StdioDoor:
    """The door for coding agents: MCP on stdin and stdout. Each has a thread, since Windows cannot poll a pipe."""

    def __init__(self, runtime: Runtime, user: str, tools: Words) -> None:
        self._runtime = runtime
        self._tools = tools
        self._loop = asyncio.get_running_loop()
        self._lines = Lines(MAX_MESSAGE)
        self._outbox: queue.SimpleQueue[Union[bytes, asyncio.Future[bool]]] = queue.SimpleQueue()
        self._ended = asyncio.Event()
        self._session = Session(runtime, runtime.config.member(user, tools), AGENT, self._outbox.put, self._confirm)

    async def serve(self) -> None:
        """Until stdin ends, and then until what was asked is answered: a pipe closes before it has its answers."""
        on_stop_signals(self._ended.set)
        THREADS.start(self._read)
        writing = in_thread(self._write)
        await race(self._ended.wait(), self._follow_changes())
        self._session.hurry()
        await self._session.changed.until(self._session.is_idle, 10)
        self._session.close()
        self._outbox.put(b"")
        await asyncio.wait([writing], timeout=2)

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            for data in iter(lambda: os.read(0, CHUNK), b""):
                tell_loop(self._loop, self._receive, data)
        tell_loop(self._loop, self._receive, b"\n")
        tell_loop(self._loop, self._ended.set)

    def _write(self) -> None:
        is_open = True
        for item in iter(self._outbox.get, b""):
            if not isinstance(item, bytes):
                tell_loop(self._loop, settle, item, is_open)
                continue
            unsent = memoryview(item + b"\n")
            try:
                while unsent and is_open:
                    unsent = unsent[os.write(1, unsent) :]
            except OSError:
                is_open = False
                tell_loop(self._loop, self._session.close)
                tell_loop(self._loop, self._ended.set)

    def _confirm(self) -> "asyncio.Future[bool]":
        written: asyncio.Future[bool] = self._loop.create_future()
        self._outbox.put(written)
        return written

    def _receive(self, data: bytes) -> None:
        for line in self._lines.feed(data):
            if len(line) > MAX_MESSAGE:
                self._session.refuse(None, RpcError(INVALID_REQUEST, str(too_long())))
            elif line.strip():
                self._session.receive(line.lstrip(codecs.BOM_UTF8))

    async def _follow_changes(self) -> None:
        while True:
            await self._runtime.changed.next()
            member = self._runtime.config.member(self._session.member.user, self._tools)
            if isinstance(member, Agent) and member != self._session.member:
                self._session.configure(member)
            self._session.announce_change()


# ======================================================================================================================
# Bridge
# ======================================================================================================================
# A Link dials one endpoint for ever, with never more than one socket on its token:
#
#     connecting -> connected -> ready (asked for the tools) -> retrying or refused -> connected
#
# While a socket is open, three small tasks tend it: for pings, for a deaf relay, and for a list that has changed.


def door_of(url: str) -> Door:
    return RELAY if "/mcp_endpoint/" in url else CLOUD


def explain_refusal(fault: Fault, url: str) -> Fault:
    """Add to a refused token what its own dates say. Expiry is never taken as final: the clock may be wrong."""
    if fault.cause is not Cause.TOKEN:
        return fault
    issued, expires = token_times(url)
    advice = Text(" Copy a new endpoint URL from the Xiaozhi console.", "请到小智后台重新复制接入点地址。")
    if expires and expires < time.time():
        day = local_time(expires, "%Y-%m-%d")
        return Fault(fault.text + Text(f" It expired on {day}.", f"它已于 {day} 过期。") + advice, cause=Cause.EXPIRED)
    if issued and issued > time.time() + 86400:
        advice += Text(" This machine's clock also looks wrong.", "另外，本机时钟似乎不对。")
    return Fault(fault.text + advice, cause=Cause.TOKEN)


def explain_close(closed: Closed) -> Fault:
    said = diagnostic(f"{closed.code} {closed.reason}".strip(), 150)
    if closed.code == POLICY_VIOLATION:
        return Fault(f"The token was refused ({said}).", f"令牌被拒绝（{said}）。", Cause.TOKEN)
    if "新连接替换" in closed.reason:
        words = Text("Another program connected with this token. Stop it.", "另一个程序用同一个令牌连上了，请停掉它。")
        return Fault(words, cause=Cause.REPLACED)
    return Fault(f"The connection ended ({said}).", f"连接已断开（{said}）。", Cause.CLOSED)


class LinkState(str, enum.Enum):
    CONNECTING = "connecting"
    CONNECTED = "connected"
    READY = "ready"
    RETRYING = "retrying"
    REFUSED = "refused"
    OFF = "off"


class Link:
    # When the self-hosted relay still holds an old socket for our token, its clean-up of that one unregisters the new
    # one, which stays open but deaf. It is silent even when all is well, so after an end that it may not have seen we
    # redial after each of these silences: at once, after its 20 s wait for a stalled socket, and after its keep-alive.
    # After a clean start the last will do, for a socket that another program left.
    DEAF_CHECKS = (1, 22, 45)
    REFUSALS = (Cause.TOKEN, Cause.EXPIRED)
    RELIST_SECONDS = 0.5  # For a peer that does heed `list_changed` to ask again, and for further changes to gather.

    def __init__(self, runtime: Runtime, endpoint: Endpoint, unclean: bool, after: Predecessor) -> None:
        self.endpoint = endpoint
        self.door = door_of(endpoint.url)
        self.ceiling = MAX_MESSAGE
        self.dials = 0
        self.since = time.time()
        self.session: Optional[SpokenSession] = None
        self.socket: Optional[WebSocket] = None
        self.backoff = Backoff(f"endpoint {endpoint.name}")
        self.is_tried = False
        self.changed = Signal()
        self._runtime = runtime
        self._retry_at = 0.0
        self._has_worked = self._is_stopping = False
        self._relists: List[float] = []  # When changed tools have lately made us reconnect.
        self._after = after
        self._deaf_checks = self._checks_after(unclean)
        self._task = spawn(self._keep_connected())

    def _checks_after(self, unclean: bool) -> List[int]:
        if self.door is not RELAY:
            return []
        return list(self.DEAF_CHECKS if unclean else self.DEAF_CHECKS[-1:])

    def state(self) -> Tuple[LinkState, Text]:
        fault = self.backoff.fault
        if self.session and self.session.listed is not None:
            return LinkState.READY, Text("Connected, and the tools are listed.", "已连接，工具列表已送达。")
        if self.session:
            words = Text("Connected, but not yet asked for the tools.", "已连接，对方还没有获取工具列表。")
            return LinkState.CONNECTED, words
        if fault:
            return LinkState.REFUSED if fault.cause in self.REFUSALS else LinkState.RETRYING, fault.text
        return LinkState.CONNECTING, Text("Connecting.", "正在连接。")

    def retry_in(self) -> float:
        return 0 if self.session else max(0, round(self._retry_at - time.monotonic(), 1))

    def update(self, endpoint: Endpoint) -> None:
        if endpoint.max_message_bytes != self.endpoint.max_message_bytes:
            self.ceiling = MAX_MESSAGE
        self._runtime.counts[endpoint.section] = self._runtime.counts.pop(self.endpoint.section, CallCounts())
        self.endpoint, self.backoff.source = endpoint, f"endpoint {endpoint.name}"
        self._relists = []  # The owner's own changes are never held back.
        if self.session:
            self.session.configure(endpoint, self.ceiling)
        elif self.backoff.fault and self.backoff.fault.cause not in (*self.REFUSALS, Cause.REPLACED):
            self.reconnect()  # The change may be the remedy.

    def reconnect(self) -> None:
        self.is_tried, self._retry_at = False, 0
        self.changed.fire()
        if self.socket:
            self.socket.close()

    def stop(self) -> Coroutine[Any, Any, None]:
        """It serves nothing from this moment on. What it gives waits for the closing handshake."""
        self._is_stopping = True
        if self.socket:
            self.socket.close()
        return self._wind_down()

    async def _wind_down(self) -> None:
        await asyncio.wait([self._task], timeout=WebSocket.CLOSE_SECONDS + 1 if self.socket else 0)
        await cancel_all([self._task])
        await wait_out(self._after)

    async def _keep_connected(self) -> None:
        await wait_out(self._after)  # Never two sockets on one token.
        while not self._is_stopping:
            try:
                delay = await self._connect_once()
            except Exception as error:
                delay = self._fail(as_fault(error), None)
            self._retry_at = time.monotonic() + delay
            await self.changed.until(lambda: self._is_stopping or not self._retry_at, delay)

    def _fail(self, fault: Fault, worked_for: Optional[float]) -> float:
        fault, settings = explain_refusal(fault, self.endpoint.url), self._runtime.config.bridge
        if fault.cause in self.REFUSALS:
            delay = jittered(settings.retry_refused)
        else:
            delay = self.backoff.delay(settings, None if fault.cause is Cause.REPLACED else worked_for)
        if not self.backoff.fault or self.backoff.fault.cause is not fault.cause:
            self.since = time.time()
        self.backoff.report(fault, f"{{}} Retrying in {delay:.0f} s." if delay > 5 else "{} Retrying.")
        self.is_tried = True
        self.changed.fire()
        return delay

    async def _connect_once(self) -> float:
        """Connect and serve until it ends. Gives the time to wait before the next dial."""
        self.dials += 1
        runtime, settings = self._runtime, self._runtime.config.bridge
        socket = self.socket = await WebSocket.connect(self.endpoint.url, runtime.network, settings.connect_timeout)
        session = self.session = SpokenSession(
            runtime, self.endpoint, self.door, socket.send, lambda: spawn(socket.ping(settings.ping_timeout))
        )
        session.configure(self.endpoint, self.ceiling)
        began, calls = time.monotonic(), session.counts.calls
        chores = (
            self._keep_pinging(socket),
            self._watch_for_deafness(socket, session),
            self._keep_list_fresh(socket, session),
        )
        tending = [spawn(chore) for chore in chores]
        try:
            closed = await socket.serve(session.receive, session.close)
        finally:
            self.door = session.door  # A device stays connected to the relay, and will not say again what it is.
            self.session = self.socket = None
            for task in tending:
                task.cancel()
        lasted, fault = time.monotonic() - began, explain_close(closed)
        if session.heard:
            self._deaf_checks = []
        if closed.code == MESSAGE_TOO_BIG and closed.clean and self._shrink(socket.largest_sent) < session.budget:
            return 0
        if not closed.clean or fault.cause is Cause.REPLACED:
            self._deaf_checks = self._checks_after(unclean=True)
        if socket.closed_by_us and fault.cause is not Cause.TOKEN:
            return 0.05  # Lets the server finish with the old socket.
        worked = session.listed is not None or session.counts.calls > calls or lasted >= settings.stable_after
        return self._fail(fault, lasted if worked else None)

    def _shrink(self, too_big: int) -> int:
        self.ceiling = max(MIN_MESSAGE_BYTES, min(self.ceiling, too_big) * 3 // 4)
        log.note(self.backoff.source, f"a message was too big (1009); now keeping to {self.ceiling} bytes")
        return self.ceiling

    async def _keep_pinging(self, socket: WebSocket) -> None:
        while True:
            await asyncio.sleep(self._runtime.config.bridge.ping_interval)
            await socket.ping(self._runtime.config.bridge.ping_timeout)

    async def _watch_for_deafness(self, socket: WebSocket, session: Session) -> None:
        began = time.monotonic()
        await session.changed.until(lambda: session.listed is not None, 0.5)  # The relay refuses only after its 101.
        if not socket.closing:
            if self.backoff.fault or not self._has_worked:
                log.note(self.backoff.source, f"connected to {url_for_display(self.endpoint.url)}")
                self.backoff.fault, self.since, self._has_worked = None, time.time(), True
            self.is_tried = True
            self.changed.fire()
        if self._deaf_checks:
            await asyncio.sleep(began + self._deaf_checks[0] - time.monotonic())
            if not session.heard:
                del self._deaf_checks[0]
                socket.close()

    async def _keep_list_fresh(self, socket: WebSocket, session: Session) -> None:
        """The cloud ignores `list_changed`, so in the end only a new socket helps."""
        runtime = self._runtime
        while not socket.closing:
            await runtime.changed.until(session.is_outdated)
            if session.announce_change():
                await asyncio.sleep(self.RELIST_SECONDS)
            elif not runtime.is_settled():
                await runtime.settled()
            elif self._seconds_to_relist() > 0:
                await runtime.changed.until(lambda: not self._relists, self._seconds_to_relist())
            elif not session.is_idle():
                await session.changed.until(session.is_idle)
            else:
                log.note(self.backoff.source, "its tools have changed, so reconnecting")
                self._relists.append(time.monotonic())
                socket.close()

    def _seconds_to_relist(self) -> float:
        """An upstream whose tools never stop changing gets ever fewer reconnects: in the end, one in ten minutes."""
        now = time.monotonic()
        self._relists = [moment for moment in self._relists if now - moment < 3600]
        excess = len(self._relists) - 5
        return 0 if excess < 0 else self._relists[-1] + min(1 << excess, 600) - now


class Bridge(Runtime):
    """The runtime of `run`: it also holds the links, makes deliveries and timed calls, and wakes workers."""

    is_bridge = True

    def __init__(self, config: Config, unclean: bool) -> None:
        super().__init__(config)
        self.links: Dict[Tuple[str, str], Link] = {}
        self.courier = Courier(self)
        self.foreman = Foreman(self)
        self.stopping = asyncio.Event()
        self.panel_url = ""
        self.panel_fault: Optional[Fault] = None
        self._unclean = unclean
        self._parting: Dict[Tuple[str, str], asyncio.Task[None]] = {}

    async def __aenter__(self) -> "Bridge":
        await super().__aenter__()
        self._tasks += [spawn(self.courier.run()), spawn(self.foreman.run()), spawn(self._start_timed_calls())]
        return self

    async def workers(self) -> Optional[Json]:
        return self.foreman.state()

    async def _start_timed_calls(self) -> None:
        started = self.post.reminders.started
        while await self.post.changed.until(lambda: started):
            spawn(self._see_through(started.popleft()))

    async def _see_through(self, reminder: Reminder) -> None:
        failure = None
        try:
            await self._make_timed_call(reminder)
        except Exception as error:
            failure = as_fault(error).text
        ending = functools.partial(self.post.run, self.post.reminders.end_call, reminder, failure)
        await Backoff("a timed call's outcome is held up").insist(ending, self.config.bridge)

    async def _make_timed_call(self, reminder: Reminder) -> None:
        def can_be_made() -> bool:  # Its server may be starting, as we just have.
            return bool(self.now.toolbox.find(call["tool"])) or all(each.is_tried for each in self.upstreams.values())

        call, latest = reminder[1]["call"], due_of(reminder).moment + Reminders.LATEST_CALL
        await self.changed.until(can_be_made, latest - time.time())
        if time.time() > latest:
            raise Fault("It was missed by over five minutes, and was not run.", "已错过五分钟以上，没有执行。")
        if self.is_behind():
            await self.reload()
        creator = self.post.directory.by_id(reminder[0].owner)
        member = self.config.member(creator.name, tuple(call["globs"]))
        is_there = creator in self.post.people.values() and (
            creator.section in self.config.sections or not creator.section
        )
        if not (is_there and getattr(member, "enabled", True)):
            raise Fault(
                "Whoever set it is gone or switched off, so it was not run.", "设置它的用户已删除或停用，没有执行。"
            )
        door = OWNER._replace(is_exact=isinstance(member, Agent))
        result = await call_as(self, member, door, call["tool"], call["arguments"])
        if result.get("isError"):
            raise Fault(Text("It gave an error. ", "出错了。") + Text(clip(flatten(result, readable), 1000)))

    async def __aexit__(self, *_: object) -> None:
        await cancel_all(self._tasks)
        await asyncio.gather(*(link.stop() for link in self.links.values()))
        await super().__aexit__()

    def _apply(self, config: Config) -> None:
        super()._apply(config)
        wanted = {url_identity(endpoint.url): endpoint for endpoint in config.all(Endpoint) if endpoint.enabled}
        self._parting = {key: task for key, task in self._parting.items() if not task.done()}
        for key, link in list(self.links.items()):
            if key not in wanted or wanted[key].url != link.endpoint.url:
                log.note(link.endpoint.section, "closing")
                self._parting[key] = self._retire(self.links.pop(key).stop())
        for key, endpoint in wanted.items():
            if key in self.links:
                self.links[key].update(endpoint)
            else:
                self.links[key] = Link(self, endpoint, self._unclean, self._parting.get(key))


# ======================================================================================================================
# Actions
# ======================================================================================================================
# What the owner can do. The panel's API and the command line are both thin ways in to these methods, which run on the
# loop. An edit answers only once it is in force.

GROUP_WARNINGS = {
    "shell": Text(
        " Anyone who can talk to the speaker, and any web page that it reads, can now run any command as this user.",
        "现在，任何能对音箱说话的人、以及它读到的任何网页，都能以当前用户身份执行任意命令。",
    ),
    "lan": Text(
        " The web and dev tools can now reach private addresses, such as your router, your NAS and this machine.",
        "现在，网页和开发工具可以访问内网地址，比如路由器、NAS 和本机。",
    ),
}


def encode_reply(value: Any, language: str) -> bytes:
    """An action's answer as JSON, in one language. A Fault or a Text in it is a diagnostic; the rest is data."""

    def words(text: Union[Fault, Text]) -> str:
        return SECRETS.hide_broadly((text.text if isinstance(text, Fault) else text).pick(language))

    plain = json.dumps(value, ensure_ascii=False, default=words)
    if SECRETS.hide(plain) != plain:
        plain = to_json(SECRETS.hide_within(from_json(plain)))
    return plain.encode("utf-8", "replace")


def unknown(kind: Text, name: str) -> Fault:
    return Fault(f"There is no {kind.en} named {name}.", f"没有名为 {name} 的{kind.zh}。", Cause.MISSING)


class Actions:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._bridge = runtime if isinstance(runtime, Bridge) else None

    async def perform(self, name: str, arguments: Json) -> Any:
        action = getattr(Actions, "do_" + name)
        signature = Signature.of(action, {})
        return await action(self, **signature.bind(arguments if signature.parameters else {}))

    async def _edit(self, change: Callable[[Editor], T]) -> T:
        outcome: T = await in_thread(Editor.edit, self._runtime.config.home, change)
        try:
            await self._runtime.reload()
        except Fault as fault:
            raise Fault(Text("Saved, but not yet in force. ", "已保存，但还没有生效。") + fault.text) from None
        return outcome

    def _links(self) -> Dict[str, Link]:
        return {link.endpoint.section: link for link in self._bridge.links.values()} if self._bridge else {}

    def _link(self, name: str) -> Link:
        for link in self._links().values():
            if fold(name) == fold(link.endpoint.name):
                return link
        raise unknown(Text("running endpoint", "运行中的接入点"), name)

    async def _people(self) -> Dict[str, User]:
        with contextlib.suppress(Fault, OSError):  # A broken post office must not stop the other tools.
            await self._runtime.post.refresh()
        return self._runtime.post.people

    async def _member(self, user: str) -> Member:
        """Whom to act as, by user or by section name; the owner by default."""
        await self._runtime.settled()
        people, config = await self._people(), self._runtime.config
        for member in config.all(Member):
            if fold(user) == fold(member.name) and fold(user) not in people:
                return member
        return config.member(self._runtime.post.directory.user(user or ADMIN).name)

    async def _is_registered(self, name: str) -> bool:
        """Whether this is the name of an agent that has no section."""
        person = (await self._people()).get(fold(unquoted(name)))
        return bool(person and not person.section and person.id != ADMIN)

    async def _check_unregistered(self, user: str) -> None:
        if await self._is_registered(user):
            raise Fault(
                f"An agent has registered as {user}. Choose another name, or first: remove {user}",
                f"已有智能体登记为 {user}。请换一个名字，或先运行 remove {user}",
            )

    # Looking

    async def do_status(self) -> Json:
        runtime, bridge, links = self._runtime, self._bridge, await self.do_endpoints()
        faults = [
            runtime.rereading.fault,
            *runtime.config.faults,
            bridge and bridge.panel_fault,
            runtime.post.store.fault,
            *(trouble["words"] for trouble in self._delivery_troubles() if not trouble["is_mended"]),
        ]
        return {
            "running": bridge is not None,
            "version": __version__,
            "pid": os.getpid(),
            "uptime": round(time.monotonic() - runtime.began),
            "tools_since": runtime.now.toolbox.made,
            "panel": (bridge and bridge.panel_url) or None,
            "panel_fault": bridge and bridge.panel_fault,
            "endpoints": len(links),
            "connected": sum(link["connected"] for link in links),
            "links": links,
            "upstreams": await self.do_upstreams(),
            "contacts": await self.do_contacts(),
            "utc_offset": cast(Any, wall_clock(time.time(), Family.zone).utcoffset()).total_seconds(),
            "timezone": runtime.config.bridge.timezone,
            "users": [person.name for person in runtime.now.people.values()],
            "problems": [fault for fault in faults if fault],
        }

    async def do_endpoints(self) -> List[Json]:
        links, found = self._links(), []
        for endpoint in self._runtime.config.all(Endpoint):
            link, counts = links.get(endpoint.section), self._runtime.counts[endpoint.section]
            state, reason = link.state() if link else (LinkState.OFF, Text("Not running.", "未运行。"))
            about: Json = {"name": endpoint.name, "user": endpoint.user, "url": url_for_display(endpoint.url)}
            about.update(enabled=endpoint.enabled, state=state, reason=reason, connected=bool(link and link.session))
            about.update(expires=token_times(endpoint.url)[1], calls=counts.calls, errors=counts.errors)
            if link:
                cause = link.backoff.fault.cause if link.backoff.fault and not link.session else None
                about.update(cause=cause, since=link.since, dials=link.dials, retry_in=link.retry_in())
            found.append(about)
        return found

    async def do_upstreams(self) -> List[Json]:
        found = []
        for spec in self._runtime.config.all(Server):
            where = url_for_display(spec.url) if spec.url else os.path.basename(SECRETS.hide_broadly(spec.command[0]))
            about: Json = {"name": spec.name, "where": Text(where)}
            about.update(state=UpstreamState.OFF, error=None, tools=0, stderr=[])
            upstream = self._runtime.upstreams.get(spec.name)
            if upstream:
                client, lines = upstream.client, list(upstream.transcript.lines)
                about.update(state=upstream.state, error=upstream.error, tools=len(upstream.definitions), stderr=lines)
                about.update(restarts=upstream.restarts, pid=client and client.pid, protocol=client and client.version)
            found.append(about)
        return found

    def _delivery_troubles(self) -> List[Json]:
        """For each hook, why it is being retried, and its last failure. One that is mended is shown for a day."""
        users, troubles = {user.id: user for user in self._runtime.post.people.values()}, []
        for (key, kind), backoff in self._bridge.courier.retries.items() if self._bridge else ():
            if backoff.fault:
                troubles.append((key, kind, False, Text("still trying. ", "正在重试。") + backoff.fault.text))
        for row in self._runtime.post.deliveries.failures:
            when = short_time(row["time"])
            if not (row["is_mended"] and time.time() > row["time"] + DAY):
                words = Text(f"a delivery failed at {when}. ", f"{when} 有一条没有送达。") + Text(*row["why"])
                troubles.append((row["to"], row["kind"], row["is_mended"], words))
        return [
            {
                "user": users[key].name,
                "is_mended": is_mended,
                "words": Text(f"{users[key].name}{f' ({kind})' * (kind != PUSH)}: ") + words,
            }
            for key, kind, is_mended, words in troubles
            if key in users and kind in users[key].hooks
        ]

    async def do_contacts(self) -> List[Json]:
        found, troubles = [], self._delivery_troubles()
        for contact in self._runtime.config.all(Contact):
            errors = (trouble["words"] for trouble in troubles if trouble["user"] == contact.user)
            about = {"name": contact.name, "type": contact.type, "where": url_for_display(contact.url)}
            found.append({**about, "follows": contact.follows, "error": next(errors, None)})
        return found

    async def do_context(self, user: str) -> Json:
        """As the self-hosted server takes it, for the model's prompt: so each message is one line, and a short one."""
        post = self._runtime.post
        messages, count = await post.run_as(user, post.inboxes.unread, 20, patience=2)
        lines = [message_line({**each, "message": one_line(each["message"], 200)}) for each in messages]
        heading = tr(
            f"{count} unread message(s) and reminders, quoted below. Tell the user, and call read_messages.",
            f"有 {count} 条未读消息和提醒，下面是原文。请转告用户，并调用 read_messages。",
        )
        return {"code": 0, "data": [heading, *lines] if lines else []}

    def _session_as(self, member: Member) -> Session:
        """One like that which the member has at its own door."""
        if isinstance(member, Agent):
            return Session(self._runtime, member, AGENT, lambda _: None)
        link = self._links().get(member.section)
        door = link.door if link else door_of(getattr(member, "url", ""))
        session = SpokenSession(self._runtime, member, door, lambda _: None)
        session.configure(member, link.ceiling if link else MAX_MESSAGE)
        return session

    async def do_tools(self, as_: str = "", brief: bool = False, schemas: bool = True) -> Json:
        """What a caller has. `brief` is for the panel: no schemas, but also the tools that are switched off."""
        session = self._session_as(await self._member(as_))
        listing, view = session.listing(), session.view()
        listed = {tool["name"] for tool in from_json(listing)["tools"]}

        def about(tool: Tool) -> Json:
            summary = BUILTINS[tool.name].description if tool.name in BUILTINS else shorten(tool.description, 200)
            entry: Json = tool.plain(session.door) if schemas and not brief else {"description": summary}
            entry.update(name=session.name_of(tool), kind=tool.source.kind, group=tool.source.name.strip("[]"))
            entry.update(on=tool.name in view.catalog.tools, listed=entry["name"] in listed)
            return {**entry, "builtin": isinstance(tool, Builtin)}

        if brief:
            everyone = Member(enable=GROUPS)
            tools = view.now.toolbox.catalog(everyone, session.door).offered
        else:
            tools = [tool for tool in view.catalog.tools.values() if not is_own(tool) or tool.name in listed]
        return {
            "user": session.member.user,
            "bytes": len(listing),
            "budget": session.budget,
            "groups": {group: session.member.allows(group) for group in GROUPS},
            "unavailable": {
                name: upstream.error for name, upstream in self._runtime.upstreams.items() if upstream.error
            },
            "tools": await in_thread(lambda: list(map(about, tools))),
        }

    async def do_tool(self, name: str) -> Json:
        tool = self._runtime.now.toolbox.find(name)
        if tool is None:
            raise unknown(Text("tool", "工具"), name)
        return tool.plain()

    async def do_mail(self, user: str = ADMIN, outbox: bool = False) -> Json:
        post = self._runtime.post
        messages, total = await post.run_as(user, post.inboxes.listing, MailQuery(limit=100), outbox)
        return {"messages": messages, "total": total, "reminders": await post.run_as(user, post.reminders.listing)}

    async def do_tasks(self) -> List[Json]:
        return await self._runtime.post.run_as(ADMIN, self._runtime.post.tasks.listing)

    async def do_workers(self) -> Optional[Json]:
        return await self._runtime.workers()

    async def do_work(
        self,
        agent: str,
        worker: str,
        ask: Literal["hello", "wait", "claim", "hold", "end"],
        task_id: str = "",
        step: str = "",
        thread: str = "",
        status: Literal["completed", "failed"] = "failed",
        text: str = "",
    ) -> Json:
        member = cast(Agent, await self._member(agent))
        progress = {"step": one_line(step, 150), "thread": thread if THREAD_ID.fullmatch(thread) else ""}
        outcome = status, clip(without_colours(text), MAX_CONTENT)
        return await cast(Bridge, self._bridge).foreman.serve(member, worker[:40], ask, task_id, progress, outcome)

    async def do_check_store(self) -> Json:
        store = self._runtime.post.store
        damaged = await self._runtime.post.run(store.check)
        return {"damaged": damaged, "fault": store.fault, "deliveries": self._delivery_troubles()}

    async def do_log(self, after: int = 0) -> Json:
        recent = list(log.recent)
        count = max((number for number, _ in recent), default=0)
        after = after if after <= count else 0  # A count from before a restart starts over.
        return {"count": count, "lines": [line for number, line in recent if number > after]}

    async def do_calls(self) -> List[Json]:
        keys = ("time", "user", "tool", "outcome", "seconds")
        return [dict(zip(keys, call)) for call in list(log.calls)[-100:]]

    async def do_metrics(self) -> str:
        status = await self.do_status()
        callers = [(f'caller="{section}"', counts) for section, counts in self._runtime.counts.items()]
        links = [(f'endpoint="{link["name"]}"', link) for link in status["links"]]
        upstreams = [(f'upstream="{upstream["name"]}"', upstream) for upstream in status["upstreams"]]
        working = (UpstreamState.READY, UpstreamState.SLEEPING)
        series: Dict[str, List[Tuple[str, float]]] = {
            "uptime_seconds": [("", status["uptime"])],
            "endpoint_connected": [(label, int(link["connected"])) for label, link in links],
            "endpoint_dials_total": [(label, link.get("dials", 0)) for label, link in links],
            "upstream_up": [(label, int(up["state"] in working)) for label, up in upstreams],
            "upstream_tools": [(label, up["tools"]) for label, up in upstreams],
            "upstream_restarts_total": [(label, up.get("restarts", 0)) for label, up in upstreams],
            "calls_total": [(label, counts.calls) for label, counts in callers],
            "call_errors_total": [(label, counts.errors) for label, counts in callers],
            "call_seconds_total": [(label, counts.seconds) for label, counts in callers],
        }
        lines = []
        for name, samples in series.items():
            lines.append(f"# TYPE xiaozhi_{name} {'counter' if name.endswith('_total') else 'gauge'}")
            for label, value in samples:  # A name can hold no quote or line break, but it can hold a backslash.
                labels = "{" + label.replace("\\", "\\\\") + "}" if label else ""
                lines.append(f"xiaozhi_{name}{labels} {value}")
        return "\n".join(lines) + "\n"

    # Doing

    async def do_call(self, tool: str, arguments: Optional[Json] = None, as_: str = "") -> Json:
        result = await call_as(self._runtime, await self._member(as_), OWNER, tool, arguments)
        return {"isError": False, **result, "text": flatten(result)}

    async def do_send(self, to: str, content: str) -> Json:
        key, reached, full = await self._runtime.post.run_as(ADMIN, self._runtime.post.mail.send, to, content, {})
        names = {"to": list_names(reached), "mailbox_full": [person.name for person in full]}
        return {"message_id": key, **names, "queued": [person.name for person in reached if person.kind == "contact"]}

    async def _amend_directory(self, operation: Callable[..., object], *args: Any) -> None:
        """A failure here stops no edit: the directory also follows the config by itself."""
        if self._runtime.is_behind():
            await self._runtime.reload()
        with contextlib.suppress(Fault):
            if await in_thread(self._runtime.post.store.exists):
                await self._runtime.post.run(operation, *args)

    async def _make_way_for(self, user: str) -> None:
        await self._amend_directory(self._runtime.post.directory.follow_config, True)  # Whoever is not there has left.
        await self._check_unregistered(user)

    async def do_add_endpoint(
        self, url: str, name: str = "", user: str = "", language: str = "", timezone: str = "", utc_minutes: int = 0
    ) -> Json:
        def add(editor: Editor) -> str:
            if timezone and not editor.config.all(Endpoint):
                editor.record_zone(timezone, utc_minutes, language)
            return editor.add_endpoint(name, url, user, language)

        await self._make_way_for(user or name)
        return {"name": await self._edit(add)}

    async def do_add_contact(
        self, name: str, url: str, type: str = "", secret: str = "", follows: str = "", fields: str = ""
    ) -> Json:
        await self._make_way_for(name)
        values = {"url": url, "type": type, "secret": secret, "follows": follows}
        return {"name": await self._edit(lambda editor: editor.add_contact(name, values, fields))}

    async def do_remove_contact(self, name: str) -> None:
        await self._edit(lambda editor: editor.remove("contact", name))

    async def do_test_contact(self, name: str) -> Json:
        """At once and past the queue, so that the answer is the service's own."""
        post = self._runtime.post
        contact = next((each for each in self._runtime.config.all(Contact) if fold(each.name) == fold(name)), None)
        if not (contact and self._bridge):
            raise unknown(Text("contact", "联系人"), name)
        title = tr("Xiaozhi bridge", "小智桥")
        try:
            await self._bridge.courier.push(contact, title, title + tr(": a test.", "：测试消息。"), random_id("test_"))
        except Fault as fault:
            return {"ok": False, "reason": fault}
        await self._amend_directory(lambda: post.deliveries.mend(post.directory.user(contact.user).id, PUSH))
        return {"ok": True, "reason": Text("The service has taken it.", "对方服务已接收。")}

    async def do_change_endpoint(self, name: str, new_name: str = "", user: str = "", url: str = "") -> None:
        await self._amend_directory(bool)
        await self._check_unregistered(user)
        keys = {known.section: known.id for known in self._runtime.post.people.values()}
        before, after = await self._edit(lambda editor: editor.change_endpoint(name, new_name, user, url))
        if before in keys and after in self._runtime.config.roster:
            directory = self._runtime.post.directory
            await self._amend_directory(directory.rename, keys[before], self._runtime.config.roster[after])

    async def do_remove_endpoint(self, name: str) -> None:
        """An agent that has named itself is forgotten the same way, or it would count as a peer for ever."""
        post = self._runtime.post
        is_endpoint = any(fold(endpoint.name) == fold(name) for endpoint in self._runtime.config.all(Endpoint))
        if await self._is_registered(name) and not is_endpoint:
            await post.run_as(unquoted(name), post.directory.remove)
        else:
            await self._edit(lambda editor: editor.remove_endpoint(name))
            await self._amend_directory(post.directory.follow_config, True)

    async def do_test_endpoint(self, name: str) -> Json:
        """Through the link's own socket, or its own next dial: never a second socket."""
        link, settings = self._link(name), self._runtime.config.bridge
        for _ in range(3):  # Again if the link itself closed the socket under us.
            if not link.socket or link.socket.closing:
                link.reconnect()
                await link.changed.until(lambda: link.is_tried, 3 * settings.connect_timeout)
            socket, began = link.socket, time.monotonic()
            ok = bool(socket and await socket.ping(min(10, settings.ping_timeout)))
            if ok or not (socket and socket.closed_by_us):
                break
        reason = link.state()[1] if ok or not socket else Text("No answer to ping.", "对方没有回应 ping。")
        return {"ok": ok, "milliseconds": round((time.monotonic() - began) * 1000, 1), "reason": reason}

    async def do_reconnect(self, name: str) -> None:
        self._link(name).reconnect()

    async def do_restart_upstream(self, name: str) -> None:
        if name not in self._runtime.upstreams:
            raise unknown(Text("running upstream", "运行中的服务"), name)
        self._runtime.upstreams[name].restart()

    async def do_remove_upstream(self, name: str) -> None:
        await self._edit(lambda editor: editor.remove("upstream", name))

    async def do_import(self, text: str, language: str = "") -> Json:
        return await self._edit(lambda editor: editor.import_json(text, language))

    async def do_switch(
        self, on: bool, group: str = "", upstream: str = "", tool: str = "", endpoint: str = ""
    ) -> Json:
        await self._runtime.settled()
        group, found = group.strip().lower(), self._runtime.now.toolbox.find(tool)
        if found:
            await self._switch_tools("tool", found.name, [found], on, endpoint)
        elif tool or upstream or Source("group", group) == CUSTOM:  # `tool` may name an upstream, too.
            source = Source("upstream", tool or upstream) if tool or upstream else CUSTOM
            if source != CUSTOM and " ".join(source) not in self._runtime.config.sections:
                raise unknown(Text("tool or upstream", "工具或服务"), source.name)
            tools = [tool for tool in self._runtime.now.toolbox.tools.values() if tool.source == source]
            await self._switch_tools(*source, tools or [Tool(source, "", "\0", {})], on, endpoint)  # It may be down.
        else:
            return await self._switch_group(group, on, endpoint)
        return {"warning": None}

    async def _switch_tools(self, kind: str, name: str, tools: List[Tool], on: bool, endpoint: str) -> None:
        def change(editor: Editor) -> None:
            section, group = editor.endpoint(endpoint), tools[0].source.name
            member = editor.config.sections.get(section, editor.config.bridge)
            if on and isinstance(tools[0], Builtin) and not member.allows(group):
                raise Fault(
                    f"Its group, {group}, is off. Switch that on.", f"它所在的工具组 {group} 已关闭，请先开启。"
                )
            globs = switched(editor.words(section, "tools", ("*",)), toolbox.spellings(kind, name, tools), tools, on)
            editor.ini.update(section, {"tools": ", ".join(globs)})
            member = editor.check().sections.get(section)
            if member and any(selects(member.tools, tool) for tool in tools) != on:
                raise mistake_decides(section, name)

        toolbox = self._runtime.now.toolbox
        await self._edit(change)

    async def _switch_group(self, group: str, on: bool, endpoint: str) -> Json:
        section = await self._edit(lambda editor: editor.switch_group(group, on, endpoint))
        now = self._runtime.now
        tools = [tool for tool in now.toolbox.tools.values() if tool.source == ("group", group)]

        def has_it(member: Member) -> bool:
            return any(is_offered(tool, member, OWNER) for tool in tools) if tools else member.allows(group)

        members = [member for member in now.config.all(Member) if section in ("bridge", member.section)]
        others = ", ".join(member.name for member in members if has_it(member) != on)
        outcome = Text(f"{group} is on.", f"已开启 {group}。") if on else Text(f"{group} is off.", f"已关闭 {group}。")
        exception = Text()
        if others:
            exception = Text(
                f" Not for {others}: there, a section's own enable, disable or tools line decides.",
                f"但对 {others} 不生效：那里由它自己的 enable、disable 或 tools 决定。",
            )
        warning = exception + GROUP_WARNINGS.get(group if on else "", Text())
        return {"outcome": outcome + warning, "warning": warning if warning.en else None}

    async def do_stop(self) -> None:
        if self._bridge:
            asyncio.get_running_loop().call_later(0.05, self._bridge.stopping.set)


class Control:
    """How the command line reaches the running bridge, panel or no panel: one JSON line each way, on loopback.

    The port and a one-time key are in data/run.json, which only the owner can read. It is believed only while
    the home is locked, and one left behind shows that the last run did not end cleanly.
    """

    def __init__(self, home: str) -> None:
        self._file = os.path.join(home, "data", "run.json")

    def was_left_behind(self) -> bool:
        return os.path.exists(self._file)

    async def serve(self, actions: Actions, settings: Settings) -> None:
        def write_record() -> None:
            make_folder(os.path.dirname(self._file))
            write_atomically(self._file, [json_bytes(record)])

        key = random_id(size=16)
        answer = functools.partial(self._answer, actions, key)
        with contextlib.closing(await asyncio.start_server(answer, sock=listen_on("127.0.0.1", 0))) as server:
            record = {"format": FORMAT, "pid": os.getpid(), "port": server.sockets[0].getsockname()[1], "key": key}
            backoff = Backoff("status and stop cannot reach this bridge until data/ can be written", longest=5)
            try:
                await backoff.insist(lambda: in_thread(write_record), settings)
                await asyncio.Event().wait()
            finally:
                with contextlib.suppress(OSError):
                    os.unlink(self._file)

    @staticmethod
    async def _answer(actions: Actions, key: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ways_to_fail = (Fault, OSError, ValueError, EOFError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*ways_to_fail):
            if same_secret((await within(5, reader.readexactly(len(key)))).decode(), key):
                request = from_json(await reader.readexactly(int(await reader.readline())))
                try:  # Hanging up cancels it.
                    reply = {
                        "result": await race(actions.perform(request["action"], request["arguments"]), reader.read(1))
                    }
                except Exception as error:
                    reply = {"error": as_fault(error)}
                if not reader.at_eof():
                    writer.write(encode_reply(reply, request["language"]))
                    await writer.drain()


# ======================================================================================================================
# Panel
# ======================================================================================================================
# The loop accepts connections, and gives each a thread for its one request. That thread reads the config of that
# moment, and reaches anything else only by handing a coroutine to the loop. The page holds no data of its own.

ROUTES = {
    "GET /api/status": "status",
    "GET /api/endpoints": "endpoints",
    "POST /api/endpoints": "add_endpoint",
    "PATCH /api/endpoints/*": "change_endpoint",
    "DELETE /api/endpoints/*": "remove_endpoint",
    "POST /api/endpoints/*/test": "test_endpoint",
    "POST /api/endpoints/*/reconnect": "reconnect",
    "GET /api/upstreams": "upstreams",
    "POST /api/upstreams/*/restart": "restart_upstream",
    "DELETE /api/upstreams/*": "remove_upstream",
    "GET /api/contacts": "contacts",
    "POST /api/contacts": "add_contact",
    "DELETE /api/contacts/*": "remove_contact",
    "POST /api/contacts/*/test": "test_contact",
    "POST /api/import": "import",
    "GET /api/tools": "tools",
    "GET /api/tools/*": "tool",
    "POST /api/switch": "switch",
    "POST /api/call": "call",
    "GET /api/mail": "mail",
    "POST /api/mail": "send",
    "GET /api/tasks": "tasks",
    "GET /api/log": "log",
    "GET /api/calls": "calls",
    "GET /metrics": "metrics",
}
MAX_BODY = 4 * MB
MAX_CONNECTIONS = 64
MAX_STRANGERS = 16  # Connections from one address that have not yet shown a token.
REQUEST_SECONDS = 10  # For a whole request to arrive, and for each write of the answer.


class Denied(Fault):
    def __init__(self, status: int, en: str, zh: str) -> None:
        super().__init__(en, zh)
        self.status = status


def ensure_panel_token(config: Config) -> Config:
    """On the first run, make a token and keep it in .env; on a read-only disk, for this run alone."""
    if config.panel.token or config.variables.get("PANEL_TOKEN") or config.panel.address() is None:
        return config
    token = random_id(size=16)
    try:
        text = read_config_file(config.home, ".env")
        if NOT_UTF8 in text:  # Writing it back would spoil it.
            raise OSError
        text += "\n" if text and not text.endswith("\n") else ""
        write_atomically(config.path(".env"), [f"{text}PANEL_TOKEN={token}\n".encode()])
    except OSError:
        os.environ["PANEL_TOKEN"] = token
    return load_config(config.home)


def panel_url(host: str, port: int) -> str:
    host = "127.0.0.1" if host in ("0.0.0.0", "::") else host
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


class Panel:
    """Listens on the loop, and gives each connection a thread. `http.server` is not imported until the first one."""

    def __init__(self, bridge: Bridge) -> None:
        self.bridge = bridge
        self.actions = Actions(bridge)
        self.loop = asyncio.get_running_loop()
        self.sessions: Set[Session] = set()  # Of the /mcp requests under way.
        self._connections: Dict[socket.socket, str] = {}  # The peer's address, until it has shown a token.

    async def run(self) -> None:
        """Listen wherever the config says."""
        bridge = self.bridge
        while True:
            address = bridge.config.panel.address()
            moved = bridge.changed.until(functools.partial(self._has_moved_from, address))
            listening = functools.partial(self._listen, address)
            await race(Backoff("panel", longest=10).insist(listening, bridge.config.bridge), moved)
            bridge.panel_url, bridge.panel_fault = "", None

    def _has_moved_from(self, address: object) -> bool:
        return address != self.bridge.config.panel.address()

    async def _listen(self, address: Optional[Tuple[str, int]]) -> None:
        bridge = self.bridge
        if address is None:
            await asyncio.Event().wait()
            return
        try:
            with listen_on(*address) as listener:
                bridge.panel_url, bridge.panel_fault = panel_url(address[0], listener.getsockname()[1]), None
                log.note("panel", f"listening at {bridge.panel_url}")
                bridge.changed.fire()
                await self._accept(listener)
        except OSError as error:
            bridge.panel_url, bridge.panel_fault = "", port_fault(address, error)
            bridge.changed.fire()
            raise bridge.panel_fault from None

    async def _accept(self, listener: socket.socket) -> None:
        try:
            while True:
                with contextlib.suppress(ConnectionError, RuntimeError):  # The latter: there is no thread to be had.
                    self._admit(*await self.loop.sock_accept(listener))
        finally:
            if not WINDOWS:  # Python 3.8 would go on watching this descriptor, whoever gets its number next.
                self.loop.remove_reader(listener)

    def _admit(self, sock: socket.socket, peer: Tuple[Any, ...]) -> None:
        strangers = list(self._connections.values()).count(peer[0])
        if len(self._connections) >= MAX_CONNECTIONS or strangers >= MAX_STRANGERS:
            with sock, contextlib.suppress(OSError):
                sock.send(b"HTTP/1.0 503 Too many connections\r\nRetry-After: 1\r\nContent-Length: 0\r\n\r\n")
                sock.recv(CHUNK)
            return
        interrupter = Interrupter()
        interrupter.hold(sock)
        self._connections[sock] = peer[0]

        def cut_if_slow() -> None:
            if self._connections.get(sock):
                interrupter.cut()

        timer = self.loop.call_later(REQUEST_SECONDS, cut_if_slow)

        def serve() -> None:
            try:
                with contextlib.suppress(OSError):
                    request_handler()(sock, peer, cast(Any, self))
                    discard_rest(sock)
            finally:
                interrupter.hold(None)
                sock.close()
                tell_loop(self.loop, timer.cancel)
                tell_loop(self.loop, self._connections.pop, sock)

        THREADS.start(serve)

    def trust(self, sock: socket.socket) -> None:
        """A request has arrived whole, with a token, and may now take its time."""
        self._connections[sock] = ""


def discard_rest(sock: socket.socket) -> None:
    """Closing on a body that we refused to read would reset our answer away."""
    sock.shutdown(socket.SHUT_WR)
    sock.settimeout(0.2)
    for _ in range(2 * MAX_BODY // CHUNK):
        if not sock.recv(CHUNK):
            return


def port_fault(address: Tuple[str, int], error: OSError) -> Fault:
    cause = os.strerror(error.errno) if error.errno and error.errno > 0 and not WINDOWS else error.strerror
    return Fault(
        f"The panel cannot listen on port {address[1]}: {cause}. Stop what uses it, or change [panel] listen.",
        f"面板无法监听端口 {address[1]}：{cause}。请停掉占用它的程序，或修改 [panel] listen。",
    )


@functools.lru_cache(maxsize=None)
def request_handler() -> "Type[http.server.BaseHTTPRequestHandler]":
    import http.server

    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = REQUEST_SECONDS
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            kind = McpExchange if self.path.partition("?")[0].rstrip("/") == "/mcp" else Exchange
            kind(self, cast(Panel, self.server)).answer()

        do_POST = do_PATCH = do_PUT = do_DELETE = do_OPTIONS = do_GET

        def version_string(self) -> str:
            return "xiaozhi-bridge"

        def log_message(self, format: str, *args: Any) -> None:
            """Request lines can hold the token."""

    return Handler


@functools.lru_cache(maxsize=None)
def content_security_policy() -> str:
    script, style = (
        base64.b64encode(hashlib.sha256(part.encode()).digest()).decode() for part in (PAGE_SCRIPT, PAGE_STYLE)
    )
    return (
        f"default-src 'none'; script-src 'sha256-{script}'; style-src 'sha256-{style}'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )


class Exchange:
    """One HTTP request, in its own thread: for the page or its API."""

    def __init__(self, http: "http.server.BaseHTTPRequestHandler", panel: Panel) -> None:
        self._http = http
        self._headers = http.headers
        self._panel = panel
        self._config = panel.bridge.config
        self._path, _, query = http.path.partition("?")
        self._query = dict(parse_qsl(query))
        scheme, _, bearer = self._headers.get("Authorization", "").partition(" ")
        in_address = self._query.pop("token", "")
        self._token = bearer.strip() if scheme.lower() == "bearer" else in_address
        self._language = self._headers.get("X-Language") or Text.language

    def answer(self) -> None:
        try:
            self._serve(self._check_caller())
        except (ConnectionError, socket.timeout):
            raise
        except Exception as error:
            fault = as_fault(error)
            status = 404 if fault.cause is Cause.MISSING else 400 if fault is error else 500
            self._send(getattr(fault, "status", status), encode_reply({"error": fault}, self._language))

    def _send(self, status: int, body: Optional[bytes], kind: str = "application/json") -> None:
        """With None for a body, only the head of a stream."""
        self._http.send_response(status)
        headers = {
            "Content-Type": "" if body == b"" else f"{kind}; charset=utf-8" if kind.startswith("text/") else kind,
            "Content-Length": "" if body is None else str(len(body)),
            "Content-Security-Policy": content_security_policy(),
            "X-Content-Type-Options": "nosniff",
            "Referrer-Policy": "no-referrer",
            "Cache-Control": "no-store",
            "Connection": "close",
            "WWW-Authenticate": "Bearer" if status == 401 else "",
            "Allow": "POST" if status == 405 else "",
        }
        for name, value in headers.items():
            if value:
                self._http.send_header(name, value)
        self._http.end_headers()
        self._http.wfile.write(body or b"")

    def _check_caller(self) -> bool:
        """Refuse strange networks, and pages of other sites. Gives whether the caller is on this machine."""
        settings, peer = self._config.panel, cast(Address, parse_address(self._http.client_address[0]))
        if not (peer.is_loopback or any(peer in ipaddress.ip_network(network) for network in settings.allow)):
            raise Denied(403, f"{peer} is not in [panel] allow.", f"{peer} 不在 [panel] allow 里。")
        host, names = self._headers.get("Host", "").lower(), [name.lower() for name in settings.hosts]
        name = re.sub(r"^\[|\]?(:\d+)?$", "", host)
        if not (name == "localhost" or name in names or parse_address(name)):  # Only a name can be rebound to us.
            raise Denied(403, "This host name is not in [panel] hosts.", "这个主机名不在 [panel] hosts 里。")
        origin = self._headers.get("Origin", "http://" + host).lower().partition("://")[2]
        if origin != host and re.sub(r":\d+$", "", origin) not in names:
            raise Denied(403, "Requests from other sites are refused.", "拒绝来自其他网站的请求。")
        return peer.is_loopback and not any(
            name in self._headers for name in ("X-Forwarded-For", "X-Real-IP", "Forwarded")
        )

    def _is_owner(self) -> bool:
        return same_secret(self._token, self._config.panel.token)

    def _read_body(self) -> bytes:
        length = self._headers.get("Content-Length", "0")
        if "Transfer-Encoding" in self._headers or not re.fullmatch("[0-9]{1,15}", length):
            raise Denied(411, "Send a Content-Length.", "请求需要 Content-Length。")
        if int(length) > MAX_BODY:
            raise Denied(413, f"A request may have {human_size(MAX_BODY)}.", f"请求最大 {human_size(MAX_BODY)}。")
        body = self._http.rfile.read(int(length))
        if len(body) < int(length):
            raise ConnectionError
        self._panel.trust(self._http.connection)
        return body

    def _has_hung_up(self) -> bool:
        return is_readable(self._http.connection) and not self._http.connection.recv(KB)

    def _perform(self, action: str, arguments: Json) -> Any:
        done = threading.Event()
        future = asyncio.run_coroutine_threadsafe(self._panel.actions.perform(action, arguments), self._panel.loop)
        future.add_done_callback(lambda _: done.set())
        try:
            while not done.wait(0.2):
                if self._has_hung_up():
                    raise ConnectionError
            if future.cancelled():  # The bridge is stopping.
                raise ConnectionError
            return future.result()
        finally:
            future.cancel()

    def _serve(self, is_loopback: bool) -> None:
        if self._path == "/" and self._http.command == "GET":
            # The page holds no data. Without the token it is a 401, which asks for it or sends the one it has kept.
            page = PAGE.replace("/*style*/", PAGE_STYLE).replace("/*script*/", PAGE_SCRIPT)
            self._send(200 if self._is_owner() else 401, page.encode(), "text/html")
        elif self._path.rstrip("/") == "/context" and self._http.command == "GET":
            self._serve_context()
        else:
            self._serve_api(is_loopback)

    def _serve_context(self) -> None:
        reader = self._panel.bridge.now.toolbox.tools["read_messages"]
        for endpoint in self._config.all(Endpoint):
            may_read = endpoint.enabled and is_offered(reader, endpoint, RELAY)
            if same_secret(self._token, endpoint.context_token) and may_read:
                self._send(200, encode_reply(self._perform("context", {"user": endpoint.user}), self._language))
                return
        raise Denied(401, "/context needs an endpoint's context_token.", "/context 需要某个接入点的 context_token。")

    def _serve_api(self, is_loopback: bool) -> None:
        steps = self._path.split("/")
        named = {"name": unquote(steps[3])} if len(steps) > 3 else {}
        route = f"{self._http.command} {'/'.join([*steps[:3], '*', *steps[4:]]) if named else self._path}"
        if not self._is_owner():
            if route == "GET /api/status" and is_loopback and not self._token:
                status = self._perform("status", {})
                self._send(200, json_bytes({key: status[key] for key in ("endpoints", "connected")}))
                return
            if not self._path.startswith("/.well-known/"):  # MCP clients look there, and take a 401 for a login.
                raise Denied(401, "The token is missing or wrong.", "缺少令牌，或令牌不正确。")
        if route not in ROUTES:
            raise Denied(404, "There is no such route.", "没有这个路径。")
        given = json_or(self._read_body() or b"{}")
        if not isinstance(given, dict):
            raise Denied(400, "The body must be a JSON object.", "请求体必须是 JSON 对象。")
        result = self._perform(ROUTES[route], {**self._query, **given, **named})
        if isinstance(result, str):
            self._send(200, result.encode(), "text/plain; version=0.0.4")
        else:
            self._send(200, encode_reply({} if result is None else result, self._language))


class McpExchange(Exchange):
    """A request to /mcp: Streamable HTTP. There are no sessions to keep, as every request's token says who calls."""

    def _serve(self, is_loopback: bool) -> None:
        agent = next((agent for agent in self._config.all(Agent) if same_secret(self._token, agent.token)), None)
        if agent is None:
            raise Denied(401, "/mcp needs the token of an [agent].", "/mcp 需要某个 [agent] 的 token。")
        if self._http.command != "POST":
            raise Denied(405, "Use POST.", "请使用 POST。")
        message = json_or(self._read_body())
        if as_dict(message).get("method") == WORK_METHOD:
            result = self._perform("work", {**as_dict(message.get("params")), "agent": agent.user})
            self._send(200, encode_reply({"jsonrpc": "2.0", "id": message.get("id"), "result": result}, self._language))
            return
        try:
            era = self._check_mcp(message)
        except RpcError as refused:
            status = 404 if refused.error["code"] == METHOD_NOT_FOUND else 400
            self._send(status, json_bytes({"jsonrpc": "2.0", "id": as_dict(message).get("id"), "error": refused.error}))
            return
        outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        written: concurrent.futures.Future[bool] = concurrent.futures.Future()
        talk = self._converse(agent, message, era, outbox.put, lambda: asyncio.wrap_future(written))
        conversation, is_written = asyncio.run_coroutine_threadsafe(talk, self._panel.loop), False
        try:
            is_written = self._relay(outbox, era)
        finally:
            written.set_result(is_written)
            conversation.cancel()

    def _check_mcp(self, message: Any) -> Era:
        """The era of a request, whose headers must agree with its body."""
        if not isinstance(message, dict):
            raise RpcError(PARSE_ERROR if message is None else INVALID_REQUEST, "Send one JSON-RPC object")
        params, version = as_dict(message.get("params")), self._headers.get("Mcp-Protocol-Version", "").strip()
        meta = as_dict(params.get("_meta"))
        claimed = meta.get(META + "protocolVersion")
        if claimed in (None, *LEGACY_VERSIONS) and version in ("", *LEGACY_VERSIONS):
            return LEGACY
        if claimed is not None and claimed != version:
            raise RpcError(HEADER_MISMATCH, "MCP-Protocol-Version differs from the body")
        if version == MODERN_VERSION and "id" not in message:
            return MODERN
        era = era_of(None, {**meta, META + "protocolVersion": version})
        if claimed is None:
            raise RpcError(INVALID_PARAMS, f"_meta lacks {META}protocolVersion")
        if message.get("method") == "initialize":
            raise RpcError(METHOD_NOT_FOUND, "Method not found: initialize")
        repeated = {"Mcp-Method": message.get("method"), "Mcp-Name": params.get("name")}
        for name, value in repeated.items():
            given = self._headers.get(name, "").strip()
            with contextlib.suppress(ValueError):
                given = WRAPPED_HEADER.sub(lambda match: base64.b64decode(match.group(1)).decode(), given)
            if value is not None and given != value:
                raise RpcError(HEADER_MISMATCH, f"{name} is missing or differs from the body")
        return era

    async def _converse(
        self,
        agent: Agent,
        message: Json,
        era: Era,
        send: Callable[[bytes], None],
        confirm: Callable[[], Awaitable[bool]],
    ) -> None:
        """Run one message through a session, and end with an empty message when nothing more will come."""
        session, others = (
            Session(self._panel.bridge, agent, AGENT, send, confirm, can_notify=False),
            self._panel.sessions,
        )
        if message.get("method") == CANCEL:
            wanted = as_dict(message.get("params")).get("requestId")
            owners = [other for other in others if other.member.section == agent.section and other.runs(wanted)]
            if len(owners) == 1:  # Two clients with one token can use the same id.
                owners[0].cancel(wanted)
        others.add(session)
        try:
            session.handle(message)
            await session.changed.until(session.is_idle)
            send(b"")
        finally:
            others.discard(session)
            if era.hanging_up_cancels:
                session.cancel(message.get("id"))
            session.close()

    def _relay(self, outbox: "queue.SimpleQueue[bytes]", era: Era) -> bool:
        """Answer with JSON or, if a notification comes first, with a stream of events. False if they have hung up."""
        streaming = False
        while True:
            try:
                data = outbox.get(timeout=0.05)
            except queue.Empty:
                if self._has_hung_up():
                    return False
                continue
            was_there = not self._has_hung_up()
            message = as_dict(json_or(data))
            is_last = "method" not in message
            if is_last and not streaming:
                is_unknown = era.repeats_in_headers and as_dict(message.get("error")).get("code") == METHOD_NOT_FOUND
                self._send(404 if is_unknown else 200 if data else 202, data)
                return was_there
            if not streaming:
                self._send(200, None, "text/event-stream")
                streaming = True
            if data:
                self._http.wfile.write(b"event: message\ndata: %b\n\n" % data)
            if is_last:
                return was_there


PAGE = """<!doctype html>
<html>
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
<title>xiaozhi-bridge</title>
<style>/*style*/</style>
</head>
<body>
<header></header>
<nav></nav>
<main></main>
<dialog></dialog>
<div id="toast" role="status"></div>
<script>/*script*/</script>
</body>
</html>
"""

PAGE_STYLE = """
:root {
  --page: #f4f5f7; --card: #fff; --line: #dcdfe5; --ink: #1b1f27; --soft: #5b6472;
  --accent: #2457d6; --on-accent: #fff; --good: #177a3f; --warn: #946200; --bad: #c22f2f;
}
:root.dark {
  --page: #12151a; --card: #1c2027; --line: #333a46; --ink: #e7eaf0; --soft: #9ba5b5;
  --accent: #7fa6ff; --on-accent: #10131a; --good: #55c987; --warn: #e3b341; --bad: #ff8585;
}
:root { color-scheme: light; accent-color: var(--accent); }
:root.dark { color-scheme: dark; }
* { box-sizing: border-box; }
body {
  max-width: 56rem; margin: 0 auto; padding: 0 1rem 5rem; background: var(--page); color: var(--ink);
  font: 15px/1.5 system-ui, "PingFang SC", "Microsoft YaHei", sans-serif; overflow-wrap: anywhere;
}
h1 { font-size: 1.2rem; margin: 0; }
h2, h3 { font-size: 1rem; margin: 0; }
p { margin: 0; white-space: pre-wrap; }
header, .row { display: flex; flex-wrap: wrap; align-items: center; gap: .5rem; }
header { padding: 1rem 0 .5rem; white-space: nowrap; }
.grow { flex: 1 1 0; min-width: 0; }
.soft { color: var(--soft); font-size: .875rem; }
.good { color: var(--good); }
.warn { color: var(--warn); }
.bad { color: var(--bad); }
nav { display: flex; margin-bottom: 1rem; border-bottom: 1px solid var(--line); }
nav a {
  flex: 1 1 auto; max-width: 7rem; padding: .6rem .25rem; color: var(--soft);
  text-align: center; text-decoration: none; white-space: nowrap;
}
nav a[aria-current] { color: var(--accent); font-weight: 600; box-shadow: 0 2px 0 var(--accent); }
main, .stack, .card, form, dialog[open] { display: grid; grid-template-columns: minmax(0, 1fr); gap: .75rem; }
.stack:empty { display: none; }
.card, dialog { padding: 1rem; border: 1px solid var(--line); border-radius: .7rem; background: var(--card); }
.card.problem { border-color: var(--bad); }
.item { padding-top: .6rem; border-top: 1px solid var(--line); }
.badge { font-size: .875rem; font-weight: 600; white-space: nowrap; }
.badge::before { content: "● "; }
label { display: grid; gap: .2rem; }
label.check { display: flex; align-items: center; gap: .4rem; min-height: 2rem; }
input, select, textarea, button {
  min-height: 2.4rem; padding: .35rem .7rem; border: 1px solid var(--line); border-radius: .45rem;
  background: var(--card); color: inherit; font: inherit;
}
input, select, textarea { width: 100%; font-size: 16px; }
input[type=checkbox] { flex: none; width: 1.15rem; min-height: 1.15rem; margin: 0; }
button { cursor: pointer; white-space: nowrap; }
button:hover { border-color: var(--accent); }
button[aria-busy] { opacity: .5; cursor: progress; }
button.primary { border-color: var(--accent); background: var(--accent); color: var(--on-accent); font-weight: 600; }
button.danger { border-color: var(--bad); background: var(--bad); }
textarea { resize: vertical; }
textarea[rows="1"] { resize: none; field-sizing: content; }
textarea[name=text] { font-family: ui-monospace, Consolas, monospace; }
:focus-visible { outline: 2px solid var(--accent); outline-offset: 1px; }
summary { cursor: pointer; }
pre {
  max-height: 24rem; margin: 0; padding: .6rem; overflow: auto; border-radius: .45rem; background: var(--page);
  font: 12.5px/1.5 ui-monospace, Consolas, monospace; white-space: pre-wrap;
}
pre:empty, p:empty { display: none; }
.item pre, details pre { margin-top: .4rem; }
.line { display: block; padding-left: 2ch; text-indent: -2ch; }
.groups { display: grid; grid-template-columns: repeat(auto-fill, minmax(5.9rem, 1fr)); }
progress { width: 100%; }
dialog { width: min(34rem, 100vw - 2rem); color: inherit; }
dialog::backdrop { background: #0008; }
#toast {
  position: fixed; inset: auto 1rem 1rem; width: fit-content; max-width: 40rem; margin: auto; padding: .6rem 1rem;
  border-radius: .5rem; background: var(--ink); color: var(--page); white-space: pre-wrap;
}
#toast:empty { padding: 0; }
@media (max-width: 30rem) {
  h1 { font-size: 1.05rem; }
  header button { padding-inline: .5rem; }
}
"""

PAGE_SCRIPT = r"""
"use strict";
// Everything is built with `h`, which only ever makes text nodes of strings: no data is parsed as HTML.
const $ = (selector) => document.querySelector(selector);
const saved = localStorage;
let language = saved.language || (navigator.language.startsWith("zh") ? "zh" : "en");
const SERVICES = /*services*/;
let status = null;
let refreshScreen = async () => {};
const t = (en, zh) => (language === "zh" ? zh : en);

function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  for (const child of children.flat(Infinity)) {
    // A form's controls hide its own methods of the same name.
    if (child instanceof Node || typeof child === "string") Element.prototype.append.call(element, child);
    else if (child) Object.assign(element, child);
  }
  return element;
}

// Redraw only when the data has changed, and keep the keyboard's place and what is unfolded.
function draw(element, data, build) {
  const key = JSON.stringify(data);
  if (element.drawn === key) return;
  const controls = () => [...element.querySelectorAll("button, input, summary, a")];
  const focused = controls().indexOf(document.activeElement);
  const unfolded = [...element.querySelectorAll("details")].map((details) => details.open);
  element.drawn = key;
  element.replaceChildren(...h("div", build(data)).childNodes);
  element.querySelectorAll("details").forEach((details, index) => (details.open = unfolded[index]));
  controls()[focused]?.focus({ preventScroll: true });
}

async function api(method, path, body) {
  const headers = { Authorization: "Bearer " + (saved.token || "-"), "X-Language": language };
  const response = await fetch("api/" + path, { method, headers, body: body && JSON.stringify(body) });
  const reply = await response.json();
  if (!response.ok) throw Object.assign(new Error(reply.error), { status: response.status });
  return reply;
}

function toast(text) {
  $("#toast").textContent = text;
  clearTimeout(toast.timer);
  toast.timer = setTimeout(() => ($("#toast").textContent = ""), 4000 + 40 * text.length);
}

// Run an action for a control, show what it says or why it failed, and refresh.
async function act(control, action, complain = toast) {
  if (control.ariaBusy) return;
  control.ariaBusy = "true";
  try {
    const said = await action();
    if (typeof said === "string") toast(said);
  } catch (error) {
    complain(error.message);
  }
  control.ariaBusy = null;
  await refresh();
}

const button = (label, action) => h("button", label, { type: "button", onclick: (e) => act(e.target, action) });
const field = (label, control) => h("label.grow", h("span.soft", label), control);
const input = (name, more) => h("input", { name, autocomplete: "off", autocapitalize: "off", spellcheck: false }, more);
const choice = (name, values) => h("select", { name }, values.map((value) => h("option", { value }, value)));
// In the bridge's zone, as the speakers say it. Swedish writes dates as ISO 8601 does.
function stamp(time) {
  try {
    return new Date(time * 1000).toLocaleString("sv", { timeZone: status.timezone.match(/^\w+\/.+/)[0] });
  } catch {
    return new Date((time + status.utc_offset) * 1000).toLocaleString("sv", { timeZone: "UTC" });
  }
}
const clock = (time) => stamp(time).slice(5, 16);
const count = (number, en, zh) => t(`${number} ${en}${number === 1 ? "" : "s"}`, zh.replace("#", number));
const named = (kind, item) => kind + "/" + encodeURIComponent(item.name);

function form(label, fields, submit) {
  const complaint = h("p.bad", { role: "alert" });
  const go = h("button.primary", label);
  const onsubmit = (event) => {
    event.preventDefault();
    complaint.textContent = "";
    const values = Object.fromEntries(new FormData(element));
    act(go, () => submit(values, element), (text) => (complaint.textContent = text));
  };
  const element = h("form", { onsubmit }, fields, complaint, h(".row", go));
  return element;
}

function dialog(title, label, fields, submit, after) {
  const finish = async (values) => {
    await submit(values);
    if (!after) $("dialog").close();
  };
  const leave = after ? t("Close", "关闭") : t("Cancel", "取消");
  $("dialog").replaceChildren(h("h2", title), form(label, fields, finish), after || "");
  $("dialog .primary").after(h("button", leave, { type: "button", onclick: () => $("dialog").close() }));
  $("dialog").ariaLabel = title;
  $("dialog").showModal();
}

function checkbox(label, checked, change) {
  const onchange = (event) => {
    const box = event.target, on = box.checked;
    box.checked = checked;  // It moves when the bridge says so.
    act(box, () => change(on));
  };
  return h("label.check", h("input", { type: "checkbox", checked, onchange }), label);
}

function badge(state) {
  const [tone, en, zh] = {
    ready: ["good", "Ready", "就绪"], connected: ["good", "Connected", "已连接"], sleeping: ["soft", "Asleep", "休眠"],
    connecting: ["warn", "Connecting", "连接中"], starting: ["warn", "Starting", "启动中"],
    retrying: ["warn", "Retrying", "重试中"], refused: ["bad", "Refused", "被拒绝"], failed: ["bad", "Failed", "失败"],
    pending: ["warn", "Pending", "等待中"], running: ["warn", "Running", "进行中"],
    completed: ["good", "Done", "已完成"],
    cancelled: ["soft", "Cancelled", "已取消"], unread: ["warn", "Unread", "未读"], read: ["soft", "Read", "已读"],
    reminder: ["soft", "Reminder", "待提醒"], queued: ["warn", "Being sent", "发送中"],
    delivered: ["good", "Delivered", "已送达"],
    recalled: ["soft", "Recalled", "已撤回"], ok: ["good", "OK", "成功"], off: ["soft", "Off", "已停用"],
  }[state] || ["bad", "Error", "出错"];
  return h("span.badge." + tone, t(en, zh));
}

function removeButton(kind, item) {
  const remove = () => api("DELETE", named(kind, item));
  const title = t(`Remove ${item.name}?`, `删除 ${item.name}？`);
  const warning = t("Its section is taken out of bridge.ini.", "它的配置会从 bridge.ini 中删除。");
  return button(t("Remove", "删除"), () => {
    dialog(title, t("Remove", "删除"), h("p.soft", warning), remove);
    $("dialog .primary").classList.add("danger");
    $("dialog [type=button]").focus();
  });
}

function endpointCard(link) {
  const path = named("endpoints", link);
  const test = async () => {
    const { ok, milliseconds, reason } = await api("POST", path + "/test");
    return ok ? t(`Answered in ${milliseconds} ms.`, `连通正常，${milliseconds} 毫秒。`) : reason;
  };
  const edit = () => dialog(link.name, t("Save", "保存"), [
    field(t("Name", "名称"), input("new_name", { value: link.name, required: true })),
    field(t("User name, for messages", "用户名（收发消息用）"), input("user", { value: link.user, required: true })),
    field(t("New URL (optional)", "新地址（可不填）"), input("url")),
  ], (values) => api("PATCH", path, values));
  const reconnect = () => api("POST", path + "/reconnect").then(() => t("Reconnecting.", "正在重连。"));
  const expiry = link.expires && stamp(link.expires).slice(0, 10), daysLeft = (link.expires * 1e3 - Date.now()) / 864e5;
  const facts = [t("User ", "用户 ") + link.user, count(link.calls, "call", "调用 # 次"),
    count(link.errors, "error", "出错 # 次")];
  return h("section.card",
    h(".row", h("h2.grow", link.name), badge(link.state)),
    h("p", link.reason),
    h(".soft", h("p", facts.join(" · ")), h("p", link.url), expiry && h(daysLeft < 30 ? "p.bad" : "p", daysLeft < 0
      ? t(`Token expired on ${expiry}`, `令牌已于 ${expiry} 过期`)
      : t(`Token expires on ${expiry}`, `令牌 ${expiry} 到期`))),
    h(".row", button(t("Test", "测试"), test), button(t("Reconnect", "重连"), reconnect),
      button(t("Edit", "编辑"), edit), removeButton("endpoints", link)));
}

function endpointsScreen() {
  const list = h(".stack");
  const add = form(t("Add", "添加"), [
    field(t("Endpoint URL", "接入点地址"),
      input("url", { required: true, placeholder: "wss://api.xiaozhi.me/mcp/?token=…" })),
    h(".row", field(t("Name (optional)", "名称（可不填）"), input("name")),
      field(t("User (optional)", "用户名（可不填）"), input("user"))),
  ], async (values, element) => {
    const timezone = Intl.DateTimeFormat().resolvedOptions().timeZone;
    await api("POST", "endpoints", { ...values, language, timezone, utc_minutes: -new Date().getTimezoneOffset() });
    element.reset();
  });
  const help = t("In the Xiaozhi console, open your agent's settings and copy its MCP endpoint.",
    "在小智后台打开智能体的配置，复制其中的“MCP 接入点”地址。");
  const steady = ({ retry_in, dials, since, ...link }) => link;
  return [[list, h("section.card", h("h2", t("Add an endpoint", "添加接入点")), h("p.soft", help), add)],
    () => draw(list, status.links.map(steady), (links) => links.map(endpointCard))];
}

function serversScreen() {
  const list = h(".stack"), outcome = h("pre", { role: "status" });
  const restart = (server) =>
    api("POST", named("upstreams", server) + "/restart").then(() => t("Restarting.", "正在重启。"));
  const card = (server) => h("section.card",
    h(".row", h("h2.grow", server.name), badge(server.state)),
    h("p.soft", `${server.where} · ${count(server.tools, "tool", "# 个工具")}`),
    server.error && h("p.bad", server.error),
    h("details", { hidden: !server.stderr.length }, h("summary.soft", t("Its last output", "最近的输出")),
      h("pre", server.stderr.join("\n"))),
    h(".row", button(t("Restart", "重启"), () => restart(server)), removeButton("upstreams", server)));
  const placeholder = '{"mcpServers": {"time": {"command": "uvx", "args": ["mcp-server-time"]}}}';
  const text = h("textarea", { name: "text", rows: 6, required: true, spellcheck: false, placeholder });
  const add = form(t("Add", "添加"), field(t("Paste its mcpServers JSON", "粘贴它的 mcpServers JSON"), text),
    async (values, element) => {
      const { taken, notes } = await api("POST", "import", { ...values, language });
      outcome.textContent = [...taken.map((section) => t("Added ", "已添加 ") + section), ...notes].join("\n");
      if (taken.length) element.reset();
    });
  return [[list, h("section.card", h("h2", t("Add an MCP server", "添加 MCP 服务")), add, outcome)],
    () => draw(list, status.upstreams, (servers) => servers.map(card))];
}

async function tryTool(name, user) {
  const { description, inputSchema: { properties, required = [] } } = await api("GET", named("tools", { name }));
  const output = h("pre", { role: "status", tabIndex: 0 });
  const kindOf = (schema) => [schema.type, (schema.anyOf || []).map((branch) => branch.type)].flat(2)
    .find((kind) => kind && kind !== "null");
  const fields = Object.entries(properties).map(([key, schema]) => {
    const kind = kindOf(schema), values = schema.enum || (kind === "boolean" && [true, false]);
    const control = values ? choice(key, ["", ...values.map(String)])
      : ["number", "integer"].includes(kind) ? input(key, { type: "number", step: "any" })
      : h("textarea", { name: key, rows: kind === "string" ? 1 : 3, spellcheck: false });
    control.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || kind !== "string") return;
      event.preventDefault();
      $("dialog .primary").click();
    };
    control.required = required.includes(key);
    control.placeholder = ["object", "array"].includes(kind) ? "JSON" : schema.default ?? "";
    return field([key + (control.required ? " *" : ""), schema.description].filter(Boolean).join(" · "), control);
  });
  const typed = ([key, value]) => {
    const kind = kindOf(properties[key]), listed = properties[key].enum?.find((item) => String(item) === value);
    if (listed !== undefined) return [key, listed];
    try {
      return [key, kind === "string" ? value : JSON.parse(value)];
    } catch (error) {
      if (kind) throw new Error(`${key}: ${error.message}`);
      return [key, value];
    }
  };
  dialog(name, t("Run", "运行"), [h("p.soft", description), fields], async (values) => {
    const given = Object.fromEntries(Object.entries(values).filter(([, value]) => value !== "").map(typed));
    const result = await api("POST", "call", { tool: name, arguments: given, as: user });
    Object.assign(output, { textContent: result.text, className: result.isError ? "bad" : "" });
  }, output);
}

function toolsScreen() {
  const who = choice("endpoint", status.links.map((link) => link.name));
  const query = input("query", { type: "search" });
  const top = h(".stack"), list = h("section.card");
  let found = null, basis = null;
  const user = () => status.links.find((link) => link.name === who.value)?.user || "";
  const change = async (what) => {
    basis = null;
    return (await api("POST", "switch", { ...what, endpoint: who.value })).warning;
  };
  const groupNames = { files: "文件", web: "网页", weather: "天气", system: "系统", dev: "开发", messages: "消息",
    shell: "执行命令", lan: "访问内网", custom: "自定义" };
  const groupName = (group) => t(group, groupNames[group] || group);
  const sourceName = ({ kind, group }) => (kind === "group" ? groupName(group) : group);
  const place = (tool) => (!tool.on ? t("off", "已关闭") : !tool.listed && t("found on demand", "按需查找"));
  const row = (tool) => h(".item.row",
    h(".grow", who.value && (!tool.builtin || found.groups[tool.group])
      ? checkbox(tool.name, tool.on, (on) => change({ tool: tool.name, on })) : h(tool.on ? "p" : "p.soft", tool.name),
      h("p.soft", [sourceName(tool), place(tool), tool.description].filter(Boolean).join(" · "))),
    tool.on && button(t("Try", "试用"), () => tryTool(tool.name, user())));
  const show = () => {
    const { bytes, budget, groups, tools } = found, words = query.value.toLowerCase().split(/\s+/);
    const listed = tools.filter((tool) => tool.listed).length, hidden = tools.filter((tool) => tool.on).length - listed;
    const servers = new Map();  // And the group of the [tool] sections.
    for (const { builtin, kind, group, on } of tools) {
      if (who.value && !builtin) servers.set(kind + group, { kind, group, on: on || !!servers.get(kind + group)?.on });
    }
    draw(top, [bytes, budget, groups, listed, hidden, [...servers]], () => [
      h("label", h("span.soft", t(`${listed} tools listed, ${hidden} found on demand · ${bytes} of ${budget} bytes`,
        `列出 ${listed} 个，${hidden} 个按需查找 · 已用 ${bytes} / ${budget} 字节`)),
        h("progress", { max: budget, value: bytes })),
      h(".groups",
        Object.entries(groups).map(([group, on]) => checkbox(groupName(group), on, (on) => change({ group, on }))),
        [...servers.values()].map((server) =>
          checkbox(sourceName(server), server.on, (on) => change({ [server.kind]: server.group, on }))))]);
    const text = (tool) => `${tool.name} ${tool.group} ${groupName(tool.group)} ${tool.description}`.toLowerCase();
    const matching = tools.filter((tool) => words.every((word) => text(tool).includes(word)));
    draw(list, [matching.slice(0, 150), matching.length, groups], ([shown, total]) => [
      h("h2", count(total, "tool", "# 个工具")), shown.map(row),
      total > shown.length && h("p.soft", t("Search to see the rest.", "搜索可查看其余工具。"))]);
  };
  const update = async () => {
    const now = JSON.stringify([who.value, status.tools_since]);
    if (now !== basis) found = await api("GET", "tools?brief=1&as=" + encodeURIComponent(user()));
    basis = now;
    show();
  };
  who.onchange = refresh;
  query.oninput = () => found && show();
  const pickers = h(".row", who.value && field(t("Endpoint", "接入点"), who), field(t("Search", "搜索"), query));
  return [[h("section.card", pickers, top), list], update];
}

function contactRow(contact) {
  const test = async () => (await api("POST", named("contacts", contact) + "/test")).reason;
  const follows = contact.follows.length && t("follows ", "同时接收 ") + contact.follows.join(", ");
  return h(".item.stack", h(".row", h("h3.grow", contact.name),
    button(t("Send a test", "发测试消息"), test), removeButton("contacts", contact)),
    h("p.soft", [contact.type, contact.where, follows].filter(Boolean).join(" · ")), h("p.bad", contact.error));
}

function addContact() {
  dialog(t("Add a contact", "添加联系人"), t("Add", "添加"), [
    field(t("Name, as you would say it", "名称（念得出的，如“爸爸”）"), input("name", { required: true })),
    field(t("Its push or robot URL", "推送地址或群机器人地址"), input("url", { required: true })),
    field(t("Service, if the URL does not show it", "服务类型（一般能从地址认出）"), choice("type", ["", ...SERVICES])),
    field(t("Secret or token (optional)", "加签密钥或令牌（可不填）"), input("secret", { type: "password" })),
    field(t("Also gets what arrives for (optional)", "同时接收谁的消息和提醒（可不填）"), input("follows")),
    field(t("Further fields (optional)", "其他字段（可不填）"),
      h("textarea", { name: "fields", rows: 2, placeholder: "chat_id = 12345", spellcheck: false })),
  ], (values) => api("POST", "contacts", values));
}

function mailScreen() {
  const who = choice("user", status.users), box = choice("box", [t("Inbox", "收件箱"), t("Sent", "发件箱")]);
  const contacts = h(".stack"), letters = h(".stack"), tasks = h(".stack");
  const others = status.users.filter((user) => user !== "admin");
  const recipient = choice("to", [...others, t("all", "所有人")]);
  const item = (entry) => h(".item",
    h(".row", h("span.soft.grow", `${entry.from} → ${entry.to} · ${clock(entry.due || entry.created_at)}`),
      badge(entry.status)),
    h("p", entry.message), h("p.soft", entry.repeat), entry.result && h("pre", entry.result));
  const items = (all) => (all.length ? all.map(item).reverse() : h("p.soft", t("Nothing yet.", "暂时没有。")));
  const send = form(t("Send", "发送"), [
    field(t("To", "收件人"), recipient),
    field(t("Message", "内容"), h("textarea", { name: "content", rows: 2, required: true })),
  ], async (values, element) => {
    const { to, queued, mailbox_full: full } = await api("POST", "mail", values);
    element.content.value = "";
    const missed = full.length ? t(" Mailbox full: ", "信箱已满：") + full.join(", ") : "";
    if (queued.length) return t(`Sending to ${to}.`, `正在发给 ${to}。`) + missed;
    return t(`Sent to ${to}.`, `已发给 ${to}。`) + missed;
  });
  const update = async () => {
    for (const user of status.users.filter((user) => ![...who.options].some(({ value }) => value === user))) {
      who.add(h("option", { value: user }, user));
      recipient.add(h("option", { value: user }, user), recipient.length - 1);
    }
    for (const option of [...who.options, ...[...recipient.options].slice(0, -1)]) {
      if (!status.users.includes(option.value)) option.remove();
    }
    draw(contacts, status.contacts, (all) => all.map(contactRow));
    const mail = await api("GET", `mail?user=${encodeURIComponent(who.value)}&outbox=${box.selectedIndex}`);
    draw(letters, [...mail.messages, ...mail.reminders.map((entry) => ({ ...entry, status: "reminder" }))], items);
    draw(tasks, await api("GET", "tasks"), items);
  };
  who.onchange = box.onchange = refresh;
  return [[
    h("section.card", h("h2", t("Mail", "消息")),
      h(".row", field(t("User", "用户"), who), field(t("Box", "信箱"), box)),
      h("p.soft", t("Reading here marks nothing as read.", "在这里查看不会标为已读。")), letters),
    h("section.card", h("h2", t("Send as admin", "以 admin 身份发消息")), send),
    h("section.card",
      h(".row", h("h2.grow", t("Contacts", "联系人")), button(t("New contact", "添加联系人"), addContact)),
      h("p.soft", t("A phone, a chat group or a loudspeaker, which is told at once.",
        "手机、群聊或播报音箱，能立刻收到消息和提醒。")),
      contacts),
    h("section.card", h("h2", t("Tasks", "任务")), tasks)], update];
}

function logScreen() {
  const calls = h("section.card"), lines = h("pre", { tabIndex: 0 });
  const took = ({ seconds }) => (seconds < 1 ? (seconds * 1e3).toFixed(1) + "\xa0ms" : seconds.toFixed(1) + "\xa0s");
  let after = 0;
  const row = (call) => h(".item.row", h("span.grow", call.tool, h("p.soft", `${call.user} · ${clock(call.time)}`)),
    h("span.soft", took(call)), badge(call.outcome));
  const update = async () => {
    const from = after, fresh = await api("GET", "log?after=" + from);
    const atEnd = lines.scrollHeight - lines.scrollTop - lines.clientHeight < 30;
    if (from === after) lines.append(...fresh.lines.map((line) => h("span.line", line)));
    after = fresh.count;
    while (lines.childNodes.length > 500) lines.firstChild.remove();
    if (atEnd) lines.scrollTop = lines.scrollHeight;
    draw(calls, await api("GET", "calls"), (recent) => [h("h2", t("Recent calls", "最近的调用")),
      recent.length ? recent.slice(-6).reverse().map(row) : h("p.soft", t("None yet.", "暂时没有。"))]);
  };
  return [[calls, h("section.card", h("h2", t("Log", "日志")), lines)], update];
}

function loginScreen() {
  const secret = field(t("Token", "令牌"), input("token", { type: "password", required: true }));
  const enter = form(t("Enter", "进入"), secret, async ({ token }) => {
    saved.token = token.trim().split("?token=").pop();  // The whole link will do.
    await api("GET", "status");
    await show();
  });
  const help = t("For a link with the token, run:", "运行下面的命令可以得到带令牌的链接：");
  return h("section.card", h("h2", t("Sign in", "登录")), h("p.soft", help),
    h("pre", "python3 xiaozhi_bridge.py panel"), enter);
}

const SCREENS = {
  endpoints: ["Endpoints", "接入点", endpointsScreen], servers: ["Servers", "服务", serversScreen],
  tools: ["Tools", "工具", toolsScreen], mail: ["Mail", "消息", mailScreen], log: ["Log", "日志", logScreen],
};
const summary = h("span.soft.grow"), problems = h(".stack");

async function refresh() {
  if (!status) return;
  let troubles;
  try {
    status = await api("GET", "status");
    const counts = `${status.connected}/${status.endpoints}`;
    summary.textContent = status.endpoints ? t(`${counts} online`, `已连接 ${counts}`) : "";
    troubles = status.problems;
    await refreshScreen();
  } catch (error) {
    if (error.status === 401) return show();
    troubles = [error.status ? error.message : t("The bridge does not answer.", "桥接没有回应。")];
  }
  draw(problems, troubles, (texts) => texts.map((text) => h("p.card.problem", { role: "alert" }, text)));
}

async function show() {
  const dark = saved.theme ? saved.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  const toggle = (label, ariaLabel, change) => h("button", label, { ariaLabel, onclick: () => (change(), show()) });
  Object.assign(document.documentElement, { className: dark ? "dark" : "", lang: language });
  draw($("header"), [language, dark], () => [h("h1", document.title = t("Xiaozhi bridge", "小智桥")), summary,
    toggle(t("中文", "EN"), t("中文", "English"), () => (saved.language = language = t("zh", "en"))),
    toggle("◐", t("Light or dark", "浅色或深色"), () => (saved.theme = dark ? "light" : "dark"))]);
  const name = Object.keys(SCREENS).find((key) => "#" + key === location.hash) || "endpoints";
  status = await api("GET", "status").catch((error) => (error.status === 401 ? null : status));
  draw($("nav"), [language, name, !status], () => status && Object.entries(SCREENS).map(([key, [en, zh]]) =>
    h("a", t(en, zh), { href: "#" + key, ariaCurrent: key === name ? "page" : null })));
  if (!status) return $("main").replaceChildren(loginScreen());
  const [parts, update] = SCREENS[name][2]();
  refreshScreen = update;
  $("main").replaceChildren(problems, ...parts);
  await refresh();
}

const given = new URLSearchParams(location.search).get("token");
if (given) {
  saved.token = given;
  history.replaceState(null, "", location.pathname + location.hash);
}
onhashchange = show;
setInterval(() => document.hidden || refresh(), 2000);
show();
""".replace("/*services*/", to_json(list(PUSH_SERVICES)))

# ======================================================================================================================
# Command line
# ======================================================================================================================
# A verb that looks at the bridge or changes it asks the running one to act, or else acts in a runtime of its own.

VERBS: Dict[str, Tuple[Callable[..., Optional[int]], str, Text]] = {}
OPTIONS = [*(option[2:] + "=" for option in OPTIONS_WITH_VALUES), "json", "online", "help", "version"]


def verb(name: str, usage: str, en: str, zh: str) -> Callable[[F], F]:
    """Make a function a command. It takes the home, then its words; its options are its keyword-only parameters."""

    def register(function: F) -> F:
        VERBS[name] = function, f"{name} {usage}".strip(), Text(en, zh)
        return function

    return register


def act(home: str, action: str, arguments: Json, wanted: Callable[[Server], bool] = lambda _: False) -> Any:
    """Have the running bridge perform an action. If none runs, do it here, with only the `wanted` upstreams."""
    if is_bridge_running(home):
        return ask_bridge(home, action, arguments)

    async def perform() -> Any:
        async with started_runtime(load_config(home), wanted) as runtime:
            return from_json(encode_reply(await Actions(runtime).perform(action, arguments), Text.language))

    return asyncio.run(perform())


@contextlib.asynccontextmanager
async def started_runtime(
    config: Config, wanted: Callable[[Server], bool], patience: float = 3600
) -> AsyncIterator[Runtime]:
    async with Runtime(config, wanted) as runtime:
        on_stop_signals(cast(Any, asyncio.current_task()).cancel)
        await runtime.changed.until(lambda: all(upstream.is_tried for upstream in runtime.upstreams.values()), patience)
        yield runtime


def warn(text: object) -> None:
    print(SECRETS.hide_broadly(str(text)), file=sys.stderr)


def warn_of_faults(home: str) -> None:
    """`tools` and `call` are how people try a new section."""
    with contextlib.suppress(Fault):
        for fault in load_config(home).faults:
            warn(fault)


def print_json(value: Any) -> None:
    print(json.dumps(value, ensure_ascii=False, indent=2))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    def width(cell: str) -> int:
        return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in cell)

    widths = [max(map(width, column)) for column in zip(*rows)]
    for row in rows:
        print("  ".join(cell + " " * (room - width(cell)) for cell, room in zip(row, widths)).rstrip())


def own_command() -> str:
    return "xiaozhi-bridge" if is_installed() else f"{'python' if WINDOWS else 'python3'} {os.path.basename(SCRIPT)}"


def is_installed() -> bool:
    return os.path.basename(os.path.dirname(SCRIPT)) in ("site-packages", "dist-packages")


@verb("run", "", "Run the bridge and its panel", "运行桥接和面板")
def run_bridge(home: str) -> None:
    control, lock = Control(home), contextlib.ExitStack()
    with lock:
        try:
            claimed = claim_home(home, patience=1)
            if claimed is None:
                raise Fault(
                    f"A bridge is already running on this home. See: {own_command()} status",
                    f"这个目录已经有桥接在运行。查看：{own_command()} status",
                )
            lock.callback(claimed.close)
            Child.mark = digest(os.path.realpath(home), 16) + ":"
            kill_marked(Child.mark)
            make_folder(os.path.join(home, "data"))
        except OSError as error:
            log.note("home", f"cannot be written to, so nothing can be saved: {error}")
        config = ensure_panel_token(load_config(home))
        for path in (config.path("bridge.ini"), config.path(".env"), config.data):
            with contextlib.suppress(OSError):
                if is_exposed(path):
                    os.chmod(path, stat.S_IMODE(os.stat(path).st_mode) & 0o700)
        log.open(os.path.join(config.data, "bridge.log"))
        lock.callback(log.close)
        asyncio.run(keep_running(config, control))


async def keep_running(config: Config, control: Control) -> None:
    log.note("", f"xiaozhi-bridge {__version__} starting, with {len(config.all(Endpoint))} endpoint(s)")
    async with Bridge(config, control.was_left_behind()) as bridge:
        on_stop_signals(bridge.stopping.set)
        panel = Panel(bridge)
        spawn(panel.run())
        spawn(control.serve(panel.actions, config.bridge))
        await bridge.changed.until(lambda: bridge.panel_url or bridge.panel_fault or not config.panel.address(), 1)
        THREADS.start(functools.partial(write_unbuffered, sys.stdout, "".join(greeting(config, bridge.panel_url))))
        await bridge.stopping.wait()
        log.note("", "stopping")


def greeting(config: Config, url: str) -> Iterator[str]:
    """A service's output ends up in a system log, so the token is printed only for someone who is there or is new."""
    is_new, command = not config.all(Endpoint), own_command()
    if url and config.panel.token and (sys.stdout.isatty() or is_new):
        yield tr("Panel: ", "面板：") + with_query(url, token=config.panel.token) + "\n"
    elif url:
        yield tr(f"For the panel's link, run: {command} panel\n", f"获取面板链接：{command} panel\n")
    if is_new:
        yield tr(
            f"There is no endpoint yet. Add one in the panel, or with: {command} add NAME URL\n",
            f"还没有接入点。请在面板里添加，或运行：{command} add 名称 地址\n",
        )


@verb("add", "NAME URL [USER]", "Add an endpoint", "添加接入点")
def add_endpoint(home: str, name: str, url: str, user: str = "") -> None:
    name = check_name(name)
    act(home, "add_endpoint", {"name": name, "url": url, "user": user, "language": Text.language})
    print(tr(f"Added the endpoint {name}.", f"已添加接入点 {name}。"))
    if not is_bridge_running(home):
        print(tr(f"Start the bridge with: {own_command()} run", f"启动桥接：{own_command()} run"))


@verb("list", "", "List the endpoints", "列出接入点")
def list_endpoints(home: str) -> int:
    config = load_config(home)
    rows = [tr("NAME USER URL EXPIRES", "名称 用户 地址 到期").split()]
    for endpoint in config.all(Endpoint):
        expires = token_times(endpoint.url)[1]
        day = local_time(expires, "%Y-%m-%d") if expires else "-"
        rows.append([endpoint.name, endpoint.user, url_for_display(endpoint.url), day])
    print_table(rows if config.all(Endpoint) else [[tr("There are no endpoints.", "还没有接入点。")]])
    warn_of_faults(home)
    return 1 if config.faults else 0


@verb(
    "remove", "NAME", "Remove an endpoint, or forget an agent that named itself", "删除接入点，或注销自行登记的智能体"
)
def remove_endpoint(home: str, name: str) -> None:
    act(home, "remove_endpoint", {"name": name})
    print(
        tr(
            f"Removed {name}. Its mail, notes and reminders are kept in data/post, and go to no new user.",
            f"已删除 {name}。它的消息、笔记和提醒保留在 data/post 里，不会交给新用户。",
        )
    )


@verb("user", "NAME NEW", "Rename an endpoint's user; the mail is kept", "修改接入点的用户名，消息会保留")
def rename_user(home: str, name: str, new: str) -> None:
    act(home, "change_endpoint", {"name": name, "user": check_user(new)})
    print(tr(f"The user of {name} is now {new}.", f"{name} 的用户名已改为 {new}。"))


@verb(
    "import",
    "FILE",
    "Take servers and endpoints from other programs' JSON (- for stdin)",
    "从其他程序的 JSON 导入服务和接入点（- 表示标准输入）",
)
def import_file(home: str, path: str) -> int:
    with sys.stdin.buffer if path == "-" else open(path, "rb") as file:
        text = read_text(os.path.basename(path), file)
    for fault in encoding_faults(os.path.basename(path), text):
        raise fault
    outcome = act(home, "import", {"text": text, "language": Text.language})
    print("\n".join([tr("Added ", "已添加 ") + section for section in outcome["taken"]] + outcome["notes"]))
    return 0 if outcome["taken"] or outcome["known"] else 1


@verb("enable", "GROUP [--endpoint NAME]", "Switch a tool group on, such as shell or lan", "开启工具组，如 shell、lan")
def enable_group(home: str, group: str, *, endpoint: str = "") -> None:
    print(act(home, "switch", {"on": True, "group": group, "endpoint": endpoint})["outcome"])


@verb("disable", "GROUP [--endpoint NAME]", "Switch a tool group off", "关闭工具组")
def disable_group(home: str, group: str, *, endpoint: str = "") -> None:
    print(act(home, "switch", {"on": False, "group": group, "endpoint": endpoint})["outcome"])


def not_running() -> Fault:
    return Fault(
        f"The bridge is not running. Start it with: {own_command()} run", f"桥接没有运行。启动：{own_command()} run"
    )


@verb("status", "[--json]", "Show the running bridge", "查看运行状态")
def show_status(home: str, *, json_: bool = False) -> int:
    status: Json = ask_bridge(home, "status", {}) if is_bridge_running(home) else {"running": False}
    if json_:
        print_json(status)
        return 0 if status["running"] else 1
    if not status["running"]:
        raise not_running()
    pid, share = status["pid"], f"{status['connected']}/{status['endpoints']}"
    print(
        Text(f"Running (pid {pid}), {share} connected.", f"运行中（pid {pid}），已连接 {share}。"),
        status["panel"] or "",
    )
    rows = [[tr("endpoint", "接入点"), link["name"], link["reason"]] for link in status["links"]]
    for server in status["upstreams"]:
        state, tools = UPSTREAM_STATES[server["state"]], server["tools"]
        summary = tr(f"{state}, {tools} tools. ", f"{state}，{tools} 个工具。")
        rows.append([tr("upstream", "服务"), server["name"], summary + (server["error"] or "")])
    for contact in status["contacts"]:
        earlier = contact["error"] if contact["error"] not in status["problems"] else ""
        rows.append([tr("contact", "联系人"), contact["name"], f"{contact['type']} {earlier or ''}"])
    print_table(rows)
    for fault in status["problems"]:
        print(fault)
    return 0


@verb("stop", "", "Stop the running bridge", "停止桥接")
def stop_bridge(home: str) -> None:
    if not is_bridge_running(home):
        raise not_running()
    ask_bridge(home, "stop", {})
    stopped = claim_home(home, patience=20)
    if stopped is None:
        raise Fault("The bridge has not stopped yet. See its log.", "桥接还没有停下，请查看日志。")
    stopped.close()
    print(tr("Stopped.", "已停止。"))


@verb("panel", "", "Print the panel's link, with its token", "显示带令牌的面板链接")
def show_panel(home: str) -> None:
    config = ensure_panel_token(load_config(home))
    address = config.panel.address()
    if address is None:
        raise Fault("The panel is off. Set [panel] listen.", "面板已关闭，请设置 [panel] listen。")
    url = ask_bridge(home, "status", {})["panel"] if is_bridge_running(home) else None
    if not config.panel.token:
        raise next((fault for fault in config.faults if fault.key == "token"), config.faults[0])
    print(with_query(url or panel_url(*address), token=config.panel.token))


@verb("tools", "[--json] [--as USER]", "List the tools as Xiaozhi sees them", "列出小智能看到的工具")
def list_tools(home: str, *, json_: bool = False, as_: str = "") -> None:
    warn_of_faults(home)
    found = act(home, "tools", {"as": as_, "schemas": json_}, lambda _: True)
    for name, error in found["unavailable"].items():
        warn(f"{name}: {error}")
    if json_:
        print_json(found)
        return
    listed, hidden = ([tool for tool in found["tools"] if tool["listed"] == wanted] for wanted in (True, False))
    titles = tr("Listed:", "直接列出："), tr("Behind find_tools:", "通过 find_tools 查找：")
    for title, tools in zip(titles, (listed, hidden)):
        if tools:
            print(title)
            print_table([["", tool["name"], tool["group"], one_line(tool["description"], 60)] for tool in tools])
    shown, behind, size = len(listed), len(hidden), f"{found['bytes']} / {found['budget'] or '∞'}"
    print(
        Text(
            f"{shown} listed, {behind} behind the search; {size} bytes.",
            f"列出 {shown} 个，{behind} 个按需查找；{size} 字节。",
        )
    )


@verb("call", "TOOL [JSON|name=value...] [--as USER] [--json]", "Try a tool without Xiaozhi", "不经过小智试用工具")
def try_tool(home: str, tool: str, *words: str, json_: bool = False, as_: str = "") -> int:
    def is_needed(server: Server) -> bool:
        is_its = tool not in BUILTINS and tool.startswith((upstream_prefix(server), RENAMED + upstream_prefix(server)))
        return is_its or tool in ("find_tools", "call_tool", "self_test")

    # A shell eats the quotes of JSON, on Windows above all, so name=value is taken too.
    is_json = len(words) == 1 and not re.match(r"[\w-]+=", words[0])
    if not is_json and not all("=" in word for word in words):
        raise Fault(
            "Give the arguments as one JSON object, or as name=value.", "参数请写成一个 JSON 对象，或 名称=值。"
        )
    arguments = parse_pasted_json(words[0]) if is_json else dict(word.split("=", 1) for word in words)
    warn_of_faults(home)
    result = act(home, "call", {"tool": tool, "arguments": arguments, "as": as_}, is_needed)
    if json_:
        print_json(result)
    else:
        harmless = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", result["text"])
        print(harmless, file=sys.stderr if result["isError"] else sys.stdout)
    return 1 if result["isError"] else 0


@verb(
    "mcp",
    "[--as NAME] [--tools GLOBS]",
    "Be a stdio MCP server for a coding agent",
    "作为 stdio MCP 服务供编程智能体使用",
)
def serve_agent(home: str, *, as_: Optional[str] = None, tools: str = "") -> None:
    config, user = load_config(home), "" if as_ is None else check_user(as_)
    for section, known in config.roster.items():
        if fold(known.name) == fold(user) and known.kind != "agent":
            raise name_taken(user, section)
    globs = [glob.lower() for glob in config.member(user, split_words(tools)).tools if glob not in BUILTINS]
    stems = [re.split(r"[*?\[]", re.sub(f"^(tool:)?({RENAMED})?", "", glob))[0] for glob in globs if glob[0] != "-"]

    def may_be_picked(server: Server) -> bool:
        names = map(str.lower, (server.name + "_", upstream_prefix(server), exact_word("upstream", server.name)))
        return any(name.startswith(stem) or stem.startswith(name) for name in names for stem in stems)

    async def serve() -> None:
        async with Runtime(config, may_be_picked, guest=user) as runtime:
            await StdioDoor(runtime, user, split_words(tools)).serve()

    log.open()
    with contextlib.closing(log):
        asyncio.run(serve())


WORK_TOKEN = "XIAOZHI_AGENT_TOKEN"


def mcp_url(url: str) -> str:
    parts = check_url(unquoted(url), "http", "https")
    return parts._replace(path=parts.path.rstrip("/") or "/mcp", query="").geturl()  # A query would be a token.


def anchored(command: str) -> Words:
    """The words of --worker, which mean the same from any folder."""
    words = split_command(command)
    if words and os.path.dirname(words[0]):
        words[0] = os.path.abspath(os.path.expanduser(words[0]))
    return tuple(words)


def worker_here(config: Config, name: str, command: str, folder: str) -> Agent:
    """What `work` runs. The options come before this home's own [agent] section, and that before the agent's name."""
    agent = next((agent for agent in config.all(Agent) if fold(agent.user) == fold(name)), Agent(cwd=os.getcwd()))
    default = [fold(name)] if fold(name) in CODING_CLIS else [cli for cli in CODING_CLIS if first_installed(cli)][:1]
    words = tuple(anchored(command) or agent.worker or default)
    if not words:
        raise Fault(
            "Say what runs the tasks: --worker codex, claude or a command.", "请用 --worker 指定 codex、claude 或命令。"
        )
    keys = {key: config.variables.get(key) for key in key_variables(words, config.child_env(agent.env))[0]}
    env = {**{key: value for key, value in keys.items() if value}, **agent.env}
    for key, value in env.items():
        SECRETS.add_setting(key, value)
    folder = os.path.abspath(os.path.expanduser(folder)) if folder else agent.cwd
    return dataclasses.replace(agent, worker=Command(words), cwd=folder, env=env)


@verb(
    "work",
    "URL [--worker COMMAND] [--cwd DIR]",
    "Run an agent's tasks here, for the bridge whose /mcp is URL",
    "在本机执行智能体的任务；URL 是桥接的 /mcp",
)
def work_for_bridge(home: str, url: str, *, worker: str = "", cwd: str = "") -> None:
    config, url = load_config(home), mcp_url(url)
    token = config.variables.get(WORK_TOKEN).strip()
    if not (token and is_plain_header("Authorization", token)):
        raise Fault(
            f"Set {WORK_TOKEN} to the agent's token, in the environment or in .env.",
            f"请在环境变量或 .env 里把 {WORK_TOKEN} 设为这个智能体的 token。",
        )
    SECRETS.add(token, is_secret=True)

    async def meet() -> Json:
        """A refusal now is the owner's slip, and they are there to read it. A bridge that is away may come."""
        try:
            return await remote.ask_once("hello")
        except Rejected as fault:
            advice = Text(
                f" Check the URL, which ends in /mcp, and {WORK_TOKEN}.",
                f" 请检查地址（以 /mcp 结尾）和 {WORK_TOKEN}。",
            )
            return {"refusal": Fault(fault.text + advice)}

    async def serve() -> None:
        hello = await Backoff("the bridge", longest=30).insist(meet, config.bridge)
        if "refusal" in hello:
            raise hello["refusal"]
        agent = worker_here(config, hello["agent"], worker, cwd)
        for fault in program_faults(agent.worker, config.path(agent.cwd), config.child_env(agent.env)):
            raise Fault(fault)
        for fault in await worker_faults(config, agent):
            warn(fault)
        takers = ", ".join(hello["accept_from"]) or "no one: set accept_from on the bridge"
        log.note(hello["agent"], f"runs {program_name(agent.worker)} in {config.path(agent.cwd)}, for {takers}")
        await remote.run(agent)

    async def until_stopped() -> None:
        prepare_loop()
        stopping = asyncio.Event()
        on_stop_signals(stopping.set)
        await race(serve(), stopping.wait())

    remote = RemoteWorker(config, url, token)
    with contextlib.ExitStack() as ending:
        with contextlib.suppress(Fault, OSError):  # The first on a token ends what a killed one left running.
            mark = digest(os.path.realpath(home) + token, 16)
            ending.callback(FileLock(os.path.join(config.data, f"work-{mark}.lock"), 0).close)
            Child.mark = mark + ":"
            kill_marked(Child.mark)
        log.open()
        ending.callback(log.close)
        ending.callback(kill_marked, Child.mark)
        asyncio.run(until_stopped())


def program_faults(command: Words, folder: str, env: Table) -> Iterator[Text]:
    import shutil

    if not os.path.isdir(folder):
        yield Text(f"The folder {folder} does not exist.", f"文件夹 {folder} 不存在。")
    elif not shutil.which(find_program(command[0], folder, env), path=env.get("PATH")):
        name = command[0]
        yield Text(
            f"{name} cannot be run. Install it, or give its full path.", f"无法运行 {name}。请先安装，或写完整路径。"
        )


async def worker_faults(config: Config, agent: Agent) -> List[Text]:
    """What would keep a coding program from working, in the folder and with the variables that it will really have."""
    name, env, faults = program_name(agent.worker), config.child_env(agent.env), []
    if name not in CODING_CLIS:
        return []

    def run(*words: str) -> Awaitable[Finished]:
        return run_program((agent.worker[0], *words), config.path(agent.cwd), env, 20)

    cli, (keys, may_log_in) = CODING_CLIS[name], key_variables(agent.worker, env)
    if not (coding_cli(agent.worker) or has_flag(agent.worker, cli.writing_flags)):
        old = shlex.join([name, *agent.worker[1:]])
        faults.append(
            Text(
                f"`{old}` is the old recipe, which cannot write a file and yet reports success. Write: worker = {name}",
                f"`{old}` 是旧写法，它改不了文件却会报告成功。请改成：worker = {name}",
            )
        )
    is_signed_in = (
        not keys or any(map(env.get, keys)) or (may_log_in and not (await run(*cli.login_status.split())).failed)
    )
    if not is_signed_in:
        key = next(filter(config.variables.get, keys), keys[0])
        is_misnamed = (
            key == "CODEX_API_KEY" and not config.variables.get(key) and config.variables.get("OPENAI_API_KEY")
        )
        line = f"env.{key} = ${{{'OPENAI_API_KEY' if is_misnamed else key}}}"
        login = Text(f", or run: {name} {cli.login}", f"，或运行：{name} {cli.login}") if may_log_in else Text()
        faults.append(
            Text(f"It has no login or key. Add the line `{line}`", f"它没有登录，也没有密钥。请加上 `{line}`") + login
        )
    if name == "codex" and not has_flag(agent.worker, CODEX_SANDBOX):
        for reason in re.findall(r"^bwrap: .*", (await run("sandbox", "--", "true")).errors, re.M):
            faults.append(Text(f"Its sandbox does not work here: {reason}", f"它的沙箱在这台机器上不可用：{reason}"))
    return faults


SWITCHED_OFF = Text("It is switched off (enabled = no).", "已停用（enabled = no）。")


class Doctor:
    """Looks for what is wrong. It prints no token, no path of a URL and no home folder, so its output can be shared."""

    PATIENCE = 30  # Seconds for the upstreams to start.

    def __init__(self, home: str, online: bool) -> None:
        self._home = home
        self._online = online
        self.faults = 0

    def _say(self, subject: str, fault: object = None, fine: object = "", warning: object = "") -> None:
        self.faults += bool(fault)
        mark = tr("FAULT", "故障") if fault else tr("note ", "提示") if warning else tr("ok   ", "正常")
        detail, own = str(fault or warning or fine).replace(self._home, "<home>"), os.path.expanduser("~")
        detail = diagnostic(detail.replace(own, "~") if len(own) > 1 else detail, 700)
        print(mark, f"{subject}: {detail}" if detail else subject, flush=True)

    def examine(self) -> None:
        self._check_python()
        try:
            config = load_config(self._home)
        except (Fault, OSError) as error:
            self._say(tr("config", "配置"), as_fault(error))
            return
        self._check_files(config)
        self._check_programs(config)
        self._check_names(config)
        self._check_clock(config)
        self._check_network(config)
        ask = functools.partial(ask_bridge, self._home)
        lock = claim_home(self._home, 0.1)
        if lock is None:  # The running bridge is asked about its links, which must not be dialled a second time.
            self._check_links(config, ask)
            self._check_tools(ask)
            return
        with contextlib.closing(lock):  # Meanwhile no bridge can start and dial them too.
            self._check_port(config)
            asyncio.run(self._dial_endpoints(config))
        asyncio.run(self._check_tools_alone(config))

    def _check_python(self) -> None:
        self._say(f"xiaozhi-bridge {__version__}", fine=f"Python {sys.version.split()[0]}, {sys.platform}")
        for module in ("http.server", "html.parser", "encodings.gb18030", "encodings.idna", "zlib"):
            try:
                __import__(module)
            except ImportError as error:
                self._say(module, as_fault(error))

    def _check_files(self, config: Config) -> None:
        for fault in config.faults:
            self._say(tr("config", "配置"), fault)
        if not config.faults:
            self._say(
                tr("config", "配置"),
                warning=""
                if config.all(Endpoint)
                else Text("There is no endpoint yet. Add one with: add NAME URL", "还没有接入点。添加：add 名称 地址"),
            )
        for name, mode in (("bridge.ini", 600), (".env", 600), ("data", 700)):
            if is_exposed(config.path(name)):
                self._say(
                    name,
                    Text(
                        f"Other users can read it. Run: chmod {mode} {name}",
                        f"其他用户也能读取。请运行：chmod {mode} {name}",
                    ),
                )
            if os.path.exists(config.path(name + ".txt")):  # Notepad's doing.
                self._say(
                    name + ".txt",
                    warning=Text(
                        f"This file is not read. Rename it to {name}.", f"这个文件不会被读取，请改名为 {name}。"
                    ),
                )
        address = config.panel.address()
        if address and address[0] not in ("127.0.0.1", "::1", "localhost") and not config.panel.allow:
            self._say(
                "[panel]",
                warning=Text(
                    "Other devices are refused until [panel] allow names their network.",
                    "没有写 allow，其他设备打不开面板。",
                ),
            )
        try:
            check_writable(config.data)
            for name in fnmatch.filter(os.listdir(config.data), "*.format-1-*"):
                advice = Text("It is from before the upgrade, and can be deleted.", "这是升级前的旧文件，可以删除。")
                self._say("data/" + name, warning=advice)
            is_short = reserves_left(config.data) < 2
            self._say("data", warning=is_short and Text("The disk is nearly full.", "磁盘快满了。"))
        except OSError as error:
            self._say(
                "data",
                Text(
                    f"{error.strerror}. Free some space, or check its owner.",
                    f"{error.strerror}。请清理空间或检查属主。",
                ),
            )

    def _check_programs(self, config: Config) -> None:
        """Those that run only now and then. An upstream's is tried by starting it."""
        sections: List[Any] = [*config.all(Member), *(tool for tool in config.all(Declared) if tool.enabled)]
        for section, key in itertools.product(sections, ("command", "worker", "on_message")):
            words, subject = getattr(section, key, None), f"[{section.section}] {key}"
            folder = config.home if key == "on_message" else config.path(getattr(section, "cwd", "."))
            faults = list(program_faults(words, folder, config.child_env(section.env))) if words else []
            if words and key == "worker":
                faults = faults or asyncio.run(worker_faults(config, section))
                if not faults:
                    self._say(subject, fine=program_name(words))
            for fault in faults:
                self._say(subject if os.path.isdir(folder) else f"[{section.section}] cwd", fault)

    def _check_names(self, config: Config) -> None:
        users = [member.user for member in config.all(Member)]
        for contact in config.all(Contact):
            unknown = ", ".join(n for n in contact.follows if not any(u.is_called(n) for u in config.roster.values()))
            words = Text(f"It follows {unknown}, who has no section.", f"follows 里的 {unknown} 不是已配置的用户。")
            self._say(tr("contact ", "联系人 ") + contact.name, fine=contact.type, warning=unknown and words)
        for agent in config.all(Agent):
            strangers = [name for name in agent.accept_from if fold(name) not in map(fold, [*users, ADMIN, "*"])]
            if strangers or (agent.worker and not agent.accept_from):
                self._say(
                    f"[{agent.section}] accept_from",
                    warning=Text(
                        f"Only the users that it names wake the worker. There are: {', '.join(users)}",
                        f"只有这里写到的用户能唤醒它。现有：{', '.join(users)}",
                    ),
                )

    def _check_clock(self, config: Config) -> None:
        issued = [token_times(endpoint.url)[0] or 0 for endpoint in config.all(Endpoint)]
        behind = time.time() + 86400 < max([CLOCK_FLOOR, *issued])
        now = spoken_time(time.time())
        self._say(
            tr("clock", "时钟"),
            behind and Text(f"It says {now}, which is behind. Set it (NTP).", f"现在显示 {now}，慢了。请校准（NTP）。"),
            now,
        )

    def _check_network(self, config: Config) -> None:
        network = Network(config)
        urls = [
            urlsplit(url)
            for url in (*(e.url for e in config.all(Endpoint)), *(s.url for s in config.all(Server)))
            if url
        ]
        try:
            folder = ssl.get_default_verify_paths().capath
            has_roots = network.tls().cert_store_stats()["x509"] or (folder and os.listdir(folder))
            self._say(
                tr("TLS roots", "TLS 根证书"),
                not has_roots
                and Text(
                    "There are none. Install ca-certificates (OpenWrt: ca-bundle).",
                    "没有根证书。请安装 ca-certificates（OpenWrt 为 ca-bundle）。",
                ),
            )
        except Fault as fault:
            self._say(tr("TLS roots", "TLS 根证书"), fault)
        try:
            proxies = {url_origin(proxy)[1:] for proxy in map(network.proxy_for, urls) if proxy}
            for host, port in proxies:
                network.dial(host, port, 5, False).close()
            self._say(tr("proxy", "代理"), fine=tr("reachable", "可以连接") if proxies else tr("none in use", "未使用"))
        except Fault as fault:
            self._say(tr("proxy", "代理"), Text(f"{fault} Check HTTPS_PROXY.", f"{fault}请检查 HTTPS_PROXY。"))

    def _check_port(self, config: Config) -> None:
        address, fault = config.panel.address(), None
        if address:
            try:
                listen_on(*address).close()
            except OSError as error:
                fault = port_fault(address, error)
        self._say(tr("panel port", "面板端口"), fault)

    async def _dial_endpoints(self, config: Config) -> None:
        async def dial(endpoint: Endpoint) -> Optional[Fault]:
            if not endpoint.enabled:
                return None
            try:
                socket = await WebSocket.connect(endpoint.url, network, config.bridge.connect_timeout)
            except Fault as fault:
                return explain_refusal(fault, endpoint.url)
            asyncio.get_running_loop().call_later(0.5, socket.close)  # The relay refuses a token only after its 101.
            closed = await socket.serve(lambda _: None)
            return None if socket.closed_by_us else explain_refusal(explain_close(closed), endpoint.url)

        network = Network(config)
        for endpoint, fault in zip(config.all(Endpoint), await asyncio.gather(*map(dial, config.all(Endpoint)))):
            self._report_endpoint(endpoint, fault)

    def _check_links(self, config: Config, ask: Callable[[str, Json], Any]) -> None:
        status = ask("status", {})
        self._say(tr("panel port", "面板端口"), status["panel_fault"])
        remote = ask("workers", {})["remote"]
        for agent in config.all(Agent):
            if agent.token and agent.accept_from and not agent.worker:
                away = Text("None is connected. On its machine, run: work URL", "不在线。请在那台机器上运行：work 地址")
                self._say(f"[{agent.section}] worker", fine="work", warning=agent.user not in remote and away)
        running = {link["name"] for link in status["links"] if link["state"] != "off"}
        for endpoint in config.all(Endpoint):
            tested = ask("test_endpoint", {"name": endpoint.name}) if endpoint.name in running else {"ok": True}
            self._report_endpoint(endpoint, not tested["ok"] and tested["reason"])

    def _report_endpoint(self, endpoint: Endpoint, fault: object) -> None:
        expires, warning = token_times(endpoint.url)[1], "" if endpoint.enabled else SWITCHED_OFF
        if endpoint.enabled and expires and expires < time.time() + 30 * 86400:
            warning = Text(
                f"Its token's expiry date is {local_time(expires, '%Y-%m-%d')}. Copy a new URL.",
                f"令牌的到期日是 {local_time(expires, '%Y-%m-%d')}，请重新复制地址。",
            )
        self._say(tr("endpoint ", "接入点 ") + endpoint.name, fault, warning=warning)

    async def _check_tools_alone(self, config: Config) -> None:
        def ask(action: str, arguments: Json) -> Any:
            work = asyncio.run_coroutine_threadsafe(Actions(runtime).perform(action, arguments), loop)
            return from_json(encode_reply(work.result(), Text.language))

        loop = asyncio.get_running_loop()
        async with started_runtime(config, lambda _: True, self.PATIENCE) as runtime:
            await in_thread(self._check_tools, ask)

    def _check_tools(self, ask: Callable[[str, Json], Any]) -> None:
        status = ask("status", {})
        for server in status["upstreams"]:
            state, subject = server["state"], tr("upstream ", "服务 ") + server["name"]
            warning = {
                "starting": Text("It is still starting. Ask again later.", "还在启动，请稍后再查。"),
                "off": SWITCHED_OFF,
            }.get(state, "")
            self._say(
                subject,
                state == "failed" and server["error"],
                Text(f"{server['tools']} tools", f"{server['tools']} 个工具"),
                warning,
            )
        for user in [link["user"] for link in status["links"] if link["enabled"]] or [ADMIN]:
            found = ask("tools", {"as": user, "brief": True})
            hidden = sum(tool["on"] and not tool["listed"] for tool in found["tools"])
            used = Text(
                f"{found['bytes']} / {found['budget']} bytes, {hidden} behind the search",
                f"{found['bytes']} / {found['budget']} 字节，{hidden} 个按需查找",
            )
            self._say(tr("tools of ", "工具列表 ") + user, fine=used)
        try:
            found = ask("check_store", {})
            self._say(tr("mail", "消息"), found["fault"])
            for trouble in found["deliveries"]:
                words = trouble["words"]
                self._say(tr("delivery", "推送"), not trouble["is_mended"] and words, warning=words)
            for name in found["damaged"]:
                self._say(
                    f"data/post/damaged/{name}",
                    warning=Text("It is damaged, and was set aside.", "文件已损坏，已另存。"),
                )
        except (Fault, OSError) as error:
            self._say(tr("mail", "消息"), as_fault(error))
        if self._online:
            self._try_services(ask)

    def _try_services(self, ask: Callable[[str, Json], Any]) -> None:
        trials = {"search_web": {"query": "北京 天气"}, "get_weather": {"city": "北京"}}
        for tool, arguments in trials.items():
            try:
                result = ask("call", {"tool": tool, "arguments": arguments})
                self._say(tool, result["isError"] and result["text"])
            except Fault as fault:
                self._say(tool, warning=str(fault))


@verb(
    "doctor",
    "[--online]",
    "Find what is wrong; --online also tries search and weather",
    "诊断问题；--online 还会试用搜索和天气",
)
def run_doctor(home: str, *, online: bool = False) -> int:
    doctor = Doctor(home, online)
    doctor.examine()
    if doctor.faults:
        print(tr(f"Faults found: {doctor.faults}.", f"发现 {doctor.faults} 个故障。"))
        return 1
    print(tr("No fault found.", "没有发现故障。"))
    return 0


class Unit(NamedTuple):
    name: str
    title: str
    words: Words  # What it runs.
    printer: str  # The command that prints it.
    before: str  # What to do first.


def systemd_unit(unit: Unit) -> str:
    import getpass

    def quoted(word: str) -> str:
        word = word.replace("%", "%%").replace("$", "$$")
        return to_json(word) if re.search(r"""[\s"'\\;]""", word) else word

    return f"""\
# {unit.before}
#   {unit.printer} | sudo tee /etc/systemd/system/{unit.name}.service
#   sudo systemctl enable --now {unit.name}
[Unit]
Description={unit.title}
Wants=network-online.target
After=network-online.target
StartLimitIntervalSec=0

[Service]
User={os.environ.get("SUDO_USER") or getpass.getuser()}
Environment={to_json("PATH=" + os.environ.get("PATH", os.defpath).replace("%", "%%"))}
ExecStart={" ".join(map(quoted, unit.words))}
Restart=always
RestartSec=3
KillMode=mixed

[Install]
WantedBy=multi-user.target"""


def procd_script(unit: Unit) -> str:
    return f"""\
#!/bin/sh /etc/rc.common
# {unit.before}
#   {unit.printer} > /etc/init.d/{unit.name} && chmod +x /etc/init.d/{unit.name}
#   /etc/init.d/{unit.name} enable && /etc/init.d/{unit.name} start
USE_PROCD=1
START=99

start_service() {{
    procd_open_instance
    procd_set_param command {shlex.join(unit.words)}
    procd_set_param env HOME={shlex.quote(os.path.expanduser("~"))}
    procd_set_param respawn 3600 5 0
    procd_set_param term_timeout 10
    procd_set_param stdout 1
    procd_set_param stderr 1
    procd_close_instance
}}"""


def launchd_plist(unit: Unit) -> str:
    import html

    comment = re.sub("-(?=-)", "-''", unit.printer)  # An XML comment cannot hold two hyphens in a row.
    return f"""\
<?xml version="1.0" encoding="UTF-8"?>
<!-- {unit.before}
  {comment} > ~/Library/LaunchAgents/{unit.name}.plist
  launchctl load -w ~/Library/LaunchAgents/{unit.name}.plist -->
<plist version="1.0">
<dict>
  <key>Label</key><string>{unit.name}</string>
  <key>ProgramArguments</key>
  <array>{"".join(f"<string>{html.escape(word)}</string>" for word in unit.words)}</array>
  <key>EnvironmentVariables</key>
  <dict><key>PATH</key><string>{html.escape(os.environ.get("PATH", os.defpath))}</string></dict>
  <key>RunAtLoad</key><true/>
  <key>KeepAlive</key><true/>
</dict>
</plist>"""


def windows_task(unit: Unit) -> str:
    advice = tr(
        "Paste into PowerShell. The task starts at log-on, and again within a minute whenever it has stopped.",
        "把下面的内容粘贴到 PowerShell。任务会在登录时启动，停止后一分钟内会再次启动。",
    )
    program = re.sub(r"(?i)python\.exe$", "pythonw.exe", unit.words[0])  # No console window.
    program, arguments = (text.replace("'", "''") for text in (program, subprocess.list2cmdline(unit.words[1:])))
    return f"""\
# {advice}
# {unit.before}
$action = New-ScheduledTaskAction -Execute '{program}' -Argument '{arguments}'
$logon = New-ScheduledTaskTrigger -AtLogOn -User $env:USERNAME
$again = New-ScheduledTaskTrigger -Once -At (Get-Date) -RepetitionInterval (New-TimeSpan -Minutes 1)
$settings = New-ScheduledTaskSettingsSet -ExecutionTimeLimit (New-TimeSpan) -MultipleInstances IgnoreNew `
    -AllowStartIfOnBatteries -DontStopIfGoingOnBatteries
Register-ScheduledTask -TaskName {unit.name} -Action $action -Trigger $logon,$again -Settings $settings -Force
Start-ScheduledTask -TaskName {unit.name}"""


@verb(
    "service",
    "[systemd|procd|launchd|windows] [work URL ...]",
    "Print what starts the bridge, or `work`, at boot on this host",
    "输出本机的开机自启配置",
)
def print_service(home: str, *words: str, worker: str = "", cwd: str = "") -> None:
    makers = {"systemd": systemd_unit, "procd": procd_script, "launchd": launchd_plist, "windows": windows_task}
    linux = "procd" if os.path.exists("/sbin/procd") else "systemd"
    urls = [mcp_url(word) for word in words if "://" in word]
    kind = " ".join(word.lower() for word in words if "://" not in word and word != "work")
    if len(urls) != bool(urls or worker or cwd or "work" in words):
        raise Fault("For a worker, give one URL: service work URL", "执行端需要一个地址：service work 地址")
    kind = kind or {"win32": "windows", "darwin": "launchd"}.get(sys.platform, linux)
    if kind not in makers:
        raise Fault(f"The kinds are: {', '.join(makers)}.", f"可选类型：{'、'.join(makers)}。")
    start, printer = (sys.executable, SCRIPT, "--home", home), f"{own_command()} service"
    before = tr("To install, stop a running bridge, and then run:", "安装方法：先停掉正在运行的桥接，再执行：")
    unit = Unit("xiaozhi-bridge", "Xiaozhi MCP bridge", (*start, "run"), printer, before)
    if urls:
        config = load_config(home)
        folders = {config.path(agent.cwd) for agent in config.all(Agent) if agent.cwd != "." and not cwd}
        if len(folders) > 1:  # Only the bridge knows whose token it is.
            raise Fault("Say which folder it works in: --cwd DIR", "请用 --cwd 指定工作文件夹。")
        folder = folders.pop() if folders else os.path.abspath(os.path.expanduser(cwd))
        work = ("work", *urls, "--cwd", folder, *(("--worker", shlex.join(anchored(worker))) if worker else ()))
        before = tr(
            f"To install, put {WORK_TOKEN}=... into the home's .env, and then run:",
            f"安装方法：先在主目录的 .env 里写 {WORK_TOKEN}=…，再执行：",
        )
        printer = f"{printer} {one_line(shlex.join(work), 4 * KB)}"
        unit = Unit("xiaozhi-work", "Xiaozhi worker", (*start, *work), printer, before)
    print(makers[kind](unit))


def print_help() -> None:
    print(tr("Usage: ", "用法：") + f"{own_command()} [--home DIR] " + tr("COMMAND", "命令") + "\n")
    print_table([["", usage, str(summary)] for _, usage, summary in VERBS.values()] + [["", "--version", ""]])


def find_home(given: str) -> str:
    default = "~/.xiaozhi-bridge" if is_installed() else os.path.dirname(SCRIPT)
    return os.path.abspath(os.path.expanduser(given or os.environ.get("XIAOZHI_BRIDGE_HOME") or default))


def run_verb(name: str, home: str, words: List[str], options: Json) -> int:
    if name not in VERBS:
        name = one_line(name, 20)
        advice = did_you_mean("run" if name == "start" else name, VERBS)
        raise Fault(Text(f"Unknown command {name}.", f"未知命令 {name}。") + advice)
    function, usage, _ = VERBS[name]
    signature = inspect.signature(function)
    keywords = {key.rstrip("_"): key for key, known in signature.parameters.items() if known.kind is known.KEYWORD_ONLY}
    try:
        bound = signature.bind(home, *words, **{keywords[key]: value for key, value in options.items()})
    except (KeyError, TypeError):
        raise Fault(f"Usage: {own_command()} {usage}", f"用法：{own_command()} {usage}") from None
    return function(*bound.args, **bound.kwargs) or 0


def dispatch(arguments: List[str]) -> int:
    try:
        pairs, words = getopt.gnu_getopt(arguments, "h", OPTIONS)
    except getopt.GetoptError as error:
        see = f"{own_command()} --help"
        raise Fault(f"Bad option {error.opt}. See: {see}", f"选项 {error.opt} 有误。查看：{see}") from None
    options: Json = {name.lstrip("-"): value if name in OPTIONS_WITH_VALUES else True for name, value in pairs}
    home = find_home(options.pop("home", ""))
    with contextlib.suppress(Fault, OSError):  # For its language. A verb that needs it says what is wrong with it.
        adopt(ConfigReader(Ini(read_config_file(home, "bridge.ini")), "", dict(os.environ), None).read(home))
    if "version" in options:
        print(f"xiaozhi-bridge {__version__}")
    elif WINDOWS and not arguments and sys.stdout.isatty():  # A double click.
        return run_verb("run", home, [], options)
    elif not words or words[0] == "help" or "help" in options or "h" in options:
        print_help()
    else:
        return run_verb(words[0], home, words[1:], options)
    return 0


def main() -> int:
    Text.language = system_language()
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # Under pythonw.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        getattr(sys, name).reconfigure(encoding="utf-8", errors="replace")
    try:
        return dispatch(sys.argv[1:])
    except (KeyboardInterrupt, asyncio.CancelledError):
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or the flush at exit would complain too.
        return 1
    except Exception as error:
        warn(as_fault(error))
        return 1


if __name__ == "__main__" and "_handed" not in globals():
    sys.exit(main())
