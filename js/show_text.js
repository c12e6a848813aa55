// Shows a node's text result (the bindings, the report) inside the node.
import { app } from "../../scripts/app.js";

const NODES = new Set(["SemBindExtract", "SemBindEdit", "SemBindKSampler"]);
const WIDGET = "sembind_result";

function addResultWidget(node) {
  const box = document.createElement("textarea");
  box.readOnly = true;
  box.className = "comfy-multiline-input";
  box.placeholder = "The result shows here after a run.";
  box.setAttribute("aria-label", "Result");
  box.style.cssText = "width: 100%; height: 100%; opacity: 0.8; font-family: monospace";
  const widget = node.addDOMWidget(WIDGET, WIDGET, box, { serialize: false, getMinHeight: () => 90 });
  // Not stored in the workflow either, so that inputs added later keep their places.
  widget.serialize = false;
  return box;
}

app.registerExtension({
  name: "semantic-binding.show-text",
  nodeCreated(node) {
    if (!NODES.has(node.comfyClass)) return;
    const box = addResultWidget(node);
    const onExecuted = node.onExecuted;
    node.onExecuted = function (message) {
      onExecuted?.apply(this, arguments);
      box.value = (message?.text ?? []).join("\n");
    };
  },
});
