import openai
import pytest
from websockets.exceptions import InvalidStatus

from shardwright import OptionError
from shardwright.speech.server.access import KEY_PROTOCOL, Access
from shardwright.speech.server.limits import Refusal
from tests.speech.server.running import CLIP, FORM, KEY, PAGE, answer

OTHER = "https://page.example"


@pytest.mark.parametrize("given", ["", "Bearer", "Bearer wrong", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é"])
def test_a_wrong_key_is_refused_before_the_upload_is_sent(strict, given):
    with strict.begin(FORM | {"Authorization": given, "Content-Length": 10**6}) as connection:
        status, body = answer(connection)
    assert (status, body["error"]["code"]) == (401, "invalid_api_key")


def test_every_route_but_health_needs_the_key(strict):
    paths = ["/health", "/v1/models", "/v1/models/whisper-1", "/v1/audio/translations", "/other"]
    assert [strict.get(path, Authorization="")[0] for path in paths] == [200, 401, 401, 401, 401]
    with pytest.raises(InvalidStatus, match="401"):
        strict.live(additional_headers={}).__enter__()
    with strict.client("wrong") as client, pytest.raises(openai.AuthenticationError):
        client.audio.transcriptions.create(model="whisper-1", file=CLIP)
    assert strict.get("/v1/models")[0] == 200
    assert KEY not in strict.log


@pytest.mark.parametrize("origin", [OTHER, "null", "http://localhost:3000"])
def test_without_a_key_a_web_page_is_refused(server, origin):
    with pytest.raises(openai.PermissionDeniedError):
        server.transcribe(extra_headers={"Origin": origin})
    with pytest.raises(InvalidStatus, match="403"):
        server.live(origin=origin).__enter__()


def test_without_a_key_only_names_that_cannot_be_rebound_are_served(server):
    hosts = ["localhost:1", "127.0.0.1", "[::1]:8000", "page.example:8000", "localhost.page.example"]
    assert [server.get("/v1/models", Host=host)[0] for host in hosts] == [200, 200, 200, 403, 403]
    assert server.get("/v1/models", Origin=f"http://127.0.0.1:{server.port}")[0] == 200


def test_allow_no_key_serves_any_name_but_still_no_page():
    access = Access(None, allow_no_key=True)
    access.check_request({"host": "page.example"})
    with pytest.raises(Refusal, match="web pages"):
        access.check_request({"host": "page.example", "origin": "http://page.example"})


def test_a_named_page_passes_its_preflight_and_can_read_a_refusal(strict):
    asked = {"Origin": PAGE, "Authorization": ""}
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for headers, method, status in ((asked | preflight, "OPTIONS", 200), (asked, "POST", 401)):
        with strict.begin(headers, method=method) as connection:
            response = connection.getresponse()
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (status, PAGE)


def test_a_named_page_gives_its_key_as_a_subprotocol(strict):
    def connect(key, origin=PAGE):
        offered = [KEY_PROTOCOL + key, "realtime"]
        return strict.live("", "/v1/realtime", additional_headers={}, origin=origin, subprotocols=offered)

    strict.wait_for(streams=0)
    with connect(KEY) as socket:
        assert socket.subprotocol == "realtime"
    with pytest.raises(InvalidStatus, match="401"):
        connect("wrong").__enter__()
    with pytest.raises(InvalidStatus, match="403"):
        connect(KEY, OTHER).__enter__()
    with pytest.raises(InvalidStatus, match="401"):
        strict.live(f"api_key={KEY}", additional_headers={}).__enter__()
    assert KEY not in strict.log


@pytest.mark.parametrize("origin", [OTHER, "null", PAGE + "0", PAGE.replace("http", "https")])
def test_once_pages_are_named_no_other_gets_in_with_the_key(strict, origin):
    assert strict.get("/v1/models", Origin=origin)[0] == 403


def test_with_no_page_named_only_the_header_carries_a_pages_key():
    access = Access("a/b=")
    access.check_request({"origin": OTHER, "authorization": "Bearer a/b="})
    access.check_request({}, [KEY_PROTOCOL + "a%2Fb%3D"])
    with pytest.raises(Refusal, match="--allow-origin"):
        access.check_request({"origin": OTHER}, [KEY_PROTOCOL + "a%2Fb%3D"])


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("HTTPS://Page.Example:443/", OTHER),
        ("http://[::1]:3000", "http://[::1]:3000"),
        ("https://bücher.example", "https://xn--bcher-kva.example"),
        ("chrome-extension://abcdef", "chrome-extension://abcdef"),
    ],
)
def test_an_origin_may_be_typed_as_an_address_bar_shows_it(monkeypatch, typed, sent):
    monkeypatch.delenv("SHARDWRIGHT_API_KEY", raising=False)
    access = Access.from_environment(False, [typed])
    access.check_request({"origin": sent})
    with pytest.raises(Refusal, match="web pages"):
        access.check_request({"origin": PAGE})


@pytest.mark.parametrize("typed", ["*", "null", "", "localhost:3000", "https://*.example", OTHER + "/app", "file:///a"])
def test_what_is_no_origin_is_refused(typed):
    with pytest.raises(OptionError, match="--allow-origin takes"):
        Access.from_environment(False, [typed])


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_another_address_needs_a_key_or_leave(address):
    with pytest.raises(OptionError, match="--allow-no-key"):
        Access(None).check_address(address)
    Access(KEY).check_address(address)
    Access(None, allow_no_key=True).check_address(address)
