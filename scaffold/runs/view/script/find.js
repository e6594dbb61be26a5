// Searches what models and users wrote, and never the page's own labels.

import { h, stored } from "../../../core/trace/page/dom.js";

// The fields of a task or a result whose values are the library's own words.
const OURS = new Set([
  "finish_reason",
  "scale",
  "role",
  "type",
  "id",
  "tool_call_id",
  "fn",
  "left_out",
]);
const AROUND = 40, IDLE_MS = 25;

/** A pattern for the text, in any case and with any white space. Null for an empty one. */
export function patternFor(query) {
  const words = query.trim().split(/\s+/).map((word) =>
    word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")
  );
  return words[0] ? new RegExp(words.join("\\s+"), "i") : null;
}

export function writtenIn(request) {
  if (request.written == null) {
    const texts = new Set([request.answer, request.text, request.expected, ...request.cells ?? []]);
    if (request.trace == null) texts.add(request.gist);
    else {
      const { prompt, nodes } = stored(request.trace);
      collect(prompt, texts);
      for (const { task, result, error, notes } of nodes) {
        collect([task, error, notes?.map((note) => note.samples)], texts);
        collect(
          notes?.map(({ facts }) => facts.messages ?? facts.tree?.map?.((step) => step?.text)),
          texts,
        );
        if (task || result?.text != null || result === nodes[0].result) collect(result, texts);
      }
    }
    request.written = [...texts].filter(Boolean).join(" ¦ ");
  }
  return request.written;
}

/** Read the requests while the page is idle, so that the first search need not. */
export function prepareSearch(requests, from = 0) {
  const end = performance.now() + IDLE_MS;
  while (from < requests.length && performance.now() < end) writtenIn(requests[from++]);
  if (from < requests.length) setTimeout(prepareSearch, 0, requests, from);
}

/** The first match with the words around it, unless the question shows one. */
export function matchIn(request, pattern) {
  const text = writtenIn(request), found = !pattern.test(request.question) && pattern.exec(text);
  if (!found) return null;
  const start = found.index, end = start + found[0].length;
  const before = text.slice(Math.max(0, start - AROUND), start).split(" ¦ ").at(-1);
  const after = text.slice(end, end + 3 * AROUND).split(" ¦ ")[0];
  return h("div.match.line.quiet", "…", before, h("mark", found[0]), after);
}

/** Mark the matches in the texts that are drawn. */
export function highlight(pattern) {
  const marks = new Highlight(), every = pattern && new RegExp(pattern, "gi");
  for (const block of every ? document.querySelectorAll(".said, a.question") : []) {
    for (const text of block.childNodes) {
      for (const found of text instanceof Text ? text.data.matchAll(every) : []) {
        const [startOffset, endOffset] = [found.index, found.index + found[0].length];
        marks.add(
          new StaticRange({ startContainer: text, endContainer: text, startOffset, endOffset }),
        );
      }
    }
  }
  CSS.highlights.set("found", marks);
}

function collect(value, texts) {
  if (typeof value === "string") texts.add(value);
  else if (Array.isArray(value)) { for (const item of value) collect(item, texts); }
  else if (typeof value === "object" && value && !value.$text) {
    for (const name in value) if (!OURS.has(name)) collect(value[name], texts);
  }
}
