// The editor's first page: whose each word is, and where each subject stands.
import { button, coloured, div, element, redraw } from "./dom.js";
import { Canvas } from "./editor_canvas.js";

const PLACES = ["left", "center", "right", "top", "bottom"];

export class SubjectsPage {
  /** `editor` has the `view`, its `words`, `act(verb, places, value)` and `mark()`. */
  constructor(editor) {
    this.editor = editor;
    this.chosen = null; // the subject whose place is being set
    this.canvas = new Canvas((subject, box) => this.place(subject, box));
    const forSelection = (verb) => () => editor.act(verb, [editor.words.selection]);
    this.scene = button("Scene", "Let the selected words count everywhere (0)", forSelection("scene"));
    this.add = button("+ New", "Make the selected words a new subject (N)", forSelection("subject"));
    this.tools = div("tools");
    this.places = element("select", {
      ariaLabel: "Place",
      onchange: () => this.place(this.chosen, this.places.value || null),
    });
    this.places.append(
      new Option("as the prompt says", ""),
      ...PLACES.map((place) => new Option(place)),
      new Option("in its box", "box"),
    );
    this.places.lastChild.hidden = true;
    const remove = button("Remove", "Give all its words to the scene", () =>
      editor.act("scene", [this.subject.place]),
    );
    this.options = div("options", this.places, remove);
  }

  get subject() {
    return this.editor.view?.subjects[this.chosen];
  }

  get keys() {
    return { ...Object.fromEntries(this.chips.map((chip, i) => [i + 1, chip])), 0: this.scene, n: this.add };
  }

  show(view) {
    const subjects = view?.subjects ?? [];
    if (subjects.length !== this.chips?.length) this.chosen = null;
    this.chips = subjects.map(({ text }, i) => {
      const chip = button(
        `${i + 1}. ${text}`,
        `Give the selected words to "${text}", or choose its place`,
        () => this.press(i),
      );
      return coloured(Object.assign(chip, { className: "sembind-chip" }), view.colours[i]);
    });
    redraw(this.tools, [...this.chips, this.scene, this.add]);
    this.canvas.show(view, this.chosen);
  }

  paint(target, word) {
    const { owners, colours, subjects } = this.editor.view;
    const subject = subjects[owners[word]];
    target.className = subject ? "sembind-owned" : "";
    target.title = subject ? `belongs to ${subject.text}` : "counts everywhere";
    coloured(target, colours[owners[word]]);
  }

  pick(word) {
    return [word, word + 1];
  }

  press(subject) {
    const { words, view } = this.editor;
    if (words.selection) return this.editor.act("give", [words.selection, view.subjects[subject].place]);
    this.choose(this.chosen === subject ? null : subject);
    this.editor.mark();
  }

  choose(subject) {
    if (subject !== this.chosen) this.canvas.show(this.editor.view, (this.chosen = subject));
  }

  place(subject, value) {
    this.editor.act("place", [this.editor.view.subjects[subject].place], value);
  }

  cancel() {
    this.choose(null);
  }

  /** Shows what can be done now, and returns the hint. */
  mark(selection) {
    if (selection) this.cancel();
    this.scene.disabled = this.add.disabled = !selection;
    this.chips.forEach((chip, i) => (chip.ariaPressed = i === this.chosen));
    if (!this.subject) return selection ? "Now click whose they are." : "Select words to correct them.";
    this.places.value = this.subject.box ? "box" : (this.subject.side ?? "");
    return this.options;
  }
}
