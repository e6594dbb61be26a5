// Accuracy against tokens, a curve for each method.

import { h, set } from "../../../core/trace/page/dom.js";
import { count } from "../../../core/trace/page/format.js";

const PLOT = { width: 460, height: 290, left: 46, right: 22, top: 14, bottom: 44 }, COLOURS = 6;

export function accuracyPlot(lines) {
  const { width, height, left, right, top, bottom } = PLOT;
  const cost = (line) => Math.log10(Math.max(1, line.tokens_per_question));
  const [least, most] = [Math.min(...lines.map(cost)) - 0.15, Math.max(...lines.map(cost)) + 0.15];
  const low = Math.floor(10 * Math.min(...lines.map((line) => line.interval[0])));
  const high = Math.max(
    low + 1,
    Math.ceil(10 * Math.max(...lines.map((line) => line.interval[1]))),
  );
  const x = (power) => left + ((power - least) / (most - least)) * (width - left - right);
  const y = (share) => top + ((high - 10 * share) / (high - low)) * (height - top - bottom);
  const rule = (spec, x1, y1, x2, y2) => set(h(`line.${spec}`), { x1, y1, x2, y2 });
  const label = (spec, text, at, down) => set(h(`text.${spec}`, text), { x: at, y: down });

  const axes = [];
  for (let tenth = low; tenth <= high; tenth += high - low > 6 ? 2 : 1) {
    const at = y(tenth / 10);
    axes.push(
      rule("rule", left, at, width - right, at),
      label("end", `${10 * tenth}%`, left - 6, at),
    );
  }
  for (let power = Math.floor(least); power <= most; power++) {
    for (const tokens of (most - least > 3 ? [1] : [1, 2, 5]).map((digit) => digit * 10 ** power)) {
      const at = Math.log10(tokens);
      if (tokens >= 1 && at >= least && at <= most) {
        axes.push(label("", count(tokens), x(at), height - bottom + 14));
      }
    }
  }
  axes.push(label("", "Generated tokens per question", (left + width - right) / 2, height - 8));

  const methods = [...Map.groupBy(lines, (line) => line.method)];
  const colour = (method, at) => (method === "greedy" ? "plain" : `series-${at % COLOURS}`);
  const curves = methods.map(([method, own], at) => {
    const points = own.toSorted((a, b) => a.n - b.n).map((line) => ({
      line,
      cx: x(cost(line)),
      cy: y(line.accuracy),
    }));
    return h(
      `g.curve.${colour(method, at)}`,
      method === "greedy" && rule("baseline", left, points[0].cy, width - right, points[0].cy),
      set(h("path"), { d: `M${points.map(({ cx, cy }) => [cx, cy]).join("L")}` }),
      points.map(({ line, cx, cy }) => [
        rule("interval", cx, y(line.interval[0]), cx, y(line.interval[1])),
        set(h("circle"), { cx, cy, r: 4.5 }),
        line.n != null && label("n", `n=${line.n}`, cx, cy + (at % 2 ? 14 : -13)),
      ]),
    );
  });
  const drawing = set(h("svg", axes, curves), {
    viewBox: `0 0 ${width} ${height}`,
    role: "img",
    "aria-label":
      "Accuracy against generated tokens, with 95% intervals. The table has the figures.",
  });
  const legend = methods.map(([method, [line]], at) =>
    h(`span.key.${colour(method, at)}`, line.label)
  );
  return h("figure.plot", drawing, h("figcaption.legend", legend));
}
