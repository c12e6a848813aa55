// Draws a spec and turns clicks and keys into actions. It knows nothing of ComfyUI or the grammar.

const GOLDEN_ANGLE = 137.5;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children); // strings become text, never markup
  return made;
}

const covers = (part, word) => part.place[0] <= word && word < part.place[1];
const overlaps = (part, [first, stop]) => part.place[0] < stop && first < part.place[1];

function coloured(target, entity) {
  target.style.setProperty("--hue", (205 + entity * GOLDEN_ANGLE) % 360);
  return target;
}

export class EditorView {
  /** `handlers` has act(verb, places), undo() and refresh(). */
  constructor(handlers) {
    this.handlers = handlers;
    this.view = null;
    this.selection = null; // [first word, one past the last]
    this.ends = null; // while linking: the entities picked so far
    this.cursor = 0;
    this.status = element("div", { className: "sembind-status", role: "status" });
    this.prompt = element("div", { className: "sembind-prompt", role: "group", ariaLabel: "Prompt" });
    this.hint = element("div", { className: "sembind-hint", ariaLive: "polite" });
    this.list = element("div", { className: "sembind-list" });
    const button = (textContent, title, onclick) =>
      element("button", { type: "button", textContent, title, onclick });
    this.buttons = {
      entity: button("Entity", "Make the selected words an entity (E)", () => this.act("entity")),
      link: button("Link", "Make the selected words a relation (L)", () => this.startLink()),
      reverse: button("Reverse", "Swap subject and object (R)", () => this.act("reverse")),
      phrase: button("Phrase", "Add or remove a noun phrase (P)", () => this.act("phrase")),
      remove: button("Remove", "Unbind the selected words (Delete)", () => this.act("remove")),
      undo: button("Undo", "Take back the last click", handlers.undo),
      refresh: button("Refresh", "Run this node's inputs, without sampling", handlers.refresh),
    };
    const tools = element("div", { className: "sembind-tools" }, ...Object.values(this.buttons));
    const body = element("div", { className: "sembind-body" }, this.status, this.prompt, this.list);
    this.root = element("div", { className: "sembind-editor" }, tools, this.hint, body);
    this.root.addEventListener("keydown", (event) => this.onKey(event));
    this.mark();
  }

  setStatus(text, kind = "") {
    this.status.textContent = text;
    this.root.dataset.state = kind;
  }

  show(view) {
    const hadFocus = this.root.contains(document.activeElement);
    Object.assign(this, { view, selection: null, ends: null });
    this.words = (view?.words ?? []).map((text, word) => this.drawWord(text, word));
    const gaps = view?.gaps ?? [];
    this.prompt.replaceChildren(...gaps.flatMap((gap, word) => [gap, this.words[word] ?? ""]));
    this.list.replaceChildren(...(view ? this.drawList(view) : []));
    this.moveCursor(this.cursor, hadFocus);
    this.mark();
  }

  /** What a word belongs to: its kind, the part, and the entity whose colour it takes. */
  roleOf(word) {
    const { entities, attributes, relations } = this.view;
    const entity = entities.findIndex((part) => covers(part, word));
    if (entity >= 0) return { kind: "entity", part: entities[entity], entity };
    const attribute = attributes.find((part) => covers(part, word));
    if (attribute) return { kind: "attribute", part: attribute, entity: attribute.owner };
    const relation = relations.find((part) => covers(part, word));
    return { kind: relation ? "relation" : "word", part: relation };
  }

  drawWord(textContent, word) {
    const { kind, entity } = this.roleOf(word);
    const title = kind === "attribute" ? `attribute of ${this.view.entities[entity].text}` : kind;
    const onclick = (event) => this.pick(word, event.shiftKey);
    const className = `sembind-${kind}`;
    const made = element("button", { type: "button", tabIndex: -1, textContent, className, title, onclick });
    return entity === undefined ? made : coloured(made, entity);
  }

  drawList({ entities, attributes, relations, phrases, notes }) {
    const span = (kind, part) => element("span", { className: `sembind-${kind}` }, part.text);
    const name = (entity) => coloured(span("entity", entities[entity]), entity);
    const looks = (entity) =>
      attributes
        .filter((part) => part.owner === entity)
        .flatMap((part, i) => [i ? ", " : ": ", coloured(span("attribute", part), entity)]);
    const row = (...children) => element("div", {}, ...children);
    return [
      ...entities.map((_, entity) => row(name(entity), ...looks(entity))),
      ...relations.map((r) => row(name(r.subject), " → ", span("relation", r), " → ", name(r.object))),
      element("div", { className: "sembind-phrases" }, phrases.map((p) => `[${p.text}]`).join(" ")),
      ...notes.map((note) => element("div", { className: "sembind-note" }, note)),
    ];
  }

  pick(word, extend) {
    const { kind, part } = this.roleOf(word);
    const { selection } = this;
    this.moveCursor(word, true);
    if (this.ends) {
      if (kind === "entity") this.ends.push(part.place);
      if (this.ends.length === 2) return this.act("link", ...this.ends);
    } else if (extend && selection) {
      this.selection = [Math.min(selection[0], word), Math.max(selection[1], word + 1)];
    } else if (kind === "entity" && this.canAttach()) {
      return this.act("attach", part.place);
    } else if (selection && covers({ place: selection }, word)) {
      // A second click narrows a selection to one word, and a third clears it.
      this.selection = selection[1] - selection[0] > 1 ? [word, word + 1] : null;
    } else {
      this.selection = part?.place ?? [word, word + 1];
    }
    this.mark();
  }

  selected(kind) {
    return Boolean(this.selection && this.view[kind].some((part) => overlaps(part, this.selection)));
  }

  canAttach() {
    return this.selection && !this.selected("entities") && !this.selected("relations");
  }

  startLink() {
    this.ends = [];
    this.mark();
  }

  act(verb, ...ends) {
    this.moveCursor(this.cursor, true);
    this.handlers.act(verb, [this.selection, ...ends]);
    Object.assign(this, { selection: null, ends: null });
    this.mark();
  }

  /** Shows the selection, and what can be done with it. */
  mark() {
    const { selection, buttons, ends } = this;
    this.words?.forEach((word, i) => {
      word.ariaPressed = Boolean(selection && covers({ place: selection }, i));
    });
    buttons.entity.disabled = buttons.link.disabled = !selection;
    buttons.phrase.disabled = !selection || selection[1] - selection[0] < 2;
    buttons.reverse.disabled = !this.selected("relations");
    buttons.remove.disabled = !["entities", "attributes", "relations"].some((k) => this.selected(k));
    let hint = selection ? "Choose a button, or Shift-click to select more." : "Click a word.";
    if (this.canAttach()) hint = "Click the entity that this describes.";
    if (ends) hint = `Click the relation's ${ends.length ? "object" : "subject"}.`;
    this.hint.textContent = this.view ? hint : "";
  }

  moveCursor(word, focus) {
    if (this.words[this.cursor]) this.words[this.cursor].tabIndex = -1;
    this.cursor = Math.max(0, Math.min(word, this.words.length - 1));
    const target = this.words[this.cursor];
    if (target) target.tabIndex = 0;
    if (focus) target?.focus({ preventScroll: true });
  }

  onKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || !this.view) return;
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const names = { e: "entity", l: "link", r: "reverse", p: "phrase", Delete: "remove", Backspace: "remove" };
    if (step) {
      this.moveCursor(this.cursor + step, true);
    } else if (event.key === "Enter" || event.key === " ") {
      if (this.prompt.contains(event.target)) this.pick(this.cursor, event.shiftKey);
      else event.target.click();
    } else if (event.key === "Escape") {
      Object.assign(this, { selection: null, ends: null });
      this.mark();
    } else if (names[event.key]) {
      this.buttons[names[event.key]].click();
    } else {
      return;
    }
    // ComfyUI has its own uses for these keys: Delete would remove the node.
    event.preventDefault();
    event.stopPropagation();
  }
}
