// Small helpers for reading and adding to a ComfyUI node.
import { app } from "../../scripts/app.js";

const DISPLAY = "sembind_display";
const POLL_MS = 200;
const growths = new WeakMap(); // by widget: how much its node grew to show it

/** Calls `listener` after one of a node's own callbacks. */
export function after(node, name, listener) {
  const own = node[name];
  node[name] = function (...args) {
    const result = own?.apply(this, args);
    listener(...args);
    return result;
  };
}

/** Calls `listener` often. Typing, undo, loading and relinking have no one event between them. */
export function watch(node, listener) {
  let timer;
  after(node, "onAdded", () => {
    clearInterval(timer);
    timer = setInterval(() => node.graph && executionId(node) && listener(), POLL_MS);
  });
  after(node, "onRemoved", () => clearInterval(timer));
}

/** A node's id in a queued prompt. Inside a subgraph, that includes the nodes around it. */
export function executionId(node, graph = app.rootGraph ?? app.graph) {
  if (node.graph === graph) return String(node.id);
  for (const outer of graph.nodes) {
    const inner = outer.subgraph && executionId(node, outer.subgraph);
    if (inner) return `${outer.id}:${inner}`;
  }
}

export const widgetOf = (node, name) => node.widgets?.find((widget) => widget.name === name);

export const linkedSlot = (node, name) =>
  node.inputs.findIndex((input) => input.name === name && input.link != null);

/** The widget in which an input's value is typed, unless another node computes that value. */
export function typedIn(node, name) {
  const slot = linkedSlot(node, name);
  const origin = slot < 0 ? null : node.getInputNode(slot);
  if (slot < 0 || origin?.type === "PrimitiveNode") return widgetOf(node, name);
  return origin?.type.startsWith("Primitive") ? typedIn(origin, "value") : undefined;
}

/** Width over height of the latent in the nearest sampler after a node, or else of any latent. */
export function pictureShape(node) {
  const shape = (other) => typedIn(other, "width")?.value / typedIn(other, "height")?.value;
  const reach = (start, next) => {
    const found = new Set(start);
    for (const other of found) for (const more of next(other)) if (more) found.add(more);
    return [...found];
  };
  const later = reach([node], (n) => n.outputs.flatMap((_, slot) => n.getOutputNodes(slot) ?? []));
  const latents = (n) => n.inputs.map((input, slot) => input.type === "LATENT" && n.getInputNode(slot));
  const makers = [...reach(later, latents), ...node.graph.nodes];
  return (
    makers
      .filter((n) => n.outputs[0]?.type === "LATENT")
      .map(shape)
      .find((ratio) => ratio > 0 && ratio < Infinity) ?? 1
  );
}

/** Shows or hides a widget. A node that lacks `spare` room grows for as long as it is shown. */
export function setShown(node, widget, isShown, spare = 0) {
  if (Boolean(widget.hidden) !== isShown) return;
  widget.hidden = !isShown;
  // Older versions of Nodes 2.0 keep a copy of the options for good. The style sheet hides for them.
  Object.defineProperty(widget.options, "hidden", { value: !isShown, writable: true, enumerable: false });
  widgetOf(node, DISPLAY).element.toggleAttribute(`data-hides-${widget.name}`, !isShown);
  widget.computeSize = isShown ? undefined : () => [0, -4]; // older pages keep a hidden widget's room
  node.widgets.push(node.widgets.pop()); // Nodes 2.0 looks again only when the list changes
  const growth = isShown
    ? Math.max(node.computeSize()[1] + spare - node.size[1], 0)
    : -(growths.get(widget) ?? 0);
  growths.set(widget, growth);
  if (growth) node.setSize([node.size[0], node.size[1] + growth]);
  node.setDirtyCanvas(true, true);
}

/** Shows an element in a node. It is not stored, so inputs added later keep their places. */
export function addDisplay(node, element, height) {
  element.style.minHeight = `${height - 20}px`;
  const options = { serialize: false, hideOnZoom: false, getMinHeight: () => height };
  const widget = node.addDOMWidget(DISPLAY, DISPLAY, element, options);
  widget.serialize = false;
  // Some versions of Nodes 2.0 would drag the node along.
  element.addEventListener("pointerdown", (event) => event.button === 0 && event.stopPropagation());
  // Undo makes the node anew, and some versions of Nodes 2.0 go on showing the old one's element.
  element.dataset.sembindDisplay = "";
  const takeOver = () => {
    if (element.isConnected || node.graph !== app.canvas.graph) return;
    const shown = `[data-node-id="${CSS.escape(node.id)}"] [data-sembind-display]`;
    document.querySelector(shown)?.replaceWith(element);
  };
  after(node, "onAdded", () => requestAnimationFrame(takeOver));
  return widget;
}

/** Lets the wheel scroll what overflows in a display. Nodes 2.0 would zoom the canvas instead. */
export function keepWheel(event) {
  if (event.ctrlKey || event.metaKey) return;
  for (let at = event.target; at?.closest?.("[data-sembind-display]"); at = at.parentElement) {
    const scrolls = getComputedStyle(at).overflowY === "auto" && at.scrollHeight > at.clientHeight;
    if (scrolls) return event.stopPropagation();
  }
}
