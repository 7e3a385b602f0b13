// Anthropic's JavaScript SDK, on streamed Messages, with a tool loop written by hand.

const { readFileSync } = require("node:fs");
const { Anthropic } = require("@anthropic-ai/sdk");

const client = new Anthropic({ maxRetries: 0 });
const input_schema = { type: "object", properties: { order: { type: "string" } }, required: ["order"] };
const tools = [
  { name: "charge", description: "Charge the customer's card.", input_schema },
  { name: "ship", description: "Send the goods.", input_schema },
];

async function run(call) {
  const response = await fetch(`${process.env.SHOP_URL}/${call.name}`, { method: "POST", body: call.input.order });
  return { type: "tool_result", tool_use_id: call.id, content: await response.text() };
}

async function handle(order) {
  const system = `You are the clerk. It is ${new Date().toISOString()}.`;
  const messages = [{ role: "user", content: order }];
  for (;;) {
    const request = { model: "some-model", max_tokens: 1024, system, tools, messages };
    const { content } = await client.messages.stream(request).finalMessage();
    const calls = content.filter((block) => block.type === "tool_use");
    if (!calls.length) return content[0].text;
    messages.push({ role: "assistant", content }, { role: "user", content: await Promise.all(calls.map(run)) });
  }
}

Promise.all(readFileSync(0, "utf8").split("\n").map(handle)).then((answers) => console.log(answers.join("\n")));
