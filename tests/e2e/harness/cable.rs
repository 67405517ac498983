//! A TCP link that can be cut. As in a real partition, nothing is refused: bytes just stop arriving.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

pub struct Cable {
    pub address: String,
    is_cut: watch::Sender<bool>,
}

impl Cable {
    pub async fn to(target: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let cable =
            Self { address: listener.local_addr().unwrap().to_string(), is_cut: watch::Sender::new(false) };
        let (target, is_cut) = (target.to_owned(), cable.is_cut.subscribe());
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                tokio::spawn(connect(near, target.clone(), is_cut.clone()));
            }
        });
        cable
    }

    pub fn set_cut(&self, is_cut: bool) {
        self.is_cut.send_replace(is_cut);
    }
}

async fn connect(mut near: TcpStream, target: String, is_cut: watch::Receiver<bool>) -> std::io::Result<()> {
    let mut far = TcpStream::connect(target).await?;
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
    tokio::select! {
        ended = carry(from_near, to_far, is_cut.clone()) => ended,
        ended = carry(from_far, to_near, is_cut) => ended,
    }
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
