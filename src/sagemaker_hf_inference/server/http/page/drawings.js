// Drawing an answer. A drawing picks out some fields, so all of the JSON stands below it.

import { MAX_SHOWN, element, note, paragraph, shortened } from "./dom.js";
import { indented, parsed } from "./json.js";

const MAX_DRAWN = 25; // bars, boxes or pictures
const TEXT_FIELDS = ["generated_text", "summary_text", "translation_text", "text", "answer"];

const isText = (value) => typeof value === "string";
const isNumber = (value) => typeof value === "number" && Math.abs(value) <= Number.MAX_SAFE_INTEGER; // else it was rounded
const isName = (value) => isText(value) || isNumber(value);
const isListOf = (test, value) => Array.isArray(value) && value.length > 0 && value.every(test);
const rounded = (score) => (score && Math.abs(score) < 0.001 ? score.toExponential(1) : score.toFixed(3));

function bars(rows) {
  if (!isListOf(([name, score]) => isName(name) && isNumber(score), rows)) return [];
  const [low, high] = rows.reduce(([low, high], [, score]) => [Math.min(low, score), Math.max(high, score)], [0, 1]);
  const drawn = rows.slice(0, MAX_DRAWN).map(([name, score]) => {
    const fill = element("div", { className: "fill" });
    fill.style.width = `${(100 * (score - low)) / (high - low)}%`;
    const track = element("div", { className: "track" }, fill);
    return element("div", { className: "bar" }, element("span", {}, shortened(String(name), 200)), track, element("span", {}, rounded(score)));
  });
  return rows.length > MAX_DRAWN ? [...drawn, note(`and ${rows.length - MAX_DRAWN} more`)] : drawn;
}

/** The [name, score] rows of an answer, if it has a form that gives them. */
function scoresIn(items, inputs) {
  const only = items.length === 1 && items[0];
  if (Array.isArray(only?.labels)) return only.labels.map((label, index) => [label, only.scores?.[index]]);
  if (Array.isArray(only?.similarities)) return only.similarities.map((score, index) => [inputs?.sentences?.[index] ?? index, score]);
  return items.map((one) => [one?.label ?? one?.answer ?? one?.token_str ?? one?.word ?? inputs?.texts?.[one?.index], one?.score]);
}

function marked(text, spans) {
  if (!isText(text) || !isListOf((one) => isNumber(one?.start) && isNumber(one.end), spans)) return [];
  const characters = Array.from(text); // Python counts code points, where JavaScript would count an emoji as two
  const drawn = paragraph("");
  let at = 0;
  for (const span of [...spans].sort((a, b) => a.start - b.start)) {
    if (span.start < at || span.end <= span.start) continue;
    const mark = element("mark", {}, characters.slice(span.start, span.end).join(""));
    if (isName(span.entity_group ?? span.entity)) mark.dataset.label = span.entity_group ?? span.entity;
    drawn.append(characters.slice(at, span.start).join(""), mark);
    at = span.end;
  }
  drawn.append(characters.slice(at).join(""));
  return [drawn];
}

function pictureWithBoxes(file, found) {
  const image = element("img", { src: URL.createObjectURL(file), alt: "The picture that was sent" });
  const frame = element("div", { className: "picture" }, image);
  image.onerror = () => frame.remove(); // the server reads more formats than a browser shows
  image.onload = () => {
    const [width, height] = [image.naturalWidth / 100, image.naturalHeight / 100];
    for (const { label, box } of found.filter((one) => isNumber(one?.box?.xmin)).slice(0, MAX_DRAWN)) {
      const drawn = element("div", { className: "box" }, isName(label) ? label : "");
      const sides = { left: box.xmin / width, top: box.ymin / height, width: (box.xmax - box.xmin) / width, height: (box.ymax - box.ymin) / height };
      for (const [name, percent] of Object.entries(sides)) drawn.style[name] = `${percent}%`;
      frame.append(drawn);
    }
  };
  return frame;
}

/** The pictures that an answer holds in base64, such as masks and depth maps. */
function picturesIn(items) {
  const fieldsOf = (one) => Object.entries(one ?? {}).map(([name, value]) => [isText(one.label) ? one.label : name, value]);
  const fields = items.flatMap((one) => (isText(one) ? [["", one]] : Array.isArray(one) ? [] : fieldsOf(one)));
  const pictures = fields.filter(([, value]) => isText(value) && value.startsWith("iVBORw0KGgo")); // how every PNG begins
  return pictures.slice(0, MAX_DRAWN).map(([name, png]) =>
    element("figure", {}, element("img", { src: `data:image/png;base64,${png}`, alt: name }), element("figcaption", { className: "quiet" }, name)),
  );
}

function shownText(tag, text) {
  if (!text.trim()) return [note("The answer is empty.")];
  const shown = element(tag, { className: "text" }, shortened(text));
  return text.length > MAX_SHOWN ? [shown, note('This is only its start. "Save the answer", under "The raw answer", gives all of it.')] : [shown];
}

function drawingOfJson(json, value, { inputs, file }) {
  let items = Array.isArray(value) ? value : [value];
  if (items.length === 1 && Array.isArray(items[0])) items = items[0];
  const only = items.length === 1 && items[0];
  const [sent, pictures] = [file?.type.startsWith("image/") ? [pictureWithBoxes(file, items)] : [], picturesIn(items)];
  const text = isText(only) ? only : TEXT_FIELDS.map((name) => only?.[name]).find(isText);
  const isOnlyText = isText(text) && (isText(only) || Object.keys(only).length === 1);
  if (isOnlyText && !pictures.length) return [...sent, ...shownText("p", text)];
  const scores = bars(scoresIn(items, inputs));
  return [
    ...sent,
    ...marked(isText(inputs) ? inputs : inputs?.context, items),
    ...scores,
    ...pictures,
    ...(text && !scores.length && !pictures.length ? [paragraph(shortened(text))] : []),
    ...(isListOf(isNumber, only?.embeddings) ? [paragraph(`A vector of ${only.embeddings.length} dimensions`)] : []),
    ...shownText("pre", indented(json, MAX_SHOWN)),
  ];
}

/** The elements that show a finished reply. `sent` has the request's `inputs` or `file`, where they may be drawn on. */
export function drawing(reply, sent) {
  if (reply.medium) {
    const src = URL.createObjectURL(reply.blob);
    return [reply.medium === "image" ? element("img", { src, alt: "The answer" }) : element(reply.medium, { src, controls: true })];
  }
  if (reply.text === null) {
    const link = { href: URL.createObjectURL(reply.blob), download: "answer" };
    return [element("a", link, `Save the answer: ${reply.blob.size} bytes that are not UTF-8 text`)];
  }
  const value = reply.isEvents ? undefined : parsed(reply.text);
  return value === undefined ? shownText("p", reply.written) : drawingOfJson(reply.text, value, sent);
}
