// Connects the editor to Edit Bindings. The `edits` text widget is the only stored state.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { EditorView } from "./editor_view.js";
import { addDisplay, after, executionId } from "./widgets.js";

const POLL_MS = 200;
const REWRITTEN_ON_QUEUE = /\{|\/\/|\/\*/; // wildcards and comments

/** A widget's value, unless another node supplies it. */
function literal(node, name) {
  const isLinked = node.inputs?.some((input) => input.name === name && input.link != null);
  return isLinked ? undefined : node.widgets?.find((widget) => widget.name === name)?.value;
}

class Editor {
  constructor(node) {
    this.node = node;
    this.lastRun = null; // the spec that came in, and the edits, when the node last ran
    this.shown = null;
    this.history = [];
    this.work = Promise.resolve();
    this.view = new EditorView({
      act: (verb, places) => this.enqueue(() => this.act(verb, places)),
      undo: () => this.history.length && this.write(this.history.pop()),
      refresh: () => {
        this.shown = null;
        app.queuePrompt(0, 1, [executionId(node)]);
      },
    });
    addDisplay(node, this.view.root, 260);
    node.widgets.find(({ name }) => name === "edits").options.getMaxHeight = () => 100;
    after(node, "onExecuted", (message) => (this.lastRun = message?.source?.[0] ?? this.lastRun));
    // Text changes in many ways (typing, undo, loading, relinking), and no one event covers them.
    after(node, "onAdded", () => {
      clearInterval(this.timer);
      this.timer = setInterval(() => this.busy || this.enqueue(() => this.follow()), POLL_MS);
    });
    after(node, "onRemoved", () => clearInterval(this.timer));
  }

  /** What the route needs, or null. It is live if it is the text of an Extract Bindings. */
  state() {
    const source = this.node.graph && this.node.getInputNode(0);
    const isBuiltin = source?.comfyClass === "SemBindExtract" && literal(source, "extractor") === "builtin";
    const prompt = isBuiltin ? literal(source, "text") : undefined;
    const edits = literal(this.node, "edits");
    if (prompt !== undefined && edits !== undefined && !REWRITTEN_ON_QUEUE.test(prompt)) {
      return { live: true, prompt, edits };
    }
    return this.lastRun && { live: false, ...this.lastRun, edits: edits ?? this.lastRun.edits };
  }

  enqueue(job) {
    this.busy = (this.busy ?? 0) + 1;
    this.work = this.work.then(job).finally(() => this.busy--);
  }

  async follow() {
    const state = this.state();
    this.view.buttons.undo.disabled = !this.history.length;
    if (JSON.stringify(state) === this.shown) return;
    this.shown = JSON.stringify(state);
    if (state) return void (await this.request(state));
    this.view.show(null);
    this.view.setStatus("Press Refresh to see the bindings. Nothing is sampled.", "stale");
  }

  async act(verb, places) {
    const state = this.state();
    if (JSON.stringify(state) !== this.shown) return; // the words under the click have changed
    if (literal(this.node, "edits") === undefined) {
      return this.view.setStatus("The edits come from another node. Change them there.", "error");
    }
    const edits = await this.request({ ...state, verb, places });
    if (edits === undefined || literal(this.node, "edits") !== state.edits) return;
    this.history.push(state.edits);
    this.write(edits);
    this.shown = JSON.stringify({ ...state, edits });
  }

  /** Shows the answer, and returns its edits. */
  async request({ live, ...body }) {
    try {
      const response = await api.fetchApi("/semantic_binding/edit", {
        method: "POST",
        headers: { "Content-Type": "application/json" },
        body: JSON.stringify(body),
      });
      const answer = await response.json();
      if (!response.ok) return void this.view.setStatus(answer.error, "error");
      this.view.show(answer.view);
      if (live) this.view.setStatus("");
      else this.view.setStatus("May be stale: this is from the last run. Refresh updates it.", "stale");
      return answer.edits;
    } catch (error) {
      this.view.setStatus(`No answer from ComfyUI (${error.message}). Press Refresh.`, "error");
    }
  }

  write(edits) {
    const widget = this.node.widgets.find(({ name }) => name === "edits");
    app.canvas.emitBeforeChange(); // so that ComfyUI's own undo knows of it
    widget.value = edits;
    widget.callback?.(edits);
    app.canvas.emitAfterChange();
  }
}

app.registerExtension({
  name: "semantic-binding.editor",
  setup() {
    const href = new URL("editor.css", import.meta.url);
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
  },
  nodeCreated(node) {
    if (node.comfyClass === "SemBindEdit") new Editor(node);
  },
});
