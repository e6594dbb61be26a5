// Which of a run's requests the address asks for, and the controls that change that.

import { button, fill, h, set } from "../../../core/trace/page/dom.js";
import { count } from "../../../core/trace/page/format.js";
import { OUTCOMES } from "./columns.js";
import { menu, routedInput, routedMenu } from "./controls.js";
import { patternFor, writtenIn } from "./find.js";
import { go, route } from "./route.js";

const MOST_SUGGESTED = 100;
const ORDER = new Intl.Collator("en", { numeric: true });

export function selected(run, columns) {
  const place = route(), pattern = patternFor(place.get("q") ?? "");
  const tests = [
    OUTCOMES.find(([name]) => name === place.get("show"))?.[2],
    ...conditions(columns).map(([column, wanted]) => condition(run, column, wanted)),
    pattern && ((request) => pattern.test(writtenIn(request))),
  ].filter(Boolean);
  const found = run.requests.filter((request) => tests.every((test) => test(request)));
  const { column, sign } = sorting(columns);
  return column ? found.sort((a, b) => sign * compare(column.value(a), column.value(b))) : found;
}

export function sorting(columns) {
  const order = route().get("sort") ?? "";
  const column = columns.find(({ id }) => id === order.replace(/^-/, ""));
  return { column, sign: order.startsWith("-") ? -1 : 1 };
}

/** Pairs of a column and what the address wants of it. */
export function conditions(columns) {
  const place = route();
  return columns.map((column) => [column, place.get(`where.${column.id}`)]).filter(([, wanted]) =>
    wanted
  );
}

export function filterBar(run, columns) {
  const search = routedInput(() => "q", "Search", "Search prompts, samples and errors");
  const outcomes = OUTCOMES
    .map(([name, label, test]) => ({ name, label, number: run.requests.filter(test).length }))
    .filter(({ number }) => number)
    .map(({ name, label, number }) => [name, `${label} (${count(number)})`]);
  const show = routedMenu("show", "Show", [["", "All requests"], ...outcomes]);
  const orders = columns.slice(1).flatMap((
    { id, label },
  ) => [[id, `${label} ↑`], [`-${id}`, `${label} ↓`]]);
  const sort = routedMenu("sort", "Sort by", [
    ["", "First to last"],
    ["-number", "Last to first"],
    ...orders,
  ]);
  const which = menu("Filter by column", [
    ["", "Filter by…"],
    ...columns.map(({ id, label }) => [id, label]),
  ]);
  const wanted = routedInput(() => `where.${which.value}`, "Value of the column", "text, >5 or <5");
  const suggestions = set(h("datalist"), { id: "values" }), chips = h("div.chips");
  set(wanted, { list: "values" });
  search.id = "search";

  const bar = set(h("div.filters", search, show, sort, which, wanted, suggestions, chips), {
    role: "search",
  });
  bar.sync = () => {
    for (const control of [search, show, sort, wanted]) control.sync();
    wanted.hidden = !which.value;
    fill(
      chips,
      conditions(columns).map(([{ id, label }, value]) => {
        const remove = () => {
          go({ [`where.${id}`]: null, page: null });
          which.focus();
        };
        return set(button("chip", `${label}: ${value} ×`, remove), {
          "aria-label": `Remove the filter on ${label}`,
        });
      }),
    );
  };
  which.addEventListener("change", () => {
    const column = columns.find(({ id }) => id === which.value);
    const values = [...new Set(column && !column.format ? run.requests.map(column.value) : [])];
    fill(
      suggestions,
      values.length <= MOST_SUGGESTED && values.sort(compare).map((value) => h("option", value)),
    );
    bar.sync();
  });
  return bar;
}

/** ">5" and "<5" compare numbers. A value that some row has must match whole, and any other in part. */
function condition(run, { value }, wanted) {
  const [, sign, bound] = /^([<>]=?)\s*(-?[\d.]+)$/.exec(wanted.trim()) ?? [];
  if (sign) {
    return (request) => {
      const gap = value(request) === "" ? NaN : value(request) - Number(bound);
      return (sign[0] === ">" ? gap > 0 : gap < 0) || (sign.length > 1 && gap === 0);
    };
  }
  const text = wanted.toLowerCase(), cell = (request) => String(value(request)).toLowerCase();
  const isWhole = run.requests.some((request) => cell(request) === text);
  return (request) => (isWhole ? cell(request) === text : cell(request).includes(text));
}

/** Numbers come before texts, and empty cells last. */
function compare(a, b) {
  const kind = (value) => (value === "" ? 2 : Number(Number.isNaN(Number(value))));
  return kind(a) - kind(b) || (kind(a) ? ORDER.compare(a, b) : a - b);
}
