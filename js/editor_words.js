// The prompt as words that can be selected, with the pointer or the keys.
import { div, element } from "./dom.js";

export const covers = ([first, stop], word) => first <= word && word < stop;

export class Words {
  /** `pick(word)` may take a click for itself, or return the range that it selects. */
  constructor(pick, onChange) {
    Object.assign(this, { pick, onChange, words: [], selection: null, cursor: 0, anchor: 0 });
    this.root = Object.assign(div("prompt"), { role: "group", ariaLabel: "Prompt", dir: "auto" });
    const at = (event) => this.words.indexOf(event.target);
    this.root.onpointerdown = (event) => {
      if (event.button === 0 && at(event) >= 0) this.isDragging = this.press(at(event), event.shiftKey);
    };
    this.root.onpointermove = (event) => {
      this.isDragging &&= event.buttons === 1;
      if (this.isDragging && at(event) >= 0 && at(event) !== this.cursor) this.press(at(event), true);
    };
    this.root.ondblclick = (event) => {
      if (at(event) < 0) return;
      const stop = this.view.starts.indexOf(true, at(event) + 1);
      this.select([this.view.starts.lastIndexOf(true, at(event)), stop < 0 ? this.words.length : stop]);
    };
  }

  /** `paint(element, word)` styles a word. A selection stays while the prompt does. */
  show(view, paint) {
    const hadFocus = this.root.contains(document.activeElement);
    if (view?.prompt !== this.view?.prompt) {
      this.selection = null;
      this.words = (view?.words ?? []).map((text) => element("span", { role: "button", tabIndex: -1 }, text));
      this.gaps = (view?.gaps ?? []).map((text) => element("span", {}, text));
      this.root.replaceChildren(...this.gaps.flatMap((gap, word) => [gap, this.words[word] ?? ""]));
      this.moveCursor(this.cursor, hadFocus);
    }
    this.view = view;
    this.words.forEach(paint);
    // What lies between two words of one colour takes it too.
    this.words.forEach((word, i) => {
      const [gap, style] = [this.gaps[i], word.style.cssText];
      const isJoined = word.className === "sembind-owned" && this.words[i - 1]?.style.cssText === style;
      gap.className = isJoined ? word.className : "";
      gap.style.cssText = isJoined ? style : "";
    });
    this.select(this.selection);
  }

  select(range) {
    this.selection = range;
    const has = (word) => Boolean(range) && covers(range, word);
    this.words.forEach((word, i) => {
      word.ariaPressed = has(i);
      this.gaps[i].toggleAttribute("data-selected", has(i) && has(i - 1));
    });
    this.onChange();
  }

  /** Returns whether the press selected something. */
  press(word, extend) {
    this.moveCursor(word, true);
    if (extend && this.selection) {
      this.select([Math.min(this.anchor, word), Math.max(this.anchor, word) + 1]);
      return true;
    }
    const [range, now] = [this.pick(word), this.selection];
    if (!range) return false;
    this.anchor = word;
    // A second click narrows a selection to one word, and a third clears it.
    if (!now || !covers(now, word)) this.select(range);
    else this.select(now[1] - now[0] > 1 ? [word, word + 1] : null);
    return true;
  }

  /** Takes the keys, and scrolls nothing. */
  focus() {
    this.words[this.cursor]?.focus({ preventScroll: true });
  }

  moveCursor(word, focus) {
    if (this.words[this.cursor]) this.words[this.cursor].tabIndex = -1;
    this.cursor = Math.max(0, Math.min(word, this.words.length - 1));
    const target = this.words[this.cursor];
    if (!target) return;
    target.tabIndex = 0;
    if (!focus) return;
    // The browser's own scrolling would shift ComfyUI's canvas as well.
    this.focus();
    const box = target.offsetParent;
    if (box)
      box.scrollTop = Math.min(
        target.offsetTop,
        Math.max(box.scrollTop, target.offsetTop + target.offsetHeight - box.clientHeight),
      );
  }

  /** The nearest word on the line above (-1) or below (1) the cursor. */
  beside(way) {
    const from = this.words[this.cursor];
    const distance = (word) =>
      1000 * Math.abs(word.offsetTop - from.offsetTop) + Math.abs(word.offsetLeft - from.offsetLeft);
    const found = this.words.filter((word) => (word.offsetTop - from.offsetTop) * way > 4);
    return this.words.indexOf(found.sort((a, b) => distance(a) - distance(b))[0] ?? from);
  }

  /** Returns whether the key was one of its own. */
  onKey({ key, shiftKey }) {
    const { cursor } = this;
    if (key === "Enter" || key === " ") return this.press(cursor, shiftKey) || true;
    const moves = {
      ArrowLeft: () => cursor - 1,
      ArrowRight: () => cursor + 1,
      Home: () => 0,
      End: () => Infinity,
    };
    const move = { ...moves, ArrowUp: () => this.beside(-1), ArrowDown: () => this.beside(1) }[key];
    if (!move) return false;
    if (shiftKey && !this.selection) this.select([(this.anchor = cursor), cursor + 1]);
    this.moveCursor(move(), true);
    if (shiftKey) this.press(this.cursor, true);
    return true;
  }
}
