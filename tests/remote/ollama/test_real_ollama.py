"""OpenAIWorker against a real Ollama, which serves tiny random weights under three templates."""

import os
import subprocess

import pytest

from scaffold import ConfigError, ScaffoldingLlm
from scaffold.controllers import Sample
from scaffold.testing import check_worker
from scaffold.workers import OpenAIWorker
from tests.remote.ollama.test_ollama import weather
from tests.remote.real_servers import Server, find_program, free_port
from tests.remote.test_conformance import Spoiled, as_a_whole_turn
from tests.remote.toy import generate

pytestmark = pytest.mark.timeout(900)  # The first run installs Ollama.

CLOSED = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n"
)
OPEN = (
    "{{ range .Tools }}{{ json .Function }}\n{{ end }}"
    "{{ if .IsThinkSet }}{{ .ThinkLevel }}{{ end }}"
    "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    "<|im_start|>{{ .Role }}\n{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}"
    "{{ .Content }}"
    '{{ if not $last }}<|im_end|>\n{{ else if ne .Role "assistant" }}<|im_end|>\n'
    "<|im_start|>assistant\n{{ end }}{{ end }}"
)


class Ollama(Server):
    health = "/api/version"

    def __init__(self, home):
        self.program = find_program("ollama", "OLLAMA", "ollama=0.24.0=cpu*", "ollama")
        self.home, port = home, free_port()
        self.settings = {
            "HOME": str(home),
            "OLLAMA_MODELS": str(home / "models"),
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_NO_CLOUD": "1",
        }
        super().__init__([self.program, "serve"], port, **self.settings)

    def address_flags(self):
        return []

    def create(self, name, gguf, template):
        modelfile = self.home / f"{name}.Modelfile"
        modelfile.write_text(f'FROM {gguf}\nPARAMETER num_thread 1\nTEMPLATE """{template}"""\n')
        command = [self.program, "create", name, "-f", modelfile]
        subprocess.run(command, env=os.environ | self.settings, capture_output=True, check=True)
        return OpenAIWorker(name, base_url=self.url)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture(scope="module")
def chatml(server, wordy_gguf):
    """Its template ends a last assistant turn, and begins another."""
    with server.create("closed", wordy_gguf, CLOSED) as worker:
        yield worker


@pytest.fixture(scope="module")
def capable(server, wordy_gguf):
    """Its template has tools and thoughts, and leaves a last assistant turn open."""
    with server.create("open", wordy_gguf, OPEN) as worker:
        yield worker


def test_ollama_conforms(chatml):
    report = check_worker(chatml)
    assert {name for name, outcome in report.items() if outcome != "passed"} == {
        *("presence_penalty", "frequency_penalty", "repetition_penalty", "ignore_eos"),
        *("token_ids", "tools", "score", "unknown_task"),
    }


def test_a_prefix_is_continued_on_a_chatml_template(chatml):
    greedy = {"temperature": 0, "max_tokens": 6}
    so_far = "<|im_start|>user\nCount.<|im_end|>\n<|im_start|>assistant\n1, 2, 3, 4,"
    got = generate(chatml, "Count.", prefix="1, 2, 3, 4,", **greedy)
    expected = generate(chatml, so_far, raw=True, **greedy)
    assert (got.raw_text, got.usage) == (expected.raw_text, expected.usage)
    with pytest.raises(ConfigError, match="new turn after prefix"):
        generate(chatml, "Count.", prefix="1, 2, 3, 4,", json_schema={"type": "object"})


def test_the_check_notices_ollamas_new_turn(chatml):
    with pytest.raises(AssertionError, match="prefix is not continued"):
        check_worker(Spoiled(chatml, as_a_whole_turn), "prefix")


def test_sampling_is_not_cut_to_ollamas_top_k(chatml):
    def among_the_likeliest(**fields):
        tokens = generate(chatml, seed=0, max_tokens=24, logprobs=20, **fields).logprobs
        return sum(token.logprob >= token.top_logprobs[-1].logprob for token in tokens)

    assert among_the_likeliest() < 6 < among_the_likeliest(top_k=40)


def test_a_chat_beyond_the_context_is_an_error(chatml):
    with pytest.raises(ConfigError, match="OLLAMA_CONTEXT_LENGTH"):
        generate(chatml, "word " * 600)


def test_tools_work_beside_a_prefix_on_a_template_that_leaves_it_open(capable):
    assert set(check_worker(capable, ["tools", "prefix"]).values()) == {"passed"}
    tools = [weather]
    assert prompt_size(capable, tools=tools, prefix="1") == prompt_size(capable, tools=tools) + 1


def prompt_size(worker, **fields):
    return generate(worker, max_tokens=1, **fields).usage.prompt_tokens


def test_the_model_sees_what_a_tools_reference_names(capable):
    place = {"type": "object", "properties": {"city": {"type": "string"}}}

    def size(schema):
        parameters = {"type": "object", "properties": {"at": schema}, "$defs": {"Place": place}}
        return prompt_size(capable, tools=[{"name": "weather", "parameters": parameters}])

    assert size({"$ref": "#/$defs/Place"}) == size(place) > size({})


@pytest.mark.parametrize("prefix", [None, "Well"])
def test_reasoning_effort_reaches_the_template_or_is_refused(capable, chatml, prefix):
    high, none = (prompt_size(capable, prefix=prefix, reasoning_effort=e) for e in ("high", "none"))
    assert high == none + 1
    with pytest.raises(ConfigError, match="Drop reasoning_effort"):
        prompt_size(chatml, prefix=prefix, reasoning_effort="high")
    with pytest.raises(ConfigError, match="Give reasoning_effort one of"):
        prompt_size(capable, prefix=prefix, reasoning_effort="minimal")


def test_a_journal_notices_a_model_that_was_created_anew(server, wordy_gguf, tmp_path):
    def is_replayed(template):
        with (
            server.create("anew", wordy_gguf, template) as worker,
            ScaffoldingLlm(Sample(max_tokens=2), worker, journal=tmp_path / "run.jsonl") as llm,
        ):
            return any(node.replayed for node in llm.generate("a").trace.walk())

    assert [*map(is_replayed, [CLOSED, CLOSED, OPEN])] == [False, True, False]
