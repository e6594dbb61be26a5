// How sure the model was along a text. A slider over the curve picks a stretch to read.

import { fill, h, set } from "./dom.js";
import { count } from "./format.js";

const CONTEXT = 80, LONGEST_STRETCH = 400;

export function confidenceCurve({ tokens, step, lengths, percents }, text) {
  const width = percents.length, starts = [0];
  for (const length of lengths) starts.push(starts.at(-1) + length);
  const top = percents.map((each, at) => (each == null ? "" : `L${at + 0.5},${100 - each}`)).join(
    "",
  );
  const first = 100 - percents.find((each) => each != null);
  const last = 100 - percents.findLast((each) => each != null);
  const outline = `M0,${first}${top}L${width},${last}`;
  const cursor = set(h("line.cursor"), { y1: 0, y2: 100 });
  const drawing = set(
    h(
      "svg",
      set(h("path.area"), { d: `${outline}V100H0Z` }),
      set(h("path.edge"), { d: outline }),
      cursor,
    ),
    { viewBox: `0 0 ${width} 100`, preserveAspectRatio: "none", "aria-hidden": true },
  );
  const slider = set(h("input"), {
    type: "range",
    max: width - 1,
    "aria-label": "Place in the text",
  });
  const reading = h("span"), excerpt = h("div.excerpt");

  function pick(at) {
    const from = at * step + 1, to = Math.min(tokens, (at + 1) * step);
    const place = from === to ? `Token ${count(from)}` : `Tokens ${count(from)} to ${count(to)}`;
    const label = `${place} of ${count(tokens)}: ${percents[at] ?? "unknown "}%`;
    const [start, end] = starts.slice(at, at + 2),
      shownEnd = Math.min(end, start + LONGEST_STRETCH);
    slider.value = at;
    set(slider, { "aria-valuetext": label });
    set(cursor, { x1: at + 0.5, x2: at + 0.5 });
    fill(reading, label);
    fill(
      excerpt,
      start > CONTEXT && "…",
      text.slice(Math.max(0, start - CONTEXT), start),
      h("mark", text.slice(start, shownEnd)),
      shownEnd === end && text.slice(end, end + CONTEXT),
      shownEnd + CONTEXT < text.length && "…",
    );
  }

  slider.addEventListener("input", () => pick(Number(slider.value)));
  pick(percents.indexOf(Math.min(...percents.filter((each) => each != null))));
  const caption = h("figcaption", h("b", "Confidence"), reading);
  return h("figure.confidence", caption, h("div.chart", drawing, slider), excerpt);
}
