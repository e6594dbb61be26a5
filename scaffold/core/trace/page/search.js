// A search's tree: a map of all its steps, and under it the way to the winner, depth by depth.

import { badge, batched, facts, fold, h, set } from "./dom.js";
import { asText, count, counted, isRecord, opening, rounded } from "./format.js";
import { said } from "./text.js";
import { Sample } from "./trace.js";

const STEP = { width: 46, height: 18, down: 24 }, MARGIN = 22;
const DRAWN = new Set(["parent", "text", "score", "kept", "sample"]);
const FATES = { won: "on the winner's path", kept: "kept", dropped: "dropped" };

/** Each step must come after its parent, so that the steps cannot form a circle. */
export function isTree(value) {
  const follows = (parent, at) =>
    parent == null || (Number.isInteger(parent) && parent >= 0 && parent < at);
  return Array.isArray(value) && value.length > 0 &&
    value.every((step, at) =>
      isRecord(step) && !(step instanceof Sample) && follows(step.parent, at)
    );
}

/** `details` draws the task that wrote a step. */
export function searchTree({ tree, chosen }, details) {
  const levels = levelsOf(tree, chosen), steps = levels.flat();
  const list = batched("ol.levels", levels, (level) => levelItem(level, details));
  const reveal = (step) => list.reach(step.depth).reveal(step);
  const legend = Object.entries(FATES).map(([fate, label]) => {
    const number = steps.filter((step) => step.fate === fate).length;
    return h(`span.key.${fate}`, `${count(number)} ${label}`);
  });
  const hasWinner = steps.some((step) => step.fate === "won");
  return [
    h("p.legend", legend),
    set(h("div.scroll.map", treeMap(levels, reveal)), {
      tabindex: 0,
      role: "group",
      "aria-label": "Map of the steps",
    }),
    h("h4", hasWinner ? "The way to the winner" : "The steps"),
    list,
  ];
}

/** The steps at each depth, in the order of their parents, and siblings by score. */
function levelsOf(tree, chosen) {
  const steps = [], levels = [];
  for (const fields of tree) {
    const parent = steps[fields.parent];
    const text = asText(fields.text ?? fields.sample?.text).trim();
    const step = { fields, parent, text, depth: parent ? parent.depth + 1 : 0, fate: "dropped" };
    if (fields.kept) step.fate = "kept";
    if (parent) parent.fate = "kept";
    steps.push(step);
    (levels[step.depth] ??= []).push(step);
  }
  for (let step = Number.isInteger(chosen) && steps[chosen]; step; step = step.parent) {
    step.fate = "won";
  }
  const score = ({ fields }) => (Number.isFinite(fields.score) ? fields.score : -Number.MAX_VALUE);
  for (const level of levels) {
    level.sort((a, b) => (a.parent?.row ?? 0) - (b.parent?.row ?? 0) || score(b) - score(a));
    level.forEach((step, row) => (step.row = row));
  }
  return levels;
}

function treeMap(levels, reveal) {
  const rows = Math.max(...levels.map((level) => level.length));
  const across = Math.max(76, Math.min(180, innerWidth / 2 / levels.length));
  const x = (depth) => across - STEP.width + 8 + depth * across;
  const y = (step) => MARGIN + (step.row + (rows - levels[step.depth].length + 1) / 2) * STEP.down;
  const origin = [8, MARGIN + (rows * STEP.down) / 2], steps = levels.flat();
  const edges = steps.toSorted((a, b) => Number(a.fate === "won") - Number(b.fate === "won")).map(
    (step) => {
      const [x0, y0] = step.parent ? [x(step.depth - 1) + STEP.width, y(step.parent)] : origin;
      const [x1, y1] = [x(step.depth), y(step)], middle = (x0 + x1) / 2;
      return set(h(`path.${step.fate}`), {
        d: `M${x0},${y0}C${middle},${y0} ${middle},${y1} ${x1},${y1}`,
      });
    },
  );
  const nodes = steps.map((step) => {
    const { score } = step.fields, { width, height } = STEP;
    const label = typeof score === "number" ? score.toFixed(Math.abs(score) < 10 ? 2 : 0) : "–";
    const node = h(
      `g.step.${step.fate}`,
      set(h("rect"), { width, height, rx: height / 2 }),
      set(h("text", label), { x: width / 2, y: height / 2 }),
    );
    node.addEventListener("click", () => reveal(step));
    return set(node, { transform: `translate(${x(step.depth)},${y(step) - height / 2})` });
  });
  const depths = levels.map((_, depth) =>
    set(h("text.depth", `step ${depth + 1}`), { x: x(depth) + STEP.width / 2, y: 10 })
  );
  const root = set(h("circle"), { cx: origin[0], cy: origin[1], r: 5 });
  // The list below says all that the map shows.
  return set(h("svg", edges, root, nodes, depths), {
    width: x(levels.length - 1) + STEP.width + 8,
    height: MARGIN + rows * STEP.down + 4,
    "aria-hidden": true,
  });
}

function levelItem(level, details) {
  const winner = level.find((step) => step.fate === "won");
  const others = level.filter((step) => step !== winner);
  const isRepeat = ({ fate, parent, text }) =>
    fate === "dropped" &&
    level.some((other) =>
      other.fate !== "dropped" && other.parent === parent && other.text === text
    );
  const draw = (step) => {
    const summary = [
      badge(step.fate === "won" ? "chosen" : step.fate, step.fate === "won" ? "chosen" : step.fate),
      step.fields.score != null && h("b", h("span.unseen", "score "), rounded(step.fields.score)),
      isRepeat(step) && badge("", "same as a kept step"),
      h("span.line.grow", opening(step.text)),
    ];
    return (step.element = fold(`sample.${step.fate}`, summary, () => stepInside(step, details)));
  };
  const kept = others.filter((step) => step.fate === "kept").length;
  const label = `${counted(others.length, winner ? "other step" : "step")}: ${count(kept)} kept, ${
    count(others.length - kept)
  } dropped`;
  const rest = others.length > 0 && fold("aside", label, () => h("div.samples", others.map(draw)));
  const item = h(
    "li.level",
    h("span.number", level[0].depth + 1),
    h("div", winner && h("div.samples", draw(winner)), rest),
  );
  item.reveal = (step) => {
    if (step !== winner) rest.unfold();
    step.element.unfold().firstChild.focus();
  };
  return item;
}

function stepInside({ fields, parent, text }, details) {
  const more = Object.entries(fields).filter(([name]) => !DRAWN.has(name));
  const node = fields.sample?.node;
  return [
    parent && parent.fate !== "won" && h("p.quiet.line", `After: ${opening(parent.text)}`),
    said(text),
    facts("facts", more.map(([name, value]) => [name, rounded(value)])),
    node && fold("aside", "The call that wrote it", () => details(node)),
  ];
}
