"""The notes that a journal from before `note` would have had, as far as its tasks tell them."""

import re
from collections.abc import Mapping
from typing import Any

from scaffold.controllers.answers import same_answer
from scaffold.core.trace.shown import add_candidates
from scaffold.core.trace.snapshot import Node, StoredNote
from scaffold.runs.view.attempts import Attempt, whole

_SCORED = re.compile(r"Step \d+, scored (-?[\d.]+(?:e[-+]\d+)?):")


def add_notes(attempt: Attempt) -> None:
    root, controller = attempt.nodes[0], attempt.start["controller"]
    if "notes" in root or not isinstance(root.get("result"), Mapping):
        return
    if controller == "ToolUse":
        _add_conversation(attempt)
    elif any(node["name"] == "Tree._step" for node in attempt.nodes if len(node["path"]) <= 6):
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
    """A step's parent is the one whose text its task continues."""
    root, tasks = attempt.nodes[0], {tuple(node["path"]): node for node in attempt.nodes}
    steps: list[dict[str, Any]] = []
    samples, places, chosen = [], dict[str, int](), None
    written = [
        (prefix, node, task)
        for node in attempt.nodes
        if node["name"] == "Tree._step" and node["status"] == "done"
        if _reply(task := tasks.get((*node["path"], 0, 0), node)) is not None
        if isinstance(prefix := whole(tasks, task, "prefix") or "", str)
    ]
    for prefix, node, task in sorted(written, key=lambda step: len(step[0])):
        if prefix and prefix.strip() not in places:
            return  # Such as a vote over searches, or a separator of the user's.
        parent, text = places.get(prefix.strip()) if prefix else None, str(_reply(task))
        if parent is not None:
            steps[parent]["kept"] = True
        score = _SCORED.match(str(node.get("result")))
        for end in {text, text.lstrip().partition("\n\n")[0]}:
            places.setdefault((prefix + text[: text.find(end) + len(end)]).strip(), len(steps))
        if chosen is None and (prefix + text).strip().endswith(
            str(root["result"].get("text")).strip()
        ):
            chosen = len(steps)
        step = {
            "parent": parent,
            "score": score and float(score[1]),
            "sample": {"$sample": len(steps)},
        }
        is_end = (
            task["result"].get("finish_reason", "stop") == "stop" and "\n\n" not in text.strip()
        )
        steps.append(step | {"text": {"$text": [task["path"], "text"]}, "kept": is_end})
        samples.append({"path": task["path"]})
    if chosen is not None:
        add_candidates(root, attempt.nodes, 0)
        note = StoredNote(title="Search", facts={"tree": steps, "chosen": chosen}, samples=samples)
        root["notes"] = [note, *root.get("notes", [])]


def _reply(node: Node) -> str | None:
    """All that a generation wrote."""
    result = node.get("result")
    if node["name"] != "GenerationTask" or not isinstance(result, Mapping) or "text" not in result:
        return None
    return str(result.get("raw_text", result["text"]))
