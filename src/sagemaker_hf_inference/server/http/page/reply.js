// Reading an answer as it arrives, whether it is whole, lines of JSON or server-sent events.

import { parsed } from "./json.js";

const TOKEN_FIELDS = ["index", "token", "top_tokens", "generated_text", "details"];

export class Reply {
  text = ""; // the body so far, or null if it is not text
  written = ""; // what to show of it: for events, the text of their tokens
  finishReason = null;
  hasMoreChoices = false;
  #chunks = [];
  #unfinishedLine = "";

  constructor(response) {
    this.response = response;
    this.type = response.headers.get("Content-Type") ?? "";
    this.isEvents = this.type.startsWith("text/event-stream");
    this.isStream = !response.headers.has("Content-Length");
    this.medium = this.type.match(/^(image|audio|video)\//)?.[1];
  }

  get blob() {
    return new Blob(this.#chunks, { type: this.type });
  }

  /** Reads to the end, and calls `onText` whenever `written` may have grown. */
  async read(onText) {
    const reader = this.response.body?.getReader();
    const decoder = new TextDecoder("utf-8", { fatal: true });
    for (let isDone = !reader; !isDone; ) {
      const { value, done } = await reader.read().catch((error) => {
        throw error.name === "AbortError" ? error : new Error("The answer broke off before its end. The server's log says why.");
      });
      isDone = done;
      if (value) this.#chunks.push(value);
      if (this.text === null) continue;
      let piece;
      try {
        piece = decoder.decode(value, { stream: !done });
      } catch {
        this.text = null;
        continue;
      }
      this.text += piece;
      if (this.isEvents) this.#readLines(done ? `${piece}\n` : piece);
      else this.written = this.text;
      onText();
    }
  }

  #readLines(piece) {
    const lines = (this.#unfinishedLine + piece).split(/\r\n?|\n/);
    this.#unfinishedLine = lines.pop();
    for (const line of lines) if (line && !line.startsWith(":")) this.written += this.#textOf(line.replace(/^data: ?/, ""));
  }

  /** The text of a token's event or of OpenAI's chunk. A script's own events may hold anything, so they are shown whole. */
  #textOf(data) {
    const event = parsed(data);
    if (event?.error_type === "generation" || (event?.error?.message && event.error.type)) {
      throw new Error(event.error?.message ?? event.error);
    }
    if (typeof event?.token?.text === "string" && Object.keys(event).every((name) => TOKEN_FIELDS.includes(name))) {
      this.finishReason = event.details?.finish_reason;
      return event.token.special ? "" : event.token.text;
    }
    if (event?.object === "chat.completion.chunk") return this.textOfChoices(event.choices);
    return data === "[DONE]" ? "" : `${data}\n`;
  }

  /** The text of the first of a chat's choices, from a chunk or a whole answer. */
  textOfChoices(choices) {
    this.hasMoreChoices ||= choices.some(({ index }) => index > 0);
    const choice = choices.find(({ index }) => !index);
    this.finishReason = choice?.finish_reason ?? this.finishReason;
    const { content, tool_calls: calls } = choice?.delta ?? choice?.message ?? {};
    return (content ?? "") + (calls ?? []).map((call) => `\n${call.function.name}(${call.function.arguments})`).join("");
  }

  /** What a reader must know of the answer that its text does not show. */
  remarks(request) {
    const { headers } = this.response;
    const remarks = [];
    if (headers.has("X-Input-Truncated")) {
      const cut = headers.get("X-Amzn-SageMaker-Custom-Attributes")?.match(/(?:^|;)\s*truncated_inputs=([\d,.]+)$/)?.[1];
      const which = cut && typeof request.inputs !== "string" ? ` The inputs that were cut, counted from 0: ${cut.replaceAll(",", ", ")}` : "";
      remarks.push(`A text was too long, and the model read only a part of it.${which}`);
    }
    if (this.finishReason === "length") {
      remarks.push(`Cut off at the length limit. For more, raise "${request.lengthParameter ?? "max_new_tokens"}" in the parameters.`);
    }
    if (this.hasMoreChoices) remarks.push("This is the first choice. The raw answer has the others.");
    return remarks;
  }
}
