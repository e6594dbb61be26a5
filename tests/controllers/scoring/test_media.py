"""A model that is shown the user's prompt inside a template sees its images too."""

import pytest

from scaffold import ScaffoldingLlm
from scaffold.controllers import BestOfN, Judge, SelfRefine
from scaffold.controllers.base.templates import quote
from scaffold.workers import OpenAIWorker
from tests.remote.fake_server import FakeServer, answer

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
SOUND = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


@pytest.mark.parametrize(
    ("method", "verdict"),
    [(BestOfN(n=1, scorer=Judge()), "Score: 7"), (SelfRefine(), "No issues")],
    ids=["judge", "critic"],
)
def test_a_remote_model_sees_the_image_that_it_is_asked_about(method, verdict):
    with FakeServer(answer("A cat."), answer(verdict)) as server:
        worker = OpenAIWorker("model", base_url=server.url)
        with ScaffoldingLlm(method, worker) as llm:
            assert llm.generate([user(text("What is this?"), IMAGE)]).text == "A cat."
    [turn] = server.bodies[1]["messages"]
    before, image, after = turn["content"]
    assert before["text"].endswith("Question:\nWhat is this?")
    assert image == IMAGE
    assert after["text"].startswith("\n\nResponse:\nA cat.")


def test_each_medium_stays_where_it_stood_in_the_transcript():
    thought = {"type": "thinking", "thinking": "Hm."}
    reply = {"role": "assistant", "content": [thought, text("A cat.")]}
    chat = [user(IMAGE, text("And {response}?")), reply, user(SOUND, IMAGE)]
    between = "And {response}?\n\nassistant: A cat.\n\nuser: "
    assert quote("{response}: {prompt}", chat, response="{prompt}") == [
        user(text("{prompt}: user: "), IMAGE, text(between), SOUND, IMAGE)
    ]


def test_a_quotation_without_media_is_plain_text():
    assert quote("{prompt} {x} {prompt}", [user(text("a"), text("b"))]) == "ab {x} ab"
    assert quote("Rate {response}", [user(IMAGE)], response="it") == "Rate it"
