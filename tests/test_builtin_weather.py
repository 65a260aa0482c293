"""get_weather, against a synthetic Open-Meteo that searches by the rules of the real geocoder."""

import contextlib

import pytest

from support import Response, WebServer
from support.builtin import speaking

pytestmark = pytest.mark.e2e
# The lesser namesakes come first. A place's latitude is its index here.
PLACES = [
    ("北京", "Beijing", "重庆市", "Chongqing", "PPL", None),
    ("北京市", "Beijing", "北京市", "Beijing", "PPLC", 18_000_000),
    ("杭州路", "Hangzhoulu", "山东", "Shandong", "PPLA4", None),
    ("杭州", "Hangzhou", "浙江", "Zhejiang", "PPLA", 9_000_000),
    ("绵阳", "Mianyang", "湖北", "Hubei", "PPL", 300),
    ("绵阳市", "Mianyang", "四川", "Sichuan", "PPLA2", 1_500_000),
    ("吉林市", "Jilin", "吉林", "Jilin", "PPLA2", 1_800_000),
    ("西安", "Xi’an", "陕西", "Shaanxi", "PPLA", 9_000_000),
    ("南宁", "Nanning", "广西", "Guangxi", "PPLA", 3_000_000),
    ("新城", "Xincheng", "河北", "Hebei", "PPL", 100),
    ("新城", "Xincheng", "江西", "Jiangxi", "PPL", 9000),
]
FORECAST = {
    "current_units": {"temperature_2m": "°C", "relative_humidity_2m": "%"},
    "current": {"time": "2030-01-30T14:00", "temperature_2m": -0.3, "relative_humidity_2m": 61, "weather_code": 3},
    "daily_units": {"temperature_2m_min": "°C", "temperature_2m_max": "°C", "precipitation_probability_max": "%"},
    "daily": {
        "time": ["2030-01-30", "2030-01-31", "2030-02-01", "2030-02-02", "2030-02-03", "2030-02-04"],
        "weather_code": [0, 56, 61, 99, None, 42],
        "temperature_2m_min": [-2.6, 1, 2, 3, None, 5],
        "temperature_2m_max": [7.2, 8, 9, 10, None, 12],
        "precipitation_probability_max": [0, 80, None, None, None, None],
    },
}


def geocode(request):
    wanted, chinese = request.query["name"].lower(), request.query["language"] == "zh"
    results = []
    for index, (zh, en, province_zh, province_en, code, population) in enumerate(PLACES):
        name, province, country = (zh, province_zh, "中国") if chinese else (en, province_en, "China")
        indexed = name.lower().replace("’", "'")
        if indexed == wanted or (len(wanted) > 2 and indexed.startswith(wanted)):
            place = {"name": name, "admin1": province, "country": country, "country_code": "CN", "feature_code": code}
            place |= {"latitude": index, "longitude": 120} | ({"population": population} if population else {})
            results.append(place)
    return {"results": results} if results else {"generationtime_ms": 0.1}


@pytest.fixture(scope="module")
def server():
    with contextlib.closing(WebServer()) as server:
        yield server


@pytest.fixture(autouse=True)
def service(server):
    server.requests.clear()
    server.routes.update({"/geocoding": geocode, "/forecast": FORECAST})
    return server


def urls(server):
    return {name: server.url("/" + name) for name in ("geocoding", "forecast")}


@pytest.fixture(scope="module")
def chinese(tmp_path_factory, server):
    with speaking(tmp_path_factory.mktemp("zh"), "city = 杭州", language="zh", urls=urls(server)) as speaker:
        yield speaker


@pytest.fixture(scope="module")
def english(tmp_path_factory, server):
    with speaking(tmp_path_factory.mktemp("en"), urls=urls(server)) as speaker:
        yield speaker


def test_the_default_city_gets_now_and_five_days_with_credit(chinese, service):
    assert chinese.ok("get_weather").splitlines() == [
        "杭州，浙江",
        "现在：阴，0°C，湿度61%",
        "今天 01-30：晴，最低-3°C，最高7°C，降水概率0%",
        "明天 01-31：冻毛毛雨，最低1°C，最高8°C，降水概率80%",
        "02-01：小雨，最低2°C，最高9°C",
        "02-02：雷雨伴冰雹，最低3°C，最高10°C",
        "02-03：未知",
        "02-04：未知，最低5°C，最高12°C",
        "数据来源：Open-Meteo.com（CC BY 4.0）",
    ]
    assert service.requests[-1].query.items() >= {"latitude": "3", "timezone": "auto", "forecast_days": "6"}.items()


def test_the_answer_in_english(english):
    text = english.ok("get_weather", city="hangzhou")
    assert text.startswith("Hangzhou, Zhejiang\nNow: overcast, 0°C, humidity 61%\nToday 01-30: clear, low -3°C")
    assert "Open-Meteo" in text
    assert "which city" in english.fails("get_weather")


@pytest.mark.parametrize(
    ("city", "index"),
    [
        *[(city, 1) for city in ("北京", "北京市", "beijing", "Bei Jing")],
        *[(city, 3) for city in ("杭州市", "浙江省杭州市", "浙江 杭州", "中国杭州", "杭州，浙江省", "Hangzhou, China")],
        *[(city, 3) for city in ("Hangzhou City", "hangzhou shi", "杭州市西湖区")],
        *[(city, 5) for city in ("绵阳", "四川绵阳", "Mianyang")],
        *[(city, 4) for city in ("湖北绵阳", "绵阳，湖北", "mianyang, hubei")],
        *[(city, 6) for city in ("吉林", "吉林市", "吉林省吉林市")],
        *[(city, 7) for city in ("西安", "Xi'an")],
        ("广西壮族自治区南宁市", 8),
        ("新城", 10),
    ],
)
def test_the_place_that_was_meant_is_found(chinese, service, city, index):
    title = chinese.ok("get_weather", city=city).splitlines()[0]
    assert service.requests[-1].query["latitude"] == str(index)
    assert any(province in title for province in PLACES[index][2:4])


def test_coordinates_need_no_geocoding(english, service):
    english.ok("get_weather", city="30.25, 120.17")
    (request,) = service.requests
    assert (request.query["latitude"], request.query["longitude"]) == ("30.25", "120.17")


@pytest.mark.parametrize("city", ["无此地", "杭", "云南杭州"])
def test_an_unknown_place_is_named_and_gets_no_forecast(chinese, service, city):
    assert f"找不到“{city}”" in chinese.fails("get_weather", city=city)
    assert {request.path for request in service.requests} == {"/geocoding"}


def test_a_place_with_few_fields_will_do(english, service):
    service.route("/geocoding", {"results": [{"name": "Antarctica", "latitude": -78, "longitude": 16}]})
    assert english.ok("get_weather", city="Antarctica").startswith("Antarctica\nNow")


def test_every_weather_code_has_a_name(english, service):
    codes = [0, 1, 2, 3, 45, 48, 51, 53, 55, 56, 57, 61, 63, 65, 66, 67, 71, 73, 75, 77, 80, 81, 82, 85, 86, 95, 96, 99]
    names = {}
    for code in codes:
        service.route("/forecast", FORECAST | {"current": {"weather_code": code}})
        names[code] = english.ok("get_weather", city="0, 0").splitlines()[1].removeprefix("Now: ")
    assert "unknown" not in names.values()
    assert [names[code] for code in (1, 45, 53, 75, 95)] == [
        *("mainly clear", "fog", "drizzle", "heavy snow", "thunderstorm")
    ]


@pytest.mark.parametrize("path", ["/geocoding", "/forecast"])
@pytest.mark.parametrize(
    ("answer", "word"),
    [(Response({"error": True, "reason": "Limit exceeded"}, 429), "Limit exceeded"), ("<html>Log in", "failed")],
)
def test_a_failing_service_is_reported(english, service, path, answer, word):
    service.route(path, answer)
    assert word in english.fails("get_weather", city="Hangzhou")


def test_a_service_that_is_off_says_so(tmp_path):
    with speaking(tmp_path) as speaker:
        assert "off" in speaker.fails("get_weather", city="Hangzhou")
