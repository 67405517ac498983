//! Generates the gRPC code from `proto/`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto");
    let descriptors = protox::compile(["flightdeck.proto", "cluster.proto"], ["../../proto"])?;
    tonic_prost_build::configure()
        .bytes(".arrestor.flightdeck.v1.Shipment")
        .bytes(".arrestor.cluster.v1.Envelope")
        .compile_fds(descriptors)?;
    Ok(())
}
