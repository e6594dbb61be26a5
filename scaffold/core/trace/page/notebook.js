// The entry point of the frame that a notebook shows for one result.

import { facts, h, stored } from "./dom.js";
import { opening } from "./format.js";
import { costFacts, requestSections } from "./request.js";
import { Trace } from "./trace.js";

const only = new Trace(stored("trace"));
const figures = [
  ["Answer", opening(only.root.result?.answer)],
  ...costFacts(only.root.total, only.seconds),
];
document.body.append(
  h("main.request", h("h2", only.root.name), facts("figures", figures), requestSections(only)),
);
