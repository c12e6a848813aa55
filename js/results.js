// What each node last did: its own result, the reports of the runs that it joined, and its error.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { after, executionId, typedIn } from "./widgets.js";

// Undo and tab switches make every node anew, so results are kept by tab and node id.
const tabs = new WeakMap();
const jobs = new Map(); // by prompt id: the queued graph, its tab's results, and what has changed
const nodes = new Set();
let queued = Promise.resolve(); // a job's first events can arrive before its id does
let running;

export const isOurs = (kind) => Boolean(kind?.startsWith("SemBind"));

function results() {
  const tab = app.extensionManager.workflow.activeWorkflow ?? app;
  if (!tabs.has(tab)) tabs.set(tab, new Map());
  return tabs.get(tab);
}

export function resultOf(node) {
  const found = results().get(executionId(node));
  return found?.kind === node.comfyClass ? found : { runs: new Map() };
}

const typed = (node) =>
  JSON.stringify(["text", "extractor", "reply"].map((name) => typedIn(node, name)?.value));

/** Whether the text in a node is what it was when a result's job was queued. */
export const isCurrent = (result, node) => result.typed?.get(executionId(node)) === typed(node);

export function track(node) {
  after(node, "onAdded", () => nodes.add(node));
  after(node, "onRemoved", () => nodes.delete(node));
}

function entry(job, id) {
  const kind = job.graph[id]?.class_type;
  if (!job.results.has(id) || kind !== job.results.get(id).kind)
    job.results.set(id, { kind, runs: new Map() });
  return job.results.get(id);
}

/** Drops a node's result. The editor still needs the words that last came in. */
function clear(job, id) {
  const { kind, source, typed } = job.results.get(id) ?? {};
  if (kind) job.results.set(id, { kind, source, typed, runs: new Map() });
}

/** Drops the reports of some samplers. */
function forget(job, isStale) {
  for (const [id, { runs }] of job.results) {
    for (const sampler of runs.keys()) {
      if (isStale(sampler) && runs.delete(sampler)) job.changed.add(id);
    }
  }
}

function stopped(job, { node_id }) {
  for (const id in job.graph) if (!job.reached.has(id) || id === String(node_id)) clear(job, id);
  forget(job, (sampler) => !job.reached.has(sampler) || sampler === String(node_id));
}

/** The nodes before a sampler whose work is done in it. */
function awaiting(job, sampler) {
  const before = new Set([sampler]);
  for (const id of before) {
    for (const input of Object.values(job.graph[id]?.inputs ?? {}))
      if (Array.isArray(input)) before.add(input[0]);
  }
  return [...before].filter((id) => job.results.get(id)?.awaits);
}

const EVENTS = {
  execution_cached(job, { nodes }) {
    nodes.forEach((id) => job.reached.add(id));
    for (const [id, result] of job.results) if (id in job.graph) delete result.error;
  },
  executing(job, detail) {
    if (detail === null) return;
    const id = String(detail);
    job.reached.add(id);
    job.changed.add(id);
    clear(job, id);
    forget(job, (sampler) => sampler === id);
  },
  executed(job, { node, output }) {
    if (!isOurs(job.graph[node]?.class_type)) return;
    const text = (output?.brief ?? output?.text)?.join("\n");
    Object.assign(entry(job, node), {
      text,
      awaits: output?.awaits?.[0],
      source: output?.source?.[0],
      typed: job.typed,
    });
  },
  "semantic_binding.report"(job, report) {
    Object.assign(entry(job, report.node), { awaits: true, unused: false }).runs.set(report.sampler, report);
  },
  execution_success(job) {
    forget(job, (sampler) => !(sampler in job.graph));
    for (const id of job.changed) {
      const result = job.results.get(id);
      if (result) result.unused = result.awaits && !result.runs.size;
    }
  },
  execution_error(job, detail) {
    stopped(job, detail);
    const id = String(detail.node_id);
    const elsewhere = detail.exception_type.endsWith("BindingError") ? awaiting(job, id) : [];
    for (const told of isOurs(detail.node_type) ? [id] : elsewhere) {
      entry(job, told).error = detail.exception_message.trim();
    }
  },
  execution_interrupted: stopped,
};

export function listen() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = function (number, prompt, ...rest) {
    const job = { graph: prompt.output, results: results(), changed: new Set(), reached: new Set() };
    job.typed = new Map(
      [...nodes].filter((node) => node.graph).map((node) => [executionId(node), typed(node)]),
    );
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
      queued = queued.then(() => jobs.has(id) && handle(jobs.get(id), detail)).catch(console.error);
    });
  }
}
