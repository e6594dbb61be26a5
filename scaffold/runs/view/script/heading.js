// The top of the page: what was run, and a link to each run.

import { facts, h, set } from "../../../core/trace/page/dom.js";
import { asText, count, percent } from "../../../core/trace/page/format.js";
import { linkTo } from "./route.js";
import { accuracy } from "./run.js";

/** Without a `run`, it is the heading of the overview. */
export function heading({ title, report, runs }, run) {
  const distinct = (values) => [...new Set(values.filter(Boolean))].join(", ");
  const { model, ...settings } = run
    ? { ...run.settings, model: run.model }
    : report?.settings ?? {};
  const methods = run ? [run] : report?.results ?? runs;
  const models = asText(model) || (run ? "" : distinct(runs.map((each) => each.model)));
  const name = h(
    "h1",
    h("span", distinct(methods.map((each) => each.method)) || "No requests"),
    models && [" ", h("span.quiet", "on"), " ", h("span", models)],
    " ",
    h("code.file", run?.file ?? title),
  );
  const given = Object.entries(run || !report ? settings : { input: report.input, ...settings });
  const began = run?.time &&
    new Date(1000 * run.time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  return [
    name,
    facts("facts", [...given.map(([key, value]) => [key, asText(value)]), [
      "began",
      began || null,
    ]]),
  ];
}

export function runLinks({ report, runs }, hasOverview) {
  const links = runs.map((run) => {
    const share = accuracy(run.requests);
    const figure = share == null ? `(${count(run.requests.length)})` : percent(share);
    return linkTo("", { run: run.id }, run.label, " ", h("span.quiet", figure));
  });
  const overview = hasOverview && linkTo("", { view: "overview" }, report ? "Overview" : "Compare");
  const nav = set(h("nav.tabs", overview, links), { "aria-label": "Runs", hidden: !hasOverview });
  nav.mark = (run) => {
    for (const link of nav.children) {
      const isHere = link === (links[runs.indexOf(run)] ?? overview);
      set(link, { "aria-current": isHere && "page" });
      if (isHere) link.scrollIntoView({ block: "nearest", inline: "nearest" });
    }
  };
  return nav;
}
