// The box that sends a prompt and shows the path that it took.

const REPLY_TOKENS = 64;

async function* serverEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (unread + read.value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((each) => each.slice("data: ".length))) {
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
  throw new Error("the reply was cut off");
}

async function sendPrompt(kind, content) {
  const input = kind === "completions" ? { prompt: content } : { messages: [{ role: "user", content }] };
  const options = { max_tokens: REPLY_TOKENS, stream: true, stream_options: { include_usage: true } };
  const sentMs = performance.now();
  const response = await request(`v1/${kind}`, {
    method: "POST",
    headers: { "Content-Type": "application/json", "X-Baton-Trace": "1" },
    body: JSON.stringify({ ...input, ...options }),
  });
  // A router sends nothing before the first token.
  const firstMs = performance.now();
  let path, usage;
  for await (const event of serverEvents(response)) {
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
  const moves = path.migrations ? `, moved ${path.migrations} times` : "";
  const steps = [
    ["faint", "Router", `first token after ${duration(firstTokenMs)}, ${duration(path.queue_ms)} queued`],
    [
      "prefill",
      path.prefill_worker ? `Prefill on ${path.prefill_worker}` : "Prefill on the decode worker",
      `${usage.prompt_tokens} tokens, ${cached} of them cached, in ${duration(path.prefill_ms)}`,
    ],
    path.transport && [
      "transfer",
      `KV over ${path.transport}`,
      `${path.transferred_tokens} tokens in ${duration(path.transfer_ms)}`,
    ],
    path.decode_worker && [
      "decode",
      `Decode on ${path.decode_worker}`,
      `${usage.completion_tokens} tokens in ${duration(restMs)}${moves}`,
    ],
  ];
  const item = ([colour, title, detail]) => element("li", colour, title, element("small", "", detail));
  byId("path").replaceChildren(...steps.filter(Boolean).map(item));
}

byId("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  for (const id of ["reply", "reply-error", "path"]) byId(id).replaceChildren();
  byId("send").disabled = true;
  try {
    await sendPrompt(byId("kind").value, byId("prompt").value);
  } catch (error) {
    byId("reply-error").textContent = error.message;
  } finally {
    byId("send").disabled = false;
  }
});
