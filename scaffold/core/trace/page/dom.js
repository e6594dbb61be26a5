// Makes elements. A string only ever becomes a text node, so nobody's text is read as markup.

const SVG_TAGS = new Set(["svg", "g", "path", "line", "circle", "rect", "text"]);
// Control characters would be invisible, and those that override direction would reorder a line.
// deno-lint-ignore no-control-regex
const UNSEEN = /[\x00-\x08\x0b\x0c\x0e-\x1f\u202d\u202e]/g;

/**
 * `h("p.note", "Text", [more])`. Children that are false, null or undefined are left out.
 * @returns {any}
 */
export function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const made = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  made.classList.add(...classes.filter(Boolean));
  return fill(made, children);
}

/** Replace an element's children. */
export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) element.append(child);
    else if (child !== false && child != null) element.append(visible(String(child)));
  }
  return element;
}

/** Set attributes, and remove those that are false, null or undefined. */
export function set(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === false || value == null) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
  return element;
}

export function button(spec, label, act) {
  const made = set(h(`button.${spec}`, label), { type: "button" });
  made.addEventListener("click", act);
  return made;
}

export function badge(tone, label) {
  return h(`span.badge.${tone}`, label);
}

/** A `details` whose content is made when it is first opened. `unfold()` opens it at once. */
export function fold(spec, summary, content) {
  const details = h(`details.${spec}`, h("summary", summary));
  const make = () => details.childElementCount === 1 && details.append(h("div.inside", content()));
  details.addEventListener("toggle", make);
  details.unfold = () => {
    make();
    details.open = true;
    return details;
  };
  return details;
}

/** A list that draws `size` items at a time. `reach(index)` draws up to an item and returns it. */
export function batched(spec, items, draw, size = 50) {
  const list = h(spec), whole = h("div", list);
  const more = button("more", "", () => whole.reach(list.childElementCount));
  whole.reach = (index) => {
    while (list.childElementCount <= Math.min(index, items.length - 1)) {
      const from = list.childElementCount;
      list.append(...items.slice(from, from + size).map(draw));
    }
    const left = items.length - list.childElementCount;
    if (left) whole.append(fill(more, `Show more (${left.toLocaleString("en")} left)`));
    else more.remove();
    return list.children[index];
  };
  whole.reach(0);
  return whole;
}

/** A table that scrolls sideways where it does not fit. The first cell of a row heads it. */
export function table(label, headings, rows) {
  const head = h("tr", headings.map((heading) => set(h("th", heading), { scope: "col" })));
  const body = rows.map(([first, ...rest]) =>
    h("tr", set(h("th", first), { scope: "row" }), rest.map((cell) => h("td", cell)))
  );
  const made = h("table.grid", h("thead", head), h("tbody", body));
  return set(h("div.scroll", made), { role: "group", "aria-label": label, tabindex: 0 });
}

/** Pairs of a name and a value. One without a value is left out. */
export function facts(spec, pairs) {
  const known = pairs.filter(([, value]) => value !== false && value != null && value !== "");
  const items = known.map(([name, value]) => h("div", h("dt", name), h("dd", value)));
  return items.length > 0 && h(`dl.${spec}`, items);
}

export function section(spec, title, ...children) {
  return h(`section.${spec}`, h("h3", title), children);
}

/** The data that html.py embedded under this name. */
export function stored(name) {
  return JSON.parse(document.getElementById(`data-${name}`).textContent);
}

function visible(text) {
  return text.replace(UNSEEN, (character) => {
    const code = character.charCodeAt(0);
    return code < 32 ? String.fromCharCode(0x2400 + code) : `<U+${code.toString(16)}>`;
  });
}
