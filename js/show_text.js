// Shows a node's text result (the bindings, the report) inside the node.
import { app } from "../../scripts/app.js";
import { addDisplay, after } from "./widgets.js";

const NODES = ["Extract", "FromLLM", "Structure", "KSampler", "Inspect"].map((n) => `SemBind${n}`);

app.registerExtension({
  name: "semantic-binding.show-text",
  nodeCreated(node) {
    if (!NODES.includes(node.comfyClass)) return;
    const box = Object.assign(document.createElement("textarea"), {
      readOnly: true,
      className: "sembind-result",
      placeholder: "The result shows here after a run.",
      ariaLabel: "Result",
    });
    addDisplay(node, box, 100);
    after(node, "onExecuted", (message) => (box.value = (message?.text ?? []).join("\n")));
  },
});
