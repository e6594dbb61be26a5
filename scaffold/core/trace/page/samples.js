// The samples that a method chose among, and its tally of their answers.

import { badge, batched, button, fold, h } from "./dom.js";
import { asText, counted, isRecord, opening, rounded } from "./format.js";
import { below, isCheck, Sample } from "./trace.js";

const MOST_VOTERS = 16, MOST_FORMS = 4;

export function isSamples(value) {
  return Array.isArray(value) && value.every((item) => item instanceof Sample);
}

/** A list of groups, or a mapping from answers to their votes. */
export function isTally(value) {
  if (isRecord(value)) {
    return !(value instanceof Sample) && Object.values(value).every(Number.isFinite);
  }
  return Array.isArray(value) && value.length > 0 &&
    value.every((group) =>
      isRecord(group) && "answer" in group && isSamples(group.samples ?? []) &&
      typeof (group.weight ?? group.samples?.length) === "number"
    );
}

/** `grades` maps samples to whether they are right, and `inside` draws an opened sample. */
export function choice({ tally, samples, chosen }, grades, inside) {
  if (isRecord(tally)) {
    tally = Object.entries(tally).map(([answer, weight]) => ({ answer, weight }));
  }
  const voters = new Set(tally?.flatMap((group) => group.samples ?? []));
  const all = [...new Set([...samples ?? [], ...voters])];
  const numbers = new Map(all.map((sample, at) => [sample, at + 1]));
  const scores = all.map((sample) => sample.score).filter(Number.isFinite).sort((a, b) => a - b);
  const rank = (sample) => (Number.isFinite(sample.score) ? sample.score : -Number.MAX_VALUE);
  const order = tally ? all : all.toSorted((a, b) => rank(b) - rank(a));
  const list = batched("div.samples", order, (sample) => {
    const marks = [
      sample === chosen && badge("chosen", "chosen"),
      (sample.answer != null || !sample.isCut) && gradeBadge(grades.get(sample)),
      sample.error != null && badge("bad", "failed"),
      sample.isCut && badge("warn", "cut"),
      voters.size > 0 && !voters.has(sample) && sample.error == null && badge("", "no vote"),
    ];
    const summary = sampleLine(sample, numbers.get(sample), marks, scores);
    return fold("sample", summary, () => inside(sample));
  });
  const link = (sample) => {
    const open = () => list.reach(order.indexOf(sample)).unfold().firstChild.focus();
    const made = button("voter", numbers.get(sample), open);
    made.ariaLabel = `Open sample ${numbers.get(sample)}`;
    return made;
  };
  const heading = tally && all.length > 0 && h("h4", counted(all.length, "sample"));
  return [tally && tallyBars(tally, chosen, grades, link), heading, list];
}

export function gradeBadge(isRight) {
  return isRight != null && (isRight ? badge("good", "✓ right") : badge("bad", "✗ wrong"));
}

/** The samples' siblings that the method did not wait for, as a sentence. */
export function uncountedLine(node, samples) {
  const sources = new Set(samples.map((sample) => sample.node));
  const own = node.children.filter((child) => sources.has(child));
  const yields = new Set(own.map((child) => child.path.at(-2)));
  const number =
    node.children.filter((child) => yields.has(child.path.at(-2)) && !isCheck(child)).length -
    own.length;
  return number > 0 &&
    h("p.quiet", `The method decided without ${counted(number, "more sample")} that it had begun.`);
}

function tallyBars(tally, chosen, grades, link) {
  const groups = tally
    .map(({ answer, samples = [], weight }) => ({
      answer,
      samples,
      weight: weight ?? samples.length,
    }))
    .sort((a, b) => b.weight - a.weight);
  const total = groups.reduce((sum, group) => sum + Math.max(0, group.weight), 0);
  const isTie = groups[0]?.weight === groups[1]?.weight;
  const isWeighted = groups.some(({ samples, weight }) =>
    samples.length ? weight !== samples.length : !Number.isInteger(weight)
  );
  return batched("ol.tally", groups, ({ answer, samples, weight }) => {
    const name = asText(answer), share = total ? Math.max(0, weight) / total : 0;
    const forms = new Set(samples.map((sample) => asText(sample.answer ?? answer)));
    forms.delete(name);
    const hasWon = samples.includes(chosen) ||
      (chosen != null && !(chosen instanceof Sample) && asText(chosen) === name);
    const votes = counted(samples.length || weight, "vote");
    const size = isWeighted
      ? `weight ${rounded(weight)}${samples.length ? `, ${votes}` : ""}`
      : votes;
    return h(
      `li.group.${hasWon ? "won" : ""}`,
      h(
        "div.names",
        h("b.answer.line", opening(name)),
        forms.size > 0 &&
          h("span.quiet.line", `also ${[...forms].slice(0, MOST_FORMS).join(", ")}`),
        hasWon && badge("chosen", "chosen"),
        isTie && weight === groups[0].weight && badge("", "tied"),
        samples.some((sample) => grades.get(sample)) && gradeBadge(true),
      ),
      h("div.voters", samples.slice(0, MOST_VOTERS).map(link), samples.length > MOST_VOTERS && "…"),
      h("span.size", size),
      meter(share),
    );
  }, 12);
}

function sampleLine(sample, number, marks, scores) {
  const [low, high] = [scores[0], scores.at(-1)];
  const [from, to] = low >= 0 && high <= 1 ? [0, 1] : [low - (high - low) / 10, high];
  const share = to > from ? (sample.score - from) / (to - from) : 1;
  const tasks = sample.node ? below(sample.node) : [];
  const gist = sample.error ??
    (sample.text || tasks.find((each) => each.result?.reasoning)?.result.reasoning);
  const tokens = sample.node?.total.completion_tokens;
  return [
    h("span.number", number),
    sample.answer != null && h("b.answer.line", opening(sample.answer)),
    marks,
    h("span.line.quiet.grow", opening(gist)),
    sample.score != null &&
    h(
      "span.score",
      Number.isFinite(share) && meter(share),
      h("span.unseen", "score "),
      rounded(sample.score),
    ),
    tokens > 0 && h("span.quiet.wide", counted(tokens, "token")),
  ];
}

function meter(share) {
  const bar = h("i");
  bar.style.width = `${100 * share}%`;
  return h("span.meter", bar);
}
