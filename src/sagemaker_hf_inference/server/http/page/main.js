// Whatever comes from the server or the user reaches the page only as a text node, never as markup.
const $ = (id) => document.getElementById(id);
const MAX_BARS = 25, MAX_SHOWN = 20000;
let model, mode, running;
let chat = [];

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Asking the server

const keyHeader = () => ($("key").value ? { Authorization: `Bearer ${$("key").value}` } : {});

async function failureOf(response) {
  const text = await response.text();
  let message = text;
  try {
    message = JSON.parse(text).message ?? text;
  } catch {}
  return Object.assign(new Error(`${response.status}: ${message}`), { status: response.status });
}

async function getJson(path) {
  const response = await fetch(path, { headers: keyHeader() });
  if (!response.ok) throw await failureOf(response);
  return response.json();
}

async function start() {
  try {
    const server = await getJson("info");
    const names = server.models.filter((name) => name !== server.name);
    if (server.name) names.unshift(server.name);
    $("unlock").hidden = true;
    $("model").replaceChildren(...names.map((name) => new Option(name, name)));
    $("choice").hidden = names.length < 2;
    if (!names.length) throw Object.assign(new Error("No model is loaded yet."), { status: 503 });
    $("model").onchange = () => choose($("model").value, server.name).catch(report);
    await choose(names[0], server.name);
  } catch (error) {
    $("unlock").hidden = error.status !== 401;
    report(error);
    if (error.status === 503) setTimeout(start, 1000);
  }
}

function report(error) {
  $("facts").textContent = error.status === 401 && !$("key").value ? "Locked" : error.message;
}

async function choose(name, mainName) {
  running?.abort();
  const prefix = name === mainName ? "" : `models/${name.split("/").map(encodeURIComponent).join("/")}/`;
  const [info, api] = await Promise.all([getJson(`${prefix}info`), getJson(`${prefix}openapi.json`)]);
  const operation = api.paths["/invocations"]?.post;
  if (!operation) throw new Error("This model has no workers.");
  model = { name, prefix, info, paths: api.paths, bodies: operation.requestBody.content, answers: operation.responses[200].content };
  const facts = [info.task ?? "the script's own task", info.engine, info.precision, info.script?.split("/").pop(), `version ${info.version}`];
  $("title").textContent = document.title = info.model_id;
  $("facts").textContent = facts.filter(Boolean).join(" · ");
  [$("info").href, $("openapi").href] = [`${prefix}info`, `${prefix}openapi.json`];
  const modes = modesOf(model);
  $("modes").replaceChildren(...modes.map((one) => element("button", { type: "button", onclick: () => show(one) }, one.name)));
  $("call").hidden = $("lines").hidden = false;
  show(modes[0]);
}

// The inputs. A mode has its fields, and makes a call of them.

function field(name, label, value = "", rows = 3, className = "") {
  return element("label", {}, label, element("textarea", { name, value, rows, className }));
}
const parametersField = (value) => field("parameters", "Parameters, as JSON", JSON.stringify(value ?? {}), 1, "code");
const fileField = (label, accept) => element("label", {}, label, element("input", { name: "file", type: "file", accept }));
const valueOf = (name) => $("call").elements[name].value;
const chosenFile = () => $("call").elements.file?.files[0];

function parameters() {
  try {
    const value = JSON.parse(valueOf("parameters") || "{}");
    if (value?.constructor === Object) return value;
  } catch {}
  throw new Error('The parameters must be a JSON object, such as {"top_k": 2}.');
}

function jsonCall(inputs, more = {}) {
  const given = parameters();
  const value = { inputs, ...(Object.keys(given).length ? { parameters: given } : {}), ...more };
  return { body: JSON.stringify(value), inputs };
}

function modesOf({ info, paths, bodies, answers }) {
  const example = bodies["application/json"].example;
  const fileType = Object.keys(bodies).find((type) => type !== "application/json");
  const streams = "text/event-stream" in answers;
  const modes = [];
  if ("/v1/chat/completions" in paths) modes.push(chatMode(info.task !== "text-generation"));
  if (fileType && fileType !== "*/*") modes.push(fileMode(fileType, bodies[fileType]["x-example-parameters"]));
  if (typeof example?.inputs === "string") modes.push(textMode(example, streams));
  else if (example && Object.values(example.inputs).flat().every((one) => typeof one === "string")) modes.push(fieldsMode(example));
  modes.push(jsonMode(example ?? { inputs: "" }));
  if (fileType === "*/*" || !info.task) modes.push(fileMode("", {}));
  return modes;
}

const textMode = (example, streams) => ({
  name: "Text",
  fields: () => [field("text", "Text", example.inputs), parametersField(example.parameters)],
  call: () => jsonCall(valueOf("text"), streams ? { stream: true } : {}),
});

function fieldsMode(example) {
  const entries = Object.entries(example.inputs);
  const title = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
  const fieldFor = ([name, value]) =>
    Array.isArray(value) ? field(name, `${title(name)}, one on each line`, value.join("\n")) : field(name, title(name), value, value.length > 60 ? 3 : 1);
  const read = ([name, value]) => [name, Array.isArray(value) ? valueOf(name).split("\n").filter((line) => line.trim()) : valueOf(name)];
  return {
    name: "Text",
    fields: () => [...entries.map(fieldFor), parametersField(example.parameters)],
    call: () => jsonCall(Object.fromEntries(entries.map(read))),
  };
}

const jsonMode = (example) => ({
  name: "JSON",
  fields: () => [field("json", "Body", JSON.stringify(example, null, 2), 8, "code")],
  call() {
    const call = { body: valueOf("json") };
    try {
      call.inputs = JSON.parse(call.body).inputs;
    } catch {} // the server says what is wrong with it
    return call;
  },
});

const fileMode = (accept, example) => ({
  name: "File",
  fields: () => [fileField("File", accept), parametersField(example)],
  call: () => ({ file: chosenFile() ?? new File([], "FILE"), parameters: parameters() }),
});

let picture; // as a data URL, for the next message
const chatMode = (takesPictures) => ({
  name: "Chat",
  isChat: true,
  fields: () => [field("text", "Message", "Why is the sky blue?", 2), ...(takesPictures ? [fileField("Picture", "image/*")] : []), parametersField({ max_tokens: 200 })],
  call() {
    const text = valueOf("text");
    const content = picture ? [{ type: "image_url", image_url: { url: picture } }, { type: "text", text }] : text;
    const messages = [...chat, { role: "user", content }];
    // /invocations leaves a chat to a preprocess_fn, and takes none with pictures.
    const isOnInvocations = "anyOf" in model.bodies["application/json"].schema;
    return { body: JSON.stringify({ messages, ...parameters(), stream: true }), messages, path: isOnInvocations ? null : "v1/chat/completions" };
  },
});

function show(chosen) {
  running?.abort();
  [mode, chat, picture] = [chosen, [], null];
  for (const button of $("modes").children) button.ariaPressed = button.textContent === mode.name;
  $("fields").replaceChildren(...mode.fields());
  $("reset").hidden = !mode.isChat;
  $("result").hidden = true;
  showLines();
}

// The same call, for a shell and for Python

function requestOf(call) {
  const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const query = new URLSearchParams(Object.entries(call.parameters ?? {}).map(([name, value]) => [name, asText(value)])).toString();
  const url = new URL(model.prefix + (call.path ?? "invocations") + (query && `?${query}`), location.href).href;
  const accept = Object.keys(model.answers).find((type) => /^(image|audio)\//.test(type));
  return { url, accept, type: call.file ? call.file.type || "application/octet-stream" : "application/json" };
}

function curlLine(call) {
  const { url, type, accept } = requestOf(call);
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const parts = [`curl ${quoted(url)}`, `-H ${quoted(`Content-Type: ${type}`)}`];
  if ($("key").value) parts.push('-H "Authorization: Bearer $SAGEMAKER_HF_API_KEY"');
  if (accept) parts.push(`-H ${quoted(`Accept: ${accept}`)} -o answer.${accept.split("/")[1]}`);
  parts.push(call.file ? `--data-binary ${quoted(`@${call.file.name}`)}` : `--data-raw ${quoted(call.body)}`);
  return parts.join(" \\\n  ");
}

function boto3Lines(call) {
  if (call.path) return "# SageMaker takes this call at the endpoint's /openai/v1/chat/completions, not through boto3.";
  const { type, accept } = requestOf(call);
  const python = (text) => (text.includes('"') && !/['\\\x00-\x1f]/.test(text) ? `'${text}'` : JSON.stringify(text));
  const ascii = (text) => text.replace(/[^ -~]/g, (one) => `\\u${one.charCodeAt(0).toString(16).padStart(4, "0")}`);
  const streams = /"stream":\s*true/.test(call.body ?? "");
  const options = { EndpointName: python(model.name), ContentType: python(type) };
  if (accept) options.Accept = python(accept);
  if (Object.keys(call.parameters ?? {}).length) options.CustomAttributes = python(ascii(JSON.stringify({ parameters: call.parameters })));
  options.Body = call.file ? `open(${python(call.file.name)}, "rb").read()` : python(call.body);
  return [
    "import boto3",
    "",
    "# Here any region and credentials do. For SageMaker, leave out endpoint_url.",
    ...($("key").value ? ["# boto3 cannot send this server's key."] : []),
    `runtime = boto3.client("sagemaker-runtime", endpoint_url=${python(new URL(".", location.href).href)})`,
    `answer = runtime.invoke_endpoint${streams ? "_with_response_stream" : ""}(`,
    ...Object.entries(options).map(([name, value]) => `    ${name}=${value},`),
    ")",
    streams ? 'for event in answer["Body"]:\n    print(event["PayloadPart"]["Bytes"].decode(), end="")'
      : accept ? `open("answer.${accept.split("/")[1]}", "wb").write(answer["Body"].read())`
      : 'print(answer["Body"].read().decode())',
  ].join("\n");
}

function showLines() {
  try {
    const call = mode.call();
    $("curl").textContent = curlLine(call);
    $("boto3").textContent = boto3Lines(call);
  } catch {} // the parameters are half typed
}

// Drawing an answer

const paragraph = (text, className = "text") => element("p", { className }, text);
const shortened = (text) => (text.length > MAX_SHOWN ? `${text.slice(0, MAX_SHOWN)}…` : text);

function bars(rows) {
  const scores = rows.map(([, score]) => score);
  const [low, high] = [scores.reduce((a, b) => Math.min(a, b), 0), scores.reduce((a, b) => Math.max(a, b), 1)];
  const drawn = rows.slice(0, MAX_BARS).map(([label, score]) => {
    const fill = element("div", { className: "fill" });
    fill.style.width = `${(100 * (score - low)) / (high - low)}%`;
    const track = element("div", { className: "track" }, fill);
    return element("div", { className: "bar" }, element("span", {}, String(label)), track, element("span", {}, score.toFixed(3)));
  });
  return rows.length > MAX_BARS ? [...drawn, paragraph(`and ${rows.length - MAX_BARS} more`, "quiet")] : drawn;
}

function marked(text, spans) {
  const characters = Array.from(text); // Python counts code points, where JavaScript would count an emoji as two
  const drawn = paragraph("");
  let at = 0;
  for (const span of [...spans].sort((a, b) => a.start - b.start)) {
    if (span.start < at || span.end <= span.start) continue;
    const mark = element("mark", { title: span.score?.toFixed(3) ?? "" }, characters.slice(span.start, span.end).join(""));
    if (span.entity_group ?? span.entity) mark.dataset.label = span.entity_group ?? span.entity;
    drawn.append(characters.slice(at, span.start).join(""), mark);
    at = span.end;
  }
  drawn.append(characters.slice(at).join(""));
  return drawn;
}

function pictureWithBoxes(file, found) {
  const image = element("img", { src: URL.createObjectURL(file), alt: "The picture that was sent" });
  const frame = element("div", { className: "picture" }, image);
  image.onload = () => {
    const [width, height] = [image.naturalWidth / 100, image.naturalHeight / 100];
    for (const { label, box } of found.filter((one) => one?.box).slice(0, MAX_BARS)) {
      const drawn = element("div", { className: "box" }, String(label));
      const sides = { left: box.xmin / width, top: box.ymin / height, width: (box.xmax - box.xmin) / width, height: (box.ymax - box.ymin) / height };
      for (const [name, percent] of Object.entries(sides)) drawn.style[name] = `${percent}%`;
      frame.append(drawn);
    }
  };
  return frame;
}

function drawing(value, { inputs, file }) {
  const isNumber = (one) => typeof one === "number";
  let items = Array.isArray(value) ? value : [value];
  if (items.length === 1 && Array.isArray(items[0])) items = items[0];
  const [first] = items;
  const isAlone = items.length === 1;
  const drawn = file?.type.startsWith("image/") ? [pictureWithBoxes(file, items)] : [];
  const source = typeof inputs === "string" ? inputs : inputs?.context;
  const areSpans = typeof source === "string" && items.every((one) => isNumber(one?.start) && isNumber(one.end));
  if (areSpans) drawn.push(marked(source, items));
  const nameOf = (one) => one?.label ?? one?.answer ?? one?.token_str ?? one?.word ?? inputs?.texts?.[one?.index];
  const text = Object.entries(first ?? {}).find(([name, one]) => /^(text|answer|\w+(?<!input)_text)$/.test(name) && typeof one === "string");
  if (isAlone && first?.labels?.length && first.scores?.every?.(isNumber)) {
    drawn.push(...bars(first.labels.map((label, index) => [label, first.scores[index]])));
  } else if (isAlone && first?.similarities?.every?.(isNumber)) {
    drawn.push(...bars(first.similarities.map((score, index) => [inputs?.sentences?.[index] ?? index, score])));
  } else if (items.length && items.every((one) => isNumber(one?.score) && nameOf(one) !== undefined)) {
    drawn.push(...bars(items.map((one) => [nameOf(one), one.score])));
  } else if (isAlone && isNumber(first?.embeddings?.[0])) {
    const start = first.embeddings.slice(0, 8).map((one) => one.toFixed(4)).join(", ");
    drawn.push(paragraph(`${first.embeddings.length} dimensions: ${start}, …`));
  } else if (isAlone && (text || typeof first === "string")) {
    drawn.push(paragraph(text ? text[1] : first));
  } else if (!areSpans) {
    drawn.push(element("pre", {}, shortened(JSON.stringify(value, null, 2))));
  }
  return drawn;
}

async function drawWhole(response, call) {
  const blob = await response.blob();
  const kind = blob.type.split("/")[0];
  if (kind === "image" || kind === "audio") {
    $("raw").textContent = `${blob.size} bytes of ${blob.type}`;
    const src = URL.createObjectURL(blob);
    return $("answer").append(kind === "image" ? element("img", { src, alt: "The answer" }) : element("audio", { src, controls: true }));
  }
  const text = await blob.text();
  $("raw").textContent = shortened(text);
  try {
    $("answer").append(...drawing(JSON.parse(text), call));
  } catch {
    $("answer").append(paragraph(shortened(text))); // a hook may answer anything
  }
}

// Gives the text of a token's event, of OpenAI's chunk, or of a script's own event.
function textOfEvent(data) {
  let event;
  try {
    event = JSON.parse(data);
  } catch {
    return data === "[DONE]" ? "" : `${data}\n`;
  }
  if (event?.error) throw new Error(event.error.message ?? event.error);
  if (event?.token) return event.token.special ? "" : event.token.text;
  return event?.choices ? (event.choices[0]?.delta?.content ?? "") : `${data}\n`;
}

async function drawStream(response, into, onFirst) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    if (!$("raw").textContent) onFirst();
    if ($("raw").textContent.length < MAX_SHOWN) $("raw").append(read.value);
    const lines = (pending + read.value).split("\n");
    pending = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) into.append(textOfEvent(line.slice(5).trim()));
  }
}

function turnOf({ role, content }) {
  const text = typeof content === "string" ? content : content.map((part) => part.text ?? "[picture] ").join("");
  return paragraph(text, `text turn ${role}`);
}

function timeLine(milliseconds, firstAfter, serverTiming) {
  const steps = [...(serverTiming ?? "").matchAll(/(queue|predict);dur=([\d.]+)/g)].map(([, name, spent]) => `${name} ${Math.round(spent)} ms`);
  const parts = firstAfter ? [`first token after ${Math.round(firstAfter)} ms`] : steps;
  return [`${Math.round(milliseconds)} ms`, ...parts].join(" · ");
}

async function send(event) {
  event.preventDefault();
  if (running) return;
  const started = performance.now();
  let response, firstAfter;
  running = new AbortController();
  $("send").disabled = true;
  $("stop").hidden = $("result").hidden = false;
  $("time").textContent = "Waiting…";
  $("raw").textContent = "";
  $("answer").replaceChildren();
  try {
    const call = mode.call();
    if (call.file && !chosenFile()) throw new Error("Choose a file first.");
    showLines();
    const { url, type, accept } = requestOf(call);
    const headers = { "Content-Type": type, ...(accept ? { Accept: accept } : {}), ...keyHeader() };
    $("answer").append(...(call.messages ?? []).map(turnOf));
    response = await fetch(url, { method: "POST", headers, body: call.file ?? call.body, signal: running.signal });
    if (!response.ok) throw await failureOf(response);
    if (response.headers.get("Content-Type")?.startsWith("text/event-stream")) {
      const written = call.messages ? turnOf({ role: "assistant", content: "" }) : paragraph("");
      $("answer").append(written);
      await drawStream(response, written, () => (firstAfter = performance.now() - started));
      if (call.messages) {
        [chat, picture] = [[...call.messages, { role: "assistant", content: written.textContent }], null];
        for (const name of ["text", "file"]) if ($("call").elements[name]) $("call").elements[name].value = "";
      }
    } else {
      await drawWhole(response, call);
    }
    if (response.headers.has("X-Input-Truncated")) $("answer").append(paragraph("The text was too long, and the model read only its start.", "quiet"));
  } catch (error) {
    $("answer").append(error.name === "AbortError" ? paragraph("Stopped.", "quiet") : paragraph(error.message, "text error"));
  }
  $("time").textContent = response ? timeLine(performance.now() - started, firstAfter, response.headers.get("Server-Timing")) : "";
  running = null;
  $("send").disabled = false;
  $("stop").hidden = true;
}

$("call").onsubmit = send;
$("call").oninput = showLines;
$("call").onchange = ({ target }) => {
  if (!(mode?.isChat && target.files?.[0])) return;
  const reader = new FileReader();
  reader.onload = () => ((picture = reader.result), showLines());
  reader.readAsDataURL(target.files[0]);
};
$("call").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("call").requestSubmit();
};
$("stop").onclick = () => running?.abort();
$("reset").onclick = () => show(mode);
$("unlock").onsubmit = (event) => (event.preventDefault(), start());
start();
