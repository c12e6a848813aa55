// The editor's frame: notes, the two pages and the keys. It knows nothing of ComfyUI or the grammar.
import { button, div } from "./dom.js";
import { DetailsPage } from "./editor_details.js";
import { SubjectsPage } from "./editor_subjects.js";
import { Words } from "./editor_words.js";

const ORIGINS = {
  run: "The prompt of the last run.",
  drawn: "The wildcards of the last run.",
  draw: "One draw of the wildcards.",
};

export class EditorView {
  /** `handlers` has act(action), undo(), toggleText() and perhaps refresh(). */
  constructor(report, handlers) {
    this.handlers = handlers;
    this.view = null;
    [this.subjects, this.details] = [new SubjectsPage(this), new DetailsPage(this)];
    this.page = this.subjects;
    this.words = new Words(
      (word) => this.page.pick(word),
      () => this.mark(),
    );
    this.error = Object.assign(div("error"), { role: "alert" });
    this.notes = Object.assign(div("notes"), { role: "status" });
    this.hint = Object.assign(div("hint"), { ariaLive: "polite" });
    this.buttons = {
      details: button("Details", "Show the attributes and relations that R-Bind guides", () => this.turn()),
      text: button("Text", "Show the corrections as text", handlers.toggleText),
      undo: button("Undo", "Take back the last click", () => {
        this.keepKeys();
        handlers.undo();
      }),
      refresh: button("Refresh", "Run this node's inputs, without sampling", handlers.refresh),
    };
    const body = div("body", this.words.root, this.details.list);
    const tools = [this.subjects.tools, this.details.tools];
    const foot = div("foot", this.hint, ...Object.values(this.buttons));
    this.root = div(
      "editor",
      this.error,
      this.notes,
      ...tools,
      div("middle", body, this.subjects.canvas.root),
      foot,
      report,
    );
    this.root.addEventListener("keydown", (event) => this.onKey(event));
    this.show(null);
  }

  /** `origin` is a key of ORIGINS, or "none" for a prompt that only a run can tell. */
  show(view, origin) {
    Object.assign(this, { view, origin });
    const { page, subjects, details, handlers } = this;
    const forget = button("Forget", "Delete the corrections that no longer fit", () =>
      this.act("forget", []),
    );
    const unknown = `The prompt is not known yet. ${handlers.refresh ? "Press Refresh" : "Run the workflow"} to see it.`;
    const notes = origin === "none" ? [unknown] : (view?.notes ?? []);
    this.notes.replaceChildren(
      ...(view?.can_forget ? [forget] : []),
      ...notes.map((note) => div("note", note)),
    );
    this.fail("");
    subjects.tools.hidden = subjects.canvas.root.hidden = page !== subjects;
    details.tools.hidden = details.list.hidden = page !== details;
    this.buttons.details.ariaPressed = page === details;
    this.buttons.refresh.hidden = !handlers.refresh || !["run", "none"].includes(origin);
    page.show(view);
    this.words.show(view, (target, word) => {
      target.style.cssText = "";
      page.paint(target, word);
    });
  }

  /** What the node knows: the last run's `failure`, the picture's `shape`, and the buttons' states. */
  update(facts) {
    if (JSON.stringify(facts) === JSON.stringify(this.facts)) return;
    this.facts = facts;
    this.subjects.canvas.setShape(facts.shape);
    this.buttons.undo.disabled = !facts.canUndo;
    this.buttons.text.ariaPressed = facts.showsText;
    this.buttons.text.classList.toggle("sembind-filled", facts.hasEdits);
    this.fail(this.problem);
  }

  fail(problem) {
    this.problem = problem;
    const failure = this.facts?.failure;
    this.error.textContent = problem || (failure ? `The last run failed. ${failure}` : "");
  }

  turn() {
    const { problem } = this;
    this.page.cancel();
    this.page = this.page === this.subjects ? this.details : this.subjects;
    this.show(this.view, this.origin);
    this.fail(problem);
  }

  /** A button that its own click disables or removes would hand the keys back to ComfyUI. */
  keepKeys() {
    if (this.root.querySelector("button:focus")) this.words.focus();
  }

  act(verb, places, value) {
    this.keepKeys();
    this.handlers.act({ words: this.view.prompt, verb, places, value });
    this.words.select(null);
  }

  mark() {
    const { selection } = this.words;
    const hint = this.page.mark(selection);
    const isIdle = !selection && typeof hint === "string";
    const shown = this.view?.words.length ? (isIdle && ORIGINS[this.origin]) || hint : "";
    if (this.hint.firstChild !== shown) this.hint.replaceChildren(shown);
  }

  onKey(event) {
    const isCommand = event.ctrlKey || event.metaKey;
    // ComfyUI undoes and redoes on these keys. The browser would do so too, in the text last typed.
    if (isCommand && /^[zy]$/i.test(event.key)) event.preventDefault();
    if (isCommand || event.altKey || event.target.matches("select, textarea")) return;
    const part = [this.words, this.subjects.canvas].find(({ root }) => root.contains(event.target));
    const key = event.key.toLowerCase().replace("backspace", "delete");
    if (!part?.onKey(event)) {
      if (key === "enter" || key === " ") event.target.click();
      else if (key === "escape") (this.page.cancel(), this.words.select(null));
      else if (key === "delete" || key in this.page.keys) this.page.keys[key]?.click();
      else return;
    }
    // ComfyUI has its own uses for these keys: Delete would remove the node.
    event.preventDefault();
    event.stopPropagation();
  }
}
