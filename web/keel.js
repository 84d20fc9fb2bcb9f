// Draws Keel's messages and reports on its nodes and in the bottom panel, and adds its settings.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const TEXT_HEIGHTS = {
  KeelModelAttentionBackend: 170,
  KeelAttentionCompare: 260,
  KeelAttentionDiagnostics: 320,
  KeelAttentionStress: 130,
};
const WIDE_NODES = ["KeelAttentionCompare", "KeelAttentionDiagnostics"];
// Switches that act once. Left on, lift_incident would also lift the next incident unseen.
const ONE_SHOT_SWITCHES = ["tune", "lift_incident"];
const TEMPLATE_ORDER = [/everyday|_fast/, /video|fasth3/, /^h3_(?!lost_gpu)/, /^(?!h3_lost_gpu)/, /./]; // By first match.
const NO_WORKFLOW_ID = "00000000-0000-0000-0000-000000000000";

const textBoxes = new WeakMap();
const panel = newTextBox("Keel reports here on each model when the workflow runs.");
panel.classList.add("keel-panel");
const toasted = new Set();
let statuses = {}; // The label and text of each node of the open workflow, by its id in the prompt.
let filledBoxes = [];

function newTextBox(placeholder) {
  const box = document.createElement("textarea");
  Object.assign(box, { className: "comfy-multiline-input keel-text", readOnly: true, placeholder });
  Object.assign(box.style, { fontFamily: "monospace", fontSize: "11px", width: "100%", height: "100%" });
  return box;
}

function addTextBox(node) {
  const box = newTextBox("Keel reports here when the workflow runs.");
  const options = { serialize: false, hideOnZoom: false, getMinHeight: () => TEXT_HEIGHTS[node.comfyClass] };
  node.addDOMWidget("keel_text", "keel_text", box, options).serialize = false;
  textBoxes.set(node, box);
}

// An id such as "12:7" names node 7 inside subgraph node 12. The nodes that the switch adds exist only on the server.
function findNode(executionId) {
  const [first, ...inner] = executionId.split(":");
  return inner.reduce((node, id) => node?.subgraph?.getNodeById(id), app.rootGraph.getNodeById(first));
}

function warn(detail) {
  app.extensionManager.toast.add({ severity: "warn", summary: "Keel", detail, life: 20000 });
}

function draw() {
  const entries = Object.entries(statuses).filter(([, { text }]) => text);
  const texts = new Map(entries.map(([id, { text }]) => [textBoxes.get(findNode(id)), text]));
  texts.set(panel, entries.map(([, { label, text }]) => `\u25a0 ${label}\n${text}`).join("\n\n\n"));
  for (const box of [...filledBoxes, ...texts.keys()]) {
    const text = texts.get(box) ?? "";
    if (box && box.value !== text) box.value = text;
  }
  filledBoxes = [...texts.keys()];
}

function receive({ node, label, text, workflow, alerts = [] }) {
  if (workflow !== app.rootGraph.id) return;
  statuses[node] = { label, text };
  draw();
  if (findNode(node)?.graph === app.canvas.graph) return; // The alerts are in sight.
  for (const alert of alerts.filter((each) => !toasted.has(each))) {
    toasted.add(alert);
    warn(alert);
  }
}

// The server keeps the texts with each prompt, so nothing is lost while a workflow is out of sight.
async function restore() {
  const newer = (statuses = {});
  draw();
  const response = await api.fetchApi(`/keel/status/${encodeURIComponent(app.rootGraph.id)}`);
  const kept = response.ok ? await response.json() : {};
  if (statuses !== newer) return;
  statuses = { ...kept, ...newer };
  draw();
}

// The frontend turns a larger number into the widget's maximum without a word: 5, meant as 5%, becomes 100%.
function warnAtWhole(widget) {
  const callback = widget.callback;
  widget.callback = function (value, ...rest) {
    if (value >= 1) warn(`${widget.name} is now 1, which means 100%. It is a share: for 5%, type 0.05.`);
    return callback?.call(this, value, ...rest);
  };
}

// ComfyUI lists templates in the file system's order, which can put those that may crash a card first.
function orderTemplates() {
  const folder = decodeURIComponent(new URL(".", import.meta.url).pathname.split("/").at(-2));
  const rank = (name) => TEMPLATE_ORDER.findIndex((pattern) => pattern.test(name));
  const list = api.getWorkflowTemplates;
  api.getWorkflowTemplates = async function (...options) {
    const templates = await list.apply(this, options);
    templates?.[folder]?.sort((a, b) => rank(a) - rank(b) || a.localeCompare(b));
    return templates;
  };
}

app.registerExtension({
  name: "keel.nodes",
  // The dialog shows the last one first.
  settings: [
    {
      id: "Keel.LowMemory",
      category: ["Keel", "Every model", "LowMemory"],
      name: "Low memory",
      tooltip:
        "With Keel on for every model, runs each block in pieces, so that a longer clip fits. " +
        "auto: only when the whole would not fit. KEEL_LOW_MEMORY overrides this setting.",
      type: "combo",
      options: ["auto", "on", "off"],
      defaultValue: "auto",
    },
    {
      id: "Keel.SparseTolerance",
      category: ["Keel", "Every model", "SparseTolerance"],
      name: "Sparse tolerance (0 is dense, 0.05 is 5%)",
      tooltip:
        "With Keel on for every model, the error that sparse attention may add to each call. More is faster. " +
        "Start at 0.05. KEEL_SPARSE_TOLERANCE overrides this setting.",
      type: "slider",
      attrs: { min: 0, max: 0.2, step: 0.01 },
      defaultValue: 0,
    },
    {
      id: "Keel.EveryModel",
      category: ["Keel", "Every model", "EveryModel"],
      name: "Use Keel for every model",
      tooltip:
        "Runs every model on 'keel auto' with safe mode, with no node in the graph. An attention node overrides it, " +
        "and a bypassed one turns Keel off for its model. The status is in the bottom panel. " +
        "KEEL_EVERY_MODEL overrides this setting, and --multi-user needs it.",
      type: "boolean",
      defaultValue: false,
    },
  ],
  bottomPanelTabs: [
    {
      id: "keel",
      title: "Keel",
      type: "custom",
      render(holder) {
        holder.style.height = "100%";
        holder.append(panel);
      },
    },
  ],
  init: orderTemplates,
  setup() {
    api.addEventListener("keel.status", ({ detail }) => receive(detail));
    api.addEventListener("execution_start", restore);
    api.addEventListener("reconnected", restore);
  },
  // Not awaited: opening a workflow must not wait for the server. On a return to a tab, frontend 1.49 calls only the
  // first, and 1.62 only the second.
  afterConfigureGraph: () => void restore(),
  afterLoadGraph: () => void restore(),
  nodeCreated(node) {
    // A workflow that is imported in API format has no id until its tab is next opened.
    if (app.rootGraph?.id === NO_WORKFLOW_ID) {
      app.rootGraph.id = LiteGraph.uuidv4();
      restore();
    }
    if (!(node.comfyClass in TEXT_HEIGHTS)) return;
    addTextBox(node);
    node.setSize([Math.max(node.size[0], WIDE_NODES.includes(node.comfyClass) ? 620 : 420), node.computeSize()[1]]);
    for (const widget of node.widgets) {
      if (ONE_SHOT_SWITCHES.includes(widget.name)) widget.afterQueued = () => (widget.value = false);
      if (widget.type === "number" && widget.options.max === 1) warnAtWhole(widget);
    }
  },
});
