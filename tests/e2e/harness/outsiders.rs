//! Other people's clients and servers, as `tests/run` installs them.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout};

use super::{ACME_KEY, PATIENCE, Process, free_port, repository, until};

pub fn tool(path: &str) -> PathBuf {
    let path = repository().join("target/tools").join(path);
    assert!(
        path.exists(),
        "{} is missing; run the tests with tests/run",
        path.display()
    );
    path
}

/// A script of `tests/interop`, in one of the Python environments.
pub fn python(environment: &str, script: &str) -> Command {
    let mut command = Command::new(tool(&format!("{environment}/bin/python")));
    command
        .arg("-B")
        .arg(repository().join("tests/interop").join(script));
    command
}

/// A script of `tests/interop/node`.
pub fn node(script: &str) -> Command {
    let (mut command, scripts) = (
        Command::new(tool("node/bin/node")),
        repository().join("tests/interop/node"),
    );
    command
        .arg("--require")
        .args(["loopback.cjs", script].map(|script| scripts.join(script)));
    command
}

/// npm's reference server. One of its tools returns its environment, so it gets none.
pub fn everything(transport: &str) -> Command {
    let mut command = node("node_modules/@modelcontextprotocol/server-everything/dist/index.js");
    command.arg(transport).env_clear();
    command
}

/// A server on a port of its own.
pub struct Fixture {
    pub url: String,
    pub process: Process,
    port: u16,
}

impl Fixture {
    pub async fn start(command: impl FnOnce(&str) -> Command) -> Self {
        let port = free_port();
        let process = Process::spawn(command(&port.to_string()));
        let fixture = Self {
            url: format!("http://127.0.0.1:{port}/mcp"),
            process,
            port,
        };
        fixture.await_port().await;
        fixture
    }

    /// A Python script that takes `--port`.
    pub async fn python(environment: &str, script: &str, arguments: &[&str]) -> Self {
        Self::start(|port| {
            let mut command = python(environment, script);
            command.args(["--port", port]).args(arguments);
            command
        })
        .await
    }

    /// A server on the Python SDK, which writes a line to `record` for each tool that it runs.
    pub async fn sdk_server(environment: &str, record: &Path) -> Self {
        std::fs::write(record, "").unwrap();
        Self::python(
            environment,
            "mcp_server.py",
            &["--record", record.to_str().unwrap()],
        )
        .await
    }

    pub async fn restart(&mut self) {
        self.process.restart();
        self.await_port().await;
    }

    async fn await_port(&self) {
        until(&self.url, async || {
            std::net::TcpStream::connect(("127.0.0.1", self.port)).is_ok()
        })
        .await;
    }
}

/// An official client, and the era that it is set to.
#[derive(Clone, Copy, Debug)]
pub enum Sdk {
    Python1,
    Python2(&'static str),
    TypeScript1,
    TypeScript2(&'static str),
}

impl Sdk {
    /// Returns the client and its greeting.
    pub async fn connect(self, url: &str, session: Option<&str>) -> (Driven, Value) {
        let (mut command, flags) = match self {
            Self::Python1 => (python("python-mcp1", "mcp_client.py"), vec![]),
            Self::Python2(era) => (python("python", "mcp_client.py"), vec!["--era", era]),
            Self::TypeScript1 => (node("mcp_client.mjs"), vec!["--sdk", "1"]),
            Self::TypeScript2(era) => (node("mcp_client.mjs"), vec!["--sdk", "2", "--era", era]),
        };
        command.args([url, "--key", ACME_KEY]).args(flags);
        command.args(session.iter().flat_map(|session| ["--session", session]));
        let mut client = Driven::spawn(command);
        let greeting = client.answer().await;
        (client, greeting)
    }
}

/// A program that takes and gives JSON lines.
pub struct Driven {
    process: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Driven {
    pub fn spawn(command: Command) -> Self {
        let mut command = tokio::process::Command::from(command);
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        Self {
            answers: BufReader::new(process.stdout.take().unwrap()).lines(),
            process,
        }
    }

    /// Chromium. `browser.mjs` lists what it can be asked.
    pub fn browser(flags: &[&str]) -> Self {
        let mut command = node("browser.mjs");
        command
            .arg("--chromium")
            .arg(tool("chromium/bin/chromium"))
            .args(flags);
        Self::spawn(command)
    }

    pub async fn send(&mut self, line: Value) {
        self.process
            .stdin
            .as_mut()
            .unwrap()
            .write_all(format!("{line}\n").as_bytes())
            .await
            .unwrap();
    }

    pub async fn answer(&mut self) -> Value {
        let line = tokio::time::timeout(PATIENCE, self.answers.next_line())
            .await
            .unwrap()
            .unwrap();
        serde_json::from_str(&line.expect("the program ended")).unwrap()
    }

    pub async fn ask(&mut self, line: Value) -> Value {
        self.send(line).await;
        self.answer().await
    }

    pub async fn call(&mut self, tool: &str, arguments: Value) -> Value {
        self.ask(json!({ "name": tool, "arguments": arguments }))
            .await
    }

    /// The progress that comes before the next answer, and that answer.
    pub async fn follow(&mut self) -> (Vec<Value>, Value) {
        let mut progress = Vec::new();
        loop {
            let mut line = self.answer().await;
            match line.get_mut("progress") {
                Some(step) => progress.push(step.take()),
                None => return (progress, line),
            }
        }
    }
}
