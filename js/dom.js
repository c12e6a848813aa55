// Making elements. Strings become text, never markup.

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const div = (name, ...children) => element("div", { className: `sembind-${name}` }, ...children);

export const button = (label, title, onclick) => element("button", { type: "button", title, onclick }, label);

export function coloured(target, colour) {
  if (colour) target.style.setProperty("--colour", colour);
  return target;
}

/** Replaces an element's children. If one had the focus, its successor gets it. */
export function redraw(parent, children) {
  const focused = [...parent.children].indexOf(document.activeElement);
  parent.replaceChildren(...children);
  parent.children[focused]?.focus({ preventScroll: true });
}
