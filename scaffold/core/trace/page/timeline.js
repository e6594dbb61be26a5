// The tasks that ran, as a tree beside a time axis.

import { badge, batched, button, fill, fold, h, set } from "./dom.js";
import { asText, count, counted, duration, isRecord, opening, rounded } from "./format.js";
import { taskDetails } from "./task.js";
import { reply, said } from "./text.js";
import { below, isCheck } from "./trace.js";

const KINDS = new Map([
  ["GenerationTask", "Generation"],
  ["RewardTask", "Reward"],
  ["ScoreTask", "Likelihood"],
  ["ToolListTask", "List of tools"],
]);
const COMPARISONS = /\b_?(first_match|all_same)$/;
const DEEPEST_INDENT = 8;

/** The tasks below a node. `notes` draws those of a branch. */
export function timeline(trace, top, notes = (_node) => null) {
  const body = h("div");
  const draw = (showsAll) => fill(body, timelineRows({ trace, notes, showsAll }, top, 0));
  const hidden = below(top).filter((node) => node.task && isBookkeeping(node)).length;
  const toggle = button("gap", `Show ${counted(hidden, "internal call")} too`, () => {
    draw(true).querySelector("summary").focus();
    toggle.remove();
  });
  const axis = h("span.axis.wide", h("span", "0"), h("span", duration(trace.seconds)));
  const head = h(
    "div.head",
    h("span.grow"),
    h("span.figure", "tokens"),
    h("span.figure", "time"),
    axis,
  );
  return h("div.timeline", set(head, { "aria-hidden": true }), draw(false), hidden > 0 && toggle);
}

export function nodeDetails(trace, node) {
  if (node.task) return taskDetails(trace, node);
  const writers = node.children.filter((child) => child.task);
  return writers.length === 1 ? taskDetails(trace, writers[0]) : timeline(trace, node);
}

/** A built-in method's comparison of answers, or an `until` that did nothing else. */
function isBookkeeping(node) {
  if (node.error != null) return false;
  if (isCheck(node)) return node.children.every(isBookkeeping);
  return node.name === "CallTask" && COMPARISONS.test(asText(node.task?.fn));
}

function timelineRows(view, parent, depth) {
  const visible = (node) => node.children.filter((child) => view.showsAll || !isBookkeeping(child));
  return batched("div", visible(parent), (node) => {
    // A branch that only wraps one task shares a row with it.
    const children = visible(node);
    const inner = children.length === 1 && children[0].task ? children[0] : node;
    const row = fold(`task.${node.status}`, timelineLine(view.trace, node, inner), () => [
      node !== inner && node.error != null && node.error !== inner.error &&
      said(node.error, "error"),
      view.notes(node),
      inner.task ? taskDetails(view.trace, inner) : branchInside(view, node, depth),
    ]);
    row.style.setProperty("--depth", Math.min(depth, DEEPEST_INDENT));
    return row;
  }, 100);
}

function branchInside(view, node, depth) {
  const passesOn = node.children.some((child) => child.error === node.error);
  return [
    h("div.nested", timelineRows(view, node, depth + 1)),
    node.error == null ? reply(node) : !passesOn && said(node.error, "error"),
  ];
}

function timelineLine(trace, branch, inner) {
  // Of a branch that never ended, only its task is known.
  const node = branch.status === "running" ? inner : branch;
  const started = Number(node.started) || 0,
    seconds = (Number(node.ended ?? trace.seconds) || 0) - started;
  const result = { ...recordOf(inner.result), ...recordOf(node.result) };
  const bar = h("i");
  bar.style.left = `${(100 * started) / (trace.seconds || 1)}%`;
  bar.style.width = `${(100 * seconds) / (trace.seconds || 1)}%`;
  const gist = node.error ??
    (isRecord(inner.result) ? result.text ?? inner.result.text : inner.result);
  return [
    h(
      "span.what.grow",
      h("b", nodeName(inner)),
      node.status !== "done" && badge(node.status === "failed" ? "bad" : "", node.status),
      inner.replayed && badge("", "replayed"),
      result.answer != null && badge("line", `answer ${opening(result.answer)}`),
      ["score", "total"].map((name) =>
        result[name] != null && badge("", `${name} ${rounded(result[name])}`)
      ),
      h("span.line.quiet.grow", opening(gist)),
    ),
    h("span.figure", branch.total.completion_tokens ? count(branch.total.completion_tokens) : ""),
    h("span.figure", duration(seconds)),
    h(`span.track.wide.${inner.task ? "" : "branch"}`, bar),
  ];
}

function nodeName(node) {
  if (isCheck(node)) return "Check";
  if (KINDS.has(node.name)) return KINDS.get(node.name);
  if (node.name === "ToolCallTask") return asText(node.task?.name);
  const name = asText(node.name === "CallTask" ? node.task?.fn : node.name);
  const [owner, own] = name.replace(/.*<locals>\./, "").split(".").slice(-2);
  if (owner === "Tally" && !node.task) return "Sample";
  return own == null || own === "generate" ? owner : own.replace(/^_/, "");
}

function recordOf(value) {
  return isRecord(value) ? value : {};
}
