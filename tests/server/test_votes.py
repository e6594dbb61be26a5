"""An agent in front of a vote gets the action that most samples chose."""

import json
from itertools import cycle

import pytest

from scaffold import Generation, ToolCall, Worker
from scaffold.controllers import Cascade, LeadVote, MajorityVote
from tests.server.harness import serving

GO = {"name": "go", "parameters": {"type": "object"}}
METHODS = [MajorityVote(n=3), LeadVote(), Cascade(MajorityVote(n=3), LeadVote(), confidence=0.6)]
RARE, COMMON = {"to": "left", "by": 1}, {"to": "right", "by": 1}


class Waverer(Worker):
    """Its first call is the rare one. The others agree, but for their ids and the keys' order."""

    def __init__(self):
        self.calls = enumerate(cycle([RARE, *[COMMON, dict(reversed(COMMON.items()))] * 9]))

    async def run_task(self, task):
        number, arguments = next(self.calls)
        if task.json_schema is not None:
            return Generation(text=json.dumps({"name": "go", "arguments": arguments}))
        call = ToolCall(name="go", arguments=arguments, id=f"call_{number}")
        return Generation(text="", tool_calls=[call], finish_reason="tool_calls")


@pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_both_routes_hand_over_the_voted_call(method, tool_choice):
    with serving(Waverer(), {"sample": method}) as site:
        tools = [{"type": "function", "function": GO}]
        [choice] = site.chat("?", tools=tools, tool_choice=tool_choice).choices
    with serving(Waverer(), {"sample": method}) as site:
        tools = [{"type": "function", **GO}]
        *_, completed = site.respond("?", tools=tools, tool_choice=tool_choice, stream=True)
    calls = [*(call.function for call in choice.message.tool_calls), *completed.response.output]
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("go", COMMON)] * 2
    assert 0.5 < choice.scaffold["confidence"] == completed.response.scaffold["confidence"] < 1
