// JSON as it was written. JSON.parse and JSON.stringify would round 9007199254740993, turn 1.0 into 1 and reorder keys.

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|\[\s*\]|\{\s*\}|[[\]{},:]|[^\s[\]{},:"]+/g;

/** The value of a text, or undefined if it is not JSON. */
export function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

/** Each token of valid JSON, with how many brackets are around it. */
function* tokens(text) {
  let depth = 0;
  for (const [token] of text.matchAll(TOKEN)) {
    if (token === "]" || token === "}") depth -= 1;
    yield [token, depth];
    if (token === "[" || token === "{") depth += 1;
  }
}

/** Valid JSON with a value on each line. It stops once it is longer than `limit`. */
export function indented(text, limit = Infinity) {
  let [written, last] = ["", ""];
  for (const [token, depth] of tokens(text)) {
    const startsLine = ["[", "{", ","].includes(last) || token === "]" || token === "}";
    written += startsLine ? `\n${"  ".repeat(depth)}` : last === ":" ? " " : "";
    written += last = token;
    if (written.length > limit) break;
  }
  return written;
}

/** The members of a valid JSON object, each as its name and the JSON of its value. */
export function membersOf(text) {
  const members = [[]];
  for (const [token, depth] of tokens(text)) {
    if (depth === 1 && token === ",") members.push([]);
    else if (depth) members.at(-1).push(token);
  }
  return members.filter((one) => one.length).map(([name, , ...value]) => [JSON.parse(name), value.join("")]);
}

export const objectOf = (members) => `{${members.map(([name, json]) => `${JSON.stringify(name)}:${json}`)}}`;
