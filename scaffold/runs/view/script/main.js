// The entry point. Every change goes through the address, and `render` draws what that says.

import { fill, h, stored } from "../../../core/trace/page/dom.js";
import { comparison } from "./compare.js";
import { heading, runLinks } from "./heading.js";
import { reportSections } from "./report.js";
import { route } from "./route.js";
import { runView } from "./run.js";

const KEYS = new Map([["j", "next"], ["k", "previous"], ["Escape", "close"], ["/", "search"]]);

const data = stored("page");
const banner = h("div.heading"), stage = h("main");
const tabs = runLinks(numbered(data), Boolean(data.report) || data.runs.length > 1);
const visited = new Map();
let current = null;

function numbered(page) {
  page.runs.forEach((run, at) => {
    run.id = run.name ?? String(at + 1);
    run.label = run.name ?? `Run ${at + 1}${run.method ? `: ${run.method}` : ""}`;
    run.requests.forEach((request, index) => (request.number = index + 1));
  });
  return page;
}

/** An evaluation opens at its overview, and anything else at its latest run. */
function wantedRun() {
  const place = route(), named = data.runs.find((run) => run.id === place.get("run"));
  return named ?? (data.report || place.has("view") ? undefined : data.runs.at(-1));
}

function overviewOf({ report, runs }) {
  const compared = runs.length > 1 && comparison(runs);
  const empty = !report && !runs.length && h("p.quiet", "No request has begun.");
  const view = h("div.overview", report && reportSections(report, runs), compared, empty);
  view.sync = () => compared && compared.sync();
  return view;
}

function render() {
  const run = wantedRun();
  const hasMoved = current?.run !== run || current == null;
  if (hasMoved) {
    if (current) current.scrolled = scrollY;
    if (!visited.has(run)) {
      visited.set(run, {
        run,
        view: run ? runView(data.runs, run) : overviewOf(data),
        scrolled: 0,
      });
    }
    current = visited.get(run);
    fill(banner, heading(data, run));
    fill(stage, current.view);
    tabs.mark(run);
  }
  current.view.sync();
  if (hasMoved && !run) scrollTo(0, current.scrolled); // Back to the pair that was being read.
  const open = run && route().has("request") && `Request ${route().get("request")}`;
  document.title = [open, data.runs.length > 1 && run?.label, data.title].filter(Boolean).join(
    " · ",
  );
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input[type=search], select")) {
    if (event.key === "Escape" && !event.target.value) event.target.blur();
    return;
  }
  const target = KEYS.has(event.key) && document.getElementById(KEYS.get(event.key));
  if (!target || (target.id === "close" && !route().has("request"))) return;
  event.preventDefault();
  if (target instanceof HTMLAnchorElement) follow(target);
  else target.focus();
}

/** At once, so that a quick second key acts on what the first has opened. */
function follow(link) {
  history.pushState(null, "", link.hash);
  render();
}

document.body.append(h("header.top", banner, tabs), stage);
addEventListener("hashchange", render);
addEventListener("keydown", onKey);
render();
