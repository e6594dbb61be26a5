// One run: its filters, its list, and beside that the open request.

import { facts, fill, h, set } from "../../../core/trace/page/dom.js";
import { count, counted, percent, sumUsage, usageFacts } from "../../../core/trace/page/format.js";
import { columnsOf, isGraded } from "./columns.js";
import { requestDetail } from "./detail.js";
import { filterBar, selected } from "./filters.js";
import { highlight, patternFor, prepareSearch } from "./find.js";
import { PAGE_SIZE, pager, requestTable } from "./list.js";
import { address, route } from "./route.js";

export function runView(runs, run) {
  const columns = columnsOf(run), bar = filterBar(run, columns);
  const tally = set(h("p.count.quiet"), { role: "status" }), rows = h("div.rows");
  const steps = set(h("nav.steps"), { "aria-label": "Other requests" }), opened = h("div");
  const detail = set(h("section.detail", steps, opened), { "aria-label": "The open request" });
  const view = h("div.run", runTotals(run), h("div.list", bar, tally, rows, shortcuts()), detail);
  const pattern = () => patternFor(route().get("q") ?? "");
  let filters, found, shownPage, shown;

  view.sync = () => {
    const place = route(), open = run.requests[Number(place.get("request")) - 1];
    const focused = document.activeElement.id, wanted = address({ request: null, page: null });
    const isNewList = wanted !== filters;
    if (isNewList) [filters, found] = [wanted, selected(run, columns)];
    const at = found.indexOf(open), pages = Math.ceil(found.length / PAGE_SIZE);
    // Unless the address names a page, the list stays with the open request.
    const asked = at >= 0 ? Math.floor(at / PAGE_SIZE) + 1 : Math.floor(Number(place.get("page")));
    const page = Math.max(1, Math.min(pages, asked || 1));
    bar.sync();
    fill(tally, summary(run, found));
    if (isNewList || page !== shownPage) {
      const some = found.slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE);
      const none = !found.length &&
        h("p.none.quiet", run.requests.length ? "No request matches." : "No request has begun.");
      fill(rows, requestTable(some, columns, pattern()), none, pager(page, found.length))
        .scrollTop = 0;
      shownPage = page;
    }
    for (const row of rows.querySelectorAll("tbody tr")) {
      const isOpen = Number(row.dataset.number) === open?.number;
      set(row, { "aria-current": isOpen });
      if (isOpen) row.scrollIntoView({ block: "nearest" });
    }
    view.classList.toggle("split", open != null);
    detail.hidden = open == null;
    fill(steps, stepLinks(found, at, page));
    document.getElementById(focused)?.focus({ preventScroll: true });
    if (open !== shown) {
      fill(opened, open && requestDetail(runs, run, open));
      if (open) detail.scrollTop = document.documentElement.scrollTop = 0;
      (open ? opened.querySelector("h2") : document.getElementById(`request-${shown.number}`))
        ?.focus();
      shown = open;
    }
    highlight(pattern());
  };
  // What a fold or a button reveals may hold matches too.
  for (const type of ["toggle", "click"]) {
    detail.addEventListener(type, () => requestAnimationFrame(() => highlight(pattern())), true);
  }
  setTimeout(prepareSearch, 100, run.requests);
  return view;
}

/** With no request open, "next" is the first on the page. */
function stepLinks(found, at, page) {
  const link = (id, label, request) =>
    request
      ? set(h("a", label), { id, href: address({ request: request.number, page: null }) })
      : h("span.quiet", label);
  return [
    set(h("a", "← All requests"), {
      id: "close",
      href: address({ request: null, page: page > 1 ? page : null }),
    }),
    h("span.grow"),
    link("previous", "Previous", found[at - 1]),
    link("next", "Next", found[at >= 0 ? at + 1 : (page - 1) * PAGE_SIZE]),
  ];
}

function summary(run, found) {
  const text = `${count(found.length)} of ${counted(run.requests.length, "request")}`;
  const share = accuracy(found);
  return share == null ? text : `${text}, ${percent(share)} right`;
}

export function accuracy(requests) {
  const graded = requests.filter((request) => request.correct != null);
  return graded.length ? graded.filter((request) => request.correct).length / graded.length : null;
}

function runTotals(run) {
  const { requests } = run;
  const having = (status) => {
    const number = requests.filter((request) => request.status === status).length;
    return number > 0 && count(number);
  };
  return facts("figures.totals", [
    ["Accuracy", isGraded(run) && percent(accuracy(requests))],
    ["Requests", count(requests.length)],
    ["Failed", having("failed")],
    ["Cancelled", having("cancelled")],
    ["Unfinished", having("unfinished")],
    ...usageFacts(sumUsage(requests.map((request) => request.usage))),
  ]);
}

function shortcuts() {
  const keys = [["j", "next"], ["k", "previous"], ["Esc", "close"], ["/", "search"]];
  return h("p.keys.quiet", keys.map(([key, act]) => h("span", h("kbd", key), ` ${act}`)));
}
