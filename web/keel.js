// Draws Keel's messages and reports on its nodes.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const TEXT_HEIGHTS = { KeelModelAttentionBackend: 90, KeelAttentionStress: 130, KeelAttentionDiagnostics: 320 };
// Switches that act once. Left on, lift_incident would also lift the next incident unseen.
const ONE_SHOT_SWITCHES = ["tune", "lift_incident"];
const textBoxes = new WeakMap();

function addTextBox(node) {
  const box = document.createElement("textarea");
  box.className = "comfy-multiline-input keel-text";
  box.readOnly = true;
  box.placeholder = "Keel reports here when the workflow runs.";
  Object.assign(box.style, { fontFamily: "monospace", fontSize: "11px", width: "100%", height: "100%" });
  const options = { serialize: false, hideOnZoom: false, getMinHeight: () => TEXT_HEIGHTS[node.comfyClass] };
  node.addDOMWidget("keel_text", "keel_text", box, options).serialize = false;
  textBoxes.set(node, box);
}

// An id such as "12:7" names node 7 inside subgraph node 12.
function findNode(executionId) {
  const [first, ...inner] = String(executionId).split(":");
  return inner.reduce((node, id) => node?.subgraph?.getNodeById(id), app.rootGraph.getNodeById(first));
}

function show(executionId, text) {
  const box = textBoxes.get(findNode(executionId));
  if (box) box.value = text;
}

app.registerExtension({
  name: "keel.nodes",
  setup() {
    api.addEventListener("keel.status", ({ detail }) => show(detail.node, detail.text));
    api.addEventListener("executed", ({ detail }) => {
      if (detail.output?.text) show(detail.node, detail.output.text.join("\n"));
    });
  },
  nodeCreated(node) {
    if (!(node.comfyClass in TEXT_HEIGHTS)) return;
    addTextBox(node);
    node.setSize([Math.max(node.size[0], node.comfyClass === "KeelAttentionDiagnostics" ? 620 : 360), node.computeSize()[1]]);
    for (const widget of node.widgets.filter(({ name }) => ONE_SHOT_SWITCHES.includes(name))) {
      widget.afterQueued = () => (widget.value = false);
    }
  },
});
