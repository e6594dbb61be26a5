// What a method noted. A fact of a known shape is drawn, and any other is listed.

import { facts, fold, h, section, table } from "./dom.js";
import { asText, rounded } from "./format.js";
import { choice, isSamples, isTally, uncountedLine } from "./samples.js";
import { isTree, searchTree } from "./search.js";
import { conversation, isChat, reply, said } from "./text.js";
import { nodeDetails, timeline } from "./timeline.js";
import { Sample } from "./trace.js";

const SHAPES = { tally: isTally, samples: isSamples, tree: isTree, messages: isChat };
const LONG_FACT = 60;

/** Plain notes that share a title make one table. `grades` maps samples to whether they are right. */
export function noteSections(trace, node, grades = new Map()) {
  const parts = [], plain = new Map();
  for (const note of trace.notesOf(node)) {
    if (shapesOf(note).length) parts.push([note]);
    else if (plain.has(note.title)) plain.get(note.title).push(note);
    else parts.push(plain.set(note.title, [note]).get(note.title));
  }
  const titles = Map.groupBy(parts, ([note]) => note.title);
  return parts.map(([note, ...more], at) => {
    if (more.length) return section("note", note.title, noteTable([note, ...more]));
    const body = () => noteBody(trace, note, grades);
    // Rounds that lead up to a decision are folded, so that the decision stays in sight.
    if (titles.get(note.title).length < 2 || at === parts.length - 1) {
      return section("note", note.title, body());
    }
    const place = titles.get(note.title).indexOf(parts[at]) + 1;
    return fold("note.round", [
      h("h3", note.title),
      h("span.quiet", `${place} of ${titles.get(note.title).length}`),
    ], body);
  });
}

function shapesOf(note) {
  return Object.keys(SHAPES).filter((name) => SHAPES[name](note.facts[name]));
}

function noteBody(trace, note, grades) {
  const shapes = shapesOf(note), { chosen } = note.facts;
  const drawn = Object.fromEntries(shapes.map((name) => [name, note.facts[name]]));
  const isMarked = drawn.tree
    ? Number.isInteger(chosen)
    : drawn.samples?.includes(chosen) || drawn.tally;
  const rest = Object.entries(note.facts)
    .filter(([name]) => !shapes.includes(name) && !(name === "chosen" && isMarked));
  return [
    facts("facts", rest.map(([name, value]) => [label(name), factValue(value)])),
    drawn.messages && conversation(drawn.messages),
    drawn.tree && searchTree({ tree: drawn.tree, chosen }, (node) => nodeDetails(trace, node)),
    (drawn.tally || drawn.samples) &&
    choice(
      { tally: drawn.tally, samples: drawn.samples, chosen },
      grades,
      (each) => sampleInside(trace, each),
    ),
    drawn.samples && uncountedLine(note.node, drawn.samples),
  ];
}

function noteTable(notes) {
  const names = [...new Set(notes.flatMap((note) => Object.keys(note.facts)))];
  const cell = (note, name) => Object.hasOwn(note.facts, name) && factValue(note.facts[name]);
  const rows = notes.map((note) => names.map((name) => cell(note, name)));
  return table(notes[0].title, names.map(label), rows);
}

function label(name) {
  return name.replaceAll("_", " ");
}

function factValue(value) {
  const text = value instanceof Sample ? asText(value.error ?? value.text) : rounded(value);
  return text.length > LONG_FACT ? said(text) : text;
}

/** A sample that an inner method gave shows that method's own notes and tasks. */
function sampleInside(trace, { text, error, node }) {
  const writer = node && error == null ? trace.writerOf(text, node) : null;
  const isSimple = !node || (node.children.length <= 1 && !node.children[0]?.children.length);
  return [
    error == null ? reply(writer ?? { result: text }) : said(error, "error"),
    node && noteSections(trace, node),
    !isSimple && [h("h4", "Its tasks"), timeline(trace, node)],
  ];
}
