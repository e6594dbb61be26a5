// What a run's requests can be listed, sorted and filtered by.

import { count, duration, money } from "../../../core/trace/page/format.js";

const MOST_SHOWN = 3, SHORT_CELL = 24;

/** @type {[string, string, (request: any) => unknown][]} A name, a label and a test. */
export const OUTCOMES = [
  ["right", "Right", (request) => request.correct === true],
  ["wrong", "Wrong", (request) => request.correct === false],
  ["outvoted", "Wrong, though a sample was right", isOutvoted],
  ["done", "Answered", (request) => request.status === "done"],
  ["failed", "Failed", (request) => request.status === "failed"],
  [
    "partly",
    "Answered despite a failure",
    (request) => request.status === "done" && request.failed,
  ],
  ["cut", "With a cut sample", (request) => request.cut],
  ["cancelled", "Cancelled", (request) => request.status === "cancelled"],
  ["unfinished", "Unfinished", (request) => request.status === "unfinished"],
];

export function isOutvoted(request) {
  return request.correct === false && request.anyCorrect === true;
}

export function isGraded(run) {
  return run.requests.some((request) => request.correct != null);
}

/** A column with a `format` holds numbers. One that is `hidden` shows only while it is in use. */
export function columnsOf(run) {
  const has = (test) => run.requests.some(test);
  const column = (id, label, value, more = {}) => ({ id, label, value, ...more });
  const used = (name) => (request) => request.usage[name] ?? 0;
  const own = run.columns.map((name, at) =>
    column(`row.${name}`, name, (request) => request.cells?.[at] ?? "")
  );
  const telling = own.filter((each) => isTelling(run, each)).slice(0, MOST_SHOWN);
  return [
    column("number", "#", (request) => request.number, { format: count }),
    isGraded(run) &&
    column(
      "grade",
      "Grade",
      (request) => ({ true: "right", false: "wrong" })[request.correct] ?? "",
    ),
    column("question", "Question", (request) => request.question),
    column("answer", "Answer", (request) => request.answer),
    has((request) => request.expected != null) &&
    column("expected", "Expected", (request) => request.expected ?? ""),
    ...own.map((each) => ({ ...each, hidden: !telling.includes(each) })),
    column("prompt", "Prompt tokens", used("prompt_tokens"), { format: count }),
    column("tokens", "Generated", used("completion_tokens"), { format: count }),
    column("calls", "Calls", used("calls"), { format: count, hidden: true }),
    has((request) => request.usage.cost != null) &&
    column("cost", "Cost", used("cost"), { format: money }),
    column("seconds", "Time", (request) => request.seconds ?? 0, { format: duration }),
  ].filter(Boolean);
}

/** Whether an input's column is short, and says more than the question and the expected answer. */
function isTelling(run, { label, value }) {
  const some = run.requests.slice(0, 50);
  const isQuestion = some.every((request) => request.question.trim() === value(request).trim());
  const isAnswer = isGraded(run) &&
    (/answer/i.test(label) || some.every((each) => each.expected === value(each)));
  return !isQuestion && !isAnswer && some.every((request) => value(request).length <= SHORT_CELL);
}
