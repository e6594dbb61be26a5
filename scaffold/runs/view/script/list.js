// A page of a run's requests, as a table.

import { badge, button, h, set } from "../../../core/trace/page/dom.js";
import { count } from "../../../core/trace/page/format.js";
import { gradeBadge } from "../../../core/trace/page/samples.js";
import { isOutvoted } from "./columns.js";
import { conditions, sorting } from "./filters.js";
import { matchIn } from "./find.js";
import { address, go } from "./route.js";

export const PAGE_SIZE = 100;
const ESSENTIAL = new Set(["number", "grade", "question", "answer"]);

export function requestTable(requests, columns, pattern) {
  const { column: sorted, sign } = sorting(columns);
  const inUse = [sorted, ...conditions(columns).map(([column]) => column)];
  const drawn = columns.filter((column) => !column.hidden || inUse.includes(column));
  const kind = ({ id, format }) =>
    `${ESSENTIAL.has(id) ? `is-${id}` : "extra"}.${format ? "numeric" : ""}`;
  const headings = drawn.map((column) => {
    const isSorted = column === sorted, descends = isSorted ? sign > 0 : column.format != null;
    const sort = () => go({ sort: (descends ? "-" : "") + column.id, page: null });
    const control = set(button("sort", column.label, sort), { id: `sort-${column.id}` });
    const order = isSorted && (sign > 0 ? "ascending" : "descending");
    return set(h(`th.${kind(column)}`, control), { scope: "col", "aria-sort": order });
  });
  const rows = requests.map((request) => {
    const row = h(
      "tr",
      drawn.map((column) => h(`td.${kind(column)}`, listCell(request, column, pattern))),
    );
    row.addEventListener("click", (event) => {
      if (!event.target.closest("a") && getSelection().isCollapsed) row.querySelector("a").click();
    });
    return set(row, { "data-number": request.number });
  });
  const made = h("table.requests", h("thead", h("tr", headings)), h("tbody", rows));
  return set(made, { "aria-label": "Requests" });
}

export function pager(page, total) {
  const last = Math.ceil(total / PAGE_SIZE);
  const turn = (id, label, to) =>
    to >= 1 && to <= last
      ? set(h("a", label), { id, href: address({ page: to, request: null }) })
      : h("span.quiet", label);
  const parts = [
    turn("earlier", "← Previous", page - 1),
    h("span", `Page ${count(page)} of ${count(last)}`),
    turn("later", "Next →", page + 1),
  ];
  return last > 1 && set(h("nav.pager", parts), { "aria-label": "Pages" });
}

/** What is unusual about a request. */
export function flags(request) {
  const { status, failed, cut } = request;
  return [
    status !== "done" && badge(status === "failed" ? "bad" : "", status),
    status === "done" && failed > 0 && badge("bad", `${count(failed)} failed`),
    cut > 0 && badge("warn", `${count(cut)} cut`),
    isOutvoted(request) && badge("warn", "a sample was right"),
  ].filter(Boolean);
}

function listCell(request, { id, value, format }, pattern) {
  if (id === "grade") return gradeBadge(request.correct);
  if (id === "question") {
    const link = h("a.question", request.question.trim() || "(empty)"), marks = flags(request);
    return [
      set(link, { id: `request-${request.number}`, href: address({ request: request.number }) }),
      pattern && matchIn(request, pattern),
      marks.length > 0 && h("div.flags", marks),
    ];
  }
  if (id === "answer") {
    const lacksAnswer = request.status === "done" && request.expected != null;
    const instead = lacksAnswer ? "none" : request.gist;
    const isMissed = request.correct === false && request.expected != null;
    return [
      h(request.answer ? "b.clip" : "span.clip.quiet", request.answer || instead),
      isMissed && h("span.instead.line.quiet", `not ${request.expected}`),
    ];
  }
  return format ? format(value(request)) : h("div.line", value(request).slice(0, 200));
}
