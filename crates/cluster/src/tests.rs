//! Tests of the cluster's handle, with real Raft nodes on loopback.

use super::*;
use crate::histories::tests::call;

const MAX_WAIT: Duration = Duration::from_secs(30);

/// Starts a gateway's cluster, with `seed` as its only listed peer.
async fn join(
    seed: Option<&Cluster>,
    tasks: &mut JoinSet<()>,
) -> (Cluster, mpsc::UnboundedReceiver<News>) {
    // Nothing listens on port 0, so the first gateway finds itself alone.
    let nowhere = SocketAddr::from(([127, 0, 0, 1], 0));
    let seed = seed.map_or(nowhere, |cluster| cluster.member.as_ref().unwrap().address);
    let options = Options {
        cluster_listen: nowhere,
        cluster_peers: vec![seed.to_string()],
        redis_url: None,
        redis_ca: None,
    };
    let (news_sender, news) = mpsc::unbounded_channel();
    let tokens = "a-fleet-token-of-enough-length".parse().unwrap();
    let cluster = Cluster::start(
        &options,
        &TlsOptions::default(),
        &tokens,
        news_sender,
        tasks,
    )
    .unwrap();
    (cluster, news)
}

#[tokio::test]
async fn a_newcomer_gets_history_and_kills_that_the_log_no_longer_holds() {
    let mut tasks = JoinSet::new();
    let (first, _) = join(None, &mut tasks).await;
    let kill = machine::tests::kill("killed");
    first.kill(kill.clone(), MAX_WAIT).await;
    assert_eq!(
        first.admit(call("acme", "early"), MAX_WAIT).await.verdict,
        Verdict::Admitted
    );

    let first_member = first.member.as_ref().unwrap();
    let metrics = first_member.node.load_full().unwrap().raft.metrics();
    while metrics
        .borrow()
        .purged
        .is_none_or(|purged| purged.index < 10)
    {
        let judged = first.admit(call("acme", "filler"), MAX_WAIT).await;
        assert!(!judged.is_fallback);
    }

    let (second, mut news) = join(Some(&first), &mut tasks).await;
    let hears_of_kill = async {
        loop {
            if let News::Kill(heard) = news.recv().await.unwrap()
                && heard == kill
            {
                break;
            }
        }
    };
    timeout(MAX_WAIT, hears_of_kill).await.unwrap();

    first.leave().await;
    let judged = second.admit(call("acme", "early"), MAX_WAIT).await;
    assert!(matches!(
        judged,
        Judgement {
            verdict: Verdict::Loop(_),
            is_fallback: false
        }
    ));
    assert!(second.member.as_ref().unwrap().report().leads.is_some());
}

#[tokio::test(start_paused = true)]
async fn only_the_first_call_waits_for_a_cluster_that_is_down() {
    let (writer, _unanswered) = Writer::new();
    let started = Instant::now();
    for _ in 0..10 {
        let command = Command::Admit(call("acme", "s"));
        let reply = writer
            .submit(command, Duration::from_millis(50).into())
            .await;
        assert_eq!(reply, None);
    }
    assert_eq!(started.elapsed(), Duration::from_millis(50));
}
