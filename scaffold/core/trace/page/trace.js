// One request's data, as shown.py wrote it, with its nodes linked into a tree.

import { asText, isRecord, sumUsage } from "./format.js";

/** A sample that a note names. `node` is the task or the branch that gave it, if that is known. */
export class Sample {
  constructor(trace, fields) {
    this.text = asText(trace.resolve(fields.text));
    this.answer = fields.answer;
    this.score = fields.score;
    this.error = fields.error;
    this.isCut = fields.finish_reason === "length" || fields.finish_reason === "stop_when";
    this.node = trace.at(fields.path);
  }

  toJSON() {
    return this.error ?? this.text;
  }
}

export class Trace {
  #byPath = new Map();

  constructor({ prompt, nodes }) {
    this.prompt = prompt;
    this.nodes = nodes;
    this.root = nodes[0];
    this.seconds = 0;
    for (const node of nodes) {
      node.children = [];
      if (node !== this.root) (this.at(node.path.slice(0, -2)) ?? this.root).children.push(node);
      this.#byPath.set(node.path.join(), node);
      this.seconds = Math.max(this.seconds, Number(node.ended ?? node.started) || 0);
    }
    for (const node of nodes.toReversed()) {
      node.total = sumUsage([node.usage, ...node.children.map((child) => child.total)]);
    }
  }

  at(path) {
    return Array.isArray(path) ? this.#byPath.get(path.join()) : undefined;
  }

  /** A node's notes and those of its `until`, with their samples and texts in place. */
  notesOf(node) {
    node.resolved ??= [node, ...node.children.filter(isCheck)]
      .flatMap((each) => each.notes ?? [])
      .map(({ title, facts, samples = [] }) => {
        const made = samples.map((fields) => new Sample(this, fields));
        return { title, facts: this.resolve(facts, made), node };
      });
    return node.resolved;
  }

  resolve(value, samples = []) {
    if (Array.isArray(value)) return value.map((item) => this.resolve(item, samples));
    if (!isRecord(value)) return value;
    if (samples[value.$sample] instanceof Sample) return samples[value.$sample];
    if (Array.isArray(value.$text) && this.at(value.$text[0])) {
      const [path, field] = value.$text, { result } = this.at(path);
      return asText(field ? result?.[field] : result);
    }
    const pairs = Object.entries(value).map(([name, item]) => [name, this.resolve(item, samples)]);
    return Object.fromEntries(pairs);
  }

  /** The start of a task's field that an earlier task holds. Null if a part of it is lost. */
  repeated(node, name) {
    const parts = [], seen = new Set();
    let wanted = Infinity;
    for (let repeat; (repeat = node.repeats?.[name]);) {
      wanted = Math.min(wanted, repeat.count);
      node = this.at(repeat.path);
      const own = node?.task?.[name];
      if (seen.has(node) || !(typeof own === "string" || Array.isArray(own))) return null;
      seen.add(node);
      parts.unshift(own.slice(0, Math.max(0, wanted - (node.repeats?.[name]?.count ?? 0))));
    }
    return typeof parts[0] === "string" ? parts.join("") : parts.flat();
  }

  /** The generation that wrote just this text, at or below a node. */
  writerOf(text, node = this.root) {
    return below(node).find((each) => each.name === "GenerationTask" && each.result?.text === text);
  }
}

/** A node and all below it, depth first. */
export function below(node) {
  const found = [], stack = [node];
  while (stack.length) {
    found.push(node = stack.pop());
    for (const child of node.children.toReversed()) stack.push(child);
  }
  return found;
}

/** Whether the node is an `until` at work. */
export function isCheck(node) {
  return node.path.at(-1) < 0;
}
