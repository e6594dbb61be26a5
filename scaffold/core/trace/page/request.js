// One request, from its result down to its tasks.

import { facts, fold, h, section } from "./dom.js";
import { asText, counted, duration, isRecord, rounded, usageFacts } from "./format.js";
import { noteSections } from "./notes.js";
import { asked, isChat, reply, said } from "./text.js";
import { timeline } from "./timeline.js";

const IN_OUTPUT = new Set(["text", "reasoning", "tool_calls", "answer"]);

/** `grades` maps samples to whether they are right. */
export function requestSections(trace, grades = new Map()) {
  const { root } = trace, notes = noteSections(trace, root, grades);
  const number = trace.nodes.filter((node) => node.task).length;
  const tasks = fold(
    "tasks",
    [h("h3", "Timeline"), h("span.quiet", counted(number, "task"))],
    () => timeline(trace, root, (node) => noteSections(trace, node)),
  );
  return [
    !opensConversation(trace) && section("prompt", "Prompt", asked(trace.prompt)),
    root.error != null && section("output", "Error", said(root.error, "error")),
    notes,
    root.result != null && section("output", "Output", output(trace)),
    h("section", notes.length && root.error == null ? tasks : tasks.unfold()),
  ];
}

export function costFacts(usage, seconds) {
  return [...usageFacts(usage), ["Time", seconds != null && duration(seconds)]];
}

/** Whether a noted conversation shows the prompt already. */
function opensConversation(trace) {
  const { prompt } = trace;
  const turns = isChat(prompt) ? prompt : [{ content: prompt }];
  return trace.notesOf(trace.root).some(({ facts: { messages } }) =>
    isChat(messages) &&
    turns.every((turn, at) => asText(turn.content) === asText(messages[at]?.content))
  );
}

function output(trace) {
  const { result } = trace.root, hasText = isRecord(result) && "text" in result;
  const more = hasText ? Object.entries(result).filter(([name]) => !IN_OUTPUT.has(name)) : [];
  return [
    reply(trace.writerOf(hasText ? result.text : result) ?? trace.root),
    facts("facts", more.map(([name, value]) => [name, rounded(value)])),
  ];
}
