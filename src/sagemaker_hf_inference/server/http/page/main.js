// The top of the page: the key, the list of models, and which tab is open.

import { ChatTab } from "./chat.js";
import { element, linkTo } from "./dom.js";
import { indented } from "./json.js";
import { modesOf } from "./modes.js";
import { getText, hasKey, setKey } from "./server.js";
import { Tab } from "./tab.js";

const $ = (id) => document.getElementById(id);
const models = new Map(); // those that have been opened, each with its tabs, by name
let shown = null;
let loads = 0;
let retry;

function openTab(model, tab) {
  const last = model.openTab;
  model.openTab = tab;
  for (const [index, button] of [...$("modes").children].entries()) button.setAttribute("aria-pressed", model.tabs[index] === tab);
  if (!tab.root.isConnected) $("tab").replaceChildren(tab.root);
  tab.open(last);
}

function show(model) {
  shown = model;
  $("about").hidden = $("modes").hidden = !model;
  $("title").textContent = document.title = model?.info.model_id ?? "Try the model";
  if (!model) $("adapter-choice").hidden = true;
  if (!model) return $("tab").replaceChildren();
  $("modes").replaceChildren(...model.tabs.map((tab) => element("button", { type: "button", onclick: () => openTab(model, tab) }, tab.mode.name)));
  openTab(model, model.openTab ?? model.tabs[0]);
  if (document.activeElement === $("model")) return;
  const first = $("fields").querySelector("textarea, input");
  first.focus();
  if (first.value === first.defaultValue) first.select(); // so that typing replaces the example
}

/** Asks what a model takes. It keeps its tabs unless they would now be other ones. */
async function describe(name, server) {
  const prefix = server.name === name && server.models.length === 1 ? "" : `models/${name.split("/").map(encodeURIComponent).join("/")}/`;
  const [info, openapi] = await Promise.all([getText(`${prefix}info`), getText(`${prefix}openapi.json`)]);
  const { paths } = JSON.parse(openapi);
  const operation = paths["/invocations"]?.post;
  if (!operation) throw new Error(`${name} has no workers, so it cannot answer.`);
  const facts = {
    name,
    prefix,
    isDefault: server.name === name,
    hasDefault: Boolean(server.name),
    documents: { info, openapi },
    info: JSON.parse(info),
    bodies: operation.requestBody.content,
    answers: operation.responses[200].content,
  };
  const [modes, chats] = [modesOf(facts), "/v1/chat/completions" in paths];
  const layout = JSON.stringify([chats, facts.info.task, modes.map(({ fields }) => fields.map((field) => field.outerHTML))]);
  if (models.get(name)?.layout !== layout) {
    const model = { ...facts, layout, adapter: models.get(name)?.adapter };
    model.tabs = [...(chats ? [new ChatTab(model)] : []), ...modes.map((mode) => new Tab(model, mode))];
    models.set(name, model);
  }
  return facts;
}

function showFacts({ info, prefix, documents }) {
  const facts = [info.task ?? "the script's own task", info.engine, info.precision, info.script?.split("/").pop(), `version ${info.version}`];
  $("facts").textContent = facts.filter(Boolean).join(" · ");
  for (const [id, path] of [["info", "info"], ["openapi", "openapi.json"]]) {
    // A link cannot carry the key, so then it opens the copy that we have.
    if (hasKey()) linkTo($(id), new Blob([indented(documents[id])], { type: "application/json" }));
    else $(id).href = prefix + path;
  }
}

/** An adapter that was removed stays while it is chosen, so that the base does not answer in its place. */
function showAdapters({ info, adapter }) {
  const names = [...new Set([...info.adapters, adapter].filter(Boolean))];
  if (String(["", ...names]) !== String([...$("adapter").options].map(({ value }) => value))) {
    $("adapter").replaceChildren(new Option("none: the base model", ""), ...names.map((name) => new Option(name, name)));
  }
  $("adapter").value = adapter ?? "";
  $("adapter-choice").hidden = !names.length;
}

/** Lists the server's models, and shows the chosen one. A later call overrules one that is still waiting. */
async function load() {
  const number = ++loads;
  clearTimeout(retry);
  try {
    const server = JSON.parse(await getText("info"));
    if (number !== loads) return;
    $("unlock").hidden = true;
    // A model that was unloaded stays in the list while it is chosen, so that no other takes its place unasked.
    const kept = $("choice").hidden ? null : $("model").value;
    const names = [...new Set([server.name, ...server.models, kept].filter(Boolean))];
    if (!names.length) throw Object.assign(new Error("No model is loaded yet. Load one with POST /models."), { status: 503 });
    const name = kept ?? names[0];
    if (String(names) !== String([...$("model").options].map(({ value }) => value))) {
      $("model").replaceChildren(...names.map((one) => new Option(one, one, false, one === name)));
    }
    $("choice").hidden = names.length < 2 && server.models.includes(name);
    if (shown && shown.name !== name) show(null);
    const facts = await describe(name, server);
    if (number !== loads) return;
    const model = Object.assign(models.get(name), facts);
    $("status").textContent = "";
    showFacts(model);
    showAdapters(model);
    if (model !== shown) show(model);
  } catch (error) {
    if (number !== loads) return;
    const isLocked = error.status === 401;
    $("status").textContent = error.message;
    $("status").className = error.status === 503 || (isLocked && !hasKey()) ? "" : "error";
    $("unlock").hidden = !isLocked;
    if (isLocked) $("key").select();
    if (error.status === 503 || error.isUnreachable) retry = setTimeout(load, 1000);
  }
}

$("model").onchange = () => {
  show(null); // at once, so that the last model cannot answer under the new one's name
  $("status").textContent = "Asking the server…";
  $("status").className = "";
  load();
};
$("adapter").onchange = () => {
  shown.adapter = $("adapter").value;
  shown.openTab.refresh();
};
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  setKey($("key").value);
  load();
};
// Meanwhile a model may have been loaded, a script saved, or the server started with a key.
window.addEventListener("focus", load);
$("tab").addEventListener("refused", load);
load();
