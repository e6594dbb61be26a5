// Form controls that write to the address. Their `sync()` reads it back.

import { h, set } from "../../../core/trace/page/dom.js";
import { go, route } from "./route.js";

/** `options` are pairs of a value and a label. */
export function menu(label, options) {
  const items = options.map(([value, text]) => set(h("option", text), { value }));
  return set(h("select", items), { "aria-label": label });
}

export function routedMenu(name, label, options, fallback = options[0][0]) {
  const select = menu(label, options);
  select.addEventListener("change", () => go({ [name]: select.value, page: null }));
  select.sync = () => {
    select.value = route().get(name) ?? fallback;
    if (select.selectedIndex < 0) select.value = fallback;
  };
  select.sync();
  return select;
}

/** One spell of typing makes one step of the history. `name()` is the field's name in the address. */
export function routedInput(name, label, placeholder) {
  const input = set(h("input"), { type: "search", "aria-label": label, placeholder });
  let typed = null; // The address after the last key.
  input.addEventListener("input", () => {
    go({ [name()]: input.value, page: null }, { replace: typed === location.hash });
    typed = location.hash;
  });
  input.addEventListener("blur", () => (typed = null));
  input.sync = () => {
    const value = route().get(name()) ?? "";
    if (input.value !== value) input.value = value;
  };
  return input;
}
