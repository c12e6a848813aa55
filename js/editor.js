// Connects the editor to Bind Prompt or Edit Bindings. The `edits` widget is the only stored state.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { EditorView } from "./editor_view.js";
import { Report } from "./reports.js";
import { isCurrent, resultOf } from "./results.js";
import {
  addDisplay,
  executionId,
  linkedSlot,
  pictureShape,
  setShown,
  typedIn,
  watch,
  widgetOf,
} from "./widgets.js";

const REWRITTEN_ON_QUEUE = /\{|\/\/|\/\*/; // wildcards and comments
const [WIDTH, HEIGHT, SPARE, TEXT_HEIGHT] = [400, 190, 40, 80];

export class Editor {
  constructor(node) {
    this.node = node;
    this.isAlone = node.comfyClass === "SemBindPrompt"; // it reads the prompt itself
    this.edits = widgetOf(node, "edits");
    this.history = [];
    this.work = Promise.resolve();
    this.busy = 0;
    this.report = new Report();
    this.view = new EditorView(this.report.root, {
      act: (action) => this.enqueue(() => this.act(action)),
      undo: () => this.enqueue(() => this.undo()),
      toggleText: () => this.showText(this.edits.hidden),
      refresh: this.isAlone ? null : () => app.queuePrompt(0, 1, [executionId(node)]),
    });
    addDisplay(node, this.view.root, HEIGHT);
    this.edits.options.getMaxHeight = () => TEXT_HEIGHT;
    setShown(node, this.edits, false);
    node.setSize([WIDTH, node.computeSize()[1] + SPARE]); // a stored size replaces this
    watch(node, () => {
      const result = resultOf(node);
      if (linkedSlot(node, "edits") >= 0) this.showText(true);
      this.report.root.hidden = !(this.isAlone && this.report.show(result));
      this.view.update({
        failure: result.error,
        shape: pictureShape(node),
        canUndo: this.history.length > 0,
        showsText: !this.edits.hidden,
        hasEdits: Boolean(this.edits.value),
      });
      if (!this.busy) this.enqueue(() => this.follow());
    });
  }

  showText(isShown) {
    setShown(this.node, this.edits, isShown, SPARE + TEXT_HEIGHT / 2);
  }

  /** What the route needs, or null. `origin` says where a prompt that is not as typed comes from. */
  async state() {
    const reader = this.isAlone ? this.node : this.node.getInputNode(0);
    const isBuiltin =
      this.isAlone ||
      (reader?.comfyClass === "SemBindExtract" && typedIn(reader, "extractor")?.value === "builtin");
    const text = isBuiltin ? typedIn(reader, "text") : undefined;
    const result = resultOf(this.node);
    const edits = typedIn(this.node, "edits")?.value ?? result.source?.edits ?? "";
    if (!text) return result.source ? { ...result.source, edits, origin: "run" } : null;
    if (!text.dynamicPrompts || !REWRITTEN_ON_QUEUE.test(text.value)) return { prompt: text.value, edits };
    if (result.source && isCurrent(result, reader))
      return { prompt: result.source.prompt, edits, origin: "drawn" };
    if (this.draw?.of !== text.value) this.draw = { of: text.value, prompt: await text.serializeValue() };
    return { prompt: this.draw.prompt, edits, origin: "draw" };
  }

  enqueue(job) {
    this.busy++;
    this.work = this.work
      .then(() => this.node.graph && job())
      .catch(console.error)
      .finally(() => this.busy--);
  }

  async follow() {
    const state = await this.state();
    if (JSON.stringify(state) === this.shown) return;
    this.shown = JSON.stringify(state);
    if (state) await this.request(state);
    else this.view.show(null, "none");
  }

  async act({ words, ...action }) {
    const state = await this.state();
    if (linkedSlot(this.node, "edits") >= 0)
      return this.view.fail("The corrections come from another node. Change them there.");
    if (words !== state?.prompt) return this.view.fail("The prompt has changed. Select the words again.");
    const edits = await this.request({ ...state, ...action });
    if (edits === undefined || edits === state.edits) return;
    if (this.edits.value !== state.edits) return this.act({ words, ...action }); // typed meanwhile
    this.history.push([state.edits, edits]);
    this.write(edits);
    this.shown = JSON.stringify({ ...state, edits });
  }

  /** Takes back the last click, and keeps what has been typed or deleted since. */
  undo() {
    if (!this.history.length) return;
    const [before, after, now] = [...this.history.pop(), this.edits.value].map((text) =>
      text ? text.split("\n") : [],
    );
    const kept = before.filter((line) => now.includes(line) || !after.includes(line));
    this.write([...kept, ...now.filter((line) => !after.includes(line))].join("\n"));
  }

  /** Shows the answer, and returns its edits. */
  async request({ origin, ...body }) {
    try {
      const response = await api.fetchApi("/semantic_binding/edit", {
        method: "POST",
        headers: { "Content-Type": "application/json" },
        body: JSON.stringify(body),
      });
      const answer = await response.json();
      if (response.ok) {
        this.view.show({ ...answer.view, prompt: body.prompt }, origin);
        return answer.edits;
      }
      // With edits that cannot be read, the prompt is still shown, without them.
      if (body.edits && !body.verb) await this.request({ ...body, origin, edits: "" });
      this.view.fail(answer.error);
    } catch (error) {
      this.view.fail(`No answer from ComfyUI (${error.message}).`);
      setTimeout(() => (this.shown = undefined), 3000);
    }
  }

  write(edits) {
    app.canvas.emitBeforeChange(); // so that ComfyUI's own undo knows of it
    this.edits.value = edits;
    this.edits.callback?.(edits);
    app.canvas.emitAfterChange();
  }
}
