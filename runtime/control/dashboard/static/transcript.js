// What a run's agents have said and done, built from its events. It keeps only the latest, so it can run for days.

const MOST_ENTRIES = 300;
const LONGEST_TEXT = 20_000;

export class Transcript {
  /** Each has an id, a kind ("text", "note" or "trouble"), a text and, if it is an agent's, a task, key and depth. */
  entries = [];
  #replies = new Map(); // by task: its latest reply
  #settled = new Set();
  #nextId = 0;

  apply(event) {
    const { type, task, data } = event;
    if (type === "gap") return this.interrupt(`${data.lost} events were missed here`);
    if (type.startsWith("suppression_")) {
      return this.#add({}, "note", `${type.replace("_", " ")}: ${data.target}, by ${data.suppressor}: ${data.reason}`);
    }
    if (this.#settled.has(task)) return;
    switch (type) {
      case "model_started":
        this.#close(task);
        return this.#replies.set(task, null);
      case "text":
        return this.#stream(event);
      case "model_finished":
        return data.error ? this.#takeBack(event, data.error.message) : this.#close(task);
      case "reset":
        return this.#takeBack(event, `its reply starts over: ${data.reason}`);
      case "agent_crashed":
        return this.#takeBack(event, `crashed${data.restarting ? ", and restarts" : ""}: ${data.reason}`);
      case "tool_started":
        this.#replies.set(task, null); // what it said before the call is not its answer
        return this.#add(event, "note", `calls ${data.name}${data.arguments ? `, changed to ${data.arguments}` : ""}`);
      case "tool_finished":
        return data.is_error && this.#add(event, "trouble", `${data.name} returned an error`);
      case "approval_requested":
        return this.#add(event, "note", `asks for approval to call ${data.name}`);
      case "approval_flagged":
        return this.#add(event, "trouble", `has an unread message, which may withdraw its call to ${data.name}`);
      case "question_asked":
        return this.#add(event, data.kind === "question" ? "note" : "trouble", data.message);
      case "agent_finished":
        return this.settle(event, data);
    }
  }

  /** An agent's committed answer takes the place of what we saw of it. */
  settle(agent, { output, error }) {
    if (this.#settled.has(agent.task)) return;
    this.#settled.add(agent.task);
    if (error) this.#takeBack(agent, `${error.kind}: ${error.message}`);
    else if (output) {
      const reply = this.#replies.get(agent.task);
      const entry = this.entries.includes(reply) ? reply : this.#add(agent, "text", "");
      Object.assign(entry, { text: latest(output), streaming: false });
    }
    this.#replies.delete(agent.task);
  }

  /** Events were missed, perhaps a reset among them, so no reply under way can be trusted. */
  interrupt(why) {
    this.entries = this.entries.filter((entry) => !entry.streaming);
    this.#replies.clear();
    if (why) this.#add({}, "note", why);
  }

  #stream(event) {
    let reply = this.#replies.get(event.task);
    if (!reply?.streaming) {
      const sawItsStart = reply === null;
      reply = Object.assign(this.#add(event, "text", sawItsStart ? "" : "…"), { streaming: true });
      this.#replies.set(event.task, reply);
    }
    reply.text = latest(reply.text + event.data.text);
  }

  #close(task) {
    const reply = this.#replies.get(task);
    if (reply) reply.streaming = false;
  }

  #takeBack(agent, why) {
    this.entries = this.entries.filter((entry) => !(entry.streaming && entry.task === agent.task));
    this.#replies.set(agent.task, null);
    this.#add(agent, "trouble", why);
  }

  #add({ task, key, depth }, kind, text) {
    const entry = { id: this.#nextId++, task, key, depth, kind, text: latest(text), streaming: false };
    if (this.entries.push(entry) > MOST_ENTRIES) {
      this.entries.splice(Math.max(0, this.entries.findIndex((each) => !each.streaming && each !== entry)), 1);
    }
    return entry;
  }
}

const latest = (text) => (text.length > LONGEST_TEXT ? `…${text.slice(-LONGEST_TEXT)}` : text);
