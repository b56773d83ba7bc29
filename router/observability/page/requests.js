// Asks the router, and puts each way of failing into the page's own words.

const TIMEOUT_MS = 10000;

// In memory alone, so it goes with the tab.
let apiKey = "";

// Paths are relative, for the sake of a proxy that adds a prefix.
async function request(path, options) {
  const headers = { ...options.headers, ...(apiKey && { Authorization: `Bearer ${apiKey}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch((error) => {
    throw unanswered(error);
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const error = new Error(body?.error?.message ?? `The answer was HTTP ${response.status}.`);
  throw Object.assign(error, { status: response.status, code: body?.error?.code });
}

async function getJson(path) {
  const response = await request(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  return response.json().catch((error) => {
    throw unanswered(error);
  });
}

function unanswered({ name }) {
  if (name === "SyntaxError") return new Error("The response was not from a Baton router.");
  const isLate = name === "TimeoutError" || name === "AbortError";
  return new Error(
    isLate ? `No answer came within ${duration(TIMEOUT_MS)}.` : "No router could be reached.");
}
