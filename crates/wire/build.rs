fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto");
    let descriptors = protox::compile(["flightdeck.proto"], ["../../proto"])?;
    tonic_prost_build::configure().bytes(".arrestor.flightdeck.v1.Shipment").compile_fds(descriptors)?;
    Ok(())
}
