// Stands between nginx and Flightdeck, and fails when a scenario tells it to.
// A pattern is a regular expression for a request's method and target, such as `POST /v1/admin/restored?wait=true`.

import { once } from "node:events";
import { createServer, request as openRequest } from "node:http";
import { buffer } from "node:stream/consumers";
import { eventually } from "../deployment.mjs";

export class Relay {
  #flightdeck;
  #server = createServer((request, response) => this.#receive(request, response));
  // What happens to a request that no trap catches.
  #treatUsually = this.#pass;
  // Each catches one request.
  #traps = [];
  // The answers that nginx is waiting for.
  #unanswered = new Set();

  constructor(flightdeck) {
    this.#flightdeck = flightdeck;
  }

  // Returns the port.
  async start() {
    await once(this.#server.listen(0, "127.0.0.1"), "listening");
    return this.#server.address().port;
  }

  stop() {
    this.#server.close();
    this.#server.closeAllConnections();
  }

  // nginx answers every request with its own 502 page, and Flightdeck sees none.
  // Connections are reset, because another program could take the port if it were closed.
  refuse() {
    this.#treatUsually = (_request, response) => cut(response);
    this.#cutUnanswered();
  }

  // Every new request hangs until nginx gives up with its own 504 page, and Flightdeck sees none.
  stall() {
    this.#treatUsually = () => {};
  }

  // Ends `refuse` or `stall`. The requests that are still waiting get a 502.
  recover() {
    this.#treatUsually = this.#pass;
    this.#cutUnanswered();
  }

  // Flightdeck acts on the next matching request, but nginx loses the answer and sends a 502.
  // `lost()` waits for that, and returns the status that Flightdeck gave.
  loseNextAnswer(pattern) {
    let status;
    const treat = async (request, response) => {
      const answer = await this.#forward(request);
      await buffer(answer);
      cut(response);
      status = answer.statusCode;
    };
    this.#traps.push({ pattern, treat });
    return { lost: () => eventually(`the answer to ${pattern} to be lost`, () => status) };
  }

  // The next matching request hangs before it reaches Flightdeck, and `arrived()` waits for that.
  // `release()` delivers it, even if nginx has given up by then, and returns the status that Flightdeck gave.
  stallNext(pattern) {
    let deliver;
    const treat = (request, response) => {
      deliver = () => this.#pass(request, response);
    };
    this.#traps.push({ pattern, treat });
    const arrived = async () => {
      await eventually(`a request that matches ${pattern}`, () => deliver);
    };
    return { arrived, release: () => arrived().then(() => deliver()) };
  }

  async #receive(incoming, response) {
    this.#unanswered.add(response);
    response.on("close", () => this.#unanswered.delete(response));
    try {
      const { method, url: path, headers } = incoming;
      const request = { method, path, headers, body: await buffer(incoming) };
      const index = this.#traps.findIndex(({ pattern }) => `${method} ${path}`.search(pattern) >= 0);
      const treat = index >= 0 ? this.#traps.splice(index, 1)[0].treat : this.#treatUsually;
      await treat.call(this, request, response);
    } catch {
      // nginx hung up, or Flightdeck is really down. Either way the failure is passed on.
      cut(response);
    }
  }

  async #forward({ body, ...options }) {
    const [answer] = await once(openRequest(this.#flightdeck, options).end(body), "response");
    return answer;
  }

  async #pass(request, response) {
    const answer = await this.#forward(request);
    if (response.destroyed) {
      await buffer(answer);
    } else {
      answer.on("error", () => cut(response));
      response.on("close", () => answer.destroy());
      answer.pipe(response.writeHead(answer.statusCode, answer.rawHeaders));
    }
    return answer.statusCode;
  }

  #cutUnanswered() {
    for (const response of this.#unanswered) cut(response);
  }
}

function cut(response) {
  if (!response.destroyed) response.socket?.resetAndDestroy();
}
