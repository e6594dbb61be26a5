"""The notes that a journal from before `note` would have had, as far as its tasks tell them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from scaffold.controllers.answers import same_answer
from scaffold.core.trace.shown import add_candidates
from scaffold.core.trace.snapshot import Node, StoredNote
from scaffold.runs.view.attempts import Attempt, whole


class _Step(NamedTuple):
    """A step of a search. `text` is the `prefix` with what the task at `path` added."""

    path: list[int]
    depth: int
    prefix: str
    text: str
    score: object
    done: object


def add_notes(attempt: Attempt) -> None:
    root, controller = attempt.nodes[0], attempt.start["controller"]
    if "notes" in root or not isinstance(root.get("result"), Mapping):
        return
    if controller == "ToolUse":
        _add_conversation(attempt)
    elif controller in ("BeamSearch", "DiverseTreeSearch", "MCTS", "ParticleFilter"):
        _add_search(attempt)
    if "notes" not in root:
        add_candidates(root, attempt.nodes, 0)
        if "notes" in root and controller in ("MajorityVote", "AdaptiveVote"):
            _add_tally(root["notes"][0], root["result"])


def _add_tally(note: StoredNote, output: Mapping[str, Any]) -> None:
    """The votes counted again. They are shown only if they give the stored confidence."""
    groups: list[dict[str, Any]] = []
    for place, sample in enumerate(note["samples"]):
        if (answer := sample.get("answer")) is not None:
            group = next((each for each in groups if _same(each["answer"], answer)), None)
            if group is None:
                groups.append(group := {"answer": answer, "weight": 0, "samples": []})
            group["weight"] += 1
            group["samples"].append({"$sample": place})
    weights = [group["weight"] for group in groups]
    if weights and max(weights) / sum(weights) == output.get("confidence"):
        note["title"], note["facts"]["tally"] = "Vote", groups


def _same(one: Any, other: Any) -> bool:
    return bool(one == other or same_answer(one, other))


def _add_conversation(attempt: Attempt) -> None:
    tasks = {tuple(node["path"]): node for node in attempt.nodes}
    turns = [node for node in attempt.nodes if len(node["path"]) == 2 and _reply(node) is not None]
    chat = whole(tasks, turns[-1], "prompt") if turns else None
    if isinstance(chat, list):
        reply = turns[-1]["result"]
        last = {"content": reply["text"], "reasoning_content": reply.get("reasoning")}
        messages = [*chat, {"role": "assistant", **last, "tool_calls": reply.get("tool_calls")}]
        attempt.nodes[0]["notes"] = [StoredNote(title="Conversation", facts={"messages": messages})]


def _add_search(attempt: Attempt) -> None:
    """A step's parent is the one, a depth above, whose text its task continues."""
    root, steps = attempt.nodes[0], sorted(_steps(attempt), key=lambda step: step.depth)
    output, parents = root["result"], {}
    for place, step in enumerate(steps):
        above = (at for at, other in enumerate(steps) if other.depth == step.depth - 1)
        parents[place] = next((at for at in above if steps[at].text.startswith(step.prefix)), None)
    answer = str(output.get("text")).strip()
    scored = [at for at, step in enumerate(steps) if step.score == output.get("score")]
    chosen = next((at for at in reversed(scored) if answer in steps[at].text), None)
    if chosen is not None:
        tree = [
            {
                "parent": parents[at],
                "score": step.score,
                "kept": step.done,
                "sample": {"$sample": at},
            }
            for at, step in enumerate(steps)
        ]
        samples = [{"path": step.path, "text": {"$text": [step.path, "text"]}} for step in steps]
        note = StoredNote(title="Search", facts={"tree": tree, "chosen": chosen}, samples=samples)
        add_candidates(root, attempt.nodes, 0)
        root["notes"] = [note, *root.get("notes", [])]


def _steps(attempt: Attempt) -> Iterator[_Step]:
    tasks = {tuple(node["path"]): node for node in attempt.nodes}
    for node in attempt.nodes:
        task = tasks.get((*node["path"], 0, 0), node)
        match node.get("result"), _reply(task):
            case {"output": {"score": score}, "depth": int(depth), "done": done}, str(reply):
                prefix = str(whole(tasks, task, "prefix") or "")
                yield _Step(task["path"], depth, prefix, prefix + reply, score, done)


def _reply(node: Node) -> str | None:
    """All that a generation wrote."""
    result = node.get("result")
    if node["name"] != "GenerationTask" or not isinstance(result, Mapping) or "text" not in result:
        return None
    return str(result.get("raw_text", result["text"]))
