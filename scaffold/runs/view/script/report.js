// An evaluation's table and curve.

import { facts, fold, h, table } from "../../../core/trace/page/dom.js";
import {
  count,
  counted,
  duration,
  money,
  percent,
  usageFacts,
} from "../../../core/trace/page/format.js";
import { accuracyPlot } from "./plot.js";
import { linkTo } from "./route.js";

const GRADES = ["Method", "Accuracy", "95% interval", "vs greedy", "95% interval", "pass@n"];

export function reportSections({ results: lines, settings, spent, questions }, runs) {
  if (!lines.length) return null;
  const name = (line, filters = {}) => {
    const run = runs.find(({ file }) => file === line.file);
    return run ? linkTo("", { run: run.id, ...filters }, line.name) : line.name;
  };
  const grades = (label, figuresOf, filters = {}) =>
    table(
      label,
      GRADES,
      lines.filter(figuresOf).map((line) => [name(line, filters), ...gradeCells(figuresOf(line))]),
    );
  const groups = Object.entries(lines[0].groups).map(([group, figures]) => {
    const label = `${settings.group_by}: ${group}`,
      filters = { [`where.row.${settings.group_by}`]: group };
    const summary = [label, h("span.quiet", counted(figures.questions, "question"))];
    return fold("aside", summary, () => grades(label, (line) => line.groups[group], filters));
  });
  const totals = [["Questions", count(questions)], ...(spent ? usageFacts(spent) : [])];
  return [
    facts("figures", totals),
    h(
      "section.results",
      h("div", h("h2", "Accuracy"), grades("Accuracy", (line) => line), groups),
      accuracyPlot(lines),
    ),
    h("section", h("h2", "What each method costs alone"), costTable(lines)),
  ];
}

function gradeCells({ accuracy, interval, vs_greedy: gain, pass_at_n: pass }) {
  const signed = (share) => (share > 0 ? "+" : "") + percent(share);
  const tone = gain?.interval[0] > 0 ? "good" : gain?.interval[1] < 0 ? "bad" : "";
  return [
    h("b", percent(accuracy)),
    h("span.quiet", interval.map(percent).join(" to ")),
    gain && h(`span.${tone}`, signed(gain.value)),
    gain && h("span.quiet", gain.interval.map(signed).join(" to ")),
    percent(pass),
  ];
}

function costTable(lines) {
  const ks = [...new Set(lines.flatMap((line) => Object.keys(line.pass_at_k)))].sort((a, b) =>
    Number(a) - Number(b)
  );
  /** @type {any[]} Pairs of a heading and a function of the line. */
  const columns = [
    ["Prompt tokens", (line) => count(line.usage.prompt_tokens)],
    ["Generated tokens", (line) => count(line.usage.completion_tokens)],
    ["Per question", (line) => count(line.tokens_per_question)],
    lines.some((line) => line.usage.cost != null) && ["Cost", (line) => money(line.usage.cost)],
    ["Time", (line) => duration(line.seconds)],
    ["Failed", (line) => count(line.failed)],
    ["Failed samples", (line) => count(line.failed_samples)],
    ["Cut samples", (line) => count(line.cut_samples)],
    ...ks.map((k) => [`pass@${k}`, (line) => k in line.pass_at_k && percent(line.pass_at_k[k])]),
  ].filter(Boolean);
  const rows = lines.map((line) => [line.name, ...columns.map(([, cell]) => cell(line))]);
  return table("Costs", ["Method", ...columns.map(([label]) => label)], rows);
}
