// One tab: a form, its call and its answer. It keeps them all, and goes on reading, while another is open.

import { MAX_SHOWN, following, linkTo, note, paragraph, shortened } from "./dom.js";
import { drawing } from "./drawings.js";
import { Reply } from "./reply.js";
import { ask, headersIn, refusal, requestFor } from "./server.js";
import { boto3Lines, curlLine, hasLongBody } from "./snippets.js";

let typedHeaders = ""; // the same in every tab

async function bytesOf(file) {
  const bytes = await file.arrayBuffer().catch(() => {
    throw new Error(`${file.name} cannot be read. If it has changed or moved, choose it again.`);
  });
  if (!bytes.byteLength) throw new Error(`${file.name} is empty. Choose another file.`);
  return bytes;
}

function timeLine(milliseconds, firstAfter, serverTiming) {
  const steps = [...(serverTiming ?? "").matchAll(/(queue|predict);dur=([\d.]+)/g)].map(([, name, spent]) => `${name} ${Math.round(spent)} ms`);
  const parts = firstAfter ? [`first token after ${Math.round(firstAfter)} ms`] : steps;
  return [`${Math.round(milliseconds)} ms`, ...parts].join(" · ");
}

export class Tab {
  root = document.getElementById("blank-tab").content.firstElementChild.cloneNode(true);
  $ = (id) => this.root.querySelector(`#${id}`);
  form = this.$("call").elements;
  running = null; // the AbortController of the call in progress
  #sent = []; // what the fields held when the answer on show was asked for
  #hasFailed = false;

  constructor(model, mode) {
    [this.model, this.mode] = [model, mode];
    this.$("fields").append(...mode.fields);
    this.$("call").onsubmit = (event) => {
      event.preventDefault();
      if (!this.running) this.send();
    };
    this.$("call").oninput = () => {
      typedHeaders = this.form.headers.value;
      this.refresh();
    };
    this.$("call").addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.isComposing || !this.sendsOn(event)) return;
      event.preventDefault();
      this.$("call").requestSubmit();
    });
    this.$("stop").onclick = () => this.running?.abort();
  }

  sendsOn(enter) {
    return enter.ctrlKey || enter.metaKey;
  }

  /** Called once the tab is in the document, with the tab that was open before. */
  open(last) {
    this.form.headers.value = typedHeaders;
    try {
      if (last?.mode.name === "Text") this.mode.follow?.(this.form, last.call().body);
    } catch {} // its parameters are half typed
    this.refresh();
  }

  call() {
    return this.mode.call(this.form);
  }

  request() {
    return requestFor(this.model, this.call(), headersIn(this.form.headers.value));
  }

  #values() {
    const fields = [...this.form].map((one) => one.files?.[0] ?? (one.type === "checkbox" ? one.checked : one.value));
    return [...fields, this.model.adapter || ""];
  }

  /** Takes away what no longer fits the fields. An error stays, since its advice is being followed. */
  refresh() {
    this.showLines();
    if (this.#values().every((value, index) => value === this.#sent[index])) return;
    this.running?.abort();
    this.$("result").classList.add("outdated");
    this.$("outcome").textContent = "Error, before your edit";
    if (this.#hasFailed) return;
    this.$("result").hidden = true;
    this.$("answer").replaceChildren();
  }

  showLines(request) {
    try {
      request ??= this.request();
    } catch (error) {
      this.$("unready").textContent = error.message;
    }
    [this.$("lines").hidden, this.$("unready").hidden] = [!request, Boolean(request)];
    if (!request) return;
    this.$("curl").textContent = curlLine(request);
    this.$("boto3").textContent = boto3Lines(request, this.model);
    this.$("long-body").hidden = !hasLongBody(request);
    if (hasLongBody(request)) linkTo(this.$("save-body"), new Blob([request.body]));
  }

  async send() {
    let request, reply, failure, firstAfter;
    const started = performance.now();
    [this.#sent, this.#hasFailed] = [this.#values(), false];
    this.#setRunning(new AbortController());
    this.#clearResult();
    try {
      request = this.request();
      this.begin(request);
      const body = request.file ? await bytesOf(request.file) : request.body;
      reply = new Reply(await ask(request.url, request.headers, { method: "POST", body, signal: this.running.signal }));
      await reply.read(() => {
        if (!reply.response.ok || !reply.isStream || reply.medium) return;
        if (reply.isEvents) firstAfter ??= performance.now() - started;
        this.$("time").textContent = "Receiving…";
        this.showProgress(reply);
      });
      if (!reply.response.ok) throw refusal(reply.response, reply.text ?? "");
    } catch (error) {
      failure = error;
    }
    this.running.abort(); // a stream that reported a failure may still be open
    this.#setRunning(null);
    this.#hasFailed = Boolean(failure) && failure.name !== "AbortError";
    const remarks = (reply?.remarks(request) ?? []).map(note);
    if (failure) remarks.push(this.#hasFailed ? paragraph(failure.message, "text error") : note("Stopped."));
    this.$("outcome").textContent = this.#hasFailed ? "Error" : "Answer";
    this.$("time").textContent = reply ? timeLine(performance.now() - started, firstAfter, reply.response.headers.get("Server-Timing")) : "";
    if (reply) this.#showRaw(reply);
    this.finish({ request, reply: reply?.response.ok ? reply : null, failure, remarks });
    if (failure?.status) this.root.dispatchEvent(new Event("refused", { bubbles: true }));
  }

  #setRunning(controller) {
    this.running = controller;
    [this.$("send").disabled, this.$("stop").disabled] = [Boolean(controller), !controller];
  }

  #clearResult() {
    Object.assign(this.$("result"), { hidden: false, className: "card" });
    this.$("outcome").textContent = "Answer";
    this.$("time").textContent = "Waiting…";
    this.$("answer").replaceChildren();
    this.$("received").hidden = true;
  }

  #showRaw({ response, text, blob, medium }) {
    const headers = [...response.headers].map(([name, value]) => `${name}: ${value}`);
    this.$("head").textContent = [`${response.status} ${response.statusText}`, ...headers].join("\n");
    this.$("raw").textContent = medium ? "" : shortened(text ?? "");
    linkTo(this.$("save"), blob);
    this.$("received").hidden = false;
  }

  // The three moments of a call, which a chat shows in its own way.

  begin() {}

  showProgress({ written }) {
    const shown = this.$("answer").firstChild ?? this.$("answer").appendChild(paragraph(""));
    following(shown, () => (shown.textContent = written.length > MAX_SHOWN ? `…${written.slice(-MAX_SHOWN)}` : written));
  }

  finish({ request, reply, failure, remarks }) {
    if (this.$("result").hidden) return; // an edit has ended the call
    if (reply && failure && reply.written) this.showProgress(reply);
    if (reply && !failure) {
      // After a script's own steps, an offset or an index in the answer need not refer to what was sent.
      const { preprocess, predict } = this.model.info.steps;
      const inputs = preprocess === "default" && predict === "default" ? request.inputs : undefined;
      this.$("answer").replaceChildren(...drawing(reply, { inputs, file: request.file }));
    }
    this.$("answer")[failure || reply.isStream ? "append" : "prepend"](...remarks);
    if (failure?.name !== "AbortError") this.$("result").scrollIntoView({ block: "nearest" });
  }
}
