// The open request: its grade first, then why its answer won, and last its row.

import { facts, h, section, set, stored } from "../../../core/trace/page/dom.js";
import { costFacts, requestSections } from "../../../core/trace/page/request.js";
import { gradeBadge } from "../../../core/trace/page/samples.js";
import { said } from "../../../core/trace/page/text.js";
import { Trace } from "../../../core/trace/page/trace.js";
import { flags } from "./list.js";
import { linkTo } from "./route.js";

export function requestDetail(runs, run, request) {
  const trace = request.trace != null && new Trace(stored(request.trace));
  const answers = [
    ["Answer", request.answer || (request.correct != null && h("span.quiet", "none found"))],
    ["Expected", request.expected],
  ];
  const cells = run.columns.map((name, at) => {
    const cell = request.cells?.[at];
    return [name, cell?.length > 60 ? said(cell) : cell];
  });
  return h(
    "article.request",
    h(
      "header",
      h(
        "div.title",
        set(h("h2", `Request ${request.number}`), { tabindex: -1 }),
        gradeBadge(request.correct),
        flags(request),
      ),
      facts("figures.answers", answers),
      facts("facts", [...costFacts(request.usage, request.seconds), [
        "Cancelled tasks",
        request.cancelled || null,
      ]]),
      inOtherRuns(runs, run, request),
    ),
    request.text != null && section("output", "Stored output", said(request.text || request.gist)),
    trace
      ? requestSections(trace, sampleGrades(trace, request))
      : h("p.quiet", "The journal lacks this request."),
    request.cells?.length > 0 && section("row", "Its row in the input", facts("facts", cells)),
  );
}

function inOtherRuns(runs, run, { key }) {
  const links = runs.filter((other) => other !== run && key != null).flatMap((other) => {
    const twin = other.requests.find((request) => request.key === key);
    if (!twin) return [];
    const mark = twin.correct != null && (twin.correct ? h("b.good", " ✓") : h("b.bad", " ✗"));
    return linkTo("chip", { run: other.id, request: twin.number }, other.label, mark);
  });
  return links.length > 0 && h("div.chips", h("span.quiet", "The same question in"), links);
}

/**
 * A row lists its samples' grades. A failed sample stands in its place there, or else at the end.
 * Where both readings fit and they disagree, no sample is marked.
 */
function sampleGrades(trace, { counted, grades }) {
  const samples = trace.notesOf(trace.root)[counted]?.facts.samples;
  if (!samples || !Array.isArray(grades) || grades.length < samples.length) return new Map();
  const whole = samples.filter((sample) => sample.error == null);
  const readings = [samples, [...whole, ...samples.filter((sample) => sample.error != null)]]
    .filter((order) => order.every((sample, at) => sample.error == null || !grades[at]))
    .map((order) => whole.map((sample) => grades[order.indexOf(sample)]));
  const agree = readings.length > 0 && readings[0].join() === readings.at(-1).join();
  return new Map(agree ? whole.map((sample, at) => [sample, readings[0][at]]) : []);
}
