"""Which key an address gets. Requests for other hosts are answered inside this process."""

import base64
import os

import httpx2
import openai
import pytest

from scaffold import ConfigError, WorkerError
from scaffold.workers import OpenAIWorker
from tests.remote.fake_server import FakeServer, Status, answer
from tests.remote.toy import generate

OK = answer("Hi")
SHELL = {
    "OPENAI_API_KEY": "secret-openai",
    "OPENAI_ORG_ID": "secret-org",
    "OPENAI_PROJECT_ID": "secret-project",
    "OPENAI_CUSTOM_HEADERS": "X-Gateway: secret-header",
}


@pytest.fixture(autouse=True)
def _shell(monkeypatch):
    for name in [name for name in os.environ if name.endswith("_API_KEY")]:
        monkeypatch.delenv(name)
    for name, value in SHELL.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def ask(monkeypatch):
    """The headers that an address gets. No connection is made, and no name is looked up."""

    def ask(url, status=200):
        seen = []

        def reply(request):
            seen.append(request.headers)
            choice = {"index": 0, "message": {"content": "Hi"}, "finish_reason": "stop"}
            return httpx2.Response(status, json={"choices": [choice]})

        def client(**options):
            return httpx2.AsyncClient(transport=httpx2.MockTransport(reply))

        monkeypatch.setattr(openai, "DefaultAioHttpClient", client)
        with OpenAIWorker("model", base_url=url) as worker:
            generate(worker)
        return seen[-1]

    return ask


def secrets(headers):
    return {value.removeprefix("Bearer ") for value in headers.values() if "secret" in value}


@pytest.mark.parametrize(
    "url",
    [
        "https://api.deepseek.com/v1",
        "https://evilapi.openai.com/v1",
        "https://api.openai.com.example.com/v1",
        "https://example.com/api.openai.com/v1",
        "http://api.openai.com/v1",
        "http://127.0.0.1.example.com/v1",
    ],
)
def test_openais_variables_go_to_no_other_host(ask, url):
    assert secrets(ask(url)) == set()


@pytest.mark.parametrize(
    "url",
    [
        "https://api.openai.com/v1",
        "https://eu.api.openai.com/v1",
        "http://localhost:1/v1",
        "http://[::1]:1/v1",
        "https://GATEWAY.example.com:443/v1/",
    ],
)
def test_they_go_to_openai_to_loopback_and_to_their_own_address(ask, url, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.example.com/v1")
    assert secrets(ask(url)) == {"secret-openai", "secret-org", "secret-project", "secret-header"}
    assert secrets(ask("https://gateway.example.com:8443/v1")) == set()


@pytest.mark.parametrize(
    ("url", "variable", "status"),
    [
        ("https://api.deepseek.com", "DEEPSEEK_API_KEY", 401),
        ("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY", 401),
        ("https://generativelanguage.googleapis.com/v1beta/openai/", "GEMINI_API_KEY", 400),
        ("https://mine.services.ai.azure.com/openai/v1", "AZURE_OPENAI_API_KEY", 401),
    ],
)
def test_a_vendor_gets_its_own_key_and_a_refusal_names_it(ask, monkeypatch, url, variable, status):
    with pytest.raises(WorkerError, match=f"{status}.*Set {variable}"):
        ask(url, status)
    monkeypatch.setenv(variable, "secret-vendor")
    assert secrets(ask(url)) == {"secret-vendor"}
    assert secrets(ask(url.replace("https", "http"))) == set()


def test_an_unknown_hosts_401_says_how_to_give_a_key(ask):
    with pytest.raises(WorkerError, match="Set OPENAI_BASE_URL to this address and OPENAI_API_KEY"):
        ask("https://example.com/v1", 401)


def test_azure_asks_for_its_own_key():
    with pytest.raises(ConfigError, match="AZURE_OPENAI_API_KEY"):
        OpenAIWorker("model", base_url="https://mine.openai.azure.com/openai/v1")


def test_a_client_that_took_openais_key_for_another_host_is_refused():
    url = "https://api.deepseek.com"
    with pytest.raises(ConfigError, match="holds OPENAI_API_KEY"):
        OpenAIWorker("model", client=openai.AsyncOpenAI(base_url=url))
    OpenAIWorker("model", client=openai.AsyncOpenAI(base_url=url, api_key="its-own"))


def test_nothing_follows_a_redirect_to_another_server(serve):
    with FakeServer(OK) as other:
        first, worker = serve(Status(307, "", {"location": f"{other.url}/chat/completions"}))
        assert generate(worker).text == "Hi"
    assert len(secrets(first.headers[0])) == 4
    assert secrets(other.headers[0]) == set()


def test_a_key_for_loopback_passes_through_no_proxy(serve, monkeypatch):
    with FakeServer(OK) as proxy:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        server, worker = serve(OK)
        generate(worker)
    assert (len(server.headers), proxy.headers) == (1, [])


def test_no_spelling_of_a_secret_reaches_an_error():
    login = base64.b64encode(b"secret-user:").decode()
    with FakeServer(Status(401, f"{login} secret-user secret%2Fquery secret-header")) as server:
        url = server.url.replace("//", "//secret-user@") + "?key=secret%2Fquery"
        with OpenAIWorker("model", base_url=url) as worker, pytest.raises(WorkerError) as caught:
            generate(worker)
    assert "401: [key] [key] [key] [key]." in str(caught.value)
