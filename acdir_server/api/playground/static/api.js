// The server, by relative URLs, so that the page also works under a proxy's prefix.

// Behind a proxy, the server cannot tell its own pages by their Origin.
export const OWN_PAGE = { "x-acdir-page": "1" };

// The page's address may choose an adapter and a critic, as in /?model=sql&critic=large.
const CHOSEN = Object.fromEntries([...new URLSearchParams(location.search)].filter(([name]) => ["model", "critic"].includes(name)));

export class ApiError extends Error {
  constructor({ message, param, code }, status) {
    super(message);
    Object.assign(this, { status, param, code });
  }
}

export async function call(path, key, options = {}) {
  // A header holds bytes, and the server compares the key's UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key.trim()));
  const headers = { "content-type": "application/json", ...(bytes && { authorization: `Bearer ${bytes}` }) };
  const response = await fetch(path, { ...options, headers: { ...headers, ...OWN_PAGE } });
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    throw new ApiError(body?.error?.message ? body.error : { message: `The server answered with status ${response.status}.` }, response.status);
  }
  return response;
}

export async function about(key) {
  return (await call(`playground/about${Object.keys(CHOSEN).length ? `?${new URLSearchParams(CHOSEN)}` : ""}`, key)).json();
}

const asTraced = (request) => JSON.stringify({ ...CHOSEN, ...request, stream: true, trace: true });

// The settings that the server would decode this request with. A trace's size can limit the canvas.
export async function plan(request, key) {
  return (await call("playground/plan", key, { method: "POST", body: asTraced(request) })).json();
}

// Starts a traced chat completion. Once the server has accepted it, returns an iterator over each chunk's choice.
export async function traced(request, key, signal) {
  return choicesOf(await call("v1/chat/completions", key, { method: "POST", body: asTraced(request), signal }));
}

async function* choicesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = read.value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error);
      yield* chunk.choices;
    }
  }
  throw new ApiError({ message: "The answer broke off. Run it again." });
}
