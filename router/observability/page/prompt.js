// The box that sends a prompt and shows the path that it took.

const REPLY_TOKENS = 64;

let sending = new AbortController();

async function* serverEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  // Each browser has its own words for a connection that broke.
  const next = () => reader.read().catch(() => ({ done: true }));
  for (let read = await next(); !read.done; read = await next()) {
    const events = (unread + read.value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((each) => each.slice("data: ".length))) {
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
  throw new Error("The reply was cut off.");
}

async function sendPrompt(kind, content, signal) {
  const input = kind === "completions" ? { prompt: content } : { messages: [{ role: "user", content }] };
  const options = { max_tokens: REPLY_TOKENS, stream: true, stream_options: { include_usage: true } };
  const model = byId("try-model").value || undefined;
  const sentMs = performance.now();
  const response = await request(`v1/${kind}`, {
    method: "POST",
    signal,
    headers: { "Content-Type": "application/json", "X-Baton-Trace": "1" },
    body: JSON.stringify({ model, ...input, ...options }),
  });
  // A router sends nothing before the first token.
  const firstMs = performance.now();
  let path, usage;
  for await (const event of serverEvents(response)) {
    signal.throwIfAborted();
    if (event.error) throw new Error(event.error.message);
    const { text, delta } = event.choices[0] ?? {};
    byId("reply").append(text || delta?.reasoning_content || "", delta?.content ?? "");
    path = event.baton ?? path;
    usage = event.usage ?? usage;
  }
  showPath(path, usage, firstMs - sentMs, performance.now() - firstMs);
}

function showPath(path, usage, firstTokenMs, restMs) {
  const cached = usage.prompt_tokens_details.cached_tokens;
  const moves = path.migrations ? `, moved ${count(path.migrations, "time")}` : "";
  const steps = [
    ["faint", "Router", `first token after ${duration(firstTokenMs)}, ${duration(path.queue_ms)} queued`],
    [
      "prefill",
      path.prefill_worker ? `Prefill on ${path.prefill_worker}` : "Prefill on the decode worker",
      `${count(usage.prompt_tokens, "token")} (${number(cached)} cached) in ${duration(path.prefill_ms)}`,
    ],
    path.transport && [
      "transfer",
      `KV over ${path.transport}`,
      `${count(path.transferred_tokens, "token")} in ${duration(path.transfer_ms)}`,
    ],
    path.decode_worker && [
      "decode",
      `Decode on ${path.decode_worker}`,
      `${count(usage.completion_tokens, "token")} in ${duration(restMs)}${moves}`,
    ],
  ];
  const item = ([colour, title, detail]) => element("li", colour, title, element("small", "", detail));
  byId("path").replaceChildren(...steps.filter(Boolean).map(item));
}

// It also ends a reply that is still arriving.
function clearReply() {
  sending.abort();
  for (const id of ["reply", "reply-error", "path"]) byId(id).replaceChildren();
}

byId("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  clearReply();
  const { signal } = (sending = new AbortController());
  byId("send").disabled = true;
  try {
    await sendPrompt(byId("kind").value, byId("prompt").value, signal);
  } catch (error) {
    if (signal.aborted) return;
    const lacksKey = error.status === 401;
    byId("reply-error").textContent = lacksKey ? "Enter a valid API key above first." : error.message;
  } finally {
    byId("send").disabled = false;
  }
});
