// The address holds all that the page shows, so that a link, Back and Forward restore it.

import { h, set } from "../../../core/trace/page/dom.js";

export function route() {
  return new URLSearchParams(location.hash.slice(1));
}

/** An address with these changes to `from`. An empty value removes its name. */
export function address(changes, from = route()) {
  const next = new URLSearchParams(from);
  for (const [name, value] of Object.entries(changes)) {
    if (value == null || value === "") next.delete(name);
    else next.set(name, value);
  }
  return `#${next}`;
}

/** A link to a place, without the present filters. */
export function linkTo(spec, place, ...children) {
  return set(h(`a.${spec}`, children), { href: address(place, new URLSearchParams()) });
}

/** With `replace`, Back passes over the address that this leaves. */
export function go(changes, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", address(changes));
  dispatchEvent(new Event("hashchange"));
}
