// Asking the server: the key, the headers, and what to say when a call fails.

import { shortened } from "./dom.js";
import { parsed } from "./json.js";

export const ADAPTER_HEADER = "X-Amzn-SageMaker-Adapter-Identifier";

let key = "";
export const setKey = (text) => (key = text.trim());
export const hasKey = () => key !== "";

// A browser sends each character of a header as one byte, and refuses those past Latin-1. curl sends UTF-8.
const asBytes = (text) => Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join("");

/** The [name, value] pairs in lines such as "Accept: text/csv". */
export function headersIn(text) {
  const lines = text.split("\n").filter((line) => line.trim());
  return lines.map((line) => {
    const [, name, value] = line.trim().match(/^([\w!#$%&'*+.^`|~-]+)\s*:\s*(.*)$/) ?? [];
    if (!name) throw new Error(`"${shortened(line, 40)}" is not a header. Write a name, a colon and a value, as in Accept: text/csv.`);
    const isSent = new Request(location.href, { headers: [[name, asBytes(value)]] }).headers.has(name);
    if (!isSent) throw new Error(`A browser does not let a page set the header ${name}. Remove it here, and send it with curl.`);
    return [name, value];
  });
}

export const headerOf = (headers, name) => headers.find(([one]) => one.toLowerCase() === name.toLowerCase())?.[1];

/** The call that a mode has made, with its URL and all its headers but the key. */
export function requestFor(model, call, typed) {
  const query = new URLSearchParams(call.query ?? []).toString();
  const url = new URL(model.prefix + (call.path ?? "invocations") + (query && `?${query}`), location.href).href;
  const accept = Object.keys(model.answers).find((type) => /^(image|audio)\//.test(type));
  const usual = [["Content-Type", call.type ?? "application/json"], ["Accept", accept], [ADAPTER_HEADER, model.adapter]];
  const headers = [...usual.filter(([name, value]) => value && headerOf(typed, name) === undefined), ...typed];
  return { ...call, url, headers };
}

export async function ask(url, headers = [], options = {}) {
  const sent = new Headers(headers.map(([name, value]) => [name, asBytes(value)]));
  if (key) sent.set("Authorization", `Bearer ${asBytes(key)}`);
  try {
    return await fetch(url, { ...options, headers: sent });
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw Object.assign(new Error("The server does not answer. Check that it is still running."), { isUnreachable: true });
  }
}

export function refusal(response, text) {
  const { status } = response;
  const body = parsed(text);
  const ours = [body, body?.error].find((one) => typeof one?.message === "string" && one.type); // SageMaker's form, or OpenAI's
  let message = `${status}: ${shortened(ours?.message ?? (text || response.statusText), 2000)}`;
  if (status === 401 && response.headers.has("WWW-Authenticate")) { // else it is a hook's own 401
    const problem = key ? "That is not this server's key." : "This server needs its key.";
    message = `${problem} Enter the value that SAGEMAKER_HF_API_KEY had when the server was started.`;
  }
  return Object.assign(new Error(message), { status });
}

export async function getText(path) {
  const response = await ask(path);
  const text = await response.text();
  if (!response.ok) throw refusal(response, text);
  return text;
}
