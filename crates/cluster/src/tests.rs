use super::*;
use crate::histories::tests::call;

const PATIENCE: Duration = Duration::from_secs(30);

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
    let (tell, news) = mpsc::unbounded_channel();
    let tokens = "a-fleet-token-of-enough-length".parse().unwrap();
    (
        Cluster::start(&options, &TlsOptions::default(), &tokens, tell, tasks).unwrap(),
        news,
    )
}

#[tokio::test]
async fn a_newcomer_gets_history_and_kills_that_the_log_no_longer_holds() {
    let mut tasks = JoinSet::new();
    let (first, _) = join(None, &mut tasks).await;
    let kill = machine::tests::kill("killed");
    first.kill(kill.clone(), PATIENCE).await;
    assert_eq!(
        first.admit(call("acme", "early"), PATIENCE).await.verdict,
        Verdict::Admitted
    );
    let metrics = first
        .member
        .as_ref()
        .unwrap()
        .node
        .load_full()
        .unwrap()
        .raft
        .metrics();
    while metrics
        .borrow()
        .purged
        .is_none_or(|purged| purged.index < 10)
    {
        assert!(
            !first
                .admit(call("acme", "filler"), PATIENCE)
                .await
                .is_fallback
        );
    }

    let (second, mut news) = join(Some(&first), &mut tasks).await;
    let told =
        async { while !matches!(news.recv().await.unwrap(), News::Kill(told) if told == kill) {} };
    timeout(PATIENCE, told).await.unwrap();
    first.leave().await;
    let judged = second.admit(call("acme", "early"), PATIENCE).await;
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
        assert_eq!(
            writer
                .submit(Command::Admit(call("acme", "s")), Duration::from_millis(50))
                .await,
            None
        );
    }
    assert_eq!(started.elapsed(), Duration::from_millis(50));
}
