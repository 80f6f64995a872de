// The ways to fill in a request. A mode has its `fields`, and `call` makes a request of what they hold.

import { element } from "./dom.js";
import { indented, membersOf, objectOf, parsed } from "./json.js";

// Browsers know no type for these endings, or a different one on each system.
const TYPES = { csv: "text/csv", tsv: "text/csv", jsonl: "application/jsonlines", ndjson: "application/jsonlines", npy: "application/x-npy" };
const BYTES = "application/octet-stream";

export function textField(name, label, value = "", rows = 3, className = "") {
  return element("label", {}, label, element("textarea", { name, defaultValue: value, rows, className, spellcheck: !className }));
}
export const parametersField = (example) => textField("parameters", "Parameters, as JSON", JSON.stringify(example ?? {}), 1, "code");
export const fileField = (label, accept) => element("label", {}, label, element("input", { name: "file", type: "file", accept }));

/** The typed parameters, each as its name and its JSON. */
export function parametersIn(form) {
  const text = form.parameters?.value.trim() || "{}";
  const value = parsed(text);
  if (value && typeof value === "object" && !Array.isArray(value)) return membersOf(text);
  throw new Error('The parameters must be a JSON object, with braces and double quotes, such as {"top_k": 2, "truncation": true}.');
}

function jsonCall(inputs, form) {
  const members = [["inputs", JSON.stringify(inputs)]];
  const parameters = parametersIn(form);
  if (parameters.length) members.push(["parameters", objectOf(parameters)]);
  if (form.stream?.checked) members.push(["stream", "true"]);
  return { body: objectOf(members), inputs };
}

function textMode(example, streams) {
  const stream = element("label", {}, element("input", { name: "stream", type: "checkbox", checked: true }), "Stream the answer");
  return {
    name: "Text",
    fields: [textField("text", "Text", example.inputs), parametersField(example.parameters), ...(streams ? [stream] : [])],
    call: (form) => jsonCall(form.text.value, form),
  };
}

function fieldsMode(example) {
  const entries = Object.entries(example.inputs);
  const title = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
  const fieldFor = ([name, value]) =>
    Array.isArray(value) ? textField(name, `${title(name)}, one on each line`, value.join("\n")) : textField(name, title(name), value, value.length > 60 ? 3 : 1);
  const read = (typed, value) => (Array.isArray(value) ? typed.split("\n").filter((line) => line.trim()) : typed);
  return {
    name: "Text",
    fields: [...entries.map(fieldFor), parametersField(example.parameters)],
    call: (form) => jsonCall(Object.fromEntries(entries.map(([name, value]) => [name, read(form[name].value, value)])), form),
  };
}

const jsonMode = (example) => ({
  name: "JSON",
  fields: [textField("json", "Body", JSON.stringify(example, null, 2), 3, "code")],
  call: (form) => ({ body: form.json.value, inputs: parsed(form.json.value)?.inputs }), // the server says what is wrong with it
  // A textarea shows its default value only until somebody types in it.
  follow: (form, body) => (form.json.defaultValue = indented(body)),
});

/** `medium` is "image", "audio" or "video", or undefined if a script may take any file. */
const fileMode = (medium, parameters) => ({
  name: "File",
  fields: [fileField(medium ? `The ${medium} file` : "File", medium ? `${medium}/*` : ""), ...(parameters ? [parametersField(parameters)] : [])],
  call(form) {
    const [file] = form.file.files;
    if (!file) throw new Error("Choose a file first.");
    // As plain bytes, a file of another kind gets the task's own refusal, and one that only has the wrong name is read.
    const own = medium ? file.type.startsWith(`${medium}/`) && file.type : TYPES[file.name.split(".").pop().toLowerCase()] ?? file.type;
    return { file, type: own || BYTES, query: parametersIn(form) };
  },
});

/** The modes that suit a model, but for chat, the likeliest first. */
export function modesOf({ info, bodies, answers }) {
  const { example } = bodies["application/json"];
  const mediaType = Object.keys(bodies).find((type) => /^\w+\/\*$/.test(type));
  const modes = [];
  if (mediaType) modes.push(fileMode(mediaType.split("/")[0], bodies[mediaType]["x-example-parameters"] ?? {}));
  if (typeof example?.inputs === "string") modes.push(textMode(example, "text/event-stream" in answers));
  else if (example && Object.values(example.inputs).flat().every((one) => typeof one === "string")) modes.push(fieldsMode(example));
  const last = [jsonMode(example ?? { inputs: "" })];
  const hasOwnPreprocessing = "*/*" in bodies; // which gets no parameters beside a file
  if (!mediaType && (hasOwnPreprocessing || !info.task)) last.splice(example ? 1 : 0, 0, fileMode(undefined, hasOwnPreprocessing ? null : {}));
  return [...modes, ...last];
}
