// The same call, for a shell and for Python.

import { objectOf } from "./json.js";
import { ADAPTER_HEADER, hasKey, headerOf } from "./server.js";

const MAX_INLINE = 30000; // characters; Linux allows an argument 128 KiB
const BOTO3_OPTIONS = {
  "content-type": "ContentType",
  accept: "Accept",
  "x-amzn-sagemaker-custom-attributes": "CustomAttributes",
  "x-amzn-sagemaker-inference-id": "InferenceId",
};

export const hasLongBody = (request) => request.body?.length > MAX_INLINE;
const bodyFileOf = (request) => request.file?.name ?? (hasLongBody(request) ? "body.json" : null);

function answerFileOf({ headers }) {
  const ending = headerOf(headers, "Accept")?.match(/^(?:image|audio)\/(\w+)$/)?.[1];
  return ending && `answer.${ending}`;
}

export function curlLine(request) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const [bodyFile, answerFile] = [bodyFileOf(request), answerFileOf(request)];
  return [
    `curl ${quoted(request.url)}`,
    ...request.headers.map(([name, value]) => `-H ${quoted(value ? `${name}: ${value}` : `${name};`)}`),
    ...(hasKey() ? ['-H "Authorization: Bearer $SAGEMAKER_HF_API_KEY"'] : []),
    ...(answerFile ? [`-o ${answerFile}`] : []),
    bodyFile ? `--data-binary ${quoted(`@${bodyFile}`)}` : `--data-raw ${quoted(request.body)}`,
  ].join(" \\\n  ");
}

export function boto3Lines(request, model) {
  if (request.path) return "# SageMaker takes this call at the endpoint's /openai/v1/chat/completions, not through boto3.";
  const python = (text) => (text.includes('"') && !/['\\\x00-\x1f]/.test(text) ? `'${text}'` : JSON.stringify(text));
  const ascii = (text) => text.replace(/[^ -~]/g, (one) => `\\u${one.charCodeAt(0).toString(16).padStart(4, "0")}`);
  const [bodyFile, answerFile] = [bodyFileOf(request), answerFileOf(request)];
  const comments = ["Here any region and credentials do. For SageMaker, leave out endpoint_url."];
  if (hasKey()) comments.push("boto3 cannot send this server's key.");

  // The endpoint's name chooses only where no model is the default. TargetModel always does, but a stream has none.
  const needsTarget = !model.isDefault && (model.hasDefault || model.name.includes("/"));
  const streams = !needsTarget && /"stream":\s*true/.test(request.body ?? "");
  const options = { EndpointName: model.name.replaceAll("/", "-"), ...(needsTarget && { TargetModel: model.name }) };
  const parameters = [...(request.query ?? [])]; // boto3 has neither a query nor an adapter's header
  for (const [name, value] of request.headers) {
    if (Object.hasOwn(BOTO3_OPTIONS, name.toLowerCase())) options[BOTO3_OPTIONS[name.toLowerCase()]] = value;
    else if (name.toLowerCase() === ADAPTER_HEADER.toLowerCase()) parameters.push(["adapter_id", JSON.stringify(value)]);
    else comments.push(`boto3 cannot send the header ${name}. Use CustomAttributes.`);
  }
  if (parameters.length) {
    if (options.CustomAttributes) comments.push(`Add these parameters to CustomAttributes yourself: ${parameters.map(([name]) => name).join(", ")}.`);
    else options.CustomAttributes = ascii(`{"parameters":${objectOf(parameters)}}`);
  }
  return [
    "import boto3",
    "",
    ...comments.map((comment) => `# ${comment}`),
    `runtime = boto3.client("sagemaker-runtime", endpoint_url=${python(new URL(".", location.href).href)})`,
    `answer = runtime.invoke_endpoint${streams ? "_with_response_stream" : ""}(`,
    ...Object.entries(options).map(([name, value]) => `    ${name}=${python(value)},`),
    `    Body=${bodyFile ? `open(${python(bodyFile)}, "rb").read()` : python(request.body)},`,
    ")",
    streams ? 'for event in answer["Body"]:\n    print(event["PayloadPart"]["Bytes"].decode(), end="")'
      : answerFile ? `open("${answerFile}", "wb").write(answer["Body"].read())`
      : 'print(answer["Body"].read().decode())',
  ].join("\n");
}
