//! Each session, note and budget account is a short log of commands under one key.
//!
//! Redis only puts the commands in order. Gateways run them, through the same machine as Raft does.

use std::sync::LazyLock;

use redis::aio::MultiplexedConnection;
use redis::{RedisResult, Script};
use serde::{Deserialize, Serialize};

use crate::machine::{Command, Machine, Reply};

/// The length at which a log is replaced by the state that it leads to, since every call reads its
/// whole log.
const MAX_COMMANDS: usize = 16;
const PROBE_TTL_MS: i64 = 60_000;

/// Appends to a log, extends its lifetime if that is too short, and returns the whole log.
static APPEND: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "redis.call('APPEND', KEYS[1], ARGV[1])
         if redis.call('PTTL', KEYS[1]) < tonumber(ARGV[2]) then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
         return redis.call('GET', KEYS[1])",
    )
});

/// Replaces the start of a log, if it still starts that way, and keeps what was appended since.
static REPLACE_START: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local log = redis.call('GET', KEYS[1])
         if log and log:sub(1, #ARGV[1]) == ARGV[1] then
             redis.call('SET', KEYS[1], ARGV[2] .. log:sub(#ARGV[1] + 1), 'KEEPTTL')
         end",
    )
});

/// One item of a log: a command, or the state that earlier commands led to.
#[derive(Serialize, Deserialize)]
enum Frame {
    State(Box<Machine>),
    Command(Command),
}

/// Returns the state that a log leads to, the reply to its last command, and how many commands it
/// has.
fn replay(mut log: &[u8]) -> Option<(Machine, Reply, usize)> {
    let mut machine = Machine::default();
    let mut reply = Reply::Done;
    let mut commands = 0;
    while !log.is_empty() {
        let (frame, rest) = postcard::take_from_bytes::<Frame>(log).ok()?;
        log = rest;
        match frame {
            Frame::State(state) => machine = *state,
            Frame::Command(command) => {
                reply = machine.run(command);
                commands += 1;
            }
        }
    }
    Some((machine, reply, commands))
}

/// Appends a command to a log and returns its reply. Returns `None` if the key held something else,
/// which is then deleted.
pub async fn append(
    mut redis: MultiplexedConnection,
    key: String,
    command: Command,
    ttl_ms: i64,
) -> RedisResult<Option<Reply>> {
    let frame = crate::service::encode(&Frame::Command(command));
    let log: Vec<u8> = APPEND
        .key(&key)
        .arg(&*frame)
        .arg(ttl_ms.max(1))
        .invoke_async(&mut redis)
        .await?;
    let Some((machine, reply, commands)) = replay(&log) else {
        redis::cmd("DEL").arg(key).exec_async(&mut redis).await?;
        return Ok(None);
    };

    // Only a multiple of the limit compacts the log. If every command past the limit did, a burst
    // would compact the same log many times over.
    if commands % MAX_COMMANDS == 0 {
        let state = crate::service::encode(&Frame::State(machine.into()));
        tokio::spawn(async move {
            REPLACE_START
                .key(key)
                .arg(log)
                .arg(&*state)
                .invoke_async::<()>(&mut redis)
                .await
        });
    }
    Ok(Some(reply))
}

/// Runs a command that changes nothing, and so leaves no key behind.
pub async fn read(
    mut redis: MultiplexedConnection,
    key: String,
    command: Command,
) -> RedisResult<Option<Reply>> {
    let log: Option<Vec<u8>> = redis::cmd("GET").arg(key).query_async(&mut redis).await?;
    let Some((mut machine, ..)) = replay(&log.unwrap_or_default()) else {
        return Ok(None);
    };
    Ok(Some(machine.run(command)))
}

/// Appends nothing to a log. It is a script that writes, because a replica, a full Redis and a user who may
/// not run scripts all still answer PING.
pub async fn try_appending(redis: &mut MultiplexedConnection, key: &str) -> RedisResult<()> {
    APPEND
        .key(key)
        .arg("")
        .arg(PROBE_TTL_MS)
        .invoke_async(redis)
        .await
}

/// Runs every script and command that logs need, on a key that holds no log.
pub async fn try_everything(redis: &mut MultiplexedConnection, key: &str) -> RedisResult<()> {
    redis::cmd("DEL").arg(key).exec_async(redis).await?;
    try_appending(redis, key).await?;
    REPLACE_START
        .key(key)
        .arg("")
        .arg("")
        .invoke_async::<()>(redis)
        .await?;
    redis::cmd("GET").arg(key).exec_async(redis).await
}
