// The chat tab: a transcript that grows, above a message that can be typed at any time.

import { element, following, note } from "./dom.js";
import { objectOf, parsed } from "./json.js";
import { fileField, parametersField, parametersIn, textField } from "./modes.js";
import { Tab } from "./tab.js";

const SMALLEST_PICTURE = 24; // bytes; the server takes anything shorter for a path

function turn(role, content) {
  const show = (part) => part.text ?? element("img", { src: part.image_url.url, alt: "A picture" });
  return element("p", { className: `text turn ${role}` }, ...(typeof content === "string" ? [content] : content.map(show)));
}

export class ChatTab extends Tab {
  #messages = [];
  #picture = null; // a data URL, for the next message
  #reading; // a promise of it
  #lastRequest = null;
  #asked; // of the call in progress: its two turns, and the draft that they were made of

  constructor(model) {
    const remove = element("button", { id: "remove", type: "button", hidden: true }, "Remove the picture");
    const picture = model.info.task === "text-generation" ? [] : [fileField("Picture", "image/*"), remove];
    super(model, { name: "Chat", fields: [textField("text", "Message", "Why is the sky blue?", 1), ...picture, parametersField({ max_tokens: 200 })] });
    this.transcript = this.$("transcript");
    this.transcript.hidden = this.$("reset").hidden = false;
    this.$("keys").textContent = "Enter sends. Shift+Enter starts a new line";
    this.$("reset").onclick = () => this.#reset();
    for (const id of ["send", "stop", "reset"]) this.$(id).addEventListener("click", () => this.form.text.focus({ preventScroll: true }));
    remove.onclick = () => this.#setPicture(null);
    this.form.file?.addEventListener("change", () => this.#setPicture(this.form.file.files[0]));
  }

  sendsOn(enter) {
    return super.sendsOn(enter) || (enter.target === this.form.text && !enter.shiftKey);
  }

  open() {
    super.open();
    this.transcript.scrollTop = this.transcript.scrollHeight;
  }

  #hasDraft() {
    return Boolean(this.form.text.value.trim() || this.form.file?.files.length);
  }

  /** An edit is the next message, so it outdates nothing. Until there is one, the lines show the last call. */
  refresh() {
    this.showLines(this.#hasDraft() ? null : this.#lastRequest);
  }

  #setPicture(file) {
    const chosen = new DataTransfer();
    if (file) chosen.items.add(file);
    [this.form.file.files, this.$("remove").hidden, this.#picture] = [chosen.files, !file, null];
    this.refresh();
    if (!file) return;
    const reader = new FileReader();
    this.#reading = new Promise((resolve) => (reader.onloadend = resolve)).then(() => {
      if (this.form.file.files[0] === file) this.#picture = reader.result;
      this.refresh();
    });
    reader.readAsDataURL(file);
  }

  #reset() {
    this.running?.abort();
    [this.#messages, this.#lastRequest, this.#asked] = [[], null, null];
    this.transcript.replaceChildren();
    this.$("result").hidden = true;
    this.refresh();
  }

  call() {
    const [text, file] = [this.form.text.value, this.form.file?.files[0]];
    if (file && !(this.#picture && file.size >= SMALLEST_PICTURE && /^(image\/|$)/.test(file.type))) {
      throw new Error(`${file.name} is not a picture. Choose a JPEG, PNG or WebP file, or remove it.`);
    }
    const parameters = parametersIn(this.form);
    if (parameters.some(([name]) => name === "messages")) throw new Error('This tab makes the "messages" itself. Write your own in the JSON tab.');
    const content = file ? [{ type: "image_url", image_url: { url: this.#picture } }, { type: "text", text }] : text;
    const messages = [...this.#messages, { role: "user", content }];
    const members = new Map([["messages", JSON.stringify(messages)], ["stream", "true"], ...parameters]);
    // /invocations leaves a chat to a preprocess_fn, and takes none with pictures.
    const path = "anyOf" in this.model.bodies["application/json"].schema ? null : "v1/chat/completions";
    return { body: objectOf([...members]), messages, path, lengthParameter: members.has("max_completion_tokens") ? "max_completion_tokens" : "max_tokens" };
  }

  async send() {
    await this.#reading;
    if (!this.running && this.#hasDraft()) await super.send();
  }

  begin(request) {
    const turns = [turn("user", request.messages.at(-1).content), turn("assistant", "")];
    this.#asked = { turns, text: this.form.text.value, file: this.form.file?.files[0] };
    this.#lastRequest = request;
    this.form.text.value = "";
    if (this.form.file) this.#setPicture(null);
    this.transcript.append(...turns);
    this.transcript.scrollTop = this.transcript.scrollHeight;
    this.refresh();
  }

  showProgress({ written }) {
    if (this.#asked) following(this.transcript, () => (this.#asked.turns[1].textContent = written));
  }

  finish({ request, reply, failure, remarks }) {
    const asked = this.#asked;
    this.#asked = null;
    if (request && !asked) return; // New chat has ended the call
    const choices = reply && !reply.isEvents && parsed(reply.text)?.choices;
    const content = choices ? reply.textOfChoices(choices) : (reply?.written ?? "");
    if (choices) remarks = reply.remarks(request).map(note);
    if (failure && failure.name !== "AbortError" && !content) {
      if (asked) this.#takeBack(asked);
      this.$("answer").append(...remarks);
      this.$("result").scrollIntoView({ block: "nearest" });
      return;
    }
    this.#messages = [...request.messages, { role: "assistant", content }];
    following(this.transcript, () => {
      asked.turns[1].textContent = content;
      this.transcript.append(...remarks);
    });
  }

  /** Puts a message that was refused back in the field, before anything that was typed since. */
  #takeBack({ turns, text, file }) {
    for (const one of turns) one.remove();
    this.form.text.value = [text, this.form.text.value].filter(Boolean).join("\n");
    if (file && !this.form.file.files.length) this.#setPicture(file);
    this.refresh();
  }
}
