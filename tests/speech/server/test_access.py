import openai
import pytest
from websockets.exceptions import InvalidStatus

from shardwright import OptionError
from shardwright.speech.server.access import Access
from shardwright.speech.server.limits import Refusal
from tests.speech.server.running import CLIP, FORM, KEY, answer

PAGE = "https://page.example"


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


@pytest.mark.parametrize("origin", [PAGE, "null", "http://localhost:3000"])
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


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_another_address_needs_a_key_or_leave(address):
    with pytest.raises(OptionError, match="--allow-no-key"):
        Access(None).check_address(address)
    Access(KEY).check_address(address)
    Access(None, allow_no_key=True).check_address(address)
