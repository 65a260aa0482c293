"""qrcode_gen, read back by zxing-cpp."""

import random

import pytest
import zxingcpp
from PIL import Image

from support.builtin import speaking

pytestmark = pytest.mark.e2e
# The bytes that versions 1 to 40 hold at level M (ISO/IEC 18004, table 7).
CAPACITIES = """14 26 42 62 84 106 122 152 180 213 251 287 331 362 412 450 504 560 624 666 711 779 857 911 997 1059 1125
    1190 1264 1370 1452 1538 1628 1722 1809 1911 1989 2099 2213 2331"""
CAPACITY = [0, *map(int, CAPACITIES.split())]


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    with speaking(tmp_path_factory.mktemp("qrcode")) as speaker:
        yield speaker


def draw(speaker, text, **options):
    with Image.open(speaker.workspace / speaker.ok("qrcode_gen", text=text, **options).split()[-1]) as image:
        return image.convert("L")


def scan(image):
    (code,) = zxingcpp.read_barcodes(image, formats=zxingcpp.BarcodeFormat.QRCode)
    return code


@pytest.mark.parametrize("version", range(1, 41))
def test_each_version_reads_back_from_its_shortest_text_to_its_longest(speaker, version):
    chance = random.Random(version)
    shortest, longest = CAPACITY[version - 1] + 1, CAPACITY[version]
    for length in (shortest, chance.randint(shortest, longest), longest):
        text = "".join(chr(chance.randint(32, 126)) for _ in range(length))
        code = scan(draw(speaker, text))
        assert (code.text, int(code.extra["Version"]), code.ec_level) == (text, version, "M")
        assert code.extra["UEC"] == 1, "error correction hid a wrong module"


@pytest.mark.parametrize(
    "text",
    ["WIFI:T:WPA;S:我家;P:p@ss\\;word;;", "é", "🙂\n第二行", "0" * 300, *("汉" * n for n in (4, 5, 59, 60, 71, 776))],
    ids=lambda text: f"{len(text.encode())} bytes",
)
def test_any_text_reads_back(speaker, text):
    assert scan(draw(speaker, text)).text == text


def test_size_sets_the_width_but_never_below_what_scans(speaker):
    large, small = draw(speaker, "hello", size=1000), draw(speaker, "hello", size=1)
    assert 950 <= large.width == large.height <= 1000
    assert scan(large).text == scan(small).text == "hello"


@pytest.mark.parametrize("length", [0, 2332, 900_000])
def test_text_that_cannot_fit_is_refused(speaker, length):
    result = speaker.strain("qrcode_gen", text="x" * length)
    assert result.is_error and "2,300" in result.text


def test_the_text_stays_out_of_the_answer_and_the_log(speaker):
    answer = speaker.ok("qrcode_gen", text="wifi-password")
    speaker.home.bridge.wait_output("call main qrcode_gen")
    assert "wifi-password" not in answer + speaker.home.log
