// A real nginx in front of Flightdeck, so that the console meets a proxy's own failures.
//
//   browser -> nginx -> relay -> Flightdeck

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdtempSync, writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { eventually } from "../deployment.mjs";
import { Relay } from "./relay.mjs";

const INSTALLED = fileURLToPath(new URL("../../../../target/tools/nginx", import.meta.url));
const PORT_ATTEMPTS = 3;

// Runs nginx ($1) in a folder ($2) until standard input closes, and then removes the folder.
// The input closes however this process ends, so nginx does not outlive even a SIGKILL.
const SUPERVISOR = `
  exec 3<&0
  "$1" -p "$2/" -c nginx.conf -e stderr 2>"$2/errors" &
  nginx=$!
  (read -r _ <&3; kill "$nginx") &
  wait "$nginx" || { kill $!; cat "$2/errors" >&2; }
  rm -rf "$2"
`;

function configuration({ port, relayPort, timeoutSeconds }) {
  return `
    daemon off;
    # Started by root, it would work as another user, to whom the folder is closed.
    ${process.getuid() === 0 ? "user root;" : ""}
    pid nginx.pid;
    error_log stderr;
    events {}
    http {
      access_log off;
      client_body_temp_path body;
      proxy_temp_path proxy;
      fastcgi_temp_path fastcgi;
      scgi_temp_path scgi;
      uwsgi_temp_path uwsgi;
      server {
        listen 127.0.0.1:${port};
        location / {
          proxy_pass http://127.0.0.1:${relayPort};
          proxy_http_version 1.1;
          # One request to a connection, so that nginx never repeats one that the relay has cut.
          proxy_set_header Connection close;
          # With the port, because Flightdeck compares it with a form's Origin.
          proxy_set_header Host $http_host;
          proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
          proxy_set_header X-Forwarded-Proto $scheme;
          proxy_read_timeout ${timeoutSeconds}s;
        }
      }
    }`;
}

function findNginx() {
  // conda-forge's launcher in bin/ fails on a path with a space. Debian's build has only a launcher.
  const found = ["sbin/nginx", "bin/nginx"].map((name) => join(INSTALLED, name)).find(existsSync);
  assert(found, `there is no nginx in ${INSTALLED}; tests/run installs it`);
  return found;
}

async function freePort() {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address();
  await once(server.close(), "close");
  return port;
}

async function startNginx(settings, attemptsLeft = PORT_ATTEMPTS) {
  const program = findNginx();
  const port = await freePort();
  const folder = mkdtempSync(join(tmpdir(), "arrestor-nginx-"));
  writeFileSync(join(folder, "nginx.conf"), configuration({ ...settings, port }));
  // In a process group of its own, so that it can clean up after this one's group is killed.
  const options = { detached: true, stdio: ["pipe", "ignore", "pipe"] };
  const supervisor = spawn("/bin/sh", ["-c", SUPERVISOR, "sh", program, folder], options);
  const ended = once(supervisor, "close");
  let errors = "";
  supervisor.stderr.on("data", (text) => {
    errors += text;
  });
  const stop = async () => {
    supervisor.stdin.destroy();
    await ended;
  };

  const hasEnded = () => supervisor.exitCode !== null;
  // nginx writes this file once it listens.
  await eventually("nginx to start", () => hasEnded() || existsSync(join(folder, "nginx.pid")));
  if (!hasEnded()) return { url: `http://127.0.0.1:${port}`, stop };

  await stop();
  // Another program may have taken the port since it was found free.
  assert(attemptsLeft > 1 && errors.includes("Address already in use"), `nginx did not start:\n${errors}`);
  return startNginx(settings, attemptsLeft - 1);
}

// `flightdeck` is a URL. nginx answers 504 after `timeoutSeconds` of silence; 60 is its own default.
// Open the console at the `url` that is returned. relay.mjs describes the failures.
export async function startProxy({ flightdeck, timeoutSeconds = 60 }) {
  const relay = new Relay(flightdeck);
  const relayPort = await relay.start();
  const nginx = await startNginx({ relayPort, timeoutSeconds }).catch((error) => {
    relay.stop();
    throw error;
  });
  return {
    url: nginx.url,
    refuse: () => relay.refuse(),
    stall: () => relay.stall(),
    recover: () => relay.recover(),
    loseNextAnswer: (pattern) => relay.loseNextAnswer(pattern),
    stallNext: (pattern) => relay.stallNext(pattern),
    async stop() {
      await nginx.stop();
      relay.stop();
    },
  };
}
