//! Every channel over TLS.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;

use crate::harness::*;

#[tokio::test]
async fn postgres_flightdeck_and_the_cluster_all_work_over_tls() {
    let mut arrestor = Deployment::with(Setup {
        gateways: 0,
        ..pods::patient()
    })
    .await;
    let ([ca, cert, key], [other_ca, ..]) = (issue_certificate(), issue_certificate());
    arrestor.postgres.require_tls(&cert, &key).await;
    let [ca, cert, key, other_ca] = [
        ("ca", ca),
        ("cert", cert),
        ("key", key),
        ("other", other_ca),
    ]
    .map(|(name, pem)| {
        fs::write(arrestor.path(name), pem).unwrap();
        arrestor.path(name).display().to_string()
    });

    let database = arrestor.postgres.url.replace("127.0.0.1", "localhost")
        + "?sslmode=verify-full&sslrootcert=";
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

    let flightdeck = arrestor
        .internal_url
        .replace("http://127.0.0.1", "https://localhost");
    let ports = [(); 3].map(|()| free_port().to_string());
    let peers = format!("localhost:{},localhost:{}", ports[0], ports[1]);
    let [first, second, doubter] = [(0, &ca), (1, &ca), (2, &other_ca)].map(|(number, ca)| {
        let cluster = [
            ("ARRESTOR_CLUSTER_LISTEN", &*ports[number]),
            ("ARRESTOR_CLUSTER_PEERS", &peers),
        ];
        let trust = [
            ("ARRESTOR_TLS_CA", ca.as_str()),
            ("ARRESTOR_FLIGHTDECK", &flightdeck),
        ];
        arrestor.spawn_gateway(&format!("g{number}"), &[identity, cluster, trust].concat())
    });
    for pod in [&first, &second] {
        pod.await_status("/readyz", 200).await;
    }
    for pod in [&first, &second, &first, &second] {
        pod.acme("run").call("lookup").await.ok();
    }
    first
        .acme("run")
        .call("lookup")
        .await
        .refused(429, "mcp_agent_loop_detected");
    doubter
        .process
        .await_log("does not answer: invalid peer certificate")
        .await;
    doubter.await_status("/readyz", 503).await;
}

#[tokio::test]
async fn an_upstream_over_tls_is_reached_only_with_its_authority_and_its_connections_are_reused() {
    let mut arrestor = Deployment::start().await;
    let [ca, cert, key] = issue_certificate();
    let (cert, key) = (
        PemObject::from_pem_slice(cert.as_bytes()),
        PemObject::from_pem_slice(key.as_bytes()),
    );
    #[expect(deprecated, reason = "the other providers need cmake")]
    let server = ServerConfig::builder_with_provider(ring::default_provider().into());
    let identity = server
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![cert.unwrap()], key.unwrap());
    let (acceptor, handshakes) = (
        TlsAcceptor::from(Arc::new(identity.unwrap())),
        Arc::new(AtomicUsize::new(0)),
    );
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    arrestor
        .register(
            "crm",
            &format!(
                "https://localhost:{}/mcp",
                listener.local_addr().unwrap().port()
            ),
        )
        .await;
    let (plain, counter) = (
        arrestor
            .upstream
            .url
            .replace("http://", "")
            .replace("/mcp", ""),
        handshakes.clone(),
    );
    tokio::spawn(async move {
        while let Ok((near, _)) = listener.accept().await {
            let Ok(mut near) = acceptor.accept(near).await else {
                continue;
            };
            counter.fetch_add(1, Ordering::Relaxed);
            let mut far = TcpStream::connect(&plain).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
    arrestor
        .acme("run")
        .call("lookup")
        .await
        .fails(502, "certificate");

    let ca_file = arrestor.path("ca");
    fs::write(&ca_file, ca).unwrap();
    arrestor.gateways[0]
        .process
        .command
        .env("ARRESTOR_UPSTREAM_CA", ca_file);
    arrestor.gateways[0].restart().await;
    // Each of the gateway's threads has its own pool.
    let calls = 10 * std::thread::available_parallelism().unwrap().get();
    for number in 0..calls {
        arrestor.acme(&number.to_string()).call("lookup").await.ok();
    }
    assert!(
        handshakes.load(Ordering::Relaxed) < calls / 2,
        "{handshakes:?}"
    );
}
