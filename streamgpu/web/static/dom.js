// Builds elements. Text only ever becomes a text node, so nothing that a job or its data says can be markup.

const SVG = "http://www.w3.org/2000/svg";

export const byId = (id) => document.getElementById(id);
export const h = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
export const s = (tag, attributes, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

/** Makes `parent` hold `children`, changing as little as it can, so that focus, scrolling and selections survive. */
export function show(parent, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  wanted.forEach((next, index) => {
    const now = parent.childNodes[index];
    if (!now) parent.append(next);
    else if (now.nodeName !== next.nodeName) now.replaceWith(next);
    else if (now instanceof Text) now.data === next.data || (now.data = next.data);
    else {
      for (const name of now.getAttributeNames()) next.hasAttribute(name) || now.removeAttribute(name);
      for (const { name, value } of next.attributes) now.getAttribute(name) === value || now.setAttribute(name, value);
      show(now, [...next.childNodes]);
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

/** A bar of one or more parts, each a share of the whole and a class. */
export function bar(...parts) {
  let x = 0;
  const rects = parts.map(([share, kind]) => {
    const width = Math.max(0, Math.min(100 * share, 100 - x));
    x += width;
    return s("rect", { class: kind, x: `${x - width}%`, width: `${width}%`, height: "100%" });
  });
  return s("svg", { class: "bar", "aria-hidden": "true" }, rects);
}

export const empty = (text) => h("p", { class: "empty" }, text);
