// Values as a person would read them.

import { h } from "./dom.js";

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SMALL = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const MONEY = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });

export function count(number) {
  return WHOLE.format(number ?? 0);
}

export function counted(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}

export function percent(share) {
  return `${(100 * share).toFixed(1)}%`;
}

export function duration(seconds) {
  return seconds >= 1 ? `${seconds.toFixed(1)} s` : `${Math.round(1000 * seconds)} ms`;
}

/** In the currency of the user's prices, which no file names. */
export function money(cost) {
  return cost == null ? null : (cost >= 1 ? MONEY : SMALL).format(cost);
}

export function asText(value) {
  if (typeof value === "string") return value;
  return value == null ? "" : JSON.stringify(value);
}

/** Like `asText`, with a fraction rounded. That suits a score, but never an answer. */
export function rounded(value) {
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value !== "number" || Number.isInteger(value)) return asText(value);
  return String(Number(Math.abs(value) < 0.01 ? value.toPrecision(2) : value.toFixed(3)));
}

/** The start of a text, for a line that cuts it off. */
export function opening(value) {
  return asText(value).slice(0, 200);
}

export function isRecord(value) {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

export function sumUsage(parts) {
  const total = {};
  for (const part of parts) {
    for (const name in part) total[name] = (total[name] ?? 0) + part[name];
  }
  return total;
}

/** A usage as pairs for `facts`. */
export function usageFacts(usage) {
  const withPart = (
    all,
    part,
    kind,
  ) => [count(all), part > 0 && h("small.quiet", ` (${count(part)} ${kind})`)];
  return [
    ["Prompt tokens", withPart(usage.prompt_tokens, usage.cached_tokens, "cached")],
    ["Generated tokens", withPart(usage.completion_tokens, usage.reasoning_tokens, "in thoughts")],
    ["Calls", count(usage.calls)],
    ["Cost", money(usage.cost)],
  ];
}
