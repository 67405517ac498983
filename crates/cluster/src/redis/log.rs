//! Each session, note and budget account is a short log of commands under one key.
//!
//! Redis only puts the commands in order. Gateways run them, through the same machine as Raft does.

use std::sync::LazyLock;

use redis::aio::MultiplexedConnection;
use redis::{RedisResult, Script};
use serde::{Deserialize, Serialize};

use crate::machine::{Command, Machine, Reply};

/// Every call reads its whole log, so a longer one is replaced by the state that it leads to.
const MAX_COMMANDS: usize = 16;
const PROBE_TTL_MS: i64 = 60_000;

static APPEND: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "redis.call('APPEND', KEYS[1], ARGV[1])
         if redis.call('PTTL', KEYS[1]) < tonumber(ARGV[2]) then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
         return redis.call('GET', KEYS[1])",
    )
});

static REPLACE_START: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local log = redis.call('GET', KEYS[1])
         if log and log:sub(1, #ARGV[1]) == ARGV[1] then
             redis.call('SET', KEYS[1], ARGV[2] .. log:sub(#ARGV[1] + 1), 'KEEPTTL')
         end",
    )
});

#[derive(Serialize, Deserialize)]
enum Frame {
    State(Box<Machine>),
    Command(Command),
}

/// The state that a log leads to, the reply to its last command, and how many commands it has.
fn replay(mut log: &[u8]) -> Option<(Machine, Reply, usize)> {
    let (mut machine, mut reply, mut commands) = (Machine::default(), Reply::Done, 0);
    while !log.is_empty() {
        let frame;
        (frame, log) = postcard::take_from_bytes(log).ok()?;
        match frame {
            Frame::State(state) => machine = *state,
            Frame::Command(command) => (reply, commands) = (machine.run(command), commands + 1),
        }
    }
    Some((machine, reply, commands))
}

/// `None` if the key held something else, which is then deleted.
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
        return redis::cmd("DEL")
            .arg(key)
            .exec_async(&mut redis)
            .await
            .map(|()| None);
    };
    // Not at every command past the limit, or a burst would compact the same log many times over.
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
    Ok(replay(&log.unwrap_or_default()).map(|(mut machine, ..)| machine.run(command)))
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
