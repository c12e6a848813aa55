// The editor's second page: the entities, attributes, relations and phrases that guidance binds.
import { button, coloured, div, element } from "./dom.js";
import { covers } from "./editor_words.js";

const GOLDEN_ANGLE = 137.5;
const ASKED = {
  attach: ["Click the word that it describes."],
  share: ["Click the word that it also describes."],
  link: ["Click the relation's subject.", "Click the relation's object."],
};

const colourOf = (entity) => `hsl(${(205 + entity * GOLDEN_ANGLE) % 360} 75% 50%)`;

export class DetailsPage {
  /** `editor` has the `view`, its `words`, `act(verb, places)` and `mark()`. */
  constructor(editor) {
    this.editor = editor;
    this.pending = null; // a verb that waits for more clicks, and its places so far
    const tool = (label, title, verb) => button(label, title, () => this.start(verb));
    this.keys = {
      m: tool("Move", "Make the selected words an attribute of the word that you click next (M)", "attach"),
      s: tool("Share", "Let the selected words describe a further word too (S)", "share"),
      l: tool("Link", "Make the selected words a relation (L)", "link"),
      r: tool("Reverse", "Swap the relation's subject and object (R)", "reverse"),
      e: tool("Entity", "Make the selected words an entity (E)", "entity"),
      p: tool("Phrase", "Add or remove a noun phrase, for StructureDiffusion (P)", "phrase"),
      delete: tool("Remove", "Unbind the selected words (Delete)", "remove"),
    };
    this.tools = div("tools", ...Object.values(this.keys));
    this.list = div("list");
  }

  show(view) {
    this.list.replaceChildren(...(view ? this.rows(view) : []));
  }

  rows({ entities, attributes, relations, phrases }) {
    const span = (kind, part) => element("span", { className: `sembind-${kind}` }, part.text);
    const name = (entity) => coloured(span("entity", entities[entity]), colourOf(entity));
    const remover = (part, ...ends) => {
      const places = [part, ...ends.map((entity) => entities[entity])].map(({ place }) => place);
      const title = `Remove "${part.text}" from ${ends.map((entity) => entities[entity].text).join(" and ")}`;
      return Object.assign(
        button("", title, () => this.editor.act("remove", places)),
        { className: "sembind-remover" },
      );
    };
    const looks = (entity) =>
      attributes
        .filter((part) => part.owner === entity)
        .flatMap((part, i) => [
          i ? ", " : ": ",
          coloured(span("attribute", part), colourOf(entity)),
          remover(part, entity),
        ]);
    const row = (...children) => element("div", {}, ...children);
    return [
      ...entities.map((_, entity) => row(name(entity), ...looks(entity))),
      ...relations.map((r) =>
        row(
          name(r.subject),
          " → ",
          span("relation", r),
          " → ",
          name(r.object),
          remover(r, r.subject, r.object),
        ),
      ),
      div("phrases", phrases.map((phrase) => `[${phrase.text}]`).join(" ")),
    ];
  }

  /** What a word belongs to: its kind, the part, and the entity whose colour it takes. */
  roleOf(word) {
    const { entities, attributes, relations } = this.editor.view;
    const has = (part) => covers(part.place, word);
    const entity = entities.findIndex(has);
    if (entity >= 0) return { kind: "entity", part: entities[entity], entity };
    const attribute = attributes.find(has);
    if (attribute) return { kind: "attribute", part: attribute, entity: attribute.owner };
    return { kind: relations.some(has) ? "relation" : "word", part: relations.find(has) };
  }

  paint(target, word) {
    const { kind, entity } = this.roleOf(word);
    target.className = `sembind-${kind}`;
    target.title = kind === "attribute" ? `attribute of ${this.editor.view.entities[entity].text}` : kind;
    coloured(target, entity !== undefined && colourOf(entity));
  }

  pick(word) {
    const { kind, part } = this.roleOf(word);
    if (!this.pending && kind === "entity" && this.canAttach()) this.start("attach");
    if (!this.pending) return part?.place ?? [word, word + 1];
    const { verb, places } = this.pending;
    if (places.push([word, word + 1]) > ASKED[verb].length) this.editor.act(verb, places);
    else this.editor.mark();
  }

  start(verb) {
    const places = [this.editor.words.selection];
    if (!(verb in ASKED)) return this.editor.act(verb, places);
    this.pending = { verb, places };
    this.editor.mark();
  }

  selected(kind) {
    const { selection } = this.editor.words;
    return (
      Boolean(selection) &&
      this.editor.view[kind].some(({ place }) => place[0] < selection[1] && selection[0] < place[1])
    );
  }

  canAttach() {
    return this.editor.words.selection && !this.selected("entities") && !this.selected("relations");
  }

  cancel() {
    this.pending = null;
  }

  /** Shows what can be done now, and returns the hint. */
  mark(selection) {
    const { keys } = this;
    if (!selection) this.cancel();
    for (const tool of Object.values(keys)) tool.disabled = !selection;
    keys.p.disabled ||= selection[1] - selection[0] < 2;
    keys.r.disabled = !this.selected("relations");
    keys.delete.disabled = !["entities", "attributes", "relations"].some((kind) => this.selected(kind));
    if (this.pending) return ASKED[this.pending.verb][this.pending.places.length - 1];
    if (this.canAttach()) return "Click the entity that it describes.";
    return selection ? "Choose a button above." : "Click a word.";
  }
}
