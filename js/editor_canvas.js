// The picture, with a box for each subject. A box is left, top, right and bottom, in percent.
import { coloured, div, element, redraw } from "./dom.js";

const [WIDTH, HEIGHT] = [112, 92];
const [SMALLEST, KEY_STEP] = [5, 5];
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const within = (value, low, high) => Math.max(low, Math.min(Math.round(value), high));

function moved([left, top, right, bottom], dx, dy) {
  [dx, dy] = [within(dx, -left, 100 - right), within(dy, -top, 100 - bottom)];
  return [left + dx, top + dy, right + dx, bottom + dy];
}

const resized = ([left, top, right, bottom], dx, dy) => [
  left,
  top,
  Math.min(within(right + dx, left + SMALLEST, 100), 100),
  Math.min(within(bottom + dy, top + SMALLEST, 100), 100),
];

function put(target, [left, top, right, bottom]) {
  target.style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
}

export class Canvas {
  /** `place(subject, box)` stores a box, or with null takes it away. */
  constructor(place) {
    this.place = place;
    this.root = Object.assign(div("canvas"), { role: "group", ariaLabel: "Places" });
    this.root.onpointerdown = (event) => event.button === 0 && this.drag(event);
  }

  setShape(shape) {
    this.root.style.height = `${Math.min(HEIGHT, WIDTH / shape)}px`;
    this.root.style.aspectRatio = shape;
  }

  /** While a subject is `chosen`, dragging outside its box draws a new one. */
  show(view, chosen) {
    Object.assign(this, { view, chosen, boxes: [...(view?.boxes ?? [])] });
    this.root.classList.toggle("sembind-drawing", chosen !== null);
    const boxes = this.boxes.map((box, i) => {
      const subject = view.subjects[i];
      const title = `${subject.text}: drag to move it, or its corner to resize it`;
      const made = element(
        "div",
        { className: "sembind-box", tabIndex: 0, role: "button", title },
        `${i + 1}`,
        div("corner"),
      );
      made.classList.toggle("sembind-fixed", Boolean(subject.box ?? subject.side));
      made.ariaPressed = i === chosen;
      made.style.zIndex = 100 - Math.round(((box[2] - box[0]) * (box[3] - box[1])) / 100); // small ones on top
      put(made, box);
      return coloured(made, view.colours[i]);
    });
    redraw(this.root, boxes);
  }

  drag(start) {
    const hit = [...this.root.children].indexOf(start.target.closest(".sembind-box"));
    const isCorner = start.target.matches(".sembind-corner");
    const draws = this.chosen !== null && !(hit === this.chosen && (isCorner || this.view.subjects[hit].box));
    const subject = draws ? this.chosen : hit;
    if (!this.boxes[subject]) return;
    const frame = this.root.getBoundingClientRect();
    const at = ({ clientX, clientY }) => [
      (100 * (clientX - frame.x)) / frame.width,
      (100 * (clientY - frame.y)) / frame.height,
    ];
    const [from, [x0, y0]] = [this.boxes[subject], at(start)];
    let box = from;
    this.root.setPointerCapture(start.pointerId);
    this.root.onpointermove = (event) => {
      const [x, y] = at(event);
      if (box === from && Math.hypot(x - x0, y - y0) < 3) return; // a click is no drag
      const corner = [Math.min(x0, x), Math.min(y0, y)].map((edge) => within(edge, 0, 100 - SMALLEST));
      if (draws) box = resized([...corner, 0, 0], Math.max(x0, x), Math.max(y0, y));
      else box = (isCorner ? resized : moved)(from, x - x0, y - y0);
      if (this.root.children[subject]) put(this.root.children[subject], box);
    };
    this.root.onlostpointercapture = () => {
      this.root.onpointermove = null;
      if (`${box}` !== `${from}`) this.place(subject, box);
    };
  }

  /** Returns whether the key was one of its own. */
  onKey({ key, shiftKey, target }) {
    const subject = [...this.root.children].indexOf(target);
    if (key === "Delete" || key === "Backspace") {
      this.place(subject, null);
    } else if (key in ARROWS) {
      const steps = ARROWS[key].map((way) => way * KEY_STEP);
      this.boxes[subject] = (shiftKey ? resized : moved)(this.boxes[subject], ...steps);
      this.place(subject, this.boxes[subject]);
    } else {
      return false;
    }
    return true;
  }
}
