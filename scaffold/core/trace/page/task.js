// All that is known of one task. What it shares with the request or an earlier task is folded.

import { facts, fold, h } from "./dom.js";
import { asText, counted, isRecord, rounded, usageFacts } from "./format.js";
import { aside, asked, reply, said } from "./text.js";

// These repeat what the model wrote before, which the tasks that wrote it show.
const FOLDED = new Map([
  ["system", "System message"],
  ["prefix", "Text that it continues"],
  ["response", "Text that it scores"],
  ["steps", "Steps that it scores"],
  ["continuation", "Text that it scores"],
  ["tools", "Tools"],
  ["json_schema", "Schema"],
]);
const IN_REPLY = new Set(["text", "reasoning", "tool_calls"]);

export function taskDetails(trace, node) {
  const { prompt: _, ...fields } = node.task, given = Object.keys(fields);
  const wholeOf = (name) => {
    const start = node.repeats?.[name] ? trace.repeated(node, name) : undefined;
    if (start === null) return `[The journal lacks the start.] ${asText(fields[name])}`;
    return asText(start ? start.concat(fields[name]) : fields[name]);
  };
  const listed = (name) => (node.repeats?.[name] ? wholeOf(name) : rounded(fields[name]));
  const result = isRecord(node.result) ? node.result : {};
  return [
    "prompt" in node.task && ownPrompt(trace, node),
    given.filter((name) => FOLDED.has(name)).map((name) =>
      aside("shared", FOLDED.get(name), wholeOf(name))
    ),
    (!isRecord(node.result) || "text" in result || node.confidence) &&
    reply({
      ...node,
      result: node.confidence ? { text: node.confidence.text, ...result } : node.result,
    }),
    node.error != null && said(node.error, "error"),
    facts("facts", [
      ...Object.entries(result)
        .filter(([name]) => !("text" in result && IN_REPLY.has(name)))
        .map(([name, value]) => [name, rounded(value)]),
      ...given.filter((name) => !FOLDED.has(name)).map((name) => [name, listed(name)]),
      ["worker", node.worker],
      ["model", node.model],
      ...(node.usage ? usageFacts(node.usage) : []),
      ["path", node.path.join(".")],
    ]),
  ];
}

/** A prompt that is not the request's. Only its new part is open. */
function ownPrompt(trace, node) {
  const { prompt } = node.task, repeat = node.repeats?.prompt;
  const unit = typeof prompt === "string" ? "character" : "item";
  const start = () => asked(trace.repeated(node, "prompt") ?? "The journal lacks this part.");
  return h(
    "div.given",
    h("h4", "Its prompt"),
    repeat &&
      fold(
        "aside.shared",
        `Starts with ${counted(repeat.count, unit)} of an earlier prompt`,
        start,
      ),
    (!repeat || prompt?.length > 0) && asked(prompt),
  );
}
