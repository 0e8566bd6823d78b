// Names and errors come from model files, so they are only ever inserted as text.
"use strict";

const REFRESH_MS = 2000;
const MAX_EXAMPLE_ELEMENTS = 200000;
const MAX_SHOWN_CHARACTERS = 20000;

const byId = (id) => document.getElementById(id);
let targets = [];
let shown = "";

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function say(id, text, isGood) {
  byId(id).textContent = text;
  byId(id).className = isGood ? "good" : "bad";
}

function call(path, options = {}) {
  const token = byId("token").value.trim();
  return fetch(path, { ...options, headers: token ? { Authorization: `Bearer ${token}` } : {} });
}

function latency(seconds) {
  return seconds == null ? "–" : `≤ ${milliseconds(seconds)}`;
}

function traffic(model) {
  const figures = {
    Requests: model.requests ?? 0,
    Failed: model.failed ?? 0,
    "Median latency": latency(model.p50),
    "99th percentile": latency(model.p99),
    "Rows per batch": model.rows_per_batch ? model.rows_per_batch.toFixed(1) : "–",
  };
  const item = ([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value));
  return element("dl", "", ...Object.entries(figures).map(item));
}

function versionLine({ number, state, error, labels }) {
  const words = state === "END" ? (error ? "failed to load" : "unloaded") : state.toLowerCase();
  const text = `Version ${number}${labels.length ? ` (${labels.join(", ")})` : ""}: ${words}`;
  const style = error ? "bad" : state === "AVAILABLE" ? "good" : "faint";
  return element("p", style, error ? `${text}. ${error}` : text);
}

function portRow(direction, { name, dtype, shape, optional }) {
  const sizes = shape ? shape.map((size) => size ?? "?").join(", ") : "...";
  const type = `${dtype}[${sizes}]${optional ? ", optional" : ""}`;
  return element("tr", "", element("th", "", direction), element("td", "", name), element("td", "", type));
}

function signatureBlock({ name, inputs, outputs, batched, optimistic, obstacle }) {
  const proof = `rows are proved independent${optimistic ? " while nothing fails" : ""}`;
  const batching = batched
    ? `Batched: ${obstacle && !optimistic ? "forced, without a proof" : proof}`
    : `Not batched: ${obstacle ?? "batching is turned off"}`;
  const rows = [...inputs.map((port) => portRow("in", port)), ...outputs.map((port) => portRow("out", port))];
  return element("div", "", element("h3", "", name), element("table", "", ...rows), element("p", "faint", batching));
}

function milliseconds(seconds) {
  return `${Number((seconds * 1000).toPrecision(3))} ms`;
}

function tableRow(tag, ...cells) {
  return element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
}

function kernelsBlock({ kernels }) {
  if (!kernels.length) return "";
  const rows = kernels.map(({ name, failures, defaults }) => {
    const row = tableRow("td", name, failures, defaults);
    row.className = failures || defaults ? "bad" : "";
    return row;
  });
  const table = element("table", "", tableRow("th", "Name", "Failures", "Defaults given"), ...rows);
  return element("div", "kernels", element("h3", "", "Kernels"), table);
}

function slowestBlock({ slowest }) {
  if (!slowest) return "";
  const { request_id, trace_id, time, seconds, stages, kernels } = slowest;
  const row = (name, spent) => {
    const bar = element("meter", "");
    bar.value = spent / seconds;
    return tableRow("td", name, milliseconds(spent), bar);
  };
  const within = Object.entries(kernels).map(([name, spent]) => row(`↳ kernel ${name}`, spent));
  const rows = Object.entries(stages).flatMap(([name, spent]) => [row(name, spent), ...(name === "batch" ? within : [])]);
  const when = new Date(time * 1000).toLocaleTimeString();
  const ids = `At ${when}, request ${request_id}${trace_id ? `, trace ${trace_id}` : ""}`;
  const title = element("h3", "", `Slowest recent request: ${milliseconds(seconds)}`);
  return element("div", "slowest", title, element("table", "", ...rows), element("p", "faint", ids));
}

function modelCard(model) {
  const details = [slowestBlock(model), kernelsBlock(model), ...model.signatures.map(signatureBlock)];
  const parts = [...model.versions.map(versionLine), traffic(model), ...details];
  return element("section", "card", element("h2", "", model.name), ...parts);
}

function example({ dtype, shape }) {
  const sizes = (shape ?? [1]).map((size) => (typeof size === "number" ? size : 1));
  if (sizes.reduce((a, b) => a * b, 1) > MAX_EXAMPLE_ELEMENTS) return [];
  const zero = dtype === "string" ? "" : dtype === "bool" ? false : 0;
  return sizes.reduceRight((inner, size) => Array(size).fill(inner), zero);
}

function fillForm() {
  const { model, signature } = targets[byId("target").selectedIndex];
  const required = signature.inputs.filter((port) => !port.optional);
  const lines = required.map((port) => `    ${JSON.stringify(port.name)}: ${JSON.stringify(example(port))}`);
  const name = JSON.stringify(signature.name);
  byId("route").textContent = `v1/models/${encodeURIComponent(model)}:predict`;
  byId("body").value = `{\n  "signature_name": ${name},\n  "inputs": {\n${lines.join(",\n")}\n  }\n}`;
}

// What the user has typed stays, unless its signature has gone.
function offerTargets(models) {
  const select = byId("target");
  const before = select.value;
  const offered = models.flatMap(({ name, signatures }) => signatures.map((signature) => ({ model: name, signature })));
  if (JSON.stringify(offered) === JSON.stringify(targets)) return;
  targets = offered;
  const labels = targets.map(({ model, signature }) => `${model} / ${signature.name}`);
  select.replaceChildren(...labels.map((label) => new Option(label, label)));
  byId("try").hidden = !targets.length;
  if (labels.includes(before)) select.value = before;
  else if (targets.length) fillForm();
}

async function refresh() {
  try {
    const response = await call("status.json");
    byId("sign-in").hidden = response.status !== 401;
    if (!response.ok) return say("state", response.status === 401 ? "Needs a token" : "Not answering", false);
    const text = await response.text();
    const { ready, models } = JSON.parse(text);
    say("state", ready ? "Ready" : "Not ready", ready);
    if (text === shown) return;
    shown = text;
    const none = element("p", "card", "There are no models yet. Add one as NAME/VERSION/model.afb.");
    byId("models").replaceChildren(...(models.length ? models.map(modelCard) : [none]));
    offerTargets(models);
  } catch {
    say("state", "Not answering", false);
  }
}

async function send(event) {
  event.preventDefault();
  const start = performance.now();
  try {
    const response = await call(`./${byId("route").textContent}`, { method: "POST", body: byId("body").value });
    const text = await response.text();
    say("outcome", `${response.status} in ${(performance.now() - start).toFixed(1)} ms`, response.ok);
    const isLong = text.length > MAX_SHOWN_CHARACTERS;
    byId("reply").textContent = isLong ? `${text.slice(0, MAX_SHOWN_CHARACTERS)} …` : text;
  } catch (error) {
    say("outcome", `No answer: ${error.message}`, false);
  }
  refresh();
}

byId("target").addEventListener("change", fillForm);
byId("try").addEventListener("submit", send);
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  refresh();
});
refresh();
setInterval(refresh, REFRESH_MS);
