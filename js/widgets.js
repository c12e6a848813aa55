// Small helpers for adding to a ComfyUI node.
import { app } from "../../scripts/app.js";

/** Calls `listener` after one of a node's own callbacks. */
export function after(node, name, listener) {
  const own = node[name];
  node[name] = function (...args) {
    const result = own?.apply(this, args);
    listener(...args);
    return result;
  };
}

/** A node's id in a queued prompt. Inside a subgraph, that includes the nodes around it. */
export function executionId(node, graph = app.rootGraph ?? app.graph) {
  if (node.graph === graph) return String(node.id);
  for (const outer of graph.nodes) {
    const inner = outer.subgraph && executionId(node, outer.subgraph);
    if (inner) return `${outer.id}:${inner}`;
  }
}

/** Shows an element in a node. It is not stored, so inputs added later keep their places. */
export function addDisplay(node, element, height) {
  element.style.minHeight = `${height - 20}px`;
  const options = { serialize: false, hideOnZoom: false, getMinHeight: () => height };
  node.addDOMWidget("sembind_display", "sembind_display", element, options).serialize = false;
  // Undo makes the node anew, and some versions of Nodes 2.0 go on showing the old one's element.
  element.dataset.sembindDisplay = "";
  const takeOver = () => {
    if (element.isConnected || node.graph !== app.canvas.graph) return;
    const shown = `[data-node-id="${CSS.escape(node.id)}"] [data-sembind-display]`;
    document.querySelector(shown)?.replaceWith(element);
  };
  after(node, "onAdded", () => requestAnimationFrame(takeOver));
}
