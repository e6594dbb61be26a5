// Long texts, replies and conversations.

import { confidenceCurve } from "./confidence.js";
import { badge, button, fill, fold, h } from "./dom.js";
import { asText, counted, isRecord, opening } from "./format.js";

const HEAD = 900, TAIL = 500;

/** A text. A long one shows its two ends at first, since answers stand at the end. */
export function said(value, tone = "") {
  const text = asText(value), block = h(`div.said.${tone}`), hidden = text.length - HEAD - TAIL;
  if (hidden < HEAD) return fill(block, text || h("span.quiet", "(empty)"));
  const more = button("gap", `Show ${counted(hidden, "more character")}`, () => {
    fill(block, text).tabIndex = -1;
    block.focus({ preventScroll: true });
  });
  return fill(block, text.slice(0, HEAD), more, text.slice(-TAIL));
}

/** A text that stays out of the way until it is asked for. */
export function aside(spec, label, text) {
  const size = h("span.quiet", counted(text.length, "character"));
  return fold(`aside.${spec}`, [label, " ", size], () => said(text));
}

/** What a task or a generator gave: its thoughts, text, tool calls and confidence. */
export function reply({ result, confidence = null }) {
  if (!isRecord(result) || !("text" in result)) return result != null && said(result);
  const calls = toolCalls(result.tool_calls);
  return [
    result.reasoning ? aside("thoughts", "Thoughts", asText(result.reasoning)) : null,
    result.text != null && (result.text !== "" || !calls.length) && said(result.text),
    calls,
    confidence && confidenceCurve(confidence, asText(confidence.text ?? result.text)),
  ];
}

export function isChat(value) {
  return Array.isArray(value) && value.length > 0 &&
    value.every((item) => isRecord(item) && "role" in item);
}

/** A prompt, which is a chat or anything else. */
export function asked(prompt) {
  return isChat(prompt) ? conversation(prompt) : said(prompt);
}

export function conversation(messages) {
  const tools = new Map(); // Names, by the id of their call.
  const turns = messages.map((message) => {
    const role = asText(message.role), text = contentText(message.content);
    for (const call of listOf(message.tool_calls)) tools.set(call?.id, callOf(call).name);
    if (role === "system" || role === "developer") {
      const summary = [role, h("span.line.quiet", opening(text))];
      return h("li.turn.system", fold("aside", summary, () => said(text)));
    }
    const tone = ["user", "assistant", "tool"].includes(role) ? role : "";
    const tool = role === "tool" && (tools.get(message.tool_call_id) ?? asText(message.name));
    const hasFailed = role === "tool" && text.startsWith("Error: ");
    const result = { text, reasoning: message.reasoning_content, tool_calls: message.tool_calls };
    const speaker = h(
      "div.speaker",
      role,
      tool && h("code", tool),
      hasFailed && badge("bad", "failed"),
    );
    return h(`li.turn.${tone}`, speaker, reply({ result }));
  });
  return h("ol.chat", turns);
}

/** A picture or a sound is named, and never loaded. */
function contentText(content) {
  if (!Array.isArray(content)) return asText(content);
  return content.map((part) => asText(part?.text ?? (part?.type ? `[${part.type}]` : part))).join(
    "\n",
  );
}

function toolCalls(calls) {
  return listOf(calls).map(callOf).map(({ name, input }) =>
    h("div.call", h("span.quiet", "calls "), h("code", name), said(input))
  );
}

/** From OpenAI's form, or from a `ToolCall`. */
function callOf(call) {
  const named = call?.function ?? call;
  return { name: asText(named?.name), input: named?.arguments ?? {} };
}

function listOf(value) {
  return Array.isArray(value) ? value : [];
}
