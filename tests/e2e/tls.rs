//! Every internal channel over TLS.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::harness::*;

/// An authority, and a certificate and key for `localhost`, in PEM.
fn issue() -> [String; 3] {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "test authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let certificate =
        CertificateParams::new(["localhost".into()]).unwrap().signed_by(&key, &authority).unwrap();
    [authority.pem(), certificate.pem(), key.serialize_pem()]
}

#[tokio::test]
async fn postgres_flightdeck_and_the_cluster_all_work_over_tls() {
    let config = "gateway.agentic.loop-detection.cluster-timeout: 5s";
    let mut arrestor = Deployment::with(Setup { config, gateways: 0, ..Setup::default() }).await;
    let ([ca, cert, key], [other_ca, ..]) = (issue(), issue());
    arrestor.postgres.require_tls(&cert, &key).await;
    let [ca, cert, key, other_ca] =
        [("ca", ca), ("cert", cert), ("key", key), ("other", other_ca)].map(|(name, pem)| {
            fs::write(arrestor.path(name), pem).unwrap();
            arrestor.path(name).display().to_string()
        });

    let database =
        arrestor.postgres.url.replace("127.0.0.1", "localhost") + "?sslmode=verify-full&sslrootcert=";
    let mut distrustful = arrestor.cli(&["flightdeck", "--listen", "0", "--internal-listen", "0"]);
    run(distrustful.env("ARRESTOR_DATABASE_URL", format!("{database}{other_ca}")))
        .await
        .fails(1, "certificate");
    let identity = [("ARRESTOR_TLS_CERT", &*cert), ("ARRESTOR_TLS_KEY", &key)];
    arrestor
        .flightdeck
        .process
        .command
        .envs(identity)
        .env("ARRESTOR_DATABASE_URL", format!("{database}{ca}"));
    arrestor.flightdeck.restart().await;

    let flightdeck = arrestor.internal_url.replace("http://127.0.0.1", "https://localhost");
    let ports = [(); 3].map(|()| free_port().to_string());
    let peers = format!("localhost:{},localhost:{}", ports[0], ports[1]);
    let [first, second, doubter] = [(0, &ca), (1, &ca), (2, &other_ca)].map(|(number, ca)| {
        let cluster = [("ARRESTOR_CLUSTER_LISTEN", &*ports[number]), ("ARRESTOR_CLUSTER_PEERS", &peers)];
        let trust = [("ARRESTOR_TLS_CA", ca.as_str()), ("ARRESTOR_FLIGHTDECK", &flightdeck)];
        arrestor.spawn_gateway(&format!("g{number}"), &[identity, cluster, trust].concat())
    });
    for pod in [&first, &second] {
        pod.await_status("/readyz", 200).await;
    }
    for pod in [&first, &second, &first, &second] {
        pod.acme("run").call("lookup").await.ok();
    }
    first.acme("run").call("lookup").await.refused(429, "mcp_agent_loop_detected");
    doubter.process.await_log("does not answer: invalid peer certificate").await;
    doubter.await_status("/readyz", 503).await;
}
