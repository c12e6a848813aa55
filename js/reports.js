// Shows in each node what it did: its own result, and the reports of the runs that it joined.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addDisplay, after, executionId } from "./widgets.js";

const NODES = ["Prompt", "Extract", "LLMPrompt", "FromLLM", "Structure", "RBind", "KSampler", "Inspect"].map(
  (name) => `SemBind${name}`,
);
const UNUSED =
  "Not used: no sampler received this node's result. Connect it to the sampler. " +
  "A node on the way, such as Conditioning (Concat), may have dropped it.";

// Undo and tab switches make every node anew, so results are kept by tab and node id.
const tabs = new WeakMap();
const jobs = new Map(); // by prompt id: the queued graph, its tab's results, and what has changed
const boxes = new Map(); // by node
let queued = Promise.resolve(); // a job's first events can arrive before its id does
let running;

function results() {
  const tab = app.extensionManager.workflow.activeWorkflow ?? app;
  if (!tabs.has(tab)) tabs.set(tab, new Map());
  return tabs.get(tab);
}

function resultOf(job, id) {
  if (job.graph[id]?.class_type !== job.results.get(id)?.kind) job.results.delete(id);
  if (!job.results.has(id)) job.results.set(id, { kind: job.graph[id]?.class_type, runs: new Map() });
  return job.results.get(id);
}

function drawn({ legend, images }) {
  const pictures = images.map((src) => Object.assign(new Image(), { src, alt: "Regions" }));
  const names = legend.map(([name, colour]) => {
    const row = Object.assign(document.createElement("div"), { textContent: name, title: name });
    row.style.borderColor = colour;
    return row;
  });
  return [...names, ...pictures];
}

function show() {
  for (const [node, { box, pictures }] of boxes) {
    const found = node.graph && results().get(executionId(node));
    const own = found?.kind === node.comfyClass ? found : { runs: new Map() };
    const runs = [...own.runs].map(([sampler, { text }]) =>
      own.runs.size > 1 ? `Sampler #${sampler}: ${text}` : text,
    );
    box.value = [own.unused && UNUSED, ...runs, own.text].filter(Boolean).join("\n\n");
    pictures.replaceChildren(...[...own.runs.values()].flatMap(({ regions }) => regions.flatMap(drawn)));
  }
}

/** Drops the reports of some samplers. */
function forget(job, isStale) {
  for (const [id, { runs }] of job.results) {
    for (const sampler of runs.keys()) {
      if (isStale(sampler) && runs.delete(sampler)) job.changed.add(id);
    }
  }
}

function failed(job, { node_id }) {
  job.results.delete(String(node_id));
  forget(job, (sampler) => !job.reached.has(sampler) || sampler === String(node_id));
}

const EVENTS = {
  execution_cached: (job, { nodes }) => nodes.forEach((id) => job.reached.add(id)),
  executing(job, detail) {
    if (detail === null) return;
    const id = String(detail);
    job.reached.add(id);
    job.changed.add(id);
    job.results.delete(id);
    forget(job, (sampler) => sampler === id);
  },
  executed(job, { node, output }) {
    if (!NODES.includes(job.graph[node]?.class_type)) return;
    Object.assign(resultOf(job, node), { text: output?.text?.join("\n"), awaits: output?.awaits?.[0] });
  },
  "semantic_binding.report"(job, report) {
    Object.assign(resultOf(job, report.node), { awaits: true, unused: false }).runs.set(report.sampler, report);
  },
  execution_success(job) {
    forget(job, (sampler) => !(sampler in job.graph));
    for (const id of job.changed) {
      const result = job.results.get(id);
      if (result) result.unused = result.awaits && !result.runs.size;
    }
  },
  execution_error: failed,
  execution_interrupted: failed,
};

app.registerExtension({
  name: "semantic-binding.reports",
  setup() {
    // A tab may become the active one some time after its graph has been loaded.
    let shown;
    app.extensionManager.workflow.$subscribe(() => shown !== (shown = results()) && show());
    const queuePrompt = api.queuePrompt;
    api.queuePrompt = function (number, prompt, ...rest) {
      const job = { graph: prompt.output, results: results(), changed: new Set(), reached: new Set() };
      const answer = queuePrompt.call(this, number, prompt, ...rest);
      const known = answer.then(({ prompt_id }) => jobs.set(prompt_id, job));
      queued = Promise.allSettled([queued, known]).then(() => {});
      return answer;
    };
    api.addEventListener("execution_start", ({ detail }) => {
      const previous = running;
      running = detail.prompt_id;
      queued = queued.then(() => jobs.delete(previous));
    });
    for (const [name, handle] of Object.entries(EVENTS)) {
      api.addEventListener(name, ({ detail }) => {
        const id = running;
        queued = queued.then(() => jobs.has(id) && (handle(jobs.get(id), detail), show())).catch(console.error);
      });
    }
  },
  afterConfigureGraph: () => void setTimeout(show),
  nodeCreated(node) {
    if (!NODES.includes(node.comfyClass)) return;
    const box = Object.assign(document.createElement("textarea"), {
      readOnly: true,
      className: "sembind-result",
      placeholder: "The result shows here after a run.",
      ariaLabel: "Result",
    });
    const [root, pictures] = ["sembind-report", "sembind-regions"].map((className) =>
      Object.assign(document.createElement("div"), { className }),
    );
    root.append(pictures, box);
    addDisplay(node, root, node.comfyClass === "SemBindPrompt" ? 140 : 100);
    if (node.comfyClass === "SemBindPrompt") {
      node.widgets.find(({ name }) => name === "edits").options.getMaxHeight = () => 70;
    }
    after(node, "onAdded", () => boxes.set(node, { box, pictures }));
    after(node, "onRemoved", () => boxes.delete(node));
  },
});
