// Draws a node's result, its reports and its error.
import { coloured, div, element } from "./dom.js";
import { isCurrent, resultOf } from "./results.js";
import { addDisplay, setShown, watch } from "./widgets.js";

const [WIDTH, HEIGHT, SPARE] = [300, 120, 20];
const READERS = ["SemBindExtract", "SemBindLLMPrompt", "SemBindFromLLM"];
// These always have something to say. The others get room only when they do.
const TALKERS = [...READERS, "SemBindStructure", "SemBindRBind", "SemBindKSampler", "SemBindInspect", "SemBindMasks"];
const UNUSED =
  "Not used: no sampler received this node's result. Connect it to the sampler. " +
  "A node on the way, such as Conditioning (Concat), may have dropped it.";
const CHANGED = "The text has changed. Run again to see the result.";

export class Report {
  constructor() {
    const placeholder = "The result shows here after a run.";
    this.box = element("textarea", {
      readOnly: true,
      className: "sembind-result",
      placeholder,
      ariaLabel: "Result",
    });
    this.pictures = div("regions");
    this.root = div("report", this.pictures, this.box);
  }

  /** Returns whether there is anything to see. */
  show({ runs, unused, text }) {
    const reports = [...runs].map(([sampler, run]) =>
      runs.size > 1 ? `Sampler #${sampler}: ${run.text}` : run.text,
    );
    const value = [unused && UNUSED, ...reports, text].filter(Boolean).join("\n\n");
    if (this.box.value !== value) this.box.value = value;
    const regions = [...runs.values()].flatMap((run) => run.regions);
    if (regions.length !== this.regions?.length || regions.some((own, i) => own !== this.regions[i])) {
      this.regions = regions;
      this.pictures.replaceChildren(...regions.flatMap(drawn));
    }
    return Boolean(value);
  }
}

function drawn({ legend, images }) {
  return [
    ...legend.map(([name, colour]) => coloured(element("div", { title: name }, name), colour)),
    ...images.map((src) => element("img", { src, alt: "Regions", title: "The regions of the last run" })),
  ];
}

export function addReport(node) {
  const [report, error] = [new Report(), Object.assign(div("error"), { role: "alert" })];
  const widget = addDisplay(node, div("panel", error, report.root), HEIGHT);
  const isTalker = TALKERS.includes(node.comfyClass);
  setShown(node, widget, isTalker);
  const widen = (height = node.size[1]) => node.setSize([Math.max(node.size[0], WIDTH), height]);
  if (isTalker) widen(node.computeSize()[1] + SPARE); // a stored size replaces this
  watch(node, () => {
    const result = resultOf(node);
    const isStale = READERS.includes(node.comfyClass) && result.text && !isCurrent(result, node);
    const hasText = report.show(isStale ? { ...result, text: CHANGED } : result);
    if (error.textContent !== (result.error ?? "")) error.textContent = result.error ?? "";
    report.root.hidden = Boolean(result.error) && !hasText;
    const isShown = isTalker || hasText || Boolean(result.error);
    if (isShown && widget.hidden) widen();
    setShown(node, widget, isShown, SPARE);
  });
}
