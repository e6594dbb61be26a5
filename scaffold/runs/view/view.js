"use strict";

const PAGE = 100;
const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");
const seconds = (value) => (value >= 1 ? `${value.toFixed(1)} s` : `${Math.round(1000 * value)} ms`);

const requests = [...document.querySelectorAll('script[type="application/json"]')]
  .map((script) => JSON.parse(script.textContent))
  .sort((a, b) => a.time - b.time)
  .map((request, index) => ({ ...request, number: index + 1 }));
let matches = [];

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function row(request) {
  const outcome = request.status === "unfinished" ? request.status : request.outcome;
  const cells = [
    request.number, request.prompt, outcome,
    number(request.calls), number(request.tokens), seconds(request.seconds),
  ];
  const summary = element("summary", ...cells.map((cell) => element("span", cell)));
  summary.className = "columns";
  const details = element("details", summary);
  details.className = "request";
  details.dataset.status = request.status;
  // `html` was escaped when the page was written.
  const fill = () => details.insertAdjacentHTML("beforeend", request.html);
  details.addEventListener("toggle", fill, { once: true });
  return details;
}

function searchText(request) {
  request.text ??= request.html
    .replace(/<[^>]*>/g, " ")
    .replace(/&(lt|gt|amp);/g, (_, name) => ({ lt: "<", gt: ">", amp: "&" })[name])
    .replace(/\s+/g, " ")
    .toLowerCase();
  return request.text;
}

function showMore() {
  const list = byId("list");
  const from = list.childElementCount;
  list.append(...matches.slice(from, from + PAGE).map(row));
  const shown = list.childElementCount;
  byId("count").textContent = `${number(shown)} of ${number(matches.length)} requests`;
  byId("more").hidden = shown === matches.length;
}

function filter() {
  const query = byId("search").value.trim().replace(/\s+/g, " ").toLowerCase();
  const status = byId("status").value;
  const order = byId("sort").value;
  matches = requests.filter(
    (request) =>
      (!status || request.status === status) && (!query || searchText(request).includes(query)),
  );
  if (order) matches.sort((a, b) => b[order] - a[order]);
  byId("list").replaceChildren();
  showMore();
}

function showTotals() {
  const sum = (name) => requests.reduce((total, request) => total + request[name], 0);
  const totals = { requests: requests.length };
  for (const status of ["done", "failed", "cancelled", "unfinished"]) {
    const count = requests.filter((request) => request.status === status).length;
    if (count) byId("status").append(new Option(`${status} (${number(count)})`, status));
    if (count && status !== "done") totals[status] = count;
  }
  totals.calls = sum("calls");
  totals["cancelled tasks"] = sum("cancelled");
  totals["generated tokens"] = sum("tokens");
  for (const [name, total] of Object.entries(totals)) {
    byId("totals").append(element("div", element("dt", name), element("dd", number(total))));
  }
}

for (const id of ["search", "status", "sort"]) byId(id).addEventListener("input", filter);
byId("more").addEventListener("click", showMore);
showTotals();
filter();
