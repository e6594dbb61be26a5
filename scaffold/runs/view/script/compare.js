// The questions on which two runs differ, side by side.

import { batched, fill, h, set, stored } from "../../../core/trace/page/dom.js";
import { count, counted } from "../../../core/trace/page/format.js";
import { gradeBadge } from "../../../core/trace/page/samples.js";
import { said } from "../../../core/trace/page/text.js";
import { isGraded } from "./columns.js";
import { routedMenu } from "./controls.js";
import { flags } from "./list.js";
import { linkTo } from "./route.js";
import { accuracy } from "./run.js";

const outcome = (request) => request.answer || request.gist;
/** @type {Record<string, [string, (a: any, b: any) => unknown]>} */
const DIFFERENCES = {
  grades: ["Graded differently", (a, b) => a.correct != null && b.correct === !a.correct],
  first: ["Only the first is right", (a, b) => a.correct && b.correct === false],
  second: ["Only the second is right", (a, b) => b.correct && a.correct === false],
  answers: ["Answered differently", (a, b) => outcome(a) !== outcome(b)],
};

/** At first it sets the first run beside the most accurate of the others. */
export function comparison(runs) {
  const options = runs.map((run) => [run.id, run.label]);
  const best = runs.slice(1).reduce((
    a,
    b,
  ) => (accuracy(b.requests) >= accuracy(a.requests) ? b : a));
  const kinds = Object.entries(DIFFERENCES).slice(runs.filter(isGraded).length > 1 ? 0 : -1);
  const menus = [
    routedMenu("a", "First run", options),
    routedMenu("b", "Second run", options, best.id),
    routedMenu("differ", "Difference", kinds.map(([name, [label]]) => [name, label])),
  ];
  const tally = set(h("p.quiet"), { role: "status" }), cards = h("div");
  const bar = h("div.filters", menus[0], h("span.quiet", "and"), menus.slice(1));
  const view = h("section.compare", h("h2", "Where two differ"), bar, tally, cards);
  let drawn;
  view.sync = () => {
    for (const each of menus) each.sync();
    const wanted = menus.map(({ value }) => value).join("\n");
    if (wanted === drawn) return;
    drawn = wanted;
    const sides = menus.slice(0, 2).map(({ value }) => runs.find((run) => run.id === value));
    const pairs = paired(sides[0], sides[1]), test = DIFFERENCES[menus[2].value][1];
    const differing = pairs.filter(([a, b]) => test(a, b));
    const only = (side) => count(pairs.filter(([a, b]) => DIFFERENCES[side][1](a, b)).length);
    fill(
      tally,
      `${count(differing.length)} of ${counted(pairs.length, "shared question")}.`,
      sides.every(isGraded) &&
        ` Only ${sides[0].label} is right on ${only("first")}, and only ${sides[1].label} on ${
          only("second")
        }.`,
    );
    fill(cards, batched("ol.pairs", differing, (pair) => pairCard(sides, pair), 20));
  };
  return view;
}

/** By their prompts, or by their places where a journal is missing. */
function paired(one, other) {
  const hasKeys = [one, other].every((run) => run.requests.some((request) => request.key != null));
  const name = (request) => (hasKeys ? request.key ?? request : request.number);
  const twins = new Map(other.requests.map((request) => [name(request), request]));
  return one.requests.map((request) => [request, twins.get(name(request))]).filter(([, twin]) =>
    twin
  );
}

function pairCard(sides, pair) {
  const { number, question, expected } = pair[0];
  const halves = pair.map((request, at) => {
    const result = request.trace == null ? null : stored(request.trace).nodes[0].result;
    return h(
      "div.side",
      h(
        "div.title",
        linkTo("", { run: sides[at].id, request: request.number }, sides[at].label),
        gradeBadge(request.correct),
        h("b.line", request.answer),
        flags(request),
      ),
      said(
        request.text || (result?.text ?? result ?? request.gist),
        request.status === "failed" ? "error" : "",
      ),
    );
  });
  const heading = h("h3", h("span.number", number), h("span.grow", question));
  return h(
    "li.pair",
    heading,
    expected != null && h("p", h("span.quiet", "Expected "), h("b", expected)),
    halves,
  );
}
