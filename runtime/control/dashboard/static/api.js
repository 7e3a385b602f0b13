// The control API. The token goes only in a header, and is kept only for this tab.

const TOKEN = "beamtree.token";
const PATIENCE_MS = 30_000;

export class Refusal extends Error {
  constructor({ kind, message }) {
    super(message);
    this.kind = kind;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

/** Keeps the token if the runtime accepts it, and throws if not. */
export async function useToken(token) {
  if (/[^\x20-\x7e]/.test(token)) throw new Refusal({ kind: "unauthorized", message: "a token is plain ASCII" });
  await post("health", {}, AbortSignal.timeout(PATIENCE_MS), token);
  sessionStorage.setItem(TOKEN, token);
}

/** The reload takes all data off the page. */
export function signOut() {
  sessionStorage.removeItem(TOKEN);
  location.reload();
}

/** `parameters` is an object, or its JSON. */
export async function perform(operation, parameters = {}) {
  return (await signedPost(operation, parameters, AbortSignal.timeout(PATIENCE_MS))).json();
}

/** The answer's own bytes. Parsed and written again, a long number would lose digits. */
export async function fetchFile(operation, parameters) {
  return (await signedPost(operation, parameters, AbortSignal.timeout(PATIENCE_MS))).blob();
}

/** Yields events until the server ends the stream. EventSource will not do, since it cannot send a header. */
export async function* follow(filter, signal) {
  const response = await signedPost("follow", filter, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = read.value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
  }
}

async function signedPost(operation, parameters, signal) {
  try {
    return await post(operation, parameters, signal, sessionStorage.getItem(TOKEN));
  } catch (error) {
    if (error.kind === "unauthorized") signOut();
    throw error;
  }
}

async function post(operation, parameters, signal, token) {
  const response = await fetch(`api/${operation}`, {
    method: "POST",
    headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json" },
    body: typeof parameters === "string" ? parameters : JSON.stringify(parameters),
    signal,
  }).catch(() => {
    throw new Refusal({ kind: "unreachable", message: "the runtime does not answer" });
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Refusal(body.error ?? { kind: "unreachable", message: `the server answered ${response.status}` });
}
