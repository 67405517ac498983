//! A TCP link that can be cut. As in a real partition, nothing is refused: bytes just stop arriving.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub struct Cable {
    pub address: String,
    is_cut: watch::Sender<bool>,
    far_end: Arc<Mutex<FarEnd>>,
}

/// Where new connections lead, and what can befall them later.
#[derive(Clone, Default)]
struct FarEnd {
    target: String,
    closed: CancellationToken,
    vanished: CancellationToken,
}

impl Cable {
    pub async fn to(target: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let cable = Self {
            address,
            is_cut: watch::Sender::new(false),
            far_end: Arc::default(),
        };
        cable.point_to(target);
        let far_end = cable.far_end.clone();
        let is_cut = cable.is_cut.subscribe();
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                tokio::spawn(connect(near, far_end.lock().clone(), is_cut.clone()));
            }
        });
        cable
    }

    pub fn set_cut(&self, is_cut: bool) {
        self.is_cut.send_replace(is_cut);
    }

    /// As a change in DNS does, it leaves the open connections where they are.
    pub fn point_to(&self, target: &str) {
        self.far_end.lock().target = target.to_owned();
    }

    pub fn close_connections(&self) {
        std::mem::take(&mut self.far_end.lock().closed).cancel();
    }

    /// The open connections go silent for good, as when their machine loses power. New ones work.
    pub fn strand_connections(&self) {
        std::mem::take(&mut self.far_end.lock().vanished).cancel();
    }
}

async fn connect(
    mut near: TcpStream,
    end: FarEnd,
    is_cut: watch::Receiver<bool>,
) -> std::io::Result<()> {
    let mut far = TcpStream::connect(end.target).await?;
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
    tokio::select! {
        ended = carry(from_near, to_far, is_cut.clone()) => return ended,
        ended = carry(from_far, to_near, is_cut) => return ended,
        () = end.closed.cancelled() => return Ok(()),
        () = end.vanished.cancelled() => drop(far),
    }
    tokio::io::copy(&mut near, &mut tokio::io::sink())
        .await
        .map(drop)
}

async fn carry(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut is_cut: watch::Receiver<bool>,
) -> std::io::Result<()> {
    let mut bytes = Vec::with_capacity(1 << 16);
    while from.read_buf(&mut bytes).await? > 0 && is_cut.wait_for(|is_cut| !is_cut).await.is_ok() {
        to.write_all(&bytes).await?;
        bytes.clear();
    }
    Ok(())
}
