"""The push services, on loopback. Each follows its vendor's documents, and refuses what the real one is said to.

None was compared with a live service, and the words of a refusal are approximate. All keys are made up.
"""

import base64
import hashlib
import hmac
import json
import re
import time
from urllib.parse import unquote

from .waiting import wait_for
from .web import Handler, LoopbackServer, Response

WEB_PAGE = "<!doctype html><html><body>Please sign in to the network.</body></html>"


def dingtalk_sign(milliseconds, secret):
    mac = hmac.new(secret.encode(), f"{milliseconds}\n{secret}".encode(), hashlib.sha256)
    return base64.b64encode(mac.digest()).decode()


def feishu_sign(seconds, secret):
    return base64.b64encode(hmac.new(f"{seconds}\n{secret}".encode(), b"", hashlib.sha256).digest()).decode()


def size(text):
    return len(text.encode())


class Refusal(Exception):
    """Its arguments are those of Service.no."""


def require(condition, code, words):
    if not condition:
        raise Refusal(code, words)


class ServiceHandler(Handler):
    def answer(self, request):
        self.respond(self.server.answer(request))


class Service(LoopbackServer):
    """`shown` has the texts that reached the person. The answers in `script` are given first, one to each request."""

    type = path = ""
    key = "k7Qm2ZxV9bTn4RwY8cHd3J"  # What the owner must keep to themselves.
    secret = ""
    fields = ()
    malformed = 400  # The code for a request that is not JSON.
    final, later = (401, 403), (429, 500, 503)  # Codes after which another try is useless, and is not.
    holds = 15_000  # A long text of at least so many bytes fits.

    def __init__(self, **options):
        self.shown, self.script = [], []
        self.clock = time.time
        super().__init__(ServiceHandler, **options)

    def url(self, path=None):
        return f"http://{self.host}:{self.port}{(self.path if path is None else path).replace('KEY', self.key)}"

    def section(self, name="dad", *more):
        keys = [f"url = {self.url()}", f"type = {self.type}", *(f"field.{field}" for field in self.fields)]
        if self.secret:
            keys.append(f"secret = {self.secret.replace('KEY', self.key)}")
        return "\n".join([f"[contact {name}]", *keys, *more])

    def wait(self, count=1):
        wait_for(lambda: len(self.shown) >= count, f"{count} push(es) to {self.type}")
        return list(self.shown)

    def answer(self, request):
        if self.script:
            answer = self.script.pop(0)
            answer = answer(request) if callable(answer) else answer
            if answer:
                return answer
        try:
            is_json = request.method == "POST" and request.headers.get_content_type() == "application/json"
            require(is_json and request.body[:1] == b"{", self.malformed, "not JSON")
            text = self.take(request, json.loads(request.text))
        except Refusal as refusal:
            return self.no(*refusal.args)
        if text is not None:
            self.shown.append(text)
        return Response(self.yes)

    def no(self, code, words="refused"):
        return Response({"error": words}, code)


class WeCom(Service):
    type, path, key = "wecom", "/cgi-bin/webhook/send?key=KEY", "693a91f6-7aaa-4bc4-97a0-0ec2sifa5aaa"
    yes, malformed, final, later, holds = {"errcode": 0, "errmsg": "ok"}, 40008, (93000, 40058), (45009,), 1700

    def no(self, code, words="refused"):
        return Response({"errcode": code, "errmsg": words})

    def take(self, request, body):
        require(request.path == "/cgi-bin/webhook/send", 93000, "invalid webhook url")
        require(request.query == {"key": self.key}, 93000, "invalid webhook url")
        require(body.get("msgtype") == "text", 40008, "invalid message type")
        require(0 < size(body["text"]["content"]) <= 2048, 40058, "text.content exceed max length 2048")
        return body["text"]["content"]


class DingTalk(WeCom):
    type, path, key, secret = "dingtalk", "/robot/send?access_token=KEY", "5d41402abc4b2a76" * 4, "SEC" + "9f3b" * 16
    malformed, final, later, holds = 40035, (310000, 300001, 300005, 40035), (410100, 130101, -1), 15_000

    def __init__(self, **options):
        self.seen = set()
        super().__init__(**options)

    def take(self, request, body):
        require(request.path == "/robot/send", 300001, "no such robot")
        require(request.query.get("access_token") == self.key, 300005, "token is not exist")
        stamp = request.query.get("timestamp", "0")
        require(abs(int(stamp) / 1000 - self.clock()) < 3600, 310000, "invalid timestamp")
        require(request.query.get("sign") == dingtalk_sign(stamp, self.secret), 310000, "sign not match")
        require(body.get("msgtype") == "text" and len(request.body) <= 20_000, 40035, "bad body")
        is_double = body.get("msgUuid", object()) in self.seen
        self.seen.add(body.get("msgUuid"))
        return None if is_double else body["text"]["content"]


class Feishu(Service):
    type, path, secret = "feishu", "/open-apis/bot/v2/hook/KEY", "fS8kq1LmZx0PwV5yTn7Rcd"
    yes = {"StatusCode": 0, "StatusMessage": "success", "code": 0, "data": {}, "msg": "success"}
    malformed, final, later = 9499, (19021, 19022, 19024, 9499), (11232,)

    def no(self, code, words="refused"):
        return Response({"code": code, "msg": words, "data": {}})

    def take(self, request, body):
        require(request.path == "/open-apis/bot/v2/hook/" + self.key, 19001, "incoming webhook access token invalid")
        stamp = body.get("timestamp")
        is_fresh = isinstance(stamp, str) and abs(int(stamp) - self.clock()) < 3600
        require(is_fresh and body.get("sign") == feishu_sign(stamp, self.secret), 19021, "sign match fail")
        require(body.get("msg_type") == "text" and len(request.body) <= 20_000, 9499, "Bad Request")
        return body["content"]["text"]


class ServerChan(Service):
    type, path, key = "serverchan", "/KEY.send", "SCT123456TaBcDeFgHiJkLmNoPqRsTuVw"
    yes = {"code": 0, "message": "", "data": {"pushid": "1", "readkey": "r", "error": "SUCCESS", "errno": 0}}
    malformed, final, later, holds = 20001, (40001, 20001), (), 25_000

    def no(self, code, words="refused"):
        return Response({"code": code, "message": words, "data": None})

    def take(self, request, body):
        require(request.path == f"/{self.key}.send", 40001, f"[AUTH]错误的Key {request.path[1:-5]}")
        require(re.fullmatch(".{1,32}", body.get("title", "")), 20001, "title")
        require(size(body["desp"]) <= 32 * 1024, 20001, "desp")
        return body["desp"]


class PushPlus(Feishu):
    type, path, key, secret = "pushplus", "/send", "0a1b2c3d4e5f60718293a4b5c6d7e8f9", "KEY"
    yes = {"code": 200, "msg": "请求成功", "data": "3cbc5eab19fe512e"}
    malformed, final, later, holds = 600, (903, 907, 905, 888, 900), (500,), 30_000

    def take(self, request, body):
        require(request.path == "/send" and body.get("token") == self.key, 903, "无效的用户token")
        require(len(body.get("title", "")) <= 100 and 0 < len(body["content"]) <= 20_000, 999, "服务端验证错误")
        return body["content"] if body.get("template") == "txt" else re.sub(r"<.*?>|\n", "", body["content"])


class Bark(Service):
    type, path, secret = "bark", "/push", "KEY"
    yes, final, holds = {"code": 200, "message": "success", "timestamp": 1700000000}, (400,), 3000

    def no(self, code, words="refused"):
        return Response({"code": code, "message": words, "timestamp": 1700000000}, code)

    def take(self, request, body):
        if request.path != "/push":  # What is in the path wins.
            key, *words = map(unquote, request.path.strip("/").split("/"))
            body = body | {"device_key": key} | dict(zip(("body", "title"), reversed(words), strict=False))
        key = body.pop("device_key", "")
        require(key == self.key, 400, f"failed to get device token: failed to get [{key}] device token from database")
        aps = {"alert": body, "category": "myNotificationCategory", "mutable-content": 1, "sound": "1107.caf"}
        require(size(json.dumps({"aps": aps}, ensure_ascii=False)) <= 4096, 500, "push failed: PayloadTooLarge")
        return body["body"]


class Ntfy(Service):
    type, path, key, secret = "ntfy", "/KEY", "family-7Hq2xK9m", "tk_AgQdq7mVBoFD37zQVN29RhuMzNIz2"
    yes, holds = {"id": "sPs71M8A2T", "time": 1700000000, "event": "message"}, 3400

    def no(self, code, words="refused"):
        return Response({"code": code * 100 + 1, "http": code, "error": words}, code)

    def take(self, request, body):
        if request.query.get("tpl") == "yes":
            require(request.path == "/" + self.key, 404, "page not found")
            require(len(request.body) <= 4095, 413, "JSON body too large")
            return re.sub(r"{{\.(\w+)}}", lambda name: body[name[1]], request.query["m"])
        require(request.headers["Authorization"] == f"Bearer {self.secret}", 403, "forbidden")
        if request.path != "/":  # Anything that is sent to a topic is the message itself.
            return request.text
        require(body.get("topic") == self.key, 403, "forbidden")
        require(isinstance(body.get("priority", 3), int), 400, "request body must be valid JSON")
        require(size(body["message"]) <= 4095 and size(body.get("title", "")) <= 1024, 413, "too large")
        return body["message"]


class Gotify(Service):
    type, path, key, secret = "gotify", "/message", "AKTlZf.InA3uZHK", "KEY"
    yes = {"id": 25, "appid": 5, "message": "", "priority": 5}

    def no(self, code, words="refused"):
        return Response({"error": "Error", "errorCode": code, "errorDescription": words}, code)

    def take(self, request, body):
        require(request.path == "/message", 404, "page not found")
        token = request.headers["X-Gotify-Key"] or request.query.get("token")
        require(token == self.key, 401, "you need to provide a valid access token")
        require(isinstance(body.get("priority", 0), int) and body.get("message"), 400, "bad body")
        return body["message"]


class Telegram(Service):
    type, path, key = "telegram", "/botKEY/sendMessage", "123456:ABC-DEF1234ghIkl-zyx57W2v1u123ew11"
    yes, fields, holds = {"ok": True, "result": {"message_id": 1}}, ["chat_id = -1001234567890"], 6500

    def no(self, code, words="refused", **parameters):
        return Response({"ok": False, "error_code": code, "description": words, "parameters": parameters}, code)

    def take(self, request, body):
        require(unquote(request.path) == f"/bot{self.key}/sendMessage", 401, "Unauthorized")
        require(str((request.query | body).get("chat_id")) == "-1001234567890", 400, "Bad Request: chat not found")
        require("parse_mode" not in body, 400, "Bad Request: can't parse entities")
        require(len(body["text"].encode("utf-16-le")) <= 2 * 4096, 400, "Bad Request: message is too long")
        return body["text"]


class HomeAssistant(Service):
    type, path, secret, yes = "homeassistant", "/api/services/tts/speak", "KEY", []
    fields = ("entity_id = tts.piper", "media_player_entity_id = media_player.kitchen")

    def no(self, code, words="refused"):
        return Response(f"{code}: {words}".encode(), code, {"Content-Type": "text/plain"})

    def take(self, request, body):
        require(request.headers["Authorization"] == f"Bearer {self.key}", 401, "Unauthorized")
        is_known = request.path == self.path and set(body) == {"entity_id", "media_player_entity_id", "message"}
        require(is_known, 400, "Bad Request")
        return body["message"]


class XiaozhiGo(Service):
    type, path, secret = "xiaozhi-go", "/api/open/v1/devices/inject-message", "KEY"
    yes, fields = {"success": True, "message": "消息注入请求已发送", "data": {}}, ["device_id = 1234"]

    def take(self, request, body):
        require(request.path == self.path, 404, "not found")
        require(request.headers["X-API-Token"] == self.key, 401, "无效的API Token")
        require(body.get("device_id") == "1234", 400, "设备不存在")
        return body["message"] if body.get("skip_llm") is True else "(whatever the model answers)"


SERVICES = [WeCom, DingTalk, Feishu, ServerChan, PushPlus, Bark, Ntfy, Gotify, Telegram, HomeAssistant, XiaozhiGo]
